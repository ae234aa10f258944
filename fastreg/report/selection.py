"""The tables of subset selection, validation and comparison, as documents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fastreg.data.parts import Mask
from fastreg.report.document import Table, number

_MOST_ROWS = 60
_MOST_STARRED_SIZES = 30


def number_table(
    corner: str, labels: Sequence[Any], columns: Mapping[str, Any], digits: int = 5
) -> list[str | Table]:
    rows = [
        [str(label), *(number(float(values[i]), digits) for values in columns.values())]
        for i, label in enumerate(labels[:_MOST_ROWS])
    ]
    return [Table([corner, *columns], rows), *_more(len(labels) - _MOST_ROWS, "rows")]


def asterisk_table(names: Sequence[str], sizes: Sequence[int], which: Mask) -> list[str | Table]:
    """Mark the sizes of model that have each predictor. Names run down, where there is room."""
    shown = which[:_MOST_STARRED_SIZES]
    used = [(name, column) for name, column in zip(names, shown.T, strict=True) if column.any()]
    rows = [[name, *("*" * bool(mark) for mark in column)] for name, column in used]
    header = ["size", *map(str, sizes[:_MOST_STARRED_SIZES])]
    return [Table(header, rows), *_more(len(sizes) - _MOST_STARRED_SIZES, "sizes")]


def _more(count: int, things: str) -> list[str]:
    return [f"... and {count:,} more {things}"] * (count > 0)
