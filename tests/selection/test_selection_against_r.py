import numpy as np
import pytest

import fastreg as fr
from reference.stored import assert_matches_r, r_cases, r_table


def fit_of(case):
    table = r_table(*case["source"])
    if case["family"] is None:
        return fr.lm(case["formula"], table, weights=case["weights"])
    return fr.glm(case["formula"], table, family=case["family"])


def unordered(terms):
    return [sorted(term.replace(" ", "").split(":")) for term in terms]


@pytest.mark.parametrize("case", r_cases("selection", "models"))
def test_single_terms(case):
    fit = fit_of(case)
    for table, stored in (fit.drop1(), case["drop1"]), (fit.add1(case["scope"]), case["add1"]):
        assert unordered(table.index) == unordered(["<none>", *stored["terms"]])
        assert table.loc["<none>", ["deviance", "aic"]].tolist() == pytest.approx(
            [fit.deviance, fit.aic]
        )
        for name in "df", "deviance", "aic", "statistic", "pvalue":
            assert_matches_r(table[name][1:], stored[name], 1e-7 if case["family"] else 1e-9, name)


@pytest.mark.parametrize("criterion", ["aic", "bic"])
@pytest.mark.parametrize("case", r_cases("selection", "models"))
def test_step_makes_the_same_moves(case, criterion):
    chosen = fr.step(fit_of(case), scope=case["scope"], criterion=criterion)
    moves = case[criterion]["moves"]
    assert unordered(chosen.steps["term"][1:]) == unordered(move[2:] for move in moves)
    assert list(chosen.steps["action"][1:]) == [
        {"+": "add", "-": "drop"}[move[0]] for move in moves
    ]
    assert chosen.deviance == pytest.approx(case[criterion]["deviance"], rel=1e-9)
    assert chosen.steps[criterion].iloc[-1] == pytest.approx(getattr(chosen, criterion), rel=1e-9)


@pytest.mark.parametrize("case", r_cases("selection", "subsets"))
def test_subsets_agree_with_leaps(case):
    options = {"method": case["method"], "force_in": case["force_in"]}
    table = fr.subsets(case["formula"], r_table(*case["source"]), **options).table
    for name in "rss", "r2", "adj_r2", "cp", "bic":
        if case[name] is not None:
            assert_matches_r(table.loc[case["sizes"], name], case[name], label=name)


@pytest.mark.parametrize("case", r_cases("selection", "caret"))
def test_subsets_in_folds_agree_with_caret(case):
    boston, folds = r_table("MASS", "Boston"), np.array(case["folds"])
    result = fr.subsets("medv ~ .", boston, method=case["method"], cv=folds)
    for name, stored in case["cv"].items():
        assert_matches_r(result.cv[name], stored, label=name)
    assert result.select("cv").rank == case["best"] + 1
