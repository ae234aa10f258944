"""Gaussian paths: from the summary if the data is tall, and otherwise from its columns."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastreg.core.refitting import Scoring
from fastreg.core.training import check_moments, checked_moments
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.limits import memory_size
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.passes.fold_moments import FoldMoments, summarise_folds
from fastreg.penalised.column_path import ColumnPath
from fastreg.penalised.column_problem import ColumnData
from fastreg.penalised.column_store import stays_sparse
from fastreg.penalised.gaussian_columns import LARGEST_SPARSE_KERNEL, GaussianProblem
from fastreg.penalised.gram_path import SummaryProblem, summary_df, trace_summary
from fastreg.penalised.losses import SQUARED
from fastreg.penalised.path_model import Traced, trace_with_folds
from fastreg.penalised.penalty import LARGEST_DECOMPOSED, Settings, Trace
from fastreg.penalised.refinement import Root
from fastreg.penalised.ridge_path import RidgePath, suits_products
from fastreg.penalised.tuning import FEWEST_FOLD_ROWS, CvCurve, Judge, check_fold_count

_ALWAYS_SUMMARISED = 200  # columns
_MOST_SUMMARISED = 8000
_MOST_SUMMARISED_SPARSE = 2000
_MOST_FOR_FEW_RIDGES = 1000  # sparse columns
_TINY_FOLDS = f"A path's cv with under {FEWEST_FOLD_ROWS} rows to a fold"


@dataclass(frozen=True)
class _Gaussian:
    settings: Settings
    intercept: bool
    nobs: int
    log_weights: float
    null_deviance: float
    family, loss = "gaussian", SQUARED

    def criterion(self, deviance: Floats, n_coefs: Floats, price: float) -> Floats:
        with np.errstate(divide="ignore"):
            fit = self.nobs * (np.log(deviance / self.nobs) + math.log(math.tau) + 1)
        return fit - self.log_weights + price * (n_coefs + 1)

    def scoring(self, rows: Rows) -> Scoring:
        assert rows.response is not None
        return Scoring(rows.response, rows.weights)


@dataclass(frozen=True)
class SummaryModel(_Gaussian):
    moments: Moments
    root: Root | None  # if the path needed it
    needs_rows = False

    def _problem(self, rows: Rows | None, settings: Settings) -> SummaryProblem:
        return SummaryProblem(self.moments, settings, self.intercept, lambda: rows, self.root)

    def solve(self, rows: Any, lambdas: Floats) -> Trace:
        return trace_summary(rows, self._problem(rows, self.settings.at(lambdas)), None)[0]

    def df(self, rows: Any, trace: Trace) -> Floats:
        return summary_df(self._problem(rows, self.settings), trace)


@dataclass(frozen=True)
class ColumnModel(_Gaussian):
    needs_rows = True

    def solve(self, rows: Any, lambdas: Floats) -> Trace:
        if _suits_products(rows, settings := self.settings.at(lambdas), None):
            return RidgePath(rows, SQUARED, settings, self.intercept).trace()
        return ColumnPath(GaussianProblem(_columns(rows, self.intercept), settings)).trace()

    def df(self, rows: Any, trace: Trace) -> Floats:
        if rows.stream is not None:
            return np.full(len(trace.lambdas), np.nan)
        return GaussianProblem(ColumnData(rows, self.intercept), self.settings).df(trace)


def _columns(rows: Rows, intercept: bool) -> ColumnData:
    exception = ", other than a ridge's above λ = 0," * (rows.stream is not None)
    rows.require_host(f"A path over {len(rows.slots) - 2:,} columns{exception}")
    return ColumnData(rows, intercept)


def _suits_products(rows: Rows, settings: Settings, folds: Folds | None) -> bool:
    """The closed forms go first, where they are affordable."""
    width = len(settings.factors)
    if not settings.is_ridge or width <= _ALWAYS_SUMMARISED:
        return False
    is_loo = folds is not None and folds.is_loo
    is_summarised = suits_summary(rows, width, 0 if is_loo else count_cells(folds))
    if rows.stream is not None or is_loo or not stays_sparse(rows, width):
        has_kernel = rows.stream is None and rows.n_rows <= LARGEST_DECOMPOSED
        return not (is_summarised or has_kernel) and suits_products(rows, settings, 0)
    if settings.has_few_lambdas:
        return suits_products(rows, settings, _MOST_FOR_FEW_RIDGES)
    return (
        not is_summarised
        and rows.n_rows > LARGEST_SPARSE_KERNEL
        and suits_products(rows, settings, 0)
    )


def count_cells(folds: Folds | None) -> int:
    return 0 if folds is None else sum(partition.n_cells for partition in folds.partitions)


def suits_summary(rows: Rows, width: int, n_cells: int) -> bool:
    if 8 * width**2 * (8 + n_cells * (2 * rows.threads + 2)) > memory_size() / 2:
        return False
    if rows.device is not None or rows.stream is not None:
        return width <= _MOST_SUMMARISED
    is_sparse = 2 * rows.n_dense < width
    widest = min(rows.n_rows, _MOST_SUMMARISED_SPARSE if is_sparse else _MOST_SUMMARISED)
    return width <= max(widest, _ALWAYS_SUMMARISED)


def _trace_columns(data: ColumnData, settings: Settings, folds: Folds | None) -> Traced:
    whole, weights = GaussianProblem(data, settings), data.weights[data.weights > 0]
    totals = data.nobs, float(np.log(weights).sum()), float(weights.sum() * whole.null_mean_sq)
    path = ColumnPath(whole)
    if folds is not None and folds.is_loo and (losses := whole.left_out_losses(path.lambdas)):
        trace = path.trace()
    else:
        trace, losses = trace_with_folds(
            path, data.rows, folds, Judge.of(SQUARED, settings.score, folds)
        )
    curve = None if folds is None else CvCurve.of(losses)
    return Traced(ColumnModel(settings, data.intercept, *totals), trace, curve)


def _trace_products(rows: Rows, settings: Settings, intercept: bool, folds: Folds | None) -> Traced:
    path = RidgePath(rows, SQUARED, settings, intercept)
    folds = folds and replace(folds, n_rows=rows.n_rows)
    trace, losses = trace_with_folds(path, rows, folds, Judge.of(SQUARED, settings.score, folds))
    totals = path.data.nobs, path.data.log_weights, path.data.weight * path.alone.null_mean_sq
    return Traced(
        ColumnModel(settings, intercept, *totals), trace, CvCurve.of(losses) if folds else None
    )


def trace_gaussian(design: Design, rows: Rows, settings: Settings, folds: Folds | None) -> Traced:
    intercept, width = design.intercept, len(settings.factors)
    if _suits_products(rows, settings, folds):
        return _trace_products(rows, settings, intercept, folds)
    if folds is not None and settings.score == "mae":
        rows.require('score="mae"', streams=True)
    n_cells = count_cells(folds)
    if folds is not None and folds.is_loo and settings.is_ridge:
        n_cells = 0  # it has a closed form
    elif folds is not None:
        check_fold_count(len(folds))
    needs_row_errors = folds is not None and not folds.is_loo and folds.are_small(FEWEST_FOLD_ROWS)
    if needs_row_errors or (rows.device is not None and folds is not None and folds.is_loo):
        rows.require_host(_TINY_FOLDS)
    if needs_row_errors or not suits_summary(rows, width, n_cells):
        return _trace_columns(_columns(rows, intercept), settings, folds)
    summaries: FoldMoments | Folds | None = folds
    if folds is not None and n_cells:
        summaries = summarise_folds(rows, folds, centre=intercept)
        moments = check_moments(design, summaries.total)
        if not folds.is_loo and replace(folds, n_rows=rows.n_rows).are_small(FEWEST_FOLD_ROWS):
            rows.require_host(_TINY_FOLDS)  # a stream's rows are counted only now
    else:
        moments = checked_moments(design, rows)
    null_deviance = moments.centred_sum_sq[-1] if intercept else moments.products[-1, -1]
    totals = moments.nobs, moments.log_weights, float(null_deviance)
    problem = SummaryProblem(moments, settings, intercept, lambda: rows)
    traced = trace_summary(rows, problem, summaries)
    return Traced(SummaryModel(settings, intercept, *totals, moments, problem.root), *traced)
