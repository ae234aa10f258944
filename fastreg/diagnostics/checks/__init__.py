"""The verdicts of `check()`.

A check fails only if the departure is both unlikely by chance and large enough to matter. With
few rows the first condition binds, and with millions the second.
"""

from __future__ import annotations

from typing import Any

from fastreg.diagnostics.checks import generalised, model, residuals, rows
from fastreg.diagnostics.checks.evidence import Evidence
from fastreg.diagnostics.checks.finding import Finding
from fastreg.diagnostics.subject import Subject

_LINEAR = {
    "linearity": residuals.linearity,
    "normality": residuals.normality,
    "independence": residuals.independence,
    "equal variance": residuals.equal_variance,
}
_GENERALISED = {
    "dispersion": generalised.dispersion,
    "link": residuals.linearity,
    "calibration": generalised.calibration,
}
_ROWS = {"outliers": rows.outliers, "influence": rows.influence, "leverage": rows.leverage}


def run_checks(subject: Subject, order_by: Any) -> dict[str, Finding]:
    """Return each check's finding, by name."""
    findings, of_residuals = {"sample size": model.sample_size(subject)}, _LINEAR | _ROWS
    if subject.generalised is not None:
        if order_by is not None:
            raise ValueError("order_by is for least squares; no check of a GLM depends on order.")
        findings["separation"] = generalised.separation(subject.generalised)
        of_residuals = _GENERALISED | _ROWS
    order = None if order_by is None else subject.ordered(order_by)
    if subject.degenerate:
        findings["residuals"] = model.no_residuals(subject)
        findings |= dict.fromkeys(of_residuals, Finding(None, (f"{subject.degenerate}.",)))
    else:
        evidence = Evidence(subject, order)
        findings |= {name: check(evidence) for name, check in of_residuals.items()}
    return findings | {"collinearity": model.collinearity(subject)}
