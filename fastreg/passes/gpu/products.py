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
    shift: Any,
    hashes: Any,
    glm: tuple[Any, Any, Any] | None = None,
    one_in: int = 1,
) -> tuple[Floats, Floats, Floats]:
    """Return the products, the tallies and each column's reach, as `products_kernel` has them.

    `glm` holds that kernel's `family`, `coef` and `settings`.
    """
    layout, size = layout_of(chunk), size_of(chunk)
    family, coef, settings = glm or (None, shift, shift)
    kernel, width, start = products_kernel(layout, family), layout.width, SQUARES * THREADS
    side, n_squares = squares_of(width)
    n_blocks = resident_blocks(kernel, -(-chunk.n_rows // (one_in * layout.n_rows)))
    out = cupy.zeros((n_blocks, start + side * n_squares * SQUARE**2))
    launch(kernel, n_blocks, chunk, shift, coef, settings, one_in, hashes, out)
    sums, reach = out.sum(axis=0).get(), np.zeros(size)
    if glm:
        reach = (
            out[:, REACH * THREADS :][:, : 4 * size].max(axis=0).get().reshape(-1, 4).max(axis=1)
        )
    tallies = sums[: REACH * THREADS].reshape(-1, THREADS).sum(axis=1)
    return sums[start:].take(_places(width)[:size, :size]), tallies, reach


def add_packed(size: int, blocks: Iterator[Any]) -> Floats:
    """Return the sum of each block times its transpose, skipping most of one triangle."""
    step = max(-(-size // max(round(size / _PANEL), 1) // 64), 1) * 64
    lower = cupy.zeros((size, size))
    for lines in blocks:
        for first in range(0, size, step):
            stop = first + step
            lower[first:stop, :stop] += lines[first:stop] @ lines[:stop].T
    return matrix_to_host(cupy.tril(lower) + cupy.tril(lower, -1).T)


def chunk_moments(chunk: DeviceChunk, shift: Floats, hashes: Any) -> Moments:
    size, centre = size_of(chunk), cupy.asarray(shift)
    if not chunk.n_rows:
        return Moments(np.zeros((size, size)), shift, 0, 0.0)
    if is_narrow(chunk):
        products, tallies, _ = add_fused(chunk, centre, hashes)
        nobs, log_weights = round(tallies[COUNT]), float(tallies[TOTAL])
    else:
        weights = cupy.empty(chunk.n_rows)
        products = add_packed(
            size,
            (packed(piece, centre, hashes, weights[span]) for span, piece in pieces(chunk, size)),
        )
        positive = weights[weights > 0]
        nobs, log_weights = len(positive), float(cupy.log(positive).sum())
    if not np.isfinite(products.diagonal()).all():
        raise NotFiniteError
    return Moments(products, shift, nobs, log_weights)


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
