"""Hard numerical cases against exact arithmetic, on few rows and on many."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from reference.exact import exact_fit
from reference.naive import NaiveFit, assert_same_fit, dummies

FEW, MANY = 50, 60_000


def respond(rng, X, noise=0.1):
    """Return a response to which every column contributes alike."""
    scaled = (X - X.mean(axis=0)) / X.std(axis=0)
    return 3 + scaled @ np.arange(1.0, X.shape[1] + 1) + noise * rng.standard_normal(len(X))


def polynomial(rng, n):
    X = rng.uniform(2, 5, (n, 1)) ** np.arange(1, 8)
    return X, respond(rng, X), None


def trending_economy(rng, n):
    year = np.linspace(1950, 1970, n)[:, None]
    X = np.c_[year, year * [50, 2e4, 1e3] + rng.standard_normal((n, 3)) * [0.1, 30, 0.5]]
    return X, respond(rng, X), None


def nearly_equal_columns(rng, n):
    X = rng.standard_normal((n, 1)) + 1e-7 * rng.standard_normal((n, 3))
    return X, respond(rng, X, noise=1e-6), None


def timestamps(rng, n):
    X = [1.7e9, 1.7e12] + rng.uniform(0, 100, (n, 2)) * [1, 1e3]
    return X, respond(rng, X), None


def distant_response(rng, n):
    X = rng.standard_normal((n, 2))
    return X, 1e11 + respond(rng, X), None


def mixed_units(rng, n):
    X = rng.standard_normal((n, 3)) * [1e-40, 1, 1e40]
    return X, respond(rng, X), None


def sorted_rows(rng, n):
    X = np.c_[np.sort(rng.lognormal(0, 3, n))[::-1], np.arange(n) >= n - 3]
    return X, respond(rng, X), None


def outliers_first(rng, n):
    X = rng.standard_normal((n, 2))
    X[0, 0], X[1, 1] = 1e9, -1e8
    return X, 3 + X @ [1, 2] + rng.standard_normal(n), None


def weightless_rows_first(rng, n, weight=0.0):
    X, weights = rng.standard_normal((n, 2)), rng.uniform(0.5, 2, n)
    y, first = respond(rng, X), slice(n // 3)
    X[first] += 1e10
    y[first] -= 1e10
    weights[first] = weight
    return X, y, weights


def light_rows_first(rng, n):
    return weightless_rows_first(rng, n, weight=1e-24)


def spread_weights(rng, n):
    X = rng.standard_normal((n, 3))
    return X, respond(rng, X), 10 ** rng.uniform(-8, 8, n)


def nearly_perfect(rng, n):
    X = rng.standard_normal((n, 3))
    return X, respond(rng, X, noise=1e-9), None


def single_precision(rng, n):
    X = (1000 + rng.standard_normal((n, 3))).astype(np.float32)
    return X, respond(rng, X.astype(float)).astype(np.float32), None


@functools.cache
def solved(make, n):
    X, y, weights = make(np.random.default_rng(n), n)
    return X, y, weights, exact_fit(X, y, weights)


@pytest.mark.parametrize("solver", ["auto", "qr"])
@pytest.mark.parametrize("n", [FEW, MANY])
@pytest.mark.parametrize(
    "make",
    [
        polynomial,
        trending_economy,
        nearly_equal_columns,
        timestamps,
        distant_response,
        mixed_units,
        sorted_rows,
        outliers_first,
        weightless_rows_first,
        light_rows_first,
        spread_weights,
        nearly_perfect,
        single_precision,
    ],
)
def test_matches_exact_arithmetic(make, n, solver):
    X, y, weights, exact = solved(make, n)
    fit = fr.lm(X, y, weights=weights, solver=solver)
    assert fit.rank == X.shape[1] + 1
    assert_allclose(fit.coef, exact.coef, rtol=1e-11 if n == FEW else 1e-9)
    assert_allclose(fit.deviance, exact.deviance, rtol=1e-9)
    # Errors come from the factor, which refinement does not improve.
    assert_allclose(fit.stderr, exact.stderr, rtol=1e-7)


@pytest.mark.parametrize("n", [FEW, MANY])
@pytest.mark.parametrize("make", [polynomial, timestamps, trending_economy])
def test_without_intercept_matches_exact_arithmetic(make, n):
    X, y, _, _ = solved(make, n)
    fit, exact = fr.lm(X, y, intercept=False), exact_fit(X, y, intercept=False)
    assert_allclose(fit.coef, exact.coef, rtol=1e-9)
    assert_allclose(fit.deviance, exact.deviance, rtol=1e-9)


@pytest.mark.parametrize("n", [FEW, MANY])
@pytest.mark.parametrize("make", [timestamps, nearly_equal_columns])
def test_hard_columns_beside_a_factor(make, n):
    X, y, _, _ = solved(make, n)
    level = np.arange(n) % 3
    fit = fr.lm("y ~ a + b + factor(g)", {"y": y + level, "a": X[:, 0], "b": X[:, 1], "g": level})
    exact = exact_fit(np.c_[X[:, :2], dummies(level)], y + level)
    assert_allclose(fit.coef, exact.coef, rtol=1e-9)
    assert_allclose(fit.stderr, exact.stderr, rtol=1e-7)


@pytest.mark.parametrize("n", [FEW, MANY])
def test_rows_and_robust_errors_ignore_a_large_offset(n):
    X, y, _, _ = solved(timestamps, n)
    near = X - X[0]  # exact
    far_fit, near_fit = fr.lm(X, y), fr.lm(near, y)
    assert_allclose(far_fit.residuals, near_fit.residuals, atol=1e-9)
    assert_allclose(far_fit.robust().stderr[1:], near_fit.robust().stderr[1:], rtol=1e-8)
    assert_allclose(
        far_fit.predict_interval(X[:5], kind="confidence"),
        near_fit.predict_interval(near[:5], kind="confidence"),
        atol=1e-9,
    )


@pytest.mark.parametrize("n", [FEW, MANY])
def test_a_perfect_fit_leaves_only_rounding(rng, n):
    X = rng.integers(-1000, 1000, (n, 3))
    fit = fr.lm(X, 7 + X @ [1, -2, 3])
    assert_allclose(fit.coef, [7, 1, -2, 3], rtol=1e-13)
    assert 0 <= fit.sigma < 1e-10
    assert fit.r2 == pytest.approx(1, abs=1e-15)


def cents(rng, n):
    income = rng.uniform(3e6, 4e6, n).round(2)
    spending = (income - rng.uniform(0, 900, n)).round(2)
    return np.c_[income, spending, (income - spending).round(2)]


def durations(rng, n):
    start, length = 1_700_000_000 + rng.integers(0, 10**6, n), rng.integers(1, 600, n)
    return np.c_[start, start + length, length]


def single_precision_total(rng, n):
    parts = rng.uniform(1, 100, (n, 2)).astype(np.float32)
    return np.c_[parts, parts[:, 0] + parts[:, 1]]


def converted_units(rng, n):
    X = rng.normal(15, 8, (n, 2))
    return np.c_[X, X[:, 0] * 1.8 + 32]


def shares_of_a_whole(rng, n):
    return rng.dirichlet([2, 3, 4], n)


def dummy_trap(rng, n):
    return np.eye(3)[rng.permutation(n) % 3]


def constant(rng, n):
    return np.c_[rng.standard_normal((n, 2)), np.full(n, 0.3)]


def zeros(rng, n):
    return np.c_[rng.standard_normal((n, 2)), np.zeros(n)]


@pytest.mark.parametrize("solver", ["auto", "qr"])
@pytest.mark.parametrize("n", [FEW, MANY])
@pytest.mark.parametrize(
    "make",
    [
        cents,
        durations,
        single_precision_total,
        converted_units,
        shares_of_a_whole,
        dummy_trap,
        constant,
        zeros,
    ],
)
def test_a_derived_column_is_aliased(rng, make, n, solver):
    derived = make(rng, n)
    X = np.c_[derived, rng.integers(0, 9, n).astype(derived.dtype)]
    others = X[:, [0, 1, 3]]
    y = respond(rng, others.astype(float))
    with pytest.warns(fr.RankWarning, match="x2"):
        fit = fr.lm(X, y, solver=solver)
    exact = exact_fit(others, y)
    assert (fit.rank, fit.df_resid) == (4, n - 4)
    assert_allclose(fit.coef, np.insert(exact.coef, 3, np.nan), rtol=1e-8)
    assert_allclose(fit.stderr, np.insert(exact.stderr, 3, np.nan), rtol=1e-7)


@pytest.mark.parametrize("solver", ["auto", "normal", "qr"])
@pytest.mark.parametrize(
    ("n", "p"), [(1_000_003, 2), (100_001, 7), (20_011, 23), (5003, 65), (1201, 257)]
)
def test_awkward_shapes(rng, n, p, solver):
    X = rng.random((n, p))
    y = X.sum(axis=1) + rng.standard_normal(n)
    fit, naive = fr.lm(X, y, solver=solver), NaiveFit(X, y)
    assert_same_fit(fit, naive)
    assert_allclose(fit.residuals, naive.residuals, atol=1e-9)
