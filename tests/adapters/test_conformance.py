"""scikit-learn's own checks, and the adapters among its other tools."""

import pickle
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    check_estimator,
)

import fastreg as fr
import fastreg.sklearn as ours

OURS = [n for n in ours.__all__ if n[0].isupper() and "fastreg" in getattr(ours, n).__module__]
LINEAR = [name for name in OURS if name != "ModelTreeRegressor"]


def make(name, **settings):
    return getattr(ours, name)(**settings, **{"alpha": 0} if name == "QuantileRegressor" else {})


def test_every_name_of_the_namesake_is_there():
    assert set(ours.__all__) == {*linear_model.__all__, "ModelTreeRegressor"}
    assert ours.SGDRegressor is linear_model.SGDRegressor


def sample(n=120, p=4):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, (X[:, 0] + rng.normal(size=n) > 0) + 1.0 * (X[:, 1] > 0) + 1


@pytest.mark.parametrize("name", OURS)
def test_estimator_checks(name):
    quick = {"alphas": 10} if name in ("LassoCV", "ElasticNetCV") else {}
    estimator = make(name, **{"Cs": 2, "cv": 3} if name == "LogisticRegressionCV" else quick)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = check_estimator(estimator, on_fail=None)
        check_dataframe_column_names_consistency(name, estimator)
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.parametrize("name", LINEAR)
def test_parameters_are_scikit_learns_and_all_are_known(name):
    assert getattr(ours, name)().get_params() == getattr(linear_model, name)().get_params()
    assert getattr(ours, name)._unknown == set()


@pytest.mark.parametrize(
    ("estimator", "naming"),
    [
        (ours.Lasso(alpha=-1), "alpha"),
        (ours.Ridge(alpha=[-1]), "alpha"),
        (ours.RidgeCV(alphas=[0, 1]), "alphas"),
        (ours.RidgeCV(cv=3, store_cv_results=True), "store_cv_results"),
        (ours.ElasticNetCV(l1_ratio=[0.5, 2]), "l1_ratio"),
        (ours.ElasticNetCV(l1_ratio=0), "alphas"),
        (ours.LassoCV(cv=[([0, 0, 1], [2])]), "twice"),
        (ours.LogisticRegression(solver="other"), "solver"),
        (ours.LogisticRegression(class_weight={1: -1}), "class_weight"),
        (ours.ModelTreeRegressor(min_leaf=0), "min_leaf"),
    ],
)
def test_bad_parameters(estimator, naming):
    with pytest.raises(ValueError, match=naming):
        estimator.fit(*sample())


def test_callbacks_are_refused():
    with pytest.raises(ValueError, match="callbacks"):
        ours.LogisticRegression().set_callbacks(object())


def test_a_parameter_that_is_new_to_us_is_refused(monkeypatch):
    monkeypatch.setattr(ours.Ridge, "_unknown", {"positive"})
    with pytest.raises(ValueError, match="cannot honour positive"):
        ours.Ridge(positive=True).fit(*sample())


@pytest.mark.parametrize("name", OURS)
def test_pickles_hold_no_rows(name):
    X, y = sample(5000)
    fit = make(name).fit(X, y)
    stored = pickle.dumps(fit)
    assert X[17].tobytes() not in stored
    assert_array_equal(pickle.loads(stored).predict(X), fit.predict(X))
    assert not hasattr(clone(fit), "n_features_in_")


def test_a_grid_search_over_a_pipeline():
    searches = [
        GridSearchCV(make_pipeline(StandardScaler(), module.Ridge()), {"ridge__alpha": [1, 10, 99]})
        for module in (ours, linear_model)
    ]
    found, expected = (s.fit(*sample()).cv_results_["mean_test_score"] for s in searches)
    assert_allclose(found, expected)


@pytest.mark.parametrize("name", ["LassoCV", "RidgeCV"])
def test_metadata_routing(name):
    X, y = sample()
    metadata = {"groups": np.arange(len(y)) % 7, "sample_weight": 1.0 + np.arange(len(y)) % 3}
    with pytest.raises(ValueError, match="metadata routing"):
        getattr(ours, name)(cv=GroupKFold(3)).fit(X, y, **metadata)
    with sklearn.config_context(enable_metadata_routing=True):
        found, expected = (
            make_pipeline(
                getattr(module, name)(cv=GroupKFold(3)).set_fit_request(sample_weight=True)
            ).fit(X, y, **metadata)[0]
            for module in (ours, linear_model)
        )
    assert found.alpha_ == pytest.approx(expected.alpha_)
    assert_allclose(found.coef_, expected.coef_, atol=1e-4)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("shape", [(40_000, 5), (60, 400)])
def test_gaps_are_found_without_a_scan(name, shape):
    X, y = sample(*shape)
    fit = make(name).fit(X[:500], y[:500])
    X[-2, -1] = np.nan
    for act in (lambda: fit.predict(X), lambda: fit.fit(X, y)):
        with pytest.raises(ValueError, match="Input X contains NaN"):
            act()


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "Lasso", "LassoCV"])
@pytest.mark.parametrize("store", [np.asarray, np.float32, pd.DataFrame, pl.DataFrame])
def test_x_is_not_copied(name, store):
    X, y = sample(100_000, 30)
    stored, estimator = store(X), getattr(ours, name)()
    expected = estimator.fit(X, y).predict(X)
    tracemalloc.start()
    predicted = estimator.fit(stored, y).predict(stored)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
    assert_allclose(predicted, expected, atol=1e-5)


def test_the_model_tree_is_the_native_one():
    X, y = sample(300)
    table = pd.DataFrame(X, columns=list("abcd"))
    fit = ours.ModelTreeRegressor(min_leaf=9, smooth=False).fit(table, y)
    native = fr.model_tree(table, y, min_leaf=9, smooth=False)
    assert_array_equal(fit.predict(table), native.predict(table))
    assert_array_equal(fit.feature_importances_, native.importance)
    assert fit.model_.terms == tuple("abcd")


def test_verbose_reports_the_fit(capsys):
    ours.LassoCV(verbose=True).fit(*sample())
    assert "(120, 4)" in capsys.readouterr().out


def test_scikit_learn_is_imported_only_on_request():
    script = "import sys, fastreg; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
