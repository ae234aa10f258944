"""Reading formulas, and changing them."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastreg.formula.parser import parse
from fastreg.formula.source import FormulaSource
from tests.formula.dense import DATA, design_of, matrix_of


def test_variables_are_identified_by_tree_and_labelled_as_written():
    design = design_of("y ~ I(x^2) + I( `x` ** 2 ) +\n  (z  > 10) + log(x):g - g:log( x )")
    assert design.terms == ("I(x^2)", "z > 10")


def test_dot_leaves_out_the_response_and_exclusions():
    assert design_of("I(y / x) ~ .", exclude=["h"]).terms == ("z", "flag", "g")


def test_any_name_can_be_a_column():
    names = ["class", "a.b", "log", "C", "pi", "1", "größe", "a`b", "mark()"]
    data = {"y": DATA["y"]} | dict.fromkeys(names, DATA["x"])
    written = r"y ~ class + a.b + log + C + pi + `1` + größe + `a\`b` + `mark()`"
    assert design_of(written, data).terms == design_of("y ~ .", data).terms == tuple(names)
    assert str(FormulaSource("y ~ .", data).update("~ .").formula) == written
    assert (matrix_of("y ~ I(pi - class)", data)[:, 1] == 0).all()


def test_long_formulas():
    names = tuple(f"v{j}" for j in range(5000))
    assert len(parse("y ~ " + " + ".join(names), names).terms) == 5000
    assert len(parse("y ~ .^2", names[:100]).terms) == 5050
    assert len(parse("y ~ (v0 + v1 + v2)^1000000000", names).terms) == 7
    assert matrix_of(f"y ~ I({' + '.join(['z'] * 2000)})")[0, 1] == 2000 * DATA["z"][0]


@pytest.mark.parametrize("right", [".^9", ".:.:.", "*".join(f"v{j}" for j in range(40))])
def test_explosions_are_refused(right):
    with pytest.raises(ValueError, match="too many terms"):
        parse(f"y ~ {right}", tuple(f"v{j}" for j in range(500)))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y + x", "one '~'"),
        ("~ x", "needs a response"),
        ("y ~", "ends where"),
        ("y ~ x +", "ends where"),
        ("y ~ (x + z", r"'\)' should follow"),
        ("y ~ unit price", "backticks"),
        ("y ~ x[0]", "no meaning"),
        ("y ~ `x", "never closed"),
        ("y + z ~ x", "one response"),
        ("y ~ y + x", "also a predictor"),
        ("y ~ 2 * x", r"I\(2 \* x\)"),
        ("y ~ 1 / x", r"I\(1 / x\)"),
        ("y ~ x^0.5", "whole number"),
        ("y ~ x > 2", "parentheses"),
        ("y ~ I(1 < x < 2)", "chained"),
        ("y ~ x + (1 | g)", "Random effects"),
        ("y ~ x:offset(z)", "offset cannot"),
        ("y ~ np.log(x)", r"Write log\(\)"),
        ("y ~ I(open('made', 'w'))", r"open\(\) is unknown"),
        ("y ~ log(x, bass = 2)", "x, base"),
        ("y ~ log(g)", "'g' holds text"),
        ("y ~ falg", "Did you mean 'flag'"),
        ("y ~ . - falg", "no column 'falg'"),
        ("g ~ x", "'g' holds text"),
        ("y ~ " + "(" * 2000 + "x" + ")" * 2000, "nested"),
        ("y ~ I(" + "x + x - " * 2000 + "x)", "nested"),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes_are_explained(formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        design_of(formula)


PIECES = "x g . 0 1 2 'a' + - * / : ^ %in% ( ) ) I( poly( factor( ifelse( c( scale( , > == ! &"


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES.split()), max_size=8))
def test_any_text_gives_columns_or_a_value_error(pieces):
    with contextlib.suppress(ValueError, TypeError):
        assert len(matrix_of("y ~ " + " ".join(pieces))) <= len(DATA["y"])


@pytest.mark.parametrize(
    ("old", "change", "new"),
    [
        ("y ~ x", ". ~ . + I(x^2)", "y ~ x + I(x^2)"),
        ("y ~ x * g", "~ . - x", "y ~ g + g:x"),
        ("sqrt(x) ~ z - 1", "log(.) ~ .", "log(sqrt(x)) ~ z - 1"),
        ("y ~ z - 1", "~ . + 1", "y ~ z"),
        ("y ~ z - 1", "~ x", "y ~ x"),
        ("y ~ x + z", "z ~ .", "z ~ x"),
        ("y ~ (x > 2) + g + offset(z)", "~ .^2", "y ~ (x > 2) + g + (x > 2):g + offset(z)"),
        ("y ~ x + offset(z)", "~ . - offset(z) - x", "y ~ 1"),
    ],
)
def test_update(old, change, new):
    formula = FormulaSource(old, DATA).update(change).formula
    assert str(formula) == new
    assert formula == parse(new, tuple(DATA))


def test_update_notices_a_misspelt_name():
    with pytest.raises(ValueError, match="falg"):
        FormulaSource("y ~ flag", DATA).update("~ . - falg")


def test_source_for_chosen_terms():
    source = FormulaSource("y ~ x * g + z", DATA)
    x, g, z, both = source.formula.terms
    assert x.members < both.members
    assert not z.members < both.members
    assert source.with_formula(source.formula.with_terms([both, g])).bind(None)[0].terms == (
        "g",
        "g:x",
    )
