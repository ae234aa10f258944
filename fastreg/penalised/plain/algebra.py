"""What tall and wide least squares share: a guarded Cholesky solve, and solutions from an SVD."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastreg.data.parts import Floats
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.passes.blas import one_blas_thread

_LARGEST_CONDITION = 1e7  # of cross-products, which leaves about 9 digits


class MinimumNorm(NamedTuple):
    coefs: Floats
    singular: Floats  # of the centred, weighted columns, descending
    rank: int  # the number of them that were used
    n_ignored: int  # of the others, those that are more than rounding


class LeftOut(NamedTuple):
    """Leave-one-out results of ridge regression."""

    sums_sq: Floats  # weighted; by penalty and response
    errors: Floats | None  # by penalty, response and row


def solve_if_accurate(matrix: Floats, added: float, right: Floats) -> Floats | None:
    """Solve (matrix + added * I) x = each line of `right`, unless that would lose digits."""
    diagonal = matrix.diagonal() + added
    if not diagonal.min() > 0:
        return None
    scales = diagonal**-0.5
    scaled = matrix * scales * scales[:, None]
    np.fill_diagonal(scaled, 1.0)
    with one_blas_thread():
        norm = lapack.dlange("1", scaled.T)
        factor, failed = lapack.dpotrf(scaled.T, overwrite_a=True, clean=False)
        if failed or lapack.dpocon(factor, norm)[0] * _LARGEST_CONDITION < 1:
            return None
        return lapack.dpotrs(factor, (right * scales).T)[0].T * scales


def by_penalty(alphas: Floats, width: int, solve: Callable[[float, np.ndarray], Floats]) -> Floats:
    """Gather the slopes from a call of `solve` for each penalty and the responses that have it."""
    slopes = np.empty((len(alphas), width))
    for alpha in set(alphas.tolist()):
        slopes[alphas == alpha] = solve(alpha, alphas == alpha)
    return slopes


class Decomposed:
    """Least squares of each line of `targets` on a matrix, by its singular values."""

    def __init__(self, matrix: Floats, targets: Floats) -> None:
        with one_blas_thread():
            left, self.singular, self._right = np.linalg.svd(matrix, full_matrices=False)
            self._effects = targets @ left
        self._noise = EPSILON * max(matrix.shape)

    def rank(self, cutoff: float) -> int:
        least = max(cutoff, self._noise) * self.singular.max(initial=0.0)
        return int(np.count_nonzero(self.singular > least))

    def slopes(self, alpha: float, cutoff: float = 0.0) -> Floats:
        """Return the shortest ridge solution, from singular values above `cutoff` of the top."""
        rank = self.rank(cutoff)
        values = self.singular[:rank]
        with one_blas_thread():
            return (self._effects[:, :rank] / (values + alpha / values)) @ self._right[:rank]
