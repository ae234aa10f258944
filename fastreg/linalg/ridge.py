"""Ridge regression for all λ from one decomposition, and its leave-one-out errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.paths.coordinate import ridge_sums
from fastreg.linalg.cholesky import factorise
from fastreg.passes.blas import matmul, one_blas_thread

LEAST_FREEDOM = 1e-8  # 1 - leverage, below which a row's leave-one-out error needs a refit
_BAND = 1e-8  # the range of λ that one decomposition serves, which costs 4 digits at its ends
_NOISE = 1e-14  # an eigenvalue, over the largest
_LARGEST_MISS = 1e-9
_TINY_FROM = 1e6  # a penalty on a unit column


class Spectrum(NamedTuple):
    """A matrix whose inverse at each λ is basis' @ diag(1 / (base + λ * slope)) @ basis."""

    basis: Floats
    effects: Floats  # the basis times the right side
    base: Floats
    slope: Floats
    lambdas: Floats

    def _inverses(self, share: float = 1.0) -> Floats:
        return 1 / (self.base + share * self.lambdas[:, None] * self.slope)

    def coefs(self) -> Floats:
        return matmul(self._inverses() * self.effects, self.basis)

    def df(self) -> Floats:
        return matmul(self._inverses(), self.base)

    def sums(self, lines: Floats, shares: Floats) -> tuple[Floats, Floats]:
        """Return the inverse's form in each line and the effects, and in each line alone.

        Each line has its own share of λ.
        """
        if (shares == shares[0]).all():
            inverses = self._inverses(shares[0])
            return matmul(lines, (inverses * self.effects).T), matmul(lines * lines, inverses.T)
        out = np.empty((2 * len(lines), len(self.lambdas)))
        ridge_sums(np.ascontiguousarray(lines), shares, np.array(self[1:4]), self.lambdas, out)
        return out[: len(lines)], out[len(lines) :]


def eigen(matrix: Floats) -> tuple[Floats, Floats]:
    with one_blas_thread():
        return np.linalg.eigh(matrix)


def eigen_beside(matrix: Floats, taken: Floats) -> tuple[Floats, Floats]:
    """Diagonalise a matrix, in place, on what is orthogonal to the columns of `taken`."""
    size, count = matrix.diagonal().max() or 1.0, taken.shape[1]
    matrix -= matmul(matmul(matrix, taken), taken.T)
    matrix -= matmul(taken, matmul(taken.T, matrix) + size * taken.T)  # these now come first
    values, vectors = eigen(matrix)
    return values[count:], vectors[:, count:]


def whiten(gram: Floats, curvatures: Floats) -> Floats:
    """Return lines whose products with each other invert gram + diag(bends), but for aliases."""
    if not len(gram):
        return gram
    factor = factorise(gram + np.diag(curvatures), np.zeros(len(gram)), gram.diagonal() <= 0)
    lengths = factor.lower.diagonal()
    return factor.basis[lengths > 0] / lengths[lengths > 0, None]


def spectra_of_gram(
    whiten_with: Callable[[Floats], Floats], scores: Floats, l2: Floats, lambdas: Floats
) -> Iterator[Spectrum]:
    """Diagonalise gram + λ * diag(smooth), once for each band of the descending λ.

    Whitening by the matrix at the middle of a band keeps all the digits, whatever the scales of
    the penalties, and allows them to be zero. Columns that even it leaves aliased get zero.
    `whiten_with` takes the diagonal that is added.
    """
    while len(lambdas):
        count = np.count_nonzero(lambdas >= lambdas[0] * _BAND)
        band, lambdas = lambdas[:count], lambdas[count:]
        middle = np.sqrt(band[0]) * np.sqrt(band[-1])
        whitening = whiten_with(middle * l2)
        roots = whitening * np.sqrt(middle * l2)
        shares, vectors = eigen(matmul(roots, roots.T))
        basis, shares = matmul(vectors.T, whitening), shares.clip(0.0, 1.0)
        yield Spectrum(basis, matmul(basis, scores), 1 - shares, shares / (middle or 1.0), band)


def ridge_coefs(gram: Floats, scores: Floats, l2: Floats, lambdas: Floats) -> tuple[Floats, Mask]:
    """Return the solutions, and mark those that fail their equations."""
    spectra = spectra_of_gram(partial(whiten, gram), scores, l2, lambdas)
    coefs = np.vstack([each.coefs() for each in spectra])
    # A coefficient that is shrunk to almost nothing gets its own digits from its own equation.
    curvatures, left = lambdas[:, None] * l2, scores - matmul(coefs, gram)
    np.divide(left, curvatures, out=coefs, where=curvatures > _TINY_FROM)
    return coefs, abs(left - curvatures * coefs).max(axis=1, initial=0.0) > _LARGEST_MISS


def effective_df(gram: Floats, curvatures: Floats) -> float:
    """Return the trace of gram / (gram + diag(bends))."""
    return whitened_df(whiten(gram, curvatures), curvatures)


def whitened_df(whitening: Floats, curvatures: Floats) -> float:
    return len(whitening) - float(matmul(whitening**2, curvatures).sum())


class KernelRidge:
    """Ridge regression in the space of the rows, for when there are more columns than rows.

    `kernel` holds the rows' products over the penalised columns, each divided by the root of its
    penalty. The lines of `fixed` are the unpenalised columns, with any constant.
    """

    def __init__(
        self, kernel: Floats, fixed: Floats, target: Floats, weights: Floats, lambdas: Floats
    ) -> None:
        self.used = used = weights > 0
        self.roots = roots = np.sqrt(weights[used])
        self._kernel, self._fixed, self._target = kernel[used], fixed, target
        with one_blas_thread():
            left, sizes, right = np.linalg.svd((fixed[:, used] * roots).T, full_matrices=False)
        rank = np.count_nonzero(sizes > 1e-10)
        self._fixed_inverse = matmul(left[:, :rank] * roots[:, None] / sizes[:rank], right[:rank])
        values, vectors = eigen_beside(
            self._kernel[:, used] * np.outer(roots, roots), left[:, :rank]
        )
        effects = matmul(target[used] * roots, vectors)
        values[values < _NOISE * values.max(initial=0.0)] = 0.0
        self.spectrum = Spectrum(vectors.T, effects, values, np.ones(len(values)), lambdas)
        self.n_fixed = rank
        self.is_accurate = not len(values) or values[0] + lambdas[-1] > _BAND * values[-1]

    def solve(self) -> tuple[Floats, Floats, Floats]:
        """Return by λ each row's share in the penalised slopes, the others, and the residuals."""
        shares = np.zeros((len(self.spectrum.lambdas), len(self.used)))
        shares[:, self.used] = self.spectrum.coefs() * self.roots
        rest = self._target - matmul(shares[:, self.used], self._kernel)
        fixed_coefs = matmul(rest[:, self.used], self._fixed_inverse)
        return shares, fixed_coefs, rest - matmul(fixed_coefs, self._fixed)

    def left_out_errors(self) -> Floats:
        """Return each used row's error at each λ when it is left out; NaN if it has leverage 1."""
        lines = self.spectrum.basis.T
        linear, square = self.spectrum.sums(lines, 1 - self.roots**2)
        square[(lines**2).sum(axis=1) < LEAST_FREEDOM] = np.nan
        return linear / square / self.roots[:, None]
