"""Letting any algorithm compete on the same rows and folds as our fits.

An algorithm is an object with `fit` and `predict`, or a function of (X, y) whose result has
`predict`.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from fastreg.core.training import Training
from fastreg.data.frames import Frame, read_numbers, rows_of
from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Integers, Mask, take
from fastreg.data.storage import NUMBER
from fastreg.formula.expressions import columns_in
from fastreg.penalised.column_store import dense_matrix
from fastreg.selection.ground import Ground

_WHOLE = 1e-3  # shares may have been stored as float32


def is_algorithm(candidate: Any) -> bool:
    if hasattr(candidate, "fit"):
        return hasattr(candidate, "predict") and not isinstance(candidate, type)
    return callable(candidate)


def _is_scikit_learns(algorithm: Any) -> bool:
    return hasattr(algorithm, "__sklearn_tags__") and hasattr(algorithm, "get_params")


def is_classifier(algorithm: Any) -> bool:
    if _is_scikit_learns(algorithm):
        return bool(algorithm.__sklearn_tags__().estimator_type == "classifier")
    return hasattr(algorithm, "predict_proba")


def _unfitted(algorithm: Any) -> Any:
    if not _is_scikit_learns(algorithm):
        return copy.deepcopy(algorithm)
    from sklearn.base import clone

    return clone(algorithm)


def _variables(training: Training) -> list[str]:
    """Name the columns of the data that the predictors are made of."""
    if (formula := training.design.formula) is None:
        return list(training.design.terms)
    variables = *formula.variables, *formula.offsets, *formula.id_variables
    return list(dict.fromkeys(name for each in variables for name in columns_in(each.node)))


def lender_among(trainings: Mapping[Any, Training]) -> Any:
    """Return the name of the plainest fit among those that read the most variables."""

    def coverage(name: Any) -> tuple[int, int]:
        return len(_variables(trainings[name])), -sum(trainings[name].design.term_widths)

    return max(trainings, key=coverage)


def lent_columns(training: Training, algorithms: Iterable[Any]) -> list[Any]:
    """Return each algorithm's predictors: the model's columns, with any offset last.

    A pipeline gets them with their names. One that picks columns by name encodes them itself, so
    it gets the variables as they are in the data.
    """
    import pandas as pd

    matrix, frame, lent = cache(partial(_dense_columns, training)), training.data.source.frame, []
    for algorithm in algorithms:
        parts = [
            algorithm,
            *(algorithm.get_params().values() if _is_scikit_learns(algorithm) else ()),
        ]
        if frame is not None and any(map(_picks_by_name, parts)):
            lent.append(
                pd.DataFrame({name: _as_stored(frame, name) for name in _variables(training)})
            )
        elif any(hasattr(part, "steps") for part in parts):
            names = [*training.design.names[training.design.intercept :], "(offset)"]
            lent.append(pd.DataFrame(matrix(), columns=names[: matrix().shape[1]], copy=False))
        else:
            lent.append(matrix())
    return lent


def _picks_by_name(step: Any) -> bool:
    """Say whether this is a ColumnTransformer that names or selects some columns."""
    chosen = (columns for _, _, columns in getattr(step, "transformers", ()))
    return any(callable(each) or any(isinstance(c, str) for c in np.ravel(each)) for each in chosen)


def _as_stored(frame: Frame, name: str) -> Any:
    import pandas as pd

    if isinstance(frame.table, pd.DataFrame):
        labels = {str(label): label for label in frame.table.columns}
        return frame.table[labels[name]].reset_index(drop=True)
    if frame.column(name).kind == NUMBER:
        return take(frame.numbers(name), 0, frame.n_rows)
    factor = frame.factor(name)
    return pd.Categorical.from_codes(factor.codes, factor.levels)


def _dense_columns(training: Training) -> Floats:
    if training.data.absorbs or training.data.preparation.substitution is not None:
        raise ValueError(
            "The columns of a fit with absorbed effects or instruments are made from all its rows, "
            "so they cannot be lent to an estimator. Give it predictors with X=."
        )
    rows, size = training.rows, len(training.rows.slots)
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
    return X


def weights_keyword(algorithm: Any) -> str | None:
    """Return the keyword by which a function, a `fit` or a pipeline's last step takes weights."""
    if _is_scikit_learns(algorithm) and (steps := getattr(algorithm, "steps", None)):
        name, last = steps[-1]
        keyword = weights_keyword(last)
        return keyword and f"{name}__{keyword}"
    known = inspect.signature(getattr(algorithm, "fit", algorithm)).parameters
    return next((name for name in ("sample_weight", "weights") if name in known), None)


def aligned(value: Any, name: str, frame: Frame | None) -> Any:
    """Put a pandas frame or series in the order of the data's row labels, as `lm` would."""
    if frame is None or frame.index is None or not hasattr(value, "iloc"):
        return value
    import pandas as pd

    places = read_numbers(pd.Series(np.arange(len(value)), value.index), name, frame.n_rows, frame)
    return value.iloc[take(places, 0, frame.n_rows).astype(np.int64)]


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
    """An algorithm with its data. Every fit gets a copy of both, so the user's are untouched.

    `fitting` and `predicting` make those copies, and return the work that is left, to be timed.
    """

    algorithm: Any
    X: Any
    y: Floats
    weights: Floats | None
    used: Mask
    splits_shares: bool  # a classifier faces rows that have both successes and failures
    has_many_classes: bool

    @classmethod
    def of(cls, algorithm: Any, X: Any, ground: Ground) -> Estimator:
        scoring, used = ground.scoring, ground.used
        y, weights = scoring.vectors(len(used))
        splits = bool(scoring.classifies and is_classifier(algorithm) and (y[used] % 1).any())
        given = weights if splits or scoring.weights is not None else None
        return cls(algorithm, X, y, given, used, splits, scoring.has_many_classes)

    @property
    def ignores_weights(self) -> bool:
        return not (self.weights is None or self.splits_shares or weights_keyword(self.algorithm))

    def fitting(self, chosen: Mask) -> Callable[[], Any]:
        rows = np.flatnonzero(chosen & self.used)
        y, options = self.y[rows], {}
        if self.weights is not None:
            weights, keyword = self.weights[rows], weights_keyword(self.algorithm)
            if self.splits_shares:
                counts = np.column_stack([1 - y, y]).ravel() * weights.repeat(2)
                places = np.arange(len(counts)).repeat(counts > 0 if keyword else _trials(counts))
                rows, y, weights = rows[places // 2], (places % 2).astype(float), counts[places]
            options = {keyword: weights} if keyword else {}
        X = rows_of(self.X, rows)
        if not hasattr(self.algorithm, "fit"):
            return lambda: self.algorithm(X, y, **options)
        model = _unfitted(self.algorithm)

        def fit() -> Any:
            result = model.fit(X, y, **options)
            return result if hasattr(result, "predict") else model

        return fit

    def predicting(self, model: Any, chosen: Mask) -> Callable[[], Floats]:
        rows = np.flatnonzero(chosen)
        X, gives_chances = rows_of(self.X, rows), hasattr(model, "predict_proba")

        def predict() -> Floats:
            if not gives_chances or self.has_many_classes:
                return _checked(model.predict(X), len(rows))
            chances = np.asarray(model.predict_proba(X))
            if chances.ndim == 2:
                chances = (chances * getattr(model, "classes_", (0, 1))).sum(axis=1)
            return _checked(chances, len(rows))

        return predict


def _checked(predicted: Any, n_rows: int) -> Floats:
    values = np.asarray(predicted, float)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"predict must give one number for each of {n_rows:,} rows, but its result has the "
            f"shape {values.shape}. From a path, choose one fit with select() or at()."
        )
    if not np.isfinite(values).all():
        raise ValueError("Some predictions are missing or infinite, so they cannot be scored.")
    return values.ravel()
