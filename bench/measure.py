"""The pytest-benchmark module that times one contestant. `bench.runner` starts it."""

import ctypes
import functools
import gc
import hashlib
import json
import os
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import perf_counter

import numpy as np
import pytest

from bench.cases import Problem, Work, cases_of

JOB = json.loads(os.environ["FASTREG_BENCH_JOB"])
CASES = [case for case in cases_of(JOB["area"]) if case.key in JOB["keys"]]
MIN_ROUNDS, MAX_ROUNDS = 3, 5000


class PeakMemory:
    """How far a process's resident memory rises above its present size. Needs Linux."""

    def __init__(self, pid: int) -> None:
        self.process = Path("/proc", str(pid))
        gc.collect()
        if sys.platform == "linux":
            # Memory that the warm-up freed would otherwise be reused unseen.
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        try:
            (self.process / "clear_refs").write_text("5")  # resets the high-water mark
            self.start = self.high_water()
        except OSError:
            self.start = None

    def high_water(self) -> int:
        status = (self.process / "status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def rise(self) -> int | None:
        return None if self.start is None else max(0, self.high_water() - self.start)


@functools.lru_cache(maxsize=1)
def generate(make):
    return make(JOB["scale"])


def trusted_answer(problem: Problem, data) -> np.ndarray:
    """The first contestant to need the answer computes it for the others."""
    path = Path(JOB["scratch"], hashlib.sha256(problem.name.encode()).hexdigest() + ".npy")
    if not path.exists():
        np.save(path, problem.trusted(data))
    return np.load(path)


def warm_up(run, seconds: float) -> int:
    """Return how many rounds fit the time allowed."""
    run()
    start = perf_counter()
    run()
    return int(np.clip(seconds / (perf_counter() - start), MIN_ROUNDS, MAX_ROUNDS))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.key)
def test_case(benchmark, case):
    problem, entry = case
    data = generate(problem.make)
    try:
        run = entry.prepare(data)
    except ModuleNotFoundError as error:
        pytest.skip(str(error))
    with run if isinstance(run, AbstractContextManager) else nullcontext():
        rounds = 1 if entry.once else warm_up(run, problem.seconds * JOB["scale"])
        memory = problem.work and PeakMemory(getattr(run, "pid", os.getpid()))
        answer = benchmark.pedantic(run, rounds=rounds)
        extra_bytes = memory and (getattr(run, "resident_bytes", None) or memory.rise())
    work = problem.work(data) if problem.work else Work(None, None)
    benchmark.extra_info.update(
        key=case.key,
        error=problem.trusted
        and problem.error(data, np.asarray(answer, float), trusted_answer(problem, data)),
        extra_bytes=extra_bytes,
        **work._asdict(),
    )
