"""Rolling and expanding fits, against `lm` on each window and against exact arithmetic."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from reference.exact import exact_fit
from reference.hard import DERIVED, HARD, respond
from reference.many import assert_refit, quietly


def span(end, window):
    return slice(max(end + 1 - (window or end + 1), 0), end + 1)


@pytest.mark.parametrize("kind", ["plain", "weighted", "gaps", "no intercept"])
@pytest.mark.parametrize("window", [1, 3, 7, 64, 65, 131, 250, 1199, 1200, 5000, None])
def test_each_window_is_its_own_lm(rng, window, kind):
    X = rng.standard_normal((1200, 2)) + np.array([0, 50])
    y, w = respond(rng, X, noise=1), None
    if kind == "weighted":
        w = rng.uniform(0.1, 4, 1200) * (rng.random(1200) < 0.8)
    if kind == "gaps":
        X[rng.random(1200) < 0.2, 1] = np.nan
    options = {"weights": w, "intercept": kind != "no intercept", "missing": "drop"}
    fits = quietly(fr.lm_rolling, X, y, window=window, min_periods=1, **options)
    usable = pd.Series(~np.isnan(X[:, 1]) if w is None else w > 0)
    assert_array_equal(fits.nobs, usable.rolling(window or 1200, min_periods=0).sum())
    assert np.isnan(fits.coef[fits.nobs == 0]).all()
    for end in 0, 1, 63, 64, 1199, *rng.integers(0, 1200, 15):
        if fits.nobs[end]:
            assert_refit(fits, end, X, y, w, span(end, window))


@pytest.mark.parametrize("window", [40, 300, None])
@pytest.mark.parametrize("make", HARD)
def test_hard_windows_match_exact_arithmetic(rng, make, window):
    X, y, w = make(rng, 700)
    fits = quietly(fr.lm_rolling, X, y, window=window, weights=w)
    for end in (698, 699) if make.__name__ == "sorted_rows" else (299, 450, 699):
        rows = span(end, window)
        exact = exact_fit(X[rows], y[rows], None if w is None else w[rows])
        assert_allclose(fits.coef[end], exact.coef, rtol=1e-9)
        assert_allclose(fits.stderr[end], exact.stderr, rtol=1e-9)


@pytest.mark.parametrize("window", [30, 500, None])
@pytest.mark.parametrize("make", DERIVED)
def test_singular_windows_spoil_nothing_else(rng, make, window):
    derived = make(rng, 900)
    X = np.r_[derived, rng.integers(0, 99, derived.shape).astype(derived.dtype)]
    y = rng.standard_normal(1800)
    with pytest.warns(fr.RankWarning, match="x2"):
        fits = fr.lm_rolling(X, y, window=window)
    assert np.isnan(fits.coef[:900, 3]).all()
    for end in 600, 899, 910, 1799:
        assert_refit(fits, end, X, y, None, span(end, window))


@pytest.mark.parametrize("window", [20, 250])
@pytest.mark.parametrize("size", [1e12, -1e100, 1e300])
def test_an_outlier_leaves_no_trace(rng, window, size):
    X = np.c_[1.7e9 + np.arange(1500), rng.standard_normal(1500)]
    y = respond(rng, X)
    clean = fr.lm_rolling(X, y, window=window)
    X[500], y[500] = size, size
    with pytest.warns(fr.FitWarning) if abs(size) > 1e50 else np.errstate():
        fits = fr.lm_rolling(X, y, window=window)
    outside = np.r_[:500, 500 + window : 1500]
    assert (
        abs(fits.coef - clean.coef)[outside][window:] < 1e-9 * clean.stderr[outside][window:]
    ).all()


@pytest.mark.parametrize("window", [100, 70_000, None])
def test_a_long_trending_series_does_not_drift_or_depend_on_threads(rng, window):
    n = 200_000
    X = np.c_[1.7e12 + np.arange(n), rng.standard_normal(n).cumsum()]
    y = X[:, 1] + rng.standard_normal(n)
    fits = fr.lm_rolling(X, y, window=window, threads=3)
    for end in 123_456, n - 1:
        assert_refit(fits, end, X, y, None, span(end, window))
    assert_array_equal(fr.lm_rolling(X, y, window=window, threads=1).coef, fits.coef)


def test_constant_and_perfect_windows(rng):
    x = rng.standard_normal(900)
    fits = fr.lm_rolling(x, np.r_[np.full(450, 0.1), 1 + 2 * x[450:]], window=130)
    assert_allclose(fits.coef[129:450], np.tile([0.1, 0], (321, 1)), rtol=1e-15)
    assert np.isnan(fits.r2[:450]).all()
    assert_allclose(fits.coef[-1], [1, 2], rtol=1e-15)
    assert fits.sigma[-1] < 1e-14


def test_which_windows_get_a_fit(table):
    table.loc[20:27, "x"] = np.nan

    def unfitted(**options):
        return np.flatnonzero(
            np.isnan(fr.lm_rolling("y ~ x", table, **options).coef[:, 0])
        ).tolist()

    assert unfitted(window=9) == [*range(8), 27, 28]
    assert unfitted(window=9, min_periods=4) == [0, 1, 2, *range(25, 31)]
    assert unfitted(window=None) == [0]


def test_a_formula_with_a_factor_weights_and_an_offset(table):
    table.index = pd.date_range("2020-01-01", periods=60)
    model = "y ~ g + x + offset(z)"
    fits = fr.lm_rolling(model, table, window=30, weights="w")
    last = fr.lm(model, table[30:], weights="w")
    assert_allclose(fits.tidy().loc[table.index[-1]], last.tidy(), rtol=1e-9)
    assert_allclose(fits.residuals[-1], last.residuals[-1])
    assert np.isnan(fits.fitted[:29]).all()
    assert_allclose(fits.predict(table), last.predict(table))
    assert fits.to_frame().index.equals(table.index)
    assert "windows of 30 rows" in repr(fits)
    assert_array_equal(pickle.loads(pickle.dumps(fits)).with_data(table).fitted, fits.fitted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be"),
        ({"window": 2.5}, "window must be"),
        ({"window": True}, "window must be"),
        ({"window": 61}, "only 60 rows"),
        ({"window": 5, "min_periods": 6}, "min_periods is 6"),
        ({"window": None, "min_periods": 61}, "No window"),
        ({"window": 5, "weights": -np.ones(60)}, "negative"),
        ({"window": 5, "offset": np.full(60, np.inf)}, "infinite"),
        ({"window": 5, "offset": np.full(60, np.nan)}, "missing value"),
    ],
)
def test_bad_input_is_named(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        fr.lm_rolling(*arrays, **options)
