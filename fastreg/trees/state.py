"""What a tree knows, and the options by which it was grown."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastreg.arguments import check_choice, check_whole
from fastreg.core.fit import State
from fastreg.core.refitting import FoldRecipe
from fastreg.core.training import Options, Sample
from fastreg.data.design import Design
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.kernels.trees.grow import Rules
from fastreg.kernels.trees.scanning import ROOT_SDR, SDR, SSE
from fastreg.trees.features import Features
from fastreg.trees.pruning import Nest, PruningCurve
from fastreg.trees.reading import Reading
from fastreg.trees.sample import TreeSample
from fastreg.trees.structure import Equations, Tree


class Planted(NamedTuple):
    """One tree, ready to predict."""

    tree: Tree
    equations: Equations
    credit: Floats  # the sum of squares that each feature explains within the leaves


@dataclass(frozen=True, eq=False)
class TreeState(State):
    reading: Reading
    features: Features
    fills: Floats
    rules: Rules
    settings: Any  # a `Pruning` or a `Modelling`
    trees: tuple[Planted, ...]

    @classmethod
    def of(
        cls, design: Design, sample: TreeSample, plan: TreeOptions, *trees: Planted
    ) -> TreeState:
        options, reading, rules, settings = plan
        used, features, fills = Sample.sealed(sample.rows), sample.features, sample.fills
        return cls(design, options, used, reading, features, fills, rules, settings, trees)

    @property
    def plan(self) -> TreeOptions:
        return TreeOptions(self.options, self.reading, self.rules, self.settings)


class TreeOptions(NamedTuple):
    """How to fit a tree to any rows."""

    options: Options
    reading: Reading
    rules: Rules
    settings: Any

    def sample(self, design: Design, rows: Rows) -> TreeSample:
        return TreeSample.of(rows, Features.of(design), self.reading.imputes)


def check_count(name: str, value: Any, least: int) -> int:
    """Any larger count acts alike, and might not fit in a kernel's integers."""
    return min(check_whole(name, value, least), 2**40)


class Modelling(NamedTuple):
    prunes: bool
    smooths: bool
    extrapolation: float


@dataclass(frozen=True)
class Pruning:
    """How a tree is pruned and, once it has been grown, how else it could be."""

    floor: float
    cp: float
    rule: str = ""  # by which cross-validation chooses cp, if it does
    recipe: FoldRecipe | None = None
    nest: Nest | None = None
    curve: PruningCurve | None = None


def planted_at(nest: Nest, cp: float, width: int) -> Planted:
    tree = nest.at(cp)
    means = tree.shape.mean[tree.shape.leaves] * tree.unit
    return Planted(tree, Equations.constant(means), np.zeros(width))


# Each criterion's impurity, and the least share of a node's rows on either side of a threshold.
CRITERIA = {"sse": (SSE, 0.0), "sdr": (SDR, 0.0), "balanced": (ROOT_SDR, 0.2)}


def read_rules(criterion: str, max_depth: int | None, min_split: int, min_leaf: int) -> Rules:
    check_choice("criterion", criterion, CRITERIA)
    impurity, share = CRITERIA[criterion]
    depth = check_count("max_depth", 2**31 if max_depth is None else max_depth, 0)
    sizes = check_count("min_split", min_split, 1), check_count("min_leaf", min_leaf, 1)
    return Rules(impurity, depth, *sizes, share, 0.0, 0.0, False)
