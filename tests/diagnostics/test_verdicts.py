"""Sound models that look odd pass check(), and faults that hide do not."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import fastreg as fr
from fastreg.diagnostics.fit_view import fit_view
from fastreg.diagnostics.serial import LAGS, lagged_residuals


def test_counted_outcomes_get_the_verdicts_of_their_rows(rng):
    rows = pd.DataFrame({"a": rng.integers(0, 4, 3000), "b": rng.integers(0, 3, 3000)})
    rows["y"] = rng.random(3000) < 1 / (1 + np.exp(1 - rows.a / 2))
    counted = fr.glm(
        "y ~ a + b", rows.value_counts().reset_index(), family="binomial", weights="count"
    )
    found, expected = (
        counted.check().table,
        fr.glm("y ~ a + b", rows, family="binomial").check().table,
    )
    assert found.ok.equals(expected.ok)
    same = ["link", "outliers", "influence", "leverage"]
    assert_allclose(found.effect[same], expected.effect[same], rtol=1e-6)


def test_groups_that_are_all_or_nothing_are_overdispersed(rng):
    table = {"x": rng.normal(size=60), "k": 20 * rng.integers(0, 2, 60)}
    assert "dispersion" in fr.glm("cbind(k, 20 - k) ~ x", table, family="binomial").check().failed


def chunked(table):
    return lambda: (table[start : start + 7000] for start in range(0, len(table), 7000))


@pytest.mark.parametrize("hold", [pd.DataFrame, chunked])
@pytest.mark.parametrize("n", [600, 30_000])
def test_clusters_excuse_only_the_dependence_within_them(hold, n, rng):
    row, x = np.arange(n), rng.normal(size=n)
    table = pd.DataFrame({"x": x, "season": row % 4, "pair": row // 2, "era": row // 50})
    table["drift"] = x + lfilter([1], [1, -0.7], rng.normal(size=n))
    table["shared"] = x + 3 * rng.normal(size=n)[row // 2] + rng.normal(size=n)
    for response, cluster, is_excused in [
        ("drift", "season", False),
        ("drift", "pair", False),
        ("drift", "era", True),
        ("shared", "pair", True),
        ("shared", "season", False),
    ]:
        fit = fr.lm(f"{response} ~ x", hold(table)).robust("HC1", cluster=cluster)
        for kept in fit, pickle.loads(pickle.dumps(fit)).with_data(hold(table)):
            assert ("independence" not in kept.check().failed) == is_excused


@pytest.mark.parametrize("n", [300, 100_000])
def test_autocorrelation_is_seen_beside_a_lagged_response(n, rng):
    for roots, fails in ([1, -0.3, -0.5], True), ([1, -0.8], False):
        y = lfilter([1], roots, rng.normal(size=n))
        assert ("independence" in fr.lm(y[:-1], y[1:]).check().failed) == fails


def test_breusch_godfrey_is_its_auxiliary_regression(table):
    fit = fr.lm("y ~ x + g", table, weights="w")
    roots, X = np.sqrt(table.w.to_numpy()), pd.get_dummies(table[["x", "g"]]).to_numpy(float)
    errors = pd.Series(fit.residuals * roots)
    columns = np.c_[X * roots[:, None], errors.shift(range(1, LAGS + 1)).fillna(0)]
    expected = fr.lm(columns, errors, intercept=False).r2
    assert lagged_residuals(fit_view(fit, "this"), None)[0] == pytest.approx(expected)


def losses(rng, n, severity):
    age = rng.uniform(18, 80, n)
    claims = rng.poisson(0.1 * np.exp(-age / 100))
    return age, np.bincount(np.repeat(np.arange(n), claims), severity(claims.sum()), n)


@pytest.mark.parametrize("name", ["exponential", "lognormal", "pareto"])
def test_losses_have_a_long_tail_and_no_outliers(name, rng):
    def severity(count):
        shape = {"exponential": (1,), "lognormal": (0, 1.2), "pareto": (3,)}[name]
        return 2000 * getattr(rng, name)(*shape, count)

    fits = (fr.glm(*losses(rng, 20_000, severity), family="quasipoisson") for _ in range(20))
    assert sum("outliers" in fit.check().failed for fit in fits) <= 2
    age, loss = losses(rng, 20_000, severity)
    loss[7] = 100 * loss.max()
    assert "outliers" in fr.glm(age, loss, family="quasipoisson").check().failed


@pytest.mark.parametrize(("n", "shape"), [(6, 2), (12, 0.5), (40, 1), (40, 20), (3000, 0.3)])
def test_sound_gamma_fits_have_no_outliers(n, shape, rng):
    reports = [
        fr.glm(
            x := rng.normal(size=n), rng.gamma(shape, np.exp(x / 2)), family="gamma", link="log"
        ).check()
        for _ in range(60)
    ]
    assert sum("outliers" in report.failed for report in reports) <= 3
    assert not any("inf" in report.table.evidence["outliers"] for report in reports)


@pytest.mark.parametrize("family", ["gamma", "quasipoisson"])
@pytest.mark.parametrize("n", [40, 5000])
def test_a_misplaced_decimal_point_is_found(family, n, rng):
    y = rng.gamma(10, 3 * np.exp((x := rng.uniform(-1, 1, n)) / 2)).round() + 1
    y[7] *= 10
    assert "outliers" in fr.glm(x, y, family=family, link="log").check().failed


@pytest.mark.parametrize(
    "right",
    ["a * b", "a + I(a^2) + b", "I(a^2) + a", "a + b + I(a * b)", "a * g", "a + log(a) + b"],
)
def test_a_product_of_its_own_margins_is_no_collinearity(right, table):
    table = table.assign(a=table.x + 50, b=table.z + 50, twin=table.x + table.w / 50)
    assert "collinearity" not in fr.lm(f"y ~ {right}", table).check().failed
    assert "collinearity" in fr.lm(f"y ~ {right} + twin", table).check().failed
