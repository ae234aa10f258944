"""Passes that add up cross-products: of the columns, or of combinations of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import add
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.moments import Moments, symmetric
from fastreg.data.parts import Floats, Integers, Values, take
from fastreg.data.rows import NO_FLOATS, Piece, Rows
from fastreg.kernels.ols.orthogonalise import SHIFT_GROWTH, SHIFT_TRIES
from fastreg.kernels.ols.refine import add_gradient, shifted_dot
from fastreg.kernels.rows.chunk import Scratch, new_scratch, padded
from fastreg.kernels.rows.gram import add_products
from fastreg.kernels.rows.pack import SHIFT_ROWS, choose_shift
from fastreg.kernels.rows.project import project
from fastreg.passes.blas import matmul
from fastreg.passes.driver import (
    also_on_device,
    for_pieces,
    merged_by,
    on_first_chunk,
    over_chunks,
    row_time,
)
from fastreg.passes.rowwise import tiled
from fastreg.passes.screen import NotFiniteError

_EXACT_UP_TO = 2e7  # multiplications that may be done in double length at no noticeable cost


class Change(NamedTuple):
    """A change of basis: the columns at `positions` become `directions` @ the shifted columns."""

    positions: Integers
    directions: Floats


class _Sums:
    def __init__(self, size: int) -> None:
        self.gram = np.zeros((size, size))
        self.checksum, self.n_positive, self.log_weights = 0, 0.0, 0.0

    def add(self, checksum: int, n_positive: float, log_weights: float) -> None:
        self.checksum += checksum
        self.n_positive += n_positive
        self.log_weights += log_weights


def _add_up(
    rows: Rows, slots: Integers, work: Callable[[Iterator[Piece], _Sums], None], n_made: int = 0
) -> _Sums:
    """Run `work` on all tasks, and return sums whose `gram` is by position.

    `n_made` counts the dense slots, if `work` makes its own.
    """
    size = padded(n_made or rows.n_dense) + len(rows.sparse_positions)
    totals: list[_Sums] = []

    def run(pieces: Iterator[Piece]) -> _Sums:
        sums = _Sums(size)
        work(pieces, sums)
        if not np.isfinite(sums.gram.diagonal()).all():
            raise NotFiniteError
        return sums

    def merge(sums: _Sums) -> None:
        if totals:
            with np.errstate(over="ignore", invalid="ignore"):
                totals[0].gram += sums.gram
            totals[0].add(sums.checksum, sums.n_positive, sums.log_weights)
        else:
            totals.append(sums)

    time = row_time(rows, (rows.n_dense + rows.entries_per_row) / 2 + n_made) + n_made**2 / 100
    for_pieces(rows, run, merge, time, size * size, n_made)
    total = totals[0]
    rows.verify(total.checksum)
    total.gram = symmetric(total.gram).take(slots, 0).take(slots, 1)
    return total


@merged_by(add, finds_gaps=True)
@also_on_device("fastreg.passes.gpu.product_passes")
def moments_about(rows: Rows, shift: Floats) -> Moments:
    shift_by_slot = rows.shift_by_slot(shift)

    def work(pieces: Iterator[Piece], sums: _Sums) -> None:
        scratch = new_scratch(rows.n_dense)
        for piece in pieces:
            sums.add(*add_products(piece.chunk, shift_by_slot, scratch, sums.gram))

    total = _add_up(rows, rows.slots, work)
    return Moments(total.gram, shift, round(total.n_positive), total.log_weights)


@also_on_device("fastreg.passes.gpu.product_passes")
def first_shift(rows: Rows) -> Floats:
    """Return a point near the mean of the first rows, and zero for the sparse columns."""
    if rows.stream is not None:
        return on_first_chunk(rows, first_shift)
    shift, head = np.zeros(rows.n_slots), rows.piece(0, min(rows.n_rows, SHIFT_ROWS))
    choose_shift(head.chunk, new_scratch(rows.n_dense), shift)
    return shift[rows.slots]


def summarise(
    rows: Rows, centre: bool, about: Callable[[Rows, Floats], Moments] = moments_about
) -> Moments:
    """Return the rows' moments: about a point near their mean if `centre`, else about zero.

    `about` makes the pass, and is called again if the shift proves to be a poor one.
    """
    if rows.summary is not None:
        return rows.summary if centre else rows.summary.about(np.zeros(len(rows.slots)))
    if rows.stream is not None:  # each chunk finds a shift of its own
        return over_chunks(rows, lambda chunk: summarise(chunk, centre), add, finds_gaps=True)
    moments = about(rows, first_shift(rows) if centre else np.zeros(len(rows.slots)))
    dense = rows.dense_positions[1:]
    for _ in range(SHIFT_TRIES if centre and moments.nobs else 0):
        lost = (moments.products.diagonal() / SHIFT_GROWTH > moments.centred_sum_sq)[dense]
        if not lost.any():
            break
        shift = moments.shift.copy()
        shift[dense[lost]] = moments.means[dense[lost]]
        moments = about(rows, shift)
    return moments


def can_be_exact(n_rows: int, directions: Floats) -> bool:
    return n_rows * directions.size <= _EXACT_UP_TO


class WorkingColumns:
    """Makes pieces whose columns are in a changed basis.

    All dense columns are made anew, with any changed sparse ones; the other sparse ones stay.
    """

    def __init__(self, rows: Rows, shift: Floats, change: Change) -> None:
        is_made = rows.slots < rows.n_dense
        is_made[0], is_made[change.positions] = False, True
        self.positions = is_made.nonzero()[0]
        changed = self.positions.searchsorted(change.positions)
        directions = np.zeros((len(self.positions), len(shift)))
        directions[np.arange(len(self.positions)), self.positions] = 1.0
        directions[changed] = change.directions
        self._shift, self._directions = rows.shift_by_slot(shift), tiled(rows.by_slot(directions))
        self._exact_lines = changed.tolist() if can_be_exact(rows.n_rows, directions) else []
        self.n_dense = len(self.positions) + 1
        self.slots = rows.slots + (padded(self.n_dense) - padded(rows.n_dense))
        self.slots[0], self.slots[self.positions] = 0, np.arange(1, self.n_dense)

    def dense(self, piece: Piece, scratch: Scratch) -> tuple[Floats, int]:
        """Return a line for each of `positions`, and the piece's hash."""
        chunk = piece.chunk
        lines = np.empty((len(self.positions), chunk.stop - chunk.start))
        checksum = project(chunk, self._shift, self._directions, scratch, lines, 0, NO_FLOATS)
        zeros, unused = np.zeros(len(self._shift)), np.zeros((2, len(self._shift)))
        for place in self._exact_lines:
            line, direction = lines[place], self._directions[place].copy()
            direction[0], low = shifted_dot(direction[0], direction, -self._shift)
            add_gradient(chunk, zeros, direction, scratch, unused, line)
            line += low
        return lines, checksum


@merged_by(np.add)
@also_on_device("fastreg.passes.gpu.product_passes")
def changed_products(
    rows: Rows, shift: Floats, change: Change, weights: Values | None = None
) -> Floats:
    """Return the cross-products after a change of basis, with other weights if given."""
    working = WorkingColumns(rows, shift, change)
    zeros = np.zeros(working.n_dense)

    def work(pieces: Iterator[Piece], sums: _Sums) -> None:
        scratch, working_scratch = new_scratch(rows.n_dense), new_scratch(working.n_dense)
        for piece in pieces:
            lines, checksum = working.dense(piece, scratch)
            changed = piece.with_dense(lines)
            if weights is not None:
                changed = changed.with_weights(take(weights, piece.chunk.start, piece.chunk.stop))
            add_products(changed.chunk, zeros, working_scratch, sums.gram)
            sums.checksum += checksum

    return _add_up(rows, working.slots, work, working.n_dense).gram


def mixed_products(dense: Floats, entries: Any = None) -> Floats:
    """Return the cross-products of some dense columns, followed by any in a sparse matrix."""
    products = matmul(dense.T, dense)
    if entries is None:
        return products
    cross = entries.T @ dense
    return np.block([[products, cross.T], [cross, (entries.T @ entries).toarray()]])
