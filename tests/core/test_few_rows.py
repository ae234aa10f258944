"""A few rows take a short way, which must never be told from the general one but by its speed."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg.core.training import Data
from fastreg.passes.predict_small import Few

RIGHT_SIDES = [
    "x + z",
    "0 + g + x:z",
    "log(x) * g + poly(z, 3) + I(x^2) + scale(z):flag",
    "poly(x, 2):poly(z, 2, raw=TRUE):g + g:factor(k)",
    "(z > 0) * x + I(x * (g == 'a')) + (k %in% c(1, 3)) + I(flag * z) + is.na(g)",
    "ifelse(z > 2, 'up', g) + relevel(factor(k), ref=2) + ifelse(flag, x, sqrt(z))",
    "x + I(2 * x * (z < 5)) + offset(log(x)) + offset(z) + pmin(z, 1)",
]
FITTERS = {
    "lm": lambda *data, **more: fr.lm(*data, **more),
    "glm": lambda *data, **more: fr.glm(*data, family="poisson", **more),
    "lasso": lambda *data, **more: fr.lasso(*data, lambdas=[0.01], **more).at(0.01),
    "subsets": lambda *data, **more: fr.subsets(*data, method="forward", **more).select(1),
    "tree": lambda *data, **more: fr.tree(*data, cp=0, **more),
    "model tree": lambda *data, **more: fr.model_tree(*data, prune=False, missing="impute", **more),
}
NUMBERS = st.floats(0.1, 9) | st.integers(1, 3)
PLAIN = {
    "x": NUMBERS,
    "z": NUMBERS,
    "g": st.sampled_from("abc"),
    "k": st.integers(1, 3),
    "flag": st.booleans(),
}
ODD = st.sampled_from(
    [np.nan, np.inf, None, -1.0, 0, 1.0, True, 1e308, 10**30, "1", "q", " a ", "", np.float32(0.1)]
)
CONTAINERS = [dict, pd.DataFrame, lambda table: pl.DataFrame(table, strict=False)]
CONTAINERS += [
    lambda table: {name: values[0] for name, values in table.items()},
    lambda table: {name: np.array(values) for name, values in table.items()},
    lambda table: table | {"g": table["g"][0]},
    lambda table: table | {"unused": [1, 2]},
    lambda table: pd.DataFrame(table).astype({"g": "category", "k": "category"}),
]


@functools.cache
def training():
    rng = np.random.default_rng(5)
    x, z = rng.uniform(0.5, 3, 300), rng.uniform(-1, 3, 300)
    labels = {"g": rng.choice(list("abc"), 300), "k": rng.integers(1, 4, 300), "flag": x * z > 1}
    return pd.DataFrame({"y": rng.poisson(1 + x), "x": x, "z": z} | labels)


@functools.cache
def fit_of(kind, right, offset=None):
    table = training()
    offset = table.x.to_numpy() if offset == "vector" else offset
    with warnings.catch_warnings(action="ignore", category=fr.FitWarning):
        if right == "frame":
            return FITTERS[kind](table[["x", "z"]], table.y, offset=offset)
        if right == "array":
            X = np.c_[table.x + 1e6, table.z, 2 * table.z]
            return FITTERS[kind](X, table.y.to_numpy(), offset=offset)
        right = right.removeprefix("0 + ") if "tree" in kind else right
        return FITTERS[kind](f"y ~ {right}", table, offset=offset)


def outcome(fit, new, offset):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = fit.predict(new, offset=offset)
            found = result.shape, result.dtype, [value.hex() for value in result + 0.0]
        except (TypeError, ValueError) as error:
            found = repr(error)
    return found, [str(warning.message) for warning in caught]


def assert_same_both_ways(fit, new, offset=None):
    with mock.patch.object(Few, "predict", return_value=None):
        expected = outcome(fit, new, offset)
    assert outcome(fit, new, offset) == expected


@st.composite
def tables(draw):
    n_rows = draw(st.sampled_from([1, 1, 2, 5]))
    table = {name: [draw(values) for _ in range(n_rows)] for name, values in PLAIN.items()}
    for name in draw(st.lists(st.sampled_from(list(PLAIN)), max_size=1)):
        table[name][0] = draw(ODD)
    return draw(st.sampled_from(CONTAINERS))(table)


@pytest.mark.parametrize("right", [*RIGHT_SIDES, "frame"])
@settings(max_examples=120)
@given(
    kind=st.sampled_from(list(FITTERS)),
    offset=st.sampled_from([None, None, None, "x", "vector"]),
    given_offset=st.sampled_from([None, None, None, [0.5]]),
    new=tables(),
)
def test_tables_get_the_general_answer_or_error(right, kind, offset, given_offset, new):
    assert_same_both_ways(fit_of(kind, right, offset), new, given_offset)


@settings(max_examples=300)
@given(
    kind=st.sampled_from(list(FITTERS)),
    offset=st.sampled_from([None, None, "vector"]),
    given_offset=st.sampled_from([None, None, [0.5], [np.inf], np.arange(2)]),
    rows=st.lists(st.tuples(NUMBERS | ODD, NUMBERS, st.sampled_from([2, 2, 3])), max_size=2),
    form=st.sampled_from([list, np.array, np.asfortranarray, np.ravel, np.transpose]),
)
def test_arrays_get_the_general_answer_or_error(kind, offset, given_offset, rows, form):
    new = form([[x, z, times * z] for x, z, times in rows])
    assert_same_both_ways(fit_of(kind, "array", offset), new, given_offset)


@pytest.mark.parametrize("kind", FITTERS)
@pytest.mark.parametrize("right", [*RIGHT_SIDES, "frame"])
def test_plain_rows_take_the_short_way(kind, right):
    fit, table = fit_of(kind, right), training()
    table = table[table.z > 0].iloc[:200]
    expected = fit.predict(pd.concat([table] * 3))[:200]
    with mock.patch.object(Data, "bind", side_effect=AssertionError):
        for new in table, pl.from_pandas(table), table.to_dict("list"):
            assert_array_equal(fit.predict(new), expected)
        assert_array_equal(fit.predict(table.to_dict("records")[0]), expected[:1])
        assert_array_equal(fit.predict(table.iloc[:1]), expected[:1])


def test_a_classifier_takes_the_short_way_too():
    table = training()
    fit = fr.model_tree("g ~ x + z + factor(k)", table, prune=False)
    expected = fit.probabilities[:9]
    with mock.patch.object(Data, "bind", side_effect=AssertionError):
        assert_array_equal(fit.predict_proba(table[:9]), expected)


def test_one_column_takes_a_vector_as_rows(arrays):
    X, y = arrays
    fit = fr.lm(X[:, 0], y)
    assert_array_equal(fit.predict(X[:3, 0]), fit.fitted[:3])
    assert_array_equal(fr.lm(X, y).predict(X[0]), fr.lm(X, y).fitted[:1])
    assert_same_both_ways(fr.lm(X[:, :0], y), [])


def test_threads_do_not_share_their_rows():
    fit, rows = fit_of("lm", RIGHT_SIDES[2]), training().to_dict("records")
    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate(list(pool.map(fit.predict, rows * 10)))
    assert_array_equal(found, np.tile(fit.fitted, 10))


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_means_keep_their_digits_in_the_tails(link):
    from scipy.special import expit, ndtr

    inverse = {"logit": expit, "probit": ndtr, "cloglog": lambda eta: -np.expm1(-np.exp(eta))}
    fit = fr.glm("I(y > 2) ~ x", training(), family="binomial", link=link)
    new = {"x": [*np.linspace(-30, 30, 11), np.nan]}
    assert_allclose(fit.predict(new), inverse[link](fit.predict(new, "link")), rtol=1e-12)


LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "some columns": lambda X: np.c_[X, np.full(len(X), np.nan)][:, :-1],
    "some Fortran columns": lambda X: np.asfortranarray(np.c_[X, X * np.nan])[:, : X.shape[1]],
    "backwards": lambda X: X[::-1],
    "frame": lambda X: pd.DataFrame(X).add_prefix("x"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [1, 2, 7, 8, 19])
def test_thousands_of_rows_take_the_short_way(layout, width):
    rng = np.random.default_rng(width)
    X, y = rng.standard_normal((2003, width)) + 50, rng.standard_normal(2003)
    fit = fr.lm("y ~ .", LAYOUTS[layout](X).assign(y=y)) if layout == "frame" else fr.lm(X, y)
    for n_rows in 8, 11, 12, 2003:
        new = LAYOUTS[layout](X[:n_rows])
        assert_same_both_ways(fit, new)
        with mock.patch.object(Data, "bind", side_effect=AssertionError):
            assert len(fit.predict(new)) == n_rows
    for value in np.nan, np.inf:
        X[1000, -1] = value
        assert_same_both_ways(fit, LAYOUTS[layout](X))


@pytest.mark.parametrize("stray", [0, 1])
def test_aliases_and_offsets_among_many_rows(stray):
    table = training()
    new = np.c_[table.x + 1e6, table.z, 2 * table.z]
    new[17, 2] += stray
    assert_same_both_ways(fit_of("lm", "array", "vector"), new, table.x.to_numpy())
