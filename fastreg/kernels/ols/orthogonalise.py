"""The Cholesky factorisation of a Gram matrix, which also tells rank and the digits left."""

import math
from typing import Any, NamedTuple

from fastreg.kernels.jit import Matrix, ReadVector, Vector, anywhere, kernel, reduction

EPSILON = 2.0**-52
ALIAS_TOLERANCE = 100 * EPSILON  # of a remainder, relative to the columns that it came from

# A column's remainder is its residual on the earlier ones. Its growth is the factor by which the
# Gram matrix's relative rounding errors grow in the remainder's sum of squares.
UNRESOLVED_GROWTH = 1e-3 / EPSILON  # from here on, the remainder is mostly noise
SMALL_INPUT_GROWTH = 1e3  # leaves 13 digits, which cost nothing when there are few rows
SMALL_INPUT = 5e5  # rows times squared columns, below which another pass costs next to nothing
LARGEST_GROWTH = 5e4  # of rounding in an answer that is not refined; leaves 11 digits
ESTIMABLE = 1e-7  # how closely a new row must repeat an alias, relative to the columns in it
SUSPECT_VIF = 1e10  # from here on, a column is likely to be others' combination, but rounded
FULL_LEVERAGE = 1 - 1e-10  # anything above is 1 but for rounding
ALIASED = -1.0  # in place of a growth
SMALLEST_SUM_SQ, LARGEST_SUM_SQ = 1e-280, 1e280  # beyond these, a variance has no float64
SHIFT_GROWTH = 1e3  # how far a poor shift may inflate a sum of squares before we start again
SHIFT_TRIES = 6
_CONSTANT = 1e-14  # of a mean square, the share that rounding alone could leave as variance


@anywhere
def variance_of(mean_sq: Any, mean: Any) -> Any:
    """Return E[x²] − E[x]², or an array of them: zero where it may be only rounding."""
    variance = mean_sq - mean**2
    return abs(variance) * (variance > _CONSTANT * mean_sq)


class Cholesky(NamedTuple):
    """G = LLᵀ for an (s, s) Gram matrix G whose last column is the response."""

    lower: Matrix  # L; zero in the place of an aliased or unresolved column
    basis: Matrix  # B = diag(L) L⁻¹: row j combines the columns into j's remainder
    growth: Vector  # Σₖ Bⱼₖ² Gₖₖ / Lⱼⱼ², or ALIASED


@reduction
def orthogonalise(
    factor: Cholesky, sum_sq: ReadVector, tolerance: ReadVector, first: int, stop: int
) -> None:
    """Factor columns `first` to `stop` in place, in their order and with no pivoting, as R does.

    On entry `lower` holds G less what the columns before `first` explain, `sum_sq` is G's own
    diagonal, and `growth` marks the columns known to be aliased.

    Column j is aliased if Lⱼⱼ ≤ Σₖ |Bⱼₖ| tolerance[k], the noise of the columns that make its
    remainder. It is unresolved if G's rounding hides whether that holds. Both are passed over.
    """
    lower, basis, growth = factor.lower, factor.basis, factor.growth
    for j in range(first, stop):
        row, direction = lower[j, first:], basis[j]
        remainder_sq = lower[j, j]
        for m in range(j - first):
            earlier, earlier_direction = lower[first + m, first:], basis[first + m]
            if earlier[m] == 0.0:
                row[m] = 0.0
                continue
            overlap = 0.0
            for k in range(m):
                overlap += row[k] * earlier[k]
            row[m] = (row[m] - overlap) / earlier[m]
            remainder_sq -= row[m] * row[m]
            multiple = row[m] / earlier[m]
            for k in range(first + m + 1):
                direction[k] -= multiple * earlier_direction[k]
        direction[j] = 1.0
        spread_sq, noise = 0.0, 0.0
        for k in range(j + 1):
            spread_sq += direction[k] * (direction[k] * sum_sq[k])
            noise += abs(direction[k]) * tolerance[k]
        remainder_sq = max(remainder_sq, 0.0)
        least_visible = spread_sq / UNRESOLVED_GROWTH
        if growth[j] == ALIASED or math.sqrt(max(remainder_sq, least_visible)) <= noise:
            growth[j], lower[j, j] = ALIASED, 0.0
        elif remainder_sq <= least_visible:
            growth[j], lower[j, j] = UNRESOLVED_GROWTH, 0.0
        else:
            growth[j], lower[j, j] = spread_sq / remainder_sq, math.sqrt(remainder_sq)


@kernel
def judge_columns(factor: Cholesky, sum_sq: ReadVector, tolerance: ReadVector) -> None:
    """Apply the rank rule of `orthogonalise` to an L and B that were computed elsewhere."""
    for j in range(len(sum_sq)):
        factor.lower[j, j] *= factor.lower[j, j]
        orthogonalise(factor, sum_sq, tolerance, j, j + 1)
