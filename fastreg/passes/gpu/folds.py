"""Summaries of folds on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

import cupy
import numpy as np

from fastreg.data.folds import Partition
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.kernels.gpu.folds import deal_rows
from fastreg.kernels.gpu.primitives import THREADS
from fastreg.passes.folds import check_room
from fastreg.passes.gpu.launch import (
    is_narrow,
    launch,
    layout_of,
    listing,
    new_hashes,
    pieces,
    verify,
    whole,
)
from fastreg.passes.gpu.products import as_moments, chunk_moments
from fastreg.passes.gpu.rowwise import Projection
from fastreg.passes.gpu.sums import add_narrow

_MOST_TOGETHER = 128  # cells


def _dealt(partition: Partition, n_rows: int, tile_rows: int) -> Any:
    """List shuffled rows by tile, cell and place in the tile."""
    n_cells = partition.n_cells
    rows = cupy.empty((-(-n_rows // (n_cells * tile_rows)), n_cells, tile_rows), np.int64)
    launch(deal_rows, -(-len(rows) * tile_rows // THREADS), partition.seed, rows)
    return rows


def rows_by_cell(partition: Partition, n_rows: int) -> Iterator[Any]:
    """Yield the rows of each cell in turn."""
    cells = range(partition.n_cells)
    if partition.codes is not None:
        codes = cupy.asarray(partition.codes)
        return (cupy.flatnonzero(codes == cell) for cell in cells)
    if partition.seed is None:
        return (cupy.asarray([cell]) for cell in cells)
    [dealt] = _dealt(partition, n_rows, -(-n_rows // len(cells)))
    ends = zip(dealt, dealt[:, -1].get(), strict=True)
    return (rows if last < n_rows else rows[:-1] for rows, last in ends)


def cell_moments(rows: Rows, partition: Partition, shift: Floats) -> list[Moments]:
    chunk, hashes, n_cells = whole(rows), new_hashes(), partition.n_cells
    check_room(rows, n_cells, 2)
    is_shuffled = partition.codes is None and partition.seed is not None
    if is_shuffled and is_narrow(chunk) and n_cells <= _MOST_TOGETHER:
        # In one launch the cells keep abreast, and share the cache lines that their rows share.
        listed = _dealt(partition, rows.n_rows, layout_of(chunk).n_rows).ravel()
        sums = add_narrow(listing(chunk, listed), shift, hashes, n_cells=n_cells)
        result = [as_moments(each, shift) for each in sums]
    else:
        by_cell = rows_by_cell(partition, rows.n_rows)
        made = (chunk_moments(listing(chunk, listed), shift, hashes) for listed in by_cell)
        result = [replace(each, products=each.products.copy()) for each in made]  # unpinned
    verify(rows, hashes)
    return result


def sum_sq_of_rows(
    rows: Rows, shift: Floats, directions: Floats, cells: tuple[Partition, Mask] | None
) -> Floats:
    chunk, hashes, sums = whole(rows), new_hashes(), cupy.zeros(len(directions))
    weights = chunk.weights if len(chunk.weights) else cupy.ones(rows.n_rows, bool)
    if cells is not None:
        chosen = cupy.zeros(rows.n_rows, bool)
        for listed in compress(rows_by_cell(cells[0], rows.n_rows), cells[1]):
            chosen[listed] = True
        weights = weights * chosen
    projection = Projection(chunk, shift, directions)
    for span, piece in pieces(chunk, 2 * len(directions)):
        lines = projection.lines(piece, hashes)
        sums += cupy.nansum(lines * lines * weights[span], axis=1)  # rows left out are NaN
    verify(rows, hashes)
    return sums.get()
