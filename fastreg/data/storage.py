"""One column, wherever it is stored: NumPy, pandas, polars or Arrow.

A library is imported only once an object of its own has been seen.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from importlib import import_module
from numbers import Real
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from fastreg.data.device import is_on_device, unsupported
from fastreg.data.factors import (
    Factor,
    factor_of_integers,
    factor_of_objects,
    labels_as_stored,
    make_factor,
    row_ranges,
)
from fastreg.data.levels import EXACT_UP_TO, is_missing
from fastreg.data.pandas_internals import column_getter, is_one_block, values_and_gaps
from fastreg.data.parts import Array, Computed, Floats, FloatType, Mask, Values, take
from fastreg.lazy import lazy

if TYPE_CHECKING:
    import pandas as pd


# The kinds that a model can use. Any other kind is a description for an error message.
NUMBER, BOOLEAN, TEXT, CATEGORY = "numbers", "booleans", "text", "categories"
DATE = "dates or times"

_SPELT_CATEGORIES = "datetime64", "timedelta64", "date", "time", "period", "interval"
_NUMPY_KINDS = (
    dict.fromkeys("iuf", NUMBER)
    | dict.fromkeys("UST", TEXT)
    | dict.fromkeys("Mm", DATE)
    | {"b": BOOLEAN, "c": "complex numbers"}
)


class Column(Protocol):
    """A vector in the caller's memory."""

    @property
    def kind(self) -> str: ...

    @property
    def float_type(self) -> FloatType:
        """NumPy's class of its floats; None if it holds integers, decimals or anything else."""

    def __len__(self) -> int: ...

    def numbers(self) -> Values:
        """Return numbers or booleans, as a view if the storage allows."""

    def factor(self) -> Factor: ...

    def originals(self) -> Any:
        """Return dates, or other values that `factor` spells as text, in a NumPy or pandas array.

        The answer is None if there can be none.
        """

    def missing(self) -> Mask: ...


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Test a value's class without importing the library that defines it."""
    if (library := sys.modules.get(module)) is not None:
        for name in classes:
            # The default covers a library that another thread is still importing.
            if isinstance(value, getattr(library, name, ())):
                return True
    return False


def float_type_of(dtype: object) -> FloatType:
    """Return `Column.float_type` for a dtype of NumPy or pandas."""
    dtype = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    return dtype.type if isinstance(dtype, np.dtype) and dtype.kind == "f" else None


def has_rounded_labels(column: Column) -> bool:
    """Say whether a column of numbers may hold whole ones that float64 cannot tell apart."""
    if column.kind != NUMBER or column.float_type is not None or not len(column):
        return False
    values = column.numbers()
    if isinstance(values, np.ndarray) and values.itemsize < 8:
        return False
    blocks = (take(values, *span) for span in row_ranges(len(column)))
    return any(((block >= EXACT_UP_TO) | (block <= -EXACT_UP_TO)).any() for block in blocks)


def with_nan(values: Array, gaps: Mask) -> Floats:
    result = values.astype(np.float64)
    result[gaps.nonzero()] = np.nan
    return result


def _columnar() -> ModuleType:
    return import_module("fastreg.data.columnar")  # it builds on this module


def as_column(value: Any, label: str) -> Column:
    """Wrap a vector of any supported container."""
    if type(value) is np.ndarray and value.ndim == 1:
        return NumpyColumn(value)
    if is_on_device(value):
        raise unsupported(f"Reading {label} as a column of a table")
    if is_instance(value, "pandas", "Series"):
        return _series_column(value.copy(deep=False))
    if is_instance(value, "pandas.api.extensions", "ExtensionArray") or is_instance(
        value, "pandas", "Index"
    ):
        return _series_column(sys.modules["pandas"].Series(value, copy=False))
    if is_instance(value, "polars", "Series"):
        return _columnar().PolarsColumn(value.clone())
    if is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        return _columnar().arrow_column(value)
    array = _as_vector(value, label)
    if is_instance(array, "numpy.ma", "MaskedArray"):
        return _MaskedColumn(array)
    return NumpyColumn(np.asarray(array))


def pandas_column(table: pd.DataFrame, place: int) -> Column:
    """Wrap a column of a frame that the caller does not hold."""
    if (array := _plain_pandas_array(table, place)) is not None:
        return NumpyColumn(np.asarray(_PandasView(array, table)))
    return _series_column(table.iloc[:, place])


def _series_column(series: pd.Series) -> Column:
    """Wrap a Series that the caller does not hold."""
    if isinstance(series.dtype, np.dtype):
        array = series.to_numpy()
        if array.dtype.kind in "biuf":
            return NumpyColumn(np.asarray(_PandasView(array, series)))
    elif hasattr(series.dtype, "pyarrow_dtype"):
        return _columnar().arrow_column(series.array.__arrow_array__())
    return _PandasColumn(series)


def pandas_matrix(table: pd.DataFrame) -> Array | None:
    """Return a view of a frame that pandas stores as one matrix of numbers, or else None."""
    if not is_one_block(table) or _plain_pandas_array(table, 0) is None:
        return None
    return np.asarray(_PandasView(table.to_numpy(), table))


def _plain_pandas_array(table: pd.DataFrame, place: int) -> Array | None:
    """Return a frame's column if it is a NumPy array of numbers."""
    if (get_column := column_getter(table)) is None:
        return None
    array = get_column(place)
    return array if type(array) is np.ndarray and array.dtype.kind in "biuf" else None


class _PandasView:
    """The base of a view that keeps its owner alive, so that pandas copies before any write."""

    def __init__(self, array: Array, owner: object) -> None:
        self.__array_interface__ = array.__array_interface__
        self.base, self._owner = array, owner


def _as_vector(value: Any, label: str) -> Array:
    try:
        array = np.asanyarray(value)
    except ValueError:
        raise ValueError(f"{label} is ragged; give one value for each row.") from None
    if isinstance(value, list | tuple) and array.dtype == np.float64:
        if (abs(array) >= EXACT_UP_TO).any() and int in set(map(type, value)):
            array = np.array(value, dtype=object)  # NumPy has rounded them
    elif array.dtype.kind in "US" and not isinstance(value, np.ndarray):
        array = np.array(value, dtype=object)  # NumPy would have made NaN the text "nan"
    if array.ndim == 2 and array.shape[1] == 1:
        array = (np.asarray(array) if isinstance(array, np.matrix) else array)[:, 0]
    if array.ndim != 1:
        found = f"has shape {array.shape}" if array.ndim else f"is a {type(value).__name__}"
        raise ValueError(f"{label} {found}; give a vector with one value for each row.")
    return array


def _object_kind(objects: Array) -> str:
    if len(objects) and isinstance(objects[0], str):
        return TEXT
    types = set(map(type, objects))
    if any(issubclass(found, str | bytes) for found in types):
        return TEXT
    booleans = types & {bool, np.bool_}
    others = {
        found.__name__ for found in types - booleans if not issubclass(found, Real | Decimal)
    } - {"NoneType", "NAType", "NaTType"}
    if others & {"date", "datetime", "Timestamp", "timedelta", "Timedelta", "datetime64"}:
        return DATE
    if others:
        return f"{min(others)} objects"
    if booleans and all(type(value) in booleans or is_missing(value) for value in objects):
        return BOOLEAN
    return NUMBER


def _objects_as_floats(objects: Array, start: int, stop: int) -> Floats:
    block = objects[start:stop]
    try:
        return block.astype(np.float64)
    except TypeError:  # pandas' NA
        return np.array([np.nan if is_missing(value) else float(value) for value in block])


class NumpyColumn:
    def __init__(self, array: Array) -> None:
        self._array, self._kind = array, _NUMPY_KINDS.get(array.dtype.kind)

    def __len__(self) -> int:
        return len(self._array)

    @property
    def kind(self) -> str:
        if self._kind is None:
            dtype = self._array.dtype
            self._kind = (
                _object_kind(self._array) if dtype.kind == "O" else f"values of type {dtype}"
            )
        return self._kind

    @property
    def float_type(self) -> FloatType:
        return float_type_of(self._array.dtype)

    def numbers(self) -> Values:
        if self._array.dtype.kind == "O":
            return Computed(partial(_objects_as_floats, self._array))
        return self._array

    def factor(self) -> Factor:
        array = self._array
        if array.dtype.kind == "b":
            return make_factor(array.view(np.int8), (False, True))
        if array.dtype.kind in "iu" and len(array):
            return factor_of_integers(array)
        is_rare_float = array.dtype.kind == "f" and array.itemsize not in (4, 8)
        if is_rare_float or (array.dtype.kind in "fUS" and "pandas" not in sys.modules):
            # Sorting is slower than pandas' hashing, but quicker than importing pandas.
            labels, codes = np.unique(array, return_inverse=True)
            return make_factor(codes, labels_as_stored(labels.tolist(), self.float_type))
        return self._in_pandas().factor()

    def originals(self) -> Any:
        return self._array if self._array.dtype.kind in "MmO" else None

    def missing(self) -> Mask:
        if self._array.dtype.kind in "biuf":
            return np.isnan(self._array)
        return self._in_pandas().missing()

    def _in_pandas(self) -> _PandasColumn:
        import pandas as pd

        array = self._array
        dtype = object if array.dtype.kind in "OUST" else array.dtype.newbyteorder("=")
        held = None if array.dtype.kind in "Mm" else dtype  # pandas has no unit of days or longer
        return _PandasColumn(pd.Series(array.astype(dtype, copy=False), dtype=held, copy=False))


class _MaskedColumn:
    def __init__(self, array: Array) -> None:
        self._values = NumpyColumn(np.asarray(array.data))
        self._gaps = np.ma.getmaskarray(array)
        self.kind, self.float_type = self._values.kind, self._values.float_type

    def __len__(self) -> int:
        return len(self._values)

    def numbers(self) -> Values:
        values, mask = self._values.numbers(), self._gaps
        return Computed(
            lambda start, stop: with_nan(take(values, start, stop), mask[start:stop]),
            [values],
        )

    def factor(self) -> Factor:
        unmasked = self._values.factor()
        return make_factor(np.where(self._gaps, -1, unmasked.codes), unmasked.levels)

    def originals(self) -> Any:
        return self._values.originals()

    def missing(self) -> Mask:
        return self._gaps | self._values.missing()


class _PandasColumn:
    def __init__(self, series: pd.Series) -> None:
        self._series = series

    def __len__(self) -> int:
        return len(self._series)

    @lazy
    def kind(self) -> str:
        dtype = self._series.dtype
        if isinstance(dtype, np.dtype):
            return NumpyColumn(self._series.to_numpy()).kind
        named = {"category": CATEGORY, "str": TEXT, "string": TEXT}
        return named.get(dtype.name) or _NUMPY_KINDS.get(dtype.kind, f"values of type {dtype}")

    @property
    def float_type(self) -> FloatType:
        return float_type_of(self._series.dtype)

    def numbers(self) -> Values:
        # Each result keeps the Series alive, so that pandas copies before any write.
        series = self._series
        if series.dtype == object:
            return Computed(lambda start, stop: _objects_as_floats(series.to_numpy(), start, stop))
        if (stored := values_and_gaps(series.array)) is not None:
            values, gaps = (np.asarray(_PandasView(part, series)) for part in stored)
            return Computed(
                lambda start, stop: with_nan(values[start:stop], gaps[start:stop]), [values]
            )
        return Computed(
            lambda start, stop: series.array[start:stop].to_numpy(np.float64, na_value=np.nan),
        )

    def factor(self) -> Factor:
        array = self._series.array
        if self._series.dtype.name == "category":
            labels = labels_as_stored(
                array.categories.tolist(), float_type_of(array.categories.dtype)
            )
            return make_factor(array.codes, labels, declared=True, ordered=array.ordered)
        if getattr(array.dtype, "storage", None) == "pyarrow":
            return _columnar().arrow_column(array.__arrow_array__()).factor()
        if self._series.dtype == object or getattr(array.dtype, "storage", None) == "python":
            return factor_of_objects(np.asarray(array))
        if self._series.dtype in (np.float64, np.float32):  # else there is room for n levels
            codes, labels = sys.modules["pandas"].factorize(np.asarray(array), size_hint=1024)
        else:
            codes, labels = self._series.factorize()
        return make_factor(codes, labels_as_stored(labels.tolist(), self.float_type))

    def originals(self) -> Any:
        series = self._series
        if self.kind == CATEGORY and series.dtype.categories.inferred_type not in _SPELT_CATEGORIES:
            return None
        return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array

    def missing(self) -> Mask:
        return np.asarray(self._series.isna(), bool)


def not_for_streams(what: str) -> TypeError:
    return TypeError(
        f"{what} needs all the rows in memory at once, so it does not take a stream or a Dask "
        "collection. Load the data first, or a sample of it."
    )


def is_dask(data: object) -> bool:
    return hasattr(type(data), "__dask_graph__") and (
        is_instance(data, "dask.array", "Array")
        or is_instance(data, "dask.dataframe", "DataFrame", "Series")
    )


def stream_kind(data: object) -> Literal["dask", "dataset", "query", "iterator", "function"] | None:
    """Name the kind of data that comes a chunk at a time. Ask only of what is not a frame."""
    if is_dask(data):
        return "dask"
    if is_instance(data, "pyarrow.dataset", "Dataset"):
        return "dataset"
    if is_instance(data, "polars", "LazyFrame"):
        return "query"
    if isinstance(data, Iterator) or is_instance(data, "pyarrow", "RecordBatchReader"):
        return "iterator"
    return "function" if callable(data) else None
