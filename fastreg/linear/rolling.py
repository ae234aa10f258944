"""A least-squares fit for the window of rows that ends at each row."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.annotations import Functions, Missing, TableLike, VectorLike
from fastreg.arguments import explains_keywords, is_whole
from fastreg.core.fit import saved_as
from fastreg.core.inputs import Capabilities, Inputs
from fastreg.core.training import Sample
from fastreg.data.keys import Groups
from fastreg.data.parts import Array, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.data.times import in_time_order
from fastreg.exceptions import NO_COMPLETE_ROWS
from fastreg.formula.evaluator import Learnt
from fastreg.formula.source import FormulaSource
from fastreg.kernels.ols.ols_batched import Fits
from fastreg.kernels.ols.windows import SHORT
from fastreg.lazy import lazy
from fastreg.linear.keyed import KeyedData, KeyedFits, open_keyed
from fastreg.linear.many import solve_all
from fastreg.linear.schema import ROLLING, RollingState
from fastreg.linear.sliding import Span, lay_out, solve_windows

if TYPE_CHECKING:
    import pandas as pd

Length = float | str | timedelta | np.timedelta64


@explains_keywords
def lm_rolling(
    X: TableLike,
    y: TableLike | None = None,
    *,
    window: Length | None = None,
    halflife: Length | None = None,
    by: TableLike | None = None,
    time: VectorLike | None = None,
    min_periods: int | None = None,
    data: TableLike | None = None,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    intercept: bool = True,
    missing: Missing | None = None,
    functions: Functions | None = None,
    threads: int | None = None,
) -> RollingFit:
    """Fit a linear model to the window that ends at each row.

    Args:
        window: A number of input rows; a duration such as "30D", for the rows in (t − 30 days, t];
            or None for all the rows so far. An incomplete row keeps its place in a window.
        halflife: The rows, or the duration, in which a row's weight halves.
        by: Keeps each window within a group, as in `lm_by`.
        time: Each row's date or number, as a vector or a column's name; by default the rows are in
            order. If it is a number, `window` and `halflife` are in its units.
        min_periods: The fewest usable rows that get a fit. By default that is the number of
            coefficients, and there is no fit before a window first has its number of rows.

    The other arguments are those of `lm`. Results are in the order of the input.
    """
    if min_periods is not None and not (is_whole(min_periods) and 1 <= min_periods <= 2**53):
        raise ValueError(f"min_periods must be a number of rows, at least 1, not {min_periods!r}.")
    RollingFit._supports.check(X, y, data, weights, offset, by, time)
    inputs = Inputs.of(X, y, data, intercept, missing, functions)
    opened = open_keyed(inputs, weights, offset, threads, by=by, time=time)
    if isinstance(opened.source, FormulaSource):
        _refuse_later_rows(opened.source.learnt)
    periods = _periods(opened)
    span = _read_span("window", window, periods)
    if span and span.unit == "rows" and (min_periods or 0) > span.length:
        raise ValueError(f"min_periods is {min_periods:,}, but a window has only {span}.")
    fit, is_short = _fit_windows(
        opened, periods, span, _read_span("halflife", halflife, periods), min_periods
    )
    fit._warn(is_short)
    return fit


def _refuse_later_rows(learnt: Learnt) -> None:
    if names := sorted({call.function for call in learnt.numbers} | learnt.looks_ahead):
        raise ValueError(
            f"{names[0]}() learns from all the rows, so each window would depend on later ones. "
            "Give it constants, as in scale(x, 50, 10) or I(x - 50), use poly(x, 2, raw=TRUE), or "
            "compute the column from earlier rows alone."
        )


def _periods(data: KeyedData) -> Groups | None:
    if (periods := data.keys.get("time")) is None:
        return None
    if len(periods.keys) > 1:
        raise ValueError("time must be one vector, or one column's name.")
    if not len(periods):
        raise ValueError(NO_COMPLETE_ROWS)
    return in_time_order(periods)


def _read_span(name: str, value: Any, periods: Groups | None) -> Span | None:
    if value is None:
        return None
    has_dates = periods is not None and periods.keys[0].dtype.kind in "Mm"
    if isinstance(value, str | timedelta | np.timedelta64):
        if not has_dates:
            raise ValueError(f"{name}={value!r} is a duration, which needs dates in time=.")
        return Span(_seconds(name, value), "seconds")
    unit = "rows" if periods is None or has_dates else ""
    is_number = (
        isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= 2**53
    )
    if not is_number or (unit and name == "window" and not is_whole(value)):
        raise ValueError(
            f"{name} must be a positive number of rows, a duration or None; not {value!r}."
        )
    return Span(float(value), unit)


def _seconds(name: str, duration: Any) -> float:
    import pandas as pd

    try:
        is_bare = isinstance(duration, str) and not duration.strip(" 0123456789.")  # would be ns
        seconds = math.nan if is_bare else pd.Timedelta(duration) / pd.Timedelta(1, "s")
    except (ValueError, OverflowError):
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(
            f'{name} must be a positive, fixed duration such as "30D" or "12h", not {duration!r}. '
            "For months, which vary in length, let time= number them."
        )
    return float(seconds)


def _fit_windows(
    data: KeyedData,
    periods: Groups | None,
    window: Span | None,
    halflife: Span | None,
    min_periods: int | None,
) -> tuple[RollingFit, Mask]:
    n_rows, groups, found = data.source.n_rows, data.keys.get("by"), list[Any]()
    most = int(window.length) if window and window.unit == "rows" else 0
    if not min_periods and most > n_rows > 0:
        raise ValueError(
            f"window is {most:,} but the data has only {n_rows:,} rows. Shorten it, or pass "
            "min_periods= to fit the windows that are not whole."
        )
    layout = lay_out(n_rows, groups, periods, window, halflife)

    def solve(rows: Rows, intercept: bool, strict: bool) -> Fits:
        fewest = min_periods or min(len(rows.slots) - 2 + intercept, most or n_rows)
        shortest = 0 if min_periods else most
        fits, *found[:] = solve_windows(rows, layout, halflife, fewest, shortest, intercept, strict)
        return fits

    training, fits = solve_all(data, n_rows, solve)
    states, effective = found
    if not states.any():
        raise ValueError(
            "No window has enough complete rows of positive weight. Lengthen the window, or "
            "lower min_periods."
        )
    known = training.design, data.options, Sample.of(training.rows), fits, data.names["by"]
    time = next(iter(data.names["time"]), periods is not None)
    more: Any = window, min_periods, halflife, time, layout.lasts, effective
    return RollingFit(
        RollingState(*known, groups.keys if groups else (), *more), training
    ), states == SHORT


@saved_as("rolling", ROLLING)
class RollingFit(KeyedFits[RollingState]):
    """A least-squares fit for each window, made by `lm_rolling`.

    Results have a row for each input row: that of the window which ends there.
    """

    _supports = Capabilities("lm_rolling", streams=False, devices=False)
    _unit = "window"

    @property
    def window(self) -> float | timedelta | None:
        """The rows or the time that a window spans, or None if it expands."""
        if (span := self._state.window) is None:
            return None
        if span.unit == "seconds":
            return timedelta(seconds=span.length)
        return int(span.length) if span.unit else span.length

    @lazy
    def df_resid(self) -> Array:
        """The residual degrees of freedom; with a half-life, those of the effective rows."""
        effective = self._state.effective
        return self.nobs - self.rank if effective is None else (effective - self.rank).clip(0)

    @property
    def _kind_ending(self) -> str:
        return "_panel" * bool(self._state.keys or self._state.time or self._state.halflife)

    def _heading(self) -> str:
        state = self._state
        kind = f"windows of {state.window}" if state.window else "expanding windows"
        kind += f" with a half-life of {state.halflife}" * bool(state.halflife)
        kind += f", by {', '.join(state.by) or 'group'}" * bool(state.keys)
        return f"Least squares in {kind}: {self.formula}"

    def _labels(self, places: Sequence[int]) -> list[str]:
        return [f"row {place}" for place in places]

    def _index(self) -> pd.Index:
        import pandas as pd

        frame = None if self._training is None else self._training.data.source.frame
        index = getattr(frame, "index", None)
        return pd.RangeIndex(len(self.coef)) if index is None else index

    def _fit_of_row(self) -> None:
        return None

    def _fits_of(self, places: Integers) -> Integers:
        return self._state.lasts[places]

    def _for_prediction(self) -> RollingFit:
        """Keep only each group's latest window."""
        state = self._state
        lasts, effective = state.lasts, state.effective
        coef, stderr, statistics, aliases = (each[lasts] for each in state.fits[:4])
        return RollingFit(
            replace(
                state,
                fits=Fits(coef, stderr, statistics, aliases, *state.fits[4:]),
                lasts=np.where(lasts < 0, -1, np.arange(len(lasts))),
                effective=None if effective is None else effective[lasts],
            )
        )

    def with_data(
        self,
        data: TableLike,
        y: TableLike | None = None,
        *,
        by: TableLike | None = None,
        time: VectorLike | None = None,
        weights: VectorLike | None = None,
        offset: VectorLike | None = None,
    ) -> RollingFit:
        """Return the fit with its training rows restored, after checking that they are the same.

        Pass the data, or X and y, and any other arguments that were given as vectors.
        """
        if time is None and self._state.time is True:
            raise ValueError("The fit was given time as a vector; pass time= for these rows.")
        times = self._state.time or None if time is None else time
        return self._restored(self._reopened_with_keys(data, y, weights, offset, by=by, time=times))

    def _fitted_again(self, given: Any) -> Any:
        state = self._state
        return _fit_windows(
            given, _periods(given), state.window, state.halflife, state.min_periods
        )[0]
