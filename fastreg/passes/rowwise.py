"""Passes that give a result for each row, and the refinement pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from fastreg.data.parts import Computed, Floats
from fastreg.data.rows import NO_FLOATS, Piece, Rows
from fastreg.kernels.ols.refine import add_gradient
from fastreg.kernels.rows.chunk import Chunk, Scratch, new_scratch, padded
from fastreg.kernels.rows.project import add_sparse_forms, project
from fastreg.passes.driver import (
    Cost,
    fill_rows,
    map_rows,
    over_chunks,
    reduce_rows,
    row_pass,
    row_time,
)

T = TypeVar("T")


class QuadraticForm(NamedTuple):
    """The squared length of `root` @ a shifted row, plus a form in the row's sparse columns."""

    root: Floats
    sparse_form: Floats | None = None


def tiled(directions: Floats) -> Floats:
    """Add vectors of zeros, up to a whole number of tiles."""
    result = np.zeros((padded(len(directions)), directions.shape[1]))
    result[: len(directions)] = directions
    return result


class Projection:
    """Directions and a quadratic, laid out for the kernel."""

    def __init__(
        self, rows: Rows, shift: Floats, directions: Floats, quadratic: QuadraticForm | None
    ) -> None:
        stacked = directions if quadratic is None else np.vstack([directions, quadratic.root])
        self._stacked, self._shift = tiled(rows.by_slot(stacked)), rows.shift_by_slot(shift)
        self._quadratic, self._n_linear = quadratic, len(directions)
        self.n_vectors = len(directions) + (quadratic is not None)
        self.time = row_time(rows, len(self._stacked))

    def fill(self, chunk: Chunk, scratch: Scratch, result: Floats, start: int) -> int:
        """Put the chunk's vectors in `result` from column `start` on."""
        quadratic, out = self._quadratic, result[:, start : start + chunk.stop - chunk.start]
        linear, squares = result[: self._n_linear], NO_FLOATS if quadratic is None else out[-1]
        checksum = project(chunk, self._shift, self._stacked, scratch, linear, start, squares)
        if quadratic is not None and quadratic.sparse_form is not None:
            add_sparse_forms(chunk, quadratic.sparse_form, squares)
        if len(chunk.keep):
            out[:, ~chunk.keep] = np.nan
        return checksum


@row_pass(twin="fastreg.passes.gpu.row_passes")
def evaluate(
    rows: Rows, shift: Floats, directions: Floats, quadratic: QuadraticForm | None = None
) -> Floats:
    """Return a vector for each direction times the shifted rows, then one for the quadratic.

    Rows that are left out get NaN.
    """
    projection = Projection(rows, shift, directions, quadratic)
    result = np.empty((projection.n_vectors, rows.n_rows))

    def fill(piece: Piece, scratch: Scratch) -> int:
        return projection.fill(piece.chunk, scratch, result, piece.chunk.start)

    fill_rows(rows, Cost(projection.time), fill)
    return result


def evaluated(
    rows: Rows, shift: Floats, directions: Floats, quadratic: QuadraticForm | None = None
) -> Computed:
    """Like `evaluate`, as columns that are made when they are read."""
    projection = Projection(rows, shift, directions, quadratic)

    def compute(start: int, stop: int) -> Floats:
        piece = rows.piece(start, stop := min(stop, rows.n_rows))
        result = np.empty((projection.n_vectors, stop - start))
        projection.fill(piece.chunk, new_scratch(rows.n_dense), result, 0)
        return result.T

    return Computed(compute)


@row_pass(twin="fastreg.passes.gpu.row_passes")
def evaluate_pieces(
    rows: Rows,
    shift: Floats,
    directions: Floats,
    quadratic: QuadraticForm | None,
    use: Callable[[Piece, Floats], T],
    merge: Callable[[T], None],
) -> None:
    """Like `evaluate`, but hand each piece's vectors to `use` instead of keeping them.

    `use` runs in any thread, and `merge` gets its results in row order.
    """
    projection = Projection(rows, shift, directions, quadratic)

    def work(piece: Piece, scratch: Scratch) -> tuple[int, T]:
        vectors = np.empty((projection.n_vectors, piece.chunk.stop - piece.chunk.start))
        return projection.fill(piece.chunk, scratch, vectors, 0), use(piece, vectors)

    map_rows(rows, Cost(projection.time, made_per_row=projection.n_vectors + 2), work, merge)


@row_pass(twin="fastreg.passes.gpu.row_passes")
def exact_gradient(rows: Rows, direction: Floats) -> tuple[Floats, float]:
    """Return the gradient and the weighted sum of squares of `direction` @ the unshifted rows.

    The gradient comes as vectors whose exact sum it is.
    """
    if rows.stream is not None:
        return over_chunks(rows, lambda chunk: _added(exact_gradient(chunk, direction)), _added)
    direction, zeros = rows.by_slot(direction), np.zeros(rows.n_slots)

    def add_piece(piece: Piece, scratch: Scratch, sums: list[tuple[Floats, Floats]]) -> int:
        gradient, total = sums[0]
        checksum, sum_sq = add_gradient(piece.chunk, zeros, direction, scratch, gradient, NO_FLOATS)
        total += sum_sq
        return checksum

    # Each task's gradient is kept apart, since adding them would round.
    cost, shape = Cost(row_time(rows, 20), 2 * rows.n_slots), (2, rows.n_slots)
    parts = reduce_rows(
        rows, cost, lambda: [(np.zeros(shape), np.zeros(1))], add_piece, list.extend
    )
    gradients, sums_sq = zip(*parts, strict=True)
    return np.vstack(gradients).take(rows.slots, 1), float(np.sum(sums_sq))


def _added(*gradients: tuple[Floats, float]) -> tuple[Floats, float]:
    """Add results of `exact_gradient` into two vectors."""
    columns = np.vstack([vectors for vectors, _ in gradients]).T.tolist()
    highs = list(map(math.fsum, columns))
    lows = [math.fsum([*column, -high]) for column, high in zip(columns, highs, strict=True)]
    return np.array([highs, lows]), sum(sum_sq for _, sum_sq in gradients)
