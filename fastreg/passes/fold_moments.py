"""Summaries and held-out errors for all the folds, from one pass for each partition."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.folds import Fold, Folds, Partition
from fastreg.data.limits import memory_size
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.rows import Piece, Rows
from fastreg.data.streams.stream import InCells
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.kernels.rows.chunk import Scratch
from fastreg.kernels.rows.fold_gram import CellSums, Waiting, add_cell_products, new_waiting
from fastreg.passes.blas import matmul
from fastreg.passes.driver import (
    Cost,
    add_each,
    over_chunks,
    reduce_rows,
    row_pass,
    row_time,
)
from fastreg.passes.products import summarise
from fastreg.passes.rowwise import evaluate_pieces
from fastreg.passes.screen import NotFiniteError

_HELD_OUT_ERROR = 1e-9  # relative, allowed in an error that is taken from a summary
_BATCH_ROWS = 512  # whose temporaries stay in cache

Cells = tuple[Partition, Mask]  # some cells of a partition
_ByCell = list[list[Moments]]  # by partition, then cell


def check_room(rows: Rows, n_cells: int, n_copies: int) -> None:
    if (needed := 8 * n_cells * rows.n_slots**2 * n_copies) > memory_size():
        raise ValueError(
            f"cv needs {needed / 1e9:,.1f} GB for {n_cells:,} summaries of {len(rows.slots):,} "
            "columns, which is more than this machine has. Use fewer folds."
        )


@row_pass(twin="fastreg.passes.gpu.fold_passes")
def cell_moments(rows: Rows, partition: Partition, shift: Floats) -> list[Moments]:
    """Return the moments of each cell's rows about `shift`."""
    n_cells, size = partition.n_cells, rows.n_slots
    check_room(rows, n_cells, 2 * rows.threads + 2)
    shift_by_slot, partition = rows.shift_by_slot(shift), partition.on(rows.batch)
    spare: list[Waiting] = []  # fresh memory costs more than it takes to fill

    def add_piece(piece: Piece, scratch: Scratch, sums: CellSums) -> int:
        try:
            waiting = spare.pop()
        except IndexError:
            waiting = new_waiting(n_cells, rows.n_dense)
        cells = partition.cells(piece.chunk.start, piece.chunk.stop)
        checksum = add_cell_products(piece.chunk, cells, shift_by_slot, scratch, waiting, sums)
        if not np.isfinite(sums.grams.diagonal(0, 1, 2)).all():
            raise NotFiniteError
        spare.append(waiting)
        return checksum

    time = row_time(rows, (rows.n_dense + rows.entries_per_row) / 2 + 15)
    grams, tallies = reduce_rows(
        rows,
        Cost(time, 2 * n_cells * size * size),
        lambda: CellSums(np.zeros((n_cells, size, size)), np.zeros((n_cells, 2))),
        add_piece,
    )
    lower = np.maximum.outer(rows.slots, rows.slots) * size + np.minimum.outer(
        rows.slots, rows.slots
    )
    return [
        Moments(gram.take(lower), shift, round(n_positive), log_weights)
        for gram, (n_positive, log_weights) in zip(grams, tallies.tolist(), strict=True)
    ]


class FoldSummary(NamedTuple):
    """One fold. Its two summaries have the same shift."""

    number: int  # among all the folds
    partition: Partition
    fold: Fold
    train: Moments
    test: Moments


@dataclass(frozen=True, eq=False)
class FoldMoments:
    """Iterating gives the folds that have rows to be tested on, in order."""

    folds: Folds
    cells: Sequence[Sequence[Moments]]  # by partition
    total: Moments

    def __iter__(self) -> Iterator[FoldSummary]:
        number = 0
        for partition, cells in zip(self.folds.partitions, self.cells, strict=True):
            # A training set is added up, never subtracted: a held-out outlier would swamp it.
            others = _sums_of_others(cells) if partition.listed is None else None
            for fold in partition:
                train, test = partition.roles(fold) if others is None else (None, fold.test)
                held_out = _sum_of(cells, test)
                training = _sum_of(cells, train) if others is None else next(others)
                if held_out.nobs:
                    self.folds.check_training(number, training.nobs)
                    yield FoldSummary(number, partition, fold, training, held_out)
                number += 1


def _sum_of(cells: Sequence[Moments], chosen: Any) -> Moments:
    return reduce(add, (cells[i] for i in np.arange(len(cells))[chosen]))


def _sums_of_others(cells: Sequence[Moments], outside: Moments | None = None) -> Iterator[Moments]:
    """Give, for each cell in turn, the sum of the others and of `outside`."""
    if len(cells) == 1 and outside is not None:
        yield outside
    elif len(cells) > 1:
        left, right = cells[: len(cells) // 2], cells[len(cells) // 2 :]
        for inside, other in ((left, right), (right, left)):
            yield from _sums_of_others(inside, reduce(add, [*other, outside] if outside else other))


def _add_cells(first: _ByCell, second: _ByCell) -> _ByCell:
    """Merge two chunks' summaries, so that all cells still have one shift."""
    shift = (reduce(add, first[0]) + reduce(add, second[0])).shift
    moved = ([[cell.about(shift) for cell in cells] for cells in each] for each in (first, second))
    return list(map(add_each, *moved))


@row_pass(_add_cells, finds_gaps=True)
def _cells_about(rows: Rows, partitions: Sequence[Partition], shift: Floats) -> _ByCell:
    return [cell_moments(rows, partition, shift) for partition in partitions]


@row_pass(_add_cells, finds_gaps=True)
def _first_cells(rows: Rows, partitions: Sequence[Partition], centre: bool) -> _ByCell:
    cells: _ByCell = []

    def about(rows: Rows, shift: Floats) -> Moments:
        cells[:] = _cells_about(rows, partitions, shift)
        return reduce(add, cells[0])

    summarise(rows, centre, about)
    return cells


def fold_moments(rows: Rows, folds: Folds, shift: Floats) -> FoldMoments:
    """Summarise every fold about a shift that is known to suit the rows, such as a fit's."""
    cells = _cells_about(rows, folds.partitions, shift)
    return FoldMoments(folds, cells, reduce(add, cells[0]))


def summarise_folds(rows: Rows, folds: Folds, centre: bool) -> FoldMoments:
    """Summarise every fold, as the first pass: about a point near the mean if `centre`."""
    cells = _first_cells(rows, folds.partitions, centre)
    return FoldMoments(folds, cells, reduce(add, cells[0]))


def in_cells(rows: Rows, partition: Partition, cells: Mask) -> Any:
    """Mark the rows that lie in the marked cells: by a mask, or for a stream by a choice."""
    if rows.stream is not None:
        return InCells(partition, cells)
    return cells[partition.on(rows.batch).cells(0, rows.n_rows)]


def occupied_cells(rows: Rows, partition: Partition) -> Mask:
    """Mark the cells that have a complete row of positive weight."""

    def occupied(chunk: Rows) -> Mask:
        cells = partition.on(chunk.batch).cells(0, chunk.n_rows)
        return np.bincount(cells[chunk.used()], minlength=partition.n_cells) > 0

    return over_chunks(rows, occupied, np.logical_or)


def training_rows(rows: Rows, summary: FoldSummary) -> Rows:
    partition = summary.partition
    return rows.within(in_cells(rows, partition, partition.roles(summary.fold)[0]))


def held_out_sum_sq(rows: Rows, summary: FoldSummary, directions: Floats) -> Floats:
    """Return the held-out, weighted sum of squares of each direction times the shifted columns."""
    partition = summary.partition
    return sum_sq(rows, summary.test, directions, (partition, partition.roles(summary.fold)[1]))


def sum_sq(
    rows: Rows | None, moments: Moments, directions: Floats, cells: Cells | None = None
) -> Floats:
    """Return the weighted sum of squares of each direction times the shifted columns.

    `moments` are those of all rows, or of the marked cells. A nearly perfect fit cancels in them,
    and is scored from the rows instead if they are at hand.
    """
    result = np.einsum("ij,ij->i", matmul(directions, moments.products), directions)
    bound = EPSILON * matmul(abs(directions), np.sqrt(moments.products.diagonal())) ** 2
    if rows is not None and (doubtful := bound > _HELD_OUT_ERROR * result).any():
        result[doubtful] = sum_sq_of_rows(rows, moments.shift, directions[doubtful], cells)
    return result.clip(0.0)


@row_pass(twin="fastreg.passes.gpu.fold_passes")
def sum_sq_of_rows(rows: Rows, shift: Floats, directions: Floats, cells: Cells | None) -> Floats:
    """The pass behind `sum_sq`."""
    return sum_over_rows(rows, shift, directions, lambda v, w: (v * v * w).sum(axis=1), cells)


@row_pass(add)
def sum_over_rows(
    rows: Rows,
    shift: Floats,
    directions: Floats,
    add_up: Callable[[Floats, Floats], Floats],
    cells: Cells | None = None,
) -> Floats:
    """Sum `add_up(values, weights)` over batches of the used rows, or of those in marked cells.

    `values` has a line for each direction times the shifted columns.
    """
    totals: list[Any] = []
    cells = cells and (cells[0].on(rows.batch), cells[1])

    def use(piece: Piece, values: Floats) -> Any:
        start, stop = piece.chunk.start, piece.chunk.stop
        weights = np.ones(stop - start)
        if rows.weights is not None:
            weights[:] = take(rows.weights, start, stop)
        used = weights > 0 if rows.keep is None else (weights > 0) & piece.chunk.keep
        if cells is not None:
            used &= cells[1][cells[0].cells(start, stop)]
        if not used.all():
            values, weights = values[:, used], weights[used]
        batches = (slice(i, i + _BATCH_ROWS) for i in range(0, len(weights), _BATCH_ROWS))
        return sum(add_up(values[:, batch], weights[batch]) for batch in batches)

    evaluate_pieces(rows, shift, directions, None, use, totals.append)
    return reduce(add, totals)
