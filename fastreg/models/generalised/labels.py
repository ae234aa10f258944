"""Opening a GLM's data, where a binomial response may be two labels, or two columns of counts."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.data.design import Design, Source
from fastreg.data.device import device_view, is_on_device, on_host
from fastreg.data.events import EventFrame, Events
from fastreg.data.frames import is_frame, read_numbers
from fastreg.data.parts import Values
from fastreg.data.slips import looks_swapped, swapped
from fastreg.data.storage import CATEGORY, TEXT, is_instance
from fastreg.data.streams import StreamFrame, as_stream
from fastreg.data.streams.sources import StreamSource
from fastreg.data.subset import base_source
from fastreg.exceptions import warn
from fastreg.models.fit import Fit
from fastreg.models.generalised.family import Family
from fastreg.models.generalised.outcome import OutcomeData
from fastreg.models.labels import open_numbered, response_column, response_factor
from fastreg.models.opening import Inputs, open_source
from fastreg.models.training import Data


def event_in(data: Data, events: Events | None = None) -> str:
    """Return the label of the event, if the response has labels. `events` are those of a y."""
    source: Any = base_source(data.source)
    if isinstance(source, StreamSource):
        return source.event
    if isinstance(source.frame, EventFrame):
        events = source.frame.events.get(source.formula.response.label)
    return "" if events is None else events.settle(lambda: data.source.bind(data.screen())[1].keep)


def _two_columns(y: Any) -> tuple[Any, Any] | None:
    if is_instance(y, "pandas", "DataFrame"):
        return (y.iloc[:, 0], y.iloc[:, 1]) if y.shape[1] == 2 else None
    if getattr(y, "ndim", 0) == 2 or is_frame(y):
        array = np.asanyarray(y)
    elif isinstance(y, list | tuple) and {np.shape(row) for row in y[:1]} == {(2,)}:
        array = np.array(y)
    else:
        return None
    return (array[:, 0], array[:, 1]) if array.ndim == 2 and array.shape[1] == 2 else None


def _has_fractions(columns: tuple[Any, Any]) -> bool:
    arrays = map(np.asarray, columns)
    return any(a.dtype.kind == "f" and (np.floor(a) < a).any() for a in arrays)


def _split_response(X: Any, y: Any) -> tuple[Any, Any, Events | None]:
    """Return y as numbers, the failures if it has two columns, and its events if it has labels."""
    if y is None:
        return None, None, None
    if is_on_device(y):
        if y.ndim != 2 or y.shape[1] != 2:
            return y, None, None
        y = on_host(device_view(y, "y"))
    if columns := _two_columns(y):
        if looks_swapped(X, y) and _has_fractions(columns):
            warn(f"{swapped(y)} As it is, y is read as counts of successes and failures.")
        return *columns, None
    column = response_column(X, y)
    if column is None or column.kind not in (TEXT, CATEGORY):
        return y, None, None
    events = Events(response_factor(X, y, column), "y")
    return events.numbers, None, events


def _open_binomial(inputs: Inputs) -> tuple[Source, str, Values | None, Events | None]:
    """Like `open_source`, and also return what `_split_response` finds besides the numbers."""
    if isinstance(inputs.X, str):
        y, data = (None if each is None else EventFrame(each) for each in (inputs.y, inputs.data))
        return *open_source(inputs._replace(y=y, data=data)), None, None
    numbers, failures, events = _split_response(inputs.X, inputs.y)
    if events:
        source, missing = open_numbered(inputs, numbers)
    else:
        source, missing = open_source(inputs._replace(y=numbers))
    return source, missing, _read_failures(failures, source), events


def _read_failures(failures: Any, source: Source) -> Values | None:
    return None if failures is None else read_numbers(failures, "y", source.n_rows, source.frame)


def open_outcome(
    family: Family, inputs: Inputs, weights: Any, offset: Any, threads: int | None
) -> tuple[OutcomeData, str]:
    """Open the data, and also return any label of the event."""
    failures = events = None
    if (stream := as_stream(inputs.table)) is not None:
        stream.require_rereading("A GLM")
        source, missing = open_source(inputs, streams=True, marks_events=family.is_binomial)
    elif family.is_binomial:
        source, missing, failures, events = _open_binomial(inputs)
    else:
        source, missing = open_source(inputs)
    data = OutcomeData(Data(source, weights, offset, missing, threads), family, failures)
    return data, event_in(data, events)


def with_labels(family: Family, design: Design, data: Any) -> Any:
    """Let a formula read its response from other data as it did in the fit."""
    is_formula = hasattr(design, "formula") and getattr(design, "array_design", None) is None
    if not (family.is_binomial and is_formula):
        return data
    stream = as_stream(data)
    return EventFrame(data) if stream is None else StreamFrame(stream, marks_events=True)


def reopen_outcome(
    fit: Fit, family: Family, data: Any, y: Any, weights: Any, offset: Any
) -> OutcomeData:
    """Open what is said to be a fit's training data."""
    failures = events = None
    if y is None:
        data = with_labels(family, fit._design, data)
    elif family.is_binomial and as_stream(data) is None:
        y, failures, events = _split_response(data, y)
    given = fit._training_data(data, y, weights, offset)
    event_in(given, events)
    return OutcomeData(given, family, _read_failures(failures, given.source))
