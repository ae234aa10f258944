"""Compiled callers, groups and windows. Everyone fits an intercept; only we add standard errors."""

from functools import partial
from importlib import import_module

import numpy as np

from bench.cases import Entry, Problem, Work, ours
from bench.data import Sample, linear_sample, named_columns, shape_name, with_ones
from bench.targets import faster

N_CHECKED = 20  # fits whose coefficients are compared
DRIFT_WINDOW = 250
POLARS = "polars-ds", "polars-ols"


def coefficients(X, y):
    return np.linalg.lstsq(with_ones(X, "F"), y)[0]


def polars_table(sample, key_type=None):
    import polars as pl

    table = pl.DataFrame(named_columns(sample.X) | {"y": sample.y})
    if sample.codes is None:
        return table
    keys = pl.Series(sample.codes)
    return table.with_columns(g=keys.cast(str).str.zfill(7) if key_type is str else keys)


def pandas_table(sample, key_type=None):
    return polars_table(sample, key_type).to_pandas()


def work(sample):
    size = sum(array.nbytes for array in sample if array is not None)
    return Work(size, len(sample.y) * sample.X.shape[1] ** 2)


# A compiled loop


def small_problems(n_rows, n_columns, scale):
    X, y, *_ = linear_sample(1000 * n_rows, n_columns, 1.0)
    count = max(round(1000 * scale), 1)
    return X.reshape(1000, n_rows, n_columns)[:count], y.reshape(1000, n_rows)[:count]


def our_loop(problems, reuse):
    import numba

    from fastreg import jit

    @numba.njit
    def allocating(Xs, ys, out):
        for i in range(len(Xs)):
            out[i] = jit.ols(Xs[i], ys[i])
        return out

    @numba.njit
    def reusing(Xs, ys, out):
        work = jit.workspace(Xs.shape[1], Xs.shape[2])
        for i in range(len(Xs)):
            jit.ols(Xs[i], ys[i], out=out[i], work=work)
        return out

    Xs, ys = problems
    return partial(reusing if reuse else allocating, Xs, ys, np.empty((len(Xs), Xs.shape[2] + 1)))


def numpy_loop(problems):
    pairs = [(with_ones(X, "F"), y) for X, y in zip(*problems, strict=True)]
    return lambda: [np.linalg.lstsq(*pair)[0] for pair in pairs]


def loop_problem(n_rows, n_columns):
    target = faster(5, "NumPy")
    return Problem(
        f"1,000 jit.ols {shape_name(n_rows, n_columns)}",
        partial(small_problems, n_rows, n_columns),
        lambda problems: np.array(list(map(coefficients, *problems))),
        [
            ours("allocating", partial(our_loop, reuse=False), target),
            ours("workspace", partial(our_loop, reuse=True), target),
            Entry("NumPy", "lstsq", numpy_loop),
        ],
    )


# The other compiled functions, beside a loop in Python

LAM, N_FOLDS = 0.05, 10


def our_other_loop(problems, name):
    import numba

    from fastreg import jit

    one = numba.njit(
        {
            "lasso": lambda X, y: jit.lasso(X, y, LAM, standardize=False),
            "cooks_distance": lambda X, y: jit.cooks_distance(X, y),
            "vif": lambda X, y: jit.vif(X),
            "kfold_mse": lambda X, y: jit.kfold_mse(X, y, np.arange(len(y)) % N_FOLDS),
        }[name]
    )
    loop = numba.njit(lambda Xs, ys: [one(Xs[i], ys[i]) for i in range(len(Xs))])
    return lambda: np.array(loop(*problems))


def peer_lasso(X, y, tol=1e-7):
    from sklearn.linear_model import lasso_path

    means, mean = X.mean(axis=0), y.mean()
    centred = np.asfortranarray(X - means)
    coef = lasso_path(centred, y - mean, alphas=[LAM], tol=tol, check_input=False)[1][:, 0]
    return np.append(mean - means @ coef, coef)


def peer_cooks_distance(X, y):
    design = with_ones(X, "F")
    rows = design @ np.linalg.inv(design.T @ design)
    leverage, residuals = np.einsum("ij,ij->i", rows, design), y - design @ (y @ rows)
    scale = design.shape[1] * (residuals @ residuals) / (len(y) - design.shape[1])
    return (residuals / (1 - leverage)) ** 2 * leverage / scale


def peer_vif(X, _):
    centred = X - X.mean(axis=0)
    gram = centred.T @ centred
    return np.linalg.inv(gram).diagonal() * gram.diagonal()


def peer_kfold_mse(X, y):
    design, total = with_ones(X, "C"), 0.0
    gram, scores = design.T @ design, y @ design
    for fold in range(N_FOLDS):
        rows, response = design[fold::N_FOLDS], y[fold::N_FOLDS]
        coef = np.linalg.solve(gram - rows.T @ rows, scores - response @ rows)
        errors = response - rows @ coef
        total += errors @ errors
    return total / len(y)


IN_PYTHON = {
    "lasso": ("scikit-learn", "lasso_path", peer_lasso),
    "cooks_distance": ("NumPy", "normal equations", peer_cooks_distance),
    "vif": ("NumPy", "normal equations", peer_vif),
    "kfold_mse": ("NumPy", "normal equations", peer_kfold_mse),
}


def python_loop(problems, one):
    return lambda: np.array(list(map(one, *problems)))


def other_problem(name, n_rows, n_columns):
    peer, setting, one = IN_PYTHON[name]
    trusted = partial(one, tol=1e-14) if name == "lasso" else one
    return Problem(
        f"1,000 jit.{name} {shape_name(n_rows, n_columns)}",
        partial(small_problems, n_rows, n_columns),
        lambda problems: python_loop(problems, trusted)(),
        [
            ours("allocating", partial(our_other_loop, name=name)),
            Entry(peer, setting, partial(python_loop, one=one)),
        ],
    )


# Groups


def grouped_sample(n_rows, n_columns, n_groups, is_sorted, scale):
    X, y, *_ = linear_sample(n_rows, n_columns, scale)
    codes = np.arange(len(y)) * max(round(n_groups * scale), 1) // len(y)
    return Sample(X, y, codes=codes if is_sorted else np.random.default_rng(0).permutation(codes))


def trusted_groups(sample):
    chosen = (sample.codes == key for key in np.unique(sample.codes)[:N_CHECKED])
    return np.array([coefficients(sample.X[rows], sample.y[rows]) for rows in chosen])


def our_groups(sample, table=None, key_type=None):
    import fastreg as fr

    if table is None:
        return lambda: fr.lm_by(sample.X, sample.y, by=sample.codes).coef[:N_CHECKED]
    data = table(sample, key_type)
    return lambda: fr.lm_by("y ~ .", data, by="g").coef[:N_CHECKED]


def peer_model(sample, peer, window=None):
    """Return a polars expression for the coefficients, with the intercept last."""
    import polars as pl

    names, library = list(named_columns(sample.X[:1])), import_module(peer.replace("-", "_"))
    if peer == "polars-ds":
        options = {"target": "y", "add_bias": True, "null_policy": "ignore"}
        if window is None:
            return library.lin_reg(*names, singular_x_tol=0, **options)
        options["null_policy"] = "raise"
        return library.rolling_lin_reg(*names, window_size=window, **options).struct.field("coeffs")
    options = {"add_intercept": True, "mode": "coefficients", "null_policy": "ignore"}
    methods = pl.col("y").least_squares
    if window is None:
        return methods.ols(*map(pl.col, names), solve_method="chol", **options)
    return methods.rolling_ols(*map(pl.col, names), window_size=window, **options)


def intercept_first(column):
    rows = [list(row.values()) if isinstance(row, dict) else row for row in column.to_list()]
    return np.roll(rows, 1, axis=1)


def peer_groups(sample, peer, key_type):
    table, model = polars_table(sample, key_type), peer_model(sample, peer).alias("coef")
    if (np.diff(sample.codes) >= 0).all():
        table = table.set_sorted("g")
    return lambda: intercept_first(table.group_by("g").agg(model).sort("g")["coef"][:N_CHECKED])


def group_problem(n_rows, n_columns, n_groups, order, key_type=None, peers=POLARS[:1]):
    target = faster(10, *POLARS, called="the polars plugins")
    tables = {"polars formula": polars_table, "pandas formula": pandas_table}
    return Problem(
        f"{n_groups:,} groups, {shape_name(n_rows, n_columns)}, {order}" + " text" * bool(key_type),
        partial(grouped_sample, n_rows, n_columns, n_groups, order == "sorted"),
        trusted_groups,
        [
            *[ours("arrays", our_groups, target)] * (key_type is None),
            *(
                ours(name, partial(our_groups, table=table, key_type=key_type), target)
                for name, table in tables.items()
                if peers == POLARS or key_type
            ),
            *(
                Entry(
                    peer,
                    "group_by",
                    partial(peer_groups, peer=peer, key_type=key_type),
                    once=peer == POLARS[1],
                )
                for peer in peers
            ),
        ],
        work,
    )


# Windows


def trusted_windows(window, sample):
    ends = range(len(sample.y) - N_CHECKED + 1, len(sample.y) + 1)
    spans = (slice(end - min(window, len(sample.y) // 2), end) for end in ends)
    return np.array([coefficients(sample.X[rows], sample.y[rows]) for rows in spans])


def our_windows(sample, window, table=None):
    import fastreg as fr

    inputs = (sample.X, sample.y) if table is None else ("y ~ .", table(sample))
    return lambda: fr.lm_rolling(*inputs, window=min(window, len(sample.y) // 2)).coef[-N_CHECKED:]


def peer_windows(sample, peer, window):
    table, model = polars_table(sample), peer_model(sample, peer, min(window, len(sample.y) // 2))
    return lambda: intercept_first(table.select(model).to_series()[-N_CHECKED:])


def window_problem(n_rows, n_columns, window, *tables):
    target = faster(5, *POLARS, called="the polars plugins")
    return Problem(
        f"window {window:,}, {shape_name(n_rows, n_columns)}",
        partial(linear_sample, n_rows, n_columns),
        partial(trusted_windows, window),
        [
            ours("arrays", partial(our_windows, window=window), target),
            *(
                ours("polars formula", partial(our_windows, window=window, table=table), target)
                for table in tables
            ),
            *(
                Entry(peer, "rolling", partial(peer_windows, peer=peer, window=window), once=True)
                for peer in POLARS
            ),
        ],
        work,
    )


def drifting_series(scale):
    """A timestamp and a random walk, with an outlier of 1e12 every 10,000 rows or so."""
    rng, n_rows = np.random.default_rng(0), max(round(10_000_000 * scale), 4 * DRIFT_WINDOW)
    X = np.c_[1.7e9 + np.arange(n_rows), rng.standard_normal(n_rows).cumsum()]
    y = 0.01 * np.arange(n_rows) + X[:, 1] + rng.standard_normal(n_rows)
    outliers = np.linspace(0, n_rows - DRIFT_WINDOW - N_CHECKED, n_rows // 10_000 + 2).astype(int)
    X[outliers, 1], y[outliers - 1 + (outliers == 0)] = 1e12, -1e12
    return Sample(X, y)


def trusted_slopes(sample):
    spans = (slice(end - DRIFT_WINDOW, end or None) for end in range(1 - N_CHECKED, 1))
    pairs = ((sample.X[rows], sample.y[rows]) for rows in spans)
    return np.array([coefficients(X - X[0], y - y[0])[1:] for X, y in pairs])


def drift_problem():
    """The error is that of the slopes in the last windows, which an outlier has only just left."""
    peer, window = POLARS[0], DRIFT_WINDOW
    return Problem(
        f"window {window}, 10M×2, drift",
        drifting_series,
        trusted_slopes,
        [
            ours("arrays", partial(our_windows, window=window), once=True),
            Entry(peer, "rolling", partial(peer_windows, peer=peer, window=window), once=True),
        ],
        error=lambda _, answer, trusted: float(abs(answer[:, 1:] / trusted - 1).max()),
    )


PROBLEMS = [
    loop_problem(100, 5),
    loop_problem(20, 2),
    loop_problem(500, 20),
    *(other_problem(name, 100, 5) for name in IN_PYTHON),
    group_problem(2_000_000, 5, 10_000, "sorted", peers=POLARS),
    group_problem(2_000_000, 5, 10_000, "shuffled", peers=POLARS),
    group_problem(2_000_000, 5, 10_000, "shuffled", key_type=str),
    group_problem(1_000_000, 2, 50_000, "shuffled"),
    group_problem(2_000_000, 5, 100, "shuffled"),
    group_problem(500_000, 20, 1000, "sorted"),
    group_problem(500_000, 20, 1000, "shuffled"),
    window_problem(2_000_000, 5, 250, polars_table),
    window_problem(1_000_000, 1, 20),
    window_problem(500_000, 5, 10_000),
    window_problem(100_000, 20, 250),
    drift_problem(),
]
