"""Opening a GLM's data, where a binomial response may be two labels, or two columns of counts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.design import Design, Source
from fastreg.data.device import device_view, is_on_device, on_host
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame, is_frame, read_factor, read_numbers
from fastreg.data.parts import Floats, Values
from fastreg.data.storage import CATEGORY, TEXT, as_column, is_instance
from fastreg.data.text import examples
from fastreg.models.fit import Fit
from fastreg.models.generalised.family import Family
from fastreg.models.generalised.outcome import OutcomeData
from fastreg.models.training import Data, Functions, open_source


def _events(factor: Factor, subject: str) -> Floats:
    """Return 1 for the second level, 0 for the first, and NaN where it is missing."""
    if len(factor.levels) != 2:
        raise ValueError(
            f"The binomial family needs a response of two labels, but {subject} has "
            f"{len(factor.levels):,}: {examples(factor)}. To pick one as the event, compare with "
            'it, as in y == "label".'
        )
    return np.array([0.0, 1.0, np.nan]).take(factor.codes)


class EventFrame(Frame):
    """A table in which a column of two labels, asked for as numbers, marks its second level."""

    def numbers(self, name: str) -> Values:
        if name not in self._numbers and self.column(name).kind in (TEXT, CATEGORY):
            self._numbers[name] = _events(self.factor(name), repr(name))
        return super().numbers(name)


def event_in(source: Source, response: str) -> str:
    """Return the label that a formula's response has for its event, if it has labels."""
    frame = source.frame
    if isinstance(frame, Frame) and response in frame:
        is_labels = frame.column(response).kind in (TEXT, CATEGORY)
        return str(frame.factor(response).levels[-1]) if is_labels else ""
    return ""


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


def _split_response(X: Any, y: Any) -> tuple[Any, Any, str]:
    """Return y as numbers, the failures if it has two columns, and the label of its event."""
    if is_on_device(y):
        if y.ndim != 2 or y.shape[1] != 2:
            return y, None, ""
        y = on_host(device_view(y, "y"))
    if columns := _two_columns(y):
        return *columns, ""
    frame = Frame(X) if is_frame(X) else None
    if isinstance(y, str) and frame is not None:
        column = frame.column(y)
    elif isinstance(y, str) or is_frame(y):
        return y, None, ""
    else:
        column = as_column(y, "y")
    if column.kind not in (TEXT, CATEGORY):
        return y, None, ""
    factor = read_factor(y, "y", len(column) if frame is None else frame.n_rows, frame)
    return _events(factor, "y"), None, str(factor.levels[1])


def _open_binomial(
    first: Any,
    second: Any,
    data: Any,
    intercept: bool,
    missing: str | None,
    functions: Functions | None,
) -> tuple[Source, str, Values | None, str]:
    """Like `open_source`, and also return any column of failures, and the event's label."""
    if isinstance(first, str):
        second, data = (None if table is None else EventFrame(table) for table in (second, data))
        source: Any
        source, missing = open_source(first, second, data, intercept, missing, functions)
        return source, missing, None, event_in(source, source.formula.response.label)
    y: Any
    y, failures, event = (None, None, "") if second is None else _split_response(first, second)
    if event and isinstance(second, str):  # the other columns are the predictors
        names = tuple(name for name in Frame(first).names if name != second)
        _, missing = open_source(np.zeros((len(y), 0)), y, data, intercept, missing, functions)
        design = ArrayDesign(names, bool(intercept), named=True, response=second)
        return ArraySource(first, y, design.intercept, design), missing, None, event
    source, missing = open_source(first, y, data, intercept, missing, functions)
    if event and source.frame is not None and isinstance(name := getattr(second, "name", 0), str):
        source.design = replace(source.design, response=name or "y")
    return source, missing, _read_failures(failures, source), event


def _read_failures(failures: Any, source: Source) -> Values | None:
    return None if failures is None else read_numbers(failures, "y", source.n_rows, source.frame)


def open_outcome(
    family: Family, arguments: tuple[Any, ...], weights: Any, offset: Any, threads: int | None
) -> tuple[OutcomeData, str]:
    """Open the data, given the `arguments` of `open_source`. Also return any label of the event."""
    failures, event = None, ""
    if family.is_binomial:
        source, missing, failures, event = _open_binomial(*arguments)
    else:
        source, missing = open_source(*arguments)
    return OutcomeData(Data(source, weights, offset, missing, threads), family, failures), event


def with_labels(family: Family, design: Design, data: Any) -> Any:
    """Let a formula read its response from other data as it did in the fit."""
    return EventFrame(data) if family.is_binomial and hasattr(design, "formula") else data


def reopen_outcome(
    fit: Fit, family: Family, data: Any, y: Any, weights: Any, offset: Any
) -> OutcomeData:
    """Open what is said to be a fit's training data."""
    failures = None
    if y is None:
        data = with_labels(family, fit._design, data)
    elif family.is_binomial:
        y, failures, _ = _split_response(data, y)
    given = fit._training_data(data, y, weights, offset)
    return OutcomeData(given, family, _read_failures(failures, given.source))
