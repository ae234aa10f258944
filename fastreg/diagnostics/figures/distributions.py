"""Figures of data: one vector at a time, or every pair of columns."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.core.canvas import DATA, GUIDE, MODEL, literal, new_figure
from fastreg.data.parts import Floats
from fastreg.diagnostics.figures.cloud import (
    MOST_POINTS,
    Quantiles,
    draw_cloud,
    draw_points,
    draw_qq,
    even_bins,
    halo,
    limits,
    lowess,
)
from fastreg.diagnostics.survey import sample_rows
from fastreg.diagnostics.vectors import cor_test, hinges, present

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BINS = 100
_SAMPLE_SIZE = 2000
_FILL = "#a9c8e0"


def _distinct(values: Floats) -> Floats:
    """Return the values, less those that would be drawn on top of another."""
    if len(values) <= MOST_POINTS:
        return values
    quantiles = Quantiles(limits(values))
    quantiles.add(values, values)
    return np.unique(quantiles.ranked()[0])


def _draw_histogram(axes: Any, values: Floats, bins: Any, most_bins: int = _MOST_BINS) -> Floats:
    """Draw the bars, and mark the values in any that are too low to see. Returns the edges."""
    ends = limits(values)
    if bins is None:
        ends, bins = even_bins(values, int(np.clip(2 * len(values) ** (1 / 3), 10, most_bins)))
    counts, edges = np.histogram(values, bins, ends)
    axes.stairs(counts, edges, fill=True, facecolor=_FILL, edgecolor=DATA, linewidth=1)
    if (faint := (counts > 0) & (counts < counts.max() / 200)).any():
        marks = _distinct(values)
        places = np.clip(np.searchsorted(edges, marks, "right") - 1, 0, len(counts) - 1)
        marks = marks[faint[places]]
        axes.plot(marks, np.zeros(len(marks)), linestyle="", marker=2, color=DATA, zorder=3)
    return edges


def histogram_figure(values: Floats, name: str, bins: Any) -> Figure:
    figure, (axes,) = new_figure()
    edges = _draw_histogram(axes, values, bins)
    if len(values) > 1 and (sd := values.std(ddof=1)) and np.allclose(*np.diff(edges)[[0, -1]]):
        x = np.linspace(edges[0], edges[-1], 400)
        height = len(values) * (edges[1] - edges[0]) / (sd * np.sqrt(2 * np.pi))
        curve = height * np.exp(-(((x - values.mean()) / sd) ** 2) / 2)
        axes.plot(x, curve, color=MODEL, linewidth=1.5, label="Normal with the same mean and SD")
        figure.legend(loc="outside upper right", frameon=False, fontsize="small")
    axes.set(xlabel=literal(name), ylabel="Rows")
    return figure


def boxplot_figure(groups: Mapping[str, Floats], name: str) -> Figure:
    figure, (axes,) = new_figure(size=(6.4, 1.4 + 0.5 * len(groups)))
    boxes = []
    for place, (label, values) in enumerate(groups.items(), 1):
        lower, middle, upper = hinges(values)
        reach = 1.5 * (upper - lower)
        inside = (values >= lower - reach) & (values <= upper + reach)
        whiskers = {"whislo": values[inside].min(), "whishi": values[inside].max()}
        boxes.append({"q1": lower, "med": middle, "q3": upper, "label": literal(label), **whiskers})
        far = _distinct(values[~inside])
        draw_points(axes, far, np.full(len(far), place))
    is_recent = "orientation" in inspect.signature(axes.bxp).parameters  # from matplotlib 3.10
    sideways = {"orientation": "horizontal"} if is_recent else {"vert": False}
    styles = {"boxprops": {"facecolor": _FILL, "edgecolor": DATA}, "medianprops": {"color": MODEL}}
    axes.bxp(boxes, widths=0.55, showfliers=False, patch_artist=True, **styles, **sideways)
    axes.set(xlabel=literal(name), ylim=(len(groups) + 0.6, 0.4))
    return figure


def qq_figure(values: Floats, name: str) -> Figure:
    figure, (axes,) = new_figure(size=(5.2, 4.6))
    if len(values) <= MOST_POINTS:
        draw_qq(axes, np.sort(values), np.arange(1.0, len(values) + 1), len(values), values)
    else:
        quantiles = Quantiles(limits(values))
        quantiles.add(values, values)
        sample = values[sample_rows(len(values), len(values), 50 * _SAMPLE_SIZE)]
        draw_qq(axes, *quantiles.ranked(), sample)
    axes.set_ylabel(literal(name))
    return figure


def pairs_figure(columns: Mapping[str, Floats]) -> Figure:
    names, vectors, k = list(columns), list(columns.values()), len(columns)
    side = max(1.7 * k, 5) if k <= 7 else 12
    figure, panels = new_figure(k, k, size=(side, side))
    # Laying out this many axes by their labels would take longer than drawing them.
    figure.set_layout_engine(None)
    figure.subplots_adjust(0.7 / side, 0.5 / side, 1 - 0.2 / side, 1 - 0.2 / side, 0.08, 0.08)
    ends = [even_bins(vector, _MOST_BINS)[0] for vector in vectors]
    ends = [(low - (high - low) / 20, high + (high - low) / 20) for low, high in ends]
    for i, j in itertools.product(range(k), repeat=2):
        axes, x, y = panels[i * k + j], vectors[j], vectors[i]
        if i < j:
            _write_correlation(axes, x, y)
            continue
        if i == j:
            _draw_histogram(axes, present(x), None, 40)
            axes.set(ylim=(0, 1.3 * axes.get_ylim()[1]), yticks=[])
            name = literal(names[i], 18)
            axes.text(0.5, 0.97, name, ha="center", va="top", transform=axes.transAxes)
        else:
            draw_cloud(axes, x, y, (70, 70))
            rows = sample_rows(len(x), len(x), _SAMPLE_SIZE)
            rows = rows[~np.isnan(x[rows] + y[rows])]
            axes.plot(*lowess(x[rows], y[rows], 0), color=MODEL, lw=1.2, path_effects=halo(2.4))
            axes.set_ylim(ends[i])
        axes.set_xlim(ends[j])
        axes.locator_params(nbins=3, axis="x" if i == j else "both")
        axes.tick_params(labelsize="x-small", labelbottom=i == k - 1, labelleft=j == 0)
    return figure


def _write_correlation(axes: Any, x: Floats, y: Floats) -> None:
    r = cor_test(x, y).estimate
    strength = 0.0 if np.isnan(r) else abs(r)
    axes.set_axis_off()
    axes.text(
        0.5,
        0.5,
        "NA" if np.isnan(r) else f"{round(r, 2) + 0.0:.2f}",
        ha="center",
        va="center",
        fontsize=10 + 12 * strength,
        color=MODEL if strength > 0.7 else GUIDE if strength < 0.3 else "black",
    )
