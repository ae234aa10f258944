"""Rows less their levels' effects, and their sums by level.

A *table* has a row for each level of each factor, and a column for each position, padded to whole
vectors. `codes` is (factors, n), and holds rows of the table. These kernels turn each packed block
back into rows, so that all of a row's columns meet its level in one instruction.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from fastreg.kernels.jit import (
    CodeMatrix,
    IntVector,
    Matrix,
    ReadCodeMatrix,
    ReadMatrix,
    ReadVector,
    Vector,
    inner,
    kernel,
)
from fastreg.kernels.rows.chunk import (
    BLOCK_ROWS,
    WEIGHT,
    Chunk,
    Scratch,
    ScratchBuffers,
    entry_at,
    entry_span,
)
from fastreg.kernels.rows.pack import emit_prefetch_share, pack
from fastreg.kernels.simd import I64, LANES, Buffer, Code, Register, Value, transpose, vectorised

_AHEAD = 24  # rows, whose levels are fetched early
_RUNS = 4


class Within(NamedTuple):
    """What turns a packed block into rows zᵢ − shift − Σ table[codes[:, i]]."""

    slots: IntVector  # of each position in the block; an empty slot if it is not dense
    positions: IntVector  # of each slot; empty leaves out the sparse ones
    zeros: Vector  # for each slot
    shift: Vector
    codes: ReadCodeMatrix
    table: ReadMatrix  # with no rows, nothing is taken


class _WithinBuffers(Protocol):
    slots: Buffer
    shift: Buffer
    codes: Buffer
    table: Buffer


@vectorised()
def _unpack(
    code: Code, scratch: ScratchBuffers, count: Value, within: _WithinBuffers, out: Buffer
) -> None:
    """Write whole squares, so `out` needs rows up to a multiple of LANES."""
    n_squares = out.shape[1] / LANES * (BLOCK_ROWS // LANES)
    with code.loop(0, out.shape[1], LANES) as first:
        slots, shift = [within.slots[first + j] for j in range(LANES)], within.shift.load(first)
        with code.loop(0, count, LANES) as row:
            with code.when((row & (BLOCK_ROWS // 4 - 1)).equals(0)):
                turn = (first / LANES * BLOCK_ROWS + row) / (BLOCK_ROWS // 4)
                emit_prefetch_share(
                    code, scratch.ahead, turn, n_squares * LANES / (BLOCK_ROWS // 4)
                )
            square = transpose([scratch.block.load((slot, row)) for slot in slots])
            for i, values in enumerate(square):
                out.store((row + i, first), values - shift)


@vectorised()
def _subtract_levels(
    code: Code, within: _WithinBuffers, row: Value, count: Value, out: Buffer
) -> None:
    codes, table = within.codes, within.table
    with (
        code.loop(0, codes.shape[0]) as factor,
        code.loop(0, out.shape[1], LANES) as first,
        code.loop(0, count) as i,
    ):
        later = code.math("smin", row + i + _AHEAD, codes.shape[1] - 1)
        code.prefetch(table.address((codes[factor, later].cast("sext", I64), first)))
        level = codes[factor, row + i].cast("sext", I64)
        out.store((i, first), out.load((i, first)) - table.load((level, first)))


@inner
def _within_block(chunk: Chunk, row: int, within: Within, scratch: Scratch, out: Matrix) -> int:
    count = min(chunk.stop - row, BLOCK_ROWS)
    checksum = pack(chunk, row, within.zeros, False, scratch)
    _unpack(scratch, count, within, out)
    for i in range(count if len(chunk.entry_starts) and len(within.positions) else 0):
        if scratch.block[0, i]:
            for at in range(*entry_span(chunk, row - chunk.start + i)):
                slot, value = entry_at(chunk, at)
                out[i, np.uint64(within.positions[slot])] += value
    if len(within.table):
        _subtract_levels(within, row, count, out)
    return checksum


@kernel
def fill_within(chunk: Chunk, within: Within, scratch: Scratch, out: Matrix) -> None:
    """Write the chunk's rows less their effects. `out` has up to LANES − 1 spare rows."""
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        _within_block(chunk, row, within, scratch, out[row - chunk.start :])


@vectorised()
def _weigh(code: Code, block: Buffer, count: Value, rows: Buffer, sum_sq: Buffer) -> None:
    with code.loop(0, rows.shape[1], LANES) as first:
        totals = [Register(code.splat(0.0)) for _ in range(2)]
        with code.loop(0, count, 2) as pair:  # past the end, weights are zero
            for k, total in enumerate(totals):
                values = rows.load((pair + k, first))
                weighted = values * block[block.shape[0] - WEIGHT, pair + k]
                total.value = code.math("fmuladd", weighted, values, total.value)
                rows.store((pair + k, first), weighted)
        sum_sq.store(first, sum_sq.load(first) + (totals[0].value + totals[1].value))


@vectorised()
def _add_to_levels(
    code: Code, rows: Buffer, count: Value, codes: Buffer, lowest: Value, sums: Buffer
) -> None:
    """Runs of the block take turns, since in sorted rows each addition would wait for the last."""
    length = BLOCK_ROWS // _RUNS
    with code.loop(0, rows.shape[1], LANES) as first, code.loop(0, length) as turn:
        for i in (turn + run * length for run in range(_RUNS)):
            later = codes[code.math("smin", i + BLOCK_ROWS, codes.shape[0] - 1)].cast("sext", I64)
            code.prefetch(sums.address((later - lowest, first)))
            level = codes[code.math("smin", i, count - 1)].cast("sext", I64) - lowest
            with code.when((i < count) & (level >= 0) & (level < sums.shape[0])):
                sums.store((level, first), sums.load((level, first)) + rows.load((i, first)))


class LevelSums(NamedTuple):
    """Σ w z by level, from the table's row `lowest` for the first factor and `rest_from` on."""

    first: Matrix
    lowest: int
    rest: Matrix
    rest_from: int
    sum_sq: Vector  # Σ w z² by position


@kernel
def add_level_sums(
    chunk: Chunk,
    within: Within,
    weights: ReadVector,
    scratch: Scratch,
    rows: Matrix,
    sums: LevelSums,
) -> int:
    """Add up the chunk's rows less their effects, and return its hash.

    `rows` is room for a block. Any `weights`, by row of the data and of either sign, replace the
    chunk's. Levels outside `sums` are passed over.
    """
    checksum, codes = 0, within.codes
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count = min(chunk.stop - row, BLOCK_ROWS)
        checksum += _within_block(chunk, row, within, scratch, rows)
        given, own_weights = weights[row:], scratch.block[len(scratch.block) - WEIGHT]
        for i in range(count if len(weights) else 0):
            own_weights[i] = given[i]
        _weigh(scratch.block, count, rows, sums.sum_sq)
        for factor in range(len(codes)):
            own, lowest = (sums.rest, sums.rest_from) if factor else (sums.first, sums.lowest)
            _add_to_levels(rows, count, codes[factor, row:], lowest, own)
    return checksum


@kernel
def add_effects(codes: CodeMatrix, start: int, effects: ReadVector, out: Vector) -> None:
    """out[i] += Σ effects[codes[:, start + i]]."""
    for factor in range(len(codes)):
        own = codes[factor, start:]
        for i in range(len(out)):
            out[i] += effects[np.uint32(own[i])]
