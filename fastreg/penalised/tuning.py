"""Cross-validation along a path: its folds, how held-out rows are scored, and the curve."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.folds import Folds, Split
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.rows import NO_FLOATS, Piece, Rows
from fastreg.metrics import BinaryOutcomes
from fastreg.passes.blas import matmul
from fastreg.passes.driver import row_pass
from fastreg.passes.fold_moments import in_cells, occupied_cells
from fastreg.passes.rowwise import evaluate_pieces
from fastreg.penalised.losses import PathLoss
from fastreg.penalised.penalty import Score, by_class

FEWEST_FOLD_ROWS = 3  # on average; with fewer, a standard error comes from rows rather than folds
MOST_FOLDS = 20_000  # that each need a path
_MOST_RANKED = 2**26  # rows times λ, of which a fold's share is kept for the AUC

# A fold's mean held-out loss by λ, the total weight of those rows, and its KKT violations by λ.
FoldLoss = tuple[Floats, float, Floats]


def split_losses(losses: Floats, weights: Floats, violations: Floats) -> list[FoldLoss]:
    """Count each group of rows, a column of `losses`, as a fold."""
    return [(*pair, violations) for pair in zip(losses.T, weights, strict=True)]


def check_fold_count(n_folds: int) -> None:
    if n_folds > MOST_FOLDS:
        raise ValueError(
            f"cv asks for {n_folds:,} folds, each of which needs a path of its own; the limit is "
            f"{MOST_FOLDS:,}. Use fewer, such as cv=10."
        )


def splits_of(rows: Rows, folds: Folds) -> Iterator[Split]:
    """Give the folds that hold out some rows. A stream's have choices in the place of masks."""
    if rows.stream is None:
        yield from folds.splits(rows.used())
        return
    number = 0
    for partition in folds.partitions:
        occupied = occupied_cells(rows, partition)
        for train, test in map(partition.roles, partition):
            if occupied[test].any():
                folds.check_training(number, int(occupied[train].sum()))
                yield Split(number, *(in_cells(rows, partition, own) for own in (train, test)))
            number += 1


def mask_in(rows: Rows, chosen: Any) -> Mask:
    """Return a split's mask, for rows in memory or for one chunk of a stream."""
    return chosen if isinstance(chosen, np.ndarray) else chosen.of(rows.batch)


class Tally(NamedTuple):
    """What is kept of some held-out rows, under m fits."""

    values: Floats  # (m, groups of rows): mean losses, or for the AUC each row's predictor
    weights: Floats
    y: Floats  # only for the AUC


@dataclass(frozen=True)
class Judge:
    """Scores held-out rows. Less is better, so the AUC is negated."""

    loss: PathLoss
    score: Score
    by_row: bool  # each row counts as a fold

    @classmethod
    def of(cls, loss: PathLoss, score: Score, folds: Folds | None) -> Judge:
        return cls(loss, score, folds is not None and folds.are_small(FEWEST_FOLD_ROWS))

    def tally(self, eta: Floats, y: Floats, weights: Floats) -> Tally:
        """`eta` is (fits × classes, rows), with any offset."""
        if self.score == "auc":
            return Tally(eta, weights, y)
        with np.errstate(all="ignore"):
            losses = self.loss.held_out(self.score, eta, y)
            if self.by_row or not len(y):
                return Tally(losses, weights, NO_FLOATS)
            total = weights.sum(keepdims=True)
            return Tally(matmul(losses, weights[:, None] / total), total, NO_FLOATS)

    def losses(self, tallies: Sequence[Tally]) -> tuple[Floats, Floats]:
        """Return the losses of one fold or of each of its rows, (m, groups), and their weights."""
        values, weights, y = (
            tallies[0] if len(tallies) == 1 else map(np.hstack, zip(*tallies, strict=True))
        )
        total = weights.sum(keepdims=True)
        if self.score != "auc":
            return (
                (values, weights)
                if self.by_row
                else (matmul(values, weights[:, None] / total), total)
            )
        areas = np.array([[BinaryOutcomes.of(y, eta, weights).auc()] for eta in values])
        if np.isnan(areas).any():
            raise ValueError(
                'score="auc" needs both outcomes among the held-out rows of every fold. Use fewer '
                "folds, or stratified ones."
            )
        return -areas, total

    def of_rows(self, rows: Rows, test: Any, coefs: Floats, violations: Floats) -> list[FoldLoss]:
        """Score a path's coefficients on the rows marked by `test`."""
        count = self.loss.n_predictors
        step = len(coefs) if self.score != "auc" else max(_MOST_RANKED // rows.n_rows, 1)
        parts = [
            self.losses(_tallies(rows, self, test, by_class(coefs[k : k + step], count)))
            for k in range(0, len(coefs), step)
        ]
        return split_losses(np.vstack([losses for losses, _ in parts]), parts[0][1], violations)


@row_pass(add)
def _tallies(rows: Rows, judge: Judge, test: Any, directions: Floats) -> list[Tally]:
    marked, tallies = mask_in(rows, test), list[Tally]()

    def use(piece: Piece, predictors: Floats) -> Tally:
        span = piece.chunk.start, piece.chunk.stop
        chosen = np.flatnonzero(marked[slice(*span)] & rows.used(*span))
        y, offset, weights = (
            np.full(len(chosen), default) if v is None else take(v, *span)[chosen].astype(float)
            for v, default in ((rows.response, 0.0), (rows.offset, 0.0), (rows.weights, 1.0))
        )
        return judge.tally(predictors[:, chosen] + offset, y, weights)

    evaluate_pieces(rows, np.zeros(len(rows.slots)), directions, None, use, tallies.append)
    return tallies


class CvCurve(NamedTuple):
    """Held-out loss by λ."""

    mean: Floats
    se: Floats
    violations: Floats  # the worst of any fold

    @classmethod
    def of(cls, folds: Sequence[FoldLoss]) -> CvCurve:
        if not folds:
            raise ValueError("cv holds out no row that is complete and has positive weight.")
        losses, weights, violations = map(np.array, zip(*folds, strict=True))
        losses[np.isinf(losses)] = np.nan  # as where a link gives a held-out row no valid mean
        mean = np.average(losses, 0, weights)
        unit = np.where(mean != 0, abs(mean), 1.0)  # the squares of losses could leave the range
        spread = np.average(((losses - mean) / unit) ** 2, 0, weights)
        se = unit * np.sqrt(spread / ((len(weights) - 1) or np.nan))
        return cls(mean, se, violations.max(axis=0))
