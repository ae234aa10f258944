"""The two loops in which a tree spends its time: scoring every cut, and dividing the rows."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from itertools import product
from typing import NamedTuple, Protocol

from llvmlite import ir
from numba import types

from fastreg.kernels import internals
from fastreg.kernels.jit import Flags, IntMatrix, IntVector, Matrix, Vector
from fastreg.kernels.simd import (
    F64,
    FLOATS,
    I64,
    INTEGERS,
    LANES,
    Buffer,
    Code,
    Register,
    Value,
    vectorised,
)
from fastreg.kernels.trees.sorting import ROW_BITS, ROW_MASK

# A criterion is the number of square roots taken of each side's variance.
SSE, SDR, ROOT_SDR = range(3)

# A node is a vector. Its rows are START to STOP of every list, and CUT ends its left child.
# TOTAL and RISK sum the weighted deviations from MEAN, which is rounded, and their squares.
START, STOP, DEPTH, WEIGHT, MEAN, TOTAL, RISK, GAIN, FEATURE, CUT, BELOW, ABOVE = range(12)
NODE_SIZE = 12

_NOISE = 1e-12  # the share of a node's sums that may be rounding
_LOOK_AHEAD = 32  # rows
_PREFETCHED_BYTES = 4096
_TIED_BITS = 16  # gains that differ only in these are equal, so the first cut wins


class Lists(NamedTuple):
    """For each feature, the rows in its order within each node. Each has LANES to spare.

    The response travels with the keys, so that no loop has to look it up at random. These
    are the attribute lists of SPRINT (Shafer, Agrawal and Mehta 1996).
    """

    keys: IntMatrix
    response: Matrix
    weights: Matrix  # empty if there are no weights
    is_factor: Flags
    is_ordered: Flags  # a factor that is cut only in the order of its levels
    order: IntVector  # the rows of each finished leaf


class Work(NamedTuple):
    """One thread's working space."""

    keys: IntVector  # these three hold the right side while a list is divided
    response: Vector
    weights: Vector
    sides: IntVector  # a bit for each row: whether it goes right
    levels: Matrix
    level_order: IntVector


class _ListBuffers(Protocol):
    """What code generators use of `Lists`."""

    keys: Buffer
    response: Buffer
    weights: Buffer


class _WorkBuffers(_ListBuffers, Protocol):
    """What they use of `Work`."""

    sides: Buffer


def _impurity(code: Code, criterion: int, sums: tuple[Value, Value, Value], noise: Value) -> Value:
    """Return w · sd for SDR and w · √sd for ROOT_SDR, from a side's Σw, Σwy and Σwy²."""
    weight, total, squares = sums
    result = weight * (squares - noise) - total * total
    result = code.math("sqrt", code.select(result > 0.0, result, 0.0))
    return result if criterion == SDR else code.math("sqrt", weight * result)


class _Scorer:
    """Writes the gain of a cut from its left side's sums, for scalars or vectors.

    For SSE it is the fall in Σw(y − ȳ)² over the node's weight, as in CART. Otherwise it is the
    node's `_impurity` less its two sides': for SDR, the weight times M5's reduction in standard
    deviation.
    """

    def __init__(self, code: Code, criterion: int, node: Buffer) -> None:
        self.code, self.criterion = code, criterion
        self.sums = weight, total, risk = node[WEIGHT], node[TOTAL], node[RISK]
        self.noise, self.drift = risk * _NOISE, total / weight
        self.whole = risk / weight
        if criterion != SSE:
            self.whole = _impurity(code, criterion, self.sums, self.noise)
        self.least = self.whole * _NOISE

    def when_promising(
        self, weight: Value, total: Value, best: Value
    ) -> AbstractContextManager[None]:
        """Skip a vector of cuts that cannot pass `best`, where that is clear without dividing."""
        if self.criterion != SSE:
            return nullcontext()
        excess = total - self.drift * weight
        return self.code.when(_bits(excess * excess > best * weight * (self.sums[0] - weight)) > 0)

    def gain(self, weight: Value, total: Value, squares: Value) -> Value:
        code, rest = self.code, self.sums[0] - weight
        if self.criterion == SSE:
            excess = total - self.drift * weight
            gain = excess * excess / (weight * rest)
        else:
            right = rest, self.sums[1] - total, self.sums[2] - squares
            gain = self.whole - _impurity(code, self.criterion, right, self.noise)
            gain -= _impurity(code, self.criterion, (weight, total, squares), self.noise)
        integers, floats = (I64, F64) if gain.ir.type == F64 else (INTEGERS, FLOATS)
        rounded = (gain.cast("bitcast", integers) + 2 ** (_TIED_BITS - 1)) & -(2**_TIED_BITS)
        is_real = (gain > self.least) & (rest > self.sums[0] * _NOISE)
        return code.select(is_real, rounded.cast("bitcast", floats), 0.0)


@vectorised(types.float64)
def gain_of(
    code: Code, criterion: Value, node: Buffer, weight: Value, total: Value, squares: Value
) -> Value:
    """Return the gain of a cut whose left side has these sums, or zero if it is only rounding."""
    gain = Register(code.value(0.0))
    for case in code.cases(criterion, ROOT_SDR + 1):
        gain.value = _Scorer(code, case, node).gain(weight, total, squares)
    return gain.value


def _running(code: Code, values: Value, before: Register) -> Value:
    """Return the cumulative sums of a vector, continuing from `before`, which is moved on."""
    step = 1
    while step < LANES:
        # Shifting zeros in instead would compile to an instruction that is slow on AMD.
        picks = [(lane & -step) - 1 if lane & step else lane for lane in range(LANES)]
        counts = Value(code, FLOATS([float(lane & step > 0) for lane in range(LANES)]))
        values = code.math("fmuladd", values.shuffle(values, picks), counts, values)
        step *= 2
    result = values + before.value
    before.value += values.shuffle(values, [LANES - 1] * LANES)
    return result


def _bits(mask: Value) -> Value:
    return mask.cast("bitcast", ir.IntType(LANES)).cast("zext", I64)


@vectorised(types.Tuple((types.float64, types.int64)))
def best_cut(
    code: Code, lists: _ListBuffers, feature: Value, criterion: Value, node: Buffer, fewest: Value
) -> tuple[Value, Value]:
    """Return the greatest gain among cuts that leave `fewest` rows on each side, and its place.

    If none passes the node's GAIN, that is what comes back.
    """
    start, stop = (node[field].cast("fptosi", I64) for field in (START, STOP))
    mean, first, last = node[MEAN], start + fewest, stop - fewest
    best, place = Register(code.splat(node[GAIN])), Register(code.splat(0))
    is_weighted = (lists.weights.shape[0] > 0).cast("zext", I64)
    for case in code.cases(criterion * 2 + is_weighted, 2 * ROOT_SDR + 2):
        scorer = _Scorer(code, case // 2, node)
        weights, totals, squares = (Register(code.splat(0.0)) for _ in range(3))
        counts = (code.lane_numbers() + 1).cast("sitofp", FLOATS)
        with code.loop(start, last, LANES) as at:
            code.prefetch(lists.response.address((feature, at)) + _PREFETCHED_BYTES)
            deviation = weighted = lists.response.load((feature, at)) - mean
            if case % 2:
                own = lists.weights.load((feature, at))
                weight, weighted = _running(code, own, weights), own * deviation
            else:
                weight = weights.value + counts
                weights.value += float(LANES)
            sums = weight, _running(code, weighted, totals)
            sum_sq = _running(code, weighted * deviation, squares)
            with scorer.when_promising(*sums, best.value):
                gain, cut = scorer.gain(*sums, sum_sq), code.lane_numbers() + (at + 1)
                change = lists.keys.load((feature, at)) ^ lists.keys.load((feature, at + 1))
                wins = (change > ROW_MASK) & (cut >= first) & (cut <= last) & (gain > best.value)
                best.value = code.select(wins, gain, best.value)
                place.value = code.select(wins, cut, place.value)
    gain = best.value.fold(lambda a, b: code.select(a > b, a, b))
    places = code.select(best.value.equals(gain), place.value, 2**ROW_BITS)
    return gain, places.fold(lambda a, b: code.math("smin", a, b))


def _compress(code: Code, values: Value, mask: Value) -> Value:
    """Move the marked lanes to the front, which AVX-512 does in one instruction."""
    kind = values.ir.type
    name = f"llvm.x86.avx512.mask.compress.v{LANES}{kind.element.intrinsic_name}"
    operands = [values.ir, values.ir, mask.ir]
    return Value(code, internals.call_function(code.builder, name, kind, operands))


def _go_right(code: Code, keys: Buffer, feature: Value, at: Value, sides: Buffer) -> Value:
    words = [sides[(keys[feature, at + lane] & ROW_MASK) >> 6] for lane in range(LANES)]
    return ((code.vector(words) >> (keys.load((feature, at)) & 63)) & 1) > 0


@vectorised()
def divide(
    code: Code, lists: _ListBuffers, feature: Value, start: Value, stop: Value, work: _WorkBuffers
) -> None:
    """Move the rows that go right to the end of a node's list, keeping each side in order."""
    is_weighted = (lists.weights.shape[0] > 0).cast("zext", I64)
    for case in code.cases(is_weighted, 2):
        pairs = [(lists.keys, work.keys), (lists.response, work.response)]
        pairs += [(lists.weights, work.weights)] * case
        n_right, whole = Register(code.value(0)), start
        # Where a vector is stored depends on the last one's sides, so look up several at once.
        for step in (_LOOK_AHEAD, LANES) if LANES == 8 else ():
            first, whole = whole, whole + ((stop - whole) & -step)
            with code.loop(first, whole, step) as block:
                places = [block + offset for offset in range(0, step, LANES)]
                for (own, _), at in product(pairs, places):
                    code.prefetch(own.address((feature, at)) + _PREFETCHED_BYTES)
                sides = [_go_right(code, lists.keys, feature, at, work.sides) for at in places]
                loaded = [[own.load((feature, at)) for own, _ in pairs] for at in places]
                for at, right, vectors in zip(places, sides, loaded, strict=True):
                    for (own, spill), values in zip(pairs, vectors, strict=True):
                        spill.store(n_right.value, _compress(code, values, right))
                        own.store((feature, at - n_right.value), _compress(code, values, ~right))
                    n_right.value += code.math("ctpop", _bits(right))
        with code.loop(whole, stop) as at:
            row = lists.keys[feature, at] & ROW_MASK
            for own, spill in pairs:  # writing to both sides saves a branch
                own[feature, at - n_right.value] = spill[n_right.value] = own[feature, at]
            n_right.value += (work.sides[row >> 6] >> (row & 63)) & 1
        cut, whole = stop - n_right.value, n_right.value & -LANES
        with code.loop(0, whole, LANES) as at:
            for own, spill in pairs:
                own.store((feature, cut + at), spill.load(at))
        with code.loop(whole, n_right.value) as at:
            for own, spill in pairs:
                own[feature, cut + at] = spill[at]
