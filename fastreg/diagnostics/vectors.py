"""Diagnostics of one vector or two."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from fastreg.annotations import VectorLike
from fastreg.arguments import check_choice, check_level
from fastreg.core.fit import Fit
from fastreg.core.records import TestResult
from fastreg.data.device import is_on_device, unsupported
from fastreg.data.frames import Frame, is_frame, read_numbers
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.streams import computed, refuse_streams
from fastreg.diagnostics.fit_view import fit_view, is_fit
from fastreg.exceptions import warn


def read_vector(value: Any, label: str, frame: Frame | None = None) -> Floats:
    """Return a vector's numbers, NaN where missing, in the order of any frame's labels."""
    if (isinstance(value, str) and frame is None) or not hasattr(value, "__len__"):
        raise TypeError(f"{label} must be a vector of numbers, not {type(value).__name__}.")
    if is_on_device(value):
        raise unsupported(f"Reading {label} here")
    n_rows = (frame or Frame(value)).n_rows if frame or is_frame(value) else len(value)
    values = np.asarray(take(read_numbers(value, label, n_rows, frame), 0, n_rows), float)
    if (infinite := np.isinf(values)).any():
        raise ValueError(
            f"{label} is infinite in row {infinite.argmax()} (counting from 0). "
            "Remove such values, or replace them by NaN to treat them as missing."
        )
    return values


def present(values: Floats) -> Floats:
    missing = np.isnan(values)
    return values[~missing] if missing.any() else values


def standardised(values: Floats) -> Floats | None:
    """Return values less their mean, over their standard deviation; None if they are all alike."""
    if not len(values) or values.min() == values.max():
        return None
    result = values - values[0]  # exact for values that share a large offset
    result /= max(result.max(), -result.min())
    result -= result.mean()
    result /= math.sqrt(np.einsum("i,i", result, result) / (len(result) - 1))
    return result


def values_of(view: Any, purpose: str) -> tuple[Floats, str]:
    """Return a vector's values or a fit's weighted residuals, and why they mean nothing, if so."""
    if not is_fit(view):
        refuse_streams(purpose, view := computed(view))
        return read_vector(view, "x"), ""
    fit = fit_view(view, purpose, generalised=True)
    unit = 1.0 if fit.degenerate else math.sqrt(fit.dispersion)
    return fit.residuals() * unit, fit.degenerate


def hinges(values: Floats) -> tuple[float, float, float]:
    """Return the lower edge, the middle and the upper edge of Tukey's box."""
    last, depth = len(values) - 1, ((len(values) + 1) // 2 - 1) / 2
    places = np.array([depth, last / 2, last - depth])
    below, above = np.floor(places).astype(int), np.ceil(places).astype(int)
    ordered = np.sort(values)
    lower, middle, upper = (ordered[below] / 2 + ordered[above] / 2).tolist()
    return lower, middle, upper


def outliers(
    x: Fit[Any] | VectorLike, rule: Literal["sd", "iqr"] = "sd", *, factor: float | None = None
) -> Mask:
    """Flag the values of a vector, or a fit's residuals, that lie far from the rest.

    "sd" flags those beyond `factor` (3) standard deviations from the mean, and "iqr" those beyond
    `factor` (1.5) box lengths from a boxplot's box. A missing value is not flagged.
    """
    check_choice("rule", rule, ("sd", "iqr"))
    if factor is not None and not (isinstance(factor, Real) and factor > 0):
        raise ValueError(f"factor must be a positive number, not {factor!r}.")
    values, degenerate = values_of(x, "outliers")
    if degenerate:
        warn(f"{degenerate}, so no residual is an outlier.")
        return np.zeros(len(values), bool)
    result, known = np.zeros(len(values), bool), present(values)
    if rule == "iqr" and len(known):
        lower, _, upper = hinges(known)
        reach = (factor or 1.5) * (upper - lower)
        result = (values < lower - reach) | (values > upper + reach)
    elif (scores := standardised(known)) is not None:
        result[~np.isnan(values)] = abs(scores) > (factor or 3.0)
    return result


@dataclass(frozen=True, repr=False)
class CorrelationTest(TestResult):
    """The t test of a correlation, with its estimate and Fisher's interval."""

    estimate: float = math.nan
    lower: float = math.nan
    upper: float = math.nan


def cor_test(x: VectorLike, y: VectorLike, *, level: float = 0.95) -> CorrelationTest:
    """Test Pearson's correlation of two vectors against zero, on their complete pairs."""
    from scipy.special import ndtri, stdtr

    check_level(level)
    x, y = computed(x), computed(y)
    first = read_vector(x, "x")
    second = read_vector(y, "y", Frame({"x": first if is_frame(x) else x}))
    complete = ~(np.isnan(first) | np.isnan(second))
    a, b = standardised(first[complete]), standardised(second[complete])
    if a is None or b is None or len(a) < 3:
        note = "The test needs three complete pairs, and vectors that vary."
        return CorrelationTest(math.nan, math.nan, note=note)
    df = len(a) - 2
    estimate = min(max(float(np.einsum("i,i", a, b)) / (df + 1), -1.0), 1.0)
    b -= estimate * a  # 1 - estimate**2 would cancel
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = estimate / np.sqrt(np.einsum("i,i", b, b) / (df + 1) / df)
        margin = ndtri((1 - level) / 2) / np.sqrt(df - 1.0)
        lower, upper = np.tanh(np.arctanh(estimate) + np.array([margin, -margin])).tolist()
    pvalue = 2 * float(stdtr(df, -abs(statistic)))
    return CorrelationTest(float(statistic), pvalue, df, estimate, lower, upper)
