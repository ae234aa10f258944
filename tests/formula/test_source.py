"""Missing values, suspicious text, new data and the user's own functions."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastreg as fr
from fastreg.data.parts import take
from fastreg.exceptions import FitWarning
from fastreg.formula.source import FormulaSource
from tests.formula.dense import DATA, dense, design_of, matrix_of, new_matrix

nan = np.nan


def with_text(labels):
    return {"y": np.arange(len(labels)), "some text": labels}


def test_levels_of_dropped_rows_go():
    data = {"y": [1, 2, 3, 4, 5], "x": [nan, 1, 2, 3, 4], "g": ["a", "b", "c", None, "b"]}
    design, X = dense(FormulaSource("y ~ g + x", data), np.arange(5) > 0)
    assert design.names == ("Intercept", "g[T.c]", "x")
    assert_array_equal(X[:, 1], [nan, 0, 1, nan, 0])
    assert_array_equal(new_matrix(design, data), X)


def test_training_rows_dropped_by_the_caller_can_be_read_again():
    data, keep = with_text(list("qabab")), np.arange(5) > 0
    design, _ = FormulaSource("y ~ .", data).bind(keep)
    assert_array_equal(design.read(data, training=True).bind(None)[1].keep, keep)
    with pytest.raises(ValueError, match="level 'q' in row 0"):
        design.read(data).bind(None)


def test_missing_raise_names_the_column_and_row():
    with pytest.raises(ValueError, match="'some text' is missing in row 2"):
        design_of("y ~ .", with_text(["a", "b", " ", "a"]), missing="raise")


def test_too_little_is_left():
    with pytest.raises(ValueError, match="'some text' is missing in 3 of 3 rows"):
        design_of("y ~ .", with_text(["", None, ""]))
    with pytest.raises(ValueError, match="only the level 'a'"):
        design_of("y ~ .", with_text(["a", None, "a"]))


def test_subtracted_columns_drop_rows_in_training_only():
    data = pd.DataFrame({"y": range(8), "x": range(8), "z": [nan, *range(7)]})
    data["id"], data["day"] = list("abcdefgh"), pd.date_range("2020-01-01", periods=8)
    design, columns = FormulaSource("y ~ . - z - id - day", data).bind(None)
    assert_array_equal(columns.keep, np.arange(8) > 0)
    assert_array_equal(new_matrix(design, {"x": 3}), [[1, 3]])


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("(x > 1)", [0, 1, nan]),
        ("ifelse(x > 1, 5, 6)", [6, 5, nan]),
        ("ifelse(is.na(x), 0, x)", [1, 2, 0]),
        ("ifelse(x > 1, 'b', 'a')", [0, 1, nan]),
        ("I(x > 1 | y == 3)", [0, 1, 1]),
        ("as.numeric(g != 'a')", [nan, 0, 1]),
    ],
)
def test_gaps_propagate_as_in_r(term, expected):
    data = {"y": [1, 2, 3], "x": [1, 2, nan], "g": [None, "a", "b"]}
    assert_array_equal(matrix_of(f"y ~ {term}", data)[:, 1], expected)


@pytest.mark.parametrize("term", ["I(1 / x)", "(x > 0)", "exp(-x)", "scale(x)", "factor(x)"])
def test_a_transform_cannot_hide_infinity(term):
    with pytest.raises(ValueError, match=r"'x' is infinite in row 1|factor\(x\).* infinite"):
        matrix_of(f"y ~ {term}", {"y": [1, 2, 3], "x": [1, np.inf, 2]})


def test_nan_made_by_a_transform_is_reported_once():
    source = FormulaSource("y ~ log(x) + abs(x)", {"y": [1, 2, 3, 4], "x": [nan, 1, -1, 2]})
    keep = ~np.isnan(dense(source)[1]).any(axis=1)
    with pytest.warns(FitWarning, match=r"log\(x\) is undefined .* row 2") as caught:
        source.bind(keep)
    assert len(caught) == 1
    source.bind(keep)


def test_response_and_offsets():
    source = FormulaSource("cbind(z, 12 - z) ~ offset(x) + offset(log(z))", DATA)
    _, columns = source.bind(None)
    assert source.response_width == 2
    assert_array_equal(take(columns.response, 0, 120), np.c_[DATA["z"], 12 - DATA["z"]])
    assert_allclose(take(columns.offset, 0, 120), DATA["x"] + np.log(DATA["z"]))
    assert_array_equal(take(FormulaSource("z > 5 ~ x", DATA).bind(None)[1].response, 0, 2), [1, 0])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([f"{k},5" for k in range(40)] * 3, "numbers stored as text"),
        ([*map(str, range(40)), "n/a"] * 3, "'n/a'"),
        ([1.5, 2.5, "?", 4.0, 7.25], "numbers stored as text"),
        (["$1,200", "$950", "$1,310.50", "$700"], "numbers stored as text"),
        ([f"{k} %" for k in range(10)] * 5, "numbers stored as text"),
        ([f"C-{k}" for k in range(8)], "identifier"),
        (["North", "north", "South"] * 2, "'North' and 'north'"),
    ],
)
def test_suspicious_text_is_refused_with_a_way_out(labels, message):
    with pytest.raises(ValueError, match=rf"'some text'.*{message}.*factor\(`some text`\)"):
        design_of("y ~ .", with_text(labels))
    assert len(design_of("y ~ factor(`some text`)", with_text(labels)).names) == len(set(labels))


@pytest.mark.parametrize(
    "labels",
    [
        list("11122233"),
        list("abc"),
        ["0.5", "1.0", "2.0"] * 5,
        [f"{week:02}" for week in range(1, 53)] * 2,
        [f"pair {k}" for k in range(200)] * 2,
        pd.Categorical(list("aAbBcCdD")),
    ],
)
def test_codes_are_a_factor(labels):
    assert len(design_of("y ~ .", with_text(labels)).names) == len(set(labels))


def test_new_levels_are_matched_by_value():
    design = design_of("y ~ g + factor(z %% 3) + flag")
    new = {"g": pd.Categorical(["c ", None], ["q", "c "]), "z": [2.0, 1.0], "flag": [1, 0]}
    assert_array_equal(new_matrix(design, new), [[1, 0, 1, 0, 1, 1], [nan] * 6])
    assert np.isnan(new_matrix(design, {"g": nan, "z": 1, "flag": True})).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": "q"}, "'g' has the level 'q'"),
        ({"g": 1}, "'g' held text"),
        ({"flag": 2}, "'flag' held booleans"),
        ({"x": "1.5"}, "'x' holds text"),
    ],
)
def test_new_data_is_checked(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        new_matrix(design_of("y ~ x + g + flag"), {"x": 1, "g": "a", "flag": True} | change)


def test_a_pickled_design_has_no_rows():
    formula, functions = "y ~ g * poly(x, 2) + cube_root(z)", {"cube_root": np.cbrt}
    many = {name: np.tile(column, 100) for name, column in DATA.items()}
    saved = pickle.dumps(design_of(formula, many, functions=functions | {"unused": lambda: 0}))
    assert len(saved) < 3000
    expected = matrix_of(formula, many, functions=functions)[:120]
    assert_array_equal(new_matrix(pickle.loads(saved), DATA), expected)


def test_supplied_functions_give_numbers_matrices_or_labels():
    functions = {
        "waves": lambda x, period: np.c_[np.sin(x / period), np.cos(x / period)],
        "side": lambda g: np.where(g == "a", "left", "right"),
    }
    design = design_of("y ~ waves(x, period = 2) + side(g)", functions=functions)
    assert design.names[2:] == ("waves(x, period = 2)[2]", "side(g)[T.right]")
    assert_allclose(new_matrix(design, {"x": 2, "g": "b"}), [[1, np.sin(1), np.cos(1), 1]])


@pytest.mark.parametrize(
    "function",
    [np.cumsum, lambda x: x - x.mean(), lambda x: np.minimum(x, np.quantile(x, 0.99))],
)
def test_functions_of_other_rows_fit_but_do_not_predict(function):
    design, X = dense(FormulaSource("y ~ f(x)", DATA, functions={"f": function}))
    assert_array_equal(X[:, 1], function(DATA["x"]))
    assert_array_equal(dense(design.read(DATA, training=True))[1], X)
    with pytest.raises(ValueError, match=r"f\(\) gives a row a value that depends on the other"):
        design.read(DATA)


def test_a_formula_with_na_keeps_what_it_learnt_when_pickled(table):
    formula = "y ~ scale(ifelse(x > 1, NA, z)) + factor(ifelse(x < -1, NA, site))"
    with pytest.warns(FitWarning, match="undefined"):
        fit = fr.lm(formula, table)
    found = pickle.loads(pickle.dumps(fit)).predict(table[:20])
    assert_allclose(found, fit.fitted[:20])


def test_true_and_one_are_different_constants(table):
    fit = fr.lm("y ~ 0 + scale(x, center=TRUE) + scale(x, center=1)", table)
    assert fit.rank == 2
