"""Fitting a GLM to bound rows, and all that the fit then knows apart from them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from operator import add
from typing import Any, NamedTuple

import numpy as np

from fastreg.core.family import LinkedFamily, Outcomes
from fastreg.core.training import Sample, Training, checked_moments
from fastreg.data.device import on_host
from fastreg.data.limits import check_summary_size
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.rows import Rows
from fastreg.generalised.absorbed_irls import maximise_within
from fastreg.generalised.firth import maximise_penalised, penalty_of
from fastreg.generalised.irls import estimate_at, maximise_likelihood
from fastreg.generalised.irls_passes import Point, score_rows
from fastreg.generalised.irls_single_call import try_small_rows
from fastreg.generalised.outcome import OutcomeData, without_predictors
from fastreg.generalised.problem import (
    MOST_ITERATIONS,
    Ending,
    Estimate,
    NoStartError,
    Problem,
)
from fastreg.generalised.separation import terms_at, terms_listed
from fastreg.generalised.theta import with_best_theta
from fastreg.inference.schema import InferentialState
from fastreg.kernels.glm.scoring import INFORMATION
from fastreg.linalg.least_squares import no_change
from fastreg.passes.driver import row_pass
from fastreg.passes.threads import run_in_order

_AT_EDGE = (
    "Under this link the best means may rest on the edge of their range, which absorbed effects "
    "cannot follow. Write the factors as terms, or use the family's default link."
)
_PEAK_ROWS = 3 * 2**15
_SMALLEST_SUM_SQ = 1e-200  # below this, a column's size is looked at as least squares would


class Settings(NamedTuple):
    """What a GLM is told besides its data and family."""

    max_iter: int = MOST_ITERATIONS
    event: str = ""  # the label that counts as 1, if the response has labels
    firth: bool = False


class Refit(NamedTuple):
    coef: Floats
    deviance: float
    ending: Ending
    penalised: float  # the deviance, with any penalty


@dataclass(frozen=True, eq=False)
class GeneralisedState(InferentialState):
    family: LinkedFamily
    settings: Settings
    outcomes: Outcomes
    null_deviance: float
    estimate: Estimate
    estimates_theta: bool = False
    peaks: float = 0.0  # the part of the log-likelihood that needs the rows and the dispersion

    @property
    def given_family(self) -> LinkedFamily:
        return self.family.at(None) if self.estimates_theta else self.family

    @property
    def penalised_deviance(self) -> float:
        return self.estimate.deviance + (
            penalty_of(self.estimate.solution) if self.settings.firth else 0
        )

    def problem(self, rows: Rows) -> Problem:
        return Problem(
            rows, self.family, self.outcomes, self.design.intercept, max_iter=self.settings.max_iter
        )

    def maximise(self, problem: Problem, start: Floats | None, held: Mask) -> Refit:
        """Fit the problem of this fit's own rows again, with some coefficients held."""
        if self.settings.firth:
            found, penalised = maximise_penalised(
                problem, start, held, ~self.estimate.solution.kept
            )
            return Refit(found.solution.coef, found.deviance, found.ending, penalised)
        if self.absorbed is None:
            found = maximise_likelihood(problem, start, held)
            return Refit(found.solution.coef, found.deviance, found.ending, found.deviance)
        within = maximise_within(problem, self.absorbed.factors, start, held)
        return Refit(within.coef, within.deviance, within.ending, within.deviance)

    @property
    def unsettled(self) -> dict[str, list[str]]:
        """The terms that separate the response or did not converge, with those of their columns."""
        if self.absorbed is not None and self.estimate.unsettled[0]:
            factors = self.absorbed.factors
            return {name: [name] for name in factors.names[: factors.n_solved]}
        return terms_at(self.design, self.estimate.unsettled)

    @property
    def remedy(self) -> str:
        """What keeps separated estimates finite."""
        firth = "firth=True, " * (takes_firth(self.family) and self.absorbed is None)
        return f"add a penalty with {firth}ridge() or lasso()"

    @property
    def trouble(self) -> str:
        """Say why the estimates cannot be trusted, if the search did not converge."""
        ending = self.estimate.ending
        named = terms_listed(self.unsettled)
        if ending is Ending.SEPARATED and self.absorbed and self.estimate.unsettled[0]:
            return (
                f"The response is separated by the absorbed {named} together: some rows are "
                "predicted perfectly, so some effects have no finite estimate. The coefficients "
                "are those of the other rows. Drop the rows whose fitted values are at the edge."
            )
        if ending is Ending.SEPARATED:
            named += " together with the absorbed effects" * bool(self.absorbed)
            return (
                f"The response is separated by {named}: some rows are predicted perfectly, so no "
                "finite estimate exists, and those coefficients and their tests mean nothing. "
                f"Drop the term, merge its rare levels, or {self.remedy}."
            )
        if ending is Ending.AT_BOUNDARY:
            return (
                f"The fit is on the boundary: the {self.family.link} link would let some means "
                f"leave the {self.family.name} family's range, and they rest on its edge. The "
                "estimates are the best that keep them inside, but their standard errors and tests "
                "are not valid. Compare deviances, or use the family's default link."
            )
        if ending is Ending.UNFINISHED and self.absorbed:
            return f"The fit did not converge in {self.estimate.n_iter} iterations. " + (
                _AT_EDGE if self.family.link_code in self.family.edges else "Raise max_iter."
            )
        if ending is Ending.UNFINISHED:
            named = named or "theta"
            more = (
                "Raise max_iter, pass" if self.estimate.n_iter >= self.settings.max_iter else "Pass"
            )
            return (
                f"The fit did not converge in {self.estimate.n_iter} iterations: {named} still "
                f"moved. {more} start= or try another link."
            )
        return ""

    @property
    def converged(self) -> bool:
        return self.estimate.ending is Ending.CONVERGED


def null_deviance(problem: Problem) -> float:
    """Return the deviance with no predictors: only the intercept, if any, and the offset."""
    rows = problem.rows
    if problem.intercept and rows.offset is None:
        return problem.outcomes.deviance
    bare = rows.derived(without_predictors)
    if not problem.intercept:
        origin = Point(np.zeros(2), no_change(2), np.zeros(2))
        scoring = score_rows(bare, problem.model, origin, INFORMATION)
        return scoring.deviance if np.isfinite(scoring.score).all() else math.nan
    try:
        return maximise_likelihood(Problem(bare, problem.family, problem.outcomes, True)).deviance
    except NoStartError:
        return math.nan


def takes_firth(family: LinkedFamily) -> bool:
    return family.is_classifier and family.fixed_dispersion and family.is_canonical


def edges_of(family: LinkedFamily) -> list[float]:
    """List the responses that no mean can equal."""
    return [edge for edge in family.support[:2] if edge in (0.0, 1.0)]


class _Fitted(NamedTuple):
    estimate: Estimate
    training: Training  # whose rows have lost any absorbed effects

    @property
    def rows(self) -> Rows:
        return self.training.rows


def _solve(problem: Problem, start: Floats | None, firth: bool) -> Estimate:
    family = problem.family
    if firth:
        return maximise_penalised(problem, start)[0]
    # With a concave likelihood there is one optimum, wherever the search starts.
    if (
        (start is None or family.link_code in family.concave_links)
        and problem.max_iter == MOST_ITERATIONS
        and family.is_logarithmic
        and (estimate := try_small_rows(problem.rows, family, problem.intercept))
    ):
        return estimate
    return maximise_likelihood(problem, start)


def _solve_within(problem: Problem, coded: Training) -> _Fitted:
    data = coded.data
    assert data.preparation.factors is not None
    try:
        found = maximise_within(problem, data.preparation.factors)
        training = coded.rebound(data.prepared(data.preparation._replace(absorbed=found.absorbed)))
        estimate = estimate_at(replace(problem, rows=training.rows), found.coef, ~found.first.kept)
    except NoStartError:
        raise ValueError(f"No valid means were found. {_AT_EDGE}") from None
    first = {name: getattr(found.first, name) for name in ("alias_direction", "inflated")}
    estimate = replace(
        estimate,
        solution=replace(estimate.solution, **first),
        n_iter=found.n_iter,
        ending=found.ending,
        unsettled=found.unsettled,
    )
    return _Fitted(estimate, training)


@row_pass(add)
def _peaks(rows: Rows, family: LinkedFamily, dispersion: float) -> float:
    of_dispersion: Any = family.likelihood and family.likelihood.of_dispersion
    parts: list[float] = []

    def of_span(span: tuple[int, int]) -> float:
        y, weights = (
            np.ones(span[1] - span[0]) if values is None else on_host(take(values, *span))
            for values in (rows.response, rows.weights)
        )
        y = np.where(on_host(rows.used(*span)), y, np.float64(0))
        return of_dispersion(y, weights, dispersion, family.parameter)

    starts = range(0, rows.n_rows, _PEAK_ROWS)
    tasks = [[(start, min(start + _PEAK_ROWS, rows.n_rows))] for start in starts]
    threads = rows.threads if rows.device is None else 1
    run_in_order(tasks, lambda spans: [*map(of_span, spans)], parts.extend, threads)
    return math.fsum(parts)


def fit_rows(
    training: Training,
    settings: Settings,
    start: Floats | None = None,
    known: tuple[Outcomes, float] | None = None,
) -> tuple[GeneralisedState, Training]:
    """Fit from `start`, by position. The response's summary and null deviance may be `known`.

    Rows that have codes come back without their effects.
    """
    data, design, rows = training.data, training.design, training.rows
    assert isinstance(data, OutcomeData)
    family, absorbs = data.family, data.preparation.factors is not None
    if settings.firth:
        rows.require("firth=True", streams=True)
    check_summary_size(design.terms, design.term_widths)

    def described(own: LinkedFamily) -> Problem:
        outcomes = known[0] if known else data.describe(design, rows, own)
        return Problem(rows, own, outcomes, design.intercept, max_iter=settings.max_iter)

    def null_of(own: Problem) -> float:
        return (
            known[1] if known else null_deviance(replace(own, intercept=own.intercept or absorbs))
        )

    def fit(own: LinkedFamily, earlier: _Fitted | None) -> _Fitted:
        if absorbs:
            return _solve_within(replace(problem, family=own), training)
        first = start if earlier is None else earlier.estimate.solution.coef
        return _Fitted(_solve(replace(problem, family=own), first, settings.firth), training)

    if family.needs_value:
        problem = described(family.at(math.inf))
        family, (estimate, training), is_settled = with_best_theta(family, fit, settings.max_iter)
        if not is_settled and estimate.ending is Ending.CONVERGED:
            estimate = replace(estimate, ending=Ending.UNFINISHED, n_iter=settings.max_iter)
        null = null_of(problem := described(family))
    else:
        null = null_of(problem := described(family))
        problem = replace(problem, ceiling=np.fmin(null, math.inf))
        estimate, training = fit(family, None)
    if not absorbs and estimate.products.diagonal()[:-1].min() < _SMALLEST_SUM_SQ:
        checked_moments(design, rows)
    peaks = 0.0
    if family.likelihood and family.likelihood.of_dispersion and estimate.deviance:
        peaks = _peaks(rows, family, estimate.deviance / problem.outcomes.weight)
    sample = training.design, data.options, Sample.of(training.rows)
    state = GeneralisedState(*sample, family, settings, problem.outcomes, null, estimate)
    state = replace(state, estimates_theta=data.family.needs_value, peaks=peaks)
    return replace(state, absorbed=training.data.preparation.absorbed), training
