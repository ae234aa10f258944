"""Fitting a GLM to bound rows, and all that the fit then knows apart from them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from fastreg.core.family import LinkedFamily, Outcomes
from fastreg.core.training import Sample, checked_moments
from fastreg.data.design import Design
from fastreg.data.limits import check_summary_size
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.exceptions import listed
from fastreg.generalised.irls import maximise_likelihood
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
        if ending is Ending.SEPARATED:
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
