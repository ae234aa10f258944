"""Data that is not in memory: Parquet files, other streams, and a Dask cluster on this machine."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.cases import Entry, Problem, Work, ours
from bench.data import Sample, linear_sample, named_columns, shape_name
from bench.targets import faster, lean, near_peer, within

WIDTH, FILE_ROWS, PARTITION_ROWS = 20, 1_000_000, 500_000
READING, TUNED_READING = "pyarrow's reading", "pyarrow's tuned reading"

# Parquet files, which the system has in its cache


class Files(NamedTuple):
    folder: Path
    one: Sample  # every file has these rows
    count: int


def parquet_files(count: int, decimals: int | None, scale: float) -> Files:
    """Full-precision noise does not compress, so it is read at its fastest."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    one = linear_sample(FILE_ROWS, WIDTH, scale)
    if decimals is not None:
        one = Sample(one.X.round(decimals), one.y.round(decimals))
    scratch = json.loads(os.environ["FASTREG_BENCH_JOB"])["scratch"]
    folder = Path(scratch, f"parquet-{count}-{decimals}")
    if not folder.exists():
        folder.mkdir()
        pq.write_table(pa.table(named_columns(one.X) | {"y": one.y}), folder / "0.parquet")
        for number in range(1, count):
            shutil.copy(folder / "0.parquet", folder / f"{number}.parquet")
        os.sync()
    return Files(folder, one, count)


def trusted_coef(files: Files) -> np.ndarray:
    X, y = files.one[:2]
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]), y)[0]


def error_if_answered(_, answer: np.ndarray, trusted: np.ndarray) -> float:
    if answer.shape != trusted.shape:  # it only read, or fitted something else
        return np.nan
    return float(abs(answer - trusted).max() / abs(trusted).max())


def dataset_of(files: Files):
    import pyarrow.dataset as ds

    return ds.dataset(files.folder)


def query_of(files: Files):
    import polars as pl

    return pl.scan_parquet(files.folder)


def our_lm(open_data, files: Files):
    import fastreg as fr

    return lambda: fr.lm("y ~ .", open_data(files)).coef


def our_lasso(files: Files):
    import fastreg as fr

    return lambda: fr.lasso("y ~ .", dataset_of(files), cv=10).cv["mean"]


class NewProcess:
    """A fit in a process of its own, whose memory is all that it ever had resident."""

    PROGRAM = (
        "import sys, fastreg, pyarrow.dataset as ds\n"
        "print(*fastreg.lm('y ~ .', ds.dataset(sys.argv[1])).coef)\n"
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )

    def __init__(self, files: Files) -> None:
        self._command = [sys.executable, "-c", self.PROGRAM, files.folder]

    def __call__(self) -> list[float]:
        *coef, kibibytes = subprocess.check_output(self._command).split()
        self.resident_bytes = 1024 * int(kibibytes)
        return list(map(float, coef))


def reading(tuned: bool, files: Files):
    import pyarrow.dataset as ds

    buffered = ds.ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True)
    options = {"batch_readahead": 2, "fragment_readahead": 1, "fragment_scan_options": buffered}
    return lambda: sum(map(len, dataset_of(files).to_batches(**options if tuned else {})))


def parquet(count: int, decimals: int | None = None, smaller: str = "") -> Problem:
    name = f"Parquet {shape_name(count * FILE_ROWS, WIDTH)}" + " rounded" * (decimals is not None)
    targets = [near_peer(1.3, READING), near_peer(1.3, TUNED_READING)]
    if smaller:
        targets.append(within(11, f"{smaller}, lm", called="a tenth of the rows"))
    size = 8 * (WIDTH + 1) * FILE_ROWS * count
    entries = [
        ours("lm", partial(our_lm, dataset_of), *targets),
        ours("lm in a new process", NewProcess, lean(1e9 / size), once=True),
        ours("lm on a LazyFrame", partial(our_lm, query_of)),
        ours("lasso with 10 folds", our_lasso),
        Entry(READING, "to_batches", partial(reading, False)),
        Entry(TUNED_READING, "to_batches, buffered", partial(reading, True)),
    ]

    def work(files: Files) -> Work:
        n_rows = files.count * len(files.one.y)
        return Work(8 * (WIDTH + 1) * n_rows, (WIDTH + 2) ** 2 * n_rows)

    make = partial(parquet_files, count, decimals)
    return Problem(name, make, trusted_coef, entries, work, error_if_answered)


# Dask arrays, persisted on a worker process for each core


class Partitions(NamedTuple):
    count: int
    n_rows: int  # in each
    is_binary: bool

    def block(self, number: int) -> np.ndarray:
        """Return the predictors and then the response."""
        rng = np.random.default_rng(number)
        block = rng.uniform(-1, 1, (self.n_rows, WIDTH + 1))
        eta = 0.3 + np.einsum("ij,j", block[:, :-1], np.linspace(-0.5, 0.5, WIDTH))
        noise = rng.logistic(size=self.n_rows)
        block[:, -1] = eta + noise > 0 if self.is_binary else eta + noise
        return block


def trusted_newton(partitions: Partitions) -> np.ndarray:
    blocks = [partitions.block(number) for number in range(partitions.count)]
    coef = np.zeros(WIDTH + 1)
    for _ in range(6 if partitions.is_binary else 1):
        information, score = 0.0, 0.0
        for block in blocks:
            X = np.column_stack([np.ones(len(block)), block[:, :-1]])
            mean = 1 / (1 + np.exp(-X @ coef)) if partitions.is_binary else X @ coef
            information += (X.T * (mean * (1 - mean) if partitions.is_binary else 1.0)) @ X
            score += X.T @ (block[:, -1] - mean)
        coef += np.linalg.solve(information, score)
    return coef


class OnCluster:
    def __init__(self, prepare, partitions: Partitions) -> None:
        self._fit, self._partitions = prepare(partitions.is_binary), partitions

    def __enter__(self):
        import dask
        import dask.array as da
        from distributed import Client, wait

        partitions, cores = self._partitions, len(os.sched_getaffinity(0))
        options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": 0}
        self._client = Client(n_workers=cores, threads_per_worker=1, **options)
        shape, make = (partitions.n_rows, WIDTH + 1), dask.delayed(partitions.block)
        blocks = [da.from_delayed(make(k), shape, float) for k in range(partitions.count)]
        table = da.concatenate(blocks)
        parts = (part.map_blocks(np.ascontiguousarray) for part in (table[:, :-1], table[:, -1]))
        wait(arrays := dask.persist(*parts))
        self._arrays = arrays
        return self

    def __call__(self) -> np.ndarray:
        return self._fit(*self._arrays)

    def __exit__(self, *_) -> None:
        self._client.shutdown()


def our_fit(is_binary: bool):
    import fastreg as fr

    def fit(X, y):
        result = fr.glm(X, y, family="binomial") if is_binary else fr.lm(X, y)
        return result.coef + 0 * result.stderr

    return fit


def dask_ml(is_binary: bool):
    """Newton's method is quicker here than lbfgs, and than admm, the default."""
    from dask_ml.linear_model import LinearRegression, LogisticRegression

    def fit(X, y):
        model = (LogisticRegression if is_binary else LinearRegression)(solver="newton", C=1e12)
        return np.append(model.fit(X, y).intercept_, model.coef_)

    return fit


def dask_lstsq(_: bool):
    import dask.array as da

    def fit(X, y):
        design = da.hstack([da.ones_like(y)[:, None], X]).rechunk({1: -1})
        return da.linalg.lstsq(design, y)[0].compute()

    return fit


def on_dask(n_rows: int, is_binary: bool) -> Problem:
    entries = [
        ours("Dask array", partial(OnCluster, our_fit), faster(5)),
        Entry("dask-ml", "newton", partial(OnCluster, dask_ml), once=True),
    ]
    if not is_binary:
        entries.append(Entry("dask", "linalg.lstsq", partial(OnCluster, dask_lstsq), once=True))

    def make(scale: float) -> Partitions:
        return Partitions(n_rows // PARTITION_ROWS, round(PARTITION_ROWS * scale), is_binary)

    name = f"{'logistic' if is_binary else 'lm'} {shape_name(n_rows, WIDTH)}"
    return Problem(name, make, trusted_newton, entries)


PROBLEMS = [
    small := parquet(5),
    parquet(50, smaller=small.name),
    parquet(10, decimals=3),
    on_dask(20_000_000, is_binary=False),
    on_dask(20_000_000, is_binary=True),
]
