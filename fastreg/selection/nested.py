"""Comparing nested fits."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.absorbed.demeaning import Demeaner, effects_on
from fastreg.core.records import TestResult, table
from fastreg.data.device import device_of, on_callers_stream
from fastreg.data.parts import Floats, Sparse, densified
from fastreg.data.rows import Rows
from fastreg.formula.subset import moved_parts
from fastreg.generalised.classes.result import ClassFit
from fastreg.generalised.result import GeneralisedFit
from fastreg.inference.covariance import judge_falls
from fastreg.inference.hypotheses import wald_test
from fastreg.inference.stepping import SteppableFit
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.linalg.cholesky import reciprocal
from fastreg.linalg.least_squares import solve
from fastreg.linear.result import LinearFit
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.products import summarise

if TYPE_CHECKING:
    import pandas as pd

_CLOSE = 1e-8
_NOT_NESTED = "neither model contains the other. Compare their aic instead"
_NOT_SHOWN = (
    "their columns do not show that one contains the other. If it does, restore their rows with "
    "with_data()"
)


def anova(*fits: LinearFit | GeneralisedFit | ClassFit) -> pd.DataFrame:
    """Test each fit against the one before it, using the largest fit's variance or dispersion.

    The fits must be nested, and have the same response, rows and weights. One fit alone gives its
    own table. If the fits are robust, each test is Wald's, by the larger fit's covariance.
    """
    if not fits or not all(isinstance(fit, SteppableFit) for fit in fits):
        raise TypeError("anova takes one or more fits, as in anova(small, large).")
    is_linear = isinstance(fits[0], LinearFit)
    if any(isinstance(fit, LinearFit) != is_linear for fit in fits):
        raise TypeError("anova compares fits of one kind; make them all with lm or all with glm.")
    if len(fits) == 1:
        return fits[0].anova()
    for fit in fits:
        fit._check_likelihood("anova()")
    for number, pair in enumerate(pairwise(fits), 1):
        small, large = sorted(pair, key=lambda fit: fit._n_parameters)
        why_not: Any = _why_not_linear if is_linear else _why_not_generalised
        if isinstance(small, ClassFit) or isinstance(large, ClassFit):
            why_not = _why_not_classes
        if problem := _why_not_same_rows(small, large) or why_not(small, large):
            raise ValueError(f"Fits {number} and {number + 1} cannot be compared: {problem}.")
    largest = max(fits, key=lambda fit: fit._n_parameters)
    df_resid = np.array([fit.df_resid for fit in fits])
    if any(fit._state.robust for fit in fits):
        tests = [
            _by_wald(*sorted(pair, key=lambda fit: fit._n_parameters)) for pair in pairwise(fits)
        ]
        found = {
            key: [np.nan, *(getattr(own, key) for own in tests)] for key in ("statistic", "pvalue")
        }
        return table({"df_resid": df_resid, "df": -np.diff(df_resid, prepend=np.nan), **found})
    deviance = np.array([fit.deviance for fit in fits])
    df, fall = (
        -np.diff(df_resid, prepend=np.nan),
        -np.diff([fit._misfit for fit in fits], prepend=np.nan),
    )
    statistic, pvalue = judge_falls(largest._covariance, fall, df)
    columns = {"df_resid": df_resid, "deviance": deviance, "df": df}
    columns["sum_sq" if is_linear else "fall"] = fall
    return table({**columns, "statistic": statistic, "pvalue": pvalue})


def _by_wald(small: Any, large: Any) -> TestResult:
    """Test that the coefficients of the larger fit are those of some fit of the smaller model."""
    if large._state.robust is None:
        raise ValueError("The tests use the larger fit's errors; call robust() on that one too.")
    apart = [
        (
            fit._options.offset,
            fit._absorbed and fit._absorbed.factors.labels,
            fit.intercept,
            getattr(fit._design.formula, "offsets", ()),
        )
        for fit in (small, large)
    ]
    if apart[0] != apart[1]:
        raise ValueError("Robust fits must share their offset, intercept and absorbed factors.")
    own, theirs = (fit._design.names[fit.intercept :] for fit in (large, small))
    if getattr(small._design, "named", True) and set(theirs) <= set(own):
        rows = np.eye(len(own))[~np.isin(own, theirs)]
    else:
        rows = _beyond(small, large)
    parameters = large._parameters
    return wald_test(parameters, parameters.effects, parameters.axes(parameters.of_slopes(rows))[0])


def _beyond(small: Any, large: Any) -> Floats:
    """Return combinations of the larger model's slopes that are zero wherever the smaller is."""
    trainings = [fit._rows_for("anova") for fit in (large, small)]
    rows, (size, width) = trainings[0].rows, (sum(own.design.term_widths) for own in trainings)
    first, second = (own.data.source.bind(rows.keep)[1].parts for own in trainings)
    second = [densified(part) if type(part) is Sparse else part for part in second]
    parts = [*first, *moved_parts(second, np.append(np.arange(width + 1) + size, -1))]
    moments = summarise(rows.with_parts(parts, size + width + 1), large._has_constant)
    gram = moments.about(np.append(0.0, moments.means[1:] * large._has_constant)).products[
        1:-1, 1:-1
    ]
    scales = reciprocal(np.sqrt(gram.diagonal()))
    gram = gram * scales * scales[:, None]
    with one_blas_thread():
        spanned = np.linalg.lstsq(gram[:size, :size], gram[:size, size:], rcond=1e-12)[0]
        axes, sizes, _ = np.linalg.svd(spanned)
    return axes[:, np.count_nonzero(sizes > 1e-6) :].T / np.where(scales, scales, 1.0)[:size]


def _why_not_same_rows(small: Any, large: Any) -> str:
    if small._state.sample != large._state.sample or small.nobs != large.nobs:
        return (
            f"they use different rows ({small.nobs:,} and {large.nobs:,}). Drop the rows that "
            "are incomplete for either model before fitting both"
        )
    return ""


def _why_not_generalised(small: GeneralisedFit, large: GeneralisedFit) -> str:
    kinds = [
        (own.given_family.__reduce__(), own.settings.firth) for own in (small._state, large._state)
    ]
    if kinds[0] != kinds[1]:
        return "they have different families or links. Compare their aic instead"
    first, second = small._state.outcomes, large._state.outcomes
    if not math.isclose(first.weight, second.weight, rel_tol=_CLOSE):
        return "they have different weights"
    if small._state.estimates_theta:  # which changes the deviance about the mean
        second = second._replace(deviance=first.deviance)
    if not np.allclose(first[2:6], second[2:6], rtol=_CLOSE, atol=0):
        return "they have different responses"
    if not (small._has_rows_in_memory and large._has_rows_in_memory):
        is_worse = large._misfit > small._misfit + _CLOSE * (small.deviance + first.deviance)
        is_named = getattr(small._design, "named", True)  # x0 may be any column
        is_within = (
            is_named
            and not (small._absorbs or large._absorbs)
            and set(small.names) <= set(large.names)
        )
        return "" if is_within and not is_worse else _NOT_SHOWN
    training = large._rows_for("anova")
    rows, weights = training.rows, training.weights()
    if ((small.response != large.response) & (weights > 0)).any():
        return "they have different responses"
    # The larger model must be able to make the difference between the two predictors.
    gap = np.where(weights > 0, small.linear_predictor - large.linear_predictor, 0.0)
    columns = training.data.source.bind(rows.keep)[1]
    columns = columns._replace(response=gap, offset=None, codes=rows.codes)
    on_columns = Rows(columns, len(rows.slots) - 1, rows.weights, rows.threads)
    moments = own = summarise(on_columns, large.intercept)
    if large._absorbed is not None:
        absorbed, error = effects_on(on_columns, Demeaner(on_columns, large._absorbed.factors))
        on_columns = Rows(absorbed.within(columns), len(rows.slots) - 1, rows.weights, rows.threads)
        own = replace(summarise(on_columns, False), error=error)
    missed = solve(on_columns, own, large.intercept, "auto").rss
    rounding = 1e-20 * np.nansum(weights * large.linear_predictor**2)
    return _NOT_NESTED if missed > 1e-12 * moments.norms[-1] ** 2 + rounding else ""


def _why_not_classes(small: Any, large: Any) -> str:
    if (small.family, small.link) != (large.family, large.link):
        return "they have different families or links. Compare their aic instead"
    first, second = small._state.counts, large._state.counts
    if small.classes != large.classes or not np.allclose(first[first > 0], second[second > 0]):
        return "they have different responses or weights"
    is_within = getattr(small._design, "named", True) and set(small.names) <= set(large.names)
    is_within &= math.isclose(small.null_deviance, large.null_deviance, rel_tol=_CLOSE)
    if is_within and large.deviance <= small.deviance * (1 + _CLOSE):
        return ""
    return "the names of their columns do not show that one contains the other"


def _why_not_linear(small: LinearFit, large: LinearFit) -> str:
    first, second = small._state.moments, large._state.moments
    has_rows = small._has_rows_in_memory and large._has_rows_in_memory
    if not has_rows and small._absorbs != large._absorbs:
        return _NOT_SHOWN
    if not math.isclose(first.total_weight, second.total_weight, rel_tol=_CLOSE):
        return "they have different weights"
    rounding = (100 * EPSILON * first.norms[-1]) ** 2
    slack = _CLOSE * small.deviance + rounding + 2 * math.sqrt(small.deviance * rounding)
    fall = small.deviance - large.deviance
    if not has_rows:
        if not first.part([0, -1]).matches(second.part([0, -1])):
            return "their responses or offsets differ"
        if fall < -slack or not set(small.names) <= set(large.names):
            return _NOT_SHOWN
        place = {name: j for j, name in enumerate(large.names, not large.intercept)}
        shared = [0, *(place[name] for name in small.names[small.intercept :]), -1]
        return "" if first.matches(second.part(shared)) else _NOT_SHOWN
    weights = small._weights()
    with on_callers_stream(device_of(weights)):
        change = small.residuals - large.residuals
        if np.nansum(weights * (change + small.fitted - large.fitted) ** 2) > slack:
            return "they have different responses"
        # The larger fit's residuals are orthogonal to all that it contains, so Pythagoras holds.
        return _NOT_NESTED if abs(np.nansum(weights * change**2) - fall) > slack else ""
