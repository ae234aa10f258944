"""One column of polars or Arrow: immutable, in chunks, and with nulls kept apart."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastreg.data.factors import Factor, labels_as_stored, make_factor
from fastreg.data.levels import time_of_day
from fastreg.data.parts import Array, Computed, FloatType, Mask, Values, joined
from fastreg.data.storage import BOOLEAN, CATEGORY, DATE, NUMBER, TEXT, NumpyColumn, with_nan

if TYPE_CHECKING:
    import pyarrow as pa


_SHORT = 2**14  # rows
_MANY_ROWS = 200_000


def _converted(compute: Callable[[int, int], Array], n_rows: int, whole_length: int) -> Values:
    """Convert a chunk of an immutable column in each pass, or once if all of it is short."""
    return compute(0, n_rows) if whole_length <= _SHORT else Computed(compute)


def _in_zone(times: Array, zone: str | None) -> Any:
    """Give times in UTC their time zone, if they have one."""
    if zone is None:
        return times
    import pandas as pd

    return pd.DatetimeIndex(times, tz="UTC").tz_convert(zone).array


def _from_buffers(array: pa.Array) -> Computed:
    """Read Arrow numbers that have nulls. The libraries' own conversions are far slower."""
    validity, stored = array.buffers()
    bits, first, end = np.frombuffer(validity, np.uint8), array.offset, array.offset + len(array)
    values = np.frombuffer(stored, array.type.to_pandas_dtype(), end)

    def compute(start: int, stop: int) -> Array:
        start, stop = first + start, min(first + stop, end)
        gaps = np.unpackbits(~bits[start // 8 : (stop + 7) // 8], bitorder="little").view(bool)
        return with_nan(values[start:stop], gaps[start % 8 :][: stop - start])

    return Computed(compute, [values])


class _Stored(NamedTuple):
    """What a library's type holds."""

    kind: str
    is_native: bool = False  # NumPy can view it
    float_type: FloatType = None


@lru_cache(maxsize=256)
def _polars_type(dtype: Any) -> _Stored:
    name = dtype.base_type().__name__
    if dtype.is_numeric() or name == "Null":
        is_native = dtype.is_float() or (dtype.is_integer() and not name.endswith("128"))
        return _Stored(NUMBER, is_native, getattr(np, name.lower()) if dtype.is_float() else None)
    kinds = {
        "Boolean": BOOLEAN,
        "String": TEXT,
        "Binary": TEXT,
        "Categorical": CATEGORY,
        "Enum": CATEGORY,
    }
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
        self._series, (self.kind, self._is_native, self.float_type) = series, stored

    def __len__(self) -> int:
        return len(self._series)

    def numbers(self) -> Values:
        if self._series.n_chunks() <= 1:
            return self._chunk_numbers(self._series)
        chunks = self._series.get_chunks()
        pieces = list(map(self._chunk_numbers, chunks))
        return joined(pieces, list(map(len, chunks)))

    def _chunk_numbers(self, chunk: Any) -> Values:
        if self._is_native and not chunk.null_count():
            return chunk.to_numpy()
        if self._is_native and len(self) > _SHORT and "pyarrow" in sys.modules:
            return _from_buffers(chunk.to_arrow())

        def compute(start: int, stop: int) -> Array:
            block = chunk.slice(start, stop - start)
            return (block if block.dtype.is_float() else block.cast(float)).to_numpy()

        return _converted(compute, len(chunk), len(self))

    def factor(self) -> Factor:
        import polars as pl

        series = self._series.alias("")  # polars would read a name such as "^a$" as a pattern
        if series.dtype == pl.Enum:
            return make_factor(
                self._codes(series), series.dtype.categories.to_list(), declared=True, ordered=True
            )
        if self.kind in (TEXT, CATEGORY) and series.dtype != pl.Binary:
            # A sample holds most labels, which saves hashing most rows twice.
            sample = series.gather_every(61)
            if len(series) > _MANY_ROWS and sample.n_unique() > len(sample) / 8:
                if self.kind == TEXT and "pyarrow" in sys.modules:  # it hashes ids far faster
                    return arrow_column(series.to_arrow()).factor()
                sample = series.gather_every(13)
            codes, labels = self._encode(series, sample)
            if np.count_nonzero(missed := codes < 0) > series.null_count():
                rest = series.filter(missed)
                found, more = self._encode(rest, rest)
                codes = codes.astype(np.int32)  # polars' own memory is read-only
                codes[missed] = np.where(found < 0, -1, found.astype(np.int64) + len(labels))
                labels += more
            return make_factor(codes, labels)
        if (self._is_native or self.kind == BOOLEAN) and not series.null_count():
            return NumpyColumn(series.to_numpy()).factor()
        if self.kind in (NUMBER, DATE) and series.null_count() < len(series):
            distinct = series.drop_nulls().unique().sort()
            places = series.replace_strict(
                distinct, pl.int_range(len(distinct), eager=True), default=-1
            )
            return make_factor(places.to_numpy(), self._labels(distinct))
        return NumpyColumn(np.fromiter(series.to_list(), object, len(series))).factor()

    def _labels(self, distinct: Any) -> Any:
        """Python's own classes would drop nanoseconds."""
        if type(distinct.dtype).__name__ == "Time":
            return map(time_of_day, distinct.to_physical())
        if getattr(distinct.dtype, "time_unit", None) == "ns":
            return _in_zone(distinct.to_numpy(), getattr(distinct.dtype, "time_zone", None))
        return labels_as_stored(distinct.to_list(), self.float_type)

    def _encode(self, series: Any, sample: Any) -> tuple[Array, list[str]]:
        """Code the labels that occur in the sample; any other is -1."""
        import polars as pl

        labels = sample.unique().drop_nulls().cast(pl.String)
        if len(series) > _MANY_ROWS:  # only a query hashes on several threads
            query = series.to_frame().lazy().cast(pl.Enum(labels), strict=False)
            enum = query.collect(engine="streaming").to_series()
        else:
            enum = series.cast(pl.Enum(labels), strict=False)
        return self._codes(enum), labels.to_list()

    @staticmethod
    def _codes(enum: Any) -> Array:
        import polars as pl

        codes = enum.to_physical()
        return np.asarray(
            (codes.cast(pl.Int32).fill_null(-1) if codes.null_count() else codes).to_numpy()
        )

    def originals(self) -> Any:
        series = self._series
        if self.kind != DATE or (
            str(series.dtype) == "Time" and (series.to_physical() % 1000).sum()
        ):
            return None
        return _in_zone(series.to_numpy(), getattr(series.dtype, "time_zone", None))

    def missing(self) -> Mask:
        series = self._series.fill_nan(None) if self._series.dtype.is_float() else self._series
        return np.asarray(series.is_null().to_numpy())


def _arrow_float_type(dtype: pa.DataType) -> Any:
    return {"halffloat": np.float16, "float": np.float32, "double": np.float64}.get(str(dtype))


def _arrow_labels(array: pa.Array) -> list[Any]:
    if str(array.type) == "time64[ns]":
        return [
            tick if tick is None else time_of_day(tick) for tick in array.cast("int64").to_pylist()
        ]
    if str(array.type).endswith("string") and not array.null_count:
        return array.to_numpy(zero_copy_only=False).tolist()  # several times as quick
    return labels_as_stored(array.to_pylist(), _arrow_float_type(array.type))


def _arrow_type(dtype: pa.DataType) -> _Stored:
    types = sys.modules["pyarrow"].types
    is_native = types.is_integer(dtype) or types.is_floating(dtype)
    if is_native or types.is_decimal(dtype) or types.is_null(dtype):
        stored = _Stored(NUMBER, is_native, _arrow_float_type(dtype))
        return _ARROW_NUMBERS.setdefault(dtype.id, stored)
    if types.is_dictionary(dtype):
        return _Stored(CATEGORY)
    if re.fullmatch(r"(large_|fixed_size_)?(string|binary)(_view|\[\d+\])?", name := str(dtype)):
        return _Stored(TEXT)
    other = BOOLEAN if name == "bool" else f"values of type {name}"
    return _Stored(DATE if types.is_temporal(dtype) else other)


_ARROW_NUMBERS: dict[int, _Stored] = {}  # by type's id: hashing a type formats it as text


def arrow_column(array: pa.Array | pa.ChunkedArray) -> ArrowColumn:
    arrow = sys.modules["pyarrow"]
    return ArrowColumn(arrow.chunked_array([array]) if isinstance(array, arrow.Array) else array)


class ArrowColumn:
    """A chunked array."""

    def __init__(self, array: pa.ChunkedArray) -> None:
        self._array, dtype = array, array.type
        stored = _ARROW_NUMBERS.get(dtype.id) or _arrow_type(dtype)
        self.kind, self._is_native, self.float_type = stored

    def __len__(self) -> int:
        return len(self._array)

    def numbers(self) -> Values:
        if self._array.num_chunks == 1:
            return self._chunk_numbers(self._array.chunk(0))
        chunks = self._array.chunks
        pieces = list(map(self._chunk_numbers, chunks))
        return joined(pieces, list(map(len, chunks)))

    def _chunk_numbers(self, chunk: pa.Array) -> Values:
        if self._is_native and not chunk.null_count:
            return chunk.to_numpy()
        if self._is_native and len(self) > _SHORT:
            return _from_buffers(chunk)

        def compute(start: int, stop: int) -> Array:
            block = chunk.slice(start, stop - start).cast("float64", safe=False)
            return np.asarray(block.to_numpy(zero_copy_only=False))

        return _converted(compute, len(chunk), len(self))

    def factor(self) -> Factor:
        import pyarrow as pa

        if pa.types.is_integer(self._array.type) and not self._array.null_count:
            return NumpyColumn(self._array.to_numpy()).factor()
        declared = self.kind == CATEGORY
        coded = self._array if declared else self._array.dictionary_encode()
        chunks = coded.chunks
        if not chunks:
            return make_factor(np.empty(0, np.int8), ())
        if declared:
            # Chunks may have their own dictionaries; `make_factor` merges repeated labels.
            labels = [label for chunk in chunks for label in _arrow_labels(chunk.dictionary)]
            firsts = [0, *accumulate(len(chunk.dictionary) for chunk in chunks[:-1])]
        else:
            labels, firsts = _arrow_labels(chunks[-1].dictionary), [0] * len(chunks)
        codes = [self._codes(chunk, first) for chunk, first in zip(chunks, firsts, strict=True)]
        whole = codes[0] if len(codes) == 1 else np.concatenate(codes)
        return make_factor(whole, labels, declared=declared, ordered=coded.type.ordered)

    @staticmethod
    def _codes(chunk: pa.DictionaryArray, first: int) -> Array:
        indices = chunk.indices.cast("int32")
        codes = (indices.fill_null(-1 - first) if indices.null_count else indices).to_numpy()
        return np.asarray(codes + first if first else codes)

    def originals(self) -> Any:
        array = self._array
        if self.kind != DATE or (
            str(array.type) == "time64[ns]"
            and (np.asarray(array.drop_null().cast("int64")) % 1000).any()
        ):
            return None
        return _in_zone(np.asarray(array), getattr(array.type, "tz", None))

    def missing(self) -> Mask:
        return np.asarray(self._array.is_null(nan_is_null=True), bool)


def arrow_text(column: Any) -> pa.ChunkedArray | None:
    """Return a column of any library as Arrow's large strings, unless it holds anything else."""
    import pyarrow as pa

    stored = vars(column).get("_array", vars(column).get("_series"))
    try:
        if isinstance(column, PolarsColumn):
            stored = column._series.to_arrow()
        elif not isinstance(column, ArrowColumn):
            stored = pa.array(stored, from_pandas=True)
        is_text = "string" in str(stored.type)
        return arrow_column(stored.cast(pa.large_string()))._array if is_text else None
    except (pa.ArrowException, TypeError, UnicodeError):
        return None
