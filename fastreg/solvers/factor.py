"""The Cholesky factorisation of any number of columns: the kernel on panels, BLAS between them."""

from typing import Any

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.factor import ALIASED, Factor, orthogonalise
from fastreg.kernels.verdicts import judge_columns
from fastreg.passes.blas import matmul

_ONE_PANEL = 160
_ON_DEVICE_FROM = 400
_PANEL = 64
_STRIP = 8 * _PANEL  # of a triangle, multiplied at once so that its zeros are mostly skipped


def factorise(products: Floats, tolerance: Floats, aliased: Mask, device: Any = None) -> Factor:
    """Make the columns orthogonal, left to right, passing over those known to be `aliased`.

    A GPU that holds the rows also takes a large matrix, unless that has a doubtful column.
    """
    size, sum_sq = len(products), products.diagonal().copy()
    if device is not None and size >= _ON_DEVICE_FROM and not aliased.any():
        from fastreg.passes.gpu.factor import cholesky

        factor = Factor(*cholesky(products, device), np.zeros(size))
        judge_columns(factor, sum_sq, tolerance)
        if (factor.lower.diagonal() > 0).all():
            return factor
    factor = Factor(products.copy(), np.zeros((size, size)), np.where(aliased, ALIASED, 0.0))
    lower, basis, _ = factor
    width = size if size <= _ONE_PANEL else _PANEL
    for first in range(0, size, width):
        stop = min(first + width, size)
        panel = slice(first, stop)
        if first:
            lower[first:, panel] -= matmul(lower[first:, :first], lower[panel, :first].T)
            multiples = lower[panel, :first] * -reciprocal(lower.diagonal()[:first])
            for left in range(0, first, _STRIP):
                strip = slice(left, min(left + _STRIP, first))
                basis[panel, strip] = matmul(multiples[:, left:], basis[left:first, strip])
        orthogonalise(factor, sum_sq, tolerance, first, stop)
        if stop < size:
            inverse = basis[panel, panel].T * reciprocal(lower.diagonal()[panel])
            lower[stop:, panel] = matmul(lower[stop:, panel], inverse)
    return factor


def reciprocal(values: Floats) -> Floats:
    """Return 1 / values, and zero for zero."""
    return np.divide(1.0, values, out=np.zeros(len(values)), where=values != 0)
