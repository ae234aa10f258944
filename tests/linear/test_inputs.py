"""Every dtype, layout and container gives the fit of the same numbers in plain float64."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastreg as fr
from reference.naive import NaiveFit, assert_same_fit, dummies

DTYPES = [
    *(f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)),
    *("bool", "f2", "f4", "f8", "longdouble", ">f8", ">i4"),
]


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def unaligned(array):
    records = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "every other row": lambda array: array.repeat(2, axis=0)[::2],
    "every other column": lambda array: array.repeat(2, axis=-1)[..., ::2],
    "top of Fortran": lambda array: np.asfortranarray(np.r_[array, array])[: len(array)],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "read-only": read_only,
    "unaligned": unaligned,
    "list": np.ndarray.tolist,
}


@pytest.fixture(params=[45, 30_011])
def counts(request, rng):
    """Small whole numbers, which every dtype holds exactly: X, y and weights."""
    X = rng.integers(0, 10, (request.param, 3))
    return X, X @ [1, 2, 3] + rng.integers(0, 30, len(X)), rng.integers(1, 4, len(X))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(counts, dtype, order):
    X, y, weights = counts
    X, y = (X % 2, y % 2) if dtype == "bool" else (X, y)
    X, y, weights = (array.astype(dtype, order=order) for array in (X, y, weights))
    fit, naive = fr.lm(X, y, weights=weights), NaiveFit(X, y, weights)
    assert_same_fit(fit, naive)
    assert fit.coef.dtype == fit.fitted.dtype == np.float64
    assert_allclose(fit.predict(X), naive.fitted, atol=1e-10)


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "i1", "i8"])
def test_integers_over_their_whole_range(rng, dtype):
    limits = np.iinfo(dtype)
    X, y = rng.integers(limits.min, limits.max, (200, 2), dtype=dtype), rng.random(200)
    assert_same_fit(fr.lm(X, y), fr.lm(X.astype(float), y))


@pytest.mark.parametrize("solver", ["auto", "qr"])
@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(counts, layout, dtype, solver):
    X, y, weights = (LAYOUTS[layout](array.astype(dtype)) for array in counts)
    fit, naive = fr.lm(X, y, weights=weights, solver=solver), NaiveFit(*counts)
    assert_same_fit(fit, naive)
    assert_allclose(fit.residuals, naive.residuals, atol=1e-10)


def test_a_vector_is_one_column(arrays):
    X, y = arrays
    fit = fr.lm(X[:, 0], y, weights=np.broadcast_to(1.0, len(y)))
    assert fit.names == ("Intercept", "x0")
    assert_same_fit(fit, NaiveFit(X[:, 0], y))
    assert_allclose(fit.predict(X[:5, 0]), fit.fitted[:5])


def test_memory_map(counts, tmp_path):
    X, y, _ = counts
    np.save(tmp_path / "X.npy", X.astype(float))
    assert_same_fit(fr.lm(np.load(tmp_path / "X.npy", mmap_mode="r"), y), NaiveFit(X, y))


@pytest.mark.parametrize("solver", ["auto", "qr"])
@pytest.mark.parametrize(
    "storage", [sparse.csr_array, sparse.csc_array, sparse.coo_array, sparse.csr_matrix]
)
def test_sparse(counts, storage, solver):
    X, y, weights = counts
    X = X * (X > 5)
    fit, naive = fr.lm(storage(X), y, weights=weights, solver=solver), NaiveFit(X, y, weights)
    assert_same_fit(fit, naive)
    assert_allclose(fit.residuals, naive.residuals, atol=1e-10)
    assert_allclose(fit.predict(storage(X[:9])), fit.predict(X[:9]))
    assert_allclose(fit.robust().stderr, fr.lm(X, y, weights=weights).robust().stderr)


def test_repeated_sparse_entries_add_up_and_stay_as_given(rng):
    indices = np.tile([1, 0, 1], 30)
    X = sparse.csr_array((rng.random(90), indices.copy(), np.arange(0, 91, 3)), shape=(30, 2))
    y = rng.random(30)
    assert_same_fit(fr.lm(X, y), NaiveFit(X.toarray(), y))
    assert_array_equal(X.indices, indices)


def in_chunks(frame):
    whole = pa.Table.from_pandas(frame)
    return pa.concat_tables([whole[:7], whole[7:7], whole[7:]])


FRAMES = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "Arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda frame: frame.astype(object),
    "polars": pl.from_pandas,
    "Arrow": in_chunks,
}


@pytest.mark.parametrize("container", FRAMES)
def test_numeric_frames(table, container):
    X = table[["x", "site", "z"]]
    fit = fr.lm(FRAMES[container](X), table.y.to_numpy())
    assert fit.names == ("Intercept", "x", "site", "z")
    assert_same_fit(fit, NaiveFit(X, table.y))


@pytest.mark.parametrize("container", [*FRAMES, "dict"])
def test_formula_on_frames_with_holes(table, container):
    table.loc[3, "x"] = table.loc[9, "g"] = table.loc[20] = np.nan
    data = table.to_dict("list") if container == "dict" else FRAMES[container](table)
    fit, rest = fr.lm("y ~ x + g + site", data, weights="w"), table.dropna()
    assert fit.n_dropped == 3
    assert_same_fit(fit, NaiveFit(np.c_[rest.x, dummies(rest.g), rest.site], rest.y, rest.w))
    assert_allclose(fit.predict(data), fit.fitted)


@pytest.mark.parametrize("solver", ["auto", "qr"])
def test_factors_and_interactions_on_many_rows(rng, solver):
    n = 70_001
    (x, y, w), g, h = rng.random((3, n)), rng.integers(0, 4, n), rng.random(n) < 0.3
    data = {"y": y, "x": x, "g": pd.Categorical(g), "h": h}
    fit = fr.lm("y ~ g + x + h + g:x + g:h", data, weights=w, solver=solver)
    G = dummies(g)
    naive = NaiveFit(np.c_[G, x, h, G * x[:, None], G * h[:, None]], y, w)
    assert_same_fit(fit, naive)
    assert_allclose(fit.fitted, naive.fitted)


@pytest.mark.parametrize("solver", ["auto", "qr"])
@pytest.mark.parametrize("order", "CF")
def test_inputs_are_left_unchanged(counts, order, solver):
    X, y, weights = (array.astype(float, order=order) for array in counts)
    fit = fr.lm(X, y, weights=weights, offset=weights, solver=solver)
    fit.robust().summary()
    for given, original in zip((X, y, weights), counts, strict=True):
        assert_array_equal(given, original)
        assert given.flags.writeable
