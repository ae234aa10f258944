"""What takes more fits with some coefficients held: analysis of deviance and profile intervals."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastreg.core.records import table
from fastreg.data.parts import Floats, Mask
from fastreg.exceptions import ConvergenceWarning, listed, warn
from fastreg.generalised.fitting import GeneralisedState, Refit
from fastreg.generalised.problem import Ending, NoStartError
from fastreg.inference.covariance import judge_falls
from fastreg.inference.diagnosed import InferentialFit
from fastreg.inference.term_tests import Restriction
from fastreg.passes.blas import one_blas_thread

if TYPE_CHECKING:
    import pandas as pd

_CLOSE = 1e-5  # a miss from which one secant step leaves next to nothing
_NARROWEST = 1e-9  # of a bracket, relative to its place
_MOST_REFITS = 80
_FARTHEST = 1e4  # Wald margins, beyond which a limit counts as infinite


class _Trial(NamedTuple):
    multiple: float
    miss: float  # √(rise in deviance / wanted rise) − 1; infinite if there was no fit
    coef: Floats


def profile_limit(
    maximise: Callable[[Floats, Mask], Refit],
    coef: Floats,
    held: Mask,
    trend: Floats,
    deviance: float,
    rise: float,
) -> float:
    """Return the multiple of `trend` at which the best deviance is higher by `rise`.

    All are by position. `trend` moves one `held` coefficient to its Wald limit, and the others
    as a quadratic deviance would. The limit is bracketed and found by safeguarded secant steps,
    and counts only if a converged refit shows that rise. The answer is infinite if the deviance
    never rises that far, and NaN if no refit shows where it does.
    """

    def refit(multiple: float, start: Floats) -> _Trial:
        with suppress(NoStartError):
            found = maximise(start, held)
            miss = math.sqrt(max(found.penalised - deviance, 0.0) / rise) - 1
            # Any fit that is good enough proves a point inside, converged or not.
            if found.ending is not Ending.UNFINISHED or miss < -_CLOSE:
                return _Trial(multiple, miss, found.coef)
        return _Trial(multiple, math.inf, coef)

    inside = last = _Trial(0.0, -1.0, coef)
    outside, multiple, direction = _Trial(math.inf, math.inf, coef), 1.0, trend
    for _ in range(_MOST_REFITS):
        trial = refit(multiple, inside.coef + (multiple - inside.multiple) * direction)
        guess = math.nan
        if math.isfinite(trial.miss) and trial.miss != last.miss:
            guess = multiple - trial.miss * (multiple - last.multiple) / (trial.miss - last.miss)
            last = trial
        if abs(trial.miss) < _CLOSE:
            return guess if abs(guess - multiple) < 100 * _CLOSE * multiple else multiple
        if trial.miss > 0:
            outside = trial
        else:
            if multiple - inside.multiple > 1e-4 * multiple:  # follow the profile's own slope
                direction = (trial.coef - inside.coef) / (multiple - inside.multiple)
                direction[held] = trend[held]
            inside = trial
        if outside.multiple - inside.multiple < _NARROWEST * inside.multiple:
            # The deviance cannot jump, so the refit outside may have started badly.
            again = refit(
                outside.multiple, inside.coef + (outside.multiple - inside.multiple) * direction
            )
            if again.miss > 0:
                return math.nan
            inside, outside = again, _Trial(math.inf, math.inf, coef)
        farthest = min(outside.multiple, 4 * multiple)
        if not inside.multiple < guess < farthest:
            guess = min((inside.multiple + outside.multiple) / 2, 4 * multiple)
        if guess > _FARTHEST:
            return math.inf
        multiple = guess
    return math.nan


def start_without(fit: InferentialFit[GeneralisedState], dropped: Mask) -> Floats:
    """Guess the coefficients if some were zero, as though the deviance were quadratic."""
    coef, dropped = np.nan_to_num(fit.coef), dropped & ~np.isnan(fit.coef)
    if not dropped.any():
        return coef
    loadings = fit._loadings()[:, int(not fit.intercept) :]
    lengths = np.sqrt((loadings[:, dropped] ** 2).sum(axis=0))
    with one_blas_thread():
        effects = np.linalg.lstsq((loadings[:, dropped] / lengths).T, coef[dropped] / lengths)[0]
        return np.where(dropped, 0.0, coef - effects @ loadings)


def sequential_table(fit: InferentialFit[GeneralisedState]) -> pd.DataFrame:
    spans = fit._term_spans()
    terms = [term for term, _ in spans]
    df = np.array([span.stop - span.start for _, span in spans], np.int64)
    df_resid = fit.nobs - fit._df_absorbed - np.array([span.stop for _, span in spans], np.int64)
    null = [] if fit._absorbs else [fit._state.null_deviance]
    deviance = np.array([*null, *_deviances_before(fit, spans[len(null) :]), fit.deviance])
    deviance = deviance[: len(spans) + 1]
    fall = np.maximum(-np.diff(deviance), 0.0)
    statistic, pvalue = judge_falls(fit._covariance, fall, df)
    columns = {"df": df, "deviance": fall, "df_resid": df_resid, "resid_deviance": deviance[1:]}
    return table({**columns, "statistic": statistic, "pvalue": pvalue}, terms)


def _deviances_before(
    fit: InferentialFit[GeneralisedState], spans: list[tuple[str, slice]]
) -> list[float]:
    """Fit the terms before each of these."""
    if not spans:
        return []
    problem = fit._state.problem(fit._rows_for("anova()").rows)
    problem = replace(problem, ceiling=np.fmin(fit._state.null_deviance, np.inf))
    solution, loadings = fit._solution, fit._loadings()
    deviances, unfinished = [], []
    for term, span in spans:
        held = ~solution.kept | (np.cumsum(solution.kept) > span.start)
        # Effects are sequential, so the first ones make the fit of the first columns.
        start = solution.effects[: span.start] @ loadings[: span.start]
        estimate = fit._state.maximise(
            problem, start * ~held if fit._state.converged else None, held
        )
        deviances.append(estimate.deviance)
        if estimate.ending is Ending.UNFINISHED:
            unfinished.append(term)
    if unfinished:
        warn(
            f"The fit of the terms before {listed(unfinished)} did not converge.",
            ConvergenceWarning,
        )
    return deviances


def restricted_deviance(
    fit: InferentialFit[GeneralisedState], restriction: Restriction, guess: Floats
) -> float:
    state, held = fit._state, np.append(not fit.intercept, restriction.dropped)
    if not restriction.dropped.any():
        return state.penalised_deviance
    problem = state.problem(fit._rows_for("anova()").rows.derived(restriction.recoded))
    start = np.append(np.zeros(len(held) - len(guess)), guess) * ~held
    found = state.maximise(problem, start if state.converged else None, held)
    if found.ending is Ending.UNFINISHED:
        names = listed(fit.names[fit.intercept :], restriction.dropped)
        warn(f"The fit without {names} did not converge.", ConvergenceWarning)
    return found.penalised


def profile_interval(fit: InferentialFit[GeneralisedState], level: float, wald: Floats) -> Floats:
    from scipy.special import ndtri

    state = fit._state
    is_separated = state.estimate.ending is Ending.SEPARATED
    if state.robust is not None or not (state.converged or is_separated):
        cause = "ignores robust errors" if state.robust else "needs a fit that converged"
        cause += " inside the family's range" * (fit._state.estimate.ending is Ending.AT_BOUNDARY)
        raise ValueError(f'A profile of the likelihood {cause}; use method="wald".')
    problem = fit._state.problem(fit._rows_for("a profile").rows)
    if not fit._dispersion > 0:
        return wald
    first, critical = int(not fit.intercept), -ndtri((1 - level) / 2)
    coef, rise = fit._solution.coef, critical**2 * fit._dispersion
    limits = np.full_like(wald, np.nan)
    maximise, is_infinite = (
        partial(state.maximise, problem),
        state.estimate.unsettled[first:-1].copy(),
    )
    if is_separated and not first:  # whether the intercept goes too depends on where zero is
        with np.errstate(invalid="ignore"):
            shared = abs(fit.cov[0, 1:] / fit.stderr[0] / fit.stderr[1:])[is_infinite[1:]]
        is_infinite[0] = (shared > 0.999).any() if len(shared) else is_infinite[0]
    for j in np.flatnonzero(~np.isnan(fit.coef)):
        held = ~fit._solution.kept
        held[first + j] = True
        trend = np.zeros(len(coef))
        margin = abs(fit.coef[j]) / 2 if is_infinite[j] else critical * fit.stderr[j]
        trend[first:] = np.nan_to_num(fit.cov[j]) * (margin / fit.stderr[j] ** 2)
        for side, sign in enumerate((-1, 1)):
            multiple = math.inf
            if not (is_infinite[j] and sign * fit.coef[j] > 0):
                multiple = profile_limit(
                    maximise, coef, held, sign * trend, state.penalised_deviance, rise
                )
            limits[j, side] = fit.coef[j] + sign * multiple * trend[first + j]
    if len(lost := np.flatnonzero(np.isnan(limits).any(axis=1) & ~np.isnan(fit.coef))):
        names = listed([fit.names[j] for j in lost])
        warn(f"The profile of {names} could not be followed to its limit.", ConvergenceWarning)
    return limits
