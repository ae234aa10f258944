"""The linear models of a model tree, and classification."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from reference.stored import r_table


@pytest.fixture
def pieces(rng):
    X = rng.random((600, 4))
    return X, np.where(X[:, 0] > 0.5, 30 + 4 * X[:, 1], -3 * X[:, 2])


def test_linear_data_gives_least_squares(rng):
    X, w = rng.standard_normal((500, 3)), rng.uniform(0.5, 2, 500)
    y = X @ [3, -2, 1] + 0.3 * rng.standard_normal(500)
    fit = fr.model_tree(X, y, weights=w)
    assert fit.n_leaves == 1
    assert_allclose(fit.equations.iloc[0], fr.lm(X, y, weights=w).coef, rtol=1e-10)
    assert_allclose(fit.importance, np.array([9, 4, 1]) / 14, atol=0.05)


def test_pieces_are_found_and_idle_terms_are_eliminated(pieces):
    fit = fr.model_tree(*pieces, smooth=False)
    assert_allclose(fit.equations, [[0, 0, 0, -3, 0], [30, 0, 4, 0, 0]], atol=1e-10)
    assert np.count_nonzero(fit.equations.iloc[:, 1:]) == 2


def test_each_leaf_is_least_squares_on_its_terms():
    data = r_table("MASS", "Boston")
    fit = fr.model_tree("medv ~ .", data, smooth=False)
    leaves = fit.leaf_of(data)
    assert fit.n_leaves > 3
    for leaf, coef in fit.equations.iterrows():
        coef, rows = coef[coef != 0], data[leaves == leaf]
        assert_allclose(coef, fr.lm(rows[coef.index[1:]], rows["medv"]).coef, rtol=1e-7)


def test_smoothing_blends_a_leaf_with_its_parent(pieces):
    rough, smooth = (fr.model_tree(*pieces, smooth=flag) for flag in (False, True))
    root = fr.model_tree(*pieces, max_depth=0).equations.to_numpy()
    rows = rough.leaves[["rows"]].to_numpy()
    assert_allclose(smooth.equations, (rows * rough.equations + 15 * root) / (rows + 15))


def test_equations_and_limits_give_the_predictions(table):
    table["y"] += 20 * (table["g"] == "b") * abs(table["x"])
    fit = fr.model_tree("y ~ x + z + g", table, prune=False)
    new = table.assign(z=30 * table["z"])
    leaves = fit.leaf_of(new).astype(int)
    columns = np.column_stack([np.ones(60), new[["x", "z"]], new["g"] == "b", new["g"] == "c"])
    raw = (fit.equations.to_numpy()[leaves] * columns).sum(axis=1)
    limited = np.clip(raw, *fit.leaves[["lower", "upper"]].to_numpy()[leaves].T)
    assert_allclose(fit.predict(new), limited)
    assert (raw != limited).any()
    free = fr.model_tree("y ~ x + z + g", table, prune=False, extrapolation=np.inf)
    assert_allclose(free.predict(new), raw)


@pytest.mark.parametrize("gap", [0, 1e-13, 1e-9, 1e-5, 1e-3])
def test_nearly_singular_leaves_stay_tame(gap, rng):
    def truth(X):
        return np.sin(6 * X[:, 0])

    X, new = rng.random((2, 3000, 4))
    X[:, 1] = X[:, 0] + gap * rng.standard_normal(3000)
    X[:, 2] = np.where(X[:, 0] < 0.6, 0.5 + gap * X[:, 2], X[:, 2])
    new[:, 1] = new[:, 0] + 0.01 * rng.standard_normal(3000)
    y = truth(X) + 0.1 * rng.standard_normal(3000)
    fit = fr.model_tree(X, y, extrapolation=np.inf)
    assert abs(fit.predict(new) - truth(new)).max() < 0.5


def test_a_real_effect_of_a_small_difference_is_kept(rng):
    revenue, profit = rng.uniform(1e6, 2e6, 500), rng.uniform(0, 500, 500)
    fit = fr.model_tree(np.c_[revenue, revenue - profit], profit + rng.standard_normal(500))
    assert fit.residuals.std() < 1.1


@pytest.mark.parametrize(
    ("origin", "unit", "y_origin", "y_unit"),
    [
        (1.7e9, 1e3, 0, 1),
        (0, 1e-150, 0, 1e100),
        (0, 1e200, 0, 1),
        (0, 1, 1e9, 1),
        (0, 1, 0, 1e-200),
    ],
)
def test_scales_do_not_matter(origin, unit, y_origin, y_unit, pieces, rng):
    X, y = pieces[0], pieces[1] + 0.1 * rng.standard_normal(600)
    fit = fr.model_tree(origin + unit * X, y_origin + y_unit * y)
    assert_allclose((fit.fitted - y_origin) / y_unit, fr.model_tree(X, y).fitted, atol=1e-5)


def test_more_columns_than_rows(rng):
    X, new = rng.standard_normal((2, 80, 400))
    fit = fr.model_tree(X, 5 * X[:, 7] + 0.1 * rng.standard_normal(80))
    assert fr.metrics.rmse(5 * new[:, 7], fit.predict(new)) < 0.5


def test_many_idle_levels_do_not_take_over(rng):
    x = rng.standard_normal((3, 4000))
    data = {"y": np.sin(2 * x[0]) + abs(x[1]) + 0.2 * x[2], "a": x[0], "b": x[1]}
    data["g"] = pd.Categorical(rng.integers(0, 300, 4000))
    fits = {right: fr.model_tree(f"y ~ {right}", data) for right in ("a + b", ".")}
    without, with_levels = fr.compare(fits, cv=4).table["mae"]
    assert with_levels < 1.1 * without


def test_many_classes():
    iris = r_table("datasets", "iris").copy()
    iris.loc[0, "Sepal.Width"] = np.nan
    fit = fr.model_tree("Species ~ .", iris)
    assert fit.classes == ("setosa", "versicolor", "virginica")
    assert fit.fitted[0] is None
    assert (fit.predict(iris) == iris["Species"]).mean() > 0.95
    assert_allclose(fit.probabilities[1:].sum(axis=1), 1)
    indicators = pd.get_dummies(iris["Species"]).to_numpy()
    assert_allclose((fit.probabilities + fit.residuals)[1:], indicators[1:], atol=1e-12)
    assert "P(Species = virginica) = " in str(fit.summary())
    restored = pickle.loads(pickle.dumps(fit)).with_data(iris)
    assert_array_equal(restored.probabilities, fit.predict_proba(iris))


def test_many_classes_are_validated_by_their_error_rate():
    from sklearn.tree import DecisionTreeClassifier

    iris, folds = r_table("datasets", "iris"), np.arange(150) % 3
    fit, wrong = fr.model_tree("Species ~ .", iris), []
    for train, test in ((iris[folds != k], iris[folds == k]) for k in range(3)):
        wrong.append((fr.model_tree("Species ~ .", train).predict(test) != test["Species"]).mean())
    assert_allclose(fr.cross_validate(fit, folds).scores, np.c_[wrong])
    assert set(fr.cross_validate(fit, 3, repeats=2).predictions) == {0, 1, 2}
    comparison = fr.compare({"stump": DecisionTreeClassifier(max_depth=1), "m5": fit}, folds)
    assert_allclose(comparison.table["error_rate"], [1 / 3, np.mean(wrong)], atol=0.015)
    assert comparison.best == "m5"
    assert comparison.plot().axes[0].get_xlabel() == "Error rate of Species"
    with pytest.raises(ValueError, match="compare them separately"):
        fr.compare({"m5": fit, "line": fr.lm("Sepal.Width ~ .", iris)})


def test_two_classes_are_one_tree_of_the_second(table):
    flag, X = table["y"] > 2, table[["x", "z"]]
    chance = np.clip(fr.model_tree(X, flag * 1.0).fitted, 0, 1)
    data = X.assign(flag=flag, word=np.where(flag, "yes", "no"), code=flag * 7)
    fits = [
        (fr.model_tree("flag ~ x + z", data), True),
        (fr.model_tree("word ~ x + z", data), "yes"),
        (fr.model_tree("factor(code) ~ x + z", data), 7),
        (fr.model_tree(X, data["word"]), "yes"),
        (fr.model_tree(data[["x", "word", "z"]], "word"), "yes"),
        (fr.model_tree(X.to_numpy(), data["code"].to_numpy(), classify=True), 7),
    ]
    for fit, event in fits:
        assert_allclose(fit.predict_proba(X)[:, 1], chance, atol=1e-3)
        assert_array_equal(fit.predict(X) == event, chance > 0.5)
    scores = fr.cross_validate(fits[1][0], cv=5).pooled
    assert scores["auc"] > 0.8
    assert np.isfinite(scores["deviance"])


@pytest.mark.parametrize(
    "x",
    [
        1.7e9 + np.linspace(0, 3e7, 200),
        1.7e18 + 1024 * np.maximum(np.arange(200.0) - 180, 0),
        np.linspace(1000, 1020, 200),
    ],
    ids=["a year of seconds", "mostly one instant", "far from zero"],
)
def test_a_printed_equation_gives_the_predictions(x):
    y = 1.23449 * (x - x[0])
    fit = fr.model_tree("y ~ x", {"x": x, "y": y})
    equation = re.search(r"Leaf 0: y = (\S+) \+ (\S+) (?:x|\(x - (\S+)\))", str(fit))
    constant, slope, centre = map(float, equation.groups("0"))
    assert_allclose(constant + slope * (x - centre), y, atol=0.005 * y.std())
    assert_allclose(fit.fitted, y, atol=1e-9 * y.std())


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_a_slope_that_no_float_can_hold_is_refused(rng, scale):
    x = rng.standard_normal(50)
    with pytest.raises(ValueError, match="Rescale"):
        fr.model_tree(x * scale, x / scale)
