"""A response of two labels, of which the second is the event."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from fastreg.data.factors import Factor, occurring
from fastreg.data.frames import Frame
from fastreg.data.levels import Level, places_among
from fastreg.data.parts import Floats, Mask
from fastreg.data.text import examples


def check_two_labels(levels: Sequence[Level], subject: str) -> None:
    if len(levels) != 2:
        raise ValueError(
            f"The binomial family needs a response of two labels, but {subject} has "
            f"{len(levels):,}: {examples(levels)}. To pick one as the event, compare with "
            'it, as in y == "label".'
        )


def event_numbers(factor: Factor, levels: Sequence[Level]) -> Floats:
    """Return 1 for the second of `levels`, 0 for the first, 2 for any other and NaN for a gap."""
    places = np.array(places_among(levels, factor.levels), float)
    return np.append(np.where(places < 0, 2.0, places), np.nan).take(factor.codes)


class Events:
    """A factor as 0 and 1. Of more than two labels, the complete rows must settle which count."""

    def __init__(self, factor: Factor, subject: str) -> None:
        if len(factor.levels) < 2:
            check_two_labels(factor.levels, subject)
        self._factor, self._subject, self.levels = factor, subject, factor.levels
        self.numbers = event_numbers(factor, self.levels)

    def settle(self, get_keep: Callable[[], Mask | None]) -> str:
        """Return the event's label. This may rewrite `numbers`, so it comes before any pass."""
        if len(self.levels) > 2:
            seen = occurring(self._factor.codes, len(self.levels), get_keep())
            check_two_labels(levels := tuple(compress(self.levels, seen)), self._subject)
            self.levels, self.numbers[:] = levels, event_numbers(self._factor, levels)
        return str(self.levels[1])


class EventFrame(Frame):
    """A table on which a formula's response may be a factor."""

    def __init__(self, data: Any, levels: Sequence[Level] = ()) -> None:
        """`levels` are the response's, if the table is a chunk that may lack one of them."""
        super().__init__(data)
        self._levels = levels
        self.events: dict[str, Events] = {}  # by the response's label

    def mark(self, factor: Factor, label: str) -> Floats:
        if self._levels:
            return event_numbers(factor, self._levels)
        if label not in self.events:
            self.events[label] = Events(factor, repr(label))
        return self.events[label].numbers
