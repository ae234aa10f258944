"""Cross-products on a GPU: of the columns, or of combinations of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.kernels.gpu.products import COUNT, TOTAL
from fastreg.kernels.gpu.stage import DeviceChunk
from fastreg.kernels.pack import SHIFT_ROWS
from fastreg.passes import products as host
from fastreg.passes.gpu.launch import (
    chunk_of,
    new_hashes,
    pieces,
    size_of,
    verify,
    whole,
)
from fastreg.passes.gpu.rowwise import Projection, exact_lines, packed
from fastreg.passes.gpu.sums import Sums, add_up
from fastreg.passes.products import Change
from fastreg.passes.screen import NotFiniteError


def as_moments(sums: Sums, shift: Floats) -> Moments:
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
