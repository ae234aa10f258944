"""Scoring predictions, fold by fold and over all the folds together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from fastreg.core.refitting import Scoring
from fastreg.data.factors import row_ranges
from fastreg.data.parts import Array, Floats, Integers, Mask
from fastreg.data.rows import kernel_vector
from fastreg.metrics import BinaryOutcomes
from fastreg.passes.fold_errors import Errors, errors_by_fold
from fastreg.selection.held_out import HeldOut

# What a model is judged by: the first of these that it has.
LOSSES = {
    "log_loss": "Log loss",
    "error_rate": "Error rate",
    "check_loss": "Mean check loss",
    "deviance": "Mean deviance",
    "rmse": "RMSE",
}
_CLASS_SCORES = ("auc", "precision", "recall", "sensitivity", "specificity")


class Scores(NamedTuple):
    """Only the folds that have rows to be scored are listed."""

    numbers: Integers
    weights: Floats  # of each fold's held-out rows
    by_fold: dict[str, Floats]
    pooled: dict[str, float]
    predictions: Floats  # the mean, where a row is held out more than once


def error_scores(errors: Errors) -> dict[str, Floats]:
    return {"rmse": errors.rmse, "mae": errors.mae, "r2": errors.r2, "cor2": errors.cor2}


class ByFold(NamedTuple):
    """Two-class outcomes, and the fold of each."""

    folds: Integers
    outcomes: BinaryOutcomes

    @classmethod
    def joined(cls, parts: Iterable[ByFold]) -> ByFold:
        folds, outcomes = zip(*parts, strict=True)
        if len(folds) == 1:
            return cls(folds[0], outcomes[0])
        return cls(
            np.concatenate(folds), BinaryOutcomes(*map(np.concatenate, zip(*outcomes, strict=True)))
        )


class Tally(NamedTuple):
    """What the scores follow from, for every fold. All but the errors depend on the model."""

    errors: Errors
    losses: dict[str, Floats]
    classes: ByFold | None

    @classmethod
    def of(cls, parts: Iterable[HeldOut], scoring: Scoring) -> Tally:
        errors, sums, classes = [], [], []
        for first, n_folds, folds, predicted, _ in parts:
            errors.append(
                errors_by_fold(
                    scoring.observed, predicted, scoring.weights, folds, n_folds, scoring.threads
                )
            )
            if not scoring.loss_name:
                continue
            observed = kernel_vector(scoring.observed, 0, len(folds))
            used, weights = folds >= 0, None
            if scoring.weights is not None:
                weights = kernel_vector(scoring.weights, 0, len(folds))
                used &= weights > 0
            if not used.all():
                observed, predicted, folds = observed[used], predicted[used], folds[used]
                weights = None if weights is None else weights[used]
            losses = np.empty(len(folds))
            with np.errstate(all="ignore"):
                for start, stop in row_ranges(len(folds)):
                    span = slice(start, stop)
                    losses[span] = scoring.losses(observed[span], predicted[span])
                if weights is not None:
                    losses *= weights
            sums.append(np.bincount(folds, losses, n_folds))
            if scoring.classifies:
                outcomes = BinaryOutcomes.of(observed, predicted, weights)
                classes.append(ByFold(first + folds if first else folds, outcomes))
        totals: Any = {scoring.loss_name: np.concatenate(sums)} if sums else {}
        return cls(Errors.joined(errors), totals, ByFold.joined(classes) if classes else None)

    def scores(self, threshold: float, predictions: Floats) -> Scores:
        numbers = _scored_folds(self.errors.weight)
        errors = self.errors.part(numbers)
        by_fold = error_scores(errors)
        with np.errstate(invalid="ignore"):
            pooled = {name: float(value) for name, value in error_scores(errors.pooled()).items()}
        for name, sums in self.losses.items():
            by_fold[name] = sums[numbers] / errors.weight
            pooled[name] = float(sums[numbers].sum() / errors.weight.sum())
        if self.classes is not None:
            folds, outcomes = self.classes
            pooled |= zip(_CLASS_SCORES, _class_scores(outcomes, threshold), strict=True)
            each = [_class_scores(own, threshold) for own in _split(outcomes, folds)]
            by_fold |= zip(_CLASS_SCORES, np.array(each).T, strict=True)
        return Scores(numbers, errors.weight, by_fold, pooled, predictions)


def score(parts: Iterable[HeldOut], scoring: Scoring, threshold: float) -> Scores:
    if scoring.has_many_classes:
        latest = LastPrediction(scoring.classes)
        return ClassTally.of(map(latest.add, parts), scoring).scores(latest.result())
    rounds, predictions = iter(parts), MeanPrediction()
    first = next(rounds)
    if first.is_by_row and not scoring.loss_name:
        return _score_rows(first.folds, first.predicted, scoring)
    tally = Tally.of(map(predictions.add, chain([first], rounds)), scoring)
    return tally.scores(threshold, predictions.result())


def _scored_folds(weights: Floats) -> Integers:
    if not weights.any():
        raise ValueError("cv holds out no row that is complete and of positive weight.")
    return np.flatnonzero(weights)


class ClassTally(NamedTuple):
    """Each fold's weight, that of its wrong classes, and its log loss if it has probabilities."""

    sums: Floats

    @classmethod
    def of(cls, parts: Iterable[HeldOut], scoring: Scoring) -> ClassTally:
        sums = []
        for _, n_folds, folds, predicted, _ in parts:
            observed, weights = scoring.vectors(len(folds))
            used, losses = (folds >= 0) & (weights > 0), np.full(len(folds), np.nan)
            if predicted.ndim == 2:
                with np.errstate(divide="ignore"):
                    losses[used] = -np.log(predicted[used, observed[used].astype(np.int64)])
                predicted = predicted.argmax(axis=1)
            each = 1.0, (predicted != observed)[used], losses[used]
            sums.append([np.bincount(folds[used], weights[used] * own, n_folds) for own in each])
        return cls(np.concatenate(sums, axis=1))

    def merged(self, other: ClassTally) -> ClassTally:
        return ClassTally(self.sums + other.sums)

    def scores(self, predictions: Floats) -> Scores:
        weights, *totals = self.sums[:, numbers := _scored_folds(self.sums[0])]
        known = dict(zip(("error_rate", "log_loss"), totals, strict=True))
        known = {name: values for name, values in known.items() if not np.isnan(values).all()}
        by_fold = {name: values / weights for name, values in known.items()}
        pooled = {name: float(values.sum() / weights.sum()) for name, values in known.items()}
        return Scores(numbers, weights, by_fold, pooled, predictions)


class LastPrediction:
    """Each row's latest class, or its probabilities of those that are in use."""

    def __init__(self, classes: Mask | None) -> None:
        self._classes, self._latest = classes, np.zeros(0)

    def add(self, part: HeldOut) -> HeldOut:
        used, values = part.folds >= 0, part.predicted
        if not len(self._latest):
            width = () if self._classes is None else (np.count_nonzero(self._classes),)
            self._latest = np.full((len(used), *width), np.nan)
        if used.any() and values.ndim == self._latest.ndim:
            self._latest[used] = (
                values[used] if values.ndim == 1 else values[used][:, self._classes]
            )
        return part

    def result(self) -> Floats:
        return self._latest


def _score_rows(folds: Integers, predicted: Floats, scoring: Scoring) -> Scores:
    """Score folds of one row, whose only score is the size of their error."""
    observed, weights = scoring.vectors(len(folds))
    errors = errors_by_fold(observed, predicted, weights, np.minimum(folds, 0), 1)
    pooled = {name: float(values[0]) for name, values in error_scores(errors).items()}
    numbers = np.flatnonzero((folds >= 0) & (weights > 0))
    sizes, undefined = abs(observed - predicted)[numbers], np.broadcast_to(np.nan, len(numbers))
    by_fold = {"rmse": sizes, "mae": sizes, "r2": undefined, "cor2": undefined}
    return Scores(numbers, weights[numbers], by_fold, pooled, predicted)


def _class_scores(outcomes: BinaryOutcomes, threshold: float) -> tuple[float, ...]:
    calls = outcomes.calls(threshold)
    return outcomes.auc(), calls.precision, calls.recall, calls.recall, calls.specificity


def _split(outcomes: BinaryOutcomes, labels: Integers) -> Iterator[BinaryOutcomes]:
    labels = labels.astype(np.min_scalar_type(labels.max()))  # NumPy sorts short ones by radix
    order = np.argsort(labels, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        yield BinaryOutcomes(*(column[rows] for column in outcomes))


class MeanPrediction:
    """The mean of each row's predictions. A single round needs no arithmetic."""

    def __init__(self) -> None:
        self._first: tuple[Floats, Integers] | None = None
        self._sums: list[Array] = []

    def add(self, part: HeldOut) -> HeldOut:
        """Count a round, and pass it on."""
        predicted, folds = part.predicted, part.folds
        if self._first is None:
            self._first = predicted, folds
            return part
        for values, labels in [self._first] * (not self._sums) + [(predicted, folds)]:
            total, count = self._sums or (0.0, 0.0)
            self._sums = [total + np.where(labels >= 0, values, 0.0), count + (labels >= 0)]
        return part

    def result(self) -> Floats:
        assert self._first is not None
        with np.errstate(invalid="ignore"):
            return self._sums[0] / self._sums[1] if self._sums else self._first[0]
