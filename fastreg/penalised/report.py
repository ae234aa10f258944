"""Penalised paths and fits as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.core.canvas import DATA, GUIDE, MODEL, literal, new_figure
from fastreg.core.document import Document, Table, number
from fastreg.penalised.penalty import Trace
from fastreg.penalised.tuning import CvCurve

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_LAMBDAS = 10


def _explained(deviance: float, null_deviance: float) -> str:
    return f"{max(1 - deviance / null_deviance, 0.0):.1%}" if null_deviance > 0 else "NA"


def path_report(
    heading: str,
    null_deviance: float,
    trace: Trace,
    curve: CvCurve | None,
    score: str,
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
    header += [] if curve is None else [f"CV {score}", "SE", ""]
    note = [f"({len(rows)} of {count:,} values of lambda)"] * (len(rows) < count)
    return Document([[heading], [Table(header, rows, left=(5,)), *note]])


def fit_report(heading: str, fit: Any, names: Sequence[str], most_rows: int | None) -> Document:
    """Return a penalised fit's coefficients that are not zero."""
    kept, slopes = np.flatnonzero(fit.coef).tolist(), fit.coef[fit.intercept :]
    chosen = f", chosen by {fit.rule!r}" if fit.rule else ""
    facts = [
        f"Lambda {number(fit.lam)}{chosen}; {np.count_nonzero(slopes):,} of {slopes.size:,} "
        "slopes are not zero",
        f"{_explained(fit.deviance, fit.null_deviance)} of the deviance of {fit.nobs:,} rows is "
        "explained"
        + (f"; {fit.n_dropped:,} incomplete rows were dropped" if fit.n_dropped else ""),
    ]
    rows = [(names[j], number(fit.coef.flat[j], 5)) for j in kept[:most_rows]]
    more = [f"... and {len(kept) - len(rows):,} more"] * (len(rows) < len(kept))
    return Document([[heading, *facts], [Table(("", "Estimate"), rows), *more]])


_MOST_NAMED = 10
_MOST_DRAWN = 500


def path_figure(
    title: str,
    names: Sequence[str],
    trace: Trace,
    curve: CvCurve | None,
    score: str,
    choices: Mapping[str, int],
) -> Figure:
    n_panels, lambdas = 1 if curve is None else 2, trace.lambdas
    figure, panels = new_figure(1, n_panels, size=(2.4 + 4.4 * n_panels, 4.4))
    _draw_coefficients(panels[0], names, trace)
    label = "Coefficient" if trace.spreads is None else "Coefficient × the column's SD"
    panels[0].set(title=f"{title} path", ylabel=label)
    if curve is not None:
        band = curve.mean - curve.se, curve.mean + curve.se
        panels[1].fill_between(lambdas, *band, color=DATA, alpha=0.2, linewidth=0)
        panels[1].plot(lambdas, curve.mean, ".-", color=DATA, markersize=3)
        panels[1].set(title="Cross-validation", ylabel=f"Held-out {score} ± 1 SE")
    for axes in panels:
        for (rule, index), style in zip(choices.items(), ("--", ":"), strict=False):
            label = f"{rule}: λ = {lambdas[index]:.3g}"
            axes.axvline(lambdas[index], color=MODEL, linestyle=style, linewidth=1, label=label)
        if lambdas[-1] > 0:
            axes.set_xscale("log")
        elif lambdas[0] > 0:
            axes.set_xscale("symlog", linthresh=lambdas[lambdas > 0][-1])
        axes.set_xlabel("λ")
        axes.invert_xaxis()
    if choices:
        panels[1].legend(frameon=False)
    return figure


def _draw_coefficients(axes: Any, names: Sequence[str], trace: Trace) -> None:
    """Draw the columns that enter, and name those that enter first."""
    slopes, marker = trace.coefs[:, 1:], "o" if len(trace.lambdas) == 1 else ""
    if trace.spreads is not None:
        slopes = (slopes.swapaxes(1, -1) * trace.spreads).swapaxes(1, -1).reshape(len(slopes), -1)
    order = np.lexsort((-abs(slopes).max(axis=0), -np.count_nonzero(slopes, axis=0)))
    order = order[: min(np.count_nonzero(slopes.any(axis=0)), _MOST_DRAWN)]
    axes.axhline(0, color=GUIDE, linewidth=0.6)
    if len(others := order[_MOST_NAMED:]):
        axes.plot(trace.lambdas, slopes[:, others], color=GUIDE, lw=0.5, alpha=0.5, marker=marker)
    if len(named := order[:_MOST_NAMED]):
        lines = axes.plot(trace.lambdas, slopes[:, named], marker=marker)
        labels = [literal(names[j], 24) for j in named]
        place = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
        axes.legend(lines, labels, frameon=False, fontsize="small", **place)
