"""Cross-products of the differences between successive rows, in any order of the rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from fastreg.data.parts import Floats, Integers, take
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.rows.chunk import new_scratch, padded
from fastreg.passes.products import Change, WorkingColumns, mixed_products

_VALUES_PER_PIECE = 2**18
_SHUFFLED_SLABS = 16  # rows out of order are read once for each slab


def difference_products(
    rows: Rows, shift: Floats, change: Change, order: Integers
) -> tuple[Floats, Floats]:
    """Return the products of the first and of the second differences of the rows in `order`.

    These are the weighted working columns, by position. The first and last rows are repeated, so
    that there is a second difference at each row.
    """
    working = WorkingColumns(rows, shift, change)
    step = max(_VALUES_PER_PIECE // working.n_dense, 256)
    is_ascending = bool((order[1:] > order[:-1]).all())
    slab = step if is_ascending else max(step, len(order) // _SHUFFLED_SLABS)
    size = padded(working.n_dense) + len(rows.sparse_positions)
    first, second = np.zeros((2, size, size))
    for start in range(0, len(order), slab):
        places = order.take(np.arange(start - 1, min(start + slab, len(order)) + 1), mode="clip")
        parts = _gather(rows, working, places, step)
        differences = [part[1:] - part[:-1] for part in parts]
        first += mixed_products(*(part[1:] for part in differences))
        second += mixed_products(*(part[1:] - part[:-1] for part in differences))
    by_position = np.ix_(working.slots, working.slots)
    return first[by_position], second[by_position]


def _pieces(rows: Rows, ascending: Integers, step: int) -> Iterator[tuple[Piece, slice]]:
    """Yield pieces that cover these rows, each with the span of them that it holds."""
    done = 0
    while done < len(ascending):
        stop = int(np.searchsorted(ascending, ascending[done] + step))
        yield rows.piece(int(ascending[done]), int(ascending[stop - 1]) + 1), slice(done, stop)
        done = stop


def _gather(rows: Rows, working: WorkingColumns, places: Integers, step: int) -> list[Any]:
    """Return the weighted dense slots of these rows, and their sparse ones if there are any."""
    ranks = np.argsort(places, kind="stable")
    ascending, scratch = places[ranks], new_scratch(rows.n_dense)
    dense, entries = np.zeros((len(places), padded(working.n_dense))), []
    dense[:, 0] = 1.0
    for piece, span in _pieces(rows, ascending, step):
        chunk = piece.chunk
        within = ascending[span] - chunk.start
        dense[ranks[span], 1 : working.n_dense] = working.dense(piece, scratch)[0].T[within]
        if rows.weights is not None:
            weights = take(rows.weights, chunk.start, chunk.stop)[within]
            dense[ranks[span]] *= np.sqrt(weights, dtype=float)[:, None]
        if len(chunk.entry_starts):
            columns = np.maximum(chunk.entry_slots - padded(rows.n_dense), 0)
            values = np.where(chunk.entry_slots < 0, 0.0, chunk.entry_values)
            shape = chunk.stop - chunk.start, len(rows.sparse_positions)
            entries.append(sparse.csr_array((values, columns, chunk.entry_starts), shape)[within])
    if not entries:
        return [dense]
    in_order = sparse.vstack(entries, format="csr")[np.argsort(ranks)]
    return [dense, sparse.diags_array(dense[:, 0]) @ in_order]
