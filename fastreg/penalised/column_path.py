"""Paths from the columns of wide or sparse data: that of all rows, and each fold's in step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fastreg.data.folds import Split
from fastreg.data.parts import Floats
from fastreg.kernels.paths.coordinate import kkt_violation
from fastreg.lazy import lazy
from fastreg.passes.blas import one_blas_thread
from fastreg.penalised.column_problem import Advance, ColumnProblem, Grid, Solved
from fastreg.penalised.column_store import ChosenColumns, complete
from fastreg.penalised.likelihood import Likelihood
from fastreg.penalised.penalty import (
    DEFAULT_TOL,
    FEW_LAMBDAS,
    FoldLoss,
    Settings,
    Trace,
    part_of,
    pool,
    split_losses,
    with_stepping_stones,
)
from fastreg.penalised.quasi_newton import Objective, minimise_to_kkt
from fastreg.penalised.working_sets import Tracker, finish, null_scores

_SMALLEST_QUASI_NEWTON = 500  # rows and columns; below that, a square matrix of them is cheap


class _Recorder:
    """Gathers one path's mean deviance on some rows, or on each, and perhaps its coefficients."""

    def __init__(
        self, problem: ColumnProblem, count: int, weights: Floats, *, held_out: bool, by_row: bool
    ) -> None:
        self.problem, self.held_out, self._by_row = problem, held_out, by_row
        self._rows = np.flatnonzero(weights)
        self._weights = weights[self._rows]
        self.coefs = np.zeros((count, 0 if held_out else problem.store.width + 1))
        self._deviances = np.empty((count, len(self._rows) if by_row else 1))
        self._violations = np.zeros(count)

    def losses(self) -> list[FoldLoss]:
        weights = self._weights if self._by_row else self._weights.sum(keepdims=True)
        return split_losses(self._deviances, weights, self._violations)

    def record(self, first: int, solved: Solved) -> None:
        span = slice(first, first + len(solved.violations))
        deviances = self.problem.deviances(solved.predictors, self._rows, held_out=self.held_out)
        self._deviances[span] = pool(deviances, self._weights, self._by_row)[0]
        self._violations[span] = solved.violations
        if not self.held_out:
            self.problem.write_original(solved, self.coefs[span])

    def record_given(self, grid: Grid, first: int, solved: Solved) -> None:
        """Refine and record those of a stretch of stepping stones that were asked for."""
        span = slice(first, first + len(solved.violations))
        if (given := grid.given[span]).any():
            solved = solved.only(given)
            self.problem.refine(grid.stones[span][given], solved)
            self.record(int(grid.given[:first].sum()), solved)


class ColumnPath:
    """`track` begins a problem's path by working sets."""

    folds_at_once = 12

    def __init__(self, whole: ColumnProblem, track: Callable[..., Tracker] = Tracker) -> None:
        self._whole, self._track, self._store = whole, track, whole.store
        self._own: _Recorder | None = None  # the path of all rows, once it is solved

    @lazy
    def _null(self) -> tuple[Tracker, Floats]:
        """The tracker of all rows at its null fit, and its scores."""
        tracker = self._track(self._whole)
        return tracker, null_scores(self._store, [tracker])[0]

    @lazy
    def lambdas(self) -> Floats:
        whole = self._whole
        if whole.settings.lambdas is not None:
            return whole.settings.lambdas.copy()
        scores = whole.grid_scores(self._null[1] * whole.scaling.inverse)
        return whole.settings.grid(whole.penalty, scores, whole.data.nobs < self._store.width)

    @lazy
    def _grid(self) -> Grid:
        whole = self._whole
        largest = whole.settings.largest_lambda(
            whole.penalty, self._null[1] * whole.scaling.inverse
        )
        return Grid(*with_stepping_stones(self.lambdas, largest))

    def trace(self, advance: Advance = lambda _: None) -> Trace:
        own = self._own or self._solve([], advance)
        ((mean, weight, violations),) = own.losses()
        return Trace(self.lambdas, own.coefs, mean * weight, violations)

    def held_out(self, splits: Sequence[Split], by_row: bool, advance: Advance) -> list[FoldLoss]:
        data, count = self._whole.data, len(self.lambdas)
        trains = np.array([complete(data.rows, split.train) for split in splits])
        tests = (complete(data.rows, split.test) * data.weights for split in splits)
        recorders = [
            _Recorder(self._whole.under(weighting), count, test, held_out=True, by_row=by_row)
            for weighting, test in zip(data.weightings(trains * data.weights), tests, strict=True)
        ]
        self._solve(recorders, advance)
        return [loss for recorder in recorders for loss in recorder.losses()]

    def _solve(self, recorders: list[_Recorder], advance: Advance) -> _Recorder:
        """Fill in these paths, and that of all rows if it is not yet solved. Return the latter."""
        whole, store = self._whole, self._store
        if (own := self._own) is None:
            count, weights = len(self.lambdas), whole.data.weights
            own = self._own = _Recorder(whole, count, weights, held_out=False, by_row=False)
            recorders = [own, *recorders]
        if whole.settings.is_ridge:
            recorders = [each for each in recorders if not self._solve_ridge(each, advance)]
        if not recorders:
            return own
        starts = [self._null] if recorders[0] is own else []
        if others := [self._track(each.problem) for each in recorders[len(starts) :]]:
            starts += zip(others, null_scores(store, others), strict=True)
        grid = self._grid
        for recorder, (tracker, scores) in zip(recorders, starts, strict=True):
            tracker.begin(grid.stones, scores, partial(recorder.record_given, grid))
        finish(store, [each for each, _ in starts], lambda count: advance(count / len(grid.stones)))
        return own

    def _solve_ridge(self, recorder: _Recorder, advance: Advance) -> bool:
        """Fill in a ridge's path without working sets, which it would fill, and say if it did."""
        problem = recorder.problem

        def in_row_space() -> Solved | None:
            return problem.ridge_in_row_space(self._grid, not recorder.held_out, advance)

        def by_quasi_newton() -> Solved | None:
            suits = suits_quasi_newton(problem.settings, self._store.n_rows, self._store.width)
            return _by_quasi_newton(problem, self.lambdas, advance) if suits else None

        # Dense columns are often correlated, and then iterating loses to the kernel.
        if problem.is_quadratic or not self._store.is_sparse:
            solved = in_row_space() or by_quasi_newton()
        else:
            solved = by_quasi_newton() or in_row_space()
        if solved is not None:
            recorder.record(0, solved)
        return solved is not None


def suits_quasi_newton(settings: Settings, n_rows: int, width: int) -> bool:
    """Say whether this is a ridge at a few λ, on so much data that no square matrix is cheap."""
    lambdas = settings.lambdas
    is_few = lambdas is not None and len(lambdas) <= FEW_LAMBDAS and bool(lambdas.all())
    return settings.is_ridge and is_few and min(n_rows, width) >= _SMALLEST_QUASI_NEWTON


def _by_quasi_newton(problem: ColumnProblem, lambdas: Floats, advance: Advance) -> Solved | None:
    """Solve a ridge at each λ from the last, or give up if one fails its KKT conditions."""
    store, scaling, settings, unit = (
        problem.store,
        problem.scaling,
        problem.settings,
        problem.loss_unit,
    )
    columns = np.flatnonzero(scaling.inverse)
    inverse, ones = scaling.inverse[columns], np.ones(len(columns))
    penalty = part_of(replace(settings, tol=settings.tol or DEFAULT_TOL).penalty(scaling), columns)
    matrix, centres = store.by_row(columns, scaling.centres)
    vectors = problem.target, problem.weights
    likelihood = Likelihood(problem.loss, matrix, *vectors, store.threads, problem.offset)
    likelihood.centre_at(centres, inverse**-2.0)

    def get_gram() -> Floats:
        unscaled = ChosenColumns(store, columns, scaling.centres, np.ones(store.width))
        return unscaled.gram(problem.weights)

    def violation(lam: float, gradient: Floats) -> float:
        # The gradient has the penalty's in it, so it is a score at a coefficient of zero.
        worst = kkt_violation(penalty, lam / unit, 0 * ones, gradient[0, 1:] * inverse / unit, ones)
        allowed = min(lam / unit * penalty.slack.min(initial=np.inf), penalty.most_slack) + 1e-14
        return float(np.maximum(worst, abs(gradient[0, 0]) / unit / allowed))

    # Give up once the passes have cost about as many nanoseconds as the kernel's route would.
    budget = store.n_rows**3 / 2 / len(lambdas) if store.n_rows < store.width else np.inf
    coef, parts = np.append(problem.start, 0 * ones)[None], []
    with one_blas_thread(), np.errstate(all="ignore"):
        for lam in lambdas.tolist():
            l2 = lam * penalty.l2 / inverse**2
            objective = Objective(likelihood, 0.0, l2, problem.intercept, get_gram)
            coef, worst = minimise_to_kkt(objective, coef, partial(violation, lam), budget)
            if not worst <= 1:
                return None
            parts.append((coef[0, 1:] / inverse, coef[0, 0], likelihood.predictors(coef)[0], worst))
    solved = Solved(columns, *map(np.array, zip(*parts, strict=True)))
    if problem.offset is not None:
        solved.predictors[:] += problem.offset
    problem.refine(lambdas, solved)
    advance(1.0)
    return solved
