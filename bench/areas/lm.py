"""Least squares. Everyone fits an intercept; only we also compute standard errors."""

from functools import partial
from importlib import import_module

import numpy as np

from bench.cases import Entry, Problem, Work, ours
from bench.data import (
    Sample,
    fortran,
    linear_sample,
    named_columns,
    row_blocks,
    shape_name,
    with_ones,
)
from bench.external import RSession, in_new_python
from bench.targets import faster, lean, near_floor, under_seconds, within

# Problems and their answers


def trusted_coef(sample: Sample) -> np.ndarray:
    """Solve the centred normal equations, which lose nothing on columns this independent."""
    X, y = sample.X, sample.y
    weights = np.ones(len(y)) if sample.weights is None else sample.weights
    blocks = row_blocks(X)
    x_mean = sum(weights[rows] @ X[rows] for rows in blocks) / weights.sum()
    y_mean = np.average(y, weights=weights)
    gram = score = 0
    for rows in blocks:
        root = np.sqrt(weights[rows])
        centred = (X[rows] - x_mean) * root[:, None]
        gram += centred.T @ centred
        score += ((y[rows] - y_mean) * root) @ centred
    slopes = np.linalg.solve(gram, score)
    return np.r_[y_mean - x_mean @ slopes, slopes]


def trusted_slopes_within_levels(sample: Sample) -> np.ndarray:
    """Return the numeric columns' coefficients, which no coding of the factor changes."""

    def within_levels(values):
        means = np.bincount(sample.codes, values) / np.bincount(sample.codes)
        return values - means[sample.codes]

    X = np.column_stack([within_levels(column) for column in sample.X.T])
    return trusted_coef(Sample(X, within_levels(sample.y)))[1:]


def work(sample: Sample, flops_per_product: int = 1) -> Work:
    n, p = sample.X.shape
    size = sum(array.nbytes for array in sample if array is not None)
    return Work(size, flops_per_product * n * p**2)


def as_float32(sample: Sample) -> Sample:
    return Sample(sample.X.astype(np.float32), sample.y.astype(np.float32))


def as_integers(sample: Sample) -> Sample:
    X = np.multiply(sample.X, 1000, out=np.empty(sample.X.shape, np.int64), casting="unsafe")
    return Sample(X, 1000 * sample.y)


def with_weights(sample: Sample) -> Sample:
    return sample._replace(weights=np.random.default_rng(1).uniform(0.5, 2, len(sample.y)))


def with_factor(n_levels: int, sample: Sample) -> Sample:
    rng = np.random.default_rng(1)
    codes = rng.permutation(len(sample.y)) % n_levels
    y = sample.y + rng.standard_normal(n_levels)[codes]
    return Sample(sample.X, y, codes=codes.astype(np.int16))


# Layouts


def strided(X):
    spaced = np.zeros((len(X), 2 * X.shape[1]))
    spaced[:, ::2] = X
    return spaced[:, ::2]


def pandas_frame(X):
    import pandas as pd

    return pd.DataFrame(named_columns(X), copy=False)


def polars_frame(X):
    import polars as pl

    return pl.DataFrame(named_columns(X))


def frame_with_factor(sample: Sample, dtype: str):
    import pandas as pd

    labels = [f"level{code:04}" for code in range(sample.codes.max() + 1)]
    factor = pd.Series(pd.Categorical.from_codes(sample.codes, labels)).astype(dtype)
    return pandas_frame(sample.X).assign(g=factor, y=sample.y)


ORDERS = {"C": np.asarray, "Fortran": fortran}
LAYOUTS = ORDERS | {"pandas": pandas_frame, "polars": polars_frame}


# Contestants


def coef_with_stderr(fit):
    return fit.coef[: len(fit.stderr)]


def our_arrays(sample, layout=np.asarray, answer=coef_with_stderr, **options):
    import fastreg as fr

    X = layout(sample.X)
    return lambda: answer(fr.lm(X, sample.y, weights=sample.weights, **options))


def our_formula(sample, dtype):
    import fastreg as fr

    frame = frame_with_factor(sample, dtype)
    return lambda: coef_with_stderr(fr.lm("y ~ .", frame))[1 : sample.X.shape[1] + 1]


def estimator(sample, package, layout):
    model, X = import_module(f"{package}.linear_model").LinearRegression(), layout(sample.X)

    def run():
        model.fit(X, sample.y)
        return np.r_[model.intercept_, model.coef_]

    return run


def normal_equations(sample, layout):
    X, y, ones = layout(sample.X), sample.y, np.ones(len(sample.y))

    def run():
        sums = (ones @ X)[None]
        gram = np.block([[len(y), sums], [sums.T, X.T @ X]])
        return np.linalg.solve(gram, np.r_[y.sum(), y @ X])

    return run


def polars_ds(sample):
    from polars_ds import lin_reg

    frame = polars_frame(sample.X)
    model = lin_reg(
        *frame.columns, target="y", add_bias=True, null_policy="ignore", singular_x_tol=0
    )
    frame = frame.with_columns(y=sample.y)
    return lambda: np.roll(frame.select(model).item().to_numpy(), 1)


def polars_ols(sample):
    import polars as pl

    import_module("polars_ols")  # registers the namespace
    frame = polars_frame(sample.X)
    model = pl.col("y").least_squares.ols(
        *map(pl.col, frame.columns), add_intercept=True, mode="coefficients", solve_method="chol"
    )
    frame = frame.with_columns(y=sample.y)
    return lambda: np.roll(frame.select(model).to_series().struct.unnest().row(0), 1)


def statsmodels(sample):
    from statsmodels.regression.linear_model import OLS

    design = with_ones(sample.X, "C")
    return lambda: OLS(sample.y, design, hasconst=True).fit().params


def numpy_lstsq(sample):
    design = with_ones(sample.X, "F")
    return lambda: np.linalg.lstsq(design, sample.y)[0]


def lapack_gels(sample):
    from scipy.linalg.lapack import dgels, dgels_lwork

    design = with_ones(sample.X, "F")
    size = int(dgels_lwork(*design.shape, 1)[0])
    return lambda: dgels(design, sample.y, lwork=size)[1][: design.shape[1]]


def lapack_driver(sample, driver):
    from scipy.linalg import lstsq

    design = with_ones(sample.X, "F")
    return lambda: lstsq(design, sample.y, check_finite=False, lapack_driver=driver)[0]


def r_lm_fit(sample):
    return RSession("lm.fit(X, y)$coefficients", X=with_ones(sample.X, "F"), y=sample.y)


def glum(sample, dtype):
    from glum import GeneralizedLinearRegressor

    frame, p = frame_with_factor(sample, dtype), sample.X.shape[1]
    formula = "y ~ " + " + ".join(frame.columns.drop("y"))
    model = GeneralizedLinearRegressor(family="normal", alpha=0, formula=formula, drop_first=True)
    return lambda: model.fit(frame).coef_[:p]


def new_process(sample, package, program, empty_cache=False):
    import_module(package)
    X, y = sample.X.tolist(), sample.y.tolist()
    program = f"import numpy as np; X, y = np.array({X}), np.array({y}); {program}"
    return partial(in_new_python, program, empty_cache=empty_cache)


# Cases

FAST_PEERS = [
    *(
        Entry("scikit-learn-intelex", order, partial(estimator, package="sklearnex", layout=layout))
        for order, layout in ORDERS.items()
    ),
    *(
        Entry("NumPy normal equations", order, partial(normal_equations, layout=layout))
        for order, layout in ORDERS.items()
    ),
    Entry("polars-ds", "no null or rank check", polars_ds),
    Entry("polars-ols", "Cholesky", polars_ols),
]
SLOW_PEERS = [
    Entry(
        "scikit-learn", "Fortran", partial(estimator, package="sklearn", layout=fortran), once=True
    ),
    Entry("statsmodels", "C, pinv", statsmodels, once=True),
]


def problem(n, p, entries, suffix="", change=None, trusted=trusted_coef, work=work) -> Problem:
    def make(scale: float) -> Sample:
        sample = linear_sample(n, p, scale)
        return change(sample) if change else sample

    return Problem(f"{shape_name(n, p)} {suffix}".strip(), make, trusted, entries, work)


def small_memory(n_coefficients: int):
    return lean(0.05, bytes_per_thread=4 * 8 * n_coefficients**2)


def tall(n: int, p: int, factor: float) -> list[Problem]:
    targets = (
        faster(factor, *(peer.contestant for peer in FAST_PEERS), called="the fastest peer"),
        faster(20, "scikit-learn", "statsmodels"),
        small_memory(p),
    )

    def like_float64(variant, limit, layout=np.asarray):
        target = within(limit, f"{shape_name(n, p)}, C", called="float64")
        return ours(variant, partial(our_arrays, layout=layout), target, small_memory(p))

    rows = [ours(name, partial(our_arrays, layout=to), *targets) for name, to in LAYOUTS.items()]
    return [
        problem(n, p, [*rows, like_float64("strided", 2, strided), *FAST_PEERS, *SLOW_PEERS]),
        problem(n, p, [like_float64("C", 1.3)], "float32", as_float32),
        problem(n, p, [like_float64("C", 1.3)], "int64", as_integers),
        problem(n, p, [like_float64("C", 1.3)], "weighted", with_weights),
    ]


def wide(n: int, p: int) -> Problem:
    row = ours("C", our_arrays, faster(1), near_floor(1.25), small_memory(p))
    return problem(n, p, [row, *FAST_PEERS, *SLOW_PEERS])


def untuned(n: int, p: int) -> Problem:
    rows = [ours(name, partial(our_arrays, layout=to), faster(1)) for name, to in ORDERS.items()]
    return problem(n, p, [*rows, *FAST_PEERS])


def by_qr(n: int, p: int) -> Problem:
    entries = [
        ours("C", partial(our_arrays, solver="qr"), faster(4), small_memory(p)),
        Entry("R", "lm.fit", r_lm_fit, once=True),
        Entry("LAPACK gels", "Fortran", lapack_gels, once=True),
        *(
            Entry(f"LAPACK {name}", "Fortran", partial(lapack_driver, driver=name), once=True)
            for name in ("gelsd", "gelsy")
        ),
    ]
    return problem(n, p, entries, "by QR", work=partial(work, flops_per_product=2))


def by_formula(n_levels: int, dtype: str, target) -> Problem:
    entries = [
        ours("formula", partial(our_formula, dtype=dtype), target),
        Entry("glum", "formula", partial(glum, dtype=dtype)),
    ]
    suffix = f"and {n_levels:,} levels as {dtype}"
    change = partial(with_factor, n_levels)
    return problem(1_000_000, 10, entries, suffix, change, trusted_slopes_within_levels)


def tiny() -> Problem:
    entries = [
        ours("coefficients only", partial(our_arrays, answer=lambda fit: fit.coef), faster(1)),
        Entry("numpy.linalg.lstsq", "Fortran", numpy_lstsq),
    ]
    return problem(100, 5, entries, work=None)


def start_up() -> Problem:
    our_start = partial(
        new_process,
        package="fastreg",
        program="import fastreg as fr; fit = fr.lm(X, y); fit.stderr; print(*fit.coef)",
    )
    their_start = partial(
        new_process,
        package="sklearn",
        program="from sklearn.linear_model import LinearRegression; "
        "fit = LinearRegression().fit(X, y); print(fit.intercept_, *fit.coef_)",
    )
    entries = [
        ours("warm cache", our_start, faster(1, "scikit-learn")),
        ours("empty cache", partial(our_start, empty_cache=True), under_seconds(8), once=True),
        Entry("scikit-learn", "import and fit", their_start),
    ]
    return problem(100, 5, entries, "in a new process", work=None)


PROBLEMS = [
    *tall(10_000_000, 5, factor=2),
    *tall(5_000_000, 20, factor=3),
    *tall(1_000_000, 100, factor=2),
    wide(200_000, 500),
    by_qr(1_000_000, 100),
    by_formula(50, "str", faster(8, "glum")),
    by_formula(50, "category", faster(8, "glum")),
    by_formula(2000, "category", small_memory(2010)),  # dense dummies would take 16 GB
    tiny(),
    start_up(),
    untuned(3_000_000, 11),
    untuned(700_000, 37),
    untuned(60_000, 230),
    untuned(10_000, 8),
]
