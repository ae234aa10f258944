"""Cross-products on a GPU: one fused kernel, or packing and cuBLAS for many columns."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import Rows
from fastreg.kernels.gpu.primitives import THREADS
from fastreg.kernels.gpu.products import COUNT, REACH, SQUARES, TOTAL, products_kernel, squares_of
from fastreg.kernels.gpu.stage import SQUARE, DeviceChunk
from fastreg.kernels.pack import SHIFT_ROWS
from fastreg.passes import products as host
from fastreg.passes.gpu.launch import (
    chunk_of,
    is_narrow,
    launch,
    layout_of,
    matrix_to_host,
    new_hashes,
    pieces,
    resident_blocks,
    size_of,
    verify,
    whole,
)
from fastreg.passes.gpu.rowwise import Projection, exact_lines, packed
from fastreg.passes.products import Change
from fastreg.passes.screen import NotFiniteError

_PANEL = 152  # lines of the triangle that cuBLAS takes at once


@functools.cache
def _places(width: int) -> Integers:
    """Return where each product is among the fused kernel's squares."""
    side, n_squares = squares_of(width)
    i, j = np.indices((width, width))
    strip, ahead = i // SQUARE, (j // SQUARE - i // SQUARE) % side
    places = ((strip * n_squares + ahead) * SQUARE + i % SQUARE) * SQUARE + j % SQUARE
    is_made = np.where(2 * ahead % side, 2 * ahead < side, i <= j)
    return np.where(is_made, places, places.T)


def add_fused(
    chunk: DeviceChunk,
    shift: Floats,
    hashes: Any,
    n_cells: int = 1,
    glm: tuple[Any, Any, Any] | None = None,
    one_in: int = 1,
) -> list[tuple[Floats, Floats, Floats]]:
    """Return the products, the tallies and each column's reach, as `products_kernel` has them.

    They come for each of `n_cells`, to which the tiles of rows belong in turn. `glm` holds that
    kernel's `family`, `coef` and `settings`.
    """
    layout, size, centre = layout_of(chunk), size_of(chunk), cupy.asarray(shift)
    family, coef, settings = glm or (None, centre, centre)
    kernel, (side, n_squares) = products_kernel(layout, family), squares_of(layout.width)
    n_tiles = -(-chunk.n_rows // (one_in * layout.n_rows))
    per_cell = max(resident_blocks(kernel, n_tiles) // n_cells, 1)
    out = cupy.zeros((per_cell * n_cells, SQUARES * THREADS + side * n_squares * SQUARE**2))
    launch(kernel, len(out), chunk, centre, coef, settings, one_in, hashes, out)
    out = out.reshape(per_cell, n_cells, -1)
    sums, reach = out.sum(axis=0).get(), np.zeros((n_cells, 4 * size))
    if glm:
        reach = out[:, :, REACH * THREADS :][:, :, : 4 * size].max(axis=0).get()
    products = sums[:, SQUARES * THREADS :].take(_places(layout.width)[:size, :size], axis=1)
    tallies = sums[:, : REACH * THREADS].reshape(n_cells, -1, THREADS).sum(axis=2)
    return list(zip(products, tallies, reach.reshape(n_cells, size, 4).max(axis=2), strict=True))


def add_packed(size: int, blocks: Iterator[Any]) -> Floats:
    """Return the sum of each block times its transpose, skipping most of one triangle."""
    step = max(-(-size // max(round(size / _PANEL), 1) // 64), 1) * 64
    lower = cupy.zeros((size, size))
    for lines in blocks:
        for first in range(0, size, step):
            stop = first + step
            lower[first:stop, :stop] += lines[first:stop] @ lines[:stop].T
    return matrix_to_host(cupy.tril(lower) + cupy.tril(lower, -1).T)


def _finite(products: Floats) -> Floats:
    if not np.isfinite(products.diagonal()).all():
        raise NotFiniteError
    return products


def fused_moments(
    chunk: DeviceChunk, shift: Floats, hashes: Any, n_cells: int = 1
) -> list[Moments]:
    return [
        Moments(_finite(products), shift, round(tallies[COUNT]), float(tallies[TOTAL]))
        for products, tallies, _ in add_fused(chunk, shift, hashes, n_cells)
    ]


def chunk_moments(chunk: DeviceChunk, shift: Floats, hashes: Any) -> Moments:
    size = size_of(chunk)
    if not chunk.n_rows:
        return Moments(np.zeros((size, size)), shift, 0, 0.0)
    if is_narrow(chunk):
        return fused_moments(chunk, shift, hashes)[0]
    weights, centre = cupy.empty(chunk.n_rows), cupy.asarray(shift)
    blocks = (packed(piece, centre, hashes, weights[span]) for span, piece in pieces(chunk, size))
    products, positive = _finite(add_packed(size, blocks)), weights[weights > 0]
    return Moments(products, shift, len(positive), float(cupy.log(positive).sum()))


def moments_about(rows: Rows, shift: Floats) -> Moments:
    hashes = new_hashes()
    moments = chunk_moments(whole(rows), shift, hashes)
    verify(rows, hashes)
    return moments


def first_shift(rows: Rows) -> Floats:
    return host.first_shift(rows.head_on_host(SHIFT_ROWS))


def changed_lines(
    chunk: DeviceChunk, shift: Floats, change: Change, hashes: Any
) -> Iterator[tuple[slice, Any]]:
    """Yield, a piece at a time, a line for each unweighted column after a change of basis."""
    directions, centre = np.eye(len(shift)), cupy.asarray(shift)
    directions[change.positions] = change.directions
    projection = Projection(chunk, shift, directions) if len(change.positions) else None
    for span, piece in pieces(chunk, len(shift)):
        if projection is None:
            yield span, packed(piece, centre, hashes)
        elif host.can_be_exact(chunk.n_rows, directions):
            yield span, exact_lines(piece, shift, directions, hashes)
        else:
            yield span, projection.lines(piece, hashes)


def changed_products(rows: Rows, shift: Floats, change: Change, weights: Any = None) -> Floats:
    chunk, hashes, total = whole(rows), new_hashes(), np.zeros((len(shift), len(shift)))
    weights = chunk.weights if weights is None else cupy.asarray(weights)
    for span, lines in changed_lines(chunk, shift, change, hashes):
        changed = chunk_of(lines[1:-1].T, y=lines[-1], weights=weights[span], keep=chunk.keep[span])
        total += chunk_moments(changed, np.zeros_like(shift), new_hashes()).products
    verify(rows, hashes)
    return total
