"""The Cholesky factorisation of any number of columns: the kernel on panels, BLAS between them."""

from collections.abc import Iterator

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.kernels.ols.orthogonalise import ALIASED, Cholesky, judge_columns, orthogonalise
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.threads import run_in_order

_ONE_PANEL = 160
_ON_DEVICE_FROM = 400
_PANEL, _RUN_PANEL = 64, 24
_STRIP = 6 * _PANEL  # of a triangle, multiplied at once so that its zeros are mostly skipped


def factorise(
    products: Floats, tolerance: Floats, aliased: Mask, rows: Rows | None = None
) -> Cholesky:
    """Return G = LLᵀ for the (s, s) Gram matrix `products`, by blocked, left-looking Cholesky.

    Columns stay in order. Those known to be `aliased` are passed over, as are any that fail the
    rank rule of `orthogonalise` at this `tolerance`. The `rows` lend their threads, or if a GPU
    holds them it takes a large matrix, unless that has a doubtful column.
    """
    size, sum_sq = len(products), products.diagonal().copy()
    device, threads = (None, 1) if rows is None else (rows.device, rows.threads)
    if device is not None and size >= _ON_DEVICE_FROM and not aliased.any():
        from fastreg.passes.gpu.cholesky import cholesky

        factor = Cholesky(*cholesky(products, device), np.zeros(size))
        judge_columns(factor, sum_sq, tolerance)
        if (factor.lower.diagonal() > 0).all():
            return factor
    factor = Cholesky(products.copy(), np.zeros((size, size)), np.where(aliased, ALIASED, 0.0))
    run = _orthogonal_run(products) if size > _ONE_PANEL else range(0)
    _eliminate(factor, sum_sq, tolerance, range(run.start), threads)
    _eliminate_run(factor, sum_sq, tolerance, run)
    _eliminate(factor, sum_sq, tolerance, range(run.stop, size), threads)
    return factor


def _update_panel(factor: Cholesky, panel: slice, threads: int) -> None:
    """Take from a panel of L and of B what the columns before it explain, a strip at a time."""
    (lower, basis, _), first = factor, panel.start
    leading = lower[panel, :first]
    multiples = leading * -reciprocal(lower.diagonal()[:first])

    def work(starts: Iterator[int]) -> None:
        for start in starts:
            if start < first:
                strip = slice(start, min(start + _STRIP, first))
                basis[panel, strip] = multiples[:, start:] @ basis[start:first, strip]
            else:
                strip = slice(start, start + _STRIP)
                lower[strip, panel] -= lower[strip, :first] @ leading.T

    starts = [*range(first, len(lower), _STRIP), *range(0, first, _STRIP)]
    with one_blas_thread():
        run_in_order(
            [[start] for start in starts], work, lambda _: None, threads if first > _STRIP else 1
        )


def _eliminate(
    factor: Cholesky, sum_sq: Floats, tolerance: Floats, columns: range, threads: int
) -> None:
    lower, basis, _ = factor
    width = _ONE_PANEL if len(lower) <= _ONE_PANEL else _PANEL * (1 + (len(lower) > 4 * _STRIP))
    for first in columns[::width]:
        stop = min(first + width, columns.stop)
        panel = slice(first, stop)
        if first:
            _update_panel(factor, panel, threads)
        orthogonalise(factor, sum_sq, tolerance, first, stop)
        if stop < len(lower):
            inverse = basis[panel, panel].T * reciprocal(lower.diagonal()[panel])
            lower[stop:, panel] = matmul(lower[stop:, panel], inverse)


def _orthogonal_run(products: Floats) -> range:
    """Find many early columns with no products between them, as a factor's dummies have none."""
    breaks = np.concatenate([[0], np.flatnonzero(products.diagonal(-1)) + 1, [len(products)]])
    longest = np.diff(breaks).argmax()
    start, stop = breaks[longest : longest + 2].tolist()
    block = products[start:stop, start:stop]
    overlaps = ((block != 0).argmax(axis=1) < np.arange(stop - start)) & (block.diagonal() != 0)
    length = int(np.append(overlaps, True).argmax())
    return range(start, start + length) if length > max(_ONE_PANEL, 2 * start) else range(0)


def _eliminate_run(factor: Cholesky, sum_sq: Floats, tolerance: Floats, run: range) -> None:
    """Like `_eliminate`, in time that grows only as the square of the number of columns.

    These overlap only through the few columns before them. So all that is eliminated from one is
    its `coordinates` on those, times `taken` for its products and `remainders` for its basis.
    """
    if not run:
        return
    (lower, basis, _), start, end = factor, run.start, run.stop
    coordinates, taken = lower[:, :start].copy(), np.eye(start)
    remainders = basis[:start] * -reciprocal(lower.diagonal()[:start])[:, None]
    with one_blas_thread():
        for first in run[::_RUN_PANEL]:
            stop = min(first + _RUN_PANEL, end)
            panel, shared = slice(first, stop), taken @ coordinates[first:stop].T
            lower[panel, panel] -= coordinates[panel] @ shared
            lower[end:, panel] -= lower[end:, :first] @ lower[panel, :first].T
            np.matmul(coordinates[panel], remainders[:, :first], out=basis[panel, :first])
            orthogonalise(factor, sum_sq, tolerance, first, stop)
            inverse_lengths = reciprocal(lower.diagonal()[panel])
            inverse = basis[panel, panel].T * inverse_lengths
            added = -shared @ inverse
            np.matmul(coordinates[stop:end], added, out=lower[stop:end, panel])
            lower[end:, panel] = lower[end:, panel] @ inverse
            taken += added @ added.T
            remainders[:, :stop] -= (added * inverse_lengths) @ basis[panel, :stop]


def reciprocal(values: Floats) -> Floats:
    """Return 1 / values, and zero for zero."""
    return np.divide(1.0, values, out=np.zeros(len(values)), where=values != 0)
