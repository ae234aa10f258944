"""Trees: the entry points."""

from __future__ import annotations

from numbers import Real
from typing import Literal, cast

from fastreg.annotations import FoldsLike, Functions, Missing, TableLike, VectorLike
from fastreg.arguments import check_choice, check_flag, explains_keywords
from fastreg.core.inputs import Inputs
from fastreg.core.refitting import FoldRecipe, folds_of_data
from fastreg.trees.classes import ModelTreeClassifier, grow_classifier
from fastreg.trees.reading import open_for_tree
from fastreg.trees.regression import TreeFit, check_cp, grow_tree
from fastreg.trees.result import ModelTreeFit, grow_model_tree
from fastreg.trees.schema import Modelling, Pruning, TreeOptions, read_rules

_USUAL_CP = 0.01


@explains_keywords
def tree(
    X: TableLike,
    y: TableLike | None = None,
    *,
    data: TableLike | None = None,
    criterion: Literal["sse", "sdr", "balanced"] = "sse",
    max_depth: int | None = 30,
    min_split: int = 20,
    min_leaf: int = 7,
    cp: float | None = None,
    cv: FoldsLike | None = None,
    rule: Literal["min", "1se"] = "min",
    seed: int = 0,
    groups: VectorLike | None = None,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    intercept: bool = True,
    missing: Missing | Literal["impute"] | None = None,
    functions: Functions | None = None,
    threads: int | None = None,
) -> TreeFit:
    """Fit a regression tree with mean leaves, as `tree(formula, data)` or `tree(X, y)`.

    Args:
        X: An R formula, or the predictors; this, `y`, `data`, `weights`, `offset`, `functions` and
            `threads` are as for `lm`.
        criterion: What a split lowers: "sse" the squared error, "sdr" the standard deviation, and
            "balanced" that one's root, with no threshold near either end of a node's rows.
        max_depth: The most tests on the way to a leaf, or None for no limit.
        min_split: The fewest rows that a node needs to be split.
        min_leaf: The fewest rows in a leaf.
        cp: The share of the root's squared error that each leaf must save: 0.01 by default. With
            `cv` it is the least that is tried, 0 by default.
        cv: Folds on which to choose cp, as for `cross_validate`, like `seed` and `groups`.
        rule: "min" takes the least held-out error, and "1se" the smallest tree within one standard
            error of it.
        intercept: Only True.
        missing: As for `lm`, or "impute" to give a missing predictor its mean or most common level,
            now and in predicting.
    """
    rules = read_rules(criterion, max_depth, min_split, min_leaf)
    check_choice("rule", rule, ("min", "1se"))
    if cv is None and (groups is not None or rule != "min"):
        raise ValueError("rule= and groups= go with cv=, such as cv=10.")
    cp = check_cp(cp) if cp is not None else _USUAL_CP if cv is None else 0.0
    inputs = Inputs.of(X, y, data, intercept, cast(Missing, missing), functions)
    source, missing, reading = open_for_tree(inputs, False)
    opened, pruning, folds = reading.data(source, weights, offset, missing, threads), None, []
    if cv is not None:
        folds = [folds_of_data(cv, opened, seed, 1, groups)]
        pruning = Pruning(cp, cp, rule, FoldRecipe.of(cv, groups, seed))
    plan = TreeOptions(opened.options, reading, rules, pruning or Pruning(cp, cp))
    training, state = opened.first_pass(lambda design, rows: grow_tree(design, rows, plan, *folds))
    return TreeFit(state, training, *folds)


@explains_keywords
def model_tree(
    X: TableLike,
    y: TableLike | None = None,
    *,
    data: TableLike | None = None,
    prune: bool = True,
    smooth: bool = True,
    min_leaf: int = 4,
    max_depth: int | None = None,
    criterion: Literal["sse", "sdr", "balanced"] = "balanced",
    extrapolation: float = 0.5,
    classify: bool = False,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    intercept: bool = True,
    missing: Missing | Literal["impute"] | None = None,
    functions: Functions | None = None,
    threads: int | None = None,
) -> ModelTreeFit | ModelTreeClassifier:
    """Fit an M5 model tree, as `model_tree(formula, data)` or `model_tree(X, y)`.

    A response of text, categories or booleans is classified, by one tree for each class.

    Args:
        X: An R formula, or the predictors. Arguments that are not listed are as for `tree`.
        prune: Whether to replace a subtree by its top node's model where that should do as well.
        smooth: Whether to blend each leaf's model with those of the nodes above it.
        criterion: "sdr" is the published rule.
        extrapolation: How far a prediction may pass the range of its leaf's training rows, as a
            multiple of that range or, if it is larger, of the response's standard deviation.
        classify: Whether a response of numbers is to be read as labels.
    """
    rules = read_rules(criterion, max_depth, 1, min_leaf)
    for name, value in ("prune", prune), ("smooth", smooth), ("classify", classify):
        check_flag(name, value)
    if not isinstance(extrapolation, Real) or not float(extrapolation) >= 0:
        raise ValueError(
            f"extrapolation must be zero or more, or infinity for no limit, not {extrapolation!r}."
        )
    wanted = bool(classify) or None
    inputs = Inputs.of(X, y, data, intercept, cast(Missing, missing), functions)
    source, missing, reading = open_for_tree(inputs, wanted)
    opened = reading.data(source, weights, offset, missing, threads)
    modelling = Modelling(bool(prune), bool(smooth), float(extrapolation))
    plan = TreeOptions(opened.options, reading, rules, modelling)
    grow = grow_classifier if reading.classes else grow_model_tree
    training, state = opened.first_pass(lambda design, rows: grow(design, rows, plan))
    return (ModelTreeClassifier if reading.classes else ModelTreeFit)(state, training)
