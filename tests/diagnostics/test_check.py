"""check() passes sound data at every size, and names each planted fault."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.special import expit

import fastreg as fr


def plant(fault, n, rng):
    """Return a fit to y = x0 + x1 + x2 + noise, with this check's assumption broken."""
    X, noise = rng.standard_normal((3, n)).T, rng.standard_normal(n)
    if fault == "linearity":
        noise += 1.5 * X[:, 1] ** 2
    elif fault == "normality":
        noise = np.exp(noise)
    elif fault == "independence":
        noise = lfilter([1], [1, -0.8], noise)
    elif fault == "equal variance":
        X[:, 0] = X[:, 0] > 0.5
        noise *= 1 + 5 * X[:, 0]
    elif fault == "outliers":
        noise[17] = 10
    elif fault == "influence":
        X[17, 0], noise[17] = np.sqrt(n), -12
    elif fault == "leverage":
        X[17, 0] = 5 * np.sqrt(n)
    elif fault == "collinearity":
        X[:, 2] = X[:, 0] + X[:, 2] / 10
    return fr.lm(X, X.sum(axis=1) + noise)


FAULTS = [
    "linearity", "normality", "independence", "equal variance", "outliers", "influence",
    "leverage", "collinearity",
]  # fmt: skip


@pytest.mark.parametrize(("n", "repeats"), [(50, 300), (5000, 60), (2_000_000, 10)])
def test_sound_data_passes_nine_times_in_ten(n, repeats, rng):
    assert np.mean([plant(None, n, rng).check().ok for _ in range(repeats)]) >= 0.9


@pytest.mark.parametrize(("n", "repeats"), [(50, 30), (5000, 3), (2_000_000, 1)])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_planted_fault_is_named(fault, n, repeats, rng):
    assert np.mean([fault in plant(fault, n, rng).check().failed for _ in range(repeats)]) >= 0.85


def test_trifles_are_detected_but_pass(rng):
    n = 2_000_000
    x, noise = rng.standard_normal(n), lfilter([1], [1, -0.02], rng.standard_t(50, n))
    table = fr.lm(x, x + 0.01 * x**2 + noise * (1 + 0.01 * x)).check().table
    assert table["ok"].all()
    assert (
        table["pvalue"][["linearity", "normality", "independence", "equal variance"]] < 1e-6
    ).all()


def test_streamed_evidence_agrees_with_the_tests(rng):
    n = 120_000
    X, weights = rng.standard_normal((n, 2)), rng.uniform(0.5, 2, n)
    weights[20_000:70_000] = 0  # whole blocks
    fit = fr.lm(X, X[:, 0] + rng.standard_normal(n), weights=weights)
    table, measures = fit.check().table, fit.influence()
    statistic = fr.diagnostics.durbin_watson(fit).statistic
    assert table["effect"]["independence"] == pytest.approx(1 - statistic / 2, rel=1e-9)
    assert table["pvalue"]["normality"] == pytest.approx(fr.diagnostics.jarque_bera(fit).pvalue)
    assert table["effect"]["outliers"] == np.nanmax(abs(measures.rstudent))
    n_flagged = np.count_nonzero(measures.cooks_distance > 4 / fit.nobs)
    assert table["evidence"]["influence"].startswith(f"{n_flagged:,} rows")
    assert f"Worst rows: {np.nanargmax(measures.cooks_distance)} " in table["evidence"]["influence"]


def test_mahalanobis_count(rng):
    X = rng.standard_t(5, (900, 3))
    count = np.count_nonzero(fr.diagnostics.mahalanobis(X).pvalue < 0.01)
    assert f"{count} rows with Mahalanobis" in str(fr.lm(X, rng.random(900)).check())


def test_remedies_name_the_column_and_cure_the_fault(rng):
    x, z, noise = rng.standard_normal((3, 600))
    data = {"x": x + 9, "z": z, "twin": z + x / 99, "y": x**2 + z + noise, "e": np.exp(z + noise)}
    assert "I(x^2)" in fr.lm("y ~ z + x", data).check().table["remedy"]["linearity"]
    assert fr.lm("y ~ z + x + I(x^2)", data).check().ok
    assert fr.lm("y ~ z + poly(x, 2)", data).check().ok
    assert "Drop " in fr.lm("y ~ z + twin", data).check().table["remedy"]["collinearity"]
    skewed = fr.lm("e ~ z", data)
    assert "log(e)" in skewed.check().table["remedy"]["equal variance"]
    assert "equal variance" not in skewed.robust().check().failed
    assert fr.lm("log(e) ~ z", data).check().ok


def test_remedies_can_be_pasted_into_a_formula(rng):
    x, z, noise = rng.standard_normal((3, 600))
    data = pd.DataFrame({"a b": x, "z": z, "y": x**2 + noise, "login time": np.exp(x + noise)})
    for fit in fr.lm("y ~ `a b`", data), fr.lm(data[["a b"]], data["y"]):
        assert "I(`a b`^2)" in fit.check().table["remedy"]["linearity"]
    assert "log(`login time`)" in str(
        fr.lm("`login time` ~ `a b`", data).check().table["remedy"].sum()
    )
    remedy = fr.lm("I((`a b` * z)^2) ~ `a b`:z", data).check().table["remedy"]["linearity"]
    assert remedy.startswith("Add interactions or squared terms")


def test_long_tails_alone_seldom_fail(rng):
    def skewed():
        X = rng.lognormal(size=(50, 3))
        return fr.lm(X, X.sum(axis=1) + rng.standard_normal(50))

    def counts():
        X = rng.standard_normal((50, 3))
        return fr.glm(X, rng.poisson(np.exp(1 + X.sum(axis=1))), family="poisson")

    assert np.mean([skewed().check().ok for _ in range(300)]) >= 0.9
    assert np.mean([counts().check().ok for _ in range(100)]) >= 0.9


def test_a_miscoded_predictor_of_counts_is_named(rng):
    x = rng.standard_normal(50)
    y = rng.poisson(np.exp(1 + x / 2))
    x[17] = 99
    assert "leverage" in fr.glm(x, y, family="poisson").check().failed


def test_order_by_reveals_hidden_dependence(rng):
    time = rng.permutation(400)
    fit = fr.lm(rng.random(400), lfilter([1], [1, -0.7], rng.standard_normal(400))[time])
    assert "independence" not in fit.check().failed
    assert "independence" in fit.check(order_by=time).failed


@pytest.mark.filterwarnings("ignore::fastreg.FitWarning")
@pytest.mark.parametrize("n", [2, 3, 4, 5, 6, 29])
@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ 0 + x", "y ~ 1", "y ~ 0", "y ~ x + I(-x)"])
def test_few_rows_are_reported(table, formula, n):
    fit = fr.lm(formula, table.head(n))
    report = fit.check()
    assert "sample size" in report.failed
    assert "nan" not in str(report)
    assert len(fit.influence().table()) == n
    assert len(fit.vif()) == len(fit.terms)


def test_the_report_escapes_names_and_pickles(table):
    table = table.rename(columns={"x": "<b>\nx"}).set_axis([f"<i>{i}" for i in range(60)])
    fit = fr.lm(table[["<b>\nx", "z"]], table["y"])
    report = fit.check()
    for html in report._repr_html_(), fit.influence()._repr_html_():
        assert "&lt;b&gt;" in html
        assert "&lt;i&gt;" in html
        assert "<b>" not in html
        assert "<i>" not in html
    assert "<b>\nx" not in str(report)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


RESPONSES = {
    "binomial": lambda rng, eta: rng.random(len(eta)) < expit(eta),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta)),
    "gamma": lambda rng, eta: rng.gamma(3, 1 / (9 + eta)),
}


@pytest.mark.parametrize("family", RESPONSES)
@pytest.mark.parametrize(("n", "repeats"), [(300, 50), (200_000, 2)])
def test_sound_glms_pass(family, n, repeats, rng):
    samples = (rng.standard_normal((n, 2)) for _ in range(repeats))
    fits = (fr.glm(X, RESPONSES[family](rng, X.sum(axis=1) / 2), family=family) for X in samples)
    assert np.mean([fit.check().ok for fit in fits]) >= 0.9


@pytest.mark.parametrize("n", [2000, 200_000])
def test_glm_faults_are_named(n, rng):
    x, noise = rng.standard_normal((2, n))
    counts = rng.poisson(np.exp(1 + x / 2 + noise / 2))
    assert (
        "quasipoisson" in fr.glm(x, counts, family="poisson").check().table["remedy"]["dispersion"]
    )
    assert not {"dispersion", "link"} & set(fr.glm(x, counts, family="quasipoisson").check().failed)
    report = fr.glm(x, RESPONSES["binomial"](rng, x + x**2 - 1), family="binomial").check()
    assert {"link", "calibration"} <= set(report.failed)
    assert "I(x0^2)" in report.table["remedy"]["link"]
    assert report.table["ok"].isna()["dispersion"]
    with pytest.warns(fr.SeparationWarning):
        assert fr.glm(x, x > 0, family="binomial").check().failed == ("separation",)


@pytest.mark.parametrize("family", RESPONSES)
def test_counts_expected_by_chance_are_right(family, rng):
    X = rng.standard_normal((50_000, 2))
    fit = fr.glm(X, RESPONSES[family](rng, X.sum(axis=1) / 2 - 1), family=family)
    words = fit.check().table["evidence"]["influence"].replace(",", "").split()
    assert float(words[words.index("expected") - 1]) == pytest.approx(int(words[0]), rel=0.15)


def test_glm_rows_that_are_unused_change_nothing(table):
    table = table.assign(y=np.round(np.exp(table["y"] / 3)), w=(table.index > 3) * 1.0)
    table.loc[9, "x"] = np.nan
    reports = (
        fr.glm("y ~ x + offset(z / 9)", data, family="poisson", weights="w").check()
        for data in (table, table.dropna().iloc[4:])
    )
    assert len(set(map(str, reports))) == 1
