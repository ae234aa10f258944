"""A response of two labels, of which the second is the event."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastreg.data.factors import Factor, Level
from fastreg.data.frames import Frame
from fastreg.data.parts import Floats
from fastreg.data.text import examples


def check_two_labels(levels: Sequence[Level], subject: str) -> None:
    if len(levels) != 2:
        raise ValueError(
            f"The binomial family needs a response of two labels, but {subject} has "
            f"{len(levels):,}: {examples(levels)}. To pick one as the event, compare with "
            'it, as in y == "label".'
        )


def event_numbers(factor: Factor, levels: Sequence[Level]) -> Floats:
    """Return 1 for the second of `levels`, 0 for the other and NaN for a gap."""
    return np.array([*(level == levels[1] for level in factor.levels), np.nan]).take(factor.codes)


def mark_events(factor: Factor, subject: str) -> tuple[Floats, str]:
    """Return a factor's `event_numbers` by its own levels, and the event's label."""
    check_two_labels(factor.levels, subject)
    return event_numbers(factor, factor.levels), str(factor.levels[1])


class EventFrame(Frame):
    """A table on which a formula's response may be a factor."""

    def __init__(self, data: Any, levels: Sequence[Level] = ()) -> None:
        """`levels` are the response's, if the table is a chunk that may lack one of them."""
        super().__init__(data)
        self._levels = levels
        self.events: dict[str, str] = {}  # by the response's label

    def mark(self, factor: Factor, label: str) -> Floats:
        if self._levels:
            return event_numbers(factor, self._levels)
        numbers, self.events[label] = mark_events(factor, repr(label))
        return numbers
