"""Figures of what a fit found: its coefficients, and one variable's effect."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.core.canvas import DATA, GUIDE, literal, new_figure
from fastreg.data.parts import Floats
from fastreg.inference.margins import Margins, Population
from fastreg.inference.side_by_side import Column, Names, side_by_side
from fastreg.inference.testable import TestableFit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LABELS, _MOST_LINES, _CURVE_POINTS, _FEW_VALUES = 60, 10, 60, 5
_MOST_PANELS = 36


def _colours(count: int) -> list[str]:
    return [DATA] if count == 1 else [f"C{j}" for j in range(count)]


def _dodges(count: int) -> Floats:
    return (np.arange(count) - (count - 1) / 2) * min(0.2, 0.7 / count)


def _points(axes: Any, places: Floats, tidy: Any, colour: str, label: str, upright: bool) -> None:
    size = 5 if len(places) <= _MOST_LABELS else 2
    if "lower" in tidy:
        bars = axes.vlines if upright else axes.hlines
        bars(places, tidy["lower"], tidy["upper"], color=colour, lw=size / 4)
    both = (places, tidy["estimate"])[:: 1 if upright else -1]
    axes.plot(*both, "o", color=colour, ms=size, label=literal(label))


def _legend(figure: Figure, count: int, title: str | None = None) -> None:
    if count > 1:
        figure.legend(loc="outside lower center", ncols=min(count, 5), frameon=False, title=title)


def _periods(column: Column) -> tuple[str, Floats, Floats] | None:
    """If the rows are one factor's levels and those are numbers, return them and any baseline."""
    design, terms = column.fit._design, column.tidy["term"].unique()
    if len(terms) != 1 or not design.formula or len(column.tidy) < 2:
        return None
    first = design.names.index(column.tidy["name"].iloc[0]) - design.intercept
    axes = design.axes[np.searchsorted(np.cumsum(design.term_widths), first, "right")]
    axis = max(axes, key=lambda own: own.width)
    if not axis.levels or axis.width != len(column.tidy) or sum(a.width > 1 for a in axes) > 1:
        return None
    try:
        levels = np.array(axis.levels, float)
    except (TypeError, ValueError):
        return None
    name = axis.variable.labelled_column or axis.variable.label
    return name, levels[axis.contrasts :], levels[: axis.contrasts]


def _event_study(columns: Sequence[Column], periods: Sequence[Any], null: float) -> Figure:
    from matplotlib.ticker import MaxNLocator

    figure, (axes,) = new_figure(size=(7, 4.4))
    times = np.unique(np.concatenate([np.append(*own[1:]) for own in periods]))
    dodges = _dodges(len(columns)) * np.diff(times).min()
    for column, (_, own, baseline), colour, dodge in zip(
        columns, periods, _colours(len(columns)), dodges, strict=True
    ):
        _points(axes, own + dodge, column.tidy, colour, ": ".join(column.heading), upright=True)
        held = np.append(baseline, own[column.tidy["estimate"].isna()])
        axes.plot(held + dodge, np.full(len(held), null), "o", color=colour, mfc="white", ms=5)
    axes.axhline(null, color=GUIDE, lw=0.8, zorder=0)
    axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 2, 5, 10], integer=not (times % 1).any()))
    axes.set_xlabel(literal(periods[0][0]))
    return figure


def _forest(columns: Sequence[Column], order: list[str], null: float) -> Figure:
    """With too many rows to label, they are in order of size, and only some are labelled."""
    step = -(-len(order) // _MOST_LABELS)
    if step > 1:
        order = [*columns[0].tidy["estimate"].reindex(order).sort_values(ascending=False).index]
    height = 1.4 + len(order) / step * (0.14 if step > 1 else 0.2 + 0.07 * len(columns))
    figure, (axes,) = new_figure(size=(7, min(height, 14)))
    for own, colour, dodge in zip(
        columns, _colours(len(columns)), _dodges(len(columns)), strict=True
    ):
        places = np.arange(len(order)) + dodge
        _points(
            axes, places, own.tidy.reindex(order), colour, ": ".join(own.heading), upright=False
        )
    axes.axvline(null, color=GUIDE, lw=0.8, zorder=0)
    axes.set_yticks(range(0, len(order), step), [*map(literal, order[::step])])
    axes.tick_params("y", length=0, labelsize="x-small" if step > 1 else None)
    axes.set_ylim(len(order) - 1 + 0.6 * step, -0.6 * step)
    return figure


def _ratio_scale(axis: Any) -> None:
    from matplotlib.ticker import MaxNLocator, NullLocator

    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    low, high = axis.get_view_interval()
    if high / low < 5:
        axis.set_major_locator(MaxNLocator(6))
    elif high / low < 1000:
        axis.get_major_locator().set_params(subs=(1, 2, 5))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:g}")


def coefficients_figure(
    fits: Any, terms: Names, drop: Names, level: float, exponentiate: bool
) -> Figure:
    columns, order = side_by_side(fits, terms, drop, level, exponentiate)
    if terms is None:  # intercepts and thresholds are on another scale than slopes
        slopes = {n for own in columns for n in own.fit._design.names[own.fit._design.intercept :]}
        columns = [own._replace(tidy=own.tidy[own.tidy["name"].isin(slopes)]) for own in columns]
    if not (columns := [own for own in columns if len(own.tidy)]):
        raise ValueError("There are no coefficients to draw; name some with terms=.")
    order = [label for label in order if any(label in own.tidy.index for own in columns)]
    if is_timed := all(periods := [*map(_periods, columns)]):
        figure = _event_study(columns, periods, float(exponentiate))
    else:
        figure = _forest(columns, order, float(exponentiate))
    axis = figure.axes[0].yaxis if is_timed else figure.axes[0].xaxis
    interval = f", with its {100 * level:g}% interval" * any("lower" in own.tidy for own in columns)
    axis.set_label_text(literal(("Ratio" if exponentiate else "Estimate") + interval))
    if exponentiate:
        _ratio_scale(axis)
    _legend(figure, len(columns))
    return figure


def quantiles_figure(fits: Any, taus: Floats, terms: Names, drop: Names, level: float) -> Figure:
    order = side_by_side(fits[0], terms, drop, level, False)[1]
    if not 0 < len(order) <= _MOST_PANELS:
        raise ValueError(
            f"That would be {len(order):,} panels; choose 1 to {_MOST_PANELS} with terms=."
        )
    n_columns = min(len(order), max(3, math.ceil(math.sqrt(len(order)))))
    n_rows, rising = -(-len(order) // n_columns), np.argsort(taus)
    figure, panels = new_figure(n_rows, n_columns, (1 + 2.9 * n_columns, 0.8 + 2.3 * n_rows))
    limits, marker = fits.conf_int(level)[:, rising], "o" if len(taus) < 30 else ""
    for axes, label in zip(panels, order, strict=False):
        j = fits._shown.names.index(label)
        axes.fill_between(taus[rising], *limits[j].T, color=DATA, alpha=0.2, lw=0)
        axes.plot(taus[rising], fits.coef[j, rising], color=DATA, marker=marker, ms=3)
        axes.set(ylim=axes.get_ylim(), title=literal(label, 30))
        axes.axhline(0.0, color=GUIDE, lw=0.8, zorder=0)
    for axes in panels[len(order) :]:
        axes.remove()
    figure.supxlabel(literal(f"Quantile τ of {fits._design.response}"), fontsize="medium")
    figure.supylabel(literal(f"Estimate, with its {100 * level:g}% band"), fontsize="medium")
    return figure


def effect_figure(fit: Any, variable: str, by: Any, at: Any, level: float, data: Any) -> Figure:
    if not isinstance(fit, TestableFit):
        raise TypeError(f"plots.effect needs a fit with standard errors, not {type(fit).__name__}.")
    margins, seen = Margins(Population(fit, data)), np.zeros(0)
    if (focus := margins.one(variable)).levels is None and at is None:
        at = np.unique(seen := margins.typical_values(focus))
        at = np.linspace(at[0], at[-1], _CURVE_POINTS) if len(at) > _FEW_VALUES else at
    means = fit.marginal_means(variable, at=at, by=by, level=level, data=data)
    if fit._parameters.means is not None and (means["estimate"] >= 0).all():
        is_chance = fit._parameters.classes or fit._family.is_classifier  # type: ignore[attr-defined]
        means[["lower", "upper"]] = means[["lower", "upper"]].clip(0, 1 if is_chance else None)
    *keys, _ = range(means.index.nlevels)
    lines = means.groupby(level=keys if len(keys) > 1 else 0, sort=False) if keys else [("", means)]
    if len(lines) > _MOST_LINES:
        raise ValueError(f"That would be {len(lines):,} lines; draw 1 to {_MOST_LINES}.")
    figure, (axes,) = new_figure(size=(7, 4.6))
    values = means.index.unique(-1)
    is_curve = focus.levels is None and len(values) > _FEW_VALUES
    for (key, own), colour, dodge in zip(
        lines, _colours(len(lines)), _dodges(len(lines)), strict=True
    ):
        label = ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)
        if is_curve:
            axes.plot(values, own["estimate"], color=colour, lw=1.8, label=literal(label))
            axes.fill_between(values, own["lower"], own["upper"], color=colour, alpha=0.2, lw=0)
        else:
            _points(axes, np.arange(len(values)) + dodge, own, colour, label, upright=True)
    if is_curve:
        style = {"color": GUIDE, "alpha": 0.3, "transform": axes.get_xaxis_transform()}
        axes.plot(seen, np.full(len(seen), 0.012), "|", ms=6, **style)
    else:
        step = -(-len(values) // _MOST_LABELS)
        ticks = [literal(f"{v:g}" if isinstance(v, float) else v, 24) for v in values[::step]]
        is_crowded = len(ticks) * (max(map(len, ticks)) + 2) > 80
        axes.set_xticks(range(0, len(values), step), ticks, rotation=90 * is_crowded)
        axes.tick_params("x", labelsize="x-small" if len(ticks) > 30 else None)
        axes.set_xlim(-0.6 * step, len(values) - 1 + 0.6 * step)
    kind = "probability of" if fit._parameters.classes else "predicted"
    axes.set(xlabel=literal(focus.label), ylabel=literal(f"Average {kind} {fit._design.response}"))
    _legend(figure, len(lines), literal(", ".join(means.index.names[:-1])))
    return figure
