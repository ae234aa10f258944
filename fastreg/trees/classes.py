"""Classification by model trees: one tree for each class estimates its probability."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.annotations import TableLike, Unseen
from fastreg.core.document import Document
from fastreg.core.family import family_named
from fastreg.core.fit import saved_as
from fastreg.core.refitting import Scoring
from fastreg.core.training import Data, Training, screened
from fastreg.data.design import Design
from fastreg.data.parts import Array, Floats, take
from fastreg.data.rows import Rows
from fastreg.lazy import lazy
from fastreg.progress import Progress
from fastreg.trees.reading import Classes
from fastreg.trees.report import Wording, importance_section, tree_figure
from fastreg.trees.result import TreesFit, plant
from fastreg.trees.sample import TreeSample
from fastreg.trees.schema import CLASSIFIER, TreeOptions, TreeState, check_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEAST_CHANCE = 1e-3  # shared among the classes, so that none is ever impossible


def _modelled(classes: Classes) -> range:
    """Number the classes that get a tree. Of two, the first's would only mirror the second's."""
    return range(len(classes) == 2, len(classes))


def _indicator(sample: TreeSample, number: int) -> TreeSample:
    return replace(sample, response=(sample.response * sample.unit == number) * 1.0, unit=1.0)


def _normalised(scores: list[Any]) -> Floats:
    vectors = np.clip([1 - scores[0], *scores] if len(scores) == 1 else scores, 0.0, 1.0)
    vectors += _LEAST_CHANCE / len(vectors)
    return np.ascontiguousarray((vectors / vectors.sum(axis=0)).T)


def grow_classifier(design: Design, rows: Rows, plan: TreeOptions) -> TreeState:
    if rows.offset is not None:
        raise ValueError("An offset cannot be added to classes; leave it out.")
    sample, numbers, trees = plan.sample(design, rows), _modelled(plan.reading.classes), []
    with Progress("Classes", len(numbers)) as progress:
        for number in numbers:
            trees.append(plant(_indicator(sample, number), plan))
            progress.advance()
    return TreeState.of(design, sample, plan, *trees)


@saved_as("model_tree_classifier", CLASSIFIER)
class ModelTreeClassifier(TreesFit):
    """What `model_tree` makes of a response of labels. `n_leaves` counts those of all its trees."""

    @property
    def classes(self) -> Classes:
        """The labels, in the order of `predict_proba`'s columns."""
        return self._state.reading.classes

    def _first_response(self, sample: TreeSample) -> TreeSample:
        return _indicator(sample, _modelled(self.classes)[0])

    def _probabilities(self, rows: Rows, new: Data | None = None) -> Floats:
        result = _normalised([self._evaluate(planted, rows) for planted in self._state.trees])
        return result if new is None else screened(result, new)

    def _labels(self, probabilities: Floats) -> Array:
        labels, is_missing = np.array(self.classes), np.isnan(probabilities[:, 0])
        if labels.dtype.kind == "U" or is_missing.any():
            labels = np.array([*self.classes, None], object)
        return labels[np.where(is_missing, -1, probabilities.argmax(axis=1))]

    def predict_proba(self, new: TableLike, *, unseen: Unseen = "raise") -> Floats:
        """Return each row's probability of each of the `classes`; NaN if it has a missing value."""
        if unseen == "raise" and (chances := self._few_probabilities(new)) is not None:
            return chances
        return self._on_new("predict_proba", new, {}, self._probabilities, unseen=unseen)

    def _few_probabilities(self, new: TableLike) -> Floats | None:
        scores = (few.predict(new, None) for few in self._few_by_tree)
        found = list(takewhile(lambda score: score is not None, scores))
        return _normalised(found) if len(found) == len(self._few_by_tree) else None

    def predict(self, new: TableLike, *, unseen: Unseen = "raise") -> Array:
        """Return each row's most probable class, or None if it has a missing value."""
        if unseen == "raise" and (chances := self._few_probabilities(new)) is not None:
            return self._labels(chances)
        return self._on_new(
            "predict",
            new,
            {},
            lambda *both: self._labels(self._probabilities(*both)),
            unseen=unseen,
        )

    @lazy
    def probabilities(self) -> Floats:
        """Each input row's probability of each class, NaN where the row was dropped."""
        return self._probabilities(self._rows_for("probabilities").rows)

    @lazy
    def fitted(self) -> Array:
        """The most probable class of each input row, None where the row was dropped."""
        return self._labels(self._probabilities(self._rows_for("fitted").rows))

    @lazy
    def residuals(self) -> Floats:
        """For each input row and class, 1 if the row is of that class, less the probability."""
        rows = self._rows_for("residuals").rows
        assert rows.response is not None
        observed = take(rows.response, 0, rows.n_rows)[:, None] == np.arange(len(self.classes))
        return observed - self._probabilities(rows)

    def _refit(self, training: Training) -> ModelTreeClassifier:
        plan, training = self._plan_for(training)
        state = grow_classifier(training.design, training.rows, plan)
        return ModelTreeClassifier(state, training)

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        """Return the second class's probability or, among more, the likeliest one's number."""
        chances = self._probabilities(rows)
        if len(self.classes) == 2:
            return chances[:, 1].copy()
        return np.where(np.isnan(chances[:, 0]), np.nan, chances.argmax(axis=1))

    def _scoring(self, rows: Rows) -> Scoring:
        if len(self.classes) > 2:
            return super()._scoring(rows)._replace(has_many_classes=True)
        return super()._scoring(rows)._replace(family=family_named("binomial"))

    @property
    def _wordings(self) -> list[Wording]:
        return [
            self._wording(planted, f"P({self._design.response} = {self.classes[number]})")
            for number, planted in zip(_modelled(self.classes), self._state.trees, strict=True)
        ]

    def plot(self, max_leaves: int = 8) -> Figure:
        """Draw each class's tree. Of a larger one, only the largest nodes are opened."""
        return tree_figure(self._wordings, check_count("max_leaves", max_leaves, 1))

    def _report(self, max_leaves: int, is_full: bool) -> Document:
        sections = [self._heading(f"Model trees for {len(self.classes):,} classes")]
        for words in self._wordings if is_full or len(self.classes) <= 3 else ():
            sections += [words.outline(max_leaves), words.equations(max_leaves, False)]
        if is_full:
            sections.append(importance_section(self._state.features.names, self._shares))
        return Document(sections)
