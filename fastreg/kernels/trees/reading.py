"""A block of rows as a tree sees it: one line for each feature, a factor as its level's number."""

from __future__ import annotations

from typing import Any, NamedTuple

from fastreg.kernels.chunk import BLOCK_ROWS, SPARE, Chunk, Scratch
from fastreg.kernels.jit import IntVector, Matrix, ReadIntVector, Vector, inner, kernel
from fastreg.kernels.pack import pack
from fastreg.kernels.simd import LANES, Code, Value, Variable, vectorised

TAINT = SPARE  # the line, counted back from a block's end, that is NaN for an unusable row


class Layout(NamedTuple):
    """Features that the chunk holds as sparse entries get the lines after its dense slots."""

    lines: IntVector  # by feature
    entry_lines: IntVector  # by slot
    entry_scales: Vector  # by slot: a level's number, or 1
    n_lines: int
    fills: Vector  # what replaces each feature's NaN; empty if nothing does
    zeros: Vector


@vectorised()
def _taint(code: Code, block: Any, lines: Any, count: Value) -> None:
    with code.loop(0, count, LANES) as row:
        total = Variable(code.splat(0.0))
        with code.loop(0, lines.shape[0]) as feature:
            total.value += block.load((lines[feature], row)) * 0.0
        block.store((block.shape[0] - TAINT, row), total.value)


@inner
def unpack(chunk: Chunk, row: int, layout: Layout, scratch: Scratch) -> int:
    """Fill the block with the rows from `row` on, and return their hash."""
    checksum, block = pack(chunk, row, layout.zeros, False, scratch), scratch.block
    count, offset = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
    for line in range(chunk.n_dense, layout.n_lines):
        for i in range(count):
            block[line, i] = 0.0
    for i in range(count if len(chunk.entry_starts) else 0):
        for at in range(chunk.entry_starts[offset + i], chunk.entry_starts[offset + i + 1]):
            slot = chunk.entry_slots[at]
            if slot >= 0 and block[0, i] != 0.0:
                value = layout.entry_scales[slot] * chunk.entry_values[at]
                block[layout.entry_lines[slot], i] = value
    for feature in range(len(layout.fills)):
        values, fill = block[layout.lines[feature]], layout.fills[feature]
        for i in range(count):
            values[i] = values[i] if values[i] == values[i] else fill
    _taint(block, layout.lines, count)
    return checksum


@kernel
def copy_features(
    chunk: Chunk, layout: Layout, scratch: Scratch, picked: ReadIntVector, out: Matrix, first: int
) -> tuple[int, bool]:
    """Write a line of `out` for each feature, from column `first` on.

    Takes the `picked` rows, or else all. Returns their hash, and whether all are finite.
    """
    block, checksum, is_finite = scratch.block, 0, True
    n_blocks = (chunk.stop - chunk.start + BLOCK_ROWS - 1) // BLOCK_ROWS
    for turn in range(len(picked) or n_blocks):
        row = picked[turn] if len(picked) else chunk.start + turn * BLOCK_ROWS
        stop = row + 1 if len(picked) else chunk.stop
        part = Chunk(
            chunk.table, chunk.start, stop, chunk.n_dense, chunk.weighted, chunk.keep,
            chunk.entry_starts, chunk.entry_slots, chunk.entry_values,
        )  # fmt: skip
        checksum += unpack(part, row, layout, scratch)
        count = min(stop - row, BLOCK_ROWS)
        for feature in range(len(layout.lines)):
            values, target = block[layout.lines[feature]], out[feature, first:]
            for i in range(count):
                target[i] = values[i]
        for i in range(count):
            is_finite &= block[len(block) - TAINT, i] == 0.0
        first += count
    return checksum, is_finite
