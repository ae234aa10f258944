"""A penalised GLM's paths from the columns: that of all rows, and each fold's in step with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.parts import Dense, Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.kernels.penalty import Penalty
from fastreg.kernels.scoring import Model
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.columns import ColumnStore, column_store, complete
from fastreg.passes.reweighted import Reweighted
from fastreg.passes.screen import NotFiniteError
from fastreg.solvers.glm.proximal import Follower
from fastreg.solvers.glm.wide_path import GlmProblem, GlmTracker, Recorder, WorkingLoss
from fastreg.solvers.paths.freedom import twin_numbers
from fastreg.solvers.paths.from_columns import LARGEST_DECOMPOSED
from fastreg.solvers.paths.penalty import Settings, with_stepping_stones
from fastreg.solvers.paths.results import Trace
from fastreg.solvers.paths.ridge import effective_df
from fastreg.solvers.paths.wide import Solved, finish, null_scores

Advance = Callable[[float], None]


class ColumnPath:
    """The complete rows by column, and the problem that they pose."""

    def __init__(self, rows: Rows, model: Model, settings: Settings, intercept: bool) -> None:
        assert rows.response is not None
        self._model, self._settings, self._intercept = model, settings, intercept
        self.response = y = complete(rows, rows.response).astype(float)
        self.weights = (
            np.ones(len(y)) if rows.weights is None else complete(rows, rows.weights) * 1.0
        )
        self._offset = np.zeros(len(y)) if rows.offset is None else complete(rows, rows.offset)
        if not np.isfinite(self._offset).all():
            raise NotFiniteError
        self._store = column_store(rows, centre=intercept)
        (self._whole,) = self._problems(self.weights[None])
        self.scaling, self.penalty = self._whole.scaling, self._whole.penalty
        self._kernel: tuple[Floats, Floats] | None = None  # the scales that it was made with

    def _problems(self, weights: Floats) -> list[GlmProblem]:
        weights = weights / weights.sum(axis=1, keepdims=True, dtype=float)
        store, options = self._store, (self._settings, self._intercept)
        return [
            GlmProblem(store, self._model, (self.response, self._offset, line), pair, *options)
            for line, pair in zip(weights, zip(*store.moments(weights), strict=True), strict=True)
        ]

    def twins(self) -> Integers:
        return twin_numbers(self._store, self.weights, self._intercept)

    def only(self, columns: Mask) -> tuple[Rows, Mask]:
        """Return rows that have these columns, and mark by position any others that they have."""
        lines = self._store.lines(np.flatnonzero(columns))
        parts = [Dense(lines.T, np.arange(1, len(lines) + 1))]
        rows = Rows(Columns(lines.shape[1], parts, self.response), len(lines) + 1, self.weights, 1)
        rows.offset = self._offset
        return rows, np.zeros(len(lines) + 1, bool)

    def trace(self, advance: Advance = lambda _: None) -> Trace:
        whole, settings, used = self._whole, self._settings, self.weights > 0
        tracker = GlmTracker(whole)
        scores = null_scores(self._store, [tracker])
        standardised = scores[0] * whole.scaling.inverse
        lambdas = settings.grid(whole.penalty, standardised, used.sum() < self._store.width)
        self._stones = with_stepping_stones(
            lambdas, settings.largest_lambda(whole.penalty, standardised)
        )
        recorder = Recorder(whole, np.ones(len(used), bool), len(lambdas), keeps_coefs=True)
        self._follow([recorder], [tracker], scores, advance)
        deviances = whole.respond(recorder.predictors)[2][:, used] @ self.weights[used]
        return Trace(lambdas, recorder.coefs, deviances, recorder.misses)

    def held_out(self, splits: Sequence[tuple[Mask, Mask]], advance: Advance) -> list[Recorder]:
        """After `trace`, follow its λ on each split's training rows, and predict its test rows."""
        problems = self._problems(np.array([self.weights * train for train, _ in splits]))
        count, trackers = int(self._stones[1].sum()), [GlmTracker(each) for each in problems]
        recorders = [
            Recorder(problem, test, count, keeps_coefs=False)
            for problem, (_, test) in zip(problems, splits, strict=True)
        ]
        self._follow(recorders, trackers, null_scores(self._store, trackers), advance)
        return recorders

    def _follow(
        self,
        recorders: list[Recorder],
        trackers: list[GlmTracker],
        scores: Floats,
        advance: Advance,
    ) -> None:
        (lambdas, given), store = self._stones, self._store
        if self._settings.is_ridge and store.n_rows < min(store.width, LARGEST_DECOMPOSED):
            for recorder in recorders:
                _ridge_in_row_space(recorder, lambdas, given, advance)
            return
        for recorder, tracker, line in zip(recorders, trackers, scores, strict=True):
            tracker.begin(lambdas, line, recorder.listen_to(tracker, given))
        finish(store, trackers, lambda count: advance(count / len(lambdas)))

    def null_freedom(self, columns: Integers, bends: Floats) -> float:
        """Return the effective number of these columns under the rows' own weights."""
        products = self._whole.reweighted(columns).information(self._whole.weights)
        return self._freedom(products, bends)

    def freedom(self, coef: Floats, columns: Integers, bends: Floats) -> float:
        """Return the effective number of these columns at a solution in the data's units.

        It is NaN if that would take too large a matrix.
        """
        whole, store, scaling = self._whole, self._store, self.scaling
        if min(len(columns), store.n_rows) > LARGEST_DECOMPOSED:
            return np.nan
        selection = whole.reweighted(columns)
        constant = coef[0] + coef[1:] @ (scaling.centres + store.shift) + self._offset
        eta = selection.combine(scaling.standardised(coef)[None, columns])[0] + constant
        weights = whole.respond(eta)[1] * whole.weights
        if len(columns) > store.n_rows:
            free, scales = columns[bends == 0], np.zeros(store.width)
            scales[columns[bends > 0]] = (bends.max() / bends[bends > 0]) ** 0.5
            if self._kernel is None or not np.allclose(self._kernel[0], scales, 1e-12, 0):
                self._kernel = scales, _row_space(whole, scales)[0]  # a ridge needs only one
            selection = _with_free_columns(whole, self._kernel[1], free)
            bends = np.append(np.full(len(self._kernel[1]), bends.max()), np.zeros(len(free)))
        return self._freedom(selection.information(weights), bends)

    def _freedom(self, products: Floats, bends: Floats) -> float:
        sums = products[0, 1:] * self._intercept
        return effective_df(products[1:, 1:] - np.outer(sums, sums / products[0, 0]), bends)


def _row_space(problem: GlmProblem, scales: Floats) -> tuple[Floats, Floats]:
    """Rotate the standardised columns, times `scales`, into as few as there are rows.

    Returns those as lines, and the lines that lead from their coefficients to the rows' shares.
    """
    kernel = problem.store.kernel(problem.scaling.centres, problem.scaling.inverse * scales)
    if problem.intercept:  # sparse columns are not yet centred
        kernel -= kernel @ problem.weights[:, None]
        kernel -= problem.weights @ kernel
    with one_blas_thread():
        squares, axes = np.linalg.eigh(kernel)
    kept = squares > 1e-14 * squares[-1]
    lengths, axes = np.sqrt(squares[kept])[:, None], axes.T[kept]
    return axes * lengths, axes / lengths


def _with_free_columns(problem: GlmProblem, lines: Floats, free: Integers) -> Reweighted:
    lines = np.vstack([lines, problem.lines(free)])
    zeros = np.zeros(len(lines))
    return Reweighted(ColumnStore(lines.T, zeros, 1), np.arange(len(lines)), zeros, zeros + 1)


def _ridge_in_row_space(recorder: Recorder, lambdas: Floats, given: Mask, advance: Advance) -> None:
    """A ridge's coefficients combine the rows, so a rotation leaves few to solve for."""
    problem = recorder.problem
    store, scaling, smooth = problem.store, problem.scaling, problem.penalty.smooth
    free = np.flatnonzero((smooth == 0) & (scaling.inverse > 0))
    scales = (scaling.inverse > 0) / np.sqrt(np.where(smooth > 0, smooth, np.inf))
    lines, to_shares = _row_space(problem, scales)
    loss = WorkingLoss(problem, _with_free_columns(problem, lines, free), by_gram=True)
    is_penalised = np.append(np.ones(len(lines)), np.zeros(len(free)))
    tol = problem.penalty.most_slack
    penalty = Penalty(
        0 * is_penalised, is_penalised, np.full(len(is_penalised), tol), tol, 1.0, False
    )
    with one_blas_thread():
        follower = Follower(loss, np.append(problem.start, 0 * is_penalised))
        rotated, _, _, misses = (each[given] for each in follower.follow(penalty, lambdas, advance))
    coefs = np.zeros((len(rotated), 0))
    if len(recorder.coefs):
        shares = matmul(rotated[:, 1 : len(lines) + 1], to_shares)
        coefs = store.products(shares) - np.outer(shares.sum(axis=1), scaling.centres)
        coefs *= scaling.inverse * scales**2
        coefs[:, free] = rotated[:, len(lines) + 1 :]
    solved = Solved(np.arange(store.width), coefs, coefs, misses)
    recorder.record(0, solved, rotated[:, 0], loss.predictors(rotated))
