"""A response of two labels, of which the second is the event."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.data.factors import Factor
from fastreg.data.frames import Frame
from fastreg.data.parts import Floats
from fastreg.data.text import examples


def mark_events(factor: Factor, subject: str) -> tuple[Floats, str]:
    """Return 1 for the second level, 0 for the first and NaN for a gap, and the second's label."""
    if len(factor.levels) != 2:
        raise ValueError(
            f"The binomial family needs a response of two labels, but {subject} has "
            f"{len(factor.levels):,}: {examples(factor)}. To pick one as the event, compare with "
            'it, as in y == "label".'
        )
    return np.array([0.0, 1.0, np.nan]).take(factor.codes), str(factor.levels[1])


class EventFrame(Frame):
    """A table on which a formula's response may be a factor."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self.events: dict[str, str] = {}  # by the response's label

    def mark(self, factor: Factor, label: str) -> Floats:
        numbers, self.events[label] = mark_events(factor, repr(label))
        return numbers
