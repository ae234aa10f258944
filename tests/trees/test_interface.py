"""What goes into a tree and what comes out of it."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg.trees import sample


@pytest.fixture(params=[fr.tree, fr.model_tree])
def fitter(request):
    return request.param


def test_containers_agree(fitter, rng):
    X = rng.integers(-50, 50, (700, 6)) * (rng.random((700, 6)) < 0.1)
    y = abs(X[:, 0]) + X[:, 3] + rng.standard_normal(700)
    columns = {f"x{j}": column for j, column in enumerate(X.T)}
    expected = fitter(X.astype(float), y).fitted
    layouts = X, np.asfortranarray(X, np.float32), scipy.sparse.csc_array(X), pd.DataFrame(columns)
    for given in layouts:
        assert_array_equal(fitter(given, y).predict(given), expected)
    for container in dict, pl.DataFrame, pa.table:
        assert_array_equal(fitter("y ~ .", container(columns | {"y": y})).fitted, expected)


def test_interactions_become_their_variables(fitter, table):
    fit = fitter("y ~ x:g + poly(z, 2)", table)
    assert list(fit.importance.index) == ["poly(z, 2)[1]", "poly(z, 2)[2]", "x", "g"]
    assert_array_equal(fit.fitted, fitter("y ~ poly(z, 2) + x + g", table).fitted)


def test_an_offset_is_taken_out_and_put_back(fitter, table):
    fit = fitter("y ~ x + g", table, offset="z")
    assert_allclose(fit.predict(table), fitter("I(y - z) ~ x + g", table).fitted + table["z"])
    assert_allclose(fit.fitted + fit.residuals, table["y"])


@pytest.fixture
def gappy(table):
    table.loc[[3, 4], "x"] = table.loc[9, "y"] = np.nan
    table.loc[[4, 7], "g"] = None
    return table


def test_incomplete_rows_are_dropped_and_not_predicted(fitter, gappy):
    fit = fitter("y ~ x + g", gappy)
    assert (fit.nobs, fit.n_dropped) == (56, 4)
    assert list(np.flatnonzero(np.isnan(fit.residuals))) == [3, 4, 7, 9]
    assert list(np.flatnonzero(np.isnan(fit.predict(gappy)))) == [3, 4, 7]
    assert_array_equal(fit.predict(gappy), fitter("y ~ x + g", gappy.dropna()).predict(gappy))
    with pytest.raises(ValueError, match="missing value in row 3"):
        fitter(gappy[["x"]], gappy["z"])


def test_imputing_uses_the_training_mean_and_mode(fitter, gappy):
    gappy["y"] += 9 * (gappy["g"] == "b")
    fit = fitter("y ~ x + g", gappy, missing="impute")
    fills = {"x": gappy["x"].drop(9).mean(), "g": gappy["g"].mode()[0]}
    filled = fitter("y ~ x + g", gappy.fillna(fills))
    assert fit.n_dropped == 1
    assert_allclose(fit.fitted, filled.fitted)
    assert_allclose(fit.predict(gappy.loc[[4]]), filled.predict(fills))
    assert_allclose(pickle.loads(pickle.dumps(fit)).with_data(gappy).fitted, fit.fitted)
    assert np.isfinite(fr.cross_validate(fit, cv=3).predictions).sum() == 59
    assert fitter(gappy[["x", "z"]].to_numpy(), gappy["y"], missing="impute").nobs == 59


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_infinity_always_raises(fitter, table, missing):
    fit, bad = fitter("y ~ x", table, missing=missing), table.assign(x=np.inf)
    for attempt in lambda: fit.predict(bad), lambda: fitter("y ~ x", bad, missing=missing):
        with pytest.raises(ValueError, match="x is infinite in row 0"):
            attempt()


def test_cross_validation_is_plain_refitting(fitter, gappy):
    def fit(data):
        return fitter("y ~ x + z + g", data, weights="w")

    expected, folds = np.empty(60), np.arange(60) % 3
    for fold in range(3):
        expected[folds == fold] = fit(gappy[folds != fold]).predict(gappy[folds == fold])
    expected[9] = np.nan
    assert_allclose(fr.cross_validate(fit(gappy), folds).predictions, expected)
    fits = {"line": fr.lm("y ~ x + z + g", gappy), "tree": fit(gappy)}
    assert np.isfinite(fr.compare(fits, folds).table["rmse"]).all()


def test_cross_validation_chooses_cp_again_in_each_fold(table):
    def fit(rows):
        return fr.tree("y ~ x + z", rows, cv="site", min_split=4, min_leaf=2)

    expected, folds = np.empty(60), np.arange(60) % 3
    for fold in range(3):
        expected[folds == fold] = fit(table[folds != fold]).predict(table[folds == fold])
    assert_allclose(fr.cross_validate(fit(table), folds).predictions, expected)
    halves = fr.tree("y ~ x", table, cv=2)
    assert np.isfinite(fr.cross_validate(halves, 2).predictions).all()


@pytest.mark.parametrize("folds", [{"cv": 4}, {"cv": "block"}, {"cv": 3, "groups": "block"}])
def test_a_restored_tree_is_validated_on_its_own_folds(rng, folds):
    block = np.arange(240) // 20
    data = {"x": np.arange(240.0), "y": rng.normal(size=12)[block] + rng.normal(size=240)}
    data["block"] = block
    fit = fr.tree("y ~ x", data, seed=3, **folds)
    expected = fr.cross_validate(fit, 3).predictions
    for restored in fit.with_data(data), pickle.loads(pickle.dumps(fit)).with_data(data):
        assert_array_equal(fr.cross_validate(restored, 3).predictions, expected)


def test_folds_that_a_pickle_lost_are_not_replaced_by_shuffled_ones(table):
    fit = fr.tree("y ~ x", table, cv=np.arange(60) // 15)
    restored = pickle.loads(pickle.dumps(fit)).with_data(table)
    with pytest.raises(ValueError, match="folds that tuned this fit"):
        fr.cross_validate(restored, 3)


def test_a_pickle_has_no_rows(fitter, rng):
    X = rng.random((20_000, 2))
    y = (X[:, 0] > 0.5) + 0.01 * rng.standard_normal(20_000)
    fit = fitter(X, y)
    assert_array_equal(fit.fitted, fit.predict(X))
    stored = pickle.dumps(fit)
    loaded = pickle.loads(stored)
    assert len(stored) < 5000
    assert str(loaded.summary()) == str(fit.summary())
    assert_array_equal(loaded.with_data(X, y).residuals, fit.residuals)
    with pytest.raises(ValueError, match="with_data"):
        _ = loaded.fitted
    with pytest.raises(ValueError, match="not the rows"):
        loaded.with_data(X, y + 0.001)


def test_a_fit_notices_changed_data_and_changes_nothing(fitter, arrays):
    X, y = arrays
    before, fit = (X.copy(), y.copy()), fitter(X, y)
    assert_array_equal(np.c_[X, y], np.column_stack(before))
    with pytest.raises(AttributeError, match="immutable"):
        fit.n_leaves = 3
    X[5, 0] += 1
    with pytest.raises(ValueError, match="has changed"):
        _ = fit.fitted


def test_rules_select_their_leaves_rows(rng):
    data = pd.DataFrame({"t": 1.7e9 + rng.permutation(300), "x": 1e-8 * rng.random(300)})
    data["y"] = np.sin(data["t"] / 40) + 1e8 * data["x"]
    fit = fr.tree("y ~ .", data)
    for leaf, row in fit.leaves.iterrows():
        selected = data.eval(row["rule"])
        assert_array_equal(selected, fit.leaf_of(data) == leaf)
        assert_allclose([row["rows"], row["mean"]], data["y"][selected].agg(["size", "mean"]))


def test_importance_is_each_predictors_share_of_the_fall():
    a, b = np.arange(80) % 2, np.arange(80) // 40
    fit = fr.tree("y ~ .", {"a": a, "idle": np.zeros(80), "b": b, "y": 2 * a + b})
    assert fit.importance.to_dict() == pytest.approx({"a": 0.8, "idle": 0, "b": 0.2})


def test_equations_print_in_the_users_names(rng):
    time, group = 1.7e9 + np.arange(400.0), rng.choice(["<b>", "$x$"], 400)
    y = np.where(group == "<b>", 2 * (time - 1.7e9), -500)
    fit = fr.model_tree("y ~ .", {"y": y, "the time": time, "g": group}, smooth=False)
    assert "Leaf 1: y = 400 + 2 (the time - 1700000200)" in repr(fit)
    assert "g = &lt;b&gt;" in fit.summary()._repr_html_()
    figure = fit.plot()
    figure.draw_without_rendering()
    assert r"g = \$x\$" in [text.get_text() for text in figure.axes[0].texts]


def test_a_large_tree_is_shown_in_part(rng):
    fit = fr.tree(rng.random(5000), rng.random(5000), cp=0)
    assert fit.n_leaves > 100
    ends = [line for line in repr(fit).splitlines()[2:] if "lea" in line]
    assert len(ends) == 12
    assert sum(int(line.split()[-2]) if "..." in line else 1 for line in ends) == fit.n_leaves
    assert len(fit.plot(max_leaves=5).axes[0].texts) == 1 + 9 + 2 * 5


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda d: fr.tree("y ~ x", d, criterion="gini"), "criterion must be one of"),
        (lambda d: fr.tree("y ~ x", d, min_leaf=0), "min_leaf must be a whole number"),
        (lambda d: fr.tree("y ~ x", d, max_depth=2.5), "max_depth must be a whole number"),
        (lambda d: fr.tree("y ~ x", d, cp=np.nan), "cp must be a number"),
        (lambda d: fr.tree("y ~ x", d, rule="1se"), "go with cv="),
        (lambda d: fr.tree("y ~ x", d).prune(0.001), "at least 0.01"),
        (lambda d: fr.tree("y ~ x - 1", d), "remove '- 1'"),
        (lambda d: fr.tree("g ~ x", d), "classify it with model_tree"),
        (lambda d: fr.tree("cbind(y, z) ~ x", d), "one response"),
        (lambda d: fr.tree("y ~ x", d, weights="z"), "must not be negative"),
        (lambda d: fr.tree("y ~ x", d, weights=np.zeros(60)), "All weights are zero"),
        (lambda d: fr.tree("y ~ g", d).predict({"g": "q"}), "has not seen"),
        (lambda d: fr.tree(d[["x"]]), "y is missing"),
        (lambda d: fr.model_tree("y ~ x", d, prune="no"), "prune must be True or False"),
        (lambda d: fr.model_tree("y ~ x", d, extrapolation=-1), "extrapolation must be"),
        (lambda d: fr.model_tree("g ~ x", d, offset="z"), "offset cannot be added"),
        (lambda d: fr.model_tree("g ~ x", d.assign(g="a")), "from 2 to 200 classes"),
        (lambda d: fr.model_tree("y ~ x", d.astype({"y": str})), "numbers stored as text"),
    ],
)
def test_bad_input_is_explained(attempt, message, table):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt(table)


def test_too_much_data_is_refused_before_it_is_read(fitter, monkeypatch):
    monkeypatch.setattr(sample, "memory_size", lambda: 1e9)
    with pytest.raises(ValueError, match=r"needs 160.0 GB"):
        fitter(scipy.sparse.eye_array(100_000), np.zeros(100_000))
