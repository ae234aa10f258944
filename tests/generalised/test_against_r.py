"""Every family and link against R's glm, run to full convergence."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastreg as fr
from reference.stored import assert_matches_r, r_cases, r_table

RTOL = 1e-6
pytestmark = pytest.mark.parametrize("case", r_cases("generalised", "fits"))


@pytest.fixture
def fit(case):
    return fr.glm(case["formula"], r_table(*case["source"]), **case["options"])


def test_estimates_and_likelihood(case, fit):
    assert fit.converged
    for member, stored in case["members"].items():
        assert_matches_r(
            getattr(fit, member), stored, RTOL * (1 + 99 * (member == "pvalue")), member
        )
    assert_allclose(fit.aic, np.array(case["aic"], float), RTOL)


def test_rows(case, fit):
    for member, stored in case["per_row"].items():
        assert_matches_r(getattr(fit, member)[case["rows"]], stored, 10 * RTOL, member)
    assert_allclose(np.nansum(fit.residuals**2), fit.deviance)


def test_analysis_of_deviance(case, fit):
    table = fit.anova()
    assert_matches_r(table["deviance"], case["anova"]["deviance"], RTOL)
    assert_matches_r(table["pvalue"], case["anova"]["pvalue"], 100 * RTOL)


def test_profile_intervals(case, fit):
    """R interpolates the profile, to about a hundredth of a standard error."""
    error = fit.conf_int(method="profile") - case["profile"]
    assert abs(error.T / fit.stderr).max() < 0.02


def test_robust_errors(case, fit):
    for kind, stored in case["robust"].items():
        assert_matches_r(fit.robust(kind).stderr, stored, RTOL, kind)
    if case["cluster"]:
        assert_matches_r(fit.robust("HC1", case["cluster"]).stderr, case["clustered"], RTOL)


def test_intervals_on_both_scales(case, fit):
    new = r_table(*case["source"]).iloc[case["rows"]]
    on_link, on_response = fit.predict_interval(new, scale="link"), fit.predict_interval(new)
    critical = stats.t.ppf(0.975, np.inf if fit.dispersion == 1 else fit.df_resid)
    assert_matches_r(on_link["fit"], case["link_scale"]["fit"], RTOL)
    assert_matches_r(
        (on_link["upper"] - on_link["fit"]) / critical, case["link_scale"]["se.fit"], RTOL
    )
    assert_matches_r(on_response["fit"], case["per_row"]["fitted"], RTOL)
    assert (on_response["lower"] < on_response["fit"]).all()
    assert (on_response["fit"] < on_response["upper"]).all()
