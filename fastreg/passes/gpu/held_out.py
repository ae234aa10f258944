"""Scoring models on the rows that they did not see, on a GPU."""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.passes.gpu.folds import rows_by_cell
from fastreg.passes.gpu.launch import listing, new_hashes, pieces, verify, whole
from fastreg.passes.gpu.rowwise import Projection
from fastreg.passes.held_out import Errors, Round


def held_out_errors(rows: Rows, round_: Round, shift: Floats, coef: Floats) -> Errors:
    chunk, hashes, cells = whole(rows), new_hashes(), rows_by_cell(round_.partition, rows.n_rows)
    n_models = coef.shape[1]
    parts = [[Errors(*np.zeros((len(Errors._fields), n_models)))] for _ in coef]
    for listed, fold in zip(cells, round_.fold_of_cell.tolist(), strict=True):
        # A cell that is not held out is still read, for the hash.
        projection = Projection(chunk, shift, coef[max(fold, 0)])
        for _, piece in pieces(listing(chunk, listed), 4 * n_models):
            predicted, at = projection.lines(piece, hashes), piece.listed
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
