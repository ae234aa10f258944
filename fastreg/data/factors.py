"""Factors: a small integer for each row, and the levels that those integers stand for."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastreg.data.levels import Level, in_order, plain_level
from fastreg.data.parts import Array, FloatType, Mask
from fastreg.kernels.rows.tallies import MOST_OBJECTS, TABLE_SIZE, number_objects

_RANGE_ROWS = 65_536
_MANY_LABELS = 100


@dataclass(frozen=True, eq=False)
class Factor:
    """Row i has `levels[codes[i]]`, or is missing where the code is -1. Every level occurs."""

    codes: Array
    levels: tuple[Level, ...]
    declared: tuple[Level, ...] = ()  # with those that do not occur, if they were given an order
    ordered: bool = False  # that order is one of size


def row_ranges(n_rows: int) -> Iterator[tuple[int, int]]:
    """Split the rows into ranges whose temporaries stay in cache."""
    for start in range(0, n_rows, _RANGE_ROWS):
        yield start, min(start + _RANGE_ROWS, n_rows)


def occurring(codes: Array, n_levels: int, keep: Mask | None = None) -> Mask:
    """Mark the levels that occur in the rows of `keep`."""
    seen = np.zeros(n_levels + 1, bool)  # the last slot takes the code -1
    for start, stop in row_ranges(len(codes)):
        block = codes[start:stop]
        seen[block if keep is None else block[keep[start:stop]]] = True
        if seen[:-1].all():
            break
    return seen[:-1]


def make_factor(
    codes: Array, labels: Iterable[Any], *, declared: bool = False, ordered: bool = False
) -> Factor:
    """Tidy `labels` into levels, sorted unless their order is `declared`, and recode a copy."""
    labels = list(labels)
    if len(labels) > _MANY_LABELS and _are_plain(labels):  # then each needs no Python of its own
        used = np.flatnonzero(occurring(codes, len(labels))).tolist()
        used = used if declared else sorted(used, key=labels.__getitem__)
        table = np.full(len(labels) + 1, -1, _code_type(len(used)))
        table[used], kept = np.arange(len(used)), map(labels.__getitem__, used)
        return Factor(
            looked_up(table, codes), tuple(kept), tuple(labels) if declared else (), ordered
        )
    plain = list(map(plain_level, labels))
    if len({isinstance(level, str) for level in plain if level is not None}) > 1:
        spelling: dict[Level, str] = {}  # True is 1 here too
        plain = [each if each is None else spelling.setdefault(each, str(each)) for each in plain]
    seen = set(compress(plain, occurring(codes, len(plain)).tolist()))
    order = tuple(level for level in dict.fromkeys(plain) if level is not None)
    levels = [level for level in order if level in seen]
    if not declared:
        levels = in_order(levels)
    place: dict[Level | None, int] = {level: code for code, level in enumerate(levels)}
    table = np.array([*(place.get(level, -1) for level in plain), -1], _code_type(len(levels)))
    recoded = codes.astype(table.dtype) if levels == plain else looked_up(table, codes)
    return Factor(recoded, tuple(levels), order if declared else (), ordered)


def _are_plain(labels: list[Any]) -> bool:
    """Say whether these are distinct whole numbers, or text that needs no tidying."""
    if (kinds := set(map(type, labels))) == {str}:
        is_tidy = all(labels) and "".join(labels).isascii() and [*map(str.strip, labels)] == labels
        return is_tidy and len(set(labels)) == len(labels)
    return kinds == {int} and len(set(labels)) == len(labels)


def labels_as_stored(labels: list[Any], float_type: FloatType) -> list[Any]:
    """Give floats back the width that listing them took away, since a float32 is another label."""
    if float_type in (None, np.float64):
        return labels
    return [each if each is None else float_type(each) for each in labels]


def factor_of_integers(values: Array) -> Factor:
    """Like `make_factor`, with no Python for each level, since clusters may number millions."""
    low, high = int(values.min()), int(values.max())
    if high - low < 4 * len(values):  # they are codes already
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


_FEWEST_ROWS = 20_000  # fewer would not pay for loading the kernel


def factor_of_objects(objects: Array) -> Factor:
    """Read each distinct object once. Telling them apart by address is far quicker."""
    if len(objects) < _FEWEST_ROWS:
        return _by_value(objects)
    interface = {**objects.__array_interface__, "typestr": np.dtype(np.int64).str, "descr": None}
    addresses = np.asarray(SimpleNamespace(__array_interface__=interface))
    known, firsts = np.empty((2, MOST_OBJECTS), np.int64)
    numbers = np.empty(len(objects), np.int16)
    count = number_objects(addresses, np.full(TABLE_SIZE, -1, np.int16), known, firsts, numbers)
    if count < 0:
        return _by_value(objects)
    distinct = _by_value(objects[firsts[:count]])
    return Factor(looked_up(distinct.codes, numbers), distinct.levels)


def _by_value(objects: Array) -> Factor:
    import pandas as pd

    codes, labels = pd.factorize(objects)
    return make_factor(codes, labels.tolist())
