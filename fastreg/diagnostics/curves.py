"""Curved columns that a test would add to a fit, and what the fit leaves of them."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fastreg.absorbed.demeaning import Demeaner, effects_on, less_effects
from fastreg.data.design import Columns
from fastreg.data.parts import Computed, Dense, Floats
from fastreg.data.rows import Rows
from fastreg.diagnostics.fit_view import Block, FitView
from fastreg.linalg.cholesky import reciprocal
from fastreg.passes.blas import matmul
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import evaluated


class Curves(NamedTuple):
    remaining: Floats  # their weighted cross-products, beyond what the fit explains
    sum_sq: Floats  # before it explained any
    scores: Floats  # their products with the residuals, in units of sigma

    @classmethod
    def of(cls, view: FitView, own: Floats, crossed: Floats, scores: Floats) -> Curves:
        """`crossed` has their products with the fit's shifted columns."""
        known = matmul(view.solution.shifted(view.solution.whitening), crossed)
        return cls(own - matmul(known.T, known), own.diagonal(), scores)


def _with_curves(view: FitView, scales: Floats, rows: Rows) -> Rows:
    """Return the rows with the curves as further columns, and the residuals as the response."""
    absorbed, size = view.absorbed, len(scales)
    assert absorbed is not None and rows.codes is not None  # noqa: PT018
    codes = rows.codes[: absorbed.factors.n_solved]

    def vectors(block: Block) -> list[Floats]:
        return [block.weight, block.pearson * reciprocal(np.sqrt(block.weight)), block.trend]

    weights, residuals, trend = np.zeros((3, rows.n_rows))
    if rows.n_rows and (view.rows.stream is None or rows.batch is not None):
        weights, residuals, trend = np.nan_to_num(view.on(rows).per_row(vectors, 3, leverage=False))
    within = evaluated(rows, np.zeros(size), np.eye(size)[:-1])
    # Only rounding depends on the centre and the unit of the fitted values.
    centre = absorbed.table[absorbed.factors.levels(0).stop]
    spread = np.ptp(absorbed.table[:, size - 1]) + math.sqrt(view.explained / view.total_weight)

    def compute(start: int, stop: int) -> Floats:
        whole = sum(absorbed.table[own[start:stop], :size] for own in codes) - centre[:size]
        whole[:, :-1] += within.compute(start, stop)
        fitted = (whole[:, -1] + trend[start:stop]) / (spread or 1.0)
        return np.column_stack([fitted**2, fitted**3, (whole * scales)[:, 1:-1] ** 2])

    parts = [*rows.parts, Dense(Computed(compute), np.arange(size - 1, 2 * size - 1))]
    columns = Columns(rows.n_rows, parts, residuals, None, rows.keep, rows.codes)
    return Rows(columns, 2 * size - 1, weights, rows.threads)


def curves_within(view: FitView, scales: Floats) -> Curves:
    """Return the square and cube of the fitted values, then the square of each scaled predictor.

    Powers are of the values with their effects, and are then demeaned in turn.
    """
    assert view.absorbed is not None
    size, rows = len(scales), view.rows.derived(partial(_with_curves, view, scales))
    absorbed = effects_on(rows, Demeaner(rows, view.absorbed.factors))[0]
    within = rows.derived(partial(less_effects, absorbed))
    products, own = moments_about(within, np.zeros(2 * size)).products, slice(size - 1, -1)
    crossed = products[:size, own] * (np.arange(size) < size - 1)[:, None]
    curves = Curves.of(view, products[own, own], crossed, products[-1, own])
    return curves._replace(sum_sq=absorbed.sum_sq[own])
