"""Products of the predictors with many responses, and of each response with itself alone."""

from __future__ import annotations

from typing import Any

from fastreg.kernels.chunk import BLOCK_ROWS, SPARE, TILE, Chunk, Scratch
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, kernel
from fastreg.kernels.pack import emit_prefetch_share, pack
from fastreg.kernels.products import add_row, emit_tile
from fastreg.kernels.refine import shifted_dot, take_step
from fastreg.kernels.simd import LANES, Code, Value, Variable, vectorised


@vectorised()
def _add_dense_cross(
    code: Code, scratch: Any, count: Value, n_leading: Value, cross: Any, sum_sq: Any
) -> None:
    block, size = scratch.block, scratch.block.shape[0] - SPARE
    first, n_tops = n_leading & -TILE, (n_leading + (TILE - 1)) / TILE
    n_tiles, turn = (size - first) / TILE * n_tops, Variable(code.value(0))
    with code.loop(first, size, TILE) as left:
        with code.loop(0, n_leading, TILE) as top:
            emit_prefetch_share(code, scratch.ahead, turn.value, n_tiles)
            turn.value += 1
            emit_tile(code, block, count, cross, top, left, top)
        sums = [Variable(code.splat(0.0)) for _ in range(TILE)]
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
    """Add the products of the dense slots from `n_leading` on, and return the chunk's hash.

    `cross` has a line for each slot and a column for each dense one. Of its lines, only those of
    the leading and the sparse slots mean anything.
    """
    block, checksum = scratch.block, 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, offset = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, shift, True, scratch)
        _add_dense_cross(scratch, count, n_leading, cross, sum_sq)
        for i in range(count if len(chunk.entry_starts) else 0):
            for at in range(chunk.entry_starts[offset + i], chunk.entry_starts[offset + i + 1]):
                slot, value = chunk.entry_slots[at], block[0, i] * chunk.entry_values[at]
                if slot >= 0 and block[0, i] != 0.0:
                    add_row(cross, slot, value, block, i, chunk.n_dense)
    return checksum


@kernel
def unshift_directions(shifts: ReadMatrix, directions: Matrix) -> None:
    """Make each line, which combines columns less its line of `shifts`, combine them unshifted."""
    for j in range(len(directions)):
        high, low = shifted_dot(-directions[j, 0], directions[j], shifts[j])
        directions[j, 0] = -(high + low)


@kernel
def take_steps(
    parts: ReadMatrix,
    shifts: ReadMatrix,
    basis: Matrix,
    lower: ReadMatrix,
    directions: Matrix,
    shifted: Matrix,
    falls: Vector,
    work: Matrix,
) -> None:
    """Apply `take_step` to each line of `directions`, which has an equal share of `parts`.

    `shifted` gets the lines that make the same residuals from the shifted columns.
    """
    n_parts, last = len(parts) // len(directions), len(basis) - 1
    for j in range(len(directions)):
        own = parts[j * n_parts : (j + 1) * n_parts]
        falls[j] = take_step(own, shifts[j], basis, lower, directions[j], work)
        for k in range(last):
            shifted[j, k] = basis[last, k]
