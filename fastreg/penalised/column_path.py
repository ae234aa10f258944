"""A Gaussian path and its cross-validation, from the columns of wide or sparse data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from fastreg.data.folds import Folds
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.exceptions import NO_WEIGHT
from fastreg.linalg.ridge import KernelRidge, effective_df
from fastreg.passes.blas import matmul
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.column_store import column_store, complete
from fastreg.penalised.freedom import degrees_of_freedom, ranks, twin_numbers
from fastreg.penalised.penalty import (
    FEWEST_FOLD_ROWS,
    CvCurve,
    FoldLoss,
    Settings,
    Trace,
    check_fold_count,
    part_of,
    with_stepping_stones,
)
from fastreg.penalised.refinement import Root, doubts, settle
from fastreg.penalised.working_sets import ColumnProblem, Solved, Tracker, finish, null_scores
from fastreg.progress import Progress

LARGEST_DECOMPOSED = 4000  # the side of a square matrix
_LARGEST_SPARSE_RIDGE = 1500  # rows, beyond which coordinate descent is much the faster
_PATHS_AT_ONCE = 12


class _Outcome:
    """Gathers what is wanted of one path: its errors under some weights, and any coefficients."""

    def __init__(
        self, problem: ColumnProblem, weights: Floats, coefs: Floats, *, by_row: bool = False
    ) -> None:
        """`coefs` has a line of zeros for each λ, which is empty if they are not wanted."""
        self.problem, self.coefs, self.violations = problem, coefs, np.zeros(len(coefs))
        self._scored = np.flatnonzero(weights)
        self._row_weights = weights[self._scored]
        self._weights = self._row_weights if by_row else self._row_weights.sum(keepdims=True)
        self._losses = np.empty((len(coefs), len(self._weights)))

    def losses(self) -> list[FoldLoss]:
        """Return the mean squared error of all the rows, or of each."""
        return [
            (*pair, self.violations) for pair in zip(self._losses.T, self._weights, strict=True)
        ]

    def record(self, first: int, solved: Solved) -> None:
        lines = slice(first, first + len(solved.violations))
        squares = solved.residuals.take(self._scored, axis=1) ** 2
        if len(self._weights) == 1:
            squares = matmul(squares, self._row_weights[:, None]) / self._weights
        self._losses[lines] = squares * self.problem.scaling.unit**2
        self.violations[lines] = solved.violations
        if self.coefs.size:
            self.problem.write_original(solved.columns, solved.coefs, self.coefs[lines])

    def recorder(self, lambdas: Floats, given: Mask) -> Callable[[int, Solved], None]:
        """Return a `record` for a longer grid, in which ours are the `given` λ."""

        def record(first: int, solved: Solved) -> None:
            lines = slice(first, first + len(solved.violations))
            solved = solved.only(given[lines])
            _refine(self.problem, lambdas[lines][given[lines]], solved)
            self.record(int(given[:first].sum()), solved)

        return record


def _refine(problem: ColumnProblem, lambdas: Floats, solved: Solved) -> None:
    """Settle in place the solutions that rounding may have moved."""
    columns, coefs, residuals, violations = solved
    penalty, used = part_of(problem.penalty, columns), problem.scaling.inverse[columns] > 0

    def gram_of(places: Integers) -> Floats:
        return problem.select(columns[places]).gram(problem.weights)

    most_columns = min(
        int(np.count_nonzero(problem.weights)) - problem.intercept, LARGEST_DECOMPOSED
    )
    if not (found := doubts(gram_of, penalty, used, lambdas, coefs, most_columns)):
        return
    if len(columns) * max(len(columns), problem.store.n_rows) > LARGEST_DECOMPOSED**2:
        violations[list(found)] = np.maximum(violations[list(found)], list(found.values()))
        return
    lines, roots = problem.lines(columns), np.sqrt(problem.weights)
    root = Root(lines * roots, problem.target * roots)
    for k in found:
        violations[k] = settle(root, penalty, lambdas[k], coefs[k])
        residuals[k] = problem.target - matmul(coefs[k], lines)


class ColumnPaths:
    """The complete rows by column, and the problem that they pose."""

    def __init__(self, rows: Rows, settings: Settings, intercept: bool) -> None:
        self._rows, self._settings, self._intercept = rows, settings, intercept
        assert rows.response is not None
        self._response = complete(rows, rows.response).astype(float)
        self._weights = np.ones(len(self._response))
        if rows.weights is not None:
            self._weights = complete(rows, rows.weights).astype(float)
        with np.errstate(over="ignore", invalid="ignore"):
            if rows.offset is not None:
                self._response -= complete(rows, rows.offset)
            if not np.isfinite(self._response**2 * np.sqrt(self._weights)).all():
                raise NotFiniteError
        if not self._weights.any():
            raise ValueError(NO_WEIGHT)
        self._store = column_store(rows, centre=intercept)
        (self._whole,) = self._problems(self._weights[None])

    def _problems(self, weights: Floats) -> list[ColumnProblem]:
        weights = weights / weights.sum(axis=1, keepdims=True)
        shared = self._store, self._response
        return [
            ColumnProblem(*shared, line, (means, variances), self._settings, self._intercept)
            for line, means, variances in zip(weights, *self._store.moments(weights), strict=True)
        ]

    def totals(self) -> tuple[int, float, float]:
        """Return the number of rows used, their summed log weights, and the null deviance."""
        used = self._weights[self._weights > 0]
        return len(used), float(np.log(used).sum()), float(used.sum() * self._whole.null_mean_sq)

    def trace(self, folds: Folds | None) -> tuple[Trace, CvCurve | None]:
        trace, losses = self.solve(folds, folds is not None and folds.are_small(FEWEST_FOLD_ROWS))
        return trace, None if folds is None else CvCurve.of(losses)

    def solve(self, folds: Folds | None, by_row: bool) -> tuple[Trace, list[FoldLoss]]:
        """Return the path, and the held-out losses of each fold or of each of its rows."""
        whole, settings, used = self._whole, self._settings, self._weights > 0
        tracker = Tracker(whole)
        (scores,) = null_scores(self._store, [tracker])
        standardised = scores * whole.scaling.inverse
        is_wide = used.sum() < self._store.width
        lambdas = settings.grid(
            whole.penalty, settings.grid_scores(whole.scaling, standardised), is_wide
        )
        self._lambdas, self._largest = lambdas, settings.largest_lambda(whole.penalty, standardised)
        is_loo = folds is not None and folds.is_loo
        largest = _LARGEST_SPARSE_RIDGE if self._store.is_sparse and not is_loo else math.inf
        self._decomposes = settings.is_ridge and len(used) <= min(largest, LARGEST_DECOMPOSED)
        outcome = _Outcome(whole, self._weights, np.zeros((len(lambdas), self._store.width + 1)))
        with Progress("Path", 1 + len(folds or ())) as progress:
            ridge = self._solve_ridge(outcome, progress)
            waiting = [] if ridge else [(outcome, tracker, scores)]
            losses = self._left_out_losses(ridge) if ridge and is_loo else []
            for held_out in self._fold_outcomes(folds, by_row) if folds and not losses else ():
                others = [each for each in held_out if not self._solve_ridge(each, progress)]
                if trackers := [Tracker(each.problem) for each in others]:
                    waiting += zip(
                        others, trackers, null_scores(self._store, trackers), strict=True
                    )
                self._follow(waiting, progress)
                losses += [loss for each in held_out for loss in each.losses()]
            self._follow(waiting, progress)
        ((mean_sq, weight, violations),) = outcome.losses()
        return Trace(lambdas, outcome.coefs, mean_sq * weight, violations), losses

    def _follow(self, waiting: list[Any], progress: Progress) -> None:
        """Run the waiting paths in step, and empty the list."""
        lambdas, given = with_stepping_stones(self._lambdas, self._largest)
        for outcome, tracker, scores in waiting:
            tracker.begin(lambdas, scores, outcome.recorder(lambdas, given))
        trackers = [tracker for _, tracker, _ in waiting]
        finish(self._store, trackers, lambda count: progress.advance(count / len(lambdas)))
        waiting.clear()

    def _fold_outcomes(self, folds: Folds, by_row: bool) -> Iterator[list[_Outcome]]:
        def splits() -> Iterator[tuple[Floats, Mask]]:
            for number, masks in enumerate(folds.masks()):
                train, test = (complete(self._rows, mask) & (self._weights > 0) for mask in masks)
                if test.any():
                    folds.check_training(number, int(train.sum()))
                    yield self._weights * train, test

        check_fold_count(len(folds))
        remaining = splits()
        no_coefs = np.zeros((len(self._lambdas), 0))
        while some := list(islice(remaining, _PATHS_AT_ONCE)):
            problems = self._problems(np.array([weights for weights, _ in some]))
            yield [
                _Outcome(problem, self._weights * test, no_coefs, by_row=by_row)
                for problem, (_, test) in zip(problems, some, strict=True)
            ]

    def _left_out_losses(self, ridge: KernelRidge) -> list[FoldLoss]:
        """Use the closed form, or give none if a row alone decides an unpenalised coefficient."""
        squares = (ridge.left_out_errors() * self._whole.scaling.unit) ** 2
        pairs, no_violations = (
            zip(squares, self._weights[ridge.used], strict=True),
            0 * self._lambdas,
        )
        return [(*pair, no_violations) for pair in pairs] if np.isfinite(squares).all() else []

    def _solve_ridge(self, outcome: _Outcome, progress: Progress) -> KernelRidge | None:
        """Fill in a ridge path from one decomposition, if that is affordable and accurate."""
        problem, store = outcome.problem, self._store
        if not self._decomposes:
            return None
        l2, inverse = problem.penalty.l2, problem.scaling.inverse
        ridge, free = _kernel_ridge(problem, np.flatnonzero(inverse), l2, self._lambdas)
        if not ridge.is_accurate:
            return None
        shares, fixed_coefs, residuals = ridge.solve()
        coefs = np.zeros((len(shares), 0))
        if outcome.coefs.size:
            coefs = store.products(shares)
            coefs *= inverse / np.where(l2 > 0, l2, np.inf)
            coefs[:, free] = fixed_coefs[:, : len(free)]
        outcome.record(0, Solved(np.arange(store.width), coefs, residuals, outcome.violations))
        progress.advance()
        return ridge

    def df(self, trace: Trace) -> Floats:
        """Return the effective degrees of freedom, or NaN where that needs too large a matrix."""
        whole, store = self._whole, self._store

        def by_kernel(columns: Integers, curvatures: Floats, lambdas: Floats) -> Floats:
            ridge, _ = _kernel_ridge(whole, columns, curvatures, lambdas)
            return ridge.spectrum.df() + ridge.n_fixed - self._intercept

        def trace_of(columns: Integers, curvatures: Floats) -> float:
            if min(len(columns), store.n_rows) > LARGEST_DECOMPOSED:
                return np.nan
            if len(columns) <= min(3 * store.n_rows, LARGEST_DECOMPOSED):
                return effective_df(whole.select(columns).gram(whole.weights), curvatures)
            spread = np.zeros(store.width)
            spread[columns] = curvatures
            return float(by_kernel(columns, spread, np.ones(1))[0])

        if self._settings.counts_df:
            twins = partial(twin_numbers, store, self._weights, self._intercept)
            most = int(np.count_nonzero(self._weights)) - self._intercept
            return ranks(trace.coefs[:, 1:] != 0, trace_of, most, twins)
        if self._settings.is_ridge and store.n_rows <= LARGEST_DECOMPOSED:
            columns = np.flatnonzero(whole.scaling.inverse)
            return by_kernel(columns, whole.penalty.l2, np.maximum(trace.lambdas, 1e-300))
        coefs = whole.scaling.standardised(trace.coefs)
        return degrees_of_freedom(whole.penalty, trace.lambdas, coefs, trace_of)


def _kernel_ridge(
    problem: ColumnProblem, columns: Integers, curvatures: Floats, lambdas: Floats
) -> tuple[KernelRidge, Integers]:
    """Decompose a ridge on some columns, and say which of them are unpenalised."""
    store, scaling = problem.store, problem.scaling
    free, penalised = columns[curvatures[columns] == 0], columns[curvatures[columns] > 0]
    scales = np.zeros(store.width)
    scales[penalised] = scaling.inverse[penalised] / np.sqrt(curvatures[penalised])
    fixed = np.vstack([problem.lines(free), np.ones((int(problem.intercept), store.n_rows))])
    kernel = store.kernel(scaling.centres, scales)
    return KernelRidge(kernel, fixed, problem.target, problem.weights, lambdas), free
