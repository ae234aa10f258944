"""From a fitting function's (formula, data) or (X, y) to a source."""

from __future__ import annotations

from typing import Any

from fastreg.arguments import check_flag
from fastreg.data.arrays import ArraySource
from fastreg.data.design import Functions, Source, check_missing
from fastreg.data.device import is_on_device, unsupported
from fastreg.data.slips import looks_swapped, swapped
from fastreg.data.streams import Stream, StreamFrame, as_stream, refuse_streams
from fastreg.data.streams.sources import StreamArraySource


def stream_in(first: Any, second: Any, data: Any) -> Stream | None:
    """Return the rows of (formula, data) or (X, y) as a stream, if they are one. None is read."""
    return as_stream((second if data is None else data) if isinstance(first, str) else first)


def settle_options(
    first: Any,
    second: Any,
    data: Any,
    intercept: bool,
    missing: str | None,
    functions: Functions | None,
) -> str:
    """Refuse options that do not go together, and return what happens to missing values."""
    if missing is not None:
        check_missing(missing)
    check_flag("intercept", intercept)
    if data is not None and (second is not None or not isinstance(first, str)):
        raise TypeError("data= goes with a formula alone, as in lm('y ~ x', data=frame).")
    if isinstance(first, str):
        if not intercept:
            raise ValueError("intercept=False is for (X, y); in a formula, write '0 +' or '- 1'.")
        return missing or "drop"
    if functions is not None:
        raise ValueError("functions= is for a formula; with (X, y), transform X yourself.")
    return missing or "raise"


def open_source(
    first: Any,
    second: Any,
    data: Any,
    intercept: bool,
    missing: str | None,
    functions: Functions | None,
    *,
    streams: bool = False,
    marks_events: bool = False,
) -> tuple[Source, str]:
    """Read (formula, data) or (X, y), and settle what happens to missing values.

    A stream is refused unless the model takes `streams`. If it `marks_events`, a stream's response
    may be two labels.
    """
    if (stream := stream_in(first, second, data)) is not None and not streams:
        stream.refuse("This fit")
    missing = settle_options(first, second, data, intercept, missing, functions)
    if isinstance(first, str):
        from fastreg.data.formula import open_formula  # loads formulaic and pandas

        table = second if data is None else data
        if stream is not None:
            table = StreamFrame(stream, marks_events=marks_events)
        return open_formula(first, table, functions=functions, missing=missing), missing
    if stream is not None:
        source = StreamArraySource(stream, second, bool(intercept), marks_events=marks_events)
        return source, missing
    if second is None:
        raise TypeError("y is missing; pass a response for each row of X.")
    if looks_swapped(first, second):
        raise ValueError(swapped(second))
    return ArraySource(first, second, bool(intercept)), missing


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
