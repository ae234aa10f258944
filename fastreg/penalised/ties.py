"""The coefficients that a path reports, where rounding or a tie would leave them to the solver.

Adding the same to all of a factor's levels, or to all the classes, changes no fitted value. If the
penalty allows a range of such shifts, the middle one is taken, so that neither the order of levels
nor the solver decides.
"""

from __future__ import annotations

import numpy as np

from fastreg.data.design import Design
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.penalised.penalty import Settings, Trace

_TIED, _AT_BOUND = 1e-9, 1e-13


def _weighted_medians(values: Floats, weights: Floats) -> Floats:
    """Return for each row of optimal `values` the middle of the s that minimise Σ w |value − s|."""
    result, half = np.zeros(len(values)), weights.sum() / 2
    for k, own in enumerate(values):
        if max(weights[own > 0].sum(), weights[own < 0].sum()) >= half * (1 - _TIED):
            running = np.cumsum(weights[order := np.argsort(own)])
            result[k] = own[
                order[running.searchsorted([half * (1 - _TIED), half * (1 + _TIED)])]
            ].mean()
    return result


def _centre_classes(settings: Settings, trace: Trace, is_free: Mask) -> None:
    intercepts, slopes = trace.coefs[:, 0], trace.coefs[:, 1:]
    intercepts -= intercepts.mean(axis=1, keepdims=True)
    is_corner = settings.l1_ratio == settings.power == 1
    for lam, own in zip(trace.lambdas, slopes, strict=True):
        columns = np.flatnonzero(own.any(axis=1) & is_free)
        shifts, has_none = own[columns].mean(axis=1), settings.factors[columns] * lam == 0
        if is_corner and (settings.blocks is None or own.shape[1] == 2):
            shifts = np.where(has_none, shifts, np.median(own[columns], axis=1))
        else:
            shifts *= has_none
        own[columns] -= shifts[:, None]


def _centre_levels(settings: Settings, trace: Trace, columns: Integers) -> None:
    assert trace.spreads is not None
    factors, spreads = settings.factors[columns], trace.spreads[columns]
    weights = (factors if factors.any() else 1.0) * (
        spreads if settings.standardize else 1 + 0 * spreads
    )
    is_lasso = settings.l1_ratio == settings.power == 1 and settings.blocks is None
    for coef, lam in zip(trace.coefs, trace.lambdas, strict=True):
        if is_lasso or not (lam and factors.any()):
            by_column = coef.reshape(len(coef), -1)
            shifts = _weighted_medians(by_column[columns + 1].T, weights)
            by_column[columns + 1] -= shifts
            by_column[0] += shifts


def _put_on_bounds(design: Design, settings: Settings, trace: Trace) -> None:
    for coef in trace.coefs:
        slopes = coef[1:].reshape(len(coef) - 1, -1)
        lower, upper = settings.limits()[..., None]
        for bound in lower, upper:
            np.copyto(slopes, bound, where=abs(slopes - bound) <= _AT_BOUND * abs(slopes))
        if (is_outside := ((slopes < lower) | (slopes > upper)) & (slopes == 0)).any():
            name = design.names[design.intercept + is_outside.any(axis=1).argmax()]
            raise ValueError(
                f"The bounds keep the slope of {name!r} from zero, but that column is constant or "
                "left out. Drop it, or its bounds."
            )


def settle_ties(design: Design, settings: Settings, trace: Trace) -> None:
    """Change the trace's coefficients in place."""
    has_factors = bool(getattr(design, "levels", None)) and design.intercept
    if settings.is_bounded:
        _put_on_bounds(design, settings, trace)
    if not has_factors and trace.coefs.ndim == 2:
        return
    is_free = np.isinf(settings.limits()).all(axis=0) & (settings.factors < np.inf)
    if trace.coefs.ndim == 3:
        _centre_classes(settings, trace, is_free)
    first = 0
    for axes, width in zip(design.axes, design.term_widths, strict=True) if has_factors else ():  # type: ignore[attr-defined]
        span, first = slice(first, first + width), first + width
        if all(axis.levels and not axis.contrasts for axis in axes) and is_free[span].all():
            assert trace.spreads is not None
            if len(columns := np.flatnonzero(trace.spreads[span]) + span.start):
                _centre_levels(settings, trace, columns)
