"""A factor's levels, learnt from all the chunks of a stream."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from operator import add

import numpy as np

from fastreg.data.factors import Factor
from fastreg.data.frames import Frame, is_frame, read_factor
from fastreg.data.levels import Level, in_order
from fastreg.data.limits import MAX_COLUMNS
from fastreg.data.streams.stream import Batch, Key, Stream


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
