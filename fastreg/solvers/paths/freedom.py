"""Effective degrees of freedom: how far the fitted values follow the response."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.penalty import Penalty

_MOST_RANKED = 2000  # columns, beyond which they are counted as though independent

TraceOf = Callable[[Integers, Floats], float]


def degrees_of_freedom(penalty: Penalty, lambdas: Floats, coefs: Floats, trace: TraceOf) -> Floats:
    """Return the number of standardised coefficients that are not zero, less their shrinkage.

    `trace(columns, bends)` is that of G / (G + diag(bends)), G being those columns' products.
    """
    result = np.zeros(len(coefs))
    for k in np.flatnonzero(coefs.any(axis=1)):
        columns = np.flatnonzero(coefs[k])
        bends = penalty.smooth[columns]
        if penalty.power > 1:
            curvatures = (penalty.power - 1) * abs(coefs[k, columns]) ** (penalty.power - 2)
            bends = penalty.sharp[columns] * curvatures
        result[k] = trace(columns, lambdas[k] * bends)
    return result


def ranks(is_in: Mask, trace: TraceOf, n_rows: int) -> Floats:
    """Return the rank of each line's columns: the degrees of freedom where nothing shrinks.

    Neighbouring solutions share most columns, so one test of their union often serves for many.
    """
    counts, union = is_in.sum(axis=1, dtype=float), np.flatnonzero(is_in.any(axis=0))
    if counts.min() > _MOST_RANKED or not len(union):
        return counts
    if len(is_in) == 1 or len(union) <= min(n_rows, _MOST_RANKED):
        rank = np.rint(trace(union, np.zeros(len(union))))
        if rank == len(union) or (counts == len(union)).all():
            return np.minimum(counts, rank)
    return np.concatenate([ranks(half, trace, n_rows) for half in np.array_split(is_in, 2)])
