"""Passes that add up cross-products: of the columns, or of combinations of them."""

from __future__ import annotations

from collections.abc import Callable
from operator import add
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Integers, Values, take
from fastreg.data.rows import NO_FLOATS, Piece, Rows
from fastreg.kernels.ols.orthogonalise import SHIFT_GROWTH, SHIFT_TRIES
from fastreg.kernels.ols.refine import add_gradient, shifted_dot
from fastreg.kernels.rows.chunk import Scratch, new_scratch, padded
from fastreg.kernels.rows.gram import add_products, complete_gram
from fastreg.kernels.rows.pack import SHIFT_ROWS, choose_shift
from fastreg.kernels.rows.project import project
from fastreg.passes.blas import matmul
from fastreg.passes.driver import (
    Cost,
    on_first_chunk,
    over_chunks,
    reduce_rows,
    row_pass,
    row_time,
)
from fastreg.passes.rowwise import tiled
from fastreg.passes.screen import NotFiniteError

_EXACT_UP_TO = 2e7  # multiplications that may be done in double length at no noticeable cost


class Change(NamedTuple):
    """A change of basis: the columns at `positions` become `directions` @ the shifted columns."""

    positions: Integers
    directions: Floats


@row_pass(add, finds_gaps=True, twin="fastreg.passes.gpu.product_passes")
def moments_about(rows: Rows, shift: Floats) -> Moments:
    """Return Σ w (z − shift)(z − shift)ᵀ, for z = [1, predictors, response]."""
    gram, n_positive, log_weights = _gram(rows, rows.shift_by_slot(shift))
    return Moments(gram, shift, round(n_positive), log_weights)


@row_pass(twin="fastreg.passes.gpu.product_passes")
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
        self._exact_vectors = changed.tolist() if can_be_exact(rows.n_rows, directions) else []
        self.n_dense = len(self.positions) + 1
        self.slots = rows.slots + (padded(self.n_dense) - padded(rows.n_dense))
        self.slots[0], self.slots[self.positions] = 0, np.arange(1, self.n_dense)

    def dense(self, piece: Piece, scratch: Scratch) -> tuple[Floats, int]:
        """Return a vector for each of `positions`, and the piece's hash."""
        chunk = piece.chunk
        vectors = np.empty((len(self.positions), chunk.stop - chunk.start))
        checksum = project(chunk, self._shift, self._directions, scratch, vectors, 0, NO_FLOATS)
        zeros, unused = np.zeros(len(self._shift)), np.zeros((2, len(self._shift)))
        for place in self._exact_vectors:
            vector, direction = vectors[place], self._directions[place].copy()
            direction[0], low = shifted_dot(direction[0], direction, -self._shift)
            add_gradient(chunk, zeros, direction, scratch, unused, vector)
            vector += low
        return vectors, checksum


def working_layout(
    rows: Rows, shift: Floats, change: Change
) -> tuple[WorkingColumns | None, Floats, Integers, int]:
    """Return what makes any changed columns, then their shift by slot, slots and dense count."""
    if not len(change.positions):
        return None, rows.shift_by_slot(shift), rows.slots, rows.n_dense
    working = WorkingColumns(rows, shift, change)
    return working, np.zeros(working.n_dense), working.slots, working.n_dense


@row_pass(np.add, twin="fastreg.passes.gpu.product_passes")
def changed_products(
    rows: Rows, shift: Floats, change: Change, weights: Values | None = None
) -> Floats:
    """Return the Gram matrix after a change of basis, with other weights if given."""
    working = WorkingColumns(rows, shift, change)
    return _gram(rows, np.zeros(working.n_dense), working, weights)[0]


def mixed_products(dense: Floats, entries: Any = None) -> Floats:
    """Return the cross-products of some dense columns, followed by any in a sparse matrix."""
    products = matmul(dense.T, dense)
    if entries is None:
        return products
    cross = entries.T @ dense
    return np.block([[products, cross.T], [cross, (entries.T @ entries).toarray()]])


def by_position(lower: Floats, slots: Integers) -> Floats:
    """Return the whole Gram matrix of which a kernel made the lower triangle, by slot."""
    complete_gram(lower, slots, result := np.empty((len(slots), len(slots))))
    return result


def _gram(
    rows: Rows, shift: Floats, working: WorkingColumns | None = None, weights: Values | None = None
) -> tuple[Floats, float, float]:
    """Return the Gram matrix, the count of positive weights, and Σ log w. `shift` is by slot."""
    slots, n_made = (rows.slots, 0) if working is None else (working.slots, working.n_dense)
    size = padded(n_made or rows.n_dense) + len(rows.sparse_positions)

    def add_piece(piece: Piece, scratch: Scratch, sums: tuple[Floats, Floats]) -> int:
        if weights is not None:
            piece = piece.with_weights(take(weights, piece.chunk.start, piece.chunk.stop))
        gram, tallies = sums
        checksum, *counted = add_products(piece.chunk, shift, scratch, gram)
        if not np.isfinite(gram.diagonal()).all():
            raise NotFiniteError
        tallies += counted
        return checksum

    time = row_time(rows, (rows.n_dense + rows.entries_per_row) / 2 + n_made) + n_made**2 / 100
    gram, tallies = reduce_rows(
        rows,
        Cost(time, size * size, n_made),
        lambda: (np.zeros((size, size)), np.zeros(2)),
        add_piece,
        recombined=working,
    )
    return by_position(gram, slots), float(tallies[0]), float(tallies[1])
