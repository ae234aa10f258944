"""Data with a fitted curve and its bands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from fastreg.data.parts import Floats
from fastreg.report.figures.canvas import MODEL, literal, new_figure
from fastreg.report.figures.cloud import draw_cloud, halo

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Curve(NamedTuple):
    x_name: str
    y_name: str
    x: Floats  # of the data, NaN on rows that the fit did not use
    y: Floats
    grid: Floats
    centre: Floats
    bands: Mapping[str, tuple[Floats, Floats]]  # by label, the narrowest first
    held: Mapping[str, str]  # the value at which each other variable is held


def curve_figure(curve: Curve) -> Figure:
    figure, (axes,) = new_figure(size=(7, 4.8))
    draw_cloud(axes, curve.x, curve.y)
    axes.plot(curve.grid, curve.centre, color=MODEL, lw=1.8, label="Fit", path_effects=halo(3.2))
    for (label, band), alpha in zip(curve.bands.items(), (0.3, 0.12), strict=False):
        axes.fill_between(curve.grid, *band, color=MODEL, alpha=alpha, linewidth=0, label=label)
    axes.set(xlabel=literal(curve.x_name), ylabel=literal(curve.y_name))
    if curve.held:
        held = ", ".join(f"{name} = {value}" for name, value in curve.held.items())
        axes.set_title(literal(f"Curve at {held}", 95), loc="left", fontsize="small")
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    return figure
