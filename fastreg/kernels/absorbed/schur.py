"""The Schur complement of the first factor: its product, and an approximate Cholesky factor.

With dummies D₁ for the first factor and D₂ for the rest, it is S = D₂ᵀW(I − P₁)D₂, where P₁ takes
weighted means by D₁'s levels. One factor's block of S is the Laplacian of a graph on its levels,
which has a clique for each level of the first factor that meets several of them.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from fastreg.kernels.jit import (
    CodeMatrix,
    CodeVector,
    IntVector,
    Matrix,
    ReadMatrix,
    Vector,
    inner,
    kernel,
)
from fastreg.kernels.simd import I64, LANES, Buffer, Code, Register, Value, vectorised

_UNROLLED = 2  # other factors, up to which the loop over them is written out


class Grouped(NamedTuple):
    """The rows in order of the first factor."""

    starts: IntVector  # each level's first place, and the end
    rest: CodeMatrix  # (rows, other factors)
    weights: Vector  # or a single 1
    inverse_totals: Vector  # by level; zero if it has no weight


class _GroupedBuffers(Protocol):
    starts: Buffer
    rest: Buffer
    weights: Buffer
    inverse_totals: Buffer


@vectorised()
def _multiply(
    code: Code,
    rows: _GroupedBuffers,
    begin: Value,
    end: Value,
    vectors: Buffer,
    means: Buffer,
    out: Buffer,
) -> None:
    n_factors, mask = rows.rest.shape[1], (rows.weights.shape[0] > 1).cast("sext", I64)
    for case in code.cases(code.select(n_factors > _UNROLLED, 0, n_factors), _UNROLLED + 1):

        def levels(i: Value, case: int = case):  # type: ignore[no-untyped-def]
            if case:
                yield from [rows.rest[i * case + k].cast("sext", I64) for k in range(case)]
                return
            with code.loop(0, n_factors) as factor:
                yield rows.rest[i, factor].cast("sext", I64)

        def gathered(i: Value, first: Value) -> Value:
            total = Register(code.splat(-0.0))
            for level in levels(i):
                total.value += vectors.load((level, first))
            return total.value

        with code.loop(0, out.shape[1], LANES) as first, code.loop(begin, end) as group:
            start, stop = rows.starts[group], rows.starts[group + 1]
            total = Register(code.splat(0.0))
            with code.loop(start, stop) as i:
                weight = rows.weights[i & mask]
                total.value = code.math("fmuladd", gathered(i, first), weight, total.value)
            mean = Register(total.value * -rows.inverse_totals[group])
            with code.when(means.shape[0] > 0):
                mean.value += means.load((group, first))
                means.store((group, first), mean.value)
            with code.loop(start, stop) as i:
                part = (gathered(i, first) + mean.value) * rows.weights[i & mask]
                for level in levels(i):
                    out.store((level, first), out.load((level, first)) + part)


@kernel
def add_schur_product(
    rows: Grouped, begin: int, end: int, vectors: ReadMatrix, means: Matrix, out: Matrix
) -> None:
    """Add D₂ᵀW(D₂v + D₁m) for the first factor's levels from `begin` to `end`.

    m is `means` less those of D₂v, and replaces them. If `means` is empty, the product is Sv.
    """
    _multiply(rows, begin, end, vectors, means, out)


class Graph(NamedTuple):
    """Weighted edges, and room for the neighbours of one node."""

    ends: CodeMatrix  # (edges, 2)
    weights: Vector
    totals: Vector  # by node; zero between uses
    neighbours: CodeVector
    tails: Vector


@inner
def _sort_neighbours(graph: Graph, count: int) -> None:
    """Put the lightest first, by Shell's method, and sum up each one's weight with the later."""
    nodes, totals, gap = graph.neighbours, graph.totals, count
    while gap > 1:
        gap = max(gap * 3 // 8, 1)
        for i in range(gap, count):
            node, j = nodes[i], i
            while j >= gap and totals[np.uint32(nodes[j - gap])] > totals[np.uint32(node)]:
                nodes[j], j = nodes[j - gap], j - gap
            nodes[j] = node
    graph.tails[count] = 0.0
    for i in range(count - 1, -1, -1):
        graph.tails[i] = graph.tails[i + 1] + totals[np.uint32(nodes[i])]


@inner
def _sample_edge(graph: Graph, count: int, i: int, edge: int, seed: int) -> None:
    """Join neighbour i to a later one, drawn by weight.

    Over all i that makes a tree whose expectation is the clique which eliminating the node leaves.
    """
    mixed = np.uint64(seed) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    tails, low, high = graph.tails, i + 1, count - 1
    drawn = tails[i + 1] * (np.int64(mixed >> np.uint64(11)) * 2.0**-53)
    while low < high:
        middle = (low + high + 1) >> 1
        low, high = (middle, high) if tails[middle] > drawn else (low, middle - 1)
    node = graph.neighbours[i]
    graph.ends[edge, 0], graph.ends[edge, 1] = node, graph.neighbours[low]
    graph.weights[edge] = graph.totals[node] * (tails[i + 1] / tails[0])


@inner
def _meet(graph: Graph, count: int, node: int, weight: float) -> int:
    if not weight > 0.0:
        return count
    is_new = graph.totals[np.uint64(node)] == 0.0
    graph.neighbours[count] = node
    graph.totals[np.uint64(node)] += weight
    return count + is_new


@kernel
def sample_graph(rows: Grouped, factor: int, lowest: int, graph: Graph) -> int:
    """Eliminate the first factor from its graph with another, and return the number of edges."""
    n_edges, mask = 0, -np.int64(len(rows.weights) > 1)
    for group in range(len(rows.starts) - 1):
        count = 0
        for i in range(rows.starts[group], rows.starts[group + 1]):
            count = _meet(graph, count, rows.rest[i, factor] - lowest, rows.weights[i & mask])
        if count > 1:
            _sort_neighbours(graph, count)
        for i in range(count - 1):
            _sample_edge(graph, count, i, n_edges, n_edges + 1)
            n_edges += 1
        for i in range(count):
            graph.totals[graph.neighbours[i]] = 0.0
    return n_edges


class Elimination(NamedTuple):
    """L D Lᵀ, a column for each node in `order`. L has minus `shares` below its unit diagonal."""

    order: IntVector
    starts: IntVector
    nodes: CodeVector
    shares: Vector
    inverse_pivots: Vector  # zero for the last node of a connected component


@inner
def _file_edge(
    graph: Graph, edge: int, ranks: IntVector, heads: IntVector, links: IntVector
) -> None:
    """Put an edge on the list of whichever end is eliminated first."""
    a, b = graph.ends[edge, 0], graph.ends[edge, 1]
    owner, other = (a, b) if ranks[a] < ranks[b] else (b, a)
    graph.ends[edge, 1], links[edge], heads[owner] = other, heads[owner], edge


@kernel
def eliminate(
    graph: Graph, ranks: IntVector, heads: IntVector, links: IntVector, first: int, out: Elimination
) -> int:
    """Factor a Laplacian approximately (Kyng and Sachdeva 2016; Gao, Kyng and Spielman 2023).

    Each node's clique is replaced by a sampled tree, so edges never multiply. `heads` starts as -1,
    and `links` has a place for each edge. Returns the rank to go on from when `out` has more room,
    which is the number of nodes at the end.
    """
    for edge in range(0 if first else len(links)):
        _file_edge(graph, edge, ranks, heads, links)
    for rank in range(first, len(ranks)):
        start = out.starts[rank]
        if start + len(ranks) > len(out.nodes):
            return rank
        free, count = heads[out.order[rank]], 0
        edge = free
        while edge >= 0:
            count = _meet(graph, count, graph.ends[edge, 1], graph.weights[edge])
            edge = links[edge]
        _sort_neighbours(graph, count)
        for i in range(count - 1):  # the new edges take the places of the old
            reused, following = free, links[free]
            _sample_edge(graph, count, i, reused, -1 - start - i)
            _file_edge(graph, reused, ranks, heads, links)
            free = following
        out.starts[rank + 1] = start + count
        out.inverse_pivots[rank] = 1.0 / graph.tails[0] if count else 0.0
        for i in range(count):
            node = graph.neighbours[i]
            out.nodes[start + i] = node
            out.shares[start + i] = graph.totals[node] / graph.tails[0]
            graph.totals[node] = 0.0
    return len(ranks)


class _EliminationBuffers(Protocol):
    order: Buffer
    starts: Buffer
    nodes: Buffer
    shares: Buffer
    inverse_pivots: Buffer


@vectorised()
def _substitute(code: Code, factor: _EliminationBuffers, vectors: Buffer) -> None:
    n_nodes = factor.order.shape[0]
    with code.loop(0, vectors.shape[1], LANES) as first:
        with code.loop(0, n_nodes) as rank:
            own = vectors.load((factor.order[rank], first))
            vectors.store((factor.order[rank], first), own * factor.inverse_pivots[rank])
            with code.loop(factor.starts[rank], factor.starts[rank + 1]) as at:
                cell = factor.nodes[at].cast("sext", I64), first
                vectors.store(
                    cell, code.math("fmuladd", own, factor.shares[at], vectors.load(cell))
                )
        with code.loop(0, n_nodes) as turn:
            rank = n_nodes - 1 - turn
            total = Register(vectors.load((factor.order[rank], first)))
            with code.loop(factor.starts[rank], factor.starts[rank + 1]) as at:
                later = vectors.load((factor.nodes[at].cast("sext", I64), first))
                total.value = code.math("fmuladd", later, factor.shares[at], total.value)
            vectors.store((factor.order[rank], first), total.value)


@kernel
def substitute(factor: Elimination, vectors: Matrix) -> None:
    """Solve L D Lᵀ z = r in place, with each component's last node held at zero."""
    _substitute(factor, vectors)
