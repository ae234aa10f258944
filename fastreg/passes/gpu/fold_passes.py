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
from fastreg.kernels.gpu.copying import deal_rows
from fastreg.kernels.gpu.primitives import THREADS
from fastreg.passes.fold_errors import Errors, Round
from fastreg.passes.fold_moments import check_room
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
from fastreg.passes.gpu.product_passes import add_narrow, as_moments, chunk_moments
from fastreg.passes.gpu.row_passes import Projection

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
        vectors = projection.vectors(piece, hashes)
        sums += cupy.nansum(vectors * vectors * weights[span], axis=1)  # rows left out are NaN
    verify(rows, hashes)
    return sums.get()


def held_out_errors(rows: Rows, round_: Round, shift: Floats, coef: Floats) -> Errors:
    chunk, hashes, cells = whole(rows), new_hashes(), rows_by_cell(round_.partition, rows.n_rows)
    n_models = coef.shape[1]
    parts = [[Errors(*np.zeros((len(Errors._fields), n_models)))] for _ in coef]
    for listed, fold in zip(cells, round_.fold_of_cell.tolist(), strict=True):
        # A cell that is not held out is still read, for the hash.
        projection = Projection(chunk, shift, coef[max(fold, 0)])
        for _, piece in pieces(listing(chunk, listed), 4 * n_models):
            predicted, at = projection.vectors(piece, hashes), piece.listed
            weights = chunk.weights[at].astype(float) if len(chunk.weights) else cupy.ones(len(at))
            used = (weights > 0) & chunk.keep[at] if len(chunk.keep) else weights > 0
            if fold >= 0 and used.any():
                predicted += chunk.offset[at] if len(chunk.offset) else 0.0
                observed = chunk.y[at].astype(float)
                parts[fold].append(_errors(observed[used], predicted[:, used], weights[used]))
    verify(rows, hashes)
    return Errors.stacked([Errors.stacked(own).pooled() for own in parts])


def _errors(observed: Any, predicted: Any, weights: Any) -> Errors:
    def centred(values: Any) -> tuple[Any, Any]:
        first = values[:, :1]  # keeps a constant exact
        mean = first[:, 0] + (values - first) @ weights / weights.sum()
        return mean, values - mean[:, None]

    errors = predicted - observed
    (mean_observed, observed), (mean_predicted, predicted) = map(
        centred, (observed[None], predicted)
    )
    sums = (
        weights.sum(),
        errors**2 @ weights,
        abs(errors) @ weights,
        mean_observed,
        mean_predicted,
        observed**2 @ weights,
        predicted**2 @ weights,
        (observed * predicted) @ weights,
    )
    return Errors(*cupy.stack([cupy.broadcast_to(each, len(errors)) for each in sums]).get())
