"""Warn of a spreadsheet's row of totals, or its column of row numbers, among a fit's data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastreg.data.design import Columns, Design
from fastreg.data.parts import Values, take
from fastreg.data.rows import Rows
from fastreg.data.storage import NUMBER
from fastreg.exceptions import warn

_LEAST_SUMMED = 5  # values that are not zero; fewer can add up to another by chance
_NEIGHBOURS = 32
_ROUNDING = 1e-4  # of a total, which may have been taken before the values were rounded


def warn_of_trimmings(frame: Any, design: Design, rows: Rows | Columns) -> None:
    terms = design.terms
    if "Unnamed: 0" in terms or "" in terms:  # as pandas and polars read a blank
        warn(
            "A column with no name is among the predictors. If it is the row numbers that were "
            "saved with the file, drop it, or read it as the index."
        )
    formula = getattr(design, "formula", None)
    if formula is None:
        if rows.response is not None:
            _warn_of_total(design.response, rows.response, rows)
        return
    from fastreg.data.formula.expressions import columns_in

    for name in columns_in(formula.response.node):
        if frame.column(name).kind == NUMBER:
            _warn_of_total(name, frame.numbers(name), rows)


def _warn_of_total(name: str, values: Values, rows: Rows | Columns) -> None:
    """Warn if the last row that is used holds the sum of the values above it."""
    keep, last = rows.keep, rows.n_rows - 1
    if keep is not None and not keep[last]:
        last -= int(keep[::-1].argmax())
    *near, total = take(values, max(last - _NEIGHBOURS, 0), last + 1).tolist()
    if not abs(total) > 2 * max(map(abs, filter(math.isfinite, near)), default=math.inf):
        return  # as for nearly all data, which is then not read
    above = take(values, 0, last)
    with np.errstate(over="ignore", invalid="ignore"):
        miss = abs(float(np.nansum(above, dtype=float)) - total)
    if miss <= _ROUNDING * abs(total) and np.count_nonzero(above) >= _LEAST_SUMMED:
        warn(
            f"In row {last} (counting from 0), the last that is used, {name} is {total:g}: the sum "
            "of the rows above it. If that is a row of totals, drop it and fit again."
        )
