"""The elastic net at one penalty, given or chosen on folds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastreg.data.folds import Folds
from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, warn
from fastreg.kernels.penalty import EXACT_TOL
from fastreg.models.penalised.gaussian import suits_summary
from fastreg.models.plain.predictors import Predictors
from fastreg.models.summaries import check_moments
from fastreg.passes.folds import summarise_folds
from fastreg.solvers.paths.penalty import Settings
from fastreg.solvers.plain.elastic import FromColumns, FromSummary, duality_gap

USUAL_TOL = 1e-4  # scikit-learn's, which our own defaults exceed
_TIGHTEST_TOL = 1e-10
_LEAST_ALPHA = float(np.finfo(float).resolution)
_WIDEST_FOR_ONE = 300  # columns; on more, a single penalty does not repay the cross-products


class Net(NamedTuple):
    """A penalty, apart from its strength."""

    l1_ratio: float
    positive: bool
    tol: float

    @property
    def path_tol(self) -> float | None:
        return None if self.tol >= USUAL_TOL else min(max(self.tol, _TIGHTEST_TOL), EXACT_TOL)

    def settings(self, width: int, lambdas: Floats) -> Settings:
        shape, tol = (float(self.l1_ratio), 1.0, np.ones(width)), self.path_tol
        return Settings(*shape, False, bool(self.positive), tol, lambdas, len(lambdas), None)


class Chosen(NamedTuple):
    coef: Floats
    gap: float
    net: Net
    alpha: float
    alphas: Floats  # by net, descending
    errors: Floats  # held-out mean squares, by net, alpha and fold


def _solver(given: Predictors, y: Array, folds: Folds | None) -> FromSummary | FromColumns:
    rows, intercept = given.rows(y), given.intercept
    n_cells = 0 if folds is None else sum(partition.n_cells for partition in folds.partitions)
    is_repaid = folds is not None or given.width <= max(_WIDEST_FOR_ONE, given.n_rows / 50)
    if not (is_repaid and suits_summary(rows, given.width, n_cells)):
        return FromColumns(rows, given.store, folds, intercept)
    if folds is None:
        return FromSummary(rows, given.summarise(rows)[0], None, intercept)
    summaries = summarise_folds(rows, folds, intercept)
    return FromSummary(rows, check_moments(given.design, summaries.total), summaries, intercept)


def _warn_of_misses(alphas: Floats, misses: Floats) -> None:
    if not (reached := misses <= 1).all():
        warn(
            f"The fit missed its tolerance at alpha={alphas[reached.argmin()]:.4g}. Use a larger "
            "alpha, or remove columns that are nearly dependent.",
            ConvergenceWarning,
        )


def _solve(
    solver: FromSummary | FromColumns, width: int, alpha: float, net: Net
) -> tuple[Floats, float]:
    lambdas = np.array([alpha], float)
    (coef,), misses = solver.solve(net.settings(width, lambdas))
    _warn_of_misses(lambdas, misses)
    penalty = alpha * net.l1_ratio, alpha * (1 - net.l1_ratio), net.positive
    return coef, duality_gap(coef[1:], solver.slope(coef[1:]), *penalty)


def fit_net(given: Predictors, y: Array, alpha: float, net: Net) -> tuple[Floats, float]:
    """Return the coefficients and their duality gap."""
    return _solve(_solver(given, y, None), given.width, alpha, net)


def _grid(scores: Floats, net: Net, count: int, ratio: float) -> Floats:
    if not net.l1_ratio:
        raise ValueError("No grid starts where l1_ratio=0 leaves every slope zero; pass alphas=.")
    largest = (scores if net.positive else abs(scores)).max() / net.l1_ratio
    if largest <= _LEAST_ALPHA:
        return np.full(count, _LEAST_ALPHA)
    return -np.sort(-np.geomspace(largest, largest * ratio, count))


def choose_net(
    given: Predictors,
    y: Array,
    nets: Sequence[Net],
    alphas: Floats | tuple[int, float],
    folds: Folds,
) -> Chosen:
    """Fit where the folds' mean error is least. `alphas` may be a count and a last over first."""
    solver, errors = _solver(given, y, folds), []
    if isinstance(alphas, tuple):
        scores = solver.slope(np.zeros(given.width)).scores
        grids = np.array([_grid(scores, net, *alphas) for net in nets])
    else:
        grids = np.tile(alphas, (len(nets), 1))
    for net, grid in zip(nets, grids, strict=True):
        if len(losses := solver.validate(net.settings(given.width, grid))) < len(folds):
            raise ValueError("cv has a fold whose held-out rows all have zero weight; use others.")
        _warn_of_misses(grid, np.max([loss[2] for loss in losses], axis=0))
        errors.append(np.column_stack([loss[0] for loss in losses]))
    best = np.unravel_index(np.mean(errors, axis=2).argmin(), grids.shape)
    net, alpha = nets[best[0]], float(grids[best])
    return Chosen(*_solve(solver, given.width, alpha, net), net, alpha, grids, np.array(errors))
