"""Sums within groups of rows, sums of powers, and numbering distinct objects."""

from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray

from fastreg.kernels.jit import (
    IntMatrix,
    IntVector,
    Matrix,
    ReadBytes,
    ReadCodes,
    ReadIntVector,
    ReadMatrix,
    ReadVector,
    Vector,
    kernel,
    reduction,
)
from fastreg.kernels.rows.chunk import BLOCK_ROWS, Chunk, Scratch, padded
from fastreg.kernels.rows.pack import GOLDEN, pack


@kernel
def add_entries_by_group(
    chunk: Chunk, factors: ReadVector, groups: ReadCodes, sums: Matrix
) -> None:
    """sums[groups[i]] += factors[i] · row i's sparse slots. A zero factor skips its row."""
    first_slot = padded(chunk.n_dense)
    for i in range(len(groups)):
        if factors[i] != 0.0:
            for at in range(chunk.entry_starts[i], chunk.entry_starts[i + 1]):
                slot = chunk.entry_slots[at]
                if slot >= 0:
                    sums[groups[i], slot - first_slot] += factors[i] * chunk.entry_values[at]


@kernel
def add_to_cells(
    x: ReadVector, y: ReadVector, window: ReadVector, counts: IntMatrix, firsts: Matrix
) -> None:
    """Count each point in its cell, and keep the first point of each cell in `firsts`.

    `window` is the left, right, bottom and top of the grid. Points with a NaN are passed over.
    """
    height, width = counts.shape
    left, bottom = window[0], window[2]
    across, up = width / (window[1] - left), height / (window[3] - bottom)
    for i in range(len(x)):
        column, row = (x[i] - left) * across, (y[i] - bottom) * up
        if column > -1.0 and row > -1.0:
            j, k = int(min(row, height - 1.0)), int(min(column, width - 1.0))
            if counts[j, k] == 0:
                firsts[0, j * width + k], firsts[1, j * width + k] = x[i], y[i]
            counts[j, k] += 1


Addresses = Annotated[NDArray[np.int64], types.Array(types.int64, 1, "A", readonly=True)]
ShortVector = Annotated[NDArray[np.int16], types.Array(types.int16, 1, "C")]

MOST_OBJECTS = 2**15 - 1
_TABLE_BITS = 17
TABLE_SIZE = 2**_TABLE_BITS


@kernel
def number_objects(
    addresses: Addresses, table: ShortVector, known: IntVector, firsts: IntVector, out: ShortVector
) -> int:
    """Number each row's object in order of appearance. Return their count, or -1 if too many.

    `table` starts as TABLE_SIZE negative numbers. `known` and `firsts` have room for MOST_OBJECTS,
    and get each one's address and first row.
    """
    count = 0
    for i in range(len(addresses)):
        address = addresses[i]
        place = np.uint64(address * GOLDEN) >> np.uint64(64 - _TABLE_BITS)
        while table[place] >= 0 and known[np.uint64(table[place])] != address:
            place = (place + np.uint64(1)) & np.uint64(TABLE_SIZE - 1)
        if table[place] < 0:
            if count == MOST_OBJECTS:
                return -1
            table[place], known[count], firsts[count] = count, address, i
            count += 1
        out[i] = table[place]
    return count


@kernel
def put_slots(codes: ReadCodes, slot_of_code: ReadIntVector, term: int, slots: IntMatrix) -> None:
    """Fill one term's column of `slots`. The code -1, of a row left out, counts as the last."""
    last = np.uint64(len(slot_of_code) - 1)
    for i in range(len(codes)):
        slots[i, term] = slot_of_code[min(np.uint64(codes[i]), last)] if len(slot_of_code) else -1


N_POWERS = 4


@reduction
def _add_powers(
    column: ReadVector, scale: float, vector: ReadVector, is_powered: bool, sums: Vector
) -> None:
    first = second = third = fourth = 0.0
    if is_powered:
        for i in range(len(vector)):
            value = column[i] * scale
            square = value * value
            term = vector[i] * square
            first += vector[i] * value
            second += term
            third += term * value
            fourth += term * square
    else:
        for i in range(len(vector)):
            first += vector[i] * column[i]
        first *= scale
    sums[0] += first
    sums[1] += second
    sums[2] += third
    sums[3] += fourth


@kernel
def add_power_sums(
    chunk: Chunk,
    shift: ReadVector,
    scales: ReadVector,
    extra: ReadMatrix,
    vectors: ReadMatrix,
    n_powered: int,
    scratch: Scratch,
    sums: Matrix,
) -> None:
    """Add Σᵢ vᵢ(scale · zᵢⱼ)ᵏ for each vector v, column j and power k from 1 to N_POWERS.

    `vectors` is (m, n). `sums` is (slots + extra columns, m · N_POWERS), with the power varying
    fastest. Vectors after the first `n_powered` meet only the first power of a dense slot.
    """
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        start = row - chunk.start
        stop = min(start + BLOCK_ROWS, chunk.stop - chunk.start)
        pack(chunk, row, shift, False, scratch)
        for k in range(len(vectors)):
            vector, place = vectors[k, start:stop], k * N_POWERS
            for slot in range(chunk.n_dense):
                column = scratch.block[slot]
                _add_powers(column, scales[slot], vector, k < n_powered, sums[slot, place:])
            for j in range(len(extra)):
                _add_powers(extra[j, start:], 1.0, vector, True, sums[len(shift) + j, place:])
    for i in range(len(chunk.entry_starts) - 1):
        for at in range(chunk.entry_starts[i], chunk.entry_starts[i + 1]):
            slot = chunk.entry_slots[at]
            for k in range(len(vectors) if slot >= 0 else 0):
                term = vectors[k, i]
                for power in range(N_POWERS if term != 0.0 else 0):
                    term *= chunk.entry_values[at] * scales[slot]
                    sums[slot, k * N_POWERS + power] += term


@kernel
def hash_texts(content: ReadBytes, starts: ReadIntVector, out: IntVector) -> None:
    """Give each text, which is a run of `content`, its FNV-1a hash."""
    for i in range(len(out)):
        value = np.int64(-3750763034362895579)
        for at in range(starts[i], starts[i + 1]):
            value = (value ^ np.int64(content[np.uint64(at)])) * 1099511628211
        out[i] = value
