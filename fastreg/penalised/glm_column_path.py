"""A penalised GLM's paths from the columns: that of all rows, and each fold's in step with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fastreg.core.family import ARRAYS
from fastreg.data.design import Columns
from fastreg.data.parts import Dense, Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.generalised.problem import null_point
from fastreg.kernels.glm.families import DISTRIBUTIONS, KernelFamily
from fastreg.kernels.glm.links import LINKS
from fastreg.kernels.paths.coordinate import Penalty, kkt_violation
from fastreg.linalg.ridge import effective_df
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.column_path import LARGEST_DECOMPOSED
from fastreg.penalised.column_store import ColumnStore, Reweighted, column_store, complete
from fastreg.penalised.freedom import twin_numbers
from fastreg.penalised.penalty import (
    DESCENT_TOL,
    HUGE,
    Settings,
    Trace,
    part_of,
    unpenalised_only,
    with_stepping_stones,
)
from fastreg.penalised.proximal_newton import DEFAULT_TOL, Follower, GramQuadratic, Quadratic
from fastreg.penalised.warm_starts import descend
from fastreg.penalised.working_sets import ColumnProblem, Solved, Tracker, finish, null_scores

_LARGEST_PREDICTOR = 600.0  # a held-out row's mean must stay finite to be multiplied by zero
_LEAST_WEIGHT = 1e-6  # of the mean one, so that a residual over its root stays moderate
_CACHED_VALUES = 2**20
_FORCING = 0.02


class GlmProblem(ColumnProblem):
    """Standardised columns, with the response as it is."""

    def __init__(
        self,
        store: ColumnStore,
        model: KernelFamily,
        vectors: tuple[Floats, Floats, Floats],
        moments: tuple[Floats, Floats],
        settings: Settings,
        intercept: bool,
    ) -> None:
        """`vectors` are the response, the offset, and weights that sum to 1."""
        self.model, (self.response, self.offset, weights) = model, vectors
        super().__init__(store, self.response, weights, moments, settings, intercept)
        self.scaling, self.constant = self.scaling._replace(unit=1.0), 0.0
        self.penalty = replace(settings, tol=settings.tol or DEFAULT_TOL).penalty(self.scaling)
        self.start, self.unit = null_point(
            model, weights @ self.response, weights @ self.offset, intercept
        )

    def reweighted(self, columns: Integers) -> Reweighted:
        return Reweighted(self.store, columns, self.scaling.centres, self.scaling.inverse)

    def respond(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the residuals, variances and deviances at lines of predictors."""
        family, y = DISTRIBUTIONS[self.model.distribution], self.response
        with np.errstate(all="ignore"):
            eta = np.minimum(eta, _LARGEST_PREDICTOR)
            mean, rest, _ = LINKS[self.model.link].inverse(ARRAYS, eta)
            at = ARRAYS, y, mean, rest, self.model.parameter
            return *family.error(*at), family.deviance(*at)


class WorkingLoss:
    """The loss on a working set, modelled by cross-products if `by_gram`."""

    def __init__(self, problem: GlmProblem, columns: Reweighted, by_gram: bool) -> None:
        self._problem, self._columns, self._by_gram = problem, columns, by_gram
        self.unit, self._weights = problem.unit, problem.weights / problem.unit
        self.at_once, self.renewal, self.is_iterative = 1, 1.0, not by_gram
        if by_gram:
            self.at_once = 8 if columns.n_values > _CACHED_VALUES else 2
            self.renewal = 1 + columns.width / (70 * self.at_once**0.5)

    def predictors(self, coefs: Floats) -> Floats:
        return self._columns.combine(coefs[:, 1:]) + (coefs[:, :1] + self._problem.offset)

    def measure(self, coefs: Floats) -> tuple[Floats, Floats]:
        residuals, _, deviances = self._problem.respond(self.predictors(coefs))
        residuals *= self._weights
        slopes = self._columns.products(residuals) if self._by_gram else residuals
        return slopes, deviances @ self._weights / 2

    def quadratic(self, coef: Floats) -> Quadratic:
        variances = self._problem.respond(self.predictors(coef[None])[0])[1]
        weights, intercept = variances * self._weights, self._problem.intercept
        if self._by_gram:
            return GramQuadratic(self._columns.information(weights), intercept)
        least = _LEAST_WEIGHT * weights.sum() * self._problem.weights
        return _ColumnQuadratic(self._columns, np.maximum(weights, least), intercept)


class _ColumnQuadratic:
    """A model for coordinate descent. Its slopes are weighted residuals, and it takes one λ."""

    def __init__(self, columns: Reweighted, weights: Floats, intercept: bool) -> None:
        self._columns, self._total, self._intercept = columns, weights.sum(), intercept
        self._shares = weights / self._total
        self._inverse_roots = 1 / np.sqrt(np.where(weights > 0, self._shares, np.inf))
        self._compressed, self._means = columns.for_descent(self._shares, intercept)

    def trace(
        self, coef: Floats, slope: Floats, penalty: Penalty, lambdas: Floats
    ) -> tuple[Floats, Floats]:
        lead = slope.sum() / self._total * self._intercept
        weighted, lam = slope / self._total - lead * self._shares, float(lambdas[0] / self._total)
        scores, slopes = self._columns.products(weighted[None])[0, 1:], coef[None, 1:]
        violations = np.array(
            [kkt_violation(penalty, lam, coef[1:], scores, self._compressed.sum_sq)]
        )
        if not violations[0] <= 1:
            # The model is only as good as this step is short, so a long one is solved roughly.
            share = max(violations[0] * _FORCING, 0.5)
            rough = penalty._replace(
                slack=penalty.slack * share, most_slack=penalty.most_slack * share
            )
            residuals, stops = weighted * self._inverse_roots, np.full(3, lam)
            slopes, _ = descend(self._compressed, residuals, rough, stops, slopes.repeat(2, 0))
        return np.column_stack(
            [coef[0] + lead - (slopes - coef[1:]) @ self._means, slopes]
        ), violations


class GlmTracker(Tracker):
    """A path in progress, which also keeps its last proposal's intercepts and predictors."""

    problem: GlmProblem

    def __init__(self, problem: GlmProblem) -> None:
        super().__init__(problem)
        self._proposed, self.intercepts = np.array([HUGE]), np.array([problem.start])

    def null_residuals(self) -> Floats:
        penalty, self._known = self.problem.penalty, np.full(2, HUGE)
        free = self._always & (penalty.l1 + penalty.l2 == 0)
        solved = self._solve(free, self._urgent, unpenalised_only(penalty), np.array([HUGE]))
        self._coefs[:, solved.columns] = solved.coefs
        return solved.residuals * self.problem.weights

    def _solve(self, wanted: Mask, priority: Floats, penalty: Penalty, lambdas: Floats) -> Solved:
        problem, columns = self.problem, np.flatnonzero(wanted)
        penalty = part_of(penalty, columns)
        if self._gram_set is None or len(columns) > self._gram_set.room:
            self._gram_set = None
            looser = DESCENT_TOL / DEFAULT_TOL if problem.settings.tol is None else 1.0
            penalty = penalty._replace(
                slack=penalty.slack * looser, most_slack=penalty.most_slack * looser
            )
        loss = WorkingLoss(problem, problem.reweighted(columns), self._gram_set is not None)
        intercepts = self.intercepts[(self._proposed == self._known[:, None]).argmax(axis=1)]
        before, start = np.column_stack([intercepts, self._coefs[:, columns]])
        follower = Follower(loss, start, (self._known.copy(), before))
        coefs, _, _, violations = follower.follow(penalty, lambdas)
        self._proposed, self.intercepts, self.predictors = (
            lambdas,
            coefs[:, 0],
            loss.predictors(coefs),
        )
        residuals = problem.respond(self.predictors)[0]
        # What the tolerance leaves of their mean would be multiplied by the columns' own.
        residuals -= (residuals @ problem.weights)[:, None] * problem.intercept
        return Solved(columns, coefs[:, 1:], residuals, violations)


class Recorder:
    """Gathers one path's predictors on some rows, and perhaps its coefficients."""

    def __init__(self, problem: GlmProblem, scored: Mask, count: int, keeps_coefs: bool) -> None:
        self.problem, self.scored, self.violations = problem, scored, np.zeros(count)
        self.predictors = np.empty((count, np.count_nonzero(scored)))
        self.coefs = np.zeros((count * keeps_coefs, problem.store.width + 1))

    def record(self, first: int, solved: Solved, intercepts: Floats, predictors: Floats) -> None:
        lines = slice(first, first + len(solved.violations))
        self.predictors[lines], self.violations[lines] = (
            predictors[:, self.scored],
            solved.violations,
        )
        if len(self.coefs):
            self.problem.write_original(solved.columns, solved.coefs, self.coefs[lines])
            self.coefs[lines, 0] += intercepts

    def listen_to(self, tracker: GlmTracker, given: Mask) -> Callable[[int, Solved], None]:
        """Return a tracker's `record` for a longer grid, in which ours are the `given` λ."""

        def record(first: int, solved: Solved) -> None:
            is_ours = given[first : first + len(solved.violations)]
            lines = np.flatnonzero(is_ours)
            found = tracker.intercepts[lines], tracker.predictors[lines]
            self.record(int(given[:first].sum()), solved.only(is_ours), *found)

        return record


Advance = Callable[[float], None]


class ColumnPath:
    """The complete rows by column, and the problem that they pose."""

    def __init__(
        self, rows: Rows, model: KernelFamily, settings: Settings, intercept: bool
    ) -> None:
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
        return Trace(lambdas, recorder.coefs, deviances, recorder.violations)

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

    def null_freedom(self, columns: Integers, curvatures: Floats) -> float:
        """Return the effective number of these columns under the rows' own weights."""
        products = self._whole.reweighted(columns).information(self._whole.weights)
        return self._freedom(products, curvatures)

    def freedom(self, coef: Floats, columns: Integers, curvatures: Floats) -> float:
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
            free, scales = columns[curvatures == 0], np.zeros(store.width)
            scales[columns[curvatures > 0]] = (curvatures.max() / curvatures[curvatures > 0]) ** 0.5
            if self._kernel is None or not np.allclose(self._kernel[0], scales, 1e-12, 0):
                self._kernel = scales, _row_space(whole, scales)[0]  # a ridge needs only one
            selection = _with_free_columns(whole, self._kernel[1], free)
            curvatures = np.append(
                np.full(len(self._kernel[1]), curvatures.max()), np.zeros(len(free))
            )
        return self._freedom(selection.information(weights), curvatures)

    def _freedom(self, products: Floats, curvatures: Floats) -> float:
        sums = products[0, 1:] * self._intercept
        return effective_df(products[1:, 1:] - np.outer(sums, sums / products[0, 0]), curvatures)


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
    store, scaling, l2 = problem.store, problem.scaling, problem.penalty.l2
    free = np.flatnonzero((l2 == 0) & (scaling.inverse > 0))
    scales = (scaling.inverse > 0) / np.sqrt(np.where(l2 > 0, l2, np.inf))
    lines, to_shares = _row_space(problem, scales)
    loss = WorkingLoss(problem, _with_free_columns(problem, lines, free), by_gram=True)
    is_penalised = np.append(np.ones(len(lines)), np.zeros(len(free)))
    tol = problem.penalty.most_slack
    penalty = Penalty(
        0 * is_penalised, is_penalised, np.full(len(is_penalised), tol), tol, 1.0, False
    )
    with one_blas_thread():
        follower = Follower(loss, np.append(problem.start, 0 * is_penalised))
        rotated, _, _, violations = (
            each[given] for each in follower.follow(penalty, lambdas, advance)
        )
    coefs = np.zeros((len(rotated), 0))
    if len(recorder.coefs):
        shares = matmul(rotated[:, 1 : len(lines) + 1], to_shares)
        coefs = store.products(shares) - np.outer(shares.sum(axis=1), scaling.centres)
        coefs *= scaling.inverse * scales**2
        coefs[:, free] = rotated[:, len(lines) + 1 :]
    solved = Solved(np.arange(store.width), coefs, coefs, violations)
    recorder.record(0, solved, rotated[:, 0], loss.predictors(rotated))
