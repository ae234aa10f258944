"""Ridge regression, from the Gram matrix XᵀWX or from the kernel XXᵀ, and its leave-one-out errors.

One λ takes a Cholesky factorisation, and several share an eigendecomposition. There are m
responses, and λ descends.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.paths.coordinate import ridge_sums
from fastreg.lazy import lazy
from fastreg.linalg.cholesky import factorise
from fastreg.passes.blas import matmul, one_blas_thread

_LEAST_FREEDOM = 1e-8  # 1 - leverage, below which a row's leave-one-out error needs a refit
_BAND = 1e-8  # the range of λ that one decomposition serves, which costs 4 digits at its ends
_NOISE = 1e-14  # an eigenvalue, over the largest
_LARGEST_CONDITION = 1e7  # for a Cholesky solve, which leaves about 9 digits
_LARGEST_RESIDUAL = 1e-9  # of a normal equation
_TINY_FROM = 1e6  # a penalty on a unit column


class Spectrum(NamedTuple):
    """A matrix whose inverse at each λ is basisᵀ diag(1 / (base + λ · slope)) basis."""

    basis: Floats  # (k, p)
    effects: Floats  # (m, k): the right sides, in the basis
    base: Floats
    slope: Floats
    lambdas: Floats

    def _inverses(self, share: float = 1.0) -> Floats:
        return 1 / (self.base + share * self.lambdas[:, None] * self.slope)

    def _solved_times(self, inverses: Floats, vectors: Floats) -> Floats:
        solved = (inverses[:, None] * self.effects).reshape(len(inverses) * len(self.effects), -1)
        return matmul(solved, vectors).reshape(len(inverses), len(self.effects), -1)

    def coefs(self) -> Floats:
        """Return the solutions, (λ, m, p)."""
        return self._solved_times(self._inverses(), self.basis)

    def df(self) -> Floats:
        return matmul(self._inverses(), self.base)

    def forms(self, vectors: Floats, shares: Floats | float) -> tuple[Floats, Floats]:
        """For each column t of `vectors`, (k, n), return tᵀA⁻¹effects and tᵀA⁻¹t.

        They are (λ, m, n) and (λ, 1, n). A has `shares` of λ; if m is 1, each t may have its own.
        """
        if isinstance(shares, np.ndarray) and (shares != shares[0]).any():
            out = np.empty((2 * len(shares), len(self.lambdas)))
            table = np.array([self.effects[0], self.base, self.slope])
            ridge_sums(np.ascontiguousarray(vectors.T), shares, table, self.lambdas, out)
            return out[: len(shares)].T[:, None], out[len(shares) :].T[:, None]
        inverses = self._inverses(shares[0] if isinstance(shares, np.ndarray) else shares)
        return self._solved_times(inverses, vectors), matmul(inverses, vectors * vectors)[:, None]

    def left_out_errors(
        self, rows: Floats, targets: Floats, weights: Floats, fixed: float, shares: Floats | float
    ) -> tuple[Floats, bool]:
        """Return (yᵢ − ŷᵢ) / (1 − hᵢ), (λ, m, n), and whether every leverage hᵢ is safely below 1.

        This is each row's error when it is left out (Allen 1974). `rows`, (k, n), are centred and
        in the basis, and `targets` are (m, n). hᵢ = wᵢ(fixed + xᵢᵀA⁻¹xᵢ), where `fixed` is an
        intercept's part, and A has the `shares` of λ that the other rows would feel.
        """
        errors, freedom = self.forms(rows, shares)
        np.subtract(targets, errors, out=errors)
        freedom *= -weights
        freedom += 1 - weights * fixed
        with np.errstate(divide="ignore", invalid="ignore"):
            errors /= freedom
        return errors, bool(freedom.min() >= _LEAST_FREEDOM)


def eigen(matrix: Floats) -> tuple[Floats, Floats]:
    with one_blas_thread():
        return np.linalg.eigh(matrix)


def cholesky_ridge(matrix: Floats, added: Floats | float, right: Floats) -> Floats | None:
    """Solve (matrix + diag(added)) x = each row of `right`, unless that would lose digits."""
    from scipy.linalg import lapack

    diagonal = matrix.diagonal() + added
    if not (len(diagonal) and diagonal.min() > 0):
        return None
    scales = diagonal**-0.5
    scaled = matrix * scales * scales[:, None]
    np.fill_diagonal(scaled, 1.0)
    with one_blas_thread():
        norm = lapack.dlange("1", scaled.T)
        factor, failed = lapack.dpotrf(scaled.T, overwrite_a=True, clean=False)
        if failed or not lapack.dpocon(factor, norm)[0] * _LARGEST_CONDITION >= 1:
            return None
        return lapack.dpotrs(factor, (right * scales).T)[0].T * scales


def whiten(gram: Floats, curvatures: Floats) -> Floats:
    """Return W such that WᵀW inverts gram + diag(curvatures), with no rows for aliases."""
    if not len(gram):
        return gram
    factor = factorise(gram + np.diag(curvatures), np.zeros(len(gram)), gram.diagonal() <= 0)
    lengths = factor.lower.diagonal()
    return factor.basis[lengths > 0] / lengths[lengths > 0, None]


def spectra_of_gram(
    whiten_with: Callable[[Floats], Floats], scores: Floats, l2: Floats, lambdas: Floats
) -> Iterator[Spectrum]:
    """Diagonalise gram + λ diag(l2), once for each band of λ. `scores` are (m, p).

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
        yield Spectrum(basis, matmul(scores, basis.T), 1 - shares, shares / (middle or 1.0), band)


def ridge_coefs(gram: Floats, scores: Floats, l2: Floats, lambdas: Floats) -> tuple[Floats, Mask]:
    """Solve (gram + λ diag(l2)) b = scores at each λ, and mark any b that fails its equations."""
    coefs = cholesky_ridge(gram, lambdas * l2, scores[None]) if len(lambdas) == 1 else None
    if coefs is None:
        spectra = spectra_of_gram(partial(whiten, gram), scores[None], l2, lambdas)
        coefs = np.vstack([each.coefs()[:, 0] for each in spectra])
    # A coefficient that is shrunk to almost nothing gets its own digits from its own equation.
    curvatures, left = lambdas[:, None] * l2, scores - matmul(coefs, gram)
    np.divide(left, curvatures, out=coefs, where=curvatures > _TINY_FROM)
    return coefs, abs(left - curvatures * coefs).max(axis=1, initial=0.0) > _LARGEST_RESIDUAL


def effective_df(gram: Floats, curvatures: Floats) -> float:
    """Return the trace of gram / (gram + curvatures), which are a matrix or its diagonal."""
    if curvatures.ndim == 2:
        whitening = whiten(gram + curvatures, np.zeros(len(gram)))
        return float(np.vdot(matmul(whitening, gram), whitening))
    return whitened_df(whiten(gram, curvatures), curvatures)


def whitened_df(whitening: Floats, curvatures: Floats) -> float:
    return len(whitening) - float(matmul(whitening**2, curvatures).sum())


class KernelRidge:
    """Ridge regression in the space of the rows, for when there are more columns than rows.

    `kernel`, (n, n), holds the rows' products over the penalised columns, each divided by the root
    of its penalty. `fixed`, (q, n), has the unpenalised columns, with any constant, and `targets`
    is (m, n). With rows times the roots of their weights, and `fixed` projected out, the dual
    coefficients are a = (K + λI)⁻¹y, and the slopes are Xᵀa.
    """

    def __init__(self, kernel: Floats, fixed: Floats, targets: Floats, weights: Floats) -> None:
        self.used = weights > 0
        self._rows = rows = slice(None) if self.used.all() else self.used
        self._roots = roots = np.sqrt(weights[rows])
        self._kernel, self._fixed, self._targets = kernel[rows], fixed, targets
        with one_blas_thread():
            left, sizes, right = np.linalg.svd((fixed[:, rows] * roots).T, full_matrices=False)
            self.n_fixed = rank = int((sizes > 1e-10 * math.sqrt(weights.sum())).sum())
            self._taken = taken = left[:, :rank]
            self._fixed_inverse = taken * roots[:, None] / sizes[:rank] @ right[:rank]
            self._weighted = targets[:, rows] * roots
            self._weighted -= self._weighted @ taken @ taken.T
            # The directions that are taken out get an eigenvalue of their own, `_size`.
            matrix = self._kernel[:, rows] * roots * roots[:, None]
            self._largest, products = matrix.diagonal().max() or 1.0, matrix @ taken
            inner = taken.T @ products
            self._size = max(matrix.trace() - inner.trace(), 0.0) / len(matrix) or 1.0
            products -= taken @ (inner + self._size * np.eye(rank)) / 2
            matrix -= np.hstack([products, taken]) @ np.hstack([taken, products]).T
        self._matrix: Floats = matrix

    def _beside_fixed(self) -> Floats:
        """Return the matrix with the fixed directions' eigenvalues negative, to come first."""
        lowering = matmul(self._taken * (self._size + self._largest), self._taken.T)
        return self._matrix - lowering

    def eigenvalues(self) -> Floats:
        """Return those of K, ascending."""
        with one_blas_thread():
            return np.linalg.eigvalsh(self._beside_fixed())[self.n_fixed :].astype(float)

    @lazy
    def _eigen(self) -> tuple[Floats, Floats]:
        values, vectors = eigen(self._beside_fixed())
        values, basis = values[self.n_fixed :], vectors.T[self.n_fixed :]
        values[values < _NOISE * values.max(initial=0.0)] = 0.0
        return values, basis

    def spectrum(self, lambdas: Floats) -> Spectrum:
        values, basis = self._eigen
        effects = matmul(self._weighted, basis.T)
        return Spectrum(basis, effects, values, np.ones(len(values)), lambdas)

    def is_accurate(self, lam: float) -> bool:
        """Say whether the eigendecomposition keeps enough digits at this λ."""
        values, _ = self._eigen
        return not len(values) or bool(values[0] + lam > _BAND * values[-1])

    def _unweighted(self, duals: Floats) -> Floats:
        result = np.zeros((len(duals), len(self.used)))
        result[:, self._rows] = duals * self._roots
        return result

    def duals_at(self, lam: float, responses: Mask | slice = slice(None)) -> Floats | None:
        """Return each row's share in the slopes, (m, n), unless that would lose digits."""
        duals = cholesky_ridge(self._matrix, lam, self._weighted[responses])
        return None if duals is None else self._unweighted(duals)

    def path(self, lambdas: Floats) -> tuple[Floats, Floats, Floats] | None:
        """Return by λ one response's duals, coefficients of `fixed` and fitted values, likewise."""
        duals = self.duals_at(lambdas[0]) if len(lambdas) == 1 else None
        if duals is None:
            if not self.is_accurate(lambdas[-1]):
                return None
            duals = self._unweighted(self.spectrum(lambdas).coefs()[:, 0])
        fitted = matmul(duals[:, self._rows], self._kernel)
        fixed_coefs = matmul((self._targets - fitted)[:, self._rows], self._fixed_inverse)
        return duals, fixed_coefs, fitted + matmul(fixed_coefs, self._fixed)

    def left_out_errors(self, lambdas: Floats, shares: Floats | float) -> tuple[Floats, bool]:
        """Return aᵢ / [(K + λI)⁻¹]ᵢᵢ for the used rows, as `Spectrum.left_out_errors` does."""
        spectrum = self.spectrum(lambdas)
        duals, diagonal = spectrum.forms(spectrum.basis, shares)
        freedom = 1 - (self._taken**2).sum(axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            return duals / (diagonal * self._roots), bool(freedom.min() >= _LEAST_FREEDOM)
