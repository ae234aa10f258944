"""Reading rows where they lie on the device: into shared memory, shifted and hashed."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastreg.kernels.gpu.primitives import (
    THREADS,
    DeviceArray,
    bits_of,
    copiers,
    device,
    index,
    product_of_halves,
)

SQUARE = 16  # a warp multiplies squares of this many columns
WIDEST = 128  # the products of more columns do not fit in registers


class DeviceChunk(NamedTuple):
    """Some rows: those listed in `listed`, or else those from `start` on.

    The columns are [1, X[:, columns], y less offset]. A vector that is absent is empty. A listed
    row past the end of X is only padding.
    """

    X: Any
    columns: Any
    y: Any
    weights: Any
    offset: Any
    keep: Any
    listed: Any
    start: int
    n_rows: int
    first_column: int  # among all, if these are a panel


class TileLayout(NamedTuple):
    """What a kernel is compiled for, and the shape of its tile of rows in shared memory."""

    n_columns: int  # of X
    dtype: Any
    row_major: bool
    plain: bool  # a tile or more of consecutive, kept rows
    weighted: bool
    capability: int

    @property
    def width(self) -> int:
        return -(-(self.n_columns + 2) // SQUARE) * SQUARE

    @property
    def n_rows(self) -> int:
        room = 2048 if self.width > WIDEST and self.capability < 8 else 4096  # values
        return 2 ** (room // self.width).bit_length() // 2

    @property
    def steps(self) -> tuple[int, int]:
        """From row to row and from column to column. The gap spreads a warp over all banks."""
        return (self.width + 4, 1) if self.row_major else (1, self.n_rows + 4)

    @property
    def tile_size(self) -> int:
        return max(self.steps[0] * self.n_rows, self.steps[1] * self.width)


@device
def locate(chunk: DeviceChunk, place: int) -> tuple[int, bool, bool]:
    """Return a row that is safe to read, whether it is the one at `place`, and if it is kept."""
    exists = place < chunk.n_rows
    place = min(place, chunk.n_rows - 1)
    row = chunk.listed[index(place)] if len(chunk.listed) else chunk.start + place
    row, exists = min(row, len(chunk.X) - 1), exists & (row < len(chunk.X))
    return row, exists, exists and (len(chunk.keep) == 0 or chunk.keep[index(row)] != 0)


@device
def _keys(row: int, column: int) -> tuple[int, int]:
    """These are linear, so a neighbour's cost one addition each."""
    return row * 0x3779B97F + column * 0x2545F491, row * 0x7FEB352D + column * 0x446CA68B


@device
def _mix(value: float, low_key: int, high_key: int) -> int:
    bits = bits_of(value)
    return product_of_halves(bits ^ low_key, (bits >> 32) ^ high_key)


@device
def hash_of(value: float, row: int, column: int) -> int:
    """Mix a value with its place. A pass adds these up, in any order."""
    low_key, high_key = _keys(int(row), int(column))
    return _mix(value, low_key, high_key)


@device
def read_vectors(chunk: DeviceChunk, row: int) -> tuple[float, float, float]:
    """Return a row's response, weight and offset."""
    at = index(row)
    y = float(chunk.y[at]) if len(chunk.y) else 0.0
    weight = float(chunk.weights[at]) if len(chunk.weights) else 1.0
    return y, weight, float(chunk.offset[at]) if len(chunk.offset) else 0.0


@device
def hash_of_vectors(vectors: tuple[float, float, float], row: int) -> int:
    y, weight, offset = vectors
    return hash_of(y, row, -1) + hash_of(weight, row, -2) + hash_of(offset, row, -3)


@device
def checked_weight(weight: float, kept: bool) -> float:
    """Return zero for a row that is left out, and NaN, which the results reveal, if negative."""
    return 0.0 if not kept else weight if weight >= 0.0 else math.nan


class Stager(NamedTuple):
    """Device functions that bring a tile of X to shared memory, by way of `values`.

    That is an array of X's dtype: the thread's own if the kernel has registers to spare, and else
    a shared one, in which each thread reads only what it has written.

    A kernel fetches the next tile before it works on this one, so that memory is always busy.
    """

    n_values: int
    place_of: Callable[..., int]  # (chunk, first, i): where in the chunk the tile's row i is
    find: Callable[..., tuple[int, bool, bool]]  # (chunk, first, i): `locate` for that row
    fetch: Callable[..., None]  # (chunk, first, thread, values)
    put: Callable[..., int]  # (chunk, first, thread, values, shift, tile), which returns a hash
    wait: Callable[..., None]  # (), until what was fetched has arrived


@functools.cache
def stager(layout: TileLayout, in_registers: bool = False) -> Stager:
    n_columns, row_major, plain = layout.n_columns, layout.row_major, layout.plain
    n_rows, (row_step, column_step) = layout.n_rows, layout.steps
    # Threads lie along the axis on which X is contiguous, and sweep down the other.
    along, down = (max(n_columns, 1), n_rows) if row_major else (n_rows, n_columns)
    per_sweep = THREADS // along
    n_sweeps = -(-down // per_sweep) if n_columns else 0

    @device
    def place_of(chunk: DeviceChunk, first: int, i: int) -> int:
        """A plain chunk's last tile overlaps the one before, so that no row needs clamping."""
        return (min(first, chunk.n_rows - n_rows) if plain else first) + i

    @device
    def find(chunk: DeviceChunk, first: int, i: int) -> tuple[int, bool, bool]:
        place = place_of(chunk, first, i)
        if plain:
            exists = i >= min(first - place_of(chunk, first, 0), n_rows)
            return chunk.start + place, exists, exists
        return locate(chunk, place)

    rows_on, columns_on = (per_sweep, 0) if row_major else (0, per_sweep)
    copy, wait = copiers(not in_registers and layout.capability >= 8 and layout.dtype.itemsize >= 4)
    per_thread, apart = (0, 1) if in_registers else (1, THREADS)
    first_room = min(per_sweep, down) if n_sweeps else 0
    last_room, reciprocal = down - (n_sweeps - 1) * per_sweep, -(-(2**16) // along)

    @device
    def cell_of(thread: int) -> tuple[int, int, bool, bool]:
        """Return a thread's first row and column, and if it is in the first sweep and the last."""
        slow = thread * reciprocal >> 16
        fast = thread - slow * along
        i, column = (slow, fast) if row_major else (fast, slow)
        return i, column, slow < first_room, slow < last_room

    @device
    def fetch(chunk: DeviceChunk, first: int, thread: int, values: DeviceArray) -> None:
        i, column, is_in_first, is_in_last = cell_of(thread)
        if not is_in_first:
            return
        row, source = find(chunk, first, i)[0], int(chunk.columns[index(column)])
        for sweep in range(n_sweeps):
            if sweep < n_sweeps - 1 or is_in_last:
                if row_major:
                    row = find(chunk, first, i + sweep * per_sweep)[0]
                else:
                    source = int(chunk.columns[index(column + sweep * per_sweep)])
                copy(values, sweep * apart + thread * per_thread, chunk.X, row, source)

    @device
    def put_cells(
        chunk: DeviceChunk,
        first: int,
        thread: int,
        values: DeviceArray,
        shift: DeviceArray,
        tile: DeviceArray,
        whole: bool,
    ) -> int:
        i, column, is_in_first, is_in_last = cell_of(thread)
        if not is_in_first:
            return 0
        (row, exists, kept), centre = find(chunk, first, i), shift[index(column + 1)]
        low_key, high_key = _keys(int(row), chunk.first_column + column)
        checksum, at = 0, i * row_step + (column + 1) * column_step
        for sweep in range(n_sweeps):
            if sweep < n_sweeps - 1 or is_in_last:
                down, across = sweep * rows_on, sweep * columns_on
                value = np.float64(values[index(sweep * apart + thread * per_thread)])
                shifted = value - (centre if row_major else shift[index(column + 1 + across)])
                if whole:
                    low_step, high_step = _keys(down, across)
                    checksum += _mix(value, low_key + low_step, high_key + high_step)
                else:
                    if row_major:
                        row, exists, kept = find(chunk, first, i + down)
                    mixed = hash_of(value, row, chunk.first_column + column + across)
                    checksum += mixed * int(exists)  # without a branch
                    shifted = shifted if kept else 0.0
                tile[index(at + down * row_step + across * column_step)] = shifted
        return checksum

    @device
    def put(
        chunk: DeviceChunk,
        first: int,
        thread: int,
        values: DeviceArray,
        shift: DeviceArray,
        tile: DeviceArray,
    ) -> int:
        wait()
        if plain and first + n_rows <= chunk.n_rows:
            return put_cells(chunk, first, thread, values, shift, tile, True)
        return put_cells(chunk, first, thread, values, shift, tile, False)

    return Stager(max(n_sweeps, 1) * apart, place_of, find, fetch, put, wait)
