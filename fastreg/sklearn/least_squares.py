"""Least squares and ridge regression."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import linear_model
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV

from fastreg.core.training import check_moments
from fastreg.data.folds import Folds
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, RankWarning, warn
from fastreg.linalg.least_squares import solve
from fastreg.linalg.solution import Solution
from fastreg.linear.multi_response import summarised
from fastreg.linear.response_panels import Cross, Responses, Solutions, solve_responses
from fastreg.passes.fold_moments import summarise_folds
from fastreg.penalised.gaussian_paths import count_cells, suits_summary
from fastreg.penalised.gram_path import fold_losses
from fastreg.penalised.multi_ridge import MinimumNorm, TallRidge, WideRidge
from fastreg.progress import Progress
from fastreg.sklearn.base import Adapter, fitting
from fastreg.sklearn.elastic import USUAL_TOL, Net, NetFitter
from fastreg.sklearn.generalised import fit_path
from fastreg.sklearn.inputs import folds_of, is_routing, read_alphas, read_y, result_dtype, routed
from fastreg.sklearn.predictors import Predictors

_LARGEST_SPARSE = 400  # the side of a square matrix, beyond which iteration is the faster
_LOOSEST_TOL = 1e-6

# Scores that follow from a fold's mean squared error and its response's variance.
_FROM_SQUARES: dict[str | None, Any] = {
    "neg_mean_squared_error": lambda errors, _: -errors,
    "neg_root_mean_squared_error": lambda errors, _: -np.sqrt(errors),
} | dict.fromkeys([None, "r2"], lambda errors, variances: 1 - errors / variances[:, None])


def _columns(y: Array) -> Array:
    return y.reshape(len(y), -1)


def _descending(alphas: Floats) -> tuple[Floats, Array]:
    """Return the alphas in descending order, and the place of each among those."""
    order = np.argsort(-alphas)
    return alphas[order], np.argsort(order)


def _tall(given: Predictors, Y: Array, moments: Moments | None = None) -> TallRidge:
    """Summarise the rows, unless one response's `moments` are known."""
    intercept = given.intercept
    if Y.shape[1] > 1:
        responses = Responses.of_table(given.source, Y)
        rows = given.rows(np.broadcast_to(0.0, given.n_rows))
        panels, summary = summarised(responses, given.design, rows)
        known = responses, rows, panels, summary, intercept, "auto"
        return TallRidge(rows, *summary, intercept, lambda: solve_responses(*known))
    rows = given.rows(Y[:, 0])
    own, solution = given.summarise(rows) if moments is None else (moments, None)

    def least_squares() -> tuple[Solution, Solutions]:
        found = solution or solve(rows, own, intercept, "auto")
        parts = found.effects, found.coef, found.residual_direction, found.rss
        return found, Solutions(*(np.asarray(part)[None] for part in parts))

    return TallRidge(rows, own, Cross(own.shift[-1:], own.products[-1:]), intercept, least_squares)


def _wide(given: Predictors, Y: Array) -> WideRidge:
    return WideRidge(given.store, Y, given.all_weights, given.intercept)


def _direct(given: Predictors, Y: Array) -> TallRidge | WideRidge:
    return _tall(given, Y) if given.n_rows > given.width else _wide(given, Y)


def _needs_iteration(given: Predictors) -> bool:
    return given.is_sparse and min(given.n_rows, given.width) > _LARGEST_SPARSE


def _iterated(given: Predictors, Y: Array, tol: float) -> Floats:
    coefs, converged = _wide(given, Y).iterate(min(tol, _LOOSEST_TOL))
    if not converged:
        warn("LSQR missed its tolerance. Scale the columns, or add a penalty.", ConvergenceWarning)
    return coefs


def _iterated_ridge(given: Predictors, y: Array, alpha: float, tol: float) -> Floats:
    if not alpha:
        return _iterated(given, y[:, None], tol)
    return fit_path(given, y, "gaussian", alpha / given.total_weight, Net(0.0, False, tol)).coefs


def _fit_minimum_norm(given: Predictors, Y: Array, tol: float) -> MinimumNorm:
    """For dense X, singular values under `tol` of the largest count as zero.

    For sparse X, `tol` is that of any iteration, after which there are no singular values.
    """
    if _needs_iteration(given):
        return MinimumNorm(_iterated(given, Y, tol), np.zeros(0), 0, 0)
    result = _direct(given, Y).minimum_norm(0.0 if given.is_sparse else tol)
    if result.n_ignored > 0:
        warn(
            f"As in scikit-learn, tol={tol:g} ignores {result.n_ignored:,} of the directions in X, "
            "although they are more than rounding. Scale the columns, or pass tol=0, to fit them.",
            RankWarning,
        )
    return result


def _fit_ridge(given: Predictors, Y: Array, alphas: Floats, positive: bool, tol: float) -> Floats:
    """`alphas` has a penalty for each response."""
    if positive:
        pairs = zip(Y.T, alphas / given.total_weight, strict=True)
        return np.array([NetFitter(given, y).fit(Net(0.0, True, tol), lam)[0] for y, lam in pairs])
    if _needs_iteration(given):
        return np.vstack(
            [_iterated_ridge(given, *pair, tol) for pair in zip(Y.T, alphas, strict=True)]
        )
    return _direct(given, Y).solve(alphas)


class LinearRegression(Adapter, linear_model.LinearRegression):
    """scikit-learn's `LinearRegression`: least squares, with the shortest solution if many fit."""

    _honoured: ClassVar = {"positive"}

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one response, or one for each column of y."""
        with self._reading(X, y, sample_weight) as given:
            y = read_y(self, given.X, y, several=True)
            Y = _columns(y)
            if self.positive:
                coefs = _fit_ridge(given, Y, np.zeros(Y.shape[1]), True, self.tol)
            else:
                coefs, singular, rank, _ = _fit_minimum_norm(given, Y, self.tol)
            if self.positive or given.is_sparse:
                for name in "rank_", "singular_":
                    self.__dict__.pop(name, None)
            else:
                self.rank_, self.singular_ = rank, singular.astype(result_dtype(given.X))
            self._keep(given, coefs, y, is_flat=y.ndim == 1)
        return self


class Ridge(Adapter, linear_model.Ridge):
    """scikit-learn's `Ridge`: it minimises ‖y − Xb‖² + alpha ‖b‖²."""

    _honoured: ClassVar = {"alpha", "positive"}

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one response, or one for each column of y, which may have its own alpha."""
        with self._reading(X, y, sample_weight) as given:
            y = read_y(self, given.X, y, several=True)
            Y, alphas = _columns(y), read_alphas(self.alpha, "alpha")
            if len(alphas) not in (1, Y.shape[1]):
                raise ValueError(
                    f"alpha has {len(alphas):,} values but y has {Y.shape[1]:,} targets; pass one "
                    "value, or one for each target."
                )
            coefs = _fit_ridge(given, Y, np.resize(alphas, Y.shape[1]), self.positive, self.tol)
            self._keep(given, coefs, y, is_flat=len(coefs) == 1)
            self.solver_, self.n_iter_ = "fastreg", np.ones(len(coefs), np.int32)
        return self


class _Predictions(RegressorMixin, BaseEstimator):
    """Lets a scorer, which expects an estimator, judge predictions that are already made."""

    def predict(self, predictions: Array) -> Array:
        return predictions


class RidgeCV(Adapter, linear_model.RidgeCV):
    """scikit-learn's `RidgeCV`: ridge regression, with alpha chosen by leaving rows out."""

    _honoured: ClassVar = {"alpha_per_target", "alphas", "cv", "scoring", "store_cv_results"}

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose alpha and fit. `params` are routed to the splitter and the scorer."""
        with self._reading(X, y, sample_weight) as given:
            y = read_y(self, given.X, y, several=True)
            alphas = read_alphas(self.alphas, "alphas", allows_zero=self.cv is not None)
            if self.cv is None:
                metadata = routed(self, given.weights, params, "scorer")
                coefs = self._leave_one_out(given, y, alphas, metadata)
            else:
                coefs = self._on_folds(given, y, alphas, params)
            self._keep(given, coefs, y, is_flat=len(coefs) == 1)
        return self

    def _leave_one_out(
        self, given: Predictors, y: Array, alphas: Floats, metadata: dict[str, Any]
    ) -> Floats:
        if len(y) < 2:
            raise ValueError("X has 1 sample, so none can be left out; pass more rows.")
        Y, keeps_errors = _columns(y), self.store_cv_results or self.scoring is not None
        by_target = self.alpha_per_target and Y.shape[1] > 1
        solver, (descending, places) = _direct(given, Y), _descending(alphas)
        sums_sq, errors = solver.left_out(Y, descending, keeps_errors)
        sums_sq, errors = sums_sq[places], None if errors is None else errors[places]
        if self.scoring is None:
            scores = -(sums_sq if by_target else sums_sq.mean(axis=1)) / len(y)
            results = None if errors is None else errors**2 * given.all_weights
        else:
            results, scorer = Y.T - errors, self._scorer()

            def score(predicted: Array, actual: Array) -> float:
                return scorer(_Predictions(), predicted, actual, **metadata)

            if by_target:
                scores = np.array([list(map(score, each, Y.T)) for each in results])
            else:
                scores = np.array([score(each.T.reshape(y.shape), y) for each in results])
        if self.store_cv_results and results is not None:
            self.cv_results_ = results.T.reshape(*y.shape, -1).astype(result_dtype(given.X))
        self._choose(alphas, scores)
        return solver.solve(np.resize(self.alpha_, Y.shape[1]))

    def _scorer(self) -> Any:
        if self.scoring is not None:
            return get_scorer(self.scoring)
        scorer = get_scorer("r2")
        return scorer.set_score_request(sample_weight=True) if is_routing() else scorer

    def _choose(self, alphas: Floats, scores: Floats) -> None:
        best = np.where(np.isnan(scores), -np.inf, scores).argmax(axis=0)
        self.alpha_ = alphas[best] if best.ndim else float(alphas[best])
        self.best_score_ = np.take_along_axis(scores, best[None], 0)[0]

    def _on_folds(
        self, given: Predictors, y: Array, alphas: Floats, params: dict[str, Any]
    ) -> Floats:
        for name in "store_cv_results", "alpha_per_target":
            if getattr(self, name):
                raise ValueError(f"{name}=True goes with leaving one row out; pass cv=None.")
        metadata, search = routed(self, given.weights, params, "splitter"), self.cv
        is_plain = not callable(self.scoring) and self.scoring in _FROM_SQUARES and y.ndim == 1
        if is_plain and not (is_routing() and (given.weights is not None or params)):
            folds = folds_of(self.cv, given.X, y, metadata)
            if (coefs := self._on_summaries(given, y, alphas, folds)) is not None:
                return coefs
            search = [tuple(map(np.flatnonzero, masks)) for masks in folds.masks()]
        ridge = Ridge(fit_intercept=self.fit_intercept)
        if is_routing():
            ridge.set_fit_request(sample_weight=True)
        if given.weights is not None:
            params = {**params, "sample_weight": given.weights}
        options = {"cv": search, "scoring": self._scorer(), "error_score": "raise"}
        grid = GridSearchCV(ridge, {"alpha": alphas}, refit=False, **options)
        self._choose(alphas, grid.fit(given.X, y, **params).cv_results_["mean_test_score"])
        Y = _columns(y)
        return _fit_ridge(given, Y, np.full(Y.shape[1], self.alpha_), False, USUAL_TOL)

    def _on_summaries(
        self, given: Predictors, y: Array, alphas: Floats, folds: Folds
    ) -> Floats | None:
        """Choose and fit from one pass, unless summaries do not suit the data or the scores."""
        rows, width, intercept = given.rows(y), given.width, given.intercept
        is_tall = given.n_rows > 2 * width and not _needs_iteration(given)
        if not (is_tall and alphas.all() and suits_summary(rows, width, count_cells(folds))):
            return None
        summaries = summarise_folds(rows, folds, intercept)
        moments = check_moments(given.design, summaries.total)
        tests = [summary.test for summary in summaries]
        variances = np.array([test.centred_sum_sq[-1] / test.total_weight for test in tests])
        if len(variances) < len(folds) or not variances.all():
            return None
        descending, places = _descending(alphas)
        settings = Net(0.0, False, USUAL_TOL).settings(width, descending)
        with Progress("Folds", len(folds)) as progress:
            losses = fold_losses(rows, summaries, settings, intercept, progress, per_weight=True)
        errors = np.array([loss[0][places] for loss in losses])
        self._choose(alphas, _FROM_SQUARES[self.scoring](errors, variances).mean(axis=0))
        return _tall(given, y[:, None], moments).solve(np.array([self.alpha_]))
