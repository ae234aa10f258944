"""Least squares and ridge regression."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import linear_model
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV

from fastreg.data.parts import Array, Floats
from fastreg.penalised.plain.elastic import USUAL_TOL
from fastreg.penalised.plain.least_squares import (
    fit_minimum_norm,
    fit_ridge,
    ridge_left_out,
    ridge_on_folds,
)
from fastreg.penalised.plain.predictors import Predictors
from fastreg.sklearn.base import Adapter, fitting
from fastreg.sklearn.inputs import folds_of, is_routing, read_alphas, read_y, result_dtype, routed

# Scores that follow from a fold's mean squared error and its response's variance.
_FROM_SQUARES: dict[str | None, Any] = {
    "neg_mean_squared_error": lambda errors, _: -errors,
    "neg_root_mean_squared_error": lambda errors, _: -np.sqrt(errors),
} | dict.fromkeys([None, "r2"], lambda errors, variances: 1 - errors / variances[:, None])


def _columns(y: Array) -> Array:
    return y.reshape(len(y), -1)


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
                coefs = fit_ridge(given, Y, np.zeros(Y.shape[1]), True, self.tol)
            else:
                coefs, singular, rank, _ = fit_minimum_norm(given, Y, self.tol)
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
            coefs = fit_ridge(given, Y, np.resize(alphas, Y.shape[1]), self.positive, self.tol)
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
        (sums_sq, errors), solve = ridge_left_out(given, Y, alphas, keeps_errors)
        if self.scoring is None:
            scores = -(sums_sq if by_target else sums_sq.mean(axis=1)) / len(y)
            results = None if errors is None else errors**2 * given.all_weights
        else:
            results, scorer = Y.T - errors, self._scorer()

            def score(predicted: Array, actual: Array) -> float:
                return scorer(_Predictions(), predicted, actual, **metadata)

            if by_target:
                scores = np.array([list(map(score, lines, Y.T)) for lines in results])
            else:
                scores = np.array([score(lines.T.reshape(y.shape), y) for lines in results])
        if self.store_cv_results and results is not None:
            self.cv_results_ = results.T.reshape(*y.shape, -1).astype(result_dtype(given.X))
        self._choose(alphas, scores)
        return solve(np.resize(self.alpha_, Y.shape[1]))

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
            found = ridge_on_folds(given, y, alphas, folds)
            if found and len(found[1]) == len(folds) and found[1].all():
                self._choose(alphas, _FROM_SQUARES[self.scoring](*found[:2]).mean(axis=0))
                return found[2](np.array([self.alpha_]))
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
        return fit_ridge(given, Y, np.full(Y.shape[1], self.alpha_), False, USUAL_TOL)
