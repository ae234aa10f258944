"""Points of any number. Many are drawn as a density, with those that stand apart kept as points."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from fastreg.core.canvas import DATA, GUIDE
from fastreg.data.parts import Floats
from fastreg.kernels.rows.tallies import add_to_cells

MOST_POINTS = 3000  # that are drawn one by one
_CROWDED = 12  # points in a cell and its neighbours, above which they are drawn as density
_SHADES = "#a9c8e0", DATA, "#08203a"
_QUANTILE_CELLS = 4096


def limits(values: Floats) -> tuple[float, float]:
    """Return the range of the values that are not NaN, widened if it is a single point."""
    low, high = (float(end.reduce(values, initial=np.nan)) for end in (np.fmin, np.fmax))
    if not low < high:
        centre = 0.0 if np.isnan(low) else low
        return centre - max(abs(centre), 1) / 2, centre + max(abs(centre), 1) / 2
    return low, high


def draw_points(axes: Any, x: Floats, y: Floats, n_points: int | None = None) -> None:
    """Draw points, smaller and fainter the more there are in the whole picture."""
    n = len(x) if n_points is None else n_points
    size, alpha = (16, 0.75) if n <= 200 else (8, 0.5) if n <= MOST_POINTS else (5, 0.8)
    axes.scatter(x, y, s=size, color=DATA, alpha=alpha, linewidths=0)


class Grid:
    """Counts of the points in each cell, and the first point that fell there."""

    def __init__(
        self, x: tuple[float, float], y: tuple[float, float], shape: tuple[int, int] = (150, 200)
    ) -> None:
        self._window = np.array([*x, *y])
        self._counts = np.zeros(shape, np.int64)
        self._firsts = np.zeros((2, self._counts.size))

    def add(self, x: Floats, y: Floats) -> None:
        x, y = np.ascontiguousarray(x), np.ascontiguousarray(y)
        add_to_cells(x, y, self._window, self._counts, self._firsts)

    def __add__(self, later: Grid) -> Grid:
        total = copy.copy(self)
        total._counts = self._counts + later._counts
        total._firsts = np.where(self._counts.ravel() > 0, self._firsts, later._firsts)
        return total

    def draw(self, axes: Any) -> None:
        from matplotlib.colors import LinearSegmentedColormap

        counts, (height, width) = self._counts, self._counts.shape
        padded = np.pad(counts, 1)
        near = [padded[i : i + height, j : j + width] for i in range(3) for j in range(3)]
        apart = (counts > 0) & (sum(near) <= _CROWDED)
        # A heavy cell with no neighbours, as of whole numbers, would be a speck too small to see.
        heavy = (counts > 0) & ~apart & (sum(cells > 0 for cells in near) <= 3)
        depth = np.log(np.maximum(counts, 1)) / np.log(max(counts.max(), 30))
        shades = LinearSegmentedColormap.from_list("density", _SHADES)(depth)
        shades[..., 3] = (counts > 0) & ~apart
        image = axes.imshow(shades, extent=self._window, origin="lower", aspect="auto")
        image.set_interpolation("nearest")
        image.sticky_edges.x[:] = image.sticky_edges.y[:] = []
        x, y = self._firsts[:, apart.ravel()]
        draw_points(axes, x, y, MOST_POINTS + 1)
        axes.scatter(*self._firsts[:, heavy.ravel()], s=9, color=shades[heavy], linewidths=0)
        axes.set_autoscale_on(True)
        axes.autoscale_view()


def even_bins(values: Floats, count: int) -> tuple[tuple[float, float], int]:
    """Return a range and about `count` bins. Of whole numbers, each bin covers equally many."""
    low, high = limits(values)
    sample = values[:: max(len(values) // 2000, 1)]
    if (abs(sample - sample.round()) > 0).any() or not low.is_integer() or high - low > 2**52:
        return (low, high), count
    width = math.ceil((high - low + 1) / count)
    count = math.ceil((high - low + 1) / width)
    return (low - 0.5, low - 0.5 + count * width), count


def _cells(values: Floats, count: int) -> tuple[tuple[float, float], int]:
    """Cells that ignored whole numbers would show stripes; but a few values should stay thin."""
    bins = even_bins(values, count)
    return bins if bins[1] > count / 4 else (limits(values), count)


def halo(width: float) -> list[Any]:
    """Return the effect that keeps a line or a label legible over points."""
    from matplotlib.patheffects import withStroke

    return [withStroke(linewidth=width, foreground="white", alpha=0.75)]


def draw_cloud(axes: Any, x: Floats, y: Floats, shape: tuple[int, int] = (150, 200)) -> None:
    """Draw two vectors against each other, passing over pairs with a NaN."""
    if len(x) <= MOST_POINTS:
        draw_points(axes, x, y)
    else:
        (up, height), (across, width) = _cells(y, shape[0]), _cells(x, shape[1])
        grid = Grid(across, up, (height, width))
        grid.add(x, y)
        grid.draw(axes)


class Quantiles(Grid):
    """A vector's distribution, finer than any screen shows, without sorting it."""

    def __init__(self, ends: tuple[float, float]) -> None:
        super().__init__(ends, ends, (1, _QUANTILE_CELLS))

    def ranked(self) -> tuple[Floats, Floats, int]:
        """Return a value from each occupied cell, its rank from 1, and the number of values."""
        counts = self._counts[0]
        ranks = (counts.cumsum() - (counts - 1) / 2)[counts > 0]
        values, is_tied = self._firsts[0, counts > 0], counts[counts > 0] > 1
        # A cell of many values stands for a run of ranks, so give both of its ends too.
        half = (counts[counts > 0][is_tied] - 1) / 2
        ranks = np.concatenate([ranks, ranks[is_tied] - half, ranks[is_tied] + half])
        values = np.concatenate([values, values[is_tied], values[is_tied]])
        order = np.argsort(ranks)
        return values[order], ranks[order], int(counts.sum())


def normal_scores(ranks: Floats, n: int) -> Floats:
    from scipy.special import ndtri

    offset = 3 / 8 if n <= 10 else 1 / 2
    return ndtri((ranks - offset) / (n + 1 - 2 * offset))


def draw_qq(axes: Any, values: Floats, ranks: Floats, n: int, sample: Floats) -> None:
    """Draw ascending values against normal scores, and the line through a sample's quartiles."""
    scores = normal_scores(ranks, n)
    if n > MOST_POINTS:
        filled = np.linspace(scores[0], scores[-1], 600)
        filled = filled[abs(filled) < normal_scores(np.array([n - 100.0]), n)]
        scores, values = np.r_[scores, filled], np.r_[values, np.interp(filled, scores, values)]
    draw_points(axes, scores, values, n)
    if len(sample):
        lower, upper = np.quantile(sample, (0.25, 0.75))
        slope, ends = (upper - lower) / 1.3489795003921634, np.array(limits(scores))
        axes.plot(ends, (lower + upper) / 2 + slope * ends, "--", color=GUIDE, linewidth=1)
    axes.set_xlabel("Normal quantiles")


_SPAN, _STEP = 2 / 3, 0.01  # shares of the points and of their range


def lowess(x: Floats, y: Floats, n_robust: int = 3) -> tuple[Floats, Floats]:
    """Return the corners of a curve through the points, which must be finite."""
    order = np.argsort(x, kind="stable")
    x, y, n = x[order], y[order], len(x)
    if n < 2 or x[0] == x[-1]:
        return x[:1], np.full(min(n, 1), np.median(y) if n else 0.0)
    extent = x[-1] - x[0]
    corners = _corners(x, _STEP * extent)
    offsets = (x - corners[:, None]) / extent
    distances = abs(offsets)
    n_near = max(int(_SPAN * n + 1e-7), 2)
    radii = np.partition(distances, n_near - 1, axis=1)[:, n_near - 1, None]
    ratios = np.minimum(distances / np.maximum(radii, 1e-100), 1.0)
    kernel = 1 - ratios * ratios * ratios
    kernel *= kernel * kernel
    kernels = kernel, kernel * offsets, kernel * offsets * offsets
    weights = np.ones(n)
    for _ in range(n_robust + 1):
        total, first, second = (np.einsum("ij,j", k, weights) for k in kernels)
        level, tilt = (np.einsum("ij,j", k, weights * y) for k in kernels[:2])
        with np.errstate(divide="ignore", invalid="ignore"):
            centre, level = first / total, level / total
            variance = second / total - centre**2
            slope = np.where(variance > 1e-6, (tilt / total - centre * level) / variance, 0.0)
        curve = np.where(total > 0, level - slope * centre, y[np.searchsorted(x, corners)])
        misses = abs(y - np.interp(x, corners, curve))
        if (limit := 6 * np.median(misses)) <= 1e-7 * misses.mean():
            break
        weights = (1 - np.minimum(misses / limit, 1.0) ** 2) ** 2
    return corners, curve


def _corners(x: Floats, step: float) -> Floats:
    """Choose each last point within `step` of the one before, or else the next point."""
    corners = [x[0]]
    while corners[-1] < x[-1]:
        following, beyond = np.searchsorted(x, (corners[-1], corners[-1] + step), "right")
        corners.append(x[max(following, beyond - 1)])
    return np.array(corners)
