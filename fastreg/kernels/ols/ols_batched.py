"""Least squares from Gram matrices, for as many problems at once as a vector has lanes.

The same LDLᵀ elimination is written in float64 and in double-double. A Gram matrix squares the
condition number, and double-double squares the precision, so there nothing needs the rows again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from llvmlite import ir
from numba import types

from fastreg.kernels.double_double import emit_add_product, emit_two_product, emit_two_sum
from fastreg.kernels.jit import (
    Flags,
    IntVector,
    Matrix,
    StridedVector,
    Vector,
    anywhere,
    inner,
    shared,
)
from fastreg.kernels.ols.orthogonalise import (
    EPSILON,
    ESTIMABLE,
    LARGEST_GROWTH,
    LARGEST_SUM_SQ,
    SMALL_INPUT_GROWTH,
    SMALLEST_SUM_SQ,
    SUSPECT_VIF,
    UNRESOLVED_GROWTH,
)
from fastreg.kernels.simd import (
    F64,
    LANES,
    Buffer,
    Code,
    Operand,
    Register,
    Value,
    bits,
    vectorised,
)
from fastreg.kernels.workspace import floats_at, whole_lines

# What is known of each column. ORIGIN was taken from it in the sums, and SHIFT in the basis.
# SPREAD is its sum of squares after the constant, INVERSE the reciprocal of that after all the
# earlier columns (zero if it is aliased), and VARIANCE that of its coefficient for unit noise.
# ALIAS is its share in a combination whose length must be under 1 if `solve_plain` was right.
ORIGIN, SHIFT, NOISE, SPREAD, INVERSE, VARIANCE, COEF, STDERR, _SUM_SQ, PENDING = range(10)
ALIAS, _KINDS = 10, 11
PRESUMED = 16  # how far up `solve_plain` puts its second set of bits
SIGMA, R2, NOBS, RANK, RSS, IN_RANGE, _TOTALS = range(7)
N_STATISTICS = RANK + 1
_SUM_ROUNDING = 1e3 * EPSILON**2  # of a sum in double-double, at most
_PERFECT = EPSILON**2  # a share of the squares below which what is left is only rounding

Size = TypeVar("Size", int, Value)
Number = tuple[Value, ...]  # a high part, and in double-double a low one


class Problems(NamedTuple):
    """In each matrix, a row holds one number for every lane: the high parts, then the low parts."""

    sums: Matrix  # the packed lower triangle of the Gram matrix of [1, X, y], then nobs
    basis: Matrix  # a triangle too: row j combines the shifted columns into j's remainder
    columns: Matrix  # row kind * size + j
    totals: Matrix
    rounding: Vector  # for each column, its noise as a share of its length
    intercept: bool


class ProblemBuffers(Protocol):
    """`Problems` as a code generator receives them."""

    sums: Buffer
    basis: Buffer
    columns: Buffer
    totals: Buffer
    rounding: Buffer
    intercept: Value


class Fits(NamedTuple):
    """A row for each fit. A rank of -1 says that its sums were out of range, or not finite."""

    coef: Matrix
    stderr: Matrix
    statistics: Matrix  # SIGMA, R2, NOBS and RANK
    aliases: Matrix  # starts as zeros, for `note_alias`; it has no columns if there is no factor
    dummies: IntVector  # the positions of factors' columns
    inflated: Flags  # by position: some fit with rows to spare kept it despite a huge VIF


@anywhere
def triangle(size: Size) -> Size:
    """Count the entries of a triangle, which is also where row `size` of a larger one starts."""
    return (size * (size + 1)) >> 1


@anywhere
def problems_length(size: int, lanes: int) -> int:
    return whole_lines((2 * triangle(size) + 1 + _KINDS * size + _TOTALS) * 2 * lanes)


@inner
def problems_at(address: int, lanes: int, rounding: Vector, intercept: bool) -> Problems:
    """Lay problems out in `problems_length` floats."""
    size = len(rounding)
    basis, columns = triangle(size) + 1, 2 * triangle(size) + 1
    totals = columns + _KINDS * size
    matrix = floats_at(address, totals + _TOTALS, 2 * lanes)
    return Problems(
        matrix[:basis], matrix[basis:columns], matrix[columns:totals], matrix[totals:],
        rounding, intercept,
    )  # fmt: skip


class Arithmetic:
    """Writes operations on the rows of `Problems`, in float64 or in double-double."""

    def __init__(
        self, code: Code, problems: ProblemBuffers, lanes: int, *, double_double: bool
    ) -> None:
        self.code, self.problems, self.lanes = code, problems, lanes
        self.double_double = double_double
        self.size, self.zero = problems.rounding.shape[0], code.splat(0.0, lanes)

    def number(self, value: Value) -> Number:
        return (value, self.zero)[: 1 + self.double_double]

    def load(self, matrix: Buffer, row: Operand) -> Number:
        parts = range(1 + self.double_double)
        return tuple(matrix.load((row, part * self.lanes), self.lanes) for part in parts)

    def store(self, matrix: Buffer, row: Operand, number: Number) -> None:
        for part, value in enumerate(number):
            matrix.store((row, part * self.lanes), value)

    def high(self, matrix: Buffer, row: Operand) -> Value:
        return matrix.load((row, 0), self.lanes)

    def __getitem__(self, place: tuple[int, Operand]) -> Value:
        return self.high(self.problems.columns, self.size * place[0] + place[1])

    def __setitem__(self, place: tuple[int, Operand], value: Value) -> None:
        self.problems.columns.store((self.size * place[0] + place[1], 0), value)

    def settled(self, number: Number) -> Number:
        """Make the high part the rounded number. `plus` needs that of its factors."""
        return emit_two_sum(self.code, *number) if self.double_double else number

    def plus(self, total: Number, a: Number, b: Number) -> Number:
        """Return total + a * b. A factor may lack its low part."""
        if not self.double_double:
            return (self.code.math("fmuladd", a[0], b[0], total[0]),)
        high, low = emit_add_product(self.code, total[0], total[1], a[0], b[0])
        for first, second in (a, b), (b, a):
            if len(second) > 1:
                low = self.code.math("fmuladd", first[0], second[1], low)
        return high, low

    def reciprocal(self, number: Number) -> Number:
        high = 1.0 / number[0]
        if not self.double_double:
            return (high,)
        product, error = emit_two_product(self.code, high, number[0])
        return high, ((1.0 - product) - error - high * number[1]) * high

    def larger(self, a: Value, b: Operand) -> Value:
        return self.code.select(a < b, b, a)


def _start(on: Arithmetic, recentre: Value | None) -> None:
    """Copy the sums to the basis. Those in double-double can first be centred harmlessly."""
    code, problems = on.code, on.problems
    exact, sums = Arithmetic(code, problems, on.lanes, double_double=True), problems.sums
    weight, in_range = exact.settled(exact.load(sums, 0)), Register(on.zero + 1.0)
    with code.loop(0, on.size) as j:
        row, origin = triangle(j), on[ORIGIN, j]
        first, square = exact.load(sums, row), on.high(sums, row + j)
        norm_sq = square + origin * (2.0 * first[0] + origin * weight[0])
        on[NOISE, j] = code.math("sqrt", abs(norm_sq)) * problems.rounding[j]
        is_fine = (square > SMALLEST_SUM_SQ) | (square.equals(0.0) & first[0].equals(0.0))
        is_fine &= (square < LARGEST_SUM_SQ) & (norm_sq < math.inf)
        in_range.value = code.select(is_fine, in_range.value, 0.0)
        on[SHIFT, j], on[ALIAS, j] = origin, on.zero
        if recentre is not None:
            moves = (weight[0] > 0.0) & (recentre & (j > 0))
            on[PENDING, j] = move = code.select(moves, -(first[0] + first[1]) / weight[0], 0.0)
            on[SHIFT, j], rest = origin - move, exact.settled(exact.plus(first, (move,), weight))[0]
        with code.loop(0, j + 1) as k:
            entry = exact.load(sums, row + k)
            if recentre is not None:
                high, low = exact.plus(entry, (move,), exact.load(sums, triangle(k)))
                entry = (high + code.math("fmuladd", on[PENDING, k], rest, low),)
            on.store(problems.basis, row + k, entry)
        on[_SUM_SQ, j] = abs(on.high(problems.basis, row + j))
    on.store(problems.totals, IN_RANGE, (in_range.value,))
    on.store(problems.totals, NOBS, (on.high(sums, triangle(on.size)),))


def _eliminate(on: Arithmetic) -> tuple[Value, Value]:
    """Turn G into the unit triangle B with BGBᵀ = D.

    D is diagonal. Its reciprocal goes to INVERSE, and its last entry is the RSS. The rules for rank
    and growth are those of `orthogonalise`. Returns the lanes where float64 is enough, and those
    where it presumed that a column which it could not resolve is aliased.
    """
    code, problems, last = on.code, on.problems, on.size - 1
    basis, columns, pivot = problems.basis, problems.columns, on.size * PENDING
    worst, is_enough = Register(on.zero + 1.0), Register(on.zero > 0.0)
    has_presumed = Register(on.zero > 0.0)
    with code.loop(0, on.size) as m:
        with code.when(m.equals(1)), code.loop(1, on.size) as j:
            on[SPREAD, j] = on.settled(on.load(basis, triangle(j) + j))[0]
        row = triangle(m)
        remainder = on.settled(on.load(basis, row + m))
        on.store(basis, row + m, on.number(on.zero + 1.0))
        spread_sq, noise = Register(on.zero), Register(on.zero)
        with code.loop(0, m + 1) as k:
            entry = on.settled(on.load(basis, row + k))
            on.store(basis, row + k, entry)
            on.store(columns, pivot + k, entry)
            spread_sq.value += entry[0] * (entry[0] * on[_SUM_SQ, k])
            noise.value += abs(entry[0]) * on[NOISE, k]
        left = on.larger(remainder[0], 0.0)
        visible = (
            left if on.double_double else on.larger(left, spread_sq.value * (1 / UNRESOLVED_GROWTH))
        )
        is_kept = (visible > noise.value * noise.value) & ((m > 0) | problems.intercept)
        is_presumed = is_kept & (visible > left) & (m < last)
        with code.when(bits(is_presumed) > 0):
            # Uneven shares, so that those of several columns do not cancel.
            share = (1.0 + 1.0 / code.math("sqrt", (m + 1).cast("sitofp", F64))) / noise.value
            with code.loop(0, m + 1) as k:
                on[ALIAS, k] += code.select(is_presumed, share * on.high(basis, row + k), 0.0)
        is_kept &= ~is_presumed
        has_presumed.value |= is_presumed
        growth = code.select(spread_sq.value > 0.0, spread_sq.value / left, 1.0)
        with code.when(m.equals(last)):
            is_resolved = left > _PERFECT * spread_sq.value
            on.store(problems.totals, RSS, (code.select(is_resolved, left, 0.0),))
            growth_sq = growth * on.larger(growth, worst.value * on.high(problems.totals, NOBS))
            is_enough.value = (worst.value <= SMALL_INPUT_GROWTH) & (growth_sq <= LARGEST_GROWTH**2)
        worst.value = code.select(is_kept, on.larger(worst.value, growth), worst.value)
        inverse = tuple(code.select(is_kept, part, 0.0) for part in on.reciprocal(remainder))
        on[INVERSE, m], negative = inverse[0], tuple(-part for part in inverse)
        with code.loop(m + 1, on.size) as j:
            row = triangle(j)
            entry = on.settled(on.load(basis, row + m))
            on.store(columns, pivot + j, entry)
            on.store(basis, row + m, on.number(on.zero))
            multiple = on.plus(on.number(on.zero), entry, negative)
            with code.loop(0, j + 1) as k:
                total = on.plus(on.load(basis, row + k), multiple, on.load(columns, pivot + k))
                on.store(basis, row + k, total)
    return is_enough.value, has_presumed.value


def _conclude(on: Arithmetic) -> None:
    """Find the coefficients, their standard errors and the statistics from B and D.

    β is minus B's last row, var(βₖ) = σ² Σⱼ Bⱼₖ²/Dⱼ over the kept columns, and σ² = RSS/(n − rank).
    The intercept's are those of the unshifted columns.
    """
    code, problems, last = on.code, on.problems, on.size - 1
    basis, totals, rank = problems.basis, problems.totals, Register(on.zero)
    with code.loop(0, on.size) as j:
        row, inverse = triangle(j), code.select(j < last, on[INVERSE, j], 0.0)
        lead = [Register(part) for part in on.load(basis, row)]  # of the unshifted constant
        on[VARIANCE, j] = on.zero
        with code.loop(1, j + 1) as k:
            entry = on.load(basis, row + k)
            parts = on.plus(tuple(part.value for part in lead), entry, (-on[SHIFT, k],))
            for variable, part in zip(lead, parts, strict=True):
                variable.value = part
            on[VARIANCE, k] += entry[0] * inverse * entry[0]
        constant = on.settled(tuple(part.value for part in lead))[0]
        on[VARIANCE, 0] += constant * inverse * constant
        on[COEF, 0] = 0.0 - constant
        rank.value += code.select(inverse > 0.0, 1.0, 0.0)
    rounding = on[NOISE, last] * (EPSILON / 2 / problems.rounding[last])
    floor = rounding * rounding + _SUM_ROUNDING * on.high(problems.sums, triangle(on.size) - 1)
    varies, in_range = on[SPREAD, last] > floor, on.high(totals, IN_RANGE) > 0.0
    df_resid = on.high(totals, NOBS) - rank.value
    rss = code.select(varies & (df_resid > 0.0), on.high(totals, RSS), 0.0)
    sigma = code.select(in_range, code.math("sqrt", rss / df_resid), math.nan)
    r2 = code.select(varies & in_range, on.larger(1.0 - rss / on[SPREAD, last], 0.0), math.nan)
    with code.loop(0, last) as j:
        slope = code.select(varies, 0.0 - on.high(basis, triangle(last) + j), 0.0)
        is_kept = in_range & (on[INVERSE, j] > 0.0)
        on[COEF, j] = code.select(is_kept, code.select(j > 0, slope, on[COEF, 0]), math.nan)
        on[STDERR, j] = code.select(is_kept, sigma * code.math("sqrt", on[VARIANCE, j]), math.nan)
    ranks = code.select(in_range, rank.value, -1.0)
    for place, value in (SIGMA, sigma), (R2, r2), (RANK, ranks), (RSS, rss):
        on.store(totals, place, (value,))


@vectorised(types.int64)
def _solve_plain(code: Code, problems: ProblemBuffers, recentre: Value) -> Value:
    on = Arithmetic(code, problems, LANES, double_double=False)
    _start(on, recentre)
    is_enough, has_presumed = _eliminate(on)
    _conclude(on)
    return bits(~is_enough) | bits(has_presumed) << PRESUMED


@vectorised()
def _solve_double_double(code: Code, problems: ProblemBuffers) -> None:
    on = Arithmetic(code, problems, LANES, double_double=True)
    _start(on, None)
    _eliminate(on)
    _conclude(on)


@vectorised()
def eliminate_one(code: Code, problems: ProblemBuffers) -> None:
    """Find the basis of a single problem, in double-double."""
    on = Arithmetic(code, problems, 1, double_double=True)
    _start(on, None)
    _eliminate(on)


@vectorised()
def conclude_one(code: Code, problems: ProblemBuffers) -> None:
    _conclude(Arithmetic(code, problems, 1, double_double=True))


@shared
def solve_plain(problems: Problems, are_double_double: bool) -> int:
    """Solve in float64, and return a bit for each problem that needs more digits.

    From bit PRESUMED on there is another for each whose ALIAS must be checked against its rows.
    """
    return _solve_plain(problems, are_double_double and problems.intercept)


@shared
def solve_double_double(problems: Problems) -> None:
    """Solve problems whose sums are in double-double, keeping to that only if one needs it."""
    if solve_plain(problems, True):
        _solve_double_double(problems)


@anywhere
def note_alias(
    alias: StridedVector, shift: StridedVector, norms: StridedVector, position: int, out: Vector
) -> None:
    """Add to `out` a multiple of the combination of [1, predictors] that is zero in a fit's rows.

    `alias` gives it for the shifted columns, up to `position`; `norms` are in proportion to their
    lengths. `out` lacks the constant's place if there is no intercept. The coefficients that it
    involves cannot be estimated, nor the prediction of a row on which it is not zero.
    """
    first, constant, size = len(shift) - 1 - len(out), alias[0], 0.0
    for k in range(1, position + 1):
        constant, size = constant - alias[k] * shift[k], size + abs(alias[k]) * norms[k]
    for k in range(first, position + 1):
        entry = alias[k] if k else constant
        if k == position or abs(entry) * norms[k] > ESTIMABLE * size:
            out[k - first] += entry / math.sqrt(2.0 + position)  # uneven, so that none cancel


def emit_record(on: Arithmetic, fits: Any, rows: Sequence[Value], has_fit: Value) -> None:
    """Copy each lane's answer to its row of `fits`. One that has no fit gets only its NOBS."""
    code, totals, first = on.code, on.problems.totals, on.size - 1 - fits.coef.shape[1]

    def put(matrix: Buffer, column: Operand, values: Value) -> None:
        for lane, row in enumerate(rows):
            matrix[row, column] = values.lane(lane)

    has_spare = has_fit & (on.high(totals, NOBS) > on.high(totals, RANK) + 2.0)
    with code.loop(first, on.size - 1) as j:
        put(fits.coef, j - first, code.select(has_fit, on[COEF, j], math.nan))
        put(fits.stderr, j - first, code.select(has_fit, on[STDERR, j], math.nan))
        is_inflated = has_spare & (on[VARIANCE, j] * on[SPREAD, j] > SUSPECT_VIF) & (j > 0)
        with code.when(bits(is_inflated) > 0):
            fits.inflated[j] = code.value(1).cast("trunc", ir.IntType(8))
    for place, otherwise in (SIGMA, math.nan), (R2, math.nan), (RANK, 0.0):
        put(fits.statistics, place, code.select(has_fit, on.high(totals, place), otherwise))
    put(fits.statistics, NOBS, on.high(totals, NOBS))


class _OneLane(Arithmetic):
    def __init__(self, code: Code, problems: ProblemBuffers, lane: Value) -> None:
        super().__init__(code, problems, 1, double_double=False)
        self._lane = lane

    def high(self, matrix: Buffer, row: Operand) -> Value:
        return matrix.load((row, self._lane), 1)


@vectorised()
def _record_lane(code: Code, problems: ProblemBuffers, lane: Value, fits: Any, fit: Value) -> None:
    emit_record(_OneLane(code, problems, lane), fits, [fit], code.splat(1, 1) > 0)


@inner
def note_aliases(problems: Problems, lane: int, fits: Fits, fit: int) -> None:
    size, columns = len(problems.rounding), problems.columns[:, lane]
    for j in fits.dummies:
        if not columns[INVERSE * size + j] and problems.totals[RANK, lane] > 0:
            alias, shift = problems.basis[triangle(j) :, lane], columns[SHIFT * size :][:size]
            note_alias(alias, shift, columns[NOISE * size :], j, fits.aliases[fit])


@inner
def record(problems: Problems, lane: int, fits: Fits, fit: int) -> None:
    """Copy a lane's answer to one row of `fits`."""
    _record_lane(problems, lane, fits, fit)
    if len(fits.dummies):
        note_aliases(problems, lane, fits, fit)
