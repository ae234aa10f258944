"""The slips of people who come from R, statsmodels and scikit-learn."""

import numpy as np
import pandas as pd
import pytest

import fastreg as fr


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(1, 2, (40, 3)), columns=["a", "b", "y"])
    return table.assign(event=rng.integers(0, 2, 40))


def test_a_foreign_function_names_ours():
    with pytest.raises(AttributeError, match="Use lm"):
        _ = fr.OLS
    with pytest.raises(AttributeError, match="family='binomial'"):
        _ = fr.binomial


@pytest.mark.parametrize(
    ("function", "keyword", "advice"),
    [
        (fr.lm, "subset", "Select the rows first"),
        (fr.lm, "family", r"Use glm\(\)"),
        (fr.lm, "formula", "formula first"),
        (fr.lm, "alpha", "It takes X, y, data"),
        (fr.glm, "exposure", r"offset\(log"),
        (fr.lasso, "alpha", "l1_ratio"),
        (fr.ridge, "nfolds", "Use cv="),
        (fr.tree, "minsplit", "Did you mean 'min_split'"),
    ],
)
def test_a_foreign_keyword_names_ours(data, function, keyword, advice):
    with pytest.raises(TypeError, match=f"no argument '{keyword}'.*{advice}"):
        function("y ~ a", data, **{keyword: 1})


def test_alpha_given_as_the_level(data):
    with pytest.warns(fr.FitWarning, match="for 95%, pass 0.95"):
        fr.lm("y ~ a", data).conf_int(0.05)


def test_y_before_x(data):
    X = data[["a", "b"]]
    with pytest.warns(fr.FitWarning, match="predictors come first"):
        fr.lm(data["y"], X)
    with pytest.warns(fr.FitWarning, match="predictors come first"):
        fr.glm(data["event"], X, family="binomial")
    assert fr.lm(data[["y"]], X).responses == ("a", "b")


@pytest.mark.parametrize("formula", ["y ~ a + a^2", "y ~ a**2", "y ~ (a)^3", "y ~ log(a)^2"])
def test_a_power_outside_a_call_does_nothing_and_warns(data, formula):
    with pytest.warns(fr.FitWarning, match=r"I\(x\^2\)"):
        assert fr.lm(formula, data.assign(a=data.a.abs() + 1)).terms in [("a",), ("log(a)",)]


def test_arguments_out_of_place(data):
    with pytest.raises(ValueError, match="formula comes first"):
        fr.lm(data, "y ~ a")
    with pytest.raises(ValueError, match="predictors come first"):
        fr.lasso(data["y"], data[["a", "b"]])
    with pytest.raises(ValueError, match=r"add offset\(log\(b\)\) to the formula"):
        fr.glm("event ~ a", data, family="poisson", offset="log(b)")


@pytest.mark.parametrize(
    ("term", "advice"),
    [("np.log(a)", r"Write log\(\)"), ("Q('a')", "backticks"), ("C(a, Treatment(1))", "relevel")],
)
def test_terms_as_patsy_writes_them(data, term, advice):
    with pytest.raises(ValueError, match=advice):
        fr.lm(f"y ~ {term}", data)
