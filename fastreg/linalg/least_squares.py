"""Least squares: the normal equations, then as many returns to the rows as accuracy needs.

A Gram matrix squares the condition number. Where that would show, the doubtful columns are replaced
by their remainders (residuals) on the earlier ones and the Gram matrix is taken again, which is the
Cholesky QR iteration (Yamamoto et al. 2015). Iterative refinement with double-double residuals then
corrects the coefficients. `Cholesky` defines L, B and a column's growth.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.kernels.ols.orthogonalise import (
    ALIAS_TOLERANCE,
    ALIASED,
    EPSILON,
    ESTIMABLE,
    SMALL_INPUT,
    SMALL_INPUT_GROWTH,
    SUSPECT_VIF,
    Cholesky,
)
from fastreg.kernels.ols.refine import shifted_dot, take_step
from fastreg.linalg.cholesky import factorise, reciprocal
from fastreg.linalg.solution import Solution, express
from fastreg.passes.blas import matmul
from fastreg.passes.products import Change, changed_products
from fastreg.passes.rowwise import exact_gradient

_WORTH_CHANGING = 100.0  # the growth from which a column joins a pass that is made anyway
_MOST_PASSES = 12
MOST_STEPS = 4


class UnsettledRankError(ValueError):
    """No basis was found in which the rank can be told."""


class _Care(NamedTuple):
    largest_growth: float  # that the normal equations may have
    error: float  # relative, allowed in the coefficients and the residual sum of squares


_CARE = {
    "normal": _Care(1e8, 2e-8),
    "auto": _Care(1e5, 5e-11),
    "qr": _Care(SMALL_INPUT_GROWTH, 1e-13),
}
_SMALL_INPUT_CARE = _Care(SMALL_INPUT_GROWTH, EPSILON / 2)
_ONE_PASS_CARE = _Care(1e6, 2e-9)  # where the alternative is to give no answer
SOLVERS = tuple(_CARE)


def no_change(size: int) -> Change:
    return Change(np.zeros(0, np.int64), np.zeros((0, size)))


def _care_for(rows: Rows, size: int, solver: str) -> _Care:
    if rows.stream is not None:  # another pass is never cheap
        return _CARE[solver] if rows.stream.is_repeatable or solver != "auto" else _ONE_PASS_CARE
    is_small = solver != "normal" and rows.n_rows * size**2 <= SMALL_INPUT
    return _SMALL_INPUT_CARE if is_small else _CARE[solver]


class Accuracy:
    """Judges solutions on one Cholesky factor: a response's, or many with a row for each.

    An error is the length of the change that it makes to the fitted values.
    """

    def __init__(
        self, rows: Rows, moments: Moments, factor: Cholesky, basis: Floats, solver: str
    ) -> None:
        self._care, self._nobs = _care_for(rows, len(basis), solver), moments.nobs
        inverse_lengths = reciprocal(factor.lower.diagonal()[:-1])
        sum_sq = moments.products.diagonal().copy()
        self.spreads = np.sqrt(np.einsum("ij,ij,j->i", basis, basis, sum_sq))
        self._amplification = max((self.spreads[:-1] * inverse_lengths).max(), 1.0)
        self._contraction = EPSILON * (max(factor.growth[:-1].max(), 0.0) + self._amplification)
        self._sensitivity = _coefficient_lengths(basis, inverse_lengths, moments.shift)

    def of_products(self, spread: Any, rss: Any) -> tuple[Any, Any]:
        """Return the error of the normal equations, and whether their `rss` will do.

        `spread` is √(Σₖ dₖ²Gₖₖ) for the direction d that makes residuals. G's rounding changes the
        RSS by about ε · spread².
        """
        care, amplification = self._care, self._amplification
        is_right = (EPSILON * spread**2 < care.error * rss) & (
            amplification**2 < care.largest_growth
        )
        return EPSILON * amplification * spread, is_right

    def of_step(self, fall: Any, rss: Any) -> tuple[Any, Any]:
        """Return the same after a step of refinement."""
        return self._contraction * np.sqrt(fall), self._contraction * fall <= self._care.error * rss

    def suffices(self, error: Any, direction: Floats, rss: Any) -> Any:
        """Say whether every coefficient has enough digits, of itself or of its standard error."""
        stderr = np.multiply.outer(np.sqrt(rss / self._nobs), self._sensitivity)
        allowed = self._care.error * np.maximum(abs(direction[..., :-1]), stderr)
        return (np.multiply.outer(error, self._sensitivity) <= allowed).all(axis=-1)


def solve(
    rows: Rows,
    moments: Moments,
    intercept: bool,
    solver: str,
    factored: tuple[Cholesky, Change] | None = None,
) -> Solution:
    """Minimise Σw(y − Xβ)², refining by β += (XᵀWX)⁻¹XᵀW(y − Xβ) until `solver` is satisfied.

    An aliased column's β is zero. `factored` is the result of `orthogonal_columns`, if at hand.
    """
    size, shift = len(moments.shift), moments.shift
    factor, change = factored or orthogonal_columns(rows, moments, intercept, solver)
    basis = express(factor.basis, change)
    direction = basis[-1].copy()
    direction[0] = sum(shifted_dot(direction[0], direction, -shift))

    accuracy, rss = Accuracy(rows, moments, factor, basis, solver), factor.lower[-1, -1] ** 2
    error, rss_is_right = accuracy.of_products(accuracy.spreads[-1], rss)
    for _ in range(MOST_STEPS):
        if rss_is_right and accuracy.suffices(error, direction, rss):
            break
        gradient, sum_sq = exact_gradient(rows, direction)
        fall = take_step(gradient, shift, basis, factor.lower, direction, np.empty((2, size)))
        rss = max(sum_sq - fall, 0.0)
        error, rss_is_right = accuracy.of_step(fall, rss)
    return assemble(moments, factor, change, basis, 0.0 - direction[:-1], float(rss))


def _coefficient_lengths(basis: Floats, inverse_lengths: Floats, shift: Floats) -> Floats:
    """Return √diag((XᵀWX)⁻¹): each coefficient's standard error for unit noise."""
    square, weights = basis[:-1, :-1], inverse_lengths**2
    sums_sq = np.einsum("ij,ij,i->j", square, square, weights)
    sums_sq[0] = matmul((square[:, 0] - matmul(square, shift[:-1])) ** 2, weights)
    return np.sqrt(sums_sq)


def column_noise(moments: Moments) -> Floats:
    """Return the length below which what remains of a column is only its rounding."""
    noise = moments.norms * ALIAS_TOLERANCE
    return noise if moments.error is None else noise + moments.error


def orthogonal_columns(
    rows: Rows, moments: Moments, intercept: bool, solver: str = "auto", held: Mask | None = None
) -> tuple[Cholesky, Change]:
    """Factor the columns that are not `held`, in a basis that tells their rank and keeps digits."""
    size = len(moments.shift)

    def products_in(change: Change) -> Floats:
        if not len(change.positions):
            return moments.products
        return changed_products(rows, moments.shift, change)

    return settle_basis(
        products_in,
        no_change(size),
        column_noise(moments),
        np.arange(size) < (not intercept) if held is None else held,
        _care_for(rows, size, solver).largest_growth,
        rows.dense_positions[1:] if solver == "qr" else None,
        rows,
    )


def settle_basis(
    products_in: Callable[[Change], Floats],
    change: Change,
    noise: Floats,
    excluded: Mask,
    largest_growth: float,
    forced: Integers | None = None,
    rows: Rows | None = None,
) -> tuple[Cholesky, Change]:
    """Repeat Cholesky QR until the rank is clear and no predictor's growth exceeds the largest.

    `products_in` gives the (s, s) Gram matrix of the columns after a change. The `excluded` columns
    are passed over, and the `forced` ones are changed in any case.
    """
    size, aliased, products = len(noise), excluded.copy(), products_in(change)
    for _ in range(_MOST_PASSES):
        tolerance = noise.copy()
        tolerance[change.positions] = matmul(abs(change.directions), noise)
        factor = factorise(products, tolerance, aliased, rows)
        aliased[:-1] = factor.growth[:-1] == ALIASED
        if _relies_on(change, aliased):
            change = no_change(size)
            products = products_in(change)
            continue
        doubtful = factor.growth > _WORTH_CHANGING
        if forced is not None and not len(change.positions):
            doubtful[forced] = True
        elif factor.growth[:-1].max() <= largest_growth:
            return factor, change
        doubtful[aliased] = doubtful[-1] = False
        if not doubtful.any():
            return factor, change
        positions = np.union1d(change.positions, np.flatnonzero(doubtful))
        change = Change(positions, express(factor.basis[positions], change))
        products = products_in(change)
    raise UnsettledRankError(
        "The columns are so nearly dependent that their rank cannot be settled. "
        "Remove some of them, or use poly() in place of raw powers."
    )


def _relies_on(change: Change, aliased: Mask) -> bool:
    """Say whether a working column was built from one that has since proved to be aliased."""
    return bool(change.directions[~aliased[change.positions]][:, aliased].any())


def assemble(
    moments: Moments,
    factor: Cholesky,
    change: Change,
    basis: Floats,
    coef: Floats,
    rss: float,
) -> Solution:
    """Gather the answer. `basis` is the factor's, expressed in the shifted columns."""
    lengths = factor.lower.diagonal()[:-1]
    kept = lengths > 0
    places = kept.nonzero()[0]
    whitening = factor.basis[places]
    whitening /= lengths[places, None]
    return Solution(
        shift=moments.shift,
        change=change,
        kept=kept,
        whitening=whitening,
        effects=factor.lower[-1].take(places),
        coef=coef,
        residual_direction=basis[-1].copy(),
        alias_direction=_alias_direction(moments, basis[1:-1][~kept[1:]]),
        rss=rss,
        inflated=_inflated(moments, factor, basis) if len(change.positions) else (),
    )


def _inflated(moments: Moments, factor: Cholesky, basis: Floats) -> tuple[int, ...]:
    """Return the positions of the kept columns whose VIF suggests a rounded dependence."""
    weights = reciprocal(factor.lower.diagonal()[:-1]) ** 2
    variances = np.einsum("ij,ij,i->j", basis[:-1, 1:-1], basis[:-1, 1:-1], weights)
    sum_sq = moments.centred_sum_sq if weights[0] else moments.products.diagonal()
    return tuple((np.flatnonzero(variances * sum_sq[1:-1] > SUSPECT_VIF) + 1).tolist())


def _alias_direction(moments: Moments, aliases: Floats) -> Floats:
    if not len(aliases):
        return np.zeros(len(moments.shift))
    slack = ESTIMABLE * np.sqrt(moments.products.diagonal()) + 10 * column_noise(moments)
    scale = matmul(abs(aliases), slack) / np.sqrt(moments.total_weight)
    # Uneven multiples, so that two broken aliases do not cancel.
    multiples = np.where(scale > 0, reciprocal(scale), 1e100) / np.sqrt(2.0 + np.arange(len(scale)))
    return matmul(multiples, aliases)


def log_likelihood(rss: Any, moments: Moments) -> Any:
    """Return the greatest log-likelihood of these rows, given the residual sum of squares."""
    with np.errstate(divide="ignore"):
        log_variance = np.log(rss) - math.log(moments.nobs)
    return (moments.log_weights - moments.nobs * (log_variance + math.log(math.tau) + 1)) / 2
