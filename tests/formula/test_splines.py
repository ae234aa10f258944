"""Splines against SciPy's, and their knots on a stream."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline

import fastreg as fr


@pytest.mark.parametrize(("degree", "df"), [(1, 1), (1, 5), (2, 9), (3, 40), (7, 12)])
@pytest.mark.parametrize(("centre", "unit"), [(0, 1), (1e9, 1e3), (0, 1e-30)])
def test_a_basis_is_scipys(degree, df, centre, unit, rng):
    x = centre + unit * rng.lognormal(size=3000)
    fit = fr.lm(f"y ~ bs(x, {df}, degree={degree})", {"x": x, "y": rng.normal(size=3000)})
    knots = np.pad(np.quantile(x, np.linspace(0, 1, df - degree + 2)), degree, "edge")
    expected = BSpline.design_matrix(x, knots, degree).toarray()
    assert_allclose(fit.model_matrix().iloc[:, 1:], expected[:, 1:], atol=1e-7)


@pytest.mark.parametrize("term", ["ns(x, 5)", "bs(scale(x), 6)", "cut(x, 4)", "ns(round(x), 2):z"])
def test_a_stream_has_the_knots_of_its_rows(term, rng):
    x = np.sort(rng.normal(size=300_000)) * 3
    data = {"x": np.where(np.arange(len(x)) % 97, x, np.nan), "y": np.sin(x), "z": x % 1}

    def chunks():
        return ({k: v[i : i + 70_000] for k, v in data.items()} for i in range(0, len(x), 70_000))

    whole, streamed = (fr.lm(f"y ~ {term}", own) for own in (data, chunks))
    assert_array_equal(whole.names, streamed.names)
    assert_allclose(streamed.coef, whole.coef, rtol=1e-8)


def test_beyond_the_boundary(rng):
    data = {"x": np.linspace(0, 1, 50), "y": rng.normal(size=50)}
    beyond = fr.lm("y ~ ns(x, 4)", data).predict({"x": [1, 2, 3, np.nan]})
    assert_allclose(np.diff(beyond, 2), [0, np.nan], atol=1e-10)
    with pytest.warns(fr.FitWarning, match="bs"):
        fr.lm("y ~ bs(x, 4)", data).predict({"x": [2]})
    bands = fr.lm("y ~ cut(x, c(0, 0.5, 1))", data)
    assert bands.n_dropped == 1
    assert np.isnan(bands.predict({"x": [0, 1, 1.5]})).tolist() == [True, False, True]


@pytest.mark.parametrize(
    "term",
    ["ns(x, 0)", "ns(x, 2.5)", "ns(x, 5000)", "bs(x, degree=50)", "ns(x, knots=c(2))",
     "ns(0 * x, 3)", "cut(x)", "cut(x, 1)", "cut(x, c(0, 0, 1))",
     "cut(x, c(0, 1), labels=c('a', 'b'))"],
)  # fmt: skip
def test_bad_arguments(term):
    data = {"x": np.linspace(0, 1, 50), "y": np.arange(50)}
    with pytest.raises((ValueError, TypeError), match=term.partition("(")[0]):
        fr.lm(f"y ~ {term}", data)
