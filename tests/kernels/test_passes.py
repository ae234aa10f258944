"""Each row kernel against NumPy. `test_builds` runs this file again for other CPUs."""

import ctypes
import mmap
import sys
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastreg.data.design import Columns
from fastreg.data.parts import Coded, Dense
from fastreg.data.rows import Rows
from fastreg.kernels.rows.chunk import DTYPES
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import QuadraticForm, evaluate, exact_gradient

LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "columns apart": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "rows apart": lambda a: np.repeat(a, 3, axis=0)[::3],
    "part of a row": lambda a: np.c_[a, a, a][:, : a.shape[1]],
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
}


def rows_of(X, y, weights=None, keep=None, codes=None):
    width = X.shape[1]
    parts = [Dense(X, np.arange(1, width + 1))]
    if codes is not None:
        parts.append(Coded(codes, np.array([-1, width + 1, width + 2])))
    n_columns = width + 1 + 2 * (codes is not None)
    return Rows(Columns(len(y), parts, y, keep=keep), n_columns, weights, threads=2)


def checksum(X, y):
    rows = rows_of(X, y)
    moments_about(rows, np.zeros(X.shape[1] + 2))
    return rows.checksum


@pytest.mark.parametrize("dtype", [*DTYPES, "?", ">f8", "f2"], ids=str)
def test_any_storage_gives_the_same_products_and_hash(dtype):
    rng = np.random.default_rng(0)
    for n, width in (1, 1), (7, 3), (263, 8), (530, 19):
        X, y = rng.integers(-100, 100, (n, width)).astype(dtype), rng.integers(0, 9, n)
        X = X >> 44 if X.dtype == "u8" else X >> 12 if X.dtype == "u4" else X
        shift = np.r_[0.0, rng.integers(0, 5, width + 1)]
        Z = np.c_[np.ones(n), X, y] - shift
        for layout in LAYOUTS.values():
            rows = rows_of(layout(X), y)
            assert np.array_equal(moments_about(rows, shift).products, Z.T @ Z)
            assert rows.checksum == checksum(X.astype(float), y.astype(float))


@pytest.fixture(params=[(5, 1), (300, 6), (1030, 21)], ids=str)
def problem(request):
    """Rows with weights, a factor, and NaN where they are left out; and their dense twin."""
    rng, (n, width) = np.random.default_rng(1), request.param
    X, y, codes = rng.normal(size=(n, width)), rng.normal(size=n), rng.integers(0, 3, n)
    weights, keep = rng.uniform(0.1, 9, n) * (np.arange(n) % 7 != 3), np.arange(n) % 5 != 1
    Z = np.c_[np.ones(n), X, codes == 1, codes == 2, y]
    X[~keep] = np.nan
    return rows_of(X, y, weights, keep, codes), Z, weights * keep


def test_weighted_products(problem):
    rows, Z, weights = problem
    moments = moments_about(rows, np.zeros(Z.shape[1]))
    assert_allclose(moments.products, Z.T * weights @ Z, atol=1e-10)
    assert moments.nobs == np.count_nonzero(weights)
    assert_allclose(moments.log_weights, np.log(weights[weights > 0]).sum())


def test_combinations_and_their_squares(problem):
    rows, Z, _ = problem
    size = Z.shape[1]
    directions = np.random.default_rng(2).normal(size=(size, size))
    root = np.tril(directions)
    result = evaluate(rows, np.zeros(size), directions[:3], QuadraticForm(root))
    expected = np.vstack([directions[:3] @ Z.T, ((root @ Z.T) ** 2).sum(axis=0)])
    assert_allclose(result, np.where(rows.keep, expected, np.nan), atol=1e-11)


def test_the_gradient_has_twice_the_digits(problem):
    rows, Z, weights = problem
    direction = np.random.default_rng(3).normal(size=Z.shape[1])
    exact = np.vectorize(Fraction, otypes=[object])
    residuals = exact(Z) @ exact(direction)
    parts, sum_sq = exact_gradient(rows, direction)
    error = exact(parts).sum(axis=0) - exact(Z).T @ (exact(weights) * residuals)
    assert abs(error).max() < 1e-25 * len(Z)
    assert_allclose(sum_sq, float(exact(weights) @ residuals**2), 1e-14)


@pytest.mark.parametrize(
    "change",
    [
        lambda X: -X,
        lambda X: X[::-1],
        lambda X: X[:, ::-1],
        lambda X: np.roll(X, 256, axis=0),
        lambda X: np.where(X.max() == X, np.nextafter(X, 0), X),
    ],
)
def test_the_hash_notices_a_change(change):
    X, y = np.random.default_rng(4).integers(1, 4, (512, 2)).astype(float), np.zeros(512)
    assert checksum(change(X), y) != checksum(X, y)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", ["f8", "f4", "u1"])
@pytest.mark.parametrize("order", "CF")
def test_nothing_is_read_past_the_end_of_an_array(dtype, order):
    size = 16 * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    for n in 1, 8, 15, 256, 259:
        for width in 1, 2, 3, 9:
            X = memory[:size].view(dtype)[-n * width :].reshape((n, width), order=order)
            X[:] = 2
            products = moments_about(rows_of(X, np.ones(n)), np.zeros(width + 2)).products
            assert products[width, width] == 4 * n
