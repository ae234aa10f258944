"""What a path and its fits offer, and what they refuse."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg import progress

FORMULA = "y ~ x + z + g"


def test_at_solves_between_the_lambdas(route, table):
    fit = fr.lasso(FORMULA, table, offset="w", lambdas=[2, 0.01], tol=1e-10).at(0.3)
    direct = fr.lasso(FORMULA, table, offset="w", lambdas=0.3, tol=1e-10)
    assert_allclose(fit.coef, direct.coefs[0], atol=1e-9)
    design = np.c_[np.ones(60), table.x, table.z, pd.get_dummies(table.g)]
    assert_allclose(fit.predict(table), design @ fit.coef + table.w)
    assert_allclose(fit.fitted + fit.residuals, table.y)
    assert_allclose(fit.deviance, fit.residuals @ fit.residuals)


def test_factors_by_name_and_infinite_ones(route, table):
    named = fr.lasso(FORMULA, table, penalty_factor={"g[c]": 3, "g": 0, "z": np.inf})
    assert_array_equal(
        named.coefs, fr.lasso(FORMULA, table, penalty_factor=[1, np.inf, 0, 0, 3]).coefs
    )
    assert not named.coefs[:, 2].any()
    assert named.coefs[:, 3].all()


@pytest.mark.parametrize("method", [fr.lasso, fr.ridge])
def test_nothing_to_explain(route, table, method):
    with pytest.raises(ValueError, match="constant"):
        method(table[["x"]], np.full(60, 0.1))
    assert_array_equal(method(table[["x"]], np.full(60, 0.1), lambdas=[1, 0]).coefs, [[0.1, 0]] * 2)
    if route == "summary":
        assert_allclose(method("y ~ 1", table, lambdas=1, cv=3).coefs, [[table.y.mean()]])


def test_a_pickle_holds_no_rows(route, rng):
    X, y = rng.normal(size=(5000, 2)), rng.normal(size=5000)
    path = fr.lasso(X, y, n_lambdas=4, cv=np.arange(5000) % 3)
    saved = pickle.dumps([path, path.select("min")])
    assert len(saved) < 5000
    loaded, fit = pickle.loads(saved)
    assert_array_equal(loaded.bic, path.bic)
    assert_array_equal(fit.predict(X), path.select("min").fitted)
    with pytest.raises(ValueError, match="with_data"):
        _ = fit.fitted
    assert_array_equal(loaded.with_data(X, y).at(0.001).fitted, path.at(0.001).fitted)
    with pytest.raises(ValueError, match="not the rows"):
        loaded.with_data(X, y[::-1])


def test_changed_wide_data_is_noticed(rng):
    X, y = rng.normal(size=(20, 300)), rng.normal(size=20)
    path = fr.lasso(X, y)
    X[3, 7] += 0.01
    with pytest.raises(ValueError, match="has changed"):
        path.at(0.123)
    with pytest.raises(ValueError, match="has changed"):
        _ = path.at(path.lambdas[50]).fitted


def test_a_pickle_does_not_wait_for_slow_degrees_of_freedom(rng, monkeypatch):
    X, y = rng.normal(size=(20, 300)), rng.normal(size=20)
    path = fr.elastic_net(X, y, n_lambdas=5)
    quick = pickle.loads(pickle.dumps(fr.elastic_net(X, y, n_lambdas=5)))
    monkeypatch.setattr("fastreg.penalised.result._QUICK_DF", 0)
    slow = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(path))))
    with pytest.raises(ValueError, match="with_data"):
        _ = slow.df
    assert_array_equal(slow.with_data(X, y).df, path.df)
    assert_array_equal(pickle.loads(pickle.dumps(path)).df, quick.df)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_wide_predictions_notice_every_column(rng, dtype):
    X, y = rng.normal(size=(20, 2500)).astype(dtype), rng.normal(size=20)
    path, new = fr.lasso(X, y, n_lambdas=5), X.copy()
    unused = np.flatnonzero(~path.coefs.any(axis=0))[0] - 1
    new[3, unused] = np.nan
    assert_allclose(path.predict(new), path.coefs[:, 0] + new @ path.coefs[:, 1:].T)
    new[3, unused] = np.inf
    with pytest.raises(ValueError, match="nfinit"):
        path.predict(new)


def test_results_are_immutable(table):
    path = fr.lasso(FORMULA, table)
    for array in path.coefs, path.lambdas, path.df, path.aic, path.at(0.1).coef:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    with pytest.raises(AttributeError):
        path.lambdas = None


def test_validation_chooses_lambda_again_in_each_fold(table):
    inner, outer = np.arange(60) % 4, np.arange(60) % 3
    found = fr.cross_validate(fr.lasso(FORMULA, table, cv=inner).select("1se"), cv=outer)
    for test in outer == np.arange(3)[:, None]:
        fit = fr.lasso(FORMULA, table[~test], cv=inner[~test]).select("1se")
        assert_allclose(found.predictions[test], fit.predict(table[test]), 1e-6)


def test_printing_and_figures_keep_names_as_text(table):
    table = table.rename(columns={"x": "<b>$x^$"})
    path = fr.lasso("y ~ `<b>$x^$` + z", table, cv=5)
    fit = path.select("1se")
    assert "1se" in repr(path)
    assert "chosen by '1se'" in repr(fit.summary())
    assert "<b>" not in path._repr_html_() + fit._repr_html_()
    figure = path.plot()
    figure.savefig(io.BytesIO())
    assert_array_equal(figure.axes[1].lines[0].get_ydata(), path.cv["mean"])
    assert len(fr.ridge("y ~ z", table, lambdas=[1, 0]).plot().axes) == 1


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_in_a_terminal(table, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("tqdm.std.tqdm.monitor_interval", 0)
    fr.lasso(FORMULA, table, cv=3)
    monkeypatch.setattr(progress, "_DELAY", 0)
    fr.lasso(FORMULA, table, cv=3)
    assert ("Path" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize(
    "options",
    [
        {"l1_ratio": 1.5},
        {"l1_ratio": "half"},
        {"lambdas": [1, -1]},
        {"lambdas": [np.nan]},
        {"lambdas": []},
        {"lambdas": "auto"},
        {"n_lambdas": 10**9},
        {"lambda_min_ratio": 0},
        {"penalty_factor": [1, 1]},
        {"penalty_factor": [0, 0, 0, 0]},
        {"penalty_factor": [1, 1, 1, -1]},
        {"penalty_factor": {"q": 1}},
        {"family": "cox"},
        {"tol": 0},
        {"positive": 1},
        {"alpha": 1},
        {"groups": "site"},
        {"cv": 61},
        {"cv": dict},
    ],
    ids=str,
)
def test_bad_arguments_are_named(table, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fr.elastic_net(FORMULA, table, **options)


def test_bad_values_are_named(route, arrays):
    X, y = arrays
    with pytest.raises(ValueError, match="needs cross-validation"):
        fr.lasso(X, y).select("min")
    with pytest.raises(ValueError, match="power"):
        fr.bridge(X, y, power=2.5)
    with pytest.raises(ValueError, match="weights must not be negative"):
        fr.lasso(X, y, weights=y)
    with pytest.raises(ValueError, match="too small to square"):
        fr.lasso(X * 1e-200, y)
    with pytest.raises(ValueError, match="nothing to train on"):
        fr.lasso(X, y, weights=np.arange(60) % 2, cv=np.arange(60) % 2)
    X[5, 1] = np.nan
    with pytest.raises(ValueError, match="missing value in row 5, column 1"):
        fr.lasso(X, y, cv=3)
    assert fr.lasso(X, y, cv=3, missing="drop").nobs == 59


def test_too_many_folds_are_refused(rng):
    x = rng.normal(size=30_000)
    with pytest.raises(ValueError, match="30,000 folds"):
        fr.lasso(x, x, cv="loo")
