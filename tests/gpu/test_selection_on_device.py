"""Searches on a device, against the CPU's answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # simulated threads meet NaN


@pytest.fixture
def sample(rng):
    X = rng.normal(size=(60, 5))
    return X, X @ [2, 0, 1, 1, 0] + rng.normal(size=60) / 4


@pytest.mark.parametrize("order", "CF")
def test_step_chooses_columns_that_are_not_neighbours(cupy, sample, order):
    X, y = np.asarray(sample[0], order=order), sample[1]
    on_device = cupy.asarray(X, order=order)
    found, expected = (fr.step(fr.lm(each, y), criterion="bic") for each in (on_device, X))
    assert found.terms == expected.terms == ("x0", "x2", "x3")
    assert_allclose(found.residuals.get(), expected.residuals, 1e-9)
    assert_allclose(found.predict(on_device).get(), expected.fitted, 1e-9)


def test_subsets_with_folds(cupy, sample, rng):
    X, y = sample
    X[8, 1] = np.nan
    options = {"cv": 2, "weights": rng.uniform(1, 2, 60), "offset": y / 9, "missing": "drop"}
    found, expected = fr.subsets(cupy.asarray(X), y, **options), fr.subsets(X, y, **options)
    assert_allclose(found.table, expected.table, 1e-9)
    assert_allclose(found.cv, expected.cv, 1e-7)


def test_validation_is_refused(cupy, sample):
    with pytest.raises(TypeError, match="not supported for data on a GPU"):
        fr.cross_validate(fr.lm(cupy.asarray(sample[0]), sample[1]))
