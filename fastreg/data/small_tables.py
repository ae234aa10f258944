"""A small table, read straight into a vector for each of a model's variables.

Only plain data is accepted. For anything else the answer is None, and a `Frame` then reads the
table, or says what is wrong with it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.levels import EXACT_UP_TO
from fastreg.data.pandas_internals import column_getter
from fastreg.data.parts import Array, Floats, Integers
from fastreg.data.storage import is_instance
from fastreg.kernels.predict_few import N_LEVELS, POSITION, VARIABLE

MOST_ROWS = 512
_MOST_REMEMBERED = 20_000
_MEANING = [VARIABLE, N_LEVELS, POSITION]  # all that matters of an operand that is not a factor

_NUMBERS = frozenset({float, int, bool, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
_SHORT_FLOATS, _DOUBLES = frozenset({np.float16, np.float32}), frozenset({float, np.float64})
_SCALARS = _NUMBERS | {str, np.str_, type(None)}
_LISTS = frozenset({list, tuple})


def _listed(column: Array) -> list[Any]:
    return list(column) if column.dtype.type in _SHORT_FLOATS else column.tolist()


class Lookup:
    """A number that follows from some labels. It is computed once for each set of them."""

    def __init__(self, names: Sequence[str], compute: Callable[[dict[str, Any]], Floats]) -> None:
        self.names, self._compute = tuple(names), compute
        self._known: dict[tuple[Any, ...], float] = {}

    def of_row(self, labels: Sequence[Any]) -> float:
        found = self._known.get((*labels, *map(type, labels)))  # since 1 == 1.0 == True
        return self.of_columns([[label] for label in labels])[0] if found is None else found

    def of_columns(self, columns: Sequence[Any]) -> list[float]:
        columns = [_listed(each) if type(each) is np.ndarray else each for each in columns]
        kinds = [kind for each in columns for kind in set(map(type, each))]
        if len(kinds) > len(columns) or not _SCALARS.issuperset(kinds):
            raise TypeError("Labels of several types are read together.")
        rows = list(zip(*columns, strict=True))
        found: dict[Any, Any] = {row: self._known.get((*row, *kinds)) for row in set(rows)}
        if new := [row for row, number in found.items() if number is None]:
            table = dict(zip(self.names, map(list, zip(*new, strict=True)), strict=True))
            found.update(zip(new, self._compute(table).tolist(), strict=True))
            if len(self._known) > _MOST_REMEMBERED:
                self._known.clear()
            self._known.update(((*row, *kinds), found[row]) for row in new)
        return list(map(found.__getitem__, rows))


class TablePlan(NamedTuple):
    """How a design is made from vectors, which are numbered in the order of `sources`."""

    sources: Sequence[str | Lookup | None]  # a column of numbers, a lookup, or room for a step
    steps: Sequence[tuple[int | slice, Callable[[int, int], Any]]]  # made from earlier vectors
    current: threading.local  # whose `vectors` the steps read
    operands: Integers  # as in kernels/rows/predict_few.py
    offset: int | None = None
    labels: Collection[str] = ()  # the columns that held text or categories in the fit
    compared: Collection[str] = ()  # those of numbers that are compared, as labels are


class PlanReader:
    """Carries out a plan on small tables."""

    def __init__(self, plan: TablePlan, most_values: int) -> None:
        """A plan that only takes columns as they are may read as many as `most_values`."""
        self.plan = plan
        self._numbered = [at for at, source in enumerate(plan.sources) if isinstance(source, str)]
        self._names = [source for source in plan.sources if isinstance(source, str)]
        self._lookups = []
        for at, source in enumerate(plan.sources):
            if isinstance(source, Lookup):
                start = len(self._names)
                self._names += source.names
                self._lookups.append((at, source, slice(start, len(self._names))))
        self._compared = [j for j, name in enumerate(self._names) if name in plan.compared]
        self._places = np.array(self._numbered + [at for at, _, _ in self._lookups], np.int64)
        as_they_are = plan_columns(self._names[: len(plan.operands)]).operands
        self.is_matrix = len(self._numbered) == len(plan.sources) > 0 and np.array_equal(
            plan.operands[:, _MEANING], as_they_are[:, _MEANING]
        )
        self._most_rows = max(MOST_ROWS, most_values // len(plan.sources) if self.is_matrix else 0)

    def read(self, data: Any) -> Floats | None:
        try:
            if type(data) is not dict:
                columns = _frame_columns(data, self._names, self.plan.labels, self._most_rows)
                vectors = self._from_columns(*columns)
            elif data and _SCALARS.issuperset(map(type, data.values())):
                vectors = self._from_row([data[name] for name in self._names])
            else:
                vectors = self._from_columns(*_dict_columns(data, self._names, self._most_rows))
        except (LookupError, OverflowError, TypeError, ValueError):
            return None
        if steps := self.plan.steps:
            self.plan.current.vectors, n_rows = vectors, vectors.shape[1]
            with np.errstate(all="ignore"):
                for place, read in steps:
                    vectors[place] = read(0, n_rows)
        return vectors

    def _from_row(self, row: list[Any]) -> Floats:
        for j in self._compared:
            _check_exact(row[j : j + 1])
        numbers = row[: len(self._numbered)]
        if not _NUMBERS.issuperset(map(type, numbers)):
            raise TypeError("A value is not a number.")
        for _, lookup, span in self._lookups:
            numbers.append(lookup.of_row(row[span]))
        vectors = np.empty(len(self.plan.sources))
        vectors[self._places] = numbers
        return vectors[:, None]

    def _from_columns(self, n_rows: int, columns: list[Any]) -> Floats:
        if n_rows == 1:
            return self._from_row([column[0] for column in columns])
        for j in self._compared:
            _check_exact(columns[j])
        vectors = np.empty((len(self.plan.sources), n_rows))
        for at, column in zip(self._numbered, columns, strict=False):
            is_numeric = type(column) is np.ndarray and column.dtype.kind in "biuf"
            if not (is_numeric or _NUMBERS.issuperset(map(type, column))):
                raise TypeError("A value is not a number.")
            vectors[at] = column
        for at, lookup, span in self._lookups:
            vectors[at] = lookup.of_columns(columns[span])
        return vectors


def _check_exact(column: Any) -> None:
    """Refuse numbers whose labels are not their values in float64."""
    kinds = {column.dtype.type} if type(column) is np.ndarray else set(map(type, column))
    if kinds & _SHORT_FLOATS or (kinds - _DOUBLES and np.abs(column).max() >= EXACT_UP_TO):
        raise TypeError("A value must be read as a label.")


def _check_few(n_rows: int, most_rows: int) -> int:
    if not 0 < n_rows <= most_rows:
        raise ValueError("The rows are not few.")
    return n_rows


def _is_plain_vector(column: Any) -> bool:
    return type(column) is np.ndarray and column.ndim == 1 and column.dtype.kind in "biufUO"


def _dict_columns(
    data: dict[Any, Any], names: Sequence[str], most_rows: int
) -> tuple[int, list[Any]]:
    vectors = [column for column in data.values() if type(column) not in _SCALARS]
    (n_rows,) = set(map(len, vectors))
    _check_few(
        n_rows, most_rows if all(type(each) is np.ndarray for each in vectors) else MOST_ROWS
    )
    for column in vectors:
        is_list = type(column) in _LISTS and _SCALARS.issuperset(map(type, column))
        if not (is_list or _is_plain_vector(column)):
            raise TypeError("A column is not plain.")
    columns = [data[name] for name in names]
    if len(vectors) < len(data):
        columns = [[each] * n_rows if type(each) in _SCALARS else each for each in columns]
    return n_rows, columns


def _frame_columns(
    data: Any, names: Sequence[str], labels: Collection[str], most_rows: int
) -> tuple[int, list[Any]]:
    # No public call of pandas reads a column in under ten microseconds.
    if is_instance(data, "pandas", "DataFrame") and (get_column := column_getter(data)):
        n_rows, index, columns = _check_few(len(data), most_rows), data.columns, []
        for name in names:
            if type(place := index.get_loc(name)) is not int:
                raise LookupError(name)
            column = get_column(place)
            if not _is_plain_vector(column):
                if name not in labels or isinstance(column, np.ndarray):
                    raise TypeError("A column is not plain.")
                column = [column[0]] if n_rows == 1 else np.asarray(column, object)
            columns.append(column)
        return n_rows, columns
    if is_instance(data, "polars", "DataFrame"):
        n_rows = _check_few(data.height, MOST_ROWS)
        if not set(names).issubset(data.columns):
            raise LookupError(names)
        series = map(data.get_column, names)
        return n_rows, [
            s.to_numpy() if type(s.dtype).__name__ in ("Float32", "Float16") else s.to_list()
            for s in series
        ]
    raise TypeError("The table is of another kind.")


def plan_columns(names: Sequence[str]) -> TablePlan:
    """Plan a design that has these columns of numbers as they are."""
    operands = np.zeros((len(names), POSITION + 1), np.int64)
    operands[:, VARIABLE] = np.arange(len(names))
    operands[:, POSITION] = operands[:, VARIABLE] + 1
    return TablePlan(names, (), threading.local(), operands)
