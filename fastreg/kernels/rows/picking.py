"""Copying chosen rows out of the blocks."""

from __future__ import annotations

from fastreg.kernels.jit import Matrix, ReadIntVector, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.rows.chunk import BLOCK_ROWS, Chunk, Scratch
from fastreg.kernels.rows.pack import pack, up_to

_CROWD = 8  # rows that cost as much to pack singly as a whole block does


@inner
def copy_row(block: ReadMatrix, i: int, out: Vector) -> None:
    for slot in range(len(out)):
        out[slot] = block[slot, i]


@kernel
def pick_rows(
    chunk: Chunk, shift: ReadVector, places: ReadIntVector, scratch: Scratch, out: Matrix
) -> None:
    """Copy the shifted dense slots of some of the chunk's rows, whose `places` rise."""
    first, stop = 0, 0
    for k in range(len(places)):
        if places[k] >= stop:
            first = places[k]
            is_crowded = k + _CROWD < len(places) and places[k + _CROWD] < first + BLOCK_ROWS
            stop = min(first + BLOCK_ROWS, chunk.stop) if is_crowded else first + 1
            pack(up_to(chunk, stop), first, shift, False, scratch)
        copy_row(scratch.block, places[k] - first, out[k])
