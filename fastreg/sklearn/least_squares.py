"""Least squares, and choosing a solver for a ridge."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
import sklearn
from sklearn import linear_model

from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, RankWarning, warn
from fastreg.linalg.least_squares import solve
from fastreg.linalg.solution import Solution
from fastreg.linear.multi_response import summarised
from fastreg.linear.response_panels import Cross, Responses, Solutions, solve_responses
from fastreg.penalised.multi_ridge import MinimumNorm, TallRidge, WideRidge
from fastreg.sklearn.base import Adapter, fitting
from fastreg.sklearn.elastic import Net, NetFitter
from fastreg.sklearn.generalised import fit_path
from fastreg.sklearn.inputs import read_y, result_dtype
from fastreg.sklearn.predictors import Predictors

_LARGEST_SPARSE = 400  # the side of a square matrix, beyond which iteration is the faster
_LOOSEST_TOL = 1e-6
_CUTS_AT_TOL = not sklearn.__version__.startswith(("1.7.", "1.8."))  # on dense X


def as_columns(y: Array) -> Array:
    return y.reshape(len(y), -1)


def descending_order(alphas: Floats) -> tuple[Floats, Array]:
    """Return the alphas in descending order, and the place of each among those."""
    order = np.argsort(-alphas)
    return alphas[order], np.argsort(order)


def tall_ridge(given: Predictors, Y: Array, moments: Moments | None = None) -> TallRidge:
    """Summarise the rows, unless one response's `moments` are known."""
    intercept = given.intercept
    if Y.shape[1] > 1:
        responses = Responses.of_table(given.source, Y)
        rows = given.rows(np.broadcast_to(0.0, given.n_rows))
        panels, summary = summarised(responses, given.design, rows)
        known = responses, rows, panels, summary, intercept, "auto"
        return TallRidge(rows, *summary, intercept, lambda: solve_responses(*known))
    rows = given.rows(Y[:, 0])
    own, solution = given.summarise(rows) if moments is None else (moments, None)

    def least_squares() -> tuple[Solution, Solutions]:
        found = solution or solve(rows, own, intercept, "auto")
        parts = found.effects, found.coef, found.residual_direction, found.rss
        return found, Solutions(*(np.asarray(part)[None] for part in parts))

    return TallRidge(rows, own, Cross(own.shift[-1:], own.products[-1:]), intercept, least_squares)


def _wide(given: Predictors, Y: Array) -> WideRidge:
    return WideRidge(given.store, Y, given.all_weights, given.intercept)


def direct_solver(given: Predictors, Y: Array) -> TallRidge | WideRidge:
    return tall_ridge(given, Y) if given.n_rows > given.width else _wide(given, Y)


def needs_iteration(given: Predictors) -> bool:
    return given.is_sparse and min(given.n_rows, given.width) > _LARGEST_SPARSE


def _iterated(given: Predictors, Y: Array, tol: float) -> Floats:
    coefs, converged = _wide(given, Y).iterate(min(tol, _LOOSEST_TOL))
    if not converged:
        warn("LSQR missed its tolerance. Scale the columns, or add a penalty.", ConvergenceWarning)
    return coefs


def _iterated_ridge(given: Predictors, y: Array, alpha: float, tol: float) -> Floats:
    if not alpha:
        return _iterated(given, y[:, None], tol)
    return fit_path(given, y, {}, alpha / given.total_weight, Net(0.0, False, tol))[0]


def _fit_minimum_norm(given: Predictors, Y: Array, tol: float) -> MinimumNorm:
    """For dense X, singular values under `tol` of the largest count as zero.

    For sparse X, `tol` is that of any iteration, after which there are no singular values.
    """
    if needs_iteration(given):
        return MinimumNorm(_iterated(given, Y, tol), np.zeros(0), 0, 0)
    result = direct_solver(given, Y).minimum_norm(0.0 if given.is_sparse else tol)
    if result.n_ignored > 0:
        warn(
            f"As in scikit-learn, tol={tol:g} ignores {result.n_ignored:,} of the directions in X, "
            "although they are more than rounding. Scale the columns, or pass tol=0, to fit them.",
            RankWarning,
        )
    return result


def fit_ridge(given: Predictors, Y: Array, alphas: Floats, positive: bool, tol: float) -> Floats:
    """`alphas` has a penalty for each response."""
    if positive:
        pairs = zip(Y.T, alphas / given.total_weight, strict=True)
        return np.array([NetFitter(given, y).fit(Net(0.0, True, tol), lam)[0] for y, lam in pairs])
    if needs_iteration(given):
        return np.vstack(
            [_iterated_ridge(given, *pair, tol) for pair in zip(Y.T, alphas, strict=True)]
        )
    return direct_solver(given, Y).solve(alphas)


class LinearRegression(Adapter, linear_model.LinearRegression):
    """scikit-learn's `LinearRegression`: least squares, with the shortest solution if many fit."""

    _honoured: ClassVar = {"positive"}

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one response, or one for each column of y."""
        with self._reading(X, y, sample_weight) as given:
            y = read_y(self, given.X, y, several=True)
            Y = as_columns(y)
            if self.positive:
                coefs = fit_ridge(given, Y, np.zeros(Y.shape[1]), True, self.tol)
            else:
                coefs, singular, rank, _ = _fit_minimum_norm(
                    given, Y, self.tol * (given.is_sparse or _CUTS_AT_TOL)
                )
            if self.positive or given.is_sparse:
                for name in "rank_", "singular_":
                    self.__dict__.pop(name, None)
            else:
                self.rank_, self.singular_ = rank, singular.astype(result_dtype(given.X))
            self._keep(given, coefs, y, is_flat=y.ndim == 1)
        return self
