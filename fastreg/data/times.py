"""Dates and durations from any library, as NumPy's."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fastreg.data.keys import Groups
from fastreg.data.parts import Array, Floats
from fastreg.data.storage import Column


def _typed(periods: Array) -> Array:
    """Return times as NumPy's numbers, dates or durations."""
    if periods.dtype.kind == "O":
        import pandas as pd

        kind = pd.api.types.infer_dtype(periods)
        if kind in ("date", "datetime"):
            periods = pd.to_datetime(periods, utc=True).tz_localize(None).to_numpy()
        elif kind == "timedelta":
            periods = pd.to_timedelta(periods).to_numpy()
        elif kind == "period":
            periods = pd.PeriodIndex(periods).asi8
        elif kind in ("integer", "floating", "mixed-integer-float", "decimal"):
            periods = (periods - periods[0]).astype(float)
    if periods.dtype.kind not in "iufMm" or not np.isfinite(periods).all():
        raise TypeError(
            f"time must hold finite numbers or dates, not values such as {str(periods[-1])!r}. "
            "Convert it, so that times have differences."
        )
    return periods


def in_time_order(periods: Groups) -> Groups:
    """Return the same groups, with rising numbers, dates or durations as their keys."""
    keys = _typed(periods.keys[0])
    if not (keys[1:] < keys[:-1]).any():
        return replace(periods, keys=(keys,))
    order = np.argsort(keys, kind="stable")  # a categorical has an order of its own
    codes = np.append(np.argsort(order), -1).astype(np.int32)[periods.codes]
    return Groups((keys[order],), None, codes, periods.has_gaps)


def in_days(column: Column, subject: str) -> Floats:
    """Return dates as days since 1970 in UTC, and durations as days. A gap is NaN."""
    days, present = np.full(len(column), np.nan), ~column.missing()
    if present.any():
        try:
            times = _typed(np.asarray(column.originals())[present])
        except (TypeError, IndexError):
            times = days
        if times.dtype.kind not in "Mm":
            raise TypeError(f"{subject} holds neither dates nor durations. Convert it to numbers.")
        spans = times - np.datetime64(0, "D") if times.dtype.kind == "M" else times
        whole, rest = np.divmod(spans, np.timedelta64(1, "D"))  # so that the unit cannot show
        days[present] = whole + rest / np.timedelta64(1, "D")
    return days
