"""Robust and quantile regression: the entry points."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fastreg.annotations import Functions, Missing, TableLike, VectorLike
from fastreg.arguments import check_choice, check_whole, explains_keywords
from fastreg.core.inputs import Inputs
from fastreg.core.training import open_data
from fastreg.robust.m_estimates import METHODS, Settings
from fastreg.robust.quantile_result import QuantileFit, fit_quantiles
from fastreg.robust.result import RobustFit, fit_m_estimate, on_complete_rows

_MOST_QUANTILES, _LEAST_TAU = 1000, 1e-9


@explains_keywords
def rlm(
    X: TableLike,
    y: TableLike | None = None,
    *,
    data: TableLike | None = None,
    method: Literal["huber", "bisquare", "mm"] = "huber",
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    intercept: bool = True,
    missing: Missing | None = None,
    seed: int = 0,
    max_iter: int = 500,
    functions: Functions | None = None,
    threads: int | None = None,
) -> RobustFit:
    """Fit a linear model that outliers cannot drag, as `rlm(formula, data)` or `rlm(X, y)`.

    Args:
        X, y, data, weights, offset, intercept, missing, functions, threads: As for `lm`.
        method: "huber" limits the pull of a large residual, and "bisquare" ends it. "mm" also
            withstands outliers in the predictors, in up to half the rows.
        seed: Fixes the search for MM's start.
        max_iter: The most steps.
    """
    check_choice("method", method, METHODS)
    settings = Settings(method, check_whole("seed", seed, 0), check_whole("max_iter", max_iter, 1))
    inputs = Inputs.of(X, y, data, intercept, missing, functions)
    given = open_data(RobustFit._supports, inputs, weights, offset, threads)
    with given.progress():
        fit = fit_m_estimate(on_complete_rows(given), settings)
    fit._warn()
    return fit


def _read_quantiles(tau: Any) -> list[float]:
    taus = np.atleast_1d(tau)
    if taus.dtype.kind not in "fiu" or taus.ndim > 1 or not 0 < len(taus) <= _MOST_QUANTILES:
        raise ValueError(f"tau must be a number, or a list of 1 to {_MOST_QUANTILES:,} numbers.")
    if not (is_inside := (taus >= _LEAST_TAU) & (taus <= 1 - _LEAST_TAU)).all():
        raise ValueError(
            f"tau must be between 0 and 1, such as 0.9, and at least {_LEAST_TAU:g} from both; "
            f"not {taus[~is_inside][0]:g}."
        )
    if len(np.unique(taus)) < len(taus):
        raise ValueError("tau has the same quantile twice.")
    return [float(str(value)) for value in taus]  # a float32 means its shortest decimal


@explains_keywords
def rq(
    X: TableLike,
    y: TableLike | None = None,
    *,
    data: TableLike | None = None,
    tau: ArrayLike = 0.5,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    intercept: bool = True,
    missing: Missing | None = None,
    functions: Functions | None = None,
    threads: int | None = None,
) -> QuantileFit | Any:
    """Fit a quantile of the response exactly, as `rq(formula, data)` or `rq(X, y)`.

    Args:
        X, y, data, offset, intercept, missing, functions, threads: As for `lm`.
        tau: The quantile. A list gives `QuantileFits` in place of a `QuantileFit`.
        weights: Multiply the rows' losses, as a vector or a column's name.
    """
    taus, inputs = _read_quantiles(tau), Inputs.of(X, y, data, intercept, missing, functions)
    given = open_data(QuantileFit._supports, inputs, weights, offset, threads)
    with given.progress():
        fits = fit_quantiles(on_complete_rows(given), taus)
    fits[0]._warn()
    return fits if np.ndim(tau) else fits[0]
