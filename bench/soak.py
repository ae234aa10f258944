"""Thousands of mixed fits in threads and process pools, checked against the serial answers.

Run it as `python -m bench.soak`. The exit status is 1 if any check fails.
"""

import ctypes
import gc
import hashlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
import scipy.stats  # noqa: F401  (importing it adds a BLAS, and filters of warnings)
from joblib import Parallel, delayed
from threadpoolctl import threadpool_info

import fastreg as fr

FORMULA = "y ~ poly(x, 2) + z * g"
SIZES = 80, 150, 300, 700, 2000, 6000
THREADS, PROCESSES = 8, 3
MOST_GROWTH = 8e6  # bytes, over a run's second half; in the first, each thread's allocator fills
LONGEST_WAIT = 60  # seconds, after which a pool counts as hung


def table(n_rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(n_rows)
    x, z, noise = rng.normal(size=(3, n_rows))
    frame = pd.DataFrame({"x": x, "z": z, "g": rng.choice(list("abcd"), n_rows)})
    frame["y"] = abs(x) + z * (frame.g == "a") + noise
    return frame.assign(
        count=rng.poisson(np.exp(z / 2)), up=frame.y > 1, site=np.arange(n_rows) % 9
    )


def arrays(n_rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    X = np.random.default_rng(n_rows).random((n_rows, width + 1))
    return X[:, 1:], X[:, :3].sum(axis=1)


@cache
def shared_fit() -> fr.LinearFit:
    return fr.lm(FORMULA, table(500))


def reloaded(fit):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder, "fit.json"))
        return fr.load(Path(folder, "fit.json"))


def refused(n_rows: int) -> str:
    X, y = arrays(n_rows * 20, 4)
    X[-1, 0] = np.inf
    try:
        return repr(fr.lm(X, y))
    except ValueError as error:
        return str(error)


def compared(n_rows: int) -> np.ndarray:
    X, y = arrays(n_rows, 3)
    return fr.compare({"lm": fr.lm(X, y), "tree": fr.tree(X, y)}, cv=3).table["rmse"].to_numpy()


def poisson(n_rows: int) -> fr.GeneralisedFit:
    return fr.glm("count ~ z + g", table(n_rows), family="poisson")


WORK = {
    "small lm": lambda n: fr.lm(*arrays(n, 4)).stderr,
    "threaded lm": lambda n: fr.lm(*arrays(60_000 + n, 8), threads=2).residuals,
    "wide lm": lambda n: fr.lm(*arrays(n + 200, 90), solver="qr").cov,
    "formula": lambda n: fr.lm(FORMULA, table(n)).robust("HC2", cluster="site").stderr,
    "responses": lambda n: fr.lm("cbind(y, count) ~ x + g", table(n)).stderr,
    "stream": lambda n: fr.lm(FORMULA, lambda: iter([table(n), table(n + 1)])).stderr,
    "moments": lambda n: fr.lm(sum(fr.Moments.of(*arrays(n + k, 5)) for k in range(3))).stderr,
    "groups": lambda n: fr.lm_by("y ~ x + z", table(n), by="site").stderr,
    "rolling": lambda n: fr.lm_rolling(*arrays(n, 3), window=30).coef,
    "influence": lambda n: fr.lm(*arrays(n, 70)).influence().cooks_distance,
    "check": lambda n: str(fr.lm(FORMULA, table(n)).check()),
    "logistic": lambda n: fr.glm("up ~ x + z * g", table(n), family="binomial").stderr,
    "poisson": lambda n: poisson(n).anova().to_numpy(),
    "lasso": lambda n: fr.lasso(*arrays(n, 40), cv=5, n_lambdas=20).select("1se").coef,
    "wide lasso": lambda n: fr.lasso(*arrays(50 + n // 200, 300), n_lambdas=10).coefs,
    "ridge": lambda n: fr.ridge(*arrays(n, 70), cv="loo", n_lambdas=10).cv.to_numpy(),
    "GLM path": lambda n: fr.lasso("up ~ x + z", table(n), family="binomial", n_lambdas=8).coefs,
    "step": lambda n: fr.step(fr.lm(FORMULA, table(n))).coef,
    "subsets": lambda n: fr.subsets(*arrays(n, 8), cv=3).cv.to_numpy(),
    "validation": lambda n: fr.cross_validate(poisson(n), cv=3).predictions,
    "compare": compared,
    "tree": lambda n: fr.tree("y ~ x + z + g", table(n), cv=3).fitted,
    "model tree": lambda n: fr.model_tree("y ~ x + z + g", table(n)).fitted,
    "classifier": lambda n: fr.model_tree("up ~ x + z", table(n)).probabilities,
    "saved": lambda n: reloaded(poisson(n)).predict(table(9)),
    "pickled": lambda n: pickle.loads(pickle.dumps(fr.tree(*arrays(n, 3)))).predict([0.5] * 3),
    "one row": lambda n: [shared_fit().predict({"x": k / n, "z": 1, "g": "c"}) for k in range(50)],
    "refused": refused,
}
JOBS = [(name, size) for size in SIZES for name in WORK]


def answer(job: tuple[str, int]) -> str:
    return hashlib.sha256(np.asarray(WORK[job[0]](job[1])).tobytes()).hexdigest()


def resident_bytes() -> int:
    """Needs Linux. Memory that the allocator merely keeps is given back first."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def settings() -> tuple:
    """What a fit might change for the whole process."""
    blas = sorted((pool["filepath"], pool["num_threads"]) for pool in threadpool_info())
    # In threads, pandas itself can leave a filter for its DeprecationWarning.
    filters = [each for each in warnings.filters if each[2] is not DeprecationWarning]
    return blas, filters, warnings._showwarnmsg_impl, np.geterr()


def batch(jobs: list[tuple[str, int]]) -> tuple[list[str], bool]:
    """In a worker process: also say whether its settings stayed as they were."""
    before = settings()
    return list(map(answer, jobs)), settings() == before


def in_batches(run) -> list[str]:
    results = run([JOBS[start : start + len(WORK)] for start in range(0, len(JOBS), len(WORK))])
    return [each if kept else "settings changed" for answers, kept in results for each in answers]


@contextmanager
def in_threads():
    with ThreadPoolExecutor(THREADS) as pool:
        yield lambda: list(pool.map(answer, JOBS))


@contextmanager
def in_pool(method: str, tasks_per_child: int | None = None):
    with multiprocessing.get_context(method).Pool(PROCESSES, None, (), tasks_per_child) as pool:
        yield lambda: in_batches(lambda jobs: pool.map_async(batch, jobs, 1).get(LONGEST_WAIT))


@contextmanager
def forking_while_fitting():
    """Each child takes one batch, so forks go on while three of the parent's threads are busy."""
    finished = threading.Event()

    def keep_fitting(first: int) -> None:
        while not finished.is_set():
            answer(JOBS[first % len(JOBS)])
            first += 5

    with ThreadPoolExecutor(3) as threads:
        running = [threads.submit(keep_fitting, first) for first in range(3)]
        try:
            with in_pool("fork", 1) as run:
                yield run
        finally:
            finished.set()
        for each in running:
            each.result()


@contextmanager
def in_joblib(backend: str):
    count = THREADS if backend == "threading" else PROCESSES
    with Parallel(count, backend=backend, timeout=LONGEST_WAIT) as parallel:
        if backend == "threading":
            yield lambda: parallel(map(delayed(answer), JOBS))
        else:
            yield lambda: in_batches(lambda jobs: parallel(map(delayed(batch), jobs)))


RUNS = {
    f"{THREADS} threads": (in_threads, 20),
    "fork pool": (lambda: in_pool("fork"), 4),
    "forks while threads fit": (forking_while_fitting, 4),
    "spawn pool": (lambda: in_pool("spawn"), 4),
    "joblib, processes": (lambda: in_joblib("loky"), 4),
    "joblib, threads": (lambda: in_joblib("threading"), 4),
}


def held_by_cycles() -> list[str]:
    """Name the work that leaves our objects, or any array of data, for the garbage collector."""
    guilty = []
    gc.collect()
    gc.freeze()  # so that each collection looks only at what is new
    for name in WORK:
        gc.set_debug(gc.DEBUG_SAVEALL)
        answer((name, SIZES[-1]))
        gc.collect()
        gc.set_debug(0)
        held = [*gc.garbage, *gc.get_referents(*gc.garbage)]
        is_ours = (
            str(getattr(type(each), "__module__", "")).startswith("fastreg") for each in held
        )
        if any(is_ours) or any(
            type(each) is np.ndarray and each.size >= SIZES[-1] for each in held
        ):
            guilty.append(name)
        del held
        gc.garbage.clear()
        gc.collect()
    gc.unfreeze()
    return guilty


def main() -> int:
    fr.warmup()
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    expected = list(map(answer, JOBS))
    before, guilty = settings(), held_by_cycles()
    failed = bool(guilty)
    print("| Run | Jobs | Differ from serial | Settings | Growth of memory | Time |")
    print("|---|--:|--:|---|--:|--:|")
    for name, (open_run, n_rounds) in RUNS.items():
        start, wrong, sizes = perf_counter(), [], []
        with open_run() as run:
            for _ in range(n_rounds):
                found = zip(JOBS, run(), expected, strict=True)
                wrong += [job for job, mine, serial in found if mine != serial]
                sizes.append(resident_bytes())
        is_kept, growth = settings() == before, sizes[-1] - sizes[n_rounds // 2 - 1]
        is_here = name.endswith("threads")  # elsewhere the work is not in this process
        failed |= bool(wrong) or not is_kept or (is_here and growth > MOST_GROWTH)
        cells = [name, f"{n_rounds * len(JOBS):,}", " ".join(map(str, [len(wrong), *wrong[:3]]))]
        cells += ["kept" if is_kept else "CHANGED", f"{growth / 1e6:.1f} MB" if is_here else ""]
        print(f"| {' | '.join(cells)} | {perf_counter() - start:.1f} s |", flush=True)
    print(f"\nHeld by reference cycles: {', '.join(guilty) or 'nothing'}.")
    return int(failed)


if __name__ == "__main__":
    from bench import soak  # so that worker processes can find its functions by name

    sys.exit(soak.main())
