"""From a fitting function's (formula, data) or (X, y) to a source."""

from __future__ import annotations

from typing import Any, NamedTuple

from fastreg.arguments import check_flag, check_missing
from fastreg.data.arrays import ArraySource
from fastreg.data.design import Functions, Source
from fastreg.data.device import is_on_device, unsupported
from fastreg.data.slips import looks_swapped, swapped
from fastreg.data.streams import StreamFrame, as_stream, refuse_streams
from fastreg.data.streams.sources import StreamArraySource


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
        from fastreg.data.formula import open_formula  # loads formulaic and pandas

        if stream is not None:
            table = StreamFrame(stream, marks_events=marks_events)
        return open_formula(X, table, functions=inputs.functions, missing=missing), missing
    if stream is not None:
        return StreamArraySource(stream, y, intercept, marks_events=marks_events), missing
    if y is None:
        raise TypeError("y is missing; pass a response for each row of X.")
    if looks_swapped(X, y):
        raise ValueError(swapped(y))
    return ArraySource(X, y, intercept), missing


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
