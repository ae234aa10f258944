"""Data with a fitted curve and its bands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastreg.core.canvas import MODEL, literal, new_figure
from fastreg.data.parts import Floats, Integers, Mask, Values, take
from fastreg.data.storage import BOOLEAN, NUMBER
from fastreg.diagnostics.figures.cloud import MOST_POINTS, draw_cloud, halo, limits
from fastreg.diagnostics.fit_view import FitView, fit_view
from fastreg.diagnostics.survey import sample_rows
from fastreg.formula.expressions import columns_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Line(NamedTuple):
    rows: Mask | slice  # of the data that it describes
    centre: Floats
    bands: Mapping[str, tuple[Floats, Floats]]  # by label, the narrowest first


class FittedCurve(NamedTuple):
    x_name: str
    y_name: str
    x: Floats  # of the data, NaN on rows that the fit did not use
    y: Floats
    grid: Floats
    lines: Mapping[str, Line]  # by label
    held: Mapping[str, str]  # the value at which each other variable is held


def curve_figure(curve: FittedCurve) -> Figure:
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


_GRID_POINTS = 200
_MOST_LINES = 10
_SAMPLE_SIZE = 5000  # rows from which typical values are taken


class _Variables:
    """The columns of the caller's data that a model reads."""

    def __init__(self, view: FitView) -> None:
        self._view, self._frame, design = view, view.source.frame, view.design
        self.names, factors, offsets = list(design.terms), set(), set()
        if formula := design.formula:
            read = {v: columns_in(v.node) for v in (*formula.variables, *formula.offsets)}
            self.names = list(dict.fromkeys(name for names in read.values() for name in names))
            levels: Any = design.levels  # type: ignore[attr-defined]
            # A comparison is a factor of two levels, but any number has one of them.
            factors = {name for v in levels if levels[v] != (False, True) for name in read[v]}
            offsets = set(self.names) - {name for v in formula.variables for name in read[v]}
            factors |= {name for name in self.names if self._frame.column(name).kind != NUMBER}
        self._factors = factors
        self.numeric = [name for name in self.names if name not in factors | offsets]

    def numbers(self, name: str) -> Floats:
        n_rows = self._view.rows.n_rows
        if self._frame is not None:
            return np.asarray(take(self._frame.numbers(name), 0, n_rows), float)
        X, j = self._view.source.numbers["X"], self.names.index(name)
        step = n_rows if isinstance(X, np.ndarray) else max(2**20 // len(self.names), 1)
        parts = (take(X, i, min(i + step, n_rows))[:, j].copy() for i in range(0, n_rows, step))
        return np.concatenate(list(parts), dtype=float)

    def typical(self, name: str, rows: Integers) -> Any:
        """Return a number's median, or a factor's most common level."""
        kind = NUMBER if self._frame is None else self._frame.column(name).kind
        if name not in self._factors or kind == NUMBER:
            X = self._view.source.numbers.get("X")
            is_array = self._frame is None and isinstance(X, np.ndarray)
            values = X[rows, self.names.index(name)] if is_array else self.numbers(name)[rows]  # type: ignore[index]
            return float(np.nanquantile(values.astype(float), 0.5, method="lower"))
        factor = self._frame.factor(name)
        codes = factor.codes[rows]
        level = factor.levels[np.bincount(codes[codes >= 0]).argmax()]
        return bool(level) if kind == BOOLEAN else level

    def groups(self, name: str, used: Mask) -> dict[Any, Mask]:
        """Return the used rows that have each value of a variable."""
        if self._frame is None or name not in self.names:
            raise ValueError(f"by must name another column that the model reads, not {name!r}.")
        factor = self._frame.factor(name)
        codes = np.flatnonzero(np.bincount(factor.codes[used & (factor.codes >= 0)]))
        if len(codes) > _MOST_LINES:
            raise ValueError(f"by has {len(codes):,} groups; draw 1 to {_MOST_LINES}.")
        return {factor.levels[code]: used & (factor.codes == code) for code in codes}


def _median(values: Values, n_rows: int, rows: Integers) -> float:
    return float(np.median(take(values, 0, n_rows)[rows]))


def fitted_curve(fit: Any, x: str | None, by: str | None, level: float) -> FittedCurve:
    view = fit_view(fit, "plots.fitted", generalised=True)
    if view.absorbed is not None:
        raise TypeError(
            "plots.fitted cannot hold absorbed effects at one value. Write the factors as terms, "
            "or use fit.plot()."
        )
    variables, rows, n_rows = _Variables(view), view.rows, view.rows.n_rows
    if not variables.numeric:
        raise ValueError("The model has no numeric predictor; try plots.boxplot(y, by=group).")
    if x is None:
        x = variables.numeric[0]
    elif x not in variables.numeric:
        known = ", ".join(map(repr, variables.numeric[:10]))
        raise ValueError(f"x must name a numeric predictor, such as {known}, not {x!r}.")
    if by == x:
        raise ValueError(f"x and by are both {x!r}; name two columns.")
    used = view.rows.used()
    sampled = sample_rows(n_rows, view.nobs, _SAMPLE_SIZE)
    sampled = sampled[used[sampled]]
    across = np.where(used, variables.numbers(x), np.nan)
    grid = np.linspace(*limits(across), _GRID_POINTS)
    held = {name: variables.typical(name, sampled) for name in variables.names if name != x}
    new = {name: np.full(len(grid), held[name]) if name != x else grid for name in variables.names}
    options: dict[str, Any] = {"level": level}
    if fit._options.offset:
        offset = _median(fit._training.data._vectors["offset"], n_rows, sampled)
        options["offset"], held["offset"] = np.full(len(grid), offset), offset
    kinds = ["confidence"]
    if view.generalised is None and rows.weights is None:
        kinds.append("prediction")

    def line(group: Mask | slice, new: dict[str, Any]) -> Line:
        tables = [fit.predict_interval(new, kind=kind, **options) for kind in kinds]
        bands = {
            f"{100 * level:g}% {kind}": (table["lower"].to_numpy(), table["upper"].to_numpy())
            for kind, table in zip(kinds, tables, strict=True)
        }
        return Line(group, tables[0]["fit"].to_numpy(), bands)

    if by is None:
        lines = {"Fit": line(slice(None), new)}
    else:
        lines = {
            f"{by} = {value}": line(group, new | {by: np.full(len(grid), value)})
            for value, group in variables.groups(by, used).items()
        }
        del held[by]
    assert rows.response is not None
    return FittedCurve(
        x,
        view.design.response,
        across,
        np.where(used, take(rows.response, 0, n_rows), np.nan).astype(float, copy=False),
        grid,
        lines,
        {name: f"{v:.4g}" if isinstance(v, float) else str(v) for name, v in held.items()},
    )
