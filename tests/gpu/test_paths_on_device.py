"""Gaussian paths of data on a GPU, against those of the same data on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr

# Hashes wrap around, of which only the simulator warns.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in scalar add")


def test_a_path_and_its_cross_validation_match_the_host(cupy, arrays, table):
    (X, y), options = arrays, {"weights": table["w"].to_numpy(), "cv": 2, "n_lambdas": 3}
    found, expected = fr.lasso(cupy.asarray(X), y, **options), fr.lasso(X, y, **options)
    assert_allclose(found.coefs, expected.coefs, atol=1e-10)
    assert_allclose(found.cv, expected.cv, 1e-9)
    assert_allclose(found.select("min").residuals.get(), expected.select("min").residuals, 1e-8)


def test_a_nearly_perfect_fit_is_scored_from_the_rows(cupy, arrays, rng):
    X, options = arrays[0], {"lambdas": [0], "cv": np.arange(60) % 2}
    y = X @ [1, 2] + 1e-7 * rng.normal(size=60)
    assert_allclose(fr.ridge(cupy.asarray(X), y, **options).cv, fr.ridge(X, y, **options).cv, 1e-5)


def test_what_needs_the_host_says_so(cupy, arrays):
    X, y = arrays
    with pytest.raises(TypeError, match="not supported for data on a GPU"):
        fr.ridge(cupy.asarray(X), y, cv="loo")
    with pytest.raises(TypeError, match="9,000 columns is not supported"):
        fr.lasso(cupy.asarray(np.ones((60, 9000))), y)


def test_nearly_dependent_columns_are_refined(cupy, arrays):
    X, y = arrays[0] @ [[1, 1], [0, 1e-7]], arrays[1]
    assert_allclose(fr.ridge(cupy.asarray(X), y, lambdas=0).coefs[0], fr.lm(X, y).coef, 1e-6)
