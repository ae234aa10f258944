"""Effective degrees of freedom: how far the fitted values follow the response."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.paths.coordinate import Penalty
from fastreg.linalg.ridge import effective_df
from fastreg.passes.blas import matmul
from fastreg.penalised.column_store import ColumnStore
from fastreg.penalised.penalty import LARGEST_DECOMPOSED, blocks_of

_MOST_RANKED = 2000  # columns, beyond which repeats are the only dependence that is looked for
_SAME_ANGLE = 1e-12

TraceOf = Callable[[Integers, Floats], float]


def degrees_of_freedom(
    penalty: Penalty, lambdas: Floats, coefs: Floats, free: Mask, trace: TraceOf
) -> Floats:
    """Return the number of standardised coefficients that are `free`, less their shrinkage.

    `trace(columns, C)` is that of G / (G + C), for those columns' Gram matrix G. The penalty's
    Hessian C is given by its diagonal, unless it has blocks.
    """
    result, blocks = np.zeros(len(coefs)), blocks_of(penalty)
    for k in np.flatnonzero(free.any(axis=1)):
        columns = np.flatnonzero(free[k] if blocks is None else blocks.whole(free[k]))
        l1, own, curvatures = (
            lambdas[k] * penalty.l1[columns],
            coefs[k, columns],
            lambdas[k] * penalty.l2[columns],
        )
        if penalty.power > 1:
            curvatures = l1 * (penalty.power - 1) * abs(own) ** (penalty.power - 2)
        if blocks is not None and len(columns) > LARGEST_DECOMPOSED:
            result[k] = np.nan
            continue
        if blocks is not None:
            curvatures = blocks.part(columns).derivatives(l1, own)[1]
        result[k] = trace(columns, curvatures)
    return result


def intercepts_inverse(information: Floats) -> Floats:
    """Invert the intercepts' information, apart from adding the same to those of all classes."""
    if len(information) == 1:
        return 1 / information
    return np.linalg.inv(information + information.trace() / information.size)


def centred_df(information: Floats, curvatures: Floats, intercept: bool) -> float:
    """Return that trace from [1 X]ᵀW[1 X], with any intercepts eliminated."""
    count = len(information) - len(curvatures)
    sums = information[:count, count:] * intercept
    taken = matmul(sums.T, intercepts_inverse(information[:count, :count]) @ sums)
    return effective_df(information[count:, count:] - taken, curvatures)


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
