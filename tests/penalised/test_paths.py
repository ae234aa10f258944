"""Paths against glmnet and against plain refits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import RepeatedKFold, TimeSeriesSplit

import fastreg as fr
from reference.stored import r_cases, r_table


def sample(rng, n, p):
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    return X, X[:, :3] @ [1, -2, 1.5] + rng.normal(size=n) + 3


def refitted_error(method, X, y, splits, weights, **options):
    total = weight = 0.0
    for train, test in splits:
        errors = method(X[train], y[train], weights=weights[train], **options).predict(X[test])
        total += weights[test] @ (errors - y[test, None]) ** 2
        weight += weights[test].sum()
    return total / weight


@pytest.mark.parametrize("case", r_cases("penalised", "paths"))
def test_against_glmnet(route, case):
    cars = r_table("datasets", "mtcars")
    options = {name.replace(".", "_"): value for name, value in dict(case["options"]).items()}
    options |= {"l1_ratio": case["l1_ratio"], "tol": 1e-10}
    X, y = cars.drop(columns="mpg"), cars["mpg"]
    assert_allclose(fr.elastic_net(X, y, n_lambdas=1, **options).lambdas, case["largest"], 1e-8)
    path = fr.elastic_net(X, y, lambdas=case["lambdas"], cv=case["folds"], **options)
    assert_allclose(path.coefs, np.array(case["coefs"])[:, 1 - path.intercept :], 1e-6, 1e-7)
    assert_allclose(path.cv["mean"], case["mean"], 1e-6)
    assert_allclose(path.cv["se"], case["se"], 1e-6)


@pytest.mark.parametrize("method", [fr.lasso, fr.ridge, fr.elastic_net])
@pytest.mark.parametrize(
    "cv", [TimeSeriesSplit(3, gap=2), RepeatedKFold(n_splits=5, n_repeats=3, random_state=0)]
)
def test_cross_validation_equals_refits(route, rng, method, cv):
    X, y = sample(rng, 80, 6)
    X[:, 4], X[:, 5] = np.arange(80) == 70, np.where(np.arange(80) == 75, 1e9, X[:, 5])
    weights, options = rng.uniform(0.5, 2, 80), {"lambdas": [1, 0.1, 0.01], "tol": 1e-10}
    found = method(X, y, weights=weights, cv=cv, **options).cv["mean"]
    assert_allclose(found, refitted_error(method, X, y, cv.split(X), weights, **options), 1e-6)


@pytest.mark.parametrize("shape", [(30, 5), (15, 40)])
@pytest.mark.parametrize("variant", ["plain", "weighted", "free", "singleton", "no intercept"])
def test_ridge_leaves_one_out_as_refits_do(route, rng, shape, variant):
    (n, p), (X, y) = shape, sample(rng, *shape)
    weights = np.ones(n) if variant == "plain" else rng.uniform(0.1, 3, n)
    options = {"lambdas": [10, 0.1], "standardize": False, "tol": 1e-10}
    if variant in ("free", "singleton"):
        options["penalty_factor"] = np.arange(p)
    X[:, 0] *= np.arange(n) == 3 if variant == "singleton" else 1
    options["intercept"] = variant != "no intercept"
    splits = [(np.arange(n) != i, [i]) for i in range(n)]
    found = fr.ridge(X, y, weights=weights, cv="loo", **options).cv
    assert_allclose(found["mean"], refitted_error(fr.ridge, X, y, splits, weights, **options), 1e-7)
    assert_allclose(found, fr.ridge(X, y, weights=weights, cv=np.arange(n), **options).cv, 1e-7)


def test_a_nearly_perfect_fit_keeps_its_held_out_error(route, rng):
    X, folds = rng.normal(size=(200, 4)), np.arange(200) % 4
    y, options = X @ [1, 2, 3, 4] + 1e-7 * rng.normal(size=200), {"lambdas": [1e-9, 0]}
    splits = [(folds != k, folds == k) for k in range(4)]
    expected = refitted_error(fr.lasso, X, y, splits, np.ones(200), **options)
    path = fr.lasso(X, y, cv=folds, **options)
    assert_allclose(path.cv["mean"], expected, 1e-5)
    assert_allclose(path.deviance[-1], fr.lm(X, y).deviance, 1e-6)


@pytest.mark.parametrize("method", [fr.lasso, fr.ridge])
def test_nearly_dependent_columns_keep_their_digits(rng, method):
    X, y = sample(rng, 300, 4)
    X[:, 3] = X[:, 0] + 1e-5 * X[:, 3]
    assert_allclose(method(X + 50, y, lambdas=[0]).coefs[0], fr.lm(X + 50, y).coef, 1e-9)


@pytest.mark.parametrize("l1_ratio", [1, 0.3, 0])
@pytest.mark.parametrize("shape", [(40, 6), (10, 50)])
def test_df_is_how_far_the_fit_follows_the_response(route, rng, l1_ratio, shape, monkeypatch):
    monkeypatch.setattr("fastreg.penalised.gaussian_columns.LARGEST_DECOMPOSED", 100)
    X, y = sample(rng, *shape)
    options = {"l1_ratio": l1_ratio, "lambdas": [0.7, 0.05], "standardize": False, "tol": 1e-12}
    path = fr.elastic_net(X, y, **options)
    nudged = (fr.elastic_net(X, y + 1e-5 * row, **options) for row in np.eye(len(y)))
    moves = [other.predict(X)[i] - path.predict(X)[i] for i, other in enumerate(nudged)]
    assert_allclose(path.df + 1, np.sum(moves, axis=0) / 1e-5, 1e-4)


def test_criteria_meet_least_squares(route, table, monkeypatch):
    monkeypatch.setattr("fastreg.penalised.gaussian_columns.LARGEST_DECOMPOSED", 100)
    path = fr.ridge("y ~ x + z + g", table, weights="w", lambdas=[1, 0])
    fit = fr.lm("y ~ x + z + g", table, weights="w")
    assert_allclose([path.aic[-1], path.bic[-1], path.df[-1]], [fit.aic, fit.bic, 4])


LAYOUTS = {
    "Fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "float32": lambda X: X.astype("f4"),
    "int8": lambda X: X.astype("i1"),
    "frame": pd.DataFrame,
    "csr": sparse.csr_matrix,
    "csc": sparse.csc_array,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", [fr.lasso, fr.ridge])
def test_wide_layouts_agree(rng, layout, method):
    X = rng.integers(1, 9, (45, 301)) * (rng.uniform(size=(45, 301)) < 0.13) * 1.0
    y = X[:, :9].sum(axis=1) + rng.normal(size=45)
    plain, other = (method(each, y, cv=3, n_lambdas=20) for each in (X, LAYOUTS[layout](X)))
    assert_allclose(other.predict(X), plain.predict(X), 1e-6)
    assert_allclose(other.cv["mean"], plain.cv["mean"], 1e-4)


def test_wide_columns_may_be_far_from_zero(rng):
    X, y = sample(rng, 40, 300)
    X = np.round(X * 64) / 64
    assert_allclose(fr.lasso(X + 2.0**40, y).coefs[:, 1:], fr.lasso(X, y).coefs[:, 1:], atol=1e-7)


def test_a_wide_formula_with_gaps_equals_its_matrix(rng):
    codes, x = rng.permutation(900) % 2500, rng.normal(size=900)
    codes[:500] %= 50
    y, weights = x + codes % 3 + rng.normal(size=900), rng.uniform(1, 2, 900)
    x[::50], weights[7] = np.nan, np.nan
    keep, options = ~np.isnan(x + weights), {"lambdas": [0.3, 0.05], "l1_ratio": 0.8}
    frame = pd.DataFrame({"y": y, "x": x, "g": pd.Categorical(codes), "w": weights})
    matrix = np.c_[pd.get_dummies(codes[keep]), x[keep]]
    expected = fr.elastic_net(matrix, y[keep], weights=weights[keep], **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastreg.penalised.gaussian_paths._MOST_SUMMARISED_SPARSE", 0)
        path = fr.elastic_net("y ~ g + x", frame, weights="w", **options)
    assert path.n_dropped == 19
    assert_allclose(path.coefs, expected.coefs, atol=1e-6)


def test_a_large_support_is_optimal(rng):
    X, y = sample(rng, 900, 600)
    path = fr.lasso(X, y, standardize=False)
    scores = (y[:, None] - path.predict(X)).T @ X / (900 * path.lambdas[:, None])
    slopes = path.coefs[:, 1:]
    assert np.where(slopes, abs(scores - np.sign(slopes)), abs(scores) - 1).max() < 1e-6
    assert path.df[-1] > 550


@pytest.mark.parametrize("shape", [(30_000, 40), (100, 9000)])
def test_threads_do_not_change_the_result(rng, shape):
    X, y = sample(rng, *shape)
    one, two = (fr.lasso(X, y, cv=3, n_lambdas=20, threads=count) for count in (1, 2))
    assert_array_equal(one.coefs, two.coefs)
    assert_array_equal(one.cv, two.cv)
