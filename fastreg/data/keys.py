"""Groups of rows, as for `by=`: each row's group, and the keys in sorted order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from fastreg.data.device import device_view, is_on_device, on_host
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame, argument_column, is_frame, read_factor
from fastreg.data.levels import EXACT_UP_TO, Level, LevelFinder, plain_level
from fastreg.data.parts import Array, Integers, Mask, take
from fastreg.data.storage import BOOLEAN, NUMBER, TEXT, Column, has_rounded_labels
from fastreg.kernels.ols.groups import number_keys, order_rows
from fastreg.lazy import lazy

_MOST_ROWS = 2**31 - 1

# Each row's code or a column's name; a tuple of those if rows are clustered in several ways.
Clusters = Array | str | tuple[Array | str, ...]


@dataclass(frozen=True, eq=False)
class Groups:
    keys: tuple[Array, ...]  # for each variable, its value in each group
    starts: Integers | None  # if the rows are in order of group, the groups' bounds
    scattered: Array | None = None  # or else, the codes
    has_gaps: bool = False

    @lazy
    def codes(self) -> Array:
        """Each row's group as int32, or -1 where a key is missing."""
        if self.starts is None:
            assert self.scattered is not None
            return self.scattered
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.starts))

    def write_codes(self, out: Array, first: int, if_missing: int) -> None:
        """Fill `out` with the codes counted from `first`, without keeping another copy."""
        if self.starts is not None:
            out[:] = np.repeat(
                np.arange(first, first + len(self), dtype=np.int32), np.diff(self.starts)
            )
            return
        np.add(self.codes, first, out=out, casting="unsafe")
        if self.has_gaps:
            out[self.codes < 0] = if_missing

    def in_order(self, wanted: Mask | None = None) -> tuple[Array, Integers]:
        """Return the rows of these groups, or of all, by group; and every group's bounds there."""
        starts, order = np.zeros(len(self) + 2, np.int64), np.empty(len(self.codes), np.int32)
        order_rows(
            self.codes, np.ones(len(self), bool) if wanted is None else wanted, starts, order
        )
        return order[: starts[-1]], starts[:-1]

    def __len__(self) -> int:
        return len(self.keys[0])

    def numbered(self) -> Groups:
        """Return the same groups, with their places as their keys."""
        return replace(self, keys=(np.arange(len(self)),))


def own_keys(keys: Array) -> list[Any]:
    """Return one variable's keys as Python's objects, or pandas' where those cannot hold them."""
    values = keys.tolist()
    if keys.dtype.kind in "Mm" and int in set(map(type, values)):  # nanoseconds, say
        import pandas as pd

        return pd.Index(keys).tolist()
    return values


def key_labels(keys: Array) -> list[Any]:
    """Return the keys as levels, which are equal for equal keys whichever library held them."""
    if keys.dtype.kind in "biu":
        return keys.tolist()
    if keys.dtype == object and set(map(type, labels := keys.tolist())) == {str}:
        return labels  # text is plain once it is a key
    return list(map(plain_level, keys if keys.dtype.kind == "f" else own_keys(keys)))


class _Distinct:
    """Numbers one variable's distinct keys. `own` has the number of each that it was given."""

    def __init__(self, keys: Array) -> None:
        self._values: Any
        if keys.dtype.kind in "iuf":
            self._values, self.own = np.unique(keys, return_inverse=True)
        else:
            places: dict[Level, int] = {}
            self.own = np.array([places.setdefault(own, len(places)) for own in key_labels(keys)])
            self._values = list(places)

    def __len__(self) -> int:
        return len(self._values)

    @lazy
    def _by_label(self) -> Callable[[Level], int]:
        values = self._values
        return LevelFinder(values if isinstance(values, list) else key_labels(values))

    def find(self, keys: Array) -> Integers:
        """Return each key's number, or -1. Only a key that is not there exactly needs its label."""
        found, values = np.full(len(keys), -1), self._values
        if isinstance(values, np.ndarray) and keys.dtype.kind in "iuf":
            with np.errstate(all="ignore"):
                alike = keys.astype(values.dtype)
                is_whole = (alike == keys) & (keys % 1 == 0)
                is_whole &= abs(alike.astype(float)) < EXACT_UP_TO
            is_exact = is_whole | (keys.dtype == values.dtype)
            found = np.where(is_exact, _places_in(values, alike), -1)
            doubtful = np.flatnonzero((found < 0) & ~(is_whole & (values.dtype.kind != "f")))
        else:
            doubtful = np.arange(len(keys))
        if len(doubtful):
            found[doubtful] = list(map(self._by_label, key_labels(keys[doubtful])))
        return found


def _places_in(ascending: Array, values: Array) -> Integers:
    places = ascending.searchsorted(values).clip(max=len(ascending) - 1)
    return np.where(ascending[places] == values, places, -1)


class KeyFinder:
    """Finds groups among known ones, in a time that does not grow with those."""

    def __init__(self, keys: Sequence[Array]) -> None:
        self._variables = list(map(_Distinct, keys))
        self._pairs, numbers = [], self._variables[0].own
        for variable in self._variables[1:]:
            pairs, numbers = np.unique(numbers * len(variable) + variable.own, return_inverse=True)
            self._pairs.append(pairs)
        self._places = np.full(len(numbers) + 1, -1)
        self._places[numbers] = np.arange(len(numbers))

    def __call__(self, keys: Sequence[Array]) -> Integers:
        """Return the place of each of these groups, or -1."""
        if len(keys) != len(self._variables):
            return np.full(len(keys[0]), -1)
        numbers = self._variables[0].find(keys[0])
        for variable, pairs, own in zip(self._variables[1:], self._pairs, keys[1:], strict=True):
            found = variable.find(own)
            numbers = _places_in(pairs, np.where(found < 0, -1, numbers * len(variable) + found))
        return self._places[numbers]


def each_key(keys: Sequence[Array], read: Callable[[Array], list[Any]] = key_labels) -> list[Any]:
    """List the groups' keys, as tuples if there are several variables."""
    columns = list(map(read, keys))
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def key_index(keys: Sequence[Array], names: Sequence[str]) -> Any:
    import pandas as pd

    if len(keys) == 1:
        return pd.Index(keys[0], name=names[0] if names else "group")
    return pd.MultiIndex.from_arrays(keys, names=names or None)


def column_names(by: Any) -> tuple[str, ...]:
    """Return the names in `by`, if it could be one or several names rather than values."""
    if isinstance(by, str):
        return (by,)
    is_listed = isinstance(by, list | tuple) and len(by) and all(isinstance(v, str) for v in by)
    return tuple(by) if is_listed else ()


def names_in(by: object, frame: Frame | None) -> tuple[str, ...]:
    """Return the columns that `by` names. A list of text with an item for each row may be keys."""
    names = column_names(by)
    if isinstance(by, str) or frame is None:
        return names if isinstance(by, str) else ()
    are_columns = len(set(names)) == len(names) and all(name in frame for name in names)
    return names if are_columns or len(names) != frame.n_rows else ()


def read_groups(by: Any, n_rows: int, frame: Frame | None, label: str = "by") -> Groups:
    """Read a vector of keys or a column's name, a list of either kind, or a table of keys."""
    if n_rows > _MOST_ROWS:
        raise ValueError(f"by= takes at most {_MOST_ROWS:,} rows; fit the groups in parts.")
    if by is None:
        raise TypeError("by is missing; pass each row's key, or the name of a column of keys.")
    variables = variables_in(by, n_rows, frame)
    return reduce(crossed, (read_keys(each, label, n_rows, frame) for each in variables))


def variables_in(by: Any, n_rows: int, frame: Frame | None) -> Sequence[Any]:
    """Split an argument that may hold several variables into a name or a vector for each."""
    if isinstance(by, list | tuple) and not all(isinstance(each, str) for each in by):
        is_listed = all(isinstance(each, str) or np.shape(each) == (n_rows,) for each in by)
        return by if is_listed else [by]
    if is_frame(by):
        return [by[label] for label in labels_of(by)] or [by]
    return names_in(by, frame) or [by]


def crossed(first: Groups, second: Groups) -> Groups:
    """Return the combinations that occur, in order of the first keys and then of the second."""
    pairs = first.codes.astype(np.int64) * len(second) + second.codes
    both = _of_numbers(pairs, (first.codes >= 0) & (second.codes >= 0))
    places = np.divmod(both.keys[0], max(len(second), 1))
    sides = zip((first, second), places, strict=True)
    return replace(both, keys=tuple(keys[at] for own, at in sides for keys in own.keys))


def labels_of(table: Any) -> list[Any]:
    """Return the labels by which a table's columns are looked up."""
    if hasattr(type(table), "column_names"):
        return list(table.column_names)
    return list(getattr(table, "columns", table))


def read_keys(value: Any, label: str, n_rows: int, frame: Frame | None) -> Groups:
    """Read the argument `label`, a column's name or a vector, keeping its values' own type."""
    if isinstance(value, str) and frame is not None and value in frame.ids:
        return frame.ids[value]
    if is_on_device(value):
        value = on_host(device_view(value, label))
    column = argument_column(value, label, n_rows, frame)
    if column.kind == NUMBER:
        numbers = take(column.numbers(), 0, n_rows)
        if numbers.dtype.kind != "f":
            return _of_numbers(numbers, None)
        if column.float_type or not (has_rounded_labels(column) or (numbers % 1 > 0).any()):
            numbers = numbers.astype(column.float_type or float, copy=False)
            groups = _of_numbers(numbers, ~np.isnan(numbers))
            if not _has_near_twins(groups.keys[0]):
                return groups
    if column.kind not in (NUMBER, BOOLEAN, TEXT) and (values := column.originals()) is not None:
        with suppress(TypeError):  # objects that have no order are read as text
            return _of_originals(values, ~column.missing())
    return groups_of(read_factor(value, label, n_rows, frame), column)


def groups_of(factor: Factor, column: Column | None = None) -> Groups:
    """Return a factor's levels as keys, of the type of the `column` that it was read from."""
    kinds, dtype = set(map(type, factor.levels)), object
    if kinds <= {bool}:
        dtype = bool
    elif column is not None and column.kind == NUMBER and kinds <= {int, float}:
        dtype = object if has_rounded_labels(column) else column.float_type or float
    keys, has_gaps = np.array(factor.levels, dtype), (factor.codes < 0).any()
    if not has_gaps and (starts := _runs_in_order(factor.codes)) is not None:
        return Groups((keys,), starts)
    return Groups((keys,), None, factor.codes.astype(np.int32), bool(has_gaps))


def _has_near_twins(keys: Array) -> bool:
    """Say whether some of these sorted floats may agree to 15 digits."""
    with np.errstate(invalid="ignore", over="ignore"):
        return bool((np.diff(keys) < 2e-14 * abs(keys[1:])).any())


def _of_originals(values: Any, present: Array) -> Groups:
    if isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
        groups = _of_numbers(values.astype(np.int64), present)
        return replace(groups, keys=(groups.keys[0].view(values.dtype.newbyteorder("=")),))
    import pandas as pd

    codes, keys = pd.factorize(values, sort=True)
    groups = _of_numbers(codes, present)
    return replace(groups, keys=(np.asarray(keys)[groups.keys[0]],))


def _of_numbers(numbers: Array, present: Array | None) -> Groups:
    if present is not None and not present.all():
        groups, codes = _of_numbers(numbers[present], None), np.full(len(numbers), -1, np.int32)
        codes[present] = groups.codes
        return Groups(groups.keys, None, codes, has_gaps=True)
    if (starts := _runs_in_order(numbers)) is not None:
        return Groups((numbers[starts[:-1]],), starts)
    low, high = numbers.min().item(), numbers.max().item()
    if high - low <= 2 * len(numbers) and high < 2**63:
        wholes = np.ascontiguousarray(numbers, np.int64)
        if numbers.dtype.kind != "f" or (wholes == numbers).all():
            occurs, codes = np.zeros(int(high - low) + 1, np.int32), np.empty(len(wholes), np.int32)
            number_keys(wholes, int(low), occurs, codes)
            return Groups(((np.flatnonzero(occurs) + int(low)).astype(numbers.dtype),), None, codes)
    import pandas as pd  # its hashing is several times as quick as sorting

    native = numbers.astype(numbers.dtype.newbyteorder("="), copy=False)
    codes, keys = pd.factorize(native, sort=True)
    return Groups((keys,), None, codes.astype(np.int32))


def _runs_in_order(numbers: Array) -> Integers | None:
    """Return the bounds of the runs of equal numbers, if the numbers are sorted."""
    if not len(numbers):
        return np.zeros(1, np.int64)
    if not _never_falls(numbers[:: len(numbers) // 1000 + 1]):
        return None
    firsts = np.append(0, np.flatnonzero(numbers[1:] != numbers[:-1]) + 1)
    return np.append(firsts, len(numbers)) if _never_falls(numbers[firsts]) else None


def _never_falls(numbers: Array) -> bool:
    return bool((numbers[1:] >= numbers[:-1]).all())
