"""Least squares against the stored output of R's lm, anova and sandwich."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from reference.stored import assert_matches_r, r_cases, r_table

fits = pytest.mark.parametrize("case", r_cases("linear", "fits"))


def fit_case(case, **options):
    stored = case.get("inference") or case.get("kinds", {}).get("HC0", {})
    aliased = None in stored.get("stderr", [])
    with pytest.warns(fr.RankWarning) if aliased else nullcontext():
        return fr.lm(case["formula"], r_table(*case["data"]), weights=case["weights"], **options)


def assert_inference(fit, stored):
    for member, expected in stored.items():
        if member == "pvalue":  # no absolute tolerance: tiny tails must not round to zero
            assert_allclose(fit.pvalue, np.array(expected, float), rtol=1e-6)
        else:
            assert_matches_r(getattr(fit, member), expected, label=member)


@fits
@pytest.mark.parametrize("solver", ["auto", "qr"])
def test_coefficient_table(case, solver):
    fit = fit_case(case, solver=solver)
    assert_inference(fit, case["inference"])
    assert_matches_r(fit.cov[-1], case["last_cov_row"])
    assert_matches_r(fit.conf_int(level=0.8), case["conf_int"], 1e-7)  # SciPy 1.13 has no more


@fits
def test_normal_equations(case):
    assert_matches_r(fit_case(case, solver="normal").coef, case["inference"]["coef"], rtol=1e-7)


@fits
def test_goodness_of_fit(case):
    fit = fit_case(case)
    for member, expected in case["scalars"].items():
        assert_matches_r(getattr(fit, member), expected, label=member)
    assert_matches_r([fit.f_test.statistic, *fit.f_test.df], case["f_test"])


@fits
def test_fitted_values_and_residuals(case):
    fit = fit_case(case)
    for member in "fitted", "residuals":
        values = getattr(fit, member)
        assert values.shape == (len(r_table(*case["data"])),)
        assert np.isnan(values).sum() == case["scalars"]["n_dropped"]
        assert_allclose(values[case["rows"]], case[member], rtol=1e-9, atol=1e-10)


@fits
def test_predictions(case):
    fit, new = fit_case(case), r_table(*case["data"]).iloc[case["rows"]]
    assert_matches_r(fit.predict(new), case["fitted"])
    for kind, weights in ("confidence", None), ("prediction", case["weights"]):
        band = fit.predict_interval(new, kind=kind, level=0.8, weights=weights)
        assert list(band.columns) == ["fit", "lower", "upper"]
        assert_matches_r(band, case[kind], label=kind)


@fits
def test_sequential_anova(case):
    table = fit_case(case).anova()
    assert list(table.columns) == ["df", "sum_sq", "mean_sq", "statistic", "pvalue"]
    assert table.index[-1] == "Residuals"
    assert_matches_r(table, case["anova"], rtol=1e-8)


@fits
def test_terms(case):
    labels = [label.replace(" ", "") for label in fit_case(case).terms]
    assert labels == [label.replace(" ", "") for label in case["terms"]]


@pytest.mark.parametrize("case", r_cases("linear", "robust"))
def test_robust_errors(case):
    fit = fit_case(case)
    for kind, stored in case["kinds"].items():
        assert_inference(fit.robust(kind, cluster=case["cluster"]), stored)


@pytest.mark.parametrize("case", r_cases("linear", "nested"))
def test_update_and_nested_anova(case):
    fits = [fit_case(case)]
    for change in case["changes"]:
        fits.append(fits[-1].update(change))
    for fit, coef in zip(fits, case["coefs"], strict=True):
        assert_matches_r(fit.coef, coef)
    table = fr.anova(*fits)[["df_resid", "deviance", "df", "statistic", "pvalue"]]
    assert_matches_r(table, case["anova"], rtol=1e-8)
