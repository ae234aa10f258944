"""The tests of a fit's residuals, against plain matrix algebra and their null distributions."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fastreg as fr
from fastreg import diagnostics


def residuals_of(X, y):
    return y - X @ np.linalg.lstsq(X, y)[0]


@pytest.fixture
def weighted(rng):
    """A weighted fit with a factor and unused rows, and its used rows as plain arrays."""
    n = 260
    x, w, g = rng.normal(1e4, 1, n), rng.uniform(0.2, 5, n), rng.integers(0, 6, n)
    data = pd.DataFrame({"x": x, "g": g, "w": w, "t": rng.permutation(n)})
    data["y"] = x + g + rng.standard_normal(n) / np.sqrt(w)
    data.loc[[0, 100], "w"], data.loc[[7, 259], "x"] = 0.0, np.nan
    used = data.dropna().query("w > 0")
    X = np.column_stack([used["x"] - 1e4, used["g"].to_numpy()[:, None] == np.arange(6)])
    fit = fr.lm("y ~ x + factor(g)", data, weights="w")
    return fit, X, used["y"].to_numpy() - 1e4, np.sqrt(used["w"].to_numpy()), used["t"].argsort()


@pytest.mark.parametrize("order_by", [None, "t"])
def test_durbin_watson_uses_weights_and_order(weighted, order_by, monkeypatch):
    monkeypatch.setattr("fastreg.diagnostics.serial._VALUES_PER_PIECE", 64)
    fit, X, y, root, order = weighted
    order = order if order_by else slice(None)
    X, y = (X * root[:, None])[order], (y * root)[order]
    steps, e = np.diff(np.eye(len(y)), axis=0), residuals_of(X, y)
    form, df = residuals_of(X, steps.T @ steps), fit.df_resid
    mean = np.trace(form) / df
    variance = 2 * (np.trace(form @ form) - df * mean**2) / (df * (df + 2))
    result = diagnostics.durbin_watson(fit, order_by=order_by)
    assert result.statistic == pytest.approx((np.diff(e) ** 2).sum() / (e @ e))
    assert result.pvalue == pytest.approx(stats.norm.cdf(result.statistic, mean, variance**0.5))


def test_other_tests_use_weights(weighted):
    fit, X, y, root, _ = weighted
    Z, target = X * root[:, None], y * root
    e = residuals_of(Z, target)
    r2 = 1 - residuals_of(X, e**2).var() / (e**2).var()
    assert diagnostics.breusch_pagan(fit).statistic == pytest.approx(len(y) * r2)
    fitted = y - e / root
    rest = (residuals_of(np.c_[Z, root * fitted**2, root * fitted**3], target) ** 2).sum()
    expected = (e @ e - rest) / 2 / (rest / (fit.df_resid - 2))
    assert diagnostics.reset(fit).statistic == pytest.approx(expected)
    first, second = (residuals_of(Z[half], target[half]) for half in np.split(np.arange(256), 2))
    assert diagnostics.goldfeld_quandt(fit).statistic == pytest.approx(
        second @ second / (first @ first)
    )


def test_breusch_pagan_does_not_depend_on_the_coding(table):
    with_intercept = diagnostics.breusch_pagan(fr.lm("y ~ g + x", table))
    without = diagnostics.breusch_pagan(fr.lm("y ~ 0 + g + x", table))
    assert (without.statistic, without.df) == (pytest.approx(with_intercept.statistic), 3)


def test_exact_durbin_watson_keeps_tiny_tails():
    t = np.arange(80.0)
    fit = fr.lm(t, np.sin(t / 4))
    assert 0 < diagnostics.durbin_watson(fit).pvalue < 1e-40
    assert diagnostics.durbin_watson(fit, alternative="less").pvalue == pytest.approx(1)


def test_order_by_reads_dates_and_refuses_gaps(table, rng):
    hours = rng.permutation(60)
    times = pd.date_range("2021-10-30", periods=60, freq="h", tz="Europe/Berlin")[hours]
    fit = fr.lm("y ~ x", table.assign(time=times))
    expected = diagnostics.durbin_watson(fit, order_by=hours)
    assert diagnostics.durbin_watson(fit, order_by="time") == expected
    with pytest.raises(ValueError, match="order_by is missing in row 2"):
        diagnostics.goldfeld_quandt(fit, order_by=np.where(np.arange(60) == 2, np.nan, hours))
    with pytest.raises(TypeError, match="order_by"):
        fit.check(order_by="g")


def test_a_saturated_model_has_no_reset(table):
    result = diagnostics.reset(fr.lm("y ~ g", table))
    assert np.isnan(result.statistic)
    assert "every curve" in result.note


def test_bad_arguments(table):
    fit = fr.lm("y ~ x", table)
    with pytest.raises(ValueError, match="alternative"):
        diagnostics.durbin_watson(fit, alternative="both")
    with pytest.raises(ValueError, match="point and fraction"):
        diagnostics.goldfeld_quandt(fit, fraction=10)
    with pytest.raises(TypeError, match="needs a fit"):
        diagnostics.reset(table["y"])
    with pytest.raises(TypeError, match=r"Use fit.check\(\)"):
        diagnostics.breusch_pagan(fr.glm("y > 2 ~ x", table, family="binomial"))
    with pytest.raises(ValueError, match="infinite in row 1"):
        diagnostics.shapiro([1, np.inf, 2, 3])


@pytest.mark.parametrize("test", [diagnostics.shapiro, diagnostics.kolmogorov_smirnov])
def test_pvalues_of_large_normal_samples_are_uniform(test, rng):
    pvalues = [test(rng.standard_normal(50_000)).pvalue for _ in range(150)]
    assert stats.kstest(pvalues, "uniform").pvalue > 0.01


def test_shapiro_uses_every_value(rng):
    x = rng.standard_normal(200_000)
    with pytest.warns(UserWarning, match="5000"):
        expected = stats.shapiro(x).statistic
    result = diagnostics.shapiro(x)
    assert 1 - result.statistic == pytest.approx(1 - expected, rel=1e-3)
    assert "simulated" in result.note
    assert diagnostics.shapiro(rng.standard_t(60, len(x))).pvalue < 1e-4
    x[5] = 12
    assert diagnostics.shapiro(x).pvalue < 1e-6


@pytest.mark.parametrize("name", ["shapiro", "kolmogorov_smirnov", "jarque_bera"])
def test_normality_ignores_units_and_gaps(name, rng):
    test, x = getattr(diagnostics, name), rng.integers(0, 1000, 80) ** 2.0
    for other in x + 1e15, x * 1e-200, x * 1e200, np.r_[x, np.nan], pd.Series(x):
        assert test(other).pvalue == pytest.approx(test(x).pvalue)
    assert "the same" in test(np.full(9, 0.1)).note
    assert np.isnan(test([1.0, 2.0]).pvalue)
