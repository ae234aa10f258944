"""Following rows to their leaves, and evaluating the leaves' equations."""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import types

from fastreg.kernels.chunk import BLOCK_ROWS, Chunk, Scratch
from fastreg.kernels.jit import IntMatrix, IntVector, Matrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.pack import emit_prefetch_share
from fastreg.kernels.simd import I64, Code, Value, Variable, vectorised
from fastreg.kernels.trees.reading import TAINT, Layout, unpack

LINE, LEFT, RIGHT, FIRST_LEVEL, LAST_LEVEL, N_HALVINGS = range(6)
_PREFETCH_TURNS = 8


class Routes(NamedTuple):
    """A line for each split. A child is a split's number, or the complement (~) of a leaf's.

    A row goes RIGHT if its value reaches the threshold or, where that is NaN, if its level is
    among the split's levels, which are sorted.
    """

    splits: IntMatrix
    thresholds: Vector
    levels: IntVector


class Terms(NamedTuple):
    """The columns of the equations: a number less its centre, or an indicator of some levels."""

    lines: IntVector
    centres: Vector
    starts: IntVector  # in `indicators`; -1 for a number
    indicators: Vector  # by level


@inner
def term_value(value: float, centre: float, start: int, indicators: ReadVector) -> float:
    return value - centre if start < 0 else indicators[start + int(value)]


def _is_listed(code: Code, routes: Any, split: Value, level: Value) -> Value:
    """Search a split's levels by halving."""
    first, last = Variable(routes.splits[split, FIRST_LEVEL]), routes.splits[split, LAST_LEVEL]
    n_steps = routes.splits[split, N_HALVINGS]
    with code.loop(0, n_steps) as step:
        ahead = code.math("smin", first.value + (code.value(1) << (n_steps - step - 1)), last)
        first.value = code.select(routes.levels[ahead] <= level, ahead, first.value)
    return routes.levels[first.value].equals(level)


@vectorised(types.int64)
def _descend(code: Code, routes: Any, block: Any, walkers: Any, count: Value) -> Value:
    """Move each of the first `count` waiting rows down one level, and count those that go on.

    The rows do not depend on each other, so the CPU overlaps them, and no branch is a guess.
    """
    n_waiting = Variable(code.value(0))
    with code.loop(0, count) as at:
        row = walkers[0, at]
        split = walkers[1, row]
        value, threshold = block[routes.splits[split, LINE], row], routes.thresholds[split]
        goes_right = Variable(value >= threshold)
        with code.when(~threshold.equals(threshold)):
            goes_right.value = _is_listed(code, routes, split, value.cast("fptosi", I64))
        child = routes.splits[split, goes_right.value.cast("zext", I64) + LEFT]
        walkers[1, row], walkers[0, n_waiting.value] = child, row
        n_waiting.value += (child >= 0).cast("zext", I64)
    return n_waiting.value


@vectorised()
def _prefetch(code: Code, ahead: Any, turn: Value) -> None:
    emit_prefetch_share(code, ahead, turn, code.value(_PREFETCH_TURNS))


@kernel
def predict(
    chunk: Chunk,
    layout: Layout,
    routes: Routes,
    terms: Terms,
    equations: Matrix,
    scratch: Scratch,
    walkers: IntMatrix,
    out: Vector,
) -> int:
    """Write each row's prediction, or NaN if it has a value that is not finite; return the hash.

    A leaf's equation is its least and greatest prediction, its constant, and its coefficients.
    """
    block, checksum = scratch.block, 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        checksum += unpack(chunk, row, layout, scratch)
        count, turn = min(chunk.stop - row, BLOCK_ROWS), 0
        n_waiting = count if len(routes.splits) else 0
        for i in range(count):
            walkers[0, i], walkers[1, i] = i, 0 if n_waiting else ~0
        while n_waiting or turn < _PREFETCH_TURNS:
            if turn < _PREFETCH_TURNS:
                _prefetch(scratch.ahead, turn)
            n_waiting, turn = _descend(routes, block, walkers, n_waiting), turn + 1
        leaves, result, taint = walkers[1], out[row:], block[len(block) - TAINT]
        for i in range(count):
            leaves[i] = ~leaves[i]
            result[i] = equations[leaves[i], 2]
        for j in range(len(terms.lines)):
            values, centre, start = block[terms.lines[j]], terms.centres[j], terms.starts[j]
            for i in range(count):
                value = term_value(values[i], centre, start, terms.indicators)
                result[i] += equations[leaves[i], 3 + j] * value
        for i in range(count):
            low, high = equations[leaves[i], 0], equations[leaves[i], 1]
            result[i] = min(max(result[i], low), high) + taint[i]
    return checksum
