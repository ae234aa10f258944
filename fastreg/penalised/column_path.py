"""Paths from the columns of wide or sparse data: that of all rows, and each fold's in step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fastreg.data.folds import Split
from fastreg.data.parts import Floats
from fastreg.lazy import lazy
from fastreg.penalised.column_problem import ColumnProblem, Grid, Solved
from fastreg.penalised.column_store import complete
from fastreg.penalised.path_model import Advance
from fastreg.penalised.penalty import Trace, as_reported, with_stepping_stones
from fastreg.penalised.tuning import FoldLoss, Judge, split_losses
from fastreg.penalised.working_sets import Tracker, finish, null_scores


class _Recorder:
    """Gathers a path's coefficients and deviances; or with a `judge`, its held-out losses."""

    def __init__(
        self, problem: ColumnProblem, count: int, weights: Floats, judge: Judge | None = None
    ) -> None:
        self.problem, self.judge, self._rows = problem, judge, np.flatnonzero(weights)
        self._weights, self._count = weights[self._rows], problem.loss.n_predictors
        self._coefs = np.zeros((count * self._count, 0 if judge else problem.store.width + 1))
        self._losses = np.empty((count, len(self._rows) if judge and judge.by_row else 1))
        self._violations = np.zeros(count)

    def trace(self, lambdas: Floats) -> Trace:
        coefs, deviances = (
            as_reported(self._coefs, self._count),
            self._losses[:, 0] * self._weights.sum(),
        )
        return Trace(lambdas, coefs, deviances, self._violations, self.problem.scaling.spreads)

    def losses(self) -> list[FoldLoss]:
        by_row = self.judge is not None and self.judge.by_row
        weights = self._weights if by_row else self._weights.sum(keepdims=True)
        return split_losses(self._losses, weights, self._violations)

    def record(self, first: int, solved: Solved) -> None:
        problem, stop = self.problem, first + len(solved.violations)
        self._violations[first:stop] = solved.violations
        if self.judge is None:
            self._losses[first:stop, 0] = problem.deviances(solved.predictors)
            problem.write_original(solved, self._coefs[first * self._count : stop * self._count])
            return
        eta = solved.predictors.reshape(-1, problem.store.n_rows).take(self._rows, axis=1)
        given = eta * problem.target_unit, problem.target[self._rows] * problem.target_unit
        self._losses[first:stop] = self.judge.losses([self.judge.tally(*given, self._weights)])[0]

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
    def _null_scores(self) -> Floats:
        return self._null[1] * np.repeat(self._whole.scaling.inverse, self._whole.loss.n_predictors)

    @lazy
    def lambdas(self) -> Floats:
        whole = self._whole
        if whole.settings.lambdas is not None:
            return whole.settings.lambdas.copy()
        scores = whole.grid_scores(self._null_scores)
        return whole.settings.grid(whole.penalty, scores, whole.data.nobs < self._store.width)

    @lazy
    def _grid(self) -> Grid:
        largest = self._whole.settings.largest_lambda(self._whole.penalty, self._null_scores)
        return Grid(*with_stepping_stones(self.lambdas, largest))

    def trace(self, advance: Advance = lambda _: None) -> Trace:
        return (self._own or self._solve([], advance)).trace(self.lambdas)

    def held_out(self, splits: Sequence[Split], judge: Judge, advance: Advance) -> list[FoldLoss]:
        data, count = self._whole.data, len(self.lambdas)
        trains = np.array([complete(data.rows, split.train) for split in splits])
        tests = (complete(data.rows, split.test) * data.weights for split in splits)
        recorders = [
            _Recorder(self._whole.under(weighting), count, test, judge)
            for weighting, test in zip(data.weightings(trains * data.weights), tests, strict=True)
        ]
        self._solve(recorders, advance)
        return [loss for recorder in recorders for loss in recorder.losses()]

    def _solve(self, recorders: list[_Recorder], advance: Advance) -> _Recorder:
        """Fill in these paths, and that of all rows if it is not yet solved. Return the latter."""
        whole, store = self._whole, self._store
        if (own := self._own) is None:
            count, weights = len(self.lambdas), whole.data.weights
            own = self._own = _Recorder(whole, count, weights)
            recorders = [own, *recorders]
        recorders = [each for each in recorders if not self._solve_directly(each, advance)]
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

    def _solve_directly(self, recorder: _Recorder, advance: Advance) -> bool:
        """Fill in a path without working sets, which a ridge would fill, and say if it did."""
        problem = recorder.problem
        if problem.settings.is_ridge:
            solved = problem.ridge_in_row_space(self._grid, recorder.judge is None, advance)
        elif (solved := problem.at_few_lambdas()) is not None:
            advance(1.0)
        if solved is not None:
            recorder.record(0, solved)
        return solved is not None
