"""Covariances that do not assume equal variance, or independence within clusters."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import Rows
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.products import changed_products
from fastreg.passes.rowwise import evaluate
from fastreg.solvers.covariance import Covariance, squared_lengths
from fastreg.solvers.solution import Solution

# By how large a power of 1 - leverage each kind divides a residual.
_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}
KINDS = tuple(_POWERS)
FULL_LEVERAGE = 1 - 1e-10  # anything above is 1 but for rounding
_ROUNDING = 1e-18  # of an ordinary variance; a robust one below it is zero by construction
_BATCH = 2**20


def sandwich(
    rows: Rows,
    solution: Solution,
    weights: Floats,
    residuals: Floats,
    kind: str,
    clusters: Integers | None,
) -> Covariance:
    """Return a robust covariance. Rows that are left out have zero weight and zero residual.

    `clusters` numbers the clusters of the other rows from zero, with no gaps.
    """
    nobs, rank, power = int(np.count_nonzero(weights)), len(solution.effects), _POWERS[kind]
    df_resid = nobs - rank
    scale = 1.0 if df_resid else np.nan
    least = _ROUNDING * float((weights * residuals**2).sum()) / nobs
    if clusters is None:
        meat, undefined = _meat_of_rows(rows, solution, weights, residuals, power)
        scale *= nobs / max(df_resid, 1) if kind == "HC1" else 1.0
        return Covariance(scale, df_resid, meat, undefined, kind, least)

    n_clusters = int(clusters.max()) + 1
    if power:
        meat, undefined = _adjusted_meat(rows, solution, weights, residuals, power, clusters)
    else:
        from fastreg.passes.clusters import cluster_products  # loads scipy.sparse

        scores = weights * residuals
        products = cluster_products(rows, solution.shift, solution.change, scores, clusters)
        meat, undefined = _whiten(solution, products), None
        scale *= n_clusters / (n_clusters - 1)
        scale *= (nobs - 1) / max(df_resid, 1) if kind == "HC1" else 1.0
    description = f"{kind}, {n_clusters:,} clusters"
    return Covariance(scale, n_clusters - 1, meat, undefined, description, least)


def _whiten(solution: Solution, products: Floats) -> Floats:
    return matmul(matmul(solution.whitening, products), solution.whitening.T)


def _meat_of_rows(
    rows: Rows, solution: Solution, weights: Floats, residuals: Floats, power: float
) -> tuple[Floats, Floats | None]:
    def whitened_products(row_weights: Floats) -> Floats:
        products = changed_products(rows, solution.shift, solution.change, row_weights)
        return _whiten(solution, products)

    scores, undefined = weights * residuals, None
    if power:
        leverage = weights * np.nan_to_num(squared_lengths(solution, rows), copy=False)
        alone = leverage > FULL_LEVERAGE
        scores /= np.where(alone, np.inf, 1 - leverage) ** power
        if alone.any():  # such rows are orthonormal, so their products make a projector
            with one_blas_thread():
                shares, axes = np.linalg.eigh(whitened_products(weights * alone))
            undefined = axes.T[shares > 0.5]
    # The squares of tiny or huge scores would leave the range of a float.
    unit = float(abs(scores).max() / np.sqrt(weights.max())) or 1.0
    return whitened_products((scores / unit) ** 2) * unit**2, undefined


def _batches(clusters: Integers, used: Integers, width: int) -> Iterator[Integers]:
    """Yield matrices of row numbers, with a line for each of several clusters of one size."""
    sizes = np.bincount(clusters[used])
    ordered = used[np.lexsort((clusters[used], sizes[clusters[used]]))]
    start = 0
    for size, count in zip(*np.unique(sizes, return_counts=True), strict=True):
        members = ordered[start : start + size * count].reshape(count, size)
        step = max(_BATCH // (size * width), 1)
        yield from (members[first : first + step] for first in range(0, count, step))
        start += size * count


def _adjusted_meat(
    rows: Rows,
    solution: Solution,
    weights: Floats,
    residuals: Floats,
    power: float,
    clusters: Integers,
) -> tuple[Floats, Floats | None]:
    """Divide each cluster's residuals by a power of the identity less its block of leverages."""
    rank = len(solution.effects)
    if (needed := 8 * rank * rows.n_rows) > memory_size() / 4:
        raise ValueError(
            f"Clustered HC2 and HC3 errors need {needed / 1e9:,.1f} GB for this fit. "
            'Use kind="HC1", which needs next to none.'
        )
    whitened = evaluate(rows, solution.shift, solution.shifted(solution.whitening)).T
    roots, meat, undefined = np.sqrt(weights), np.zeros((rank, rank)), []
    with one_blas_thread():
        for members in _batches(clusters, np.flatnonzero(weights), max(rank, 1)):
            block = whitened[members] * roots[members, None]
            scores = np.einsum("gi,gij->gj", (roots[members] * residuals[members]), block)
            if members.shape[1] < rank:  # the smaller of two products with the same eigenvalues
                leverages, vectors = np.linalg.eigh(block @ block.swapaxes(1, 2))
                lengths = np.sqrt(np.maximum(leverages, 1e-12))[:, None]
                axes = block.swapaxes(1, 2) @ vectors / lengths
            else:
                leverages, axes = np.linalg.eigh(block.swapaxes(1, 2) @ block)
            alone = leverages > FULL_LEVERAGE
            growth = np.where(alone, np.inf, 1 - leverages) ** -power - 1
            along = np.einsum("gjk,gj->gk", axes, scores)
            scores += np.einsum("gjk,gk->gj", axes, growth * along)
            meat += scores.T @ scores
            undefined.append(axes.swapaxes(1, 2)[alone])
    return meat, np.vstack(undefined) if any(map(len, undefined)) else None
