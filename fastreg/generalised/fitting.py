"""Fitting a GLM to bound rows, and all that the fit then knows apart from them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastreg.core.family import LinkedFamily, Outcomes
from fastreg.core.training import Sample, Training, checked_moments
from fastreg.data.design import Design
from fastreg.data.limits import check_summary_size
from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.exceptions import listed
from fastreg.generalised.absorbed_irls import maximise_within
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
from fastreg.inference.schema import InferentialState
from fastreg.kernels.glm.scoring import INFORMATION
from fastreg.linalg.least_squares import no_change

_SMALLEST_SUM_SQ = 1e-200  # below this, a column's size is looked at as least squares would


class Refit(NamedTuple):
    coef: Floats
    deviance: float
    ending: Ending


@dataclass(frozen=True, eq=False)
class GeneralisedState(InferentialState):
    family: LinkedFamily
    max_iter: int
    event: str  # the label that counts as 1, if the response has labels
    outcomes: Outcomes
    null_deviance: float
    estimate: Estimate

    def problem(self, rows: Rows) -> Problem:
        return Problem(
            rows, self.family, self.outcomes, self.design.intercept, max_iter=self.max_iter
        )

    def maximise(self, problem: Problem, start: Floats | None, held: Mask) -> Refit:
        """Fit the problem of this fit's own rows again, with some coefficients held."""
        if self.absorbed is None:
            found = maximise_likelihood(problem, start, held)
            return Refit(found.solution.coef, found.deviance, found.ending)
        within = maximise_within(problem, self.absorbed.factors, start, held)
        return Refit(within.coef, within.deviance, within.ending)

    @property
    def unsettled(self) -> dict[str, list[str]]:
        """The terms that separate the response or did not converge, with those of their columns."""
        design = self.design
        found: dict[str, list[str]] = {}
        term_of = np.repeat(np.arange(len(design.terms)), design.term_widths)
        for j in np.flatnonzero(self.estimate.unsettled[1:-1]):
            found.setdefault(design.terms[term_of[j]], []).append(
                design.names[j + design.intercept]
            )
        if self.absorbed is not None and self.estimate.unsettled[0]:
            factors = self.absorbed.factors
            return {name: [name] for name in factors.names[: factors.n_solved]}
        return found or ({"Intercept": ["Intercept"]} if self.estimate.unsettled[0] else {})

    @property
    def trouble(self) -> str:
        """Say why the estimates cannot be trusted, if the search did not converge."""
        ending = self.estimate.ending
        named = listed(
            [
                term if columns == [term] or len(columns) > 5 else f"{term} ({', '.join(columns)})"
                for term, columns in self.unsettled.items()
            ]
        )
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
                "Drop the term, merge its rare levels, or add a penalty with ridge() or lasso()."
            )
        if ending is Ending.AT_BOUNDARY:
            return (
                f"The fit is on the boundary: the {self.family.link} link would let some means "
                f"leave the {self.family.name} family's range, and they rest on its edge. The "
                "estimates are the best that keep them inside, but their standard errors and tests "
                "are not valid. Compare deviances, or use the family's default link."
            )
        if ending is Ending.UNFINISHED:
            more = "Raise max_iter, pass" if self.estimate.n_iter >= self.max_iter else "Pass"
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


def fit_rows(
    data: OutcomeData,
    design: Design,
    rows: Rows,
    max_iter: int,
    event: str,
    start: Floats | None = None,
    known: tuple[Outcomes, float] | None = None,
) -> GeneralisedState:
    """Fit from `start`, by position. The response's summary and null deviance may be `known`."""
    check_summary_size(design.terms, design.term_widths)
    outcomes = known[0] if known else data.describe(design, rows)
    problem = Problem(rows, data.family, outcomes, design.intercept, max_iter=max_iter)
    null = known[1] if known else null_deviance(problem)
    estimate, family = None, data.family
    # With a canonical link there is one optimum, wherever the search starts.
    if (
        (start is None or family.is_canonical)
        and max_iter == MOST_ITERATIONS
        and family.is_logarithmic
    ):
        estimate = try_small_rows(rows, family, design.intercept)
    if estimate is None:
        estimate = maximise_likelihood(replace(problem, ceiling=np.fmin(null, math.inf)), start)
    if estimate.products.diagonal()[:-1].min() < _SMALLEST_SUM_SQ:
        checked_moments(design, rows)
    return GeneralisedState(
        design,
        data.options,
        Sample.of(rows),
        data.family,
        max_iter,
        event,
        outcomes,
        null,
        estimate,
    )


def edges_of(family: LinkedFamily) -> list[float]:
    """List the responses that no mean can equal."""
    return [edge for edge in family.support[:2] if edge in (0.0, 1.0)]


def fit_within(coded: Training, max_iter: int, event: str) -> tuple[GeneralisedState, Training]:
    """Fit rows that have codes. Return those that have lost their effects too."""
    data, design, rows = coded.data, coded.design, coded.rows
    assert isinstance(data, OutcomeData) and data.preparation.factors is not None  # noqa: PT018
    check_summary_size(design.terms, design.term_widths)
    outcomes = data.describe(design, rows)
    problem = Problem(rows, data.family, outcomes, False, max_iter=max_iter)
    null = null_deviance(replace(problem, intercept=True))
    found = maximise_within(problem, data.preparation.factors)
    training = coded.rebound(data.prepared(data.preparation._replace(absorbed=found.absorbed)))
    estimate = estimate_at(replace(problem, rows=training.rows), found.coef, ~found.first.kept)
    first = {name: getattr(found.first, name) for name in ("alias_direction", "inflated")}
    estimate = replace(
        estimate,
        solution=replace(estimate.solution, **first),
        n_iter=found.n_iter,
        ending=found.ending,
        unsettled=found.unsettled,
    )
    known = training.design, data.options, Sample.of(training.rows), data.family, max_iter, event
    return GeneralisedState(*known, outcomes, null, estimate, absorbed=found.absorbed), training
