"""Reading a response of classes, whatever its type, as the numbers of its labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from fastreg.annotations import Missing
from fastreg.core.inputs import (
    Inputs,
    open_numbered,
    open_source,
    reopen_source,
    require_one_response,
    response_column,
    response_factor,
)
from fastreg.core.records import index_of
from fastreg.data.design import Design, Source
from fastreg.data.events import MOST_LABELS, EventFrame, Events
from fastreg.data.levels import Level
from fastreg.data.parts import Floats, Mask
from fastreg.data.stream_sources import StreamSource
from fastreg.data.streams import StreamFrame, as_stream
from fastreg.data.text import examples
from fastreg.exceptions import OTHER_ROWS
from fastreg.formula.expressions import Call
from fastreg.formula.subset import base_source
from fastreg.formula.terms import Variable


class Labelled(NamedTuple):
    source: Source
    labels: tuple[Level, ...]
    is_ordered: bool

    @classmethod
    def of(cls, source: Source, events: Events | None = None) -> Labelled:
        """`events` are those of a y in memory."""
        base: Any = base_source(source)
        if isinstance(base, StreamSource):
            return cls(source, base.response_levels, base.is_response_ordered)
        events = events or base.frame.events[base.formula.response.label]
        return cls(source, events.levels, events.is_ordered)

    def check_order(self) -> None:
        labels: Any = list(self.labels)
        are_sizes = all(isinstance(label, Number) for label in labels) and labels == sorted(labels)
        if not (self.is_ordered or are_sizes):
            raise TypeError(
                f"An ordinal response must be numbers or an ordered category, but the order of "
                f"{examples(labels)} is not declared. Use pd.Categorical(y, [lowest, ..., "
                "highest], ordered=True), or a polars Enum."
            )


def with_classes(table: Any) -> Any:
    """Let a formula read its response from this table as classes."""
    if (stream := as_stream(table)) is None:
        return EventFrame(table, most=MOST_LABELS)
    return StreamFrame(stream, most_labels=MOST_LABELS)


def _events_of(X: Any, y: Any) -> Events:
    if (column := response_column(X, y)) is None:
        raise ValueError("y must be one vector of classes, or the name of a column of X.")
    return Events(response_factor(X, y, column), "y", MOST_LABELS)


def open_classes(inputs: Inputs) -> tuple[Labelled, Missing]:
    X, y, stream = inputs.X, inputs.y, as_stream(inputs.table)
    source: Any
    if stream is not None:
        stream.require_rereading("A GLM")
    elif isinstance(X, str):
        y, data = (None if each is None else with_classes(each) for each in (y, inputs.data))
        inputs = inputs._replace(y=y, data=data)
    elif y is not None:
        source, missing = open_numbered(inputs, (events := _events_of(X, y)).numbers)
        return Labelled.of(source, events), missing
    source, missing = open_source(inputs, most_labels=MOST_LABELS)
    if isinstance(X, str):
        require_one_response("A model of classes", source)
        node, label = source.formula.response.node, source.formula.response.label
        response = Variable(Call("factor", (node,), ()), label)
        source = source.with_formula(replace(source.formula, response=response))
    return Labelled.of(source), missing


def reopen_classes(design: Design, data: Any, y: Any, labels: tuple[Level, ...]) -> Source:
    """Open what is said to be a fit's training data, whose response has these labels."""
    events = None
    if y is None or as_stream(data) is not None:
        is_formula = design.formula is not None
        source = reopen_source(design, with_classes(data) if is_formula else data, y, MOST_LABELS)
    else:
        source = reopen_source(design, data, (events := _events_of(data, y)).numbers)
    if list(map(str, Labelled.of(source, events).labels)) != list(map(str, labels)):
        raise ValueError(OTHER_ROWS)
    return source


def by_label(probabilities: Floats, occurs: Mask) -> Floats:
    """Give every label a column, since a fold's rows may lack a class."""
    result = probabilities[:, :1] * np.zeros(len(occurs))
    result[:, occurs] = probabilities
    return result


def class_index(classes: Sequence[Level], names: tuple[str, ...]) -> Any:
    import pandas as pd

    return pd.MultiIndex.from_product([classes, index_of(names)], names=["class", "name"])
