"""What all kinds of tree share."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.annotations import TableLike
from fastreg.core.document import Document, Table
from fastreg.core.fit import Fit, SingleFit, saved_as
from fastreg.core.records import table
from fastreg.core.training import Data, Sample, Training, screened, with_offset
from fastreg.data.design import Design
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.lazy import lazy
from fastreg.passes.predict_small import FewLeaves
from fastreg.trees.m5 import fit_model_tree
from fastreg.trees.reading import TREES
from fastreg.trees.report import Wording, importance_section, tree_figure
from fastreg.trees.sample import TreeSample
from fastreg.trees.schema import MODEL_TREE, Planted, TreeOptions, TreeState, check_count

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_BRIEF_LEAVES = 12


def _unpickled(kind: type[TreesFit], state: TreeState) -> TreesFit:
    """Copy the state: joblib maps arrays into its workers read-only, which the kernels refuse."""
    return kind(copy.deepcopy(state))


class TreesFit(Fit[TreeState]):
    """A fit that is made of one tree or several."""

    _supports = TREES

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (type(self), self._state)

    @property
    def nobs(self) -> int:
        """The number of rows used: complete, and of positive weight."""
        return int(self._state.trees[0].tree.shape.count[0])

    @property
    def n_leaves(self) -> int:
        """The number of leaves."""
        return sum(len(planted.equations.table) for planted in self._state.trees)

    @property
    def depth(self) -> int:
        """The greatest number of tests on the way to a leaf."""
        return max(int(planted.tree.shape.depth.max()) for planted in self._state.trees)

    @property
    def importance(self) -> pd.Series:
        """Each predictor's share of the sum of squares that the splits and equations explain."""
        import pandas as pd

        return pd.Series(self._shares, list(self._state.features.names), name="importance")

    @lazy
    def _shares(self) -> Floats:
        credit = np.zeros(len(self._state.features))
        for tree, _, within_leaves in self._state.trees:
            shape, splits = tree.shape, tree.shape.splits
            credit += np.bincount(shape.feature[splits], shape.falls[splits], len(credit))
            credit += within_leaves
        return credit / (credit.sum() or 1.0)

    def _evaluate(self, planted: Planted, rows: Rows) -> Floats:
        state = self._state
        return planted.tree.evaluate(rows, state.features, state.fills, planted.equations)

    @lazy
    def _few_by_tree(self) -> list[FewLeaves]:
        return [
            FewLeaves(self._design, self._options.offset, tree.routes, own.terms, own.table)
            for tree, own, _ in self._state.trees
        ]

    def _plan_for(self, training: Training) -> tuple[TreeOptions, Training]:
        """Prepare a refit, so that it learns nothing from the rows that are left out."""
        reading, training = self._state.reading.learnt_from(training)
        return self._state.plan._replace(reading=reading), training

    def _first_response(self, sample: TreeSample) -> TreeSample:
        """Return the sample that the first tree was grown on."""
        return sample

    def _heading(self, kind: str, note: str = "") -> list[str | Table]:
        dropped = f" ({self.n_dropped:,} more dropped for missing values)" * (self.n_dropped > 0)
        leaves = f"{self.n_leaves:,} {'leaf' if self.n_leaves == 1 else 'leaves'}"
        return [f"{kind}: {self.formula}", f"{self.nobs:,} rows{dropped}, {leaves}{note}"]

    def _wording(self, planted: Planted, response: str) -> Wording:
        return Wording(
            planted.tree, planted.equations, self._state.features, self._shares, response
        )

    def _report(self, max_leaves: int, is_full: bool) -> Document:
        raise NotImplementedError

    def summary(self, max_leaves: int = 60) -> Document:
        """Return the rules, the leaves and the predictors' importance, to print or to show.

        Of a larger tree, only the largest nodes are opened, until there are `max_leaves` ends.
        """
        return self._report(check_count("max_leaves", max_leaves, 1), True)

    def _brief(self) -> Document:
        return self._report(_BRIEF_LEAVES, False)

    def _new_data(self, new: TableLike, offset: Any = None, weights: Any = None) -> Data:
        reading, options = self._state.reading, self._options
        source = reading.source(self._design, new, training=False)
        return reading.data(source, None, options.recall("offset", offset), "drop", options.threads)

    def _training_data(self, data: TableLike, y: Any, weights: Any, offset: Any) -> Data:
        reading, options = self._state.reading, self._options
        source = reading.source(self._design, data, y, training=True)
        return reading.data(source, weights, offset, options.missing, options.threads)

    def _sample_of(self, rows: Rows) -> Sample:
        return self._state.sample.restored(rows)

    def _matches(self, training: Training) -> bool:
        """Compare the counts and the squared errors in the first tree's leaves."""
        state, rows, tree = self._state, training.rows, self._state.trees[0].tree
        sample = self._first_response(state.plan.sample(training.design, rows))
        sample.read()  # so that rows with gaps are noticed
        found = sample.of_used(tree.find_leaves(rows, state.features, state.fills)).astype(int)
        shape, leaves = tree.shape, tree.shape.leaves
        if not np.array_equal(np.bincount(found), shape.count[leaves]):
            return False
        weights = sample.of_used(sample.weights) if len(sample.weights) else 1.0
        gaps = sample.of_used(sample.response) - shape.mean[leaves][found]
        risks = np.bincount(found, weights * gaps**2)
        return sample.unit == tree.unit and np.allclose(risks, shape.risk[leaves], 1e-8, 0)


class SingleTreeFit(TreesFit, SingleFit[TreeState]):
    """One tree for a response of numbers."""

    @property
    def _planted(self) -> Planted:
        return self._state.trees[0]

    @lazy
    def _words(self) -> Wording:
        return self._wording(self._planted, self._design.response)

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        return with_offset(self._evaluate(self._planted, rows), rows, new)

    def leaf_of(self, new: TableLike) -> Floats:
        """Return the number of each row's leaf, as in `leaves`; NaN where `predict` gives that."""
        self._supports.check(new)
        state = self._state
        source = state.reading.source(self._design, new, training=False)
        data = state.reading.data(source, None, None, "drop", self._options.threads)
        leaves = self._planted.tree.find_leaves(data.bind()[1], state.features, state.fills)
        return screened(leaves, data)

    @property
    def leaves(self) -> pd.DataFrame:
        """Each leaf's rule, and the number, mean and standard deviation of its responses."""
        tree = self._planted.tree
        shape, leaves = tree.shape, tree.shape.leaves
        columns = {
            "rule": self._words.leaf_rules(),
            "rows": shape.count[leaves],
            "mean": shape.mean[leaves] * tree.unit,
            "sd": np.sqrt(shape.risk[leaves] / shape.weight[leaves]) * tree.unit,
        }
        return table(columns).rename_axis("leaf")

    def plot(self, max_leaves: int = 12) -> Figure:
        """Draw the tree. Of a larger one, only the largest nodes are opened."""
        return tree_figure([self._words], check_count("max_leaves", max_leaves, 1))

    @lazy
    def _few(self) -> FewLeaves:
        return self._few_by_tree[0]


def plant(sample: TreeSample, plan: TreeOptions) -> Planted:
    return Planted(*fit_model_tree(sample, plan.rules, *plan.settings))


def grow_model_tree(design: Design, rows: Rows, plan: TreeOptions) -> TreeState:
    sample = plan.sample(design, rows)
    return TreeState.of(design, sample, plan, plant(sample, plan))


@saved_as("model_tree", MODEL_TREE)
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
