"""Cross-validation of any fit."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.annotations import FoldsLike, VectorLike
from fastreg.arguments import explains_keywords, is_whole
from fastreg.core.document import Document
from fastreg.core.fit import Fit, Printed
from fastreg.core.records import table
from fastreg.core.refitting import folds_of_data
from fastreg.data.folds import Folds
from fastreg.data.parts import Floats
from fastreg.lazy import freeze
from fastreg.metrics import check_threshold
from fastreg.selection.held_out import held_out, selection_of
from fastreg.selection.report import number_table
from fastreg.selection.scores import Scores, score
from fastreg.selection.stream_scores import stream_scores

if TYPE_CHECKING:
    import pandas as pd

_MOST_FOLDS_SHOWN = 20


@explains_keywords
def cross_validate(
    fit: Fit[Any],
    cv: FoldsLike = 10,
    *,
    seed: int = 0,
    repeats: int = 1,
    groups: VectorLike | None = None,
    threshold: float = 0.5,
) -> Validation:
    """Score a fit on rows that it has not seen. Whatever chose it is done again in each fold.

    Args:
        fit: Any fit that has its rows. Its weights also weigh the scores.
        cv: A number of shuffled folds, "loo", a fold label for each row or their column's name, a
            scikit-learn splitter, or pairs of training and test positions.
        seed: Fixes the shuffle.
        repeats: How many different shuffles to use.
        groups: Labels, or their column's name, of rows that must stay in one fold. By default,
            those that a fit was tuned with.
        threshold: The probability above which a classifier predicts the event.
    """
    check_threshold(threshold)
    check_fit(fit, "cross_validate() takes a fit")
    training = fit._rows_for("cross_validate()")
    is_streamed = training.rows.stream is not None
    training.rows.require("cross_validate()" if is_streamed else "Validating a fit", streams=True)
    if fit._refits_from_source:
        training.rows.require("Validating absorbed effects or instruments")
    scoring = fit._scoring(training.rows)._replace(threads=training.rows.threads)
    folds = folds_of_data(cv, training.data, seed, repeats, groups_for(cv, groups, [fit]))
    if not is_streamed:
        scores = score(held_out(fit, folds), scoring, threshold)
    else:
        scores = stream_scores(fit, folds, threshold)
    selection = selection_of(fit)
    repeated = [f"Each fold repeats the {selection.description}."] if selection else []
    title = f"Cross-validation, {describe(folds)}: {fit.formula}"
    return Validation((title, *repeated), folds.labels, scores)


def check_fit(fit: object, wanted: str) -> None:
    if not isinstance(fit, Fit) or type(fit)._refit is Fit._refit:
        hint = " Choose one of its fits with select()." if hasattr(fit, "select") else ""
        hint = " Choose one quantile, as in fit[0.5]." if hasattr(fit, "tau") else hint
        raise TypeError(f"{wanted}, such as lm or glm makes, not {type(fit).__name__}.{hint}")


def groups_for(cv: Any, groups: Any, fits: Iterable[Any]) -> Any:
    """Return the given groups, or for shuffled folds those that tuned the fits."""
    if groups is not None or not is_whole(cv):
        return groups
    first, *others = [each for fit in fits if (each := fit._tuning_groups) is not None] or [None]
    if not all(np.array_equal(first, other) for other in others):
        raise ValueError("The fits were tuned with different groups; pass groups= for all of them.")
    return first


def describe(folds: Folds) -> str:
    return "leaving one row out" if folds.is_loo else f"{len(folds):,} fold{'s' * (len(folds) > 1)}"


@dataclass(frozen=True, eq=False, repr=False)
class Validation(Printed):
    """The result of `cross_validate`."""

    _heading: Sequence[str]
    _labels: Sequence[Any]
    _scores: Scores

    def __getstate__(self) -> dict[str, Any]:
        """A stream's predictions are a way to read it, which would take its rows along."""
        scores: Any = self._scores
        if not isinstance(scores.predictions, np.ndarray):
            scores = scores._replace(predictions=None)
        return {**self.__dict__, "_scores": scores}

    @property
    def predictions(self) -> Floats:
        """Each input row's held-out prediction, NaN if it has none.

        Of several it is the mean, but for many classes the last.
        """
        if self._scores.predictions is None:
            raise ValueError(
                "The predictions on a stream are not pickled. Call predictions.compute() before, "
                "or cross_validate() again."
            )
        freeze(self._scores.predictions)
        return self._scores.predictions

    @property
    def scores(self) -> pd.DataFrame:
        """The scores of each fold's held-out rows."""
        return table(self._scores.by_fold).set_axis(self._scored_labels).rename_axis("fold")

    @property
    def pooled(self) -> pd.Series:
        """The scores of all the held-out predictions together."""
        import pandas as pd

        return pd.Series(self._scores.pooled, name="pooled")

    @property
    def _scored_labels(self) -> Any:
        if isinstance(self._labels, range):
            return self._scores.numbers
        return [self._labels[number] for number in self._scores.numbers.tolist()]

    def summary(self) -> Document:
        """Return the scores as a printable table."""
        scores = self._scores
        shown = self._scored_labels if len(scores.numbers) <= _MOST_FOLDS_SHOWN else []
        columns = {
            name: [*values[: len(shown)], scores.pooled[name]]
            for name, values in scores.by_fold.items()
        }
        return Document([self._heading, number_table("fold", [*shown, "pooled"], columns, 4)])

    def _brief(self) -> Document:
        return self.summary()
