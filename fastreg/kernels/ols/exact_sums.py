"""Gram matrices in double-double, of one run of rows or of a run in each lane.

A *table* is (n, s): each row's weight in the constant's place, then its columns by position. A row
that is left out is all zeros.
"""

from __future__ import annotations

import math

from fastreg.kernels.double_double import emit_lane_total, emit_two_product, emit_two_sum
from fastreg.kernels.jit import (
    IntMatrix,
    Matrix,
    ReadIntVector,
    ReadMatrix,
    ReadVector,
    Vector,
    inlined,
    inner,
    kernel,
    shared,
)
from fastreg.kernels.ols.ols_batched import (
    ORIGIN,
    PENDING,
    Arithmetic,
    ProblemBuffers,
    Problems,
    triangle,
)
from fastreg.kernels.rows.chunk import BLOCK_ROWS, SPARE, WEIGHT, Chunk, Scratch
from fastreg.kernels.rows.gram import tally_weights
from fastreg.kernels.rows.pack import pack
from fastreg.kernels.simd import LANES, Buffer, Code, Register, Value, vectorised


@inlined
def exact_origin(low: float, high: float) -> float:
    """Return a point to take from values in this range that rounds none and enlarges none."""
    if low == high:
        return low
    if 0.0 < low < high:
        return (low + high) - high
    return (low + high) - low if low < high < 0.0 else 0.0


@kernel
def fill_table(
    chunk: Chunk,
    zeros: ReadVector,
    positions: ReadIntVector,
    places: ReadIntVector,
    scratch: Scratch,
    table: Matrix,
) -> int:
    """Write the chunk's rows to these places in a table, or in order, and return their hash.

    `positions` is by slot. A negative place skips its row, and a negative weight becomes NaN.
    """
    block, checksum = scratch.block, 0
    weights, is_sparse = block[len(block) - WEIGHT], table.shape[1] > chunk.n_dense
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, offset = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, zeros, False, scratch)
        for i in range(count):
            place = places[offset + i] if len(places) else offset + i
            if place < 0:
                continue
            target = table[place]
            for j in range(len(target) if is_sparse else 0):
                target[j] = 0.0
            target[0] = weights[i] if weights[i] >= 0.0 else math.nan
            for slot in range(1, chunk.n_dense):
                target[positions[slot] & 0xFFFFFFFF] = block[
                    slot, i
                ]  # masked, so never from the end
            if is_sparse and block[0, i] != 0.0:
                for at in range(chunk.entry_starts[offset + i], chunk.entry_starts[offset + i + 1]):
                    if chunk.entry_slots[at] >= 0:
                        target[positions[chunk.entry_slots[at]]] = chunk.entry_values[at]
    return checksum


@vectorised()
def _widen_to_block(code: Code, block: Buffer, count: Value, low: Buffer, high: Buffer) -> None:
    with code.loop(1, low.shape[0]) as slot:
        least, most = Register(code.splat(low[slot])), Register(code.splat(high[slot]))
        with code.loop(0, count, LANES) as row:
            value, is_used = (
                block.load((slot, row)),
                block.load((block.shape[0] - WEIGHT, row)) > 0.0,
            )
            least.value = code.select(is_used & (value < least.value), value, least.value)
            most.value = code.select(is_used & (value > most.value), value, most.value)
        low[slot] = least.value.fold(lambda a, b: code.select(a < b, a, b))
        high[slot] = most.value.fold(lambda a, b: code.select(a > b, a, b))


@kernel
def find_ranges(
    chunk: Chunk, zeros: ReadVector, scratch: Scratch, low: Vector, high: Vector
) -> int:
    """Find each dense slot's range in the rows of positive weight, and return the chunk's hash."""
    checksum = 0
    for slot in range(len(low)):
        low[slot], high[slot] = math.inf, -math.inf
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        checksum += pack(chunk, row, zeros, False, scratch)
        _widen_to_block(scratch.block, min(chunk.stop - row, BLOCK_ROWS), low, high)
    return checksum


@vectorised()
def _add_block(code: Code, problems: ProblemBuffers, block: Buffer, count: Value) -> None:
    on, sums = Arithmetic(code, problems, LANES, double_double=True), problems.sums
    spare = block.shape[0] - SPARE
    with code.loop(0, on.size) as j:
        with code.loop(0, count, LANES) as row:
            weight = block.load((block.shape[0] - WEIGHT, row))
            weight = code.select(weight < 0.0, math.nan, weight)
            for part, value in enumerate(emit_two_product(code, block.load((j, row)), weight)):
                block.store((spare + part, row), value)
        with code.loop(0, j + 1) as k:
            high, low = Register(on.zero), Register(on.zero)
            with code.loop(0, count, LANES) as row:
                weighted = block.load((spare, row)), block.load((spare + 1, row))
                values = (block.load((k, row)),)
                high.value, low.value = on.plus((high.value, low.value), weighted, values)
            total, error = emit_lane_total(code, high.value, low.value)
            entry = triangle(j) + k
            total, rounding = emit_two_sum(code, sums[entry, 0], total)
            sums[entry, 0], sums[entry, 1] = emit_two_sum(
                code, total, sums[entry, 1] + rounding + error
            )


@inner
def clear(matrix: Matrix) -> None:
    flat = matrix.flat
    for i in range(matrix.size):
        flat[i] = 0.0


@shared
def sum_run(chunk: Chunk, scratch: Scratch, work: Matrix, problem: Problems) -> int:
    """Give a single problem the Gram matrix of a dense chunk, and return the chunk's hash.

    Columns are taken about their `exact_origin` if there is an intercept. `work` is (3, slots).
    """
    size, checksum = chunk.n_dense, 0
    clear(work)
    clear(problem.sums)
    origin, low, high = work[0, :size], work[1, :size], work[2, :size]
    if problem.intercept:
        find_ranges(chunk, origin, scratch, low, high)
    for j in range(size):
        origin[j] = problem.columns[ORIGIN * size + j, 0] = exact_origin(low[j], high[j])
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count = min(chunk.stop - row, BLOCK_ROWS)
        checksum += pack(chunk, row, origin, False, scratch)
        _add_block(problem, scratch.block, count)
        problem.sums[triangle(size), 0] += tally_weights(scratch.block, count)[0]
    return checksum


@vectorised()
def _add_rows(
    code: Code,
    problems: ProblemBuffers,
    table: Buffer,
    runs: Buffer,
    step: Value,
    fades: Buffer,
    before: Buffer,
    after: Buffer,
) -> None:
    on = Arithmetic(code, problems, LANES, double_double=True)
    wanted, stops = runs.load((0, 0)) + step, runs.load((1, 0))
    starts = code.select(wanted < stops, wanted, 0) * on.size
    places = [starts.lane(lane) for lane in range(LANES)]
    weights = code.vector([table[place] for place in places]) * fades.load(0)
    weight = code.select(wanted < stops, weights, 0.0)
    with code.loop(0, on.size) as j:
        value = code.vector([table[place + j] for place in places]) - on[ORIGIN, j]
        value = code.select(wanted < stops, value, 0.0)
        on[PENDING, j] = value = code.select(j > 0, value, 1.0)
        weighted, row = emit_two_product(code, value, weight), triangle(j)
        with code.loop(0, j + 1) as k:
            on.store(after, row + k, on.plus(on.load(before, row + k), weighted, (on[PENDING, k],)))
    count = on.high(before, triangle(on.size)) + code.select(weight > 0.0, 1.0, 0.0)
    on.store(after, triangle(on.size), on.number(count))


@inner
def add_rows(
    problems: Problems,
    table: ReadMatrix,
    runs: IntMatrix,
    step: int,
    fades: Vector,
    before: Matrix,
    after: Matrix,
) -> None:
    """after = before + wzzᵀ in each lane, for the row `step` into its run, unless that has ended.

    `runs` is (2, LANES): starts and stops. `before` and `after` are laid out as `Problems.sums`,
    and may be the same. Each lane's weight is multiplied by its `fades`.
    """
    _add_rows(problems, table, runs, step, fades, before, after)
