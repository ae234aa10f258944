"""The textbook tests of a least-squares fit, with lmtest's defaults."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np

from fastreg.annotations import VectorLike
from fastreg.arguments import check_choice, check_whole
from fastreg.core.fit import Fit
from fastreg.core.records import TestResult
from fastreg.data.parts import take
from fastreg.diagnostics.fit_view import fit_view
from fastreg.diagnostics.score_tests import ScoreTests, refit
from fastreg.diagnostics.serial import lagged_residuals, serial_correlation, serial_in_stream

_MOST_LAGS = 400

Alternative = Literal["greater", "less", "two-sided"]


def _check_alternative(alternative: str) -> None:
    check_choice("alternative", alternative, get_args(Alternative))


def _pvalue(greater: float, less: float, alternative: str) -> float:
    return {"greater": greater, "less": less}.get(alternative, min(2 * greater, 2 * less, 1.0))


def durbin_watson(
    fit: Fit[Any], *, order_by: VectorLike | None = None, alternative: Alternative = "greater"
) -> TestResult:
    """Test successive residuals for correlation; by default, for a positive one.

    `order_by` is a vector or a column's name. The p-value is exact below 100 rows.
    """
    _check_alternative(alternative)
    view = fit_view(fit, "durbin_watson", streams=True)
    if (stream := view.rows.stream) is not None and order_by is not None:
        stream.refuse("order_by")
    if view.absorbed is not None:
        view.rows.require("durbin_watson with absorbed effects")
    order = view.ordered(order_by) if stream is None else None
    if view.degenerate:
        return TestResult.undefined(f"{view.degenerate}.")
    if view.df_resid < 2:
        return TestResult.undefined("The test needs two residual degrees of freedom.")
    serial = serial_in_stream(view) if order is None else serial_correlation(view, order)
    statistic, lower, upper, note, _ = serial
    return TestResult(statistic, _pvalue(lower, upper, alternative), note=note)


def breusch_godfrey(
    fit: Fit[Any], order: int = 1, *, order_by: VectorLike | None = None
) -> TestResult:
    """Test whether residuals follow from the `order` before them, even beside a lagged response.

    `order_by` is a vector or a column's name.
    """
    if (order := check_whole("order", order, 1)) > _MOST_LAGS:
        raise ValueError(f"order must be at most {_MOST_LAGS:,}, not {order:,}.")
    view = fit_view(fit, "breusch_godfrey", absorbed=False)
    places = view.ordered(order_by)
    if view.degenerate:
        return TestResult.undefined(f"{view.degenerate}.")
    if view.df_resid <= order:
        return TestResult.undefined("The test needs more residual degrees of freedom than lags.")
    r2, pvalue = lagged_residuals(view, places, order)
    return TestResult(view.nobs * r2, pvalue, order)


def breusch_pagan(fit: Fit[Any]) -> TestResult:
    """Test whether the residual variance depends on the predictors (Koenker's studentised form)."""
    view = fit_view(fit, "breusch_pagan", streams=True)
    if view.degenerate:
        return TestResult.undefined(f"{view.degenerate}.")
    return ScoreTests.of(view).breusch_pagan().test


def reset(fit: Fit[Any]) -> TestResult:
    """Test whether the square and cube of the fitted values improve the fit (Ramsey's RESET)."""
    view = fit_view(fit, "reset", streams=True)
    if view.degenerate:
        return TestResult.undefined(f"{view.degenerate}.")
    return ScoreTests.of(view).reset().test


def goldfeld_quandt(
    fit: Fit[Any],
    *,
    order_by: VectorLike | None = None,
    point: float = 0.5,
    fraction: float = 0.0,
    alternative: Alternative = "greater",
) -> TestResult:
    """Test whether later rows have another variance than earlier ones; by default, a larger one.

    The rows are split at the share `point`, leaving out the share `fraction` around it.
    """
    from scipy.special import fdtr, fdtrc

    _check_alternative(alternative)
    are_numbers = isinstance(point, Real) and isinstance(fraction, Real)
    if not (are_numbers and 0 <= fraction / 2 < min(point, 1 - point)):
        raise ValueError(
            "point and fraction are shares of the rows, and must leave some on each side, but "
            f"they are {point!r} and {fraction!r}."
        )
    view = fit_view(fit, "goldfeld_quandt", absorbed=False)
    rows, order = view.rows, view.ordered(order_by)
    if view.degenerate:
        return TestResult.undefined(f"{view.degenerate}.")
    stop = math.floor((point - fraction / 2) * len(order))
    start = math.ceil((point + fraction / 2) * len(order) + 0.01) - 1
    given = None if rows.weights is None else take(rows.weights, 0, rows.n_rows)
    variances, df = [], []
    for part in order[start:], order[:stop]:
        weights = np.zeros(rows.n_rows)
        weights[part] = 1.0 if given is None else given[part]
        rss, rank = refit(view, weights)
        if len(part) <= rank:
            return TestResult.undefined("Each part needs more rows than coefficients.")
        df.append(len(part) - rank)
        variances.append(rss / df[-1])
    if not all(variances):
        return TestResult.undefined("One of the parts is fitted perfectly.")
    statistic = variances[0] / variances[1]
    tails = float(fdtrc(*df, statistic)), float(fdtr(*df, statistic))
    return TestResult(statistic, _pvalue(*tails, alternative), (df[0], df[1]))
