"""What all kinds of tree share."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fastreg.arguments import check_whole
from fastreg.core.document import Document, Table
from fastreg.core.fit import Fit, predict_chunks
from fastreg.core.training import Data, Options, Sample, Training, screened, with_offset
from fastreg.data.design import Design
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.data.streams import as_stream
from fastreg.exceptions import OTHER_ROWS
from fastreg.inference.estimates import from_state_field, table
from fastreg.kernels.trees.grow import Rules
from fastreg.lazy import lazy
from fastreg.passes.predict_small import FewLeaves
from fastreg.trees.features import Features
from fastreg.trees.m5 import fit_model_tree
from fastreg.trees.reading import Reading
from fastreg.trees.report import Wording, importance_section, tree_figure
from fastreg.trees.sample import TreeSample
from fastreg.trees.structure import Equations, Tree

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_BRIEF_LEAVES = 12


class Planted(NamedTuple):
    """One tree, ready to predict."""

    tree: Tree
    equations: Equations
    credit: Floats  # the sum of squares that each feature explains within the leaves


@dataclass(frozen=True)
class TreeState:
    """All that a tree knows, apart from its rows."""

    design: Design
    options: Options
    sample: Sample
    reading: Reading
    features: Features
    fills: Floats
    rules: Rules
    settings: Any  # those of its own kind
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


def _unpickled(kind: type[TreesFit], state: TreeState) -> TreesFit:
    """Copy the state: joblib maps arrays into its workers read-only, which the kernels refuse."""
    return kind(copy.deepcopy(state))


class TreesFit(Fit):
    """A fit that is made of one tree or several."""

    _state: TreeState
    _design, _options = from_state_field("design"), from_state_field("options")
    _sample = from_state_field("sample")

    def __init__(self, state: TreeState, training: Training | None = None) -> None:
        self.__dict__.update(_state=state, _training=training)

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
    def _few(self) -> list[FewLeaves]:
        return [
            FewLeaves(self._design, self._options.offset, tree.routes, own.terms, own.table)
            for tree, own, _ in self._state.trees
        ]

    def _new_rows(self, new: Any, offset: Any) -> tuple[Data, Rows]:
        reading, options = self._state.reading, self._options
        source = reading.source(self._design, new, training=False)
        data = reading.data(source, None, options.recall("offset", offset), "drop", options.threads)
        return data, data.bind()[1]

    def _plan_for(self, training: Training) -> tuple[TreeOptions, Training]:
        """Prepare a refit, so that it learns nothing from the rows that are left out."""
        reading, training = self._state.reading.learnt_from(training)
        return self._state.plan._replace(reading=reading), training

    def _first_response(self, sample: TreeSample) -> TreeSample:
        """Return the sample that the first tree was grown on."""
        return sample

    def with_data(
        self, data: Any, y: Any = None, *, weights: Any = None, offset: Any = None
    ) -> Self:
        """Return the fit with its training rows restored, after checking that they are the same.

        Pass the data, or X and y, and any weights or offset that were given as vectors.
        """
        state, options, tree = self._state, self._options, self._state.trees[0].tree

        def matches(design: Design, rows: Rows) -> bool:
            sample = self._first_response(state.plan.sample(design, rows))
            sample.read()  # so that rows with gaps are noticed
            found = sample.of_used(tree.find_leaves(rows, state.features, state.fills)).astype(int)
            shape, leaves = tree.shape, tree.shape.leaves
            if not np.array_equal(np.bincount(found), shape.count[leaves]):
                return False
            weights = sample.of_used(sample.weights) if len(sample.weights) else 1.0
            gaps = sample.of_used(sample.response) - shape.mean[leaves][found]
            risks = np.bincount(found, weights * gaps**2)
            return sample.unit == tree.unit and np.allclose(risks, shape.risk[leaves], 1e-8, 0)

        source = state.reading.source(self._design, data, y, training=True)
        vectors = options.recall("weights", weights), options.recall("offset", offset)
        opened = state.reading.data(source, *vectors, options.missing, options.threads)
        training, is_same = opened.first_pass(matches)
        if not is_same:
            raise ValueError(OTHER_ROWS)
        return type(self)(replace(state, sample=state.sample.restored(training.rows)), training)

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


class SingleTreeFit(TreesFit):
    """One tree for a response of numbers."""

    @property
    def _planted(self) -> Planted:
        return self._state.trees[0]

    @lazy
    def _words(self) -> Wording:
        return self._wording(self._planted, self._design.response)

    def _predict_rows(self, rows: Rows) -> Floats:
        return with_offset(self._evaluate(self._planted, rows), rows)

    def predict(self, new: Any, *, offset: Any = None) -> Floats:
        """Predict each row of `new`, on the scale of the formula's left side.

        A row with a missing value gets NaN, unless the fit has missing="impute". `offset` is
        needed if the fit's was a vector.
        """
        if (result := self._few[0].predict(new, offset)) is not None:
            return result
        if (stream := as_stream(new)) is not None:
            return predict_chunks(self, "predict", stream, {"offset": offset})
        data, rows = self._new_rows(new, offset)
        return screened(self._predict_rows(rows), data)

    def leaf_of(self, new: Any) -> Floats:
        """Return the number of each row's leaf, as in `leaves`; NaN where `predict` gives that."""
        state = self._state
        source = state.reading.source(self._design, new, training=False)
        data = state.reading.data(source, None, None, "drop", self._options.threads)
        leaves = self._planted.tree.find_leaves(data.bind()[1], state.features, state.fills)
        return screened(leaves, data)

    @lazy
    def fitted(self) -> Floats:
        """The fitted value of each input row, NaN where the row was dropped."""
        return self._predict_rows(self._rows_for("fitted").rows)

    @lazy
    def residuals(self) -> Floats:
        """The unweighted residual of each input row, NaN where the row was dropped."""
        rows = self._rows_for("residuals").rows
        assert rows.response is not None
        return take(rows.response, 0, rows.n_rows) - self._predict_rows(rows)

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


class Modelling(NamedTuple):
    prunes: bool
    smooths: bool
    extrapolation: float


def plant(sample: TreeSample, plan: TreeOptions) -> Planted:
    return Planted(*fit_model_tree(sample, plan.rules, *plan.settings))


def grow_model_tree(design: Design, rows: Rows, plan: TreeOptions) -> TreeState:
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
