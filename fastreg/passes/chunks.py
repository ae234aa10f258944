"""Making a pass over a stream: the same pass on each chunk, and a merge of the results."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fastreg.data.rows import Rows

T = TypeVar("T")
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
