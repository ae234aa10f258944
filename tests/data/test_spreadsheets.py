"""Files as people save them give the clean data's fit, or a message that names the cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import fastreg as fr

rng = np.random.default_rng(0)
CLEAN = pd.DataFrame({"x": rng.uniform(1, 9, 30), "g": ["north", "south"] * 15})
CLEAN = CLEAN.assign(y=CLEAN["x"] + rng.uniform(1, 2, 30)).round(2)
TEXT = CLEAN.to_csv(index=False, lineterminator="\n")
TOTAL = f"{CLEAN['x'].sum():.2f},,{CLEAN['y'].sum():.2f}\n"


@pytest.fixture(params=["pandas", "polars"])
def read(request):
    if request.param == "pandas":
        return lambda text, sep=",": pd.read_csv(io.StringIO(text), sep=sep)
    return lambda text, sep=",": pl.read_csv(text.encode(), separator=sep)


@pytest.mark.parametrize(
    "text",
    [TEXT + ",,\n", TEXT.replace("north", " north ", 3), TEXT + TOTAL],
    ids=["blank row", "padded labels", "incomplete totals"],
)
def test_harmless_forms(read, text):
    assert_allclose(fr.lm("y ~ x + g", read(text)).coef, fr.lm("y ~ x + g", CLEAN).coef)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT.replace(",", ";"), "';' as the separator"),
        (TEXT.replace(",", "\t"), "as the separator"),
        ("Sales,,\n,,\n" + TEXT, "title rows"),
        (TEXT.replace("y", " y"), "spaces around it"),
        (TEXT.replace("north", "North", 1), "'North' and 'north'"),
        (TEXT.replace("north", "north.", 1), "'north' and 'north.'"),
        (TEXT.replace("north", "\N{FULLWIDTH LATIN SMALL LETTER N}orth", 1), "Spell them alike"),
    ],
    ids=["semicolons", "tabs", "title", "padded header", "case", "stop", "full width"],
)
def test_the_cause_is_named(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        fr.lm("y ~ x + g", read(text))


def test_decimal_commas(read):
    with pytest.raises(TypeError, match="decimal="):
        fr.lm("y ~ x", read(CLEAN.to_csv(index=False, sep=";", decimal=","), ";"))


def test_a_path_in_place_of_a_frame():
    with pytest.raises(TypeError, match="Read a file"):
        fr.lm("y ~ x", "sales.csv")


@pytest.mark.parametrize("function", [fr.lm, fr.glm, fr.lasso, fr.tree])
def test_a_row_of_totals(read, function):
    for formula in "y ~ x", "log(y) ~ x":
        with pytest.warns(fr.FitWarning, match="row 30 .* row of totals"):
            function(formula, read(TEXT + TOTAL + ",,\n"))
    with pytest.warns(fr.FitWarning, match="row of totals"):
        function(read(TEXT + TOTAL)[["x", "y"]], "y")


def test_a_last_row_that_is_only_large(read):
    assert fr.lm("y ~ x", read(TEXT + "150,,170\n")).nobs == 31


def test_saved_row_numbers(read):
    table = read(CLEAN.to_csv())
    with pytest.warns(fr.FitWarning, match="row numbers"):
        fr.lm("y ~ .", table)
    assert_allclose(fr.lm("y ~ x", table).coef, fr.lm("y ~ x", CLEAN).coef)


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize(
    ("line", "cause"), [("sep=;", "Excel"), ("```csv", "code fence"), ("Sales in May", "title")]
)
def test_a_line_above_the_header_is_named(line, cause, separator):
    frame = pd.read_csv(io.StringIO(f"{line}\ny;x\n1;2\n2;5\n4;3\n"), sep=separator)
    for formula in "y ~ x", "y ~ .":
        with pytest.raises(ValueError, match=cause):
            fr.lm(formula, frame)
