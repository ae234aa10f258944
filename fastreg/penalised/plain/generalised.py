"""Logistic, multinomial and Poisson regression at one penalty on the mean loss."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.core.training import checked_moments
from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, SeparationWarning, warn
from fastreg.generalised.api import glm
from fastreg.penalised.api import elastic_net
from fastreg.penalised.plain import likelihood
from fastreg.penalised.plain.curvature import Objective
from fastreg.penalised.plain.elastic import Net
from fastreg.penalised.plain.predictors import Predictors
from fastreg.penalised.plain.quasi_newton import Minimum, minimise
from fastreg.penalised.plain.tall import Centred

_WIDEST_GLM, _WIDEST_WITHOUT_PATH = 500, 800
_LEAST_WEIGHT = 1e-12  # of the total; a path needs a response that varies
_LOOSEST_STEP, _TIGHTEST_STEP = 1e-5, 1e-11


def _with_intercept(given: Predictors, coef: Floats) -> Floats:
    return np.append([0.0] * (not given.intercept), np.nan_to_num(coef))[None]


def _suits_path(given: Predictors, y: Array, family: str, l1: float) -> bool:
    """A path's working sets pay where an L1 penalty must leave most of the columns out."""
    is_wide = given.width > max(_WIDEST_WITHOUT_PATH, given.n_rows) and not given.is_sparse
    if not (l1 and is_wide and family != "multinomial"):
        return False
    return bool(np.ptp(y[given.all_weights > _LEAST_WEIGHT * given.total_weight]))


def fit_generalised(given: Predictors, y: Array, family: str, lam: float, net: Net) -> Minimum:
    """`family` names one in `likelihood`. Classes are numbered from zero."""
    shared: Any = {"family": family, "weights": given.weights, "intercept": given.intercept}
    shared["threads"] = given.threads
    if not lam and family != "multinomial" and given.width < min(_WIDEST_GLM, given.n_rows):
        fit = glm(given.X, y, **shared)
        return Minimum(_with_intercept(given, fit.coef), max(fit.n_iter, 1), fit.converged)
    if _suits_path(given, y, family, lam * net.l1_ratio):
        options: Any = {"l1_ratio": net.l1_ratio, "lambdas": lam, "tol": net.path_tol}
        path = elastic_net(given.X, y, standardize=False, **options, **shared)
        return Minimum(_with_intercept(given, path.coefs[0]), 1, True)

    def get_gram() -> Floats:
        moments = checked_moments(given.design, given.rows(np.broadcast_to(0.0, given.n_rows)))
        return Centred.of(moments, given.intercept).gram / moments.total_weight

    n_lines = int(y.max()) + 1 if family == "multinomial" else 1
    shape = getattr(likelihood, family), n_lines, given.threads
    loss = likelihood.Likelihood(given.matrix(), y, given.all_weights, *shape)
    objective = Objective(loss, lam * net.l1_ratio, lam * (1 - net.l1_ratio), given.intercept)
    found = minimise(objective, min(max(net.tol / 10, _TIGHTEST_STEP), _LOOSEST_STEP), get_gram)
    if not lam and found.drift is not None and loss.is_separated_along(found.drift):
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
