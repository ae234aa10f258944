"""Many least-squares fits to the same columns, one for each group."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from fastreg.data.keys import Groups
from fastreg.data.parts import Coded, Floats, Integers, Mask
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.ols.groups import (
    MOST_IN_LANES,
    add_alias_squares,
    add_group_products,
    groups_length,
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
from fastreg.kernels.workspace import whole_lines
from fastreg.linalg.least_squares import orthogonal_columns, solve
from fastreg.linalg.solution import express
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.driver import Cost, reduce_rows, row_time
from fastreg.passes.products import first_shift, summarise
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.tables import Tabulator, piece_of, reordered, rows_between
from fastreg.passes.threads import run_in_order

# Times are rough nanoseconds on one core.
TASK_TIME = 1e6
_SHORT_RUN = 600  # in rows times columns squared; shorter ones are solved side by side
_MOST_SCATTERED = 32  # columns whose products are added to their groups' as the rows come
_LONGEST_CALL = 2e9  # multiplications for one group, which Ctrl-C would wait for
_LARGEST_TABLE = 2**21  # values


def new_fits(count: int, rows: Rows, intercept: bool) -> Fits:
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


def rounding_of(rows: Rows) -> Floats:
    return np.full(len(rows.slots), ALIAS_TOLERANCE)


def part_of(fits: Fits, start: int, stop: int) -> Fits:
    coef, stderr, statistics, aliases = (each[start:stop] for each in fits[:4])
    return Fits(coef, stderr, statistics, aliases, fits.dummies, fits.inflated)


def for_spans(bounds: Sequence[int], work: Callable[[int, int], int], threads: int) -> int:
    """Call `work` between each two bounds, and add up what it returns."""
    results: list[int] = []
    tasks = [[span] for span in pairwise(bounds)]
    run_in_order(tasks, lambda spans: sum(work(*span) for span in spans), results.append, threads)
    return sum(results)


def solve_groups(rows: Rows, groups: Groups, intercept: bool, strict: bool) -> Fits:
    """Fit each group. If `strict`, sums that are not finite raise NotFiniteError."""
    fits, size = new_fits(len(groups), rows, intercept), len(rows.slots)
    wanted, starts, source = np.ones(len(groups), bool), groups.starts, rows
    if starts is None:
        is_narrow = size <= _MOST_SCATTERED and len(groups) * size * 2 <= rows.n_rows
        if rows.is_dense_in_memory and is_narrow:
            _solve_scattered(rows, groups, intercept, strict, fits, wanted)
            if not wanted.any():
                return fits
        order, starts = groups.in_order(wanted)
        source = reordered(rows, order)
    longest = min(_LARGEST_TABLE / size, _LONGEST_CALL / size**2 - 10 * size)
    if source.is_dense_in_memory and not source.made_per_row:  # it needs no table
        longest = _LONGEST_CALL / size**2 - 10 * size
    large = np.flatnonzero(np.diff(starts) > max(longest, 0))
    for group in large.tolist():
        own = rows_between(source, *starts[group : group + 2].tolist())
        solve_alone(own, intercept, strict, part_of(fits, group, group + 1))
    checksum = _solve_runs(source, starts, large, intercept, fits)
    if strict and fits.statistics[:, RANK].min() < 0:
        raise NotFiniteError
    if source is rows and not len(large):
        rows.verify(checksum)
    elif rows.checksum is None:
        check_unchanged(rows)
    return fits


def solve_alone(rows: Rows, intercept: bool, strict: bool, fit: Fits) -> None:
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
    size, rounding = len(rows.slots), rounding_of(rows)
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

    aliases = np.zeros((len(groups), whole_lines(size)))

    def solve_span(first: int, stop: int) -> int:
        space, span = np.empty(groups_length(size)), slice(first, stop)
        results = part_of(fits, first, stop), doubtful[span], aliases[span]
        return solve_cells(cells[span], shift, rounding, intercept, space, *results)

    def add_squares(piece: Piece, scratch: Scratch, sums: Floats) -> int:
        return add_alias_squares(piece.chunk, groups.codes, shift, aliases, scratch, sums)

    if for_spans([*range(0, len(groups), 4096), len(groups)], solve_span, rows.threads):
        cost = Cost(row_time(rows, size), len(groups))
        doubtful |= ~(reduce_rows(rows, cost, lambda: np.zeros(len(groups)), add_squares) <= 1)


def _solve_runs(rows: Rows, starts: Integers, large: Integers, intercept: bool, fits: Fits) -> int:
    """Fit the runs that have rows, apart from the `large` ones, and return those rows' hash."""
    size, rounding, lengths = len(rows.slots), rounding_of(rows), np.diff(starts)
    is_weighted = rows.weights is not None or rows.keep is not None
    long_run = max(_SHORT_RUN // size, 2 * size) if size <= MOST_IN_LANES else 1
    in_place, skipped = rows.is_dense_in_memory, set(large.tolist())

    def solve_span(first: int, stop: int) -> int:
        bounds, part = starts[first : stop + 1], part_of(fits, first, stop)
        low, high = int(bounds[0]), int(bounds[-1])
        if low == high or first in skipped:
            return 0
        if in_place and 2 * np.count_nonzero(lengths[first:stop] < long_run) <= stop - first:
            space, piece = np.empty(groups_length(size)), rows.piece(low, high)
            return solve_runs(piece.chunk, bounds, 1, rounding, intercept, space, part)
        run_table = (tabulator := Tabulator(rows)).table(low, high)
        if long_run > 1:
            space = np.empty(groups_length(size))
            solve_short_runs(run_table, bounds - low, long_run, rounding, intercept, space, part)
        space, chunk = (
            np.empty(groups_length(size)),
            piece_of(run_table, is_weighted).chunk,
        )
        solve_runs(chunk, bounds - low, long_run, rounding, intercept, space, part)
        return tabulator.checksum

    # A task ends where the time so far passes a multiple of TASK_TIME, and after a huge run.
    times = np.cumsum(
        lengths * (row_time(rows, size) + size / 2 * (not in_place))
        + (lengths > 0) * (300 + size**3 / 3)
    )
    ends = times.searchsorted(np.arange(TASK_TIME, times[-1], TASK_TIME))
    huge = ends[1:][ends[1:] == ends[:-1]]
    bounds = np.unique(np.concatenate([[0, len(lengths)], ends, huge + 1, large, large + 1]))
    return for_spans(bounds.tolist(), solve_span, rows.threads)
