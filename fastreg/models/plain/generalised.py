"""Logistic, multinomial and Poisson regression at one penalty on the mean loss."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastreg.data.parts import Array, Floats
from fastreg.exceptions import ConvergenceWarning, warn
from fastreg.models.generalised import glm
from fastreg.models.plain.elastic import Net
from fastreg.models.plain.predictors import Predictors
from fastreg.models.training import checked_moments
from fastreg.passes import likelihood
from fastreg.solvers.plain.curvature import Objective
from fastreg.solvers.plain.quasi_newton import Minimum, minimise
from fastreg.solvers.plain.tall import Centred

_WIDEST_GLM = 500
_LOOSEST_STEP, _TIGHTEST_STEP = 1e-5, 1e-11


def fit_generalised(given: Predictors, y: Array, family: str, lam: float, net: Net) -> Minimum:
    """`family` names one in `likelihood`. Classes are numbered from zero."""
    if not lam and family != "multinomial" and given.width < min(_WIDEST_GLM, given.n_rows):
        options: Any = {"weights": given.weights, "intercept": given.intercept}
        fit = glm(given.X, y, family=family, threads=given.threads, **options)
        coef = np.append([0.0] * (not given.intercept), np.nan_to_num(fit.coef))
        return Minimum(coef[None], max(fit.n_iter, 1), fit.converged)

    def get_gram() -> Floats:
        moments = checked_moments(given.design, given.rows(np.broadcast_to(0.0, given.n_rows)))
        return Centred.of(moments, given.intercept).gram / moments.total_weight

    n_lines = int(y.max()) + 1 if family == "multinomial" else 1
    shape = getattr(likelihood, family), n_lines, given.threads
    loss = likelihood.Likelihood(given.matrix(), y, given.all_weights, *shape)
    objective = Objective(loss, lam * net.l1_ratio, lam * (1 - net.l1_ratio), given.intercept)
    found = minimise(objective, min(max(net.tol / 10, _TIGHTEST_STEP), _LOOSEST_STEP), get_gram)
    if not found.converged:
        warn(
            f"The fit stopped short of its tolerance after {found.n_steps:,} steps. Use a larger "
            "penalty, or scale the columns.",
            ConvergenceWarning,
        )
    return found
