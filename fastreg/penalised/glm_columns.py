"""A GLM's loss on the columns of wide or sparse data, solved by proximal Newton steps."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.parts import Dense, Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.generalised.outcome import glm_rows
from fastreg.kernels.paths.column_newton import INTERCEPT, VIOLATION, ColumnLoss, Step, newton_step
from fastreg.kernels.paths.coordinate import Penalty
from fastreg.kernels.paths.descent import Compressed, new_descent
from fastreg.kernels.simd import LANES
from fastreg.linalg.ridge import eigen
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.penalised.blocks import NO_BASES
from fastreg.penalised.column_problem import (
    ColumnData,
    ColumnProblem,
    Grid,
    Solved,
    Weighting,
)
from fastreg.penalised.column_store import ColumnStore, Reweighted
from fastreg.penalised.freedom import centred_df, twin_numbers
from fastreg.penalised.losses import FamilyLoss, PathLoss, RowTerms
from fastreg.penalised.path_model import Advance
from fastreg.penalised.penalty import (
    DEFAULT_TOL,
    DESCENT_TOL,
    HUGE,
    LARGEST_DECOMPOSED,
    Settings,
    at_rest,
    by_class,
    loosened,
    part_of,
    unbounded,
)
from fastreg.penalised.proximal_newton import Follower, GramQuadratic, Quadratic
from fastreg.penalised.warm_starts import ColumnSolver
from fastreg.penalised.working_sets import Tracker

_LEAST_WEIGHT = 1e-6  # of the mean one, so that a residual over its root stays moderate
_CACHED_VALUES = 2**20
_FORCING = 0.02
_MOST_COMPILED, _MOST_COMPILED_STEPS = (
    2**22,
    80,
)  # dense values, which each step reads in one thread
_MOST_SPARSE_GRAM = 200  # columns, beyond which descent is quicker at any tolerance
_MOST_TURNS, _FORCING_OF_TURNS = 30, 0.1  # through the classes


class GlmProblem(ColumnProblem):
    """The target is the response as it is."""

    is_quadratic = False
    _rotation: tuple[Floats, Floats] | None = None  # the last that `freedom` made, after its scales

    def __init__(
        self,
        data: ColumnData,
        settings: Settings,
        loss: PathLoss,
        weighting: Weighting | None = None,
    ) -> None:
        super().__init__(data, settings, weighting or data.weighting)
        self.loss, self.target, self.offset = loss, data.response, data.offset
        self.scaling = self.scaling._replace(unit=loss.unit)
        settings = replace(settings, tol=settings.tol or DEFAULT_TOL)
        self.penalty = settings.penalty(self.scaling, self.grams, loss.n_predictors)
        means, offset = (
            matmul(loss.outcomes(self.target), self.weights),
            matmul(self.weights, self.offset),
        )
        start, self.information = loss.null(means, float(offset), self.intercept)
        self.start = start / loss.unit

    def under(self, weighting: Weighting) -> GlmProblem:
        return GlmProblem(self.data, self.settings, self.loss, weighting)

    def reweighted(self, columns: Integers) -> Reweighted:
        return Reweighted(self.store, columns, self.scaling.centres, self.scaling.inverse)

    def terms(self, predictors: Floats) -> RowTerms:
        return self.loss.terms(predictors.reshape(-1, len(self.target)), self.target, self.weights)

    def residuals(self, predictors: Floats) -> Floats:
        scores = self.terms(predictors).scores / self.loss.unit
        # What the tolerance leaves of their sum would be multiplied by the columns' means.
        return scores - scores.sum(axis=1, keepdims=True) * (self.weights * self.intercept)

    def deviances(self, predictors: Floats) -> Floats:
        return self.terms(predictors).deviances.sum(axis=1)

    def ridge_in_row_space(self, grid: Grid, wants_coefs: bool, advance: Advance) -> Solved | None:
        """A ridge's coefficients combine the rows, so a rotation leaves few to solve for."""
        store, scaling, l2, tol = self.store, self.scaling, self.penalty.l2, self.penalty.most_slack
        if store.n_rows >= min(store.width, LARGEST_DECOMPOSED) or self.loss.n_predictors > 1:
            return None
        free = np.flatnonzero((l2 == 0) & (scaling.inverse > 0))
        scales = (scaling.inverse > 0) / np.sqrt(np.where(l2 > 0, l2, np.inf))
        rotated, to_duals = self._rotated(scales)
        loss = WorkingLoss(self, [self._with_free_columns(rotated, free)], by_gram=True)
        ridge = np.append(np.ones(len(rotated)), np.zeros(len(free)))
        penalty = unbounded(0 * ridge, ridge, tol)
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
            np.arange(store.width), coefs, found[:, :1], loss.predictors(found), violations
        )

    def at_few_lambdas(self) -> Solved | None:
        """Take compiled steps on all the columns, and give up unless they reach the tolerance."""
        store, settings, loss, lambdas = self.store, self.settings, self.loss, self.settings.lambdas
        if not (
            isinstance(loss, FamilyLoss) and loss.family.is_logarithmic and settings.has_few_lambdas
        ):
            return None
        is_plain = settings.power == 1 and settings.blocks is None and settings.l1_ratio > 0
        is_quick = store.n_rows >= LANES and (
            store.is_sparse or store.matrix.size <= _MOST_COMPILED
        )
        if lambdas is None or not (
            is_plain and is_quick and lambdas.all() and settings.factors.all()
        ):
            return None
        width, n_rows, everything = store.width, store.n_rows, np.arange(store.width)
        columns, weights = (
            self.select(everything).compressed(np.ones(n_rows)),
            self.weights / self.information,
        )
        described = ColumnLoss(loss.model, self.target, weights, self.offset, self.intercept)
        room = Compressed._make([*map(np.empty_like, columns[:5]), False])
        room.starts[0], at = 0, new_descent(width, n_rows)
        step = Step(
            everything.copy(),
            room,
            np.empty((6, width)),
            np.empty((5, n_rows)),
            new_descent(width, n_rows),
            NO_BASES,
        )
        scores = store.products(self.residuals(self.start + self.offset))[0] * self.scaling.inverse
        state = np.array(
            [settings.largest_lambda(self.penalty, scores) / self.information, *self.start, np.inf]
        )
        parts = []
        for lam in (lambdas / self.information).tolist():
            for _ in range(_MOST_COMPILED_STEPS):
                if not newton_step(columns, self.penalty, described, lam, state, at, step):
                    return None
                if state[VIOLATION] <= 1:
                    break
            else:
                return None
            parts.append(
                (at.coef.copy(), state[[INTERCEPT]], step.by_row[3].copy(), state[VIOLATION])
            )
        return Solved(everything, *map(np.array, zip(*parts, strict=True)))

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
        numbers, count = (
            twin_numbers(self.store, self.weights, self.intercept),
            self.loss.n_predictors,
        )
        return (numbers[:, None] * count + np.arange(count)).ravel()

    def only(self, columns: Mask) -> Rows:
        """Return the rows with just these columns."""
        matrix, size = self.store.take(np.flatnonzero(columns)).T, np.count_nonzero(columns) + 1
        parts = [Dense(matrix, np.arange(1, size))]
        return glm_rows(
            Columns(len(matrix), parts, self.target, self.offset), int(size), self.data.weights, 1
        )

    def null_freedom(self, columns: Integers, curvatures: Floats) -> float:
        """Return the effective number of these columns under the null model's weights."""
        null = self.start * self.loss.unit + matmul(self.weights, self.offset)
        loss, eta = WorkingLoss.of(self, columns, True), np.outer(null, np.ones(len(self.target)))
        return centred_df(loss.information(eta, expected=True), curvatures, self.intercept)

    def freedom(self, coef: Floats, columns: Integers, curvatures: Floats) -> float:
        """Return the effective number of these columns at a solution in the data's units.

        It is NaN if that would take too large a matrix.
        """
        store, scaling, count = self.store, self.scaling, self.loss.n_predictors
        can_rotate = len(columns) > store.n_rows and count == curvatures.ndim == 1
        if (store.n_rows if can_rotate else len(columns)) > LARGEST_DECOMPOSED:
            return np.nan
        rows = by_class(coef[None], count)
        used = np.flatnonzero(rows[:, 1:].any(axis=0))
        constants = rows[:, 0] + matmul(rows[:, 1:], scaling.centres + store.shift)
        eta = self.reweighted(used).combine(scaling.standardised(rows)[:, used]) * scaling.unit
        eta += constants[:, None] + self.offset
        if can_rotate:
            largest, is_free, scales = curvatures.max(), curvatures == 0, np.zeros(store.width)
            scales[columns[~is_free]] = (largest / curvatures[~is_free]) ** 0.5
            if self._rotation is None or not np.allclose(self._rotation[0], scales, 1e-12, 0):
                self._rotation = scales, self._rotated(scales)[0]  # a ridge needs only one
            rotated = self._rotation[1]
            loss = WorkingLoss(self, [self._with_free_columns(rotated, columns[is_free])], True)
            curvatures = np.append(np.full(len(rotated), largest), curvatures[is_free])
        else:
            loss = WorkingLoss.of(self, columns, by_gram=True)
        return centred_df(loss.information(eta, expected=True), curvatures, self.intercept)


class WorkingLoss:
    """The loss on a working set, modelled by its Gram matrix if `by_gram`.

    Each class has a set of columns, and `places` says where its intercept and slopes are.
    """

    def __init__(
        self,
        problem: GlmProblem,
        sets: list[Reweighted],
        by_gram: bool,
        places: Any = (slice(None),),
    ) -> None:
        self._problem, self.sets, self._by_gram, self.places = problem, sets, by_gram, places
        self._size = sum(each.width + 1 for each in sets)
        self.unit, self._scale = problem.information, problem.loss.unit
        self.at_once, self.renewal, self.is_iterative = 1, 1.0, not by_gram
        if by_gram:
            self.at_once = 8 if sum(each.n_values for each in sets) > _CACHED_VALUES else 2
            self.renewal = 1 + self._size / (70 * self.at_once**0.5)

    @classmethod
    def of(cls, problem: GlmProblem, columns: Integers, by_gram: bool) -> WorkingLoss:
        if (count := problem.loss.n_predictors) == 1:
            return cls(problem, [problem.reweighted(columns)], by_gram)
        own = [np.flatnonzero(columns % count == k) for k in range(count)]
        sets = [problem.reweighted(columns[each] // count) for each in own]
        return cls(
            problem, sets, by_gram, [np.append(k, each + count) for k, each in enumerate(own)]
        )

    def predictors(self, coefs: Floats) -> Floats:
        """Return η, (m, classes × n)."""
        owns = (coefs[:, places] * self._scale for places in self.places)
        offset = self._problem.offset
        parts = [
            columns.combine(own[:, 1:]) + (own[:, :1] + offset)
            for columns, own in zip(self.sets, owns, strict=True)
        ]
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def measure(self, coefs: Floats) -> tuple[Floats, Floats]:
        by_row, _, deviances = self._problem.terms(self.predictors(coefs))
        by_row /= self.unit * self._scale
        scores: Floats = by_row.reshape(len(coefs), -1)
        if self._by_gram:
            scores = np.empty(coefs.shape)
            for k, columns in enumerate(self.sets):
                scores[:, self.places[k]] = columns.products(by_row[k :: len(self.sets)])
        return scores, deviances.sum(axis=1) / (2 * self.unit * self._scale**2)

    def _curvatures(self, eta: Floats, expected: bool) -> Floats:
        problem, terms = self._problem, self._problem.terms(eta)
        if expected:
            return terms.information
        return problem.loss.curvatures(eta, problem.target, problem.weights, terms)

    def information(self, eta: Floats, *, expected: bool = False) -> Floats:
        """Return [1 X]ᵀW[1 X] at the predictors, (classes, n)."""
        problem, curvatures = self._problem, self._curvatures(eta, expected)
        if len(self.sets) == 1:
            return self.sets[0].information(curvatures[0])
        rooted = np.empty((self._size, eta.shape[1]))
        for k, means in enumerate(problem.loss.mean(eta) * np.sqrt(problem.weights)):
            rooted[self.places[k]] = self.sets[k].values() * means
        result = -matmul(rooted, rooted.T)  # between classes, a row's information is −μₖμₗ
        for places, columns, own in zip(self.places, self.sets, curvatures, strict=True):
            result[np.ix_(places, places)] = columns.information(own)
        return result

    def quadratic(self, coef: Floats, observed: bool = True) -> Quadratic:
        problem, count = self._problem, len(self.sets)
        eta = self.predictors(coef[None]).reshape(count, -1)
        if self._by_gram:
            return GramQuadratic(self.information(eta) / self.unit, problem.intercept, count)
        curvatures = self._curvatures(eta, False) / self.unit
        parts = [
            _ColumnQuadratic(
                columns,
                np.maximum(own, _LEAST_WEIGHT * own.sum() * problem.weights),
                problem.intercept,
            )
            for columns, own in zip(self.sets, curvatures, strict=True)
        ]
        if count == 1:
            return parts[0]
        return _ClassQuadratic(self, parts, problem.loss.mean(eta), problem.weights / self.unit)


class _ColumnQuadratic:
    """A model for coordinate descent. Its scores are the rows' own, and it takes one λ."""

    def __init__(self, columns: Reweighted, weights: Floats, intercept: bool) -> None:
        self._total, self._intercept = weights.sum(), intercept
        self._shares = weights / self._total
        self._inverse_roots = 1 / np.sqrt(np.where(weights > 0, self._shares, np.inf))
        compressed, self._means = columns.for_descent(self._shares, intercept)
        self._solver = ColumnSolver(compressed, len(weights))

    def trace(
        self, coef: Floats, score: Floats, penalty: Penalty, lambdas: Floats
    ) -> tuple[Floats, Floats]:
        lead, lam = score.sum() / self._total * self._intercept, float(lambdas[0] / self._total)
        residuals = (score / self._total - lead * self._shares) * self._inverse_roots
        violation, slopes = (
            self._solver.violation(residuals, penalty, lam, coef[1:]),
            coef[None, 1:],
        )
        if not violation <= 1:
            # The model is only as good as this step is short, so a long one is solved roughly.
            rough = loosened(penalty, max(violation * _FORCING, 0.5))
            slopes, _ = self._solver.descend(residuals, rough, np.full(3, lam), slopes.repeat(2, 0))
        intercepts = coef[0] + lead - (slopes - coef[1:]) @ self._means
        return np.column_stack([intercepts, slopes]), np.array([violation])


class _ClassQuadratic:
    """The same for several classes, which are solved for in turn."""

    def __init__(
        self, loss: WorkingLoss, parts: list[_ColumnQuadratic], means: Floats, weights: Floats
    ) -> None:
        self._loss, self._parts, self._means, self._weights = loss, parts, means, weights

    def trace(
        self, coef: Floats, score: Floats, penalty: Penalty, lambdas: Floats
    ) -> tuple[Floats, Floats]:
        loss, means, count = self._loss, self._means, len(self._parts)
        result, scores, worst = coef.copy(), score.reshape(count, -1).copy(), list[float]()
        penalties = [part_of(penalty, places[1:] - count) for places in loss.places]
        while len(worst) < _MOST_TURNS and (
            not worst or worst[-1] > max(1, _FORCING_OF_TURNS * worst[0])
        ):
            worst.append(0.0)
            for k, places in enumerate(loss.places):
                (new,), (violation,) = self._parts[k].trace(
                    result[places], scores[k], penalties[k], lambdas
                )
                step, result[places], worst[-1] = (
                    new - result[places],
                    new,
                    max(worst[-1], violation),
                )
                pushed = (
                    (loss.sets[k].combine(step[None, 1:])[0] + step[0]) * means[k] * self._weights
                )
                scores += means * pushed
                scores[k] -= pushed
        result[:count] -= (result - coef)[:count].mean()  # which changes nothing
        return result[None], np.array(worst[:1])


class GlmTracker(Tracker):
    """A path in progress, which also keeps its last proposal's intercepts."""

    problem: GlmProblem

    def __init__(self, problem: GlmProblem) -> None:
        super().__init__(problem)
        self._proposed, self._intercepts = np.array([HUGE]), problem.start[None]
        self._is_exact = True
        self._coefs[:] = at_rest(problem.penalty)

    def _solve(self, wanted: Mask, priority: Floats, penalty: Penalty, lambdas: Floats) -> Solved:
        problem, columns, count = self.problem, np.flatnonzero(wanted), self._count
        penalty = part_of(penalty, columns)
        self._is_exact &= len(columns) <= self._room
        if not self._is_exact and problem.settings.tol is None:
            penalty = loosened(penalty, DESCENT_TOL / DEFAULT_TOL)
        by_gram = self._is_exact and not (
            problem.store.is_sparse and len(columns) > _MOST_SPARSE_GRAM
        )
        loss = WorkingLoss.of(problem, columns, by_gram)
        intercepts = self._intercepts[(self._proposed == self._known[:, None]).argmax(axis=1)]
        before, start = np.column_stack([intercepts, self._coefs[:, columns]])
        follower = Follower(loss, start, (self._known.copy(), before))
        coefs, _, _, violations = follower.follow(penalty, lambdas)
        self._proposed, self._intercepts = lambdas, coefs[:, :count]
        return Solved(
            columns, coefs[:, count:], self._intercepts, loss.predictors(coefs), violations
        )
