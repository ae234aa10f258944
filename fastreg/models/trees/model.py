"""A model tree for a response of numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastreg.data.design import Design
from fastreg.data.rows import Rows
from fastreg.models.training import Training
from fastreg.models.trees.fit import Plan, Planted, SingleTreeFit, TreeState
from fastreg.report.document import Document
from fastreg.report.trees import importance_section
from fastreg.solvers.trees.model import fit_model_tree
from fastreg.solvers.trees.sample import TreeSample

if TYPE_CHECKING:
    import pandas as pd


class Modelling(NamedTuple):
    prunes: bool
    smooths: bool
    extrapolation: float


def plant(sample: TreeSample, plan: Plan) -> Planted:
    return Planted(*fit_model_tree(sample, plan.rules, *plan.settings))


def grow_model_tree(design: Design, rows: Rows, plan: Plan) -> TreeState:
    sample = plan.sample(design, rows)
    return TreeState.of(design, sample, plan, plant(sample, plan))


class ModelTreeFit(SingleTreeFit):
    """A tree with a linear model in each leaf, made by `model_tree`."""

    @property
    def equations(self) -> pd.DataFrame:
        """Each leaf's coefficients after any smoothing, on the columns that `lm` would have."""
        import pandas as pd

        own, features = self._planted.equations, self._state.features
        coef, positions = np.zeros((len(own.table), len(self.names))), features.positions
        coef[:, 0] = own.constants
        for slopes, feature, centre, start in zip(own.coef.T, *own.terms[:3], strict=True):
            first, n_levels = positions[feature], len(features.levels[feature])
            if n_levels:
                marks = own.terms.indicators[start : start + n_levels]
                coef[:, 0] += slopes * marks[0]
                coef[:, first : first + n_levels - 1] += np.outer(slopes, marks[1:] - marks[0])
            else:
                coef[:, 0] -= slopes * centre
                coef[:, first] = slopes
        return pd.DataFrame(coef, columns=list(self.names)).rename_axis("leaf")

    @property
    def leaves(self) -> pd.DataFrame:
        """Each leaf's rule, a summary of its responses, and the limits of its predictions."""
        lower, upper = self._planted.equations.limits.T
        return super().leaves.assign(lower=lower, upper=upper)

    def _refit(self, training: Training) -> ModelTreeFit:
        plan, training = self._plan_for(training)
        state = grow_model_tree(training.design, training.rows, plan)
        return ModelTreeFit(state, training)

    def _report(self, max_leaves: int, is_full: bool) -> Document:
        words = self._words
        sections = [self._heading("Model tree"), words.outline(max_leaves)]
        sections.append(words.equations(max_leaves, is_full))
        if is_full:
            sections.append(importance_section(self._state.features.names, self._shares))
        return Document(sections)
