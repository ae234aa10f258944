"""What a tree knows, the options by which it was grown, and how a file holds that."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fastreg.arguments import check_choice, check_whole
from fastreg.core.codecs import (
    CLASS_LABELS,
    FLAG,
    STRING,
    Codec,
    Known,
    array,
    between,
    choice,
    derived,
    each,
    finite,
    record,
    text_or,
    whole,
)
from fastreg.core.fields import LARGEST_COUNT, Field, Json, floats, label, number
from fastreg.core.fit import State
from fastreg.core.refitting import FoldRecipe
from fastreg.core.saved_parts import DESIGN, EVERY_FIT
from fastreg.core.training import Options, Sample
from fastreg.data.design import Design
from fastreg.data.levels import Level
from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import Rows
from fastreg.formula.subset import SubsetDesign
from fastreg.formula.terms import Variable
from fastreg.kernels.trees.grow import Rules
from fastreg.kernels.trees.routing import Terms
from fastreg.kernels.trees.scanning import ROOT_SDR, SDR, SSE
from fastreg.trees.features import Features
from fastreg.trees.pruning import Nest, PruningCurve
from fastreg.trees.reading import Reading
from fastreg.trees.report import GAP_SHARE, precise
from fastreg.trees.sample import TreeSample
from fastreg.trees.structure import Equations, Shape, Tree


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


def _write_nodes(tree: Tree) -> Json:
    shape, splits = tree.shape, tree.shape.splits
    is_factor = np.isnan(tree.thresholds[splits])
    thresholds, gaps = tree.thresholds[splits[~is_factor]], tree.gaps[splits[~is_factor]]
    # A gap would give away the two rows beside a threshold. It serves only to round it.
    roundings = [
        abs(float(precise(threshold, GAP_SHARE * gap)) - threshold)
        for threshold, gap in zip(thresholds.tolist(), gaps.tolist(), strict=True)
    ]
    return {
        "feature": np.where(shape.right < 0, -1, shape.feature).tolist(),
        "count": shape.count.tolist(),
        "unit": number(tree.unit),
        "weight": floats(shape.weight),
        "mean": floats(shape.mean),
        "risk": floats(shape.risk),
        "thresholds": floats(thresholds),
        "roundings": floats(roundings),
        "levels": [tree.levels[slice(*span)].tolist() for span in tree.spans[splits[is_factor]]],
    }


def _links(field: Field, feature: Integers) -> tuple[Integers, Integers]:
    """Return each node's right child and its depth."""
    right, depth = [-1] * len(feature), []
    waiting = [(-1, 0)]  # places that are still empty: any parent on the left, and the depth
    for node, is_split in enumerate((feature >= 0).tolist()):
        if not waiting:
            break
        parent, level = waiting.pop()
        depth.append(level)
        if parent >= 0:
            right[parent] = node
        if is_split:
            waiting += (node, level + 1), (-1, level + 1)
    field.require(not waiting and len(depth) == len(feature), "one whole tree, in preorder")
    return np.array(right, np.int64), np.array(depth, np.int64)


def _read_shape(field: Field, n_features: int) -> Shape:
    feature = field["feature"].wholes(-1, n_features - 1)
    right, depth = _links(field["feature"], feature)
    count, splits = field["count"].wholes(1, LARGEST_COUNT), np.flatnonzero(right >= 0)
    field["count"].require(
        len(count) == len(right)
        and (count[splits] == count[splits + 1] + count[right[splits]]).all(),
        "for each node, the sum of its children's",
    )
    weight, mean, risk = (field[key].finite(len(right)) for key in ("weight", "mean", "risk"))
    field["weight"].require((weight > 0).all(), "positive")
    field["risk"].require((risk >= 0).all(), "zero or more")
    return Shape(right, feature, depth, count, weight, mean, risk)


def _read_nodes(field: Field, features: Features) -> Tree:
    shape, n_levels = _read_shape(field, len(features)), features.n_levels
    is_factor = n_levels[shape.feature[shape.splits]] > 0
    by_number, by_level = shape.splits[~is_factor], shape.splits[is_factor]
    thresholds, gaps = np.full((2, len(shape.right)), np.nan)
    thresholds[by_number] = field["thresholds"].finite(len(by_number))
    gaps[by_number] = field["roundings"].finite(len(by_number)) * ((1 + 1e-9) / GAP_SHARE)
    spans, levels = np.zeros((len(shape.right), 2), np.int64), list[int]()
    for node, item in zip(by_level, field["levels"].items(len(by_level)), strict=True):
        item.require(len(own := item.rising(0, n_levels[shape.feature[node]] - 1)), "some levels")
        spans[node] = len(levels), len(levels) + len(own)
        levels += own.tolist()
    unit = field["unit"].between(0, np.finfo(float).max)
    return Tree(shape, thresholds, gaps, spans, np.array(levels, np.int64), unit)


def _write_planted(planted: Planted, features: Features) -> Json:
    own, n_levels, terms = planted.equations, features.n_levels, []
    for feature, centre, start, size in zip(*own.terms[:3], own.sizes, strict=True):
        marks = own.terms.indicators[start : start + n_levels[feature]]
        detail = {"centre": number(centre)} if start < 0 else {"marks": floats(marks)}
        terms.append({"feature": int(feature), "size": number(size)} | detail)
    return {
        "nodes": _write_nodes(planted.tree),
        "terms": terms,
        "equations": floats(own.table),
        "credit": floats(planted.credit),
    }


def _read_planted(field: Field, features: Features) -> Planted:
    tree, described, indicators = _read_nodes(field["nodes"], features), [], list[float]()
    for item in field["terms"]:
        feature = item["feature"].whole(0, len(features) - 1)
        size = item["size"].between(math.ulp(0.0))
        if n_levels := len(features.levels[feature]):
            described.append((feature, 0.0, len(indicators), size))
            indicators += item["marks"].finite(n_levels).tolist()
        else:
            described.append((feature, item["centre"].number(), -1, size))
    used, centres, starts, sizes = np.array(described, float).reshape(-1, 4).T.copy()
    terms = Terms(used.astype(np.int64), centres, starts.astype(np.int64), np.array(indicators))
    table = field["equations"].floats(len(tree.shape.leaves), 3 + len(sizes))
    return Planted(tree, Equations(terms, table, sizes), field["credit"].floats(len(features)))


def _is_for_trees(design: Design, _: Known) -> bool:
    is_plain = all(
        len(axes) == 1 and axes[0].contrasts == (axes[0].levels is not None)
        for axes in getattr(design, "axes", ())
    )
    return is_plain and design.intercept and not isinstance(design, SubsetDesign)


def _factors(design: Design) -> list[Variable]:
    levels = getattr(design, "levels", ())
    return [own for own in design.formula.variables if own in levels] if levels else []


def _written(state: TreeState) -> SimpleNamespace:
    """Gather what every kind of tree has in a file."""
    reading, rules = state.reading, state.rules
    names = {pair: name for name, pair in CRITERIA.items()}
    return SimpleNamespace(
        **vars(state)
        | rules._asdict()
        | {
            "criterion": names[rules.criterion, rules.least_share],
            "fills": state.fills if reading.imputes else None,
            "modes": [reading.modes[own] for own in _factors(state.design) if own in reading.modes],
            "classes": reading.classes or None,
            "planted": [(planted, state.features) for planted in state.trees],
        }
    )


def _state(
    *,
    criterion: str,
    max_depth: int,
    min_split: int,
    min_leaf: int,
    fills: Floats | None,
    modes: tuple[Level, ...],
    settings: Pruning | Modelling,
    planted: tuple[Planted, ...],
    classes: tuple[Level, ...] = (),
    **members: Any,
) -> TreeState:
    by_factor = dict(zip(_factors(members["design"]), modes, strict=False))
    return TreeState(
        **members,
        reading=Reading(classes, fills is not None, by_factor),
        fills=np.zeros(0) if fills is None else fills,
        rules=read_rules(criterion, max_depth, min_split, min_leaf),
        settings=settings,
        trees=planted,
    )


def _trees(**members: Codec) -> Codec:
    every_tree = EVERY_FIT | {
        "design": DESIGN.where(_is_for_trees, "an intercept and single variables, with contrasts"),
        "features": derived(lambda k: Features.of(k["design"])),
        "criterion": choice(CRITERIA),
        **dict.fromkeys(("max_depth", "min_split", "min_leaf"), whole(0, math.inf)),
        "fills": array("features").optional(),
        "modes": each(
            Codec(label, lambda field, _: field.label()),
            lambda k: 0 if k["fills"] is None else len(_factors(k["design"])),
        ),
    }
    return record(_state, **every_tree, **members).via(_written, lambda state, _: state)


_RECIPE = record(
    FoldRecipe, cv=text_or(whole()).optional(), groups=STRING.optional(), seed=whole(0, math.inf)
)
_PRUNING = record(
    Pruning,
    floor=between(0).at("least_cp"),
    cp=between("floor"),
    nest=record(
        Nest,
        tree=Codec(_write_nodes, lambda field, k: _read_nodes(field, k["features"])).at("nodes"),
        prices=finite(lambda k: len(k["tree"].shape.right)),
        floor=derived(lambda k: k["floor"]),
    ).inline,
    curve=record(
        PruningCurve, **dict.fromkeys(("error", "se"), array(lambda k: len(k["nest"].steps)))
    )
    .optional()
    .at("cv"),
    rule=choice(("min", "1se"))
    .optional()
    .via(lambda rule: rule or None, lambda rule, _: rule or ""),
    recipe=_RECIPE.optional().where(lambda own, k: own or not k["rule"], "an object").at("folds"),
)
TREE = _trees(
    settings=_PRUNING.inline,
    planted=derived(
        lambda k: (planted_at(k["settings"].nest, k["settings"].cp, len(k["features"])),)
    ),
)

_MODELLING = record(
    Modelling, prunes=FLAG.at("prune"), smooths=FLAG.at("smooth"), extrapolation=between(0)
).inline
_PLANTED = Codec(
    lambda pair: _write_planted(*pair), lambda own, k: _read_planted(own, k["features"])
)
MODEL_TREE = _trees(settings=_MODELLING, planted=each(_PLANTED, 1).at("trees"))
CLASSIFIER = _trees(
    settings=_MODELLING,
    classes=CLASS_LABELS,
    planted=each(_PLANTED, lambda k: len(k["classes"]) if len(k["classes"]) > 2 else 1).at("trees"),
)
