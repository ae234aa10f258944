"""Binomial and Poisson paths: by passes over the rows if they are many, else from the columns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fastreg.core.family import LinkedFamily, Outcomes
from fastreg.core.refitting import Scoring
from fastreg.core.training import checked_moments
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.exceptions import SeparationWarning, listed, warn
from fastreg.generalised.fitting import null_deviance
from fastreg.generalised.irls import maximise_likelihood
from fastreg.generalised.outcome import OutcomeData
from fastreg.generalised.problem import Ending, Problem
from fastreg.kernels.glm.families import DISTRIBUTIONS, KernelFamily
from fastreg.passes.products import summarise
from fastreg.penalised.column_path import ColumnPath, suits_quasi_newton
from fastreg.penalised.column_problem import ColumnData
from fastreg.penalised.column_store import stays_sparse
from fastreg.penalised.freedom import degrees_of_freedom, ranks
from fastreg.penalised.glm_columns import GlmProblem, GlmTracker
from fastreg.penalised.glm_row_path import RowPath
from fastreg.penalised.losses import CanonicalLoss
from fastreg.penalised.path_model import Traced, trace_with_folds
from fastreg.penalised.penalty import (
    FEWEST_FOLD_ROWS,
    CvCurve,
    Settings,
    Trace,
)

_Posed = RowPath | GlmProblem

_MOST_TESTED = 500  # unpenalised columns that are tested for separation
_SPARSE_ROWS_PER_COLUMN = 50  # below which a factorisation outlasts many sparse products
_ALWAYS_BY_ROWS, _MOST_BY_ROWS, _MOST_DENSE_BY_ROWS = 60, 1500, 400  # columns


def _suits_rows(rows: Rows, settings: Settings) -> bool:
    width = len(settings.factors)
    is_short = rows.n_rows < _SPARSE_ROWS_PER_COLUMN * width
    if is_short and suits_quasi_newton(settings, rows.n_rows, width) and stays_sparse(rows, width):
        return False
    is_tall = 10 * width <= rows.n_rows and rows.n_dense <= _MOST_DENSE_BY_ROWS
    return width <= (_MOST_BY_ROWS if is_tall else min(_ALWAYS_BY_ROWS, rows.n_rows))


def _path_of(posed: _Posed) -> RowPath | ColumnPath:
    return posed if isinstance(posed, RowPath) else ColumnPath(posed, GlmTracker)


def _pose(
    rows: Rows,
    family: LinkedFamily,
    model: KernelFamily,
    settings: Settings,
    intercept: bool,
    get_moments: Callable[[Rows], Moments],
) -> _Posed:
    loss = CanonicalLoss(family, DISTRIBUTIONS[model.distribution])
    if _suits_rows(rows, settings):
        return RowPath(rows, loss, model, get_moments(rows), settings, intercept)
    return GlmProblem(ColumnData(rows, intercept), settings, loss, model)


@dataclass(frozen=True)
class GeneralisedModel:
    settings: Settings
    intercept: bool
    named: LinkedFamily
    model: KernelFamily
    outcomes: Outcomes
    null_deviance: float
    needs_rows = True

    @property
    def family(self) -> str:
        return self.named.name

    @property
    def nobs(self) -> int:
        return self.outcomes.nobs

    def _posed(self, rows: Rows, settings: Settings) -> _Posed:
        known = self.named, self.model, settings, self.intercept
        return _pose(rows, *known, partial(summarise, centre=self.intercept))

    def solve(self, rows: Rows, lambdas: Floats) -> Trace:
        return _path_of(self._posed(rows, self.settings.at(lambdas))).trace()

    def df(self, rows: Rows, trace: Trace) -> Floats:
        posed = self._posed(rows, self.settings)
        if self.settings.counts_df:  # a rank is the same under any weights
            twins = posed.twins if isinstance(posed, GlmProblem) else None
            most = self.nobs - self.intercept
            return ranks(trace.coefs[:, 1:] != 0, posed.null_freedom, most, twins)

        def at(lam: Floats, coef: Floats) -> Floats:
            slopes, trace_of = posed.scaling.standardised(coef[None]), partial(posed.freedom, coef)
            return degrees_of_freedom(posed.penalty, lam, slopes, trace_of)

        return np.concatenate(list(map(at, trace.lambdas[:, None], trace.coefs)))

    def criterion(self, deviance: Floats, n_coefs: Floats, price: float) -> Floats:
        return -2 * self.named.loglik(deviance, self.outcomes) + price * n_coefs

    def mean(self, predictor: Floats) -> Floats:
        return self.named.mean(predictor)

    def scoring(self, rows: Rows) -> Scoring:
        assert rows.response is not None
        return Scoring(rows.response, rows.weights, self.named)


def trace_generalised(
    data: OutcomeData, design: Design, rows: Rows, settings: Settings, folds: Folds | None
) -> Traced:
    outcomes, intercept = data.describe(design, rows, data.family), design.intercept
    problem = Problem(rows, data.family, outcomes, intercept)
    family, model = data.family, problem.model
    posed = _pose(rows, family, model, settings, intercept, partial(checked_moments, design))
    known = GeneralisedModel(settings, intercept, family, model, outcomes, null_deviance(problem))
    by_row = folds is not None and folds.are_small(FEWEST_FOLD_ROWS)
    trace, losses = trace_with_folds(_path_of(posed), rows, folds, by_row)
    _warn_of_separation(design, problem, posed, settings, trace.lambdas[-1])
    return Traced(known, trace, None if folds is None else CvCurve.of(losses))


def _warn_of_separation(
    design: Design, problem: Problem, posed: _Posed, settings: Settings, lam: float
) -> None:
    """A penalty keeps estimates finite, so only the columns that have none can separate."""
    free = ((settings.factors == 0) | (lam == 0)) & (posed.scaling.inverse > 0)
    if settings.positive or not 0 < free.sum() <= _MOST_TESTED:
        return
    rows, held = posed.only(free)
    estimate = maximise_likelihood(replace(problem, rows=rows), held=held)
    if estimate.ending is Ending.SEPARATED:
        separating = np.flatnonzero(free)[estimate.unsettled[1:-1][~held[1:]]]
        names = listed([design.names[j + design.intercept] for j in separating])
        warn(
            f"The response is separated by {names}, which no penalty holds back, so no finite "
            "estimate exists. Penalise those columns.",
            SeparationWarning,
        )
