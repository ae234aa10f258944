"""Separation is reported exactly when no finite estimate exists, and all else converges."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from scipy.special import expit, logit

import fastreg as fr


def is_separated(design, y, highest):
    """Look for a direction that harms no row and helps some, by linear programming."""
    signs = np.where(y <= 0, -1.0, 1.0 * (y >= highest))
    free, fixed = (design * signs[:, None])[signs != 0], design[signs == 0]
    found = linprog(
        -free.sum(axis=0), -free, np.zeros(len(free)), fixed, np.zeros(len(fixed)), (-1, 1)
    )
    return -found.fun > 1e-6


def newton_step(X, y, fit):
    """Return what is left to do, in standard errors, without fastreg's own passes."""
    design = np.column_stack([np.ones(len(y)), X - X.mean(axis=0)])
    eta = fit.coef[0] + X @ fit.coef[1:]
    mean = np.exp(eta) if fit.family == "poisson" else expit(eta)
    weights = mean if fit.family == "poisson" else mean * expit(-eta)
    covariance = np.linalg.inv(design.T @ (design * weights[:, None]))
    assert_allclose(fit.stderr[1:], np.sqrt(covariance.diagonal()[1:]), 1e-6)
    return abs(covariance @ (design.T @ (y - mean)) / np.sqrt(covariance.diagonal())).max()


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from(["logit", "probit", "cloglog", "log"]))
def test_separation_agrees_with_linear_programming(seed, link):
    rng = np.random.default_rng(seed)
    n = rng.choice([8, 20, 60])
    X = np.column_stack([rng.normal(size=n), rng.random(n) < 0.15, rng.integers(0, 4, n)])
    eta = X @ rng.normal(size=3) - 0.5
    y = rng.poisson(np.exp(eta)) if link == "log" else rng.random(n) < expit(2 * eta)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fr.FitWarning)
        family = "poisson" if link == "log" else "binomial"
        fit = fr.glm((X + 100) * 10.0 ** rng.integers(-6, 7, 3), y, family=family, link=link)
    expected = is_separated(np.c_[np.ones(n), X], y, np.inf if link == "log" else 1)
    assert (bool(fit.separated), fit.converged) == (expected, not expected)


def test_complete_separation_names_only_its_cause(table):
    with pytest.warns(fr.SeparationWarning, match="separated by x:"):
        fit = fr.glm("up ~ z + x + g", table.assign(up=table["x"] > 0), family="binomial")
    assert fit.separated == ("x",)
    assert "separated by x" in str(fit.summary())


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("rare", [0, 2], ids=["baseline", "other"])
def test_three_rows_among_two_million(rng, family, rare):
    n = 2_000_000
    x, level = rng.normal(size=n), rng.integers(2, size=n, dtype=np.int8) + (rare == 0)
    y = (rng.random(n) < expit(x)).astype(np.int8)
    level[[5, n // 3, n - 2]], y[[5, n // 3, n - 2]] = rare, 0
    data = {"y": y, "x": x, "level": level}
    with pytest.warns(fr.SeparationWarning, match=r"by factor\(level\) \("):
        assert not fr.glm("y ~ x + factor(level)", data, family=family).converged
    y[5] = 1
    fit = fr.glm("y ~ x + factor(level)", data, family=family)
    assert abs((y - fit.fitted)[level == rare].sum()) < 1e-8


@pytest.mark.parametrize("outlier", [1e3, 1e6, 1e9])
def test_outlier_on_the_right_side_is_no_separation(rng, outlier):
    x = rng.normal(size=200)
    y = rng.random(200) < expit(x)
    fit = fr.glm(np.append(x, outlier), np.append(y, True), family="binomial")
    assert_allclose(fit.coef, fr.glm(x, y, family="binomial").coef, 1e-8)


def test_narrow_overlap_is_no_separation():
    x, y = np.array([-3, -2, -1, 1e-5, -1e-5, 1, 2, 3]), np.array([0, 0, 0, 0, 1, 1, 1, 1])
    assert newton_step(x[:, None], y, fr.glm(x, y, family="binomial")) < 1e-8


def test_small_group_far_from_a_rare_event(rng):
    """Newton's first step for the group is hundreds of logits."""
    y, group = rng.random(300_000) < 1e-4, np.arange(300_000) < 4
    y[:4] = True, True, True, False
    fit = fr.glm(group, y, family="binomial")
    assert_allclose(np.cumsum(fit.coef), logit([y[4:].mean(), 0.75]), 1e-9)


@pytest.mark.parametrize("arrangement", ["shuffled", "by response", "by column", "rare"])
@pytest.mark.parametrize(("family", "width"), [("binomial", 40), ("poisson", 5)])
def test_many_rows_whatever_a_sample_suggests(rng, arrangement, family, width):
    X = rng.normal(size=(2_400_000 // (width + 3), width))
    eta = X[:, :3] @ [0.6, -0.4, 0.2] - 7 * (arrangement == "rare")
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.random(len(X)) < expit(eta)
    if key := {"by response": [y], "by column": [X[:, 0]]}.get(arrangement):
        X, y = X[order := np.lexsort(key)], y[order]
    fit = fr.glm(X, y, family=family)
    assert newton_step(X, y, fit) < 1e-7
    assert np.array_equal(fit.coef, fr.glm(X, y, family=family, threads=1).coef)


def test_many_rows_with_an_alias_and_another_link(rng):
    X = rng.normal(size=(200_000, 4))
    y = X[:, 0] - X[:, 1] > rng.normal(size=len(X))
    plain = fr.glm(X, y, family="binomial", link="probit")
    with pytest.warns(fr.RankWarning, match="x4"):
        fit = fr.glm(np.c_[X, X[:, 0] - 2 * X[:, 2]], y, family="binomial", link="probit")
    assert_allclose([fit.coef[:5], fit.stderr[:5]], [plain.coef, plain.stderr], 1e-7, 1e-10)
    scores = fit.working_weights * fit.working_residuals @ X
    assert abs(scores * fit.stderr[1:5]).max() < 1e-6


def test_raw_powers_give_the_fit_of_orthogonal_ones(rng):
    data = {"x": rng.uniform(100, 110, 400)}
    data["y"] = rng.poisson(np.exp(np.sin(data["x"] / 2)))
    raw, tidy = (fr.glm(f"y ~ poly(x, 5, raw={r})", data, family="poisson") for r in (True, False))
    assert_allclose([raw.deviance, raw.statistic[-1]], [tidy.deviance, tidy.statistic[-1]], 1e-6)


@pytest.mark.parametrize("link", ["inverse", "log", "identity"])
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_units_of_the_response_and_weights_do_not_matter(arrays, rng, link, unit):
    X, y = arrays[0], rng.gamma(8, np.exp(arrays[0][:, 0] / 5))
    plain = fr.glm(X, y, family="gamma", link=link)
    scaled = fr.glm(X, y * unit, family="gamma", link=link, weights=np.full(60, unit))
    assert_allclose(scaled.statistic[1:], plain.statistic[1:], 1e-7)


def test_gaussian_family_is_least_squares(table):
    fit, linear = fr.glm("y ~ x + g", table, weights="w"), fr.lm("y ~ x + g", table, weights="w")
    for member in "coef", "stderr", "pvalue", "aic", "bic", "deviance", "fitted":
        assert_allclose(getattr(fit, member), getattr(linear, member), 1e-9, err_msg=member)


@pytest.mark.parametrize("n_rows", [12, 30, 400])
def test_gamma_responses_over_many_orders_of_magnitude(n_rows):
    for seed in range(15):
        rng = np.random.default_rng(seed)
        X = rng.standard_t(3, (n_rows, 3))
        y = rng.gamma(0.05, np.exp(X[:, 0] / 3))
        fit = fr.glm(X, y, family="gamma", link="log")
        errors = y / fit.fitted - 1
        assert fit.converged
        assert_allclose([errors.mean(), *(errors @ X / n_rows)], 0, atol=1e-6)


def test_boundary_and_too_few_iterations_warn():
    x = np.arange(8.0)
    with pytest.warns(fr.ConvergenceWarning, match="on the boundary"):
        fit = fr.glm(x, [0, 0, 0, 1, 3, 4, 8, 9], family="poisson", link="identity")
    assert fit.on_boundary
    assert not fit.converged
    assert_allclose(fit.coef, [0, 25 / 28], atol=1e-9)
    with pytest.warns(fr.ConvergenceWarning, match="x0 still moved"):
        assert not fr.glm(x, [0, 0, 1, 0, 1, 0, 1, 1], family="binomial", max_iter=1).converged


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_response_that_never_occurs(family):
    with pytest.warns(fr.SeparationWarning, match="by Intercept"):
        assert not fr.glm(np.arange(5.0), np.zeros(5), family=family).converged
