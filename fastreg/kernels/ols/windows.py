"""Least squares in sliding windows, from Gram matrices in double-double that are never downdated.

So a row that has left leaves no trace. Rows are cut into blocks, and each lane takes the windows
that end in one block. Such a window is a tail of some earlier rows, the whole blocks between, and a
head of its own block: suffix and prefix sums, as in van Herk's (1992) running maximum.
"""

from __future__ import annotations

from typing import NamedTuple

from fastreg.kernels.double_double import emit_two_sum, two_sum
from fastreg.kernels.jit import (
    IntMatrix,
    Matrix,
    ReadMatrix,
    ReadVector,
    Vector,
    anywhere,
    inner,
    kernel,
)
from fastreg.kernels.ols.exact_sums import add_rows, clear
from fastreg.kernels.ols.ols_batched import (
    ORIGIN,
    Arithmetic,
    Fits,
    ProblemBuffers,
    Problems,
    problems_at,
    problems_length,
    record,
    solve_double_double,
    triangle,
)
from fastreg.kernels.simd import LANES, Buffer, Code, vectorised
from fastreg.kernels.workspace import CACHE_LINE, aligned_start, floats_at, integers_at


class WindowLayout(NamedTuple):
    block_rows: int
    n_tail_rows: int  # in the first window of a block
    origin: Vector
    rounding: Vector
    intercept: bool


@anywhere
def windows_length(size: int, block_rows: int) -> int:
    n_entries = (block_rows + 1) * (triangle(size) + 1) + 1
    return CACHE_LINE + problems_length(size, LANES) + n_entries * 2 * LANES


@inner
def _lay_out(plan: WindowLayout, work: Vector) -> tuple[Problems, IntMatrix, Matrix]:
    """Return the problems, the lanes' runs, and room for a block's worth of sums and one more."""
    size, address = len(plan.origin), aligned_start(work)
    problems = problems_at(address, LANES, plan.rounding, plan.intercept)
    for j in range(size):
        for lane in range(LANES):
            problems.columns[ORIGIN * size + j, lane] = plan.origin[j]
    address += 8 * problems_length(size, LANES)
    n_entries = (plan.block_rows + 1) * len(problems.sums)
    runs = integers_at(address, 2, LANES)
    return problems, runs, floats_at(address + runs.nbytes, n_entries, 2 * LANES)


@inner
def _point_at(runs: IntMatrix, first_block: int, block_rows: int, table: ReadMatrix) -> None:
    for lane in range(LANES):
        runs[0, lane], runs[1, lane] = (first_block + lane) * block_rows, len(table)


@kernel
def sum_blocks(table: ReadMatrix, plan: WindowLayout, work: Vector, blocks: Matrix) -> None:
    """Write each block's `Problems.sums` as a row of `blocks`: the high parts, then the low."""
    problems, runs, _ = _lay_out(plan, work)
    sums = problems.sums
    for first in range(0, len(blocks), LANES):
        _point_at(runs, first, plan.block_rows, table)
        clear(sums)
        for step in range(plan.block_rows):
            add_rows(problems, table, runs, step, sums, sums)
        for lane in range(min(LANES, len(blocks) - first)):
            for entry in range(len(sums)):
                blocks[first + lane, entry] = sums[entry, lane]
                blocks[first + lane, len(sums) + entry] = sums[entry, LANES + lane]


@inner
def _add_sums(total: Vector, sums: ReadVector) -> None:
    half = len(total) // 2
    for j in range(half):
        high, error = two_sum(total[j], sums[j])
        total[j], total[half + j] = two_sum(high, total[half + j] + sums[half + j] + error)


@kernel
def sum_between(blocks: Matrix, count: int, between: Matrix) -> None:
    """Add to each row of `between` the `count` blocks before its own. This spoils `blocks`."""
    for start in range(0, len(blocks), count):
        stop = min(start + count, len(blocks))
        for block in range(start + 1, stop):
            _add_sums(between[block], between[block - 1])
            _add_sums(between[block], blocks[block - 1])
    for start in range(0, len(blocks) - count, count):
        for block in range(start + count - 1, start - 1, -1):
            if block < start + count - 1:
                _add_sums(blocks[block], blocks[block + 1])
            if block + count < len(blocks):
                _add_sums(between[block + count], blocks[block])


@vectorised()
def _join(code: Code, problems: ProblemBuffers, tail: Buffer, head: Buffer) -> None:
    on = Arithmetic(code, problems, LANES, double_double=True)
    with code.loop(0, head.shape[0]) as entry:
        a, b = on.load(tail, entry), on.load(head, entry)
        high, error = emit_two_sum(code, a[0], b[0])
        on.store(problems.sums, entry, (high, a[1] + b[1] + error))


@kernel
def solve_windows(
    tails: ReadMatrix,
    between: ReadMatrix,
    heads: ReadMatrix,
    plan: WindowLayout,
    work: Vector,
    fits: Fits,
    first_step: int,
    stop_step: int,
) -> None:
    """Fit the window that ends at each row of the table `heads`.

    The table `tails` starts where the first window does. `between` is empty if there is nothing
    between the two. A step fits one window of each block. If there are at most LANES blocks, the
    steps may be shared among several calls with the same `work`.
    """
    problems, runs, saved = _lay_out(plan, work)
    n_sums, block_rows = len(problems.sums), plan.block_rows
    head, last = saved[block_rows * n_sums :], min(block_rows - 1, plan.n_tail_rows)
    for first in range(0, (len(heads) + block_rows - 1) // block_rows, LANES):
        if not first_step:
            tail = saved[last * n_sums :][:n_sums]
            clear(tail)
            for lane in range(min(LANES, len(between) - first)):
                for entry in range(n_sums):
                    tail[entry, lane] = between[first + lane, entry]
                    tail[entry, LANES + lane] = between[first + lane, n_sums + entry]
            _point_at(runs, first, block_rows, tails)
            for step in range(plan.n_tail_rows - 1, -1, -1):
                longer = saved[min(step, last) * n_sums :][:n_sums]
                add_rows(problems, tails, runs, step, tail, longer)
                tail = longer
            _point_at(runs, first, block_rows, heads)
            clear(head)
        for step in range(first_step, stop_step):
            add_rows(problems, heads, runs, step, head, head)
            _join(problems, saved[min(step, last) * n_sums :], head)
            solve_double_double(problems)
            for lane in range(LANES):
                if runs[0, lane] + step < len(heads):
                    record(problems, lane, fits, runs[0, lane] + step)
