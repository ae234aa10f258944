"""Least squares in sliding windows, from Gram matrices in double-double that are never downdated.

So a row that has left leaves no trace. Neither end of the windows ever moves back. They are cut
into *blocks*, each of whose windows share a *core* of rows, and each lane takes one block. A window
is a *tail* of rows before the core, the core, and a *head* after it: suffix and prefix sums, as in
van Herk's (1992) running maximum. A core is empty, or is whole *cells* of so many rows.

Where weights fade, a sum holds them as of some time, which for a block is that of its last row.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from fastreg.kernels.double_double import add_product, emit_two_sum, two_product, two_sum
from fastreg.kernels.jit import (
    Bytes,
    CodeVector,
    Flags,
    IntMatrix,
    Matrix,
    ReadCodes,
    ReadIntMatrix,
    ReadIntVector,
    ReadMatrix,
    ReadVector,
    Vector,
    anywhere,
    inner,
    kernel,
)
from fastreg.kernels.ols.exact_sums import add_rows, clear
from fastreg.kernels.ols.ols_batched import (
    NOBS,
    ORIGIN,
    RANK,
    SIGMA,
    Arithmetic,
    Fits,
    ProblemBuffers,
    Problems,
    emit_record,
    note_aliases,
    problems_at,
    problems_length,
    solve_double_double,
    triangle,
)
from fastreg.kernels.simd import F64, INTEGERS, LANES, Buffer, Code, Register, Value, vectorised
from fastreg.kernels.workspace import CACHE_LINE, aligned_start, floats_at, integers_at

START, STOP, CORE_START, CORE_STOP = range(4)  # a block's windows, and its core's rows
UNFITTED, WHOLE, SHORT = range(3)  # a window's state; a SHORT fit lacks some coefficient
_MOST_FADING = 32  # half-lives within a block
MOST_IN_BLOCK, _N_LISTS = 64, 6


class Windows(NamedTuple):
    """Window i has the rows from `firsts[i]` to `stops[i]`, among which is row i."""

    firsts: CodeVector
    stops: CodeVector
    times: Vector  # of the rows; empty if weights do not fade
    rate: float  # half-lives in a unit of time
    places: CodeVector  # of the windows' results; empty if they are in order
    fewest: int  # usable rows for a fit
    shortest: int  # rows that it must span
    block_size: int  # the most windows in a block, and the rows in a cell
    origin: Vector
    rounding: Vector
    intercept: bool


class Table(NamedTuple):
    values: Matrix
    start: int  # its first row's number


@kernel
def find_windows(
    starts: ReadIntVector,
    periods: ReadCodes,
    earliest: ReadIntVector,
    most_rows: int,
    by_rows: bool,
    firsts: CodeVector,
    stops: CodeVector,
) -> bool:
    """Bound each row's window within its group. Return False if a group is not in time order.

    Any `periods` number the rows' times. A window in period k starts in period `earliest[k]`, and
    takes all of period k unless it goes `by_rows`.
    """
    for group in range(len(starts) - 1):
        start, end = starts[group], starts[group + 1]
        for i in range(start, end):
            firsts[i], stops[i] = max(start, i + 1 - most_rows), i + 1
        first, stop = start, start
        for i in range(start, end if len(periods) else 0):
            if i > start and periods[i] < periods[i - 1]:
                return False
            while periods[first] < earliest[periods[i]]:
                first += 1
            while stop <= i or (not by_rows and stop < end and periods[stop] == periods[i]):
                stop += 1
            firsts[i], stops[i] = max(first, firsts[i]), stop
    return True


@kernel
def find_blocks(windows: Windows, start: int, blocks: IntMatrix) -> int:
    """Fill rows of `blocks` from window `start` on, while both last. Return how many."""
    size, times = windows.block_size, windows.times
    for count in range(len(blocks)):
        if start == len(windows.firsts):
            return count
        stop, end, reach = start + 1, min(start + size, len(windows.firsts)), windows.stops[start]
        while stop < end and windows.firsts[stop] <= reach:
            if len(times) and not (
                times[stop] >= times[stop - 1]
                and (times[stop] - times[start]) * windows.rate <= _MOST_FADING
            ):
                break
            stop += 1
        first = windows.firsts[stop - 1] + 0
        last = first
        if reach - first > 2 * size:
            first, last = -(-first // size) * size, reach // size * size
        blocks[count, START], blocks[count, STOP] = start, stop
        blocks[count, CORE_START], blocks[count, CORE_STOP] = first, last
        start = stop
    return len(blocks)


@anywhere
def windows_length(size: int, block_size: int) -> int:
    n_entries = (block_size + 2) * (triangle(size) + 1)
    return (
        CACHE_LINE
        + problems_length(size, LANES)
        + (2 * n_entries + _N_LISTS) * LANES
        + MOST_IN_BLOCK
    )


class _Space(NamedTuple):
    problems: Problems
    runs: IntMatrix  # each lane's next rows in a table, and then where they are to end
    fading: Matrix  # each lane's factor for its next row, and the time that its sums are for
    tail_of: IntMatrix  # for each step, which of the saved sums is its tail
    saved: Matrix


@inner
def _lay_out(windows: Windows, work: Vector) -> _Space:
    size, address = len(windows.origin), aligned_start(work)
    problems = problems_at(address, LANES, windows.rounding, windows.intercept)
    address += 8 * problems_length(size, LANES)
    runs, fading = integers_at(address, 4, LANES), floats_at(address + 32 * LANES, 2, LANES)
    for lane in range(LANES):
        fading[0, lane] = 1.0
        for j in range(size):
            problems.columns[ORIGIN * size + j, lane] = windows.origin[j]
    tail_of = integers_at(address + 8 * _N_LISTS * LANES, 1, MOST_IN_BLOCK)
    n_entries = (windows.block_size + 2) * len(problems.sums)
    saved = floats_at(address + 8 * (_N_LISTS * LANES + MOST_IN_BLOCK), n_entries, 2 * LANES)
    return _Space(problems, runs, fading, tail_of, saved)


@inner
def _fade(times: Vector, rate: float, row: int, time: float) -> float:
    """Return what is left at this time of a row's weight."""
    return 2.0 ** ((times[row] - time) * rate) if len(times) else 1.0


@inner
def _time_of(windows: Windows, row: int) -> float:
    return windows.times[min(row, len(windows.times) - 1)] if len(windows.times) else 0.0


@vectorised(types.int64)
def _longest(code: Code, runs: Buffer) -> Value:
    return (runs.load((1, 0)) - runs.load((0, 0))).fold(lambda a, b: code.math("smax", a, b))


@inner
def _add_runs(windows: Windows, space: _Space, table: Table, before: Matrix, after: Matrix) -> bool:
    """after = before + each lane's run of rows. If all are empty, do nothing and return False."""
    runs, fades, length = space.runs, space.fading[0], _longest(space.runs)
    for step in range(length):
        for lane in range(LANES if len(windows.times) else 0):
            if runs[0, lane] + step < runs[1, lane]:
                fades[lane] = _fade(
                    windows.times,
                    windows.rate,
                    table.start + runs[0, lane] + step,
                    space.fading[1, lane],
                )
        add_rows(space.problems, table.values, runs, step, fades, after if step else before, after)
    return length > 0


@kernel
def sum_cells(table: Table, windows: Windows, work: Vector, cells: Matrix) -> None:
    """Write each cell's `Problems.sums` as a row of `cells`: the high parts, then the low."""
    space, size = _lay_out(windows, work), windows.block_size
    sums = space.problems.sums
    for first in range(0, len(cells), LANES):
        for lane in range(LANES):
            start = (first + lane) * size
            space.runs[0, lane], space.runs[1, lane] = start, min(start + size, len(table.values))
            space.fading[1, lane] = _time_of(windows, table.start + start + size - 1)
        clear(sums)
        _add_runs(windows, space, table, sums, sums)
        for lane in range(min(LANES, len(cells) - first)):
            for entry in range(len(sums)):
                cells[first + lane, entry] = sums[entry, lane]
                cells[first + lane, len(sums) + entry] = sums[entry, LANES + lane]


@inner
def _mix(a: ReadVector, fade_a: float, b: ReadVector, fade_b: float, out: Vector) -> None:
    """out = a · fade_a + b · fade_b, except that the counts of rows are simply added."""
    half = len(out) // 2
    for j in range(half - 1):
        high, low = two_product(a[j], fade_a)
        low += a[half + j] * fade_a + b[half + j] * fade_b
        high, low = add_product(high, low, b[j], fade_b)
        out[j], out[half + j] = two_sum(high, low)
    out[half - 1] = a[half - 1] + b[half - 1]


@kernel
def sum_cores(windows: Windows, blocks: ReadIntMatrix, cells: Matrix, cores: Matrix) -> None:
    """Fill each block's row of `cores`, which starts as zeros, and has one to spare for work.

    Cells before a pivot are turned into suffix sums, and those after it are added up as they come.
    """
    size, pivot, stop, later = windows.block_size, 0, 0, cores[len(cores) - 1 :]
    for k in range(len(blocks)):
        first, end = blocks[k, CORE_START] // size, blocks[k, CORE_STOP] // size
        if first == end:
            continue
        if first >= pivot:
            pivot, stop, time = end, end, _time_of(windows, end * size - 1)
            clear(later)
            for cell in range(end - 2, first - 1, -1):
                _mix(
                    cells[cell],
                    _fade(windows.times, windows.rate, (cell + 1) * size - 1, time),
                    cells[cell + 1],
                    1.0,
                    cells[cell],
                )
        for cell in range(stop, end):
            time = _time_of(windows, (cell + 1) * size - 1)
            _mix(
                later[0],
                _fade(windows.times, windows.rate, cell * size - 1, time),
                cells[cell],
                1.0,
                later[0],
            )
        stop, time = end, _time_of(windows, blocks[k, STOP] - 1)
        fades = (
            _fade(windows.times, windows.rate, pivot * size - 1, time),
            _fade(windows.times, windows.rate, stop * size - 1, time),
        )
        _mix(cells[first], fades[0], later[0], fades[1], cores[k])


@vectorised()
def _join(code: Code, problems: ProblemBuffers, tail: Buffer, head: Buffer) -> None:
    on = Arithmetic(code, problems, LANES, double_double=True)
    with code.loop(0, head.shape[0]) as entry:
        a, b = on.load(tail, entry), on.load(head, entry)
        high, error = emit_two_sum(code, a[0], b[0])
        on.store(problems.sums, entry, (high, a[1] + b[1] + error))


@inner
def _sum_tails(
    windows: Windows, space: _Space, blocks: ReadIntMatrix, cores: ReadMatrix, tails: Table
) -> None:
    """Save each step's tail with its core. Lanes beyond the blocks repeat the last."""
    runs, n_sums, count = space.runs, len(space.problems.sums), 0
    clear(space.saved[:n_sums])
    for lane in range(LANES):
        k = min(lane, len(blocks) - 1)
        runs[2, lane], runs[3, lane] = blocks[k, START], blocks[k, STOP] - 1
        runs[0, lane] = blocks[k, CORE_START] - tails.start
        space.fading[1, lane] = _time_of(windows, runs[3, lane])
        for entry in range(n_sums if len(cores) else 0):
            space.saved[entry, lane] = cores[k, entry]
            space.saved[entry, LANES + lane] = cores[k, n_sums + entry]
    for step in range(windows.block_size - 1, -1, -1):
        _move_end(runs, 0, windows.firsts, step, tails.start)
        last, following = space.saved[count * n_sums :], space.saved[(count + 1) * n_sums :]
        count += _add_runs(windows, space, tails, last, following)
        space.tail_of[0, step] = count


def _at_step(code: Code, runs: Buffer, step: Value) -> list[Value]:
    """Return each lane's window. One whose block has ended repeats the last."""
    own = code.math("smin", runs.load((2, 0)) + step, runs.load((3, 0)))
    return [own.lane(lane) for lane in range(LANES)]


def _gathered(code: Code, values: Buffer, places: list[Value]) -> Value:
    return code.vector([values[place] for place in places]).cast("sext", INTEGERS)


@vectorised()
def _move_end(
    code: Code, runs: Buffer, side: Value, ends: Buffer, step: Value, start: Value
) -> None:
    """Make the runs the rows that one side of the windows passes on its way to this step."""
    runs.store((1 - side, 0), runs.load((side, 0)))
    runs.store((side, 0), _gathered(code, ends, _at_step(code, runs, step)) - start)


@vectorised()
def _record(code: Code, windows: Any, space: Any, step: Value, fits: Any, states: Buffer) -> None:
    on, own = (
        Arithmetic(code, space.problems, LANES, double_double=False),
        _at_step(code, space.runs, step),
    )
    places = Register(code.vector(own))
    with code.when(windows.places.shape[0] > 0):
        places.value = _gathered(code, windows.places, own)
    span = _gathered(code, windows.stops, own) - _gathered(code, windows.firsts, own)
    has_enough = on.high(space.problems.totals, NOBS) >= windows.fewest.cast("sitofp", F64)
    is_fitted = has_enough & (span >= windows.shortest)
    emit_record(on, fits, rows := [places.value.lane(lane) for lane in range(LANES)], is_fitted)
    is_short = on.high(space.problems.totals, RANK) < fits.coef.shape[1].cast("sitofp", F64)
    own_states = code.select(is_fitted, code.select(is_short, SHORT, WHOLE), UNFITTED)
    for lane, row in enumerate(rows):
        states[row] = own_states.lane(lane).cast("trunc", ir.IntType(8))


@inner
def _amend(
    windows: Windows, space: _Space, count: int, step: int, fits: Fits, states: Bytes
) -> None:
    """Note any absent levels, and make σ that of weights as of each window's own time."""
    for lane in range(LANES):
        i = min(space.runs[2, lane] + step, space.runs[3, lane])
        place = windows.places[i] if len(windows.places) else i
        if len(windows.times):
            sigma = space.problems.totals[SIGMA, lane] if states[place] else math.nan
            fits.statistics[place, SIGMA] = sigma / math.sqrt(
                _fade(windows.times, windows.rate, i, space.fading[1, lane])
            )
        if len(fits.dummies) and states[place] and lane < count and i == space.runs[2, lane] + step:
            note_aliases(space.problems, lane, fits, place)


@kernel
def solve_windows(
    windows: Windows,
    blocks: ReadIntMatrix,
    cores: ReadMatrix,
    tails: Table,
    heads: Table,
    work: Vector,
    fits: Fits,
    states: Bytes,
    first_step: int,
    stop_step: int,
) -> None:
    """Fit the windows of some blocks. `cores` is empty if all of them are.

    A step fits one window of each block. If there are at most LANES blocks, the steps may be
    shared among several calls with the same `work`.
    """
    space = _lay_out(windows, work)
    problems, runs, n_sums = space.problems, space.runs, len(space.problems.sums)
    head = space.saved[(windows.block_size + 1) * n_sums :]
    for first in range(0, len(blocks), LANES):
        count = min(LANES, len(blocks) - first)
        if not first_step:
            _sum_tails(windows, space, blocks[first:], cores[first:], tails)
            clear(head)
            for lane in range(LANES):
                runs[1, lane] = blocks[first + min(lane, count - 1), CORE_STOP] - heads.start
        for step in range(first_step, min(stop_step, 1 + _longest(runs[2:]))):
            _move_end(runs, 1, windows.stops, step, heads.start)
            _add_runs(windows, space, heads, head, head)
            _join(problems, space.saved[space.tail_of[0, step] * n_sums :], head)
            solve_double_double(problems)
            _record(windows, space, step, fits, states)
            if len(windows.times) or len(fits.dummies):
                _amend(windows, space, count, step, fits, states)


@kernel
def count_effective(
    windows: Windows, used: Flags, sums: Matrix, fits: Fits, effective: Vector
) -> None:
    """Make errors rest on (Σd)²/Σd² rows, where d is what is left of each (Kish 1965).

    `sums` is space for Σd and Σd² of all the rows up to each.
    """
    for i in range(len(used)):
        is_new = windows.firsts[i] == i
        fade = 0.0 if is_new else _fade(windows.times, windows.rate, i - 1, windows.times[i])
        for power in range(2):
            sums[i, power] = used[i] + (0.0 if is_new else sums[i - 1, power] * fade ** (power + 1))
    start = 0
    for i in range(len(used)):
        first, last = windows.firsts[i], windows.stops[i] - 1
        total, squares, start = sums[last, 0], sums[last, 1], i if first == i else start
        if first > start:
            fade = _fade(windows.times, windows.rate, first - 1, windows.times[i])
            total, squares = (
                total - fade * sums[first - 1, 0],
                squares - fade * fade * sums[first - 1, 1],
            )
        place = windows.places[i] if len(windows.places) else i
        nobs, rank = fits.statistics[place, NOBS], fits.statistics[place, RANK]
        count = total * total / squares if nobs else 0.0
        effective[place] = count
        growth = math.sqrt((nobs - rank) / (count - rank)) if count > rank else math.nan
        fits.statistics[place, SIGMA] *= growth * math.sqrt(count / total)
        for j in range(fits.stderr.shape[1]):
            fits.stderr[place, j] *= growth
