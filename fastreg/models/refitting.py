"""What selection and validation ask of a fit. Any fit that answers can be validated."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastreg.data.folds import Folds, read_folds
from fastreg.data.parts import Floats, Mask, Values, take
from fastreg.data.rows import Rows
from fastreg.models.training import Training
from fastreg.passes.folds import occupied_cells

_FALLBACK_FOLDS = 10


class Scoring(NamedTuple):
    """How a fit's predictions are judged. A fit that has no `_scoring()` is Gaussian."""

    observed: Values  # on the scale of the predictions
    weights: Values | None
    family: str = "gaussian"
    unit_deviance: Callable[[Floats, Floats], Floats] | None = None  # of observed and predicted

    @property
    def classifies(self) -> bool:
        return self.family.endswith("binomial")

    @property
    def has_many_classes(self) -> bool:
        """Whether observed and predicted values only number classes, and have no size."""
        return self.family == "multinomial"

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
