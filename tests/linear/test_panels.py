"""Windows by group and by time, fading weights, and one group's fit, against loops of `lm`."""

import datetime as dt
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr

pytestmark = pytest.mark.filterwarnings("ignore::fastreg.RankWarning")
START = np.datetime64("2020-01-01")


def panel(n=300, n_groups=3, seed=0, most_step=2, least_step=1):
    rng = np.random.default_rng(seed)
    t = np.cumsum(rng.integers(least_step, most_step + 1, n))
    x, z, noise = rng.normal(size=(3, n))
    g = np.minimum(rng.geometric(0.5, n), n_groups)
    columns = {"t": t, "day": START + t, "g": g, "x": x + 100, "z": z, "y": x + g * z + noise}
    return pd.DataFrame(columns | {"w": rng.integers(0, 4, n)})


@given(
    n=st.sampled_from([40, 700, 3000]),
    n_groups=st.sampled_from([1, 4]),
    by_time=st.booleans(),
    window=st.sampled_from([None, 9, 37, 400]),
    halflife=st.sampled_from([None, 2.5, 150]),
    traits=st.sets(st.sampled_from(["ties", "shuffled", "gaps", "weights", "runs"])),
    seed=st.integers(0, 99),
)
@settings(max_examples=120)
def test_each_window_is_lm(n, n_groups, by_time, window, halflife, traits, seed):
    table = panel(n, n_groups, seed, least_step=int("ties" not in traits))
    table = table.sample(frac=1, random_state=seed) if "shuffled" in traits else table
    table = table.sort_values("g", kind="stable") if "runs" in traits else table
    table = table.reset_index(drop=True).astype({"t": float})
    if "gaps" in traits:
        table.loc[::7, "x"], table.loc[3::31, "t"] = np.nan, np.nan
    options = {"weights": "w" if "weights" in traits else None, "time": "t" if by_time else None}
    fits = fr.lm_rolling(
        "y ~ x + z", table, window=window, halflife=halflife, by="g", min_periods=4, **options
    )
    for i in np.random.default_rng(seed).choice(n, 12):
        own = table[table.g == table.g[i]]
        clock = own.t if by_time else pd.Series(range(len(own)), own.index)
        age = clock[i] - clock
        own = own[(age >= 0) & (age < min(window or np.inf, 200 * (halflife or np.inf)))]
        own = own[own.x.notna() & ((own.w > 0) | ("weights" not in traits))]
        assert fits.nobs[i] == len(own)
        if len(own) < 4:
            assert np.isnan([*fits.coef[i], fits.fitted[i]]).all()
            continue
        left = 0.5 ** (age[own.index] / (halflife or np.inf))
        fit = fr.lm("y ~ x + z", own, weights=left * (own.w if "weights" in traits else 1))
        count = left.sum() ** 2 / (left**2).sum()
        growth = np.sqrt(fit.df_resid / (count - 3)) if count > 3 else np.nan
        assert_allclose(fits.coef[i], fit.coef, rtol=1e-7, atol=1e-9)
        assert_allclose(fits.stderr[i], fit.stderr * growth, rtol=1e-7)
        assert_allclose(fits.sigma[i], fit.sigma * growth * np.sqrt(count / left.sum()), rtol=1e-7)
        assert_allclose([fits.r2[i], fits.df_resid[i]], [fit.r2, max(count - 3, 0)], rtol=1e-7)


def test_faded_errors_are_honest():
    x, y = np.random.default_rng(0).normal(size=(2, 100_000))
    fits = fr.lm_rolling(x, y, halflife=20)
    assert 0.04 < (fits.pvalue[100:, 1] < 0.05).mean() < 0.06
    assert_allclose((fits.sigma[100:] ** 2).mean(), 1, rtol=0.02)


@pytest.mark.parametrize(
    "length", ["30D", dt.timedelta(30), np.timedelta64(720, "h"), pd.Timedelta(30, "D")]
)
def test_dates_and_durations_in_any_form(length):
    table = panel()
    expected = fr.lm_rolling("y ~ x", table, window=30, halflife=30, time="t").coef
    for data in (
        table,
        table.astype({"day": "datetime64[ns]"}).set_index(["day", "g"]),
        table.assign(day=table.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        table.assign(day=table.day.dt.date),
        pl.DataFrame(pa.table(table)).cast({"day": pl.Date}),
    ):
        fits = fr.lm_rolling("y ~ x", data, window=length, halflife=length, time="day")
        assert_allclose(fits.coef, expected, rtol=1e-9)
    assert fits.window == dt.timedelta(30)
    assert "windows of 30 days with a half-life of 30 days" in repr(fits)


def test_a_time_at_the_edge_is_outside_whatever_its_rounding():
    table = panel(most_step=1)
    assert fr.lm_rolling("y ~ x", table, window=0.7, time=table.t / 10).nobs.max() == 7


def test_with_dates_a_number_counts_rows_in_order_of_time():
    table = panel()
    backwards = fr.lm_rolling("y ~ x", table[::-1], window=20, time="day")
    forwards = fr.lm_rolling("y ~ x", table, window=20)
    assert_allclose(backwards.coef[::-1], forwards.coef)
    assert_allclose(backwards.predict(table), forwards.predict(table))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": "30D"}, "needs dates"),
        ({"window": "30D", "time": "t"}, "needs dates"),
        ({"window": "3M", "time": "day"}, "fixed duration"),
        ({"window": "30", "time": "day"}, "fixed duration"),
        ({"halflife": "-1D", "time": "day"}, "fixed duration"),
        ({"halflife": 0}, "halflife must"),
        ({"time": ["t", "day"]}, "one vector"),
        ({"time": [*"ab"] * 150}, "numbers or dates"),
        ({"time": [np.nan] * 300}, "missing value"),
        ({"by": [np.nan] * 300}, "No row is complete"),
    ],
)
def test_refusals(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fr.lm_rolling("y ~ x", panel(), **options)


@pytest.mark.parametrize("predict_only", [False, True])
def test_each_group_predicts_by_its_latest_window(predict_only, tmp_path):
    table = panel()
    table.loc[5, "g"] = 9  # too short for a fit
    fits = fr.lm_rolling("y ~ x", table, window=20, by="g", time="day")
    fits.save(tmp_path / "fits.json", predict_only=predict_only)
    last = table.groupby("g").tail(1)
    for own in fits, fr.load(tmp_path / "fits.json"):
        assert_allclose(own.predict(last), fits.fitted[last.index])
    assert np.isnan(fits.fitted[last.index]).sum() == 1
    assert_array_equal(pickle.loads(pickle.dumps(fits)).with_data(table).residuals, fits.residuals)
    with pytest.raises(ValueError, match="no fit"):
        fits.predict({"x": 1, "g": 77})


@pytest.mark.parametrize(
    "hold", [lambda t: t.set_index("g"), pa.table, lambda t: pl.DataFrame(pa.table(t)), dict]
)
def test_one_groups_whole_fit(hold):
    table = panel()
    table.loc[4, "x"] = np.nan
    fits = fr.lm_by("y ~ poly(x, 2) + z", hold(table), by="g", weights=table.w.to_numpy())
    one, expected = fits[2], fr.lm("y ~ poly(x, 2) + z", table[table.g == 2], weights="w")
    assert_allclose(one.coef, fits.coef[1])
    assert_allclose(one.residuals, expected.residuals)
    assert_allclose(one.robust(cluster="t").stderr[-1], expected.robust(cluster="t").stderr[-1])
    assert [fit.nobs for fit in fits] == [*fits.nobs]
    assert 2.0 in fits
    with pytest.raises(KeyError, match="no group 'a'"):
        fits["a"]


def test_one_groups_fit_of_arrays_knows_changed_data():
    table = panel()
    X, y = table[["x", "z"]].to_numpy(copy=True), table.y.to_numpy(copy=True)
    fits = fr.lm_by(X, y, by=[table.g, table.t > 200])
    assert_allclose(fits[1, True].coef, fits.coef[1])
    y += 1
    with pytest.raises(ValueError, match="has changed"):
        fits[1, True]


@pytest.mark.filterwarnings("ignore:The VIF")
@pytest.mark.parametrize("is_sorted", [False, True])
def test_an_alias_is_told_from_a_near_one(is_sorted):
    rng = np.random.default_rng(0)
    X, y, g = rng.normal(size=(4000, 4)), rng.normal(size=4000), np.arange(4000) % 10
    g = np.sort(g) if is_sorted else g
    X[:, 2] = X[:, 0] - X[:, 1] + 1e-10 * X[:, 2] * (g % 2)
    X[:, 3] = np.where(g < 5, np.sin(g), X[:, 3])
    expected = [fr.lm(X[g == k], y[g == k]).coef for k in range(10)]
    assert_allclose(fr.lm_by(X, y, by=g).coef, expected, rtol=1e-5)
