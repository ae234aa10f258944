"""Several responses, and the scikit-learn adapters, refuse data on a GPU."""

import numpy as np
import pytest

import fastreg as fr
from fastreg.sklearn import Ridge


def test_data_on_a_device_is_refused(cupy, arrays):
    X, y = arrays
    Y = np.c_[y, -y]
    for given in (cupy.asarray(X), Y), (X, cupy.asarray(Y)):
        with pytest.raises(TypeError, match="several responses is not supported for data on a GPU"):
            fr.lm(*given)
    fit = fr.lm(X, Y)
    np.testing.assert_allclose(fit.predict(cupy.asarray(X)).get(), fit.predict(X))
    with pytest.raises(TypeError, match="not supported for data on a GPU"):
        Ridge().fit(cupy.asarray(X), y)
