"""The coefficients of many fits: the first and last few, or their spread."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fastreg.data.parts import Array, Floats
from fastreg.report.document import Table, number

_AT_EACH_END, _MOST_COLUMNS = 5, 8


def fits_table(
    names: Sequence[str], coef: Floats, labels: Callable[[Sequence[int]], list[str]]
) -> list[str | Table]:
    count = len(coef)
    places = sorted({*range(count)[:_AT_EACH_END], *range(count)[-_AT_EACH_END:]})
    rows = [
        [label, *(number(value, 5) for value in coef[place, :_MOST_COLUMNS].tolist())]
        for label, place in zip(labels(places), places, strict=True)
    ]
    if count > len(places):
        rows.insert(_AT_EACH_END, ["..."] * len(rows[0]))
    n_more = len(names) - _MOST_COLUMNS
    more = [f"... and {n_more:,} more columns"] * (n_more > 0)
    return [Table(["", *names[:_MOST_COLUMNS]], rows), *more]


def spread_table(names: Sequence[str], columns: Sequence[Array]) -> Table:
    rows = []
    for name, column in zip(names, columns, strict=True):
        known = column[~np.isnan(column)]
        quartiles = np.quantile(known, [0, 0.25, 0.5, 0.75, 1]) if len(known) else [np.nan] * 5
        rows.append([name, *map(number, quartiles), f"{len(column) - len(known):,}"])
    return Table(["", "Min", "1Q", "Median", "3Q", "Max", "NA"], rows)
