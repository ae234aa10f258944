"""Penalised least squares from a warm start: on the Gram matrix, or on the columns themselves.

Both solvers minimise half the weighted mean squared residual plus a `Penalty`, and stay at their
last solution. A KKT violation above 1 marks a λ whose tolerance was not reached.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.paths.active_cholesky import aligned_vectors, new_active_set
from fastreg.kernels.paths.coordinate import Penalty, onward_ratio
from fastreg.kernels.paths.descent import MEMORY, Compressed, Descent, carry_on, minimise_columns
from fastreg.kernels.paths.gram_lasso import N_WORK_VECTORS, Iterate, trace_gram
from fastreg.passes.threads import run_in_order

T = TypeVar("T")
R = TypeVar("R")

_MOST_CYCLES = 4000
_WORK_PER_CALL = 2e7  # values times cycles; Ctrl-C waits for a call


class GramSolver:
    """Newton's method on `gram`, whose rows may be longer than there are columns.

    `score` is X'y - gram @ coef. Between solves, change `gram`, `coef` and `score` in place, in
    any way that keeps that true. The factor is kept, and renewed when it no longer serves.
    """

    def __init__(self, gram: Floats, score: Floats, coef: Floats | None = None) -> None:
        self.gram, self.score = np.ascontiguousarray(gram), score.copy()
        self.coef = np.zeros(len(score)) if coef is None else coef.copy()
        self._support = new_active_set(len(score))
        self._work = aligned_vectors(N_WORK_VECTORS, len(self._support.members))

    def factored(self) -> Mask:
        """Mark the columns that are in the factor."""
        return self._support.places >= 0

    def solve(self, penalty: Penalty, lambdas: Floats) -> tuple[Floats, Floats]:
        """Return the coefficients and KKT violation at each λ, for the columns of `penalty`."""
        width = len(penalty.l1)
        coefs, violations = np.empty((len(lambdas), width)), np.empty(len(lambdas))
        point = Iterate(self.coef[:width], self.score[:width], self._work)
        trace_gram(self.gram, penalty, lambdas, point, self._support, coefs, violations)
        return coefs, violations


def descend(
    columns: Compressed, residuals: Floats, penalty: Penalty, lambdas: Floats, starts: Floats
) -> tuple[Floats, Floats]:
    """Return coefficients and KKT violations by coordinate descent, at each λ after two.

    `starts` holds the solutions at those two, which may be one λ twice. `residuals` are those of
    the second, times the roots of the weights; with an intercept, their weighted mean is zero.
    """
    width, n_rows = starts.shape[1], len(residuals)
    coefs, violations = np.empty((len(lambdas), width)), np.empty(len(lambdas))
    coefs[:2] = starts
    point = Descent(
        coef=coefs[1].copy(),
        residuals=np.append(residuals, 0.0),
        active=np.empty(width + 1, np.int64),
        past_coefs=np.empty((MEMORY + 1, width)),
        past_residuals=np.empty((MEMORY + 1, n_rows + 1)),
        system=np.zeros((MEMORY, MEMORY + 1)),
    )
    n_cycles = min(int(_WORK_PER_CALL / (len(columns.values) + n_rows)) + 1, _MOST_CYCLES)
    for k in range(2, len(lambdas)):
        carry_on(columns, onward_ratio(penalty, lambdas, k), coefs[k - 2], point)
        for _ in range(_MOST_CYCLES // n_cycles):
            violations[k] = minimise_columns(columns, penalty, float(lambdas[k]), n_cycles, point)
            if not 1 < violations[k] < np.inf:
                break
        coefs[k] = point.coef
    return coefs[2:], violations[2:]


def on_threads(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Return the result of `work` on each item."""
    results: list[R] = []
    tasks = [[item] for item in items]
    run_in_order(tasks, lambda steps: [work(item) for item in steps], results.extend, threads)
    return results
