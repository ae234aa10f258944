"""Covariances that allow errors to be related over time (Newey and West 1987).

The meat is Σᵢⱼ max(0, 1 − |tᵢ − tⱼ| / w) sᵢsⱼᵀ, where w is one more than the lags. That weight is
the share of a window of width w that holds both times, so the meat is also ∫ S(t)S(t)ᵀ dt / w, for
S(t) the sum of the scores in the window that ends at t. It is then one Gram matrix, whatever the
lags, and cannot have a negative variance.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.arguments import check_whole
from fastreg.data.keys import crossed, read_keys
from fastreg.data.parts import Array, Floats, Mask
from fastreg.data.times import in_time_order
from fastreg.inference.covariance import Covariance
from fastreg.inference.sandwich import (
    ROUNDING,
    Dependence,
    RowScores,
    in_used_rows,
    weighted_residuals,
    whiten,
)
from fastreg.kernels.rows.moving_sums import moving_sums
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.products import mixed_products
from fastreg.passes.threads import run_in_order

if TYPE_CHECKING:
    from fastreg.inference.clusters import ClusterSums

_BLOCK, _BLOCKS_IN_TASK = 2048, 16  # cells whose windows stay in cache
_WHOLE = 1e-6
# Days and months, in days, with how far summer time and the calendar move them.
_CALENDAR = (1.0, 0.05), (365.25 / 12, 0.2)


def newey_west(scores: RowScores, dependence: Dependence) -> Covariance:
    """Sum the scores in each cell, which is a period or a unit's period, and relate the cells."""
    from fastreg.inference.clusters import cluster_sums

    rows, solution, vectors, *_ = scores
    if dependence.cluster is not None:
        raise ValueError("HAC errors take no cluster. For the units of a panel, pass unit=.")
    if dependence.unit is not None and dependence.time is None:
        raise ValueError("unit needs time, which says how far apart a unit's rows are.")
    rows.require('robust("HAC")')
    weights, residuals = vectors(rows)
    used, scaled, nobs, sum_sq = weighted_residuals(weights, residuals)
    cells, gaps, n_periods, span = _cells(scores, dependence, used)
    if n_periods < 2:
        raise ValueError("HAC errors need at least two periods.")
    lags = int(4 * (n_periods / 100) ** (2 / 9)) if dependence.lags is None else dependence.lags
    if (lags := check_whole("lags", lags, 0)) > span + _WHOLE:
        raise ValueError(f"lags is {lags:,}, but the first and last periods are {span:,.0f} apart.")
    times = np.arange(n_periods if gaps is None else len(gaps) + 1, dtype=float)
    if gaps is not None:  # a longer gap relates no more rows, and would cost the times digits
        np.cumsum(np.minimum(gaps, lags + 1.0), out=times[1:])
    sums = cluster_sums(rows, solution.shift, solution.change, scaled, cells)
    meat = whiten(solution, _window_products(sums, times, lags + 1.0, rows.threads))
    df_resid = nobs - scores.n_parameters
    # Rows that share a period act as one cluster.
    df = df_resid if dependence.unit is not None else min(df_resid, n_periods - 1)
    description = f"HAC, {lags:,} lag{'s' * (lags != 1)}"
    least = ROUNDING * sum_sq / nobs
    return Covariance(nobs / df_resid if df_resid else np.nan, df, meat, None, description, least)


def _cells(
    scores: RowScores, dependence: Dependence, used: Mask
) -> tuple[Array, Floats | None, int, float]:
    """Return each row's cell, the lags between successive cells, and the periods' count and span.

    Cells are in order of unit and then of time, and units are infinitely far apart. With no
    time, each row is a cell, and the lags are None since all are 1.
    """
    if dependence.time is None:
        count = int(np.count_nonzero(used))
        places = np.cumsum(used, dtype=np.int32)
        places -= 1
        return places, None, count, count - 1
    where = scores.rows.n_rows, scores.frame
    cells = in_time_order(in_used_rows(read_keys(dependence.time, "time", *where), used, "time"))
    periods = cells.keys[0]
    gaps = _lags_between(periods)
    n_periods, span = len(cells), float(gaps.sum())
    if dependence.unit is not None:
        units = in_used_rows(read_keys(dependence.unit, "unit", *where), used, "unit")
        cells = crossed(units.numbered(), cells.numbered())
        unit, period = cells.keys
        gaps = np.where(np.diff(unit), np.inf, np.diff(np.append(0.0, np.cumsum(gaps))[period]))
    return cells.codes, gaps, n_periods, span


def _lags_between(periods: Array) -> Floats:
    """Return the steps between ascending times, as multiples of the smallest."""
    steps: Any = np.diff(periods.astype(np.int64) if periods.dtype.kind in "iu" else periods)
    if periods.dtype.kind == "M" and np.datetime_data(periods.dtype)[0] not in "YM":
        steps = steps / np.timedelta64(1, "D")
        for length, slack in _CALENDAR:
            is_uneven = len(steps) and not _are_whole(steps / steps.min(), _WHOLE)
            if is_uneven and _are_whole(steps / length, slack):
                steps = np.round(steps / length) * length
    steps = steps.astype(float)
    return steps / steps.min(initial=np.inf)


def _are_whole(values: Floats, slack: float) -> bool:
    return bool((abs(values - np.round(values).clip(1)) <= slack).all())


def _window_products(sums: ClusterSums, times: Floats, width: float, threads: int) -> Floats:
    """Return ∫ S(t)S(t)ᵀ dt / width, by position."""
    from scipy import sparse

    n_cells, size = sums.dense.shape

    def of_block(first: int) -> Floats:
        stop = min(first + _BLOCK, n_cells)
        low = max(int(times.searchsorted(times[first] - width)) - 1, 0)
        most = 2 * stop - first - low  # a stretch starts where a cell enters or leaves
        out, bounds, roots = np.empty((most, size)), np.empty((most, 2), np.int64), np.empty(most)
        given = sums.dense, times, width, low, first, stop
        count = moving_sums(*given, np.zeros(size), out, bounds, roots)
        if not sums.entries.shape[1]:
            return mixed_products(out[:count])
        lengths = np.diff(bounds[:count]).ravel()
        starts = np.append(0, np.cumsum(lengths))
        members = np.arange(starts[-1]) + np.repeat(bounds[:count, 0] - starts[:-1], lengths)
        windows = np.repeat(roots[:count], lengths), members, starts
        return mixed_products(
            out[:count], sparse.csr_array(windows, (count, n_cells)) @ sums.entries
        )

    def work(firsts: Iterator[int]) -> Any:
        return sum(map(of_block, firsts))

    def add(products: Floats) -> None:
        np.add(total, products, out=total)

    blocks, total = range(0, n_cells, _BLOCK), np.zeros((size + sums.entries.shape[1],) * 2)
    tasks = [blocks[at : at + _BLOCKS_IN_TASK] for at in range(0, len(blocks), _BLOCKS_IN_TASK)]
    with one_blas_thread():
        run_in_order(tasks, work, add, threads)
    return total[np.ix_(sums.slots, sums.slots)] / width
