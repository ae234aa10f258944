"""Columns, their order and their names."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastreg.data.parts import Coded
from fastreg.formula.source import FormulaSource
from tests.formula.dense import DATA, dense, design_of

FROM_R = Path(__file__).with_name("model_matrices.tsv").read_text().splitlines()


@pytest.mark.parametrize("line", FROM_R, ids=lambda line: line.split("\t")[0])
def test_columns_are_those_of_r(line):
    formula, widths, sums = line.split("\t")
    design, X = dense(FormulaSource(formula, DATA))
    assert design.term_widths == tuple(map(int, widths.split()))
    assert len(set(design.names)) == X.shape[1]
    assert_allclose(np.sqrt(np.arange(1, 121)) @ X, np.array(sums.split(), float), 1e-9, 1e-10)


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("y ~ 0 + g + flag", "g[a] g[b] g[c] flag[T.True]"),
        ("y ~ x %in% g", "Intercept x:g[a] x:g[b] x:g[c]"),
        ("y ~ (x>2) + factor(z/z+flag)", "Intercept x>2[T.True] factor(z/z+flag)[T.2]"),
        ("y ~ 0 + flag:poly(x,2)", "flag[False]:poly(x,2)[1] flag[True]:poly(x,2)[1]"),
    ],
)
def test_names(formula, names):
    assert design_of(formula).names[: len(names.split())] == tuple(names.split())


def test_only_clashing_names_get_backticks():
    data = dict.fromkeys(("y", "x", "unit price", "Intercept", "log(x)", "g[T.b]"), DATA["x"])
    design = design_of("y ~ . + log(x) + g", data | {"g": DATA["g"]})
    assert design.terms == ("x", "unit price", "`Intercept`", "`log(x)`", "`g[T.b]`", "g", "log(x)")
    assert len(set(design.names)) == len(design.names)


def test_plain_columns_are_views_and_factors_are_codes():
    _, columns = FormulaSource("y ~ x + g:h", DATA).bind(None)
    assert np.shares_memory(columns.parts[0].values, DATA["x"])
    assert np.shares_memory(columns.response, DATA["y"])
    assert isinstance(columns.parts[1], Coded)


def test_integer_products_do_not_overflow():
    u = np.array([10**5, 2 * 10**5], np.int32)
    _, X = dense(FormulaSource("y ~ 0 + I(u^2) + u:v", {"y": [0, 1], "u": u, "v": u}))
    assert_array_equal(X, [[1e10, 1e10], [4e10, 4e10]])


def test_a_huge_design_is_refused_with_its_size():
    codes = np.arange(5000)
    data = {"y": codes, "a": codes, "b": codes, "c": codes}
    with pytest.raises(ValueError, match=r"125,000,000,001 columns .*factor\(a\):factor\(b\)"):
        design_of("y ~ factor(a):factor(b):factor(c)", data)
