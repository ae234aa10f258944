"""A regression tree with mean leaves."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.core.document import Document, number
from fastreg.core.fit import saved_as
from fastreg.core.records import table
from fastreg.core.refitting import check_refit_count
from fastreg.core.training import Training
from fastreg.data.design import Design
from fastreg.data.folds import Folds, read_folds
from fastreg.data.rows import Rows
from fastreg.passes.fold_moments import occupied_cells
from fastreg.progress import Progress
from fastreg.trees.pruning import Nest, PruningCurve, Validator
from fastreg.trees.report import cp_section, importance_section
from fastreg.trees.result import SingleTreeFit
from fastreg.trees.sample import TreeSample
from fastreg.trees.schema import TREE, TreeOptions, TreeState, planted_at

if TYPE_CHECKING:
    import pandas as pd

_USUAL_FOLDS = 10


def check_cp(cp: Any) -> float:
    if isinstance(cp, bool) or not isinstance(cp, Real) or not 0 <= float(cp) < np.inf:
        raise ValueError(f"cp must be a number, zero or more, such as 0.01, not {cp!r}.")
    return float(cp)


def _validate(
    design: Design, sample: TreeSample, plan: TreeOptions, nest: Nest, folds: Folds
) -> PruningCurve | None:
    """Return None if no fold has both rows to grow a tree on and rows to test it on."""
    check_refit_count(folds)
    validator = Validator(sample, plan.rules, nest)
    folds = folds.within(partial(occupied_cells, sample.rows))  # an inner fold may have no rows
    with Progress("Folds", len(folds)) as progress:
        for _, train, test in folds.splits(sample.rows.used()):
            validator.add(plan.sample(design, sample.rows.within(train)), test)
            progress.advance()
    return validator.curve() if validator.count else None


def grow_tree(design: Design, rows: Rows, plan: TreeOptions, *choices: Folds) -> TreeState:
    """Grow a tree, and choose its cp on the first of these sets of folds that can serve."""
    sample, pruning = plan.sample(design, rows), plan.settings
    nest, curve, cp = Nest.grown(sample, plan.rules, pruning.floor), None, pruning.cp
    for folds in choices:
        if curve := _validate(design, sample, plan, nest, folds):
            cp = float(nest.steps[curve.choose(pruning.rule)])
            break
    if choices and not curve:
        raise ValueError("cv has no fold with usable rows both to grow a tree and to test it.")
    plan = plan._replace(settings=replace(pruning, cp=cp, nest=nest, curve=curve))
    return TreeState.of(design, sample, plan, planted_at(nest, cp, len(sample.features)))


@saved_as("tree", TREE)
class TreeFit(SingleTreeFit):
    """A regression tree, made by `tree`."""

    _folds: Folds | None

    def __init__(
        self, state: TreeState, training: Training | None = None, folds: Folds | None = None
    ) -> None:
        super().__init__(state, training)
        self.__dict__["_folds"] = folds

    @property
    def cp(self) -> float:
        """The share of the root's squared error that each leaf has had to save."""
        return self._state.settings.cp

    @property
    def _cp_columns(self) -> dict[str, Any]:
        nest, curve = self._state.settings.nest, self._state.settings.curve
        steps, risk = nest.steps, nest.tree.shape.risk
        columns = {
            "cp": steps,
            "n_leaves": nest.over_leaves(np.ones(len(risk), np.int64), steps),
            "error": nest.over_leaves(risk, steps) / (risk[0] or 1.0),
        }
        return columns | ({"cv_error": curve.error, "cv_se": curve.se} if curve else {})

    @property
    def cp_table(self) -> pd.DataFrame:
        """The trees that pruning gives, with their squared errors as shares of the root's."""
        return table(self._cp_columns)

    def prune(self, cp: float) -> TreeFit:
        """Return the tree that this cp gives, without growing it again."""
        state, cp = self._state, check_cp(cp)
        pruning = replace(state.settings, cp=cp, rule="")
        if cp < pruning.floor:
            raise ValueError(
                f"cp must be at least {pruning.floor:g}, which the tree was grown with; "
                f"for a larger tree, fit again with cp={cp:g}."
            )
        trees = (planted_at(pruning.nest, cp, len(state.features)),)
        return TreeFit(replace(state, settings=pruning, trees=trees), self._training, self._folds)

    @property
    def _tuning_groups(self) -> Any:
        recipe = self._state.settings.recipe
        return self._folds.groups if self._folds else recipe and recipe.groups

    def _refit(self, training: Training) -> TreeFit:
        pruning, n_rows, choices = self._state.settings, training.rows.n_rows, []
        if pruning.rule:
            own = self._folds or pruning.recipe.folds(training)
            # Shuffled folds serve if the outer fold leaves none of the fit's own.
            count = min(max(len(own), 2), _USUAL_FOLDS, n_rows)
            choices = [own, read_folds(count, n_rows, seed=pruning.recipe.seed + 1)]
        plan, training = self._plan_for(training)
        state = grow_tree(training.design, training.rows, plan, *choices)
        return TreeFit(state, training, self._folds)

    def _report(self, max_leaves: int, is_full: bool) -> Document:
        pruning = self._state.settings
        chosen = f", chosen by cross-validation ({pruning.rule})" * bool(pruning.rule)
        heading = self._heading("Regression tree", f", cp = {number(self.cp, 3)}{chosen}")
        sections = [heading, self._words.outline(max_leaves)]
        if is_full:
            sections.append(cp_section(self._cp_columns, self.n_leaves))
            sections.append(importance_section(self._state.features.names, self._shares))
        return Document(sections)
