"""Sharing work among threads, with results that do not depend on how many there are."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from fastreg.data.factors import row_ranges
from fastreg.data.limits import usable_cores
from fastreg.progress import Steps

T = TypeVar("T")
R = TypeVar("R")
_MOST_THREADS = 1024


def _start_pool() -> None:
    """Threads start only when they are needed. Those of a forked parent do not exist."""
    global _pool
    _pool = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="fastreg")


_pool: ThreadPoolExecutor
_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


class _Job(Generic[T]):
    """Tasks taken in order by any thread, whose results are merged in that order."""

    def __init__(
        self,
        tasks: Sequence[Sequence[Any]],
        work: Callable[[Iterator[Any]], T],
        merge: Callable[[T], None],
        n_threads: int,
    ) -> None:
        self._tasks, self._work, self._merge = tasks, work, merge
        self._most_unmerged = 2 * n_threads
        self._changed = threading.Condition()
        self._results: dict[int, T] = {}
        self._n_taken = self._n_merged = self._n_helpers = 0
        self._errors: dict[int, BaseException] = {}
        self._stop_from = len(tasks)

    def _steps(self, index: int) -> Iterator[Any]:
        for step in self._tasks[index]:
            if index >= self._stop_from:
                return
            yield step

    def _can_go_on(self) -> bool:
        return (
            self._n_taken >= self._stop_from or self._n_taken < self._n_merged + self._most_unmerged
        )

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._can_go_on)
                index = self._n_taken
                if index >= self._stop_from:
                    return
                self._n_taken += 1
            try:
                result = self._work(self._steps(index))
                with self._changed:
                    self._results[index] = result
                    while self._n_merged in self._results and self._n_merged < self._stop_from:
                        self._merge(self._results.pop(self._n_merged))
                        self._n_merged += 1
                    self._changed.notify_all()
            except Exception as error:  # earlier tasks finish, so the first error is the same one
                self._errors[index] = error
                self._stop(index)

    def _stop(self, index: int) -> None:
        with self._changed:
            self._stop_from = min(self._stop_from, index)
            self._changed.notify_all()

    def help(self) -> None:
        with self._changed:
            self._n_helpers += 1
        try:
            self._drain()
        finally:
            with self._changed:
                self._n_helpers -= 1
                self._changed.notify_all()

    def lead(self) -> None:
        try:
            self._drain()
        except BaseException:  # Ctrl-C
            self._stop(0)
            raise
        finally:
            with self._changed:
                self._changed.wait_for(lambda: not self._n_helpers)
                del self._work, self._merge  # a helper yet to start must not keep the data alive
        try:
            if self._errors:
                raise self._errors[min(self._errors)]
        finally:
            self._errors.clear()  # their tracebacks lead back here, and would keep the data alive


def _counting(merge: Callable[[T], None], bar: Steps, result: T) -> None:
    merge(result)
    bar.advance()


def run_in_order(
    tasks: Sequence[Sequence[Any]],
    work: Callable[[Iterator[Any]], T],
    merge: Callable[[T], None],
    threads: int,
) -> None:
    """Call `work` on the steps of each task, and `merge` on the results in the tasks' order.

    The calling thread works too. An error or Ctrl-C stops the others after their current step.
    """
    n_threads = min(threads, len(tasks), _MOST_THREADS)
    if (bar := getattr(Steps.current, "bar", None)) is not None:
        merge = partial(_counting, merge, bar)
    if n_threads <= 1:
        for task in tasks:
            merge(work(iter(task)))
        return
    job = _Job(tasks, work, merge, n_threads)
    with suppress(RuntimeError):  # at exit, or at the system's limit, no thread can start
        for _ in range(n_threads - 1):
            _pool.submit(job.help)
    job.lead()


def count_threads(threads: int | None) -> int:
    """Validate `threads=`; None means the cores that this process may use."""
    if threads is None:
        return usable_cores()
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or threads < 1:
        raise ValueError(f"threads must be a positive integer, or None for all cores: {threads!r}.")
    return int(threads)


def on_threads(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Return the result of `work` on each item."""
    results: list[R] = []
    tasks = [[item] for item in items]
    run_in_order(tasks, lambda steps: [work(item) for item in steps], results.extend, threads)
    return results


def over_spans(work: Callable[[slice], R], n_rows: int, threads: int) -> list[R]:
    """Share NumPy's work on long vectors, in spans whose temporaries stay in cache."""
    return on_threads(work, [slice(*ends) for ends in row_ranges(n_rows)], threads)
