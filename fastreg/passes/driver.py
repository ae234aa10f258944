"""Running a pass over the rows, wherever they are.

`row_pass` takes a pass to each chunk of a stream, or to its twin on a GPU. In memory, `reduce_rows`
cuts the rows into tasks for threads, by a rule that ignores their number, gives each task scratch
space, merges the results in order, and checks that the data has not changed.
"""

import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from fastreg.data.device import on_callers_stream
from fastreg.data.parts import Floats
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.rows.chunk import BLOCK_ROWS, Scratch, new_scratch
from fastreg.passes.threads import run_in_order

T = TypeVar("T")

# Times are rough nanoseconds on one core.
_SHORTEST_TASK = 3e5  # waking a thread must be worth it
_LONGEST_TASK = 3e6  # all threads should finish together
_LONGEST_STEP = 3e7  # Ctrl-C waits for a step
_TASKS = 32
_RUNS, _RUNS_PER_TASK = 48, 6  # of consecutive rows, in a sample
_MADE_PER_STEP = 2**17  # temporary values, which should stay in cache
# Each made column costs Python calls in each step, and those hold the GIL.
_FEWEST_MADE_ROWS, _AMPLE_MADE_ROWS = 4096, 32_768


def _whole_blocks(n_rows: float) -> int:
    return max(-(-int(n_rows) // BLOCK_ROWS), 1) * BLOCK_ROWS


def row_time(rows: Rows, n_products: float) -> float:
    """Estimate the time for a row that takes this many multiplications for each column."""
    return 2 + rows.n_dense * (0.4 + n_products / 50) + rows.entries_per_row * (5 + n_products / 2)


Pass = TypeVar("Pass", bound=Callable[..., Any])


class Cost(NamedTuple):
    """What decides the length of a task and of its steps."""

    time: float  # rough nanoseconds for a row, as from `row_time`
    result_size: int = 0  # numbers in a task's result; a task is long enough to pay for merging it
    made_per_row: int = 0  # temporary values, which should stay in cache


class Recombination(Protocol):
    """Other dense columns, made from those of each piece."""

    n_dense: int

    def dense(self, piece: Piece, scratch: Scratch) -> tuple[Floats, int]:
        """Return the new columns after the constant, and the piece's checksum."""


def step_rows(rows: Rows, time: float, made_per_row: int) -> int:
    """Return how many rows to read at once. The arguments are as in `Cost`."""
    step = _LONGEST_STEP / time
    if made_per_row := made_per_row + int(rows.made_per_row):
        in_cache = _MADE_PER_STEP / made_per_row
        ample = min(4 * in_cache, _AMPLE_MADE_ROWS) * rows.is_converted
        step = min(step, max(in_cache, ample, _FEWEST_MADE_ROWS))
    return _whole_blocks(step)


def _tasks(rows: Rows, cost: Cost) -> list[list[tuple[int, int]]]:
    n_rows, time = rows.n_rows, rows.n_rows * cost.time
    shortest = max(_SHORTEST_TASK, 25 * cost.result_size)
    longest = max(_LONGEST_TASK, 100 * cost.result_size)
    n_tasks = max(round(time / min(max(time / _TASKS, shortest), longest)), 1)
    task_rows = _whole_blocks(n_rows / (n_tasks + n_tasks % 2 * (n_tasks > 1)) + 1)
    length = step_rows(rows, cost.time, cost.made_per_row)

    def steps(start: int) -> list[tuple[int, int]]:
        stop = min(start + task_rows, n_rows)
        return [(first, min(first + length, stop)) for first in range(start, stop, length)]

    return [steps(start) for start in range(0, n_rows, task_rows)]


def _sample_tasks(n_rows: int, one_in: int) -> list[list[tuple[int, int]]]:
    n_blocks = max(n_rows // one_in // BLOCK_ROWS, 1)
    n_runs = min(_RUNS, n_blocks)
    length = n_blocks // n_runs * BLOCK_ROWS
    starts = [(2 * run + 1) * (n_rows - length) // (2 * n_runs) for run in range(n_runs)]
    runs = [(start, start + length) for start in starts]
    return [runs[first : first + _RUNS_PER_TASK] for first in range(0, n_runs, _RUNS_PER_TASK)]


def add_in_place(total: Any, part: Any) -> None:
    """Add an array, or each array of a tuple, to its like."""
    with np.errstate(over="ignore", invalid="ignore"):
        for mine, theirs in (
            zip(total, part, strict=True) if isinstance(total, tuple) else [(total, part)]
        ):
            mine += theirs


def reduce_rows(
    rows: Rows,
    cost: Cost,
    start: Callable[[], T],
    add: Callable[[Piece, Scratch, T], int],
    merge: Callable[[T, T], object] = add_in_place,
    *,
    n_dense: int = 0,
    recombined: Recombination | None = None,
    one_in: int = 1,
) -> T:
    """Sum up rows that are in memory, with the same result on any number of threads.

    Args:
        start: Makes a task's empty sums.
        add: Adds a piece to them, in any thread, and returns the checksum that its kernel made.
        merge: Adds a later task's sums to the first task's, in place and in row order.
        n_dense: The columns that scratch space needs, if more than the rows have.
        recombined: Columns that `add` gets in place of the dense ones.
        one_in: Reads only evenly spaced runs of one in so many rows, and so checks nothing.
    """
    rows.check_readable()
    total: list[T] = []
    checksum = 0

    def work(steps: Iterator[tuple[int, int]]) -> tuple[T, int]:
        sums, seen, scratch = start(), 0, new_scratch(n_dense or rows.n_dense)
        if recombined is None:
            return sums, sum([add(rows.piece(*step), scratch, sums) for step in steps])
        other_scratch = new_scratch(recombined.n_dense)
        for step in steps:
            columns, own = recombined.dense(piece := rows.piece(*step), scratch)
            add(piece.with_dense(columns), other_scratch, sums)
            seen += own
        return sums, seen

    def gather(result: tuple[T, int]) -> None:
        nonlocal checksum
        checksum += result[1]
        if total:
            merge(total[0], result[0])
        else:
            total.append(result[0])

    tasks = _tasks(rows, cost) if one_in == 1 else _sample_tasks(rows.n_rows, one_in)
    run_in_order(tasks, work, gather, rows.threads)
    if one_in == 1:
        rows.verify(checksum)
    return total[0] if total else start()


def map_rows(
    rows: Rows,
    cost: Cost,
    work: Callable[[Piece, Scratch], tuple[int, T]],
    use: Callable[[T], object],
    *,
    n_dense: int = 0,
) -> None:
    """Like `reduce_rows`, where `work` returns a checksum and a result, for `use` in row order."""

    def add(piece: Piece, scratch: Scratch, results: list[T]) -> int:
        checksum, result = work(piece, scratch)
        results.append(result)
        return checksum

    def hand_over(first: list[T], later: list[T]) -> None:
        for result in (*first, *later):
            use(result)
        first.clear()

    hand_over(reduce_rows(rows, cost, list[T], add, hand_over, n_dense=n_dense), [])


def fill_rows(
    rows: Rows, cost: Cost, fill: Callable[[Piece, Scratch], int], *, n_dense: int = 0
) -> None:
    """Like `reduce_rows`, where `fill` writes each row's result into the caller's own array."""
    reduce_rows(rows, cost, tuple, lambda piece, scratch, _: fill(piece, scratch), n_dense=n_dense)


def row_pass(
    merge: Callable[[Any, Any], Any] | None = None, *, finds_gaps: bool = False, twin: str = ""
) -> Callable[[Pass], Pass]:
    """Let a function of rows in memory, which are its first argument, take other rows too.

    Args:
        merge: Joins its results for two chunks of a stream, as in `over_chunks`.
        finds_gaps: As in `over_chunks`.
        twin: The module with a function of the same name for rows on a GPU. It is imported on
            first use, since it needs the extra `gpu`.
    """

    def decorate(in_memory: Pass) -> Pass:
        @functools.wraps(in_memory)
        def run(rows: Rows, *arguments: Any, **options: Any) -> Any:
            if rows.stream is not None and merge is not None:
                return over_chunks(
                    rows,
                    lambda chunk: run(chunk, *arguments, **options),
                    merge,
                    finds_gaps=finds_gaps,
                )
            if rows.device is None or not twin:
                return in_memory(rows, *arguments, **options)
            with on_callers_stream(rows.device):
                return getattr(import_module(twin), in_memory.__name__)(rows, *arguments, **options)

        return cast(Pass, run)

    return decorate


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


def add_each(first: Any, second: Any) -> Any:
    """Add two tuples or lists of sums, item by item."""
    return [mine + theirs for mine, theirs in zip(first, second, strict=True)]
