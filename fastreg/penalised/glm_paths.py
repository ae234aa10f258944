"""Paths of a GLM or a multinomial model: the choice of a solver, and what the path keeps.

Tall data and streams are solved by passes over the rows, large ridges by conjugate gradients, and
the rest from the columns.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastreg.core.family import LinkedFamily, Outcomes
from fastreg.core.refitting import Scoring
from fastreg.core.training import checked_moments
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.levels import Level
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.exceptions import NO_WEIGHT, SeparationWarning, listed, warn
from fastreg.generalised.classes.fitting import (
    ClassSettings,
    count_classes,
    maximise_classes,
    null_class_deviance,
)
from fastreg.generalised.fitting import null_deviance
from fastreg.generalised.irls import maximise_likelihood
from fastreg.generalised.outcome import OutcomeData, without_predictors
from fastreg.generalised.problem import MOST_ITERATIONS, Ending, Problem, predictor_unit
from fastreg.passes.products import summarise
from fastreg.penalised.column_path import ColumnPath
from fastreg.penalised.column_problem import ColumnData
from fastreg.penalised.column_store import stays_sparse
from fastreg.penalised.freedom import degrees_of_freedom, ranks
from fastreg.penalised.glm_columns import GlmProblem, GlmTracker
from fastreg.penalised.glm_row_path import RowPath
from fastreg.penalised.losses import FamilyLoss, MultinomialLoss, PathLoss
from fastreg.penalised.path_model import MaskedPath, Traced, trace_with_folds
from fastreg.penalised.penalty import Settings, Trace, by_class, in_turns
from fastreg.penalised.ridge_path import RidgePath, suits_products
from fastreg.penalised.tuning import CvCurve, Judge

_Posed = RowPath | GlmProblem

_MOST_TESTED = 500  # unpenalised columns that are tested for separation
_ALWAYS_BY_ROWS, _MOST_BY_ROWS, _MOST_DENSE_BY_ROWS = 60, 1500, 400  # columns
_MOST_STREAMED = 8000  # coefficients, other than a ridge's
_MOST_FOR_SPARSE_RIDGE = 300  # coefficients, beyond which a factorisation outlasts the products


def _suits_rows(rows: Rows, width: int, count: int) -> bool:
    if rows.stream is not None:
        return width * count <= _MOST_STREAMED
    is_tall = 10 * width <= rows.n_rows and rows.n_dense <= _MOST_DENSE_BY_ROWS
    return width * count <= _MOST_BY_ROWS and (
        is_tall or width <= min(_ALWAYS_BY_ROWS, rows.n_rows)
    )


def _suits_products(rows: Rows, settings: Settings, count: int) -> bool:
    if not settings.is_ridge:
        return False
    is_by_rows = _suits_rows(rows, len(settings.factors), count)
    if not is_by_rows and (count > 1 or rows.stream is not None):  # nothing else would serve
        return True
    if is_by_rows and rows.stream is None and not stays_sparse(rows, len(settings.factors)):
        return False
    most = _MOST_FOR_SPARSE_RIDGE if rows.stream is None else _MOST_BY_ROWS
    return suits_products(rows, settings, most // count)


def _pose(
    rows: Rows,
    loss: PathLoss,
    settings: Settings,
    intercept: bool,
    get_moments: Callable[[Rows], Moments],
) -> _Posed:
    width = len(settings.factors)
    if _suits_rows(rows, width, loss.n_predictors):
        return RowPath(rows, loss, get_moments(rows), settings, intercept)
    rows.require_host(f"A path of {width * loss.n_predictors:,} coefficients, other than a ridge,")
    return GlmProblem(ColumnData(rows, intercept), settings, loss)


def _path_of(
    rows: Rows,
    loss: PathLoss,
    settings: Settings,
    intercept: bool,
    get_moments: Callable[[Rows], Moments],
) -> tuple[MaskedPath, _Posed | None]:
    if _suits_products(rows, settings, loss.n_predictors):
        return RidgePath(rows, loss, settings, intercept), None
    posed = _pose(rows, loss, settings, intercept, get_moments)
    return posed if isinstance(posed, RowPath) else ColumnPath(posed, GlmTracker), posed


@dataclass(frozen=True)
class _LikelihoodModel:
    settings: Settings
    intercept: bool
    null_deviance: float
    needs_rows = True

    @property
    def loss(self) -> PathLoss:
        raise NotImplementedError

    @property
    def _known(self) -> tuple[bool, Callable[[Rows], Moments]]:
        return self.intercept, partial(summarise, centre=self.intercept)

    def solve(self, rows: Rows, lambdas: Floats) -> Trace:
        return _path_of(rows, self.loss, self.settings.at(lambdas), *self._known)[0].trace()

    def df(self: Any, rows: Rows, trace: Trace) -> Floats:
        settings, count = self.settings, self.loss.n_predictors
        if rows.stream is not None and not _suits_rows(rows, len(settings.factors), count):
            return np.full(len(trace.lambdas), np.nan)
        posed, free = (
            _pose(rows, self.loss, settings, *self._known),
            settings.is_free(trace.coefs[:, 1:]),
        )
        if settings.counts_df:  # a rank is the same under any weights
            twins = posed.twins if isinstance(posed, GlmProblem) else None
            return ranks(
                free, posed.null_freedom, (self.nobs - self.intercept) * max(count - 1, 1), twins
            )

        def at(lam: Floats, coef: Floats, own: Mask) -> Floats:
            slopes = in_turns(posed.scaling.standardised(by_class(coef[None], count)), count)
            return degrees_of_freedom(posed.penalty, lam, slopes, own, partial(posed.freedom, coef))

        return np.concatenate(list(map(at, trace.lambdas[:, None], trace.coefs, free[:, None])))


@dataclass(frozen=True)
class GeneralisedModel(_LikelihoodModel):
    named: LinkedFamily
    outcomes: Outcomes

    @property
    def family(self) -> str:
        return self.named.name

    @property
    def nobs(self) -> int:
        return self.outcomes.nobs

    @property
    def loss(self) -> FamilyLoss:
        model = self.named.for_kernels(self.outcomes)
        return FamilyLoss(self.named, model, abs(predictor_unit(self.named, self.outcomes, model)))

    def criterion(self, deviance: Floats, n_coefs: Floats, price: float) -> Floats:
        """A Tweedie likelihood would need a series in every row at every λ, so it is left out."""
        family = self.named
        if family.likelihood is None or family.likelihood.of_dispersion:
            return np.full(len(deviance), np.nan)
        loglik = np.array([family.loglik(each, self.outcomes) for each in deviance.tolist()])
        return -2 * loglik + price * (n_coefs + (not family.fixed_dispersion))

    def scoring(self, rows: Rows) -> Scoring:
        assert rows.response is not None
        return Scoring(rows.response, rows.weights, self.named)

    def separating(self, rows: Rows) -> Mask | None:
        """Fit without a penalty, and if no finite estimate exists, mark the positions at fault."""
        estimate = maximise_likelihood(Problem(rows, self.named, self.outcomes, self.intercept))
        return estimate.unsettled if estimate.ending is Ending.SEPARATED else None


@dataclass(frozen=True)
class ClassesModel(_LikelihoodModel):
    labels: tuple[Level, ...]  # that the response's numbers stand for
    counts: Floats  # the weight of each; those that have some are the classes
    nobs: int
    family = "multinomial"

    @property
    def loss(self) -> MultinomialLoss:
        return MultinomialLoss(np.flatnonzero(self.counts))

    def criterion(self, deviance: Floats, n_coefs: Floats, price: float) -> Floats:
        return deviance + price * (n_coefs + self.intercept * (self.loss.n_predictors - 2))

    def scoring(self, rows: Rows) -> Scoring:
        assert rows.response is not None
        return Scoring(rows.response, rows.weights, None, True, self.counts > 0)

    def separating(self, rows: Rows) -> Mask | None:
        settings = ClassSettings(self.family, "logit", self.labels, MOST_ITERATIONS)
        estimate = maximise_classes(
            rows, summarise(rows, self.intercept), settings, self.counts, self.intercept
        )[1]
        return estimate.unsettled if estimate.ending is Ending.SEPARATED else None


def trace_generalised(
    data: OutcomeData, design: Design, rows: Rows, settings: Settings, folds: Folds | None
) -> Traced:
    outcomes, intercept = data.describe(design, rows, data.family), design.intercept
    model = GeneralisedModel(settings, intercept, math.nan, data.family, outcomes)
    traced = _trace(model, design, rows, folds)
    null = null_deviance(Problem(rows, data.family, outcomes, intercept))
    return traced._replace(model=replace(model, null_deviance=null))


def trace_classes(
    labels: tuple[Level, ...], design: Design, rows: Rows, settings: Settings, folds: Folds | None
) -> Traced:
    nobs = summarise(rows.derived(without_predictors), False).nobs
    if not nobs:
        raise ValueError(NO_WEIGHT)
    counts = count_classes("multinomial", design, rows, labels)
    null = null_class_deviance(counts, design.intercept)
    return _trace(
        ClassesModel(settings, design.intercept, null, labels, counts, nobs), design, rows, folds
    )


def _trace(
    model: GeneralisedModel | ClassesModel, design: Design, rows: Rows, folds: Folds | None
) -> Traced:
    loss, settings = model.loss, model.settings
    path, posed = _path_of(rows, loss, settings, model.intercept, partial(checked_moments, design))
    folds = folds and replace(folds, n_rows=rows.n_rows)  # a stream's are now counted
    trace, losses = trace_with_folds(path, rows, folds, Judge.of(loss, settings.score, folds))
    assert trace.spreads is not None
    # A penalty keeps estimates finite, so only the columns that have none can separate.
    free = ((settings.factors == 0) | (trace.lambdas[-1] == 0)) & (settings.factors < np.inf)
    free &= (trace.spreads > 0) & np.isinf(settings.limits()).all(axis=0)
    if 0 < free.sum() <= _MOST_TESTED and (posed or rows.stream is None):
        posed = posed or GlmProblem(ColumnData(rows, model.intercept), settings, loss)
        if (unsettled := model.separating(posed.only(free))) is not None:
            names = [
                design.names[j + design.intercept] for j in np.flatnonzero(free)[unsettled[1:-1]]
            ]
            warn(
                f"The response is separated by {listed(names)}, which no penalty holds back, so no "
                "finite estimate exists. Penalise those columns.",
                SeparationWarning,
            )
    return Traced(model, trace, None if folds is None else CvCurve.of(losses))
