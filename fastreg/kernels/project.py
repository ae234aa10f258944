"""Linear combinations of each row's columns: predictions, leverage, and changes of basis."""

from __future__ import annotations

from typing import Any

from fastreg.kernels.chunk import BLOCK_ROWS, SPARE, TILE, Chunk, Scratch
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.pack import emit_prefetch_share, pack
from fastreg.kernels.simd import LANES, REGISTERS, Code, Value, Variable, vectorised

_VECTORS = REGISTERS // (2 * TILE)  # of rows at once; the sums take half of the registers


@vectorised()
def combine(
    code: Code, scratch: Any, count: Value, directions: Any, first: Value, begin: Value, end: Value
) -> None:
    """Put TILE combinations of slots `begin` to `end` in the block's spare lines."""
    block, step = scratch.block, _VECTORS * LANES
    spare = block.shape[0] - SPARE
    n_steps = (count + (step - 1)) / step
    with code.loop(0, count, step) as row:
        turn = first / TILE * n_steps + row / step
        emit_prefetch_share(code, scratch.ahead, turn, directions.shape[0] / TILE * n_steps)
        sums = {(i, v): Variable(code.splat(0.0)) for i in range(TILE) for v in range(_VECTORS)}
        with code.loop(begin, end) as slot:
            for (i, v), total in sums.items():
                values = block.load((slot, row + v * LANES))
                total.value = code.math("fmuladd", directions[first + i, slot], values, total.value)
        for (i, v), total in sums.items():
            block.store((spare + i, row + v * LANES), total.value)


@inner
def _is_unused(directions: ReadMatrix, first: int, slot: int) -> bool:
    used = False
    for line in range(first, first + TILE):
        used |= directions[line, slot] != 0.0
    return not used


@inner
def combine_sparse(
    chunk: Chunk, offset: int, count: int, directions: ReadMatrix, first: int, block: Matrix
) -> None:
    spare = len(block) - SPARE
    for i in range(count):
        for at in range(chunk.entry_starts[offset + i], chunk.entry_starts[offset + i + 1]):
            slot, value = chunk.entry_slots[at], block[0, i] * chunk.entry_values[at]
            if slot >= 0 and block[0, i] != 0.0:
                for j in range(TILE):
                    block[spare + j, i] += directions[first + j, slot] * value


@kernel
def project(
    chunk: Chunk,
    shift: ReadVector,
    directions: ReadMatrix,
    scratch: Scratch,
    values: Matrix,
    values_start: int,
    squares: Vector,
) -> int:
    """Multiply each shifted, unweighted row by `directions`, and return the chunk's hash.

    `directions` has a multiple of TILE lines and a column for each slot. The results of the first
    lines go to `values` from column `values_start` on; the squares of the rest are added to
    `squares`, unless it is empty.
    """
    block, checksum = scratch.block, 0
    spare = len(block) - SPARE
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, offset = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, shift, False, scratch)
        for first in range(0, len(directions), TILE):
            # The first tile reads every slot, so that it reveals a NaN in any of them.
            begin, end = 0, chunk.n_dense
            while first and end and _is_unused(directions, first, end - 1):
                end -= 1
            while first and begin < end and _is_unused(directions, first, begin):
                begin += 1
            combine(scratch, count, directions, first, begin, end)
            if len(chunk.entry_starts):
                combine_sparse(chunk, offset, count, directions, first, block)
            for line in range(first, first + TILE):
                result = block[spare + line - first]
                if line < len(values):
                    out = values[line, values_start + offset :]
                    for i in range(count):
                        out[i] = result[i]
                elif len(squares):
                    out = squares[offset:]
                    for i in range(count):
                        out[i] += result[i] * result[i]
    return checksum


@kernel
def add_sparse_forms(chunk: Chunk, form: ReadMatrix, out: Vector) -> None:
    """Add to `out` a quadratic form in each row's sparse columns."""
    slots, values = chunk.entry_slots, chunk.entry_values
    base = (chunk.n_dense + TILE - 1) // TILE * TILE
    for i in range(len(out)):
        for a in range(chunk.entry_starts[i], chunk.entry_starts[i + 1]):
            for b in range(chunk.entry_starts[i], chunk.entry_starts[i + 1]):
                if slots[a] >= 0 and slots[b] >= 0:
                    out[i] += values[a] * values[b] * form[slots[a] - base, slots[b] - base]
