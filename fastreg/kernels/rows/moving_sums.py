"""Sums over a window that slides along unevenly spaced times."""

from __future__ import annotations

import math

from fastreg.kernels.jit import IntMatrix, Matrix, ReadMatrix, ReadVector, Vector, kernel


@kernel
def moving_sums(
    scores: ReadMatrix,
    times: ReadVector,
    width: float,
    low: int,
    first: int,
    stop: int,
    total: Vector,
    out: Matrix,
    bounds: IntMatrix,
    roots: Vector,
) -> int:
    """Write √length × the window's sum for each stretch of time over which that is constant.

    Row i of the (m, s) `scores` is in the window from times[i] until `width` later, and no gap is
    longer than that. The stretches run from the time of row `first` to that of row `stop`, and row
    `low` is the earliest in the first of them. `bounds` gets each one's range of rows, and `roots`
    its √length. `total` starts as zeros. Return the number of stretches.
    """
    high, count, now = low, 0, times[first]
    end = times[stop] if stop < len(times) else times[stop - 1] + width
    while now < end:
        while high < stop and times[high] <= now:
            for j in range(len(total)):
                total[j] += scores[high, j]
            high += 1
        while low < high - 1 and times[low] + width <= now:
            for j in range(len(total)):
                total[j] -= scores[low, j]
            low += 1
        later = times[high] if high < stop else end
        if low < high - 1:
            later = min(later, times[low] + width)
        roots[count] = root = math.sqrt(later - now)
        bounds[count, 0], bounds[count, 1] = low, high
        for j in range(len(total)):
            out[count, j] = root * total[j]
        count, now = count + 1, later
    return count
