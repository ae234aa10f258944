"""Opening (X, y) where y may hold labels, which the model turns into numbers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.design import Source
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame, is_frame, read_factor
from fastreg.data.parts import Floats
from fastreg.data.storage import Column, as_column
from fastreg.models.opening import Inputs, open_source, settle_options


def response_column(X: Any, y: Any) -> Column | None:
    """Return y as it is stored, or None if it is no column: reading its numbers will say why."""
    if isinstance(y, str):
        return frame.column(y) if is_frame(X) and y in (frame := Frame(X)) else None
    if is_frame(y):
        table = Frame(y)
        return table.column(table.names[0]) if len(table.names) == 1 else None
    return as_column(y, "y")


def response_factor(X: Any, y: Any, column: Column) -> Factor:
    """Return y's labels, lined up with the rows of X."""
    frame = Frame(X) if is_frame(X) else None
    return read_factor(y, "y", len(column) if frame is None else frame.n_rows, frame)


def open_numbered(inputs: Inputs, numbers: Floats) -> tuple[Source, str]:
    """Like `open_source`, with `numbers` in place of y's labels but under y's name."""
    X, y = inputs.X, inputs.y
    if isinstance(y, str):  # the other columns are the predictors
        missing = settle_options(inputs)
        names = tuple(name for name in Frame(X).names if name != y)
        design = ArrayDesign(names, bool(inputs.intercept), named=True, response=y)
        return ArraySource(X, numbers, design.intercept, design), missing
    source: Any
    source, missing = open_source(inputs._replace(y=numbers))
    if isinstance(name := getattr(y, "name", None), str) and name:
        source.design = replace(source.design, response=name)
    return source, missing
