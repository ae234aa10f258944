"""The verdicts of `check()`.

A check fails only if the departure is both unlikely by chance and large enough to matter. With
few rows the first condition binds, and with millions the second.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fastreg.diagnostics.checks import design_checks, glm_checks, residual_checks, row_checks
from fastreg.diagnostics.checks.evidence import Evidence
from fastreg.diagnostics.checks.finding import Finding
from fastreg.diagnostics.fit_view import FitView

_LINEAR = {
    "linearity": residual_checks.linearity,
    "normality": residual_checks.normality,
    "independence": residual_checks.independence,
    "equal variance": residual_checks.equal_variance,
    "robust fit": lambda evidence: evidence.masking.judge(evidence.drawn),
}
_GENERALISED = {
    "dispersion": glm_checks.dispersion,
    "link": residual_checks.linearity,
    "calibration": glm_checks.calibration,
}
_ROWS = {
    "outliers": row_checks.outliers,
    "influence": row_checks.influence,
    "leverage": row_checks.leverage,
}


def run_checks(view: FitView, order_by: Any) -> dict[str, Finding]:
    """Return each check's finding, by name."""
    family, evidence = view.generalised, None
    if family is not None and order_by is not None:
        raise ValueError("order_by is for least squares; no check of a GLM depends on order.")
    whole = view = replace(view, counts_rows=bool(family and family.is_binary))
    if (stream_rows := view.rows).stream is not None:
        if order_by is not None:
            stream_rows.require_host("order_by")
        if family is None and residual_checks.needs_every_row(view):
            view = view.on(stream_rows.collected())  # type: ignore[attr-defined]
    order = None if order_by is None else view.ordered(order_by)
    if not view.degenerate:
        evidence = Evidence(view, order, whole)
    findings = {"sample size": design_checks.sample_size(view, evidence)}
    if family is not None:
        findings["separation"] = glm_checks.separation(family)
    is_finite = family is None or family.converged or not view.degenerate
    if view.degenerate and is_finite:
        findings["residuals"] = design_checks.no_residuals(view)
    undefined = Finding(None, (f"{view.degenerate}.",))
    for name, check in ((_LINEAR if family is None else _GENERALISED) | _ROWS).items():
        findings[name] = undefined if evidence is None else check(evidence)
    return findings | {"collinearity": design_checks.collinearity(view) if is_finite else undefined}
