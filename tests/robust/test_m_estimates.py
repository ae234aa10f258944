"""rlm, against MASS, robustbase and its own equations."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from reference.stored import assert_matches_r, r_cases, r_table

METHODS = "huber", "bisquare", "mm"


def sample(n=400, p=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, 1 + X.sum(axis=1) + rng.standard_t(2, n)


@pytest.mark.parametrize("case", r_cases("robust", "m_estimates"))
def test_against_mass(case):
    table = r_table(case["package"], case["table"])
    fit = fr.rlm(case["formula"], table, method=case["method"], weights=case.get("weights"))
    for name in "coef", "sigma", "stderr":
        assert_matches_r(getattr(fit, name), case[name], 2e-6, name)
    assert_allclose(fit.robust_weights[:25], case["robust_weights"], atol=1e-6)


@pytest.mark.parametrize("case", r_cases("robust", "mm"))
def test_mm_against_robustbase(case):
    fit = fr.rlm(case["formula"], r_table(case["package"], case["table"]), method="mm")
    assert_matches_r(fit.coef, case["coef"], 1e-5)
    assert_matches_r(fit.sigma, case["sigma"], 1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n", [60, 30_000])
def test_the_score_vanishes_in_any_units(method, n):
    X, y = sample(n)
    fit = fr.rlm(X, y, method=method)
    assert abs(np.c_[np.ones(n), X].T @ (fit.robust_weights * fit.residuals)).max() < 1e-6 * n**0.5
    for unit in 1e-30, 1e30:
        other = fr.rlm((X + 1e4) * [1e-9, 1, 1e9], unit * (y + 1e3), method=method)
        assert_allclose(other.coef[1:] * [1e-9, 1, 1e9] / unit, fit.coef[1:], rtol=1e-6)
        assert_allclose(other.stderr[2] / unit, fit.stderr[2], rtol=1e-6)


@pytest.mark.parametrize("n", [300, 20_000])
@pytest.mark.parametrize("size", [100, 1e9])
def test_mm_withstands_a_third_of_the_rows_at_high_leverage(n, size):
    X, y = sample(n)
    X[: n // 3, 0], y[: n // 3] = X[: n // 3, 0] + 10, -size
    fit = fr.rlm(X, y, method="mm")
    assert_allclose(fit.coef, 1, atol=0.3)
    assert not fit.robust_weights[: n // 3].any()
    assert_array_equal(fit.coef, fr.rlm(X, y, method="mm", threads=1).coef)
    assert_allclose(fit.coef, fr.rlm(X, y, method="mm", seed=5).coef, rtol=1e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n", [200, 9000])
def test_rare_levels_get_their_coefficients(method, n):
    X, y = sample(n, 1)
    g = np.r_[np.repeat(np.arange(1, 9), [1, 1, 2, 3, 3, 3, 5, 5]), np.zeros(n - 23, int)]
    y = np.where(g, 1 + X[:, 0] + 50 * g + np.sin(np.arange(n)) / 5, y)
    fit = fr.rlm("y ~ x + factor(g)", {"y": y, "x": X[:, 0], "g": g}, method=method)
    assert_allclose(fit.coef[2:], 50 * np.arange(1, 9), atol=1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n", [20, 8000])
def test_most_rows_on_a_line(method, n):
    x = np.arange(n) / n
    is_off = np.arange(n) % 7 == 4
    with pytest.warns(fr.FitWarning, match="errors are undefined"):
        fit = fr.rlm(x, 1 + 2 * x + 30 * is_off, method=method)
    assert_allclose(fit.coef, [1, 2])
    assert fit.sigma == 0
    assert np.isnan([fit.stderr, fit.robust().stderr]).all()
    assert_array_equal(fit.robust_weights, ~is_off)


@pytest.mark.parametrize("method", METHODS)
def test_gaps_zero_weights_offsets_and_aliases(method):
    X, y = sample()
    table = pd.DataFrame(X, columns=[*"abc"]).assign(y=y, w=1.0)
    clean = fr.rlm("I(y - c) ~ a + b", table[20:], method=method)
    table.loc[:9, "a"], table.loc[10:19, "w"] = np.nan, 0.0
    with pytest.warns(fr.RankWarning):
        fit = fr.rlm("y ~ a + b + I(a - b) + offset(c)", table, weights="w", method=method)
    assert_allclose([fit.coef[:3], fit.stderr[:3]], [clean.coef, clean.stderr], rtol=1e-6)
    assert np.isnan([fit.coef[3], *fit.robust_weights[:20]]).all()


@pytest.mark.parametrize("method", ["huber", "bisquare"])
def test_clustered_errors_are_the_sandwich(method):
    X, y = sample()
    w, g, Z = 1 + np.arange(400) % 3, np.arange(400) // 10, np.c_[np.ones(400), X]
    fit = fr.rlm(X, y, weights=w, method=method)
    u = np.sqrt(w) * fit.residuals / fit.sigma / (1.345 if method == "huber" else 4.685)
    slopes = (abs(u) < 1) * (1 if method == "huber" else (1 - u**2) * (1 - 5 * u**2))
    bread = np.linalg.inv(Z.T @ (Z * (w * slopes)[:, None]))
    sums = (Z * (w * fit.robust_weights * fit.residuals)[:, None]).reshape(40, 10, 4).sum(axis=1)
    expected = bread @ sums.T @ sums @ bread * 40 / 39 * 399 / 396
    assert_allclose((clustered := fit.robust(cluster=g)).cov, expected, rtol=1e-8)
    assert_allclose(clustered.wald("x0").statistic, clustered.statistic[1] ** 2)
    assert_allclose(clustered.marginal_effects().stderr, clustered.stderr[1:])
    with pytest.raises(ValueError, match="kind must be"):
        fit.robust("HC3")


def test_too_few_steps_warn():
    with pytest.warns(fr.ConvergenceWarning, match="max_iter"):
        assert not fr.rlm(*sample(), max_iter=1).converged


def test_it_works_with_the_rest():
    cars = r_table("datasets", "mtcars")
    fit = fr.rlm("mpg ~ wt", cars, method="bisquare")
    larger = fit.update(". ~ . + hp")
    assert_allclose(larger.coef, fr.rlm("mpg ~ wt + hp", cars, method="bisquare").coef)
    assert "Scale" in str(fr.table([fit, larger]))
    assert fr.compare({"one": fit, "two": larger}).best == "two"
    assert "Bisquare" in str(pickle.loads(pickle.dumps(fit)).summary())
    assert_allclose(fit.predict_interval({"wt": [0]}).iloc[0, 1:], fit.conf_int()[0])
    for call in (fr.step, lambda own: fr.anova(own, larger)):
        with pytest.raises(TypeError):
            call(fit)
    with pytest.raises(ValueError, match="method must be"):
        fr.rlm("mpg ~ wt", cars, method="MM")
    with pytest.raises(TypeError, match="rlm"):
        fr.rlm("mpg ~ wt", lambda: iter([cars]))


@pytest.mark.parametrize("code", [20, 999_999, 1e20])
def test_mm_gets_no_information_from_rejected_rows(code):
    X, y = sample()
    clean = fr.rlm(X[8:], y[8:], method="mm")
    X[:8, 0] = code
    fit = fr.rlm(X, y, method="mm")
    assert_allclose(fit.coef, clean.coef, atol=0.02)
    assert_allclose(fit.stderr, clean.stderr, rtol=0.1)
    assert_allclose(fit.robust().stderr, clean.robust().stderr, rtol=0.1)
    assert_allclose(fit.wald("x0").statistic, fit.statistic[1] ** 2)
    assert_allclose(fit.predict(X[8:]), fit.coef[0] + X[8:] @ fit.coef[1:], atol=1e-10)


def test_a_level_that_is_rejected_whole_has_no_error():
    X, y = sample(200, 1)
    X, y[-1] = np.c_[X, np.arange(200) >= 198], 1000
    with pytest.warns(fr.FitWarning, match="determines x1 was rejected"):
        assert_array_equal(np.isnan(fr.rlm(X, y, method="bisquare").stderr), [0, 0, 1])


@pytest.mark.filterwarnings("ignore:Over half")
def test_a_scale_that_creeps_to_zero_gets_there():
    assert fr.rlm([1, 2, 3], [1, 5, 2]).sigma == 0
    rng = np.random.default_rng(0)
    for _ in range(15):
        assert fr.rlm(rng.normal(size=1000), np.maximum(rng.normal(size=1000) - 0.5, 0)).converged


def test_no_columns():
    assert fr.rlm("y ~ 0", {"y": sample(4000)[1]}, method="mm").sigma > 0


@pytest.mark.parametrize("n_rows", [200_000, 200_001])
@pytest.mark.parametrize("pattern", ["plain", "ties", "periodic"])
def test_the_scale_of_many_rows_is_their_exact_median(rng, n_rows, pattern):
    x, y = rng.normal(size=(2, n_rows))
    if pattern == "ties":
        x, y = x > 0, y.round()
    elif pattern == "periodic":  # the sample sees only these
        y[:: n_rows // 2**13 | 1] *= 100
    fit = fr.rlm(x, y)
    assert fit.sigma == pytest.approx(np.median(abs(fit.residuals)) / 0.6745, rel=1e-9)
