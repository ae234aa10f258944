"""Covariances that do not assume equal variance, or independence within clusters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fastreg.absorbed.levels import KeyedSums, counted, freedom_in_clusters
from fastreg.annotations import VectorLike
from fastreg.core.within import Absorbed
from fastreg.data.device import on_callers_stream
from fastreg.data.factors import Factor, looked_up
from fastreg.data.frames import Frame
from fastreg.data.keys import Groups, column_names, crossed, groups_of, read_keys, variables_in
from fastreg.data.limits import memory_size
from fastreg.data.parts import Array, Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.data.stream_sources import factor_in
from fastreg.exceptions import warn
from fastreg.inference.covariance import NEGLIGIBLE, Covariance, leverages
from fastreg.kernels.ols.groups import order_rows
from fastreg.kernels.ols.orthogonalise import FULL_LEVERAGE
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.driver import add_each, over_chunks
from fastreg.passes.products import changed_products
from fastreg.passes.rowwise import evaluate
from fastreg.passes.threads import run_in_order

# By how large a power of 1 - leverage each kind divides a residual.
_POWERS = {"HC0": 0.0, "HC1": 0.0, "HC2": 0.5, "HC3": 1.0}
ROUNDING = 1e-18  # of an ordinary variance; a robust one below it is zero by construction
_BATCH = 2**18  # values
_NO_LEVERAGE = '{} needs leverages, which are not known {}. Use kind="HC1".'
MOST_WAYS = 6  # of clustering; each doubles the work


class RowScores(NamedTuple):
    """What a covariance asks of a fit. Row i's score is its weight × residual × xᵢ."""

    rows: Rows
    solution: Solution
    # The weights and residuals of `rows`, or of one chunk of them: zero where rows are left out.
    vectors: Callable[[Rows], tuple[Floats, Floats]]
    frame: Frame | None  # in which an argument may name a column
    absorbed: Absorbed | None

    @property
    def n_parameters(self) -> int:
        return len(self.solution.effects) + (self.absorbed.factors.df if self.absorbed else 0)


class Dependence(NamedTuple):
    """Which rows may have related errors: the arguments of `robust`."""

    cluster: Any = None
    time: VectorLike | None = None
    unit: VectorLike | None = None
    lags: int | None = None


def cluster_variables(scores: RowScores, cluster: Any) -> Sequence[Any]:
    """Return a name or a vector for each way of clustering."""
    rows = scores.rows
    if cluster is None:
        return ()
    if rows.stream is not None:
        return column_names(cluster) or [cluster]
    return variables_in(cluster, rows.n_rows, scores.frame)


def white(kind: str, scores: RowScores, dependence: Dependence) -> Covariance:
    """Return the sandwich (XᵀWX)⁻¹ Σ sᵢsᵢᵀ (XᵀWX)⁻¹, over rows or clusters (White 1980).

    HC2 and HC3 divide a residual by √(1 − h) and 1 − h (MacKinnon and White 1985). With several
    cluster variables, the meats of their intersections are added and subtracted, so that each
    related pair of rows counts once (Cameron, Gelbach and Miller 2011).
    """
    rows, absorbed = scores.rows, scores.absorbed
    if absorbed is not None and _POWERS[kind] and absorbed.factors.n_solved > 1:
        raise ValueError(_NO_LEVERAGE.format(kind, "with several absorbed factors"))
    if any(option is not None for option in dependence[1:]):
        raise ValueError(f'time, unit and lags go with robust("HAC"), not with {kind!r}.')
    if not (ways := cluster_variables(scores, dependence.cluster)):
        rows.require("robust()", streams=True, devices=True)
        with on_callers_stream(rows.device):
            return _sandwich(scores, kind)
    rows.require("Clustering" if rows.stream is None else "robust()", streams=True)
    if len(ways) > MOST_WAYS:
        raise ValueError(
            f"cluster has {len(ways):,} values; pass one for each row, "
            f"or up to {MOST_WAYS} variables."
        )
    if len(ways) > 1 and _POWERS[kind]:
        raise ValueError(f'{kind} takes one cluster variable. For several, use kind="HC1".')
    return (_clustered_in_memory if rows.stream is None else _clustered_in_stream)(
        scores, kind, ways
    )


class _RowSums(NamedTuple):
    nobs: int
    sum_sq: float  # of the weighted residuals
    meat: Floats
    alone: Floats  # the products of the rows whose leverage is 1


def _sandwich(scores: RowScores, kind: str) -> Covariance:
    """Return a covariance that allows each row its own variance."""
    rows, solution, vectors, _, absorbed = scores
    nobs, sum_sq, meat, alone = over_chunks(
        rows,
        lambda chunk: _row_sums(chunk, solution, *vectors(chunk), _POWERS[kind], absorbed),
        add_each,
    )
    undefined, df_resid = None, nobs - scores.n_parameters
    if alone.any():  # such rows are orthonormal, so their products make a projector
        with one_blas_thread():
            shares, axes = np.linalg.eigh(alone)
        undefined = axes.T[shares > 0.5]
    scale = (nobs / df_resid if kind == "HC1" else 1.0) if df_resid else np.nan
    return Covariance(scale, df_resid, meat, undefined, kind, ROUNDING * sum_sq / nobs)


def _intersections(ways: Sequence[Groups]) -> Iterator[Groups]:
    """Yield each way of clustering, then the intersections of each pair, of each triple, ..."""
    for count in range(1, len(ways) + 1):
        for chosen in combinations(ways, count):
            yield reduce(crossed, chosen)


def _clustered_in_memory(scores: RowScores, kind: str, ways: Sequence[Any]) -> Covariance:
    from fastreg.inference.clusters import cluster_sums

    rows, solution, vectors, frame, absorbed = scores
    weights, residuals = vectors(rows)
    used, scaled, nobs, sum_sq = weighted_residuals(weights, residuals)
    factors = [read_keys(way, "cluster", rows.n_rows, frame).numbered() for way in ways]
    meats, counts, undefined = [], [], None
    clusters_by_way, n_parameters = (
        [in_used_rows(own, used, "cluster") for own in factors],
        scores.n_parameters,
    )
    if absorbed is not None:
        codes = [np.ascontiguousarray(own.codes, np.int32) for own in clusters_by_way]
        n_effects = freedom_in_clusters(absorbed.factors, rows, used, codes)
        if _POWERS[kind] and n_effects > 1:
            raise ValueError(_NO_LEVERAGE.format(kind, "where absorbed levels cross clusters"))
        n_parameters = len(solution.effects) + n_effects
    for groups in _intersections(clusters_by_way):
        counts.append(len(groups))
        if power := _POWERS[kind]:
            meat, undefined = _adjusted_meat(
                rows, solution, weights, residuals, power, groups.codes
            )
        elif len(groups) == nobs:  # no sum need be held for a row that is alone
            meat = _row_sums(rows, solution, weights, residuals).meat
        else:
            sums = cluster_sums(rows, solution.shift, solution.change, scaled, groups.codes)
            meat = whiten(solution, sums.products())
        meats.append(meat)
    known = [
        way if isinstance(way, str) else own.codes for way, own in zip(ways, factors, strict=True)
    ]
    return _clustered(meats, counts, undefined, kind, known, nobs, sum_sq, n_parameters)


def _clustered_in_stream(scores: RowScores, kind: str, ways: Sequence[Any]) -> Covariance:
    """Take one pass, which holds a vector of sums for each cluster and intersection."""
    from fastreg.inference.clusters import LabelledSums, cluster_sums

    rows: Any = scores.rows
    _, solution, vectors, _, absorbed = scores
    if not (all(isinstance(way, str) for way in ways) and rows.stream.is_table):
        raise TypeError(
            "With a stream or a Dask frame, cluster must be the name of one of its columns. "
            "A Dask array has no names, so fit a frame that holds the clusters."
        )
    if _POWERS[kind]:
        raise ValueError(
            f"Clustered {kind} errors need each cluster's rows in memory at once. "
            'On a stream or a Dask collection, use kind="HC1".'
        )
    for way in ways:
        factor_in(rows.stream.head, "cluster", way)  # raises if there is no such column

    def on_chunk(chunk: Rows) -> list[Any]:
        weights, residuals = vectors(chunk)
        factors = [factor_in(chunk.batch, "cluster", way) for way in ways]
        used, scaled, *totals = weighted_residuals(weights, residuals)
        found = []
        for groups in _intersections([_as_groups(own, used) for own in factors]):
            if not len(groups):
                found.append(LabelledSums([], []))
                continue
            labels = groups.keys[0] if len(groups.keys) == 1 else zip(*groups.keys, strict=True)
            sums = cluster_sums(chunk, solution.shift, solution.change, scaled, groups.codes)
            found.append(LabelledSums.of(labels, sums))
        meetings = _Meetings.of(chunk, used, factors if absorbed else [])
        return [*found, meetings, *totals]

    *found, meetings, nobs, sum_sq = rows.reduce(on_chunk, add_each, False, set(ways))
    parts = [each.condensed().parts[0] for each in found]
    meats = [whiten(solution, part.products()) for part in parts]
    n_parameters = len(solution.effects) + 1 if meetings.is_nested else scores.n_parameters
    counts = [len(part.dense) for part in parts]
    return _clustered(meats, counts, None, kind, ways, nobs, sum_sq, n_parameters)


class _Meetings(NamedTuple):
    """For each way of clustering, the pairs of an absorbed level and a cluster in some chunks.

    A way is None once some level is known to meet two of its clusters.
    """

    ways: list[KeyedSums | None]

    @classmethod
    def of(cls, chunk: Rows, used: Mask, ways: Sequence[Factor]) -> _Meetings:
        found: list[KeyedSums | None] = []
        for way in ways:
            assert chunk.codes is not None
            levels = in_used_rows(read_keys(chunk.codes[0], "level", len(used), None), used, "")
            pairs = crossed(levels, in_used_rows(groups_of(way), used, "cluster"))
            sums = KeyedSums([pairs.keys], [np.zeros((len(pairs), 1))])
            found.append(sums if len(pairs) == len(levels) else None)
        return cls(found)

    def __add__(self, other: Any) -> Any:
        return _Meetings([a and b and a + b for a, b in zip(self.ways, other.ways, strict=True)])

    @property
    def is_nested(self) -> bool:
        levels = (way.condensed().keys[0][0] for way in self.ways if way is not None)
        return any(np.diff(own).all() for own in levels)


def in_used_rows(groups: Groups, used: Mask, label: str) -> Groups:
    """Leave out the rows that are not used, and any groups that have no others."""
    if not groups.has_gaps and used.all():
        return groups
    codes = groups.codes
    if (missing := used & (codes < 0)).any():
        raise ValueError(
            f"{label} is missing in row {missing.argmax()}, which the fit used. "
            "Fill it in, or fit without such rows."
        )
    occurs = counted(np.ascontiguousarray(codes, np.int32)[None], used, len(groups)) > 0
    codes = looked_up(np.append(np.cumsum(occurs) - 1, -1).astype(np.int32), codes)
    codes[~used] = -1
    return Groups(tuple(keys[occurs] for keys in groups.keys), None, codes, has_gaps=True)


def _as_groups(factor: Factor, used: Mask) -> Groups:
    keys = np.fromiter(factor.levels, object, len(factor.levels))
    return in_used_rows(Groups((keys,), None, factor.codes, has_gaps=True), used, "cluster")


def weighted_residuals(weights: Floats, residuals: Floats) -> tuple[Mask, Floats, int, float]:
    """Return which rows are used, their weights times their residuals, their count and Σ w e²."""
    if weights.strides == (0,):  # all are 1
        used, scaled = np.ones(len(weights), bool), residuals
    else:
        used, scaled = weights > 0, weights * residuals
    return used, scaled, int(np.count_nonzero(used)), float(np.einsum("i,i", scaled, residuals))


def _clustered(
    meats: Sequence[Floats],
    counts: Sequence[int],
    undefined: Floats | None,
    kind: str,
    ways: Sequence[Any],
    nobs: int,
    sum_sq: float,
    n_parameters: int,
) -> Covariance:
    """`meats` and their `counts` of clusters are in the order of `_intersections`."""
    counts = counts[: len(ways)]
    if (n_clusters := min(counts)) < 2:
        raise ValueError("cluster has only one value; clustered errors need several clusters.")
    meat = meats[0] if len(ways) == 1 else _included_and_excluded(meats, len(ways))
    df_resid, least = nobs - n_parameters, ROUNDING * sum_sq / nobs
    scale = 1.0 if df_resid else np.nan
    if not _POWERS[kind]:
        scale *= n_clusters / (n_clusters - 1)
        scale *= (nobs - 1) / max(df_resid, 1) if kind == "HC1" else 1.0
    description = f"{kind}, {' and '.join(f'{count:,}' for count in counts)} clusters"
    cluster = ways[0] if len(ways) == 1 else tuple(ways)
    return Covariance(scale, n_clusters - 1, meat, undefined, description, least, cluster)


def _included_and_excluded(meats: Sequence[Floats], n_ways: int) -> Floats:
    """Negative variances are clipped among the effects, so the columns' units do not matter."""
    counts = range(1, n_ways + 1)
    signs = [-((-1) ** count) for count in counts for _ in range(math.comb(n_ways, count))]
    meat = np.sum([sign * own for sign, own in zip(signs, meats, strict=True)], axis=0)
    if not np.isfinite(meat).all():
        return meat
    with one_blas_thread():
        variances, axes = np.linalg.eigh(meat)
        if variances.min(initial=0.0) >= -NEGLIGIBLE * max(map(np.trace, meats)):
            return meat
        warn(
            "The multiway covariance had negative eigenvalues, which were set to zero. That "
            "happens when a cluster variable has few values, or its rows are barely related."
        )
        return (axes * variances.clip(0.0)) @ axes.T


def with_bread(covariance: Covariance, information: Floats) -> Covariance:
    """Put a meat between two inverses of an information, whose null space is `undefined`."""
    assert covariance.meat is not None
    with one_blas_thread():
        values, axes = np.linalg.eigh(information)
        is_known = abs(values) > 1e-10 * abs(values).max(initial=0.0)
        bread = (axes[:, is_known] / values[is_known]) @ axes[:, is_known].T
        meat = bread @ covariance.meat @ bread
    least = covariance.least / (abs(values).max(initial=0.0) or 1.0) ** 2
    undefined = None if is_known.all() else axes.T[~is_known]
    return replace(covariance, meat=(meat + meat.T) / 2, undefined=undefined, least=least)


def whiten(solution: Solution, products: Floats) -> Floats:
    return matmul(matmul(solution.whitening, products), solution.whitening.T)


def _row_sums(
    rows: Rows,
    solution: Solution,
    weights: Floats,
    residuals: Floats,
    power: float = 0.0,
    absorbed: Absorbed | None = None,
) -> _RowSums:
    def whitened_products(row_weights: Floats) -> Floats:
        products = changed_products(rows, solution.shift, solution.change, row_weights)
        return whiten(solution, products)

    scores, lonely = weights * residuals, np.zeros(())
    totals = int(np.count_nonzero(weights)), float((scores * residuals).sum())
    if power:
        # In place, since fresh memory for each step would cost more than the passes do.
        divisors = leverages(solution, absorbed, rows)
        if rows.keep is not None or rows.weights is not None:
            divisors[weights == 0] = 0.0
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


def _batches(clusters: Array, width: int) -> Iterator[Array]:
    """Yield matrices of row numbers, with a row for each of several clusters of one size."""
    count = int(clusters.max()) + 1
    starts, order = np.zeros(count + 2, np.int64), np.empty(len(clusters), np.int32)
    order_rows(np.ascontiguousarray(clusters, np.int32), np.ones(count, bool), starts, order)
    sizes = np.diff(starts[:-1])
    by_size = np.argsort(sizes, kind="stable")
    for alike in np.split(by_size, np.flatnonzero(np.diff(sizes[by_size])) + 1):
        step = max(_BATCH // max(sizes[alike[0]] * width, 1), 1)
        for first in range(0, len(alike), step):
            yield order[starts[alike[first : first + step], None] + np.arange(sizes[alike[0]])]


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
    whitened = evaluate(rows, solution.shift, solution.shifted(solution.whitening))
    roots, meat, undefined = np.sqrt(weights), np.zeros((rank, rank)), []

    def adjust(steps: Iterator[Array]) -> tuple[Floats, Floats]:
        members = next(steps, np.zeros((0, 1), np.int64))  # there is none after an interruption
        block = (whitened.take(members, axis=1) * roots[members]).transpose(1, 2, 0)
        scores = np.einsum("gi,gij->gj", (roots[members] * residuals[members]), block)
        if members.shape[1] < rank:  # the smaller of two products with the same eigenvalues
            shares, vectors = np.linalg.eigh(block @ block.swapaxes(1, 2))
            lengths = np.sqrt(np.maximum(shares, 1e-12))[:, None]
            axes = block.swapaxes(1, 2) @ vectors / lengths
        else:
            shares, axes = np.linalg.eigh(block.swapaxes(1, 2) @ block)
        alone = shares > FULL_LEVERAGE
        growth = np.where(alone, np.inf, 1 - shares) ** -power - 1
        along = np.einsum("gjk,gj->gk", axes, scores)
        scores += np.einsum("gjk,gk->gj", axes, growth * along)
        return scores.T @ scores, axes.swapaxes(1, 2)[alone]

    def add(part: tuple[Floats, Floats]) -> None:
        np.add(meat, part[0], out=meat)
        undefined.append(part[1])

    with one_blas_thread():
        tasks = [[members] for members in _batches(clusters, max(rank, 1))]
        run_in_order(tasks, adjust, add, rows.threads if len(clusters) > _BATCH / 64 else 1)
    return meat, np.vstack(undefined) if any(map(len, undefined)) else None
