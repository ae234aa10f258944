"""The shortest least-squares solution, where many fit as well: by the SVD, or by LSQR."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.data.parts import Floats
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.passes.blas import one_blas_thread

_MOST_STEPS_PER_COLUMN = 20


class SvdSolver:
    """Least squares of each row of `targets`, (m, n), on a matrix U diag(s) Vᵀ, (n, p)."""

    def __init__(self, matrix: Floats, targets: Floats) -> None:
        with one_blas_thread():
            left, self.singular, self._right = np.linalg.svd(matrix, full_matrices=False)
            self._effects = targets @ left
        self._noise = EPSILON * max(matrix.shape)

    def rank(self, cutoff: float) -> int:
        """Count the singular values above both rounding and `cutoff` of the largest."""
        least = max(cutoff, self._noise) * self.singular.max(initial=0.0)
        return int(np.count_nonzero(self.singular > least))

    def slopes(self, lam: float, cutoff: float = 0.0) -> Floats:
        """Return V diag(s / (s² + λ)) Uᵀy, (m, p), from those singular values."""
        rank = self.rank(cutoff)
        values = self.singular[:rank]
        with one_blas_thread():
            return (self._effects[:, :rank] / (values + lam / values)) @ self._right[:rank]


def lsqr_slopes(
    matrix: Any, centres: Floats, roots: Floats, targets: Floats, tol: float
) -> tuple[Floats, bool]:
    """Regress each row of `targets` on diag(roots)(matrix − centres), and say if all converged.

    From zero, LSQR (Paige and Saunders 1982) finds the shortest solution. `matrix` stays sparse.
    """
    from scipy.sparse.linalg import LinearOperator, lsqr

    transposed = matrix.T

    def forward(slopes: Floats) -> Floats:
        return (matrix @ slopes - centres @ slopes) * roots

    def backward(residuals: Floats) -> Floats:
        weighted = residuals * roots
        return transposed @ weighted - centres * weighted.sum()

    operator = LinearOperator(matrix.shape, forward, backward, dtype=float)
    limits = {"atol": tol, "btol": tol, "iter_lim": _MOST_STEPS_PER_COLUMN * matrix.shape[1]}
    with one_blas_thread():
        results = [lsqr(operator, y, conlim=0, **limits) for y in targets]
    return np.array([result[0] for result in results]), all(result[1] < 6 for result in results)
