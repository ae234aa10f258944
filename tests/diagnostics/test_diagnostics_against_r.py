"""Diagnostics against the stored output of R's stats, lmtest, car and nortest."""

import numpy as np
import pytest

import fastreg as fr
from fastreg.diagnostics.figures.cloud import lowess
from reference.stored import assert_matches_r, r_cases, r_table


def fit_of(case):
    options = {name: case[name] for name in ("weights", "family", "link") if case.get(name)}
    fitter = fr.glm if "family" in options else fr.lm
    return fitter(case["formula"], r_table(*case["data"]), **options)


@pytest.mark.parametrize("case", r_cases("diagnostics", "influence"))
def test_influence_and_vif(case):
    fit, rtol = fit_of(case), 1e-6 if case["family"] else 1e-9
    for name, expected in case["measures"].items():
        assert_matches_r(getattr(fit.influence(), name)[case["rows"]], expected, rtol, name)
    assert_matches_r(fit.vif()["vif"], case["vif"], rtol)


@pytest.mark.parametrize("case", r_cases("diagnostics", "tests"))
def test_tests(case):
    fit = fit_of(case)
    for name, expected in case["plain"].items():
        result = getattr(fr.diagnostics, name)(fit)
        assert [result.statistic, result.pvalue] == pytest.approx(expected, rel=1e-6, abs=0), name
    for name, expected in case["ordered"].items():
        options = {"fraction": 0.1} if name == "goldfeld_quandt" else {}
        test = getattr(fr.diagnostics, name)
        result = test(fit, order_by=case["order_by"], alternative="two-sided", **options)
        assert [result.statistic, result.pvalue] == pytest.approx(expected, rel=1e-6, abs=0), name
    result, (statistic, pvalue) = fr.diagnostics.kolmogorov_smirnov(fit), case["lilliefors"]
    assert result.statistic == pytest.approx(statistic)
    assert result.pvalue == pytest.approx(pvalue, rel=1e-6, abs=0.03 * (pvalue > 0.1))


@pytest.mark.parametrize("case", r_cases("diagnostics", "tests"))
def test_smoother(case):
    fit = fit_of(case)
    used = ~np.isnan(fit.fitted)
    x, y = lowess(fit.fitted[used], fit.residuals[used])
    curve = np.interp(np.linspace(x[0], x[-1], 7), x, y)
    assert curve == pytest.approx(case["lowess"], abs=1e-5 * fit.sigma)
