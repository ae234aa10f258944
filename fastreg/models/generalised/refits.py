"""What takes more fits with some coefficients held: analysis of deviance and profile intervals."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.exceptions import ConvergenceWarning, listed, warn
from fastreg.models.inference import table
from fastreg.passes.blas import one_blas_thread
from fastreg.solvers.glm.irls import maximise_likelihood
from fastreg.solvers.glm.problem import Ending
from fastreg.solvers.glm.profile import profile_limit

if TYPE_CHECKING:
    import pandas as pd

    from fastreg.models.generalised.fit import GeneralisedFit


def start_without(fit: GeneralisedFit, dropped: Mask) -> Floats:
    """Guess the coefficients if some were zero, as though the deviance were quadratic."""
    coef, dropped = np.nan_to_num(fit.coef), dropped & ~np.isnan(fit.coef)
    if not dropped.any():
        return coef
    loadings = fit._loadings()[:, int(not fit.intercept) :]
    lengths = np.sqrt((loadings[:, dropped] ** 2).sum(axis=0))
    with one_blas_thread():
        effects = np.linalg.lstsq((loadings[:, dropped] / lengths).T, coef[dropped] / lengths)[0]
        return np.where(dropped, 0.0, coef - effects @ loadings)


def sequential_table(fit: GeneralisedFit) -> pd.DataFrame:
    spans = fit._term_spans()
    terms = [term for term, _ in spans]
    df = np.array([span.stop - span.start for _, span in spans], np.int64)
    df_resid = fit.nobs - np.array([span.stop for _, span in spans], np.int64)
    deviance = np.array([fit.null_deviance, *_deviances_before(fit, spans[1:]), fit.deviance])
    deviance = deviance[: len(spans) + 1]
    fall = np.maximum(-np.diff(deviance), 0.0)
    if fit._state.robust is None:
        statistic, pvalue = fit._test_of_fall(fall, df)
    else:
        df, ratio, pvalue = fit._wald_by_term(terms)
        statistic = ratio * df if fit._covariance.df == np.inf else ratio
    columns = {"df": df, "deviance": fall, "df_resid": df_resid, "resid_deviance": deviance[1:]}
    return table({**columns, "statistic": statistic, "pvalue": pvalue}, terms)


def _deviances_before(fit: GeneralisedFit, spans: list[tuple[str, slice]]) -> list[float]:
    """Fit the terms before each of these."""
    if not spans:
        return []
    problem = fit._state.problem(fit._rows_for("anova()").rows)
    problem = replace(problem, ceiling=np.fmin(fit.null_deviance, np.inf))
    solution, loadings = fit._solution, fit._loadings()
    deviances, unfinished = [], []
    for term, span in spans:
        held = ~solution.kept | (np.cumsum(solution.kept) > span.start)
        # Effects are sequential, so the first ones make the fit of the first columns.
        start = solution.effects[: span.start] @ loadings[: span.start]
        estimate = maximise_likelihood(problem, start * ~held if fit.converged else None, held)
        deviances.append(estimate.deviance)
        if estimate.ending is Ending.UNFINISHED:
            unfinished.append(term)
    if unfinished:
        warn(
            f"The fit of the terms before {listed(unfinished)} did not converge.",
            ConvergenceWarning,
        )
    return deviances


def profile_interval(fit: GeneralisedFit, level: float) -> Floats:
    from scipy.special import ndtri

    wald = fit.conf_int(level)
    if fit._state.robust is not None or not fit.converged:
        cause = "ignores robust errors" if fit.converged else "needs a fit that converged"
        cause += " inside the family's range" * fit.on_boundary
        raise ValueError(f'A profile of the likelihood {cause}; use method="wald".')
    problem = fit._state.problem(fit._rows_for("a profile").rows)
    if not fit.dispersion > 0:
        return wald
    first, critical = int(not fit.intercept), -ndtri((1 - level) / 2)
    coef, rise = fit._solution.coef, critical**2 * fit.dispersion
    limits = np.full_like(wald, np.nan)
    for j in np.flatnonzero(~np.isnan(fit.coef)):
        held = ~fit._solution.kept
        held[first + j] = True
        trend = np.zeros(len(coef))
        trend[first:] = np.nan_to_num(fit.cov[j]) * (critical / fit.stderr[j])
        for side, sign in enumerate((-1, 1)):
            multiple = profile_limit(problem, coef, held, sign * trend, fit.deviance, rise)
            limits[j, side] = fit.coef[j] + sign * multiple * trend[first + j]
    if len(lost := np.flatnonzero(np.isnan(limits).any(axis=1) & ~np.isnan(fit.coef))):
        names = listed([fit.names[j] for j in lost])
        warn(f"The profile of {names} could not be followed to its limit.", ConvergenceWarning)
    return limits
