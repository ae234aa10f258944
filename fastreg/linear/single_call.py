"""The shortest way through least squares, for small inputs that need no special care."""

from __future__ import annotations

import numpy as np

from fastreg.data.moments import Moments, symmetric
from fastreg.data.parts import Array, Floats
from fastreg.data.rows import NO_FLAGS, NO_FLOATS, Rows
from fastreg.kernels.ols import ols_single_call
from fastreg.kernels.ols.orthogonalise import SMALL_INPUT, Cholesky
from fastreg.kernels.rows.chunk import BLOCK_LENGTH, SPARE, new_scratch, padded
from fastreg.linalg.least_squares import assemble, no_change
from fastreg.linalg.solution import Solution
from fastreg.passes.screen import NotFiniteError

_ONE_CALL = 2e7  # about 0.3 ms of work, beyond which threads pay
_FLOAT64 = np.dtype(np.float64)


def _is_real_vector(values: object, n_rows: int) -> bool:
    return type(values) is np.ndarray and values.shape == (n_rows,) and values.dtype.kind in "biuf"


def _float64(values: Array) -> Floats:
    return values if values.dtype is _FLOAT64 else values.astype(np.float64)


def _is_one_call(n_rows: int, size: int) -> bool:
    return 2 < size <= n_rows and n_rows * size * (size + 30) <= _ONE_CALL


def try_small(
    X: Array, y: Array, weights: Array | None, intercept: bool
) -> tuple[Floats, int] | None:
    """Return the kernel's results and the data's hash, or None if the general way is needed."""
    if X.ndim == 1:
        X = X[:, None]
    if X.ndim != 2 or X.dtype.kind not in "biuf" or not _is_one_call(len(X), X.shape[1] + 2):
        return None
    if not (_is_real_vector(y, len(X)) and (weights is None or _is_real_vector(weights, len(X)))):
        return None
    n_rows, size = X.shape[0], X.shape[1] + 2
    width = padded(size)
    results = np.zeros((ols_single_call.SQUARES + 3 * width, width))
    checksum = ols_single_call.solve_small(
        _float64(X),
        _float64(y),
        NO_FLOATS if weights is None else _float64(weights),
        intercept,
        n_rows * size * size <= SMALL_INPUT,
        NO_FLAGS,
        np.zeros((ols_single_call.TABLE_ENTRIES + size, 5), np.int64),
        np.zeros((width + SPARE + 1, BLOCK_LENGTH)),
        results,
    )
    return (results, checksum) if checksum else None


def try_small_rows(rows: Rows, intercept: bool) -> Floats | None:
    """Return the results for dense columns. Like any first pass, it may raise NotFiniteError."""
    if not (rows.is_dense_in_memory and _is_one_call(rows.n_rows, len(rows.slots))):
        return None
    n_rows, size = rows.n_rows, len(rows.slots)
    width, piece = padded(size), rows.piece(0, n_rows)
    results = np.zeros((ols_single_call.SQUARES + 3 * width, width))
    checksum, is_solved = ols_single_call.solve_dense(
        piece.chunk,
        intercept,
        ols_single_call.ALWAYS
        if n_rows * size * size <= SMALL_INPUT
        else ols_single_call.AS_NEEDED,
        new_scratch(size),
        results,
    )
    if is_solved:
        rows.verify(checksum)
        return results
    if not np.isfinite(results[ols_single_call.SQUARES :].diagonal()).all():
        raise NotFiniteError
    return None


def unpack_small(results: Floats, n_predictors: int) -> tuple[Moments, Solution]:
    size, width = n_predictors + 2, results.shape[1]
    gram, lower, basis = results[ols_single_call.SQUARES :].reshape(3, width, width)[
        :, :size, :size
    ]
    scalars = results[ols_single_call.SCALARS].tolist()
    nobs, log_weights = (
        round(scalars[ols_single_call.N_POSITIVE]),
        scalars[ols_single_call.LOG_WEIGHTS],
    )
    moments = Moments(symmetric(gram), results[ols_single_call.SHIFT, :size], nobs, log_weights)
    factor, coef = (
        Cholesky(lower, basis, results[ols_single_call.GROWTH, :size]),
        results[ols_single_call.COEF, : size - 1],
    )
    return moments, assemble(
        moments, factor, no_change(size), basis, coef, scalars[ols_single_call.RSS]
    )
