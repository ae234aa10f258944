"""The tables of subset selection, validation and comparison, as documents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.core.canvas import DATA, GUIDE, MODEL, literal, new_figure
from fastreg.core.document import Table, number
from fastreg.data.parts import Floats, Mask

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 60
_MOST_STARRED_SIZES = 30


def number_table(
    corner: str, labels: Sequence[Any], columns: Mapping[str, Any], digits: int = 5
) -> list[str | Table]:
    rows = [
        [str(label), *(number(float(values[i]), digits) for values in columns.values())]
        for i, label in enumerate(labels[:_MOST_ROWS])
    ]
    return [Table([corner, *columns], rows), *_more(len(labels) - _MOST_ROWS, "rows")]


def asterisk_table(names: Sequence[str], sizes: Sequence[int], which: Mask) -> list[str | Table]:
    """Mark the sizes of model that have each predictor. Names run down, where there is room."""
    shown = which[:_MOST_STARRED_SIZES]
    used = [(name, column) for name, column in zip(names, shown.T, strict=True) if column.any()]
    rows = [[name, *("*" * bool(mark) for mark in column)] for name, column in used]
    header = ["size", *map(str, sizes[:_MOST_STARRED_SIZES])]
    return [Table(header, rows), *_more(len(sizes) - _MOST_STARRED_SIZES, "sizes")]


def _more(count: int, things: str) -> list[str]:
    return [f"... and {count:,} more {things}"] * (count > 0)


_LOG_FROM = 30  # the ratio of the largest value to the smallest


def subsets_figure(
    sizes: Sequence[int], curves: Mapping[str, tuple[Floats, Floats | None, int | None]]
) -> Figure:
    """Draw each criterion, given as values, their standard errors and its best size."""
    n_rows = (len(curves) + 1) // 2
    figure, panels = new_figure(n_rows, 2, size=(9, 3.2 * n_rows))
    for axes, (label, (values, errors, best)) in zip(panels, curves.items(), strict=True):
        axes.errorbar(sizes, values, errors, color=DATA, ecolor=GUIDE, marker="o", markersize=3)
        if best is not None:
            axes.axvline(best, color=MODEL, linestyle="--", linewidth=1)
        axes.set(xlabel="Predictors", ylabel=label)
        axes.xaxis.get_major_locator().set_params(integer=True)
    return figure


def comparison_figure(
    names: Sequence[object],
    label: str,
    training: Floats,
    held_out: Floats,
    errors: Floats,
    seconds: Floats,
) -> Figure:
    """Draw each fit's training and held-out error, and its time."""
    figure, (left, right) = new_figure(1, 2, size=(9, 1.8 + 0.3 * len(names)))
    places = np.arange(len(names))
    left.plot(training, places, "o", color=GUIDE, markerfacecolor="none", label="Training")
    left.errorbar(held_out, places, xerr=errors, fmt="o", color=MODEL, label="Held out")
    left.set_xlabel(literal(label))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    right.plot(seconds, places, "o", color=DATA)
    right.set_xlabel("Seconds to fit")
    for axes, values in (left, np.append(training, held_out)), (right, seconds):
        values = values[np.isfinite(values)]
        if len(values) and 0 < values.min() < values.max() / _LOG_FROM:
            axes.set_xscale("log")
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_yticks(places, [literal(name) if axes is left else "" for name in names])
        axes.grid(axis="y", linewidth=0.4)
    return figure
