"""A GLM's rows: the response itself beside the predictors, and the offset apart."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastreg.annotations import Missing
from fastreg.core.family import LinkedFamily, Outcomes
from fastreg.core.inputs import (
    Inputs,
    open_numbered,
    open_source,
    response_column,
    response_factor,
    response_width,
)
from fastreg.core.training import Data, Preparation
from fastreg.data.design import Columns, Design, Source
from fastreg.data.device import device_view, is_on_device, on_callers_stream, on_host
from fastreg.data.events import EventFrame, Events
from fastreg.data.factors import row_ranges
from fastreg.data.frames import is_frame, read_numbers
from fastreg.data.input_errors import looks_swapped, swapped
from fastreg.data.parts import Computed, Floats, Mask, Values, take
from fastreg.data.rows import Rows
from fastreg.data.storage import CATEGORY, TEXT, is_instance
from fastreg.data.stream_sources import StreamSource
from fastreg.data.streams import StreamFrame, as_stream
from fastreg.exceptions import NO_WEIGHT, warn
from fastreg.formula.subset import base_source
from fastreg.generalised.irls_passes import describe_response, merge_outcomes
from fastreg.passes.driver import over_chunks
from fastreg.passes.screen import NotFiniteError


def glm_rows(columns: Columns, n_columns: int, weights: Values | None, threads: int) -> Rows:
    """Return rows whose last column is the response itself, with the offset kept apart."""
    rows = Rows(columns._replace(offset=None), n_columns, weights, threads)
    if (offset := columns.offset) is not None:
        rows.offset = on_host(offset) if rows.device is None else rows.place(offset)  # type: ignore[arg-type]
    return rows


def without_predictors(rows: Rows) -> Rows:
    columns = Columns(rows.n_rows, [], rows.response, rows.offset, rows.keep, rows.codes)
    return glm_rows(columns, 1, rows.weights, rows.threads)


def _stored(values: Values, n_rows: int) -> Floats:
    """Compute a column once, rather than in every iteration."""
    if is_on_device(first := take(values, 0, 1)):
        with on_callers_stream(first.device):
            return take(values, 0, n_rows).astype(float)
    result = np.empty(n_rows)
    for start, stop in row_ranges(n_rows):
        result[start:stop] = take(values, start, stop)
    return result


class OutcomeData(Data):
    """Binds a GLM's rows. Counts of successes become shares, and their trials join the weights."""

    def __init__(self, data: Data, family: LinkedFamily, failures: Values | None = None) -> None:
        """`failures` is the second column of an (X, y) response. A formula has its own."""
        self.__dict__.update(data.__dict__)
        self.family, self.failures = family, failures
        self.trials: Floats | None = None
        width = response_width(self.source) + (failures is not None)
        if width > 1 + family.is_classifier:
            raise ValueError(
                f"The response has {width} columns. A GLM takes one, or for the binomial family "
                "two: successes and failures."
            )
        self.has_counts = width == 2
        if failures is not None:
            self._vectors = {**self._vectors, "The second column of y": failures}

    def with_source(self, source: Source) -> OutcomeData:
        """Return the data for other terms, with the same response."""
        data = OutcomeData(self, self.family, self.failures)
        data.source, data.preparation = source, Preparation()
        vars(data).pop("ids", None)
        return data

    def _chunk_kind(self) -> Callable[[Data], Data]:
        return partial(OutcomeData, family=self.family)

    def _bind_in_memory(self, keep: Mask | None) -> tuple[Design, Rows]:
        design, columns = self._columns(keep)
        response, weights, offset = self._copy_vectors(columns)
        copied = columns._replace(response=response, offset=offset)
        rows = glm_rows(copied, 1 + sum(design.term_widths), weights, self._threads)
        rows.read_again = partial(self._copy_vectors, columns)
        return design, rows

    def _copy_vectors(self, columns: Columns) -> tuple[Values, Values | None, Values | None]:
        """Return the response, weights and offset, computing once any that must be computed."""
        n_rows, response, weights = columns.n_rows, columns.response, self._vectors.get("weights")
        assert response is not None
        offset = self._whole_offset(columns)
        if self.has_counts:
            response, trials = self._shares(response, n_rows)
            weights = trials if weights is None else on_host(take(weights, 0, n_rows)) * trials
        elif isinstance(response, Computed):
            response = _stored(response, n_rows)
        return response, weights, None if offset is None else _stored(offset, n_rows)

    def _shares(self, response: Values, n_rows: int) -> tuple[Floats, Floats]:
        """Return each row's share of successes, -1 if a count is negative, and its trials."""
        shares, trials = np.zeros((2, n_rows))
        for start, stop in row_ranges(n_rows):
            counts = np.asarray(take(response, start, stop), float)
            if self.failures is not None:
                counts = np.column_stack([counts, take(self.failures, start, stop)])
            total = trials[start:stop] = abs(counts).sum(axis=1)
            with np.errstate(invalid="ignore"):
                np.divide(counts[:, 0], total, out=shares[start:stop], where=total != 0)
            shares[start:stop][(counts < 0).any(axis=1)] = -1.0
        if self.trials is None:  # a later reading is only compared with the first
            self.trials = trials
        return shares, trials

    def describe(self, design: Design, rows: Rows, family: LinkedFamily) -> Outcomes:
        """Summarise the response, and refuse one that the family does not allow."""
        name = design.response
        if rows.stream is None:
            outcomes = self._describe(name, rows, family)
        else:
            outcomes = over_chunks(
                rows,
                lambda chunk: chunk.data._describe(name, chunk, family),
                lambda *parts: merge_outcomes(family, list(parts)),
            )
        if not outcomes.nobs:
            raise ValueError(NO_WEIGHT)
        return outcomes

    def _describe(self, name: str, rows: Rows, family: LinkedFamily) -> Outcomes:
        outcomes = describe_response(rows, family, self.trials)
        if outcomes.nobs and (family.forbids(outcomes.lowest) or family.forbids(outcomes.highest)):
            assert rows.response is not None
            y = on_host(take(rows.response, 0, rows.n_rows))
            wrong = family.forbids(y)
            for used in rows.keep, self.screen():
                wrong &= True if used is None else used
            if rows.weights is not None:
                wrong &= on_host(take(rows.weights, 0, rows.n_rows)) > 0
            if not wrong.any():  # those rows are incomplete, and will be dropped
                raise NotFiniteError
            row = int(wrong.argmax())
            found = "has a negative count" if self.has_counts else f"is {y[row]:g}"
            need = "made of counts" if self.has_counts else family.support.requirement
            if name in getattr(self.source.frame, "events", ()):
                found, need = "has a third label", "one of two"
            raise ValueError(
                f"The response {name} {found} in row {row} (counting from 0), "
                f"but for the {family.name} family it must be {need}."
            )
        return outcomes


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


def _open_binomial(inputs: Inputs) -> tuple[Source, Missing, Values | None, Events | None]:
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
    family: LinkedFamily, inputs: Inputs, weights: Any, offset: Any, threads: int | None
) -> tuple[OutcomeData, str]:
    """Open the data, and also return any label of the event."""
    failures = events = None
    if (stream := as_stream(inputs.table)) is not None:
        stream.require_rereading("A GLM")
        source, missing = open_source(inputs, most_labels=2 * family.is_classifier)
    elif family.is_classifier:
        source, missing, failures, events = _open_binomial(inputs)
    else:
        source, missing = open_source(inputs)
    data = OutcomeData(
        Data(source, weights, offset, missing, threads, inputs.absorb), family, failures
    )
    return data, event_in(data, events)


def with_labels(family: LinkedFamily, design: Design, data: Any) -> Any:
    """Let a formula read its response from other data as it did in the fit."""
    is_formula = design.formula is not None and getattr(design, "array_design", None) is None
    if not (family.is_classifier and is_formula):
        return data
    stream = as_stream(data)
    return EventFrame(data) if stream is None else StreamFrame(stream, most_labels=2)


def reopen_outcome(
    design: Design, family: LinkedFamily, data: Any, y: Any, open_plain: Callable[[Any, Any], Data]
) -> OutcomeData:
    """Open what is said to be a fit's training data. `open_plain` takes a response of numbers."""
    failures = events = None
    if y is None:
        data = with_labels(family, design, data)
    elif family.is_classifier and as_stream(data) is None:
        y, failures, events = _split_response(data, y)
    given = open_plain(data, y)
    event_in(given, events)
    return OutcomeData(given, family, _read_failures(failures, given.source))
