"""Predicting one row, and a few. Times are for a thousand calls, so a millisecond reads as 1 µs."""

from functools import partial
from itertools import repeat

import numpy as np

from bench.cases import Entry, Problem, ours
from bench.targets import faster, within

CALLS, N_ROWS = 1000, 2000


def repeated(call, argument):
    def run():
        for _ in repeat(None, CALLS - 1):
            call(argument)
        return np.ravel(call(argument))

    return run


# From an array


def arrays(width, scale):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((N_ROWS, width))
    return X, X.sum(axis=1) / width + rng.standard_normal(N_ROWS)


def solved(data):
    return np.linalg.lstsq(*data)[0]


def bare_product(data):
    row, coef = data[0][0], solved(data)

    def run():
        for _ in repeat(None, CALLS - 1):
            row @ coef
        return np.ravel(row @ coef)

    return run


def our_row(data, rows=0):
    import fastreg as fr

    return repeated(fr.lm(*data, intercept=False).predict, data[0][rows])


def sklearn_row(data):
    from sklearn.linear_model import LinearRegression

    return repeated(LinearRegression(fit_intercept=False).fit(*data).predict, data[0][:1])


def near_product(width):
    return within(3, f"{width} columns, row @ coef", called="row @ coef")


def array_problem(width):
    entries = [
        ours("row @ coef", bare_product),
        ours("a vector", our_row, near_product(width)),
        ours("a 1×k array", partial(our_row, rows=slice(1)), near_product(width)),
        Entry("scikit-learn", "LinearRegression", sklearn_row),
    ]
    name, make = f"{width} columns", partial(arrays, width)
    return Problem(name, make, lambda data: data[0][:1] @ solved(data), entries)


OTHER_FITS = {
    "logistic": lambda fr, X, y: fr.glm(X, y > 0, family="binomial"),
    "lasso": lambda fr, X, y: fr.lasso(X, y).select("bic"),
    "tree": lambda fr, X, y: fr.tree(X, y, cp=0),
    "model tree": lambda fr, X, y: fr.model_tree(X, y),
}


def other_fit(kind, data):
    import fastreg as fr

    return OTHER_FITS[kind](fr, *data)


def other_problem(kind):
    """The trusted answer is that of the general way, which many rows take."""
    targets = [] if "tree" in kind else [near_product(20)]
    entry = ours("a vector", lambda d: repeated(other_fit(kind, d).predict, d[0][0]), *targets)
    return Problem(
        f"20 columns, {kind}",
        partial(arrays, 20),
        lambda data: other_fit(kind, data).predict(np.tile(data[0], (2, 1)))[:1],
        [entry],
    )


# Through a formula, in our words and in patsy's. The two bases span the same polynomials.

FORMULAS = {
    "x + z": "x + z",
    "x + z + g": "x + z + g",
    "log(x) * g + poly(z, 3) + x:z": "np.log(x) * g + z + np.square(z) + np.power(z, 3) + x:z",
}


def table(scale):
    import pandas as pd

    rng = np.random.default_rng(0)
    x, z, y = rng.uniform(1, 2, (3, N_ROWS))
    return pd.DataFrame({"x": x, "z": z, "g": rng.choice(list("abcde"), N_ROWS), "y": x * z + y})


def as_polars(frame):
    import polars as pl

    return pl.from_pandas(frame)


CONTAINERS = {
    "dict of scalars": lambda frame: frame.to_dict("records")[0],
    "dict of lists": lambda frame: frame.to_dict("list"),
    "pandas": lambda frame: frame,
    "polars": as_polars,
}


def our_formula(right, n_rows, container, data):
    import fastreg as fr

    new = CONTAINERS[container](data[["x", "z", "g"]].iloc[:n_rows])
    return repeated(fr.lm(f"y ~ {right}", data).predict, new)


def patsy_fit(right, data):
    from statsmodels.formula.api import ols

    return ols(f"y ~ {FORMULAS[right]}", data).fit()


def statsmodels_formula(right, n_rows, container, data):
    new = CONTAINERS[container](data[["x", "z", "g"]].iloc[:n_rows])
    return repeated(patsy_fit(right, data).predict, new)


def formula_problem(right, n_rows):
    containers = list(CONTAINERS)[n_rows > 1 :]
    entries = [
        ours(
            container,
            partial(our_formula, right, n_rows, container),
            *[faster(20, "statsmodels")] * (n_rows == 1 and "dict" in container),
        )
        for container in containers
    ]
    entries += [
        Entry("statsmodels", container, partial(statsmodels_formula, right, n_rows, container))
        for container in containers[:-1]
    ]
    return Problem(
        f"{right}, {n_rows} row{'s' * (n_rows > 1)}",
        table,
        lambda data: patsy_fit(right, data).fittedvalues.to_numpy()[:n_rows],
        entries,
    )


PROBLEMS = [
    *map(array_problem, (5, 20, 200)),
    *map(other_problem, OTHER_FITS),
    *(formula_problem(right, 1) for right in FORMULAS),
    formula_problem(list(FORMULAS)[-1], 200),
]
