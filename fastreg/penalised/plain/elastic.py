"""The elastic net at given penalties, with each fold's errors and the duality gap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastreg.core.training import check_moments
from fastreg.data.folds import Folds
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats, take
from fastreg.data.rows import Rows
from fastreg.exceptions import ConvergenceWarning, warn
from fastreg.kernels.paths.coordinate import EXACT_TOL
from fastreg.passes.blas import matmul
from fastreg.passes.fold_moments import FoldMoments, summarise_folds
from fastreg.penalised.column_path import ColumnPaths
from fastreg.penalised.column_store import ColumnStore
from fastreg.penalised.gaussian_paths import suits_summary
from fastreg.penalised.gram_path import SummaryProblem, fold_losses
from fastreg.penalised.penalty import FoldLoss, Settings
from fastreg.penalised.plain.predictors import Predictors
from fastreg.penalised.plain.tall import Centred
from fastreg.progress import Progress


class Slope(NamedTuple):
    """The weighted means of the residuals times each column, and of their squares."""

    scores: Floats
    mean_sq: float


class FromSummary:
    def __init__(
        self, rows: Rows, moments: Moments, folds: FoldMoments | None, intercept: bool
    ) -> None:
        self._rows, self._moments, self._folds, self._intercept = rows, moments, folds, intercept

    def _problem(self, settings: Settings) -> SummaryProblem:
        return SummaryProblem(self._moments, settings, self._intercept, lambda: self._rows)

    def solve(self, settings: Settings) -> tuple[Floats, Floats]:
        """Return the coefficients and the miss at each λ."""
        problem = self._problem(settings)
        coefs, violations = problem.solve(problem.grid(), lambda _: None)
        return problem.original(coefs), violations

    def validate(self, settings: Settings) -> list[FoldLoss]:
        problem, folds = self._problem(settings), self._folds
        assert folds is not None
        with Progress("Path", len(folds.folds)) as progress:
            return fold_losses(self._rows, problem, problem.grid(), folds, progress)

    def slope(self, slopes: Floats) -> Slope:
        centred, weight = Centred.of(self._moments, self._intercept), self._moments.total_weight
        scores = centred.scores[0] - matmul(centred.gram, slopes)
        total = self._moments.products[-1, -1] - weight * centred.target_leads[0] ** 2
        rss = total - matmul(slopes, centred.scores[0] + scores)
        return Slope(scores / weight, max(float(rss), 0.0) / weight)


class FromColumns:
    def __init__(
        self, rows: Rows, store: ColumnStore, folds: Folds | None, intercept: bool
    ) -> None:
        self._rows, self._store, self._folds, self._intercept = rows, store, folds, intercept

    def solve(self, settings: Settings) -> tuple[Floats, Floats]:
        trace = ColumnPaths(self._rows, settings, self._intercept).solve(None, False)[0]
        return trace.coefs, trace.violations

    def validate(self, settings: Settings) -> list[FoldLoss]:
        return ColumnPaths(self._rows, settings, self._intercept).solve(self._folds, False)[1]

    def slope(self, slopes: Floats) -> Slope:
        rows, used = self._rows, np.flatnonzero(slopes)
        assert rows.response is not None
        shares = (
            np.ones(rows.n_rows) if rows.weights is None else take(rows.weights, 0, rows.n_rows)
        )
        shares = shares / shares.sum()
        store, residuals = self._store, take(rows.response, 0, rows.n_rows).astype(float)
        residuals -= (
            store.matrix @ slopes if store.is_sparse else matmul(slopes[used], store.lines(used))
        )
        for _ in range(2 * self._intercept):  # the second removes what rounding left
            residuals -= matmul(shares, residuals)
        weighted = shares * residuals
        return Slope(store.products(weighted[None])[0], float(matmul(weighted, residuals)))


def duality_gap(slopes: Floats, at: Slope, l1: float, l2: float, positive: bool) -> float:
    """Bound how far the objective is above its least, by the residuals scaled to be feasible."""
    scores = at.scores - l2 * slopes
    if not l1:
        left = np.where(positive & (slopes == 0), scores.clip(0.0), scores)
        return float(matmul(left, left) / (2 * l2 or 1.0))
    largest = float((scores if positive else abs(scores)).max())
    scale = l1 / max(largest, l1)
    squares = at.mean_sq + l2 * matmul(slopes, slopes)
    gap = squares * (1 - scale) ** 2 / 2 + l1 * abs(slopes).sum() - scale * matmul(slopes, scores)
    return max(float(gap), 0.0)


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


def _warn_of_violations(alphas: Floats, violations: Floats) -> None:
    if not (reached := violations <= 1).all():
        warn(
            f"The fit missed its tolerance at alpha={alphas[reached.argmin()]:.4g}. Use a larger "
            "alpha, or remove columns that are nearly dependent.",
            ConvergenceWarning,
        )


def _solve(
    solver: FromSummary | FromColumns, width: int, alpha: float, net: Net
) -> tuple[Floats, float]:
    lambdas = np.array([alpha], float)
    (coef,), violations = solver.solve(net.settings(width, lambdas))
    _warn_of_violations(lambdas, violations)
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
        _warn_of_violations(grid, np.max([loss[2] for loss in losses], axis=0))
        errors.append(np.column_stack([loss[0] for loss in losses]))
    best = np.unravel_index(np.mean(errors, axis=2).argmin(), grids.shape)
    net, alpha = nets[best[0]], float(grids[best])
    return Chosen(*_solve(solver, given.width, alpha, net), net, alpha, grids, np.array(errors))
