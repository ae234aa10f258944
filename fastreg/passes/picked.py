"""Copies of some rows, in which factors and sparse columns stay sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.parts import Dense, Floats, Integers, Part, Sparse
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.rows.chunk import new_scratch, padded
from fastreg.kernels.rows.picking import pick_rows
from fastreg.passes.threads import on_threads

_STEP = 2**15


class Picked(NamedTuple):
    """Shifted rows, by slot."""

    places: Integers
    dense: Floats
    sparse: Any  # a CSR matrix, or None

    @classmethod
    def with_entries(cls, rows: Rows, piece: Piece, places: Integers, dense: Floats) -> Picked:
        if not len(rows.sparse_positions):
            return cls(places, dense, None)
        from scipy import sparse

        chunk = piece.chunk
        shape = len(places), len(rows.sparse_positions)
        if not len(chunk.entry_starts):
            return cls(places, dense, sparse.csr_array(shape))
        starts, stops = (chunk.entry_starts[places - chunk.start + more] for more in (0, 1))
        ends = np.append(0, np.cumsum(stops - starts))
        at = np.arange(ends[-1]) + np.repeat(starts - ends[:-1], stops - starts)
        is_entry = chunk.entry_slots[at] >= 0
        at, ends = at[is_entry], np.append(0, np.cumsum(is_entry))[ends]
        columns = chunk.entry_slots[at] - padded(rows.n_dense)
        return cls(places, dense, sparse.csr_array((chunk.entry_values[at], columns, ends), shape))

    @classmethod
    def of_piece(cls, rows: Rows, piece: Piece, shift: Floats, places: Integers) -> Picked:
        dense = np.empty((len(places), rows.n_dense))
        pick_rows(piece.chunk, rows.shift_by_slot(shift), places, new_scratch(rows.n_dense), dense)
        return cls.with_entries(rows, piece, places, dense)

    @classmethod
    def of(cls, rows: Rows, shift: Floats, places: Integers) -> Picked:
        """`places` rise, and there is at least one."""

        def pick(own: Integers) -> Picked:
            return cls.of_piece(rows, rows.piece(int(own[0]), int(own[-1]) + 1), shift, own)

        groups = np.split(places, np.flatnonzero(np.diff(places // _STEP)) + 1)
        return cls.joined(on_threads(pick, groups, rows.threads))

    @classmethod
    def joined(cls, parts: Sequence[Picked]) -> Picked:
        if len(parts) == 1:
            return parts[0]
        places, dense, others = zip(*parts, strict=True)
        if others[0] is None:
            return cls(np.concatenate(places), np.concatenate(dense), None)
        from scipy import sparse

        return cls(np.concatenate(places), np.concatenate(dense), sparse.vstack(others, "csr"))

    @classmethod
    def by_slot(cls, rows: Rows, values: Floats) -> Picked:
        """Make rows that have no place in the data."""
        others = None
        if len(rows.sparse_positions):
            from scipy import sparse

            others = sparse.csr_array(values[:, padded(rows.n_dense) :])
        return cls(np.full(len(values), -1), values[:, : rows.n_dense], others)

    def times(self, rows: Rows, direction: Floats) -> Floats:
        """Combine the columns, by position."""
        result = np.einsum("ij,j->i", self.dense, direction[rows.dense_positions])
        return (
            result
            if self.sparse is None
            else result + self.sparse @ direction[rows.sparse_positions]
        )

    def matrix(self, rows: Rows) -> Floats:
        """Return every column, by position."""
        result = np.empty((len(self.places), len(rows.slots)))
        result[:, rows.dense_positions] = self.dense
        if self.sparse is not None:
            result[:, rows.sparse_positions] = self.sparse.toarray()
        return result

    def as_rows(self, rows: Rows, weights: Floats) -> Rows:
        """Return them in the layout of the `rows` that they are from, but already shifted."""
        parts: list[Part] = []
        if rows.n_dense > 2:
            parts.append(Dense(self.dense[:, 1:-1], rows.dense_positions[1:-1]))
        if self.sparse is not None:
            parts.append(Sparse(self.sparse, rows.sparse_positions))
        columns = Columns(len(self.places), parts, self.dense[:, -1])
        return Rows(columns, len(rows.slots) - 1, weights, rows.threads)
