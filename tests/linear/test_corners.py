"""Rare inputs on which least squares must be right, or say that it cannot be."""

import gc
import pickle
import unicodedata
import weakref

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr


@pytest.mark.parametrize("formula", ["y ~ lon + I(lon^2)", "y ~ lon * lat + I(lon^2) + I(lat^2)"])
def test_terms_made_from_float32_are_not_aliased_with_it(rng, formula):
    lon, lat = rng.uniform([-74.02, 40.7], [-73.93, 40.8], (5000, 2)).astype("f4").T
    y = 1e3 * (lon + 73.975) ** 2 + 0.1 * rng.normal(size=5000)
    fit = fr.lm(formula, {"y": y, "lon": lon, "lat": lat})
    expected = fr.lm(formula, {"y": y, "lon": lon.astype(float), "lat": lat.astype(float)})
    assert_allclose(fit.coef, expected.coef, 1e-9)


@pytest.mark.parametrize("kind", ["HC0", "HC1"])
def test_robust_errors_that_are_zero_by_construction_are_undefined(table, kind):
    with pytest.warns(fr.FitWarning, match="undefined"):
        clustered = fr.lm("y ~ g", table).robust(kind, "g")
    assert np.isnan([*clustered.pvalue, clustered.f_test.pvalue]).all()
    table.loc[0, "g"] = "alone"
    with pytest.warns(fr.FitWarning, match=r"undefined for g\[alone\]:"):
        fit = fr.lm("y ~ 0 + g", table).robust(kind)
    assert np.isnan(fit.stderr).tolist() == [False, True, False, False]


def test_a_robust_error_is_right_or_undefined_beside_a_far_noisier_group(rng):
    group, noise = np.arange(100) % 2, rng.normal(size=100)
    expected = noise[::2].std() / np.sqrt(50)
    assert_allclose(fr.lm(group, 1e4**group * noise).robust("HC0").stderr[0], expected, 1e-6)
    with pytest.warns(fr.FitWarning, match="undefined for Intercept"):
        assert np.isnan(fr.lm(group, 1e8**group * noise).robust("HC0").stderr[0])


@pytest.mark.parametrize("formula", ["y ~ exp(x)", "y ~ poly(x, 2)", "y ~ x"])
def test_a_dropped_fit_frees_its_data_without_a_collection(rng, formula):
    x, y = rng.normal(size=(2, 400_000)).copy()
    x = np.where(np.arange(len(x)) == 5, np.nan, x)
    fr.lm(formula, {"x": x.copy(), "y": y})  # compiling makes cycles of its own
    gc.disable()
    try:
        alive = weakref.ref(x)
        fr.lm(formula, {"x": x, "y": y}, threads=1 + (formula == "y ~ x"))
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_pickled_array_fits_are_nested_only_if_their_columns_agree(table, arrays):
    X, y = arrays

    def saved(X):
        return pickle.loads(pickle.dumps(fr.lm(X, y)))

    assert fr.anova(saved(X[:, 0]), saved(X)).equals(fr.anova(fr.lm(X[:, 0], y), fr.lm(X, y)))
    with pytest.raises(ValueError, match="cannot be compared"):
        fr.anova(saved(table["w"].to_numpy()), saved(X))


def test_an_updated_array_fit_is_still_one_of_arrays(arrays):
    X, y = arrays
    flags = X > 0
    fit = fr.lm(flags, y, intercept=False)
    assert_allclose(fit.update(". ~ .").coef, fit.coef)
    smaller = fr.lm(X, y).update(". ~ . - x1")
    assert_allclose(smaller.predict(X), fr.lm(X[:, 0], y).fitted)
    assert_allclose(pickle.loads(pickle.dumps(smaller)).with_data(X, y).fitted, smaller.fitted)
    with pytest.raises(TypeError, match="sparse"):
        fr.lm(sparse.csr_array(X), y).update(". ~ . - x1")


def test_labels_that_look_alike_are_one_level_or_refused():
    composed, decomposed = (unicodedata.normalize(form, "Zürich") for form in ("NFC", "NFD"))
    y = [1.0, 2, 3, 5, 4, 6]
    fit = fr.lm("y ~ city", {"y": y, "city": ["Bern", composed, decomposed] * 2})
    assert fit.names == ("Intercept", f"city[T.{composed}]")
    with pytest.raises(ValueError, match="invisible"):
        fr.lm("y ~ city", {"y": y, "city": ["Bern", "Basel", "Ba\u200bsel"] * 2})


def test_scales_too_far_apart_for_a_variance_are_refused(arrays):
    X, y = arrays
    assert_allclose(fr.lm(X * 1e120, y).stderr[1:] * 1e120, fr.lm(X, y).stderr[1:])
    with pytest.raises(ValueError, match=r"'x.' is over 1e140 times that of 'y'"):
        fr.lm(X * 1e100, y / 1e100)
    with pytest.raises(ValueError, match="'x1' is over 1e140 times that of 'x0'"):
        fr.lm(X * [1e-100, 1e100], y)


def test_a_dictionary_of_keys_and_a_sparse_row(arrays):
    X, y = arrays
    fit = fr.lm(sparse.dok_array(X), y)
    assert_allclose(fit.coef, fr.lm(X, y).coef)
    assert_allclose(fit.predict(sparse.coo_array(X[3])), fit.fitted[3:4])


def test_new_rows_that_break_an_alias_of_large_numbers_are_noticed(rng):
    start = rng.uniform(1.6e9, 1.7e9, 200)
    duration = rng.uniform(0, 600, 200)
    X = np.c_[start, start + duration, duration]
    with pytest.warns(fr.RankWarning, match="x2"):
        fit = fr.lm(X, duration + rng.normal(size=200))
    assert_allclose(fit.predict(X), fit.fitted)
    with pytest.warns(fr.RankWarning, match="200 of the new rows"):
        fit.predict(X + np.array([0, 0, 3600]))


def test_a_frame_stored_as_one_matrix_is_read_like_any_other(arrays):
    X, y = arrays
    frame = pd.DataFrame(X.copy(), columns=["a", "b"])
    fit = fr.lm(frame, y)
    frame.loc[3, "b"] = np.nan
    assert_allclose(fit.coef, fr.lm(X, y).coef)
    assert_allclose(fit.predict(frame[["b", "a"]])[4:], fr.lm(X, y).fitted[4:])
    with pytest.raises(ValueError, match="Column 'b' has a missing value in row 3"):
        fr.lm(frame, y)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i8", "u8"])
def test_integer_codes_at_the_ends_of_their_type(dtype):
    limits = np.iinfo(dtype)
    low = limits.min if limits.bits == 8 else limits.max - 9
    codes = np.array([limits.max, low] * 200, dtype)
    fit = fr.lm("y ~ factor(k)", {"y": np.tile([3.0, 1.0], 200), "k": codes})
    assert fit.names[1] == f"factor(k)[T.{limits.max}]"
    assert_allclose(fit.coef, [1, 2])


@pytest.mark.parametrize("first_weight", [0.0, 1e-30])
def test_a_large_response_after_rows_without_weight_keeps_its_digits(rng, first_weight):
    X, y = rng.standard_normal((300, 2)), 1e12 + rng.standard_normal(300)
    weights = np.where(np.arange(300) < 100, first_weight, 1.0)
    y[:100] = 0.0
    found, expected = fr.lm(X, y, weights=weights), fr.lm(X, y - 1e12, weights=weights)
    assert_allclose(found.residuals[100:], expected.residuals[100:], atol=1e-10)
    assert_allclose(found.r2, expected.r2, 1e-9)
