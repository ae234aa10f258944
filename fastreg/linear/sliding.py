"""Which rows each window has, and sharing the windows' fits among threads."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.keys import Groups, crossed
from fastreg.data.limits import memory_size
from fastreg.data.parts import Array, Floats, Integers
from fastreg.data.rows import NO_FLOATS, Rows
from fastreg.kernels.ols import windows as kernels
from fastreg.kernels.ols.ols_batched import NOBS, RANK, Fits, triangle
from fastreg.kernels.ols.windows import CORE_START, CORE_STOP, START, STOP, Table, Windows
from fastreg.kernels.simd import LANES
from fastreg.linear.batched import TASK_TIME, for_spans, new_fits, rounding_of
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.tables import Tabulator, exact_origins, reordered
from fastreg.passes.threads import run_in_order

HORIZON = 200  # half-lives, after which a row has left its window
_MOST_BLOCK_SUMS = 2**20
_NO_CODES = np.zeros(0, np.int32)


class Span(NamedTuple):
    """A length of rows, or of time. A duration is in seconds."""

    length: float
    unit: str  # "rows", "seconds", or "" for that of a time which is a number

    def __str__(self) -> str:
        if self.unit != "seconds":
            return f"{self.length:,.15g} {self.unit or 'in time'}"
        units = {"days": 86_400, "hours": 3600, "minutes": 60}
        name = next((name for name, size in units.items() if not self.length % size), "seconds")
        return f"{self.length / units.get(name, 1):,.15g} {name}"


class Layout(NamedTuple):
    """The rows in order of group and time, and each one's window among them."""

    order: Array  # empty if it is that of the input
    starts: Integers
    firsts: Array
    stops: Array
    times: Floats  # by which weights fade, if they do

    @property
    def lasts(self) -> Integers:
        """Each group's latest input row, or -1."""
        ends = self.starts[1:] - 1
        return np.where(np.diff(self.starts), self.order[ends] if len(self.order) else ends, -1)


def _ticks(periods: Array) -> tuple[Array, float]:
    """Return rising times as numbers from the first, and how many of those make a second."""
    if periods.dtype.kind not in "Mm":
        return (periods - periods[0] if periods.dtype.kind == "u" else periods).astype(
            float if periods.dtype.kind == "f" else np.int64
        ), 1.0
    if np.datetime_data(periods.dtype)[0] in "YM":
        periods = periods.astype(f"{periods.dtype.kind}8[D]")
    ticks = periods - periods[0]
    return ticks.astype(np.int64), float(np.timedelta64(1, "s") / np.ones((), ticks.dtype))


def _earliest(ticks: Array, length: float) -> Integers:
    """Return the first of the times in (t − length, t], for each t."""
    if ticks.dtype.kind == "f":  # a time at the edge but for rounding is outside
        edges = ticks - length + 1e-15 * (abs(ticks) + length)
    elif length <= ticks[-1] - ticks[0] + 1:
        edges = ticks - math.ceil(length * (1 - 4e-16))
    else:
        return np.zeros(len(ticks), np.int64)
    return np.minimum(ticks.searchsorted(edges, "right"), np.arange(len(ticks)))


def lay_out(
    n_rows: int,
    groups: Groups | None,
    periods: Groups | None,
    window: Span | None,
    halflife: Span | None,
) -> Layout:
    """Rows with no group or time are left out. `periods` has rising keys."""
    groups = Groups((np.zeros(1),), np.array([0, n_rows])) if groups is None else groups
    if periods is not None and periods.has_gaps:
        groups = Groups(groups.keys, None, np.where(periods.codes < 0, np.int32(-1), groups.codes))
    order, starts = groups.in_order() if groups.starts is None else (_NO_CODES, groups.starts)
    ticks, per_second = (NO_FLOATS, 1.0) if periods is None else _ticks(periods.keys[0])
    most_rows, earliest, by_rows = n_rows, np.zeros(len(ticks), np.int64), False
    for span, count in (window, 1), (halflife, HORIZON):
        if span is not None and span.unit == "rows":
            most_rows, by_rows = math.ceil(min(span.length * count, most_rows)), True
        elif span is not None:
            earliest = np.maximum(earliest, _earliest(ticks, span.length * count * per_second))
    firsts, stops = np.empty((2, starts[-1]), np.int32)
    while True:
        codes = _NO_CODES if periods is None else periods.codes
        codes = codes[order] if len(codes) and len(order) else codes
        if kernels.find_windows(starts, codes, earliest, most_rows, by_rows, firsts, stops):
            break
        assert periods is not None
        order = crossed(groups.numbered(), periods.numbered()).in_order()[0]
    times = NO_FLOATS
    if halflife is not None and halflife.unit == "rows":
        times = np.arange(len(firsts), dtype=float)
    elif halflife is not None:
        times = ((ticks - ticks[0]) / per_second)[codes]
    return Layout(order, starts, firsts, stops, times)


def _blocks(windows: Windows) -> Integers:
    parts, start = [], 0
    while start < len(windows.firsts):
        part = np.empty((2 * len(windows.firsts) // windows.block_size + 100, 4), np.int64)
        parts.append(part[: kernels.find_blocks(windows, start, part)])
        start = parts[-1][-1, STOP]
    return np.concatenate(parts)


def _block_size(layout: Layout, n_sums: int) -> int:
    """A thread keeps sums for each window of a block, and fills them before it hears Ctrl-C.

    Lanes are idle least if a usual window, or else a usual group, is a whole number of blocks.
    """
    n_rows = len(layout.firsts)
    most = min(kernels.MOST_IN_BLOCK, max(math.isqrt(n_rows // 8), _MOST_BLOCK_SUMS // n_sums, 2))
    some = slice(None, None, -(n_rows // 1000 + 1))
    span, group = (
        int((layout.stops[some] - layout.firsts[some]).max()),
        int(np.diff(layout.starts).max()),
    )
    length = group if group <= 8 * most else span
    n_blocks = -(-length // min(most, span))
    return -(-length // n_blocks) if length == group else length // n_blocks


def solve_windows(
    given: Rows,
    layout: Layout,
    halflife: Span | None,
    fewest: int,
    shortest: int,
    intercept: bool,
    strict: bool,
) -> tuple[Fits, Array, Floats | None]:
    """Return each input row's fit, its state, and with a half-life its effective rows."""
    rows = reordered(given, layout.order) if len(layout.order) else given
    n_rows, size = len(layout.firsts), len(rows.slots)
    shortest = (
        min(shortest, math.ceil(HORIZON * halflife.length))
        if halflife and halflife.unit == "rows"
        else shortest
    )
    fits, states = new_fits(given.n_rows, rows, intercept), np.zeros(given.n_rows, np.int8)
    if n_rows < given.n_rows:
        fits.coef[:] = fits.stderr[:] = fits.statistics[:] = np.nan
        fits.statistics[:, [NOBS, RANK]] = 0
    block_size = _block_size(layout, n_sums := triangle(size) + 1)
    windows = Windows(
        *layout[2:],
        1 / halflife.length if halflife else 0.0,
        layout.order,
        fewest,
        shortest,
        block_size,
        exact_origins(given) if intercept else np.zeros(size),
        rounding_of(rows),
        intercept,
    )
    blocks, length = _blocks(windows), kernels.windows_length(size, block_size)
    batch_time = LANES * block_size * (40 + size**2 / 2 + size**3 / 40)
    in_task = LANES * max(int(2 * TASK_TIME / batch_time), 1)
    n_steps = min(max(int(block_size * TASK_TIME / batch_time), 1), block_size)
    has_cores = bool((blocks[:, CORE_START] < blocks[:, CORE_STOP]).any())
    n_cells, n_cores = has_cores * (n_rows // block_size), has_cores * (len(blocks) + 1)
    n_threads = min(rows.threads, -(-len(blocks) // in_task))
    needed = 8 * (2 * n_sums * (n_cells + n_cores) + length * n_threads)
    if needed + sum(each.nbytes for each in fits) > memory_size():
        raise ValueError(
            f"Windows of {size - 2:,} columns over {n_rows:,} rows need {needed / 1e9:,.1f} GB "
            f"for their sums, and this process has {memory_size() / 1e9:,.1f} GB. Use fewer "
            "columns or threads, or fit the rows in overlapping parts."
        )
    cells, cores = np.empty((n_cells, 2 * n_sums)), np.zeros((n_cores, 2 * n_sums))

    def table_of(start: Any, stop: Any) -> Table:
        values = Tabulator(rows).table(int(start), int(stop))
        if strict and not np.isfinite(np.einsum("ij->", values)):
            raise NotFiniteError
        return Table(values, int(start))

    def add_up(first: int, stop: int) -> int:
        table = table_of(first * block_size, stop * block_size)
        kernels.sum_cells(table, windows, np.empty(length), cells[first:stop])
        return 0

    def tables_for(own: Integers) -> tuple[Table, Table]:
        """Return the rows of these blocks' tails and heads."""
        tails = layout.firsts[own[0, START]], own[:, CORE_START].max()
        heads = own[:, CORE_STOP].min(), layout.stops[own[-1, STOP] - 1]
        if tails[1] >= heads[0] or heads[0] == heads[1] or tails[0] == tails[1]:
            first = heads[0] if tails[0] == tails[1] else tails[0]
            return (table := table_of(min(first, heads[1] - 1), heads[1])), table
        return table_of(*tails), table_of(*heads)

    def solve_steps(steps: Iterator[tuple[int, int]]) -> None:
        for first, step in steps:
            own = slice(first, first + in_task)
            if not step:
                (tails, heads), work = tables_for(blocks[own]), np.empty(length)
            kernels.solve_windows(
                windows,
                blocks[own],
                cores[own],
                tails,
                heads,
                work,
                fits,
                states,
                step,
                step + n_steps,
            )

    if has_cores:
        for_spans([*range(0, n_cells, in_task), n_cells], add_up, rows.threads)
        kernels.sum_cores(windows, blocks, cells, cores)
    steps = range(0, block_size, n_steps)
    tasks = [[(first, step) for step in steps] for first in range(0, len(blocks), in_task)]
    run_in_order(tasks, solve_steps, lambda _: None, rows.threads)
    if given.checksum is None:
        check_unchanged(given)
    if halflife is None:
        return fits, states, None
    effective = np.zeros(given.n_rows)
    kernels.count_effective(windows, rows.used(), np.empty((n_rows, 2)), fits, effective)
    return fits, states, effective
