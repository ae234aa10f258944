"""Cross-validation on a stream: every fold is fitted first, and one pass then scores them all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastreg.core.fit import Fit
from fastreg.core.refitting import check_refit_count
from fastreg.data.folds import Folds
from fastreg.data.rows import Rows
from fastreg.inference.scope import Scope
from fastreg.metrics import BinaryOutcomes
from fastreg.passes.driver import over_chunks
from fastreg.passes.fold_errors import Round, rounds
from fastreg.passes.fold_moments import in_cells, occupied_cells
from fastreg.progress import Progress
from fastreg.selection.held_out import Doubts, HeldOut, filled, fold_coefs, repeat, scope_around
from fastreg.selection.scores import (
    ByFold,
    ClassTally,
    LastPrediction,
    MeanPrediction,
    Scores,
    Tally,
)

_MOST_EXACT = 2**16  # distinct probabilities that are ranked one by one for the AUC
_STEPS = 256  # for each unit of the log odds, to which more are rounded


def stream_scores(fit: Fit[Any], folds: Folds, threshold: float) -> Scores:
    check_refit_count(folds)
    scope, bare = scope_around(fit), fit._without_rows()
    coefs, classes = fold_coefs(scope, folds), fit._scoring(scope.training.rows).classes
    predict = partial(_predict, _refits(scope, folds)) if coefs is None else coefs.predict

    def held_out(chunk: Rows) -> Iterator[HeldOut]:
        return (predict(chunk, round_) for round_ in rounds(folds))

    def tally(chunk: Rows) -> _Sums:
        found = Tally.of(held_out(chunk), bare._scoring(chunk))
        return _Sums(found, False).condensed(threshold)

    def tally_classes(chunk: Rows) -> ClassTally:
        return ClassTally.of(held_out(chunk), bare._scoring(chunk))

    def predictions(chunk: Rows) -> Any:
        mean = MeanPrediction() if classes is None else LastPrediction(classes)
        for part in held_out(chunk):
            mean.add(part)
        return mean.result()

    rows: Any = scope.training.rows
    if classes is not None:
        found = over_chunks(rows, tally_classes, ClassTally.merged)
        return found.scores(rows.lazily(predictions, fit._no_rows))
    sums = over_chunks(rows, tally, lambda first, second: first.merged(second).condensed(threshold))
    return sums.tally.scores(threshold, rows.lazily(predictions, fit._no_rows))


class _Refit(NamedTuple):
    fit: Any
    open_chunk: Callable[..., Any] | None  # if it has other columns than the scope


def _refits(scope: Scope, folds: Folds) -> dict[int, _Refit]:
    rows, doubts, refits, number = scope.training.rows, Doubts(scope.fit), {}, 0
    with Progress("Folds", len(folds)) as progress:
        for partition in folds.partitions:
            occupied = occupied_cells(rows, partition)
            for fold in partition:
                train, test = partition.roles(fold)
                if occupied[test].any():
                    folds.check_training(number, int(occupied[train].sum()))
                    with doubts.gathering():
                        fit = repeat(scope.in_fold(in_cells(rows, partition, train)))
                        doubts.inspect(fit)
                    own, is_alike = fit._training.rows, fit._training.data is scope.whole.data
                    refits[number] = _Refit(
                        fit._without_rows(), None if is_alike else own.complete.open_chunk
                    )
                number += 1
                progress.advance()
    doubts.warn()
    return refits


def _predict(refits: Mapping[int, _Refit], chunk: Rows, round_: Round) -> HeldOut:
    labels = round_.on(chunk).folds(chunk, 0, chunk.n_rows)
    predicted = np.full(chunk.n_rows, np.nan)
    for number in range(round_.n_folds):
        if (test := labels == number).any() and round_.first + number in refits:
            fit, open_chunk = refits[round_.first + number]
            rows = chunk if open_chunk is None else open_chunk(chunk.batch).bind(chunk.keep)[1]
            predicted = filled(predicted, test, fit._predict_rows(rows)[test])
    return HeldOut(round_.first, round_.n_folds, labels, predicted)


class _Sums(NamedTuple):
    """A tally whose size does not grow with the rows."""

    tally: Tally
    is_rounded: bool

    def merged(self, other: _Sums) -> _Sums:
        (errors, losses, classes), theirs = self.tally, other.tally
        tally = Tally(
            errors.merged(theirs.errors),
            {name: sums + theirs.losses[name] for name, sums in losses.items()},
            classes and theirs.classes and ByFold.joined([classes, theirs.classes]),
        )
        return _Sums(tally, self.is_rounded or other.is_rounded)

    def condensed(self, threshold: float) -> _Sums:
        """Add up the outcomes of equal probabilities, which are rounded if there are too many."""
        if (classes := self.tally.classes) is None:
            return self
        is_rounded = self.is_rounded or len((classes := _grouped(classes)).folds) > _MOST_EXACT
        if is_rounded:
            rounded = _rounded(classes.outcomes.predicted, threshold)
            classes = _grouped(ByFold(classes.folds, classes.outcomes._replace(predicted=rounded)))
        return _Sums(self.tally._replace(classes=classes), is_rounded)


def _rounded(probabilities: Any, threshold: float) -> Any:
    """Round the log odds to the middle of a step. One step starts at the threshold."""
    from scipy.special import expit, logit

    origin = logit(threshold) if 0 < threshold < 1 else 0.0
    steps = np.floor((logit(probabilities.clip(0, 1)) - origin) * _STEPS)
    steps = np.where(
        probabilities > threshold, steps, np.minimum(steps, -1 if threshold < 1 else steps)
    )
    return expit(origin + (steps + 0.5) / _STEPS)


def _grouped(classes: ByFold) -> ByFold:
    folds, (events, others, predicted) = classes
    order = np.lexsort((predicted, folds))
    folds, predicted = folds[order], predicted[order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (folds[1:] != folds[:-1]) | (predicted[1:] != predicted[:-1])
    groups = np.cumsum(is_first) - 1
    events, others = (np.bincount(groups, each[order]).astype(float) for each in (events, others))
    return ByFold(folds[is_first], BinaryOutcomes(events, others, predicted[is_first]))
