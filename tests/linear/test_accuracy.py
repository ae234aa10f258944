"""Hard numerical cases against exact arithmetic, on few rows and on many."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from reference.exact import exact_fit
from reference.hard import (
    DERIVED,
    HARD,
    nearly_equal_columns,
    polynomial,
    respond,
    timestamps,
    trending_economy,
)
from reference.naive import NaiveFit, assert_same_fit, dummies

FEW, MANY = 50, 60_000


@functools.cache
def solved(make, n):
    X, y, weights = make(np.random.default_rng(n), n)
    return X, y, weights, exact_fit(X, y, weights)


@pytest.mark.parametrize("solver", ["auto", "qr"])
@pytest.mark.parametrize("n", [FEW, MANY])
@pytest.mark.parametrize("make", HARD)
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


@pytest.mark.parametrize("solver", ["auto", "qr"])
@pytest.mark.parametrize("n", [FEW, MANY])
@pytest.mark.parametrize("make", DERIVED)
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
