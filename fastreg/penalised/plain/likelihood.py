"""The mean loss of one or several linear predictors on a matrix, with its slope and curvature."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csc_array, csr_array

from fastreg.data.parts import Array, Floats
from fastreg.kernels.ols.orthogonalise import variance_of
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.threads import run_in_order

_BLOCK_VALUES = 2**18  # a block is read twice, the second time from cache
_UNCOPIED_VALUES = 2**20  # with no conversion to keep in cache, fewer calls count for more
_BLOCK_PREDICTORS = 2**15
_FEWEST_ROWS, _TASKS = 256, 16
_GOLDEN = (5**0.5 - 1) / 2
_UNSETTLED = 0.02  # what a row may lose as the finite estimates settle, beside the best gain
_FAR = 1e4  # how many spreads from zero a column may lie before blocks are centred

# Given a line of predictors for each class and the response, a family returns each row's loss, and
# lines of its first and second derivatives. It may overwrite the predictors.
Family = Callable[[Floats, Array], tuple[Floats, Floats, Floats]]


def binomial(eta: Floats, y: Array) -> tuple[Floats, Floats, Floats]:
    sign = 1.0 - 2.0 * y
    eta *= sign  # the log-odds of the class that did not occur
    small = np.exp(-abs(eta))
    larger = 1 / (1 + small)
    smaller = small * larger
    loss = np.maximum(eta, 0.0) - np.log(larger)
    return loss[0], np.where(eta > 0, larger, smaller) * sign, smaller * larger


def poisson(eta: Floats, y: Array) -> tuple[Floats, Floats, Floats]:
    mean = np.exp(eta)
    return (mean - y * eta)[0], mean - y, mean


def gaussian(eta: Floats, y: Array) -> tuple[Floats, Floats, Floats]:
    eta -= y
    return eta[0] * eta[0] / 2, eta, np.ones_like(eta)


def multinomial(eta: Floats, y: Array) -> tuple[Floats, Floats, Floats]:
    eta -= eta.max(axis=0)
    places = y * len(y) + np.arange(len(y))
    shares = np.exp(eta)
    total = shares.sum(axis=0)
    shares /= total
    variances = shares - shares * shares
    shares.reshape(-1)[places] -= 1.0
    return np.log(total) - eta.reshape(-1)[places], shares, variances


def _view(matrix: Any, span: slice) -> tuple[Any, Any]:
    """Return some rows, and their transpose. SciPy's slices and constructors would copy them."""
    if isinstance(matrix, np.ndarray):
        return matrix[span], matrix[span].T
    starts = matrix.indptr[span.start : span.stop + 1]
    entries, shape = slice(starts[0], starts[-1]), (len(starts) - 1, matrix.shape[1])
    arrays = matrix.data[entries], matrix.indices[entries], starts - starts[0]
    views = csr_array(shape), csc_array(shape[::-1])
    for view in views:
        view.data, view.indices, view.indptr = arrays
    return views


class Measured(NamedTuple):
    loss: float
    slope: Floats
    variances: Floats  # the mean second derivative of each class


class Likelihood:
    """Coefficients have a line for each class: an intercept, then slopes of the centred columns."""

    centres: Floats
    squares: Floats  # the columns' mean squares about their centres

    def __init__(
        self, matrix: Any, y: Array, weights: Floats, family: Family, n_lines: int, threads: int
    ) -> None:
        """`matrix` is an array or CSR. Call `centre` or `centre_like` next."""
        self.family, self.n_lines, self._threads = family, n_lines, threads
        self._matrix, self.y, self.shares = matrix, y, weights / weights.sum()
        (self.n_rows, self.width), self.n_values = matrix.shape, matrix.size
        self.is_sparse, self._has_unused = not isinstance(matrix, np.ndarray), not weights.all()
        values = _UNCOPIED_VALUES if matrix.dtype == float else _BLOCK_VALUES
        values = max(_BLOCK_VALUES, 8 * self.width) if self.is_sparse else values
        step = int(values * self.n_rows / (self.n_values + 1))
        step = min(step, max(_BLOCK_PREDICTORS // n_lines, self.width * self.is_sparse))
        n_blocks = -(-self.n_rows // max(step, _FEWEST_ROWS))
        step = -(-self.n_rows // (n_blocks + n_blocks % 2 * (n_blocks > 1)))
        spans = [slice(start, start + step) for start in range(0, self.n_rows, step)]
        blocks = [(*_view(matrix, span), y[span], self.shares[span]) for span in spans]
        count = -(-len(blocks) // _TASKS)
        self._tasks = [blocks[first : first + count] for first in range(0, len(blocks), count)]

    def one_row_in(self, count: int) -> Likelihood:
        """Return the loss on some rows, spread evenly but in no period that data might have."""
        places = np.arange(self.n_rows // count)
        places = places * count + (places * _GOLDEN % 1 * count).astype(int)
        rows = self._matrix[places], self.y[places], self.shares[places]
        return Likelihood(*rows, self.family, self.n_lines, self._threads)

    def centre(self, intercept: bool) -> None:
        """Centre the columns on their means, if there is an intercept."""
        origin = np.zeros(self.width)
        if intercept and not self.is_sparse:
            origin += self._matrix[self.shares.argmax()]

        def work(X: Any, transposed: Any, _: Array, shares: Floats) -> list[Any]:
            if self.is_sparse:
                squares = type(transposed)((X.data**2, X.indices, X.indptr), transposed.shape)
                return [transposed @ shares, squares @ shares]
            lines = X - origin
            return [shares @ lines, shares @ np.square(lines, out=lines)]

        leads, squares = self._add_up(work)
        if not np.isfinite(squares).all():
            raise NotFiniteError
        self.centres = (origin + leads) * intercept
        self.squares = variance_of(squares, leads * intercept)
        is_far = (self.centres**2 > _FAR**2 * self.squares) & (self.squares > 0)
        self._is_far = bool(is_far.any()) and not self.is_sparse

    def centre_like(self, other: Likelihood) -> None:
        self.centres, self.squares, self._is_far = other.centres, other.squares, other._is_far

    def _add_up(self, work: Callable[..., list[Any]]) -> list[Any]:
        """Sum the results of `work` on each block, in order. BLAS must be on one thread."""
        total: list[Any] = []

        def add(sums: list[Any], more: list[Any]) -> None:
            with np.errstate(over="ignore", invalid="ignore"):
                sums[:] = [a + b for a, b in zip(sums, more, strict=True)] if sums else more

        def run(blocks: Iterable[Any]) -> list[Any]:
            with np.errstate(over="ignore", invalid="ignore"):
                results = (work(*block) for block in blocks)
                sums = next(results, [])
                for more in results:
                    add(sums, more)
            return sums

        if len(self._tasks) == 1:
            return run(self._tasks[0])
        run_in_order(self._tasks, run, lambda sums: add(total, sums), self._threads)
        return total

    def _respond(self, eta: Floats, y: Array, shares: Floats) -> tuple[Floats, Floats, Floats]:
        if self._has_unused:  # whose losses might overflow
            eta[:, shares == 0] = 0.0
        return self.family(eta, y)

    def measure(self, coefs: Floats) -> Measured:
        slopes, is_far = coefs[:, 1:], self._is_far
        constants = coefs[:, :1] if is_far else coefs[:, :1] - slopes @ self.centres[:, None]
        by_column = np.ascontiguousarray(slopes.T) if self.is_sparse else None

        def work(X: Any, transposed: Any, y: Array, shares: Floats) -> list[Any]:
            if self.is_sparse:
                eta = np.add((X @ by_column).T, constants, order="C")
            else:
                X = X - self.centres if is_far else X.astype(float, copy=False)
                eta = slopes @ X.T + constants
            losses, errors, variances = self._respond(eta, y, shares)
            errors *= shares
            scores = (transposed @ errors.T).T if self.is_sparse else errors @ X
            return [losses @ shares, errors.sum(axis=1, keepdims=True), scores, variances @ shares]

        loss, sums, scores, variances = self._add_up(work)
        scores = scores if is_far else scores - sums * self.centres
        return Measured(float(loss), np.concatenate([sums, scores], axis=1), variances)

    def is_separated_along(self, move: Floats) -> bool:
        """Say whether this change of coefficients suits some row far better, and no row worse."""
        best = worst = 0.0
        for X, _, y, shares in chain.from_iterable(self._tasks):
            with one_blas_thread():
                lines = (X @ move[:, 1:].T).T + (move[:, :1] - move[:, 1:] @ self.centres[:, None])
            if self.family is multinomial:
                gains = lines[y, np.arange(len(y))] - lines
            else:
                gains = np.where(y, lines if self.family is binomial else -abs(lines), -lines)
            best = gains.max(initial=best, where=shares > 0)
            worst = gains.min(initial=worst, where=shares > 0)
        return best > max(1.0, -worst / _UNSETTLED)

    def curvature(self, coefs: Floats) -> Floats:
        """Return the second derivatives in all the coefficients, laid end to end."""
        n_lines, size = coefs.shape
        step = max(_BLOCK_VALUES // coefs.size, _FEWEST_ROWS)

        def work(X: Any, _: Any, y: Array, weights: Floats) -> list[Any]:
            products = np.zeros((coefs.size, coefs.size))
            for first in range(0, len(y), step):
                span = slice(first, first + step)
                lines = np.ones((size, len(y[span])))
                part = X[span].toarray() if self.is_sparse else X[span]
                np.subtract(part.T, self.centres[:, None], out=lines[1:])
                _, errors, variances = self._respond(coefs @ lines, y[span], weights[span])
                if n_lines > 1:
                    shares = errors + (np.arange(n_lines)[:, None] == y[span])
                factors = np.sqrt(weights[span]) * (shares if n_lines > 1 else np.sqrt(variances))
                lines = (factors[:, None] * lines).reshape(coefs.size, -1)
                products += lines @ lines.T
            return [products]

        (products,) = self._add_up(work)
        if n_lines == 1:
            return products
        # Shares sum to 1, so a class's own block is the sum of its blocks with the others.
        blocks, own = products.reshape(n_lines, size, n_lines, size), np.arange(n_lines)
        blocks[own, :, own] = 0.0
        blocks[own, :, own] = -blocks.sum(axis=2)
        return -products
