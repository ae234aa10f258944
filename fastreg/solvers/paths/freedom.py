"""Effective degrees of freedom: how far the fitted values follow the response."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.kernels.penalty import Penalty


def degrees_of_freedom(
    penalty: Penalty, lambdas: Floats, coefs: Floats, trace: Callable[[Integers, Floats], float]
) -> Floats:
    """Return the count of standardised coefficients that are not zero, less any shrinkage.

    `trace(columns, bends)` is that of G / (G + diag(bends)), G being those columns' products.
    """
    result = np.count_nonzero(coefs, axis=1).astype(float)
    if penalty.power > 1 or penalty.smooth.any():
        for k in np.flatnonzero(result):
            columns = np.flatnonzero(coefs[k])
            bends = penalty.smooth[columns]
            if penalty.power > 1:
                curvatures = (penalty.power - 1) * abs(coefs[k, columns]) ** (penalty.power - 2)
                bends = penalty.sharp[columns] * curvatures
            result[k] = trace(columns, lambdas[k] * bends)
    return result
