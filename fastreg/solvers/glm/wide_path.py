"""A penalised GLM on wide or sparse data, by working sets of columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.families import DISTRIBUTIONS, LINKS
from fastreg.kernels.penalty import Penalty, worst_miss
from fastreg.kernels.scoring import Model
from fastreg.passes.columns import ColumnStore
from fastreg.passes.glm import ARRAYS
from fastreg.passes.reweighted import Reweighted
from fastreg.solvers.glm.problem import null_point
from fastreg.solvers.glm.proximal import DEFAULT_TOL, Follower, GramQuadratic, Quadratic
from fastreg.solvers.paths.penalty import DESCENT_TOL, HUGE, Settings, part_of, unpenalised_only
from fastreg.solvers.paths.wide import ColumnProblem, Solved, Tracker
from fastreg.solvers.paths.working import descend

_LARGEST_PREDICTOR = 600.0  # a held-out row's mean must stay finite to be multiplied by zero
_LEAST_WEIGHT = 1e-6  # of the mean one, so that a residual over its root stays moderate
_CACHED_VALUES = 2**20
_FORCING = 0.02


class GlmProblem(ColumnProblem):
    """Standardised columns, with the response as it is."""

    def __init__(
        self,
        store: ColumnStore,
        model: Model,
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
            return *family.error(ARRAYS, y, mean, rest), family.deviance(ARRAYS, y, mean, rest)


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
        misses = np.array([worst_miss(penalty, lam, coef[1:], scores, self._compressed.sum_sq)])
        if not misses[0] <= 1:
            # The model is only as good as this step is short, so a long one is solved roughly.
            share = max(misses[0] * _FORCING, 0.5)
            rough = penalty._replace(
                slack=penalty.slack * share, most_slack=penalty.most_slack * share
            )
            residuals, stops = weighted * self._inverse_roots, np.full(3, lam)
            slopes, _ = descend(self._compressed, residuals, rough, stops, slopes.repeat(2, 0))
        return np.column_stack([coef[0] + lead - (slopes - coef[1:]) @ self._means, slopes]), misses


class GlmTracker(Tracker):
    """A path in progress, which also keeps its last proposal's intercepts and predictors."""

    problem: GlmProblem

    def __init__(self, problem: GlmProblem) -> None:
        super().__init__(problem)
        self._proposed, self.intercepts = np.array([HUGE]), np.array([problem.start])

    def null_residuals(self) -> Floats:
        penalty, self._known = self.problem.penalty, np.full(2, HUGE)
        free = self._always & (penalty.sharp + penalty.smooth == 0)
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
        coefs, _, _, misses = follower.follow(penalty, lambdas)
        self._proposed, self.intercepts, self.predictors = (
            lambdas,
            coefs[:, 0],
            loss.predictors(coefs),
        )
        residuals = problem.respond(self.predictors)[0]
        # What the tolerance leaves of their mean would be multiplied by the columns' own.
        residuals -= (residuals @ problem.weights)[:, None] * problem.intercept
        return Solved(columns, coefs[:, 1:], residuals, misses)


class Recorder:
    """Gathers one path's predictors on some rows, and perhaps its coefficients."""

    def __init__(self, problem: GlmProblem, scored: Mask, count: int, keeps_coefs: bool) -> None:
        self.problem, self.scored, self.misses = problem, scored, np.zeros(count)
        self.predictors = np.empty((count, np.count_nonzero(scored)))
        self.coefs = np.zeros((count * keeps_coefs, problem.store.width + 1))

    def record(self, first: int, solved: Solved, intercepts: Floats, predictors: Floats) -> None:
        lines = slice(first, first + len(solved.misses))
        self.predictors[lines], self.misses[lines] = predictors[:, self.scored], solved.misses
        if len(self.coefs):
            self.problem.write_original(solved.columns, solved.coefs, self.coefs[lines])
            self.coefs[lines, 0] += intercepts

    def listen_to(self, tracker: GlmTracker, given: Mask) -> Callable[[int, Solved], None]:
        """Return a tracker's `record` for a longer grid, in which ours are the `given` λ."""

        def record(first: int, solved: Solved) -> None:
            is_ours = given[first : first + len(solved.misses)]
            lines = np.flatnonzero(is_ours)
            found = tracker.intercepts[lines], tracker.predictors[lines]
            self.record(int(given[:first].sum()), solved.only(is_ours), *found)

        return record
