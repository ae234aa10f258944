"""Rows in the form that is quickest to multiply again and again: dense columns, and CSR.

Vectors lie side by side: coefficients are (slots, vectors), and results by row (rows, vectors).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from fastreg.data.parts import Array, Floats, Integers, Mask, Sparse, Values, take
from fastreg.data.rows import NO_MATRIX, Rows, kernel_vector
from fastreg.kernels.paths.row_products import Entries, multiply_rows
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.checksum import hash_values
from fastreg.passes.driver import add_each, add_in_place, over_chunks
from fastreg.passes.threads import on_threads, run_in_order
from fastreg.penalised.tuning import mask_in

_MOST_ROWS, _MOST_VALUES, _FEWEST_ROWS = 2**16, 2**19, 64  # in a stripe, which stays in cache
_VALUES_PER_SUM, _MOST_TASKS = 12, 32  # each task has sums of its own to clear and to merge
NO_SINGLES, _ONES = np.zeros((0, 0), np.float32), np.ones(1)


def _entries(rows: Rows, start: int, stop: int, shift: Floats) -> tuple[Entries, Any]:
    """Return the sparse columns of the complete rows, and apart from them any that are shifted."""
    keep, part = (
        None if rows.keep is None else rows.keep[start:stop],
        rows.parts[0] if rows.parts else None,
    )
    if isinstance(part, Sparse) and keep is None and not shift[rows.n_dense :].any():
        matrix, first = rows.compressed_rows(), int(rows.slots[part.positions[0]])
        span = slice(matrix.indptr[start], matrix.indptr[stop])
        starts = matrix.indptr[start : stop + 1].astype(np.int64) - span.start
        columns, values = matrix.indices[span].astype(np.int32, copy=False), matrix.data[span]
        values = _ONES if (values == 1).all() else np.ascontiguousarray(values, float)
        return Entries(starts, columns.view(np.uint32), values, first), None
    starts, slots, values = rows.entries(start, stop)
    if not len(starts):
        starts = np.zeros(stop - start + 1, np.int64)
    slots = np.where(slots < 0, rows.n_dense - 1, slots)  # the response's, which has no coefficient
    apart = None
    if keep is not None or shift[rows.n_dense :].any():
        from scipy.sparse import csr_array

        matrix = csr_array((values, slots, starts), (stop - start, rows.n_slots))
        matrix = matrix if keep is None else matrix[keep]
        starts, slots = matrix.indptr.astype(np.int64), matrix.indices
        apart = matrix[:, np.flatnonzero(shift[rows.n_dense :]) + rows.n_dense].toarray()
        values = np.where(shift[slots] * (slots >= rows.n_dense), 0.0, matrix.data)
    values = _ONES if (values == 1).all() else values
    return Entries(starts, slots.astype(np.uint32), values, 0), apart


class Stripe:
    """The complete rows of a range, less a shift. A pass may leave notes on it for the next."""

    def __init__(self, rows: Rows, shift: Floats, start: int, stop: int) -> None:
        """`shift` is by slot."""
        keep = slice(None) if rows.keep is None else rows.keep[start:stop]
        self.notes: dict[str, Any] = {}
        self._rows, self._span, self._keep = rows, slice(start, stop), keep

        def vector(values: Values | None) -> Floats:
            return kernel_vector(values, start, stop)[slice(None) if values is None else keep]

        self.y = vector(rows.target) - shift[rows.n_dense - 1]
        self.weights = vector(rows.weights) if rows.weights is not None else np.ones(len(self.y))
        self.offset = vector(rows.offset if rows.target is rows.response else None)
        self._entries, apart = _entries(rows, start, stop, shift)
        self._slots = dense_slots(rows, shift)
        parts = [take(part.values, start, stop)[keep] for part in rows.predictors]
        parts += [] if apart is None else [apart]
        if len(parts) == 1 and parts[0].dtype == float and not shift[self._slots].any():
            self.dense = parts[0].reshape(len(self.y), len(self._slots))
        else:
            self.dense = np.column_stack([np.zeros((len(self.y), 0)), *parts]) - shift[self._slots]

    def of_mask(self, chosen: Any) -> Mask:
        """Return these rows' part of a split's mask."""
        return mask_in(self._rows, chosen)[self._span][self._keep]

    def multiply(
        self,
        coefs: Floats = NO_MATRIX,
        weights: Array = NO_SINGLES,
        given: Floats = NO_MATRIX,
        sums: Floats = NO_MATRIX,
        *,
        squared: bool = False,
    ) -> Floats:
        """As `multiply_rows`, with the dense columns too. Without `sums`, it returns U."""
        has_dense, out = bool(len(self._slots)), NO_MATRIX
        if has_dense and len(coefs):
            out = given = np.dot(self.dense, coefs[self._slots])
        elif has_dense or not len(sums):
            out = np.empty((len(self.y), max(coefs.shape[1], sums.shape[1])))
        multiply_rows(*self._entries, coefs, weights, given, out, sums, squared)
        if has_dense and len(sums):
            sums[self._slots] += np.dot((self.dense**2 if squared else self.dense).T, out)
        return out


def dense_slots(rows: Rows, shift: Floats) -> Integers:
    """Return the slots of a stripe's dense columns, which include sparse ones that are shifted."""
    shifted = np.flatnonzero(shift[rows.n_dense :]) + rows.n_dense
    return np.append(np.arange(1, rows.n_dense - 1), shifted)


def _cut(rows: Rows, shift: Floats) -> list[list[Stripe]]:
    """Return the stripes of each task, by a rule that ignores the number of threads."""
    per_row = rows.n_dense + rows.entries_per_row
    length = min(max(_MOST_VALUES / per_row, _FEWEST_ROWS), _MOST_ROWS)
    n_pairs = rows.n_rows * per_row / max(_VALUES_PER_SUM * rows.n_slots, _MOST_VALUES) / 2
    n_tasks = min(2 * max(round(n_pairs), 1), _MOST_TASKS) if rows.n_rows > length else 1
    count = -int(-rows.n_rows // (length * n_tasks))
    cuts = np.linspace(0, rows.n_rows, n_tasks * count + 1).astype(int).tolist()
    with np.errstate(all="ignore"):
        stripes = on_threads(
            lambda span: Stripe(rows, shift, *span), [*pairwise(cuts)], rows.threads
        )
    return [stripes[first : first + count] for first in range(0, len(stripes), count)]


Sums = Sequence[Any]
Work = Callable[[Stripe, Sums], object]


def _add_up(tasks: list[list[Stripe]], work: Work, start: Callable[[], Sums], threads: int) -> Sums:
    def run(stripes: Iterator[Stripe]) -> Sums:
        sums = start()
        with np.errstate(all="ignore"):
            for stripe in stripes:
                if len(stripe.y):
                    work(stripe, sums)
        return sums

    total: list[Sums] = []
    with one_blas_thread():
        run_in_order(
            tasks,
            run,
            lambda sums: add_in_place(total[0], sums) if total else total.append(sums),
            threads,
        )
    return total[0]


def _of_chunk(shift: Floats, work: Work, start: Callable[[], Sums], rows: Rows) -> Sums:
    hash_values(rows)  # by which a stream knows that it has not changed
    return _add_up(_cut(rows, shift), work, start, rows.threads)


class Stripes:
    """All the rows. Those in memory are cut once, and a stream's anew in every pass."""

    def __init__(self, rows: Rows, shift: Floats) -> None:
        self.rows, self.shift = rows, shift
        self._tasks = _cut(rows, shift) if rows.stream is None else None

    def add_up(self, work: Work, start: Callable[[], tuple[Any, ...]]) -> Sums:
        """Let `work` add each stripe to the arrays or lists from `start`. Both may be sent away."""
        if self._tasks is not None:
            return _add_up(self._tasks, work, start, self.rows.threads)
        return over_chunks(self.rows, partial(_of_chunk, self.shift, work, start), add_each)
