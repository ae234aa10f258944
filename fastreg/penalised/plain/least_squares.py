"""Least squares and ridge regression, by whichever solver suits the shape of X.

Y has a column for each response, and a ridge's penalty is alpha times the squared slopes, beside
the weighted sum of squared residuals.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.core.training import check_moments
from fastreg.data.folds import Folds
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, RankWarning, warn
from fastreg.linalg.least_squares import solve
from fastreg.linalg.solution import Solution
from fastreg.linear.multi_response import summarised
from fastreg.linear.response_panels import Responses, Solutions, solve_responses
from fastreg.passes.fold_moments import summarise_folds
from fastreg.penalised.gaussian_paths import suits_summary
from fastreg.penalised.plain.algebra import LeftOut, MinimumNorm
from fastreg.penalised.plain.elastic import Net, fit_net
from fastreg.penalised.plain.generalised import fit_generalised
from fastreg.penalised.plain.predictors import Predictors
from fastreg.penalised.plain.tall import Centred, Tall, ridge_fold_errors
from fastreg.penalised.plain.wide import Wide

_LARGEST_SPARSE = 400  # the side of a square matrix, beyond which iteration is the faster
_LOOSEST_TOL = 1e-6


def _alone(solution: Solution) -> tuple[Solution, Solutions]:
    lines = solution.effects, solution.coef, solution.residual_direction, solution.rss
    return solution, Solutions(*(np.asarray(line)[None] for line in lines))


def _tall(given: Predictors, Y: Array, moments: Moments | None = None) -> Tall:
    intercept = given.intercept
    if Y.shape[1] > 1:
        responses = Responses.of_table(given.source, Y)
        rows = given.rows(np.broadcast_to(0.0, given.n_rows))
        panels, summary = summarised(responses, given.design, rows)
        known = responses, rows, panels, summary, intercept, "auto"
        return Tall(rows, Centred(*summary, intercept), lambda: solve_responses(*known))
    rows = given.rows(Y[:, 0])
    own, solution = given.summarise(rows) if moments is None else (moments, None)
    centred = Centred.of(own, intercept)
    return Tall(rows, centred, lambda: _alone(solution or solve(rows, own, intercept, "auto")))


def _wide(given: Predictors, Y: Array) -> Wide:
    return Wide(given.store, Y, given.all_weights, given.intercept)


def _direct(given: Predictors, Y: Array) -> Tall | Wide:
    return _tall(given, Y) if given.n_rows > given.width else _wide(given, Y)


def _needs_iteration(given: Predictors) -> bool:
    return given.is_sparse and min(given.n_rows, given.width) > _LARGEST_SPARSE


def _iterated(given: Predictors, Y: Array, tol: float) -> Floats:
    coefs, converged = _wide(given, Y).iterate(min(tol, _LOOSEST_TOL))
    if not converged:
        warn("LSQR missed its tolerance. Scale the columns, or add a penalty.", ConvergenceWarning)
    return coefs


def _iterated_ridge(given: Predictors, y: Array, alpha: float, tol: float) -> Floats:
    if not alpha:
        return _iterated(given, y[:, None], tol)
    mean = float(np.average(y, weights=given.weights)) * given.intercept
    unit = float(np.average((y - mean) ** 2, weights=given.weights)) ** 0.5 or 1.0
    lam, net = alpha / given.total_weight, Net(0.0, False, tol)
    coefs = fit_generalised(given, (y - mean) / unit, "gaussian", lam, net).coefs * unit
    coefs[0, 0] += mean
    return coefs


def fit_minimum_norm(given: Predictors, Y: Array, tol: float) -> MinimumNorm:
    """For dense X, singular values under `tol` of the largest count as zero.

    For sparse X, `tol` is that of any iteration, after which there are no singular values.
    """
    if _needs_iteration(given):
        return MinimumNorm(_iterated(given, Y, tol), np.zeros(0), 0, 0)
    result = _direct(given, Y).minimum_norm(0.0 if given.is_sparse else tol)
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
        return np.array([fit_net(given, y, lam, Net(0.0, True, tol))[0] for y, lam in pairs])
    if _needs_iteration(given):
        return np.vstack(
            [_iterated_ridge(given, *pair, tol) for pair in zip(Y.T, alphas, strict=True)]
        )
    return _direct(given, Y).ridge(alphas)


def ridge_left_out(
    given: Predictors, Y: Array, alphas: Floats, keeps_errors: bool
) -> tuple[LeftOut, Any]:
    """Return the leave-one-out results, and a function that solves for a penalty by response."""
    solver = _direct(given, Y)
    return solver.left_out(Y, alphas, keeps_errors), solver.ridge


def ridge_on_folds(
    given: Predictors, y: Array, alphas: Floats, folds: Folds
) -> tuple[Floats, Floats, Any] | None:
    """Return `ridge_fold_errors` and such a function, unless summaries do not suit the data."""
    rows, n_cells = given.rows(y), sum(partition.n_cells for partition in folds.partitions)
    is_tall = given.n_rows > 2 * given.width and not _needs_iteration(given)
    if not (is_tall and alphas.all() and suits_summary(rows, given.width, n_cells)):
        return None
    summaries = summarise_folds(rows, folds, given.intercept)
    solver = _tall(given, y[:, None], check_moments(given.design, summaries.total))
    return *ridge_fold_errors(rows, summaries, alphas, given.intercept), solver.ridge
