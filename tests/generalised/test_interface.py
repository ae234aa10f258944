"""The forms of a GLM's data, what a fit offers, and what it refuses."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastreg as fr

MEMBERS = "coef", "stderr", "deviance", "null_deviance", "aic", "nobs"


@pytest.fixture
def table(table, rng):
    event = table["x"] > rng.logistic(size=60)
    counts = rng.poisson(np.exp(1 + table["z"] / 2))
    return table.assign(event=event, label=np.where(event, "yes", "no"), k=counts)


def assert_same(fit, expected, members=MEMBERS):
    for member in members:
        assert_allclose(getattr(fit, member), getattr(expected, member), 1e-8, err_msg=member)


def test_every_form_of_a_binary_response(table):
    X, expected = table[["x", "z"]], fr.glm("event ~ x + z", table, family="binomial")
    declared = pd.Categorical(np.where(table["event"], "a", "b"), ["b", "a"])
    forms = [
        ("label ~ x + z", table),
        ("label ~ x + z", pl.from_pandas(table[["label", "x", "z"]])),
        ("cbind(event, 1 - event) ~ x + z", table),
        ("factor(event) ~ x + z", table),
        ("as.factor(2 + 3 * event) ~ x + z", table),
        ('relevel(label, "no") ~ x + z', table.assign(label=np.where(table["event"], "a", "no"))),
        (X, table[["label"]]),
        (X.to_numpy(), table["event"].to_numpy()),
        (X.to_numpy(), table["label"].tolist()),
        (X.to_numpy(), np.c_[table["event"], ~table["event"]]),
        (X, table["label"][::-1]),
        (X, declared),
        (table[["x", "label", "z"]], "label"),
        (sparse.csr_array(X), table["event"]),
    ]
    for arguments in forms:
        fit = fr.glm(*arguments, family="binomial")
        assert_same(fit, expected)
        if isinstance(arguments[0], str | pd.DataFrame):
            assert_same(fit.update(". ~ . + I(z^2)").update(". ~ . - I(z^2)"), expected)
    assert "event 'yes'" in repr(fr.glm("label ~ x", table, family="binomial"))


def test_a_factor_response_is_read_again_as_in_the_fit(table):
    fit = fr.glm("factor(label) ~ x", table, family="binomial")
    assert "event 'yes'" in repr(fit.update(". ~ . + z", table[:40]))
    assert_allclose(pickle.loads(pickle.dumps(fit)).with_data(table).residuals, fit.residuals)
    paths = (fr.lasso(f"{y} ~ x + z", table, family="binomial") for y in ("factor(label)", "event"))
    assert_allclose(*(path.coefs for path in paths))
    with pytest.raises(ValueError, match=r"two labels, but 'factor\(k\)' has"):
        fr.glm("factor(k) ~ x", table, family="binomial")


def test_only_the_response_may_be_labels(table):
    with pytest.raises(TypeError, match="label"):
        fr.glm("label ~ x + offset(label)", table, family="binomial")


def test_an_updated_array_fit_takes_other_data(table):
    fit = fr.glm(table[["x", "z"]], table["event"], family="binomial").update(". ~ . - z")
    expected = fr.glm("event ~ x + z", table[:40], family="binomial")
    assert_same(fit.update(". ~ . + z", table[:40]), expected)


@pytest.mark.parametrize("family", ["binomial", "quasipoisson", "gamma"])
@pytest.mark.parametrize("intercept", [True, False])
def test_small_arrays_take_a_shortcut_to_the_same_fit(table, family, intercept):
    X = table[["x", "z"]].to_numpy()
    y = (table["event"] if family == "binomial" else table["k"] + 1).to_numpy()
    options = {"family": family, "link": None if family == "binomial" else "log"}
    options |= {"weights": table["w"].to_numpy(), "offset": X[:, 0] / 9, "intercept": intercept}
    fit, general = fr.glm(X, y, **options), fr.glm(X, y, max_iter=99, **options)
    assert_same(fit, general, (*MEMBERS, "cov", "residuals"))
    assert_same(pickle.loads(pickle.dumps(fit)), general)


def test_zero_weights_and_missing_rows_are_left_out(table):
    table.loc[2, "x"], table.loc[2, "k"], table.loc[5, "w"] = np.nan, -4, 0.0
    fit = fr.glm("k ~ x + g + offset(z)", table, family="poisson", weights="w")
    rest = fr.glm("k ~ x + g + offset(z)", table.drop([2, 5]), family="poisson", weights="w")
    assert_same(fit, rest)
    assert_allclose(fit.robust().stderr, rest.robust().stderr)
    assert np.isnan(fit.fitted[2])
    assert fit.fitted[5] > 0 == fit.residuals[5]


def test_pickle_has_no_rows_and_can_get_them_back(table):
    fit = fr.glm("label ~ x + g", table, family="binomial")
    saved = pickle.loads(pickle.dumps(fit))
    assert_same(saved, fit)
    assert_allclose(saved.predict(table), fit.fitted)
    assert_same(saved.update(". ~ . - g", table), fit.update(". ~ . - g"))
    with pytest.raises(ValueError, match="with_data"):
        _ = saved.residuals
    assert_allclose(saved.with_data(table).residuals, fit.residuals)
    with pytest.raises(ValueError, match="not the rows"):
        saved.with_data(table.assign(label=table["label"].to_numpy()[::-1]))


def test_changed_data_is_noticed(table):
    X, y = table[["x", "z"]].to_numpy(), table["k"].to_numpy(copy=True)
    fit, expected = fr.glm(X, y, family="poisson"), fr.glm(X, y.copy(), family="poisson")
    y[0] += 1
    assert_same(fit, expected)
    with pytest.raises(ValueError, match="changed"):
        _ = fit.residuals


def test_profile_limits_raise_the_deviance_by_the_critical_value(table):
    fit = fr.glm("event ~ x + z", table, family="binomial")
    (low, _), (_, high), _ = fit.conf_int(0.9, "profile")
    held = [
        fr.glm("event ~ 0 + x + z", table, family="binomial", offset=np.full(60, low)),
        fr.glm("event ~ z", table, family="binomial", offset=high * table["x"]),
    ]
    assert_allclose([each.deviance - fit.deviance for each in held], 2.705543454, 1e-6)


def test_nested_fits(table):
    small, other, large = (
        fr.glm(f, table, family="poisson") for f in ("k ~ x", "k ~ g", "k ~ x + z")
    )
    assert_allclose(fr.anova(small, large)["pvalue"].iloc[1], large.anova()["pvalue"].iloc[1])
    with pytest.raises(ValueError, match="neither model contains"):
        fr.anova(small, other)
    with pytest.raises(ValueError, match="families"):
        fr.anova(small, fr.glm("k ~ x + z", table, family="quasipoisson"))


def test_summary(table):
    text = str(fr.glm("k ~ x + z", table, family="poisson").summary())
    for expected in "GLM (poisson, log link): k ~ x + z", "z value", "on 57 degrees", "AIC: ":
        assert expected in text
    assert "t value" in fr.glm("k ~ x", table, family="quasipoisson").summary()._repr_html_()


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([0, 1, 2, 1], {"family": "binomial"}, r"y is 2 in row 2 .* cbind"),
        ([1, -1, 2, 1], {"family": "poisson"}, "is -1 in row 1"),
        ([1, 3, 2, 0], {"family": "gamma", "link": "log"}, "is 0 in row 3 .* above zero"),
        ([[1, 2], [1, -1], [0, 1], [2, 2]], {"family": "binomial"}, "negative count in row 1"),
        (list("abca"), {"family": "binomial"}, "two labels, but y has 3"),
        ([0, np.nan, 1, 1], {"family": "binomial"}, "missing value in row 1"),
        (
            [0, 1, 0, 1],
            {"family": "poisson", "offset": np.r_[0, np.inf, 0, 0]},
            "offset is infinite",
        ),
        ([0, 1, 0, 1], {"family": "poisson", "weights": np.r_[1, -1, 1, 1]}, "negative"),
        ([0, 1, 0, 1], {"family": "poisson", "weights": np.zeros(4)}, "weights are zero"),
        ([0, 1, 0, 1], {"family": "logistic"}, "family must be one of"),
        ([0, 1, 0, 1], {"family": "poisson", "link": "logit"}, "link for the poisson family"),
        ([0, 1, 0, 1], {"family": "poisson", "start": [1]}, "each of the 2 columns"),
        ([0, 1, 0, 1], {"family": "poisson", "max_iter": 0}, "max_iter"),
    ],
)
def test_bad_input(y, options, message):
    with pytest.raises(ValueError, match=message):
        fr.glm(np.arange(4.0), np.array(y), **options)


@pytest.mark.parametrize("size", [1e-170, 1e170])
def test_column_too_small_or_large_to_square(size):
    with pytest.raises(ValueError, match="Rescale"):
        fr.glm(np.arange(4.0) * size, np.array([0, 1, 0, 1]), family="binomial")
