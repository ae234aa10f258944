"""A least-squares fit for the window of rows that ends at each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.annotations import Functions, Missing, TableLike, Unseen, VectorLike
from fastreg.arguments import explains_keywords, is_whole
from fastreg.core.fit import saved_as
from fastreg.core.inputs import Capabilities, Inputs
from fastreg.core.training import Data, Sample, open_data
from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.formula.evaluator import Learnt
from fastreg.formula.source import FormulaSource
from fastreg.kernels.ols.ols_batched import NOBS, R2, RANK, SIGMA
from fastreg.linear.batched import solve_windows
from fastreg.linear.many import ManyFits, solve_all
from fastreg.linear.schema import ROLLING, RollingState

if TYPE_CHECKING:
    import pandas as pd


@explains_keywords
def lm_rolling(
    X: TableLike,
    y: TableLike | None = None,
    *,
    window: int | None,
    min_periods: int | None = None,
    data: TableLike | None = None,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    intercept: bool = True,
    missing: Missing | None = None,
    functions: Functions | None = None,
    threads: int | None = None,
) -> RollingFit:
    """Fit a linear model to the window that ends at each row, in the order given.

    Args:
        window: How many input rows a window spans, or None for all the rows so far. An incomplete
            row keeps its place in a window, and is left out of the fit.
        min_periods: The fewest usable rows that get a fit. By default that is the number of
            coefficients, and there is no fit before the first whole window.

    The other arguments are those of `lm`.
    """
    window, min_periods = _count("window", window), _count("min_periods", min_periods)
    if window and min_periods and min_periods > window:
        raise ValueError(f"min_periods is {min_periods:,}, but a window has only {window:,} rows.")
    inputs = Inputs(X, y, data, intercept, missing, functions)
    opened = open_data(RollingFit._supports, inputs, weights, offset, threads)
    if isinstance(opened.source, FormulaSource):
        _refuse_later_rows(opened.source.learnt)
    fit, has_fit = _fit_windows(opened, window, min_periods)
    fit._warn(has_fit)
    return fit


def _refuse_later_rows(learnt: Learnt) -> None:
    if names := sorted({call.function for call in learnt.numbers} | learnt.looks_ahead):
        raise ValueError(
            f"{names[0]}() learns from all the rows, so each window would depend on later ones. "
            "Give it constants, as in scale(x, 50, 10) or I(x - 50), use poly(x, 2, raw=TRUE), or "
            "compute the column from earlier rows alone."
        )


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not is_whole(value) or not 1 <= value <= 2**53:
        raise ValueError(f"{name} must be a number of rows, at least 1, or None; not {value!r}.")
    return int(value)


def _fit_windows(
    data: Data, window: int | None, min_periods: int | None
) -> tuple[RollingFit, Mask]:
    n_rows = data.source.n_rows
    if window and not min_periods and window > n_rows > 0:
        raise ValueError(
            f"window is {window:,} but the data has only {n_rows:,} rows. Shorten it, or pass "
            "min_periods= to fit the windows that are not whole."
        )
    training, fits = solve_all(
        data, n_rows, lambda rows, *options: solve_windows(rows, window, *options)
    )
    design = training.design
    has_fit = fits.statistics[:, NOBS] >= (min_periods or min(len(design.names), window or n_rows))
    if window and not min_periods:
        has_fit[: window - 1] = False
    if not has_fit.any():
        raise ValueError(
            "No window has enough complete rows of positive weight. Lengthen the window, or "
            "lower min_periods."
        )
    unfitted = np.flatnonzero(~has_fit)
    fits.coef[unfitted] = fits.stderr[unfitted] = np.nan
    fits.aliases[unfitted[: len(unfitted) * bool(fits.aliases.size)]] = 0.0
    fits.statistics[unfitted[:, None], [SIGMA, R2, RANK]] = np.nan, np.nan, 0
    state = RollingState(design, data.options, Sample.of(training.rows), fits, window, min_periods)
    return RollingFit(state, training), has_fit


@saved_as("rolling", ROLLING)
class RollingFit(ManyFits[RollingState]):
    """A least-squares fit for each window, made by `lm_rolling`.

    Results have a row for each input row: that of the window which ends there.
    """

    _supports = Capabilities("lm_rolling", streams=False, devices=False)
    _unit = "window"

    @property
    def window(self) -> int | None:
        """The rows that a window spans, or None if it expands."""
        return self._state.window

    def _heading(self) -> str:
        kind = f"windows of {self.window:,} rows" if self.window else "expanding windows"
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

    def predict(
        self, new: TableLike, *, offset: VectorLike | None = None, unseen: Unseen = "raise"
    ) -> Floats:
        """Predict each row of `new` by the last window's fit, with aliased coefficients as zero.

        A row with a level that the window lacks gets NaN. A level that is new to the whole fit
        raises, unless `unseen` is "nan".
        """
        return self._on_new("predict", new, {"offset": offset}, self._predict_rows, unseen=unseen)

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        return self._predictions(rows, np.broadcast_to(len(self.coef) - 1, rows.n_rows), new)

    def _fitted_again(self, given: Data) -> Any:
        return _fit_windows(given, self.window, self._state.min_periods)[0]
