"""Describing each kind of fit to the diagnostics."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from fastreg.data.device import on_host
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.diagnostics.fit_view import FitView, Generalised, Observed
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.passes.driver import on_first_chunk

_ROUNDING = 8 * EPSILON
_OFFSET_ROWS = 1000
_NO_DF = "There are no more rows than coefficients"
_PERFECT = "The fit is perfect but for rounding"


def total_weight(fit: Any) -> float:
    return fit._total_working_weight if hasattr(fit, "family") else fit._state.moments.total_weight


def view_of(fit: Any, purpose: str) -> FitView:
    """The result does not refer to the fit, so that neither keeps the other alive."""
    training, generalised = fit._rows_for(purpose), None
    if training.rows.stream is not None:
        training.rows.stream.require_rereading(purpose)
    if hasattr(fit, "family"):
        dispersion, degenerate = fit.dispersion, _generalised_degeneracy(fit)
        observe = partial(_observe, fit._family)
        family, outcomes = fit._family, fit._state.outcomes
        is_binary = family.is_classifier and family.fixed_dispersion
        is_binary &= not (outcomes.fractional or training.data.has_counts)
        generalised = Generalised(
            family,
            fit.converged,
            fit.separated,
            observe,
            is_binary,
            outcomes.weight,
        )
    else:
        dispersion, degenerate = fit.sigma**2, _linear_degeneracy(fit, training.rows)
    return FitView(
        design=fit._design,
        source=training.data.source,
        rows=training.rows,
        solution=fit._solution,
        nobs=fit.nobs,
        total_weight=total_weight(fit),
        deviance=fit.deviance,
        dispersion=dispersion,
        degenerate=degenerate if fit.df_resid else _NO_DF,
        robust=fit._covariance.description,
        generalised=generalised,
        cluster=fit._covariance.cluster,
    )


def _linear_degeneracy(fit: Any, rows: Rows) -> str:
    if math.isnan(fit.r2):
        return "The response is constant"
    moments, slopes = fit._state.moments, abs(fit._solution.coef[1:])
    norms = moments.norms
    response = norms[-1] + _typical_offset(rows) * math.sqrt(moments.total_weight)
    # Rounding comes from our own arithmetic, and from that which made the response.
    noise = _ROUNDING * (response + (slopes * np.sqrt(moments.products.diagonal()[1:-1])).sum())
    noise += EPSILON * (slopes * norms[1:-1]).sum()
    return _PERFECT if math.sqrt(fit.deviance) <= noise else ""


def _typical_offset(rows: Rows) -> float:
    """Only the order of magnitude matters, so the first rows will do."""
    if rows.offset is None:
        return 0.0
    if rows.stream is not None:
        return on_first_chunk(rows, _typical_offset)
    sizes = abs(on_host(take(rows.offset, 0, min(rows.n_rows, _OFFSET_ROWS))).astype(float))
    sizes = sizes[np.isfinite(sizes)]
    return float(np.median(sizes)) if len(sizes) else 0.0


def _generalised_degeneracy(fit: Any) -> str:
    if fit.on_boundary:
        return "The fit is on the boundary"
    if not fit.converged:
        return "Some estimates are not finite" if fit.separated else "The fit did not converge"
    if fit._family.fixed_dispersion:
        return "" if fit.deviance > _ROUNDING * total_weight(fit) else _PERFECT
    # Residuals this small beside the predictor are within the solver's tolerance.
    solution = fit._solution
    size = abs(solution.effects).sum() + abs(solution.coef[0]) * math.sqrt(total_weight(fit))
    return "" if math.sqrt(solution.rss) > 1e-13 * size else _PERFECT


def _observe(family: Any, rows: Rows, predictor: Floats, start: int, stop: int) -> Observed:
    assert rows.response is not None
    response, prior = take(rows.response, start, stop).astype(float), np.ones_like(predictor)
    if rows.weights is not None:
        prior *= take(rows.weights, start, stop)
    found = family.rows(response, prior, predictor)
    return Observed(
        response,
        prior,
        found.mean,
        found.variance,
        found.working_weight,
        found.pearson,
        found.deviance_residual,
    )
