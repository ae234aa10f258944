"""How much of a job more cores cannot speed up. Two cores are enough to find out.

The job is planned for many threads, but one does all its tasks. Time outside tasks is serial. A
compiled loop on a second core counts how often the GIL is held inside them.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from math import nan
from time import perf_counter
from typing import Any, NamedTuple
from unittest.mock import patch

import numba
import numpy as np

from fastreg.passes import threads
from fastreg.trees import growing

CORES = 16
_IN_TASK, _STOP, _SAMPLES, _HELD = range(4)


class Shares(NamedTuple):
    serial: float
    locked: float  # NaN if this Python cannot tell
    gain: float  # at most, on CORES cores, if memory is no limit


@numba.njit(nogil=True)
def _watch(holder, state):
    while not state[_STOP]:
        is_held = holder() != 0
        if state[_IN_TASK]:
            state[_SAMPLES] += 1
            state[_HELD] += is_held


def _one_run(job: Callable[[], Any], state: np.ndarray) -> tuple[float, float, float]:
    """Return the whole time, that in tasks, and what the tasks would take on all the cores."""
    rounds: list[list[float]] = []
    start_job = threads._Job.__init__

    def timed_job(self, tasks, work, merge, n_threads):
        def timed_work(steps):
            state[_IN_TASK], start = 1, perf_counter()
            try:
                return work(steps)
            finally:
                state[_IN_TASK] = 0
                own.append(perf_counter() - start)

        if not state[_IN_TASK]:
            rounds.append(own := [])
        start_job(self, tasks, work if state[_IN_TASK] else timed_work, merge, n_threads)

    with (
        patch.object(threads._Job, "__init__", timed_job),
        patch.object(threads._pool, "submit", id),
        patch.object(
            growing, "for_each", lambda items, work, n: threads.on_threads(work, items, n)
        ),
    ):
        start = perf_counter()
        job()
        whole = perf_counter() - start
    spread = sum(max(sum(times) / CORES, *times) for times in rounds)
    return whole, sum(map(sum, rounds)), spread


def shares(job: Callable[[], Any]) -> Shares:
    state = np.zeros(4, np.int64)
    whole, in_tasks, spread = min(_one_run(job, state) for _ in range(3))
    held = nan
    if sys.version_info < (3, 12):  # later, a thread sees only its own state
        holder = ctypes.CFUNCTYPE(ctypes.c_size_t)(
            ("_PyThreadState_UncheckedGet", ctypes.pythonapi)
        )
        _watch(holder, np.ones(4, np.int64))  # compiles
        watcher = threading.Thread(target=_watch, args=(holder, state))
        watcher.start()
        _one_run(job, state)
        state[_STOP] = 1
        watcher.join()
        held = in_tasks * state[_HELD] / max(state[_SAMPLES], 1)
    serial = whole - in_tasks
    return Shares(serial / whole, held / whole, whole / (serial + max(spread, held)))
