"""Trees in a file. Nodes are listed in preorder and have no links, which could be made to loop."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastreg.core import saved_parts as shared
from fastreg.core.fields import LARGEST_COUNT, Field, Json, floats, label, number
from fastreg.core.refitting import FoldRecipe
from fastreg.data.design import Design
from fastreg.data.parts import Integers
from fastreg.formula.subset import SubsetDesign
from fastreg.kernels.trees.routing import Terms
from fastreg.trees.api import CRITERIA, read_rules
from fastreg.trees.classes import ModelTreeClassifier
from fastreg.trees.features import Features
from fastreg.trees.pruning import Nest, PruningCurve
from fastreg.trees.reading import Reading
from fastreg.trees.regression import Pruning, TreeFit, planted_at
from fastreg.trees.report import GAP_SHARE, precise
from fastreg.trees.result import Modelling, ModelTreeFit, Planted, TreesFit, TreeState
from fastreg.trees.structure import Equations, Shape, Tree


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
    lines, centres, starts, sizes = np.array(described, float).reshape(-1, 4).T.copy()
    terms = Terms(lines.astype(np.int64), centres, starts.astype(np.int64), np.array(indicators))
    table = field["equations"].floats(len(tree.shape.leaves), 3 + len(sizes))
    return Planted(tree, Equations(terms, table, sizes), field["credit"].floats(len(features)))


def _write_growth(fit: TreesFit) -> Json:
    state: Any = fit._state
    rules, modes = state.rules, state.reading.modes
    names = {pair: name for name, pair in CRITERIA.items()}
    factors = [each for each in state.design.formula.variables if each in modes] if modes else []
    return shared.write_setting(state.design, state.options, state.sample) | {
        "criterion": names[rules.criterion, rules.least_share],
        "max_depth": rules.max_depth,
        "min_split": rules.min_split,
        "min_leaf": rules.min_leaf,
        "fills": floats(state.fills) if state.reading.imputes else None,
        "modes": [label(modes[variable]) for variable in factors],
    }


def _read_features(field: Field, design: Design) -> Features:
    is_plain = all(
        len(axes) == 1 and axes[0].contrasts == (axes[0].levels is not None)
        for axes in getattr(design, "axes", ())
    )
    is_right = is_plain and design.intercept and not isinstance(design, SubsetDesign)
    field.require(is_right, "an intercept and single variables, with contrasts")
    return Features.of(design)


def _read_growth(fit: Field, classes: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Return the members that every tree's state has."""
    design: Any
    design, options, sample = shared.read_setting(fit)
    features, imputes, modes = _read_features(fit["design"], design), bool(fit["fills"]), {}
    if imputes and (factors := list(getattr(design, "levels", ()))):
        labels = (item.label() for item in fit["modes"].items(len(factors)))
        modes = dict(zip(factors, labels, strict=True))
    sizes = (fit[key].whole(0, math.inf) for key in ("max_depth", "min_split", "min_leaf"))
    return {
        "design": design,
        "options": options,
        "sample": sample,
        "reading": Reading(classes, imputes, modes),
        "features": features,
        "fills": fit["fills"].floats(len(features)) if imputes else np.zeros(0),
        "rules": read_rules(fit["criterion"].text(), *sizes),
    }


def write_tree(fit: TreeFit) -> Json:
    pruning = fit._state.settings
    recipe, curve = pruning.recipe, pruning.curve
    return _write_growth(fit) | {
        "cp": number(pruning.cp),
        "least_cp": number(pruning.floor),
        "rule": pruning.rule or None,
        "folds": recipe and {"cv": recipe.cv, "groups": recipe.groups, "seed": int(recipe.seed)},
        "cv": curve and {"error": floats(curve.error), "se": floats(curve.se)},
        "nodes": _write_nodes(pruning.nest.tree),
        "prices": floats(pruning.nest.prices),
    }


def _read_recipe(field: Field) -> FoldRecipe:
    cv, groups = field["cv"], field["groups"].text() if field["groups"] else None
    folds = cv.text() if cv.is_text else cv.whole() if cv else None
    return FoldRecipe(folds, groups, field["seed"].whole(0, math.inf))


def read_tree(fit: Field) -> TreeFit:
    members, floor = _read_growth(fit), fit["least_cp"].between(0)
    tree, cp = _read_nodes(fit["nodes"], members["features"]), fit["cp"].between(floor)
    nest, curve = Nest(tree, fit["prices"].finite(len(tree.shape.right)), floor), None
    if cv := fit["cv"]:
        curve = PruningCurve(cv["error"].floats(len(nest.steps)), cv["se"].floats(len(nest.steps)))
    rule = fit["rule"].choice(("min", "1se")) if fit["rule"] else ""
    recipe = _read_recipe(fit["folds"]) if rule or fit["folds"] else None
    trees = (planted_at(nest, cp, len(members["features"])),)
    settings = Pruning(floor, cp, rule, recipe, nest, curve)
    return TreeFit(TreeState(**members, settings=settings, trees=trees))


def write_model_tree(fit: TreesFit) -> Json:
    state = fit._state
    return _write_growth(fit) | {
        "prune": state.settings.prunes,
        "smooth": state.settings.smooths,
        "extrapolation": number(state.settings.extrapolation),
        "classes": list(map(label, state.reading.classes)) or None,
        "trees": [_write_planted(planted, state.features) for planted in state.trees],
    }


def _read_model_trees(fit: Field, classes: tuple[Any, ...]) -> TreeState:
    members, count = _read_growth(fit, classes), len(classes) if len(classes) > 2 else 1
    flags = fit["prune"].flag(), fit["smooth"].flag()
    settings = Modelling(*flags, fit["extrapolation"].between(0))
    trees = tuple(_read_planted(item, members["features"]) for item in fit["trees"].items(count))
    return TreeState(**members, settings=settings, trees=trees)


def read_model_tree(fit: Field) -> ModelTreeFit:
    return ModelTreeFit(_read_model_trees(fit, ()))


def read_classifier(fit: Field) -> ModelTreeClassifier:
    return ModelTreeClassifier(_read_model_trees(fit, fit["classes"].labels(2)))
