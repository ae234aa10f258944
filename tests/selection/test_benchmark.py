import os
import pickle
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import max_error, mean_poisson_deviance

import fastreg as fr


class Mean:
    def fit(self, X, y):
        self.mean = y.mean()

    def predict(self, X):
        return np.full(X.shape[0], self.mean)


def broken(X, y):
    raise RuntimeError("out of luck")


def test_scores_are_those_of_cross_validation(table, arrays):
    table.loc[3, "x"] = np.nan
    datasets = {"arrays": arrays, "formula": ("y ~ x + g", table)}
    result = fr.benchmark({"ours": fr.lm, "theirs": LinearRegression()}, datasets, cv=4, seed=2)
    for name, pair in datasets.items():
        expected = fr.cross_validate(fr.lm(*pair), cv=4, seed=2)
        for algorithm in "ours", "theirs":
            row, folds = result.table.loc[name, algorithm], result.folds.loc[name].loc[algorithm]
            assert_allclose(row[expected.pooled.index].astype(float), expected.pooled)
            assert_allclose(folds[expected.scores.columns], expected.scores)
            assert row["fit_seconds"] == np.median(folds["fit_seconds"])
    assert result.table["error"].isna().all()
    assert_allclose(result.ranking()[["mean_rank", "difference"]], [[1.5, 0]] * 2, atol=1e-12)
    assert pickle.loads(pickle.dumps(result)).table.equals(result.table)


def test_every_container_gives_the_same_scores(table, arrays):
    X, y = arrays
    columns, named = table[["x", "z", "y"]].to_dict("list"), table[["x", "z"]]
    datasets = {
        "arrays": arrays,
        "lists": (X.tolist(), y.tolist()),
        "sparse": (sparse.csc_array(X), y),
        "shuffled": (named, table["y"].sample(frac=1, random_state=0)),
        "polars X": (pl.from_pandas(named), pl.Series(y)),
        **{each: ("y ~ .", each(columns)) for each in (dict, pd.DataFrame, pl.DataFrame, pa.table)},
    }
    for sizes in None, [30]:
        scores = fr.benchmark({"ols": fr.lm}, datasets, cv=2, sizes=sizes).table["rmse"]
        assert_allclose(scores, scores.iloc[0])


def test_a_failure_spoils_nothing_else(arrays):
    class Gappy(Mean):
        def predict(self, X):
            return np.where(X[:, 0] > 0, np.nan, self.mean)

    algorithms = {
        "broken": broken,
        "gappy": Gappy(),
        "path": fr.lasso,
        "mean": Mean(),
        "ols": fr.lm,
    }
    result = fr.benchmark(algorithms, {"d": arrays}, cv=3)
    errors = result.table.loc["d", "error"]
    assert errors["broken"] == "RuntimeError: out of luck"
    assert "missing or infinite" in errors["gappy"]
    assert "select()" in errors["path"]
    assert "d, broken: RuntimeError: out of luck" in str(result)
    ranking = result.ranking()
    assert ranking["mean_rank"].to_dict() == {
        "ols": 1,
        "mean": 2,
        "broken": 4,
        "gappy": 4,
        "path": 4,
    }
    folds = result.folds.loc["d", "rmse"]
    gaps = (folds["mean"] - folds["ols"]) / folds["ols"].mean()
    pooled = result.table.loc["d", "rmse"]
    expected = pooled["mean"] / pooled["ols"] - 1, gaps.sem()
    assert_allclose(ranking.loc["mean", ["difference", "difference_se"]], expected)
    nothing = fr.benchmark({"broken": broken}, {"d": arrays})
    assert nothing.folds.empty
    assert nothing.plot().axes
    with pytest.raises(ValueError, match="No algorithm has"):
        nothing.ranking()


def test_one_that_hangs_or_crashes_is_stopped(arrays):
    algorithms = {
        "hangs": lambda X, y: time.sleep(600),
        "crashes": lambda X, y: os._exit(1),
        "raises": lambda X, y: 1 / 0,
    }
    table = fr.benchmark(algorithms, {"d": arrays}, timeout=0.5).table.loc["d"]
    assert "took over 0.5 s" in table.loc["hangs", "error"]
    assert "Terminated" in table.loc["crashes", "error"]
    assert "ZeroDivisionError" in table.loc["raises", "error"]
    apart, here = (fr.benchmark({"a": fr.lm}, {"d": arrays}, timeout=t).table for t in (300, None))
    assert apart["rmse"].equals(here["rmse"])


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_the_first_call_stands_apart_and_memory_is_seen(arrays):
    calls = []

    def hungry(X, y):
        calls.append(time.sleep(0 if calls else 0.3))
        np.ones(10**7)
        return fr.lm(X, y)

    row = fr.benchmark({"hungry": hungry}, {"d": arrays}, cv=2).table.iloc[0]
    assert row["first_seconds"] >= 0.3
    assert row["peak_mb"] == pytest.approx(80, rel=0.2)


def test_metrics_and_their_direction(arrays):
    metrics = [max_error, "cor2", mean_poisson_deviance]
    X, y = arrays[0], np.exp(arrays[1] / 2)
    result = fr.benchmark({"ols": fr.lm, "mean": Mean()}, {"d": (X, y)}, metrics=metrics)
    assert "A metric failed" in result.table.loc[("d", "ols"), "error"]
    assert result.table.loc[("d", "mean"), "max_error"] == result.folds["max_error"].max()
    assert result.ranking("r2").index[0] == "ols"
    with pytest.raises(ValueError, match="higher_is_better"):
        result.ranking("max_error")


def test_events_get_the_scores_of_a_classifier(table):
    table["event"] = np.where(table["x"] + table["w"] + table["site"] % 2 > 2, "yes", "no")
    algorithms = {"ours": partial(fr.glm, family="binomial"), "theirs": LogisticRegression()}
    datasets = {"formula": ("event ~ x", table), "labels": (table[["x"]], table["event"])}
    datasets["numbers"] = table[["x"]], 1 * (table["event"] == "yes")
    found = fr.benchmark(algorithms, datasets, cv=3).table[["deviance", "auc"]]
    expected = fr.cross_validate(fr.glm("event ~ x", table, family="binomial"), cv=3).pooled
    assert_allclose(found.iloc[::2], [expected[["deviance", "auc"]]] * 3)
    assert_allclose(found.iloc[1::2], found.iloc[::2], rtol=0.1)


def test_sizes_and_figures(arrays):
    seen = set()

    def counting(X, y):
        seen.add(len(y))
        return fr.lm(X, y)

    result = fr.benchmark({"$a$": counting}, {"<i>": arrays}, cv=2, sizes=[40, 20, 100])
    assert seen == {10, 20}
    assert "under 100 rows" in result.table.loc[("<i>", "$a$", 100), "error"]
    assert result.ranking()["failures"].item() == 0
    figure = result.plot()
    assert list(figure.axes[0].lines[0].get_xdata()) == [20, 40, 100]
    assert figure.legends[0].texts[0].get_text() == r"\$a\$"
    assert "&lt;i&gt;" in result._repr_html_()


def test_bad_arguments(arrays, table):
    X, y = arrays
    good = {"algorithms": {"a": fr.lm}, "datasets": {"d": arrays}}
    for change, message in [
        ({"algorithms": [fr.lm]}, "dict by name"),
        ({"algorithms": {"a": LinearRegression}}, r"write LinearRegression\(\)"),
        ({"algorithms": {"a": fr.lm(X, y)}}, r"use compare\(\)"),
        ({"datasets": {"d": table}}, "must be a pair"),
        ({"datasets": {"d": (table, "y")}}, "must be a pair"),
        ({"datasets": {"d": (X, y[1:])}}, "(?s)X has 60 rows.*data set 'd'"),
        ({"metrics": ["nonsense"]}, "metric's name"),
        ({"metrics": {"error": max_error}}, "Two columns"),
        ({"sizes": [0.5]}, "A size"),
        ({"timeout": 0}, "positive number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            fr.benchmark(**good | change)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gaussian", {}),
        ("binomial", {}),
        ("poisson", {}),
        ("gamma", {"link": "log"}),
        ("negative_binomial", {}),
        ("tweedie", {"power": 1.5}),
    ],
)
def test_a_generated_problem_has_the_stated_truth(family, options):
    X, y = problem = fr.make_regression(20_000, 4, family=family, sparsity=0.5, correlation=0.6)
    fit = fr.glm(X, y, family=family, **options)
    assert (abs(fit.coef - problem.coef) < 4 * fit.stderr).all()
    assert np.count_nonzero(problem.coef) == 2
    assert_allclose(np.cov(X.T), 0.6 + 0.4 * np.eye(4), atol=0.03)
    assert_allclose(pickle.loads(pickle.dumps(problem)).coef, problem.coef)


def test_generated_predictors():
    assert np.count_nonzero(fr.make_regression(50, 3, sparsity=0.95).coef) == 1
    assert np.linalg.cond(fr.make_regression(200, 8, condition=1e9)[0]) == pytest.approx(1e9, 1e-5)
    X, y = fr.make_regression(500, 400, density=0.01, seed=1)
    assert (X.nnz, X.has_canonical_format) == (2000, True)
    assert (y == fr.make_regression(500, 400, density=0.01, seed=1)[1]).all()
    for options in {"correlation": 1}, {"condition": 10, "density": 0.5}, {"n_rows": 10**13}:
        with pytest.raises(ValueError, match=r"must be|only one|GB"):
            fr.make_regression(**options)
