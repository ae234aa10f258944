"""R's splines, car's tests and emmeans' adjusted means."""

import pytest

import fastreg as fr
from reference.stored import assert_matches_r, r_cases, r_table

CARS = r_table("datasets", "mtcars").astype({"cyl": "category", "am": "category"})


def fit_of(case):
    if case["family"] == "gaussian":
        return fr.lm(case["formula"], CARS, weights="qsec")
    return fr.glm(case["formula"], CARS, family=case["family"])


@pytest.mark.filterwarnings("ignore::fastreg.FitWarning")
@pytest.mark.parametrize("case", r_cases("inference", "bases"))
def test_bases(case):
    fit = fr.lm(f"mpg ~ {case['term']}", CARS)
    assert_matches_r(fit.model_matrix().iloc[:8, 1:], case["own"])
    new = {"hp": [20, 52, 100, 180.5, 335, 400]}
    assert_matches_r(fit.model_matrix(new).iloc[:, 1:], case["new"])


@pytest.mark.filterwarnings("ignore::fastreg.RankWarning")
@pytest.mark.parametrize("case", r_cases("inference", "terms"))
def test_types_of_anova(case):
    table = fit_of(case).anova(case["type"]).drop("Residuals", errors="ignore")
    assert table.df.tolist() == case["df"]
    assert_matches_r(table.pvalue, case["pvalue"], 1e-6)


@pytest.mark.parametrize("case", r_cases("inference", "means"))
def test_means_on_a_grid(case):
    means, pairs = (fit_of(case).marginal_means("cyl", "grid", own) for own in (False, True))
    assert_matches_r(means[["estimate", "stderr"]], case["means"], 1e-6)
    assert pairs.index.tolist() == ["6 - 4", "8 - 4", "8 - 6"]
    assert_matches_r(pairs[["estimate", "stderr", "lower", "upper", "pvalue"]], case["pairs"], 1e-4)


@pytest.mark.parametrize("case", r_cases("inference", "equations"))
def test_equations(case):
    fit = fr.lm("mpg ~ wt + hp + cyl", CARS, weights="qsec")
    for test in (
        fit.wald("wt = 100 * hp", "2*cyl[T.6] - cyl[T.8] == 1"),
        fit.wald(["wt/100 = hp", "`cyl[T.6]` = (1 + cyl[T.8]) / 2", "2 * wt = 200 * hp"]),
        fit.wald([[0, 1, -100, 0, 0], [0, 0, 0, 2, -1]], value=[0, 1]),
    ):
        assert_matches_r([test.statistic, test.pvalue], [case["statistic"], case["pvalue"]])
        assert test.df == (2, 27)
