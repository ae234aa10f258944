"""Cutting rows into tasks for threads, by a rule that ignores the number of threads."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from fastreg.data.rows import Piece, Rows
from fastreg.kernels.chunk import BLOCK_ROWS
from fastreg.passes.threads import run_in_order

T = TypeVar("T")

# Times are rough nanoseconds on one core.
_SHORTEST_TASK = 3e5  # waking a thread must be worth it
_LONGEST_TASK = 3e6  # all threads should finish together
_LONGEST_STEP = 3e7  # Ctrl-C waits for a step
_TASKS = 32
_MADE_PER_STEP = 2**17  # temporary values, which should stay in cache
_FEWEST_MADE_ROWS = 4096  # each made column costs a Python call for each step


def _whole_blocks(n_rows: float) -> int:
    return max(-(-int(n_rows) // BLOCK_ROWS), 1) * BLOCK_ROWS


def row_time(rows: Rows, n_products: float) -> float:
    """Estimate the time for a row that takes this many multiplications for each column."""
    return 2 + rows.n_dense * (0.4 + n_products / 50) + rows.entries_per_row * (5 + n_products / 2)


def for_pieces(
    rows: Rows,
    work: Callable[[Iterator[Piece]], T],
    merge: Callable[[T], None],
    time_per_row: float,
    result_size: int = 0,
    made_per_row: int = 0,
) -> None:
    """Call `work` on the pieces of each task, and `merge` on its results in row order.

    A task is long enough to pay for merging a result of `result_size` numbers. `made_per_row`
    counts the temporary values that `work` makes.
    """
    rows.check_readable()
    shortest = max(_SHORTEST_TASK, 25 * result_size)
    longest = max(_LONGEST_TASK, 100 * result_size)
    task_time = min(max(rows.n_rows * time_per_row / _TASKS, shortest), longest)
    n_tasks = max(round(rows.n_rows * time_per_row / task_time), 1)
    task_rows = _whole_blocks(rows.n_rows / (n_tasks + n_tasks % 2 * (n_tasks > 1)) + 1)
    step = _LONGEST_STEP / time_per_row
    if made_per_row := made_per_row + int(rows.made_per_row):
        step = min(step, max(_MADE_PER_STEP / made_per_row, _FEWEST_MADE_ROWS))
    step_rows = _whole_blocks(step)

    def steps(start: int) -> list[tuple[int, int]]:
        stop = min(start + task_rows, rows.n_rows)
        return [(first, min(first + step_rows, stop)) for first in range(start, stop, step_rows)]

    tasks = [steps(start) for start in range(0, rows.n_rows, task_rows)]
    run_in_order(tasks, lambda task: work(rows.piece(*step) for step in task), merge, rows.threads)
