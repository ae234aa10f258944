"""A click model out of core: a logistic ridge on a million users, from 20M rows of Parquet.

Run `python -m bench.clicks`. The file is written by another process, so that the peak memory is
that of the fit with its imports.
"""

import multiprocessing
import resource
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

N_ROWS, N_USERS, N_ADS, PART = 20_000_000, 1_000_000, 50_000, 1_000_000
FORMULA = "click ~ factor(user) + factor(ad) + factor(hour) + x"
SPREAD = 0.6  # of the true effects, whose precision is the right penalty


def part(number: int) -> tuple[pa.Table, np.ndarray]:
    """Return some rows, and their true log odds."""
    users, ads = (
        SPREAD * np.random.default_rng(size).normal(size=size) for size in (N_USERS, N_ADS)
    )
    rng = np.random.default_rng(number)
    user, ad = rng.integers(N_USERS, size=PART), (N_ADS * rng.random(PART) ** 3).astype(int)
    hour, x = rng.integers(24, size=PART), rng.normal(size=PART)
    eta = users[user] + ads[ad] + 0.3 * x - 2
    columns = {"user": user, "ad": ad, "hour": hour, "x": x}
    return pa.table(columns | {"click": rng.logistic(size=PART) < eta}), eta


def write(folder: str) -> None:
    for number in range(N_ROWS // PART):
        pq.write_table(part(number)[0], f"{folder}/{number:02}.parquet")


def main() -> None:
    import fastreg as fr

    with tempfile.TemporaryDirectory() as folder:
        (writer := multiprocessing.Process(target=write, args=[folder])).start()
        writer.join()
        start, lam = time.perf_counter(), 1 / (N_ROWS * SPREAD**2)
        path = fr.ridge(
            FORMULA, ds.dataset(folder), family="binomial", lambdas=lam, standardize=False
        )
        seconds, peak = (
            time.perf_counter() - start,
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
    new, eta = part(N_ROWS // PART)
    predicted = path.at(lam).predict(new, unseen="zero")
    size = f"{path.nobs:,} rows, {path.coefs.size:,} columns"
    print(f"{size}: {seconds:.0f} s, {peak * 1024 / 1e9:.2f} GB")
    areas = (fr.metrics.auc(new["click"], scores) for scores in (predicted, eta))
    print("AUC on new rows {:.3f}; of the true log odds {:.3f}".format(*areas))


if __name__ == "__main__":
    main()
