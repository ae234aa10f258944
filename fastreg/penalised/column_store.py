"""A design column by column, for models with too many columns for a summary.

An array is used where it lies, and a sparse matrix stays sparse. Columns are numbered without the
constant, and only complete rows are present.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastreg.data.parts import Array, Coded, Dense, Floats, Integers, Part, Sparse, Values, take
from fastreg.data.rows import Rows
from fastreg.kernels.ols.orthogonalise import SMALLEST_SUM_SQ
from fastreg.kernels.paths.active_cholesky import aligned_vectors
from fastreg.kernels.paths.column_products import (
    N_COLUMNS,
    N_VECTORS,
    add_dense_products,
    set_sparse_products,
)
from fastreg.kernels.paths.descent import Compressed
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.threads import on_threads, run_in_order

_DENSE_FROM = 0.15  # the share of non-zeros
_WIDE = 2000  # columns, from which a block of rows no longer fits in cache
_FAR = 1e4  # how many spreads from zero a column may lie before it is shifted
_PANEL_VALUES, _LARGEST_PANEL, _PANELS = 2**18, 2**20, 16


class ColumnStore:
    """The predictors, each less its `shift`, which is zero unless that would cost digits."""

    def __init__(self, matrix: Any, shift: Floats, threads: int) -> None:
        self.matrix, self.shift, self.threads = matrix, shift, threads
        self.n_rows, self.width = matrix.shape
        self.is_sparse = not isinstance(matrix, np.ndarray)

    def take(self, columns: Integers) -> Floats:
        """Return some columns as a new array, (k, n)."""
        if self.is_sparse:
            return self.matrix[:, columns].T.toarray().astype(float, copy=False)
        matrix = self.matrix
        values = matrix.take(columns, 1).T if matrix.flags.c_contiguous else matrix.T[columns]
        return np.subtract(values, self.shift[columns, None], dtype=float, order="C")

    def _for_panels(
        self, work: Callable[[slice], Any], merge: Callable[[Any], Any], fewest: int = 64
    ) -> None:
        """Call `work` on ranges of columns, and `merge` on its results in order."""

        def run(parts: Iterator[slice]) -> Any:
            with np.errstate(over="ignore", invalid="ignore"):
                return work(next(parts, slice(0, 0)))

        values = min(max(self.matrix.size / _PANELS, _PANEL_VALUES), _LARGEST_PANEL)
        step = max(int(values * self.width / (self.matrix.size + 1)), fewest)
        step = -(-self.width // (-(-self.width // step) or 1)) or 1  # as many panels, of one size
        tasks = [[slice(j, min(j + step, self.width))] for j in range(0, self.width, step)]
        with one_blas_thread():
            run_in_order(tasks, run, merge, self.threads)

    def _panel(self, part: slice) -> Floats:
        panel = self.matrix[:, part]
        if self.shift[part].any() or panel.dtype != float or 8 not in panel.strides:
            return np.subtract(panel, self.shift[part], dtype=float)
        return panel

    def products(self, vectors: Floats, *, squared: bool = False) -> Floats:
        """Return V X for the vectors V, (k, n), or V times the squares of X."""
        result, groups = np.empty((len(vectors), self.width)), []
        if self.is_sparse or 1 < len(vectors) <= N_VECTORS:  # BLAS spends its time on packing
            for first in range(0, len(vectors), N_VECTORS):
                some = vectors[first : first + N_VECTORS]
                packed = aligned_vectors(self.n_rows, N_VECTORS)
                packed[:, : len(some)] = some.T
                groups.append((packed, result[first : first + N_VECTORS]))

        def work(part: slice) -> None:
            if self.is_sparse:
                starts = self.matrix.indptr[part.start : part.stop + 1].astype(np.int64)
                entries = slice(starts[0], starts[-1])
                values, starts = self.matrix.data[entries], starts - starts[0]
                rows = self.matrix.indices[entries].astype(np.int32, copy=False).view(np.uint32)
            else:
                values = self._panel(part)
            values, width = values * values if squared else values, part.stop - part.start
            if not groups:
                np.matmul(vectors, values, out=result[:, part])
            for packed, out in groups:
                sums = aligned_vectors(width + N_COLUMNS, N_VECTORS)
                if self.is_sparse:
                    set_sparse_products(values, starts, rows, packed, sums)
                else:
                    table = np.array([values.ctypes.data, *values.strides, width, 0], np.int64)
                    add_dense_products(table, packed, sums)
                out[:, part] = sums.T[: len(out), :width]

        self._for_panels(work, lambda _: None)
        return result

    def map_blocks(self, work: Callable[[Integers], Floats], members: Integers) -> Floats:
        """Join the results of `work` on panels of the blocks, which are rows of `members`."""
        step = max(int(_PANEL_VALUES * self.width / (self.matrix.size + 1)) // members.shape[1], 1)
        panels = [members[first : first + step] for first in range(0, len(members), step)]
        return np.concatenate(on_threads(work, panels, self.threads))

    def centred_products(self, vectors: Floats, centres: Floats) -> Floats:
        """Return each vector times each column less its centre."""
        return self.products(vectors) - vectors.sum(axis=1, keepdims=True) * centres

    def moments(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return the columns' means and variances for each row of weights, which sums to 1."""
        with np.errstate(over="ignore"):
            means, squares = self.products(weights), self.products(weights, squared=True)
        if not np.isfinite(squares).all():
            raise NotFiniteError
        check_squares(means, squares)
        variances = squares - means**2
        step = max(_PANEL_VALUES // self.n_rows, 1)
        for shares, mean, variance, square in zip(weights, means, variances, squares, strict=True):
            cancelled = np.flatnonzero(variance * _FAR < square)
            for first in range(0, len(cancelled), step):
                columns = cancelled[first : first + step]
                mean[columns], variance[columns] = mean_and_variance(self.take(columns), shares)
        return means, variances

    def kernel(self, centres: Floats, scales: Floats) -> Floats:
        """Return the products of the rows, with each column scaled.

        Centring only keeps digits: a sparse matrix is left as it is.
        """
        if self.is_sparse:
            scaled = self.matrix.multiply(scales).tocsr()
            return (scaled @ scaled.T).toarray()
        total = np.zeros((self.n_rows, self.n_rows))

        def work(part: slice) -> Floats:
            scaled = self._panel(part) - centres[part]
            if (scales[part] != 1).any():
                scaled *= scales[part]
            return scaled @ scaled.T

        self._for_panels(work, lambda part: np.add(total, part, out=total), 2 * self.n_rows)
        return total


def check_squares(means: Floats, squares: Floats) -> None:
    """Refuse columns whose mean squares, (k, p), have underflowed."""
    if (is_tiny := (squares < SMALLEST_SUM_SQ) & (means != 0)).any():
        raise ValueError(
            f"The values of column {is_tiny.any(axis=0).argmax()} (counting from 0) are too "
            "small to square: their spread must be above about 1e-140. Rescale them."
        )


def mean_and_variance(vectors: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Take two passes over each vector, from a value of it, so that a constant gives zero."""
    origins = vectors[:, weights.argmax()]
    deviations = vectors - origins[:, None]
    leads = matmul(deviations, weights)
    return origins + leads, matmul((deviations - leads[:, None]) ** 2, weights)


class ChosenColumns:
    """Some columns of a store, less `centres` and times `scales`."""

    def __init__(self, store: ColumnStore, columns: Integers, centres: Floats, scales: Floats):
        self._centres, self._scales = centres[columns], scales[columns]
        if store.is_sparse:
            is_all = len(columns) == store.width and (np.diff(columns) > 0).all()
            self._transposed = (store.matrix if is_all else store.matrix[:, columns]).T
        else:
            self._transposed = store.take(columns)
            self._transposed -= self._centres[:, None]
            self._centres = np.zeros(len(columns))

    def combine(self, coefs: Floats) -> Floats:
        """Return Xb for each row b of `coefs`, (k, n)."""
        coefs = coefs * self._scales
        return matmul(coefs, self._transposed) - matmul(coefs, self._centres)[:, None]

    def gram(self, weights: Floats) -> Floats:
        """Return the Gram matrix XᵀWX, for the weights whose means the centres are."""
        if isinstance(self._transposed, np.ndarray):
            products = matmul(self._transposed * weights, self._transposed.T)
        else:
            products = (self._transposed.multiply(weights) @ self._transposed.T).toarray()
        return (products - np.outer(self._centres, self._centres)) * np.outer(*[self._scales] * 2)

    def compressed(self, weights: Floats) -> Compressed:
        """Prepare for coordinate descent, where the scales give unit length under these weights."""
        chosen, roots, (width, n_rows) = self._transposed, np.sqrt(weights), self._transposed.shape
        if isinstance(chosen, np.ndarray):
            values = np.einsum("ji,i,j->ji", chosen, roots, self._scales, order="C").ravel()
            starts, rows = np.arange(width + 1) * n_rows, np.zeros(0, np.uint32)
        else:
            starts, rows = chosen.indptr.astype(np.int64), chosen.indices.astype(np.uint32)
            values = chosen.data * np.repeat(self._scales, np.diff(starts))
            values *= roots[0] if (roots == roots[0]).all() else roots[chosen.indices]
        return Compressed(values, starts, rows, self._centres * self._scales, np.sign(self._scales))


def complete(rows: Rows, values: Values) -> Array:
    """Return the complete rows of a vector or an array."""
    whole = take(values, 0, rows.n_rows)
    return whole if rows.keep is None else whole[rows.keep]


def stays_sparse(rows: Rows, width: int) -> bool:
    n_dense = sum(len(part.positions) for part in rows.parts if isinstance(part, Dense))
    return n_dense + rows.entries_per_row < _DENSE_FROM * width


def column_store(rows: Rows, centre: bool) -> ColumnStore:
    """Gather the predictors. They may be shifted if `centre`, that is, if there is an intercept."""
    width = len(rows.slots) - 1 - (rows.response is not None)
    shift = np.zeros(width)
    if stays_sparse(rows, width):
        matrix = _sparse_matrix(rows, width)
        if centre and (is_full := np.diff(matrix.indptr) == matrix.shape[0]).any():
            shift[is_full] = matrix.data[matrix.indptr[:-1][is_full]]
            matrix.data = matrix.data - np.repeat(shift, np.diff(matrix.indptr))
        return ColumnStore(matrix, shift, rows.threads)
    matrix = dense_matrix(rows, width)
    if centre:
        sample = matrix[:: max(len(matrix) // 8, 1)].astype(float)
        with np.errstate(invalid="ignore", over="ignore"):
            spreads = np.ptp(sample, axis=0)
            is_far = abs(sample[0]) > _FAR * np.where(spreads > 0, spreads, 1.0)
        shift[is_far] = sample[0, is_far]
    return ColumnStore(matrix, shift, rows.threads)


def combine_few(rows: Rows, coefs: Floats) -> Floats | None:
    """Return Xb for each row b of `coefs`, if it uses few columns of one wide array.

    A row gets NaN if any of its values is not finite.
    """
    matrix: Any = rows.parts[0][0] if len(rows.parts) == len(rows.predictors) == 1 else None
    if not isinstance(matrix, np.ndarray) or rows.keep is not None or rows.n_dense < _WIDE:
        return None
    coefs, constants = coefs[:, rows.predictors[0].positions], coefs[:, :1]
    if 4 * len(used := np.flatnonzero(coefs.any(axis=0))) > matrix.shape[1]:
        return None
    coefs, result = coefs[:, used], np.empty((len(coefs), rows.n_rows))
    step = max(_LARGEST_PANEL // (len(used) + 1), 1)
    with np.errstate(invalid="ignore", over="ignore"):
        for first in range(0, rows.n_rows, step):
            panel = matrix[first : first + step]
            starts = constants + 0 * panel.sum(axis=1, dtype=float)
            result[:, first : first + step] = starts + matmul(coefs, panel[:, used].T)
    return result


def _block(rows: Rows, part: Part) -> tuple[Any, Integers]:
    """Return a part's complete rows as a dense or sparse matrix, and its columns' numbers."""
    if isinstance(part, Dense):
        values = complete(rows, part.values)
        return values.reshape(len(values), -1), part.positions - 1
    if isinstance(part, Sparse):
        return part.matrix if rows.keep is None else part.matrix[rows.keep], part.positions - 1
    return _dummies(rows, part)


def _dummies(rows: Rows, part: Coded) -> tuple[Any, Integers]:
    from scipy.sparse import coo_array

    codes = complete(rows, part.codes)
    positions, column_of_code = np.unique(np.append(part.positions, -1), return_inverse=True)
    values = np.ones(len(codes)) if part.values is None else complete(rows, part.values)
    places = np.arange(len(codes)), column_of_code[codes]
    matrix = coo_array((values.astype(float), places), shape=(len(codes), len(positions)))
    return matrix.tocsc()[:, 1:], positions[1:] - 1


def dense_matrix(rows: Rows, width: int) -> Array:
    """Return the predictors of the complete rows, without a copy if they are one array."""
    if len(rows.parts) == 1 and isinstance(rows.parts[0], Dense):
        matrix, columns = _block(rows, rows.parts[0])
        if np.array_equal(columns, np.arange(width)):
            return matrix
    n_rows = rows.n_rows if rows.keep is None else np.count_nonzero(rows.keep)
    columnwise = np.zeros((width, n_rows))
    for part in rows.parts:
        block, columns = _block(rows, part)
        columnwise[columns] = block.T if isinstance(block, np.ndarray) else block.T.toarray()
    return columnwise.T


def _sparse_matrix(rows: Rows, width: int) -> Any:
    from scipy.sparse import csc_array, hstack

    blocks, columns = zip(*(_block(rows, part) for part in rows.parts), strict=True)
    blocks = tuple(csc_array(block, dtype=float) for block in blocks)
    matrix = blocks[0] if len(blocks) == 1 else hstack(blocks, format="csc")
    order = np.argsort(np.concatenate(columns))
    return matrix if np.array_equal(order, np.arange(width)) else matrix[:, order]


class Reweighted(ChosenColumns):
    """The same, with a constant, under working weights whose means are not the centres."""

    def __init__(self, store: ColumnStore, columns: Integers, centres: Floats, scales: Floats):
        super().__init__(store, columns, centres, scales)
        self.width = len(columns)
        self._rooted: Floats | None = None  # kept, since fresh memory costs as much as filling it

    @property
    def n_values(self) -> int:
        return int(self._transposed.size)

    def products(self, vectors: Floats) -> Floats:
        """Return V [1 X] for the vectors V, (k, n)."""
        result = np.empty((len(vectors), len(self._scales) + 1))
        result[:, 0] = vectors.sum(axis=1)
        centred = vectors @ self._transposed.T - result[:, :1] * self._centres
        result[:, 1:] = centred * self._scales
        return result

    def values(self) -> Floats:
        """Return [1 X]ᵀ as a new array."""
        chosen = (
            self._transposed
            if isinstance(self._transposed, np.ndarray)
            else self._transposed.toarray()
        )
        return np.vstack(
            [np.ones(chosen.shape[1]), (chosen - self._centres[:, None]) * self._scales[:, None]]
        )

    def information(self, weights: Floats) -> Floats:
        """Return [1 X]ᵀW[1 X]."""
        if isinstance(self._transposed, np.ndarray):
            if self._rooted is None:
                self._rooted = np.empty((self.width + 1, len(weights)))
            rooted = self._rooted
            np.multiply(self._transposed, np.sqrt(weights, out=rooted[0]), out=rooted[1:])
            rooted[1:] *= self._scales[:, None]
            return matmul(rooted, rooted.T)
        products = (self._transposed.multiply(weights) @ self._transposed.T).toarray()
        sums = self._transposed @ weights
        cross = np.outer(self._centres, sums - self._centres * weights.sum() / 2)
        products -= cross + cross.T
        result = np.empty((len(products) + 1, len(products) + 1))
        result[0] = result[:, 0] = self.products(weights[None])[0]
        np.multiply(products, np.outer(self._scales, self._scales), out=result[1:, 1:])
        return result

    def for_descent(self, weights: Floats, centre: bool) -> tuple[Compressed, Floats]:
        """Prepare for coordinate descent under weights that sum to 1, and return their means."""
        compressed, means = self.compressed(weights), self.products(weights[None])[0, 1:] * centre
        centres = compressed.centres + means
        running = np.append(compressed.values**2, 0.0)
        sum_sq = np.add.reduceat(running, compressed.starts[:-1]) * (np.diff(compressed.starts) > 0)
        sum_sq = np.maximum(sum_sq - centres**2, 1e-12 * sum_sq)
        return compressed._replace(centres=centres, sum_sq=sum_sq), means
