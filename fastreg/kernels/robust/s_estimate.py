"""The S-estimate of a sample, by the search of Salibian-Barrera and Yohai (2006).

Its scale s solves Σ cᵢ χ(eᵢ / 1.548 s) = target, where χ(u) = 1 − (1 − u²)³ within ±1 and cᵢ counts
the rows that row i stands for. The estimate minimises s.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fastreg.kernels.jit import IntVector, Matrix, ReadVector, Vector, inner, kernel, reduction
from fastreg.kernels.robust.psi import BISQUARE, HIGH_BREAKDOWN, weight_and_slope
from fastreg.kernels.vectors import dot, subtract

_DEPENDENT = 1e-12  # the share of a squared length that is left of a dependent vector


class Search(NamedTuple):
    """m rows of p columns, and space to work in."""

    columns: Matrix  # (p + 1, m), with the response last
    counts: Vector
    target: float
    least: float  # a scale that is only rounding
    order: IntVector  # any order of the rows
    vectors: Matrix  # (3, m)
    square: Matrix  # (p + 1, p)


@reduction
def _chi_sums(residuals: ReadVector, counts: ReadVector, scale: float) -> tuple[float, float]:
    """Return Σ cχ, and minus its derivative in log s."""
    total, slope, inverse = 0.0, 0.0, 1.0 / (HIGH_BREAKDOWN * scale)
    for i in range(len(residuals)):
        size = abs(residuals[i] * inverse)
        rest = 1.0 - size * size if size < 1.0 else 0.0
        total += counts[i] * (1.0 - rest * rest * rest)
        slope += counts[i] * (1.0 - rest) * rest * rest
    return total, 6.0 * slope


@kernel
def s_scale(
    residuals: ReadVector, counts: ReadVector, target: float, least: float, scale: float
) -> float:
    """Solve for the scale from a guess, by Newton's method in log s within a bracket."""
    low, high = 0.0, math.inf
    for _ in range(300):
        total, slope = _chi_sums(residuals, counts, scale)
        low, high = (scale, high) if total > target else (low, scale)
        step = max(min((total - target) / (slope + 1e-300), 3.0), -3.0)
        scale *= math.exp(step)
        if abs(step) < 1e-6 or high <= least:
            break
        if not low < scale < high:
            scale = math.sqrt(low) * math.sqrt(high)
    return max(scale, least)


@inner
def _find_residuals(search: Search, coef: ReadVector) -> None:
    residuals, response = search.vectors[0], search.columns[len(coef)]
    for i in range(len(residuals)):
        residuals[i] = response[i]
    for j in range(len(coef)):
        subtract(residuals, coef[j], search.columns[j])


@inner
def _reweigh(search: Search, cutoff: float, coef: Vector) -> float:
    """Make a step of IRLS, by Cholesky's method. Return its mean square, in cutoffs."""
    residuals, weights, weighted = search.vectors[0], search.vectors[1], search.vectors[2]
    lower, size = search.square, len(coef)
    step = lower[size]
    for i in range(len(residuals)):
        weights[i] = search.counts[i] * weight_and_slope(residuals[i] / cutoff, True)[0]
    for j in range(size):
        column, own = search.columns[j], lower[j]
        for i in range(len(residuals)):
            weighted[i] = weights[i] * column[i]
        for k in range(j):
            own[k] = (dot(weighted, search.columns[k]) - dot(own[:k], lower[k])) * lower[k, k]
        sum_sq = dot(weighted, column)
        left = sum_sq - dot(own[:j], own)
        own[j] = 1.0 / math.sqrt(left) if left > _DEPENDENT * sum_sq else 0.0  # the inverse
        step[j] = (dot(weighted, residuals) - dot(own[:j], step)) * own[j]
    fall = dot(step, step)
    for j in range(size - 1, -1, -1):
        move = step[j] * lower[j, j]
        subtract(step[:j], move, lower[j])
        coef[j] += move
    _find_residuals(search, coef)
    return fall / (2.0 * search.target * cutoff * cutoff)


@inner
def _through_random_rows(search: Search, state: int, coef: Vector) -> int:
    """Fit p rows exactly, passing over any that depend on the others, so rare levels get theirs."""
    axes, order, size, rank = search.square, search.order, len(coef), 0
    for j in range(size):
        coef[j] = 0.0
    for taken in range(len(order)):
        state = state * 6364136223846793005 + 1442695040888963407
        other = taken + ((state >> 33) & 0x7FFFFFFF) % (len(order) - taken)
        order[taken], order[other] = order[other], order[taken]
        row, axis = order[taken], axes[rank]
        for j in range(size):
            axis[j] = search.columns[j, row]
        sum_sq, residual = dot(axis, axis), search.columns[size, row] - dot(axis, coef)
        for k in range(rank):
            subtract(axis, dot(axis, axes[k]) / axes[size, k], axes[k])
        axes[size, rank] = dot(axis, axis)
        if axes[size, rank] > _DEPENDENT * sum_sq:
            subtract(coef, -residual / axes[size, rank], axis)
            rank += 1
            if rank == size:
                break
    return state


@inner
def _improve(search: Search, n_steps: int, tolerance: float, scale: float, coef: Vector) -> float:
    """Take steps that lower the scale, and return it."""
    _find_residuals(search, coef)
    scale = s_scale(search.vectors[0], search.counts, search.target, search.least, scale)
    for _ in range(n_steps):
        fall = _reweigh(search, HIGH_BREAKDOWN * scale, coef)
        scale = s_scale(search.vectors[0], search.counts, search.target, search.least, scale)
        if not fall > tolerance * tolerance:
            break
    return scale


@kernel
def improve_starts(
    search: Search,
    n_given: int,
    state: int,
    n_steps: int,
    tolerance: float,
    coefs: Matrix,
    scales: Vector,
) -> int:
    """Improve each row of `coefs`. Those after the first `n_given` are drawn, from `state`.

    `scales` holds guesses, and then the results. Returns the next state of the draws.
    """
    for k in range(len(coefs)):
        if k >= n_given:
            state = _through_random_rows(search, state, coefs[k])
        scales[k] = _improve(search, n_steps, tolerance, scales[k], coefs[k])
    return state


@kernel
def make_efficient(search: Search, scale: float, tolerance: float, coef: Vector) -> None:
    """Go from an S-estimate to the MM-estimate, and leave its residuals in `vectors[0]`."""
    _find_residuals(search, coef)
    for _ in range(50):
        if not _reweigh(search, BISQUARE * scale, coef) > tolerance * tolerance:
            break
