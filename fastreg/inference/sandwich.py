"""Covariances that do not assume equal variance, or independence within clusters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np

from fastreg.annotations import VectorLike
from fastreg.data.device import on_callers_stream
from fastreg.data.factors import Factor, looked_up, occurring
from fastreg.data.frames import Frame, read_factor
from fastreg.data.levels import Level
from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.data.stream_sources import factor_in
from fastreg.inference.covariance import Covariance, squared_lengths
from fastreg.kernels.ols.orthogonalise import FULL_LEVERAGE
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.driver import add_each, over_chunks
from fastreg.passes.products import changed_products
from fastreg.passes.rowwise import evaluate

# By how large a power of 1 - leverage each kind divides a residual.
_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}
_ROUNDING = 1e-18  # of an ordinary variance; a robust one below it is zero by construction
_BATCH = 2**20


class RowScores(NamedTuple):
    """What a covariance asks of a fit. Row i's score is its weight × residual × xᵢ."""

    rows: Rows
    solution: Solution
    # The weights and residuals of `rows`, or of one chunk of them: zero where rows are left out.
    vectors: Callable[[Rows], tuple[Floats, Floats]]
    frame: Frame | None  # in which an argument may name a column


def _robust(kind: str, scores: RowScores, cluster: VectorLike | None) -> Covariance:
    """Return the sandwich (XᵀWX)⁻¹ Σ sᵢsᵢᵀ (XᵀWX)⁻¹, over rows or clusters (White 1980).

    HC2 and HC3 divide a residual by √(1 − h) and 1 − h (MacKinnon and White 1985).
    """
    rows, solution, vectors, frame = scores
    if cluster is None:
        rows.require("robust()", streams=True, devices=True)
        with on_callers_stream(rows.device):
            return _sandwich(rows, solution, vectors, kind)
    rows.require("Clustering" if rows.stream is None else "robust()", streams=True)
    if rows.stream is not None:
        covariance = _clustered_in_stream(rows, solution, vectors, kind, cluster)
        return replace(covariance, cluster=str(cluster))
    (weights, residuals), factor = (
        vectors(rows),
        read_factor(cluster, "cluster", rows.n_rows, frame),
    )
    clusters = number_clusters(factor, weights > 0)[1]
    covariance = _clustered_sandwich(rows, solution, weights, residuals, kind, clusters)
    return replace(covariance, cluster=cluster if isinstance(cluster, str) else factor.codes)


# Every kind of covariance that `robust` offers: a function of the scores and of `cluster=`.
ESTIMATORS: dict[str, Callable[[RowScores, VectorLike | None], Covariance]] = {
    kind: partial(_robust, kind) for kind in _POWERS
}
RobustKind = Literal["HC0", "HC1", "HC2", "HC3"]


class _RowSums(NamedTuple):
    nobs: int
    sum_sq: float  # of the weighted residuals
    meat: Floats
    alone: Floats  # the products of the rows whose leverage is 1


def _sandwich(
    rows: Rows, solution: Solution, vectors: Callable[[Rows], tuple[Floats, Floats]], kind: str
) -> Covariance:
    """Return a covariance that allows each row its own variance.

    `vectors` gives the weights and residuals of rows in memory: zero where those are left out.
    """
    nobs, sum_sq, meat, alone = over_chunks(
        rows, lambda chunk: _row_sums(chunk, solution, *vectors(chunk), _POWERS[kind]), add_each
    )
    undefined, df_resid = None, nobs - len(solution.effects)
    if alone.any():  # such rows are orthonormal, so their products make a projector
        with one_blas_thread():
            shares, axes = np.linalg.eigh(alone)
        undefined = axes.T[shares > 0.5]
    scale = (nobs / df_resid if kind == "HC1" else 1.0) if df_resid else np.nan
    return Covariance(scale, df_resid, meat, undefined, kind, _ROUNDING * sum_sq / nobs)


def _clustered_sandwich(
    rows: Rows,
    solution: Solution,
    weights: Floats,
    residuals: Floats,
    kind: str,
    clusters: Integers,
) -> Covariance:
    """Return one that also allows dependence within clusters.

    `clusters` numbers those of the rows that have weight from zero, with no gaps.
    """
    if power := _POWERS[kind]:
        meat, undefined = _adjusted_meat(rows, solution, weights, residuals, power, clusters)
    else:
        from fastreg.inference.clusters import cluster_sums

        sums = cluster_sums(rows, solution.shift, solution.change, weights * residuals, clusters)
        meat, undefined = _whiten(solution, sums.products()), None
    totals = _totals(weights, residuals)
    return _clustered(meat, undefined, kind, int(clusters.max()) + 1, *totals)


def _clustered_in_stream(
    rows: Any,
    solution: Solution,
    vectors: Callable[[Rows], tuple[Floats, Floats]],
    kind: str,
    cluster: Any,
) -> Covariance:
    """Like `clustered_sandwich`, in one pass over a stream. `vectors` is as for `sandwich`."""
    from fastreg.inference.clusters import LabelledSums, cluster_sums

    if not (isinstance(cluster, str) and rows.stream.is_table):
        raise TypeError(
            "With a stream or a Dask frame, cluster must be the name of one of its columns. "
            "A Dask array has no names, so fit a frame that holds the clusters."
        )
    if _POWERS[kind]:
        raise ValueError(
            f"Clustered {kind} errors need each cluster's rows in memory at once. "
            'On a stream or a Dask collection, use kind="HC1".'
        )
    factor_in(rows.stream.head, "cluster", cluster)  # raises if there is no such column

    def on_chunk(chunk: Rows) -> list[Any]:
        weights, residuals = vectors(chunk)
        labels, clusters = number_clusters(factor_in(chunk.batch, "cluster", cluster), weights > 0)
        if not labels:
            return [LabelledSums([], []), 0, 0.0]
        sums = cluster_sums(chunk, solution.shift, solution.change, weights * residuals, clusters)
        return [LabelledSums.of(labels, sums), *_totals(weights, residuals)]

    found, *totals = rows.reduce(on_chunk, add_each, False, {cluster})
    [labels], [sums] = found.condensed()
    return _clustered(_whiten(solution, sums.products()), None, kind, len(labels), *totals)


def number_clusters(factor: Factor, used: Mask) -> tuple[list[Level], Integers]:
    """Return the labels of the used rows, and each row's place among them; other rows get zero."""
    if (missing := used & (factor.codes < 0)).any():
        raise ValueError(
            f"cluster is missing in row {missing.argmax()}, which the fit used. "
            "Fill it in, or fit without such rows."
        )
    occurs = occurring(factor.codes, len(factor.levels), used)
    places = looked_up(np.append(np.cumsum(occurs, dtype=np.int64) - 1, 0), factor.codes)
    places *= used
    return list(compress(factor.levels, occurs.tolist())), places


def _totals(weights: Floats, residuals: Floats) -> tuple[int, float]:
    return int(np.count_nonzero(weights)), float((weights * residuals * residuals).sum())


def _clustered(
    meat: Floats, undefined: Floats | None, kind: str, n_clusters: int, nobs: int, sum_sq: float
) -> Covariance:
    if n_clusters < 2:
        raise ValueError("cluster has only one value; clustered errors need several clusters.")
    df_resid, least = nobs - len(meat), _ROUNDING * sum_sq / nobs
    scale = 1.0 if df_resid else np.nan
    if not _POWERS[kind]:
        scale *= n_clusters / (n_clusters - 1)
        scale *= (nobs - 1) / max(df_resid, 1) if kind == "HC1" else 1.0
    description = f"{kind}, {n_clusters:,} clusters"
    return Covariance(scale, n_clusters - 1, meat, undefined, description, least)


def _whiten(solution: Solution, products: Floats) -> Floats:
    return matmul(matmul(solution.whitening, products), solution.whitening.T)


def _row_sums(
    rows: Rows, solution: Solution, weights: Floats, residuals: Floats, power: float
) -> _RowSums:
    def whitened_products(row_weights: Floats) -> Floats:
        products = changed_products(rows, solution.shift, solution.change, row_weights)
        return _whiten(solution, products)

    scores, lonely = weights * residuals, np.zeros(())
    totals = int(np.count_nonzero(weights)), float((scores * residuals).sum())
    if power:
        # In place, since fresh memory for each step would cost more than the passes do.
        divisors = np.nan_to_num(squared_lengths(solution, rows), copy=False)
        divisors *= weights
        alone = divisors > FULL_LEVERAGE
        np.subtract(1.0, divisors, out=divisors)
        divisors[alone] = np.inf
        divisors **= power
        scores /= divisors
        if alone.any():
            lonely = whitened_products(weights * alone)
    # The squares of tiny or huge scores would leave the range of a float.
    unit = float(max(scores.max(), -scores.min()) / np.sqrt(weights.max() or 1.0)) or 1.0
    scores /= unit
    scores *= scores
    return _RowSums(*totals, whitened_products(scores) * unit**2, lonely)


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
