"""Reading rows only to hash them.

Beside `pack`'s hash, which is of every bit read, each kernel gives one of the values alone. That
ignores rows that are left out, and the signs of zero and NaN, which containers do not all keep.
"""

from __future__ import annotations

import numpy as np
from numba import types

from fastreg.kernels.jit import ReadIntVector, ReadVector, kernel
from fastreg.kernels.rows.chunk import (
    BLOCK_ROWS,
    KEYS,
    WEIGHT,
    Chunk,
    Scratch,
    entry_at,
    entry_span,
)
from fastreg.kernels.rows.pack import emit_hash, emit_slot_hash, hash_entry, pack
from fastreg.kernels.simd import INTEGERS, LANES, Buffer, Code, Register, Value, vectorised
from fastreg.kernels.vectors import ReadRowNumbers


@vectorised(types.int64)
def _hash_block(code: Code, block: Buffer, count: Value, n_dense: Value) -> Value:
    height, total = block.shape[0], Register(code.splat(0))
    with code.loop(0, n_dense) as slot:
        source, own = code.select(slot.equals(0), height - WEIGHT, slot), Register(code.splat(0))
        with code.loop(0, count, LANES) as row:
            value, key = block.load((source, row)), block.load((height - KEYS, row))
            bits = code.select(abs(value) > 0.0, value, abs(value)).cast("bitcast", INTEGERS)
            own.value += emit_hash(bits, key.cast("bitcast", INTEGERS))
        total.value += emit_slot_hash(own.value, slot)
    return total.value.fold()


@kernel
def hash_rows(chunk: Chunk, zeros: ReadVector, scratch: Scratch) -> tuple[int, int]:
    """Return the hash of every bit read, and that of the values alone."""
    checksum, of_values = 0, 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count = min(chunk.stop - row, BLOCK_ROWS)
        checksum += pack(chunk, row, zeros, False, scratch)
        of_values += _hash_block(scratch.block, count, chunk.n_dense)
        for i in range(count if len(chunk.entry_starts) else 0):
            for at in range(*entry_span(chunk, row - chunk.start + i)):
                slot, value = entry_at(chunk, at)
                if scratch.block[0, i] and abs(value) > 0.0:
                    of_values += hash_entry(row + i, np.int64(slot), value)
    return checksum, of_values


@kernel
def hash_compressed(
    values: ReadVector, starts: ReadIntVector, rows: ReadRowNumbers, slots: ReadIntVector
) -> tuple[int, int]:
    """Return the part of `hash_rows` that is for the entries of a matrix, compressed by column."""
    checksum, of_values = 0, 0
    for column in range(len(slots)):
        for at in range(starts[column], starts[column + 1]):
            own = hash_entry(np.int64(rows[at]), slots[column], values[at])
            checksum, of_values = checksum + own, of_values + (own if abs(values[at]) > 0.0 else 0)
    return checksum, of_values
