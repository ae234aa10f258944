"""Name the cause when arguments are out of order, or a file was read with the wrong options."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from fastreg.data.design import Columns, Design
from fastreg.data.parts import Values, take
from fastreg.data.rows import Rows
from fastreg.data.storage import NUMBER
from fastreg.exceptions import warn
from fastreg.formula.expressions import columns_in

_SEPARATORS = ";\t|,"
_UNNAMED = re.compile(r"Unnamed: \d+|_duplicated_\d+|")  # what pandas and polars call a blank


def explain_absence(name: str, names: Sequence[str]) -> str:
    """Say why a table with these columns may lack `name`."""
    for separator in _SEPARATORS if len(names) == 1 else "":
        parts = [part.strip(" \"'") for part in names[0].split(separator)]
        if len(parts) > 1 and name in parts:
            return (
                f"Its only column is {names[0][:60]!r}; "
                f"read the file with {separator!r} as the separator."
            )
    if 2 * sum(map(bool, map(_UNNAMED.fullmatch, names))) > len(names):
        return (
            "Most of its columns have no name. If the file has title rows above its header, "
            "skip them when reading it."
        )
    by_spelling = {known.strip().casefold(): known for known in names}
    if close := get_close_matches(name.casefold(), by_spelling, 1, 0.7):
        known = by_spelling[close[0]]
        padding = " Its name has spaces around it; strip them." if known != known.strip() else ""
        return f"Did you mean {known!r}?{padding}"
    more = ", ..." if len(names) > 10 else ""
    return f"Its columns are: {', '.join(map(repr, names[:10])) or 'none'}{more}."


def looks_swapped(X: Any, y: Any) -> bool:
    """Say whether X is a vector and y a table, as when they are in statsmodels' order."""
    shape: Any = getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1 and len(getattr(X, "shape", ())) == 1


def swapped(y: Any) -> str:
    return f"X is one vector and y has {y.shape[1]} columns. The predictors come first, as (X, y)."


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
