"""The verdicts of `check()`.

A check fails only if the departure is both unlikely by chance and large enough to matter. With
few rows the first condition binds, and with millions the second.
"""

from __future__ import annotations

from dataclasses import replace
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
    family, evidence = subject.generalised, None
    if family is not None and order_by is not None:
        raise ValueError("order_by is for least squares; no check of a GLM depends on order.")
    whole = subject = replace(subject, counts_rows=bool(family and family.is_binary))
    if (stream_rows := subject.rows).stream is not None:
        if order_by is not None:
            stream_rows.require_host("order_by")
        if family is None and residuals.needs_every_row(subject):
            subject = subject.on(stream_rows.collected())  # type: ignore[attr-defined]
    order = None if order_by is None else subject.ordered(order_by)
    if not subject.degenerate:
        evidence = Evidence(subject, order, whole)
    findings = {"sample size": model.sample_size(subject, evidence)}
    if family is not None:
        findings["separation"] = generalised.separation(family)
    is_finite = family is None or family.converged
    if subject.degenerate and is_finite:
        findings["residuals"] = model.no_residuals(subject)
    undefined = Finding(None, (f"{subject.degenerate}.",))
    for name, check in ((_LINEAR if family is None else _GENERALISED) | _ROWS).items():
        findings[name] = undefined if evidence is None else check(evidence)
    return findings | {"collinearity": model.collinearity(subject) if is_finite else undefined}
