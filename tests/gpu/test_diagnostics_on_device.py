"""Influence and collinearity on a device, against the CPU's answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import fastreg as fr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # simulated threads meet NaN


@pytest.mark.parametrize("weighted", [False, True])
def test_influence_stays_on_the_device(cupy, table, arrays, weighted):
    X, y = arrays
    options = {"weights": table["w"].to_numpy(), "missing": "drop"} if weighted else {}
    X[4, 0] = np.nan if weighted else 3.0
    found = fr.lm(cupy.asarray(X), y, **options).influence()
    expected = fr.lm(X, y, **options).influence()
    assert_allclose(found.table(), expected.table(), 1e-9)
    assert_frame_equal(found.top(4, "dffits"), expected.top(4, "dffits"))
    assert isinstance(found.cooks_distance, cupy.ndarray)
    assert_allclose(found.dfbetas.get(), expected.dfbetas, 1e-9)


def test_influence_of_a_glm(cupy, arrays):
    X, y = arrays
    expected = fr.glm(X, y > 1, family="binomial")
    fit = fr.glm(cupy.asarray(X), y > 1, family="binomial", start=expected.coef)
    assert_allclose(fit.influence().table(), expected.influence().table(), 1e-6)


def test_vif_works_and_the_report_is_refused(cupy, arrays):
    X, y = arrays
    fit = fr.lm(cupy.asarray(X), y)
    assert_allclose(fit.vif(), fr.vif(X))
    assert_allclose(fr.vif(cupy.asarray(X)), fr.vif(X))
    for call in fit.check, fit.plot, lambda: fr.diagnostics.breusch_pagan(fit):
        with pytest.raises(TypeError, match="not supported for data on a GPU"):
            call()


@pytest.mark.parametrize(
    "call",
    [
        lambda v: fr.lm("y ~ 1", {"y": v}),
        lambda v: fr.metrics.rmse(v, v),
        fr.diagnostics.shapiro,
        fr.plots.histogram,
    ],
)
def test_vectors_that_must_be_on_the_host_say_so(cupy, call):
    with pytest.raises(TypeError, match="not supported for data on a GPU"):
        call(cupy.arange(9.0))
