"""Orthogonal polynomials and scaling."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr
from tests.formula.dense import design_of, matrix_of, new_matrix

rng = np.random.default_rng(0)
SAMPLES = {
    "uniform": rng.uniform(size=150),
    "lognormal": rng.lognormal(size=150),
    "far from zero": 1e7 + rng.uniform(size=150),
    "tiny": 1e-200 * rng.uniform(size=150),
}


def gram_schmidt(x, degree):
    with mpmath.workdps(100):
        points, basis = [mpmath.mpf(value) - x[0] for value in x], []
        column = [mpmath.mpf(1)] * len(x)
        for _ in range(degree + 1):
            for earlier in basis:
                overlap = mpmath.fdot(column, earlier)
                column = [a - overlap * b for a, b in zip(column, earlier, strict=True)]
            norm = mpmath.sqrt(mpmath.fdot(column, column))
            basis.append([value / norm for value in column])
            column = [a * b for a, b in zip(points, basis[-1], strict=True)]
        return np.array(basis[1:], float).T


@pytest.mark.parametrize("sample", SAMPLES)
def test_degree_26_is_accurate(sample):
    x = SAMPLES[sample]
    X = matrix_of("x ~ 0 + poly(x, 26)", {"x": x})
    assert_allclose(X, gram_schmidt(x, 26), 0, 1e-13)


def test_many_rows_are_orthonormal():
    X = matrix_of("x ~ 0 + poly(x, 4)", {"x": np.linspace(0, 3, 140_001) ** 3})
    assert_allclose(X.T @ X, np.eye(4), atol=1e-12)


@pytest.mark.parametrize("term", ["poly(x, 3)", "scale(x)", "I(x - mean(x))", "poly(scale(x), 2)"])
def test_basis_ignores_gaps_and_is_reused(term):
    x = SAMPLES["uniform"]
    design = design_of(f"x ~ 0 + {term}", {"x": np.r_[np.nan, x]})
    X = new_matrix(design, {"x": [x[7], np.nan]})
    assert_allclose(X[0], matrix_of(f"x ~ 0 + {term}", {"x": x})[7], 1e-13)
    assert np.isnan(X[1]).all()


@pytest.mark.parametrize(
    ("term", "x", "message"),
    [
        ("poly(x, 3)", [1, 2, 3, 3, np.nan], "more distinct values"),
        ("poly(x, 2.5)", [1, 2, 3, 4], "whole number"),
        ("poly(x, 26)", 10.0 ** np.arange(30), "unevenly spread"),
        ("poly(log(x), 2)", [0, 1, 2, 3], "infinite in row 0"),
        ("scale(x)", [0.1, 0.1, 0.1], "does not vary"),
    ],
)
def test_impossible_bases_are_refused(term, x, message):
    with pytest.raises(ValueError, match=message):
        design_of(f"x ~ {term}", {"x": x})


@pytest.mark.parametrize("formula", ["scale(y) ~ x", "scale(y) ~ poly(x, 2)", "scale(log(y)) ~ x"])
def test_a_streams_response_is_scaled_by_all_its_chunks(formula):
    x = np.random.default_rng(0).normal(size=300)
    y = 5 + x + np.arange(300) / 30  # so that no chunk is like the whole

    def chunks():
        return ({"x": x[i : i + 100], "y": y[i : i + 100]} for i in (0, 100, 200))

    whole = fr.lm(formula, {"x": x, "y": y})
    np.testing.assert_allclose(fr.lm(formula, chunks).coef, whole.coef, rtol=1e-10, atol=1e-12)
