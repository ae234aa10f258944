"""Some of a stream's rows. In place of a mask of them all, a choice makes each chunk's own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fastreg.data.parts import Mask
from fastreg.data.streams.stream import Batch


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    """Return the rows that are in two masks, of which None has all."""
    return first if second is None else second if first is None else first & second


class Choice:
    columns: frozenset[str] = frozenset()  # that it reads
    observed: Any = None  # what these rows showed of the model's factors, if that is known

    def of(self, batch: Batch) -> Mask | None:
        raise NotImplementedError

    def __and__(self, other: Choice) -> Choice:
        return _Both(self, other)


class _Both(Choice):
    def __init__(self, first: Choice, second: Choice) -> None:
        self._first, self._second = first, second
        self.columns, self.observed = first.columns | second.columns, first.observed

    def of(self, batch: Batch) -> Mask | None:
        return both(self._first.of(batch), self._second.of(batch))


@dataclass(frozen=True, eq=False)
class InCells(Choice):
    """The rows in the marked cells of a partition."""

    partition: Any
    cells: Mask

    def of(self, batch: Batch) -> Mask:
        return self.cells[self.partition.on(batch).cells(0, batch.n_rows)]
