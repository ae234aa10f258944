"""Windows by group, scans, awkward groups, grouped folds on a stream, and the first minute."""

import warnings
from functools import partial

import numpy as np

from bench.cases import Entry, Problem, Work, ours
from bench.data import Sample, linear_sample
from bench.external import in_new_python
from bench.targets import faster, lean, near_peer, within

# Rolling betas

WINDOW, DAYS = 60, 250


def panel(by_day, scale):
    import polars as pl

    sample = linear_sample(n := max(round(5000 * scale), 2) * DAYS, 1, 1)
    asset, day = np.divmod(np.arange(n), n // DAYS)[::-1] if by_day else np.divmod(range(n), DAYS)
    dates = np.datetime64("2024-01-01") + day
    return pl.DataFrame({"asset": asset, "day": dates, "x": sample.X[:, 0], "y": sample.y})


def our_betas(table, **options):
    import fastreg as fr

    return lambda: fr.lm_rolling("y ~ x", table, by="asset", **options).coef[-1, 1:]


def polars_betas(table):
    import polars as pl

    beta = pl.rolling_cov("x", "y", window_size=WINDOW) / pl.col("x").rolling_var(WINDOW)
    return lambda: table.select(beta.over("asset")).row(-1)


def last_beta(table, halflife=None):
    own = table.filter(asset=table["asset"][-1]).tail(DAYS if halflife else WINDOW)
    roots = 0.5 ** (np.arange(len(own))[::-1] / 2 / (halflife or np.inf))
    return np.polyfit(own["x"], own["y"], 1, w=roots)[:1]


def pandas_fading(table):
    frame = table.to_pandas()

    def run():
        moments = frame.assign(xy=frame.x * frame.y, xx=frame.x**2)[["asset", "x", "y", "xy", "xx"]]
        m = moments.groupby("asset").ewm(halflife=20).mean()
        return ((m.xy - m.x * m.y) / (m.xx - m.x**2)).to_numpy()[-1:]

    return run


def rolling(order, by_day):
    entries = [
        ours("", partial(our_betas, window=WINDOW), faster(1)),
        ours("60 days", partial(our_betas, window="60D", time="day")),
        Entry("polars", "rolling_cov", polars_betas),
    ]
    return Problem(f"rolling beta, 5,000×250, {order}", partial(panel, by_day), last_beta, entries)


# Scans


def genotypes(order, gaps, scale):
    rng = np.random.default_rng(0)
    G = rng.integers(0, 3, (6000, max(round(20_000 * scale), 10)), np.int8)
    if gaps:
        G = np.where(rng.integers(0, 100, G.shape, np.int8), G, np.float32("nan"))
    return np.asarray(G, order=order), rng.normal(size=6000), rng.normal(size=(6000, 12))


def our_scan(study):
    import fastreg as fr

    return lambda: fr.scan(*study).statistic[:10]


def projection(study, width):
    G, y, C = study

    def run():
        Q = np.linalg.qr(np.c_[np.ones(len(y)), C, y])
        axes, found = Q.Q * np.sign(Q.R.diagonal()), []
        for first in range(0, G.shape[1], width):
            block = G[:, first : first + width].astype(float)
            along = axes.T @ block
            left = np.einsum("ij,ij->j", block, block) - (along**2).sum(axis=0)
            found.append(along[-1] / np.sqrt(left / (len(y) - 14)))
        return np.concatenate(found)[:10]

    return run


def by_lm(study):
    import fastreg as fr

    G, y, C = study
    return np.array([fr.lm(np.c_[C, x], y, missing="drop").statistic[-1] for x in G.T[:10]])


def scan(name, order, gaps=False):
    peers = [Entry("NumPy", f"{w} columns", partial(projection, width=w)) for w in (32, 128, 512)]
    entries = [ours("", our_scan)] if gaps else [ours("", our_scan, faster(4), lean(0.1)), *peers]
    return Problem(
        f"scan, 6k×20,000, {name}",
        partial(genotypes, order, gaps),
        by_lm,
        entries,
        lambda study: Work(study[0].nbytes, 28 * study[0].size),
    )


# Groups


def groups(is_mixed, scale):
    X, y, *_ = linear_sample(2_000_000, 5, scale)
    codes = np.arange(len(y)) // 200
    return Sample(X, y, None, np.random.default_rng(0).permutation(codes) if is_mixed else codes)


def our_groups(sample, kind):
    import pandas as pd

    import fastreg as fr

    warnings.simplefilter("ignore", fr.RankWarning)
    X = np.c_[sample.X[:, :4], sample.X[:, 0] + sample.X[:, 1]] if kind == "aliased" else sample.X
    if kind != "factor":
        return lambda: fr.lm_by(X, sample.y, by=sample.codes).nobs
    level = pd.Categorical((sample.X[:, 4] % 1 * 40).astype(int))
    table = pd.DataFrame({"y": sample.y, "x": X[:, 0], "z": X[:, 1], "f": level})
    return lambda: fr.lm_by("y ~ x + z + f", table, by=sample.codes).nobs


def grouped(order, is_mixed):
    name = f"10,000 groups, 2M×5, {order}"
    near = within(1.5, f"{name}, full rank", called="full rank")
    entries = [
        ours("full rank", partial(our_groups, kind="plain")),
        ours("one aliased column", partial(our_groups, kind="aliased"), near),
        ours("a factor of 40 levels", partial(our_groups, kind="factor")),
    ]
    return Problem(name, partial(groups, is_mixed), None, entries, lambda s: Work(s.X.nbytes, 0))


# Grouped folds


def with_ids(scale):
    import pyarrow as pa

    X, y, *_ = linear_sample(3_000_000, 5, scale)
    ids = pa.array(np.char.add("user", np.arange(count := len(y) // 10).astype(str)))
    chosen = ids.take(np.random.default_rng(0).integers(count, size=len(y)))
    return pa.table({"y": y, "id": chosen, **{f"x{j}": own for j, own in enumerate(X.T)}})


def our_folds(table, streams=False):
    import pyarrow.dataset as ds

    import fastreg as fr

    data = ds.dataset(table.to_batches(250_000)) if streams else table
    return lambda: fr.cross_validate(fr.lm("y ~ . - id", data), 5, groups="id").pooled[:1]


# The first minute

SCRIPT = """
import numpy as np
rng = np.random.default_rng(0)
X = rng.normal(size=(5000, 20))
y = X[:, 0] + rng.normal(size=5000)
"""
OURS = """
import fastreg as fr
fr.lm(X, y), fr.glm(X, y > 0, family="binomial"), fr.lasso(X, y, cv=10).select()
"""
THEIRS = """
from sklearn.linear_model import LassoCV, LinearRegression, LogisticRegression
LinearRegression().fit(X, y), LogisticRegression().fit(X, y > 0), LassoCV(cv=10).fit(X, y)
"""


def script(program, _, **options):
    return partial(in_new_python, SCRIPT + program, **options)


FOLDS = "5 folds of 300,000 text ids, 3M×5"
PROBLEMS = [
    rolling("by asset", False),
    rolling("by day", True),
    Problem(
        "fading beta, 5,000×250",
        partial(panel, False),
        partial(last_beta, halflife=20),
        [ours("", partial(our_betas, halflife=20)), Entry("pandas", "ewm", pandas_fading)],
    ),
    scan("int8, C", "C"),
    scan("int8, Fortran", "F"),
    scan("float32 with 1% gaps", "F", gaps=True),
    grouped("sorted", False),
    grouped("interleaved", True),
    Problem(
        FOLDS,
        with_ids,
        lambda table: our_folds(table)(),
        [
            ours("in memory", our_folds),
            ours(
                "stream",
                partial(our_folds, streams=True),
                within(2, f"{FOLDS}, in memory", called="memory"),
            ),
        ],
    ),
    Problem(
        "a new process: lm, glm and a lasso with CV, 5k×20",
        lambda _: None,
        None,
        [
            ours(
                "empty cache",
                partial(script, OURS, empty_cache=True),
                near_peer(6.5, "scikit-learn"),
            ),
            ours("full cache", partial(script, OURS)),
            Entry("scikit-learn", "", partial(script, THEIRS)),
        ],
    ),
]
