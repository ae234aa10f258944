"""Comparing nested fits."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from fastreg.kernels.factor import EPSILON
from fastreg.models.inference import f_tail, table
from fastreg.models.linear import LinearFit

if TYPE_CHECKING:
    import pandas as pd

_CLOSE = 1e-8


def anova(*fits: LinearFit) -> pd.DataFrame:
    """Test each fit against the one before it, using the largest fit's residual variance.

    The fits must be nested, and have the same response, rows and weights. One fit alone gives its
    sequential table.
    """
    if not fits or not all(isinstance(fit, LinearFit) for fit in fits):
        raise TypeError("anova takes one or more fits, as in anova(small, large).")
    if len(fits) == 1:
        return fits[0].anova()
    if any(fit._state.robust for fit in fits):
        raise ValueError(
            "Comparing sums of squares ignores robust errors. Compare the ordinary fits, or call "
            ".anova() on the larger robust fit for Wald tests of its terms."
        )
    for number, pair in enumerate(pairwise(fits), 1):
        if problem := _why_not_comparable(*sorted(pair, key=lambda fit: fit.rank)):
            raise ValueError(f"Fits {number} and {number + 1} cannot be compared: {problem}.")
    largest = max(fits, key=lambda fit: fit.rank)
    df_resid = np.array([fit.df_resid for fit in fits])
    deviance = np.array([fit.deviance for fit in fits])
    df, sum_sq = -np.diff(df_resid, prepend=np.nan), -np.diff(deviance, prepend=np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = np.maximum(sum_sq / np.where(df, df, np.nan), 0.0) / largest.sigma**2
    return table(
        {
            "df_resid": df_resid,
            "deviance": deviance,
            "df": df,
            "sum_sq": sum_sq,
            "statistic": statistic,
            "pvalue": f_tail(statistic, abs(df), largest.df_resid),
        }
    )


def _why_not_comparable(small: LinearFit, large: LinearFit) -> str:
    first, second = small._state.moments, large._state.moments
    if small._sample != large._sample or first.nobs != second.nobs:
        return (
            f"they use different rows ({first.nobs:,} and {second.nobs:,}). Drop the rows that "
            "are incomplete for either model before fitting both"
        )
    if not math.isclose(first.total_weight, second.total_weight, rel_tol=_CLOSE):
        return "they have different weights"
    rounding = (100 * EPSILON * first.norms[-1]) ** 2
    slack = _CLOSE * small.deviance + rounding + 2 * math.sqrt(small.deviance * rounding)
    fall = small.deviance - large.deviance
    not_nested = "neither model contains the other. Compare their aic instead"
    if small._training is None or large._training is None:
        if not first.part([0, -1]).matches(second.part([0, -1])):
            return "their responses or offsets differ"
        if fall < -slack or not set(small.names) <= set(large.names):
            return (
                "their columns do not show that one contains the other. If it does, restore "
                "their rows with with_data()"
            )
        return ""
    weights = small._training.weights()
    change = small.residuals - large.residuals
    if np.nansum(weights * (change + small.fitted - large.fitted) ** 2) > slack:
        return "they have different responses"
    # The larger fit's residuals are orthogonal to all that it contains, so Pythagoras must hold.
    return not_nested if abs(np.nansum(weights * change**2) - fall) > slack else ""
