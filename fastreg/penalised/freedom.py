"""Effective degrees of freedom: how far the fitted values follow the response."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.paths.coordinate import Penalty
from fastreg.linalg.ridge import effective_df
from fastreg.penalised.column_store import ColumnStore

_MOST_RANKED = 2000  # columns, beyond which repeats are the only dependence that is looked for
_SAME_ANGLE = 1e-12

TraceOf = Callable[[Integers, Floats], float]


def degrees_of_freedom(penalty: Penalty, lambdas: Floats, coefs: Floats, trace: TraceOf) -> Floats:
    """Return the number of standardised coefficients that are not zero, less their shrinkage.

    `trace(columns, c)` is that of G / (G + diag(c)), for those columns' Gram matrix G.
    """
    result = np.zeros(len(coefs))
    for k in np.flatnonzero(coefs.any(axis=1)):
        columns = np.flatnonzero(coefs[k])
        curvatures = penalty.l2[columns]
        if penalty.power > 1:
            curvatures = (penalty.power - 1) * abs(coefs[k, columns]) ** (penalty.power - 2)
            curvatures = penalty.l1[columns] * curvatures
        result[k] = trace(columns, lambdas[k] * curvatures)
    return result


def centred_df(information: Floats, curvatures: Floats, intercept: bool) -> float:
    """Return that trace from [1 X]ᵀW[1 X], with any intercept eliminated."""
    sums = information[0, 1:] * intercept
    return effective_df(information[1:, 1:] - np.outer(sums, sums / information[0, 0]), curvatures)


def ranks(
    is_in: Mask, trace: TraceOf, most: int, twins: Callable[[], Integers] | None = None
) -> Floats:
    """Return the rank of each solution's columns: the degrees of freedom where nothing shrinks.

    Neighbouring solutions share most columns, so one test of their union often serves for many.
    No rank is above `most`. `twins` numbers the columns, so that repeats have the same number.
    """
    counts, union = is_in.sum(axis=1, dtype=float), np.flatnonzero(is_in.any(axis=0))
    if counts.min() > _MOST_RANKED or not len(union):
        if twins is not None and len(union):
            numbers = twins()
            counts = np.array([len(np.unique(numbers[each])) for each in is_in], float)
        return np.minimum(counts, most)
    if len(is_in) == 1 or len(union) <= min(most, _MOST_RANKED):
        rank = np.rint(trace(union, np.zeros(len(union))))
        if rank == len(union) or (counts == len(union)).all():
            return np.minimum(counts, rank)
    return np.concatenate([ranks(half, trace, most, twins) for half in np.array_split(is_in, 2)])


def twin_numbers(store: ColumnStore, weights: Floats, intercept: bool) -> Integers:
    """Number the columns, alike if one is a multiple of another, by two random projections."""
    probes = np.random.default_rng(0).standard_normal((2, store.n_rows)) * (weights > 0)
    if intercept:
        probes -= (weights > 0) * (probes.sum(axis=1, keepdims=True) / np.count_nonzero(weights))
    first, second = store.products(probes)
    angles = np.arctan2(first, second) % np.pi
    order = np.argsort(angles)
    return np.cumsum(np.diff(angles[order], prepend=0.0) > _SAME_ANGLE)[np.argsort(order)]
