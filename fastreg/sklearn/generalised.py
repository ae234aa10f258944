"""Logistic and Poisson regression."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import linear_model
from sklearn.metrics import d2_tweedie_score
from sklearn.utils.class_weight import compute_class_weight

from fastreg.core.family import LinkedFamily, family_named
from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, SeparationWarning, warn
from fastreg.generalised.api import glm
from fastreg.penalised.api import elastic_net
from fastreg.penalised.likelihood import Likelihood
from fastreg.penalised.losses import FamilyLoss, MultinomialLoss, RowLoss
from fastreg.penalised.quasi_newton import Minimum, Objective, minimise
from fastreg.sklearn.base import Adapter, fitting
from fastreg.sklearn.elastic import Net
from fastreg.sklearn.inputs import read_classes, read_y, result_dtype
from fastreg.sklearn.predictors import Predictors

_WIDEST_GLM, _WIDEST_WITHOUT_PATH = 500, 800
_LEAST_WEIGHT = 1e-12  # of the total; a path needs a response that varies
_LOOSEST_STEP, _TIGHTEST_STEP = 1e-5, 1e-11
_UNSET = "deprecated"  # scikit-learn's default for a parameter on its way out


def _fit_loss(given: Predictors, y: Array, loss: RowLoss, lam: float, net: Net) -> Minimum:
    """Fit at one λ on the mean loss, by the quasi-Newton method."""
    likelihood = Likelihood(loss, given.matrix(), y, given.all_weights, given.threads)
    l1, l2 = lam * net.l1_ratio, lam * (1 - net.l1_ratio)
    tol = min(max(net.tol / 10, _TIGHTEST_STEP), _LOOSEST_STEP)
    found = minimise(Objective(likelihood, l1, l2, given.intercept, given.gram), tol)
    if found.is_separated:
        warn(
            "X predicts some rows perfectly and no penalty holds the fit back, so no finite "
            "estimate exists and some coefficients are arbitrarily large. Add a penalty.",
            SeparationWarning,
        )
    elif not found.converged:
        warn(
            f"The fit stopped short of its tolerance after {found.n_steps:,} steps. Use a larger "
            "penalty, or scale the columns.",
            ConvergenceWarning,
        )
    return found


def _suits_path(given: Predictors, y: Array, lam: float, net: Net) -> bool:
    """A path's solvers pay on many sparse columns, or where an l1 penalty must leave most out."""
    is_wide = net.l1_ratio and given.width > given.n_rows
    if not (lam and given.width > _WIDEST_WITHOUT_PATH and (given.is_sparse or is_wide)):
        return False
    return bool(np.ptp(y[given.all_weights > _LEAST_WEIGHT * given.total_weight]))


def fit_path(given: Predictors, y: Array, family: Any, lam: float, net: Net) -> Minimum:
    """Fit at one λ on the mean loss, as `elastic_net` does."""
    options: Any = {
        "weights": given.weights,
        "intercept": given.intercept,
        "threads": given.threads,
    }
    options |= {"l1_ratio": net.l1_ratio, "lambdas": lam, "tol": net.path_tol, "standardize": False}
    coefs = np.atleast_2d(elastic_net(given.X, y, family=family, **options).coefs[0].T)
    return Minimum(np.pad(coefs, ((0, 0), (int(not given.intercept), 0))), 1, True)


def _fit_family(given: Predictors, y: Array, family: LinkedFamily, lam: float, net: Net) -> Minimum:
    """Fit by IRLS, by a path or by the quasi-Newton method. A classifier's y is 0 or 1."""
    shared: dict[str, Any] = {"family": family.name, "weights": given.weights}
    shared |= {"intercept": given.intercept, "threads": given.threads}
    if not lam and given.width < min(_WIDEST_GLM, given.n_rows):
        fit = glm(given.X, y, **shared)
        coef, n_steps, converged = np.nan_to_num(fit.coef), max(fit.n_iter, 1), fit.converged
    elif _suits_path(given, y, lam, net):
        return fit_path(given, y, family.name, lam, net)
    else:
        loss = FamilyLoss(family)
        return _fit_loss(given, y.astype(float, copy=False), loss, lam, net)
    return Minimum(np.append([0.0] * (not given.intercept), coef)[None], n_steps, converged)


def _fit_classes(given: Predictors, codes: Array, count: int, lam: float, net: Net) -> Minimum:
    """Fit by `glm`, if there is no penalty. The coefficients of each column add up to zero."""
    is_small = given.width * (count - 1) < min(_WIDEST_GLM, given.n_rows)
    has_all = np.bincount(codes, given.weights).all()
    if has_all and not net.l1_ratio and _suits_path(given, codes, lam, net):
        return fit_path(given, codes, "multinomial", lam, net)
    if lam or not is_small or not has_all:
        return _fit_loss(given, codes, MultinomialLoss(np.arange(count)), lam, net)
    options: Any = {
        "weights": given.weights,
        "intercept": given.intercept,
        "threads": given.threads,
    }
    fit = glm(given.X, codes, family="multinomial", **options)
    coefs = np.pad(np.nan_to_num(fit.coef).T, ((1, 0), (int(not given.intercept), 0)))
    return Minimum(coefs - coefs.mean(axis=0), fit.n_iter, fit.converged)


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
            X, intercept = given.X, given.intercept
            scaling = getattr(self, "intercept_scaling", 1.0)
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
            lam, net = alpha / given.total_weight, Net(l1_ratio, False, self.tol)
            if len(classes) == 2:
                coefs, n_steps, *_ = _fit_family(given, codes, family_named("binomial"), lam, net)
            else:
                coefs, n_steps, *_ = _fit_classes(given, codes, len(classes), lam, net)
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
            coefs, self.n_iter_, *_ = _fit_family(
                given, y, family_named("poisson"), self.alpha, net
            )
            self._keep(given, coefs, y, is_flat=True)
            self.solver_ = "fastreg"
        return self

    def predict(self, X: Any) -> Array:
        """Return the expected count of each row."""
        return np.exp(self._linear(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the Poisson deviance that is explained."""
        return float(d2_tweedie_score(y, self.predict(X), sample_weight=sample_weight, power=1))
