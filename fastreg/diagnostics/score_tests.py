"""Tests of what the residuals, or their squares, still depend on. One pass serves them all."""

from __future__ import annotations

import math
from dataclasses import replace
from operator import add
from typing import Any, NamedTuple

import numpy as np

from fastreg.core.records import TestResult
from fastreg.data.parts import Computed, Floats, Mask
from fastreg.data.rows import Piece, Rows
from fastreg.diagnostics.curves import Curves, curves_within
from fastreg.diagnostics.fit_view import Block, FitView
from fastreg.kernels.rows.chunk import new_scratch
from fastreg.kernels.rows.tallies import N_POWERS, add_power_sums
from fastreg.lazy import lazy
from fastreg.linalg.cholesky import factorise, reciprocal
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import matmul
from fastreg.passes.driver import over_chunks
from fastreg.passes.products import Change, changed_products


def power_sums(
    rows: Rows,
    piece: Piece,
    shift: Floats,
    scales: Floats,
    extra: Floats,
    vectors: Floats,
    n_powered: int,
) -> Floats:
    """Return sums by [vector, power from 0 to 4, column]: the positions, then the `extra` columns.

    Columns are shifted and scaled first. For vectors after the first `n_powered`, only the extra
    columns have powers above 1. Vectors must be zero on rows that are left out.
    """
    sums = np.zeros((rows.n_slots + len(extra), len(vectors) * N_POWERS))
    shift, scales, scratch = (
        rows.shift_by_slot(shift),
        rows.by_slot(scales),
        new_scratch(rows.n_dense),
    )
    scales[0] = 1.0
    add_power_sums(piece.chunk, shift, scales, extra, vectors, n_powered, scratch, sums)
    by_position = np.concatenate([sums[rows.slots], sums[rows.n_slots :]])
    result = np.empty((len(vectors), N_POWERS + 1, len(by_position)))
    result[:, 1:] = by_position.T.reshape(len(vectors), N_POWERS, -1)
    result[:, 0] = result[:, 1, :1]
    return result


# The vectors that are summed against the columns, and the columns that we add to the design's.
_WEIGHT, _SCORE, _ONE, _EXCESS, _SQUARE, _CUBE = range(6)
TREND, ORDER, _RESIDUAL = -3, -2, -1
_NEW = 1e-9  # the share of a column's sum of squares that must remain for it to count as new


class Gain(NamedTuple):
    """A test, and the sum of squares that it explains beyond what chance would."""

    test: TestResult
    excess: float = math.nan


class ScoreTests:
    """Give it the sum of every block's `take` through `add`."""

    def __init__(self, view: FitView) -> None:
        self._view, spread = view, view.spread
        self._scales = np.zeros(len(view.solution.shift))
        self._scales[0] = 1.0
        self._scales[spread.positions] = math.sqrt(view.total_weight) / spread.lengths
        # A trend that is only rounding must not be blown up to look like one.
        self._has_trend = view.explained > 1e-20 * view.deviance
        self._trend_scale = math.sqrt(view.total_weight / (view.explained or math.inf))
        self._middle = view.rows.n_rows / 2
        self._sums: Any = 0.0

    def take(self, block: Block) -> Floats:
        view, size = block.view, len(block.trend)
        # In one allocation, which the allocator then keeps instead of returning it to the system.
        both = np.empty_like(block.trend, shape=(9, size))
        vectors, extra = both[:TREND], both[TREND:]
        np.multiply(block.trend, self._trend_scale * self._has_trend, out=extra[TREND])
        first = block.first_row - self._middle
        np.multiply(np.arange(first, first + size), 1 / self._middle, out=extra[ORDER])
        extra[_RESIDUAL] = block.pearson
        vectors[_WEIGHT], vectors[_ONE] = block.weight, 1.0 if block.used is None else block.used
        np.multiply(np.sqrt(block.weight), block.pearson, out=vectors[_SCORE])
        np.subtract(block.pearson**2, vectors[_ONE], out=vectors[_EXCESS])
        np.multiply(block.weight, extra[TREND] ** 2, out=vectors[_SQUARE])
        np.multiply(vectors[_SQUARE], extra[TREND], out=vectors[_CUBE])
        shift = view.solution.shift
        return power_sums(view.rows, block.piece, shift, self._scales, extra, vectors, _SQUARE)

    def add(self, sums: Floats) -> None:
        self._sums = self._sums + sums

    @classmethod
    def of(cls, view: FitView) -> ScoreTests:
        result = cls(view)
        result.add(view.gather(result.take, np.add, leverage=False))
        return result

    @property
    def residual_powers(self) -> Floats:
        """The sums of the powers 0 to 4 of the Pearson residuals."""
        return self._sums[_ONE, :, _RESIDUAL]

    def _against_columns(self, vector: int) -> Floats:
        """Return a vector's product with each shifted column that has a coefficient."""
        scaled, scales = self._sums[vector, 1, : len(self._scales)], self._scales
        return np.divide(scaled, scales, out=np.zeros(len(scales)), where=scales > 0)

    def _f_test(self, gain: float, df: int, n_tried: int = 1) -> Gain:
        from scipy.special import fdtrc

        df_rest, total = self._view.df_resid - df, self.residual_powers[2]
        if df_rest < 1:
            return Gain(TestResult.undefined("There are too few rows to add a term."))
        rest = max(total - gain, 0.0) / df_rest
        statistic = float(gain / df / rest) if rest else math.inf
        pvalue = min(float(fdtrc(df, df_rest, statistic)) * n_tried, 1.0)
        return Gain(TestResult(statistic, pvalue, (df, df_rest)), float(gain - df * rest))

    def reset(self) -> Gain:
        """Add the square and the cube of the fitted values."""
        if self._view.absorbed is None:
            crossed = np.column_stack([self._against_columns(k) for k in (_SQUARE, _CUBE)])
            own = self._sums[_SQUARE:, 2:4, TREND]
            curves = Curves.of(self._view, own, crossed, self._sums[_SCORE, 2:4, TREND])
        else:
            curves = self._curves_within
        (a, b), (_, c) = curves.remaining[:2, :2]
        gain, df, (first, second) = 0.0, 0, curves.scores[:2]
        if a > _NEW * curves.sum_sq[0]:
            gain, df, second, c = first**2 / a, 1, second - first * b / a, c - b * b / a
        if c > _NEW * curves.sum_sq[1]:
            gain, df = gain + second**2 / c, df + 1
        if not df:
            return Gain(TestResult.undefined("The model already holds every curve in its fit."))
        return self._f_test(gain, df)

    def curvature(self, positions: Any) -> tuple[int, Gain] | None:
        """Return the column whose square would add most, with Bonferroni's p-value.

        A square is adjusted only for its own column, so the gain is a lower bound.
        """
        if self._view.absorbed is None:
            weights, scores = self._sums[[_WEIGHT, _SCORE]][..., positions]
            (_, gains), (_, is_new) = _gains(weights, scores, centre=self._view.design.intercept)
        else:
            curves = self._curves_within
            left = curves.remaining.diagonal()[positions + 1]
            is_new = left > _NEW * curves.sum_sq[positions + 1]
            gains = curves.scores[positions + 1] ** 2 * reciprocal(left * is_new)
        if not is_new.any():
            return None
        best = int(gains.argmax())
        return int(positions[best]), self._f_test(gains[best], 1, int(is_new.sum()))

    @lazy
    def _curves_within(self) -> Curves:
        return curves_within(self._view, self._scales)

    @lazy
    def _excess_variance(self) -> float:
        """The variance of the squared residuals, or NaN if they are all alike."""
        n, _, squares, _, fourths = self.residual_powers
        variance = fourths / n - (squares / n) ** 2
        return float(variance) if variance > _NEW * fourths / n else math.nan

    def _chi_square(self, gain: float, df: int, n_tried: int = 1) -> Gain:
        from scipy.special import chdtrc

        if not df:
            return Gain(TestResult.undefined("The model has no predictor that varies."))
        if math.isnan(variance := self._excess_variance):
            return Gain(TestResult.undefined("All residuals are of the same size."))
        statistic = float(gain / variance)
        pvalue = min(float(chdtrc(df, statistic)) * n_tried, 1.0)
        return Gain(TestResult(statistic, pvalue, df), float(gain - df * variance))

    def breusch_pagan(self) -> Gain:
        """Regress the squared residuals on a constant and the design, without weights."""
        view, solution = self._view, self._view.solution
        if view.rows.weights is not None or not view.design.intercept:
            solution = _unweighted(view)
        whitening = solution.shifted(solution.whitening)[1:]
        gain = (matmul(whitening, self._against_columns(_EXCESS)) ** 2).sum()
        return self._chi_square(gain, len(whitening))

    def variance_along(self, positions: Any) -> tuple[int, Gain]:
        """Return the column on whose parabola the squared residuals depend most."""
        ones, excesses = self._sums[[_ONE, _EXCESS]][..., positions]
        gains, is_new = _gains(ones, excesses, centre=True)
        best = int(gains.sum(axis=0).argmax())
        gain, df = gains[:, best].sum(), int(is_new[:, best].sum())
        return int(positions[best]), self._chi_square(gain, df, len(positions))

    @property
    def variance_grows(self) -> bool:
        """Whether the squared residuals rise with the fitted values."""
        ones, excesses = self._sums[[_ONE, _EXCESS], :2, TREND]
        return bool(excesses[1] > excesses[0] * ones[1] / ones[0])


def _gains(weights: Floats, values: Floats, *, centre: bool) -> tuple[Floats, Mask]:
    """Return what each column, and then its square, explains, and whether each is new.

    The arguments are sums against the powers 0 to 4 of the columns.
    """
    with np.errstate(all="ignore"):
        mean, mean_square = weights[1:3] / weights[0] * centre
        a, b = weights[2] - mean * weights[1], weights[3] - mean * weights[2]
        first, second = values[1] - mean * values[0], values[2] - mean_square * values[0]
        c = weights[4] - mean_square * weights[2] - b * b / a
        is_new = np.array([a > _NEW * weights[2], c > _NEW * weights[4]])
        is_new[1] &= is_new[0]
        return np.where(is_new, [first**2 / a, (second - first * b / a) ** 2 / c], 0.0), is_new


def _unweighted(view: FitView) -> Solution:
    """Return the solution with a whitening of [1, kept columns] for equal weights."""
    solution = view.solution

    def products_of(rows: Rows) -> Floats:
        used = Computed(lambda *span: rows.used(*span).astype(float))
        return changed_products(rows, solution.shift, solution.change, used)

    products = over_chunks(view.rows, products_of, add)
    factor = factorise(products, np.zeros(len(products)), np.r_[False, ~solution.kept[1:], False])
    lengths = factor.lower.diagonal()[:-1]
    return replace(solution, whitening=factor.basis[:-1][lengths > 0] / lengths[lengths > 0, None])


def refit(view: FitView, weights: Floats) -> tuple[float, int]:
    """Return the residual sum of squares and the rank of a fit with other weights.

    The residuals stand in for the response, so that no digits cancel.
    """
    solution, last = view.solution, len(view.solution.shift) - 1
    positions, directions = solution.change
    change = Change(
        np.append(positions, last), np.vstack([directions, solution.residual_direction])
    )
    products = changed_products(view.rows, solution.shift, change, weights)
    lengths = factorise(products, np.zeros(last + 1), np.r_[~solution.kept, False]).lower.diagonal()
    return float(lengths[-1] ** 2), int(np.count_nonzero(lengths[:-1]))
