"""Trees refuse data on a GPU."""

import pytest

import fastreg as fr


@pytest.mark.parametrize("fitter", [fr.tree, fr.model_tree])
def test_data_on_a_device_is_refused(fitter, cupy, arrays):
    X, y = arrays
    with pytest.raises(TypeError, match="A tree is not supported for data on a GPU"):
        fitter(cupy.asarray(X), cupy.asarray(y))
    with pytest.raises(TypeError, match="A tree is not supported for data on a GPU"):
        fitter(X, y).predict(cupy.asarray(X))
