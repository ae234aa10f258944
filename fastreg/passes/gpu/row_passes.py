"""Per-row results on a GPU, where they stay, and the refinement pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import cupy
import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.gpu.copying import pack
from fastreg.kernels.gpu.gpu_families import row_values_kernel
from fastreg.kernels.gpu.gpu_project import GROUP, project_kernel
from fastreg.kernels.gpu.gpu_refine import add_gradient
from fastreg.kernels.gpu.primitives import THREADS, WARP
from fastreg.kernels.gpu.stage import DeviceChunk
from fastreg.kernels.ols.refine import shifted_dot
from fastreg.passes.gpu.launch import (
    is_narrow,
    launch,
    layout_of,
    new_hashes,
    panels,
    pieces,
    resident_blocks,
    size_of,
    verify,
    whole,
)
from fastreg.passes.rowwise import QuadraticForm

T = TypeVar("T")

_PANEL = 256  # directions that cuBLAS takes at once, over only the columns that they use


def packed(chunk: DeviceChunk, shift: Any, hashes: Any) -> Any:
    """Return a vector for each shifted column."""
    vectors = cupy.empty((size_of(chunk), chunk.n_rows))
    launch(pack, resident_blocks(pack, -(-chunk.n_rows // WARP)), chunk, shift, vectors, hashes)
    return vectors


def _extents(directions: Floats, group_size: int) -> list[int]:
    """Return how many columns each group of directions uses. The first reveals any NaN."""
    groups = (directions[i : i + group_size] for i in range(0, len(directions), group_size))
    used = [int(np.flatnonzero(group.any(axis=0)).max(initial=0)) + 1 for group in groups]
    return [directions.shape[1], *used[1:]]


class Projection:
    """Directions, and the root of a quadratic, laid out for pieces of a chunk."""

    def __init__(
        self,
        chunk: DeviceChunk,
        shift: Floats,
        directions: Floats,
        quadratic: QuadraticForm | None = None,
    ) -> None:
        self._shift, self._n_linear = cupy.asarray(shift), len(directions)
        self.n_vectors, size = len(directions) + (quadratic is not None), size_of(chunk)
        stacked = directions if quadratic is None else np.vstack([directions, quadratic.root])
        stacked = stacked[:, :size] if len(stacked) else np.zeros((1, size))
        if is_narrow(chunk):
            extents, width = _extents(stacked, GROUP), layout_of(chunk).width
            grouped = np.zeros((len(extents) * GROUP, width))
            grouped[: len(stacked), :size] = stacked
            stacked = grouped.reshape(-1, 2, 8, width // 4, 4).transpose(0, 3, 1, 4, 2).ravel()
            self._extents = cupy.asarray(extents)
        else:
            self._extents = _extents(stacked, _PANEL)
        self._directions = cupy.asarray(stacked)

    def vectors(self, chunk: DeviceChunk, hashes: Any) -> Any:
        """Return a vector for each direction, and then one for the quadratic."""
        out = cupy.empty((self.n_vectors, chunk.n_rows))
        if not is_narrow(chunk):
            self._multiply_packed(chunk, hashes, out)
        elif chunk.n_rows:
            layout = layout_of(chunk)
            kernel = project_kernel(layout)
            n_blocks = resident_blocks(kernel, -(-chunk.n_rows // layout.n_rows))
            plan = self._shift, self._directions, self._extents, self._n_linear
            launch(kernel, n_blocks, chunk, *plan, out, hashes)
        return out

    def _multiply_packed(self, chunk: DeviceChunk, hashes: Any, out: Any) -> None:
        n_linear = self._n_linear
        out[n_linear:] = 0.0
        for span, piece in pieces(chunk, size_of(chunk) + _PANEL):
            columns = packed(piece, self._shift, hashes)
            for panel, extent in enumerate(self._extents):
                first = panel * _PANEL
                values = self._directions[first : first + _PANEL, :extent] @ columns[:extent]
                n_stored = min(max(n_linear - first, 0), len(values))
                out[first : first + n_stored, span] = values[:n_stored]
                if len(out) > n_linear:
                    out[n_linear, span] += cupy.square(values, out=values)[n_stored:].sum(axis=0)


def project_all(
    chunk: DeviceChunk,
    shift: Floats,
    directions: Floats,
    quadratic: QuadraticForm | None,
    hashes: Any,
) -> Any:
    """Return a `Projection`'s vectors. For a few directions, wide data needs no packing."""
    if is_narrow(chunk) or quadratic is not None or len(directions) > GROUP:
        return Projection(chunk, shift, directions, quadratic).vectors(chunk, hashes)
    total = cupy.zeros((len(directions), chunk.n_rows))
    for positions, panel in panels(chunk):
        own = directions[:, positions]
        if panel.first_column:  # the first panel has counted the constant and the response
            own[:, 0] = own[:, len(panel.columns) + 1 :] = 0.0
        total += Projection(panel, shift[positions], own).vectors(panel, hashes)
    return total


def evaluate(
    rows: Rows, shift: Floats, directions: Floats, quadratic: QuadraticForm | None = None
) -> Any:
    chunk, hashes = whole(rows), new_hashes()
    vectors = project_all(chunk, shift, directions, quadratic, hashes)
    verify(rows, hashes)
    return vectors


def evaluate_pieces(
    rows: Rows,
    shift: Floats,
    directions: Floats,
    quadratic: QuadraticForm | None,
    use: Callable[[Piece, Any], T],
    merge: Callable[[T], None],
) -> None:
    """The pieces say only which rows they are."""
    chunk, hashes = whole(rows), new_hashes()
    projection = Projection(chunk, shift, directions, quadratic)
    for span, piece in pieces(chunk, projection.n_vectors):
        merge(use(Piece.of_span(span), projection.vectors(piece, hashes)))
    verify(rows, hashes)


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


def exact_vectors(chunk: DeviceChunk, shift: Floats, directions: Floats, hashes: Any) -> Any:
    """Like `Projection.vectors`, but rounding only the results."""
    out = cupy.empty((len(directions), chunk.n_rows))
    for i, direction in enumerate(directions.copy()):
        direction[0], low = shifted_dot(direction[0], direction, -shift)
        _gradient(chunk, direction, out[i], new_hashes() if i else hashes)
        out[i] += low
    return out


def exact_gradient(rows: Rows, direction: Floats) -> tuple[Floats, float]:
    hashes = new_hashes()
    parts, sums_sq = _gradient(whole(rows), direction, cupy.empty(0), hashes)
    verify(rows, hashes)
    return parts.get(), float(sums_sq.sum())


def values_of_rows(
    family: tuple[int, int], y: Any, weights: Any, eta: Any, parameter: float
) -> Any:
    out, weights = cupy.empty((6, len(eta))), cupy.broadcast_to(cupy.asarray(weights), eta.shape)
    if len(eta):
        arguments = y, weights, eta, cupy.asarray([parameter]), out
        launch(row_values_kernel(family), -(-len(eta) // THREADS), *arguments)
    return out
