"""Parquet and Dask inputs give what their own libraries read from them."""

import datetime as dt

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import fastreg as fr


def assert_same_fit(formula, files):
    found, expected = fr.lm(formula, files), fr.lm(formula, files.to_table())
    assert (found.names, found.nobs) == (expected.names, expected.nobs)
    assert_allclose(found.coef, expected.coef, atol=1e-12)


@pytest.mark.parametrize("index", [None, "site", ["site", "g"]])
def test_a_stored_index_is_no_predictor(table, tmp_path, index):
    table = table[table.w > 1][["y", "x", "site", *["g"] * isinstance(index, list)]]
    table = table.set_index(index) if index else table
    table.to_parquet(path := tmp_path / "rows.parquet")
    for data in ds.dataset(path), pq.read_table(path), *[pl.scan_parquet(path)] * (not index):
        for given in ("y ~ .", data), (data, "y"):
            assert fr.lm(*given).names == fr.lm("y ~ .", table).names
    assert len(fr.lm("y ~ site", ds.dataset(path)).names) == 2


def test_a_filtered_dataset_names_a_file_that_lacks_a_column(table, tmp_path):
    table.to_parquet(tmp_path / "a.parquet")
    table.drop(columns="x").to_parquet(tmp_path / "b.parquet")
    with pytest.raises(ValueError, match=r"b\.parquet has no column 'x'"):
        fr.lm("y ~ x", ds.dataset(tmp_path).filter(pc.field("w") > 0))


def test_a_later_file_may_have_nulls(table, tmp_path):
    rows = pa.table(table[["y", "x"]])
    strict = pa.schema([field.with_nullable(False) for field in rows.schema])
    pq.write_table(rows.cast(strict), tmp_path / "a.parquet")
    table[["y", "x"]].mask(table.w > 2).to_parquet(tmp_path / "b.parquet")
    assert_same_fit("y ~ x", ds.dataset(tmp_path))


@pytest.mark.parametrize("filtered", [False, True])
def test_row_groups_may_have_small_dictionaries_of_their_own(rng, tmp_path, filtered):
    schema = pa.schema([("y", pa.float64()), ("g", pa.dictionary(pa.int8(), pa.string()))])
    with pq.ParquetWriter(tmp_path / "a.parquet", schema) as writer:
        for letter in "ab":
            codes, labels = (
                np.arange(400, dtype="i2") % 100,
                [f"{letter}{k:02}" for k in range(100)],
            )
            g = pa.DictionaryArray.from_arrays(codes.astype("i1"), labels)
            writer.write_table(pa.table({"y": rng.normal(size=400), "g": g}))
    files = ds.dataset(tmp_path)
    assert_same_fit("y ~ g", files.filter(pc.field("y") < 9) if filtered else files)


def test_options_for_reading_are_kept(table, tmp_path):
    days = pa.array(
        [dt.datetime(2020 + 7979 * (k % 2), 1, 1) for k in range(60)], pa.timestamp("ms")
    )
    rows, options = pa.table({"y": table.y, "t": days}), {"use_deprecated_int96_timestamps": True}
    pq.write_table(rows, tmp_path / "a.parquet", store_schema=False, **options)
    options = ds.ParquetFileFormat(coerce_int96_timestamp_unit="ms")
    assert_same_fit("y ~ factor(t)", ds.dataset(tmp_path, format=options))


@pytest.mark.parametrize("order", ["infer", {"g": pa.array(list("cab"))}])
def test_a_partition_keeps_its_order(table, tmp_path, order):
    pq.write_to_dataset(pa.table(table), tmp_path, ["g"])
    schema = pa.schema([("g", pa.dictionary(pa.int32(), pa.string()))])
    folders = ds.partitioning(schema, flavor="hive", dictionaries=order)
    assert_same_fit("y ~ g", ds.dataset(tmp_path, partitioning=folders))


@pytest.mark.parametrize("column", ["count", "x", "z"])
@pytest.mark.parametrize("family", [None, "poisson"])
def test_each_partition_of_a_result_notices_other_rows(table, tmp_path, column, family):
    table, paths = table.assign(count=table.site), [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path in paths:
        table.to_csv(path, index=False)
    given = "count ~ x + offset(z / 9)", dd.from_map(pd.read_csv, paths)
    residuals = (fr.glm(*given, family=family) if family else fr.lm(*given)).residuals
    before = residuals.compute()
    table.assign(**{column: table[column] + 1}).to_csv(paths[1], index=False)
    assert_allclose(residuals.blocks[0].compute(), before[:60])
    with pytest.raises(ValueError, match="has changed"):
        residuals.compute()


def test_a_masked_dask_array_is_checked_without_its_masked_rows(arrays):
    X, y = np.ma.masked_greater(arrays[0], 1.5), arrays[1]
    fit = fr.lm(da.from_array(X, (25, 2)), da.from_array(y, 25), missing="drop")
    assert str(fit.check()) == str(fr.lm(X, y, missing="drop").check())


@pytest.mark.parametrize("dtype", ["Float64", "boolean", "str", pd.CategoricalDtype(["yes", "no"])])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_dask_array_takes_a_series_of_any_type(arrays, dtype, is_lazy):
    X, y = arrays[0], pd.Series(np.arange(60) % 3 == 0)
    y = (y if dtype in ("Float64", "boolean") else y.map({True: "yes", False: "no"})).astype(dtype)
    y[5] = None
    options = {"family": "binomial", "missing": "drop"}
    fit = fr.glm(da.from_array(X, (20, 2)), dd.from_pandas(y, 3) if is_lazy else y, **options)
    assert_allclose(fit.coef, fr.glm(X, y, **options).coef, rtol=1e-6)


def test_a_dask_array_of_unknown_width_gets_advice(arrays):
    X = da.from_array(arrays[0], (20, 2))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        fr.lm(X[:, X.std(axis=0) > 0], arrays[1])


def test_an_old_polars_is_named(table, monkeypatch):
    monkeypatch.delattr(pl.LazyFrame, "collect_batches")
    with pytest.raises(ImportError, match=r"polars 1\.35"):
        fr.lm("y ~ x", pl.from_pandas(table).lazy())
