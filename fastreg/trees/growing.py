"""Growing a tree on several threads: the large nodes by feature, and the rest by subtree.

A node is worked on in the same way wherever that happens, so threads do not change the tree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.trees import grow as kernels
from fastreg.kernels.trees import scanning as node_of
from fastreg.kernels.trees.grow import LEVEL_SIZE, Rules
from fastreg.kernels.trees.scanning import FEATURE, GAIN, NODE_SIZE, START, STOP, Lists, Work
from fastreg.kernels.trees.sorting import finish_keys, gather, make_keys
from fastreg.passes.threads import run_in_order
from fastreg.trees.features import pick_values
from fastreg.trees.sample import TreeSample
from fastreg.trees.structure import Shape, Tree, lighter_children

T = TypeVar("T")

_FEWEST_SHARED_VALUES = 200_000  # for which waking a thread is worth it
_VALUES_PER_CALL = 50_000_000  # between which Ctrl-C is heard
_TASKS_PER_THREAD = 3


def for_each(items: Sequence[Any], work: Callable[[Any], T], threads: int) -> list[T]:
    """Return the result for each item. A long item does not hold up the later ones."""
    results: list[Any] = [None] * len(items)
    waiting = iter(range(len(items)))

    def run(turns: Iterator[int]) -> None:
        for _, place in zip(turns, waiting, strict=False):
            results[place] = work(items[place])

    run_in_order([range(len(items))] * min(threads, len(items)), run, lambda _: None, threads)
    return results


def threads_for(sample: TreeSample) -> int:
    is_small = sample.size * len(sample.features) < _FEWEST_SHARED_VALUES / 10
    return 1 if is_small else sample.rows.threads


class Grown(NamedTuple):
    """A tree whose tests are still known by rows, since most may yet be pruned."""

    shape: Shape
    neighbours: Integers  # for each node, the rows on either side of its cut
    order: Integers  # the rows, leaf by leaf
    codes: dict[int, Floats]  # of each factor

    def pruned(self, is_split: Mask) -> tuple[Grown, Mask]:
        shape, kept = self.shape.pruned(is_split)
        return self._replace(shape=shape, neighbours=self.neighbours[kept]), kept

    def finished(self, sample: TreeSample) -> Tree:
        shape, splits = self.shape, self.shape.splits
        thresholds, gaps = np.full((2, len(shape.right)), np.nan)
        numeric = splits[~sample.features.is_factor[shape.feature[splits]]]
        wanted = self.neighbours[numeric].ravel(), shape.feature[numeric].repeat(2)
        values = pick_values(sample.rows, sample.features, sample.fills, *wanted)
        below, above = values[::2], values[1::2]
        middle = below / 2 + above / 2  # it may round to `below`, which must still go left
        thresholds[numeric] = np.where(middle > below, middle, above)
        gaps[numeric] = above / 2 - below / 2
        return Tree(shape, thresholds, gaps, *self._list_levels(sample), sample.unit)

    def _list_levels(self, sample: TreeSample) -> tuple[Integers, Integers]:
        shape, starts = self.shape, self.shape.starts
        spans, levels = np.zeros((len(starts), 2), np.int64), [np.zeros(0, np.int64)]
        for feature, codes in self.codes.items():
            splits = np.flatnonzero(shape.feature == feature)
            sides = lighter_children(shape, splits)
            if feature in sample.features.ordered:  # a level that the node lacks goes by its order
                cuts = (codes[self.neighbours[splits]].sum(axis=1).astype(np.int64) + 1) // 2
                n_levels, first = len(sample.features.levels[feature]), sum(map(len, levels))
                is_left = sides == splits + 1
                lows, highs = np.where(is_left, 0, cuts), np.where(is_left, cuts, n_levels)
                spans[splits] = first + np.stack([lows, highs], axis=1)
                levels.append(np.arange(n_levels))
                continue
            own = np.stack([starts[sides], starts[sides] + shape.count[sides]], axis=1)
            seen = np.zeros(len(sample.features.levels[feature]), np.int64)
            listed = np.empty(np.minimum(shape.count[sides], len(seen)).sum(), np.int64)
            kernels.list_levels(codes, self.order, own.ravel(), seen, listed)
            spans[splits] = own + sum(map(len, levels))
            levels.append(listed[: own.max(initial=0)])
        return spans, np.concatenate(levels)


def root_of(sample: TreeSample) -> Floats:
    root = np.zeros(NODE_SIZE)
    root[STOP] = sample.size
    kernels.describe(sample.of_used(sample.response), sample.of_used(sample.weights), root)
    return root


def grow(sample: TreeSample, root: Floats, rules: Rules) -> Grown:
    """Split greedily until `rules` stop it, and return the nodes in preorder."""
    columns = sample.read()
    codes = {int(j): columns[j].copy() for j in np.flatnonzero(sample.features.is_factor)}
    lists = _sorted_lists(sample, columns)
    table = _Grower(sample, lists, rules).grow(root.copy())
    whole = table.astype(np.int64)
    order = np.argsort(whole[:, START] << 32 | whole[:, node_of.DEPTH])
    table, whole = table[order].T.copy(), whole[order].T.copy()
    right = np.where(whole[FEATURE] < 0, -1, np.searchsorted(whole[START], whole[node_of.CUT]))
    counts = whole[node_of.DEPTH].copy(), whole[STOP] - whole[START]
    sums = (table[field].copy() for field in (node_of.WEIGHT, node_of.MEAN, node_of.RISK))
    shape = Shape(right, whole[FEATURE].copy(), *counts, *sums)
    return Grown(shape, whole[[node_of.BELOW, node_of.ABOVE]].T, lists.order, codes)


def _sorted_lists(sample: TreeSample, columns: Floats) -> Lists:
    """Sort each feature. Its column then takes the response, in that order."""
    width, size = len(columns), sample.size
    keys: Any = sample.new_vectors(width, np.int64)
    weights = sample.new_vectors(width if len(sample.weights) else 0)

    def sort(feature: int) -> None:
        values, own = columns[feature, : sample.rows.n_rows], keys[feature, :size]
        least, dropped = make_keys(values, sample.used, own)
        own.sort()
        finish_keys(values, least, dropped, own)
        gather(sample.response, own, values)
        if len(weights):
            gather(sample.weights, own, weights[feature])

    for_each(range(width), sort, threads_for(sample))
    order = sample.used.copy() if len(sample.used) else np.arange(size)
    return Lists(
        keys, columns, weights, sample.features.is_factor, sample.features.is_ordered, order
    )


class _Grower:
    def __init__(self, sample: TreeSample, lists: Lists, rules: Rules) -> None:
        self._sample, self._lists, self._rules = sample, lists, rules
        self._width, self._threads = len(lists.keys), threads_for(sample)
        self._spare: list[Work] = []

    @contextmanager
    def _work(self) -> Iterator[Work]:
        try:
            work = self._spare.pop()
        except IndexError:
            sample, n_levels = self._sample, self._sample.features.n_levels.max(initial=0)
            work = Work(
                sides=np.zeros(sample.rows.n_rows // 64 + 1, np.int64),
                keys=sample.new_vectors(1, np.int64)[0],
                response=sample.new_vectors(1)[0],
                weights=sample.new_vectors(min(len(sample.weights), 1)).ravel(),
                levels=np.empty((n_levels, LEVEL_SIZE)),
                level_order=np.empty(n_levels, np.int64),
            )
        yield work
        self._spare.append(work)

    def grow(self, root: Floats) -> Floats:
        """Return all the nodes, in no particular order."""
        tables, tops = [root[None]], []
        largest = max(root[STOP] / (_TASKS_PER_THREAD * self._threads), self._shared_rows)
        with self._work() as work:
            self._search(tables[0], -1, work.sides)
            waiting = [root]
            while waiting:
                if (node := waiting.pop())[FEATURE] < 0:
                    continue
                if self._threads == 1 or node[STOP] - node[START] <= largest:
                    tops.append(node)
                    continue
                tables.append(np.zeros((2, NODE_SIZE)))
                kernels.split(self._lists, work, node, tables[-1])
                self._search(tables[-1], int(node[FEATURE]), work.sides)
                waiting.extend(tables[-1])
        tops.sort(key=lambda node: node[START] - node[STOP])
        unfinished = subtrees = [self._plant(node) for node in tops]
        while unfinished := [(nodes, stack) for nodes, stack in unfinished if stack[1]]:
            for_each(unfinished, self._go_on, self._threads)
        for node, (nodes, stack) in zip(tops, subtrees, strict=True):
            node[:] = nodes[0]
            tables.append(nodes[1 : stack[0]])
        return np.concatenate(tables)

    @property
    def _shared_rows(self) -> float:
        return _FEWEST_SHARED_VALUES / max(self._width, 1) / 10

    def _search(self, nodes: Floats, skipped: int, sides: Integers) -> None:
        def search(part: tuple[int, int]) -> Floats:
            with self._work() as work:
                found, work = nodes.copy(), work._replace(sides=sides)
                kernels.search(self._lists, self._rules, work, found, skipped, *part)
            return found

        n_values = self._width * (nodes[-1, STOP] - nodes[0, START])
        n_parts = max(min(int(n_values / _FEWEST_SHARED_VALUES), self._width), self._threads)
        parts = list(pairwise(self._width * part // n_parts for part in range(n_parts + 1)))
        for found in for_each(parts, search, self._threads):
            is_better = found[:, GAIN] > nodes[:, GAIN]
            nodes[is_better] = found[is_better]

    def _plant(self, node: Floats) -> tuple[Floats, Integers]:
        rules = self._rules
        depth_left = min(rules.max_depth - int(node[node_of.DEPTH]), 32)
        most_leaves = min(int(node[STOP] - node[START]) // rules.min_leaf, 2**depth_left)
        nodes, stack = np.zeros((2 * most_leaves, NODE_SIZE)), np.zeros(most_leaves + 3, np.int64)
        nodes[0], stack[:2] = node, 1
        return nodes, stack

    def _go_on(self, subtree: tuple[Floats, Integers]) -> None:
        with self._work() as work:
            budget = _VALUES_PER_CALL // self._width + 1
            kernels.grow(self._lists, self._rules, work, *subtree, budget)
