"""What only a real GPU can show: many tiles, every width, streams and PyTorch."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastreg as fr


@pytest.fixture
def torch(real_cupy):
    return pytest.importorskip("torch")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("width", [1, 14, 15, 37, 47, 70, 86, 100, 126, 127, 450])
def test_many_rows_give_the_cpus_answers(real_cupy, width, order):
    rng, n = np.random.default_rng(width), 3_000_001 // (width + 9)
    X = np.asarray(rng.normal(size=(n, width)) + np.arange(width), order=order)
    y = X.sum(axis=1) + rng.normal(size=n)
    on_device = real_cupy.asarray(X, order=order)
    fit, expected = fr.lm(on_device, real_cupy.asarray(y)), fr.lm(X, y)
    assert_allclose(fit.coef, expected.coef, 1e-9, 1e-9 * expected.stderr[0])
    assert_allclose(fit.stderr, expected.stderr, 1e-10)
    assert_allclose(fit.influence().leverage.get(), expected.influence().leverage, 1e-9)
    assert np.array_equal(fr.lm(on_device, y).coef, fit.coef)


@pytest.mark.parametrize("capability", [7, 8])
@pytest.mark.parametrize("width", [3, 126, 130])
def test_the_kernels_of_older_gpus(real_cupy, monkeypatch, rng, capability, width):
    monkeypatch.setattr("fastreg.passes.gpu.launch._hardware", lambda _: (capability, 40))
    X = rng.normal(size=(30_011, width))
    y = X[:, 0] > rng.logistic(size=len(X))
    for fitter in fr.lm, partial(fr.glm, family="binomial"):
        fit, expected = fitter(real_cupy.asarray(X), y), fitter(X, y)
        assert_allclose(fit.coef, expected.coef, atol=1e-9)
        assert_allclose(fit.influence().leverage.get(), expected.influence().leverage, 1e-6)


def test_more_values_than_32_bits_can_count(real_cupy):
    block = real_cupy.random.default_rng(0).integers(0, 100, (2**16, 66), dtype=np.int32)
    X, y = real_cupy.tile(block.astype(np.int8), (1024, 1))[:, 1:], block[:, 0].astype(float)
    fit, expected = fr.lm(X, real_cupy.tile(y, 1024)), fr.lm(block[:, 1:].get(), y.get())
    assert_allclose(fit.coef, expected.coef, atol=1e-11)
    assert_allclose(fit.residuals[-len(y) :].get(), expected.residuals, atol=1e-9)


@pytest.mark.parametrize(("width", "order"), [(20, "C"), (20, "F"), (130, "C")])
def test_folds_and_searches_on_many_rows(real_cupy, rng, width, order):
    X = np.asarray(rng.normal(size=(50_021, width)), order=order)
    y, weights = X[:, :9:2].sum(axis=1) + rng.normal(size=len(X)), rng.uniform(0.5, 2, len(X))
    X[::997, 3], on_device = np.nan, partial(real_cupy.asarray, order=order)
    options = {"weights": weights, "missing": "drop"}
    for search in fr.lasso, partial(fr.subsets, method="forward", max_size=6):
        found, expected = (search(each, y, cv=7, **options) for each in (on_device(X), X))
        assert_allclose(found.cv, expected.cv, 1e-7)
    found, expected = (fr.step(fr.lm(each, y, **options)) for each in (on_device(X), X))
    assert found.terms == expected.terms
    assert_allclose(found.robust().stderr, expected.robust().stderr, 1e-9)


def test_nearly_collinear_columns_in_many_rows(real_cupy):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2_000_000, 1)) + 1e-7 * rng.normal(size=(2_000_000, 5))
    y = X.sum(axis=1) + 1e-8 * rng.normal(size=len(X))
    fit, expected = fr.lm(real_cupy.asarray(X), y), fr.lm(X, y)
    assert_allclose(fit.coef[1:], expected.coef[1:], 1e-11)
    assert_allclose(fit.stderr, expected.stderr, 1e-8)


def test_x_is_not_copied(real_cupy):
    real_cupy.get_default_memory_pool().free_all_blocks()
    X = real_cupy.random.standard_normal((20_000_000, 20), np.float32)
    y, pool = X[:, 0] ** 2, real_cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    assert fr.lm(X, y, solver="qr").rank == 21
    assert pool.total_bytes() - before < 0.25 * X.nbytes


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_work_queued_on_the_callers_stream_comes_first(torch, real_cupy, library):
    X = torch.zeros(2_000_000, 3, device="cuda", dtype=torch.float64)
    y = torch.zeros(len(X), device="cuda")
    fr.lm(X.normal_(), y.normal_())  # compiles
    own = real_cupy.cuda.Stream(non_blocking=True) if library == "cupy" else None
    stream = torch.cuda.ExternalStream(own.ptr) if own else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
        y.copy_(2 * X[:, 1])
        fit = None if own else fr.lm(X, y)
    if own:
        with own:
            fit = fr.lm(real_cupy.asarray(X), real_cupy.asarray(y))
    assert_allclose(fit.coef, [0, 0, 2, 0], atol=1e-6)


def test_results_are_ready_for_the_callers_stream(torch):
    X = torch.randn(100_000, 3, device="cuda", dtype=torch.float64)
    y = X[:, 0] > torch.randn(len(X), device="cuda")
    expected = torch.as_tensor(fr.glm(X, y, family="binomial").residuals).clone()
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)  # holds up anything that strays to the default stream
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(torch.as_tensor(fr.glm(X, y, family="binomial").residuals), expected)


def test_a_new_process_compiles_nothing_again(real_cupy, run_python):
    fit = "import cupy, fastreg; x = cupy.arange(999.0); print(fastreg.lm(x, x * x).coef)"
    assert run_python(fit) == run_python("from numba import cuda; cuda.compile_ptx = None", fit)


def test_a_tensor_that_needs_gradients(torch):
    X = torch.randn(1000, 4, device="cuda", requires_grad=True)
    y = X.sum(dim=1) + torch.randn(1000, device="cuda")
    fit, expected = fr.lm(X, y), fr.lm(X.detach().cpu().numpy(), y.detach().cpu().numpy())
    assert_allclose(torch.as_tensor(fit.residuals).cpu().numpy(), expected.residuals, atol=1e-12)
    assert str(fit.summary()) == str(expected.summary())


def test_the_manuals_example(torch):
    page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text("utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["distances"].is_cuda


@pytest.mark.parametrize(
    ("family", "link", "width"),
    [("binomial", "probit", 5), ("poisson", "log", 130), ("gamma", "log", 40)],
)
def test_glms_on_many_rows(real_cupy, monkeypatch, family, link, width):
    monkeypatch.setattr("fastreg.generalised.starts._SHORTEST_PASS", -1e9)  # samples come first
    rng, n = np.random.default_rng(width), 6_000_000 // width
    X = rng.normal(size=(n, width))
    eta = X[:, 0] / 2
    y = {
        "binomial": rng.normal(size=n) < eta,
        "poisson": rng.poisson(np.exp(6 + eta)),
        "gamma": rng.gamma(2, np.exp(eta)),
    }[family]
    X[:, 2] = X[:, 1] + 1e-5 * X[:, 2] if family == "gamma" else X[:, 2]
    fit, expected = (
        fr.glm(each, y, family=family, link=link) for each in (real_cupy.asarray(X), X)
    )
    assert_allclose(fit.coef / expected.stderr, expected.statistic, atol=1e-5)
    assert_allclose([*fit.stderr, fit.loglik], [*expected.stderr, expected.loglik], 1e-6)
    assert_allclose(fit.fitted.get(), expected.fitted, 1e-6)
