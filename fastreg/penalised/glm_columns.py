"""A GLM's loss on the columns of wide or sparse data, solved by proximal Newton steps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.parts import Dense, Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.generalised.problem import null_point
from fastreg.kernels.glm.families import KernelFamily
from fastreg.kernels.paths.coordinate import Penalty, kkt_violation
from fastreg.linalg.ridge import eigen
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.penalised.column_problem import (
    LARGEST_DECOMPOSED,
    Advance,
    ColumnData,
    ColumnProblem,
    Grid,
    Solved,
    Weighting,
)
from fastreg.penalised.column_store import ColumnStore, Reweighted
from fastreg.penalised.freedom import centred_df, twin_numbers
from fastreg.penalised.losses import CanonicalLoss, RowTerms
from fastreg.penalised.penalty import DEFAULT_TOL, DESCENT_TOL, HUGE, Settings, loosened, part_of
from fastreg.penalised.proximal_newton import Follower, GramQuadratic, Quadratic
from fastreg.penalised.warm_starts import descend
from fastreg.penalised.working_sets import Tracker

_LEAST_WEIGHT = 1e-6  # of the mean one, so that a residual over its root stays moderate
_CACHED_VALUES = 2**20
_FORCING = 0.02


class GlmProblem(ColumnProblem):
    """The target is the response as it is."""

    offset: Floats
    is_quadratic = False
    _rotation: tuple[Floats, Floats] | None = None  # the last that `freedom` made, after its scales

    def __init__(
        self,
        data: ColumnData,
        settings: Settings,
        loss: CanonicalLoss,
        model: KernelFamily,
        weighting: Weighting | None = None,
    ) -> None:
        super().__init__(data, settings, weighting or data.weighting)
        self.loss, self._model, self.target, self.offset = loss, model, data.response, data.offset
        self.penalty = replace(settings, tol=settings.tol or DEFAULT_TOL).penalty(self.scaling)
        means = matmul(self.weights, self.target), matmul(self.weights, self.offset)
        self.start, self.loss_unit = null_point(model, *means, self.intercept)

    def under(self, weighting: Weighting) -> GlmProblem:
        return GlmProblem(self.data, self.settings, self.loss, self._model, weighting)

    def reweighted(self, columns: Integers) -> Reweighted:
        return Reweighted(self.store, columns, self.scaling.centres, self.scaling.inverse)

    def terms(self, predictors: Floats) -> RowTerms:
        return self.loss.terms(predictors, self.target)

    def residuals(self, predictors: Floats) -> Floats:
        residuals = self.terms(predictors).residuals
        # What the tolerance leaves of their mean would be multiplied by the columns' own.
        return residuals - matmul(residuals, self.weights)[:, None] * self.intercept

    def deviances(self, predictors: Floats, rows: Integers, *, held_out: bool) -> Floats:
        if held_out:
            return self.loss.held_out_deviances(predictors[:, rows], self.target[rows])
        return self.terms(predictors).deviances[:, rows]

    def ridge_in_row_space(self, grid: Grid, wants_coefs: bool, advance: Advance) -> Solved | None:
        """A ridge's coefficients combine the rows, so a rotation leaves few to solve for."""
        store, scaling, l2, tol = self.store, self.scaling, self.penalty.l2, self.penalty.most_slack
        if store.n_rows >= min(store.width, LARGEST_DECOMPOSED):
            return None
        free = np.flatnonzero((l2 == 0) & (scaling.inverse > 0))
        scales = (scaling.inverse > 0) / np.sqrt(np.where(l2 > 0, l2, np.inf))
        rotated, to_duals = self._rotated(scales)
        loss = WorkingLoss(self, self._with_free_columns(rotated, free), by_gram=True)
        ridge = np.append(np.ones(len(rotated)), np.zeros(len(free)))
        penalty = Penalty(0 * ridge, ridge, np.full(len(ridge), tol), tol, 1.0, False)
        with one_blas_thread():
            follower = Follower(loss, np.append(self.start, 0 * ridge))
            iterates = follower.follow(penalty, grid.stones, advance)
        found, violations = iterates.coefs[grid.given], iterates.violations[grid.given]
        coefs = np.zeros((len(found), 0))
        if wants_coefs:
            duals = matmul(found[:, 1 : len(rotated) + 1], to_duals)
            coefs = store.centred_products(duals, scaling.centres)
            coefs *= scaling.inverse * scales**2
            coefs[:, free] = found[:, len(rotated) + 1 :]
        return Solved(
            np.arange(store.width), coefs, found[:, 0], loss.predictors(found), violations
        )

    def _rotated(self, scales: Floats) -> tuple[Floats, Floats]:
        """Rotate the standardised columns, times `scales`, into no more than there are rows.

        Return those, (k, n), and the matrix that takes their coefficients to the dual ones.
        """
        kernel = self.store.kernel(self.scaling.centres, self.scaling.inverse * scales)
        if self.intercept:  # sparse columns are not yet centred
            kernel -= matmul(kernel, self.weights[:, None])
            kernel -= matmul(self.weights, kernel)
        squares, axes = eigen(kernel)
        kept = squares > 1e-14 * squares[-1]
        lengths, axes = np.sqrt(squares[kept])[:, None], axes.T[kept]
        return axes * lengths, axes / lengths

    def _with_free_columns(self, rotated: Floats, free: Integers) -> Reweighted:
        values = np.vstack([rotated, self.standardised(free)])
        zeros = np.zeros(len(values))
        return Reweighted(ColumnStore(values.T, zeros, 1), np.arange(len(values)), zeros, zeros + 1)

    def twins(self) -> Integers:
        return twin_numbers(self.store, self.weights, self.intercept)

    def only(self, columns: Mask) -> tuple[Rows, Mask]:
        """Return rows that have these columns, and mark by position any others that they have."""
        matrix, size = self.store.take(np.flatnonzero(columns)).T, np.count_nonzero(columns) + 1
        parts = [Dense(matrix, np.arange(1, size))]
        rows = Rows(Columns(len(matrix), parts, self.target), int(size), self.data.weights, 1)
        rows.offset = self.offset
        return rows, np.zeros(size, bool)

    def null_freedom(self, columns: Integers, curvatures: Floats) -> float:
        """Return the effective number of these columns under the rows' own weights."""
        information = self.reweighted(columns).information(self.weights)
        return centred_df(information, curvatures, self.intercept)

    def freedom(self, coef: Floats, columns: Integers, curvatures: Floats) -> float:
        """Return the effective number of these columns at a solution in the data's units.

        It is NaN if that would take too large a matrix.
        """
        store, scaling = self.store, self.scaling
        if min(len(columns), store.n_rows) > LARGEST_DECOMPOSED:
            return np.nan
        selection = self.reweighted(columns)
        constant = coef[0] + coef[1:] @ (scaling.centres + store.shift) + self.offset
        eta = selection.combine(scaling.standardised(coef)[None, columns])[0] + constant
        weights = self.terms(eta).variances * self.weights
        if len(columns) > store.n_rows:
            largest, is_free, scales = curvatures.max(), curvatures == 0, np.zeros(store.width)
            scales[columns[~is_free]] = (largest / curvatures[~is_free]) ** 0.5
            if self._rotation is None or not np.allclose(self._rotation[0], scales, 1e-12, 0):
                self._rotation = scales, self._rotated(scales)[0]  # a ridge needs only one
            rotated = self._rotation[1]
            selection = self._with_free_columns(rotated, columns[is_free])
            curvatures = np.append(np.full(len(rotated), largest), curvatures[is_free])
        return centred_df(selection.information(weights), curvatures, self.intercept)


class WorkingLoss:
    """The loss on a working set, modelled by its Gram matrix if `by_gram`."""

    def __init__(self, problem: GlmProblem, columns: Reweighted, by_gram: bool) -> None:
        self._problem, self._columns, self._by_gram = problem, columns, by_gram
        self.unit, self._weights = problem.loss_unit, problem.weights / problem.loss_unit
        self.at_once, self.renewal, self.is_iterative = 1, 1.0, not by_gram
        if by_gram:
            self.at_once = 8 if columns.n_values > _CACHED_VALUES else 2
            self.renewal = 1 + columns.width / (70 * self.at_once**0.5)

    def predictors(self, coefs: Floats) -> Floats:
        return self._columns.combine(coefs[:, 1:]) + (coefs[:, :1] + self._problem.offset)

    def measure(self, coefs: Floats) -> tuple[Floats, Floats]:
        residuals, _, deviances = self._problem.terms(self.predictors(coefs))
        residuals *= self._weights
        scores = self._columns.products(residuals) if self._by_gram else residuals
        return scores, deviances @ self._weights / 2

    def quadratic(self, coef: Floats) -> Quadratic:
        variances = self._problem.terms(self.predictors(coef[None])[0]).variances
        weights, intercept = variances * self._weights, self._problem.intercept
        if self._by_gram:
            return GramQuadratic(self._columns.information(weights), intercept)
        least = _LEAST_WEIGHT * weights.sum() * self._problem.weights
        return _ColumnQuadratic(self._columns, np.maximum(weights, least), intercept)


class _ColumnQuadratic:
    """A model for coordinate descent. Its scores are weighted residuals, and it takes one λ."""

    def __init__(self, columns: Reweighted, weights: Floats, intercept: bool) -> None:
        self._columns, self._total, self._intercept = columns, weights.sum(), intercept
        self._shares = weights / self._total
        self._inverse_roots = 1 / np.sqrt(np.where(weights > 0, self._shares, np.inf))
        self._compressed, self._means = columns.for_descent(self._shares, intercept)

    def trace(
        self, coef: Floats, score: Floats, penalty: Penalty, lambdas: Floats
    ) -> tuple[Floats, Floats]:
        lead = score.sum() / self._total * self._intercept
        weighted, lam = score / self._total - lead * self._shares, float(lambdas[0] / self._total)
        scores, slopes = self._columns.products(weighted[None])[0, 1:], coef[None, 1:]
        violation = kkt_violation(penalty, lam, coef[1:], scores, self._compressed.sum_sq)
        if not violation <= 1:
            # The model is only as good as this step is short, so a long one is solved roughly.
            rough = loosened(penalty, max(violation * _FORCING, 0.5))
            residuals, stops = weighted * self._inverse_roots, np.full(3, lam)
            slopes, _ = descend(self._compressed, residuals, rough, stops, slopes.repeat(2, 0))
        intercepts = coef[0] + lead - (slopes - coef[1:]) @ self._means
        return np.column_stack([intercepts, slopes]), np.array([violation])


class GlmTracker(Tracker):
    """A path in progress, which also keeps its last proposal's intercepts."""

    problem: GlmProblem

    def __init__(self, problem: GlmProblem) -> None:
        super().__init__(problem)
        self._proposed, self._intercepts = np.array([HUGE]), np.array([problem.start])

    def _solve(self, wanted: Mask, priority: Floats, penalty: Penalty, lambdas: Floats) -> Solved:
        problem, columns = self.problem, np.flatnonzero(wanted)
        penalty = part_of(penalty, columns)
        if self._gram_set is None or len(columns) > self._gram_set.room:
            self._gram_set = None
            if problem.settings.tol is None:
                penalty = loosened(penalty, DESCENT_TOL / DEFAULT_TOL)
        loss = WorkingLoss(problem, problem.reweighted(columns), self._gram_set is not None)
        intercepts = self._intercepts[(self._proposed == self._known[:, None]).argmax(axis=1)]
        before, start = np.column_stack([intercepts, self._coefs[:, columns]])
        follower = Follower(loss, start, (self._known.copy(), before))
        coefs, _, _, violations = follower.follow(penalty, lambdas)
        self._proposed, self._intercepts = lambdas, coefs[:, 0]
        return Solved(columns, coefs[:, 1:], coefs[:, 0], loss.predictors(coefs), violations)
