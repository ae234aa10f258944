"""Cleveland's lowess, with the settings of R's diagnostic plots."""

import numpy as np

from fastreg.data.parts import Floats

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
