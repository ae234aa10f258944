"""Several responses: each must get what it would get alone."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr

MEMBERS = "coef stderr statistic pvalue sigma r2 adj_r2 deviance loglik aic bic fitted residuals"


def sample(n=60, p=3, m=4, noise=1.0):
    rng = np.random.default_rng(n + p + m)
    X = rng.normal(size=(n, p))
    return X, X @ rng.normal(size=(p, m)) + noise * rng.normal(size=(n, m)) + np.arange(m)


def assert_as_alone(many, index, alone, rtol=1e-9):
    for name in MEMBERS.split():
        expected = getattr(alone, name)
        atol = rtol * np.nanmax(abs(expected)) * (name in ("fitted", "residuals"))
        for found in getattr(many, name)[..., index], getattr(many[index], name):
            assert_allclose(
                found, expected, rtol * (1e4 if name == "pvalue" else 1), atol, err_msg=name
            )
    assert_allclose(many.conf_int(0.9)[:, index], alone.conf_int(0.9), 100 * rtol)
    assert_allclose(many.f_test.statistic[index], alone.f_test.statistic, rtol)
    assert (many.nobs, many.rank, many.df_resid) == (alone.nobs, alone.rank, alone.df_resid)


@pytest.mark.parametrize("shape", [(60, 3, 2), (300, 4, 600), (30_000, 7, 150), (700, 40, 9)])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("extras", [False, True])
def test_each_response_as_alone(shape, intercept, extras):
    X, Y = sample(*shape)
    options = {"intercept": intercept}
    if extras:
        options |= {"weights": np.arange(len(X)) % 4, "offset": X[:, 0] ** 2}
    fit = fr.lm(X, Y, **options)
    assert fit.coef.shape == fit.stderr.shape == (shape[1] + intercept, shape[2])
    offset = {"offset": np.arange(5.0)} if extras else {}
    for j in 0, shape[2] // 2, -1:
        alone = fr.lm(X, Y[:, j], **options)
        assert_as_alone(fit, j, alone)
        assert_allclose(fit.predict(X[:5], **offset)[:, j], alone.predict(X[:5], **offset), 1e-9)


@pytest.mark.parametrize(
    "store",
    [
        np.asfortranarray,
        lambda Y: Y.astype("f4"),
        lambda Y: Y.astype(">i4"),
        lambda Y: Y.astype(object),
        lambda Y: np.repeat(Y, 2, axis=1)[:, ::2],
        np.ma.masked_array,
        np.ndarray.tolist,
        pd.DataFrame,
        pl.DataFrame,
        lambda Y: pd.DataFrame(Y).astype({1: "Int64"}),
        lambda Y: dict(enumerate(Y.T)),
    ],
)
def test_storage_of_the_responses(store):
    X, Y = sample()
    Y = (10 * Y).round()
    fit = fr.lm(X, store(Y))
    assert_array_equal(fit.coef, fr.lm(X, Y).coef)
    assert_as_alone(fit, 1, fr.lm(X, Y[:, 1]))


def test_frames_are_aligned_and_name_the_responses():
    X, Y = sample()
    table = pd.DataFrame(Y, columns=list("abcd"))
    fit = fr.lm(pd.DataFrame(X), table[::-1])
    assert fit.responses == tuple("abcd")
    assert_allclose(fit.coef, fr.lm(X, Y).coef)
    assert_allclose(fit.tidy().loc["c"], fit["c"].tidy())
    assert fit["c"].formula.startswith("c ~")


def test_one_column_is_one_response():
    X, Y = sample()
    assert_array_equal(fr.lm(X, Y[:, :1]).coef, fr.lm(X, Y[:, 0]).coef)


@pytest.mark.parametrize("n", [200, 40_000])
@pytest.mark.parametrize("case", ["powers", "nearly perfect", "far", "sorted", "no intercept"])
def test_accuracy_is_that_of_one_response(n, case):
    X, Y = sample(n, 6, 5, 1e-9 if case == "nearly perfect" else 1.0)
    if case in ("powers", "no intercept"):
        X = np.linspace(2, 5, n)[:, None] ** np.arange(1, 9)
        Y += X[:, -1:] / 1000
    elif case == "far":
        X, Y = X + 1.7e9, Y + np.array([1e12, 0, -1e9, 0, 1e5])
    elif case == "sorted":
        Y[:40, 2] += 1e9
    options = {"intercept": case != "no intercept", "weights": 1.0 * (np.arange(n) >= 40)}
    fit = fr.lm(X, Y, **options)
    for j in range(5):
        alone = fr.lm(X, Y[:, j], **options)
        assert_allclose(fit.coef[:, j], alone.coef, 1e-9 if n > 200 else 1e-13)
        assert_allclose(fit.stderr[:, j], alone.stderr, 1e-8)
        assert_allclose(fit.r2[j], alone.r2, 1e-9)


def test_only_some_responses_need_refining():
    X, Y = sample(20_000, 5, 300)
    Y[:, ::7] = X[:, :1] + 1e-10 * Y[:, ::7]
    fit = fr.lm(X, Y)
    for j in 7, 8, 294:
        assert_allclose(fit.sigma[j], fr.lm(X, Y[:, j]).sigma, 1e-9)
    assert_array_equal(fit.coef, fr.lm(X, Y, threads=1).coef)


def test_aliases_constants_and_too_few_rows():
    X, Y = sample()
    X, Y[:, 1] = np.c_[X, X[:, 0] - X[:, 1]], 0.1
    with pytest.warns(fr.RankWarning, match="x3"):
        fit, alone = fr.lm(X, Y), fr.lm(X, Y[:, 0])
    assert_as_alone(fit, 0, alone)
    assert np.isnan(fit.r2).tolist() == [False, True, False, False]
    with pytest.warns(fr.RankWarning, match="do not repeat"):
        fit.predict(np.ones((2, 4)))
    with pytest.warns(fr.RankWarning):
        few = fr.lm(X[:3], Y[:3])
    assert_allclose(few.fitted, Y[:3])
    assert np.isnan(few.stderr).all()
    assert "NA" in str(few.summary())


@pytest.mark.parametrize("gap", [1.0, 1e-6])
def test_sparse_predictors(gap):
    X, Y = sample(500, 12, 5)
    X *= abs(X) > 1.7
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    assert_as_alone(fr.lm(sparse.csr_array(X), Y), 3, fr.lm(X, Y[:, 3]), 1e-7)


def test_formulas_with_factors_and_missing_rows():
    X, Y = sample()
    table = pd.DataFrame({"x": X[:, 0], "g": list("abc") * 20, "y": Y[:, 0], "z": abs(Y[:, 1])})
    table.loc[3, "z"] = table.loc[5, "x"] = np.nan
    fit = fr.lm("cbind(y, log(z), both = y + z) ~ x * g + offset(x)", table)
    assert fit.responses == ("y", "log(z)", "both")
    assert fit.n_dropped == 2
    alone = fr.lm("y ~ x * g + offset(x) - z", table)
    assert_as_alone(fit, 0, alone)
    assert_as_alone(fit, 1, fr.lm("log(z) ~ x * g + offset(x)", table))
    assert_allclose(fit["y"].influence().cooks_distance, alone.influence().cooks_distance)
    assert_allclose(fit["y"].anova(), alone.anova())
    assert_allclose(fit.predict(table)[:, 0], alone.predict(table))
    assert_allclose(fit["both"].update(". ~ x").coef, fr.lm("I(y + z) ~ x", table).coef)
    assert fr.lm("cbind(y, z) ~ .", table).terms == ("x", "g")
    restored = pickle.loads(pickle.dumps(fit)).with_data(table)
    assert_array_equal(restored.residuals, fit.residuals)


def test_a_row_is_dropped_from_every_response():
    X, Y = sample()
    Y[7, 2] = np.nan
    with pytest.raises(ValueError, match="y has a missing value in row 7, column 2"):
        fr.lm(X, Y)
    fit = fr.lm(X, Y, missing="drop")
    assert_as_alone(fit, 0, fr.lm(X, Y[:, 0] + 0 * Y[:, 2], missing="drop"))


def test_rows_are_referred_to_and_not_pickled():
    X, Y = sample(2000)
    fit = fr.lm(X, Y)
    stored = pickle.dumps(fit)
    assert len(stored) < 5000
    loaded = pickle.loads(stored)
    assert str(loaded.summary()) == str(fit.summary())
    assert_array_equal(loaded.predict(X), fit.predict(X))
    with pytest.raises(ValueError, match="with_data"):
        _ = loaded.residuals
    with pytest.raises(ValueError, match="not the rows"):
        loaded.with_data(X, Y[:, ::-1])
    assert_array_equal(loaded.with_data(X, Y)[1].residuals, fit[1].residuals)
    Y[9, 1] += 1
    for owner in fit, fit[1]:
        with pytest.raises(ValueError, match="has changed"):
            _ = owner.residuals


def test_printing_is_bounded_and_escaped():
    X, Y = sample(m=50)
    fit = fr.lm(X, pd.DataFrame(Y).rename(columns={0: "<b>"}))
    assert "44 more responses" in repr(fit)
    assert "<b>" not in fit.summary()._repr_html_()
    assert [each.sigma for each in fit] == pytest.approx(fit.sigma)
    assert not fit.coef.flags.writeable


@pytest.mark.parametrize(
    ("act", "error", "naming"),
    [
        (lambda X, Y: fr.lm(X, Y[1:]), ValueError, "59 rows"),
        (lambda X, Y: fr.lm(X, Y.astype(str)), TypeError, "real numbers"),
        (lambda X, Y: fr.lm(X, sparse.csr_array(Y)), TypeError, "toarray"),
        (lambda X, Y: fr.lm(X, Y * [1, 1, np.inf, 1]), ValueError, "infinite"),
        (lambda X, Y: fr.lm(X, Y * [1, 1, 1e-150, 1]), ValueError, "y2"),
        (lambda X, Y: fr.lm(X, Y, missing="skip"), ValueError, "missing"),
        (lambda X, Y: fr.lm("cbind(y, y) ~ 1", {"y": X[:, 0]}), ValueError, "named 'y'"),
        (lambda X, Y: fr.lm("poly(y, 2) ~ 1", {"y": X[:, 0]}), ValueError, "cbind"),
        (lambda X, Y: fr.lm(X, Y)["y9"], KeyError, "y9"),
        (lambda X, Y: fr.lm(X, Y)[4], IndexError, "4"),
        (lambda X, Y: fr.cross_validate(fr.lm(X, Y)), TypeError, r"fit\[0\]"),
    ],
)
def test_bad_input(act, error, naming):
    with pytest.raises(error, match=naming):
        act(*sample())
