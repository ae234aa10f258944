"""Per-row results on a GPU, where they stay, and the refinement pass."""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.kernels.gpu.pack import pack
from fastreg.kernels.gpu.primitives import THREADS, WARP
from fastreg.kernels.gpu.project import project_kernel
from fastreg.kernels.gpu.refine import add_gradient
from fastreg.kernels.gpu.stage import SQUARE, DeviceChunk
from fastreg.kernels.refine import shifted_dot
from fastreg.passes.gpu.launch import (
    is_narrow,
    launch,
    layout_of,
    new_hashes,
    pieces,
    resident_blocks,
    size_of,
    verify,
    whole,
)
from fastreg.passes.rowwise import Quadratic

_PANEL = 256  # directions that cuBLAS takes at once, over only the columns that they use


def packed(chunk: DeviceChunk, shift: Any, hashes: Any, weights: Any = None) -> Any:
    """Return a line for each shifted column: weighted if there is a vector to get the weights."""
    lines, weigh = cupy.empty((size_of(chunk), chunk.n_rows)), weights is not None
    weights = weights if weigh else cupy.empty(chunk.n_rows)
    launch(pack, -(-chunk.n_rows // WARP), chunk, shift, int(weigh), lines, weights, hashes)
    return lines


def _extents(directions: Floats, group_size: int) -> list[int]:
    """Return how many columns each group of directions uses. The first reveals any NaN."""
    groups = (directions[i : i + group_size] for i in range(0, len(directions), group_size))
    used = [int(np.flatnonzero(group.any(axis=0)).max(initial=0)) + 1 for group in groups]
    return [directions.shape[1], *used[1:]]


def project_into(
    chunk: DeviceChunk, shift: Floats, directions: Floats, out: Any, hashes: Any, n_squared: int = 0
) -> None:
    """Fill a line of `out` for each direction; the squares of the last `n_squared` share one."""
    size, n_linear, centre = size_of(chunk), len(directions) - n_squared, cupy.asarray(shift)
    directions = directions[:, :size] if len(directions) else np.zeros((1, size))
    if is_narrow(chunk):
        layout, extents = layout_of(chunk), _extents(directions, SQUARE)
        kernel, width = project_kernel(layout), layout.width
        grouped = np.zeros((len(extents) * SQUARE, width))
        grouped[: len(directions), :size] = directions
        flat = cupy.asarray(grouped.reshape(-1, 8, width).swapaxes(1, 2).ravel())
        n_blocks = resident_blocks(kernel, -(-chunk.n_rows // layout.n_rows))
        arguments = chunk, centre, flat, cupy.asarray(extents), n_linear, out, hashes
        launch(kernel, n_blocks, *arguments)
        return
    extents, on_device = _extents(directions, _PANEL), cupy.asarray(directions)
    out[n_linear:] = 0.0
    for span, piece in pieces(chunk, size + _PANEL):
        lines = packed(piece, centre, hashes)
        for first, extent in zip(range(0, len(directions), _PANEL), extents, strict=True):
            values = on_device[first : first + _PANEL, :extent] @ lines[:extent]
            n_stored = min(max(n_linear - first, 0), len(values))
            out[first : first + n_stored, span] = values[:n_stored]
            if len(out) > n_linear:
                out[n_linear, span] += cupy.square(values, out=values)[n_stored:].sum(axis=0)


def evaluate(
    rows: Rows, shift: Floats, directions: Floats, quadratic: Quadratic | None = None
) -> Any:
    out, hashes = cupy.empty((len(directions) + (quadratic is not None), rows.n_rows)), new_hashes()
    root = directions[:0] if quadratic is None else quadratic.root
    if rows.n_rows:
        project_into(whole(rows), shift, np.vstack([directions, root]), out, hashes, len(root))
    verify(rows, hashes)
    return out


def _gradient(
    chunk: DeviceChunk, direction: Floats, residuals: Any, hashes: Any
) -> tuple[Any, Any]:
    size = size_of(chunk)
    n_blocks = resident_blocks(add_gradient, -(-chunk.n_rows // THREADS))
    n_slices = max(THREADS >> (size - 1).bit_length(), 1)
    gradient, sums_sq = cupy.zeros((n_blocks, n_slices, 2, size)), cupy.empty((n_blocks, THREADS))
    arguments = chunk, cupy.asarray(direction), gradient, sums_sq, residuals, hashes
    launch(add_gradient, n_blocks, *arguments)
    return gradient.reshape(-1, size), sums_sq


def exact_lines(
    chunk: DeviceChunk, shift: Floats, directions: Floats, out: Any, hashes: Any
) -> None:
    """Like `project_into`, but rounding only the results."""
    for i, direction in enumerate(directions.copy()):
        direction[0], low = shifted_dot(direction[0], direction, -shift)
        _gradient(chunk, direction, out[i], new_hashes() if i else hashes)
        out[i] += low


def exact_gradient(rows: Rows, direction: Floats) -> tuple[Floats, float]:
    hashes = new_hashes()
    parts, sums_sq = _gradient(whole(rows), direction, cupy.empty(0), hashes)
    verify(rows, hashes)
    return parts.get(), float(sums_sq.sum())
