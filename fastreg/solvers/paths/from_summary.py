"""A Gaussian path and its cross-validation, from the summaries of tall data."""

from __future__ import annotations

from functools import partial
from itertools import islice

import numpy as np

from fastreg.data.folds import Folds
from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import Rows
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.folds import (
    FoldMoments,
    FoldSummary,
    fold_moments,
    held_out_sum_sq,
    sum_over_rows,
    sum_sq,
    training_rows,
)
from fastreg.progress import Progress
from fastreg.solvers.paths.freedom import degrees_of_freedom, ranks
from fastreg.solvers.paths.results import Curve, FoldLoss, Trace, check_fold_count
from fastreg.solvers.paths.ridge import LEAST_FREEDOM, Spectrum, whitened_df
from fastreg.solvers.paths.tall import SummaryProblem
from fastreg.solvers.paths.working import on_threads

_THREADED_FROM = 30  # columns; below that, a fold is mostly Python
_FOLDS_AT_ONCE = 2**25  # values in the summaries of the folds that wait for a thread


def trace_summary(
    rows: Rows | None, problem: SummaryProblem, folds: FoldMoments | Folds | None
) -> tuple[Trace, Curve | None]:
    """Solve the path. `folds` have their summaries, unless they leave one out of a ridge."""
    moments, lambdas = problem.moments, problem.grid()
    n_folds = len(folds.folds) if isinstance(folds, FoldMoments) else 0
    with Progress("Path", 1 + n_folds) as progress:
        coefs, misses = problem.solve(lambdas, progress.advance)
        deviance = sum_sq(rows, moments, problem.residual_directions(coefs))
        trace = Trace(lambdas, problem.original(coefs), deviance, misses)
        if rows is None or folds is None:
            return trace, None
        if isinstance(folds, Folds):
            if (curve := _leave_one_out(rows, problem, lambdas)) is not None:
                return trace, curve
            check_fold_count(len(folds))
            folds = fold_moments(rows, folds, moments.shift)
        return trace, Curve.of(fold_losses(rows, problem, lambdas, folds, progress))


def fold_losses(
    rows: Rows, whole: SummaryProblem, lambdas: Floats, folds: FoldMoments, progress: Progress
) -> list[FoldLoss]:
    def score(summary: FoldSummary) -> FoldLoss:
        get_rows = partial(training_rows, rows, summary)
        problem = SummaryProblem(summary.train, whole.settings, whole.intercept, get_rows)
        coefs, misses = problem.solve(lambdas, progress.advance)
        errors = held_out_sum_sq(rows, summary, problem.residual_directions(coefs))
        return errors / summary.test.total_weight, summary.test.total_weight, misses

    threads = rows.threads if len(whole.scores) >= _THREADED_FROM else 1
    at_once = max(min(_FOLDS_AT_ONCE // whole.moments.products.size, 1000), threads)
    summaries, results = iter(folds), []
    with one_blas_thread():
        while some := list(islice(summaries, at_once)):
            results += on_threads(score, some, threads)
    return results


def _leave_one_out(rows: Rows, problem: SummaryProblem, lambdas: Floats) -> Curve | None:
    """Use the closed form, unless some row alone decides an unpenalised coefficient."""
    if problem.moments.nobs < 2:
        return None
    spectra = problem.spectra(lambdas)
    mean, mean_sq = np.hstack([_left_out_moments(rows, problem, each) for each in spectra])
    if not np.isfinite(mean).all():
        return None
    se = np.sqrt((mean_sq - mean**2).clip(0) / (problem.moments.nobs - 1))
    return Curve(mean * problem.scaling.unit**2, se * problem.scaling.unit**2, np.zeros(len(se)))


def _left_out_moments(rows: Rows, problem: SummaryProblem, spectrum: Spectrum) -> Floats:
    """Return the means of the second and fourth powers of the standardised errors."""
    null, *others = problem.residual_directions(np.vstack([0 * problem.scores, spectrum.basis]))
    directions = np.array([null, *(null - other for other in others)]) / problem.scaling.unit

    def add_up(values: Floats, weights: Floats) -> Floats:
        shares = weights / problem.moments.total_weight
        errors, freedom = spectrum.sums(values[1:].T, 1 - shares)
        errors -= values[0, :, None]
        freedom *= -shares[:, None]
        freedom += 1 - shares[:, None] * problem.intercept
        if freedom.min() < LEAST_FREEDOM:
            return np.full((2, errors.shape[1]), np.nan)
        errors /= freedom
        errors *= errors
        return np.stack([shares @ errors, shares @ (errors * errors)])

    with one_blas_thread():
        return sum_over_rows(rows, problem.moments.shift, directions, add_up)


def summary_df(problem: SummaryProblem, trace: Trace) -> Floats:
    coefs = problem.scaling.standardised(trace.coefs)
    problem.doubts(trace.lambdas, coefs)
    if problem.settings.is_ridge:
        return np.concatenate([spectrum.df() for spectrum in problem.spectra(trace.lambdas)])

    def trace_of(columns: Integers, bends: Floats) -> float:
        return whitened_df(problem.whiten(columns, bends), bends)

    if problem.settings.counts_df:
        return ranks(coefs != 0, trace_of, problem.moments.nobs)
    return degrees_of_freedom(problem.penalty, trace.lambdas, coefs, trace_of)
