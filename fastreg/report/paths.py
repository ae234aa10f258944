"""Penalised paths and fits as text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastreg.report.document import Document, Table, number
from fastreg.solvers.paths.results import Curve, Trace

_SHOWN_LAMBDAS = 10


def _explained(deviance: float, null_deviance: float) -> str:
    return f"{max(1 - deviance / null_deviance, 0.0):.1%}" if null_deviance else "NA"


def path_report(
    heading: str,
    trace: Trace,
    null_deviance: float,
    curve: Curve | None,
    choices: Mapping[str, int],
) -> Document:
    """Return evenly spaced λ, and those that cross-validation chooses."""
    count = len(trace.lambdas)
    shown = np.union1d(np.linspace(0, count - 1, _SHOWN_LAMBDAS).round(), [*choices.values()])
    header, rows = ["Lambda", "Nonzero", "Explained"], []
    for k in shown.astype(int).tolist():
        row = [number(trace.lambdas[k]), f"{np.count_nonzero(trace.coefs[k, 1:]):,}"]
        row.append(_explained(trace.deviance[k], null_deviance))
        if curve is not None:
            rules = ", ".join(rule for rule, index in choices.items() if index == k)
            row += [number(curve.mean[k]), number(curve.se[k]), rules]
        rows.append(row)
    header += [] if curve is None else ["CV error", "SE", ""]
    note = [f"({len(rows)} of {count:,} values of lambda)"] * (len(rows) < count)
    return Document([[heading], [Table(header, rows, left=(5,)), *note]])


def fit_report(heading: str, fit: Any, most_rows: int | None) -> Document:
    """Return a penalised fit's coefficients that are not zero."""
    kept = np.flatnonzero(fit.coef).tolist()
    n_slopes = np.count_nonzero(fit.coef[fit.intercept :])
    chosen = f", chosen by {fit.rule!r}" if fit.rule else ""
    facts = [
        f"Lambda {number(fit.lam)}{chosen}; {n_slopes:,} of {len(fit.coef) - fit.intercept:,} "
        "slopes are not zero",
        f"{_explained(fit.deviance, fit.null_deviance)} of the deviance of {fit.nobs:,} rows is "
        "explained"
        + (f"; {fit.n_dropped:,} incomplete rows were dropped" if fit.n_dropped else ""),
    ]
    names = fit.names
    rows = [(names[j], number(fit.coef[j], 5)) for j in kept[:most_rows]]
    more = [f"... and {len(kept) - len(rows):,} more"] * (len(rows) < len(kept))
    return Document([[heading, *facts], [Table(("", "Estimate"), rows), *more]])
