"""Factors: a small integer for each row, and the levels that those integers stand for."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import compress
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastreg.data.parts import Array, Mask

Level = str | bool | int | float

_RANGE_ROWS = 65_536


@dataclass(frozen=True, eq=False)
class Factor:
    """Row i has `levels[codes[i]]`, or is missing where the code is -1. Every level occurs."""

    codes: Array
    levels: tuple[Level, ...]
    declared: tuple[Level, ...] = ()  # with those that do not occur, if they were given an order


def row_ranges(n_rows: int) -> Iterator[tuple[int, int]]:
    """Split the rows into ranges whose temporaries stay in cache."""
    for start in range(0, n_rows, _RANGE_ROWS):
        yield start, min(start + _RANGE_ROWS, n_rows)


def plain_level(value: Any) -> Level | None:
    """Return a label as the same plain value whatever held it, or None if it is missing."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).strip() or None
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | Integral):
        return int(value)
    if is_missing(value):
        return None
    if isinstance(value, Real | Decimal):
        number = float(value)
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return str(value).removesuffix(" 00:00:00")  # a date, and that date at midnight


def is_missing(value: Any) -> bool:
    """Say whether a Python object is None, NaN, NaT or pandas' NA."""
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, float | np.floating | Decimal) and bool(value != value)


def occurring(codes: Array, n_levels: int, keep: Mask | None = None) -> Mask:
    """Mark the levels that occur in the rows of `keep`."""
    seen = np.zeros(n_levels + 1, bool)  # the last slot takes the code -1
    for start, stop in row_ranges(len(codes)):
        block = codes[start:stop]
        seen[block if keep is None else block[keep[start:stop]]] = True
        if seen[:-1].all():
            break
    return seen[:-1]


def make_factor(codes: Array, labels: Sequence[Any], *, declared: bool = False) -> Factor:
    """Tidy `labels` into levels, sorted unless their order is `declared`, and recode a copy."""
    plain = list(map(plain_level, labels))
    if len({isinstance(level, str) for level in plain if level is not None}) > 1:
        plain = [None if level is None else str(level) for level in plain]
    seen = set(compress(plain, occurring(codes, len(labels)).tolist()))
    order = tuple(level for level in dict.fromkeys(plain) if level is not None)
    levels = [level for level in order if level in seen]
    if not declared:
        levels.sort()
    place: dict[Level | None, int] = {level: code for code, level in enumerate(levels)}
    table = np.array([*(place.get(level, -1) for level in plain), -1], _code_type(len(levels)))
    return Factor(looked_up(table, codes), tuple(levels), order if declared else ())


def factor_of_integers(values: Array) -> Factor:
    """Like `make_factor`, with no Python for each level, since clusters may number millions."""
    low, high = int(values.min()), int(values.max())
    if high - low < len(values):  # they are codes already
        codes = np.empty(len(values), np.min_scalar_type(high - low))
        np.subtract(values, values.dtype.type(low), out=codes, dtype=np.int64, casting="unsafe")
        seen = occurring(codes, high - low + 1)
        levels, places = tuple(compress(range(low, high + 1), seen.tolist())), np.cumsum(seen) - 1
    else:
        distinct, codes = _distinct(values)
        order = np.argsort(distinct)
        levels, places = tuple(distinct[order].tolist()), np.argsort(order)
    return Factor(looked_up(places.astype(_code_type(len(levels))), codes), levels)


def _distinct(values: Array) -> tuple[Array, Array]:
    """Return the distinct numbers, and each row's place among them."""
    if (pandas := sys.modules.get("pandas")) is None or not hasattr(pandas, "factorize"):
        return np.unique(values, return_inverse=True)  # slower than hashing, but not than importing
    codes, distinct = pandas.factorize(values.astype(values.dtype.newbyteorder("="), copy=False))
    return distinct, codes


def _code_type(n_levels: int) -> np.dtype[Any]:
    return np.min_scalar_type(-n_levels - 1)


def looked_up(table: Array, codes: Array) -> Array:
    """Return `table[codes]`, for which NumPy would first widen all the codes."""
    result = np.empty(len(codes), table.dtype)
    for start, stop in row_ranges(len(codes)):
        result[start:stop] = table.take(codes[start:stop])
    return result
