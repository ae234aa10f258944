"""Ridge and minimum-norm least squares for m responses that share their columns.

Both solvers minimise Σ w r² + λ‖b‖², on the columns as they are. Coefficients are (m, 1 + p), with
the intercept, or zero, first.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats, Mask, take
from fastreg.data.rows import Piece, Rows
from fastreg.lazy import lazy
from fastreg.linalg.minimum_norm import SvdSolver, lsqr_slopes
from fastreg.linalg.ridge import KernelRidge, Spectrum, cholesky_ridge, spectra_of_gram, whiten
from fastreg.linalg.solution import Solution
from fastreg.linear.response_panels import Cross, Solutions
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.rowwise import evaluate_pieces
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.column_store import ColumnStore

_FITS_AT_ONCE = 64  # whose errors stay in cache


class MinimumNorm(NamedTuple):
    coefs: Floats
    singular: Floats  # of the centred, weighted columns, descending
    rank: int  # the number of them that were used
    n_ignored: int  # of the others, those that are more than rounding


class LeftOut(NamedTuple):
    """Leave-one-out results."""

    sums_sq: Floats  # weighted, (λ, m)
    errors: Floats | None  # (λ, m, n)


def _by_penalty(lambdas: Floats, width: int, solve: Callable[[float, Mask], Floats]) -> Floats:
    """Gather the slopes from a call of `solve` for each λ and the responses that have it."""
    slopes = np.empty((len(lambdas), width))
    for lam in set(lambdas.tolist()):
        slopes[lambdas == lam] = solve(lam, lambdas == lam)
    return slopes


class TallRidge:
    """From the Gram matrix, or where that loses digits from the triangle of least squares.

    `least_squares` gives the unpenalised solutions, and is called only if they are needed.
    """

    def __init__(
        self,
        rows: Rows,
        moments: Moments,
        cross: Cross,
        intercept: bool,
        least_squares: Callable[[], tuple[Solution, Solutions]],
    ) -> None:
        self._rows, self._moments, self._intercept = rows, moments, intercept
        self._least_squares, self._target_shift = least_squares, cross.shift
        sums, share = moments.products[0, 1:-1], intercept / moments.total_weight
        self._leads, self._target_leads = sums * share, cross.products[:, 0] * share
        self._gram = moments.products[1:-1, 1:-1] - np.outer(sums, self._leads)
        self._scores = cross.products[:, 1:-1] - np.outer(self._target_leads, sums)

    def _with_intercepts(self, slopes: Floats) -> Floats:
        means = self._moments.shift[1:-1] + self._leads
        constants = self._target_shift + self._target_leads - matmul(slopes, means)
        return np.column_stack([constants, slopes])

    @lazy
    def _solved(self) -> tuple[Solution, Solutions]:
        return self._least_squares()

    @lazy
    def _triangle(self) -> tuple[Floats, Floats]:
        """R of the centred columns' QR factorisation, and the responses' Qᵀy."""
        from scipy.linalg import solve_triangular

        (shared, solutions), first = self._solved, int(self._intercept)
        whitening, kept = shared.shifted(shared.whitening)[:, :-1], shared.kept
        root = np.empty(whitening.shape)
        with one_blas_thread():
            root[:, kept] = solve_triangular(whitening[:, kept], np.eye(len(root)), lower=True).T
            root[:, ~kept] = whitening @ self._moments.products[:-1, :-1][:, ~kept]
        return root[first:, 1:], solutions.effects[:, first:]

    def minimum_norm(self, cutoff: float) -> MinimumNorm:
        """Singular values under `cutoff` of the largest count as zero."""
        from scipy.linalg import svdvals

        root, effects = self._triangle
        rank, width = root.shape
        with one_blas_thread():
            singular = np.pad(svdvals(root, check_finite=False), (0, width - rank))
        if singular[-1] > cutoff * singular[0]:
            return MinimumNorm(self._solved[1].coef, singular, rank, 0)
        svd = SvdSolver(root, effects)
        coefs, used = self._with_intercepts(svd.slopes(0.0, cutoff)), svd.rank(cutoff)
        return MinimumNorm(coefs, singular, used, rank - used)

    def solve(self, lambdas: Floats) -> Floats:
        """Solve for each response with its own λ."""
        return self._with_intercepts(_by_penalty(lambdas, len(self._gram), self._slopes))

    def _slopes(self, lam: float, chosen: Mask) -> Floats:
        if (slopes := cholesky_ridge(self._gram, lam, self._scores[chosen])) is not None:
            return slopes
        root, effects = self._triangle
        if not lam:
            return SvdSolver(root, effects[chosen]).slopes(0.0)
        with one_blas_thread():  # unlike an SVD, QR does not mind the columns' scales
            rotation, triangle = np.linalg.qr(np.vstack([root, lam**0.5 * np.eye(len(self._gram))]))
            return np.linalg.solve(triangle, (effects[chosen] @ rotation[: len(root)]).T).T

    def left_out(self, Y: Array, lambdas: Floats, keeps_errors: bool) -> LeftOut:
        """`Y` is (n, m), and λ descends."""
        errors = np.empty((len(lambdas), *Y.T.shape)) if keeps_errors else None
        whiten_with, sums_sq, first = partial(whiten, self._gram), [], 0
        with one_blas_thread():
            for band in spectra_of_gram(
                whiten_with, self._scores, np.ones(len(self._gram)), lambdas
            ):
                sums_sq.append(self._left_out(Y, band, None if errors is None else errors[first:]))
                first += len(band.lambdas)
        return LeftOut(np.concatenate(sums_sq), errors)

    def _left_out(self, Y: Array, spectrum: Spectrum, out: Floats | None) -> Floats:
        rows, basis, count = self._rows, spectrum.basis, len(spectrum.lambdas)
        fixed = self._intercept / self._moments.total_weight
        step = max(_FITS_AT_ONCE // Y.shape[1], 1)

        def use(piece: Piece, values: Floats) -> Floats:
            span = piece.chunk.start, piece.chunk.stop
            weights = np.ones(values.shape[1])
            if rows.weights is not None:
                weights[:] = take(rows.weights, *span)
            targets = (take(Y, *span) - self._target_shift - self._target_leads).T
            sums_sq = np.empty((count, len(targets)))
            for first in range(0, count, step):
                some = slice(first, min(first + step, count))
                part = spectrum._replace(lambdas=spectrum.lambdas[some])
                errors, _ = part.left_out_errors(values, targets, weights, fixed, 1.0)
                sums_sq[some] = (errors * errors) @ weights
                if out is not None:
                    out[some, :, slice(*span)] = errors
            return sums_sq

        parts: list[Floats] = []
        directions = np.column_stack([-basis @ self._leads, basis, np.zeros(len(basis))])
        evaluate_pieces(rows, self._moments.shift, directions, None, use, parts.append)
        return np.sum(parts, axis=0)


class WideRidge:
    """From the kernel, or where that loses digits from the SVD. `Y` is (n, m)."""

    def __init__(self, store: ColumnStore, Y: Array, weights: Floats, intercept: bool) -> None:
        self._store, self._weights, self._intercept = store, weights, intercept
        self._roots, shares = np.sqrt(weights), weights / weights.sum()
        self._centres = store.products(shares[None])[0]
        if not np.isfinite(self._centres).all():
            raise NotFiniteError
        self._centres *= intercept
        origins = Y[weights.argmax()] * intercept
        targets = np.subtract(Y.T, origins[:, None], dtype=float)
        leads = matmul(targets, shares) * intercept
        self._means, self._targets = origins + leads, targets - leads[:, None]

    @lazy
    def _ridge(self) -> KernelRidge:
        kernel = self._store.kernel(self._centres, np.ones(self._store.width))
        if not np.isfinite(kernel.diagonal()).all():
            raise NotFiniteError
        constant = np.ones((int(self._intercept), len(kernel)))
        return KernelRidge(kernel, constant, self._targets, self._weights)

    @lazy
    def _svd(self) -> SvdSolver:
        columns = self._store.take(np.arange(self._store.width))
        columns -= self._centres[:, None]
        columns *= self._roots
        return SvdSolver(columns.T, self._targets * self._roots)

    def _with_intercepts(self, slopes: Floats) -> Floats:
        constants = self._means - matmul(slopes, self._centres + self._store.shift)
        return np.column_stack([constants, slopes])

    def minimum_norm(self, cutoff: float) -> MinimumNorm:
        """Singular values under `cutoff` of the largest count as zero."""
        if (duals := self._ridge.duals_at(0.0)) is not None:
            squares = self._ridge.eigenvalues()[::-1]
            if len(squares) and squares[-1] > max(cutoff**2, 1e-8) * squares[0]:
                singular = np.pad(np.sqrt(squares), (0, len(self._roots) - len(squares)))
                slopes = self._store.centred_products(duals, self._centres)
                return MinimumNorm(self._with_intercepts(slopes), singular, len(squares), 0)
        svd = self._svd
        coefs, rank = self._with_intercepts(svd.slopes(0.0, cutoff)), svd.rank(cutoff)
        return MinimumNorm(coefs, svd.singular, rank, svd.rank(1e-12) - rank)

    def iterate(self, tol: float) -> tuple[Floats, bool]:
        """Return the shortest solutions for a sparse matrix, and whether LSQR reached them."""
        targets = self._targets * self._roots
        slopes, converged = lsqr_slopes(
            self._store.matrix, self._centres, self._roots, targets, tol
        )
        return self._with_intercepts(slopes), converged

    def solve(self, lambdas: Floats) -> Floats:
        """Solve for each response with its own λ."""
        return self._with_intercepts(_by_penalty(lambdas, self._store.width, self._slopes))

    def _slopes(self, lam: float, chosen: Mask) -> Floats:
        if (duals := self._ridge.duals_at(lam, chosen)) is None:
            return self._svd.slopes(lam)[chosen]
        return self._store.centred_products(duals, self._centres)

    def left_out(self, Y: Array, lambdas: Floats, keeps_errors: bool) -> LeftOut:
        """A row of no weight is given no error."""
        (found, _), used = self._ridge.left_out_errors(lambdas, 1.0), self._ridge.used
        errors = None
        if keeps_errors:
            errors = np.zeros((len(lambdas), *Y.T.shape))
            errors[..., used] = found
        return LeftOut(matmul(found * found, self._weights[used]), errors)
