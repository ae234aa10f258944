"""Letting a scikit-learn estimator compete on the same rows and folds as our fits."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg.core.refitting import Scoring, check_refit_count
from fastreg.core.training import Training
from fastreg.data.folds import Folds
from fastreg.data.frames import Frame, read_factor, read_numbers
from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Integers, Mask, take
from fastreg.formula.expressions import columns_in
from fastreg.lazy import lazy
from fastreg.penalised.column_store import dense_matrix
from fastreg.selection.held_out import HeldOut, by_refitting
from fastreg.selection.splitting import count_rows, rows_of

_WHOLE = 1e-3  # shares may have been stored as float32


def is_estimator(candidate: Any) -> bool:
    needed = ("fit", "predict", "get_params")
    return not isinstance(candidate, type) and all(hasattr(candidate, name) for name in needed)


def _coverage(training: Training) -> tuple[int, int]:
    design = training.design
    formula, n_variables = design.formula, len(design.terms)
    if formula is not None:
        n_variables = len({name for each in formula.variables for name in columns_in(each.node)})
    return n_variables, -sum(design.term_widths)


def borrowed_columns(trainings: Mapping[Any, Training]) -> tuple[Any, Floats]:
    """Return the name and dense predictors of the plainest fit that reads the most variables.

    Any offset is a last column.
    """
    name = max(trainings, key=lambda name: _coverage(trainings[name]))
    rows, size = trainings[name].rows, len(trainings[name].rows.slots)
    if (needed := 24 * rows.n_rows * size) > memory_size():
        raise ValueError(
            f"An estimator needs the fit's columns as a dense array, which would take "
            f"{needed / 1e9:,.1f} GB here. Give it smaller or sparse predictors with X=."
        )
    width, kept = size - 2, slice(None) if rows.keep is None else rows.keep
    X = np.full((rows.n_rows, width + (rows.offset is not None)), np.nan)
    if not X.shape[1]:
        raise ValueError("No fit has a predictor to lend the estimators; give them some with X=.")
    X[kept, :width] = dense_matrix(rows, width)
    if rows.offset is not None:
        X[:, -1] = take(rows.offset, 0, rows.n_rows)
    return name, X


def weights_keyword(estimator: Any) -> str | None:
    """Return the keyword by which an estimator, or a pipeline's last step, takes weights."""
    if steps := getattr(estimator, "steps", None):
        name, last = steps[-1]
        keyword = weights_keyword(last)
        return keyword and f"{name}__{keyword}"
    takes_them = "sample_weight" in inspect.signature(estimator.fit).parameters
    return "sample_weight" if takes_them else None


def aligned(value: Any, name: str, frame: Frame | None) -> Any:
    """Put a pandas frame or series in the order of the data's row labels, as `lm` would."""
    if frame is None or frame.index is None or not hasattr(value, "iloc"):
        return value
    import pandas as pd

    places = read_numbers(pd.Series(np.arange(len(value)), value.index), name, frame.n_rows, frame)
    return value.iloc[take(places, 0, frame.n_rows).astype(np.int64)]


def numbered_classes(y: Any) -> Floats | None:
    """Number the classes of a response, unless it holds shares, pairs of counts or one class."""
    if np.ndim(y) > 1 and np.shape(y)[1] > 1:
        return None
    factor = read_factor(y, "y", count_rows(y), None)
    if len(factor.levels) < 2 or any(
        isinstance(each, float) and each % 1 for each in factor.levels
    ):
        return None
    return np.where(factor.codes < 0, np.nan, factor.codes)


def _trials(counts: Floats) -> Integers:
    whole = np.rint(counts)
    if abs(counts - whole).max() > _WHOLE or 8 * whole.sum() > memory_size():
        raise ValueError(
            "A classifier that takes no sample_weight needs a row for each trial, but the counts "
            "of successes and failures are not whole, or too large. Use one that does."
        )
    return whole.astype(np.int64)


@dataclass(frozen=True)
class Estimator:
    """An estimator with its predictors. It is cloned for every fit, so the user's is untouched."""

    estimator: Any
    X: Any
    scoring: Scoring
    whole: Training  # says which rows count

    @lazy
    def _splits_shares(self) -> bool:
        """Say whether a classifier faces rows that have both successes and failures."""
        from sklearn.base import is_classifier

        if not (self.scoring.classifies and is_classifier(self.estimator)):
            return False
        shares = self.scoring.vectors(self.whole.rows.n_rows)[0][self.whole.rows.used()]
        return bool((shares % 1).any())

    @property
    def ignores_weights(self) -> bool:
        is_served = weights_keyword(self.estimator) or self._splits_shares
        return self.scoring.weights is not None and not is_served

    def fitted_to(self, chosen: Mask) -> Any:
        from sklearn.base import clone

        rows = np.flatnonzero(chosen & self.whole.rows.used())
        y, weights = (each[rows] for each in self.scoring.vectors(len(chosen)))
        model, keyword = clone(self.estimator), weights_keyword(self.estimator)
        if self._splits_shares:
            counts = np.column_stack([1 - y, y]).ravel() * weights.repeat(2)
            places = np.arange(len(counts)).repeat(counts > 0 if keyword else _trials(counts))
            rows, y, weights = rows[places // 2], (places % 2).astype(float), counts[places]
        is_weighted = self.scoring.weights is not None or self._splits_shares
        options = {keyword: weights} if keyword and is_weighted else {}
        return model.fit(rows_of(self.X, rows), y, **options)

    def predict(self, model: Any, chosen: Mask) -> Floats:
        X, classes = rows_of(self.X, np.flatnonzero(chosen)), getattr(model, "classes_", None)
        gives_chances = classes is not None and hasattr(model, "predict_proba")
        if gives_chances and not self.scoring.has_many_classes:
            return (model.predict_proba(X) * classes).sum(axis=1)
        return np.ravel(model.predict(X))

    def held_out(self, folds: Folds) -> Iterator[HeldOut]:
        check_refit_count(folds)
        return by_refitting(
            None,
            self.whole,
            folds,
            lambda train, test, _: self.predict(self.fitted_to(train), test),
        )
