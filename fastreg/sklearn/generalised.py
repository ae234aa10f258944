"""Generalised linear models at one penalty, and the regressors that are made of them."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import linear_model
from sklearn.metrics import d2_tweedie_score

from fastreg.core.family import LinkedFamily, family_named
from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, SeparationWarning, diverting_warnings, warn
from fastreg.generalised.api import glm
from fastreg.penalised.api import elastic_net
from fastreg.penalised.likelihood import Likelihood
from fastreg.penalised.losses import FamilyLoss, MultinomialLoss, RowLoss
from fastreg.penalised.quasi_newton import Minimum, Objective, minimise
from fastreg.robust.api import rq
from fastreg.sklearn.base import Adapter, fitting
from fastreg.sklearn.elastic import Net
from fastreg.sklearn.inputs import read_y
from fastreg.sklearn.predictors import Predictors

_WIDEST_GLM, _WIDEST_WITHOUT_PATH = 500, 800
_LEAST_WEIGHT = 1e-12  # of the total; a path needs a response that varies
_LOOSEST_STEP, _TIGHTEST_STEP = 1e-5, 1e-11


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


def _family_options(family: LinkedFamily) -> dict[str, Any]:
    power = {"power": family.value} if family.name == "tweedie" else {}
    return {"family": family.name, "link": family.link, **power}


def fit_path(
    given: Predictors, y: Array, options: dict[str, Any], lambdas: Any, net: Net
) -> Floats:
    """Return `elastic_net`'s coefficients by falling λ and predictor, with a constant first."""
    options = {"l1_ratio": net.l1_ratio, "lambdas": lambdas, "tol": net.path_tol, **options}
    coefs = elastic_net(given.X, y, standardize=False, **given.options, **options).coefs
    by_predictor = np.atleast_3d(coefs).swapaxes(1, 2)
    return np.pad(by_predictor, ((0, 0), (0, 0), (int(not given.intercept), 0)))


def fit_family(given: Predictors, y: Array, family: LinkedFamily, lam: float, net: Net) -> Minimum:
    """Fit by IRLS, by a path or by the quasi-Newton method. A classifier's y is 0 or 1."""
    if not lam and given.width < min(_WIDEST_GLM, given.n_rows):
        fit = glm(given.X, y, **given.options, **_family_options(family))
        coef, n_steps, converged = np.nan_to_num(fit.coef), max(fit.n_iter, 1), fit.converged
    elif _suits_path(given, y, lam, net):
        return Minimum(fit_path(given, y, _family_options(family), lam, net)[0], 1, True)
    else:
        loss = FamilyLoss(family)
        return _fit_loss(given, y.astype(float, copy=False), loss, lam, net)
    return Minimum(np.append([0.0] * (not given.intercept), coef)[None], n_steps, converged)


def fit_classes(given: Predictors, codes: Array, count: int, lam: float, net: Net) -> Minimum:
    """Fit a logistic model. With three or more classes, each column's coefficients add up to 0."""
    if count == 2:
        return fit_family(given, codes, family_named("binomial"), lam, net)
    is_small = given.width * (count - 1) < min(_WIDEST_GLM, given.n_rows)
    has_all = np.bincount(codes, given.weights).all()
    if has_all and not net.l1_ratio and _suits_path(given, codes, lam, net):
        return Minimum(fit_path(given, codes, {"family": "multinomial"}, lam, net)[0], 1, True)
    if lam or not is_small or not has_all:
        return _fit_loss(given, codes, MultinomialLoss(np.arange(count)), lam, net)
    fit = glm(given.X, codes, family="multinomial", **given.options)
    coefs = np.pad(np.nan_to_num(fit.coef).T, ((1, 0), (int(not given.intercept), 0)))
    return Minimum(coefs - coefs.mean(axis=0), fit.n_iter, fit.converged)


class _Regressor(Adapter):
    """Half the mean deviance of a family, plus alpha ‖b‖²/2."""

    _honoured: ClassVar = {"alpha", "l1_ratio", "link", "power"}
    _power: Any

    @property
    def _has_log_link(self) -> bool:
        link = getattr(self, "link", "log")
        return link == "log" or (link == "auto" and self._power > 0)

    def _needs_namesake(self, y: Any) -> bool:
        is_usual = self._power >= 1 if self._has_log_link else self._power == 0
        return not is_usual or super()._needs_namesake(y)

    @fitting
    def fit(self: Any, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Fit one response."""
        power = float(self._power)
        name = {0.0: "gaussian", 1.0: "poisson", 2.0: "gamma"}.get(power)
        family = family_named(name or "tweedie", "log" if power else None, None if name else power)
        with self._reading(X, y, sample_weight) as given:
            y = read_y(self, given.X, y, several=False).astype(float, copy=False)
            if power and (y.min() < 0 or (power >= 2 and not y.min())):
                raise ValueError(
                    f"y is {y.min():g} in row {y.argmin()}, which is out of the valid range: "
                    f"it must be {'positive' if power >= 2 else 'zero or more'}."
                )
            net = Net(getattr(self, "l1_ratio", 0.0), False, self.tol)
            coefs, self.n_iter_, *_ = fit_family(given, y, family, self.alpha, net)
            self._keep(given, coefs, y, is_flat=True)
            self.solver_ = "fastreg"
        return self

    def predict(self, X: Any) -> Array:
        """Return the expected response of each row."""
        return np.exp(self._linear(X)) if self._has_log_link else self._linear(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the deviance that is explained."""
        options = {"sample_weight": sample_weight, "power": self._power}
        return float(d2_tweedie_score(y, self.predict(X), **options))


class PoissonRegressor(_Regressor, linear_model.PoissonRegressor):
    """scikit-learn's `PoissonRegressor`: half the mean deviance, plus alpha ‖b‖²/2."""

    _power = 1


class GammaRegressor(_Regressor, linear_model.GammaRegressor):
    """scikit-learn's `GammaRegressor`, with the log link."""

    _power = 2


class TweedieRegressor(_Regressor, linear_model.TweedieRegressor):
    """scikit-learn's `TweedieRegressor`: ours with the log link from power 1, or at 0 without."""

    @property
    def _power(self) -> float:
        return self.power


class QuantileRegressor(Adapter, linear_model.QuantileRegressor):
    """scikit-learn's `QuantileRegressor`: ours if alpha is 0."""

    _honoured: ClassVar = {"alpha", "quantile"}

    def _needs_namesake(self, y: Any) -> bool:
        return bool(self.alpha or self.solver_options)

    @fitting
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit one quantile of the response."""
        with self._reading(X, y, sample_weight) as given, diverting_warnings():
            y = read_y(self, given.X, y, several=False)
            coef = np.nan_to_num(rq(given.X, y, tau=self.quantile, **given.options).coef)
            self._keep(given, np.append([0.0] * (not given.intercept), coef)[None], y, is_flat=True)
            self.n_iter_ = 1
        return self
