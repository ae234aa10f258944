"""Copying chosen rows out of the blocks."""

from __future__ import annotations

from fastreg.kernels.jit import Matrix, ReadIntVector, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.rows.chunk import BLOCK_ROWS, Chunk, Scratch
from fastreg.kernels.rows.pack import pack


@inner
def copy_row(block: ReadMatrix, i: int, out: Vector) -> None:
    for slot in range(len(out)):
        out[slot] = block[slot, i]


@kernel
def pick_rows(
    chunk: Chunk, shift: ReadVector, places: ReadIntVector, scratch: Scratch, out: Matrix
) -> None:
    """Copy the shifted dense slots of some of the chunk's rows, whose `places` rise."""
    first = -BLOCK_ROWS
    for k in range(len(places)):
        if places[k] >= first + BLOCK_ROWS:
            first = places[k]
            pack(chunk, first, shift, False, scratch)
        copy_row(scratch.block, places[k] - first, out[k])
