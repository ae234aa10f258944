"""Data with a fitted curve and its bands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from fastreg.data.parts import Floats, Mask
from fastreg.report.figures.canvas import MODEL, literal, new_figure
from fastreg.report.figures.cloud import MOST_POINTS, draw_cloud, halo

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Line(NamedTuple):
    rows: Mask | slice  # of the data that it describes
    centre: Floats
    bands: Mapping[str, tuple[Floats, Floats]]  # by label, the narrowest first


class Curve(NamedTuple):
    x_name: str
    y_name: str
    x: Floats  # of the data, NaN on rows that the fit did not use
    y: Floats
    grid: Floats
    lines: Mapping[str, Line]  # by label
    held: Mapping[str, str]  # the value at which each other variable is held


def curve_figure(curve: Curve) -> Figure:
    figure, (axes,) = new_figure(size=(7, 4.8))
    alone = len(curve.lines) == 1
    one_cloud = alone or len(curve.x) > MOST_POINTS
    if one_cloud:
        draw_cloud(axes, curve.x, curve.y)
    for number, (name, line) in enumerate(curve.lines.items()):
        colour = MODEL if alone else f"C{number}"
        if not one_cloud:
            x, y = curve.x[line.rows], curve.y[line.rows]
            axes.scatter(x, y, s=10, color=colour, alpha=0.5, linewidths=0)
        style = {"color": colour, "lw": 1.8, "path_effects": halo(3.2)}
        axes.plot(curve.grid, line.centre, label=literal(name), **style)
        for (label, band), alpha in zip(line.bands.items(), (0.3, 0.12), strict=False):
            shown = label if number == 0 else None
            axes.fill_between(curve.grid, *band, color=colour, alpha=alpha, lw=0, label=shown)
    axes.set(xlabel=literal(curve.x_name), ylabel=literal(curve.y_name))
    if curve.held:
        held = ", ".join(f"{name} = {value}" for name, value in curve.held.items())
        axes.set_title(literal(f"Curve at {held}", 95), loc="left", fontsize="small")
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    return figure
