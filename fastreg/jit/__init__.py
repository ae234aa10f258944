"""Regression inside your own numba code. Each function can also be called from Python."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.parts import Floats
from fastreg.jit.linking import linked, stamp
from fastreg.jit.views import can_raise, count_and_labels, floats, readable, room, view
from fastreg.kernels.internals import refresh_overloads
from fastreg.kernels.jit import anywhere
from fastreg.kernels.ols import jit_folds, jit_ols
from fastreg.kernels.ols.jit_folds import folds_length
from fastreg.kernels.ols.jit_ols import N_ROWS, job_length
from fastreg.kernels.paths import jit_lasso
from fastreg.kernels.paths.jit_lasso import lasso_length
from fastreg.kernels.rows.chunk import WIDTH

__all__ = [
    "Estimates",
    "cooks_distance",
    "kfold_mse",
    "lasso",
    "ols",
    "ols_summary",
    "vif",
    "workspace",
]


class Estimates(NamedTuple):
    """The result of `ols_summary`.

    Attributes:
        coef, stderr, sigma, r2, nobs, rank: As in a fit from `lm`.
    """

    coef: Floats
    stderr: Floats
    sigma: float
    r2: float
    nobs: int
    rank: int


def _guarded(kernel: Callable[..., Any], failure: Any = None) -> Callable[..., Any]:
    """Within `prange` numba drops an error and the iterations after it, so there give NaN."""
    run = linked(kernel)

    @anywhere
    def call(*arguments: Any) -> Any:
        if can_raise():
            return run(*arguments)
        try:
            return run(*arguments)
        except Exception:  # numba can catch nothing narrower; the kernel's output is NaN by now
            return failure

    return call


_ols = _guarded(jit_ols.ols, (math.nan, math.nan, 0, 0))
_kfold_mse = _guarded(jit_folds.kfold_mse, math.nan)
_lasso = _guarded(jit_lasso.lasso)
_cooks_distance = _guarded(jit_ols.cooks_distance)
_vif = _guarded(jit_ols.vif)


@anywhere
def workspace(n_rows: int, n_columns: int) -> Floats:
    """Return working space for any function here, on any X up to this shape.

    It may be reused at will, but by only one thread at a time.
    """
    stamp()
    if n_rows < 0 or n_columns < 0:
        if can_raise():
            raise ValueError("n_rows and n_columns must not be negative.")
        return np.empty(0)
    extra = max(lasso_length(n_columns), folds_length(n_rows, n_columns))
    return np.empty(job_length(n_columns) + extra)


@anywhere
def ols(
    X: Any, y: Any, weights: Any = None, intercept: bool = True, out: Any = None, work: Any = None
) -> Floats:
    """Return the least-squares coefficients, the intercept first. An aliased column gets NaN."""
    arrays = readable(X), readable(y), readable(weights)
    matrix, constant = view(arrays[0]), bool(intercept)
    coef = floats(out, (matrix[WIDTH] + constant,))
    space = room(work, job_length(matrix[WIDTH]))
    _ols(matrix, view(arrays[1]), view(arrays[2]), constant, space, coef, coef[:0])
    return coef


@anywhere
def ols_summary(
    X: Any, y: Any, weights: Any = None, intercept: bool = True, out: Any = None, work: Any = None
) -> Estimates:
    """Like `ols`, with standard errors and statistics. `out` has two rows: `coef` and `stderr`."""
    arrays = readable(X), readable(y), readable(weights)
    matrix, constant = view(arrays[0]), bool(intercept)
    both = floats(out, (2, matrix[WIDTH] + constant))
    if len(both) != 2:
        both.fill(math.nan)
        if can_raise():
            raise ValueError("out must have two rows, for the coefficients and their errors.")
        first = both[0][: both.size]  # empty if there is no such row
        return Estimates(first, first, math.nan, math.nan, 0, 0)
    space = room(work, job_length(matrix[WIDTH]))
    sigma, r2, nobs, rank = _ols(
        matrix, view(arrays[1]), view(arrays[2]), constant, space, both[0], both[1]
    )
    return Estimates(both[0], both[1], sigma, r2, nobs, rank)


@anywhere
def lasso(
    X: Any,
    y: Any,
    lam: float,
    weights: Any = None,
    intercept: bool = True,
    standardize: bool = True,
    out: Any = None,
    work: Any = None,
) -> Floats:
    """Return the coefficients of `fastreg.lasso(X, y).at(lam)`, the intercept first."""
    arrays = readable(X), readable(y), readable(weights)
    matrix, constant = view(arrays[0]), bool(intercept)
    coef = floats(out, (matrix[WIDTH] + constant,))
    space = room(work, job_length(matrix[WIDTH]) + lasso_length(matrix[WIDTH]))
    _lasso(
        matrix,
        view(arrays[1]),
        view(arrays[2]),
        constant,
        space,
        float(lam),
        bool(standardize),
        coef,
    )
    return coef


@anywhere
def cooks_distance(
    X: Any, y: Any, weights: Any = None, intercept: bool = True, out: Any = None, work: Any = None
) -> Floats:
    """Return each row's Cook's distance: NaN at leverage 1, at weight 0 and in a perfect fit."""
    arrays = readable(X), readable(y), readable(weights)
    matrix = view(arrays[0])
    distances, space = floats(out, (matrix[N_ROWS],)), room(work, job_length(matrix[WIDTH]))
    _cooks_distance(matrix, view(arrays[1]), view(arrays[2]), bool(intercept), space, distances)
    return distances


@anywhere
def vif(X: Any, weights: Any = None, out: Any = None, work: Any = None) -> Floats:
    """Return each column's variance inflation factor: NaN if it is part of an exact dependence."""
    arrays = readable(X), readable(weights)
    matrix = view(arrays[0])
    factors, space = floats(out, (matrix[WIDTH],)), room(work, job_length(matrix[WIDTH]))
    _vif(matrix, view(arrays[1]), space, factors)
    return factors


@anywhere
def kfold_mse(
    X: Any, y: Any, cv: Any = 10, weights: Any = None, intercept: bool = True, work: Any = None
) -> float:
    """Return the mean squared error of least squares over all rows, each when it is held out.

    `cv` is a number of folds, shuffled as `cross_validate` does, or each row's fold from 0.
    """
    arrays = readable(X), readable(y), readable(weights)
    matrix = view(arrays[0])
    space = room(work, job_length(matrix[WIDTH]) + folds_length(matrix[N_ROWS], matrix[WIDTH]))
    n_folds, labels = count_and_labels(cv, space)
    return _kfold_mse(
        matrix, view(arrays[1]), view(arrays[2]), bool(intercept), space, n_folds, labels
    )


# `fastreg.jit` may first be imported while numba types a function that names it.
refresh_overloads()
