"""Arrays whose memory can go away, so that reading them would kill the process."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastreg.data.parts import Array, Computed, Values

_PROBES_AT_ONCE = 512  # within any system's limit on one write's buffers


def _arrays_in(stored: Iterable[Values]) -> Iterator[Array]:
    for values in stored:
        if isinstance(values, Computed):
            yield from _arrays_in(values.inputs)
        elif isinstance(values, np.ndarray) and values.size:
            yield values


def _owner(array: Array) -> Any:
    owner: Any = array
    while (base := getattr(owner, "base", None)) is not None:
        owner = base
    return owner


def _is_closed(owner: Any) -> bool:
    try:
        return bool(getattr(getattr(owner, "obj", owner), "closed", False))
    except ValueError:  # a memoryview that has been released
        return True


def _can_read(ends: list[Array]) -> bool:
    """Let the system copy these values: at a lost page it reports what would be our SIGBUS."""
    reader, writer = os.pipe()
    try:
        return os.writev(writer, ends) == sum(end.nbytes for end in ends)  # type: ignore[arg-type]
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


class Borrowed:
    """The arrays that NumPy does not own: memory maps, shared memory and Arrow's buffers."""

    def __init__(self, stored: Iterable[Values]) -> None:
        self._maps: list[Any] = []
        self._ends: list[Array] = []  # the value at each one's highest address
        for array in _arrays_in(stored):
            if not isinstance(owner := _owner(array), np.ndarray):
                self._maps += [owner] * isinstance(owner, mmap.mmap | memoryview)
                last = (slice(-1, None) if step > 0 else slice(1) for step in array.strides)
                self._ends.append(np.asarray(array)[tuple(last)].view(f"V{array.itemsize}"))

    def check(self) -> None:
        """Raise if a map has been closed or its file cut short, which Windows does not allow."""
        if not self._ends:
            return
        starts = range(0, len(self._ends) * hasattr(os, "writev"), _PROBES_AT_ONCE)
        if any(map(_is_closed, self._maps)) or not all(
            _can_read(self._ends[first : first + _PROBES_AT_ONCE]) for first in starts
        ):
            raise ValueError(
                "The data has changed since it was fitted: its memory map has been closed, or its "
                "file made shorter. A fit refers to your data rather than copying it, so keep the "
                "map open and the file as it is, or fit a copy."
            )
