"""Cross-products on a GPU: of the columns, or of combinations of them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import Rows
from fastreg.kernels.gpu.gpu_gram import (
    COUNT,
    REACH,
    SQUARES,
    TOTAL,
    crossed_kernel,
    padded_panel,
    products_kernel,
    squares_of,
)
from fastreg.kernels.gpu.primitives import THREADS
from fastreg.kernels.gpu.stage import SQUARE, DeviceChunk
from fastreg.kernels.rows.pack import SHIFT_ROWS
from fastreg.passes import products as host
from fastreg.passes.gpu.launch import (
    NO_VALUES,
    chunk_of,
    is_narrow,
    launch,
    layout_of,
    matrix_to_host,
    new_hashes,
    panels,
    pieces,
    resident_blocks,
    size_of,
    verify,
    whole,
)
from fastreg.passes.gpu.row_passes import Projection, exact_vectors, packed
from fastreg.passes.products import Change
from fastreg.passes.screen import NotFiniteError

_WAVES = 8  # of blocks, so that few processors are idle in the last
_LEAST_TILES = 64  # for a block, to be worth its square of results


class DeviceSums(NamedTuple):
    """As `products_kernel` describes them."""

    products: Floats
    tallies: Floats
    reach: Floats


class IrlsStep(NamedTuple):
    """That kernel's arguments for a GLM."""

    family: tuple[int, int] | None = None
    coef: Any = NO_VALUES
    settings: Any = NO_VALUES
    one_in: int = 1
    working: Any = NO_VALUES


_LEAST_SQUARES = IrlsStep()


@functools.cache
def _places(width: int) -> Integers:
    """Return where each product is among the kernel's squares."""
    side, n_squares = squares_of(width)
    i, j = np.indices((width, width))
    strip, ahead = i // SQUARE, (j // SQUARE - i // SQUARE) % side
    places = ((strip * n_squares + ahead) * SQUARE + i % SQUARE) * SQUARE + j % SQUARE
    is_made = np.where(2 * ahead % side, 2 * ahead < side, i <= j)
    return np.where(is_made, places, places.T)


def add_narrow(
    chunk: DeviceChunk, shift: Floats, hashes: Any, glm: IrlsStep = _LEAST_SQUARES, n_cells: int = 1
) -> list[DeviceSums]:
    """Return the sums of each of `n_cells`, to which the tiles of rows belong in turn."""
    layout, size = layout_of(chunk), size_of(chunk)
    kernel, (side, n_squares) = products_kernel(layout, glm.family), squares_of(layout.width)
    n_tiles = -(-chunk.n_rows // (glm.one_in * layout.n_rows))
    per_cell = max(resident_blocks(kernel, n_tiles) // n_cells, 1)
    out = cupy.zeros((per_cell * n_cells, SQUARES * THREADS + side * n_squares * SQUARE**2))
    launch(kernel, len(out), chunk, cupy.asarray(shift), *glm[1:], hashes, out)
    out = out.reshape(per_cell, n_cells, -1)
    sums, reach = out.sum(axis=0).get(), np.zeros((n_cells, 4 * size))
    if glm.family:
        reach = out[:, :, REACH * THREADS :][:, :, : 4 * size].max(axis=0).get()
    products = sums[:, SQUARES * THREADS :].take(_places(layout.width)[:size, :size], axis=1)
    tallies = sums[:, : REACH * THREADS].reshape(n_cells, -1, THREADS).sum(axis=2)
    return list(map(DeviceSums, products, tallies, reach.reshape(n_cells, size, 4).max(axis=2)))


def add_up(
    chunk: DeviceChunk, shift: Floats, hashes: Any, glm: IrlsStep = _LEAST_SQUARES
) -> DeviceSums:
    """Return the sums of any number of columns. A wide GLM's whole predictor is in its offset."""
    if is_narrow(chunk):
        return add_narrow(chunk, shift, hashes, glm)[0]
    if glm.family:
        glm = glm._replace(working=cupy.empty(chunk.n_rows))
    parts = [(at, add_narrow(panel, shift[at], hashes, glm)[0]) for at, panel in panels(chunk)]
    weighted = chunk._replace(weights=glm.working) if glm.family else chunk
    products, reach = _between_panels(weighted, shift), np.zeros(size_of(chunk))
    for positions, sums in parts:
        products[np.ix_(positions, positions)], reach[positions] = sums.products, sums.reach
    return DeviceSums(products, sums.tallies, reach)


def _between_panels(chunk: DeviceChunk, shift: Floats) -> Floats:
    """Return a matrix in which only the products of columns in different panels are right."""
    n_columns, width = len(chunk.columns), len(next(panels(chunk))[1].columns)
    n_panels, padded = -(-n_columns // width), padded_panel(width)
    members = np.arange(n_panels * width).clip(max=n_columns - 1).reshape(n_panels, width)
    firsts, seconds = np.tril_indices(n_panels, -1)
    pairs = np.hstack([members[firsts], members[seconds]])
    columns = chunk.columns[cupy.asarray(pairs.ravel())]
    shifts = cupy.asarray(shift[np.pad(pairs + 1, ((0, 0), (1, 0)))].ravel())

    layout = layout_of(chunk._replace(columns=columns[: 2 * width]))
    kernel, n_tiles = crossed_kernel(layout), -(-chunk.n_rows // layout.n_rows)
    n_blocks = resident_blocks(kernel, n_tiles // _LEAST_TILES * len(pairs), _WAVES)
    out = cupy.empty((max(n_blocks // len(pairs), 1) * len(pairs), padded, padded))
    launch(kernel, len(out), chunk, columns, shifts, out)
    out = out.reshape(-1, len(pairs), padded, padded)[:, :, :width, :width].sum(axis=0)

    # Room for the constant and the response, and for the last panel's padding.
    products = cupy.zeros((members.size + 2,) * 2)
    squares = products[1:-1, 1:-1].reshape(n_panels, width, n_panels, width).swapaxes(1, 2)
    firsts, seconds = cupy.asarray(firsts), cupy.asarray(seconds)
    squares[firsts, seconds], squares[seconds, firsts] = out, out.swapaxes(1, 2)
    return matrix_to_host(products[: size_of(chunk), : size_of(chunk)])


def as_moments(sums: DeviceSums, shift: Floats) -> Moments:
    if not np.isfinite(sums.products.diagonal()).all():
        raise NotFiniteError
    return Moments(sums.products, shift, round(sums.tallies[COUNT]), float(sums.tallies[TOTAL]))


def chunk_moments(chunk: DeviceChunk, shift: Floats, hashes: Any) -> Moments:
    if not chunk.n_rows:
        return Moments(np.zeros((size_of(chunk),) * 2), shift, 0, 0.0)
    return as_moments(add_up(chunk, shift, hashes), shift)


def moments_about(rows: Rows, shift: Floats) -> Moments:
    hashes = new_hashes()
    moments = chunk_moments(whole(rows), shift, hashes)
    verify(rows, hashes)
    return moments


def first_shift(rows: Rows) -> Floats:
    return host.first_shift(rows.head_on_host(SHIFT_ROWS))


def changed_vectors(
    chunk: DeviceChunk, shift: Floats, change: Change, hashes: Any
) -> Iterator[tuple[slice, Any]]:
    """Yield, a piece at a time, a vector for each unweighted column after a change of basis."""
    directions, centre = np.eye(len(shift)), cupy.asarray(shift)
    directions[change.positions] = change.directions
    projection = Projection(chunk, shift, directions) if len(change.positions) else None
    for span, piece in pieces(chunk, len(shift)):
        if projection is None:
            yield span, packed(piece, centre, hashes)
        elif host.can_be_exact(chunk.n_rows, directions):
            yield span, exact_vectors(piece, shift, directions, hashes)
        else:
            yield span, projection.vectors(piece, hashes)


def changed_products(rows: Rows, shift: Floats, change: Change, weights: Any = None) -> Floats:
    chunk, hashes, total = whole(rows), new_hashes(), np.zeros((len(shift), len(shift)))
    weights = chunk.weights if weights is None else cupy.asarray(weights)
    for span, vectors in changed_vectors(chunk, shift, change, hashes):
        changed = chunk_of(
            vectors[1:-1].T, y=vectors[-1], weights=weights[span], keep=chunk.keep[span]
        )
        total += chunk_moments(changed, np.zeros_like(shift), new_hashes()).products
    verify(rows, hashes)
    return total
