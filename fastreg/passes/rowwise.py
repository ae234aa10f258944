"""Passes that give a result for each row, and the refinement pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.rows import NO_FLOATS, Piece, Rows
from fastreg.kernels.chunk import new_scratch, padded
from fastreg.kernels.project import add_sparse_forms, project
from fastreg.kernels.refine import add_gradient
from fastreg.passes.ranges import for_pieces, row_time


class Quadratic(NamedTuple):
    """The squared length of `root` @ a shifted row, plus a form in the row's sparse columns."""

    root: Floats
    sparse_form: Floats | None = None


def tiled(directions: Floats) -> Floats:
    """Add lines of zeros, up to a whole number of tiles."""
    result = np.zeros((padded(len(directions)), directions.shape[1]))
    result[: len(directions)] = directions
    return result


def evaluate(
    rows: Rows, shift: Floats, directions: Floats, quadratic: Quadratic | None = None
) -> Floats:
    """Return a line for each direction times the shifted rows, then one for the quadratic.

    Rows that are left out get NaN.
    """
    n_linear = len(directions)
    stacked = directions if quadratic is None else np.vstack([directions, quadratic.root])
    stacked, shift = tiled(rows.by_slot(stacked)), rows.by_slot(shift)
    result = np.zeros((n_linear + (quadratic is not None), rows.n_rows))
    checksums: list[int] = []

    def work(pieces: Iterator[Piece]) -> int:
        scratch, checksum = new_scratch(rows.n_dense), 0
        for piece in pieces:
            chunk = piece.chunk
            out = result[:, chunk.start : chunk.stop]
            squares = NO_FLOATS if quadratic is None else out[-1]
            checksum += project(
                chunk, shift, stacked, scratch, result[:n_linear], chunk.start, squares
            )
            if quadratic is not None and quadratic.sparse_form is not None:
                add_sparse_forms(chunk, quadratic.sparse_form, squares)
            if len(chunk.keep):
                out[:, ~chunk.keep] = np.nan
        return checksum

    for_pieces(rows, work, checksums.append, row_time(rows, len(stacked)))
    rows.verify(sum(checksums))
    return result


def exact_gradient(rows: Rows, direction: Floats) -> tuple[Floats, float]:
    """Return the gradient and the weighted sum of squares of `direction` @ the unshifted rows.

    The gradient comes as lines whose exact sum it is.
    """
    direction, zeros = rows.by_slot(direction), np.zeros(rows.n_slots)
    results: list[tuple[Floats, int, float]] = []

    def work(pieces: Iterator[Piece]) -> tuple[Floats, int, float]:
        scratch, gradient = new_scratch(rows.n_dense), np.zeros((2, rows.n_slots))
        sums = [
            add_gradient(piece.chunk, zeros, direction, scratch, gradient, NO_FLOATS)
            for piece in pieces
        ]
        return gradient[:, rows.slots], sum(s[0] for s in sums), sum(s[1] for s in sums)

    for_pieces(rows, work, results.append, row_time(rows, 20), 2 * rows.n_slots)
    gradients, checksums, sums_sq = zip(*results, strict=True)
    rows.verify(sum(checksums))
    return np.ascontiguousarray(np.vstack(gradients)), float(np.sum(sums_sq))
