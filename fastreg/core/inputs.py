"""From a fitting function's (formula, data) or (X, y) to a source."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from fastreg.arguments import check_flag, check_missing
from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.design import Design, Functions, Source
from fastreg.data.device import is_on_device, unsupported
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame, is_frame, read_factor
from fastreg.data.input_errors import looks_swapped, swapped
from fastreg.data.parts import Floats
from fastreg.data.storage import Column, as_column
from fastreg.data.streams import StreamFrame, as_stream, refuse_streams
from fastreg.data.streams.sources import StreamArraySource
from fastreg.formula.chunked import StreamFormulaSource
from fastreg.formula.source import FormulaDesign, FormulaSource
from fastreg.formula.subset import SubsetDesign, SubsetSource


class Inputs(NamedTuple):
    """The arguments by which every fitting function is given its model and its data."""

    X: Any  # or a formula
    y: Any  # or the formula's data
    data: Any = None
    intercept: bool = True
    missing: str | None = None
    functions: Functions | None = None

    @property
    def table(self) -> Any:
        """Where the predictors are: the formula's data, or else X."""
        if not isinstance(self.X, str):
            return self.X
        return self.y if self.data is None else self.data


def settle_options(inputs: Inputs) -> str:
    """Refuse options that do not go together, and return what happens to missing values."""
    X, y, data, intercept, missing, functions = inputs
    if missing is not None:
        check_missing(missing)
    check_flag("intercept", intercept)
    if data is not None and (y is not None or not isinstance(X, str)):
        raise TypeError("data= goes with a formula alone, as in lm('y ~ x', data=frame).")
    if isinstance(X, str):
        if not intercept:
            raise ValueError("intercept=False is for (X, y); in a formula, write '0 +' or '- 1'.")
        return missing or "drop"
    if functions is not None:
        raise ValueError("functions= is for a formula; with (X, y), transform X yourself.")
    return missing or "raise"


def open_source(
    inputs: Inputs, *, streams: bool = False, marks_events: bool = False
) -> tuple[Source, str]:
    """Read (formula, data) or (X, y), and settle what happens to missing values.

    A stream is refused unless the model takes `streams`. If it `marks_events`, a stream's response
    may be two labels.
    """
    if (stream := as_stream(table := inputs.table)) is not None and not streams:
        stream.refuse("This fit")
    missing = settle_options(inputs)
    X, y, intercept = inputs.X, inputs.y, bool(inputs.intercept)
    if isinstance(X, str):
        options: Any = {"functions": inputs.functions, "missing": missing}
        if stream is None:
            return FormulaSource(X, table, **options), missing
        frame = StreamFrame(stream, marks_events=marks_events)
        return StreamFormulaSource(X, frame, **options), missing
    if stream is not None:
        return StreamArraySource(stream, y, intercept, marks_events=marks_events), missing
    if y is None:
        raise TypeError("y is missing; pass a response for each row of X.")
    if looks_swapped(X, y):
        raise ValueError(swapped(y))
    return ArraySource(X, y, intercept), missing


def reopen_source(design: Design, data: Any, y: Any = None) -> Source:
    """Meet what is said to be a design's training data, which may be a stream."""
    stream = data.stream if isinstance(data, StreamFrame) else as_stream(data)
    if stream is None:
        return design.read(data, y, training=True)
    if isinstance(design, SubsetDesign):
        return SubsetSource(reopen_source(design.base, data, y), design, screens=True)
    if isinstance(design, ArrayDesign):
        return StreamArraySource(stream, y, design.intercept, design, marks_events=True)
    assert isinstance(design, FormulaDesign)
    if design.array_design is not None:
        stream.refuse("A formula that was applied to (X, y)")
    if y is not None:
        raise TypeError(f"This fit reads {design.response} from the data; pass only the data.")
    frame = data if isinstance(data, StreamFrame) else StreamFrame(stream)
    return StreamFormulaSource(
        design.formula, frame, functions=design.functions, missing=design.missing, design=design
    )


def require_memory(what: str, *arguments: Any) -> None:
    """Refuse streams, and arrays on a GPU."""
    refuse_streams(what, *arguments)
    if any(map(is_on_device, arguments)):
        raise unsupported(what)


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
