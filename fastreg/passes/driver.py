"""Cutting rows into tasks for threads, by a rule that ignores the number of threads."""

import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, TypeVar, cast

from fastreg.data.device import on_callers_stream
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.rows.chunk import BLOCK_ROWS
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


Pass = TypeVar("Pass", bound=Callable[..., Any])


def over_chunks(
    rows: Rows, task: Callable[[Rows], T], merge: Callable[[T, T], T], *, finds_gaps: bool = False
) -> T:
    """Run a task on rows in memory: these, or those of each chunk if they are a stream's.

    `merge` must be associative. Both may run in another process, so they must change nothing
    outside. A task that `finds_gaps` raises NotFiniteError at any missing value.
    """
    return task(rows) if rows.stream is None else cast(Any, rows).reduce(task, merge, finds_gaps)


def on_first_chunk(rows: Rows, task: Callable[[Rows], T]) -> T:
    return task(rows) if rows.stream is None else cast(Any, rows).first(task)


def merged_by(
    merge: Callable[[Any, Any], Any], *, finds_gaps: bool = False
) -> Callable[[Pass], Pass]:
    """Let a pass take a stream's rows, as `over_chunks` does."""

    def decorate(in_memory: Pass) -> Pass:
        @functools.wraps(in_memory)
        def run(rows: Any, *arguments: Any, **options: Any) -> Any:
            if rows.stream is None:
                return in_memory(rows, *arguments, **options)
            return rows.reduce(lambda chunk: run(chunk, *arguments, **options), merge, finds_gaps)

        return cast(Pass, run)

    return decorate


def add_each(first: Any, second: Any) -> Any:
    """Add two tuples or lists of sums, item by item."""
    return [mine + theirs for mine, theirs in zip(first, second, strict=True)]


def also_on_device(module: str) -> Callable[[Pass], Pass]:
    """Give a pass a twin for rows on a GPU: the function of the same name in this module.

    The twin is imported on first use, since it needs the extra `gpu`.
    """

    def decorate(host_pass: Pass) -> Pass:
        @functools.wraps(host_pass)
        def run(rows: Any, *arguments: Any, **options: Any) -> Any:
            if rows.device is None:
                return host_pass(rows, *arguments, **options)
            twin = getattr(import_module(module), host_pass.__name__)
            with on_callers_stream(rows.device):
                return twin(rows, *arguments, **options)

        return cast(Pass, run)

    return decorate
