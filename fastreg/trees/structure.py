"""A grown tree, and the equations in its leaves."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import NO_FLOATS, Rows
from fastreg.kernels.trees.routing import Routes, Terms
from fastreg.lazy import lazy
from fastreg.trees.features import Features, follow

NO_TERMS = Terms(np.zeros(0, np.int64), NO_FLOATS, np.zeros(0, np.int64), NO_FLOATS)


@dataclass(frozen=True, eq=False)
class Shape:
    """Arrays with a place for each node, in preorder: a node's left child is the next one."""

    right: Integers  # -1 for a leaf
    feature: Integers
    depth: Integers
    count: Integers
    weight: Floats  # this, the mean and the risk are in the units of the `TreeSample`
    mean: Floats
    risk: Floats  # the weighted sum of squares about the mean

    @property
    def leaves(self) -> Integers:
        return np.flatnonzero(self.right < 0)

    @property
    def splits(self) -> Integers:
        return np.flatnonzero(self.right >= 0)

    @property
    def parents(self) -> Integers:
        result, splits = np.full(len(self.right), -1), self.splits
        result[splits + 1] = result[self.right[splits]] = splits
        return result

    @property
    def falls(self) -> Floats:
        """How much each split lowers the risk: (ȳ₁ − ȳ₂)² w₁w₂/(w₁ + w₂), of its children."""
        result, splits = np.zeros(len(self.right)), self.splits
        left, right = splits + 1, self.right[splits]
        balance = self.weight[left] * (self.weight[right] / self.weight[splits])
        result[splits] = balance * (self.mean[left] - self.mean[right]) ** 2
        return result

    @property
    def starts(self) -> Integers:
        """The place of each node's first row, were the rows listed leaf by leaf."""
        own = np.where(self.right < 0, self.count, 0)
        return np.cumsum(own) - own

    def survivors(self, is_split: Mask) -> Mask:
        """Mark the nodes that are left if only these splits stay, as far as they can be reached."""
        starts, cut = self.starts, np.flatnonzero(~is_split & (self.right >= 0))
        ends = np.searchsorted(starts, starts[cut] + self.count[cut])
        size = len(starts) + 1
        covers = np.bincount(cut + 1, minlength=size) - np.bincount(ends, minlength=size)
        return np.cumsum(covers[:-1]) == 0

    def pruned(self, is_split: Mask) -> tuple[Shape, Mask]:
        """Keep only these splits. Also mark the nodes that are left."""
        kept, is_split = self.survivors(is_split), is_split & (self.right >= 0)
        right = np.where(is_split, (np.cumsum(kept) - 1)[self.right], -1)
        whole = replace(self, right=right, feature=np.where(is_split, self.feature, -1))
        return Shape(*(getattr(whole, field.name)[kept] for field in fields(self))), kept


@dataclass(frozen=True, eq=False)
class Tree:
    """A shape with its tests. A number goes right if it reaches the node's threshold.

    A factor's test lists the levels that went to the lighter child, so that a level that the node
    never met goes with the majority, unless the levels have an order.
    """

    shape: Shape
    thresholds: Floats  # NaN for a factor
    gaps: Floats  # from each threshold to the nearest training value
    spans: Integers  # the start and the stop in `levels`, for each node
    levels: Integers
    unit: float  # of the response

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def pruned(self, is_split: Mask) -> tuple[Tree, Mask]:
        shape, kept = self.shape.pruned(is_split)
        tests = self.thresholds[kept], self.gaps[kept], self.spans[kept]
        return Tree(shape, *tests, self.levels, self.unit), kept

    @lazy
    def routes(self) -> Routes:
        shape, splits = self.shape, self.shape.splits
        is_leaf = shape.right < 0
        numbers = np.where(is_leaf, ~(np.cumsum(is_leaf) - 1), np.cumsum(~is_leaf) - 1)
        left, right = splits + 1, shape.right[splits]
        is_factor = np.isnan(self.thresholds[splits])
        listed = np.where(is_factor, lighter_children(shape, splits), right)
        first, stop = self.spans[splits].T
        children = numbers[left + right - listed], numbers[listed]
        table = [shape.feature[splits], *children, first, stop - 1, np.frexp(stop - first - 1)[1]]
        return Routes(np.stack(table, axis=1), self.thresholds[splits], self.levels)

    @lazy
    def typical_depth(self) -> float:
        return float(self.shape.count[1:].sum() / self.shape.count[0])

    def evaluate(self, rows: Rows, features: Features, fills: Floats, own: Equations) -> Floats:
        return follow(rows, features, fills, self.routes, own.terms, own.table, self.typical_depth)

    def find_leaves(self, rows: Rows, features: Features, fills: Floats) -> Floats:
        """Return each row's leaf, counted from the left, or NaN."""
        numbers = Equations.constant(np.arange(len(self.shape.leaves), dtype=float))
        return self.evaluate(rows, features, fills, numbers)


def lighter_children(shape: Shape, splits: Integers) -> Integers:
    left, right = splits + 1, shape.right[splits]
    return np.where(shape.weight[left] < shape.weight[right], left, right)


@dataclass(frozen=True, eq=False)
class Equations:
    """For each leaf, its least and greatest prediction, its constant, and its coefficients."""

    terms: Terms
    table: Floats
    sizes: Floats  # about the greatest that each term is in the training rows

    @classmethod
    def constant(cls, values: Floats) -> Equations:
        return cls(NO_TERMS, np.stack([values, values, values], axis=1), NO_FLOATS)

    @property
    def limits(self) -> Floats:
        return self.table[:, :2]

    @property
    def constants(self) -> Floats:
        return self.table[:, 2]

    @property
    def coef(self) -> Floats:
        return self.table[:, 3:]
