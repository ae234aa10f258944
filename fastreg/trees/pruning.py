"""Regression trees with mean leaves: cost-complexity pruning, and its cross-validation.

The tree for a given cp minimises risk + cp · leaves · the root's risk (Breiman et al. 1984).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.trees.grow import Rules
from fastreg.kernels.trees.prune import add_losses, weakest_links
from fastreg.kernels.trees.scanning import RISK
from fastreg.trees.growing import grow, root_of
from fastreg.trees.sample import TreeSample
from fastreg.trees.structure import Shape, Tree

_DIGITS = 36  # binary; prices that agree this far are one price


def _prices(shape: Shape) -> Floats:
    """Return the price of a leaf, as a share of the root's risk, at which each split is pruned."""
    size = len(shape.right)
    prices = np.zeros(size)
    if size > 1:
        falls = shape.falls / shape.risk[0]
        weakest_links(shape.right, falls, np.ones(size), np.full((size, 2), -1), prices)
    fractions, exponents = np.frexp(prices)
    return np.ldexp(np.round(fractions * 2.0**_DIGITS), exponents - _DIGITS)


@dataclass(frozen=True, eq=False)
class Nest:
    """A tree, and the smaller ones that pruning it gives."""

    tree: Tree
    prices: Floats  # by node
    floor: float  # the cp that the tree was grown with

    @classmethod
    def grown(cls, sample: TreeSample, rules: Rules, cp: float) -> Nest:
        root = root_of(sample)
        grown = grow(sample, root, rules._replace(least_risk=min(cp, 1.0) * root[RISK]))
        prices = _prices(grown.shape)
        grown, kept = grown.pruned(prices > cp)
        return cls(grown.finished(sample), prices[kept], cp)

    def at(self, cp: float) -> Tree:
        return self.tree.pruned(self.prices > cp)[0] if cp > self.floor else self.tree

    @property
    def steps(self) -> Floats:
        """The least cp that gives each tree, from the root alone to the largest."""
        return np.append(np.unique(self.prices[self.tree.shape.splits])[::-1], self.floor)

    def over_leaves(self, values: Floats, cps: Floats) -> Floats:
        """Sum the nodes' values over the leaves of the tree that each cp gives."""
        shape, splits = self.tree.shape, self.tree.shape.splits
        splits = splits[np.argsort(self.prices[splits], kind="stable")]
        # From the largest tree upwards, so that small sums are not differences of large ones.
        rises = values[splits] - values[splits + 1] - values[shape.right[splits]]
        totals = np.cumsum(np.concatenate([values[shape.leaves].sum(axis=0)[None], rises]), axis=0)
        return totals[np.searchsorted(self.prices[splits], cps, side="right")]


class PruningCurve(NamedTuple):
    """The held-out squared error at each step, and its standard error, over the root's."""

    error: Floats
    se: Floats

    def choose(self, rule: str) -> int:
        """Return the step of least error or, for "1se", the first within one standard error."""
        best = int(self.error.argmin())
        slack = self.se[best] if rule == "1se" else 0.0
        return int((self.error <= self.error[best] + slack).argmax())


class Validator:
    """Adds up the folds' errors, as rpart does: midway between the steps, on a log scale."""

    def __init__(self, sample: TreeSample, rules: Rules, nest: Nest) -> None:
        steps, shape = nest.steps, nest.tree.shape
        self._sample, self._rules, self._floor = sample, rules, nest.floor
        self._cps = np.append(np.inf, np.sqrt(steps[:-1] * steps[1:]))
        self._variance = shape.risk[0] / shape.weight[0]
        self._sums, self._weight, self.count = np.zeros((len(steps), 2)), 0.0, 0

    def add(self, fold: TreeSample, is_tested: Mask) -> None:
        """Grow a tree on the fold, and score it on these rows, which the whole sample uses."""
        sample, root = self._sample, root_of(fold)
        # A leaf costs the same for each unit of weight as in the whole sample.
        variance = root[RISK] / _total_weight(fold) * (fold.unit / sample.unit) ** 2
        ratio = self._variance / variance if variance else 1.0
        nest = Nest.grown(fold, self._rules, self._floor * ratio)
        tree = nest.tree
        leaves = tree.find_leaves(sample.rows, sample.features, fold.fills)[is_tested]
        weights = sample.weights[is_tested] if len(sample.weights) else np.ones(len(leaves))
        nodes, losses = tree.shape.leaves[leaves.astype(int)], np.zeros((len(nest.prices), 2))
        means = tree.shape.mean * (fold.unit / sample.unit)
        add_losses(nodes, sample.response[is_tested], weights, tree.shape.parents, means, losses)
        self._sums += nest.over_leaves(losses, self._cps * ratio)
        self._weight, self.count = self._weight + weights.sum(), self.count + len(weights)

    def curve(self) -> PruningCurve:
        total, squares = self._sums.T
        spread = np.sqrt(np.maximum(squares - total**2 / self.count, 0.0))
        risk = self._variance * self._weight or 1.0
        # Rows that are held out several times are still only so many rows.
        repeats = max(self.count / self._sample.size, 1.0)
        return PruningCurve(total / risk, spread * np.sqrt(repeats) / risk)


def _total_weight(sample: TreeSample) -> float:
    return float(sample.weights.sum()) if len(sample.weights) else sample.size
