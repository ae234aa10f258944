"""What a fit needs in order to be validated: how it is scored, and the folds that tuned it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fastreg.annotations import FoldsLike, VectorLike
from fastreg.core.family import LinkedFamily
from fastreg.core.training import Data, Training
from fastreg.data.device import on_host
from fastreg.data.folds import Folds, read_folds, read_stream_folds
from fastreg.data.frames import Frame
from fastreg.data.parts import Floats, Mask, Values, take
from fastreg.passes.fold_moments import occupied_cells

_FALLBACK_FOLDS = 10


class Scoring(NamedTuple):
    """How a fit's predictions are judged."""

    observed: Values  # on the scale of the predictions
    weights: Values | None
    family: LinkedFamily | None = None  # which adds a deviance, and for two classes their scores
    has_many_classes: bool = False  # observed values only number the classes
    classes: Mask | None = None  # if a prediction is a probability for each number: those in use
    tau: float | None = None  # the quantile, whose check loss takes the place of a deviance
    threads: int = 1

    @property
    def loss_name(self) -> str:
        """The name of any loss besides the sizes of the errors."""
        return "check_loss" if self.tau else "deviance" if self.family else ""

    def losses(self, observed: Floats, predicted: Floats) -> Floats:
        if self.family is not None:  # another kind of model may predict outside the range
            losses = self.family.unit_deviance(observed, predicted)
            return np.where(self.family.forbids(predicted), np.nan, losses)
        return (observed - predicted) * (self.tau - (observed < predicted).astype(float))

    @property
    def classifies(self) -> bool:
        return self.family is not None and self.family.is_classifier

    def vectors(self, n_rows: int) -> tuple[Floats, Floats]:
        """Return the observed values and the weights of all rows."""
        weights = np.ones(n_rows) if self.weights is None else take(self.weights, 0, n_rows)
        return np.asarray(take(self.observed, 0, n_rows), float), np.asarray(weights, float)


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


def folds_for(
    cv: Any,
    n_rows: int,
    frame: Frame | None,
    get_response: Callable[[], Any],
    seed: int,
    repeats: int,
    groups: Any,
) -> Folds:
    """Read folds for rows in memory. Only a splitter needs the response, as `Values`."""
    response = None
    if hasattr(cv, "split") and not isinstance(cv, str) and n_rows:  # NaN is no stratum
        response = np.nan_to_num(on_host(take(get_response(), 0, n_rows)).astype(float))
    return read_folds(
        cv, n_rows, frame, seed=seed, repeats=repeats, groups=groups, response=response
    )


_MOST_REFITS = 20_000


def check_refit_count(folds: Folds) -> None:
    if len(folds) > _MOST_REFITS:
        raise ValueError(
            f"cv asks for {len(folds):,} fits, and the limit is {_MOST_REFITS:,}: only plain least "
            "squares can leave one row out without refitting. Use fewer folds, such as cv=10."
        )


def folds_of_data(
    cv: FoldsLike, data: Data, seed: int, repeats: int, groups: VectorLike | None
) -> Folds:
    """Read the folds of a model's data, wherever it is."""
    if data.stream is not None:
        return read_stream_folds(cv, data.stream, seed=seed, repeats=repeats, groups=groups)
    source = data.source
    return folds_for(
        cv, source.n_rows, source.frame, lambda: data.bind()[1].response, seed, repeats, groups
    )
