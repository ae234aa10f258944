"""Linear combinations of each row's columns: predictions, leverage, and changes of basis."""

from __future__ import annotations

import numpy as np

from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.rows.chunk import (
    BLOCK_ROWS,
    KEYS,
    SPARE,
    TILE,
    Chunk,
    Scratch,
    ScratchBuffers,
    entry_at,
    entry_span,
    padded,
)
from fastreg.kernels.rows.pack import FINE, emit_prefetch, pack
from fastreg.kernels.simd import LANES, REGISTERS, Buffer, Code, Register, Value, vectorised

_VECTORS = REGISTERS // (2 * TILE)  # of rows at once; the sums take half of the registers
_SQUARES = KEYS  # a block's keys are spent once it is packed


@vectorised()
def _combine_tile(
    code: Code,
    scratch: ScratchBuffers,
    count: Value,
    directions: Buffer,
    first: Value,
    begin: Value,
    end: Value,
    done: Value,
    work: Value,
    squared: Value,
) -> None:
    """Like `combine`, but if `squared`, add the results' squares to the _SQUARES slot instead.

    The block's tiles read `work` slots in all, and the earlier ones `done`. Prefetches are spread
    in that proportion, because a burst of them stalls the arithmetic.
    """
    block, step = scratch.block, _VECTORS * LANES
    spare, squares = block.shape[0] - SPARE, block.shape[0] - _SQUARES
    n_steps, whole = (count + (step - 1)) / step, scratch.ahead.shape[0] << FINE
    fetched, last = Register(done * whole / work), (done + end - begin) * whole / work
    share = (last - fetched.value + n_steps - 1) / n_steps
    with code.loop(0, count, step) as row:
        following = code.math("smin", fetched.value + share, last)
        emit_prefetch(code, scratch.ahead, fetched.value, following)
        fetched.value = following
        sums = {(i, v): Register(code.splat(0.0)) for i in range(TILE) for v in range(_VECTORS)}
        with code.loop(begin, end) as slot:
            for (i, v), total in sums.items():
                values = block.load((slot, row + v * LANES))
                total.value = code.math("fmuladd", directions[first + i, slot], values, total.value)
        with code.when(~squared):
            for (i, v), total in sums.items():
                block.store((spare + i, row + v * LANES), total.value)
        with code.when(squared):
            for v in range(_VECTORS):
                length = block.load((squares, row + v * LANES))
                for i in range(TILE):
                    length = code.math("fmuladd", sums[i, v].value, sums[i, v].value, length)
                block.store((squares, row + v * LANES), length)


@inner
def combine(
    scratch: Scratch, count: int, directions: ReadMatrix, first: int, begin: int, end: int
) -> None:
    """Put directions[first : first + TILE, begin:end] @ block[begin:end] in the spare slots."""
    done, work = first // TILE * (end - begin), len(directions) // TILE * (end - begin)
    _combine_tile(scratch, count, directions, first, begin, end, done, max(work, 1), False)


@inner
def _is_unused(directions: ReadMatrix, first: int, slot: int) -> bool:
    used = False
    for k in range(first, first + TILE):
        used |= directions[k, slot] != 0.0
    return not used


@inner
def _used_slots(directions: ReadMatrix, first: int, n_dense: int) -> tuple[int, int]:
    """Return where a tile's slots begin and end. The first tile reads all, to reveal any NaN."""
    begin, end = 0, n_dense
    while first and end and _is_unused(directions, first, end - 1):
        end -= 1
    while first and begin < end and _is_unused(directions, first, begin):
        begin += 1
    return begin, end


@inner
def combine_sparse(
    chunk: Chunk, offset: int, count: int, directions: ReadMatrix, first: int, block: Matrix
) -> None:
    """Add the sparse slots' part to what `combine` left in the spare slots."""
    spare = len(block) - SPARE
    out, tile = block[spare:], directions[first:]
    for i in range(count):
        root = block[0, i]
        if root != 0.0:
            a, b, c, d = out[0, i], out[1, i], out[2, i], out[3, i]  # a TILE, in registers
            for at in range(*entry_span(chunk, offset + i)):
                slot, own = entry_at(chunk, at)
                value = root * own
                a, b = a + tile[0, slot] * value, b + tile[1, slot] * value
                c, d = c + tile[2, slot] * value, d + tile[3, slot] * value
            out[0, i], out[1, i], out[2, i], out[3, i] = a, b, c, d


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
    """Compute D zᵢ for each shifted, unweighted row, and return the chunk's hash.

    D is `directions`: (a multiple of TILE, slots). The first `len(values)` results go to
    `values[:, values_start + i]`. The sum of the squares of the rest goes to `squares[i]`, unless
    that is empty: it is zᵢᵀ(ZᵀWZ)⁻¹zᵢ if those rows of D whiten the columns.
    """
    block, checksum = scratch.block, 0
    spare, lengths = len(block) - SPARE, block[len(block) - _SQUARES]
    is_dense, work = len(chunk.entry_starts) == 0, 0
    for first in range(0, len(directions), TILE):
        begin, end = _used_slots(directions, first, chunk.n_dense)
        work += end - begin
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, offset, done = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start, 0
        checksum += pack(chunk, row, shift, False, scratch)
        for i in range(BLOCK_ROWS):
            lengths[i] = 0.0
        for first in range(0, len(directions), TILE):
            begin, end = _used_slots(directions, first, chunk.n_dense)
            squared = is_dense and first >= len(values)
            _combine_tile(scratch, count, directions, first, begin, end, done, work, squared)
            done += end - begin
            if squared:
                continue
            if not is_dense:
                combine_sparse(chunk, offset, count, directions, first, block)
            for k in range(first, first + TILE):
                result = block[spare + k - first]
                if k < len(values):
                    out = values[k, values_start + offset :]
                    for i in range(count):
                        out[i] = result[i]
                elif len(squares):
                    for i in range(count):
                        lengths[i] += result[i] * result[i]
        if len(squares):
            out = squares[offset:]
            for i in range(count):
                out[i] = lengths[i]
    return checksum


@kernel
def add_sparse_forms(chunk: Chunk, form: ReadMatrix, out: Vector) -> None:
    """out[i] += sᵢᵀ form sᵢ, where sᵢ is row i's sparse columns. `form` may be empty."""
    base = np.uint64(padded(chunk.n_dense))
    for i in range(len(out) if len(form) else 0):
        total, (first, stop) = out[i], entry_span(chunk, i)
        for a in range(first, stop):
            slot, value = entry_at(chunk, a)
            if slot:
                for b in range(first, stop):
                    other, theirs = entry_at(chunk, b)
                    total += value * theirs * form[slot - base, max(other, base) - base]
        out[i] = total
