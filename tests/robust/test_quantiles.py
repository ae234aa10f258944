"""rq, against quantreg and a linear programme."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse

import fastreg as fr
from reference.stored import assert_matches_r, r_cases, r_table


def least_loss(Z, y, tau, w):
    """The dual: the most that y·a can be, with Zᵀa = 0 and each a within w (τ − 1, τ)."""
    found = optimize.linprog(
        -y,
        A_eq=sparse.csr_array(Z.T),
        b_eq=np.zeros(Z.shape[1]),
        bounds=np.outer(w, [tau - 1, tau]),
    )
    return -found.fun


def sample(n=600, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.random(n), rng.normal(size=n)
    return pd.DataFrame({"x": x, "z": z, "y": 1 + x + z + (1 + 3 * x) * rng.normal(size=n)})


@pytest.mark.parametrize("case", r_cases("robust", "quantiles"))
def test_against_quantreg(case):
    table = r_table(case["package"], case["table"])
    fit = fr.rq(case["formula"], table, tau=case["tau"], weights=case.get("weights"))
    assert_matches_r(fit.coef, case["coef"])
    assert_matches_r(fit.loss, case["loss"])
    assert_matches_r(fit.stderr, case["stderr"], 1e-4)


@pytest.mark.filterwarnings("ignore::fastreg.RankWarning")
@given(
    n=st.sampled_from([3, 12, 150, 2000, 7000]),
    tau=st.sampled_from([1e-4, 0.02, 0.25, 0.5, 0.9]),
    traits=st.sets(
        st.sampled_from(["ties", "coarse", "sorted", "weights", "levels", "zeros", "heavy"])
    ),
    intercept=st.booleans(),
    seed=st.integers(0, 99),
)
@settings(max_examples=60)
def test_the_loss_is_the_least(n, tau, traits, intercept, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_cauchy((n, 2)) if "heavy" in traits else rng.normal(size=(n, 2))
    X = X.round() if "coarse" in traits else X
    y = X[:, 0] + rng.standard_t(2, n)
    y = (y.round() if "ties" in traits else y) * (rng.random(n) < (0.3 if "zeros" in traits else 1))
    g = np.minimum(rng.zipf(1.8, n), 25) if "levels" in traits else np.arange(n) % 2
    w = rng.integers(0, 3, n) * rng.lognormal(size=n) if "weights" in traits else np.ones(n)
    w[:2], g[:2] = 1.0, [1, 2]
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "g": g, "y": y, "w": w})
    table = table.sort_values("y") if "sorted" in traits else table
    weights = "w" if "weights" in traits else None
    fit = fr.rq(f"y ~ {intercept:d} + a + b + factor(g)", table, tau=tau, weights=weights)
    y, w, e = table.y.to_numpy(), table.w.to_numpy(), fit.residuals
    expected = least_loss(fit.model_matrix().to_numpy(), y, tau, w)
    assert_allclose([fit.loss, w * e @ (tau - (e < 0))], expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("n", [50, 40_000])
def test_any_units_and_any_order(n):
    table = sample(n)
    fit = fr.rq("y ~ x + z", table, tau=0.3)
    for unit in 1e-40, 1e40:
        other = fr.rq(f"I({unit} * (y + 100)) ~ I(1e9 * x) + I(z + 1e5)", table[::-1], tau=0.3)
        assert_allclose(other.coef[1:] * [1e9, 1] / unit, fit.coef[1:], rtol=1e-8)
        assert_allclose(other.stderr[1:] * [1e9, 1] / unit, fit.stderr[1:], rtol=1e-6)


def test_a_wild_response_moves_nothing():
    table = sample(9000)
    fits = [
        fr.rq("y ~ x + z", table.assign(y=table.y.where(table.index > 4, v))) for v in (50, 1e18)
    ]
    assert_allclose(fits[0].coef, fits[1].coef, rtol=1e-9)
    assert_allclose(fits[0].stderr, fits[1].stderr, rtol=1e-7)


@pytest.mark.parametrize("n", [10, 20_000])
def test_of_many_optima_the_lowest_is_taken(n):
    y, g = np.random.default_rng(0).permutation(2 * n) * 1.0, np.arange(2 * n) % 2
    medians = [np.quantile(y[g == k], 0.5, method="inverted_cdf") for k in (0, 1)]
    assert_allclose(fr.rq(g, y).predict(np.array([[0], [1]])), medians)


def test_several_are_each_alone():
    table, taus = sample(8000), [0.9, 0.1, 0.5]
    fits = fr.rq("y ~ x + z", table, tau=taus)
    for k, tau in enumerate(taus):
        alone = fr.rq("y ~ x + z", table, tau=tau)
        for name in "coef", "stderr", "loss", "pvalue", "fitted", "residuals":
            assert_allclose(getattr(fits, name)[..., k], getattr(alone, name), atol=1e-10)
        assert_allclose(fits.tidy().loc[tau], alone.tidy())
        assert_allclose(fits.robust().stderr[:, k], alone.robust().stderr)
        assert fits[tau] is fits[k]
    assert_allclose(fits.update(". ~ . - z").coef, fr.rq("y ~ x", table, tau=taus).coef)
    assert fr.table(fits).to_frame().shape[1] == 3
    line = fits.plot("x").axes[0].lines[0]
    assert_array_equal(line.get_xydata(), np.c_[taus, fits.coef[1]][[1, 2, 0]])
    with pytest.raises(KeyError, match="no quantile"):
        fits[0.3]
    with pytest.raises(TypeError, match="Choose one quantile"):
        fr.cross_validate(fits)


def test_errors_cover_with_clusters():
    rng, covered = np.random.default_rng(0), []
    g = np.arange(1000) // 10
    for _ in range(100):
        x, e = rng.normal(size=(2, 100))[:, g] + rng.normal(size=(2, 1000)) / 2
        fit = fr.rq(x, e, tau=0.7)
        covered.append([own.pvalue[1] > 0.05 for own in (fit, fit.robust(cluster=g))])
    plain, clustered = np.mean(covered, axis=0)
    assert plain < 0.75 < 0.88 < clustered


def test_ties_leave_no_density():
    fit = fr.rq(np.arange(3000) % 2, np.arange(3000) // 2 % 3)
    with pytest.warns(fr.FitWarning, match="errors of Intercept, x0 are undefined"):
        assert np.isnan(fit.stderr).all()
    assert "undefined" in str(fit.summary())


@pytest.mark.parametrize("tau", [0.5, [0.2, 0.5]])
def test_errors_outlast_the_rows(tau):
    table = sample()
    X, y = table[["x", "z"]].to_numpy(copy=True), table.y.to_numpy(copy=True)
    expected, late = fr.rq(X, y, tau=tau).stderr, fr.rq(X, y, tau=tau)
    assert_allclose(pickle.loads(pickle.dumps(fr.rq(X, y, tau=tau))).stderr, expected)
    y[0] += 1
    with pytest.raises(ValueError, match="has changed"):
        _ = late.stderr
    assert_allclose(pickle.loads(pickle.dumps(late)).with_data(X, table.y).stderr, expected)


def test_validation_scores_the_check_loss():
    table = sample()
    fit = fr.rq("y ~ x + z", table, tau=0.9)
    for cv in 4, "loo":
        found = fr.cross_validate(fit, cv=cv)
        e = table.y - found.predictions
        assert_allclose(found.pooled["check_loss"], (e * (0.9 - (e < 0))).mean())
    assert fr.compare({"mean": fr.lm("y ~ x + z", table), "upper": fit}).best == "upper"
    with pytest.raises(ValueError, match="different quantiles"):
        fr.compare({"median": fr.rq("y ~ x", table), "upper": fit})


@pytest.mark.parametrize("tau", [0, 1, 50, np.nan, "0.5", [], [0.5, 0.5], [[0.5]], True, None])
def test_a_wrong_tau(tau):
    with pytest.raises(ValueError, match="tau "):
        fr.rq("y ~ x", sample(), tau=tau)
