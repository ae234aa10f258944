"""Rows as dense tables, which hold each row's weight and then its columns by position."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.factors import row_ranges
from fastreg.data.parts import Array, Coded, Computed, Floats, Integers, Part, Sparse, Values, take
from fastreg.data.rows import NO_FLAGS, NO_FLOATS, Piece, Rows
from fastreg.kernels.ols.exact_sums import exact_origin, fill_table, find_ranges
from fastreg.kernels.ols.orthogonalise import ESTIMABLE
from fastreg.kernels.rows.chunk import Chunk, Scratch, new_scratch
from fastreg.passes.driver import Cost, fill_rows, map_rows, row_time

_IN_ORDER = np.zeros(0, np.int64)


class Tabulator:
    """Makes tables. `table` is for one thread, and adds up the checksum of all that it reads."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._scratch, self.checksum = rows, new_scratch(rows.n_dense), 0
        self._zeros, self._positions = np.zeros(rows.n_slots), np.zeros(rows.n_slots, np.int64)
        self._positions[rows.slots] = np.arange(len(rows.slots))

    def fill(
        self, piece: Piece, scratch: Scratch, table: Floats, places: Integers = _IN_ORDER
    ) -> int:
        """Return the piece's checksum. Any thread may call this, with scratch space of its own."""
        return fill_table(piece.chunk, self._zeros, self._positions, places, scratch, table)

    def table(self, start: int, stop: int) -> Floats:
        """Return these rows. Any before the first row are zeros."""
        table, n_before = np.empty((stop - start, len(self._rows.slots))), max(-start, 0)
        table[:n_before] = 0.0
        if stop > 0:
            piece = self._rows.piece(start + n_before, stop)
            self.checksum += self.fill(piece, self._scratch, table[n_before:])
        return table


def _with_columns(
    rows: Rows, change: Callable[[Any], Any], n_rows: int, matrix: Callable[[Any], Any]
) -> Rows:
    """Return rows in which every vector, and the `matrix` of a sparse part, has been changed."""

    def changed(values: Any) -> Any:
        return None if values is None else change(values)

    def part_of(part: Part) -> Part:
        if isinstance(part, Sparse):
            return part._replace(matrix=matrix(part.matrix))
        part = part._replace(values=changed(part.values))
        return part._replace(codes=changed(part.codes)) if isinstance(part, Coded) else part

    parts = list(map(part_of, rows.parts))
    columns = Columns(n_rows, parts, changed(rows.target), None, changed(rows.keep))
    return Rows(columns, len(rows.slots) - 1, changed(rows.weights), rows.threads)


def reordered(rows: Rows, order: Array) -> Rows:
    """Return these rows in this order. They are gathered a range at a time, as they are read.

    Only a computed column is stored, since it cannot be had for single rows.
    """

    def gathered(values: Values) -> Values:
        if values is rows.keep:
            return values[order]
        if isinstance(values, Computed):
            first, compute = take(values, 0, 1), values.compute
            values = np.empty((rows.n_rows, *first.shape[1:]), float)
            for start, stop in row_ranges(rows.n_rows):
                values[start:stop] = compute(start, stop)
        stored = values
        if stored.ndim == 2 and stored.flags.c_contiguous:  # `take` would copy any other whole
            return Computed(lambda start, stop: stored.take(order[start:stop], axis=0))
        return Computed(lambda start, stop: stored[order[start:stop]])

    return _with_columns(rows, gathered, len(order), lambda _: rows.compressed_rows()[order])


def rows_between(rows: Rows, start: int, stop: int) -> Rows:
    """Return consecutive rows, as arrays."""
    span = slice(start, stop)
    return _with_columns(
        rows,
        lambda values: take(values, start, stop),
        stop - start,
        lambda _: rows.compressed_rows()[span],
    )


def piece_of(table: Floats, is_weighted: bool) -> Piece:
    """Present a table as rows for kernels to read."""
    address, (row_stride, step), width = table.ctypes.data, table.strides, table.shape[1]
    described = np.array(
        [[address + step, row_stride, step, width - 1, 0], [address, row_stride, step, 1, 0]]
    )
    entries = _IN_ORDER, _IN_ORDER, NO_FLOATS
    chunk = Chunk(
        described[: 1 + is_weighted], 0, len(table), width, is_weighted, NO_FLAGS, *entries
    )
    return Piece(chunk, [table])


def exact_origins(rows: Rows) -> Floats:
    """Return, by position, a point near the data that can be taken from every row exactly."""
    zeros, ranges = np.zeros(rows.n_dense), list[Floats]()

    def work(piece: Piece, scratch: Scratch) -> tuple[int, Floats]:
        found = np.empty((2, rows.n_dense))
        return find_ranges(piece.chunk, zeros, scratch, found[0], found[1]), found

    map_rows(rows, Cost(row_time(rows, 10)), work, ranges.append)
    lows, highs = np.stack(ranges, axis=1)
    origins = np.zeros(len(rows.slots))
    origins[rows.dense_positions] = list(map(exact_origin, lows.min(axis=0), highs.max(axis=0)))
    return origins


def combine_rows(
    rows: Rows, coef: Floats, fits: Integers | None, aliases: Floats | None = None
) -> Floats:
    """Multiply each row's [1, predictors] by one fit of `coef`: the one given, or else its own.

    NaN counts as zero, unless the whole fit is NaN. `coef` may lack the constant's column. Rows
    that are left out get NaN, as do those on which their fit's `aliases` is not zero.
    """
    result, tabulator = np.empty(rows.n_rows), Tabulator(rows)
    stop = len(rows.slots) - (rows.response is not None)

    def fill(piece: Piece, scratch: Scratch) -> int:
        span = slice(piece.chunk.start, piece.chunk.stop)
        table = np.empty((span.stop - span.start, len(rows.slots)))
        checksum, table[:, 0] = tabulator.fill(piece, scratch, table), 1.0
        own = coef[span] if fits is None else coef.take(fits[span], axis=0)
        if (is_aliased := np.isnan(own)).any():
            own = np.where(is_aliased & ~is_aliased.all(axis=1, keepdims=True), 0.0, own)
        table = table[:, stop - own.shape[1] : stop]
        result[span] = np.einsum("ij,ij->i", table, own)
        if aliases is not None and fits is not None:
            with np.errstate(invalid="ignore"):
                parts = table * aliases.take(fits[span], axis=0)
                result[span][abs(parts.sum(axis=1)) > ESTIMABLE * abs(parts).sum(axis=1)] = np.nan
        return checksum

    fill_rows(rows, Cost(row_time(rows, 100), made_per_row=2 * stop), fill)
    if rows.keep is not None:
        result[~rows.keep] = np.nan
    return result
