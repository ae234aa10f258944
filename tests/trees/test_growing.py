"""Splits and pruning, against rpart and a search of every split."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from reference import naive_trees as naive
from reference.stored import assert_matches_r, r_cases, r_table

FULL = {"cp": 0, "min_split": 2, "min_leaf": 1, "max_depth": None}


@pytest.mark.parametrize("case", r_cases("trees", "rpart"))
def test_matches_rpart(case):
    data = r_table(*case["data"]).dropna()
    fit = fr.tree(case["formula"], data, **case["options"])
    offset = data["lat"].to_numpy() if "offset" in case["formula"] else 0  # rpart leaves it out
    assert_matches_r((fit.fitted - offset)[case["rows"]], case["fitted"])
    folds = np.arange(1, len(data) + 1) % 5
    table = fr.tree(case["formula"], data, cv=folds, **case["options"]).cp_table
    table["n_leaves"] -= 1
    width = 4 if "weights" in case["options"] else 5  # rpart's error bars take weights as counts
    assert_matches_r(table.iloc[:, :width], np.array(case["cp_table"])[:, :width])


@given(
    seed=st.integers(0, 10**6),
    n_rows=st.integers(2, 70),
    criterion=st.sampled_from(list(naive.POWERS)),
    min_leaf=st.integers(1, 5),
    max_depth=st.integers(0, 6),
    is_weighted=st.booleans(),
)
@example(seed=1, n_rows=400, criterion="balanced", min_leaf=4, max_depth=3, is_weighted=True)
def test_splits_are_the_best_of_all(seed, n_rows, criterion, min_leaf, max_depth, is_weighted):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, 4))
    X[:, 1], X[:, 2] = X[:, 1].round(), 3.0
    y = X[:, 0] * X[:, 1] + rng.standard_normal(n_rows)
    w = rng.uniform(0.1, 3, n_rows) if is_weighted else np.ones(n_rows)
    options = {"criterion": criterion, "max_depth": max_depth, "min_split": 4, "min_leaf": min_leaf}
    fit = fr.tree(X, y, weights=w if is_weighted else None, cp=0, **options)
    parts = naive.leaves(naive.grow(X.T, y, w, **options), y, w)
    assert_allclose(fit.fitted, naive.fitted(parts, y, w), atol=1e-12)


@given(seed=st.integers(0, 10**6))
def test_factor_splits_are_the_best_of_all_subsets(seed):
    rng = np.random.default_rng(seed)
    g, h = rng.permutation(40) % 5, rng.permutation(40) % 3
    x, w = rng.uniform(0.5, 2, (2, 40))
    y = rng.standard_normal(5)[g] * (h - 1) + x + 0.3 * rng.standard_normal(40)
    options = {"max_depth": 4, "min_split": 6, "min_leaf": 1}
    data = {"y": y, "g": g, "x": x, "h": h}
    fit = fr.tree("y ~ factor(g) + x + factor(h)", data, weights=w, cp=0, **options)
    parts = naive.leaves(naive.grow([g, x, h], y, w, **options), y, w)
    assert_allclose(fit.fitted, naive.fitted(parts, y, w), atol=1e-12)


def test_pruning_gives_the_cheapest_subtree(rng):
    X, w = rng.standard_normal((120, 2)), np.ones(120)
    y = np.sign(X[:, 0] * X[:, 1]) + rng.standard_normal(120)
    whole, largest = naive.grow(X.T, y, w, min_split=2, min_leaf=1), fr.tree(X, y, **FULL)
    for cp in np.geomspace(1e-5, 0.5, 25):
        parts = naive.leaves(whole, y, w, cp * naive.risk(y, w))
        for fit in largest.prune(cp), fr.tree(X, y, **FULL | {"cp": cp}):
            assert_allclose(fit.fitted, naive.fitted(parts, y, w), atol=1e-12)
    table = largest.cp_table
    assert [largest.prune(cp).n_leaves for cp in table["cp"]] == list(table["n_leaves"])


def test_cross_validation_finds_the_true_steps(rng):
    X = rng.random((2000, 3))
    y = (X[:, 0] > 0.5) + 0.15 * (X[:, 1] > 0.3) + 0.6 * rng.standard_normal(2000)
    least, simple = (fr.tree(X, y, cv=5, rule=rule) for rule in ("min", "1se"))
    table = least.cp_table
    assert least.cp == table["cp"][table["cv_error"].idxmin()]
    assert 2 == simple.n_leaves <= least.n_leaves < 8 < table["n_leaves"].max()


@pytest.mark.parametrize("criterion", list(naive.POWERS))
@pytest.mark.parametrize(
    ("x_origin", "x_unit", "y_origin", "y_unit"),
    [
        (1.7e9, 1, 0, 1),
        (1.7e15, 1, 0, 1),
        (0, 1e-300, 0, 1e300),
        (-4e307, 2e307, 0, 1e-300),
        (0, 1, 1e12, 1),
    ],
)
def test_scales_do_not_matter(criterion, x_origin, x_unit, y_origin, y_unit):
    x = np.arange(8.0)
    y = y_origin + y_unit * (x > 3)
    fit = fr.tree(x_origin + x_unit * x, y, criterion=criterion, **FULL)
    assert fit.n_leaves == 2
    assert_array_equal(fit.predict(x_origin + x_unit * np.array([3.25, 3.75])), y[3:5])
    assert "leaf 1" in str(fit.summary())


def test_neighbouring_floats_are_told_apart(rng):
    close = 1 + rng.permutation(3000) * 2.0**-52
    x = np.concatenate([close, close[:500], [-1e308, 1e308, 5e-324, 0.0, -0.0]])
    y = np.sin(np.unique(x, return_inverse=True)[1] / 30)
    assert_array_equal(fr.tree(x, y, **FULL).predict(x), y)


def test_a_very_deep_tree_needs_no_stack():
    x = np.arange(3000.0)
    fit = fr.tree(x, x % 2, **FULL)
    assert fit.depth == 2999
    assert_array_equal(fit.fitted, x % 2)
    assert fit.leaves["rule"][1500] == "1499.5 <= x0 < 1500.5"
    assert len(str(fit.summary(3000)).splitlines()) > 5999
    deep = fr.model_tree(x, x % 2, criterion="sse", min_leaf=1, prune=False, smooth=False)
    assert deep.depth == 2999


def test_weights_count_as_repeated_rows(table, rng):
    counts, options = rng.integers(0, 4, 60), {"min_split": 2, "min_leaf": 1}
    weighted = fr.tree("y ~ x + z + g", table, weights=counts * 1e-200, **options)
    repeated = fr.tree("y ~ x + z + g", table.loc[table.index.repeat(counts)], **options)
    assert weighted.nobs == np.count_nonzero(counts)
    assert_allclose(weighted.fitted, repeated.predict(table))


def test_a_level_that_a_node_never_met_goes_with_the_majority():
    data = pd.DataFrame(
        {"x": [0] * 5 + [1] * 4, "g": list("aabbbabcc"), "y": [1, 1, 2, 2, 2] + [9] * 4}
    )
    fit = fr.tree("y ~ x + g", data, **FULL)
    assert fit.predict({"x": 0, "g": "c"}) == [2]
    assert list(fit.leaves["rule"]) == ["x < 0.5 and g = a", "x < 0.5 and g in {b, c}", "x >= 0.5"]


def test_a_factor_may_have_thousands_of_levels(rng):
    codes = np.arange(20_000) % 5000
    data = {"g": pd.Categorical(codes), "y": rng.integers(0, 7, 5000)[codes]}
    fit = fr.tree("y ~ g", data, cp=0)
    assert fit.n_leaves == 7
    assert_array_equal(fit.predict(data), data["y"])


@pytest.mark.parametrize("fit", [fr.tree, fr.model_tree])
def test_threads_do_not_change_the_tree(fit, rng):
    data = pd.DataFrame(rng.standard_normal((40_000, 4)).round(2), columns=list("abcw"))
    data["g"] = pd.Categorical(rng.integers(0, 9, len(data)))
    data["y"] = np.sin(2 * data["a"]) * data["g"].cat.codes + data["b"] * data["c"] + data["w"]
    options = {"weights": abs(data["w"])} | ({"cp": 1e-5} if fit is fr.tree else {})
    one, *others = (fit("y ~ . - w", data, threads=count, **options) for count in (1, 2, 5))
    assert one.n_leaves > 50
    for other in others:
        assert_array_equal(other.fitted, one.fitted)
        assert_array_equal(other.importance, one.importance)


@pytest.mark.parametrize("fit", [fr.tree, fr.model_tree])
def test_nothing_to_split_gives_the_mean(fit, table):
    assert_allclose(fit("y ~ 1", table).fitted, table["y"].mean())
    assert_allclose(fit(np.ones(60), table["y"]).fitted, table["y"].mean())
    assert fit([3.0], [2.0]).predict([7.0]) == [2]
    flat = fit(table["x"], np.full(60, 0.1))
    assert (flat.n_leaves, set(flat.fitted), flat.importance.sum()) == (1, {0.1}, 0)
    assert "1 leaf" in str(flat.summary())
