"""Every container and storage gives the same numbers and levels."""

import datetime
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastreg.data.frames import Frame, is_frame, read_factor, read_numbers
from fastreg.data.parts import take

nan = np.nan
CONTAINERS = [dict, pd.DataFrame, pl.DataFrame, pa.table, pa.RecordBatch.from_pydict]
GAPPY = [1, None, 3, 4]
LABELS = ["b", None, "a ", "", "a"]


def chunked_polars(values, dtype=None):
    return pl.concat([pl.Series(part, dtype=dtype) for part in (values[:1], values[1:])])


def labels_of(factor):
    return [factor.levels[code] if code >= 0 else None for code in factor.codes]


@pytest.mark.parametrize("container", CONTAINERS)
def test_frames(container):
    x = np.arange(3, dtype=np.float32)
    data = container({"x": x, "g": ["b", "a", "b"], "flag": [True, None, False]})
    frame = Frame(data)
    assert is_frame(data)
    assert (frame.n_rows, frame.names) == (3, ("x", "g", "flag"))
    assert frame.numbers("x").dtype == np.float32
    assert np.shares_memory(frame.numbers("x"), np.asarray(data["x"]))
    assert_array_equal(take(frame.numbers("flag"), 0, 3), [1, nan, 0])
    assert frame.factor("g").levels == ("a", "b")
    assert labels_of(frame.factor("flag")) == [True, None, False]


@pytest.mark.parametrize(
    "column",
    [
        GAPPY,
        [Decimal(1), pd.NA, 3.0, np.int8(4)],
        np.ma.masked_equal([1, 2, 3, 4], 2),
        np.array([[1], [nan], [3], [4]]),
        pd.DataFrame({"w": GAPPY}),
        *(pd.Series(GAPPY, dtype=t) for t in ("Int64", "Float32", object, "int64[pyarrow]")),
        pd.Series([1, nan, 3, 4], dtype="Sparse[float]"),
        pl.Series(GAPPY),
        pl.Series(GAPPY).cast(pl.Decimal(5, 1)),
        chunked_polars(GAPPY),
        pa.array([0, *GAPPY]).slice(1),
        pa.array(GAPPY, pa.decimal128(5, 1)),
        pa.chunked_array([[1], [], [None, 3], [4]], pa.uint8()),
    ],
)
def test_numbers_in_any_storage(column):
    values = read_numbers(column, "weights", 4, None)
    for start in range(5):
        for stop in range(start, 5):
            assert_array_equal(take(values, start, stop), [1, nan, 3, 4][start:stop])
    assert labels_of(read_factor(column, "cluster", 4, None)) == GAPPY


@pytest.mark.parametrize(
    "column",
    [
        LABELS,
        ["b", nan, "a ", "", "a"],
        np.array(["b", " ", "a ", "", "a"]),
        *(pd.Series(LABELS, dtype=t) for t in (object, "str", "string[python]", "category")),
        pd.Series(LABELS, dtype=pd.ArrowDtype(pa.string())),
        chunked_polars(LABELS),
        chunked_polars(LABELS, pl.Categorical),
        pa.chunked_array([LABELS[:2], [], LABELS[2:]], pa.string()),
        pa.array(LABELS, pa.string_view()),
    ],
)
def test_text_in_any_storage(column):
    factor = read_factor(column, "cluster", 5, None)
    assert factor.levels == ("a", "b")
    assert_array_equal(factor.codes, [1, -1, 0, -1, 0])


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(["a", None, "c"], ["unused", "c", "a"]),
        pl.Series(["a", None, "c"], dtype=pl.Enum(["unused", "c", "a"])),
        pa.chunked_array(
            [
                pa.DictionaryArray.from_arrays([2], ["unused", "c", "a"]),
                pa.DictionaryArray.from_arrays([None, 1], ["a", "c"]),
            ]
        ),
    ],
)
def test_declared_order_is_kept(column):
    factor = read_factor(column, "cluster", 3, None)
    assert factor.levels == ("c", "a")
    assert_array_equal(factor.codes, [1, -1, 0])


@pytest.mark.parametrize("container", CONTAINERS)
def test_many_rows_and_levels(container):
    labels = [f"g{k % 300}" for k in range(70_000)] + ["rare"]
    assert labels_of(Frame(container({"g": labels})).factor("g")) == labels


@pytest.mark.parametrize("container", CONTAINERS)
def test_dates_are_levels_but_not_numbers(container):
    frame = Frame(container({"day": [datetime.datetime(2020, 1, day) for day in (2, 1)]}))
    assert labels_of(frame.factor("day")) == ["2020-01-02", "2020-01-01"]
    with pytest.raises(TypeError, match="'day' holds dates"):
        frame.numbers("day")


@pytest.mark.skipif(pd.__version__ < "3", reason="it does not yet copy on write")
def test_later_edits_by_pandas_do_not_reach_a_view():
    data, weights = pd.DataFrame({"x": [1.0, 2.0]}), pd.Series([1.0, 2.0])
    views = Frame(data).numbers("x"), read_numbers(weights, "weights", 2, None)
    data.loc[0, "x"] = weights.iloc[0] = 9.0
    assert_array_equal(views, [[1, 2], [1, 2]])


def test_names():
    frame = Frame(pd.DataFrame([[1, 2, 3]], columns=[0, "a", "a"]))
    assert frame.numbers("0") == 1
    with pytest.raises(ValueError, match="several columns named 'a'"):
        frame.numbers("a")


def test_dicts():
    assert Frame({"x": 1.5, "g": "a"}).n_rows == 1
    assert labels_of(Frame({"x": [1, 2], "g": "a"}).factor("g")) == ["a", "a"]
    with pytest.raises(ValueError, match="'z' has 1 values but column 'x' has 2"):
        Frame({"x": [1, 2], "z": [1]})


def test_a_series_is_aligned_or_refused():
    frame = Frame(pd.DataFrame({"x": [0, 0, 0]}, index=list("abc")))
    assert_array_equal(read_numbers(pd.Series([3, 1, 2], list("cab")), "w", 3, frame), [1, 2, 3])
    for index in "abd", "aab":
        with pytest.raises(ValueError, match="w has row labels"):
            read_numbers(pd.Series([3, 1, 2], list(index)), "w", 3, frame)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ones(3), "3 values but the data has 2 rows"),
        (np.ones((2, 2)), r"shape \(2, 2\)"),
        (1.0, "is a float"),
        (np.ones(2, complex), "complex"),
        (["1,5", "2"], "text, such as '1,5'"),
        ("w", "names a column"),
    ],
)
def test_bad_vectors_are_named(value, message):
    with pytest.raises((ValueError, TypeError), match=f"^weights.*{message}"):
        read_numbers(value, "weights", 2, None)


def test_arrays_import_no_table_library():
    script = (
        "import sys; from fastreg.data.frames import read_factor;"
        "assert read_factor([2, 1, 2], 'cluster', 3, None).codes.tolist() == [1, 0, 1];"
        "assert not {'pandas', 'polars', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
