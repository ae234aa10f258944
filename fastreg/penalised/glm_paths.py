"""Binomial and Poisson paths: by passes over the rows if they are many, else from the columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from fastreg.core.family import LinkedFamily, Outcomes
from fastreg.core.refitting import Scoring
from fastreg.core.training import checked_moments
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.rows import Piece, Rows
from fastreg.exceptions import SeparationWarning, listed, warn
from fastreg.generalised.fitting import null_deviance
from fastreg.generalised.irls import maximise_likelihood
from fastreg.generalised.outcome import OutcomeData
from fastreg.generalised.problem import Ending, Problem
from fastreg.kernels.glm.families import KernelFamily
from fastreg.passes.products import summarise
from fastreg.passes.rowwise import evaluate_pieces
from fastreg.penalised.column_store import complete
from fastreg.penalised.freedom import degrees_of_freedom, ranks
from fastreg.penalised.glm_column_path import ColumnPath
from fastreg.penalised.glm_row_path import RowPath
from fastreg.penalised.path_model import Traced
from fastreg.penalised.penalty import (
    FEWEST_FOLD_ROWS,
    MOST_FOLDS,
    CvCurve,
    FoldLoss,
    Settings,
    Trace,
    check_fold_count,
)
from fastreg.progress import Progress

Path = RowPath | ColumnPath
Split = tuple[Mask, Mask]  # training rows and held-out rows

_MOST_TESTED = 500  # unpenalised columns that are tested for separation
_LEAST_PROBABILITY = 1e-5  # as in cv.glmnet, so that one sure mistake does not decide
_PATHS_AT_ONCE = 12
_ALWAYS_BY_ROWS, _MOST_BY_ROWS, _MOST_DENSE_BY_ROWS = 60, 1500, 400  # columns


def _suits_rows(rows: Rows, width: int) -> bool:
    is_tall = 10 * width <= rows.n_rows and rows.n_dense <= _MOST_DENSE_BY_ROWS
    return width <= (_MOST_BY_ROWS if is_tall else min(_ALWAYS_BY_ROWS, rows.n_rows))


def _path_on(rows: Rows, model: KernelFamily, settings: Settings, intercept: bool) -> Path:
    if not _suits_rows(rows, len(settings.factors)):
        return ColumnPath(rows, model, settings, intercept)
    return RowPath(rows, model, summarise(rows, intercept), settings, intercept)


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

    def solve(self, rows: Rows, lambdas: Floats) -> Trace:
        return _path_on(rows, self.model, self.settings.at(lambdas), self.intercept).trace()

    def df(self, rows: Rows, trace: Trace) -> Floats:
        path = _path_on(rows, self.model, self.settings, self.intercept)
        if self.settings.counts_df:  # a rank is the same under any weights
            twins = path.twins if isinstance(path, ColumnPath) else None
            most = self.nobs - self.intercept
            return ranks(trace.coefs[:, 1:] != 0, path.null_freedom, most, twins)
        return np.concatenate(
            [
                degrees_of_freedom(
                    path.penalty,
                    lam,
                    path.scaling.standardised(coef),
                    partial(path.freedom, coef[0]),
                )
                for lam, coef in zip(trace.lambdas[:, None], trace.coefs[:, None], strict=True)
            ]
        )

    def criterion(self, deviance: Floats, n_coefs: Floats, price: float) -> Floats:
        return -2 * self.named.loglik(deviance, self.outcomes) + price * n_coefs

    def mean(self, predictor: Floats) -> Floats:
        return self.named.mean(predictor)

    def scoring(self, rows: Rows) -> Scoring:
        assert rows.response is not None
        return Scoring(rows.response, rows.weights, self.named)

    def held_out_deviances(self, y: Floats, predictors: Floats) -> Floats:
        mean = self.mean(predictors)
        if self.named.is_classifier:
            mean = mean.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return self.named.unit_deviance(y, mean)


def trace_generalised(
    data: OutcomeData, design: Design, rows: Rows, settings: Settings, folds: Folds | None
) -> Traced:
    outcomes, intercept = data.describe(design, rows), design.intercept
    problem = Problem(rows, data.family, outcomes, intercept)
    check_fold_count(len(folds or ()))
    path: Path
    if _suits_rows(rows, len(settings.factors)):
        path = RowPath(rows, problem.model, checked_moments(design, rows), settings, intercept)
    else:
        path = ColumnPath(rows, problem.model, settings, intercept)
    known = data.family, problem.model, outcomes, null_deviance(problem)
    model = GeneralisedModel(settings, intercept, *known)
    with Progress("Path", 1 + len(folds or ())) as progress:
        trace = path.trace(progress.advance)
        _warn_of_separation(design, problem, path, settings, trace.lambdas[-1])
        if folds is None:
            return Traced(model, trace, None)
        splits = _splits(rows, folds)
        scored: Iterator[tuple[Floats, Floats, Floats]]
        if isinstance(path, RowPath):
            held = replace(model, settings=settings.at(trace.lambdas))
            scored = (_score_by_rows(held, rows, split, progress) for split in splits)
        else:
            scored = _score_by_columns(model, rows, path, splits, progress)
        losses: list[FoldLoss] = []
        for deviances, weights, violations in scored:
            if folds.are_small(FEWEST_FOLD_ROWS):
                losses += [(*pair, violations) for pair in zip(deviances.T, weights, strict=True)]
            else:
                losses.append((np.average(deviances, 1, weights), weights.sum(), violations))
        return Traced(model, trace, CvCurve.of(losses))


def _warn_of_separation(
    design: Design, problem: Problem, path: Path, settings: Settings, lam: float
) -> None:
    """A penalty keeps estimates finite, so only the columns that have none can separate."""
    free = ((settings.factors == 0) | (lam == 0)) & (path.scaling.inverse > 0)
    if settings.positive or not 0 < free.sum() <= _MOST_TESTED:
        return
    rows, held = path.only(free)
    estimate = maximise_likelihood(replace(problem, rows=rows), held=held)
    if estimate.ending is Ending.SEPARATED:
        separating = np.flatnonzero(free)[estimate.unsettled[1:-1][~held[1:]]]
        names = listed([design.names[j + design.intercept] for j in separating])
        warn(
            f"The response is separated by {names}, which no penalty holds back, so no finite "
            "estimate exists. Penalise those columns.",
            SeparationWarning,
        )


def _splits(rows: Rows, folds: Folds) -> Iterator[Split]:
    used = rows.used()
    for number, (train, test) in enumerate(folds.masks()):
        if (test & used).any():
            folds.check_training(number, int((train & used).sum()))
            yield train & used, test & used


def _score_by_rows(
    model: GeneralisedModel, rows: Rows, split: Split, progress: Progress
) -> tuple[Floats, Floats, Floats]:
    """Return the held-out deviances by λ and group of rows, the groups' weights, and the misses."""
    training, test = rows.within(split[0]), split[1]
    trace = _path_on(training, model.model, model.settings, model.intercept).trace(progress.advance)
    parts: list[tuple[Floats, Floats]] = []

    def use(piece: Piece, lines: Floats) -> tuple[Floats, Floats]:
        span = piece.chunk.start, piece.chunk.stop
        chosen = test[slice(*span)]
        y, offset, weights = (
            np.full(np.count_nonzero(chosen), default)
            if v is None
            else take(v, *span)[chosen] * 1.0
            for v, default in ((rows.response, 0.0), (rows.offset, 0.0), (rows.weights, 1.0))
        )
        deviances = model.held_out_deviances(y, lines[:, chosen] + offset)
        if rows.n_rows <= MOST_FOLDS * FEWEST_FOLD_ROWS or not len(y):  # rows may stand for folds
            return deviances, weights
        return np.average(deviances, 1, weights)[:, None], weights.sum(keepdims=True)

    evaluate_pieces(rows, np.zeros(trace.coefs.shape[1]), trace.coefs, None, use, parts.append)
    deviances, weights = zip(*parts, strict=True)
    return np.hstack(deviances), np.hstack(weights), trace.violations


def _score_by_columns(
    model: GeneralisedModel,
    rows: Rows,
    path: ColumnPath,
    splits: Iterator[Split],
    progress: Progress,
) -> Iterator[tuple[Floats, Floats, Floats]]:
    while some := list(islice(splits, _PATHS_AT_ONCE)):
        narrowed = [(complete(rows, train), complete(rows, test)) for train, test in some]
        for fold in path.held_out(narrowed, progress.advance):
            deviances = model.held_out_deviances(path.response[fold.scored], fold.predictors)
            yield deviances, path.weights[fold.scored], fold.violations
