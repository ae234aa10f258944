"""One table as every kind of stream."""

from itertools import pairwise

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

KINDS = "function", "dataset", "lazyframe", "dask"


def make_table(n_rows, seed=0):
    """The level `a` of `g` is only in the last rows, and `gappy` and `h` have missing values."""
    rng = np.random.default_rng(seed)
    x, z, noise = rng.standard_normal((3, n_rows))
    g = np.array(["b", "c", "d"], object)[rng.integers(3, size=n_rows)]
    g[-n_rows // 20 :: 2] = "a"
    h = np.where(rng.random(n_rows) < 0.02, None, np.where(rng.random(n_rows) < 0.5, "u", "v"))
    eta, exposure = 0.3 + 0.8 * x - 0.4 * z + 0.5 * (g == "c"), rng.uniform(1, 3, n_rows)
    return pd.DataFrame(
        {
            "y": 2 * eta + noise,
            "x": x,
            "z": z,
            "time": 1.7e9 + 60.0 * np.arange(n_rows),
            "size": rng.lognormal(size=n_rows),
            "gappy": np.where(rng.random(n_rows) < 0.05, np.nan, x * z + rng.normal(size=n_rows)),
            "g": pd.Series(g),
            "h": pd.Series(h),
            "flag": rng.random(n_rows) < 0.3,
            "w": rng.uniform(0.5, 3, n_rows) * (rng.random(n_rows) > 0.03),
            "exposure": exposure,
            "count": rng.poisson(exposure * np.exp(eta / 2)),
            "answer": np.where(rng.random(n_rows) < 1 / (1 + np.exp(-eta)), "yes", "no"),
            "site": rng.integers(12, size=n_rows),
        }
    )


def cut(table, shares=(0, 0, 0.001, 0.3, 0.3, 0.72, 0.9, 1)):
    """Uneven chunks, some of them empty."""
    ends = [round(share * len(table)) for share in shares]
    return [table.iloc[start:stop] for start, stop in pairwise(ends)]


def as_kind(kind, table, folder):
    chunks = cut(table)
    if kind == "function":
        return lambda: iter(chunks)
    if kind == "lazyframe":
        return pl.from_pandas(table).lazy()
    if kind == "dask":
        return dd.from_delayed([dask.delayed(chunk) for chunk in chunks], table.iloc[:0])
    for number, chunk in enumerate(chunks):
        rows = pa.Table.from_pandas(
            chunk, pa.Schema.from_pandas(table, False), preserve_index=False
        )
        pq.write_table(rows, folder / f"part-{number}.parquet", row_group_size=500)
    return ds.dataset(folder)


class Counted:
    """A function that opens the chunks, and counts how many passes' worth it has given."""

    def __init__(self, table):
        self._chunks, self._given = cut(table), 0

    def __call__(self):
        for chunk in self._chunks:
            self._given += 1
            yield chunk

    @property
    def passes(self):
        return self._given / len(self._chunks)
