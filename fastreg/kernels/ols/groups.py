"""Least squares in each group, whether its rows lie together (a *run*) or are scattered."""

from __future__ import annotations

import math

import numpy as np

from fastreg.kernels.jit import (
    CodeVector,
    Flags,
    IntVector,
    Matrix,
    ReadCodes,
    ReadIntVector,
    ReadMatrix,
    ReadVector,
    Vector,
    inner,
    kernel,
)
from fastreg.kernels.ols.exact_sums import add_rows, clear, exact_origin
from fastreg.kernels.ols.ols_batched import (
    ALIAS,
    ORIGIN,
    PRESUMED,
    RANK,
    Fits,
    Problems,
    problems_at,
    problems_length,
    record,
    solve_double_double,
    solve_plain,
    triangle,
)
from fastreg.kernels.ols.ols_single_call import AS_NEEDED, Run, run_at, run_length, solve_run
from fastreg.kernels.rows.chunk import BLOCK_ROWS, SPARE, Chunk, Scratch, ScratchBuffers
from fastreg.kernels.rows.gram import add_products
from fastreg.kernels.rows.pack import choose_shift, emit_prefetch_share, pack
from fastreg.kernels.simd import LANES, Buffer, Code, Register, Value, transpose, vectorised
from fastreg.kernels.vectors import dot, subtract
from fastreg.kernels.workspace import CACHE_LINE, aligned_start, integers_at

MOST_IN_LANES = 100  # columns


def groups_length(size: int) -> int:
    """Return the length of a workspace for any kernel here."""
    in_lanes = problems_length(size, LANES) if size <= MOST_IN_LANES else 0
    return CACHE_LINE + run_length(size) + in_lanes + 4 * LANES


@kernel
def number_keys(keys: ReadIntVector, low: int, numbers: CodeVector, codes: CodeVector) -> None:
    """Number the keys that occur from 1 in `numbers`, which starts as zeros, and code the rows."""
    for key in keys:
        numbers[np.uint64(key - low)] = 1
    count = 0
    for place in range(len(numbers)):
        count += numbers[place]
        numbers[place] *= count
    for i in range(len(keys)):
        codes[i] = numbers[np.uint64(keys[i] - low)] - 1


@kernel
def order_rows(codes: ReadCodes, wanted: Flags, starts: IntVector, order: CodeVector) -> None:
    """List the rows of the wanted groups in order of group, at the front of `order`.

    `starts` is zeros, two more than the groups. All but its last become the groups' bounds.
    """
    for code in codes:
        if code >= 0:
            starts[code + 2] += wanted[code]
    for group in range(2, len(starts)):
        starts[group] += starts[group - 1]
    for i in range(len(codes)):
        if codes[i] >= 0 and wanted[codes[i]]:
            order[starts[codes[i] + 1]] = i
            starts[codes[i] + 1] += 1


@inner
def _add_up(rows: Chunk, run: Run, problems: Problems, lane: int) -> int:
    """Give a lane the float64 Gram matrix of some rows, and return their hash."""
    size, results = rows.n_dense, run.results
    shift, gram = results[0, :size], results[1 : 1 + results.shape[1]]
    clear(results[: 1 + len(gram)])
    if problems.intercept:
        choose_shift(rows, run.scratch, shift)
    checksum, problems.sums[triangle(size), lane], _ = add_products(rows, shift, run.scratch, gram)
    for j in range(size):
        problems.columns[ORIGIN * size + j, lane] = shift[j]
        for k in range(j + 1):
            problems.sums[triangle(j) + k, lane] = gram[j, k]
    return checksum


@inner
def _is_alias(rows: Chunk, run: Run, problems: Problems, lane: int) -> bool:
    size, block, sum_sq = rows.n_dense, run.scratch.block, 0.0
    shift, alias = run.results[0, :size], problems.columns[ALIAS * size :]
    for j in range(size):
        shift[j] = problems.columns[ORIGIN * size + j, lane]
    for row in range(rows.start, rows.stop, BLOCK_ROWS):
        pack(rows, row, shift, True, run.scratch)
        left = block[0, : min(rows.stop - row, BLOCK_ROWS)]
        for i in range(len(left)):
            left[i] *= alias[0, lane]
        for j in range(1, size - 1):
            subtract(left, -alias[j, lane], block[j])
        sum_sq += dot(left, left)
    return sum_sq <= 1.0


@inner
def _run_of(chunk: Chunk, start: int, stop: int) -> Chunk:
    return Chunk(
        chunk.table, start, stop, chunk.n_dense, chunk.weighted,
        chunk.keep[start - chunk.start : stop - chunk.start],
        chunk.entry_starts, chunk.entry_slots, chunk.entry_values,
    )  # fmt: skip


@kernel
def solve_runs(
    chunk: Chunk,
    starts: ReadIntVector,
    fewest_rows: int,
    rounding: Vector,
    intercept: bool,
    work: Vector,
    fits: Fits,
) -> int:
    """Fit each run of a dense chunk that has at least so many rows, and return those rows' hash.

    Unless they are very wide, runs are first tried side by side in float64.
    """
    size, address, checksum, count = len(rounding), aligned_start(work), 0, 0
    run, in_lanes = run_at(address, BLOCK_ROWS, rounding, intercept), size <= MOST_IN_LANES
    address += 8 * run_length(size)
    waiting = integers_at(address, 1, LANES)[0]
    problems = problems_at(address + 8 * LANES, LANES, rounding, intercept)
    if in_lanes:
        clear(problems.sums)
        clear(problems.columns)
    for group in range(len(starts) - 1):
        if starts[group + 1] - starts[group] >= fewest_rows:
            rows = _run_of(chunk, starts[group], starts[group + 1])
            if in_lanes:
                checksum += _add_up(rows, run, problems, count)
                waiting[count], count = group, count + 1
            else:
                checksum += solve_run(rows, AS_NEEDED, run)
                record(run.problem, 0, fits, group)
        if count == LANES or (count and group == len(starts) - 2):
            doubts = solve_plain(problems, False)
            for lane in range(count):
                own = waiting[lane]
                rows = _run_of(chunk, starts[own], starts[own + 1])
                if (
                    doubts >> lane & 1
                    or problems.totals[RANK, lane] < 0
                    or (doubts >> PRESUMED + lane & 1 and not _is_alias(rows, run, problems, lane))
                ):
                    solve_run(rows, AS_NEEDED, run)
                    record(run.problem, 0, fits, own)
                else:
                    record(problems, lane, fits, own)
            count = 0
    return checksum


@inner
def _set_origin(rows: ReadMatrix, problems: Problems, lane: int) -> None:
    size = rows.shape[1]
    for j in range(size):
        low, high = math.inf, -math.inf
        for i in range(len(rows) if j and problems.intercept else 0):
            if rows[i, 0] > 0.0:
                low, high = min(low, rows[i, j]), max(high, rows[i, j])
        problems.columns[ORIGIN * size + j, lane] = exact_origin(low, high)


@kernel
def solve_short_runs(
    table: ReadMatrix,
    starts: ReadIntVector,
    too_many_rows: int,
    rounding: Vector,
    intercept: bool,
    work: Vector,
    fits: Fits,
) -> None:
    """Fit the runs of a table that have some rows but not too many, in double-double."""
    problems = problems_at(aligned_start(work), LANES, rounding, intercept)
    runs = integers_at(aligned_start(work) + 8 * problems_length(len(rounding), LANES), 3, LANES)
    ones, count, longest = work[len(work) - LANES :], 0, 0
    for lane in range(LANES):
        ones[lane] = 1.0
    for group in range(len(starts) - 1):
        start, stop = starts[group], starts[group + 1]
        if 0 < stop - start < too_many_rows:
            runs[0, count], runs[1, count], runs[2, count] = start, stop, group
            _set_origin(table[start:stop], problems, count)
            count, longest = count + 1, max(longest, stop - start)
        if count == LANES or (count and group == len(starts) - 2):
            for lane in range(count, LANES):
                runs[0, lane] = runs[1, lane] = 1
                _set_origin(table[:0], problems, lane)
            clear(problems.sums)
            for step in range(longest):
                add_rows(problems, table, runs, step, ones, problems.sums, problems.sums)
            solve_double_double(problems)
            for lane in range(count):
                record(problems, lane, fits, runs[2, lane])
            count, longest = 0, 0


def _groups_of(code: Code, codes: Buffer, first: Value, last: Value) -> list[Value]:
    """A row with no group, or past the last, is all zeros, so any group will do for it."""
    rows = [code.math("smin", first + lane, last) for lane in range(LANES)]
    return [code.math("smax", codes[i].cast("sext", first.ir.type), 0) for i in rows]


@vectorised()
def _scatter_products(
    code: Code,
    scratch: ScratchBuffers,
    count: Value,
    size: Value,
    codes: Buffer,
    offset: Value,
    cells: Buffer,
) -> None:
    block, n_steps = scratch.block, (count + (LANES - 1)) / LANES
    is_used, last = block.shape[0] - SPARE, offset + count - 1
    with code.loop(0, count, LANES) as row:
        emit_prefetch_share(code, scratch.ahead, row / LANES, n_steps)
        block.store((is_used, row), code.select(block.load((0, row)) > 0.0, 1.0, 0.0))
        groups = _groups_of(code, codes, offset + row, last)
        j, k = Register(code.value(0)), Register(code.value(0))
        with code.loop(0, cells.shape[1], LANES) as first:
            products = []
            for _ in range(LANES):  # the triangle's entries, and then the count
                slots = (code.select(j.value < size, slot.value, is_used) for slot in (j, k))
                a, b = (block.load((slot, row)) for slot in slots)
                products.append(a * b)
                ends_row = k.value.equals(j.value)
                j.value += code.select(ends_row, 1, 0)
                k.value = code.select(ends_row, 0, k.value + 1)
            for group, entries in zip(groups, transpose(products), strict=True):
                cells.store((group, first), cells.load((group, first)) + entries)


@kernel
def add_group_products(
    chunk: Chunk, codes: ReadCodes, shift: ReadVector, scratch: Scratch, cells: Matrix
) -> int:
    """Add wᵢzᵢzᵢᵀ to `cells[codes[i]]` for each dense row, and return the chunk's hash.

    A group's cell is laid out as `Problems.sums`: the packed triangle, then the count.
    """
    checksum = 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        checksum += pack(chunk, row, shift, True, scratch)
        count = min(chunk.stop - row, BLOCK_ROWS)
        _scatter_products(scratch, count, chunk.n_dense, codes, row, cells)
    return checksum


@kernel
def solve_cells(
    cells: ReadMatrix,
    shift: ReadVector,
    rounding: Vector,
    intercept: bool,
    work: Vector,
    fits: Fits,
    doubtful: Flags,
    aliases: Matrix,
) -> int:
    """Fit each group from its cell, and mark those whose rows must be read again.

    Where columns are presumed to be aliased, a row of `aliases` gets the ALIAS. Returns how often.
    """
    n_presumed = 0
    problems = problems_at(aligned_start(work), LANES, rounding, intercept)
    clear(problems.sums)
    for j in range(len(shift)):
        for lane in range(LANES):
            problems.columns[ORIGIN * len(shift) + j, lane] = shift[j]
    for first in range(0, len(cells), LANES):
        count = min(LANES, len(cells) - first)
        for lane in range(count):
            for entry in range(len(problems.sums)):
                problems.sums[entry, lane] = cells[first + lane, entry]
        doubts = solve_plain(problems, False)
        for lane in range(count):
            record(problems, lane, fits, first + lane)
            doubtful[first + lane] = doubts >> lane & 1 or problems.totals[RANK, lane] < 0
            if doubts >> PRESUMED + lane & 1:
                n_presumed += 1
                for j in range(len(shift)):
                    aliases[first + lane, j] = problems.columns[ALIAS * len(shift) + j, lane]
    return n_presumed


@vectorised()
def _scatter_alias_squares(
    code: Code,
    scratch: ScratchBuffers,
    count: Value,
    codes: Buffer,
    offset: Value,
    aliases: Buffer,
    sums: Buffer,
) -> None:
    block, n_steps, last = scratch.block, (count + (LANES - 1)) / LANES, offset + count - 1
    size = scratch.ahead.shape[0]
    with code.loop(0, count, LANES) as row:
        emit_prefetch_share(code, scratch.ahead, row / LANES, n_steps)
        groups, left = _groups_of(code, codes, offset + row, last), Register(code.splat(0.0))
        with code.loop(0, size - 1, LANES) as first:
            for j, shares in enumerate(transpose([aliases.load((own, first)) for own in groups])):
                column = block.load((code.math("smin", first + j, size - 1), row))
                left.value = code.math("fmuladd", shares, column, left.value)
        for lane, group in enumerate(groups):
            sums[group] += (left.value * left.value).lane(lane)


@kernel
def add_alias_squares(
    chunk: Chunk,
    codes: ReadCodes,
    shift: ReadVector,
    aliases: Matrix,
    scratch: Scratch,
    sums: Vector,
) -> int:
    """Add wᵢ(aᵀzᵢ)² to each row's group, whose row of `aliases` is a, padded with zeros."""
    checksum = 0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        checksum += pack(chunk, row, shift, True, scratch)
        _scatter_alias_squares(
            scratch, min(chunk.stop - row, BLOCK_ROWS), codes, row, aliases, sums
        )
    return checksum
