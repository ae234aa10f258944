"""Half the mean deviance on a matrix, with its derivatives, from the products Xb and Xᵀu alone.

Coefficients are (K, 1 + p): for each linear predictor an intercept, and then the slopes of the
centred columns. Blocks of rows are shared among threads. The caller keeps BLAS on one thread, and
floating-point warnings off.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.parts import Array, Floats
from fastreg.kernels.ols.orthogonalise import variance_of
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.threads import run_in_order
from fastreg.penalised.losses import RowLoss

_BLOCK_VALUES = 2**18  # a block is read twice, the second time from cache
_UNCOPIED_VALUES = 2**20  # with no conversion to keep in cache, fewer calls count for more
_BLOCK_PREDICTORS = 2**15
_FEWEST_ROWS, _TASKS = 256, 16
_GOLDEN = (5**0.5 - 1) / 2
_UNSETTLED = 0.02  # what a row may lose as the finite estimates settle, beside the best gain
_FAR = 1e4  # how many spreads from zero a column may lie before blocks are centred


class Evaluation(NamedTuple):
    value: float
    gradient: Floats
    variances: Floats  # the mean V(μ) of each predictor


class _Block(NamedTuple):
    X: Any
    transposed: Any
    y: Array
    shares: Floats


def _view(matrix: Any, span: slice) -> tuple[Any, Any]:
    """Return some rows, and their transpose. SciPy's slices and constructors would copy them."""
    if isinstance(matrix, np.ndarray):
        return matrix[span], matrix[span].T
    from scipy.sparse import csc_array, csr_array

    starts = matrix.indptr[span.start : span.stop + 1]
    entries, shape = slice(starts[0], starts[-1]), (len(starts) - 1, matrix.shape[1])
    arrays = matrix.data[entries], matrix.indices[entries], starts - starts[0]
    views = csr_array(shape), csc_array(shape[::-1])
    for view in views:
        view.data, view.indices, view.indptr = arrays
    return views


class Likelihood:
    """`matrix` is an array or CSR. Call `centre` or `centre_at` before anything else."""

    centres: Floats
    squares: Floats  # the columns' mean squares about their centres

    def __init__(self, loss: RowLoss, matrix: Any, y: Array, weights: Floats, threads: int) -> None:
        self.loss, self._matrix, self._threads = loss, matrix, threads
        self.y, self.shares = y, weights / weights.sum()
        (self.n_rows, self.width), self.n_values = matrix.shape, matrix.size
        self.is_sparse = not isinstance(matrix, np.ndarray)
        self.shape = loss.n_predictors, self.width + 1
        self.shift: Floats | float = 0.0  # that has been taken from the columns, before `centres`
        self._blocks = [self._block(span) for span in self._spans()]

    def _block(self, span: slice) -> _Block:
        return _Block(*_view(self._matrix, span), self.y[span], self.shares[span])

    def _spans(self) -> list[slice]:
        """Cut the rows into one block, or an even number of equal ones."""
        values = _UNCOPIED_VALUES if self._matrix.dtype == float else _BLOCK_VALUES
        values = max(_BLOCK_VALUES, 8 * self.width) if self.is_sparse else values
        step = int(values * self.n_rows / (self.n_values + 1))
        step = min(step, max(_BLOCK_PREDICTORS // self.shape[0], self.width * self.is_sparse))
        n_blocks = -(-self.n_rows // max(step, _FEWEST_ROWS))
        step = -(-self.n_rows // (n_blocks + n_blocks % 2 * (n_blocks > 1)))
        return [slice(start, start + step) for start in range(0, self.n_rows, step)]

    def subsample(self, stride: int) -> Likelihood:
        """Take one row in `stride`, spread evenly but in no period that data might have."""
        places = np.arange(self.n_rows // stride)
        places = places * stride + (places * _GOLDEN % 1 * stride).astype(int)
        rows = self._matrix[places], self.y[places], self.shares[places]
        return Likelihood(self.loss, *rows, self._threads)

    def centre(self, intercept: bool) -> None:
        """Centre the columns on their means, if there is an intercept."""
        self._take_moments(intercept)
        if self.is_sparse and (is_far := self.centres**2 > _FAR**2 * self.squares).any():
            # Products with these would cancel. Those that have no zeros can be shifted in a copy.
            self._matrix = matrix = self._matrix.copy()
            matrix.sum_duplicates()
            is_full = np.bincount(matrix.indices, minlength=self.width) == self.n_rows
            self.shift = shift = self.centres * (is_far & is_full)
            matrix.data -= shift[matrix.indices]
            self._blocks = [self._block(span) for span in self._spans()]
            self._take_moments(intercept)

    def _take_moments(self, intercept: bool) -> None:
        origin = np.zeros(self.width)
        if intercept and not self.is_sparse:
            origin += self._matrix[self.shares.argmax()]

        def work(block: _Block) -> list[Any]:
            X, transposed, _, shares = block
            if self.is_sparse:
                squares = copy.copy(transposed)
                squares.data = X.data * X.data
                return [transposed @ shares, squares @ shares]
            X = X - origin
            return [shares @ X, shares @ np.square(X, out=X)]

        leads, squares = self._add_up(work)
        if not np.isfinite(squares).all():
            raise NotFiniteError
        self.centre_at((origin + leads) * intercept, variance_of(squares, leads * intercept))

    def centre_at(self, centres: Floats, squares: Floats) -> None:
        self.centres, self.squares = centres, squares
        is_far = (centres**2 > _FAR**2 * squares) & (squares > 0)
        self._is_far = bool(is_far.any()) and not self.is_sparse

    def _add_up(self, work: Callable[[_Block], list[Any]]) -> list[Any]:
        """Sum the results of `work` on each block, in an order that threads do not change."""
        if len(blocks := self._blocks) == 1:
            return work(blocks[0])
        total: list[Any] = []

        def add(sums: list[Any], more: list[Any]) -> None:
            with np.errstate(all="ignore"):
                sums[:] = [a + b for a, b in zip(sums, more, strict=True)] if sums else more

        def run(blocks: Iterable[_Block]) -> list[Any]:
            with np.errstate(all="ignore"):
                results = map(work, blocks)
                sums = next(results, [])
                for more in results:
                    add(sums, more)
            return sums

        count = -(-len(blocks) // _TASKS)
        tasks = [blocks[first : first + count] for first in range(0, len(blocks), count)]
        run_in_order(tasks, run, lambda sums: add(total, sums), self._threads)
        return total

    def _predictor(self, coefs: Floats) -> Callable[[_Block], tuple[Floats, Any]]:
        """Return a function that gives a block's η, and the Xᵀ that it used."""
        slopes, is_far = coefs[:, 1:], self._is_far
        constants = coefs[:, :1] if is_far else coefs[:, :1] - slopes @ self.centres[:, None]
        by_column = np.ascontiguousarray(slopes.T) if self.is_sparse else None

        def predict(block: _Block) -> tuple[Floats, Any]:
            if self.is_sparse:
                return np.add((block.X @ by_column).T, constants, order="C"), block.transposed
            X = block.X - self.centres if is_far else block.X.astype(float, copy=False)
            return slopes @ X.T + constants, X.T

        return predict

    def predictors(self, coefs: Floats) -> Floats:
        """Return η, (K, n)."""
        predict = self._predictor(coefs)
        return np.hstack([predict(block)[0] for block in self._blocks])

    def evaluate(self, coefs: Floats) -> Evaluation:
        """Return Σ wᵢ dᵢ / 2 and its gradient −[1 X]ᵀ W (y − μ), with weights that sum to 1."""
        predict = self._predictor(coefs)

        def work(block: _Block) -> list[Any]:
            (eta, transposed), shares = predict(block), block.shares
            residuals, variances, deviances = self.loss.terms(eta, block.y, shares)
            scores = (transposed @ residuals.T).T if self.is_sparse else residuals @ transposed.T
            sums = residuals.sum(axis=1, keepdims=True)
            return [deviances.sum(), sums, scores, variances.sum(axis=1)]

        deviance, sums, scores, variances = self._add_up(work)
        slopes = -scores if self._is_far else sums * self.centres - scores
        return Evaluation(float(deviance) / 2, np.concatenate([-sums, slopes], axis=1), variances)

    def hessian(self, coefs: Floats) -> Floats:
        """Return the second derivatives in all the coefficients, laid end to end."""
        step = max(_BLOCK_VALUES // coefs.size, _FEWEST_ROWS)

        def work(block: _Block) -> list[Any]:
            products = np.zeros((coefs.size, coefs.size))
            for first in range(0, len(block.y), step):
                span = slice(first, first + step)
                X = block.X[span].toarray() if self.is_sparse else block.X[span]
                columns = np.ones((self.width + 1, X.shape[0]))
                np.subtract(X.T, self.centres[:, None], out=columns[1:])
                factors = self.loss.hessian_factors(coefs @ columns)
                factors *= np.sqrt(block.shares[span])
                columns = (factors[:, None] * columns).reshape(coefs.size, -1)
                products += columns @ columns.T
            return [products]

        return self.loss.hessian(self._add_up(work)[0])

    def is_separated_along(self, move: Floats) -> bool:
        """Say whether this change of coefficients suits some row far better, and no row worse."""
        gains, used = self.loss.gains(self.predictors(move), self.y), self.shares > 0
        best, worst = gains.max(initial=0.0, where=used), gains.min(initial=0.0, where=used)
        return bool(best > max(1.0, -worst / _UNSETTLED))
