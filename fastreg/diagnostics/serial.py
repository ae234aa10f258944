"""Serial correlation: Durbin and Watson's test for a given design, and Breusch and Godfrey's."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.frames import read_factor
from fastreg.data.parts import Floats, Integers, take
from fastreg.data.rows import Piece, Rows
from fastreg.data.stream_sources import factor_in
from fastreg.diagnostics.fit_view import Block, FitView
from fastreg.diagnostics.score_tests import power_sums
from fastreg.kernels.rows.chunk import new_scratch, padded
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.driver import add_each, over_chunks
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
    from scipy import sparse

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


_EXACT_BELOW = 100  # rows, as in lmtest
LAGS = 4


class Serial(NamedTuple):
    """The statistic, its lower and upper tail, and how those were obtained."""

    statistic: float
    lower: float
    upper: float
    note: str
    centre: float = 2.0  # against which its size is judged


def from_normal(statistic: float, mean: float, variance: float, note: str) -> Serial:
    z = (statistic - mean) / math.sqrt(2 * variance)
    return Serial(statistic, math.erfc(-z) / 2, math.erfc(z) / 2, note)


def serial_correlation(view: FitView, order: Integers) -> Serial:
    """Test the weighted residuals in this order. There must be two degrees of freedom."""

    residuals, solution = view.residuals()[order], view.solution
    statistic = float((np.diff(residuals) ** 2).sum() / (residuals**2).sum())
    if view.absorbed is not None:
        return _within_levels(view, order, statistic)
    if view.nobs < _EXACT_BELOW:
        return _exact(view, order, statistic)
    products = difference_products(view.rows, solution.shift, solution.change, order)
    first, second = (matmul(matmul(solution.whitening, p), solution.whitening.T) for p in products)
    return _approximate(view, statistic, first, second)


def _within_levels(view: FitView, order: Integers, statistic: float) -> Serial:
    """Residuals that add up to zero in a small level are negatively related by construction.

    The mean allows for that in the first factor; any other parameter takes away an average share.
    """
    rows, absorbed = view.rows, view.absorbed
    assert absorbed is not None and rows.codes is not None  # noqa: PT018
    own = absorbed.leverage(rows)[order]
    if rows.weights is not None:
        own *= take(rows.weights, 0, rows.n_rows)[order]
    shared = np.sqrt(own[1:] * own[:-1]) * (np.diff(rows.codes[0, order]) == 0)
    mean = (2 - own[1:] - own[:-1] + 2 * shared).sum() / (view.nobs - own.sum())
    serial = from_normal(statistic, float(mean), 4 / view.df_resid, "large-sample")
    return serial._replace(centre=float(mean))


def serial_in_stream(view: FitView) -> Serial:
    """Like `serial_correlation`, in the order of a stream's rows."""
    solution, rows = view.solution, view.rows
    if view.nobs < _EXACT_BELOW:
        view = view.on(rows.collected())  # type: ignore[attr-defined]
        return serial_correlation(view, view.ordered(None))
    whitening = solution.shifted(solution.whitening)
    run = view.gather(_Run.of, _joined, leverage=False, directions=whitening)
    assert run is not None
    statistic = float(run.first[0, 0]) / run.sum_sq
    return _approximate(view, statistic, run.first[1:, 1:], run.second[1:, 1:])


class _Run(NamedTuple):
    """Successive used rows, each a weighted residual and then the whitened columns."""

    n_rows: int
    sum_sq: float  # of the residuals
    first: Floats  # the products of the differences
    second: Floats  # of the second differences, with the end rows repeated
    ends: Floats  # the first and the last row
    bends: Floats  # their second differences

    @classmethod
    def of(cls, block: Block) -> _Run | None:
        series = np.vstack([block.deviance, block.extra * np.sqrt(block.weight)])
        series = series if block.used is None else series[:, block.used]
        if not series.size:
            return None
        steps = np.diff(series)
        bends = np.diff(steps, prepend=0.0, append=0.0)
        products = matmul(steps, steps.T), matmul(bends, bends.T)
        ends = series.T[[0, -1]], bends.T[[0, -1]]
        return cls(series.shape[1], float((series[0] ** 2).sum()), *products, *ends)


def _joined(run: _Run | None, later: _Run | None) -> _Run | None:
    """The step across the seam changes the second difference on each side of it."""
    if run is None or later is None:
        return run or later
    step, old = later.ends[0] - run.ends[1], np.array([run.bends[1], later.bends[0]])
    new = old + np.array([step, -step])
    head = new[0] if run.n_rows == 1 else run.bends[0]
    tail = new[1] if later.n_rows == 1 else later.bends[1]
    return _Run(
        run.n_rows + later.n_rows,
        run.sum_sq + later.sum_sq,
        run.first + later.first + np.outer(step, step),
        run.second + later.second + matmul(new.T, new) - matmul(old.T, old),
        np.array([run.ends[0], later.ends[1]]),
        np.array([head, tail]),
    )


def _approximate(view: FitView, statistic: float, first: Floats, second: Floats) -> Serial:
    """`first` and `second` are the products of those differences of the whitened rows."""
    # The traces of the numerator's matrix and of its square, on the space of the residuals.
    n, df = view.nobs, view.df_resid
    trace = 2 * (n - 1) - np.trace(first)
    trace_of_square = 2 * (3 * n - 4) - 2 * np.trace(second) + (first**2).sum()
    variance = 2 * (trace_of_square - trace**2 / df) / (df * (df + 2))
    return from_normal(statistic, float(trace / df), float(variance), "normal approximation")


def _exact(view: FitView, order: Integers, statistic: float) -> Serial:
    solution = view.solution
    basis = view.per_row(
        lambda block: list(block.extra * np.sqrt(block.weight)),
        view.rank,
        leverage=False,
        directions=solution.shifted(solution.whitening),
    )[:, order]
    with one_blas_thread():
        complement = np.linalg.qr(basis.T, mode="complete")[0][:, view.rank :]
        values = np.linalg.svd(np.diff(complement, axis=0), compute_uv=False) ** 2
    multiples = np.pad(values, (0, view.df_resid - len(values))) - statistic
    return Serial(statistic, _chance_negative(multiples), _chance_negative(-multiples), "exact")


def _chance_negative(multiples: Floats) -> float:
    """Return the chance that these multiples of independent squared normals sum below zero.

    The moment generating function is inverted along the line through its saddle point, where
    nothing cancels, so tiny chances keep their digits.
    """
    if multiples.min() >= 0 or multiples.max() <= 0:
        return float(multiples.max() <= 0)
    scaled = multiples / -multiples.min()
    candidates = np.linspace(0.002, 0.998, 250)
    heights = -np.log1p(np.outer(candidates, scaled)).sum(axis=1) / 2 - np.log(candidates)
    centre, step = candidates[heights.argmin()], 0.05
    width = min(centre, 1 - centre)
    u = np.arange(step / 2, 40, step)
    points = centre + 1j * width * np.sinh(u)
    values = np.exp(-np.log(1 + np.outer(points, scaled)).sum(axis=1) / 2) / points
    return min(float((values.real * np.cosh(u)).sum() * width * step / math.pi), 1.0)


def lagged_residuals(
    view: FitView, order: Integers | None, lags: int = LAGS
) -> tuple[float, float]:
    """Return the R² of the residuals on the design and some lags of their own, and its p-value.

    n·R² is χ² with a degree for each lag, even beside a lagged response (Breusch 1978, Godfrey
    1978). Lags from before the first row, of the data or of a stream's chunk, are zero.
    """
    from scipy.special import chdtrc

    def sums_of(rows: Rows) -> list[Floats]:
        own = view.on(rows)
        places = own.ordered(None) if order is None else order
        residuals, lagged = own.residuals()[places], np.zeros((lags + 1, rows.n_rows))
        for lag, shifted in enumerate(lagged):
            shifted[places[lag:]] = residuals[: max(len(places) - lag, 0)]

        def against_columns(block: Block) -> Floats:
            vectors, shift = lagged[1:, block.span] * np.sqrt(block.weight), own.solution.shift
            scales, extra = np.ones(len(shift)), vectors[:0]
            return power_sums(rows, block.piece, shift, scales, extra, vectors, 0)[:, 1]

        return [matmul(lagged, lagged.T), own.gather(against_columns, np.add, leverage=False)]

    view.prepare(leverage=False)
    products, crossed = over_chunks(view.rows, sums_of, add_each)
    known = matmul(crossed, view.solution.shifted(view.solution.whitening).T)
    unexplained, with_lags = products[1:, 1:] - known @ known.T, products[0, 1:]
    r2 = with_lags @ np.linalg.lstsq(unexplained, with_lags, 1e-9)[0] / products[0, 0]
    return float(r2), float(chdtrc(lags, view.nobs * r2))


def across_clusters(view: FitView, order: Integers | None) -> tuple[int, float]:
    """Count the neighbours that share no cluster, and correlate their residuals."""
    ways = view.cluster if isinstance(view.cluster, tuple) else (view.cluster,)

    def sums_of(rows: Rows) -> Floats:
        own = view.on(rows)
        places = own.ordered(None) if order is None else order
        residuals, apart = own.residuals()[places], np.ones_like(places[1:], bool)
        for way in ways:
            if rows.batch is None:
                codes = read_factor(way, "cluster", rows.n_rows, own.source.frame).codes[places]
            else:
                codes = factor_in(rows.batch, "cluster", way).codes[places]
            apart &= codes[1:] != codes[:-1]
        first, second = residuals[:-1][apart], residuals[1:][apart]
        return np.array([len(first), (first * second).sum(), (first**2 + second**2).sum() / 2])

    rows: Any = view.rows
    view.prepare(leverage=False)
    count, products, squares = (
        sums_of(rows) if rows.stream is None else rows.reduce(sums_of, np.add, False, set(ways))
    )
    return int(count), float(products / (squares or 1.0))
