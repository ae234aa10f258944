"""Finding the values that are not finite, once a pass has shown that there are some."""

from collections.abc import Iterator, Mapping

import numpy as np

from fastreg.data.device import device_of, is_on_device, on_callers_stream, on_host
from fastreg.data.parts import Integers, Mask, Values, take
from fastreg.passes.threads import run_in_order

_VALUES_PER_STEP = 2**17
_VALUES_ON_DEVICE = 2**25


class NotFiniteError(ValueError):
    """A pass met NaN, infinity, a negative weight, or a value whose square overflows."""

    def __init__(self) -> None:
        super().__init__(
            "The data has values too large to square, beyond about 1e140. Rescale them."
        )


def _first_place(found: Mask, start: int) -> str:
    row, *column = np.unravel_index(int(found.argmax()), found.shape)
    return f"row {start + int(row)}" + (f", column {int(column[0])}" if column else "")


def complete_rows(
    numbers: Mapping[str, Values], n_rows: int, missing: str, threads: int
) -> Mask | None:
    """Return which rows have no missing value, or None if that is all of them.

    Raises at infinity, at a negative weight, and at a missing value if `missing` is "raise".
    """
    keep = np.ones(n_rows, bool)

    def scan(steps: Iterator[tuple[str, int, int]]) -> list[Integers]:
        gaps = []
        for label, start, stop in steps:
            values = take(numbers[label], start, stop)
            if label == "weights" and (values < 0).any():
                place = _first_place(values < 0, start)
                raise ValueError(f"weights must not be negative, but the one in {place} is.")
            if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
                continue
            places = np.flatnonzero(~finite)
            if np.isinf(values[np.unravel_index(places, values.shape)]).any():
                infinite = np.isinf(values)
                raise ValueError(
                    f"{label} is infinite in {_first_place(infinite, start)} (counting from 0). "
                    "Remove such rows, or replace infinity by NaN to treat it as missing."
                )
            if missing == "raise":
                raise ValueError(
                    f"{label} has a missing value in {_first_place(~finite, start)} (counting "
                    'from 0). Fill it in, or pass missing="drop" to leave such rows out.'
                )
            gaps.append(start + on_host(places) // (finite.size // (stop - start)))
        return gaps

    def merge(gaps: list[Integers]) -> None:
        for incomplete in gaps:
            keep[incomplete] = False

    tasks, device = [], None
    for label, values in numbers.items():
        if is_on_device(values):
            device, threads = device_of(values), 1  # the device is chosen for each thread
        room = _VALUES_ON_DEVICE if is_on_device(values) else _VALUES_PER_STEP
        step = max(room // max(take(values, 0, 1).size, 1), 1)
        tasks += [[(label, start, min(start + step, n_rows))] for start in range(0, n_rows, step)]
    with on_callers_stream(device):
        run_in_order(tasks, scan, merge, threads if n_rows > _VALUES_PER_STEP else 1)
    return None if keep.all() else keep
