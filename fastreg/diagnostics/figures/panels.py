"""R's four diagnostic panels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.core.canvas import GUIDE, MODEL, literal, new_figure
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.diagnostics.figures.cloud import (
    MOST_POINTS,
    Grid,
    Quantiles,
    draw_points,
    draw_qq,
    halo,
    limits,
    lowess,
    normal_scores,
)
from fastreg.diagnostics.fit_view import Block, FitView
from fastreg.diagnostics.influence import Deletion
from fastreg.diagnostics.survey import Records, survey
from fastreg.passes.driver import add_each, over_chunks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SAMPLE_SIZE = 6000  # rows that the smoothers see
_Pairs = list[tuple[Floats, Floats]]


def _pairs(
    predictor: Floats, residual: Floats, standard: Floats, leverage: Floats, is_balanced: bool
) -> _Pairs:
    """Return the coordinates in each panel; the Q-Q panel ranks its own.

    Where all leverages are equal, the fitted values tell the groups of rows apart instead.
    """
    last = predictor if is_balanced else np.where(leverage < 1, leverage, np.nan)
    spread = np.sqrt(abs(standard))
    return [(predictor, residual), (standard, standard), (predictor, spread), (last, standard)]


def _pairs_of(rows: Records, is_balanced: bool) -> _Pairs:
    return _pairs(rows.predictor, rows.residual, rows.standard, rows.leverage, is_balanced)


def four_panels(view: FitView) -> Figure:
    figure, panels = new_figure(2, 2, size=(10, 7.6))
    _write_titles(view, figure, panels)
    if view.degenerate:
        for axes in panels:
            note = f"{view.degenerate},\nso the residuals mean nothing."
            axes.text(0.5, 0.5, note, ha="center", va="center", transform=axes.transAxes)
        return figure

    sample, extremes = survey(view, _SAMPLE_SIZE)
    is_balanced = bool(np.ptp(extremes.leverage) <= 1e-9 * extremes.leverage.max())
    ordered = np.sort(sample.standard[~np.isnan(sample.standard)])
    ranked = ordered, np.arange(1.0, len(ordered) + 1), len(ordered)
    if view.nobs > MOST_POINTS:
        ranked = _draw_densities(view, extremes, panels, is_balanced)
    if (quantiles := _quantile_residuals(view, sample)) is not None:
        ordered = np.sort(quantiles)
        ranked = ordered, np.arange(1.0, len(ordered) + 1), len(ordered)
        part = f" of {len(ordered):,} rows" * (len(ordered) < view.nobs)
        panels[1].set_ylabel(f"Randomised quantile residuals{part}")
    draw_qq(panels[1], *ranked, ordered)
    for axes, (x, y) in zip(panels, _pairs_of(sample, is_balanced), strict=True):
        if axes is not panels[1]:
            known = ~np.isnan(x + y)
            if view.nobs <= MOST_POINTS:
                draw_points(axes, x[known], y[known])
            curve = lowess(x[known], y[known], 3 if view.generalised is None else 0)
            axes.plot(*curve, color=MODEL, linewidth=1.5, path_effects=halo(3))
    for axes in panels[0], panels[3]:
        axes.axhline(0, color=GUIDE, linewidth=0.8, linestyle=":")
    panels[2].set_ylim(bottom=0)
    if is_balanced:
        label = f"{panels[0].get_xlabel()} (every leverage is {extremes.leverage[0]:.3g})"
        panels[3].set_xlabel(label)
    else:
        _draw_contours(panels[3], view, extremes)
    sizes = abs(extremes.residual), None, abs(extremes.standard), extremes.cooks_distance
    for axes, pair, size in zip(panels, _pairs_of(extremes, is_balanced), sizes, strict=True):
        if size is not None:
            _label_extremes(view, axes, extremes, *pair, size)
    rows, values = (extremes, extremes.standard) if quantiles is None else (sample, quantiles)
    _label_extremes(view, panels[1], rows, _own_scores(values, ranked[2]), values, abs(values))
    return figure


def _quantile_residuals(view: FitView, rows: Records) -> Floats | None:
    """Return the normal deviate of each response's own probability (Dunn and Smyth 1996).

    That of a count is drawn from those that its value spans, so a sound model's are exactly normal.
    """
    from scipy.special import ndtri

    if view.generalised is None or not (family := view.generalised.family).has_own_tails:
        return None
    prior = np.ones_like(rows.prior) if view.generalised.is_binary else rows.prior
    if family.fixed_dispersion and not np.allclose(counts := prior * rows.response, counts.round()):
        return None
    assert family.tails is not None
    variance = view.dispersion * family.variance(rows.mean) / prior
    with np.errstate(all="ignore"):
        at_most, at_least = family.tails(rows.mean, prior, variance, rows.response, rows.response)
    mass, share = (at_most + at_least - 1).clip(0), np.random.default_rng(0).random(len(prior))
    mass *= mass > 1e-12
    below, above = (
        (at_most - mass * share).clip(1e-300),
        (at_least - mass * (1 - share)).clip(1e-300),
    )
    return np.where(below < above, ndtri(below), -ndtri(above))


def _write_titles(view: FitView, figure: Figure, panels: list[Any]) -> None:
    is_linear = view.generalised is None
    fitted = "Fitted values" if is_linear else "Linear predictor"
    residuals = "residuals" if is_linear else "Pearson residuals"
    standard = f"Standardised {residuals}"
    texts = [
        ("Residuals against fitted", fitted, residuals[0].upper() + residuals[1:]),
        ("Normal Q-Q", "Normal quantiles", standard),
        ("Scale and location", fitted, f"\N{SQUARE ROOT}|{standard}|"),
        ("Residuals against leverage", "Leverage", standard),
    ]
    for axes, (title, x, y) in zip(panels, texts, strict=True):
        axes.set(xlabel=x, ylabel=y)
        axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
    panels[3].ticklabel_format(axis="x", scilimits=(-3, 3))
    figure.suptitle(f"{literal(view.design, 80)}   ({view.nobs:,} rows)")


def _draw_densities(
    view: FitView, extremes: Records, panels: list[Any], is_balanced: bool
) -> tuple[Floats, Floats, int]:
    """Draw three panels, and return the ranked values for the fourth."""
    ends = [(limits(x), limits(y)) for x, y in _pairs_of(extremes, is_balanced)]

    def use(block: Block) -> _Pairs:
        deletion, predictor = Deletion(view, block), block.predictor
        standard = deletion.standard_pearson
        pairs = _pairs(predictor, block.residual, standard, deletion.leverage, is_balanced)
        return pairs if block.used is None else [(x[block.used], y[block.used]) for x, y in pairs]

    def count(rows: Rows) -> list[Any]:
        grids = [
            Grid(*ends[0]),
            Quantiles(ends[1][0]),
            Grid(ends[2][0], (0.0, ends[2][1][1])),
            Grid(*ends[3]),
        ]

        def merge(pairs: _Pairs) -> None:
            for grid, pair in zip(grids, pairs, strict=True):
                grid.add(*pair)

        view.on(rows).scan(use, merge)
        return grids

    grids = over_chunks(view.rows, count, add_each)
    quantiles: Quantiles = grids[1]
    for grid, axes in zip(grids, panels, strict=True):
        if grid is not quantiles:
            grid.draw(axes)
    return quantiles.ranked()


def _draw_contours(axes: Any, view: FitView, extremes: Records) -> None:
    """Draw Cook's distances of 0.5 and 1, and of 4/n, which is in sight at any size."""
    right = 1.08 * limits(np.r_[0.0, extremes.leverage[extremes.leverage < 1]])[1]
    bottom, top = axes.get_ylim()
    axes.set(xlim=(-0.02 * right, right), ylim=(bottom - 0.04 * (top - bottom), top))
    leverage = np.geomspace(right / 1e4, min(right, 1.0), 400)
    levels = [(0.5, "0.5", "--"), (1.0, "1", "-."), (4 / view.nobs, "4/n", ":")]
    for level, name, style in levels:
        curve = np.sqrt(level * view.rank * (1 - leverage) / leverage)
        label = f"Cook's distance {name}" if curve[-1] < max(top, -bottom) else None
        for sign in 1, -1:
            axes.plot(leverage, sign * curve, style, color="#d98e04", linewidth=1.2, label=label)
            label = None
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", fontsize="x-small", edgecolor="none", borderaxespad=0.2)
    if len(alone := extremes.row[extremes.leverage == 1]):
        axes.set_xlabel(f"Leverage (not shown where it is 1, as in row {_name(view, alone[0])})")


def _name(view: FitView, row: float) -> str:
    return literal(view.label(int(row)), 20)


def _own_scores(values: Floats, n: int) -> Floats:
    """Every row beyond one of the worst few is among the worst itself, so their ranks are known."""
    order = np.argsort(np.argsort(values))
    ranks = np.where(values < 0, order + 1, n - (np.count_nonzero(~np.isnan(values)) - 1 - order))
    return normal_scores(np.minimum(ranks, n), n)


def _label_extremes(
    view: FitView, axes: Any, rows: Records, x: Floats, y: Floats, size: Floats
) -> None:
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    placed: list[tuple[float, float]] = []
    for i in sorted(rows.worst(size), key=lambda i: -y[i]):
        across, up = (x[i] - left) / (right - left), (y[i] - bottom) / (top - bottom)
        for other_across, other_up in placed:  # step below a label that is in the way
            if abs(other_across - across) < 0.15:
                up = min(up, other_up - 0.04)
        placed.append((across, up))
        axes.annotate(
            _name(view, rows.row[i]),
            (x[i], y[i]),
            (across + (0.012 if across < 0.5 else -0.012), up),
            textcoords="axes fraction",
            ha="left" if across < 0.5 else "right",
            va="center",
            fontsize="x-small",
            path_effects=halo(2.5),
        ).set_in_layout(False)
