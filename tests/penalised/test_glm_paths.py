"""Binomial and Poisson paths, held to their optimality conditions on every route."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit, xlogy

import fastreg as fr
from fastreg.penalised import glm_columns, glm_paths, working_sets

FAMILIES = pytest.mark.parametrize("family", ["binomial", "poisson"])
MEANS = {"binomial": expit, "poisson": np.exp}


@pytest.fixture(params=["rows", "columns", "descent"])
def route(request, monkeypatch):
    """Send data of any shape to one of the solvers."""
    monkeypatch.setattr(glm_paths, "_suits_rows", lambda *_: request.param == "rows")
    monkeypatch.setattr(working_sets, "_FEWEST_CANDIDATES", 3)
    if request.param == "descent":
        monkeypatch.setattr(working_sets, "_MOST_GRAM_COLUMNS", 2)
    return request.param


def sample(rng, family, n=120, p=8, density=1.0):
    X = (rng.normal(size=(n, p)) + rng.normal(size=(n, 1))) * (rng.random((n, p)) < density)
    mean = MEANS[family](0.5 * X[:, 0] - 0.4 * X[:, 1] + 0.3)
    y = rng.poisson(mean) if family == "poisson" else rng.random(n) < mean
    return (X + 3 * (density == 1)) * rng.lognormal(0, 1, p), y * 1.0


def kkt_violation(path, X, y, l1_ratio=1.0, weights=None, offset=0.0, factors=1.0, positive=False):
    """Return the largest violation of glmnet's conditions, as a share of λ."""
    weights = np.ones(len(y)) if weights is None else weights
    weights = weights / weights.sum()
    spreads = np.sqrt(weights @ (X - weights @ X) ** 2)
    constants = path.coefs[:, :1] if path.intercept else 0.0
    slopes, lambdas = path.coefs[:, int(path.intercept) :], path.lambdas[:, None]
    residuals = (y - MEANS[path.family](constants + slopes @ X.T + offset)) * weights
    centred = X - (weights @ X) * path.intercept
    scores = residuals @ centred / spreads / lambdas - (1 - l1_ratio) * factors * slopes * spreads
    beyond = (scores if positive else abs(scores)) - l1_ratio * factors
    violations = np.where(slopes, abs(scores - l1_ratio * factors * np.sign(slopes)), beyond)
    return max(violations.max(), abs(residuals.sum(axis=1) / path.lambdas).max() * path.intercept)


@FAMILIES
@pytest.mark.parametrize("l1_ratio", [1.0, 0.4, 0.0])
def test_optimality_with_weights_offset_and_factors(route, rng, family, l1_ratio):
    X, y = sample(rng, family)
    known = {"weights": rng.integers(0, 4, 120) * 1.0, "offset": rng.normal(2, 0.3, 120)}
    factors = np.array([1, 0, 2, 1, 1, 0.5, 1.5, 1])
    options = {"n_lambdas": 12, "tol": 1e-8, "penalty_factor": factors, **known}
    path = fr.elastic_net(X, y, family=family, l1_ratio=l1_ratio, **options)
    assert kkt_violation(path, X, y, l1_ratio, factors=factors, **known) < 1e-6
    if l1_ratio:
        assert np.count_nonzero(path.coefs[0, 1:]) == 1 < np.count_nonzero(path.coefs[1, 1:])


@FAMILIES
@pytest.mark.parametrize("options", [{"intercept": False}, {"positive": True}])
def test_without_intercept_or_with_positive_slopes(route, rng, family, options):
    X, y = sample(rng, family, density=0.6)
    path = fr.lasso(X, y, family=family, n_lambdas=10, tol=1e-8, **options)
    assert kkt_violation(path, X, y, positive="positive" in options) < 1e-6


@FAMILIES
@pytest.mark.parametrize("l1_ratio", [1.0, 0.0])
@pytest.mark.parametrize("density", [1.0, 0.1])
def test_more_columns_than_rows(rng, family, l1_ratio, density):
    X, y = sample(rng, family, 60, 150, density)
    X = X[:, X.any(axis=0)]
    factors = np.append(0.0, np.full(X.shape[1] - 1, X.shape[1] / (X.shape[1] - 1)))
    given = X if density == 1 else sparse.csr_array(X)
    options = {"l1_ratio": l1_ratio, "n_lambdas": 20, "penalty_factor": factors}
    path = fr.elastic_net(given, y, family=family, **options)
    assert kkt_violation(path, X, y, l1_ratio, factors=factors) < 1e-4


def test_descent_reaches_its_default_tolerance_near_separation(rng, monkeypatch):
    monkeypatch.setattr(working_sets, "_MOST_GRAM_COLUMNS", 2)
    X, y = sample(rng, "binomial", 300, 700, density=0.03)
    X = X[:, X.any(axis=0)]
    assert kkt_violation(fr.lasso(sparse.csc_array(X), y, family="binomial"), X, y) < 1.1e-3


def test_sparse_matrix_gives_the_dense_answer(route, rng):
    X, y = sample(rng, "poisson", 300, 12, density=0.1)
    options = {"family": "poisson", "n_lambdas": 10, "tol": 1e-9}
    dense = fr.lasso(X, y, **options)
    assert_allclose(fr.lasso(sparse.csc_array(X), y, **options).coefs, dense.coefs, atol=1e-7)


@FAMILIES
def test_no_penalty_is_the_maximum_likelihood_fit(route, rng, family):
    X, y = sample(rng, family)
    path, fit = (
        fr.lasso(X, y, family=family, lambdas=[0.1, 0.0], tol=1e-10),
        fr.glm(X, y, family=family),
    )
    assert_allclose(path.coefs[1], fit.coef, 1e-6)
    assert_allclose([path.aic[1], path.null_deviance], [fit.aic, fit.null_deviance])
    assert_allclose(path.at(0.0).predict(X), fit.fitted, 1e-6)


def test_huge_counts(route, rng):
    X = rng.normal(size=(100, 5))
    y = rng.poisson(1e8 * np.exp(X[:, 0])) * 1.0
    assert kkt_violation(fr.lasso(X, y, family="poisson", n_lambdas=10, tol=1e-8), X, y) < 1e-6


@pytest.mark.parametrize("power", [0.5, 1.5])
def test_bridge_is_stationary(route, rng, power):
    X, y = sample(rng, "binomial")
    path = fr.bridge(X, y, family="binomial", power=power, lambdas=[0.02, 0.005], tol=1e-9)
    slopes = path.coefs[:, 1:] * X.std(axis=0)
    scores = (y - path.predict(X).T) @ X / X.std(axis=0) / len(y) / path.lambdas[:, None]
    moved = slopes != 0
    assert moved.any()
    assert_allclose(
        scores[moved], (np.sign(slopes) * abs(slopes + ~moved) ** (power - 1))[moved], 1e-5
    )


@FAMILIES
@pytest.mark.parametrize("n_folds", [4, 24])
def test_cross_validation_equals_plain_refits(route, rng, family, n_folds):
    X, y = sample(rng, family, 48, 3)
    weights, offset, folds = rng.uniform(1, 2, 48), rng.normal(0, 0.2, 48), np.arange(48) % n_folds
    options = {"family": family, "lambdas": [0.1, 0.03], "tol": 1e-9}
    deviances = np.empty((48, 2))
    for test in folds == np.arange(n_folds)[:, None]:
        path = fr.lasso(X[~test], y[~test], weights=weights[~test], offset=offset[~test], **options)
        mean, seen = path.predict(X[test], offset=offset[test]), y[test, None]
        rest = xlogy(1 - seen, (1 - seen) / (1 - mean)) if family == "binomial" else mean - seen
        deviances[test] = 2 * (xlogy(seen, seen / mean) + rest)
    curve = fr.lasso(X, y, weights=weights, offset=offset, cv=folds, **options).cv
    assert_allclose(curve["mean"], np.average(deviances, 0, weights), 1e-6)


@pytest.mark.parametrize(("n", "p"), [(100, 6), (30, 70)])
def test_ridge_degrees_of_freedom(rng, n, p):
    X, y = sample(rng, "binomial", n, p)
    path = fr.ridge(X, y, family="binomial", lambdas=[1.0, 0.1], tol=1e-9)
    for lam, mean, df in zip(path.lambdas, path.predict(X).T, path.df, strict=True):
        weights = mean * (1 - mean) / n
        Z = (X - np.average(X, 0, weights)) / X.std(axis=0)
        gram = Z.T @ (Z * weights[:, None])
        assert_allclose(df, np.trace(np.linalg.solve(gram + lam * np.eye(p), gram)), 1e-6)


def test_rotated_ridge_equals_the_plain_one(rng, monkeypatch):
    X, y = sample(rng, "binomial", 30, 70)
    options = {"family": "binomial", "lambdas": [1.0, 0.1], "tol": 1e-10, "cv": 3}
    rotated = fr.ridge(X, y, **options)
    monkeypatch.setattr(glm_columns, "LARGEST_DECOMPOSED", 0)
    plain = fr.ridge(X, y, **options)
    assert_allclose(rotated.coefs, plain.coefs, atol=1e-7)
    assert_allclose(rotated.cv, plain.cv, 1e-7)


def test_labels_counts_missing_rows_and_pickling(route, table):
    table["sick"] = np.where(table["y"] > 2, "yes", "no")
    table.loc[3, "x"] = np.nan
    options = {"family": "binomial", "lambdas": [0.1, 0.01], "tol": 1e-9}
    path = fr.lasso("sick ~ x + g", table, **options)
    counts = table.dropna().assign(s=lambda t: 2 * (t["y"] > 2), f=lambda t: 2 * (t["y"] <= 2))
    assert_allclose(fr.lasso("cbind(s, f) ~ x + g", counts, **options).coefs, path.coefs, 1e-6)
    saved = pickle.loads(pickle.dumps(path))
    assert_allclose(saved.with_data(table).at(0.05).coef, path.at(0.05).coef)
    with pytest.raises(ValueError, match="not the rows"):
        saved.with_data(table.assign(x=table["z"].where(table["x"].notna())))
    assert fr.cross_validate(path.at(0.01), cv=3).scores["auc"].min() > 0.7


def test_unpenalised_column_that_separates_is_named(route):
    table = pd.DataFrame(
        {"y": [0, 1, 0, 1, 1, 1], "x": [1, 2, 4, 3, 5, 2], "flag": [0] * 4 + [1] * 2}
    )
    with pytest.warns(fr.SeparationWarning, match="by flag,"):
        fr.lasso(
            "y ~ x + flag", table, family="binomial", penalty_factor={"flag": 0}, lambdas=[0.1]
        )


@pytest.mark.parametrize(
    ("y", "family", "message"),
    [
        ([0, 1, 2, 1], "binomial", "is 2 in row 2"),
        ([0, 0, 0, 0], "poisson", "constant"),
        ([1, 1, 1, 1], "binomial", "constant"),
        ([1, 2, 1, 1], "gama", "family must be one of"),
        ([1, 2, 1, 1], "ordinal", "every family but"),
        ([1, 2, 1, 1], "negative_binomial", "needs theta="),
        ([1, 2, 1, 1], "tweedie", "needs power="),
        ([1, 1, 1, 1], "multinomial", "from 2 to"),
    ],
)
def test_bad_response(route, y, family, message):
    with pytest.raises(ValueError, match=message):
        fr.lasso(np.arange(4.0), y, family=family)


def test_folds_on_threads_change_nothing():
    X, y = fr.make_regression(600, 5, family="binomial")
    one, many = (fr.lasso(X, y, family="binomial", cv=7, threads=n).cv for n in (1, 3))
    assert one.equals(many)
