"""Bad input raises ValueError or TypeError, and the message names what is wrong."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastreg as fr


def refused(naming: str):
    return pytest.raises((ValueError, TypeError), match=naming)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("solver", "svd"),
        ("missing", "ignore"),
        ("threads", 0),
        ("threads", 1.5),
        ("weights", np.ones(59)),
        ("weights", np.ones((60, 2))),
        ("weights", np.r_[np.ones(59), -1]),
        ("weights", np.zeros(60)),
        ("weights", "w"),
        ("offset", np.ones(61)),
        ("offset", np.full(60, "a")),
    ],
)
def test_bad_options(arrays, option, value):
    with refused(option.removesuffix("s")):
        fr.lm(*arrays, **{option: value})


@pytest.mark.parametrize(
    ("X", "y", "naming"),
    [
        (np.ones((5, 2)), np.ones(4), r"5.*4|4.*5"),
        (np.ones((5, 2, 2)), np.ones(5), "X"),
        (np.ones((0, 2)), np.ones(0), "row"),
        (np.ones((5, 2), complex), np.ones(5), "complex"),
        (np.full((5, 2), "a"), np.ones(5), "X"),
        (np.arange(5).astype("datetime64[D]"), np.ones(5), "X"),
        (np.arange(5), np.full(5, "a"), r"\by\b"),
        (np.arange(5), None, r"\by\b"),
        (None, np.ones(5), "X"),
        (pd.DataFrame({"size": range(3), "town": list("abc")}), np.ones(3), "town"),
        ("y ~ x", np.ones((5, 2)), "data"),
    ],
)
def test_bad_arrays(X, y, naming):
    with refused(naming):
        fr.lm(X, y)


@pytest.mark.parametrize("n", [20, 100_000])
@pytest.mark.parametrize(
    ("value", "missing"), [(np.nan, None), (np.inf, None), (-np.inf, "drop"), (np.inf, "raise")]
)
@pytest.mark.parametrize("place", ["column 1", "y", "weights", "offset"])
def test_values_that_are_not_finite(rng, place, value, missing, n):
    X, (y, weights, offset) = rng.random((n, 3)), rng.random((3, n))
    {"column 1": X[:, 1], "y": y, "weights": weights, "offset": offset}[place][-2] = value
    options = {"missing": missing} if missing else {}
    with refused(rf"\b{place}\b"):
        fr.lm(X, y, weights=weights, offset=offset, **options)


def test_infinity_in_a_weightless_row(arrays):
    X, y = arrays
    X[0, 1] = np.inf
    with refused("column 1"):
        fr.lm(X, y, weights=np.arange(len(y)))


def test_a_missing_value_in_a_sparse_matrix(arrays):
    X, y = arrays
    X[4, 1] = np.nan
    with refused("column 1"):
        fr.lm(sparse.csr_array(X), y)


def test_masked_values_are_not_fitted(arrays):
    X, y = arrays
    with refused("column 1"):
        fr.lm(np.ma.masked_equal(X, X[4, 1]), y)


@pytest.mark.parametrize("column", ["x", "g", "y"])
def test_a_formula_can_refuse_missing_values(table, column):
    table.loc[7, column] = np.nan
    with refused(rf"\b{column}\b"):
        fr.lm("y ~ x + g", table, missing="raise")


@pytest.mark.parametrize(
    ("formula", "options", "naming"),
    [
        ("y ~ absent", {}, "absent"),
        ("y ~ x", {"weights": "absent"}, "absent"),
        ("y ~ x", {"offset": "absent"}, "absent"),
        ("y ~ x", {"weights": "g"}, r"weights|\bg\b"),
        ("y ~ x", {"intercept": False}, "intercept"),
        ("g ~ x", {}, r"\bg\b"),
        ("y ~ log(site)", {}, "site"),
        ("y ~ x + empty", {}, "row|empty"),
    ],
)
def test_bad_formula_fits(table, formula, options, naming):
    with refused(naming):
        fr.lm(formula, table.assign(empty=np.nan), **options)


@pytest.mark.parametrize(
    "spell", [lambda i: f"{i},5", lambda i: f"{i}.5" if i else "n/a", lambda i: f"id-{i}"]
)
def test_text_that_is_no_factor(rng, spell):
    with refused("amount"):
        fr.lm("y ~ amount", {"y": rng.random(3000), "amount": [spell(i) for i in range(3000)]})


def test_a_design_too_wide_for_memory():
    X = sparse.eye_array(10, 3_000_000, format="csr")
    with pytest.raises((ValueError, MemoryError), match=r"3,?000,?00[01]"):
        fr.lm(X, np.arange(10.0))


@pytest.mark.parametrize(
    ("use", "naming"),
    [
        (lambda fit, table: fit.conf_int(level=95), "level"),
        (lambda fit, table: fit.predict(table[["x"]]), r"\bg\b"),
        (lambda fit, table: fit.predict(table.assign(g=1.5)), r"\bg\b"),
        (lambda fit, table: fit.predict(table.assign(x="a")), r"\bx\b"),
        (lambda fit, table: fit.predict(table.assign(x=np.inf)), r"\bx\b"),
        (lambda fit, table: fit.predict_interval(table, kind="tolerance"), "kind"),
        (lambda fit, table: fit.predict_interval(table, level=0), "level"),
        (lambda fit, table: fit.predict_interval(table, weights=-table.w), "weight"),
        (lambda fit, table: fit.robust("HC9"), "kind"),
        (lambda fit, table: fit.robust(cluster="absent"), "absent"),
        (lambda fit, table: fit.robust(cluster=np.arange(7)), "cluster"),
        (lambda fit, table: fit.robust(cluster=np.zeros(60)), "cluster"),
        (lambda fit, table: fit.robust(cluster=table.site.where(table.site > 0)), "cluster"),
        (lambda fit, table: fit.update(". ~ . + absent"), "absent"),
        (lambda fit, table: fr.anova(fit, table), "fit"),
    ],
)
def test_bad_uses_of_a_fit(table, use, naming):
    fit = fr.lm("y ~ x + g", table)
    with refused(naming):
        use(fit, table)


def test_new_arrays_need_the_same_width(arrays):
    with refused("column"):
        fr.lm(*arrays).predict(np.ones((4, 3)))
