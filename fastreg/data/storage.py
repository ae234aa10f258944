"""One column, wherever it is stored: NumPy, pandas, polars or Arrow.

A library is imported only once an object of its own has been seen.
"""

from __future__ import annotations

import sys
from decimal import Decimal
from functools import lru_cache, partial
from itertools import accumulate
from numbers import Real
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastreg.data.device import is_on_device, unsupported
from fastreg.data.factors import Factor, is_missing, make_factor
from fastreg.data.parts import Array, Computed, Floats, Mask, Values, joined, take
from fastreg.lazy import lazy

# The kinds that a model can use. Any other kind is a description for an error message.
NUMBER, BOOLEAN, TEXT, CATEGORY = "numbers", "booleans", "text", "categories"
DATE = "dates or times"

_DENSE_CODES = 10_000
_SHORT = 4096  # rows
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

    def __len__(self) -> int: ...

    def numbers(self) -> Values:
        """Return numbers or booleans, as a view if the storage allows."""

    def factor(self) -> Factor: ...

    def missing(self) -> Mask: ...


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Test a value's class without importing the library that defines it."""
    if (library := sys.modules.get(module)) is not None:
        for name in classes:
            # The default covers a library that another thread is still importing.
            if isinstance(value, getattr(library, name, ())):
                return True
    return False


def is_single_precision(values: Values) -> bool:
    """Say whether numbers were stored as float32 or less."""
    if isinstance(values, Computed):
        return values.single_precision
    return _is_short_float(values.dtype)


def as_column(value: Any, label: str) -> Column:
    """Wrap a vector of any supported container."""
    if type(value) is np.ndarray and value.ndim == 1:
        return _NumpyColumn(value)
    if is_on_device(value):
        raise unsupported(f"Reading {label} as a column of a table")
    if is_instance(value, "pandas", "Series"):
        return _series_column(value.copy(deep=False))
    if is_instance(value, "pandas.api.extensions", "ExtensionArray") or is_instance(
        value, "pandas", "Index"
    ):
        return _series_column(sys.modules["pandas"].Series(value, copy=False))
    if is_instance(value, "polars", "Series"):
        return PolarsColumn(value.clone())
    if is_instance(value, "pyarrow", "Array", "ChunkedArray"):
        return ArrowColumn(value)
    array = _as_vector(value, label)
    if is_instance(array, "numpy.ma", "MaskedArray"):
        return _MaskedColumn(array)
    return _NumpyColumn(np.asarray(array))


def pandas_column(table: Any, place: int) -> Column:
    """Wrap a column of a frame that the caller does not hold."""
    if (array := _plain_pandas_array(table, place)) is not None:
        return _NumpyColumn(np.asarray(_PandasView(array, table)))
    return _series_column(table.iloc[:, place])


def _series_column(series: Any) -> Column:
    """Wrap a Series that the caller does not hold."""
    if isinstance(series.dtype, np.dtype):
        array = series.to_numpy()
        if array.dtype.kind in "biuf":
            return _NumpyColumn(np.asarray(_PandasView(array, series)))
    elif hasattr(series.dtype, "pyarrow_dtype"):
        return ArrowColumn(series.array.__arrow_array__())
    return _PandasColumn(series)


def pandas_matrix(table: Any) -> Array | None:
    """Return a view of a frame that pandas stores as one matrix of numbers, or else None."""
    if getattr(getattr(table, "_mgr", None), "nblocks", 0) != 1:  # no public call tells this
        return None
    if _plain_pandas_array(table, 0) is None:
        return None
    return np.asarray(_PandasView(table.to_numpy(), table))


def _plain_pandas_array(table: Any, place: int) -> Array | None:
    """Return a frame's column if it is a NumPy array of numbers."""
    if not hasattr(table, "_get_column_array"):  # any public call takes ten times as long
        return None
    array = table._get_column_array(place)
    return array if type(array) is np.ndarray and array.dtype.kind in "biuf" else None


class _PandasView:
    """The base of a view that keeps its owner alive, so that pandas copies before any write."""

    def __init__(self, array: Array, owner: Any) -> None:
        self.__array_interface__ = array.__array_interface__
        self._owners = array, owner


def _as_vector(value: Any, label: str) -> Array:
    try:
        array = np.asanyarray(value)
    except ValueError:
        raise ValueError(f"{label} is ragged; give one value for each row.") from None
    if array.dtype.kind in "US" and not isinstance(value, np.ndarray):
        array = np.array(value, dtype=object)  # NumPy would have made NaN the text "nan"
    if array.ndim == 2 and array.shape[1] == 1:
        array = (np.asarray(array) if isinstance(array, np.matrix) else array)[:, 0]
    if array.ndim != 1:
        found = f"has shape {array.shape}" if array.ndim else f"is a {type(value).__name__}"
        raise ValueError(f"{label} {found}; give a vector with one value for each row.")
    return array


def _is_short_float(dtype: Any) -> bool:
    return bool(dtype.kind == "f" and getattr(dtype, "itemsize", 8) < 8)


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


class _NumpyColumn:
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

    def numbers(self) -> Values:
        if self._array.dtype.kind == "O":
            return Computed(partial(_objects_as_floats, self._array))
        return self._array

    def factor(self) -> Factor:
        array = self._array
        if array.dtype.kind == "b":
            return make_factor(array.view(np.int8), (False, True))
        if array.dtype.kind in "iu" and len(array):
            low, high = int(array.min()), int(array.max())
            if high - low < min(len(array), _DENSE_CODES):  # they are codes already
                codes = np.subtract(array, array.dtype.type(low), dtype=np.int64, casting="unsafe")
                return make_factor(codes, range(low, high + 1))
        if array.dtype.kind in "iufUS" and "pandas" not in sys.modules:
            # Sorting is slower than pandas' hashing, but quicker than importing pandas.
            labels, codes = np.unique(array, return_inverse=True)
            return make_factor(codes, labels.tolist())
        return self._in_pandas().factor()

    def missing(self) -> Mask:
        if self._array.dtype.kind in "biuf":
            return np.isnan(self._array)
        return self._in_pandas().missing()

    def _in_pandas(self) -> _PandasColumn:
        import pandas as pd

        array = self._array
        dtype = object if array.dtype.kind in "OUST" else array.dtype.newbyteorder("=")
        return _PandasColumn(pd.Series(array.astype(dtype, copy=False), dtype=dtype, copy=False))


class _MaskedColumn:
    def __init__(self, array: Any) -> None:
        self._data = _NumpyColumn(np.asarray(array.data))
        self._mask = np.ma.getmaskarray(array)
        self.kind = self._data.kind

    def __len__(self) -> int:
        return len(self._data)

    def numbers(self) -> Values:
        values, mask = self._data.numbers(), self._mask
        return Computed(
            lambda start, stop: np.where(mask[start:stop], np.nan, take(values, start, stop)),
            is_single_precision(values),
        )

    def factor(self) -> Factor:
        unmasked = self._data.factor()
        return make_factor(np.where(self._mask, -1, unmasked.codes), unmasked.levels)

    def missing(self) -> Mask:
        return self._mask | self._data.missing()


class _PandasColumn:
    def __init__(self, series: Any) -> None:
        self._series = series

    def __len__(self) -> int:
        return len(self._series)

    @lazy
    def kind(self) -> str:
        dtype = self._series.dtype
        if isinstance(dtype, np.dtype):
            return _NumpyColumn(self._series.to_numpy()).kind
        named = {"category": CATEGORY, "str": TEXT, "string": TEXT}
        return named.get(dtype.name) or _NUMPY_KINDS.get(dtype.kind, f"values of type {dtype}")

    def numbers(self) -> Values:
        # Each closure refers to the Series, so that pandas copies before any write.
        series, array = self._series, self._series.array
        if series.dtype == object:
            return Computed(lambda start, stop: _objects_as_floats(series.to_numpy(), start, stop))
        dtype = getattr(array.dtype, "subtype", array.dtype)  # a sparse column's values
        return Computed(
            lambda start, stop: series.array[start:stop].to_numpy(np.float64, na_value=np.nan),
            _is_short_float(dtype),
        )

    def factor(self) -> Factor:
        array = self._series.array
        if self._series.dtype.name == "category":
            return make_factor(array.codes, array.categories.tolist(), declared=True)
        if getattr(array.dtype, "storage", None) == "pyarrow":
            return ArrowColumn(array.__arrow_array__()).factor()
        codes, labels = self._series.factorize()
        return make_factor(codes, labels.tolist())

    def missing(self) -> Mask:
        return np.asarray(self._series.isna(), bool)


def _made_if_short(values: Values, column: Any) -> Values:
    """Convert an immutable column once, where each pass would convert all of it at a time."""
    if isinstance(values, Computed) and not values.single_precision and len(column) <= _SHORT:
        return values.compute(0, len(column))
    return values


class _Stored(NamedTuple):
    """What a library's type holds."""

    kind: str
    is_native: bool = False  # NumPy can view it
    is_single: bool = False


@lru_cache(maxsize=256)
def _polars_type(dtype: Any) -> _Stored:
    name = dtype.base_type().__name__
    if dtype.is_numeric() or name == "Null":
        is_native = dtype.is_float() or (dtype.is_integer() and not name.endswith("128"))
        return _Stored(NUMBER, is_native, name in ("Float32", "Float16"))
    kinds = {"Boolean": BOOLEAN, "String": TEXT, "Categorical": CATEGORY, "Enum": CATEGORY}
    return _Stored(DATE if dtype.is_temporal() else kinds.get(name, f"values of type {dtype}"))


class PolarsColumn:
    """A Series that the caller does not hold."""

    def __init__(self, series: Any) -> None:
        polars, dtype = sys.modules["polars"], series.dtype
        if type(dtype) is polars.Object:
            series = polars.Series(series.to_list(), strict=False)
            dtype = series.dtype
        # An Enum is hashed by all its labels, which the cache would also keep alive.
        stored = _Stored(CATEGORY) if type(dtype) is polars.Enum else _polars_type(dtype)
        self._series, (self.kind, self._is_native, self._is_single) = series, stored

    def __len__(self) -> int:
        return len(self._series)

    def numbers(self) -> Values:
        if self._series.n_chunks() <= 1:
            return _made_if_short(self._chunk_numbers(self._series), self._series)
        chunks = self._series.get_chunks()
        pieces = list(map(self._chunk_numbers, chunks))
        return joined(pieces, list(map(len, chunks)), self._is_single)

    def _chunk_numbers(self, chunk: Any) -> Values:
        if self._is_native and not chunk.null_count():
            return chunk.to_numpy()

        def compute(start: int, stop: int) -> Array:
            block = chunk.slice(start, stop - start)
            return (block if block.dtype.is_float() else block.cast(float)).to_numpy()

        return Computed(compute, self._is_single)

    def factor(self) -> Factor:
        import polars as pl

        series = self._series
        if series.dtype == pl.Enum:
            return make_factor(
                self._codes(series), series.dtype.categories.to_list(), declared=True
            )
        if self.kind in (TEXT, CATEGORY):
            # A sample holds most labels, which saves hashing most rows twice.
            codes, labels = self._encode(series, series.gather_every(61))
            if np.count_nonzero(missed := codes < 0) > series.null_count():
                rest = series.filter(missed)
                found, more = self._encode(rest, rest)
                codes = codes.astype(np.int64)  # polars' own memory is read-only
                codes[missed] = np.where(found < 0, -1, found.astype(np.int64) + len(labels))
                labels += more
            return make_factor(codes, labels)
        if self.kind == DATE and not series.null_count():
            ticks = series.to_physical().to_numpy()
            by_tick = _NumpyColumn(ticks).factor()
            examples = np.empty(len(by_tick.levels), np.int64)
            examples[by_tick.codes] = np.arange(len(ticks))
            return make_factor(by_tick.codes, series.gather(examples).to_list())
        if self.kind in (NUMBER, BOOLEAN) and not series.null_count():
            return _NumpyColumn(take(self.numbers(), 0, len(series))).factor()
        return _NumpyColumn(np.fromiter(series.to_list(), object, len(series))).factor()

    def _encode(self, series: Any, sample: Any) -> tuple[Array, list[str]]:
        """Code the labels that occur in the sample; any other is -1."""
        import polars as pl

        labels = sample.unique().drop_nulls().cast(pl.String)
        return self._codes(series.cast(pl.Enum(labels), strict=False)), labels.to_list()

    @staticmethod
    def _codes(enum: Any) -> Array:
        codes = enum.to_physical()
        return np.asarray(
            (codes.cast(int).fill_null(-1) if codes.null_count() else codes).to_numpy()
        )

    def missing(self) -> Mask:
        series = self._series.fill_nan(None) if self._series.dtype.is_float() else self._series
        return np.asarray(series.is_null().to_numpy())


def _arrow_type(dtype: Any) -> _Stored:
    types = sys.modules["pyarrow"].types
    is_native = types.is_integer(dtype) or types.is_floating(dtype)
    if is_native or types.is_decimal(dtype) or types.is_null(dtype):
        stored = _Stored(NUMBER, is_native, str(dtype) in ("float", "halffloat"))
        return _ARROW_NUMBERS.setdefault(dtype.id, stored)
    if types.is_dictionary(dtype):
        return _Stored(CATEGORY)
    kinds = {"bool": BOOLEAN, "string": TEXT, "large_string": TEXT, "string_view": TEXT}
    other = kinds.get(str(dtype), f"values of type {dtype}")
    return _Stored(DATE if types.is_temporal(dtype) else other)


_ARROW_NUMBERS: dict[int, _Stored] = {}  # by type's id: hashing a type formats it as text


class ArrowColumn:
    """An array, chunked or not."""

    def __init__(self, array: Any) -> None:
        self._array, dtype = array, array.type
        stored = _ARROW_NUMBERS.get(dtype.id) or _arrow_type(dtype)
        self.kind, self._is_native, self._is_single = stored

    def __len__(self) -> int:
        return len(self._array)

    @staticmethod
    def _chunks(array: Any) -> list[Any]:
        return getattr(array, "chunks", [array])

    def numbers(self) -> Values:
        chunks = self._chunks(self._array)
        if len(chunks) == 1:
            return _made_if_short(self._chunk_numbers(chunks[0]), chunks[0])
        pieces = list(map(self._chunk_numbers, chunks))
        return joined(pieces, list(map(len, chunks)), self._is_single)

    def _chunk_numbers(self, chunk: Any) -> Values:
        if self._is_native and not chunk.null_count:
            return chunk.to_numpy()

        def compute(start: int, stop: int) -> Array:
            block = chunk.slice(start, stop - start).cast("float64", safe=False)
            return np.asarray(block.to_numpy(zero_copy_only=False))

        return Computed(compute, self._is_single)

    def factor(self) -> Factor:
        declared = self.kind == CATEGORY
        coded = self._array if declared else self._array.dictionary_encode()
        chunks = self._chunks(coded)
        if not chunks:
            return make_factor(np.empty(0, np.int8), ())
        if declared:
            # Chunks may have their own dictionaries; `make_factor` merges repeated labels.
            labels = [label for chunk in chunks for label in chunk.dictionary.to_pylist()]
            firsts = [0, *accumulate(len(chunk.dictionary) for chunk in chunks[:-1])]
        else:
            labels, firsts = chunks[-1].dictionary.to_pylist(), [0] * len(chunks)
        codes = [self._codes(chunk, first) for chunk, first in zip(chunks, firsts, strict=True)]
        whole = codes[0] if len(codes) == 1 else np.concatenate(codes)
        return make_factor(whole, labels, declared=declared)

    @staticmethod
    def _codes(chunk: Any, first: int) -> Array:
        indices = chunk.indices.cast("int32")
        codes = (indices.fill_null(-1 - first) if indices.null_count else indices).to_numpy()
        return np.asarray(codes + first if first else codes)

    def missing(self) -> Mask:
        return np.asarray(self._array.is_null(nan_is_null=True), bool)
