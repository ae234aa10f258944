"""A model together with a stream. It reads each chunk as the same model of data in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, NoReturn

import numpy as np

from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.design import Design, Source
from fastreg.data.events import check_labels, event_numbers
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame, is_frame, read_factor
from fastreg.data.levels import Level, in_order
from fastreg.data.limits import MAX_COLUMNS
from fastreg.data.parts import Mask, Values
from fastreg.data.storage import CATEGORY, TEXT, as_column
from fastreg.data.streams.stream import Batch, Key, Stream, StreamFrame
from fastreg.lazy import lazy


def check_one_type(examples: Iterable[Level], subject: str) -> None:
    """`examples` are a label from each of several chunks."""
    if len({isinstance(label, str) for label in examples}) > 1:
        raise TypeError(
            f"{subject} holds text in some chunks and numbers in others. Read it as one "
            "type in all of them (see dtype= of read_csv)."
        )


@dataclass(frozen=True)
class Labels:
    """The labels that occur in some chunks. They add up."""

    subject: str
    most: int
    found: frozenset[Level]
    declared: tuple[Level, ...]  # in order of first appearance
    is_sorted: bool  # every chunk's are, so their order is an accident of the cut
    n_rows: int  # that have a label

    @classmethod
    def of(cls, factor: Factor, subject: str, most: int) -> Labels:
        order, n_rows = factor.declared or factor.levels, int(np.count_nonzero(factor.codes >= 0))
        return cls(
            subject, most, frozenset(factor.levels), order, [*order] == in_order(order), n_rows
        )

    def __add__(self, other: Labels) -> Labels:
        check_one_type((each.declared[0] for each in (self, other) if each.declared), self.subject)
        if len(found := self.found | other.found) > self.most:
            raise ValueError(
                f"{self.subject} has over {self.most:,} levels, which is the limit for a stream. "
                "Merge levels, or leave it out if it is an identifier."
            )
        declared = tuple(dict.fromkeys(self.declared + other.declared))
        is_sorted, n_rows = self.is_sorted and other.is_sorted, self.n_rows + other.n_rows
        return Labels(self.subject, self.most, found, declared, is_sorted, n_rows)

    @property
    def levels(self) -> tuple[Level, ...]:
        order = in_order(self.declared) if self.is_sorted else self.declared
        return tuple(level for level in order if level in self.found)


def factor_in(batch: Batch, label: str, key: Key) -> Factor:
    """Read the argument `label` in one chunk."""
    frame = Frame(batch.table) if is_frame(batch.table) else None
    return read_factor(batch.argument(label, key), label, batch.n_rows, frame)


def learn_levels(stream: Stream, label: str, key: Key) -> tuple[Level, ...]:
    """Return the levels of the argument `label`, from a pass over that column alone."""
    if (label, key) not in stream.lessons:
        stream.require_rereading(f"Learning the labels of {label}")
        stream.lessons[label, key] = stream.reduce(
            lambda batch: Labels.of(factor_in(batch, label, key), label, MAX_COLUMNS),
            add,
            [key] if isinstance(key, str) else [],
        )
    return stream.lessons[label, key].levels


Reader = Callable[[Batch], Source]  # it may be sent to a worker


class StreamSource:
    """Stands where a `Source` would. Nothing is read before `design_for` is called."""

    stream: Stream
    frame: Any
    # Says what a chunk's complete rows showed, as something that adds up, for `review`.
    observe: Callable[[Any, Mask | None, Batch], Any] | None = None

    @property
    def n_rows(self) -> int:
        return self.stream.count_rows()

    @property
    def numbers(self) -> Mapping[str, Values]:
        self.stream.refuse("This")

    def bind(self, keep: Mask | None) -> NoReturn:
        self.stream.refuse("This")

    @property
    def columns(self) -> frozenset[str]:
        """Those that the model reads."""
        raise NotImplementedError

    @property
    def example(self) -> Batch:
        """A chunk on which the model's columns can be laid out."""
        return self.stream.head

    @property
    def event(self) -> str:
        """The label that counts as 1, if the response has labels."""
        return str(self.response_levels[1]) if self.response_levels else ""

    @property
    def response_levels(self) -> tuple[Level, ...]:
        raise NotImplementedError

    @property
    def is_response_ordered(self) -> bool:
        raise NotImplementedError

    def design_for(self, observed: Any) -> Design:
        """Return the design, given what the complete rows showed, if a pass has told that."""
        raise NotImplementedError

    def reader(self, design: Any) -> Reader:
        raise NotImplementedError

    def review(self, design: Any, observed: Any) -> bool:
        """Say whether the design holds for the complete rows, after the first pass."""
        return True


class StreamArraySource(StreamSource):
    """X is the stream's matrix, or its columns other than y."""

    def __init__(
        self,
        stream: Stream,
        y: Any,
        intercept: bool,
        design: ArrayDesign | None = None,
        *,
        most_labels: int = 0,
        has_response: bool = True,
    ) -> None:
        """A response of up to `most_labels` labels is read as their numbers."""
        self.stream, self._y = stream, stream.attach("y", y)
        if has_response and not self._y:
            raise TypeError(
                "y is missing; pass a response for each row of X, or its column's name."
            )
        self.frame = StreamFrame(stream) if stream.is_table and stream.summary is None else None
        head = stream.head
        if stream.design is not None and design is None:
            design = replace(stream.design, intercept=intercept)
        y = head.argument("y", self._y)
        self._most_labels = most_labels
        self._has_labels = most_labels > 2 or (most_labels and self._kind_of(y) in (TEXT, CATEGORY))
        if self._has_labels and design is None:
            design = _design_without_response(head, y, intercept)
        y = np.zeros(head.n_rows) if self._has_labels else y
        self.design = head.attempt(lambda _: ArraySource(head.table, y, intercept, design).design)

    def _kind_of(self, y: Any) -> str:
        if self.frame is None or not isinstance(y, str):
            return as_column(y, "y").kind
        self.frame.column(y)  # raises if there is none
        return self.stream.kinds([y])[y]

    @property
    def columns(self) -> frozenset[str]:
        terms = self.design.terms if self.design.named else getattr(self.frame, "names", ())
        return frozenset((*terms, self._y) if isinstance(self._y, str) else terms)

    @lazy
    def response_levels(self) -> tuple[Level, ...]:
        levels = learn_levels(self.stream, "y", self._y) if self._has_labels else ()
        if self._has_labels:
            check_labels(levels, "y", self._most_labels)
        return levels

    @property
    def is_response_ordered(self) -> bool:
        return factor_in(self.stream.head, "y", self._y).ordered

    def design_for(self, observed: Any) -> Design:
        return self.design

    def reader(self, design: Any) -> Reader:
        return partial(_read_arrays, design, self._y, self.response_levels)


def _design_without_response(head: Batch, y: Any, intercept: bool) -> ArrayDesign:
    if isinstance(y, str):
        names = tuple(name for name in Frame(head.table).names if name != y)
        return ArrayDesign(names, intercept, named=True, response=y)
    design = ArraySource(head.table, None, intercept).design
    return replace(design, response=str(getattr(y, "name", None) or "y"))


def _read_arrays(design: ArrayDesign, y: Key, levels: tuple[Level, ...], batch: Batch) -> Source:
    response = batch.argument("y", y)
    if levels:
        response = event_numbers(factor_in(batch, "y", y), levels)
    return ArraySource(batch.table, response, design.intercept, design)
