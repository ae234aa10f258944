"""Growing a tree by exact, greedy splits (Breiman et al. 1984) of lists that were sorted once."""

from __future__ import annotations

from typing import NamedTuple

from fastreg.kernels.jit import IntVector, Matrix, ReadVector, Vector, inner, kernel, reduction
from fastreg.kernels.trees.scanning import (
    ABOVE,
    BELOW,
    CUT,
    DEPTH,
    FEATURE,
    GAIN,
    MEAN,
    RISK,
    START,
    STOP,
    TOTAL,
    WEIGHT,
    Lists,
    Work,
    best_cut,
    divide,
    gain_of,
)
from fastreg.kernels.trees.sorting import ROW_BITS, ROW_MASK, bit_length, heap_sort, ordinal

_FIRST, _COUNT, _WEIGHT, _TOTAL, _SQUARES = range(5)  # of a level within a node
LEVEL_SIZE = 5
_SMALL_NODE = 150  # rows; cutting off a few odd ones pays here, but not in a larger node


class Rules(NamedTuple):
    criterion: int
    max_depth: int
    min_split: int
    min_leaf: int
    least_share: float  # of a node's rows, on each side of a threshold; half that in a small node
    least_risk: float  # a node with no more than this is a leaf
    least_variance: float  # and so is one with less than this
    doubts_levels: bool  # whether a factor's gain is less what so many levels would gain by chance


@reduction
def describe(response: ReadVector, weights: ReadVector, node: Vector) -> None:
    """Write a node's Σw, mean ȳ, Σw(y − ȳ) and risk Σw(y − ȳ)². No weights means ones."""
    first, weight, total, risk = response[0], 0.0, 0.0, 0.0
    for i in range(len(response)):
        own = weights[i] if len(weights) else 1.0
        weight += own
        total += own * (response[i] - first)  # so that a constant's mean is exact
    node[WEIGHT], node[MEAN] = weight, first + total / weight
    mean, total = node[MEAN], 0.0
    for i in range(len(response)):
        deviation = response[i] - mean
        weighted = weights[i] * deviation if len(weights) else deviation
        total += weighted
        risk += weighted * deviation
    node[TOTAL], node[RISK], node[GAIN], node[FEATURE] = total, risk, 0.0, -1.0


@inner
def _may_split(rules: Rules, node: ReadVector) -> bool:
    return (
        node[STOP] - node[START] >= max(rules.min_split, 2 * rules.min_leaf)
        and node[DEPTH] < rules.max_depth
        and node[RISK] > rules.least_risk
        and node[RISK] >= rules.least_variance * node[WEIGHT]
    )


@inner
def _order_levels(lists: Lists, feature: int, node: ReadVector, work: Work) -> int:
    """Sum each of the node's levels, sort by mean any that have no order, and count them."""
    keys, response, count = lists.keys[feature], lists.response[feature], 0
    at, stop, mean = int(node[START]), int(node[STOP]), node[MEAN]
    while at < stop:
        first, rank, weight, total, squares = at, keys[at] >> ROW_BITS, 0.0, 0.0, 0.0
        while at < stop and keys[at] >> ROW_BITS == rank:
            own = lists.weights[feature, at] if len(lists.weights) else 1.0
            deviation = response[at] - mean
            weight, total = weight + own, total + own * deviation
            squares += own * deviation * deviation
            at += 1
        level = work.levels[count]
        level[_FIRST], level[_COUNT], level[_WEIGHT] = first, at - first, weight
        level[_TOTAL], level[_SQUARES] = total, squares
        count += 1
    order, mask = work.level_order[:count], (1 << bit_length(count)) - 1
    for k in range(count):
        size = (
            0.0 if lists.is_ordered[feature] else work.levels[k, _TOTAL] / work.levels[k, _WEIGHT]
        )
        order[k] = ordinal(size) & ~mask | k
    heap_sort(order)
    for k in range(count):
        order[k] &= mask
    return count


@inner
def _chance(levels: Matrix, node: ReadVector) -> float:
    """Return the share of the variation between k levels that is due to k exceeding two.

    That is (k − 2) times the mean square within levels, over the sum of squares between; at most 1.
    """
    between, freedom = 0.0, node[STOP] - node[START] - len(levels)
    for k in range(len(levels)):
        between += levels[k, _TOTAL] ** 2 / levels[k, _WEIGHT]
    expected = max(node[RISK] - between, 0.0) * (len(levels) - 2)
    return expected / (between * freedom) if expected < between * freedom else 1.0


@inner
def _best_subset(
    lists: Lists, feature: int, rules: Rules, node: ReadVector, work: Work
) -> tuple[float, int]:
    """Return the best gain, and its place, among the cuts of the levels in order of their means.

    For squared error no other subset of the levels is better (Fisher 1958).
    """
    best, place, cut, weight, total, squares = 0.0, 0, node[START], 0.0, 0.0, 0.0
    n_levels = _order_levels(lists, feature, node, work)
    for k in range(n_levels - 1):
        level = work.levels[work.level_order[k]]
        cut, weight = cut + level[_COUNT], weight + level[_WEIGHT]
        total, squares = total + level[_TOTAL], squares + level[_SQUARES]
        if min(cut - node[START], node[STOP] - cut) >= rules.min_leaf:
            gain = gain_of(rules.criterion, node, weight, total, squares)
            if gain > best:
                best, place = gain, int(cut)
    if rules.doubts_levels and n_levels > 2 and not lists.is_ordered[feature]:
        best *= 1.0 - _chance(work.levels[:n_levels], node)
    return best, place


@kernel
def search(
    lists: Lists, rules: Rules, work: Work, nodes: Matrix, skipped: int, first: int, stop: int
) -> None:
    """Find the best split of the root, or of two siblings, among features `first` to `stop`.

    For siblings, each list but the `skipped` one is first divided by `work.sides`.
    """
    begin, end = int(nodes[0, START]), int(nodes[-1, STOP])
    is_open = _may_split(rules, nodes[0]), _may_split(rules, nodes[-1])
    for feature in range(first, stop if is_open[0] or is_open[1] else first):
        keys = lists.keys[feature]
        if keys[begin] ^ keys[end - 1] <= ROW_MASK:
            continue  # constant here and in every node below, so its list is never read again
        if len(nodes) > 1 and feature != skipped:
            divide(lists, feature, begin, end, work)
        for side in range(len(nodes)):
            node = nodes[side]
            if not is_open[side]:
                continue
            if lists.is_factor[feature]:
                gain, cut = _best_subset(lists, feature, rules, node, work)
            else:
                count = node[STOP] - node[START]
                share = rules.least_share / (2 if count < _SMALL_NODE else 1)
                fewest = max(rules.min_leaf, int(share * count))
                gain, cut = best_cut(lists, feature, rules.criterion, node, fewest)
            if gain > node[GAIN]:
                node[GAIN], node[FEATURE], node[CUT] = gain, feature, cut


@inner
def _mark(keys: IntVector, side: int, sides: IntVector) -> None:
    for key in keys:
        word = (key & ROW_MASK) >> 6
        sides[word] = sides[word] & ~(1 << (key & 63)) | side << (key & 63)


@kernel
def split(lists: Lists, work: Work, node: Vector, children: Matrix) -> None:
    """Make the children of a node's best split, and mark the side of each row."""
    feature, start, cut, stop = (
        int(node[FEATURE]),
        int(node[START]),
        int(node[CUT]),
        int(node[STOP]),
    )
    keys = lists.keys[feature]
    if lists.is_factor[feature]:
        reached = start
        for k in range(_order_levels(lists, feature, node, work)):
            level = work.levels[work.level_order[k]]
            first, count = int(level[_FIRST]), int(level[_COUNT])
            _mark(keys[first : first + count], int(reached >= cut), work.sides)
            reached += count
        divide(lists, feature, start, stop, work)
    node[BELOW], node[ABOVE] = keys[cut - 1] & ROW_MASK, keys[cut] & ROW_MASK
    for side in range(2):
        child, first, last = children[side], cut if side else start, stop if side else cut
        child[START], child[STOP], child[DEPTH] = first, last, node[DEPTH] + 1
        response = lists.response[feature, first:last]
        weights = lists.weights[feature, first:last] if len(lists.weights) else response[:0]
        describe(response, weights, child)
        _mark(keys[first:last], side, work.sides)
    order, keys = lists.order[start:stop], keys[start:stop]
    for i in range(len(keys)):
        order[i] = keys[i] & ROW_MASK


@kernel
def grow(
    lists: Lists, rules: Rules, work: Work, nodes: Matrix, stack: IntVector, budget: int
) -> None:
    """Split nodes depth first, until none is left or about `budget` rows have been divided.

    `stack` holds the number of nodes made, the number waiting, and then the places of those.
    """
    while stack[1] and budget > 0:
        node, made = nodes[stack[1 + stack[1]]], stack[0]
        children = nodes[made : made + 2]
        split(lists, work, node, children)
        search(lists, rules, work, children, int(node[FEATURE]), 0, len(lists.keys))
        stack[0], stack[1] = made + 2, stack[1] - 1
        budget -= int(node[STOP] - node[START])
        for child in range(made, made + 2):
            if nodes[child, FEATURE] >= 0:
                stack[1] += 1
                stack[1 + stack[1]] = child


@kernel
def list_levels(
    codes: ReadVector, order: IntVector, spans: IntVector, seen: IntVector, out: IntVector
) -> None:
    """List the levels in each span of `order`, sorted, and make the spans those of `out`.

    `spans` holds starts and stops in turn. `seen` has a zero for each level.
    """
    count = 0
    for k in range(0, len(spans), 2):
        first = count
        for row in order[spans[k] : spans[k + 1]]:
            level = int(codes[row])
            if seen[level] <= k:
                seen[level], out[count] = k + 1, level
                count += 1
        heap_sort(out[first:count])
        spans[k], spans[k + 1] = first, count
