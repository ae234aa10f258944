"""Many least-squares fits to the same columns: one for each group, or for each window."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from fastreg.data.keys import Groups
from fastreg.data.limits import memory_size
from fastreg.data.parts import Coded, Floats, Integers, Mask
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.ols import windows
from fastreg.kernels.ols.groups import (
    MOST_IN_LANES,
    add_group_products,
    groups_length,
    place_rows,
    solve_cells,
    solve_runs,
    solve_short_runs,
)
from fastreg.kernels.ols.ols_batched import (
    N_STATISTICS,
    NOBS,
    R2,
    RANK,
    SIGMA,
    Fits,
    note_alias,
    triangle,
)
from fastreg.kernels.ols.orthogonalise import (
    ALIAS_TOLERANCE,
    EPSILON,
    LARGEST_SUM_SQ,
    SMALLEST_SUM_SQ,
)
from fastreg.kernels.rows.chunk import Scratch
from fastreg.kernels.simd import LANES
from fastreg.kernels.workspace import whole_lines
from fastreg.linalg.least_squares import orthogonal_columns, solve
from fastreg.linalg.solution import express
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.driver import Cost, reduce_rows, row_time
from fastreg.passes.products import first_shift, summarise
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.tables import Tabulator, exact_origins, piece_of, rearranged, rows_at
from fastreg.passes.threads import run_in_order

# Times are rough nanoseconds on one core.
_TASK_TIME = 1e6
_SHORT_RUN = 600  # in rows times columns squared; shorter ones are solved side by side
_MOST_SCATTERED = 32  # columns whose products are added to their groups' as the rows come
_BLOCK_ROWS, _MOST_BLOCK_SUMS = 64, 2**20
_LONGEST_CALL = 2e9  # multiplications for one group, which Ctrl-C would wait for
_LEAST_ROOM = 2**22  # values of a table


def _new_fits(count: int, rows: Rows, intercept: bool) -> Fits:
    width = len(rows.slots) - 2 + intercept
    has_factors = any(isinstance(part, Coded) for part in rows.parts)
    dummies = rows.sparse_positions[: len(rows.sparse_positions) * has_factors]
    coef, stderr = np.empty((count, width)), np.empty((count, width))
    aliases = np.zeros((count, width * has_factors))
    return Fits(
        coef,
        stderr,
        np.empty((count, N_STATISTICS)),
        aliases,
        dummies,
        np.zeros(len(rows.slots), bool),
    )


def _rounding(rows: Rows) -> Floats:
    return np.full(len(rows.slots), ALIAS_TOLERANCE)


def _part(fits: Fits, start: int, stop: int) -> Fits:
    coef, stderr, statistics, aliases = (each[start:stop] for each in fits[:4])
    return Fits(coef, stderr, statistics, aliases, fits.dummies, fits.inflated)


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
    # A table of dummies must not be many times the size of the codes that it is made from.
    room = max(_LEAST_ROOM, 4 * rows.n_rows * (rows.n_dense + rows.entries_per_row)) / size
    longest = min(room, _LONGEST_CALL / size**2 - 10 * size)
    if groups.starts is not None and np.diff(groups.starts).max() <= longest:
        rows.verify(_solve_runs(rows, None, groups.starts, intercept, fits))
        return fits
    wanted = np.ones(len(groups), bool)
    is_narrow = size <= _MOST_SCATTERED and len(groups) * size * 2 <= rows.n_rows
    if rows.is_dense_in_memory and is_narrow:
        _solve_scattered(rows, groups, intercept, strict, fits, wanted)
    turns = wanted - 1  # in which each group is put in a table, if it is
    if rows.n_rows > longest and wanted.any():
        lengths = np.bincount(groups.codes + 1, minlength=len(groups) + 1)[1:] * wanted
        for group in np.flatnonzero(is_large := wanted & (lengths > longest)).tolist():
            chosen = np.flatnonzero(groups.codes == group)
            _solve_alone(rows_at(rows, chosen), intercept, strict, _part(fits, group, group + 1))
        wanted &= ~is_large
        turns = np.where(wanted, np.cumsum(lengths * wanted) // room, -1)
    for turn in range(int(turns.max()) + 1):
        starts, places = np.zeros(len(groups) + 2, np.int64), np.empty(rows.n_rows, np.int64)
        place_rows(groups.codes, turns == turn, starts, places)
        _solve_runs(rows, rearranged(rows, places, starts[-1]), starts[:-1], intercept, fits)
    if rows.checksum is None:
        check_unchanged(rows)
    return fits


def _solve_alone(rows: Rows, intercept: bool, strict: bool, fit: Fits) -> None:
    """Fit a large group as `lm` would: on threads, with dummies as codes, and interruptibly."""
    coef, stderr, statistics, aliases = (each[0] for each in fit[:4])
    coef[:] = stderr[:] = statistics[:] = np.nan
    statistics[NOBS], statistics[RANK] = np.count_nonzero(rows.used()), -1
    try:
        moments = summarise(rows, intercept)
    except NotFiniteError:
        if strict:
            raise
        return
    sum_sq = moments.products.diagonal()
    if (
        not moments.nobs
        or not ((sum_sq < LARGEST_SUM_SQ) & ((sum_sq > SMALLEST_SUM_SQ) | (sum_sq == 0))).all()
    ):
        statistics[RANK] = -bool(moments.nobs)
        return
    factor, change = orthogonal_columns(rows, moments, intercept)
    solution, first = solve(rows, moments, intercept, "auto", (factor, change)), 1 - intercept
    df_resid = moments.nobs - (rank := len(solution.effects))
    total = (solution.effects[intercept:] ** 2).sum() + solution.rss
    varies = math.sqrt(total) > EPSILON * moments.norms[-1] / 2
    sigma = math.sqrt(solution.rss / df_resid) if df_resid else math.nan
    statistics[[SIGMA, R2, RANK]] = sigma, 1 - solution.rss / total if varies else math.nan, rank
    lengths = np.sqrt((solution.unshifted(solution.whitening) ** 2).sum(axis=0))
    coef[:], stderr[:] = np.where(solution.kept, [solution.coef, sigma * lengths], np.nan)[
        :, first:
    ]
    fit.inflated[list(solution.inflated)] = True
    positions, norms = fit.dummies[~solution.kept[fit.dummies]], moments.norms
    for position, alias in zip(positions, express(factor.basis[positions], change), strict=True):
        note_alias(alias, moments.shift, norms, position, aliases)


def _solve_scattered(
    rows: Rows, groups: Groups, intercept: bool, strict: bool, fits: Fits, doubtful: Mask
) -> None:
    """Fit the groups that plain products will do for, in one pass, and mark the others."""
    size, rounding = len(rows.slots), _rounding(rows)
    shift = first_shift(rows) if intercept else np.zeros(size)
    shape = len(groups), whole_lines(triangle(size) + 1)

    def new_cells() -> Floats:
        memory = np.zeros(shape[0] * shape[1] + 8)
        return memory[-memory.ctypes.data % 64 // 8 :][: len(memory) - 8].reshape(shape)

    def add_piece(piece: Piece, scratch: Scratch, cells: Floats) -> int:
        return add_group_products(piece.chunk, groups.codes, shift, scratch, cells)

    cost = Cost(row_time(rows, 5 * size), shape[0] * shape[1] // 2)
    cells = reduce_rows(rows, cost, new_cells, add_piece)
    if strict and np.isnan(cells.max()):
        raise NotFiniteError

    def solve_span(first: int, stop: int) -> int:
        space, part = np.empty(groups_length(size)), _part(fits, first, stop)
        solve_cells(
            cells[first:stop], shift, rounding, intercept, space, part, doubtful[first:stop]
        )
        return 0

    _for_spans(_bounds(len(groups), 4096), solve_span, rows.threads)


def _solve_runs(
    rows: Rows, table: Floats | None, starts: Integers, intercept: bool, fits: Fits
) -> int:
    """Fit the runs that have rows: of the table, or else of `rows`, whose hash is returned."""
    size, rounding, lengths = len(rows.slots), _rounding(rows), np.diff(starts)
    is_weighted = rows.weights is not None or rows.keep is not None
    long_run = max(_SHORT_RUN // size, 2 * size) if size <= MOST_IN_LANES else 1
    in_place = table is None and rows.is_dense_in_memory

    def solve_span(first: int, stop: int) -> int:
        bounds, part, checksum = starts[first : stop + 1], _part(fits, first, stop), 0
        low, high = int(bounds[0]), int(bounds[-1])
        if in_place and 2 * np.count_nonzero(lengths[first:stop] < long_run) <= stop - first:
            space, piece = np.empty(groups_length(size)), rows.piece(low, high)
            return solve_runs(piece.chunk, bounds, 1, rounding, intercept, space, part)
        if table is None:
            tabulator = Tabulator(rows)
            run_table, checksum = tabulator.table(low, high), tabulator.checksum
        else:
            run_table = table[low:high]
        if long_run > 1:
            space = np.empty(groups_length(size))
            solve_short_runs(run_table, bounds - low, long_run, rounding, intercept, space, part)
        space, chunk = (
            np.empty(groups_length(size)),
            piece_of(run_table, is_weighted).chunk,
        )
        solve_runs(chunk, bounds - low, long_run, rounding, intercept, space, part)
        return checksum

    # A task ends where the time so far passes a multiple of _TASK_TIME, and after a huge run.
    times = np.cumsum(lengths * row_time(rows, size) + (lengths > 0) * (300 + size**3 / 3))
    ends = times.searchsorted(np.arange(_TASK_TIME, times[-1], _TASK_TIME))
    huge = ends[1:][ends[1:] == ends[:-1]]
    bounds = np.unique(np.concatenate([[0, len(lengths)], ends, huge + 1]))
    return _for_spans(bounds.tolist(), solve_span, rows.threads)


def solve_windows(rows: Rows, window: int | None, intercept: bool, strict: bool) -> Fits:
    """Fit the window that ends at each row. A `window` of None starts at the first row."""
    n_rows, size = rows.n_rows, len(rows.slots)
    fits, n_sums = _new_fits(n_rows, rows, intercept), triangle(size) + 1
    # A thread keeps sums for each row of a block, and fills them before it hears Ctrl-C.
    most = min(_BLOCK_ROWS, max(math.isqrt(n_rows // 8), _MOST_BLOCK_SUMS // n_sums, 2))
    if window is None or window >= n_rows:
        block_rows, n_between, n_tail_rows = most, -(-n_rows // most), 0
    else:
        block_rows = window // -(-window // most)
        n_between = window // block_rows - 1
        n_tail_rows = window - 1 - n_between * block_rows
    origin = exact_origins(rows) if intercept else np.zeros(size)
    plan = windows.WindowLayout(block_rows, n_tail_rows, origin, _rounding(rows), intercept)
    n_blocks, length = -(-n_rows // block_rows), windows.windows_length(size, block_rows)
    batch_time = LANES * block_rows * (40 + size**2 / 2 + size**3 / 40)
    bounds = _bounds(n_blocks, LANES * max(int(2 * _TASK_TIME / batch_time), 1))
    n_steps = (
        block_rows if batch_time < _TASK_TIME else max(int(block_rows * _TASK_TIME / batch_time), 1)
    )
    needed = 8 * (
        4 * n_sums * n_blocks * bool(n_between) + length * min(rows.threads, len(bounds) - 1)
    )
    if needed + sum(each.nbytes for each in fits) > memory_size():
        raise ValueError(
            f"Windows of {size - 2:,} columns over {n_rows:,} rows need {needed / 1e9:,.1f} GB "
            f"for their sums, and this process has {memory_size() / 1e9:,.1f} GB. Use fewer "
            "columns or threads, or fit the rows in overlapping parts."
        )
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

    def solve_steps(steps: Iterator[tuple[int, int, int]]) -> int:
        checksum = 0
        for first, stop, step in steps:
            if not step:
                (heads, checksum), work = heads_of(first, stop), np.empty(length)
                start = (first - n_between) * block_rows - n_tail_rows
                n_tails = (stop - first - 1) * block_rows + n_tail_rows
                tails = Tabulator(rows).table(start, start + n_tails) if n_tail_rows else heads
                part = _part(fits, first * block_rows, stop * block_rows)
            last = min(step + n_steps, block_rows)
            windows.solve_windows(tails, between[first:stop], heads, plan, work, part, step, last)
        return checksum

    if n_between:
        _for_spans(bounds, add_up, rows.threads)
        windows.sum_between(blocks, n_between, between)
    tasks = [[(*span, step) for step in range(0, block_rows, n_steps)] for span in pairwise(bounds)]
    checksums: list[int] = []
    run_in_order(tasks, solve_steps, checksums.append, rows.threads)
    rows.verify(sum(checksums))
    return fits
