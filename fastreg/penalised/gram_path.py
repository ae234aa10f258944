"""Gaussian paths from the summary of the rows.

They minimise bᵀGb / 2 − bᵀXᵀy + penalty, for the Gram matrix G.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from fastreg.data.folds import Folds
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import Rows
from fastreg.kernels.ols.orthogonalise import variance_of
from fastreg.kernels.paths.active_cholesky import aligned_vectors
from fastreg.linalg.least_squares import orthogonal_columns
from fastreg.linalg.ridge import (
    Spectrum,
    effective_df,
    ridge_coefs,
    spectra_of_gram,
    whiten,
    whitened_df,
)
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.fold_moments import (
    FoldMoments,
    FoldSummary,
    fold_moments,
    held_out_sum_sq,
    sum_over_rows,
    sum_sq,
    training_rows,
)
from fastreg.passes.threads import on_threads
from fastreg.penalised.blocks import grams_in
from fastreg.penalised.freedom import degrees_of_freedom, ranks
from fastreg.penalised.penalty import (
    HUGE,
    Scaling,
    Settings,
    Trace,
    unpenalised_only,
    with_stepping_stones,
)
from fastreg.penalised.refinement import Root, doubts, settle
from fastreg.penalised.tuning import CvCurve, FoldLoss, check_fold_count
from fastreg.penalised.warm_starts import GramSolver
from fastreg.progress import Progress

_BLURRED = 1e-8  # a unit column's remainder, which its coefficients on the others magnify
_FAR = 10.0  # a standardised coefficient that may have run off along mere rounding
_WORK_PER_CALL = 1e8  # cells of the Gram matrix times λ; Ctrl-C waits for a call


def _blur(root: Root, lam: float) -> float:
    """Return a KKT violation above 1 if aliases shade into columns that λ is too small to damp."""
    remainders = root.vectors.diagonal()[root.vectors.any(axis=1)]
    if remainders.all() or lam > _BLURRED**2:
        return 0.0
    return _BLURRED / float(remainders[remainders > 0].min(initial=1.0))


class SummaryProblem:
    """The standardised Gram matrix and scores of some rows.

    `get_rows` gives those rows if they are at hand. It is called only when a `root` is needed.
    """

    def __init__(
        self,
        moments: Moments,
        settings: Settings,
        intercept: bool,
        get_rows: Callable[[], Rows | None],
        root: Root | None = None,
    ) -> None:
        self._get_rows = get_rows
        self.root: Root | None = None
        self.moments, self.settings, self.intercept = moments, settings, intercept
        products, weight = moments.products, moments.total_weight
        self._leads = leads = products[0, 1:] / weight  # of the means over the shift
        squares = products.diagonal()[1:] / weight
        variances = variance_of(squares, leads)
        means = moments.shift[1:] + leads
        scaling = Scaling.of(means[:-1], variances[:-1], settings, intercept)
        self.null_mean_sq = float(variances[-1] if intercept else squares[-1])
        unit = self.null_mean_sq**0.5 or 1.0
        self.scaling = scaling._replace(unit=unit, response=unit)
        self.constant = float(means[-1]) * intercept

        width, scales = len(means) - 1, scaling.inverse / weight**0.5
        centres = leads[:-1] * scaling.inverse * intercept
        self._padded = aligned_vectors(width, width)
        self.gram = self._padded[:, :width]
        for first in range(0, width, 64):  # temporaries stay in cache
            part = slice(first, first + 64)
            np.multiply(products[1:-1, 1:-1][part], scales[part, None] * scales, self.gram[part])
            self.gram[part] -= centres[part, None] * centres
        self.scores = products[-1, 1:-1] * scaling.inverse / weight - centres * leads[-1]
        self.scores *= bool(self.null_mean_sq) / self.scaling.unit
        self.penalty = settings.penalty(self.scaling, grams_in(self.gram))
        if root is not None:
            self._adopt(root)

    def _null_fit(self) -> GramSolver:
        solver = GramSolver(self._padded, self.scores)
        if self.settings.is_bounded or not (self.penalty.l1 + self.penalty.l2).all():
            solver.solve(unpenalised_only(self.penalty), np.array([HUGE]))
        return solver

    def grid(self) -> Floats:
        if self.settings.lambdas is not None:
            return self.settings.lambdas
        is_wide = self.moments.nobs < len(self.scores)
        scores = self.settings.grid_scores(self.scaling, self._null_fit().score)
        return self.settings.grid(self.penalty, scores, is_wide)

    def solve(self, lambdas: Floats, advance: Callable[[float], None]) -> tuple[Floats, Floats]:
        """Return standardised coefficients and KKT violations. `advance` is told the share done."""
        coefs, violations = self._solve_products(lambdas, advance)
        root, found = self.root, self.doubts(lambdas, coefs)
        if self.root is not root and abs(coefs).max() > _FAR:
            return self.solve(lambdas, lambda _: None)
        for k, violation in found.items():
            if self.root is None:
                violations[k] = max(violations[k], violation)
            else:
                violations[k] = settle(self.root, self.penalty, lambdas[k], coefs[k])
                violations[k] = max(violations[k], _blur(self.root, lambdas[k]))
        return coefs, violations

    def doubts(self, lambdas: Floats, coefs: Floats) -> dict[int, float]:
        """Return the `doubts` of these solutions. If there are any, find the root, given rows."""
        found = doubts(self._gram_of, self.penalty, self.scaling.inverse > 0, lambdas, coefs)
        if found and self.root is None and (rows := self._get_rows()) is not None:
            self._adopt(self._root_of(rows))
        return found

    def _gram_of(self, columns: Integers) -> Floats:
        return self.gram[np.ix_(columns, columns)]

    def _root_of(self, rows: Rows) -> Root:
        """Factor the columns as least squares does, so that its aliases are exact here too."""
        factor, change = orthogonal_columns(rows, self.moments, self.intercept)
        lower = np.tril(factor.lower)
        for position, direction in zip(change.positions, change.directions, strict=True):
            lower[position] -= matmul(direction[:position], lower[:position])
        scales = np.append(self.scaling.inverse, bool(self.null_mean_sq) / self.scaling.unit)
        lower = lower[1:, 1:] * (scales / self.moments.total_weight**0.5)[:, None]
        return Root(lower[:-1], lower[-1])

    def _adopt(self, root: Root) -> None:
        """Remake the Gram matrix from the root."""
        self.root = root
        self.gram[:] = matmul(root.vectors, root.vectors.T)
        self.scores = matmul(root.vectors, root.target)

    def whiten(self, columns: Integers, curvatures: Floats) -> Floats:
        """Whiten some columns' Gram matrix plus diag(curvatures), by the root if there is one."""
        if self.root is None:
            return whiten(self._gram_of(columns), curvatures)
        whitening, is_lost = self.root.whiten(columns, curvatures)
        return whitening[~is_lost]

    def spectra(self, lambdas: Floats) -> Iterator[Spectrum]:
        whiten_with = partial(self.whiten, np.arange(len(self.scores)))
        for spectrum in spectra_of_gram(whiten_with, self.scores[None], self.penalty.l2, lambdas):
            if self.root is not None:  # beside a tiny λ, the Gram's rounding would count as data
                base = (matmul(spectrum.basis, self.root.vectors) ** 2).sum(axis=1)
                spectrum = spectrum._replace(base=base)
            yield spectrum

    def _solve_products(
        self, lambdas: Floats, advance: Callable[[float], None]
    ) -> tuple[Floats, Floats]:
        if not self.settings.is_ridge:
            return self._descend(lambdas, advance)
        coefs, doubtful = ridge_coefs(self.gram, self.scores, self.penalty.l2, lambdas)
        violations = np.zeros(len(lambdas))
        if doubtful.any():
            coefs[doubtful], violations[doubtful] = self._descend(lambdas[doubtful], lambda _: None)
        advance(1.0)
        return coefs, violations

    def _descend(self, lambdas: Floats, advance: Callable[[float], None]) -> tuple[Floats, Floats]:
        solver = self._null_fit()
        largest = self.settings.largest_lambda(self.penalty, solver.score)
        lambdas, given = with_stepping_stones(lambdas, largest)
        step, results = int(_WORK_PER_CALL / (self.gram.size + 1)) + 1, []
        for first in range(0, len(lambdas), step):
            results.append(solver.solve(self.penalty, lambdas[first : first + step]))
            advance(len(results[-1][1]) / len(lambdas))
        coefs, violations = map(np.concatenate, zip(*results, strict=True))
        return coefs[given], violations[given]

    def original(self, coefs: Floats) -> Floats:
        return self.scaling.original(coefs, self.constant)

    def residual_scores(self, slopes: Floats) -> tuple[Floats, float]:
        """Return the weighted means of each column times these slopes' residuals, and of r².

        All are in the data's units.
        """
        inverse, unit = self.scaling.inverse, self.scaling.unit
        lengths = 1 / np.where(inverse > 0, inverse, np.inf)
        coef = slopes * lengths / unit
        scores = self.scores - matmul(self.gram, coef)
        mean_sq = self.null_mean_sq - unit**2 * float(matmul(coef, self.scores + scores))
        return scores * lengths * unit, max(mean_sq, 0.0)

    def residual_directions(self, coefs: Floats) -> Floats:
        """Return the directions that, times the shifted columns, give each fit's residuals."""
        result = np.ones((len(coefs), len(self.scores) + 2))
        result[:, 1:-1] = coefs * (self.scaling.inverse * -self.scaling.unit)
        result[:, 0] = -matmul(result[:, 1:], self._leads) if self.intercept else 0.0
        return result


_THREADED_FROM = 30  # columns; below that, a fold is mostly Python
_FOLDS_AT_ONCE = 2**25  # values in the summaries of the folds that wait for a thread


def trace_summary(
    rows: Rows | None, problem: SummaryProblem, folds: FoldMoments | Folds | None
) -> tuple[Trace, CvCurve | None]:
    """Solve the path. `folds` have their summaries, unless they leave one out of a ridge."""
    moments, lambdas = problem.moments, problem.grid()
    n_folds = len(folds.folds) if isinstance(folds, FoldMoments) else 0
    with Progress("Path", 1 + n_folds) as progress:
        coefs, violations = problem.solve(lambdas, progress.advance)
        deviance = sum_sq(rows, moments, problem.residual_directions(coefs))
        trace = Trace(
            lambdas, problem.original(coefs), deviance, violations, problem.scaling.spreads
        )
        if rows is None or folds is None:
            return trace, None
        if isinstance(folds, Folds):
            if (curve := _leave_one_out(rows, problem, lambdas)) is not None:
                return trace, curve
            check_fold_count(len(folds))
            folds = fold_moments(rows, folds, moments.shift)
        settings = problem.settings.at(lambdas)
        return trace, CvCurve.of(fold_losses(rows, folds, settings, problem.intercept, progress))


def fold_losses(
    rows: Rows, folds: FoldMoments, settings: Settings, intercept: bool, progress: Progress,
    *, per_weight: bool = False,
) -> list[FoldLoss]:  # fmt: skip
    """Solve at the settings' λ on each fold's summary, and score it on its held-out summary.

    If `per_weight`, λ is beside the summed loss, so each fold divides it by its own weight.
    """

    def score(summary: FoldSummary) -> FoldLoss:
        partition, total = summary.partition, summary.test.total_weight
        get_rows = partial(training_rows, rows, summary)
        problem = SummaryProblem(summary.train, settings, intercept, get_rows)
        lambdas = problem.grid() / summary.train.total_weight if per_weight else problem.grid()
        coefs, violations = problem.solve(lambdas, progress.advance)
        directions = problem.residual_directions(coefs)
        if settings.score == "mae":
            cells = partition, partition.roles(summary.fold)[1]
            errors = sum_over_rows(
                rows, summary.test.shift, directions, lambda v, w: abs(v) @ w, cells
            )
        else:
            errors = held_out_sum_sq(rows, summary, directions)
        return errors / total, total, violations

    is_threaded = len(settings.factors) >= _THREADED_FROM and settings.score != "mae"
    threads = rows.threads if is_threaded else 1
    at_once = max(min(_FOLDS_AT_ONCE // folds.total.products.size, 1000), threads)
    summaries, results = iter(folds), []
    with one_blas_thread():
        while some := list(islice(summaries, at_once)):
            results += on_threads(score, some, threads)
    return results


def _leave_one_out(rows: Rows, problem: SummaryProblem, lambdas: Floats) -> CvCurve | None:
    """Use the closed form, unless some row alone decides an unpenalised coefficient."""
    if problem.moments.nobs < 2:
        return None
    spectra = problem.spectra(lambdas)
    mean, mean_sq = np.hstack([_left_out_moments(rows, problem, each) for each in spectra])
    if not np.isfinite(mean).all():
        return None
    se = np.sqrt((mean_sq - mean**2).clip(0) / (problem.moments.nobs - 1))
    unit = problem.scaling.unit**problem.settings.error_power
    return CvCurve(mean * unit, se * unit, np.zeros(len(se)))


def _left_out_moments(rows: Rows, problem: SummaryProblem, spectrum: Spectrum) -> Floats:
    """Return the mean and the mean square of the standardised losses."""
    null, *others = problem.residual_directions(np.vstack([0 * problem.scores, spectrum.basis]))
    directions = np.array([null, *(null - other for other in others)]) / problem.scaling.unit

    is_absolute = problem.settings.error_power == 1

    def add_up(values: Floats, weights: Floats) -> Floats:
        shares = weights / problem.moments.total_weight
        known = values[1:], values[:1], shares, problem.intercept, 1 - shares
        errors, is_exact = spectrum.left_out_errors(*known)
        if not is_exact:
            return np.full((2, len(errors)), np.nan)
        losses = (np.abs if is_absolute else np.square)(errors[:, 0], out=errors[:, 0])
        return np.stack([losses @ shares, (losses * losses) @ shares])

    with one_blas_thread():
        return sum_over_rows(rows, problem.moments.shift, directions, add_up)


def summary_df(problem: SummaryProblem, trace: Trace) -> Floats:
    coefs = problem.scaling.standardised(trace.coefs)
    problem.doubts(trace.lambdas, coefs)
    if problem.settings.is_ridge:
        return np.concatenate([spectrum.df() for spectrum in problem.spectra(trace.lambdas)])

    def trace_of(columns: Integers, curvatures: Floats) -> float:
        if curvatures.ndim > 1:
            return effective_df(problem.gram[np.ix_(columns, columns)], curvatures)
        return whitened_df(problem.whiten(columns, curvatures), curvatures)

    free = problem.settings.is_free(trace.coefs[:, 1:])
    if problem.settings.counts_df:
        return ranks(free, trace_of, problem.moments.nobs)
    return degrees_of_freedom(problem.penalty, trace.lambdas, coefs, free, trace_of)
