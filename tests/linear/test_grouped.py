"""Fits by group, against `lm` on each group and against exact arithmetic."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from reference.exact import exact_fit
from reference.hard import DERIVED, HARD, respond
from reference.many import assert_refit, quietly

SIZES = {
    "tiny": [1, 2, 3, 4, 5, 9, 20] * 3,
    "even": [150, 260, 300] * 4,
    "one huge": [3, 8] * 5 + [40_000] + [2, 30] * 5,
    "single": [77],
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("kind", ["plain", "weighted", "gaps", "no intercept"])
@pytest.mark.parametrize(
    ("sizes", "p"), [*((name, 3) for name in SIZES), ("even", 23), ("even", 101)]
)
def test_each_group_is_its_own_lm(rng, sizes, p, kind, shuffled):
    keys = np.repeat(np.arange(len(SIZES[sizes])) * 3 - 7, SIZES[sizes])
    X = rng.standard_normal((len(keys), p)) + 100 * (keys[:, None] % 5 == 0)
    y, w = respond(rng, X, noise=1) + keys, None
    repeats = np.append(False, np.diff(keys) == 0)
    if kind == "weighted":
        w = rng.uniform(0.1, 4, len(y)) * ~(repeats & (rng.random(len(y)) < 0.1))
    if kind == "gaps":
        X[repeats & (rng.random(len(y)) < 0.1), 1] = np.nan
    if shuffled:
        order = rng.permutation(len(y))
        X, y, keys, w = X[order], y[order], keys[order], None if w is None else w[order]
    options = {"weights": w, "intercept": kind != "no intercept", "missing": "drop"}
    fits = quietly(fr.lm_by, X, y, by=keys, **options)
    assert_array_equal(fits.keys, np.unique(keys))
    for place, key in enumerate(fits.keys):
        assert_refit(fits, place, X, y, w, keys == key)
    assert_allclose(fits.fitted + fits.residuals, np.where(np.isnan(X[:, 1]), np.nan, y))
    assert_allclose(fits.predict(X, by=keys), fits.fitted)
    for threads in 1, 5:
        again = quietly(fr.lm_by, np.asfortranarray(X), y, by=keys, threads=threads, **options)
        assert_array_equal(again.coef, fits.coef)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("n", [30, 400])
@pytest.mark.parametrize("make", HARD)
def test_hard_groups_match_exact_arithmetic(rng, make, n, interleaved):
    parts = [make(rng, n) for _ in range(2)]
    order = np.arange(2 * n).reshape(2, n).T.ravel() if interleaved else np.arange(2 * n)
    X, y, w = (None if a is None else np.r_[a, b][order] for a, b in zip(*parts, strict=True))
    fits = fr.lm_by(X, y, by=order // n, weights=w)
    for place, part in enumerate(parts):
        exact = exact_fit(*part)
        assert_allclose(fits.coef[place], exact.coef, rtol=1e-9)
        assert_allclose(fits.stderr[place], exact.stderr, rtol=1e-9)


@pytest.mark.parametrize("n", [24, 600])
@pytest.mark.parametrize("make", DERIVED)
def test_a_singular_group_spoils_nothing_else(rng, make, n):
    derived = make(rng, n)
    X = np.r_[derived, rng.integers(0, 99, derived.shape).astype(derived.dtype)]
    y, keys = rng.standard_normal(2 * n), np.repeat(["bad", "good"], n)
    for order in np.arange(2 * n), rng.permutation(2 * n):
        with pytest.warns(fr.RankWarning, match=r"x2 .* 1 of 2 groups \(the first is bad\)"):
            fits = fr.lm_by(X[order], y[order], by=keys[order])
        for place, key in enumerate(fits.keys):
            assert_refit(fits, place, X, y, None, keys == key)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, pa.table, dict])
def test_formulas_with_factors_weights_offsets_and_gaps(table, container):
    table = table.assign(site=table.site % 2, x=table.x.mask(table.index == 4))
    table["site"] = table.site.mask(table.index == 9)
    fits = fr.lm_by("y ~ g * x + offset(z)", container(table), by="site", weights="w")
    assert (fits.keys.tolist(), fits.n_dropped) == ([0, 1], 2)
    assert np.flatnonzero(np.isnan(fits.residuals)).tolist() == [4, 9]
    for key, rows in table.groupby("site"):
        fit = fr.lm("y ~ g * x + offset(z)", rows, weights="w")
        assert fits.names == fit.names
        assert_allclose(fits.tidy().loc[key], fit.tidy(), rtol=1e-9)
        assert_allclose(fits.residuals[rows.index], fit.residuals, rtol=1e-9)
        assert_allclose(fits.predict(container(table))[rows.index], fit.fitted, rtol=1e-9)


def test_key_columns_are_not_predictors(table):
    table = table.assign(site=table.site % 2)
    for fits in (
        fr.lm_by("y ~ .", data=table, by=["g", "site"]),
        fr.lm_by(table.drop(columns="y"), table.y, by=("g", "site")),
        fr.lm_by(table, "y", by=["g", "site"]),
        fr.lm_by(table[["x", "z", "w"]], table.y, by=table[["g", "site"]]),
        fr.lm_by(table[["x", "z", "w"]], table.y, by=[table.g, table.site]),
    ):
        assert fits.names == ("Intercept", "x", "z", "w")
        assert fits.keys.tolist() == [(g, site) for g in "abc" for site in range(2)]
        assert_allclose(fits.predict(table, by=["g", "site"]), fits.fitted)
        assert_array_equal(fits.to_frame().loc["b", 1], fits.coef[3])


@pytest.mark.parametrize(
    "labels",
    [
        np.array([-(2**63), 5, 2**63 - 1]),
        np.array([2**63, 2**63 + 1, 2**63 + 2], np.uint64),
        np.array([-128, 0, 127], np.int8),
        np.array([-np.inf, 0.25, 1.0]),
        np.array([0.5, 0.75, 1.0], np.float32),
        np.array([2**60, 2**60 + 1, 2**60 + 2], object),
        np.array(["a", "b", "é"]),
        pd.Categorical(["z", "m", "a"], ["z", "unused", "m", "a"]),
    ],
)
def test_any_kind_of_key(arrays, rng, labels):
    for codes in np.arange(60) // 20, rng.permutation(60) % 3:
        fits = fr.lm_by(*arrays, by=labels[codes])
        assert fits.keys.tolist() == list(labels)
        assert_allclose(fits.coef, fr.lm_by(*arrays, by=codes.tolist()).coef)
        assert_allclose(fits.predict(arrays[0], by=labels[codes]), fits.fitted)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Date])
def test_many_polars_keys_with_rare_ones(rng, dtype):
    numbers = rng.permutation(np.arange(3000) // 4 + 1000)
    keys = pl.Series(numbers).cast(pl.Date if dtype == pl.Date else pl.String).cast(dtype)
    x, y = rng.random((2, 3000))
    fits = fr.lm_by(x, y, by=keys)
    assert fits.keys.tolist() == sorted(keys.unique())
    assert_array_equal(fits.coef, fr.lm_by(x, y, by=numbers).coef)


def test_a_long_polars_column_of_many_labels(rng):
    numbers = np.append(rng.integers(1, 5000, 250_000), [0, 0, 0, -1])
    keys = pl.Series(numbers).replace(-1, None).cast(pl.String).str.zfill(4).alias("^a.*$")
    x, y = rng.random((2, len(numbers)))
    fits = fr.lm_by(x, y, by=keys, missing="drop")
    assert_allclose(fits.coef, fr.lm_by(x[:-1], y[:-1], by=numbers[:-1]).coef, rtol=1e-9)


TIMES = pd.to_datetime(["2020-10-25 00:00", "2020-10-25 00:30", "2020-10-25 01:00"])
SPANS = pd.to_timedelta([-1, 2, 10], "D")
ORDERED = {
    "times": pd.Series(TIMES),
    "nanoseconds": pd.Series(pd.to_datetime([1, 2, 3], unit="ns")),
    "zoned, as clocks go back": pd.Series(TIMES.tz_localize("UTC").tz_convert("Europe/Paris")),
    "durations": pd.Series(SPANS),
    "dates": pd.Series((TIMES + SPANS).date),
    "times of day": pd.Series(TIMES.time),
    "periods": pd.Series(pd.period_range("1999-11", periods=3, freq="M")),
    "bins": pd.Series(pd.cut([3, 7, 50], [2, 5, 10, 99])),
    "categories": pd.Series(pd.Categorical(SPANS[::-1], SPANS[::-1])),
}


@pytest.mark.parametrize("kind", ORDERED)
def test_dates_and_the_like_come_back_as_they_were_given(arrays, rng, tmp_path, kind):
    (X, y), own, codes = arrays, ORDERED[kind], rng.permutation(60) % 3
    by = own[codes].reset_index(drop=True).mask(np.arange(60) == 7)
    expected = fr.lm_by(X, y, by=np.where(by.isna(), np.nan, codes), missing="drop")
    columns = [by]
    if kind not in ("periods", "bins", "categories"):
        columns += [pl.from_pandas(by), pa.array(by), by.tolist()]
    for column in columns:
        fits = fr.lm_by(X, y, by=column, missing="drop")
        assert_array_equal(fits.coef, expected.coef)
        assert list(fits.keys) == own.tolist()
        fits.save(tmp_path / "fits.json")
        loaded = fr.load(tmp_path / "fits.json")
        if kind not in ("times of day", "bins"):
            assert list(loaded.keys) == own.tolist()
        for each in columns:
            assert_array_equal(fits.predict(X, by=each), expected.fitted)
            assert_array_equal(loaded.predict(X, by=each), expected.fitted)
    fits = fr.lm_by(X, y, by=by, missing="drop")
    assert_array_equal(fits.to_frame().loc[own[1]], fits.coef[1])
    pairs = fr.lm_by(X, y, by=[by, np.zeros(60, int)], missing="drop")
    assert pairs.keys.tolist() == [(key, 0) for key in own]


def test_a_time_matches_in_any_unit_zone_or_spelling(arrays):
    (X, y), days = arrays, np.datetime64("2021-03-01") + np.arange(60) % 3
    fits = fr.lm_by(X, y, by=days)
    assert (fits.keys.dtype, "2021-03-02" in repr(fits)) == (days.dtype, True)
    assert fr.lm("y ~ factor(day)", {"y": y, "day": days}).names[1] == "factor(day)[T.2021-03-02]"
    for by in days.astype(">M8[ns]"), days.astype(object), days.astype(str):
        assert_array_equal(fits.predict(X, by=by), fits.fitted)
    zoned = pd.Series(days).dt.tz_localize("Asia/Tokyo")
    fits = fr.lm_by(X, y, by=zoned)
    assert_array_equal(fits.predict(X, by=zoned.dt.tz_convert("UTC")), fits.fitted)
    with pytest.raises(ValueError, match="key '2021-03-01'"):
        fits.predict(X, by=days)


def test_a_group_without_the_baseline_has_no_contrasts_with_it(table):
    table = table.assign(part=(table.g == "a") | (table.index % 2 == 0))
    fits, rows = quietly(fr.lm_by, "y ~ x + g", table, by="part"), table[~table.part]
    fit = fr.lm("y ~ x + g", rows)
    assert_allclose(fits.coef[0], [np.nan, fit.coef[1], np.nan, np.nan])
    assert_allclose(fits.stderr[0], [np.nan, fit.stderr[1], np.nan, np.nan])
    assert_allclose(fits.fitted[rows.index], fit.fitted)


def test_sparse_predictors(rng):
    X, y, keys = (
        scipy.sparse.random(900, 4, 0.1, random_state=0),
        rng.random(900),
        np.arange(900) % 2,
    )
    assert_allclose(fr.lm_by(X, y, by=keys).coef, fr.lm_by(X.toarray(), y, by=keys).coef)


def test_empty_and_overflowing_groups_get_no_fit(arrays):
    (X, y), keys = arrays, np.arange(60) % 3
    X[1, 0] = 1e200
    with pytest.warns(fr.FitWarning) as caught:
        fits = fr.lm_by(X, y, by=keys, weights=keys > 0)
    assert ["too large" in str(each.message) for each in caught] == [True, False]
    assert np.isnan(fits.coef[:2]).all()
    assert np.isnan(fits.fitted[keys < 2]).all()
    assert_refit(fits, 2, X, y, None, keys == 2)


def test_results_are_frozen_printable_and_leave_their_rows(table):
    table = table.assign(g=table.g.replace("a", "<a>"))
    fits = fr.lm_by("y ~ x", table, by="g")
    assert not any(each.flags.writeable for each in (fits.coef, fits.sigma, fits.keys, fits.nobs))
    assert "3 groups of g" in repr(fits)
    assert "&lt;a&gt;" in fits._repr_html_()
    assert "R-squared" in str(fits.summary())
    copy = pickle.loads(pickle.dumps(fits))
    with pytest.raises(ValueError, match="without its rows"):
        _ = copy.fitted
    assert_array_equal(copy.with_data(table).residuals, fits.residuals)
    with pytest.raises(ValueError, match="not the rows"):
        copy.with_data(table.assign(y=table.y + 1))


def test_changed_data_is_noticed(arrays):
    fits = fr.lm_by(*arrays, by=np.arange(60) % 2)
    arrays[0][5, 0] += 1
    with pytest.raises(ValueError, match="has changed"):
        _ = fits.residuals


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: fr.lm_by("y ~ x", d, by="sight"), "no column 'sight'"),
        (lambda d: fr.lm_by("y ~ x", d, by=["g", "sight"]), "no column 'sight'"),
        (lambda d: fr.lm_by("y ~ x", d, by=[1, 2]), "by has 2 values"),
        (lambda d: fr.lm_by("y ~ x", d, by=None), "by is missing"),
        (lambda d: fr.lm_by("y ~ x", d, by=d.x * np.nan), "complete|missing"),
        (lambda d: fr.lm_by("y ~ x", pl.from_pandas(d).lazy(), by="g"), "lm_by needs all the rows"),
        (lambda d: fr.lm_by("y ~ 0", d, by="g"), "no columns"),
        (lambda d: fr.lm_by("cbind(y, z) ~ x", d, by="g"), "one response"),
        (lambda d: fr.lm_by("y ~ x", d, by="g", weights="z"), "negative"),
        (lambda d: fr.lm_by("y ~ x", d, by="site", weights=0 * d.w), "weights are zero"),
        (lambda d: fr.lm_by(d.x.to_numpy(), d.y, by="g"), "no names"),
        (
            lambda d: fr.lm_by(d.x, d.y, by=d.g.mask(d.index == 7)),
            "by has a missing value in row 7",
        ),
        (lambda d: fr.lm_by(d.x.mask(d.index == 7), d.y, by=d.g), "missing value in row 7"),
        (lambda d: fr.lm_by(d.x.mask(d.index == 7, np.inf), d.y, by=d.g), "infinite in row 7"),
        (lambda d: fr.lm_by("y ~ x", d, by="g").predict({"x": 1, "g": "q"}), "key 'q'"),
        (lambda d: fr.lm_by("y ~ x", d, by=d.g).predict(d), "pass by="),
        (lambda d: fr.lm_by(d[["x", "g"]], d.y, by="g").predict(np.ones((2, 1))), "by"),
    ],
)
def test_bad_input_is_named(table, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(table)
