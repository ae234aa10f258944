"""The linear models of M5 (Quinlan 1992; Wang and Witten 1997): fitted, pruned and smoothed.

Nodes are in preorder. For t terms, a node's summary is (t + 3, t + 1): the lower triangle of the
centred Gram matrix of the terms and the response, a row of their means, and a row that marks the
terms tested below it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fastreg.kernels.jit import (
    Flags,
    IntMatrix,
    IntVector,
    Matrix,
    ReadIntVector,
    ReadMatrix,
    ReadVector,
    Vector,
    inner,
    kernel,
)
from fastreg.kernels.ols.orthogonalise import Cholesky, orthogonalise
from fastreg.kernels.ols.qr_update import Search, dot, leave, rebuild, residual_sum_sq
from fastreg.kernels.trees.routing import Terms, term_value

EXTRA_ROWS = 2  # of a summary
_MEANS, _TESTED = -2, -1
_ALIAS_TOLERANCE = 1e-6  # a Gram matrix cannot resolve a much smaller remainder
_ROUNDING = 1e-13  # the share of a sum of squares below which a fit is perfect
PLENTY_OF_ROWS = 10  # for each term: such a node may use terms that are not tested below it
_FREE_INFLATION = 100.0
_SMOOTHING_ROWS = 15.0
_NO_FREEDOM = 10.0  # what an error is multiplied by if there are no more rows than parameters


class Nodes(NamedTuple):
    right: IntVector
    feature: IntVector
    start: IntVector  # in `rows`
    n_rows: IntVector
    weight: Vector
    split_size: Vector  # how many parameters a split counts for
    rows: Matrix  # the terms and the response, leaf by leaf
    weights: Vector  # empty if there are none
    term_features: IntVector
    variances: Vector  # of the terms over all rows
    prunes: bool


class Models(NamedTuple):
    coef: Matrix  # the constant is last
    rss: Vector  # these two are of the subtree that is left after pruning
    size: Vector
    is_leaf: Flags


class Bench(NamedTuple):
    """One thread's space for a least-squares problem."""

    factor: Cholesky
    search: Search
    candidates: IntVector
    members: IntVector
    sum_sq: Vector
    tolerance: Vector


@kernel
def place_terms(
    features: ReadMatrix,
    terms: Terms,
    scales: ReadVector,
    places: ReadIntVector,
    first: int,
    out: Matrix,
) -> None:
    """Write the scaled terms of the rows from `first` on, each at its place unless that is -1."""
    for i in range(len(places)):
        if places[i] >= 0:
            for j in range(len(terms.features)):
                value, centre = features[terms.features[j], first + i], terms.centres[j]
                value = term_value(value, centre, terms.starts[j], terms.indicators)
                out[places[i], j] = value * scales[j]


@inner
def _add_outer(gaps: ReadVector, weight: float, summary: Matrix) -> None:
    for j in range(len(gaps)):
        row, multiple = summary[j], weight * gaps[j]
        for k in range(j + 1 if multiple else 0):
            row[k] += multiple * gaps[k]


@inner
def _summarise(nodes: Nodes, node: int, gaps: Vector, summary: Matrix) -> None:
    start, stop, means = nodes.start[node], nodes.start[node] + nodes.n_rows[node], summary[_MEANS]
    for j in range(len(summary)):
        for k in range(min(j + 1, len(means))):
            summary[j, k] = 0.0
    first = nodes.rows[start]
    for i in range(start + 1, stop):
        row, weight = nodes.rows[i], nodes.weights[i] if len(nodes.weights) else 1.0
        for j in range(len(means)):
            means[j] += weight * (row[j] - first[j])  # so that a constant's mean is exact
    for j in range(len(means)):
        means[j] = first[j] + means[j] / nodes.weight[node]
    for i in range(start, stop):
        for j in range(len(means)):
            gaps[j] = nodes.rows[i, j] - means[j]
        _add_outer(gaps, nodes.weights[i] if len(nodes.weights) else 1.0, summary)


@inner
def _absorb(summary: Matrix, weight: float, other: Matrix, added: float, gaps: Vector) -> None:
    """Merge into a summary another, of weight `added` (Chan, Golub and LeVeque 1983).

    The Gram matrices add, plus δδᵀ · w₁w₂/(w₁ + w₂), where δ is the difference of the means.
    """
    share = added / (weight + added)
    for j in range(len(gaps)):
        gaps[j] = other[_MEANS, j] - summary[_MEANS, j]
        summary[_MEANS, j] += share * gaps[j]
        summary[_TESTED, j] = max(summary[_TESTED, j], other[_TESTED, j])
        for k in range(j + 1):
            summary[j, k] += other[j, k]
    _add_outer(gaps, weight * share, summary)


@inner
def _factorise(summary: Matrix, size: int, bench: Bench) -> None:
    factor = bench.factor
    for j in range(size):
        row = summary[bench.candidates[j]]
        for k in range(len(row)):
            factor.lower[j, k] = row[bench.candidates[k]] if k <= j else 0.0
            factor.basis[j, k] = 0.0
        bench.sum_sq[j], factor.growth[j] = factor.lower[j, j], 0.0
        bench.tolerance[j] = _ALIAS_TOLERANCE * math.sqrt(bench.sum_sq[j]) * (j < size - 1)
    orthogonalise(factor, bench.sum_sq, bench.tolerance, 0, size)


@inner
def _weakest(
    search: Search, candidates: IntVector, nodes: Nodes, weight: float
) -> tuple[int, float]:
    """Return the term that least earns its place, and the fall in RSS for each unit of its price.

    Akaike's price is 2. A term pays more the less it varies here apart from the others, beside
    its variation over all rows: a coefficient that rests on so little is wild on other rows.
    """
    rank, response, weakest, least = search.rank[0], search.columns[-1], -1, math.inf
    for i in range(rank):
        dual = search.duals[i, :rank]
        length_sq = dot(dual, dual)
        inflation = weight * nodes.variances[candidates[search.active[i]]] * length_sq
        price = 2 + 2 * math.log(max(inflation / _FREE_INFLATION, 1.0))
        worth = dot(dual, response) ** 2 / (length_sq * price)
        if worth < least:
            weakest, least = search.active[i], worth
    return weakest, least


@inner
def _fit(nodes: Nodes, node: int, summary: Matrix, bench: Bench, coef: Vector) -> tuple[float, int]:
    """Write a node's model after backward elimination, and return its RSS and its size.

    A term leaves while the rise in RSS is below its price times the full model's σ². At a price of
    2, that is Mallows' Cp.
    """
    last, count, candidates, size = len(coef) - 1, nodes.n_rows[node], bench.candidates, 0
    for j in range(last):
        if summary[j, j] > 0.0 and (summary[_TESTED, j] or count >= PLENTY_OF_ROWS * (last + 1)):
            candidates[size] = j
            size += 1
    coef[last], total = summary[_MEANS, last], summary[last, last]
    if not size or not total:
        return total, 1
    candidates[size] = last
    _factorise(summary, size + 1, bench)
    whole, rank = bench.search, 0
    search = Search(
        whole.original, whole.noise, whole.columns[: size + 1], whole.duals, whole.peaks,
        whole.active, whole.place, whole.rank, whole.mirror,
    )  # fmt: skip
    for j in range(size):
        if bench.factor.lower[j, j] > 0.0 and rank + 3 <= count:
            bench.members[rank] = j
            rank += 1
    rebuild(search, bench.members[:rank])
    variance = max(residual_sum_sq(search), _ROUNDING * total) / (count - rank - 1)
    while search.rank[0]:
        weakest, worth = _weakest(search, candidates, nodes, nodes.weight[node])
        if not worth < variance:
            break
        leave(search, weakest)
    rank = search.rank[0]
    for i in range(rank):
        term = candidates[search.active[i]]
        coef[term] = dot(search.duals[i, :rank], search.columns[size])
        coef[last] -= coef[term] * summary[_MEANS, term]
    return residual_sum_sq(search), rank + 1


@inner
def _expected_error(rss: float, total: float, count: int, size: float) -> float:
    """Return √RSS · (n + 2v)/(n − v) for n rows and v parameters, by which M5 prunes."""
    factor = (count + 2 * size) / (count - size) if count > size else _NO_FREEDOM
    return math.sqrt(max(rss, _ROUNDING * total)) * factor


@kernel
def fit_nodes(
    nodes: Nodes,
    steps: IntMatrix,
    ready: Matrix,
    stack: Matrix,
    top: int,
    bench: Bench,
    out: Models,
) -> int:
    """Fit and prune nodes in reverse preorder, and return the number of summaries on the stack.

    A step is a node and, if it has been fitted already, the place of its summary in `ready`.
    """
    gaps, height = bench.sum_sq, stack.shape[1] + EXTRA_ROWS
    for step in range(len(steps)):
        node, place = steps[step, 0], steps[step, 1]
        left, right = node + 1, nodes.right[node]
        top += 1 if right < 0 or place >= 0 else -1
        summary = stack[(top - 1) * height : top * height]
        if place >= 0:
            for j in range(height):
                for k in range(len(gaps)):
                    summary[j, k] = ready[place * height + j, k]
            continue
        if right < 0:
            _summarise(nodes, node, gaps, summary)
        else:
            other = stack[top * height : (top + 1) * height]
            _absorb(summary, nodes.weight[right], other, nodes.weight[left], gaps)
            for j in range(len(nodes.term_features)):
                if nodes.term_features[j] == nodes.feature[node]:
                    summary[_TESTED, j] = 1.0
        rss, size = _fit(nodes, node, summary, bench, out.coef[node])
        out.rss[node], out.size[node], out.is_leaf[node] = rss, size, True
        if right >= 0:
            total, count = summary[len(gaps) - 1, len(gaps) - 1], nodes.n_rows[node]
            below = out.rss[left] + out.rss[right]
            size_below = out.size[left] + out.size[right] + nodes.split_size[node]
            error = _expected_error(rss, total, count, size)
            if not nodes.prunes or _expected_error(below, total, count, size_below) < error:
                out.rss[node], out.size[node], out.is_leaf[node] = below, size_below, False
    return top


@kernel
def smooth(right: ReadIntVector, counts: ReadIntVector, coef: Matrix, above: Matrix) -> None:
    """Blend each leaf's model with those on its way to the root.

    Going up from a child of n rows, p becomes (np + kq)/(n + k), where q is the parent's model and
    k is _SMOOTHING_ROWS. `coef` is (nodes, t + 1).

    `above` starts as zeros, with a last column of ones. It gathers what a node's ancestors add to
    its prediction, and then the share that they leave to it.
    """
    for node in range(len(right)):
        share = above[node, -1]
        if right[node] < 0:
            for j in range(coef.shape[1]):
                coef[node, j] = above[node, j] + share * coef[node, j]
            continue
        for child in (node + 1, right[node]):
            own = share * _SMOOTHING_ROWS / (counts[child] + _SMOOTHING_ROWS)
            above[child, -1] = share - own
            for j in range(coef.shape[1]):
                above[child, j] = above[node, j] + own * coef[node, j]


@kernel
def survey_leaves(
    nodes: Nodes, spans: IntMatrix, coef: ReadMatrix, work: Matrix, ranges: Matrix, out: Vector
) -> None:
    """Widen each leaf's range to its responses and fitted values, and credit the features.

    The variation of a leaf's fitted values is shared out in proportion to that of each feature's
    part in them. `work` is (3, features + 1).
    """
    parts, means, squares, last = work[0], work[1], work[2], coef.shape[1] - 1
    for leaf in range(len(spans)):
        total_weight = 0.0
        for j in range(len(parts)):
            means[j] = squares[j] = 0.0
        for i in range(spans[leaf, 0], spans[leaf, 1]):
            row, weight = nodes.rows[i], nodes.weights[i] if len(nodes.weights) else 1.0
            fitted, total_weight = coef[leaf, last], total_weight + weight
            for j in range(len(parts)):
                parts[j] = 0.0
            for j in range(last):
                parts[nodes.term_features[j]] += coef[leaf, j] * row[j]
                fitted += coef[leaf, j] * row[j]
            parts[-1], share = fitted, weight / total_weight
            for j in range(len(parts)):
                gap = parts[j] - means[j]
                means[j] += share * gap
                squares[j] += weight * gap * (parts[j] - means[j])
            ranges[leaf, 0] = min(ranges[leaf, 0], fitted, row[last])
            ranges[leaf, 1] = max(ranges[leaf, 1], fitted, row[last])
        total = 0.0
        for j in range(len(out)):
            total += squares[j]
        for j in range(len(out) if total > 0.0 else 0):
            out[j] += squares[-1] * squares[j] / total
