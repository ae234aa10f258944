"""Passes over the predictors and a panel of responses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.responses import Panel
from fastreg.data.rows import Piece
from fastreg.kernels.chunk import new_scratch, padded
from fastreg.kernels.factor import SHIFT_LOSS, SHIFT_TRIES
from fastreg.kernels.refine import add_gradients
from fastreg.kernels.responses import add_cross_products
from fastreg.passes.products import Change, WorkingColumns, first_shift
from fastreg.passes.ranges import for_pieces, row_time
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.threads import run_in_order

T = TypeVar("T")

_MANY_PANELS = 4
_FEW_ROWS = 4096  # too few for threads to share


class Cross(NamedTuple):
    """What the moments of each response have beyond those of the predictors."""

    shift: Floats
    products: Floats  # a line for each response: with [1, predictors], and last with itself


def for_panels(panels: Sequence[Panel], work: Callable[[Panel], T]) -> list[T]:
    """Return the result of `work` on each panel. Threads take whole ones if the rows are few."""
    rows, results = panels[0].rows, list[T]()
    by_panel = len(panels) >= _MANY_PANELS and rows.n_rows <= _FEW_ROWS
    tasks = [[panel] for panel in panels]
    run_in_order(
        tasks, lambda task: list(map(work, task)), results.extend, rows.threads if by_panel else 1
    )
    return results


def cross_products(panel: Panel, shift: Floats, change: Change | None = None) -> Floats:
    """Return the `products` of a `Cross`, after any change of the predictors' basis."""
    rows, width, working = panel.rows, panel.width, None
    n_dense, slots, shift_by_slot = rows.n_dense, rows.slots, rows.shift_by_slot(shift)
    if change is not None:
        directions = np.pad(change.directions[:, :-1], ((0, 0), (0, width)))
        working = WorkingColumns(rows, shift, Change(change.positions, directions))
        n_dense, slots, shift_by_slot = working.n_dense, working.slots, np.zeros(working.n_dense)
    n_leading, n_sparse = n_dense - width, len(rows.sparse_positions)
    n_lines = padded(n_dense) + n_sparse if n_sparse else padded(n_leading)
    total, checksums = np.zeros((width, panel.first + 1)), []

    def work(pieces: Iterator[Piece]) -> tuple[Floats, int]:
        sums, checksum = np.zeros((n_lines + 1, padded(n_dense))), 0
        scratch = new_scratch(n_dense)
        space = shift_by_slot, n_leading, scratch, sums, sums[-1]
        if working is None:
            checksum = sum(add_cross_products(piece.chunk, *space) for piece in pieces)
        else:
            unchanged = new_scratch(rows.n_dense)
            for piece in pieces:
                lines, piece_checksum = working.dense(piece, unchanged)
                add_cross_products(piece.with_dense(lines).chunk, *space)
                checksum += piece_checksum
        if not np.isfinite(sums[-1, n_leading:n_dense]).all():
            raise NotFiniteError
        return sums[np.append(slots[: panel.first], -1), n_leading:n_dense].T, checksum

    def merge(result: tuple[Floats, int]) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            np.add(total, result[0], out=total)
        checksums.append(result[1])

    n_made = 0 if working is None else n_dense
    time = row_time(rows, n_leading + n_made) + rows.entries_per_row * width
    for_pieces(rows, work, merge, time, n_lines * n_dense + 256 * n_dense, n_made)
    rows.verify(sum(checksums))
    return total


def summarise_panel(panel: Panel, leading: Floats, total_weight: float, centre: bool) -> Cross:
    """Return the responses' products: about points near their means if `centre`.

    `leading` is the shift of [1, predictors].
    """
    shift = first_shift(panel.rows)[panel.first :] if centre else np.zeros(panel.width)
    products = cross_products(panel, np.append(leading, shift))
    for _ in range(SHIFT_TRIES if centre else 0):
        leads, sum_sq = products[:, 0] / total_weight, products[:, -1]
        if not (lost := sum_sq / SHIFT_LOSS > sum_sq - leads * products[:, 0]).any():
            break
        shift = shift + leads * lost
        products = cross_products(panel, np.append(leading, shift))
    return Cross(shift, products)


def exact_gradients(panel: Panel, directions: Floats) -> tuple[Floats, Floats]:
    """Return what `exact_gradient` does, for each response and its line of `directions`."""
    rows, width = panel.rows, panel.width
    lines, zeros = rows.by_slot(directions[:, :-1]), np.zeros(rows.n_slots)
    n_leading, slots = rows.n_dense - width, rows.slots[: panel.first]
    results: list[tuple[Floats, Floats, int]] = []

    def work(pieces: Iterator[Piece]) -> tuple[Floats, Floats, int]:
        sums = np.zeros((2 * width, rows.n_slots)), np.zeros(width)
        space = zeros, n_leading, lines, new_scratch(rows.n_dense), *sums
        checksum = sum(add_gradients(piece.chunk, *space) for piece in pieces)
        return sums[0][:, slots].reshape(width, 2, -1), sums[1], checksum

    time = width * (1 + n_leading / 2 + 10 * rows.entries_per_row)
    for_pieces(rows, work, results.append, time, 20 * lines.size)
    gradients, sums_sq, checksums = zip(*results, strict=True)
    rows.verify(sum(checksums))
    return np.ascontiguousarray(np.concatenate(gradients, axis=1)), np.sum(sums_sq, axis=0)
