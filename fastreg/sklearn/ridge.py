"""Ridge regression and classification, and their cross-validated forms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import linear_model
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import is_multilabel

from fastreg.core.training import check_moments
from fastreg.data.folds import Folds
from fastreg.data.parts import Array, Floats
from fastreg.passes.fold_moments import summarise_folds
from fastreg.penalised.gaussian_paths import count_cells, suits_summary
from fastreg.penalised.gram_path import fold_losses
from fastreg.progress import Progress
from fastreg.sklearn.base import Adapter, Classifier, best_classes, fitting
from fastreg.sklearn.elastic import USUAL_TOL, Net
from fastreg.sklearn.inputs import (
    folds_of,
    is_routing,
    read_alphas,
    read_classes,
    read_y,
    result_dtype,
    routed,
)
from fastreg.sklearn.least_squares import (
    as_columns,
    descending_order,
    direct_solver,
    fit_ridge,
    needs_iteration,
    tall_ridge,
)
from fastreg.sklearn.predictors import Predictors

# Scores that follow from a fold's mean squared error and its response's variance.
_FROM_SQUARES: dict[str | None, Any] = {
    "neg_mean_squared_error": lambda errors, _: -errors,
    "neg_root_mean_squared_error": lambda errors, _: -np.sqrt(errors),
} | dict.fromkeys([None, "r2"], lambda errors, variances: 1 - errors / variances[:, None])


class _Targets(Adapter):
    """What a ridge fits: here, y itself."""

    def _targets(self, given: Predictors, y: Any) -> tuple[Predictors, Array]:
        return given, read_y(self, given.X, y, several=True)

    def _judge(self, scorer: Any, metadata: dict[str, Any]) -> Callable[[Array, Array], float]:
        """Return the score of predicted targets against the actual ones."""
        return lambda predicted, actual: scorer(_Predictions(), predicted, actual, **metadata)


class _Signs(Classifier, _Targets):
    """For classes it fits ±1: one column for two classes, and else one for each class or label."""

    def _targets(self, given: Predictors, y: Any) -> tuple[Predictors, Array]:
        self._label_binarizer = LabelBinarizer(neg_label=-1)
        if is_multilabel(y):
            y = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
            signs = self._label_binarizer.fit_transform(y)
            if self.class_weight is not None:
                weights = given.all_weights * compute_sample_weight(self.class_weight, y)
                given = Predictors(given.X, weights, given.intercept, given.threads)
        else:
            classes, codes = read_classes(self, given.X, y)
            signs = self._label_binarizer.fit_transform(classes).astype(np.int8)[codes]
            given = self._weighted(given, classes, codes, by_weight=False)
        vars(self)["classes_"] = self._label_binarizer.classes_
        return given, read_y(self, given.X, signs, several=True)

    def _labels(self, scores: Array) -> Array:
        if self._label_binarizer.y_type_.startswith("multilabel"):
            return (scores > 0).astype(int)
        return self.classes_[best_classes(scores[:, 0] if scores.shape[1:] == (1,) else scores)]

    def predict(self, X: Any) -> Array:
        """Return each row's class, or which of several labels it has."""
        return self._labels(self.decision_function(X))

    def _judge(self, scorer: Any, metadata: dict[str, Any]) -> Callable[[Array, Array], float]:
        model = _Decisions(self)
        return lambda scores, signs: scorer(model, scores, self._labels(signs), **metadata)


class _AtAlpha(_Targets):
    _honoured: ClassVar = {"alpha", "class_weight", "positive"}

    @fitting
    def fit(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Fit one response, or one for each column of y, which may have its own alpha."""
        with self._reading(X, y, sample_weight) as given:
            given, y = self._targets(given, y)
            Y, alphas = as_columns(y), read_alphas(self.alpha, "alpha")
            if len(alphas) not in (1, Y.shape[1]):
                raise ValueError(
                    f"alpha has {len(alphas):,} values but y has {Y.shape[1]:,} targets; pass one "
                    "value, or one for each target."
                )
            coefs = fit_ridge(given, Y, np.resize(alphas, Y.shape[1]), self.positive, self.tol)
            self._keep(given, coefs, y, is_flat=len(coefs) == 1)
            self.solver_, self.n_iter_ = "fastreg", np.ones(len(coefs), np.int32)
        return self


class Ridge(_AtAlpha, linear_model.Ridge):
    """scikit-learn's `Ridge`: it minimises ‖y − Xb‖² + alpha ‖b‖²."""


class RidgeClassifier(_Signs, _AtAlpha, linear_model.RidgeClassifier):
    """scikit-learn's `RidgeClassifier`: ridge regression on ±1."""


class _Decisions(ClassifierMixin, BaseEstimator):
    """Like `_Predictions`, for the scores of a classifier."""

    def __init__(self, model: _Signs) -> None:
        self.model, self.classes_ = model, model.classes_

    def decision_function(self, scores: Array) -> Array:
        return scores[:, 0] if scores.shape[1:] == (1,) else scores

    def predict(self, scores: Array) -> Array:
        return self.model._labels(scores)


class _Predictions(RegressorMixin, BaseEstimator):
    """Lets a scorer, which expects an estimator, judge predictions that are already made."""

    def predict(self, predictions: Array) -> Array:
        return predictions


class _OnFolds(_Targets):
    _honoured: ClassVar = {"alpha_per_target", "alphas", "class_weight", "cv", "scoring"}
    _honoured |= {"store_cv_results"}
    alphas: Any
    cv: Any
    scoring: Any
    store_cv_results: bool

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose alpha and fit. `params` are routed to the splitter and the scorer."""
        with self._reading(X, y, sample_weight) as given:
            labels, (given, y) = y, self._targets(given, y)
            alphas = read_alphas(self.alphas, "alphas", allows_zero=self.cv is not None)
            if self.cv is None:
                metadata = routed(self, given.weights, params, "scorer")
                coefs = self._leave_one_out(given, y, alphas, metadata)
            else:
                coefs = self._on_folds(
                    given, y, labels if isinstance(self, _Signs) else y, alphas, params
                )
            self._keep(given, coefs, y, is_flat=len(coefs) == 1)
        return self

    def _leave_one_out(
        self, given: Predictors, y: Array, alphas: Floats, metadata: dict[str, Any]
    ) -> Floats:
        if len(y) < 2:
            raise ValueError("X has 1 sample, so none can be left out; pass more rows.")
        Y, keeps_errors = as_columns(y), self.store_cv_results or self.scoring is not None
        by_target = getattr(self, "alpha_per_target", False) and Y.shape[1] > 1
        solver, (descending, places) = direct_solver(given, Y), descending_order(alphas)
        sums_sq, errors = solver.left_out(Y, descending, keeps_errors)
        sums_sq, errors = sums_sq[places], None if errors is None else errors[places]
        if self.scoring is None:
            scores = -(sums_sq if by_target else sums_sq.mean(axis=1)) / len(y)
            results = None if errors is None else errors**2 * given.all_weights
        else:
            results, score = Y.T - errors, self._judge(self._scorer(), metadata)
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
        scorer = get_scorer("accuracy" if isinstance(self, _Signs) else "r2")
        return scorer.set_score_request(sample_weight=True) if is_routing() else scorer

    def _choose(self, alphas: Floats, scores: Floats) -> None:
        best = np.where(np.isnan(scores), -np.inf, scores).argmax(axis=0)
        self.alpha_ = alphas[best] if best.ndim else float(alphas[best])
        self.best_score_ = np.take_along_axis(scores, best[None], 0)[0]

    def _on_folds(
        self, given: Predictors, y: Array, labels: Any, alphas: Floats, params: dict[str, Any]
    ) -> Floats:
        for name in "store_cv_results", "alpha_per_target":
            if getattr(self, name, False):
                raise ValueError(f"{name}=True goes with leaving one row out; pass cv=None.")
        metadata, search = routed(self, given.weights, params, "splitter"), self.cv
        is_plain = not callable(self.scoring) and self.scoring in _FROM_SQUARES and y.ndim == 1
        if is_plain and not (is_routing() and (given.weights is not None or params)):
            folds = folds_of(self.cv, given.X, y, metadata)
            if (coefs := self._on_summaries(given, y, alphas, folds)) is not None:
                return coefs
            search = [tuple(map(np.flatnonzero, masks)) for masks in folds.masks()]
        ridge = (RidgeClassifier if isinstance(self, _Signs) else Ridge)(
            fit_intercept=self.fit_intercept
        )
        if is_routing():
            ridge.set_fit_request(sample_weight=True)
        if given.weights is not None:
            params = {**params, "sample_weight": given.weights}
        options = {"cv": search, "scoring": self._scorer(), "error_score": "raise"}
        grid = GridSearchCV(ridge, {"alpha": alphas}, refit=False, **options)
        self._choose(alphas, grid.fit(given.X, labels, **params).cv_results_["mean_test_score"])
        Y = as_columns(y)
        return fit_ridge(given, Y, np.full(Y.shape[1], self.alpha_), False, USUAL_TOL)

    def _on_summaries(
        self, given: Predictors, y: Array, alphas: Floats, folds: Folds
    ) -> Floats | None:
        """Choose and fit from one pass, unless summaries do not suit the data or the scores."""
        rows, width, intercept = given.rows(y), given.width, given.intercept
        is_tall = given.n_rows > 2 * width and not needs_iteration(given)
        if not (is_tall and alphas.all() and suits_summary(rows, width, count_cells(folds))):
            return None
        summaries = summarise_folds(rows, folds, intercept)
        moments = check_moments(given.design, summaries.total)
        tests = [summary.test for summary in summaries]
        variances = np.array([test.centred_sum_sq[-1] / test.total_weight for test in tests])
        if len(variances) < len(folds) or not variances.all():
            return None
        descending, places = descending_order(alphas)
        settings = Net(0.0, False, USUAL_TOL).settings(width, descending)
        with Progress("Folds", len(folds)) as progress:
            losses = fold_losses(rows, summaries, settings, intercept, progress, per_weight=True)
        errors = np.array([loss[0][places] for loss in losses])
        self._choose(alphas, _FROM_SQUARES[self.scoring](errors, variances).mean(axis=0))
        return tall_ridge(given, y[:, None], moments).solve(np.array([self.alpha_]))


class RidgeCV(_OnFolds, linear_model.RidgeCV):
    """scikit-learn's `RidgeCV`: ridge regression, with alpha chosen by leaving rows out."""


class RidgeClassifierCV(_Signs, _OnFolds, linear_model.RidgeClassifierCV):
    """scikit-learn's `RidgeClassifierCV`: as `RidgeCV`, on ±1."""
