"""Least squares on a device, against the CPU's answers."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # simulated threads meet NaN


def sample(n, width, order="C", dtype="f8"):
    rng = np.random.default_rng(width)
    X = np.asarray(rng.normal(size=(n, width)) + 100, dtype, order)
    return X, (X.sum(axis=1) + rng.normal(size=n)).astype(dtype), rng.uniform(0.5, 2, n)


def assert_same(on_device, on_host, rtol=1e-10):
    assert (on_device.nobs, on_device.rank) == (on_host.nobs, on_host.rank)
    for member in "coef", "stderr", "loglik":
        assert_allclose(getattr(on_device, member), getattr(on_host, member), rtol, err_msg=member)


@pytest.mark.parametrize(
    ("n", "width", "order", "dtype"),
    [(600, 3, "C", "f8"), (270, 10, "F", "f4"), (70, 50, "C", "f4"), (140, 127, "F", "f8")],
)
def test_fit_residuals_and_intervals(cupy, n, width, order, dtype):
    X, y, _ = sample(n, width, order, dtype)
    on_device = cupy.asarray(X)
    fit, expected = fr.lm(on_device, cupy.asarray(y)), fr.lm(X, y)
    assert_same(fit, expected, 1e-8)
    assert isinstance(fit.residuals, cupy.ndarray)
    assert_allclose(fit.residuals.get(), expected.residuals, atol=1e-9)
    assert np.array_equal(on_device.get(), X)


@pytest.mark.parametrize(("n", "width", "order"), [(140, 20, "F"), (150, 127, "C")])
def test_on_tensor_cores(cupy, tensor_cores, n, width, order):
    X, y, weights = sample(n, width, order)
    fit, expected = (fr.lm(each, y, weights=weights) for each in (cupy.asarray(X), X))
    assert_same(fit, expected, 1e-8)
    assert_allclose(fit.influence().leverage.get(), expected.influence().leverage, 1e-9)


def test_weights_offset_missing_rows_and_a_view(cupy):
    X, y, weights = sample(90, 8)
    X[4, 2], y[80], weights[7] = np.nan, np.nan, 0.0
    options = {"weights": weights, "offset": X[:, 1], "missing": "drop"}
    fit = fr.lm(cupy.asarray(X)[:, ::2], y, **options)
    expected = fr.lm(X[:, ::2], y, **options)
    assert_same(fit, expected)
    assert fit.n_dropped == 2
    assert_allclose(fit.fitted.get(), expected.fitted)
    assert_allclose(fit.robust().stderr, expected.robust().stderr, 1e-9)


def test_ill_conditioned_and_aliased_columns_keep_the_cpus_accuracy(cupy):
    x = np.linspace(3, 9, 60)
    X, y = np.c_[x[:, None] ** np.arange(1, 8), 3 * x], np.sin(x)
    with pytest.warns(fr.RankWarning, match="x7"):
        fit = fr.lm(cupy.asarray(X), cupy.asarray(y))
    with pytest.warns(fr.RankWarning, match="x7"):
        assert_same(fit, fr.lm(X, y), 1e-9)


def test_refinement_reaches_the_last_digits(cupy):
    X = np.arange(21.0)[:, None] ** np.arange(1, 6)
    assert_allclose(fr.lm(cupy.asarray(X), 1 + X.sum(axis=1)).coef, 1, 1e-14)


def test_predictions_stay_where_the_new_data_is(cupy):
    X, y, _ = sample(40, 2)
    fit = pickle.loads(pickle.dumps(fr.lm(cupy.asarray(X), y)))
    X[3, 0] = np.nan
    assert_allclose(fit.predict(cupy.asarray(X)).get(), fit.predict(X))
    assert type(fit.predict(X)) is np.ndarray


def test_a_change_after_the_fit_is_noticed(cupy):
    X, y, _ = sample(40, 2)
    X = cupy.asarray(X)
    fit = fr.lm(X, y)
    X[5, 1] += 1e-9
    with pytest.raises(ValueError, match="changed"):
        _ = fit.residuals


def test_bad_input_is_named(cupy):
    X, y, weights = sample(40, 2)
    with pytest.raises(ValueError, match="response is on a GPU where X is not"):
        fr.lm(X, cupy.asarray(y))
    with pytest.raises(TypeError, match="float16"):
        fr.lm(cupy.asarray(X.astype("f2")), y)
    with pytest.raises(ValueError, match="negative"):
        fr.lm(cupy.asarray(X), y, weights=weights - 1)
    fit = fr.lm(cupy.asarray(X), y)
    with pytest.raises(TypeError, match="not supported for data on a GPU"):
        fit.robust("HC1", cluster=np.arange(40) % 4)
    X[6, 1] = np.inf
    with pytest.raises(ValueError, match="infinite in row 6, column 1"):
        fr.lm(cupy.asarray(X), y)
