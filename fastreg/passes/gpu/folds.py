"""Summaries of folds on a GPU. Each row is read once, by the launch for its cell."""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np

from fastreg.data.folds import Partition
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.kernels.gpu.folds import list_fold
from fastreg.kernels.gpu.primitives import THREADS
from fastreg.passes.gpu.launch import launch, new_hashes, pieces, verify, whole
from fastreg.passes.gpu.products import chunk_moments
from fastreg.passes.gpu.rowwise import Projection


class Cells:
    """Lists the rows of each cell of a partition."""

    def __init__(self, partition: Partition, n_rows: int) -> None:
        self._partition, self._n_rows = partition, n_rows
        self._codes = None if partition.codes is None else cupy.asarray(partition.codes)

    def rows_of(self, cell: int) -> Any:
        n_cells, seed = self._partition.n_cells, self._partition.seed
        if self._codes is not None:
            return cupy.flatnonzero(self._codes == cell)
        if seed is None:
            return cupy.asarray([cell])
        rows = cupy.empty(-(-self._n_rows // n_cells), np.int64)
        launch(list_fold, -(-len(rows) // THREADS), cell, n_cells, seed, rows)
        return rows if int(rows[-1]) < self._n_rows else rows[:-1]


def cell_moments(rows: Rows, partition: Partition, shift: Floats) -> list[Moments]:
    chunk, cells, hashes = whole(rows), Cells(partition, rows.n_rows), new_hashes()
    result = [
        chunk_moments(chunk._replace(listed=listed, n_rows=len(listed)), shift, hashes)
        for listed in map(cells.rows_of, range(partition.n_cells))
    ]
    verify(rows, hashes)
    return result


def sum_sq_of_rows(
    rows: Rows, shift: Floats, directions: Floats, cells: tuple[Partition, Mask] | None
) -> Floats:
    chunk, hashes, sums = whole(rows), new_hashes(), cupy.zeros(len(directions))
    weights = chunk.weights if len(chunk.weights) else cupy.ones(rows.n_rows, bool)
    if cells is not None:
        lister, chosen = Cells(cells[0], rows.n_rows), cupy.zeros(rows.n_rows, bool)
        for cell in np.flatnonzero(cells[1]).tolist():
            chosen[lister.rows_of(cell)] = True
        weights = weights * chosen
    projection = Projection(chunk, shift, directions)
    for span, piece in pieces(chunk, 2 * len(directions)):
        lines = projection.lines(piece, hashes)
        sums += cupy.nansum(lines * lines * weights[span], axis=1)  # rows left out are NaN
    verify(rows, hashes)
    return sums.get()
