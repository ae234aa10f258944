"""How often, and what, a stream is asked to read; and what it says of bad chunks."""

import io
import sqlite3
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import StratifiedKFold

import fastreg as fr
from fastreg import progress
from fastreg.sklearn import LinearRegression
from reference.streams import Counted, as_kind, cut, make_table


@pytest.mark.parametrize(
    ("work", "passes"),
    [
        (lambda data: fr.lm("y ~ x + gappy + flag", data).summary(), 1),
        (lambda data: fr.lasso("y ~ x + z + gappy", data, cv=10).select().coef, 1),
        (lambda data: fr.lasso("y ~ poly(x, 3) + scale(z) + g * h", data, cv=10), 2),
        (lambda data: fr.step(fr.lm("y ~ poly(x, 3) + size + g + h", data)).vif(), 2),
        (lambda data: fr.subsets("y ~ x + z + size", data).select().coef, 1),
        (lambda data: fr.cross_validate(fr.lm("y ~ x + z", data)).scores, 3),
        (lambda data: fr.lm("y ~ x", data).influence().top(), 2),
        (lambda data: fr.lm("y ~ x", data).robust("HC1", cluster="site"), 2),
        (lambda data: fr.diagnostics.durbin_watson(fr.lm("y ~ x", data)), 2),
    ],
)
def test_passes(rows, work, passes):
    work(data := Counted(rows))
    assert data.passes == passes


def test_an_iterator_serves_one_pass(rows):
    expected = fr.lasso("y ~ x + gappy", rows, cv=5)
    text = io.StringIO(rows.to_csv(index=False))
    with pd.read_csv(text, chunksize=700) as reader:
        assert_allclose(fr.lasso("y ~ x + gappy", reader, cv=5).cv, expected.cv, 1e-8)
    reader = pa.Table.from_pandas(rows).to_reader(400)
    assert_allclose(fr.lm("y ~ x", reader).coef, fr.lm("y ~ x", rows).coef)


@pytest.mark.parametrize(
    "work",
    [
        lambda data: fr.lm("y ~ g", data),
        lambda data: fr.lm("y ~ scale(x)", data),
        lambda data: fr.lm("y ~ x", data, solver="qr"),
        lambda data: fr.lm("y ~ x + I(x + z / 1e7)", data),
        lambda data: fr.glm("count ~ x", data, family="poisson"),
        lambda data: fr.subsets("y ~ x + z", data, cv=3),
        lambda data: fr.lm("y ~ x", data).residuals,
        lambda data: fr.lm("y ~ x", data).check(),
        lambda data: fr.cross_validate(fr.lm("y ~ x", data)),
    ],
)
def test_an_iterator_is_refused_a_second_pass(rows, work):
    with pytest.raises(ValueError, match=r"only once.*Pass a function"):
        work(iter(cut(rows)))


def test_a_function_that_does_not_start_again_is_refused(rows):
    spent = iter(cut(rows))
    with pytest.raises(ValueError, match="must open a new iterator"):
        fr.lm("y ~ g", lambda: spent)


def never_read():
    raise AssertionError("The stream was opened.")


@pytest.mark.parametrize(
    "work",
    [
        lambda: fr.tree("y ~ x", never_read),
        lambda: fr.model_tree("y ~ x", data=never_read),
        lambda: fr.tree(never_read, "y"),
        lambda: fr.diagnostics.mahalanobis(never_read),
        lambda: fr.lasso(
            da.zeros((10, 9000)).map_blocks(never_read, meta=np.zeros(0)), np.ones(10)
        ),
        lambda: fr.plots.pairs(never_read),
        lambda: fr.lm_by("y ~ x", never_read, by="g"),
        lambda: fr.lm_rolling(never_read, "y", window=5),
    ],
)
def test_what_cannot_stream_says_so_before_reading(work):
    with pytest.raises(TypeError, match="needs all the rows in memory"):
        work()


@pytest.mark.parametrize(
    "work",
    [
        lambda fit: fit.check(order_by="x"),
        lambda fit: fr.diagnostics.durbin_watson(fit, order_by="x"),
        lambda fit: fr.diagnostics.shapiro(fit),
        lambda fit: fr.plots.fitted(fit),
        lambda fit: fr.compare({"a": fit}),
    ],
)
def test_what_a_streamed_fit_cannot_do(chunks, work):
    with pytest.raises(TypeError, match="needs all the rows in memory"):
        work(fr.lm("y ~ x", chunks))


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (lambda lazy, _: fr.diagnostics.shapiro(lazy), "shapiro"),
        (lambda lazy, _: fr.train_test_split(lazy), "train_test_split"),
        (lambda lazy, _: fr.lm("y ~ x", {"y": lazy.y, "x": lazy.x}), "A dict of columns"),
        (lambda lazy, rows: LinearRegression().fit(lazy[["x"]], rows.y), "An estimator"),
        (lambda lazy, _: fr.lm_by("y ~ x", lazy, by="g"), "lm_by"),
        (lambda lazy, rows: fr.lm_by("y ~ x", rows, by="g").with_data(lazy), "lm_by"),
        (lambda lazy, rows: fr.lm_rolling("y ~ x", rows, window=9).with_data(lazy), "lm_rolling"),
        (lambda lazy, rows: fr.lm("cbind(y, z) ~ x", rows).with_data(lazy), "A fit of several"),
        (lambda lazy, _: fr.lasso("y ~ x + z", lazy, cv=StratifiedKFold()), "StratifiedKFold"),
    ],
)
def test_a_dask_collection_is_never_computed_whole(rows, work, name):
    lazy = dd.from_pandas(rows, npartitions=2)
    lazy = lazy.map_partitions(lambda _: never_read(), meta=lazy._meta)
    with pytest.raises(TypeError, match=f"^{name}.* needs all the rows in memory"):
        work(lazy, rows)


def test_bad_clusters(rows, chunks):
    fit = fr.lm("y ~ x", chunks)
    for options, error, message in [
        ({"kind": "HC3", "cluster": "site"}, ValueError, 'use kind="HC1"'),
        ({"cluster": rows.site}, TypeError, "name of one of its columns"),
        ({"cluster": "sight"}, ValueError, "no column 'sight'"),
        ({"cluster": "h"}, ValueError, "In chunk .* cluster is missing in row"),
    ]:
        with pytest.raises(error, match=message):
            fit.robust(**{"kind": "HC1", **options})
    with pytest.raises(TypeError, match="text in some chunks and numbers in others"):
        fr.lm("y ~ x", with_chunk(rows, lambda c: c.assign(site="1"))).robust("HC1", "site")
    with pytest.raises(ValueError, match="only one value"):
        fr.lm("y ~ x", lambda: cut(rows.assign(site=1))).robust("HC1", "site")


@pytest.mark.parametrize("reader", ["csv", "dask"])
def test_columns_that_start_with_blanks(rows, tmp_path, reader):
    table, is_early = rows[["y", "x", "g", "flag", "answer"]][:400], np.arange(400) < 130
    table = table.astype({"flag": object}).mask(np.outer(is_early, [0, 0, 1, 1, 1]) > 0)
    table.to_csv(path := tmp_path / "rows.csv", index=False)

    def opened(*columns):
        if reader == "csv":
            return lambda: pd.read_csv(path, usecols=columns, chunksize=60)
        with dask.config.set({"dataframe.convert-string": False}):
            objects = table.astype({"g": object, "answer": object})
            return dd.from_pandas(objects[[*columns]], chunksize=60)

    for fit, columns in [
        (lambda data: fr.lm("y ~ g + flag + I(answer == 'no')", data), table.columns),
        (lambda data: fr.glm("answer ~ x", data, family="binomial"), ["answer", "x"]),
        (lambda data: fr.glm(data, "answer", family="binomial", missing="drop"), ["answer", "x"]),
    ]:
        found, expected = fit(opened(*columns)), fit(table[columns])
        assert found.names == expected.names
        assert_allclose(found.coef, expected.coef, 1e-6)


def with_chunk(rows, change):
    chunks = cut(rows)
    chunks[4] = change(chunks[4])
    return lambda: chunks


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: c.drop(columns="size"), ValueError, "chunk 4 .* lacks the column 'size'"),
        (lambda c: c.assign(more=1), ValueError, "chunk 4 .* has the extra column 'more'"),
        (lambda c: c.assign(x=c.x.astype(str)), TypeError, "chunk 4 .*'x' holds text"),
        (lambda c: c.assign(g=1.5), TypeError, "chunk 4 .*'g' held text"),
        (lambda c: c.assign(x=np.inf), ValueError, "chunk 4 .*row 900 of all.*infinite in row 0"),
        (lambda c: c.assign(w=-1), ValueError, "chunk 4 .*must not be negative"),
        (lambda c: c.assign(site="A"), TypeError, "text in some chunks and numbers in others"),
        (lambda c: c.to_numpy(), TypeError, "chunk 4 of the stream is a ndarray"),
    ],
)
def test_a_bad_chunk_is_named(rows, change, error, message):
    with pytest.raises(error, match=message):
        fr.lm("y ~ x + g + factor(site)", with_chunk(rows, change), weights="w")


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c[c.columns[::-1]],
        lambda c: c.assign(h=np.nan),
        lambda c: c.astype({"site": float, "g": "category"}),
        pl.from_pandas,
        lambda c: {name: c[name].to_numpy() for name in c},
    ],
)
def test_harmless_differences_between_chunks(rows, change):
    chunks = with_chunk(rows, change)
    if isinstance(changed := chunks()[4], pd.DataFrame) and changed.h.isna().all():
        rows = rows.assign(h=rows.h.mask(rows.index.isin(changed.index)))
    formula = "y ~ x + g + h + factor(site)"
    assert_allclose(fr.lm(formula, chunks).coef, fr.lm(formula, rows).coef, 1e-9)


def test_a_list_of_chunks_gets_advice(rows):
    with pytest.raises(TypeError, match="pass a function that returns them"):
        fr.lm("y ~ x", cut(rows))


def test_streams_without_rows(rows):
    for empty in list, lambda: [rows[:0], pd.DataFrame()], pl.from_pandas(rows[:0]).lazy():
        with pytest.raises(ValueError, match="no rows"):
            fr.lm("y ~ x", empty)
    with pytest.raises(ValueError, match="Every row has a missing value"):
        fr.lm("y ~ x", lambda: cut(rows.assign(x=np.nan)))


def test_text_that_is_no_factor_is_judged_on_all_chunks(rows):
    with pytest.raises(ValueError, match="numbers stored as text"):
        fr.lm("y ~ x", lambda: cut(rows.assign(x=rows.x.round(2).astype(str))))
    with pytest.raises(ValueError, match="over 30,000 levels"):
        fr.lm("y ~ factor(x)", lambda: ({"y": 1.0, "x": np.arange(2e4) + k / 2} for k in (0, 1)))


def test_a_function_of_whole_columns_is_refused(chunks):
    with pytest.raises(ValueError, match="depends on the other rows"):
        fr.lm("y ~ centred(x)", chunks, functions={"centred": lambda x: x - x.mean()})


def test_changed_data_is_noticed(rows):
    table = rows.copy()
    fit = fr.lm("y ~ x", lambda: cut(table))
    table.loc[2000, "x"] += 1
    for work in fit.fitted.compute, fit.robust, fit.influence().top:
        with pytest.raises(ValueError, match="has changed"):
            work()


def test_other_cuts_in_a_later_pass_are_no_change(rows):
    cuts = iter([(0, 0.5, 1), (0, 0.2, 1)])
    fit = fr.lm("y ~ gappy", lambda: cut(rows, next(cuts)))
    assert_allclose(fit.residuals, fr.lm("y ~ gappy", rows).residuals, atol=1e-12)


def test_a_reader_may_use_one_buffer_again(rng):
    X = rng.standard_normal((2, 30, 2000))

    def refilled():
        buffer = np.empty((2, 2000))
        for k in range(30):
            for _ in range(300):  # slowly enough for reading to overlap with computing
                buffer[:] = X[:, k]
            yield pd.DataFrame({"x": buffer[0], "y": buffer[1]}, copy=False)

    assert_allclose(fr.lm("y ~ x", refilled).coef, fr.lm(X[0].ravel(), X[1].ravel()).coef)


def test_a_database_cursor_stays_in_its_thread(rows):
    connection = sqlite3.connect(":memory:")
    rows.to_sql("visits", connection)
    fit = fr.lm("y ~ x + g", lambda: pd.read_sql("select * from visits", connection, chunksize=500))
    connection.close()
    assert_allclose(fit.coef, fr.lm("y ~ x + g", rows).coef)


def test_memory_does_not_grow_with_the_rows():
    chunk = pa.Table.from_pandas(make_table(30_000))

    def peak(n_chunks):
        tracemalloc.start()
        fit = fr.lm("y ~ gappy + poly(x, 2) + h", lambda: (chunk for _ in range(n_chunks)))
        fr.cross_validate(fit, 3)
        fit.influence().top()
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    assert peak(30) - peak(3) < 27 * len(chunk)  # under a byte for each row


def test_long_passes_show_progress(rows, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_is_watched", lambda: True)
    monkeypatch.setattr(progress, "_DELAY", 0.0)
    fr.lm("y ~ x", as_kind("function", rows, None))
    assert "Rows: 3" in capsys.readouterr().err
    fr.lm("y ~ x", as_kind("dask", rows, None))
    assert "Partitions:" in capsys.readouterr().err


# Files


def overwrite_column(path, name):
    column = next(
        c
        for c in pq.read_metadata(path).row_group(0).to_dict()["columns"]
        if c["path_in_schema"] == name
    )
    with path.open("r+b") as file:
        file.seek(column["dictionary_page_offset"] or column["data_page_offset"])
        file.write(b"\xff" * 64)


def test_a_damaged_file_is_named_and_other_columns_are_not_read(rows, tmp_path):
    dataset = as_kind("dataset", rows, tmp_path)
    overwrite_column(tmp_path / "part-4.parquet", "size")
    files = [str(path) for path in sorted(tmp_path.iterdir())]
    for data in dataset, pl.scan_parquet(files), dd.read_parquet(files):
        assert_allclose(fr.lm("y ~ x + g", data).coef, fr.lm("y ~ x + g", rows).coef)
    with pytest.raises(ValueError, match=r"part-4\.parquet cannot be read"):
        fr.lm("y ~ size", dataset)
    (tmp_path / "part-5.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(ValueError, match=r"part-5\.parquet cannot be read"):
        fr.lm("y ~ x", ds.dataset(tmp_path))


def test_a_file_that_lacks_a_column_is_not_read_as_missing(rows, tmp_path):
    as_kind("dataset", rows, tmp_path)
    rows.drop(columns="x").to_parquet(tmp_path / "part-9.parquet")
    with pytest.raises(ValueError, match=r"part-9\.parquet has no column 'x'"):
        fr.lm("y ~ x", ds.dataset(tmp_path))


@pytest.mark.parametrize("format", ["parquet", "ipc", "csv"])
def test_partitioned_and_filtered_datasets(rows, tmp_path, format):
    options = {"format": format, "partitioning": ["g", "site"], "partitioning_flavor": "hive"}
    ds.write_dataset(pa.Table.from_pandas(rows[["y", "x", "g", "site"]]), tmp_path, **options)
    dataset, formula = ds.dataset(tmp_path, format=format, partitioning="hive"), "y ~ x + g + site"
    assert_allclose(fr.lm(formula, dataset).coef, fr.lm(formula, rows).coef)
    positive = dataset.filter(ds.field("x") > 0)
    assert_allclose(fr.lm(formula, positive).coef, fr.lm(formula, rows[rows.x > 0]).coef)


def test_a_sum_that_float32_has_rounded_is_pointed_out(rows, tmp_path):
    table = rows[["y", "x", "z"]].astype("f4").eval("sum = x + z")
    for kind in "dataset", "lazyframe", "dask":
        with pytest.warns(fr.FitWarning, match="The VIF of x, z, sum"):
            fr.lm("y ~ x + z + sum", as_kind(kind, table, tmp_path))


def test_column_names_stay_text(rows, tmp_path):
    table = rows[["y", "x", "z", "size"]].set_axis(["y", "^x.*$", "*", "a.b"], axis=1)
    for kind in "dataset", "lazyframe", "dask":
        fit = fr.lm("y ~ .", as_kind(kind, table, tmp_path))
        assert_allclose(fit.coef, fr.lm("y ~ .", table).coef)


def test_threads_do_not_change_the_answer(rows, tmp_path):
    dataset = as_kind("dataset", rows, tmp_path)
    one, *others = (fr.lasso("y ~ gappy + g", dataset, cv=3, threads=n).cv for n in (1, 2, 9))
    assert all(one.equals(other) for other in others)


def test_folders_as_dictionary_keys(rows, tmp_path):
    rows.to_parquet(tmp_path, partition_cols=["g", "site"])
    dataset = ds.dataset(tmp_path, partitioning=ds.HivePartitioning.discover(infer_dictionary=True))
    found, expected = fr.lm("y ~ x + g + site", dataset), fr.lm("y ~ x + g + factor(site)", rows)
    assert_allclose(found.deviance, expected.deviance)


@pytest.mark.parametrize("kind", ["function", "dask"])
def test_a_lazy_vector_is_computed_for_a_score_or_a_test(rows, kind):
    lazy, expected = fr.lm("y ~ x", as_kind(kind, rows, None)), fr.lm("y ~ x", rows)
    actual = dd.from_pandas(rows.y, npartitions=3)
    assert_allclose(fr.metrics.rmse(actual, lazy.fitted), fr.metrics.rmse(rows.y, expected.fitted))
    found = fr.diagnostics.shapiro(lazy.residuals)
    assert_allclose(found.statistic, fr.diagnostics.shapiro(expected).statistic)
