"""Vector exponentials and logarithms against the C library's."""

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import erfc

from fastreg.kernels.elementary import Primitives
from fastreg.kernels.simd import LANES, vectorised

NAMES = "exp", "expm1", "log", "erfc"


@vectorised()
def _apply_all(code, x, out):
    with code.loop(0, x.shape[0], LANES) as first:
        for line, name in enumerate(NAMES):
            out.store((line, first), getattr(Primitives(code), name)(x.load(first)))


@numba.njit
def _run(x, out):
    _apply_all(x, out)


def apply(name, x):
    padded = np.resize(np.array(x, float), len(x) * LANES)
    out = np.empty((len(NAMES), len(padded)))
    _run(padded, out)
    return out[NAMES.index(name), : len(x)]


@pytest.mark.parametrize(
    ("name", "x", "exact", "rtol"),
    [
        ("exp", np.linspace(-700, 700, 9001), np.exp, 5e-16),
        ("expm1", -np.geomspace(1e-200, 500, 9001), np.expm1, 9e-16),
        ("log", np.geomspace(1e-300, 1e300, 9001), np.log, 9e-16),
        ("log", 1 + np.linspace(-0.9, 0.9, 9001) ** 9, np.log, 9e-16),
        ("erfc", np.linspace(0, 3, 9001), erfc, 6e-15),
        ("erfc", np.linspace(3, 22, 9001), erfc, 2e-13),
    ],
)
def test_accuracy(name, x, exact, rtol):
    assert_allclose(apply(name, x), exact(x), rtol)


def test_what_has_no_answer_is_not_finite():
    assert not np.isfinite(apply("exp", [np.nan, np.inf, 711.0])).any()
    assert np.isnan(apply("log", [np.nan, -1.0, 0.0, np.inf])).all()
