"""Many least-squares fits to the same columns: one for each group, or for each window."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from fastreg.data.keys import Groups
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import Piece, Rows
from fastreg.kernels import grouped, windows
from fastreg.kernels.chunk import new_scratch
from fastreg.kernels.memory import whole_lines
from fastreg.kernels.simd import LANES
from fastreg.kernels.sweep import N_STATISTICS, Fits, triangle
from fastreg.passes.products import first_shift
from fastreg.passes.ranges import for_pieces, row_time
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.tables import Tabulator, exact_origins, piece_of, rearranged
from fastreg.passes.threads import run_in_order
from fastreg.solvers.least_squares import alias_tolerances

# Times are rough nanoseconds on one core.
_TASK_TIME = 1e6
_SHORT_RUN = 600  # in rows times columns squared; shorter ones are solved side by side
_MOST_SCATTERED = 32  # columns whose products are added to their groups' as the rows come
_BLOCK_ROWS = 64


def _new_fits(count: int, rows: Rows, intercept: bool) -> Fits:
    coef, stderr = (np.empty((count, len(rows.slots) - 2 + intercept)) for _ in range(2))
    return Fits(coef, stderr, np.empty((count, N_STATISTICS)))


def _part(fits: Fits, start: int, stop: int) -> Fits:
    return Fits(*(lines[start:stop] for lines in fits))


def _for_spans(bounds: Sequence[int], work: Callable[[int, int], int], threads: int) -> int:
    """Call `work` between each two bounds, and add up what it returns."""
    results: list[int] = []
    tasks = [[span] for span in pairwise(bounds)]
    run_in_order(tasks, lambda spans: sum(work(*span) for span in spans), results.append, threads)
    return sum(results)


def _bounds(count: int, step: int) -> list[int]:
    return [*range(0, count, step), count]


def solve_groups(rows: Rows, groups: Groups, intercept: bool, strict: bool) -> Fits:
    """Fit each group. If `strict`, sums that are not finite may raise NotFiniteError at once."""
    fits, size = _new_fits(len(groups), rows, intercept), len(rows.slots)
    if groups.starts is not None:
        rows.verify(_solve_runs(rows, None, groups.starts, intercept, fits))
        return fits
    wanted = np.ones(len(groups), bool)
    if (
        rows.is_dense_in_memory
        and size <= _MOST_SCATTERED
        and len(groups) * size * 2 <= rows.n_rows
    ):
        _solve_scattered(rows, groups, intercept, strict, fits, wanted)
    if wanted.any():
        starts, places = np.zeros(len(groups) + 2, np.int64), np.empty(rows.n_rows, np.int64)
        grouped.place_rows(groups.codes, wanted, starts, places)
        _solve_runs(rows, rearranged(rows, places, starts[-1]), starts[:-1], intercept, fits)
    return fits


def _solve_scattered(
    rows: Rows, groups: Groups, intercept: bool, strict: bool, fits: Fits, doubtful: Mask
) -> None:
    """Fit the groups that plain products will do for, in one pass, and mark the others."""
    size, rounding = len(rows.slots), alias_tolerances(rows)
    shift = first_shift(rows) if intercept else np.zeros(size)
    shape = len(groups), whole_lines(triangle(size) + 1)
    totals: list[Any] = []

    def work(pieces: Iterator[Piece]) -> tuple[Floats, int]:
        scratch, memory = new_scratch(size), np.zeros(shape[0] * shape[1] + 8)
        cells = memory[-memory.ctypes.data % 64 // 8 :][: len(memory) - 8].reshape(shape)
        add = grouped.add_group_products
        return cells, sum(add(p.chunk, groups.codes, shift, scratch, cells) for p in pieces)

    def merge(result: tuple[Floats, int]) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            totals[:] = (
                (np.add(totals[0], result[0], totals[0]), totals[1] + result[1])
                if totals
                else result
            )

    for_pieces(rows, work, merge, row_time(rows, 5 * size), shape[0] * shape[1] // 2)
    cells, checksum = totals
    if strict and np.isnan(cells.max()):
        raise NotFiniteError
    rows.verify(checksum)

    def solve(first: int, stop: int) -> int:
        space, part = np.empty(grouped.groups_length(size)), _part(fits, first, stop)
        grouped.solve_cells(
            cells[first:stop], shift, rounding, intercept, space, part, doubtful[first:stop]
        )
        return 0

    _for_spans(_bounds(len(groups), 4096), solve, rows.threads)


def _solve_runs(
    rows: Rows, table: Floats | None, starts: Integers, intercept: bool, fits: Fits
) -> int:
    """Fit the runs that have rows: of the table, or else of `rows`, whose hash is returned."""
    size, rounding, lengths = len(rows.slots), alias_tolerances(rows), np.diff(starts)
    is_weighted = rows.weights is not None or rows.keep is not None
    long_run = max(_SHORT_RUN // size, 2 * size) if size <= grouped.MOST_IN_LANES else 1
    in_place = table is None and rows.is_dense_in_memory

    def solve(first: int, stop: int) -> int:
        bounds, part, checksum = starts[first : stop + 1], _part(fits, first, stop), 0
        low, high = int(bounds[0]), int(bounds[-1])
        if in_place and 2 * np.count_nonzero(lengths[first:stop] < long_run) <= stop - first:
            space, piece = np.empty(grouped.groups_length(size)), rows.piece(low, high)
            return grouped.solve_runs(piece.chunk, bounds, 1, rounding, intercept, space, part)
        if table is None:
            tabulator = Tabulator(rows)
            lines, checksum = tabulator.table(low, high), tabulator.checksum
        else:
            lines = table[low:high]
        if long_run > 1:
            space = np.empty(grouped.groups_length(size))
            grouped.solve_short_runs(
                lines, bounds - low, long_run, rounding, intercept, space, part
            )
        space, chunk = (
            np.empty(grouped.groups_length(size)),
            piece_of(lines, is_weighted).chunk,
        )
        grouped.solve_runs(chunk, bounds - low, long_run, rounding, intercept, space, part)
        return checksum

    # A task ends where the time so far passes a multiple of _TASK_TIME, and after a huge run.
    times = np.cumsum(lengths * row_time(rows, size) + (lengths > 0) * (300 + size**3 / 3))
    ends = times.searchsorted(np.arange(_TASK_TIME, times[-1], _TASK_TIME))
    huge = ends[1:][ends[1:] == ends[:-1]]
    bounds = np.unique(np.concatenate([[0, len(lengths)], ends, huge + 1]))
    return _for_spans(bounds.tolist(), solve, rows.threads)


def solve_windows(rows: Rows, window: int | None, intercept: bool, strict: bool) -> Fits:
    """Fit the window that ends at each row. A `window` of None starts at the first row."""
    n_rows, size = rows.n_rows, len(rows.slots)
    fits, n_sums = _new_fits(n_rows, rows, intercept), triangle(size) + 1
    if window is None or window >= n_rows:
        block_rows, n_between, n_tail_rows = _BLOCK_ROWS, -(-n_rows // _BLOCK_ROWS), 0
    else:
        block_rows = window // -(-window // _BLOCK_ROWS)
        n_between = window // block_rows - 1
        n_tail_rows = window - 1 - n_between * block_rows
    origin = exact_origins(rows) if intercept else np.zeros(size)
    plan = windows.Plan(block_rows, n_tail_rows, origin, alias_tolerances(rows), intercept)
    n_blocks, length = -(-n_rows // block_rows), windows.windows_length(size, block_rows)
    batch_time = LANES * block_rows * (40 + size**2 / 2 + size**3 / 40)
    bounds = _bounds(n_blocks, LANES * max(int(2 * _TASK_TIME / batch_time), 1))
    blocks, between = np.zeros((2, n_blocks if n_between else 0, 2 * n_sums))

    def heads_of(first: int, stop: int) -> tuple[Floats, int]:
        tabulator = Tabulator(rows)
        table = tabulator.table(first * block_rows, min(stop * block_rows, n_rows))
        if strict and not np.isfinite([table.min(), table.max()]).all():
            raise NotFiniteError
        return table, tabulator.checksum

    def add_up(first: int, stop: int) -> int:
        windows.sum_blocks(heads_of(first, stop)[0], plan, np.empty(length), blocks[first:stop])
        return 0

    def solve(first: int, stop: int) -> int:
        heads, checksum = heads_of(first, stop)
        start = (first - n_between) * block_rows - n_tail_rows
        n_tails = (stop - first - 1) * block_rows + n_tail_rows
        tails = Tabulator(rows).table(start, start + n_tails) if n_tail_rows else heads
        part = _part(fits, first * block_rows, stop * block_rows)
        windows.solve_windows(tails, between[first:stop], heads, plan, np.empty(length), part)
        return checksum

    if n_between:
        _for_spans(bounds, add_up, rows.threads)
        windows.sum_between(blocks, n_between, between)
    rows.verify(_for_spans(bounds, solve, rows.threads))
    return fits
