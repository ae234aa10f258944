"""Passes that predict each row by the models that did not see it, and that score predictions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fastreg.data.folds import Fold, Folds, Partition
from fastreg.data.parts import Floats, Integers, Values, take
from fastreg.data.rows import Piece, Rows, kernel_vector
from fastreg.kernels.rows import scoring_folds
from fastreg.kernels.rows.chunk import Scratch
from fastreg.passes.driver import (
    Cost,
    map_rows,
    row_pass,
    row_time,
)
from fastreg.passes.threads import on_threads

_ROWS_PER_SUM = 2**15  # shorter sums round less, and depend less on their first row


class Errors(NamedTuple):
    """Weighted sums over observed and predicted values. All the fields have one shape."""

    weight: Floats
    squared: Floats
    absolute: Floats
    mean_observed: Floats
    mean_predicted: Floats
    observed_sq: Floats  # these three are about the means
    predicted_sq: Floats
    product: Floats

    @classmethod
    def stacked(cls, parts: Sequence[Errors]) -> Errors:
        return cls(*np.stack(parts, axis=1))

    @classmethod
    def joined(cls, parts: Sequence[Errors]) -> Errors:
        return cls(*np.concatenate(parts, axis=1))

    def merged(self, other: Errors) -> Errors:
        """Return the sums over both sets of rows."""
        with np.errstate(invalid="ignore"):  # a prediction may be infinite
            return Errors.stacked([self, other]).pooled()

    def part(self, index: object) -> Errors:
        return Errors(*(field[index] for field in self))  # type: ignore[call-overload]

    def pooled(self) -> Errors:
        """Merge along the first axis."""
        weight = self.weight.sum(axis=0)
        heaviest = self.weight.argmax(axis=0)[None]
        means, gaps = [], []
        for mean in self.mean_observed, self.mean_predicted:
            anchor = np.take_along_axis(mean, heaviest, axis=0)[0]  # keeps a constant exact
            move = _ratio((self.weight * (mean - anchor)).sum(axis=0), weight, 0.0)
            means.append(anchor + move)
            gaps.append(mean - anchor - move)
        return Errors(
            weight,
            self.squared.sum(axis=0),
            self.absolute.sum(axis=0),
            means[0],
            means[1],
            (self.observed_sq + self.weight * gaps[0] * gaps[0]).sum(axis=0),
            (self.predicted_sq + self.weight * gaps[1] * gaps[1]).sum(axis=0),
            (self.product + self.weight * gaps[0] * gaps[1]).sum(axis=0),
        )

    @property
    def rmse(self) -> Floats:
        return np.sqrt(_ratio(self.squared, self.weight))

    @property
    def mae(self) -> Floats:
        return _ratio(self.absolute, self.weight)

    @property
    def r2(self) -> Floats:
        return 1 - _ratio(self.squared, self.observed_sq)

    @property
    def cor2(self) -> Floats:
        slopes = _ratio(self.product, self.observed_sq), _ratio(self.product, self.predicted_sq)
        return np.minimum(slopes[0] * slopes[1], 1.0)


def _ratio(top: Floats, bottom: Floats, otherwise: float = np.nan) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(bottom > 0, top / bottom, otherwise)


def _errors(
    observed: Floats, predicted: Floats, weights: Floats, folds: Integers, n_folds: int
) -> Floats:
    """Return the kernel's sums for some rows."""
    sums = np.zeros((n_folds, predicted.shape[1], scoring_folds.N_SUMS))
    scoring_folds.add_errors(observed, predicted, weights, folds, sums)
    return sums


def _pool(parts: Sequence[Floats]) -> Errors:
    """Centre the kernel's sums, and merge those of all ranges of rows."""
    sums = np.moveaxis(np.array(parts), -1, 0)
    weight, observed, predicted = sums[
        [scoring_folds.WEIGHT, scoring_folds.OBSERVED, scoring_folds.PREDICTED]
    ]
    observed_move, predicted_move = _ratio(observed, weight, 0.0), _ratio(predicted, weight, 0.0)
    with np.errstate(invalid="ignore"):  # a prediction may be infinite
        return Errors(
            weight,
            sums[scoring_folds.SQUARED],
            sums[scoring_folds.ABSOLUTE],
            sums[scoring_folds.FIRST_OBSERVED] + observed_move,
            sums[scoring_folds.FIRST_PREDICTED] + predicted_move,
            sums[scoring_folds.OBSERVED_SQ] - observed * observed_move,
            sums[scoring_folds.PREDICTED_SQ] - predicted * predicted_move,
            sums[scoring_folds.PRODUCT] - observed * predicted_move,
        ).pooled()


def errors_by_fold(
    observed: Values,
    predicted: Floats,
    weights: Values | None,
    folds: Integers,
    n_folds: int,
    threads: int = 1,
) -> Errors:
    """Score one prediction for each row. A negative fold skips its row."""
    step = max(_ROWS_PER_SUM, 16 * n_folds)

    def sums(start: int) -> Floats:
        stop = min(start + step, len(folds))
        actual, guess, weight = (
            kernel_vector(v, start, stop) for v in (observed, predicted, weights)
        )
        return _errors(actual, guess[:, None], weight, folds[start:stop], n_folds)

    return _pool(on_threads(sums, range(0, len(folds), step), threads)).part((slice(None), 0))


class Round(NamedTuple):
    """Consecutive folds that hold out different rows, so that one pass serves them all."""

    first: int  # the number of the first, among all folds
    n_folds: int
    partition: Partition
    fold_of_cell: Integers  # counted from `first`; negative if the cell is not held out

    def on(self, rows: Rows) -> Round:
        """Return the round for these rows, which may be one chunk of a stream."""
        return self._replace(partition=self.partition.on(rows.batch))

    def folds(self, rows: Rows, start: int, stop: int) -> Integers:
        """Return the fold that holds out each of these rows; negative for a row left out."""
        folds = self.partition.cells(start, stop)
        if self.partition.listed is not None:
            folds = self.fold_of_cell[folds]
        return folds if rows.keep is None else np.where(rows.keep[start:stop], folds, -1)


def rounds(folds: Folds) -> Iterator[Round]:
    first = 0
    for partition in folds.partitions:
        if partition.listed is None:
            yield Round(first, len(partition), partition, np.arange(len(partition)))
            first += len(partition)
            continue
        waiting: list[Fold] = list(partition)
        while waiting:
            fold_of_cell, count = np.full(partition.n_cells, -1), 0
            while waiting and (fold_of_cell[waiting[0].test] < 0).all():
                fold_of_cell[waiting.pop(0).test] = count
                count += 1
            yield Round(first, count, partition, fold_of_cell)
            first += count


def _predict(
    rows: Rows,
    round_: Round,
    shift: Floats,
    coef: Floats,
    use: Callable[[int, Floats, Integers], Floats | None],
) -> list[Floats | None]:
    """Call `use` with each piece's start, predictions and folds, and return its results."""
    (n_folds, n_models), round_ = coef.shape[:2], round_.on(rows)
    coef, shift = (
        np.ascontiguousarray(rows.by_slot(coef).transpose(0, 2, 1)),
        rows.shift_by_slot(shift),
    )
    results: list[Floats | None] = []

    def work(piece: Piece, scratch: Scratch) -> tuple[int, Floats | None]:
        start, stop = piece.chunk.start, piece.chunk.stop
        folds, predicted = round_.folds(rows, start, stop), np.zeros((stop - start, n_models))
        if rows.offset is not None:
            predicted += take(rows.offset, start, stop)[:, None]
        checksum = scoring_folds.predict_by_fold(
            piece.chunk, folds, shift, coef, scratch, predicted
        )
        return checksum, use(start, predicted, folds)

    cost = Cost(row_time(rows, 25 + 4 * n_models), n_folds * n_models, n_models + 1)
    map_rows(rows, cost, work, results.append)
    return results


def held_out_predictions(rows: Rows, round_: Round, shift: Floats, coef: Floats) -> Floats:
    """Predict each row by its fold's vector of `coef`, which multiplies the shifted columns.

    Rows that the round does not hold out get NaN.
    """
    result = np.empty(rows.n_rows)

    def use(start: int, predicted: Floats, folds: Integers) -> None:
        predicted[folds < 0] = np.nan
        result[start : start + len(folds)] = predicted[:, 0]

    _predict(rows, round_, shift, coef[:, None], use)
    return result


@row_pass(Errors.merged, twin="fastreg.passes.gpu.fold_passes")
def held_out_errors(rows: Rows, round_: Round, shift: Floats, coef: Floats) -> Errors:
    """Score several models in each fold, without keeping their predictions.

    `coef` is by fold, model and column, and the result by fold and model.
    """

    def use(start: int, predicted: Floats, folds: Integers) -> Floats:
        span = start, start + len(folds)
        observed, weights = kernel_vector(rows.response, *span), kernel_vector(rows.weights, *span)
        return _errors(observed, predicted, weights, folds, len(coef))

    return _pool([sums for sums in _predict(rows, round_, shift, coef, use) if sums is not None])
