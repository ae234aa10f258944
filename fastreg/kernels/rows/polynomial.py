"""Orthogonal polynomials by their three-term recurrence, in double-double arithmetic.

With t = (x - centre) * scale and p[0] = 1, p[k + 1] = (t - a[k]) p[k] - b[k] p[k - 1]. Row k of
a recurrence holds a[k] and b[k], each as a high and a low part, and then 1 / |p[k]|. The scale is
a power of two, so t is exact.

At an outlier the true values die away with the degree, while rounding errors grow just as fast.
The two meet near the square root of the precision, so with 32 digits the values can be followed
until they are negligible, and are zero from then on.
"""

import numpy as np

from fastreg.kernels.double_double import two_product, two_sum
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, inner, kernel

LANES = 128  # values advanced together, so that the loops vectorise
STEP_SIZE = 5
_NEGLIGIBLE = 1e-12  # for two successive normalised polynomials, which share no root

# Where the workspace keeps t, p[k] and p[k - 1]. Each has LANES high parts, then the low parts.
_T, _P, _LAST = 0, 2 * LANES, 4 * LANES


def workspace() -> Vector:
    return np.empty(6 * LANES)


@inner
def _start(x: ReadVector, centre: float, scale: float, work: Vector) -> None:
    for i in range(x.size):
        high, low = two_sum(x[i], -centre)
        work[_T + i], work[_T + LANES + i] = high * scale, low * scale
        work[_P + i], work[_P + LANES + i] = 1.0, 0.0
        work[_LAST + i], work[_LAST + LANES + i] = 0.0, 0.0


@inner
def _advance(step: ReadVector, count: int, work: Vector) -> None:
    a, a_low, b, b_low = step[0], step[1], step[2], step[3]
    floor = (_NEGLIGIBLE / step[4]) ** 2
    for i in range(count):
        p, p_low = work[_P + i], work[_P + LANES + i]
        last, last_low = work[_LAST + i], work[_LAST + LANES + i]
        if p * p + b * last * last < floor:
            p = p_low = last = last_low = 0.0
        gap, gap_low = two_sum(work[_T + i], -a)
        gap, gap_low = two_sum(gap, gap_low + (work[_T + LANES + i] - a_low))
        first, first_low = two_product(gap, p)
        second, second_low = two_product(b, last)
        first_low += gap * p_low + gap_low * p
        second_low += b * last_low + b_low * last
        high, low = two_sum(first, -second)
        work[_P + i], work[_P + LANES + i] = two_sum(high, low + (first_low - second_low))
        work[_LAST + i], work[_LAST + LANES + i] = p, p_low


@kernel
def add_sums(
    x: ReadVector, centre: float, scale: float, recurrence: ReadMatrix, work: Vector, sums: Matrix
) -> None:
    """Add p² to `sums[0] + sums[1]` and t p² to `sums[2] + sums[3]`, lane by lane.

    p is the polynomial reached after every step of `recurrence`.
    """
    for first in range(0, x.size, LANES):
        count = min(LANES, x.size - first)
        _start(x[first : first + count], centre, scale, work)
        for k in range(recurrence.shape[0]):
            _advance(recurrence[k], count, work)
        for i in range(count):
            t, p = work[_T + i], work[_P + i]
            square, square_low = two_product(p, p)
            square_low += 2 * p * work[_P + LANES + i]
            moment, moment_low = two_product(t, square)
            moment_low += t * square_low + work[_T + LANES + i] * square
            sums[0, i], error = two_sum(sums[0, i], square)
            sums[1, i] += error + square_low
            sums[2, i], error = two_sum(sums[2, i], moment)
            sums[3, i] += error + moment_low


@kernel
def evaluate(
    x: ReadVector, centre: float, scale: float, recurrence: ReadMatrix, work: Vector, out: Matrix
) -> None:
    """Fill row k of the (degree, n) `out` with p[k + 1](x) / |p[k + 1]|."""
    for first in range(0, x.size, LANES):
        count = min(LANES, x.size - first)
        _start(x[first : first + count], centre, scale, work)
        for k in range(out.shape[0]):
            _advance(recurrence[k], count, work)
            normaliser, row = recurrence[k + 1, 4], out[k, first : first + count]
            for i in range(count):
                row[i] = work[_P + i] * normaliser
