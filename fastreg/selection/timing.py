"""The time and memory that other people's code takes, and a way to stop it."""

from __future__ import annotations

import ctypes
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, wait
from contextlib import suppress
from math import nan
from pathlib import Path
from time import perf_counter
from typing import Any, Generic, NamedTuple, TypeVar

from fastreg.exceptions import diverting_warnings

T = TypeVar("T")
_QUICK = 0.2  # seconds, for which work is repeated
_MOST_REPEATS = 5


class PeakMemory:
    """How far a process's resident memory rises above its present size. NaN except on Linux."""

    def __init__(self, process: int | str = "self") -> None:
        self._folder, self._start = Path("/proc", str(process)), nan
        if sys.platform == "linux":
            # Memory that earlier work freed would otherwise be reused unseen.
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        with suppress(OSError):
            (self._folder / "clear_refs").write_text("5")  # resets the high-water mark
            self._start = self._high_water()

    def _high_water(self) -> float:
        status = (self._folder / "status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def rise(self) -> float:
        """Return it in bytes."""
        return max(self._high_water() - self._start, 0) if self._start >= 0 else nan


class Timed(NamedTuple, Generic[T]):
    result: T  # of the first call
    seconds: float
    peak_bytes: float


def timed(prepare: Callable[[], Callable[[], T]], memory: bool = False) -> Timed[T]:
    """Time the work that `prepare` returns. If that is quick, give the median of more calls."""
    work = prepare()
    peak, start = PeakMemory() if memory else None, perf_counter()
    result = work()
    times = [perf_counter() - start]
    rise = peak.rise() if peak else nan
    with diverting_warnings():
        while sum(times) < _QUICK and len(times) <= _MOST_REPEATS:
            work = prepare()
            start = perf_counter()
            work()
            times.append(perf_counter() - start)
    return Timed(result, statistics.median(times[1:] or times), rise)


_held: list[Any] = []  # by a worker


def _hold(subject: Any) -> None:
    _held[:] = [subject]


def _on_held(task: Callable[..., T], *arguments: Any) -> T:
    return task(_held[0], *arguments)


class Runner:
    """Runs tasks on one subject. Given a `timeout`, it does so in a process that it can kill."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._worker: Any = None

    def take(self, subject: Any) -> None:
        """Starting the process, and its imports, do not count against the timeout."""
        self._subject = subject
        if self._timeout is not None:
            from loky import ProcessPoolExecutor

            self._worker = self._worker or ProcessPoolExecutor(1)
            self._ask(None, _hold, subject)

    def run(self, task: Callable[..., T], *arguments: Any) -> T:
        """Return `task(subject, *arguments)`."""
        if self._timeout is None:
            return task(self._subject, *arguments)
        return self._ask(self._timeout, _on_held, task, *arguments)

    def _ask(self, timeout: float | None, *call: Any) -> Any:
        future = self._worker.submit(*call)
        if not wait([future], timeout).done:
            self.close()
            raise TimeoutError(f"A fit and its predictions took over {timeout:g} s.")
        if isinstance(future.exception(), BrokenExecutor):
            self.close()
        return future.result()

    def close(self) -> None:
        if self._worker is not None:
            self._worker.shutdown(kill_workers=True)
        self._worker = None
