"""What selection and validation ask of a fit. Any fit that answers can be validated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastreg.core.family import LinkedFamily
from fastreg.core.training import Training
from fastreg.data.folds import Folds, read_folds
from fastreg.data.parts import Floats, Mask, Values, take
from fastreg.data.rows import Rows
from fastreg.passes.fold_moments import occupied_cells

_FALLBACK_FOLDS = 10


class Scoring(NamedTuple):
    """How a fit's predictions are judged. A fit that has no `_scoring()` is Gaussian."""

    observed: Values  # on the scale of the predictions
    weights: Values | None
    family: LinkedFamily | None = None  # which adds a deviance, and for two classes their scores
    has_many_classes: bool = False  # observed and predicted values only number the classes

    @property
    def classifies(self) -> bool:
        return self.family is not None and self.family.is_classifier

    def vectors(self, n_rows: int) -> tuple[Floats, Floats]:
        """Return the observed values and the weights of all rows."""
        weights = np.ones(n_rows) if self.weights is None else take(self.weights, 0, n_rows)
        return np.asarray(take(self.observed, 0, n_rows), float), np.asarray(weights, float)


class Refittable(Protocol):
    def _rows_for(self, purpose: str) -> Training: ...

    def _refit(self, training: Training) -> Any:
        """Fit the same kind of model to these complete rows, choosing any penalty again."""

    def _predict_rows(self, rows: Rows) -> Floats:
        """Predict the mean response of every row, offset included."""


def scoring_of(fit: Any, training: Training) -> Scoring:
    if hasattr(fit, "_scoring"):
        return fit._scoring()
    assert training.rows.response is not None
    return Scoring(training.rows.response, training.rows.weights)


def within(training: Training, chosen: Mask) -> Training:
    """Return the same columns, on only those of the complete rows that are `chosen`."""
    return replace(training, rows=training.rows.within(chosen))


def inner_folds(folds: Folds | None, training: Training) -> Folds:
    """Return the folds that made a choice, on fewer rows; or shuffled ones if too few are left."""
    used, n_rows = partial(occupied_cells, training.rows), training.rows.n_rows
    if folds is None or folds.n_rows != n_rows:  # shuffling would undo groups or time order
        raise ValueError(
            "Validation needs the folds that tuned this fit, but those given by labels, groups or "
            "a splitter do not outlast pickling, nor any a change in the number of rows. Fit again."
        )
    if len(folds := folds.within(used)) >= 2:
        return folds
    return read_folds(min(_FALLBACK_FOLDS, n_rows), n_rows).within(used)


@dataclass(frozen=True)
class FoldRecipe:
    """A count of folds, "loo" or a column's name; None for folds that would have to be listed."""

    cv: int | str | None = None
    groups: str | None = None
    seed: int = 0

    @classmethod
    def of(cls, cv: Any, groups: Any, seed: int) -> FoldRecipe:
        if isinstance(cv, Integral | str) and isinstance(groups, str | None):
            return cls(cv if isinstance(cv, str) else int(cv), groups, seed)
        return cls(seed=seed)

    def folds(self, training: Training) -> Folds:
        """Make the folds again. Shuffled ones are no substitute for groups or for time order."""
        source = training.data.source
        if self.cv is None:
            raise ValueError(
                "Validation needs the folds that tuned this fit, but those given as a vector or a "
                "splitter do not outlast pickling or with_data(). Fit again, or give cv= and "
                "groups= as a count or a column's name."
            )
        return read_folds(self.cv, source.n_rows, source.frame, seed=self.seed, groups=self.groups)
