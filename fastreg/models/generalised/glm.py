"""Generalised linear models: the entry point."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from fastreg.models.generalised.family import Family
from fastreg.models.generalised.fit import GeneralisedFit, fit_generalised
from fastreg.models.generalised.labels import open_binomial
from fastreg.models.generalised.outcome import OutcomeData
from fastreg.models.training import Data, Functions, open_source
from fastreg.solvers.glm.problem import MOST_ITERATIONS


def glm(
    X: Any,
    y: Any = None,
    *,
    data: Any = None,
    family: str = "gaussian",
    link: str | None = None,
    weights: Any = None,
    offset: Any = None,
    intercept: bool = True,
    missing: str | None = None,
    start: Any = None,
    max_iter: int = MOST_ITERATIONS,
    functions: Functions | None = None,
    threads: int | None = None,
) -> GeneralisedFit:
    """Fit a generalised linear model by maximum likelihood: `glm(formula, data)` or `glm(X, y)`.

    Args:
        X: An R formula, or the predictors as an array, a frame or a sparse matrix.
        y: The formula's data, or the response. A binomial one may be 0 and 1, booleans, two
            labels, shares with the trials as `weights`, or columns of successes and failures.
        data: The formula's data, if not given second.
        family: "binomial", "poisson", "gamma", "gaussian", "quasibinomial" or "quasipoisson".
        link: "logit", "probit", "cloglog", "log", "identity", "inverse" or "sqrt"; by default R's.
        weights: Each row's prior weight, as a vector or a column's name.
        offset: A known part of each linear predictor, as a vector or a column's name.
        intercept: Whether (X, y) gets a constant column; a formula says `- 1` instead.
        missing: "drop" or "raise". By default a formula drops incomplete rows and arrays raise.
        start: Coefficients to try first, one for each column, the intercept first.
        max_iter: The most steps to take.
        functions: Functions that the formula may call, by name.
        threads: By default, the cores that this process may use.
    """
    chosen, failures, event = Family.named(family, link), None, ""
    if isinstance(max_iter, bool) or not isinstance(max_iter, Integral) or max_iter < 1:
        raise ValueError(f"max_iter must be a positive integer, not {max_iter!r}.")
    if chosen.is_binomial:
        source, missing, failures, event = open_binomial(X, y, data, intercept, missing, functions)
    else:
        source, missing = open_source(X, y, data, intercept, missing, functions)
    outcome = OutcomeData(Data(source, weights, offset, missing, threads), chosen, failures)
    return fit_generalised(outcome, int(max_iter), event, start)
