"""Generalised linear models on a device, against the CPU's answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # simulated threads meet NaN


def fit_both(cupy, X, y, **options):
    expected = fr.glm(X, y, **options)
    start = expected.coef + 1e-5 if len(X) > 30 else None  # simulated passes are slow
    fit = fr.glm(cupy.asarray(X), cupy.asarray(y), start=start, **options)
    for member in "coef", "stderr", "deviance", "null_deviance", "loglik", "nobs":
        assert_allclose(getattr(fit, member), getattr(expected, member), 1e-7, err_msg=member)
    return fit, expected


def test_logistic_fit_keeps_its_rows_on_the_device(cupy, rng):
    X = rng.normal(size=(60, 2))
    fit, expected = fit_both(cupy, X, X[:, 0] / 2 > rng.logistic(size=60), family="binomial")
    assert isinstance(fit.residuals, cupy.ndarray)
    assert_allclose(fit.residuals.get(), expected.residuals)
    assert_allclose(fit.predict(cupy.asarray(X[:5])).get(), expected.predict(X[:5]))
    assert_allclose(fit.predict_interval(cupy.asarray(X[:5])), expected.predict_interval(X[:5]))
    assert str(fit.summary()).splitlines()[:9] == str(expected.summary()).splitlines()[:9]


def test_poisson_with_weights_offset_and_a_missing_row(cupy, rng):
    X, offset = rng.normal(size=(50, 2)), rng.normal(0, 0.001, 50)
    y, weights = rng.poisson(np.exp(3 + X[:, 0] / 4 + offset)), rng.uniform(0.5, 2, 50)
    X[3, 1], weights[7] = np.nan, 0.0
    options = {"weights": weights, "offset": offset, "missing": "drop"}
    assert fit_both(cupy, X, y, family="poisson", **options)[0].n_dropped == 1


def test_more_columns_than_one_kernel_takes(cupy, rng, monkeypatch):
    monkeypatch.setattr("fastreg.passes.gpu.launch.WIDEST", 4)
    X, offset = rng.normal(size=(50, 5)), rng.normal(0, 0.001, 50)
    y, weights = rng.poisson(np.exp(3 + X[:, 4] / 4)), rng.uniform(0.5, 2, 50)
    X[3, 4], weights[7] = np.nan, 0.0
    options = {"weights": weights, "offset": offset, "missing": "drop"}
    fit, expected = fit_both(cupy, X, y, family="poisson", **options)
    assert_allclose(fit.influence().table(), expected.influence().table(), 1e-6)


def test_nearly_collinear_columns(cupy, tensor_cores, rng):
    X = rng.normal(size=(50, 2)) @ [[1, 1], [0, 1e-4]]
    fit_both(cupy, X, rng.poisson(np.exp(3 + X[:, 0] / 4)), family="poisson")


@pytest.mark.parametrize(
    "options",
    [
        {"family": "negative_binomial"},
        {"family": "tweedie", "power": 1.5},
        {"family": "inverse_gaussian"},
    ],
    ids=lambda options: options["family"],
)
def test_families_with_parameters(cupy, rng, options):
    fit_both(cupy, rng.random((20, 1)), 1.0 + rng.negative_binomial(1, 0.2, 20), **options)


def test_firth_and_classes_are_refused(cupy, rng):
    X, y = cupy.asarray(rng.random((20, 1))), np.arange(20) % 2
    for options in {"family": "binomial", "firth": True}, {"family": "ordinal"}:
        with pytest.raises(TypeError, match="GPU"):
            fr.glm(X, y, **options)


def test_successes_and_failures(cupy, rng):
    fit_both(cupy, rng.normal(size=(30, 1)), rng.integers(20, 30, (30, 2)), family="binomial")


def test_response_out_of_range_names_its_row(cupy):
    with pytest.raises(ValueError, match="is -1 in row 2"):
        fr.glm(cupy.arange(4.0), cupy.asarray([1.0, 2, -1, 3]), family="poisson")


def test_separation(real_cupy):
    x = real_cupy.arange(40.0)
    with pytest.warns(fr.SeparationWarning, match="x0"):
        assert not fr.glm(x, x > 20, family="binomial").converged
