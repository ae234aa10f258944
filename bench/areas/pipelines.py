"""Many responses, and the scikit-learn adapters beside the native calls and scikit-learn itself."""

import warnings
from functools import partial
from importlib import import_module

import numpy as np

from bench.cases import Entry, Problem, Work, ours
from bench.data import Sample, fortran, linear_sample, named_columns, shape_name, with_ones
from bench.targets import faster, within

# Many responses


def responses_sample(n_rows, n_columns, n_responses, noise, scale):
    X = linear_sample(n_rows, n_columns, scale).X
    rng = np.random.default_rng(1)
    Y = X @ rng.standard_normal((n_columns, n_responses))
    Y += noise * rng.random(Y.shape, np.float32)
    return Sample(X, Y)


def by_normal_equations(sample):
    design = with_ones(sample.X, "C")
    return lambda: np.linalg.solve(design.T @ design, design.T @ sample.y)


def by_lstsq(sample):
    design = with_ones(sample.X, "F")
    return lambda: np.linalg.lstsq(design, sample.y)[0]


def our_responses(layout, sample):
    import fastreg as fr

    Y = layout(sample.y)

    def run():
        fit = fr.lm(sample.X, Y)
        return fit.coef[: len(fit.stderr)]

    return run


def pandas_frame(X):
    import pandas as pd

    return pd.DataFrame(named_columns(X), copy=False)


def responses(n_rows, n_columns, n_responses, *targets, noise=1.0, layouts=()):
    name = f"{n_responses:,} responses, {shape_name(n_rows, n_columns)}" + ", no noise" * (
        not noise
    )
    mine = [("C", np.asarray), *layouts]
    return Problem(
        name,
        partial(responses_sample, n_rows, n_columns, n_responses, noise),
        lambda sample: by_normal_equations(sample)(),
        [
            *(ours(label, partial(our_responses, layout), *targets) for label, layout in mine),
            Entry("numpy.linalg.lstsq", "", by_lstsq),
        ],
        lambda sample: Work(sample.X.nbytes + sample.y.nbytes, 2 * sample.y.size * (n_columns + 1)),
    )


# Adapters


def estimator_sample(n_rows, n_columns, kind, density, scale):
    X, y, *_ = linear_sample(n_rows, 20 if density else n_columns, scale)
    if density:
        from scipy import sparse

        rng = np.random.default_rng(2)
        X = sparse.random_array((len(y), n_columns), density=density, format="csr", rng=rng)
        y = X @ rng.standard_normal(n_columns) + rng.standard_normal(len(y))
    score = (y - y.mean()) / y.std()
    if kind == "counts":
        return Sample(X, np.random.default_rng(3).poisson(np.exp(score / 2)))
    if kind:
        noisy = score + np.random.default_rng(3).logistic(0, 0.5, len(y))
        return Sample(X, np.digitize(noisy, np.quantile(noisy, np.arange(1, kind) / kind)))
    return Sample(X, y)


def estimator(module, name, params, sample, layout=None):
    kind, X = getattr(import_module(module), name), layout(sample.X) if layout else sample.X
    warnings.simplefilter("ignore")  # that scikit-learn's default stops short shows as its error
    return lambda: np.ravel(kind(**params).fit(X, sample.y).coef_)


def native(call, layout, sample):
    import fastreg as fr

    X = layout(sample.X)
    return lambda: call(fr, X, sample.y)[1:]


def path_at(function, lam, **options):
    def call(fr, X, y):
        fitter = getattr(fr, function)
        return fitter(X, y, lambdas=lam(len(y)), standardize=False, **options).coefs[0]

    return call


def lasso_on_folds(fr, X, y):
    folds = np.arange(len(y)) * 5 // len(y)
    return fr.lasso(X, y, cv=folds, standardize=False, lambda_min_ratio=1e-3).select().coef


def ridge_left_out(fr, X, y):
    lambdas = np.array([0.1, 1, 10]) / len(y)
    return fr.ridge(X, y, cv="loo", standardize=False, lambdas=lambdas).select().coef


# A title, then the estimator, its parameters, the kind of response and the native call.
ESTIMATORS = {
    "LinearRegression": ("LinearRegression", {}, 0, lambda fr, X, y: fr.lm(X, y).coef),
    "Ridge": ("Ridge", {}, 0, path_at("ridge", lambda n: 1 / n)),
    "Lasso": ("Lasso", {"alpha": 0.01}, 0, path_at("lasso", lambda n: 0.01)),
    "RidgeCV": ("RidgeCV", {}, 0, ridge_left_out),
    "LassoCV": ("LassoCV", {}, 0, lasso_on_folds),
    "LogisticRegression": (
        "LogisticRegression", {}, 2, path_at("ridge", lambda n: 1 / n, family="binomial"),
    ),
    "LogisticRegression of 5 classes": ("LogisticRegression", {}, 5, None),
    "L1 LogisticRegression": (
        "LogisticRegression", {"l1_ratio": 1, "solver": "liblinear"}, 2, None,
    ),
    "PoissonRegressor": (
        "PoissonRegressor", {}, "counts", path_at("ridge", lambda n: 1, family="poisson"),
    ),
}  # fmt: skip


def adapter(title, n_rows, n_columns, density=0.0, *, beside_native=False):
    name, params, kind, call = ESTIMATORS[title]
    params = {"alpha": 3e-4} if density and name == "Lasso" else params
    label = f"{title} {shape_name(n_rows, n_columns)}" + ", sparse" * bool(density)
    mine = partial(estimator, "fastreg.sklearn", name, params)
    theirs = partial(estimator, "sklearn.linear_model", name, params)
    entries = [Entry("scikit-learn", "", theirs, once=n_rows * n_columns * (density or 1) > 1e7)]
    if not beside_native:
        entries.append(ours("adapter", mine, faster(1)))
    layouts = [("C", np.asarray), *LAYOUTS * (title == "LinearRegression")]
    for stored, layout in layouts if beside_native else ():
        near = within(1.1, f"{label}, native, {stored}", called="the native call")
        entries.append(ours(f"native, {stored}", partial(native, call, layout)))
        entries.append(ours(f"adapter, {stored}", partial(mine, layout=layout), faster(1), near))
    tight = params | ({} if name == "RidgeCV" else {"tol": 1e-10})
    return Problem(
        label,
        partial(estimator_sample, n_rows, n_columns, kind, density),
        lambda sample: estimator("fastreg.sklearn", name, tight, sample)(),
        entries,
        bound=1e-4,  # the estimators' own default tolerance
    )


LAYOUTS = [("Fortran", fortran), ("pandas", pandas_frame)]
PROBLEMS = [
    responses(50_000, 20, 1000, faster(3), layouts=LAYOUTS),
    responses(50_000, 20, 1000, noise=0.0),
    responses(2_000_000, 10, 3),
    responses(200, 5, 20_000),
    *(adapter(t, 1_000_000, 100, beside_native=True) for t, spec in ESTIMATORS.items() if spec[3]),
    adapter("LogisticRegression of 5 classes", 200_000, 50),
    *(adapter(title, 200, 10) for title in ESTIMATORS),
    *(adapter(t, 200, 5000) for t in ("LinearRegression", "Ridge", "Lasso", "LogisticRegression")),
    *(adapter(title, 100, 3000) for title in ("Ridge", "RidgeCV", "L1 LogisticRegression")),
    adapter("LogisticRegression", 5000, 800),
    *(adapter(t, 50_000, 10_000, 0.002) for t in ESTIMATORS if "CV" not in t),
]
