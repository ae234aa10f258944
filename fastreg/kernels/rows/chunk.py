"""What kernels know of the caller's rows, and the scratch space that they unpack them into.

A *block* is up to BLOCK_ROWS rows, transposed: `block[slot]` is one column of them. In kernels'
docstrings Z is the (n, s) matrix of those columns less their shifts, W is the diagonal matrix of
weights, and the Gram matrix is ZᵀWZ.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numba import types
from numpy.typing import NDArray

from fastreg.kernels.jit import Flags, IntMatrix, IntVector, Matrix, Vector, anywhere
from fastreg.kernels.simd import F64, I64, Buffer, Code, Value, vectorised

# Storage that kernels read where it lies. A dtype's position here is its code in a table.
DTYPES = tuple(map(np.dtype, ("f8", "f4", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")))

# A table has a row for each group of equally spaced columns, with strides in bytes.
ADDRESS, ROW_STRIDE, COLUMN_STRIDE, WIDTH, DTYPE = range(5)

TILE = 4  # columns on each side of a register tile
BLOCK_ROWS = 256
BLOCK_LENGTH = BLOCK_ROWS + 8  # the gap keeps columns out of each other's cache sets

# Slots after a block's columns, counted back from its end. A tile's worth is spare for any use.
KEYS, SCALE, WEIGHT = 1, 2, 3
SPARE = WEIGHT + TILE


class Chunk(NamedTuple):
    """Rows `start` to `stop` of the data.

    Columns are known by slot: 0 is the constant, the table's columns follow, and the sparse
    columns begin at the next multiple of `TILE`.
    """

    table: IntMatrix  # addresses are those of row 0; the last group is the weights, if any
    start: int
    stop: int
    n_dense: int  # with the constant
    weighted: bool
    keep: Flags  # for these rows; empty keeps all
    entry_starts: IntVector  # the sparse columns of these rows in CSR form; empty if none
    entry_slots: IntVector  # negative for no entry
    entry_values: Vector


class Scratch(NamedTuple):
    """One thread's working space. It starts as zeros."""

    block: Matrix  # (padded dense slots + SPARE, BLOCK_LENGTH)
    ahead: IntMatrix  # for each slot, a share of the next block to prefetch: address, step, count


class ChunkBuffers(Protocol):
    """A `Chunk` as a code generator receives it."""

    table: Buffer
    start: Value
    stop: Value
    n_dense: Value
    weighted: Value
    keep: Buffer
    entry_starts: Buffer
    entry_slots: Buffer
    entry_values: Buffer


class ScratchBuffers(Protocol):
    """A `Scratch` as a code generator receives it."""

    block: Buffer
    ahead: Buffer


@anywhere
def padded(n_slots: int) -> int:
    return -(-n_slots // TILE) * TILE


def aligned_matrix(
    n_rows: int, width: int, *, make: Callable[[int], NDArray[np.float64]] = np.zeros
) -> NDArray[np.float64]:
    """Make a matrix whose vectors do not straddle cache lines."""
    memory = make(n_rows * width + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + n_rows * width].reshape(n_rows, width)


def new_scratch(n_dense: int) -> Scratch:
    return Scratch(
        aligned_matrix(padded(n_dense) + SPARE, BLOCK_LENGTH), np.zeros((n_dense, 3), np.int64)
    )


@vectorised(types.UniTuple(types.uint64, 2))
def entry_span(code: Code, chunk: ChunkBuffers, row: Value) -> tuple[Value, Value]:
    """Return where the entries of a row, counted from the chunk's start, begin and end."""
    return chunk.entry_starts[row], chunk.entry_starts[row + 1]


@vectorised(types.Tuple((types.uint64, types.float64)))
def entry_at(code: Code, chunk: ChunkBuffers, at: Value) -> tuple[Value, Value]:
    """Return an entry's slot and value. Where there is none, they are the constant's and zero."""
    slot = chunk.entry_slots[at]
    mask = (slot >= 0).cast("sext", I64)
    return slot & mask, (chunk.entry_values[at].cast("bitcast", I64) & mask).cast("bitcast", F64)
