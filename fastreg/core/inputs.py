"""From a fitting function's (formula, data) or (X, y) to a source."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastreg.annotations import Functions, Missing
from fastreg.arguments import check_flag, check_missing
from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.design import Columns, Design, Source
from fastreg.data.device import is_on_device, unsupported
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame, as_table, is_frame, read_factor
from fastreg.data.input_errors import looks_swapped, swapped
from fastreg.data.keys import variables_in
from fastreg.data.parts import Floats, Values, take
from fastreg.data.rows import Rows
from fastreg.data.storage import NUMBER, Column, as_column
from fastreg.data.stream_sources import StreamArraySource
from fastreg.data.streams import StreamFrame, as_stream, refuse_streams
from fastreg.exceptions import warn
from fastreg.formula.chunked import StreamFormulaSource
from fastreg.formula.expressions import columns_in
from fastreg.formula.source import FormulaDesign, FormulaSource
from fastreg.formula.subset import SubsetDesign, SubsetSource


class Inputs(NamedTuple):
    """The arguments by which every fitting function is given its model and its data."""

    X: Any  # or a formula
    y: Any  # or the formula's data
    data: Any = None
    intercept: bool = True
    missing: Missing | None = None
    functions: Functions | None = None
    absorb: Any = None
    takes_parts: bool = False  # a formula may have absorbed effects and instruments
    all_levels: bool = False  # a formula's factors get a column for each level

    @classmethod
    def of(cls, X: Any, y: Any, data: Any = None, *more: Any, **options: Any) -> Inputs:
        if isinstance(X, str):
            return cls(X, as_table(y), as_table(data), *more, **options)
        return cls(as_table(X), y, data, *more, **options)

    @property
    def has_intercept(self) -> bool:
        """Whether (X, y) gets a constant column, which absorbed effects would replace."""
        return bool(self.intercept) and self.absorb is None

    @property
    def id_columns(self) -> tuple[str, ...]:
        """The columns of X that are absorbed."""
        if self.absorb is None or not is_frame(self.X):
            return ()
        frame = Frame(self.X)
        variables = variables_in(self.absorb, frame.n_rows, frame)
        return tuple(each for each in variables if isinstance(each, str))

    @property
    def table(self) -> Any:
        """Where the predictors are: the formula's data, or else X."""
        if not isinstance(self.X, str):
            return self.X
        return self.y if self.data is None else self.data


class Capabilities(NamedTuple):
    """What data a model takes besides that in main memory. `check` refuses the rest."""

    name: str  # the subject of a refusal, such as "A tree"
    streams: bool
    devices: bool

    def check(self, *arguments: object) -> None:
        """Raise, before anything is read, if one of these is data that the model cannot take."""
        if not self.streams:
            refuse_streams(self.name, *arguments)
        if not self.devices and any(map(is_on_device, arguments)):
            raise unsupported(self.name)


def settle_options(inputs: Inputs) -> Missing:
    """Refuse options that do not go together, and return what happens to missing values."""
    X, y, data, intercept, missing, functions, absorb, *_ = inputs
    if missing is not None:
        check_missing(missing)
    check_flag("intercept", intercept)
    if data is not None and (y is not None or not isinstance(X, str)):
        raise TypeError("data= goes with a formula alone, as in lm('y ~ x', data=frame).")
    if isinstance(X, str):
        if not intercept:
            raise ValueError("intercept=False is for (X, y); in a formula, write '0 +' or '- 1'.")
        if absorb is not None:
            raise ValueError("absorb= is for (X, y); in a formula, write y ~ x | worker + firm.")
        return missing or "drop"
    if functions is not None:
        raise ValueError("functions= is for a formula; with (X, y), transform X yourself.")
    return missing or "raise"


def open_source(inputs: Inputs, *, most_labels: int = 0) -> tuple[Source, Missing]:
    """Read (formula, data) or (X, y), and settle what happens to missing values.

    A stream's response may have up to `most_labels` labels.
    """
    stream = as_stream(table := inputs.table)
    missing = settle_options(inputs)
    X, y, intercept = inputs.X, inputs.y, inputs.has_intercept
    if isinstance(X, str):
        options: Any = {"functions": inputs.functions, "missing": missing}
        options["takes_parts"] = inputs.takes_parts
        source: FormulaSource | StreamFormulaSource
        if stream is None:
            source = FormulaSource(X, table, **options)
        else:
            source = StreamFormulaSource(X, StreamFrame(stream, most_labels=most_labels), **options)
        if inputs.all_levels:
            source.formula = replace(source.formula, all_levels=True)
        return source, missing
    if stream is not None:
        if inputs.absorb is not None:
            raise TypeError("On a stream, absorb a factor with a formula, as in y ~ x | worker.")
        return StreamArraySource(stream, y, intercept, most_labels=most_labels), missing
    if y is None:
        raise TypeError("y is missing; pass a response for each row of X.")
    if looks_swapped(X, y):
        raise ValueError(swapped(y))
    return ArraySource(X, y, intercept, exclude=inputs.id_columns), missing


def reopen_source(design: Design, data: Any, y: Any = None, most_labels: int = 2) -> Source:
    """Meet what is said to be a design's training data, which may be a stream."""
    stream = data.stream if isinstance(data, StreamFrame) else as_stream(data)
    if stream is None:
        return design.read(as_table(data), y, training=True)
    if isinstance(design, SubsetDesign):
        return SubsetSource(reopen_source(design.base, data, y, most_labels), design, screens=True)
    if isinstance(design, ArrayDesign):
        return StreamArraySource(stream, y, design.intercept, design, most_labels=most_labels)
    assert isinstance(design, FormulaDesign)
    if design.array_design is not None:
        stream.refuse("A formula that was applied to (X, y)")
    if y is not None:
        raise TypeError(f"This fit reads {design.response} from the data; pass only the data.")
    frame = data if isinstance(data, StreamFrame) else StreamFrame(stream)
    return StreamFormulaSource(
        design.formula, frame, functions=design.functions, missing=design.missing, design=design
    )


def response_width(source: Source) -> int:
    """Count the columns of a formula's left side. Any other response is one column."""
    return getattr(source, "response_width", 1)


def require_one_response(what: str, source: Source) -> None:
    if response_width(source) > 1:
        raise ValueError(
            f"{what} takes one response, but the formula's left side has several columns."
        )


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


def open_numbered(inputs: Inputs, numbers: Floats) -> tuple[Source, Missing]:
    """Like `open_source`, with `numbers` in place of y's labels but under y's name."""
    X, y = inputs.X, inputs.y
    if isinstance(y, str):  # the other columns are the predictors
        missing = settle_options(inputs)
        names = tuple(name for name in Frame(X).names if name not in (y, *inputs.id_columns))
        design = ArrayDesign(names, inputs.has_intercept, named=True, response=y)
        return ArraySource(X, numbers, design.intercept, design), missing
    source: Any
    source, missing = open_source(inputs._replace(y=numbers))
    if isinstance(name := getattr(y, "name", None), str) and name:
        source.design = replace(source.design, response=name)
    return source, missing


_LEAST_SUMMED = 5  # values that are not zero; fewer can add up to another by chance


_NEIGHBOURS = 32


_ROUNDING = 1e-4  # of a total, which may have been taken before the values were rounded


def warn_of_trimmings(frame: Any, design: Design, rows: Rows | Columns) -> None:
    formula = getattr(design, "formula", None)
    terms = design.terms if formula is None else [own.label for own in formula.variables]
    if "Unnamed: 0" in terms or "" in terms:  # as pandas and polars read a blank
        warn(
            "A column with no name is among the predictors. If it is the row numbers that were "
            "saved with the file, drop it, or read it as the index."
        )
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
