"""The Cholesky factorisation of any number of columns: the kernel on panels, BLAS between them."""

from typing import Any

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.ols.orthogonalise import ALIASED, Cholesky, judge_columns, orthogonalise
from fastreg.passes.blas import matmul, one_blas_thread

_ONE_PANEL = 160
_ON_DEVICE_FROM = 400
_PANEL, _RUN_PANEL = 64, 24
_STRIP = 8 * _PANEL  # of a triangle, multiplied at once so that its zeros are mostly skipped


def factorise(products: Floats, tolerance: Floats, aliased: Mask, device: Any = None) -> Cholesky:
    """Return G = LLᵀ for the (s, s) Gram matrix `products`, by blocked, left-looking Cholesky.

    Columns stay in order. Those known to be `aliased` are passed over, as are any that fail the
    rank rule of `orthogonalise` at this `tolerance`. A GPU that holds the rows also takes a large
    matrix, unless that has a doubtful column.
    """
    size, sum_sq = len(products), products.diagonal().copy()
    if device is not None and size >= _ON_DEVICE_FROM and not aliased.any():
        from fastreg.passes.gpu.cholesky import cholesky

        factor = Cholesky(*cholesky(products, device), np.zeros(size))
        judge_columns(factor, sum_sq, tolerance)
        if (factor.lower.diagonal() > 0).all():
            return factor
    factor = Cholesky(products.copy(), np.zeros((size, size)), np.where(aliased, ALIASED, 0.0))
    run = _orthogonal_run(products) if size > _ONE_PANEL else range(0)
    _eliminate(factor, sum_sq, tolerance, range(run.start))
    _eliminate_run(factor, sum_sq, tolerance, run)
    _eliminate(factor, sum_sq, tolerance, range(run.stop, size))
    return factor


def _eliminate(factor: Cholesky, sum_sq: Floats, tolerance: Floats, columns: range) -> None:
    lower, basis, _ = factor
    width = _PANEL if len(lower) > _ONE_PANEL else _ONE_PANEL
    for first in columns[::width]:
        stop = min(first + width, columns.stop)
        panel = slice(first, stop)
        if first:
            lower[first:, panel] -= matmul(lower[first:, :first], lower[panel, :first].T)
            multiples = lower[panel, :first] * -reciprocal(lower.diagonal()[:first])
            for left in range(0, first, _STRIP):
                strip = slice(left, min(left + _STRIP, first))
                basis[panel, strip] = matmul(multiples[:, left:], basis[left:first, strip])
        orthogonalise(factor, sum_sq, tolerance, first, stop)
        if stop < len(lower):
            inverse = basis[panel, panel].T * reciprocal(lower.diagonal()[panel])
            lower[stop:, panel] = matmul(lower[stop:, panel], inverse)


def _orthogonal_run(products: Floats) -> range:
    """Find many early columns with no products between them, as a factor's dummies have none."""
    breaks = np.concatenate([[0], np.flatnonzero(products.diagonal(-1)) + 1, [len(products)]])
    longest = np.diff(breaks).argmax()
    start, stop = breaks[longest : longest + 2].tolist()
    block = products[start:stop, start:stop]
    overlaps = ((block != 0).argmax(axis=1) < np.arange(stop - start)) & (block.diagonal() != 0)
    length = int(np.append(overlaps, True).argmax())
    return range(start, start + length) if length > max(_ONE_PANEL, 2 * start) else range(0)


def _eliminate_run(factor: Cholesky, sum_sq: Floats, tolerance: Floats, run: range) -> None:
    """Like `_eliminate`, in time that grows only as the square of the number of columns.

    These overlap only through the few columns before them. So all that is eliminated from one is
    its `coordinates` on those, times `taken` for its products and `remainders` for its basis.
    """
    if not run:
        return
    (lower, basis, _), start, end = factor, run.start, run.stop
    coordinates, taken = lower[:, :start].copy(), np.eye(start)
    remainders = basis[:start] * -reciprocal(lower.diagonal()[:start])[:, None]
    with one_blas_thread():
        for first in run[::_RUN_PANEL]:
            stop = min(first + _RUN_PANEL, end)
            panel, shared = slice(first, stop), taken @ coordinates[first:stop].T
            lower[panel, panel] -= coordinates[panel] @ shared
            lower[end:, panel] -= lower[end:, :first] @ lower[panel, :first].T
            np.matmul(coordinates[panel], remainders[:, :first], out=basis[panel, :first])
            orthogonalise(factor, sum_sq, tolerance, first, stop)
            inverse_lengths = reciprocal(lower.diagonal()[panel])
            inverse = basis[panel, panel].T * inverse_lengths
            added = -shared @ inverse
            np.matmul(coordinates[stop:end], added, out=lower[stop:end, panel])
            lower[end:, panel] = lower[end:, panel] @ inverse
            taken += added @ added.T
            remainders[:, :stop] -= (added * inverse_lengths) @ basis[panel, :stop]


def reciprocal(values: Floats) -> Floats:
    """Return 1 / values, and zero for zero."""
    return np.divide(1.0, values, out=np.zeros(len(values)), where=values != 0)
