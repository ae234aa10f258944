"""Groups, windows and `fastreg.jit` run on the host only."""

import numpy as np
import pytest

import fastreg as fr


@pytest.mark.parametrize(
    "fitter",
    [
        lambda X, y: fr.lm_by(X, y, by=np.arange(60) % 2),
        lambda X, y: fr.lm_rolling(X, y, window=10),
        fr.jit.ols,
    ],
)
def test_data_on_a_device_is_refused(fitter, cupy, arrays):
    X, y = arrays
    for pair in (cupy.asarray(X), y), (X, cupy.asarray(y)):
        with pytest.raises(TypeError, match="not supported for data on a GPU"):
            fitter(*pair)
