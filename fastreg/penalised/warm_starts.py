"""Penalised least squares from a warm start: on the Gram matrix, or on the columns themselves.

Both solvers minimise half the weighted mean squared residual plus a `Penalty`, and stay at their
last solution. A KKT violation above 1 marks a λ whose tolerance was not reached.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.paths.active_cholesky import aligned_vectors, new_active_set
from fastreg.kernels.paths.coordinate import Penalty, onward_ratio
from fastreg.kernels.paths.descent import (
    BlockBases,
    Compressed,
    carry_on,
    fill_block_grams,
    minimise_columns,
    new_descent,
)
from fastreg.kernels.paths.gram_lasso import N_WORK_VECTORS, Iterate, trace_gram
from fastreg.passes.blas import one_blas_thread
from fastreg.penalised.blocks import NO_BASES, Blocks
from fastreg.penalised.penalty import HUGE, blocks_of, cost, part_of

_MOST_CYCLES = 4000
_DAMPING = 1e-12  # of the diagonal, so that dependent columns have a factor
_WORK_PER_CALL = 2e7  # values times cycles; Ctrl-C waits for a call


class GramSolver:
    """Newton's method on `gram`, whose rows may be longer than there are columns.

    `score` is X'y - gram @ coef. Between solves, change `gram`, `coef` and `score` in place, in
    any way that keeps that true. The factor is kept, and renewed when it no longer serves. Blocks
    are left to a `ColumnSolver`, after which `gram` must not change.
    """

    def __init__(self, gram: Floats, score: Floats, coef: Floats | None = None) -> None:
        self.gram, self.score = np.ascontiguousarray(gram), score.copy()
        self.coef = np.zeros(len(score)) if coef is None else coef.copy()
        self._support = new_active_set(len(score))
        self._work = aligned_vectors(N_WORK_VECTORS, len(self._support.members))
        self._descent: ColumnSolver | None = None

    def factored(self) -> Mask:
        """Mark the columns that are in the factor."""
        return self._support.places >= 0

    def solve(self, penalty: Penalty, lambdas: Floats) -> tuple[Floats, Floats]:
        """Return the coefficients and KKT violation at each λ, for the columns of `penalty`."""
        width = len(penalty.l1)
        if blocks_of(penalty) is not None:
            return self._solve_blocks(penalty, lambdas)
        coefs, violations = np.empty((len(lambdas), width)), np.empty(len(lambdas))
        point = Iterate(self.coef[:width], self.score[:width], self._work)
        trace_gram(self.gram, penalty, lambdas, point, self._support, coefs, violations)
        return coefs, violations

    def _solve_blocks(self, penalty: Penalty, lambdas: Floats) -> tuple[Floats, Floats]:
        width = len(self.coef)
        if self._descent is None:
            gram, starts = self.gram[:, :width].ravel(), np.arange(width + 1) * width
            columns = Compressed(
                gram, starts, np.zeros(0, np.uint32), np.zeros(width), gram[:0], True
            )
            self._descent = ColumnSolver(columns, width)
        stops = np.append([HUGE, HUGE], lambdas)
        found = self._descent.descend(self.score, penalty, stops, np.vstack([self.coef, self.coef]))
        self.coef[:], self.score[:] = found[0][-1], self._descent.point.residuals[:-1]
        return found


class ColumnSolver:
    """Coordinate descent on some columns, or block descent.

    Residuals are times the roots of the weights; with an intercept, their weighted mean is zero.
    """

    def __init__(self, columns: Compressed, n_rows: int) -> None:
        self._columns, width = columns, len(columns.centres)
        self._turned: tuple[Blocks | None, BlockBases] = None, NO_BASES
        self.point = new_descent(width, n_rows)
        self._n_cycles = min(int(_WORK_PER_CALL / (len(columns.values) + n_rows)) + 1, _MOST_CYCLES)
        if columns.is_gram:  # half as long as a step of Newton's method takes
            self._n_cycles = 3 + width // 100

    def grams(self, members: Integers) -> Floats:
        """Return the Gram matrices of some blocks, (m, s, s). It spoils the point."""
        result = np.empty((*members.shape, members.shape[1]))
        fill_block_grams(self._columns, members, self.point, result.reshape(len(members), -1))
        return result

    def _start(
        self, residuals: Floats, penalty: Penalty, coef: Floats
    ) -> Callable[[float, int], float]:
        """Go to a point, and return what runs so many cycles from there at a λ."""
        if (blocks := blocks_of(penalty)) is not self._turned[0]:
            self._turned = blocks, NO_BASES if blocks is None else blocks.bases(self.grams)
        point, known = self.point, (self._columns, Penalty(*penalty), self._turned[1])
        point.coef[:], point.residuals[:-1], point.residuals[-1] = coef, residuals, 0.0
        return lambda lam, n_cycles: minimise_columns(*known, lam, n_cycles, point)

    def violation(self, residuals: Floats, penalty: Penalty, lam: float, coef: Floats) -> float:
        return self._start(residuals, penalty, coef)(lam, 0)

    def descend(
        self, residuals: Floats, penalty: Penalty, lambdas: Floats, starts: Floats
    ) -> tuple[Floats, Floats]:
        """Return coefficients and KKT violations at each λ after two.

        `starts` holds the solutions at those, which may be one λ twice, and the second has these
        `residuals`.
        """
        columns, point, plain = self._columns, self.point, Penalty(*penalty)
        coefs, violations = np.empty((len(lambdas), starts.shape[1])), np.empty(len(lambdas))
        coefs[:2], run = starts, self._start(residuals, penalty, starts[1])
        for k, lam in enumerate(lambdas[2:].tolist(), 2):
            stops = blocks_of(penalty) is None
            carry_on(columns, plain, onward_ratio(plain, lambdas, k), coefs[k - 2], stops, point)
            violations[k] = run(lam, 0) if columns.is_gram else 2.0
            for turn in range(_MOST_CYCLES // self._n_cycles):
                if not 1 < violations[k] < np.inf:
                    break
                if turn and columns.is_gram:
                    self._newton_step(penalty, lam)
                violations[k] = run(lam, self._n_cycles)
            coefs[k] = point.coef
        return coefs[2:], violations[2:]

    def _newton_step(self, penalty: Penalty, lam: float) -> None:
        """Among the blocks that are in, the objective is smooth, however correlated they are."""
        from scipy.linalg import lapack

        coef, scores, blocks = self.point.coef, self.point.residuals[:-1], blocks_of(penalty)
        if blocks is None or not len(active := np.flatnonzero(blocks.whole(coef != 0))):
            return
        gram, part = self._columns.values.reshape(len(coef), -1)[active], part_of(penalty, active)
        pulls, hessian = blocks.part(active).derivatives(lam * part.l1, coef[active])
        hessian += gram[:, active]
        hessian.flat[:: len(active) + 1] *= 1 + _DAMPING
        with one_blas_thread():
            _, step, failed = lapack.dposv(hessian.T, scores[active] - pulls, overwrite_a=True)
            change = step @ gram
        if not failed:
            lengths = np.append(0.0, 0.5 ** np.arange(8))
            rises = lengths * (lengths / 2 * (step @ change[active]) - step @ scores[active])
            rises += lam * cost(part, coef[active] + lengths[:, None] * step)
            length = lengths[1 if rises[1] <= rises.min() * (1 + 1e-14) else rises.argmin()]
            coef[active] += length * step
            scores -= length * change
