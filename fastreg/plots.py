"""Figures of data and of fits, at any number of rows. They need the `plot` extra."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fastreg.annotations import TableLike, VectorLike
from fastreg.core.fit import Fit
from fastreg.data.frames import Frame, is_frame, read_factor
from fastreg.data.parts import Floats
from fastreg.data.storage import BOOLEAN, NUMBER
from fastreg.data.streams import refuse_streams
from fastreg.diagnostics.figures import distributions
from fastreg.diagnostics.figures.curve import curve_figure, fitted_curve
from fastreg.diagnostics.fit_view import is_fit
from fastreg.diagnostics.vectors import present, read_vector, values_of
from fastreg.inference.findings import coefficients_figure, effect_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["boxplot", "coefficients", "effect", "fitted", "histogram", "pairs", "qq"]

_MOST_PAIRED, _MOST_BOXES = 16, 100


def pairs(data: TableLike, columns: Sequence[str] | None = None) -> Figure:
    """Draw a table's numeric columns against each other, with histograms and correlations."""
    return distributions.pairs_figure(_columns(data, columns, _MOST_PAIRED))


def fitted(
    fit: Fit[Any], x: str | None = None, *, by: str | None = None, level: float = 0.95
) -> Figure:
    """Draw the data, the fitted curve and its bands against the numeric predictor `x`.

    By default that is the first. Other numbers are held at their median, and factors at their
    most common level. `by` names a column whose values each get a curve, to show an interaction.
    """
    return curve_figure(fitted_curve(fit, x, by, level))


def coefficients(
    fits: Any,
    terms: str | Sequence[str] | None = None,
    *,
    drop: str | Sequence[str] | None = None,
    level: float = 0.95,
    exponentiate: bool = False,
) -> Figure:
    """Draw estimates with their intervals. The arguments are those of `table`.

    The intercept is drawn only if `terms` names it. One factor whose levels are numbers is drawn
    as an event study: along those numbers, with a hollow point at a level that is held at zero.
    """
    return coefficients_figure(fits, terms, drop, level, exponentiate)


def effect(
    fit: Fit[Any],
    variable: str,
    by: VectorLike | None = None,
    *,
    at: ArrayLike | None = None,
    level: float = 0.95,
    data: TableLike | None = None,
) -> Figure:
    """Draw `fit.marginal_means`: a number's curve with its band, or a point for each level.

    `by` names groups of rows, which each get their own. So does each class of a model of classes.
    """
    return effect_figure(fit, variable, by, at, level, data)


def histogram(x: Fit[Any] | VectorLike, *, bins: int | ArrayLike | None = None) -> Figure:
    """Draw a histogram of a vector or of a fit's residuals. `bins` is a number, or the edges."""
    values, name = _vector(x, "plots.histogram")
    return distributions.histogram_figure(present(values), name, bins)


def qq(x: Fit[Any] | VectorLike) -> Figure:
    """Draw a vector, or a fit's residuals, against the quantiles of a normal distribution."""
    values, name = _vector(x, "plots.qq")
    return distributions.qq_figure(present(values), name)


def boxplot(x: Fit[Any] | TableLike, *, by: VectorLike | None = None) -> Figure:
    """Draw a box for a vector or a fit's residuals, for each group `by`, or for each column."""
    if by is None and not is_fit(x) and (is_frame(x) or np.ndim(cast(ArrayLike, x)) == 2):
        groups, name = _columns(x, None, _MOST_BOXES), ""
    else:
        values, name = _vector(x, "plots.boxplot")
        groups = {"": values} if by is None else _grouped(x, values, by)
    boxes = {label: present(values) for label, values in groups.items()}
    return distributions.boxplot_figure({k: v for k, v in boxes.items() if len(v)}, name)


def _vector(x: Any, purpose: str) -> tuple[Floats, str]:
    values, degenerate = values_of(x, purpose)
    if degenerate:
        raise ValueError(f"{degenerate}, so there are no residuals to draw.")
    if np.isnan(values).all():
        raise ValueError("x has no values to draw.")
    name = "Residuals" if is_fit(x) else getattr(x, "name", None)
    return values, "" if name is None else str(name)


def _grouped(x: Any, values: Floats, by: Any) -> dict[str, Floats]:
    frame = x._rows_for("by=").data.source.frame if is_fit(x) else Frame({"x": x})
    factor = read_factor(by, "by", len(values), frame)
    if not 0 < len(factor.levels) <= _MOST_BOXES:
        raise ValueError(f"by has {len(factor.levels):,} groups; draw 1 to {_MOST_BOXES}.")
    return {str(level): values[factor.codes == code] for code, level in enumerate(factor.levels)}


def _columns(data: Any, names: Sequence[str] | None, most: int) -> dict[str, Floats]:
    refuse_streams("A plot", data)
    if not is_frame(data):
        if np.ndim(data) != 2:
            raise TypeError("data must be a frame, a dict of columns or a 2-D array.")
        data = {f"x{j}": column for j, column in enumerate(np.asanyarray(data).T)}
    frame = Frame(data)
    if names is None:
        names = [name for name in frame.names if frame.column(name).kind in (NUMBER, BOOLEAN)]
    elif isinstance(names, str):
        raise TypeError(f"columns must be a list of names, not the text {names!r}.")
    if not 0 < len(names) <= most:
        raise ValueError(f"There are {len(names):,} numeric columns to draw; choose 1 to {most}.")
    columns = {str(name): read_vector(str(name), f"Column {name!r}", frame) for name in names}
    for name, values in columns.items():
        if np.isnan(values).all():
            raise ValueError(f"Column {name!r} has no values to draw; leave it out.")
    return columns
