"""Scores of predictions. Each takes `(actual, predicted)`, and optionally `weights=`.

A missing value raises, unless `missing="drop"` leaves its row out. A score with nothing to
measure, such as the precision of no predicted events, is NaN.

For classes, the event is True, 1 or the second level, unless `positive=` names it. `predicted`
holds classes or probabilities of the event. With `weights` as the numbers of trials, `actual` may
hold proportions.
"""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from fastreg.annotations import Missing, VectorLike
from fastreg.arguments import check_missing
from fastreg.data.factors import row_ranges
from fastreg.data.frames import Frame
from fastreg.data.levels import plain_level
from fastreg.data.limits import usable_cores
from fastreg.data.parts import Floats, Values, take
from fastreg.data.storage import BOOLEAN, NUMBER
from fastreg.data.streams import computed
from fastreg.kernels.rows.scoring_folds import count_calls, count_wins, separate
from fastreg.passes.fold_errors import Errors, errors_by_fold
from fastreg.passes.screen import complete_rows

__all__ = [
    "auc",
    "cor2",
    "log_loss",
    "mae",
    "precision",
    "r2",
    "recall",
    "rmse",
    "sensitivity",
    "specificity",
]


class ClassOptions(TypedDict, total=False):
    """The keywords of every score of classes."""

    positive: object
    weights: VectorLike | None
    missing: Missing


def rmse(
    actual: VectorLike,
    predicted: VectorLike,
    *,
    weights: VectorLike | None = None,
    missing: Missing = "raise",
) -> float:
    """The root of the mean squared error."""
    return math.sqrt(_mean_loss(np.square, actual, predicted, weights, missing))


def mae(
    actual: VectorLike,
    predicted: VectorLike,
    *,
    weights: VectorLike | None = None,
    missing: Missing = "raise",
) -> float:
    """The mean absolute error."""
    return _mean_loss(np.abs, actual, predicted, weights, missing)


def r2(
    actual: VectorLike,
    predicted: VectorLike,
    *,
    weights: VectorLike | None = None,
    missing: Missing = "raise",
) -> float:
    """One less the squared error over that of the mean of `actual`. It can be negative."""
    return float(_errors(actual, predicted, weights, missing).r2)


def cor2(
    actual: VectorLike,
    predicted: VectorLike,
    *,
    weights: VectorLike | None = None,
    missing: Missing = "raise",
) -> float:
    """The squared correlation, which caret calls R-squared. It ignores bias and scale."""
    return float(_errors(actual, predicted, weights, missing).cor2)


def precision(
    actual: VectorLike,
    predicted: VectorLike,
    *,
    threshold: float = 0.5,
    **options: Unpack[ClassOptions],
) -> float:
    """The share of the predicted events that happened. A probability above `threshold` is one."""
    return _outcomes(actual, predicted, **options).calls(threshold).precision


def recall(
    actual: VectorLike,
    predicted: VectorLike,
    *,
    threshold: float = 0.5,
    **options: Unpack[ClassOptions],
) -> float:
    """The share of the events that were predicted."""
    return _outcomes(actual, predicted, **options).calls(threshold).recall


def sensitivity(
    actual: VectorLike,
    predicted: VectorLike,
    *,
    threshold: float = 0.5,
    **options: Unpack[ClassOptions],
) -> float:
    """Another name for `recall`."""
    return recall(actual, predicted, threshold=threshold, **options)


def specificity(
    actual: VectorLike,
    predicted: VectorLike,
    *,
    threshold: float = 0.5,
    **options: Unpack[ClassOptions],
) -> float:
    """The share of the other outcomes that were not predicted to be events."""
    return _outcomes(actual, predicted, **options).calls(threshold).specificity


def auc(actual: VectorLike, predicted: VectorLike, **options: Unpack[ClassOptions]) -> float:
    """The chance that an event scores above a non-event; a tie counts half. Any scores will do."""
    return _outcomes(actual, predicted, **options).auc()


def log_loss(actual: VectorLike, predicted: VectorLike, **options: Unpack[ClassOptions]) -> float:
    """The mean negative log-likelihood; infinite if what was given no chance happened."""
    return _outcomes(actual, predicted, **options).log_loss()


class BinaryOutcomes(NamedTuple):
    """For each row, the weight of its events and of its other outcomes, and the prediction."""

    events: Floats
    others: Floats
    predicted: Floats

    @classmethod
    def of(cls, observed: Floats, predicted: Floats, weights: Floats | None) -> BinaryOutcomes:
        events, others = np.ascontiguousarray(observed), 1 - observed
        if weights is not None:
            events, others = weights * events, weights * others
        return cls(events, others, np.ascontiguousarray(predicted))

    def calls(self, threshold: float) -> Calls:
        check_threshold(threshold)
        counts = np.zeros(4)
        for start, stop in row_ranges(len(self.predicted)):  # shorter sums round less
            events, others, predicted = (column[start:stop] for column in self)
            counts += count_calls(events, others, predicted, float(threshold))
        return Calls(*counts)

    def auc(self) -> float:
        scores = np.empty(len(self.predicted))
        if (n_events := separate(*self, scores)) < 0:
            return self._weighted_auc()
        events, others = scores[:n_events], scores[n_events:]  # sorting values beats an argsort
        events.sort()
        others.sort()
        pairs = len(events) * len(others)
        lead = count_wins(events, others) - count_wins(others, events)
        return (pairs + lead) / (2 * pairs) if pairs else math.nan

    def _weighted_auc(self) -> float:
        order = np.argsort(self.predicted)
        firsts = np.flatnonzero(np.diff(self.predicted[order], prepend=-np.inf))
        events, others = (np.add.reduceat(w[order], firsts) for w in (self.events, self.others))
        pairs = events.sum() * others.sum()
        return (
            float((events * (np.cumsum(others) - others / 2)).sum() / pairs) if pairs else math.nan
        )

    def log_loss(self) -> float:
        if self.predicted.min() < 0 or self.predicted.max() > 1:
            raise ValueError("predicted must hold probabilities, from 0 to 1, for log_loss.")
        total = 0.0
        for start, stop in row_ranges(len(self.predicted)):
            events, others, predicted = (column[start:stop] for column in self)
            with np.errstate(divide="ignore"):  # what did not happen gets the logarithm of 1
                total += (events * np.log(np.maximum(predicted, events == 0))).sum()
                total += (others * np.log1p(-predicted * (others > 0))).sum()
        return float(0.0 - total / (self.events.sum() + self.others.sum()))


class Calls(NamedTuple):
    """The weight of the events, and then of the other outcomes, by what was predicted."""

    hits: float
    misses: float
    false_alarms: float
    rejections: float

    @property
    def precision(self) -> float:
        return _share(self.hits, self.false_alarms)

    @property
    def recall(self) -> float:
        return _share(self.hits, self.misses)

    @property
    def specificity(self) -> float:
        return _share(self.rejections, self.false_alarms)


def check_threshold(threshold: float) -> None:
    if not isinstance(threshold, Real) or not math.isfinite(threshold):
        raise ValueError(f"threshold must be a number, such as 0.5, not {threshold!r}.")


def _share(part: float, rest: float) -> float:
    return float(part / (part + rest)) if part + rest else math.nan


def _frame(actual: Any, predicted: Any, weights: Any) -> Frame:
    given = {} if weights is None else {"weights": computed(weights)}
    return Frame({"actual": computed(actual), "predicted": computed(predicted), **given})


def _usable(frame: Frame, missing: str, **read: Values) -> tuple[Floats, Floats, Floats | None]:
    """Return `actual`, `predicted` and any `weights` in the rows that count."""
    check_missing(missing)
    numbers = {name: read[name] if name in read else frame.numbers(name) for name in frame.names}
    keep = complete_rows(numbers, frame.n_rows, missing, 1)
    vectors = [np.asarray(take(values, 0, frame.n_rows), float) for values in numbers.values()]
    if keep is not None:
        vectors = [vector[keep] for vector in vectors]
    observed, guess, *weights = vectors
    if not (weights[0].any() if weights else len(guess)):
        raise ValueError("There is nothing to score: no row is complete and of positive weight.")
    return observed, guess, weights[0] if weights else None


def _mean_loss(loss: np.ufunc, actual: Any, predicted: Any, weights: Any, missing: str) -> float:
    """One sum, which takes a fraction of the time of all those in `Errors`."""
    observed, guess, weight = _usable(_frame(actual, predicted, weights), missing)
    total = 0.0
    with np.errstate(over="ignore"):
        for start, stop in row_ranges(len(guess)):
            errors = observed[start:stop] - guess[start:stop]
            if weight is None:
                total += loss(errors, out=errors).sum()
            else:
                own = weight[start:stop]
                total += (own * loss(np.where(own > 0, errors, 0.0))).sum()
    return float(total / (len(guess) if weight is None else weight.sum()))


def _errors(actual: Any, predicted: Any, weights: Any, missing: str) -> Errors:
    observed, guess, weight = _usable(_frame(actual, predicted, weights), missing)
    folds = np.zeros(len(guess), np.int64)
    return errors_by_fold(observed, guess, weight, folds, 1, usable_cores()).part(0)


def _outcomes(
    actual: Any,
    predicted: Any,
    *,
    positive: Any = None,
    weights: Any = None,
    missing: str = "raise",
) -> BinaryOutcomes:
    frame = _frame(actual, predicted, weights)
    is_number = {name: frame.column(name).kind in (NUMBER, BOOLEAN) for name in frame.names}
    if positive is not None or not is_number["actual"]:
        return BinaryOutcomes.of(
            *_usable(frame, missing, **_coded(frame, is_number["predicted"], positive))
        )
    observed, guess, weight = _usable(frame, missing)
    allowed = (observed == 0) | (observed == 1) if weights is None else abs(observed - 0.5) <= 0.5
    if not allowed.all():
        raise ValueError(
            f"actual holds {observed[allowed.argmin()]:g}, where 0 or 1 is needed. Name the event "
            "with positive=, or give proportions their numbers of trials as weights=."
        )
    return BinaryOutcomes.of(observed, guess, weight)


def _coded(frame: Frame, is_number: bool, positive: Any) -> dict[str, Floats]:
    """Code `actual`, and `predicted` if it holds classes, as 1 for the event and otherwise 0."""
    levels = frame.factor("actual").levels
    holds_classes = not is_number
    if is_number and not isinstance(levels[0] if levels else "", str):
        guess = take(frame.numbers("predicted"), 0, frame.n_rows)
        holds_classes = bool((np.isin(guess, np.array(levels, float)) | np.isnan(guess)).all())
    names = ("actual", "predicted")[: 1 + holds_classes]
    classes = list(dict.fromkeys(level for name in names for level in frame.factor(name).levels))
    listed = ", ".join(map(repr, classes[:5]))
    if len(classes) > 2:
        raise ValueError(f"There must be two classes, but there are {len(classes):,}: {listed}.")
    if positive is None and len(levels) < 2:
        raise ValueError(f"actual has only one class, so name the event with positive=: {listed}.")
    event = levels[1] if positive is None else plain_level(positive)
    if event not in classes and len(classes) == 2:
        raise ValueError(f"positive must be one of the classes, {listed}, not {positive!r}.")
    factors = {name: frame.factor(name) for name in names}
    return {
        name: np.array([*(level == event for level in factor.levels), np.nan])[factor.codes]
        for name, factor in factors.items()
    }
