"""The Gram matrix ZᵀWZ of the shifted columns: the pass that everything else stands on."""

from __future__ import annotations

import math

import numpy as np
from numba import types

from fastreg.kernels.elementary import EXPONENT_OF_ONE, MANTISSA
from fastreg.kernels.jit import Matrix, ReadIntVector, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.rows.chunk import (
    BLOCK_ROWS,
    SPARE,
    TILE,
    WEIGHT,
    Chunk,
    Scratch,
    ScratchBuffers,
    entry_at,
    entry_span,
)
from fastreg.kernels.rows.pack import emit_prefetch_share, pack
from fastreg.kernels.simd import (
    FLOATS,
    INTEGERS,
    LANES,
    REGISTERS,
    Buffer,
    Code,
    Register,
    Value,
    lane_sums,
    vectorised,
)

_PANEL = 2 * TILE  # columns that stay in the first-level cache while the others stream past
_TILE_ROWS = TILE if REGISTERS == 32 else TILE // 2  # sums and operands must fit in registers


def emit_tile(
    code: Code, block: Buffer, count: Value, gram: Buffer, top: Value, left: Value, out_row: Value
) -> None:
    """gram[out_row + i, left + j] += block[top + i] · block[left + j], for i and j below TILE."""
    diagonal = left is top
    for first in range(0, TILE, _TILE_ROWS):
        cells = [(i, j) for i in range(first, first + _TILE_ROWS) for j in range(TILE)]
        sums = {cell: Register(code.splat(0.0)) for cell in cells}
        with code.loop(0, count, LANES) as row:
            for (i, j), total in sums.items():
                if j <= i or not diagonal:
                    a, b = block.load((top + i, row)), block.load((left + j, row))
                    total.value = code.math("fmuladd", a, b, total.value)
        packed = lane_sums([total.value for total in sums.values()])
        run = min(LANES, TILE)
        for position in range(0, len(cells), run):
            vector, lane = packed[position // LANES], position % LANES
            cell = out_row + cells[position][0], left + cells[position][1]
            gram.store(cell, gram.load(cell, run) + vector.shuffle(vector, range(lane, lane + run)))


@vectorised()
def add_dense(code: Code, scratch: ScratchBuffers, count: Value, gram: Buffer) -> None:
    """Add block @ blockᵀ to the lower triangle, prefetching evenly between the tiles."""
    block, size = scratch.block, scratch.block.shape[0] - SPARE
    n_tiles = (size + TILE) * size / (2 * TILE * TILE)
    turn = Register(code.value(0))
    with (
        code.loop(0, size, _PANEL) as panel,
        code.loop(panel, size, TILE) as top,
        code.loop(panel, code.math("smin", panel + _PANEL, top + 1), TILE) as left,
    ):
        emit_prefetch_share(code, scratch.ahead, turn.value, n_tiles)
        turn.value += 1
        with code.either(left.equals(top)) as (on_diagonal, below):
            with on_diagonal:
                emit_tile(code, block, count, gram, top, top, top)
            with below:
                emit_tile(code, block, count, gram, top, left, top)


@inner
def add_sparse(
    chunk: Chunk, offset: int, begin: int, end: int, block: Matrix, gram: Matrix
) -> None:
    """Add the block's rows `begin` to `end` to the sparse slots' rows of the Gram matrix.

    For a factor's dummies, those are its levels' sums and counts. Slot 0 of the block holds √w.
    """
    for i in range(begin, end):
        root = block[0, np.uint64(i)]
        if root == 0.0:
            continue
        first, stop = entry_span(chunk, offset + i)
        for at in range(first, stop):
            slot, own = entry_at(chunk, at)
            if not slot:
                continue
            value = root * own
            add_row(gram, slot, value, block, i, chunk.n_dense)
            gram[slot, slot] += value * value
            for before in range(first, at):
                other, theirs = entry_at(chunk, before)
                # No entry adds zero to the upper triangle, so that `add_row` never waits for it.
                larger = max(slot, other) * np.uint64(other > 0)
                gram[larger, slot + other - larger] += value * (root * theirs)


@vectorised()
def add_row(
    code: Code, gram: Buffer, slot: Value, value: Value, block: Buffer, row: Value, n_dense: Value
) -> None:
    """gram[slot, j] += value · block[j, row], for each dense slot j."""
    with code.loop(0, n_dense, TILE) as first:
        cells = [block[first + j, row] for j in range(TILE)]
        total = code.math("fmuladd", code.vector(cells), value, gram.load((slot, first), TILE))
        gram.store((slot, first), total)


@kernel
def complete_gram(lower: ReadMatrix, slots: ReadIntVector, out: Matrix) -> None:
    """Fill `out` by position from a lower triangle by slot, in squares that stay in cache."""
    size, side = len(slots), 32
    for top in range(0, size, side):
        for left in range(0, top + 1, side):
            for i in range(top, min(top + side, size)):
                for j in range(left, min(left + side, size)):
                    out[i, j] = out[j, i] = lower[max(slots[i], slots[j]), min(slots[i], slots[j])]


@vectorised(types.UniTuple(types.float64, 3))
def tally_weights(code: Code, block: Buffer, count: Value) -> tuple[Value, ...]:
    """Count the positive weights, and give their product as a mantissa and an exponent."""
    n_positive, exponent = Register(code.splat(0.0)), Register(code.splat(0))
    mantissa = Register(code.splat(1.0))
    with code.loop(0, count, LANES) as row:
        weight = block.load((block.shape[0] - WEIGHT, row))
        bits = code.select(weight > 0.0, weight, 1.0).cast("bitcast", INTEGERS)
        n_positive.value += code.select(weight > 0.0, 1.0, 0.0)
        exponent.value += (bits >> 52) - EXPONENT_OF_ONE
        mantissa.value *= (bits & MANTISSA | EXPONENT_OF_ONE << 52).cast("bitcast", FLOATS)
    product = mantissa.value.fold(Value.__mul__)
    return n_positive.value.fold(), product, exponent.value.cast("sitofp", FLOATS).fold()


@kernel
def add_products(
    chunk: Chunk, shift: ReadVector, scratch: Scratch, gram: Matrix
) -> tuple[int, float, float]:
    """Add the chunk's ZᵀWZ to the lower triangle of `gram`, which is square in the padded slots.

    Returns the chunk's hash, its number of positive weights, and Σ log w over those.
    """
    checksum, n_positive, log_weights = 0, 0.0, 0.0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count = min(chunk.stop - row, BLOCK_ROWS)
        checksum += pack(chunk, row, shift, True, scratch)
        add_dense(scratch, count, gram)
        if len(chunk.entry_starts):
            add_sparse(chunk, row - chunk.start, 0, count, scratch.block, gram)
        if chunk.weighted or len(chunk.keep):
            positive, mantissa, exponent = tally_weights(scratch.block, count)
            n_positive += positive
            log_weights += math.log(mantissa) + exponent * math.log(2.0)
        else:
            n_positive += count
    return checksum, n_positive, log_weights


@vectorised()
def add_dense_cross(
    code: Code,
    scratch: ScratchBuffers,
    count: Value,
    n_leading: Value,
    cross: Buffer,
    sum_sq: Buffer,
) -> None:
    block, size = scratch.block, scratch.block.shape[0] - SPARE
    first, n_tops = n_leading & -TILE, (n_leading + (TILE - 1)) / TILE
    n_tiles, turn = (size - first) / TILE * n_tops, Register(code.value(0))
    with code.loop(first, size, TILE) as left:
        with code.loop(0, n_leading, TILE) as top:
            emit_prefetch_share(code, scratch.ahead, turn.value, n_tiles)
            turn.value += 1
            emit_tile(code, block, count, cross, top, left, top)
        sums = [Register(code.splat(0.0)) for _ in range(TILE)]
        with code.loop(0, count, LANES) as row:
            for j, total in enumerate(sums):
                values = block.load((left + j, row))
                total.value = code.math("fmuladd", values, values, total.value)
        added = code.vector([total.value.fold() for total in sums])
        sum_sq.store(left, sum_sq.load(left, TILE) + added)


@kernel
def add_cross_products(
    chunk: Chunk, shift: ReadVector, n_leading: int, scratch: Scratch, cross: Matrix, sum_sq: Vector
) -> int:
    """Add XᵀWY to `cross` and diag(YᵀWY) to `sum_sq`, and return the chunk's hash.

    Y is the shifted dense slots from `n_leading` on, and X the leading and the sparse ones. `cross`
    is (slots, dense slots), and only those entries of it mean anything.
    """
    block, checksum = scratch.block, 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, offset = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, shift, True, scratch)
        add_dense_cross(scratch, count, n_leading, cross, sum_sq)
        for i in range(count if len(chunk.entry_starts) else 0):
            for at in range(chunk.entry_starts[offset + i], chunk.entry_starts[offset + i + 1]):
                slot, value = chunk.entry_slots[at], block[0, i] * chunk.entry_values[at]
                if slot >= 0 and block[0, i] != 0.0:
                    add_row(cross, slot, value, block, i, chunk.n_dense)
    return checksum
