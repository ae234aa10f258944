"""Minimum-norm least squares and ridge regression in the space of the rows, or by iteration."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsqr

from fastreg.data.parts import Array, Floats, Mask
from fastreg.lazy import lazy
from fastreg.linalg.ridge import eigen_beside
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.column_store import ColumnStore
from fastreg.penalised.plain.algebra import (
    Decomposed,
    LeftOut,
    MinimumNorm,
    by_penalty,
    solve_if_accurate,
)

_MOST_STEPS_PER_COLUMN = 20


class Wide:
    """The rows times the roots of their weights, centred if there is an intercept."""

    def __init__(
        self, store: ColumnStore, targets: Array, weights: Floats, intercept: bool
    ) -> None:
        """`targets` has a column for each response."""
        self._store, self._intercept, self._used = store, intercept, weights > 0
        self._roots, self._shares = np.sqrt(weights), weights / weights.sum()
        self._centres = store.products(self._shares[None])[0]
        if not np.isfinite(self._centres).all():
            raise NotFiniteError
        self._centres *= intercept
        lines = np.subtract(targets.T, targets[weights.argmax(), :, None] * intercept, dtype=float)
        leads = matmul(lines, self._shares) * intercept
        self._means = targets[weights.argmax()] * intercept + leads
        self._targets = (lines - leads[:, None]) * self._roots

    @lazy
    def _kernel(self) -> Floats:
        """The products of the rows that have weight."""
        kernel = self._store.kernel(self._centres, np.ones(self._store.width))
        if not np.isfinite(kernel.diagonal()).all():
            raise NotFiniteError
        if self._intercept and self._store.is_sparse:  # whose columns are not yet centred
            kernel -= matmul(kernel, self._shares[:, None])
            kernel -= matmul(self._shares, kernel)
        kernel *= self._roots * self._roots[:, None]
        return kernel if self._used.all() else kernel[np.ix_(self._used, self._used)]

    @lazy
    def _constant(self) -> Floats:
        """The direction that centring takes from the kernel, as a column if there is one."""
        return np.sqrt(self._shares[self._used])[:, None][:, : int(self._intercept)]

    @lazy
    def _decomposed(self) -> Decomposed:
        lines = self._store.lines(np.arange(self._store.width))
        lines -= self._centres[:, None]
        lines *= self._roots
        return Decomposed(lines.T, self._targets)

    def _with_intercepts(self, slopes: Floats) -> Floats:
        constants = self._means - matmul(slopes, self._centres + self._store.shift)
        return np.column_stack([constants, slopes])

    def _from_kernel(self, alpha: float, chosen: Mask | slice) -> Floats | None:
        filled = self._kernel + self._kernel.diagonal().mean() * self._constant @ self._constant.T
        solved = solve_if_accurate(filled, alpha, self._targets[chosen][:, self._used])
        if solved is None:
            return None
        shares = np.zeros((len(solved), len(self._used)))
        shares[:, self._used] = solved * self._roots[self._used]
        return self._store.products(shares) - np.outer(shares.sum(axis=1), self._centres)

    def minimum_norm(self, cutoff: float) -> MinimumNorm:
        if (slopes := self._from_kernel(0.0, slice(None))) is not None:
            with one_blas_thread():
                squares = np.linalg.eigvalsh(self._kernel)[self._intercept :][::-1]
            if len(squares) and squares[-1] > max(cutoff**2, 1e-8) * squares[0]:
                singular = np.pad(np.sqrt(squares), (0, len(self._used) - len(squares)))
                return MinimumNorm(self._with_intercepts(slopes), singular, len(squares), 0)
        decomposed = self._decomposed
        coefs, rank = self._with_intercepts(decomposed.slopes(0.0, cutoff)), decomposed.rank(cutoff)
        return MinimumNorm(coefs, decomposed.singular, rank, decomposed.rank(1e-12) - rank)

    def ridge(self, alphas: Floats) -> Floats:
        """Solve for each response with its own penalty."""

        def solve(alpha: float, chosen: Mask) -> Floats:
            slopes = self._from_kernel(alpha, chosen)
            return self._decomposed.slopes(alpha)[chosen] if slopes is None else slopes

        return self._with_intercepts(by_penalty(alphas, self._store.width, solve))

    def left_out(self, targets: Array, alphas: Floats, keeps_errors: bool) -> LeftOut:
        """A row of no weight is given no error."""
        values, vectors = eigen_beside(self._kernel.copy(), self._constant)
        inverses = 1 / (values.clip(0.0) + alphas[:, None])
        with one_blas_thread():
            effects = inverses[:, None] * (self._targets[:, self._used] @ vectors)
            scaled = (effects.reshape(-1, len(values)) @ vectors.T).reshape(*effects.shape[:2], -1)
            scaled /= (inverses @ (vectors * vectors).T)[:, None]
        errors = None
        if keeps_errors:
            errors = np.zeros((len(alphas), *targets.T.shape))
            errors[..., self._used] = scaled / self._roots[self._used]
        return LeftOut((scaled * scaled).sum(axis=-1), errors)

    def iterate(self, tol: float) -> tuple[Floats, bool]:
        """Solve by LSQR, which from zero finds the shortest solution, and say if it converged."""
        matrix, roots, centres = self._store.matrix, self._roots, self._centres
        transposed = matrix.T

        def backward(line: Floats) -> Any:
            weighted = line * roots
            return transposed @ weighted - centres * weighted.sum()

        operator = LinearOperator(
            matrix.shape, lambda b: (matrix @ b - centres @ b) * roots, backward, dtype=float
        )
        limits = {"atol": tol, "btol": tol, "iter_lim": _MOST_STEPS_PER_COLUMN * matrix.shape[1]}
        with one_blas_thread():
            results = [lsqr(operator, y, conlim=0, **limits) for y in self._targets]
        slopes = np.array([result[0] for result in results])
        return self._with_intercepts(slopes), all(result[1] < 6 for result in results)
