"""Time fastreg, NumPy and scikit-learn on 1, 2, 4... threads, and print Markdown tables.

Run it as `python -m bench.scaling`, with nothing else running.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import fastreg as fr
from bench.areas import absorbed, glm, large, lm, many_fits, penalised, trees
from bench.cases import OURS, Prepare
from bench.data import fortran, linear_sample, shape_name
from bench.machine import describe, measure_machine
from bench.serial import CORES, shares
from bench.table import markdown, time_text

SECONDS = 0.3  # for which a call is repeated; a slower one is timed once
SETTLE = 0.3  # seconds, in which the last contestant's BLAS threads stop spinning


class Work(NamedTuple):
    name: str
    make: Callable[[float], Any]
    ours: Callable[[Any, int], Any]  # from the data and the number of threads
    peers: dict[str, Prepare]
    peers_use_threads: bool = True


def least_squares(n: int, p: int) -> Work:
    return Work(
        f"lm, {shape_name(n, p)}",
        partial(linear_sample, n, p),
        lambda data, threads: fr.lm(data.X, data.y, threads=threads).stderr,
        {
            "NumPy normal equations": partial(lm.normal_equations, layout=fortran),
            "scikit-learn": partial(lm.estimator, package="sklearn", layout=fortran),
        },
    )


def numpy_groups(data):
    def run():
        order = np.argsort(data.codes)
        groups = np.split(order, np.flatnonzero(np.diff(data.codes[order])) + 1)
        return [many_fits.coefficients(data.X[rows], data.y[rows]) for rows in groups]

    return run


def surveyed(name: str, call: str) -> Work:
    """Take a call on the data of the area `large`, in which `T` is the number of threads."""

    def run(space, threads):
        return space.function(re.sub(r"\bT\b", f"threads={threads}", call))()

    return Work(name, partial(large.workspace, large.N_ROWS), run, {})


WORK = [
    least_squares(10_000_000, 5),
    least_squares(1_000_000, 100),
    Work(
        "logistic, 1M×50",
        partial(glm.array_task, 1_000_000, 50, "binomial", -0.5),
        lambda data, threads: fr.glm(data.X, data.y, family="binomial", threads=threads).stderr,
        {"scikit-learn": partial(glm.sklearn, solver="lbfgs", tol=1e-8)},
    ),
    Work(
        "lasso path, 500k×100",
        partial(penalised.dense_task, 500_000, 100, 0.5, 20),
        lambda data, threads: penalised.our_path(data, threads=threads)(),
        {"scikit-learn": penalised.sklearn_path},
    ),
    Work(
        "10,000 groups, 2M×5",
        partial(many_fits.grouped_sample, 2_000_000, 5, 10_000, False),
        lambda data, threads: fr.lm_by(data.X, data.y, by=data.codes, threads=threads).coef,
        {"NumPy loop": numpy_groups},
        peers_use_threads=False,
    ),
    Work(
        "tree, 500k×20",
        partial(trees.friedman, 500_000, 20),
        lambda data, threads: trees.our_fit("tree", data.X, data.y, threads=threads).predict(
            data.new
        ),
        {"scikit-learn": trees.sklearn_fit},
        peers_use_threads=False,
    ),
    Work(
        "lm, 20k×2,000",
        partial(linear_sample, 20_000, 2000),
        lambda data, threads: fr.lm(data.X, data.y, threads=threads).stderr,
        {},
    ),
    Work(
        "lasso path, 500×20,000",
        partial(penalised.dense_task, 500, 20_000, 0.5, 20),
        lambda data, threads: penalised.our_path(data, threads=threads)(),
        {},
    ),
    Work(
        "three absorbed factors, 1M×5",
        lambda scale: (
            (task := absorbed.panel(10**6, ("worker", "firm", "year"), scale)).formula,
            task.frame(),
        ),
        lambda pair, threads: fr.lm(*pair, threads=threads).stderr,
        {},
    ),
    surveyed("lm, flights with text", "fr.lm(delay, pflights, T).stderr"),
    surveyed("lm, diamonds with categories", "fr.lm('price ~ .', gem_levels, T).stderr"),
    surveyed("lm, 2M×13 with nulls", "fr.lm('y ~ .', pgaps, T).stderr"),
    surveyed("lm and HC3, 2M×13", "fr.lm(X, y, T).robust().stderr"),
    surveyed("lm and 30,000 clusters", "fr.lm(X, y, T).robust(cluster=groups[30_000]).stderr"),
    surveyed("lm and influence, 2M×13", "fr.lm(X, y, T).influence().cooks_distance"),
    surveyed("lasso with 10-fold CV, 2M×13", "fr.lasso(X, y, cv=10, T).cv"),
    surveyed("multinomial, 2M×13", "fr.glm(X, grades, family='multinomial', T).stderr"),
    surveyed("Huber, 2M×13", "fr.rlm(X, y, T).coef"),
    surveyed("median, 2M×13", "fr.rq(X, y, T).coef"),
]


def median_time(run: Callable[[], Any]) -> float:
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def row(work: Work, contestant: str, times: list[float]) -> list[str]:
    gain = [f"{times[0] / times[-1]:.1f}×"] if len(times) > 1 else []
    return [work.name, contestant, *map(time_text, times), *gain]


def rows(work: Work, data: Any, counts: list[int]) -> list[list[str]]:
    work.ours(data, counts[-1])  # compiles
    time.sleep(SETTLE)
    result = [row(work, OURS, [median_time(partial(work.ours, data, count)) for count in counts])]
    for peer, prepare in work.peers.items():
        run, times = prepare(data), []
        if work.peers_use_threads:
            run()  # the first call pays for fresh memory
        for count in counts if work.peers_use_threads else counts[:1]:
            with threadpool_limits(count):
                times.append(median_time(run))
        result.append(row(work, peer, times))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.scaling", description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="share of the rows, for a trial")
    parser.add_argument("rows", nargs="*", help="regular expressions; run the rows that match any")
    parser.add_argument("--ours", action="store_true", help="leave out the peers")
    options, machine = parser.parse_args(), measure_machine()
    counts = sorted({machine.cores, *(2**k for k in range(machine.cores.bit_length()))})
    times, parts = [], []
    for work in filter(lambda work: re.search("|".join(options.rows), work.name), WORK):
        data = work.make(options.scale)
        times += rows(work._replace(peers={}) if options.ours else work, data, counts)
        outside, locked, gain = shares(partial(work.ours, data, CORES))
        parts.append([work.name, f"{outside:.1%}", f"{locked:.1%}", f"{gain:.1f}×"])
    print(
        markdown(["Work", "Library", "1 thread", *map(str, counts[1:]), "Gain"], times), end="\n\n"
    )
    print(markdown(["Work", "Serial", "Holding the GIL", f"Bound on {CORES} cores"], parts))
    print(f"\n{describe(machine)}")


if __name__ == "__main__":
    main()
