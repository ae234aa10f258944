"""Small files, and data as services and databases give it."""

import json
import pickle
from contextlib import suppress

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from reference import saved


@pytest.mark.parametrize("name", [n for n in saved.RECIPES if n not in ("moments_array", "scan")])
def test_a_file_for_predictions_predicts_or_says_why_not(name, tmp_path):
    table, path = saved.rows(), tmp_path / "fit.json"
    (fit := saved.fit_of(name, table)).save(path, predict_only=True)
    fr.load(path, functions=saved.FUNCTIONS).save(path)
    loaded = fr.load(path, functions=saved.FUNCTIONS)
    assert_array_equal(saved.predictions(name, loaded, table), saved.predictions(name, fit, table))
    assert repr(loaded)
    assert ("left out" in (text := path.read_text())) <= json.loads(text)["kind"].endswith("_only")
    for member in "summary", "tidy", "vif":
        with suppress(ValueError):
            getattr(loaded, member, int)()


def test_its_size_is_linear_in_the_columns(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "fit.json"
    table = {"g": np.arange(4000) % 500, "x": rng.normal(size=4000), "y": rng.normal(size=4000)}
    fr.lm("y ~ x + factor(g)", table).robust().save(path, predict_only=True)
    assert path.stat().st_size < 100 * 500
    loaded = pickle.loads(pickle.dumps(fr.load(path)))
    for call in (
        loaded.tidy,
        loaded.summary,
        lambda: loaded.predict_interval(table),
        lambda: loaded.with_data(table),
    ):
        with pytest.raises(ValueError, match="predict_only=True"):
            call()


class Query:
    """Like a database's relation, whose rows come in another order each time."""

    def __init__(self, table):
        self._table, self.n_runs = table, 0

    def __arrow_c_stream__(self, requested_schema=None):
        self.n_runs += 1
        return pa.table(self._table[:: -((-1) ** self.n_runs)]).__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize("hold", [lambda table: table.to_dict("records"), Query])
def test_records_and_queries(hold):
    table = saved.rows()[["y", "x", "gappy", "g", "k"]]
    for model, options in (fr.lm, {}), (fr.tree, {}), (fr.lm_by, {"by": "k"}):
        expected, fit = (model("y ~ x + gappy", own, **options) for own in (table, hold(table)))
        assert_allclose(fit.fitted, expected.fitted)
        assert_allclose(fit.predict(hold(table)), expected.predict(table))
        assert_allclose(fit.with_data(hold(table)).fitted, expected.fitted)
    numbers = table[["y", "x", "k"]]
    fit = fr.lm(hold(numbers), "y")
    assert_allclose(fit.predict(hold(numbers)), fr.lm("y ~ .", numbers).fitted)


def test_a_record_that_lacks_a_key_has_a_gap():
    fit = fr.lm("y ~ x + g", saved.rows())
    found = fit.predict([{"x": 1, "g": "a"}, {"g": "b"}, {"x": 1}])
    assert_allclose(found, [fit.coef[:2].sum(), np.nan, np.nan])


def test_arguments_find_levels_of_an_index():
    table = saved.rows()[["y", "x", "k", "w", "g"]]
    indexed = table.set_index(["k", "w", "g"])
    fits = [
        fr.lm(f, own, weights="w").robust(cluster="k")
        for f, own in [("y ~ x", table), ("y ~ .", indexed)]
    ]
    assert_allclose(fits[0].stderr, fits[1].stderr)
    assert_allclose(*(fr.cross_validate(fit, cv="g").pooled for fit in fits))
    by_level = fr.lm_by(indexed[["x"]], indexed.y, by="g")
    assert_allclose(by_level.predict(indexed), fr.lm_by("y ~ x", table, by="g").fitted)


def test_a_date_is_its_days():
    days = 18_000 + np.arange(60) ** 2 // 7
    table = pd.DataFrame(
        {"day": days.astype("M8[D]"), "y": np.sin(days), "born": np.datetime64("1999-01-01")}
    )
    table.loc[3, "day"] = pd.NaT
    expected = fr.lm("y ~ d", {"y": table.y, "d": np.where(table.day.isna(), np.nan, days)})
    for own in (
        table,
        table.astype({"day": "M8[ns]"}),
        table.assign(day=table.day.dt.date),
        pl.DataFrame(pa.table(table)).cast({"day": pl.Date}),
        lambda: iter([table[:30], table[30:]]),
    ):
        fit = fr.lm("y ~ as.numeric(day)", own)
        assert_allclose(fit.coef, expected.coef)
        assert_allclose(fit.predict(table[:5]), expected.fitted[:5])
        assert fit.check().failed == expected.check().failed
    assert_allclose(fr.lm("y ~ as.numeric(day - born)", table).coef[1], expected.coef[1])
    with pytest.raises(TypeError, match="neither dates"):
        fit.predict({"day": [18_000]})
    with pytest.raises(TypeError, match=r"as\.numeric"):
        fr.lm("y ~ day", table)
