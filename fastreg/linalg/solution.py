"""A solved least-squares problem, and what follows from it for any rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.products import Change
from fastreg.passes.rowwise import QuadraticForm


@dataclass(frozen=True)
class Solution:
    """All by position in [1, predictors, response]; without an intercept the 1 is not `kept`.

    The working columns are the shifted ones after `change`. They are well conditioned, so what
    must be accurate is computed from them.
    """

    shift: Floats
    change: Change
    kept: Mask  # the columns that have a coefficient
    whitening: Floats  # L⁻¹, (rank, s): orthonormal combinations of the working columns
    effects: Floats  # the response's coordinates on those
    coef: Floats  # of the unshifted columns; zero where not kept
    residual_direction: Floats  # makes residuals from the shifted columns
    alias_direction: Floats  # is near zero on a shifted row that repeats the aliases, else large
    rss: float
    inflated: tuple[int, ...] = ()  # kept despite a huge VIF; only for the fit's warning

    def shifted(self, working: Floats) -> Floats:
        """Express combinations of the working columns as combinations of the shifted ones."""
        return express(working, self.change)

    def unshifted(self, working: Floats) -> Floats:
        """Express them as combinations of [1, predictors]."""
        result = self.shifted(working)[:, :-1].copy()
        result[:, 0] -= matmul(result, self.shift[:-1])
        return result

    def with_effects(self) -> Solution:
        """Derive the effects from the coefficients."""
        from scipy.linalg import solve_triangular

        kept = np.flatnonzero(self.kept)
        whitening = self.shifted(self.whitening)[:, kept]
        if not whitening.diagonal().all():
            raise ValueError("solution.whitening must be a triangle with no zero on its diagonal.")
        with one_blas_thread():
            coef = -self.residual_direction[kept]
            effects = solve_triangular(whitening, coef, "T", lower=True, check_finite=False)
        return replace(self, effects=effects)

    def quadratic(self, rows: Rows, root: Floats) -> QuadraticForm:
        """Plan the squared length of `root` @ a row's working columns.

        A rotation leaves few rows of `root` that involve the dense columns. The rest is a form in
        the sparse ones, so a row costs the same however many levels a factor has.
        """
        if not len(rows.sparse_positions):
            return QuadraticForm(self.shifted(root))
        sparse = ~np.isin(rows.sparse_positions, self.change.positions)
        dense = np.setdiff1d(np.arange(len(self.shift) - 1), rows.sparse_positions[sparse])
        if len(dense) >= len(root) or not sparse.any():
            return QuadraticForm(self.shifted(root))
        with one_blas_thread():
            rotation = np.linalg.qr(root[:, dense])[0]
            leading = rotation.T @ root
            rest = (root - rotation @ leading)[:, rows.sparse_positions] * sparse
            return QuadraticForm(self.shifted(leading), rest.T @ rest)


def express(combinations: Floats, change: Change) -> Floats:
    """Rewrite each row, a combination of the columns after `change`, as one of those before."""
    if not len(change.positions):
        return combinations
    result = combinations.copy()
    result[:, change.positions] = 0.0
    return result + matmul(combinations[:, change.positions], change.directions)
