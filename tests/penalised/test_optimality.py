"""The optimality conditions, checked from the rows, on awkward random problems."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr

examples = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


def awkward(seed, n, p, correlation):
    rng = np.random.default_rng(seed)
    X = np.sqrt(1 - correlation) * rng.normal(size=(n, p))
    X += np.sqrt(correlation) * rng.normal(size=(n, 1))
    y = X[:, :3] @ [1, -2, 1.5] + rng.normal(size=n) + 5
    X[:, 3], X[:, 4], X[:, 5] = X[:, 0], 0.1, X[:, 1] - X[:, 2]
    return X, y, rng


def kkt_violation(path, X, y, *, l1_ratio=1.0, power=1.0, weights=None, **options):
    """Return the largest violation, as a share of λ or of the largest possible score."""
    w = np.ones(len(y)) if weights is None else weights
    w, intercept = w / w.sum(), options.get("intercept", True)
    centred = X - X[w.argmax()]
    centred -= w @ centred
    Z, target = (centred, y - w @ y) if intercept else (X, y)
    lengths, unit = np.sqrt(w @ Z**2), np.sqrt(w @ target**2)
    scales, c = (np.sqrt(w @ centred**2), unit) if options.get("standardize", True) else (1.0, 1.0)
    v = options.get("penalty_factor")
    v = np.ones(X.shape[1]) if v is None else v / v.mean()
    worst, positive = 0.0, options.get("positive", False)
    for lam, coef in zip(path.lambdas, path.coefs, strict=True):
        b = coef[intercept:]
        assert not b[lengths == 0].any()
        assert not positive or (b >= 0).all()
        if intercept:
            assert abs(coef[0] + w @ (X @ b - y)) < 1e-9 * (w @ abs(y) + w @ abs(X) @ abs(b))
        scores = (w * (target - Z @ b)) @ Z - lam * v * (1 - l1_ratio) * scales**2 * b / c
        pull = lam * v * l1_ratio * scales**power * c ** (1 - power)
        inside = abs(scores - pull * np.sign(b) * np.where(b, abs(b), 1) ** (power - 1))
        outside = (scores if positive else abs(scores)) - pull * (power <= 1)
        violations = np.where(b, inside, outside * (power >= 1))
        if power > 1:  # the slope is so steep near zero that only a bracket has meaning
            ends = b + np.outer([-1e-8, 1e-8], unit / np.where(lengths, lengths, 1))
            low, high = pull * np.sign(ends) * abs(ends) ** (power - 1)
            violations = np.maximum(low - scores, scores - high)
        worst = max(worst, (violations / np.where(lengths, lengths * unit, np.inf)).max())
    return worst


@examples
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(60, 8), (40, 38), (12, 50), (30, 120)]),
    correlation=st.sampled_from([0, 0.5, 0.95]),
    l1_ratio=st.sampled_from([1, 1, 0.5, 0.01, 0]),
    flags=st.tuples(*[st.booleans()] * 6),
)
def test_elastic_net_is_optimal(route, seed, shape, correlation, l1_ratio, flags):
    X, y, rng = awkward(seed, *shape, min(correlation, 0.5) if route == "descent" else correlation)
    standardize, intercept, positive, weighted, factored, badly_scaled = flags
    if badly_scaled and (standardize or route != "descent"):
        X *= 10.0 ** rng.integers(-6, 7, X.shape[1])
    options = {"standardize": standardize, "intercept": intercept, "positive": positive}
    options["weights"] = rng.integers(0, 4, len(y)) + (np.arange(len(y)) < 9) if weighted else None
    options["penalty_factor"] = np.r_[0, rng.uniform(0.2, 3, shape[1] - 1)] if factored else None
    grid = {"n_lambdas": 20, "lambda_min_ratio": 0.01 if route == "descent" else 1e-4}
    path = fr.elastic_net(X, y, l1_ratio=l1_ratio, tol=1e-8, **grid, **options)
    assert kkt_violation(path, X, y, l1_ratio=l1_ratio, **options) < 2e-8


@examples
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(60, 8), (20, 40)]),
    power=st.sampled_from([0.2, 0.5, 0.9, 1.1, 1.5, 1.9]),
    standardize=st.booleans(),
)
def test_bridge_is_stationary(route, seed, shape, power, standardize):
    X, y, _ = awkward(seed, *shape, 0.5)
    grid = {"n_lambdas": 12, "lambda_min_ratio": 0.003}
    path = fr.bridge(X, y, power=power, standardize=standardize, tol=1e-9, **grid)
    assert kkt_violation(path, X, y, power=power, standardize=standardize) < 1e-6
    assert power > 1 or (not path.coefs[0, 1:].any() and path.coefs[1, 1:].any())


@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
@pytest.mark.parametrize("shape", [(150, 600), (9000, 2500)])
def test_sparse_input_is_optimal(shape, l1_ratio):
    rng = np.random.default_rng(0)
    X = sparse.random_array(shape, density=6 / shape[0], random_state=rng, format="lil")
    X[:, 0] = 1e7 + rng.normal(size=(shape[0], 1))
    X, weights = X.tocsc(), rng.uniform(0, 2, shape[0])
    y = X[:, :40] @ rng.normal(size=40) + 0.3 * rng.normal(size=shape[0])
    path = fr.elastic_net(X, y, l1_ratio=l1_ratio, weights=weights, n_lambdas=4, tol=1e-7)
    assert kkt_violation(path, X.toarray(), y, l1_ratio=l1_ratio, weights=weights) < 2e-7


def test_raw_powers_are_solved_and_no_penalty_is_least_squares(route):
    rng = np.random.default_rng(1)
    x = rng.uniform(size=80)
    X, y = x[:, None] ** np.arange(1, 4 if route == "descent" else 11), np.sin(6 * x) + x**9
    assert kkt_violation(fr.lasso(X, y, lambda_min_ratio=1e-7, tol=1e-7), X, y) < 1e-7
    for method in fr.lasso, fr.ridge:
        assert_allclose(method(X[:, :3], y, lambdas=[0]).coefs[0], fr.lm(X[:, :3], y).coef, 1e-8)


def test_bridge_meets_lasso_and_ridge():
    X, y, _ = awkward(0, 50, 8, 0.3)
    assert_array_equal(fr.bridge(X, y, power=1).coefs, fr.lasso(X, y).coefs)
    ridge = fr.ridge(X, y, lambdas=[1, 0.1])
    nearly = fr.bridge(X, y, power=2 - 1e-7, lambdas=[1, 0.1])
    assert_allclose(nearly.coefs, ridge.coefs, rtol=1e-5, atol=1e-7)
    assert_allclose(nearly.df, ridge.df, rtol=1e-5)


@pytest.mark.parametrize("method", [fr.lasso, fr.ridge])
def test_a_missed_tolerance_names_its_lambda(rng, method):
    powers = rng.uniform(size=(50, 1)) ** np.arange(1, 27)
    with pytest.warns(fr.ConvergenceWarning, match=r"at λ = 1\.000e-30, 0, by up to"):
        method(powers, rng.normal(size=50), lambdas=[1e-4, 1e-30, 0])


def test_descent_that_runs_out_of_sweeps_warns(monkeypatch):
    monkeypatch.setattr("fastreg.penalised.working_sets._MOST_GRAM_COLUMNS", 2)
    monkeypatch.setattr("fastreg.penalised.warm_starts._MOST_CYCLES", 1)
    X, y, _ = awkward(0, 30, 300, 0.9)
    with pytest.warns(fr.ConvergenceWarning, match="missed its tolerance"):
        fr.lasso(X, y)


@pytest.mark.parametrize("l1_ratio", [1, 0.5, 0])
def test_singular_problems_settle_as_the_penalty_vanishes(rng, l1_ratio):
    low_rank = rng.normal(size=(80, 5)) @ rng.normal(size=(5, 400))
    for X in low_rank + 1e-4 * rng.normal(size=(80, 400)), np.tile(low_rank[:, :50], 10):
        y = X[:, 0] + rng.normal(size=len(X))
        path = fr.elastic_net(X, y, l1_ratio=l1_ratio, lambdas=[1e-6, 0])
        assert kkt_violation(path, X, y, l1_ratio=l1_ratio) < 2e-9
