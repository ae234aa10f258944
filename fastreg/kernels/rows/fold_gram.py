"""The Gram matrix of each cell of a partition of the rows, such as the folds.

A block's rows are dealt to a waiting block for each cell, whose products are added when it is full.
"""

from __future__ import annotations

import math
from typing import Annotated, NamedTuple

import numpy as np
from numba import types
from numba.extending import register_jitable
from numpy.typing import NDArray

from fastreg.kernels.jit import IntVector, Matrix, ReadIntVector, ReadVector, inner, kernel
from fastreg.kernels.rows.chunk import BLOCK_ROWS, SPARE, TILE, WEIGHT, Chunk, Scratch, padded
from fastreg.kernels.rows.gram import add_dense, add_sparse, tally_weights
from fastreg.kernels.rows.pack import pack

Matrices = Annotated[NDArray[np.float64], types.Array(types.float64, 3, "C")]

_LOW_BITS = 2**32 - 1
_ODD = 0x45D9F3B  # small enough that no product leaves 63 bits
_GAP = 8  # a whole vector, which also keeps slots out of each other's cache sets
_MOST_WAITING = 2**20  # values, over all cells


@register_jitable  # type: ignore[untyped-decorator]
def fold_of(row: int, n_folds: int, seed: int) -> int:
    """Deal each `n_folds` consecutive rows to all the folds, starting from a hashed one.

    `seed` is below 2**32. This is plain 64-bit arithmetic, which any device can repeat.
    """
    hand = row // n_folds
    mixed = seed
    for part in (hand >> 32, hand & _LOW_BITS, 0):
        mixed = (mixed ^ part) * _ODD & _LOW_BITS
        mixed = (mixed ^ (mixed >> 16)) * _ODD & _LOW_BITS
        mixed ^= mixed >> 16
    return (row + mixed) % n_folds


@kernel
def fill_folds(start: int, n_folds: int, seed: int, out: IntVector) -> None:
    """Write the folds of the rows from `start` on."""
    done = 0
    while done < len(out):
        fold = fold_of(start + done, n_folds, seed)
        stop = min(done + n_folds - (start + done) % n_folds, len(out))
        for i in range(done, stop):
            out[i] = fold
            fold = fold + 1 if fold + 1 < n_folds else 0
        done = stop


class Waiting(NamedTuple):
    """One thread's rows that are packed but not yet added."""

    blocks: Matrices  # by cell, laid out as a scratch block
    filled: IntVector
    limit: IntVector  # the count at which a cell is next added
    places: IntVector  # for each row of the block being dealt


class CellSums(NamedTuple):
    grams: Matrices  # lower triangles
    tallies: Matrix  # the number of positive weights, and the sum of their logarithms


def new_waiting(n_cells: int, n_dense: int) -> Waiting:
    height = padded(n_dense) + SPARE
    room = min(max(_MOST_WAITING // (n_cells * height) // 16 * 16, 16), BLOCK_ROWS)
    size = n_cells * height * (room + _GAP)
    memory = np.zeros(size + 8)
    start = -memory.ctypes.data % 64 // 8
    blocks = memory[start : start + size].reshape(n_cells, height, room + _GAP)
    filled, limit = np.zeros((2, n_cells), np.int64)
    return Waiting(blocks, filled, limit, np.zeros(BLOCK_ROWS, np.int64))


@inner
def _add_block(scratch: Scratch, count: int, tally: bool, sums: CellSums, cell: int) -> None:
    add_dense(scratch, count, sums.grams[cell])
    if tally:
        positive, mantissa, exponent = tally_weights(scratch.block, count)
        sums.tallies[cell, 0] += positive
        sums.tallies[cell, 1] += math.log(mantissa) + exponent * math.log(2.0)
    else:
        sums.tallies[cell, 0] += count


@inner
def _deal(block: Matrix, first: int, stop: int, tally: bool, waiting: Waiting) -> None:
    """Copy rows `first` to `stop` of the block to their places."""
    length, out = np.uint64(waiting.blocks.shape[2]), waiting.blocks.flat
    for slot in range(0, len(block) - SPARE, TILE):
        base = np.uint64(slot) * length
        for i in range(np.uint64(first), np.uint64(stop)):
            place = base + np.uint64(waiting.places[i])
            for j in range(TILE):
                out[place + np.uint64(j) * length] = block[np.uint64(slot + j), i]
    if tally:
        slot = len(block) - WEIGHT
        for i in range(first, stop):
            out[slot * waiting.blocks.shape[2] + waiting.places[i]] = block[slot, i]


@kernel
def add_cell_products(
    chunk: Chunk,
    cells: ReadIntVector,
    shift: ReadVector,
    scratch: Scratch,
    waiting: Waiting,
    sums: CellSums,
) -> int:
    """Add wᵢzᵢzᵢᵀ to the lower triangle of `sums.grams[cells[i]]`, and return the chunk's hash.

    `cells` has an entry for each of the chunk's rows.
    """
    checksum, tally = 0, chunk.weighted or len(chunk.keep) > 0
    n_cells, height, length = waiting.blocks.shape
    room = length - _GAP
    for cell in range(n_cells):  # cells fill in turn, so that memory is read while we compute
        waiting.limit[cell] = room - room // _GAP * cell // n_cells * _GAP
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, offset = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, shift, True, scratch)
        these, is_mixed = cells[offset : offset + count], False
        for i in range(count):
            is_mixed |= these[i] != these[0]
        first = 0
        for i in range(count if is_mixed else 0):
            cell = these[i]
            waiting.places[i] = cell * height * length + waiting.filled[cell]
            waiting.filled[cell] += 1
            if waiting.filled[cell] == waiting.limit[cell]:
                _deal(scratch.block, first, i + 1, tally, waiting)
                full = Scratch(waiting.blocks[cell], scratch.ahead)
                _add_block(full, waiting.filled[cell], tally, sums, cell)
                first, waiting.filled[cell], waiting.limit[cell] = i + 1, 0, room
        if is_mixed:
            _deal(scratch.block, first, count, tally, waiting)
        else:
            _add_block(scratch, count, tally, sums, these[0])
        for i in range(count if len(chunk.entry_starts) else 0):
            add_sparse(chunk, offset, i, i + 1, scratch.block, sums.grams[these[i]])
    for cell in range(n_cells):
        count = waiting.filled[cell]
        if count:
            for slot in range(height):
                for i in range(count, count + _GAP):
                    waiting.blocks[cell, slot, i] = 0.0
            _add_block(Scratch(waiting.blocks[cell], scratch.ahead[:0]), count, tally, sums, cell)
            waiting.filled[cell] = 0
    return checksum
