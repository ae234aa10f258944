"""A response of labels, read as their numbers. Of two, the second is the event."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from fastreg.data.factors import Factor, looked_up, occurring
from fastreg.data.frames import Frame
from fastreg.data.levels import Level, places_among
from fastreg.data.parts import Floats, Mask
from fastreg.data.text import examples

MOST_LABELS = 1000


def check_labels(levels: Sequence[Level], subject: str, most: int) -> None:
    if most == 2 != len(levels):
        raise ValueError(
            f"The binomial family needs a response of two labels, but {subject} has "
            f"{len(levels):,}: {examples(levels)}. To pick one as the event, compare with "
            'it, as in y == "label"; to model them all, use family="multinomial".'
        )
    if not 2 <= len(levels) <= most:
        raise ValueError(
            f"A response of classes needs from 2 to {most:,} of them, but {subject} has "
            f"{len(levels):,}: {examples(levels)}."
        )


def event_numbers(factor: Factor, levels: Sequence[Level], other: float | None = None) -> Floats:
    """Return each row's place among `levels`, NaN for a gap, and else `other` or their count."""
    places = np.array(places_among(levels, factor.levels), float)
    places[places < 0] = len(levels) if other is None else other
    return looked_up(np.append(places, np.nan), factor.codes)


class Events:
    """A factor as numbers. If it has too many labels, the complete rows must settle which count."""

    def __init__(self, factor: Factor, subject: str, most: int = 2) -> None:
        if len(factor.levels) < 2 or most > 2:
            check_labels(factor.levels, subject, most)
        self.is_ordered = factor.ordered
        self._factor, self._subject, self.levels = factor, subject, factor.levels
        self.numbers = event_numbers(factor, self.levels)

    def settle(self, get_keep: Callable[[], Mask | None]) -> str:
        """Return the event's label. This may rewrite `numbers`, so it comes before any pass."""
        if len(self.levels) > 2:
            seen = occurring(self._factor.codes, len(self.levels), get_keep())
            check_labels(levels := tuple(compress(self.levels, seen)), self._subject, 2)
            self.levels, self.numbers[:] = levels, event_numbers(self._factor, levels)
        return str(self.levels[1])


class EventFrame(Frame):
    """A table on which a formula's response may be a factor."""

    def __init__(self, data: Any, levels: Sequence[Level] = (), most: int = 2) -> None:
        """`levels` are the response's, if the table is a chunk that may lack one of them."""
        super().__init__(data)
        self._levels, self._most = levels, most
        self.events: dict[str, Events] = {}  # by the response's label

    def mark(self, factor: Factor, label: str) -> Floats:
        if self._levels:
            return event_numbers(factor, self._levels)
        if label not in self.events:
            self.events[label] = Events(factor, repr(label), self._most)
        return self.events[label].numbers
