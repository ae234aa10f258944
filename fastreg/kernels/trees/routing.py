"""A block of rows as a tree sees it: a slot for each feature, a factor as its level's number."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from numba import types

from fastreg.kernels.jit import (
    IntMatrix,
    IntVector,
    Matrix,
    ReadIntVector,
    ReadVector,
    Vector,
    inner,
    kernel,
)
from fastreg.kernels.rows.chunk import BLOCK_ROWS, SPARE, Chunk, Scratch
from fastreg.kernels.rows.pack import emit_prefetch_share, pack
from fastreg.kernels.simd import I64, LANES, Buffer, Code, Register, Value, vectorised

TAINT = SPARE  # the slot, counted back from a block's end, that is NaN for an unusable row


class Layout(NamedTuple):
    """Features that the chunk holds as sparse entries get the slots after its dense ones."""

    slots: IntVector  # by feature: its slot in the block
    entry_slots: IntVector  # the same, by the chunk's sparse slot
    entry_scales: Vector  # by slot: a level's number, or 1
    n_slots: int
    fills: Vector  # what replaces each feature's NaN; empty if nothing does
    zeros: Vector


@vectorised()
def _taint(code: Code, block: Buffer, slots: Buffer, count: Value) -> None:
    with code.loop(0, count, LANES) as row:
        total = Register(code.splat(0.0))
        with code.loop(0, slots.shape[0]) as feature:
            total.value += block.load((slots[feature], row)) * 0.0
        block.store((block.shape[0] - TAINT, row), total.value)


@inner
def unpack(chunk: Chunk, row: int, layout: Layout, scratch: Scratch) -> int:
    """Fill the block with the rows from `row` on, and return their hash."""
    checksum, block = pack(chunk, row, layout.zeros, False, scratch), scratch.block
    count, offset = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
    for target in range(chunk.n_dense, layout.n_slots):
        for i in range(count):
            block[target, i] = 0.0
    for i in range(count if len(chunk.entry_starts) else 0):
        for at in range(chunk.entry_starts[offset + i], chunk.entry_starts[offset + i + 1]):
            slot = chunk.entry_slots[at]
            if slot >= 0 and block[0, i] != 0.0:
                value = layout.entry_scales[slot] * chunk.entry_values[at]
                block[layout.entry_slots[slot], i] = value
    for feature in range(len(layout.fills)):
        values, fill = block[layout.slots[feature]], layout.fills[feature]
        for i in range(count):
            values[i] = values[i] if values[i] == values[i] else fill
    _taint(block, layout.slots, count)
    return checksum


@kernel
def copy_features(
    chunk: Chunk, layout: Layout, scratch: Scratch, picked: ReadIntVector, out: Matrix, first: int
) -> tuple[int, bool]:
    """Write a row of `out` for each feature, from column `first` on.

    Takes the `picked` rows, or else all. Returns their hash, and whether all are finite.
    """
    block, checksum, is_finite = scratch.block, 0, True
    n_blocks = (chunk.stop - chunk.start + BLOCK_ROWS - 1) // BLOCK_ROWS
    for turn in range(len(picked) or n_blocks):
        row = picked[turn] if len(picked) else chunk.start + turn * BLOCK_ROWS
        stop = row + 1 if len(picked) else chunk.stop
        part = Chunk(
            chunk.table, chunk.start, stop, chunk.n_dense, chunk.weighted, chunk.keep,
            chunk.entry_starts, chunk.entry_slots, chunk.entry_values,
        )  # fmt: skip
        checksum += unpack(part, row, layout, scratch)
        count = min(stop - row, BLOCK_ROWS)
        for feature in range(len(layout.slots)):
            values, target = block[layout.slots[feature]], out[feature, first:]
            for i in range(count):
                target[i] = values[i]
        for i in range(count):
            is_finite &= block[len(block) - TAINT, i] == 0.0
        first += count
    return checksum, is_finite


SLOT, LEFT, RIGHT, FIRST_LEVEL, LAST_LEVEL, N_HALVINGS = range(6)
_PREFETCH_TURNS = 8


class Routes(NamedTuple):
    """A row for each split. A child is a split's number, or the complement (~) of a leaf's.

    A row goes RIGHT if its value reaches the threshold or, where that is NaN, if its level is
    among the split's levels, which are sorted.
    """

    splits: IntMatrix
    thresholds: Vector
    levels: IntVector


class _RouteBuffers(Protocol):
    """`Routes` as a code generator receives them."""

    splits: Buffer
    thresholds: Buffer
    levels: Buffer


class Terms(NamedTuple):
    """The columns of the equations: a number less its centre, or an indicator of some levels."""

    features: IntVector  # which become slots when rows are routed
    centres: Vector
    starts: IntVector  # in `indicators`; -1 for a number
    indicators: Vector  # by level


@inner
def term_value(value: float, centre: float, start: int, indicators: ReadVector) -> float:
    return value - centre if start < 0 else indicators[start + int(value)]


def _is_listed(code: Code, routes: _RouteBuffers, split: Value, level: Value) -> Value:
    """Search a split's levels by halving."""
    first, last = Register(routes.splits[split, FIRST_LEVEL]), routes.splits[split, LAST_LEVEL]
    n_steps = routes.splits[split, N_HALVINGS]
    with code.loop(0, n_steps) as step:
        ahead = code.math("smin", first.value + (code.value(1) << (n_steps - step - 1)), last)
        first.value = code.select(routes.levels[ahead] <= level, ahead, first.value)
    return routes.levels[first.value].equals(level)


@vectorised(types.int64)
def _descend(
    code: Code, routes: _RouteBuffers, block: Buffer, walkers: Buffer, count: Value
) -> Value:
    """Move each of the first `count` waiting rows down one level, and count those that go on.

    The rows do not depend on each other, so the CPU overlaps them, and no branch is a guess.
    """
    n_waiting = Register(code.value(0))
    with code.loop(0, count) as at:
        row = walkers[0, at]
        split = walkers[1, row]
        value, threshold = block[routes.splits[split, SLOT], row], routes.thresholds[split]
        goes_right = Register(value >= threshold)
        with code.when(~threshold.equals(threshold)):
            goes_right.value = _is_listed(code, routes, split, value.cast("fptosi", I64))
        child = routes.splits[split, goes_right.value.cast("zext", I64) + LEFT]
        walkers[1, row], walkers[0, n_waiting.value] = child, row
        n_waiting.value += (child >= 0).cast("zext", I64)
    return n_waiting.value


@vectorised()
def _prefetch(code: Code, ahead: Buffer, turn: Value) -> None:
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
        for j in range(len(terms.features)):
            values, centre, start = block[terms.features[j]], terms.centres[j], terms.starts[j]
            for i in range(count):
                value = term_value(values[i], centre, start, terms.indicators)
                result[i] += equations[leaves[i], 3 + j] * value
        for i in range(count):
            low, high = equations[leaves[i], 0], equations[leaves[i], 1]
            result[i] = min(max(result[i], low), high) + taint[i]
    return checksum
