"""The pytest-benchmark module that times one contestant. `bench.runner` starts it."""

import functools
import gc
import hashlib
import json
import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from time import perf_counter
from timeit import repeat

import numpy as np
import pytest

from bench.cases import Problem, Work, cases_of
from fastreg.selection.timing import PeakMemory

JOB = json.loads(os.environ["FASTREG_BENCH_JOB"])
CASES = [case for case in cases_of(JOB["area"]) if case.key in JOB["keys"]]
MIN_ROUNDS, MAX_ROUNDS = 3, 5000
SLOW = 2.5  # seconds, beside which the costs of a first call are small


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
        gc.collect()
        memory = problem.work and PeakMemory(getattr(run, "pid", os.getpid()))
        answer = benchmark.pedantic(run, rounds=rounds)
        extra_bytes = memory and (getattr(run, "resident_bytes", None) or memory.rise())
        if entry.once and benchmark.stats["median"] < SLOW:
            benchmark.extra_info["seconds"] = float(np.median(repeat(run, number=1, repeat=2)))
    work = problem.work(data) if problem.work else Work(None, None)
    benchmark.extra_info.update(
        key=case.key,
        error=problem.trusted
        and problem.error(data, np.asarray(answer, float), trusted_answer(problem, data)),
        extra_bytes=None if extra_bytes is None or np.isnan(extra_bytes) else extra_bytes,
        **work._asdict(),
    )
