"""A design's columns, served to kernels a range of rows at a time and never copied whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.device import (
    import_cupy,
    is_on_device,
    on_callers_stream,
    on_host,
    to_device,
    unsupported,
)
from fastreg.data.mapped import Borrowed
from fastreg.data.parts import (
    Array,
    Coded,
    Computed,
    Dense,
    Floats,
    Integers,
    Mask,
    Part,
    Sparse,
    Values,
    by_row,
    take,
)
from fastreg.exceptions import CHANGED
from fastreg.kernels.rows.chunk import DTYPES, WIDTH, Chunk, padded
from fastreg.kernels.rows.tallies import put_slots
from fastreg.lazy import lazy

DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
DTYPE_CODES[np.dtype(bool)] = DTYPE_CODES[np.dtype("u1")]
MODULUS = 2**64 - 59  # a prime
NO_FLAGS, NO_FLOATS, _NO_INTEGERS = np.zeros(0, bool), np.zeros(0), np.zeros(0, np.int64)
NO_MATRIX = np.zeros((0, 0))
_CONSTANT, _NO_ENTRY = np.zeros(1, np.int64), (0,) * 5


def gaps_in(keep: Mask | None) -> tuple[int, int]:
    """Count the rows that are left out, and hash their places as a polynomial, which merges."""
    if keep is None or keep.all():
        return 0, 0
    places = int.from_bytes(np.packbits(~keep, bitorder="little").tobytes(), "little")
    count = places.bit_count()
    while (half := places.bit_length() // 2) > 1000:  # a long division is slower than halving
        places = (places >> half) * pow(2, half, MODULUS) + (places & ((1 << half) - 1))
    return count, places % MODULUS


def table_entry(array: Array, first_row: int = 0) -> tuple[int, ...]:
    """Describe an array to kernels, as though rows before `first_row` preceded it."""
    strides, width = array.strides, array.shape[1] if array.ndim == 2 else 1
    address = array.ctypes.data - first_row * strides[0]
    return address, strides[0], strides[-1], width, DTYPE_CODES[array.dtype]


def kernel_vector(values: Values | None, start: int, stop: int) -> Floats:
    """Return some rows as contiguous float64, or an empty vector if there are no values."""
    return NO_FLOATS if values is None else np.ascontiguousarray(take(values, start, stop), float)


def combined(operation: np.ufunc, left: Values, right: Values) -> Computed:
    return Computed(lambda *rows: operation(take(left, *rows), take(right, *rows), dtype=float))


class Piece(NamedTuple):
    """A chunk, and the temporary arrays that its table points into."""

    chunk: Chunk
    arrays: Sequence[Array]

    @classmethod
    def of_span(cls, span: slice) -> Piece:
        """Return a piece with no columns."""
        table, entries = np.zeros((0, 5), np.int64), (_NO_INTEGERS, _NO_INTEGERS, NO_FLOATS)
        return cls(Chunk(table, span.start, span.stop, 1, False, NO_FLAGS, *entries), ())

    def with_dense(self, columns: Floats) -> Piece:
        """Replace the dense slots after the constant by the vectors in `columns`."""
        chunk, n_dense = self.chunk, len(columns) + 1
        weights = chunk.table[len(chunk.table) - chunk.weighted :]
        table = np.vstack([table_entry(columns.T, chunk.start), weights])
        slots = chunk.entry_slots
        if move := padded(n_dense) - padded(chunk.n_dense):
            slots = slots + move * (slots >= 0)
        chunk = chunk._replace(table=table, n_dense=n_dense, entry_slots=slots)
        return Piece(chunk, [*self.arrays, columns])

    def with_weights(self, weights: Floats) -> Piece:
        chunk = self.chunk
        columns = chunk.table[: len(chunk.table) - chunk.weighted]
        table = np.vstack([columns, table_entry(weights, chunk.start)])
        return Piece(chunk._replace(table=table, weighted=True), [*self.arrays, weights])


class Rows:
    """The columns [1, predictors, response less offset], with weights and a mask of rows.

    Callers know a column by its position in that order, and kernels by its slot. New data has no
    response.
    """

    stream: Any = None  # if the rows are a stream's, and so not in memory
    summary: Any = None  # their moments, if nothing else is left of them
    codes: Array | None = None
    batch: Any = None  # if they are one chunk of a stream
    data: Any = None  # from which that chunk was bound
    # Makes the response, weights and offset anew from the caller's data, if these are copies.
    read_again: Callable[[], Sequence[Values | None]] | None = None
    stored: Callable[[], Iterable[Values]] = tuple  # what a finished fit reads of the caller's
    _sent_keep: tuple[Any, Any] = None, None

    def __init__(self, columns: Columns, n_columns: int, weights: Values | None, threads: int):
        """`n_columns` counts the constant and the predictors."""
        self.n_rows, self.keep, self.offset = columns.n_rows, columns.keep, columns.offset
        self.response, self.weights, self.threads = columns.response, weights, threads
        self.checksum: int | None = None
        self.codes, self.bound_keep = columns.codes, columns.keep  # which `within` does not narrow
        self.parts = columns.parts
        self.predictors = [part for part in columns.parts if isinstance(part, Dense)]
        self.device = self._settle_device(columns)
        dense = list(self.predictors)
        self.target = self.response  # the last column
        if self.target is not None:
            if self.offset is not None:
                self.target = combined(np.subtract, self.target, self.offset)
            dense.append(Dense(self.target, np.array([n_columns])))
            n_columns += 1

        positions = [part.positions for part in dense]
        self.dense_positions = np.concatenate([_CONSTANT, *positions])
        self.n_dense = len(self.dense_positions)
        self.slots = np.full(n_columns, -1)
        self.slots[self.dense_positions] = np.arange(self.n_dense)
        self.sparse_positions = (self.slots < 0).nonzero()[0]
        self.n_slots = padded(self.n_dense) + len(self.sparse_positions)
        self.slots[self.sparse_positions] = np.arange(padded(self.n_dense), self.n_slots)

        self._coded: list[tuple[Coded, Integers]] = []
        self._sparse: tuple[Callable[[], Any], Integers] | None = None
        self.entries_per_row = 0.0
        for part in columns.parts if len(self.predictors) < len(columns.parts) else ():
            if isinstance(part, Sparse):
                self._sparse = by_row(part.matrix), self.slots[part.positions]
                self.entries_per_row = part.matrix.nnz / max(self.n_rows, 1)
            elif isinstance(part, Coded):
                slots = np.where(part.positions < 0, -1, self.slots[part.positions])
                self._coded.append((part, slots))
                self.entries_per_row += 1

        self._sources = [part.values for part in dense] + ([] if weights is None else [weights])
        self._widths = [*map(len, positions), 1]
        self._made: list[int] = []
        table: list[int] = []
        for i, source in enumerate(self._sources):
            if isinstance(source, np.ndarray) and source.dtype in DTYPE_CODES:
                table += self._entry(i, source)
            else:
                table += _NO_ENTRY
                self._made.append(i)
        self._table = np.array(table, np.int64).reshape(-1, len(_NO_ENTRY))
        n_made = sum(self._widths[i] for i in self._made)
        self.made_per_row = n_made + 2 * self.entries_per_row

    def _entry(self, i: int, array: Array, first_row: int = 0) -> tuple[int, ...]:
        """Describe an array to kernels, which would write past their space if it were wider."""
        entry = table_entry(array, first_row)
        if entry[WIDTH] != self._widths[i]:
            raise ValueError(
                f"A variable has {entry[WIDTH]:,} columns where the model has {self._widths[i]:,}. "
                "Give the model the same kind of data that it was fitted to."
            )
        return entry

    def _settle_device(self, columns: Columns) -> Any:
        """Return the GPU on which the predictors lie, if any, and bring the vectors to it."""
        vectors = {"response": self.response, "weights": self.weights, "offset": self.offset}
        first: Any = columns.parts[0][0] if columns.parts else self.response
        device = first.device if is_on_device(first) else None
        for name, vector in vectors.items():
            if vector is None:
                continue
            if is_on_device(vector) and vector.device != device:  # type: ignore[union-attr]
                raise ValueError(
                    f"The {name} is on a GPU where X is not. Put them in the same place."
                )
            if device is not None:
                setattr(self, name, to_device(take(vector, 0, self.n_rows), device))
        return device

    def within(self, chosen: Mask) -> Rows:
        """Return the same columns, on only those of the complete rows that are `chosen`."""
        rows = copy.copy(self)
        rows.keep, rows.checksum = chosen if self.keep is None else chosen & self.keep, None
        return rows

    def with_parts(self, parts: Sequence[Part], n_columns: int) -> Rows:
        """Return other predictors, with the same response, offset and weights."""
        columns = Columns(self.n_rows, parts, self.target, None, self.keep, self.codes)
        rows = Rows(columns, n_columns, self.weights, self.threads)
        rows.response, rows.offset = self.response, self.offset
        return rows

    def derived(self, change: Callable[[Rows], Rows]) -> Rows:
        """Return other columns of the same rows, which `change` makes from rows in memory."""
        return change(self)

    @property
    def is_converted(self) -> bool:
        """Whether some columns are computed, or converted, for each piece."""
        return bool(self._made)

    @property
    def first_row(self) -> int:
        """The place of row 0 among all rows, if these are a chunk."""
        return 0 if self.batch is None else self.batch.first_row

    @property
    def is_dense_in_memory(self) -> bool:
        """Whether these rows are in main memory, and each column's slot is its position."""
        if self.stream is not None or self.device is not None or self.entries_per_row:
            return False
        return self.slots.tolist() == list(range(self.n_dense))

    def used(self, start: int = 0, stop: int | None = None) -> Mask:
        """Mark the rows that are complete and have a positive weight, where these rows lie."""
        stop = self.n_rows if stop is None else stop
        with on_callers_stream(self.device):
            if (keep := self.placed_keep) is None:
                used = (np if self.device is None else import_cupy()).ones(stop - start, bool)
            else:
                used = keep[start:stop].copy()
            return used if self.weights is None else used & (take(self.weights, start, stop) > 0)

    @property
    def placed_keep(self) -> Mask | None:
        """The mask of complete rows, where these rows lie. A GPU is sent each mask only once."""
        if self.device is None or self.keep is None:
            return self.keep
        if self._sent_keep[0] is not self.keep:
            self._sent_keep = self.keep, self.place(self.keep)
        return self._sent_keep[1]

    def gaps(self) -> tuple[int, int]:
        """Return the number of rows that are left out, and a hash of their places."""
        return gaps_in(self.keep)

    def require_host(self, what: str) -> None:
        """Refuse work that needs all the rows in this machine's main memory."""
        self.require(what)

    def place(self, array: Array) -> Array:
        """Return a per-row array where these rows lie."""
        return array if self.device is None else to_device(array, self.device)

    def zeros(self, shape: Any) -> Floats:
        """Return zeros where these rows lie."""
        if self.device is None:
            return np.zeros(shape)
        with on_callers_stream(self.device):
            return import_cupy().zeros(shape)

    def head_on_host(self, count: int) -> Rows:
        """Return a copy of the first rows of a matrix on a GPU."""

        def head(values: Values | None) -> Any:
            return None if values is None else on_host(take(values, 0, count))

        parts = [Dense(head(part.values), part.positions) for part in self.predictors]
        keep, n_columns = head(self.keep), len(self.slots) - (self.response is not None)
        columns = Columns(
            min(count, self.n_rows), parts, head(self.response), head(self.offset), keep
        )
        return Rows(columns, n_columns, head(self.weights), 1)

    def piece(self, start: int, stop: int) -> Piece:
        if self.device is not None:
            raise unsupported("This")
        table, arrays = self._table, []
        if self._made:
            table = table.copy()
        for i in self._made:
            array = take(self._sources[i], start, stop)
            arrays.append(array if array.dtype in DTYPE_CODES else array.astype(float))
            table[i] = self._entry(i, arrays[-1], start)
        keep = NO_FLAGS if self.keep is None else self.keep[start:stop].copy()
        entries = self.entries(start, stop)
        weighted = self.weights is not None
        return Piece(Chunk(table, start, stop, self.n_dense, weighted, keep, *entries), arrays)

    def compressed_rows(self) -> Any:
        """Return the CSR form of a sparse X."""
        assert self._sparse is not None
        return self._sparse[0]()

    def entries(self, start: int, stop: int) -> tuple[Integers, Integers, Floats]:
        """Return the sparse columns of some rows, as a `Chunk` has them."""
        if self._sparse is not None:
            matrix, slots = self.compressed_rows(), self._sparse[1]
            first, last = matrix.indptr[start], matrix.indptr[stop]
            starts = matrix.indptr[start : stop + 1].astype(np.int64) - first
            return starts, slots[matrix.indices[first:last]], matrix.data[first:last].astype(float)
        if not self._coded:
            return _NO_INTEGERS, _NO_INTEGERS, NO_FLOATS
        shape = stop - start, len(self._coded)
        slots, values = np.empty(shape, np.int64), np.ones(shape)
        for j, (part, slot_of_code) in enumerate(self._coded):
            codes = np.ascontiguousarray(take(part.codes, start, stop), np.int32)
            put_slots(codes, slot_of_code, j, slots)
            if part.values is not None:
                values[:, j] = take(part.values, start, stop)
        return np.arange(0, slots.size + 1, shape[1]), slots.ravel(), values.ravel()

    def by_slot(self, by_position: Floats) -> Floats:
        """Rearrange the last axis for a kernel. A response that these rows lack is left out."""
        result = np.zeros((*by_position.shape[:-1], self.n_slots))
        width = min(len(self.slots), by_position.shape[-1])
        result[..., self.slots[:width]] = by_position[..., :width]
        return result

    def shift_by_slot(self, shift: Floats) -> Floats:
        """Like `by_slot`, for a shift, which kernels take from the dense columns alone."""
        result = self.by_slot(shift)
        if self.entries_per_row and result[self.n_dense :].any():
            raise RuntimeError("Sparse columns cannot be shifted; bind them with Data.about().")
        return result

    def verify(self, checksum: int) -> None:
        """Remember the hash from the first pass, and raise if a later one differs."""
        checksum %= 2**64
        if self.checksum is None:
            self.checksum = checksum
        elif checksum != self.checksum:
            raise ValueError(CHANGED)

    @lazy
    def _borrowed(self) -> Borrowed:
        return Borrowed(self.stored())

    def check_readable(self) -> None:
        """Raise if the memory that a finished fit refers to has gone."""
        if self.stored is not tuple:
            self._borrowed.check()

    def require(self, what: str, *, streams: bool = False, devices: bool = False) -> None:
        """Refuse work that cannot be done where these rows are, or that cannot read them again."""
        if self.stream is not None:
            (self.stream.require_rereading if streams else self.stream.refuse)(what)
        if self.device is not None and not devices:
            raise unsupported(what)
