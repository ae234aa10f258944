"""Tables and vectors as the caller has them, read by name as numbers or as factors."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.data.columnar import ArrowColumn, PolarsColumn
from fastreg.data.device import device_view, is_on_device, on_host
from fastreg.data.factors import Factor
from fastreg.data.input_errors import explain_absence
from fastreg.data.parts import Array, Integers, Values
from fastreg.data.storage import (
    BOOLEAN,
    CATEGORY,
    DATE,
    NUMBER,
    TEXT,
    Column,
    as_column,
    is_instance,
    not_for_streams,
    pandas_column,
    pandas_matrix,
    stream_kind,
)
from fastreg.data.text import CONVERT, examples, holds_numbers

if TYPE_CHECKING:
    import pandas as pd


_REPEATED = -1
_UNNAMED_INDEX = "__index_level_0__"  # as pandas stores it in Parquet


def is_frame(obj: object) -> bool:
    """Say whether `obj` is a pandas or polars frame, an Arrow table or a dict of columns."""
    return (
        isinstance(obj, Mapping)
        or is_instance(obj, "pandas", "DataFrame")
        or is_instance(obj, "polars", "DataFrame")
        or is_instance(obj, "pyarrow", "Table", "RecordBatch")
    )


def as_table(data: Any) -> Any:
    """Turn a list of dicts into a dict of columns, and read a table that has Arrow's protocol.

    Anything else is returned as it is. A call does this once, since a query may not repeat itself.
    """
    if type(data) in (np.ndarray, dict):
        return data
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        if not all(isinstance(row, Mapping) for row in data):
            raise TypeError("Some rows of the data are dicts and others are not; make them all so.")
        names = dict.fromkeys(name for row in data for name in row)
        return {name: [row.get(name) for row in data] for name in names}
    if not hasattr(type(data), "__arrow_c_stream__") or is_frame(data) or stream_kind(data):
        return data
    if type(data).__name__ in ("Series", "ChunkedArray"):
        return data
    try:
        import pyarrow as pa
    except ImportError as error:
        raise ImportError(f"Reading a {type(data).__name__} needs pyarrow; install it.") from error
    return pa.table(data)


def rows_of(table: Any, chosen: Integers) -> Any:
    """Return some rows of a frame, an array, a vector or a sparse matrix, in its own container."""
    if isinstance(table, Mapping):
        index = Frame(table).index
        return {
            name: value if _is_scalar(value) else rows_of(_aligned(value, name, index), chosen)
            for name, value in table.items()
        }
    if hasattr(type(table), "iloc"):
        return table.iloc[chosen]
    if is_instance(table, "pyarrow", "Table", "RecordBatch", "Array", "ChunkedArray"):
        return table.take(chosen)
    if is_instance(table, "scipy.sparse", "sparray", "spmatrix"):
        return table.tocsr()[chosen].asformat(table.format)
    if isinstance(table, list | tuple | range):
        return (tuple if isinstance(table, tuple) else list)(table[i] for i in chosen.tolist())
    return table[chosen]


class Frame:
    """A shallow snapshot of a table. Columns are read on first use."""

    n_rows: int
    names: tuple[str, ...]  # without any that hold the row labels of a pandas frame
    index: Any  # pandas' row labels, or None
    array_design: Any = None  # set if the table is an (X, y) that a formula is applied to

    def __init__(self, data: Any) -> None:
        self.index = self._pandas = None
        self.table = data = as_table(data)
        row_labels: Any = ()
        self._read: Callable[[int], Column]
        if is_instance(data, "pandas", "DataFrame"):
            table = self.table = self._pandas = data.copy(deep=False)
            labels, self.n_rows, self.index = table.columns.tolist(), len(table), table.index
            self._read = partial(pandas_column, table)
        elif is_instance(data, "polars", "DataFrame"):
            table = self.table = data.clone()
            labels, self.n_rows = table.columns, table.height
            self._read = lambda j: PolarsColumn(table.to_series(j))
        elif is_instance(data, "pyarrow", "Table", "RecordBatch"):
            labels, self.n_rows = data.schema.names, data.num_rows
            row_labels = (data.schema.pandas_metadata or {}).get("index_columns", ())
            whole = sys.modules["pyarrow"].Table
            table = data if isinstance(data, whole) else whole.from_batches([data])
            self._read = lambda j: ArrowColumn(table.column(j))
        elif isinstance(data, Mapping):
            labels, self.table = list(data), dict(data)
            self._read = self._read_mapping(data).__getitem__
        else:
            if stream_kind(data):
                raise not_for_streams("This")
            advice = " Read a file into a frame first." * isinstance(data, str | PathLike)
            if isinstance(data, list | tuple) and any(
                hasattr(each, "columns") for each in data[:1]
            ):
                advice = " For chunks, pass a function that returns them: lambda: chunks."
            raise TypeError(
                "data must be a pandas or polars frame, an Arrow table, a dict of columns or "
                f"a list of dicts, not {type(data).__name__}.{advice}"
            )
        self.names = tuple(map(str, labels))
        self._places = dict(zip(self.names, range(len(labels)), strict=True))
        if len(self._places) < len(labels):
            repeated = (name for j, name in enumerate(self.names) if self._places[name] != j)
            self._places.update(dict.fromkeys(repeated, _REPEATED))
        if row_labels or _UNNAMED_INDEX in self._places:  # they can still be asked for by name
            self.names = tuple(
                n
                for n in self.names
                if n not in row_labels and not n.startswith(_UNNAMED_INDEX[:-3])
            )
        self._columns: dict[str, Column] = {}
        self._numbers: dict[str, Values] = {}
        self._factors: dict[str, Factor] = {}
        self.ids: dict[str, Any] = {}  # the `Groups` of the columns that a model absorbs

    def __contains__(self, name: str) -> bool:
        return name in self._places or self._level_of(name) is not None

    def _level_of(self, name: str) -> int | None:
        """Return the place of a level of a pandas index. A column of that name comes first."""
        levels = () if self.index is None else self.index.names
        return next(
            (k for k, own in enumerate(levels) if own is not None and str(own) == name), None
        )

    def column(self, name: str) -> Column:
        """Return a column as it is stored."""
        if (column := self._columns.get(name)) is None:
            if (place := self._places.get(name)) is None:
                if (level := self._level_of(name)) is not None:
                    values = self.index.get_level_values(level)
                    return self._columns.setdefault(name, as_column(values, f"Column {name!r}"))
                cause = explain_absence(name, self.names)
                raise ValueError(f"The data has no column {name!r}. {cause}")
            if place == _REPEATED:
                raise ValueError(
                    f"The data has several columns named {name!r}; rename or drop one."
                )
            column = self._columns[name] = self._read(place)
        return column

    def numbers(self, name: str) -> Values:
        """Return a column of numbers or booleans, NaN where missing."""
        if (numbers := self._numbers.get(name)) is None:
            column = self.column(name)
            numbers = self._numbers[name] = (
                column.numbers() if column.kind == NUMBER else _numbers(column, f"Column {name!r}")
            )
        return numbers

    def numbers_read(self) -> list[Values]:
        return list(self._numbers.values())

    def matrix(self, names: tuple[str, ...]) -> Array | None:
        """Return these columns as one view, if they are all the columns and are stored as one."""
        is_all = names == self.names and len(self._places) == len(names)
        return pandas_matrix(self._pandas) if is_all and self._pandas is not None else None

    def factor(self, name: str) -> Factor:
        """Return any column as a factor."""
        if name not in self._factors:
            self._factors[name] = _factor(self.column(name), f"Column {name!r}")
        return self._factors[name]

    def with_column(self, name: str, factor: Factor) -> Frame:
        """Return the same table, but for a column that has these labels."""
        levels, codes, frame = factor.levels, factor.codes, copy.copy(self)
        values = np.array(levels, object if isinstance(levels[0], str) else None)
        values = np.broadcast_to(values, len(codes)) if len(levels) == 1 else values[codes]
        frame._columns = {**self._columns, name: as_column(values, name)}
        frame._numbers = {key: own for key, own in self._numbers.items() if key != name}
        frame._factors = {**self._factors, name: factor}
        return frame

    def _read_mapping(self, data: Mapping[Any, Any]) -> list[Column]:
        """Wrap every column of a dict, repeating any scalar for each row."""
        vectors = {name: value for name, value in data.items() if not _is_scalar(value)}
        others = (value for value in vectors.values() if type(value) is not np.ndarray)
        series = (value for value in others if is_instance(value, "pandas", "Series"))
        self.index = next((value.index for value in series), None)
        columns = {
            name: _aligned_column(value, f"Column {name!r}", self.index)
            for name, value in vectors.items()
        }
        first = next(iter(columns), None)
        self.n_rows = len(columns[first]) if columns else min(len(data), 1)
        for name, column in columns.items():
            if len(column) != self.n_rows:
                raise ValueError(
                    f"Column {name!r} has {len(column):,} values but column {first!r} has "
                    f"{self.n_rows:,}; give every column one value for each row."
                )
        return [
            columns[name]
            if name in columns
            else as_column(np.broadcast_to(value, self.n_rows), f"Column {name!r}")
            for name, value in data.items()
        ]


def read_numbers(value: Any, label: str, n_rows: int, frame: Frame | None) -> Values:
    """Read the argument `label`, a column's name or a vector, as a number for each row."""
    if type(value) is np.ndarray and value.shape == (n_rows,) and value.dtype.kind in "biuf":
        return value
    if is_on_device(value):
        if tuple(value.shape) not in ((n_rows,), (n_rows, 1)):
            raise ValueError(
                f"{label} has shape {tuple(value.shape)} but the data has {n_rows:,} rows; "
                "pass one value for each row."
            )
        return device_view(value, label).reshape(n_rows)
    column = argument_column(value, label, n_rows, frame)
    return _numbers(column, f"{label} (column {value!r})" if isinstance(value, str) else label)


def read_factor(value: Any, label: str, n_rows: int, frame: Frame | None) -> Factor:
    """Read the argument `label`, a column's name or a vector, as a group for each row."""
    if is_on_device(value):
        value = on_host(device_view(value, label))
    return _factor(argument_column(value, label, n_rows, frame), label)


def _is_scalar(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 0
    return isinstance(value, str | bytes) or not hasattr(value, "__iter__")


def argument_column(value: Any, label: str, n_rows: int, frame: Frame | None) -> Column:
    if isinstance(value, str):
        if frame is None:
            raise ValueError(
                f"{label}={value!r} names a column, but the data has no names; pass the values."
            )
        try:
            return frame.column(value)
        except ValueError as error:
            if label == "y" and "~" in value:
                raise ValueError("The formula comes first, as in lm('y ~ x', data).") from None
            is_call = label == "offset" and "(" in value
            advice = f" To compute it, add offset({value}) to the formula." * is_call
            raise ValueError(f"{label}={value!r} cannot be read. {error}{advice}") from None
    index = None if frame is None else frame.index
    if is_frame(value):
        table = Frame(value)
        if len(table.names) != 1:
            order = " The predictors come first, as (X, y)." * (label == "y")
            raise ValueError(f"{label} has {len(table.names)} columns; pass one.{order}")
        if is_instance(value, "pandas", "DataFrame"):
            column = _aligned_column(value.iloc[:, 0], label, index)
        else:
            column = table.column(table.names[0])
    else:
        column = _aligned_column(value, label, index)
    if len(column) != n_rows:
        raise ValueError(
            f"{label} has {len(column):,} values but the data has {n_rows:,} rows; "
            "pass one for each row."
        )
    return column


def _aligned_column(value: Any, label: str, index: pd.Index) -> Column:
    return as_column(_aligned(value, label, index), label)


def _aligned(value: Any, label: str, index: pd.Index) -> Any:
    """Put a pandas Series in the order of `index`."""
    labelled = index is not None and is_instance(value, "pandas", "Series")
    if labelled and len(value) == len(index) and not value.index.equals(index):
        unique = index.is_unique and value.index.is_unique
        if not unique or (places := value.index.get_indexer(index)).min() < 0:
            raise ValueError(
                f"{label} has row labels that do not match the data's. Give it the same index, "
                "or pass its .to_numpy() to match rows by position."
            )
        value = value.iloc[places]
    return value


def _numbers(column: Column, subject: str) -> Values:
    if column.kind in (NUMBER, BOOLEAN):
        return column.numbers()
    found, advice = column.kind, "Convert it to real numbers."
    if column.kind in (TEXT, CATEGORY):
        factor = _factor(column, subject)
        if not factor.levels:
            return np.broadcast_to(np.nan, len(column))
        found = f"{column.kind}, such as {examples(factor.levels)}"
        if holds_numbers(factor.levels, len(column)):
            advice = f"{CONVERT}."
    elif column.kind == DATE:
        advice = "In a formula, as.numeric() gives its days since 1970."
    raise TypeError(f"{subject} holds {found}, where numbers are needed. {advice}")


def _factor(column: Column, subject: str) -> Factor:
    try:
        return column.factor()
    except (TypeError, NotImplementedError) as error:
        raise TypeError(
            f"{subject} holds values that cannot be levels ({error}). Give one label for each row."
        ) from error
