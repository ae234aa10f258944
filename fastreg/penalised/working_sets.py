"""Paths from the columns, by working sets.

A path is solved for several λ at a time on the few columns that seem likely to enter, as the strong
rules do (Tibshirani et al. 2012). One product of all the columns with those residuals, and with
every other fold's, then checks the KKT conditions of the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import methodcaller

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.paths.active_cholesky import aligned_vectors
from fastreg.kernels.paths.coordinate import EXACT_TOL, Penalty, count_violations, entry_score
from fastreg.linalg.cholesky import reciprocal
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.threads import on_threads
from fastreg.penalised.column_problem import ColumnProblem, Solved
from fastreg.penalised.column_store import ColumnStore
from fastreg.penalised.penalty import (
    DESCENT_TOL,
    HUGE,
    at_rest,
    blocks_of,
    in_turns,
    loosened,
    part_of,
    unpenalised_only,
)
from fastreg.penalised.warm_starts import ColumnSolver, GramSolver

_BATCH = 8  # λ between checks
_LIKELY = 0.85  # a column's forecast score, over that at which it enters
_NOISE = 1e-12  # in a score, over the largest at the start
_FEWEST_CANDIDATES = 64
_MOST_GRAM_COLUMNS = 3000
_MOST_DENSIFIED = 2**21  # values of a sparse matrix


class _GramSet:
    """A working set with its Gram matrix. New columns take the places of idle ones."""

    def __init__(self, problem: ColumnProblem, room: int) -> None:
        self._problem, self.room = problem, room
        self._values = np.empty((room, problem.store.n_rows))
        self._solver = GramSolver(aligned_vectors(room, room), np.zeros(room))
        self._columns = np.zeros(0, np.int64)

    def admit(self, wanted: Mask, priority: Floats) -> bool:
        """Bring in the wanted columns, or say that there is no room for them."""
        columns, is_new = self._columns, wanted.copy()
        is_new[columns] = False
        new = np.flatnonzero(is_new)
        idle = np.flatnonzero(~wanted[columns] & ~self._solver.factored()[: len(columns)])
        idle = idle[np.argsort(priority[columns[idle]], kind="stable")][: len(new)]
        width = len(columns) + len(new) - len(idle)
        if width > self.room:
            return False
        places = np.concatenate([idle, np.arange(len(columns), width)])
        self._columns = np.resize(columns, width)
        self._columns[places] = new
        self._values[places] = values = self._problem.standardised(new)
        products = matmul(values * self._problem.weights, self._values[:width].T)
        self._solver.gram[places, :width], self._solver.gram[:width, places] = products, products.T
        return True

    def solve(self, penalty: Penalty, lambdas: Floats, coef: Floats, residuals: Floats) -> Solved:
        problem, solver, columns = self._problem, self._solver, self._columns
        values = self._values[: len(columns)]
        solver.coef[: len(columns)] = coef[columns]
        solver.score[: len(columns)] = matmul(values, residuals * problem.weights)
        coefs, violations = solver.solve(part_of(penalty, columns), lambdas)
        return Solved(columns, coefs, np.zeros((len(coefs), 1)), matmul(coefs, values), violations)


class Tracker:
    """One path in progress. `propose` and `review` take turns until it `is_done`."""

    _solved: Solved  # the last proposal

    def __init__(self, problem: ColumnProblem) -> None:
        self.problem, store, penalty = problem, problem.store, problem.penalty
        self._count, self._blocks = problem.loss.n_predictors, blocks_of(penalty)
        self._inverse = inverse = np.repeat(problem.scaling.inverse, self._count)
        self._most_room = min(_MOST_GRAM_COLUMNS, len(inverse))
        if store.is_sparse:
            self._most_room = min(self._most_room, _MOST_DENSIFIED // store.n_rows)
        self._room = min(2 * store.n_rows + 256, self._most_room)
        self._is_exact = self._blocks is None  # working sets are solved on their Gram matrix
        self._gram_set: _GramSet | None = None

        # A column stays at zero while its size, times its reach up or down, is within λ's level.
        self._exponent = 1 / (2 - min(penalty.power, 1.0))
        entries = penalty.l1**self._exponent
        entries *= entry_score(1.0, penalty.power) if penalty.power < 1 else penalty.power == 1
        self._always = ((entries == 0) | (at_rest(penalty) != 0)) & (inverse > 0)
        reach = (inverse if self._blocks is None else 1.0) / np.where(entries > 0, entries, np.inf)
        self._reach = np.array([reach * (penalty.upper > 0), -reach * (penalty.lower < 0)])

        self._coefs = np.zeros((2, len(inverse)))  # the last two solutions; the second is the start
        self._predictors = np.zeros(store.n_rows)
        self._urgent = np.zeros(len(inverse))  # the columns that the start was solved without
        self._stuck = False
        self.position = 0

    def null_residuals(self) -> Floats:
        """Fit the unpenalised columns alone, and return the residuals, (classes, n)."""
        problem, penalty = self.problem, self.problem.penalty
        free = self._always & ((penalty.l1 + penalty.l2 == 0) | (at_rest(penalty) != 0))
        self._known = np.full(2, HUGE)
        if free.any() or not problem.is_quadratic:
            solved = self._solve(free, self._urgent, unpenalised_only(penalty), np.array([HUGE]))
            self._coefs[:, solved.columns], (self._predictors,) = solved.coefs, solved.predictors
        return problem.residuals(self._predictors[None])

    def begin(
        self, lambdas: Floats, null_scores: Floats, record: Callable[[int, Solved], None]
    ) -> None:
        """`record` gets the position and the solutions of each stretch that is confirmed."""
        self._lambdas, self._record, self._known = lambdas, record, np.full(2, HUGE)
        self._scores, self._slopes, self._scored_at = self._sizes(null_scores), 0.0, 0.0
        # Each column has its own floor, since unstandardised ones may differ by any factor.
        self._floors = (
            _NOISE * abs(null_scores * self._inverse).max(initial=0.0) * reciprocal(self._inverse)
        )
        self._noisy_level = (self._sizes(self._floors) * abs(self._reach)).max(initial=0.0)

    @property
    def is_done(self) -> bool:
        return self.position == len(self._lambdas)

    def _levels(self, lambdas: Floats) -> Floats:
        return lambdas**self._exponent + 1e-300

    def _sizes(self, scores: Floats) -> Floats:
        """Return the stored columns' scores, or for each the dual norm of its block's."""
        blocks = self._blocks
        return scores if blocks is None else blocks.norms(scores * self._inverse, dual=True)

    def _pressure(self, sizes: Floats) -> Floats:
        return np.maximum(sizes * self._reach[0], sizes * self._reach[1])

    def propose(self) -> Floats:
        """Solve the next few λ on a working set, and return the residuals."""
        lambdas = self._lambdas[self.position : self.position + _BATCH]
        forecast = self._pressure(self._scores + self._slopes * (lambdas[-1] - self._scored_at))
        level = self._levels(lambdas[-1:])[0]
        wanted = self._always | (self._coefs[1] != 0)
        n_active = np.count_nonzero(wanted)
        if self._stuck:  # the set only grows until it serves
            wanted[self._solved.columns] = True
        priority = np.where(self._urgent > 0, HUGE * self._urgent, forecast)
        likely = np.flatnonzero((priority > _LIKELY * level) & ~wanted)
        are_cheap = self.problem.store.is_sparse and not self._is_exact
        count = _FEWEST_CANDIDATES + (2 * n_active + 1000 if are_cheap else n_active // 2)
        if len(likely) > count:
            likely = likely[np.argpartition(priority[likely], -count)[-count:]]
        wanted[likely] = True
        wanted = wanted if self._blocks is None else self._blocks.whole(wanted)
        self._solved = self._solve(wanted, priority, self.problem.penalty, lambdas)
        return self.problem.residuals(self._solved.predictors)

    def _solve(self, wanted: Mask, priority: Floats, penalty: Penalty, lambdas: Floats) -> Solved:
        problem = self.problem
        columns, residuals = np.flatnonzero(wanted), problem.target - self._predictors
        while self._is_exact:
            self._gram_set = self._gram_set or _GramSet(problem, self._room)
            if self._gram_set.admit(wanted, priority):
                return self._gram_set.solve(penalty, lambdas, self._coefs[1], residuals)
            self._room, self._gram_set = min(2 * len(columns), self._most_room), None
            self._is_exact = len(columns) <= self._room
        selection, penalty = problem.select(columns), part_of(penalty, columns)
        if problem.settings.tol is None:
            penalty = loosened(penalty, DESCENT_TOL / EXACT_TOL, penalty.most_slack * 100)
        solver = ColumnSolver(selection.compressed(problem.weights), len(residuals))
        coefs, violations = solver.descend(
            residuals * np.sqrt(problem.weights),
            penalty,
            np.concatenate([self._known, lambdas]),
            self._coefs[:, columns],
        )
        intercepts = np.zeros((len(coefs), 1))
        return Solved(columns, coefs, intercepts, selection.combine(coefs), violations)

    def review(self, scores: Floats) -> None:
        """Accept the proposed solutions up to the first that some other column would improve."""
        scores = in_turns(scores, self._count)
        solved, count, settings = self._solved, len(scores), self.problem.settings
        lambdas = self._lambdas[self.position : self.position + count]
        tol = settings.tol or (EXACT_TOL if self._is_exact else DESCENT_TOL)
        levels, reach = self._levels(lambdas) * (1 + tol), self._reach.copy()
        reach[:, solved.columns], violations = 0.0, np.empty(count)
        if levels[-1] < self._noisy_level:
            scores = np.where(abs(scores) > self._floors, scores, 0.0)
        count_violations(scores := self._sizes(scores), reach, levels, violations)
        n_right = int(np.append(violations, 1).astype(bool).argmax())
        if n_right:
            self._record(self.position, solved.only(slice(n_right)))
        self.position += n_right
        self._stuck = not n_right

        start = min(n_right, count - 1)
        for k in range(max(start - 1, 0), start + 1):
            if not self._stuck:
                self._coefs[0], self._known[0] = self._coefs[1], self._known[1]
            self._coefs[1], self._known[1] = 0.0, lambdas[k]
            self._coefs[1, solved.columns] = solved.coefs[k]
        self._predictors, self._urgent = solved.predictors[start], np.zeros(len(self._inverse))
        if n_right < count:
            pressure = self._pressure(scores[start])
            self._urgent = np.where((pressure > levels[start]) & reach.any(axis=0), pressure, 0.0)
        self._scores, self._scored_at = scores[-1].copy(), lambdas[-1]
        self._slopes = (scores[-1] - scores[0]) / ((lambdas[-1] - lambdas[0]) or np.inf)


def null_scores(store: ColumnStore, trackers: Sequence[Tracker]) -> Floats:
    """Return the store's products with the residuals of each tracker's null fit."""
    residuals = on_threads(methodcaller("null_residuals"), trackers, store.threads)
    return in_turns(store.products(np.vstack(residuals)), len(residuals[0]))


def finish(
    store: ColumnStore, trackers: Sequence[Tracker], advance: Callable[[float], None]
) -> None:
    """Run paths that have begun, in step. `advance` is told of the λ that each round settles."""
    with one_blas_thread():
        while trackers := [tracker for tracker in trackers if not tracker.is_done]:
            before = sum(tracker.position for tracker in trackers)
            residuals = on_threads(Tracker.propose, trackers, store.threads)
            scores = store.products(np.vstack(residuals))
            shares = np.split(scores, np.cumsum([len(each) for each in residuals])[:-1])
            pairs = list(zip(trackers, shares, strict=True))
            on_threads(lambda pair: pair[0].review(pair[1]), pairs, store.threads)
            advance(sum(tracker.position for tracker in trackers) - before)
