"""Logistic and Poisson regression."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import linear_model
from sklearn.metrics import d2_tweedie_score
from sklearn.utils.class_weight import compute_class_weight

from fastreg.data.parts import Array, Floats
from fastreg.exceptions import warn
from fastreg.penalised.plain.elastic import Net
from fastreg.penalised.plain.generalised import fit_generalised
from fastreg.penalised.plain.predictors import Predictors
from fastreg.sklearn.base import Adapter, fitting
from fastreg.sklearn.inputs import read_classes, read_y, result_dtype

_UNSET = "deprecated"  # scikit-learn's default for a parameter on its way out


class LogisticRegression(Adapter, linear_model.LogisticRegression):
    """scikit-learn's `LogisticRegression`: penalised by default; binary or multinomial."""

    _honoured: ClassVar = {"C", "alpha", "class_weight", "intercept_scaling", "l1_ratio", "penalty"}

    def _penalty(self) -> tuple[float, float]:
        """Return the strength, beside the summed loss, and the share that is L1."""
        alpha, penalty = getattr(self, "alpha", 1.0), getattr(self, "penalty", _UNSET)
        if (inverse := getattr(self, "C", _UNSET)) != _UNSET:
            if alpha != 1.0:
                raise ValueError("alpha and C both set the penalty; pass only one of them.")
            alpha = 1 / float(inverse)
        if penalty == "elasticnet" and self.l1_ratio is None:
            raise ValueError("penalty='elasticnet' needs an l1_ratio from 0 to 1.")
        ratio = {"l1": 1.0, "l2": 0.0}.get(penalty, self.l1_ratio or 0.0)
        if penalty is None and alpha != 1.0:
            warn("Setting penalty=None will ignore the C and l1_ratio parameters.")
        if self.l1_ratio and (penalty is None or ratio != self.l1_ratio):
            warn(
                "Inconsistent values: the l1_ratio parameter is only used when penalty is "
                f"'elasticnet', but penalty={penalty!r}."
            )
        return 0.0 if penalty is None else alpha, ratio

    def _weights(self, given: Predictors, classes: Array, codes: Array) -> Floats | None:
        if self.class_weight is None:
            return given.weights
        totals = np.bincount(codes, given.weights)
        with np.errstate(divide="ignore"):
            by_class = compute_class_weight(
                self.class_weight, classes=classes, y=classes, sample_weight=totals
            )
        weights = given.all_weights * np.where(totals > 0, by_class, 0.0)[codes]
        if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
            raise ValueError("class_weight must be finite, not negative, and not all zero.")
        return weights

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the classes in y, which may be numbers or text."""
        with self._reading(X, y, sample_weight) as given:
            classes, codes = read_classes(self, given.X, y)
            if len(classes) < 2:
                raise ValueError(f"y has only one class, {classes[0]}; at least two are needed.")
            if self.solver == "liblinear" and len(classes) > 2:
                raise ValueError(
                    "The 'liblinear' solver does not support multiclass classification. Use "
                    "another, for the multinomial model, or a OneVsRestClassifier."
                )
            dtype, weights = result_dtype(given.X), self._weights(given, classes, codes)
            X, intercept, scaling = (
                given.X,
                given.intercept,
                getattr(self, "intercept_scaling", 1.0),
            )
            scaling = 1.0 if scaling == _UNSET else scaling
            if is_penalised := intercept and self.solver == "liblinear":  # as one more column
                column, intercept = np.full((given.n_rows, 1), scaling), False
                X = (
                    sparse.hstack([column, X], "csr")
                    if given.is_sparse
                    else np.hstack([column, given.matrix()])
                )
            if weights is not given.weights or is_penalised:
                given = Predictors(X, weights, intercept, given.threads)
            alpha, l1_ratio = self._penalty()
            family = "binomial" if len(classes) == 2 else "multinomial"
            lam, net = alpha / given.total_weight, Net(l1_ratio, False, self.tol)
            coefs, n_steps, *_ = fit_generalised(given, codes, family, lam, net)
            if is_penalised:
                coefs = np.column_stack([coefs[:, 1] * scaling, coefs[:, 2:]])
            self.classes_, self.n_iter_ = classes, np.array([n_steps], np.int32)
            self.coef_, self.intercept_ = coefs[:, 1:].astype(dtype), coefs[:, 0].astype(dtype)
            self.solver_ = "fastreg"
        return self

    def decision_function(self, X: Any) -> Array:
        """Return the log-odds of the second class, or a score for each of three or more."""
        scores = self._linear(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row."""
        scores = self.decision_function(X)
        return self.classes_[
            (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        ]

    def set_callbacks(self, *callbacks: Any) -> Self:
        """Refuse any callback."""
        if callbacks:
            raise ValueError("fastreg cannot honour callbacks; use scikit-learn's own estimator.")
        return self


class PoissonRegressor(Adapter, linear_model.PoissonRegressor):
    """scikit-learn's `PoissonRegressor`: half the mean deviance, plus alpha ‖b‖²/2."""

    _honoured: ClassVar = {"alpha", "l1_ratio"}

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit counts or rates."""
        with self._reading(X, y, sample_weight) as given:
            y = read_y(self, given.X, y, several=False).astype(float, copy=False)
            if y.min() < 0:
                raise ValueError(
                    f"y is {y.min():g} in row {y.argmin()}, which is out of the valid range: "
                    "counts and rates cannot be negative."
                )
            net = Net(getattr(self, "l1_ratio", 0.0), False, self.tol)
            coefs, self.n_iter_, *_ = fit_generalised(given, y, "poisson", self.alpha, net)
            self._keep(given, coefs, y, is_flat=True)
            self.solver_ = "fastreg"
        return self

    def predict(self, X: Any) -> Array:
        """Return the expected count of each row."""
        return np.exp(self._linear(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the Poisson deviance that is explained."""
        return float(d2_tweedie_score(y, self.predict(X), sample_weight=sample_weight, power=1))
