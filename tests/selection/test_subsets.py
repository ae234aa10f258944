import copy
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.model_selection import TimeSeriesSplit

import fastreg as fr
from fastreg.selection import subset_search as solver
from reference.refits import awkward_designs, best_subsets, quiet_lm, subset_rss

DESIGNS = awkward_designs()
METHODS = "exhaustive", "forward", "backward"


@pytest.mark.filterwarnings("ignore:Backward selection starts without")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", DESIGNS)
def test_searches_match_refits(name, method):
    X, y, rtol = DESIGNS[name]
    result, expected = fr.subsets(X, y, method=method), best_subsets(X, y, method)
    assert list(result.table.index) == list(expected)
    assert_allclose(result.table["rss"], [rss for rss, _ in expected.values()], rtol=rtol)
    for size, rss in result.table["rss"].items():
        assert subset_rss(X, y, np.flatnonzero(result.which.loc[size])) == pytest.approx(
            rss, rel=rtol
        )
        assert result.select(size).deviance == pytest.approx(rss, rel=rtol)


def every_subset_rss(X, y):
    """Return the least residual sum of squares of each size, by trying all subsets at once."""
    X, y, width = X - X.mean(axis=0), y - y.mean(), X.shape[1]
    chosen = np.arange(2**width)[:, None] >> np.arange(width) & 1
    grams = X.T @ X * chosen[:, None] * chosen[:, :, None] + np.eye(width) * (1 - chosen[:, None])
    scores = y @ X * chosen
    rss = y @ y - (np.linalg.solve(grams, scores[..., None])[..., 0] * scores).sum(axis=1)
    return [rss[chosen.sum(axis=1) == size].min() for size in range(1, width + 1)]


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.3, 3.0]), st.sampled_from([0.0, 0.5, 2.0]))
def test_the_bounds_never_cut_off_the_best_subset(seed, signal, mixing):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((40, 12)) @ (np.eye(12) + mixing * rng.standard_normal((12, 12)))
    y = signal * X.sum(axis=1) + rng.standard_normal(40)
    expected = every_subset_rss(X, y)
    assert_allclose(fr.subsets(X, y).table["rss"], expected, rtol=1e-6)
    assert_allclose(fr.subsets(X, y, max_size=4).table["rss"], expected[:4], rtol=1e-6)


def test_a_constant_column_changes_nothing(rng):
    X = rng.standard_normal((400, 36))
    y = X @ rng.standard_normal(36) + rng.standard_normal(400)
    padded = fr.subsets(np.c_[np.full(400, 0.1), X], y, max_seconds=1)
    assert_allclose(padded.table, fr.subsets(X, y).table)


def test_a_forecast_and_pauses_do_not_change_the_answer(rng, monkeypatch):
    X = rng.standard_normal((200, 18))
    y = X.sum(axis=1) + rng.standard_normal(200)
    expected = fr.subsets(X, y).which
    monkeypatch.setattr(solver, "_STEP", 1e4)
    monkeypatch.setattr(solver, "_BEFORE_FORECAST", 2e4)
    monkeypatch.setattr(solver, "_FORECAST", 1e5)
    assert fr.subsets(X, y).which.equals(expected)


def test_a_hopeless_search_is_refused_but_a_small_size_is_not(rng):
    X, y = rng.standard_normal((300, 120)), rng.standard_normal(300)
    with pytest.raises(ValueError, match=r"would take about .* method='forward' .* max_size"):
        fr.subsets(X, y)
    y = y / 10 + X[:, 17] - X[:, 111]
    assert fr.subsets(X, y, max_size=3).select(2).terms == ("x17", "x111")


def test_an_interrupt_stops_the_search_in_every_thread(rng, monkeypatch):
    explore, calls = solver._explore, []

    def endless(*arguments):
        """The search of all rows is real. Those of the folds last until they are stopped."""
        calls.append(threading.current_thread())
        if len(calls) == 1:
            return explore(*arguments)
        while threading.current_thread() is not threading.main_thread() or len(calls) < 3:
            arguments[-1](0.0)
        raise KeyboardInterrupt

    monkeypatch.setattr(solver, "_explore", endless)
    with pytest.raises(KeyboardInterrupt):
        fr.subsets(rng.random((50, 5)), rng.random(50), cv=5, threads=2)
    assert len(calls) == 3


def test_more_columns_than_rows(rng):
    X, y = rng.standard_normal((7, 9)), rng.standard_normal(7)
    result, expected = fr.subsets(X, y), best_subsets(X, y, "exhaustive")
    assert_allclose(result.table["rss"], [rss for rss, _ in expected.values()], atol=1e-12)
    assert result.select("bic").df_resid > 0
    with pytest.raises(ValueError, match="more rows than columns"):
        result.select("cp")
    with pytest.warns(fr.RankWarning, match="starts without x6, x7, x8"):
        fr.subsets(X, y, method="backward")


@pytest.mark.parametrize("method", METHODS)
def test_weights_an_offset_and_no_intercept(rng, method):
    X, y, _ = DESIGNS["plain"]
    options = {"weights": rng.integers(0, 3, 120), "offset": X[:, 3] / 2, "intercept": False}
    expected = best_subsets(X[:, :5], y, method, **options)
    table = fr.subsets(X[:, :5], y, method=method, **options).table
    assert_allclose(table["rss"], [rss for rss, _ in expected.values()])
    assert table["adj_r2"][5] == pytest.approx(fr.lm(X[:, :5], y, **options).adj_r2)
    assert table["cp"][5] == pytest.approx(5)


@pytest.mark.parametrize("method", METHODS)
def test_forced_columns_and_terms(table, method):
    result = fr.subsets("y ~ x + z + g + w", table, method=method, force_in="g", force_out=["x"])
    assert list(result.which.index) == [2, 3, 4]
    assert result.which[["g[T.b]", "g[T.c]"]].all(axis=None)
    assert not result.which["x"].any()
    assert result.select(3).terms == ("z", "g")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["plain", "twins", "nearly_perfect", "lonely_dummy"])
def test_each_fold_is_searched_anew(name, method, rng):
    X, y, rtol = DESIGNS.get(name, DESIGNS["plain"])
    X, folds, weights = X[:, :5].copy(), np.arange(120) % 3, rng.uniform(1, 2, 120)
    if name == "lonely_dummy":
        X[:, 1] = (folds == 0) & (y > 1)
    by_fold = []
    for fold in range(3):
        train, test = folds != fold, folds == fold
        models = best_subsets(X[train], y[train], method, weights=weights[train])
        by_fold.append([])
        for size in range(1, 6):
            columns = models[min(size, len(models))][1]
            fit = quiet_lm(X[train][:, columns], y[train], weights=weights[train])
            pair = y[test], fit.predict(X[test][:, columns])
            scores = fr.metrics.rmse, fr.metrics.cor2, fr.metrics.mae
            by_fold[-1].append([each(*pair, weights=weights[test]) for each in scores])
    found = fr.subsets(X, y, method=method, weights=weights, cv=folds).cv
    assert_allclose(found[["rmse", "cor2", "mae"]], np.mean(by_fold, axis=0), rtol=10 * rtol)
    assert_allclose(found["rmse_sd"], np.std(by_fold, axis=0, ddof=1)[:, 0], rtol=1e3 * rtol)


@pytest.mark.parametrize("cv", ["loo", TimeSeriesSplit(3), 4])
def test_the_largest_size_is_validated_like_the_full_fit(table, cv):
    table.loc[5, "x"] = np.nan
    formula = "y ~ x + g + offset(z)"
    validation = fr.cross_validate(fr.lm(formula, table), cv=cv)
    expected = validation.pooled if cv == "loo" else validation.scores.mean()
    found = fr.subsets(formula, table, cv=cv).cv.loc[3]
    assert_allclose(found[["rmse", "cor2", "mae"]], expected[["rmse", "cor2", "mae"]])


def test_threads_do_not_change_the_result():
    X, y, _ = DESIGNS["correlated"]
    assert fr.subsets(X, y, cv=5, threads=1).cv.equals(fr.subsets(X, y, cv=5, threads=3).cv)


def test_a_model_with_some_of_a_factors_dummies(table):
    table["y"] = 3 * (table["g"] == "c") + table["x"] + table["z"] / 100
    chosen = fr.subsets("y ~ x + g + w", table).select(2)
    plain = fr.lm(np.c_[table["x"], table["g"] == "c"], table["y"])
    assert chosen.names == ("Intercept", "x", "g[T.c]")
    assert_allclose(chosen.tidy(), plain.tidy())
    assert_allclose(chosen.predict(table[["g", "x"]]), plain.fitted)
    assert "follow exhaustive subset selection" in str(chosen.summary())
    assert list(chosen.drop1().index) == ["<none>", "x", "g[T.c]"]
    with pytest.raises(ValueError, match="a formula cannot say"):
        chosen.update(". ~ . + z")


def test_the_result_prints_plots_and_pickles_without_rows(rng):
    X = rng.standard_normal((20_000, 3))
    result = fr.subsets({"<b>": X[:, 0], "$x$": X[:, 1]}, X[:, 1] + X[:, 2], cv=5)
    assert "size  1  2\n<b>      *\n$x$   *  *" in str(result)
    assert "&lt;b&gt;" in result._repr_html_()
    assert len(result.plot().axes) == 4
    saved = pickle.dumps(result)
    assert len(saved) < 20_000
    assert_allclose(pickle.loads(saved).select("1se").coef, result.select("1se").coef)
    assert copy.deepcopy(result).select(2).nobs == 20_000
    with pytest.raises(AttributeError):
        result.table = None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "both"}, "method must be one of"),
        ({"max_size": 0}, "max_size must be a whole number, at least 1"),
        ({"max_size": 1, "force_in": "g"}, "at least 2"),
        ({"force_in": ["q"]}, "force_in has 'q'.*The columns are: x, g"),
        ({"force_in": "x", "force_out": "x"}, "in both"),
        ({"force_out": ["x", "g"]}, "no predictors"),
        ({"groups": "site"}, "go with cv="),
        ({"max_seconds": 0}, "max_seconds must be"),
    ],
)
def test_bad_arguments(table, options, message):
    with pytest.raises(ValueError, match=message):
        fr.subsets("y ~ x + g", table, **options)


def test_bad_rules(table):
    result = fr.subsets("y ~ x + g", table)
    assert result.cv is None
    for rule, message in ("cv", "pass cv=10"), ("aic", "rule must be one of"), (9, "from 1 to 3"):
        with pytest.raises(ValueError, match=message):
            result.select(rule)
