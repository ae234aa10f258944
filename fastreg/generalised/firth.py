"""Firth's logistic regression: the maximum of the likelihood times √det(XᵀWX) (Firth 1993).

That removes the leading bias, and is finite under separation (Heinze and Schemper 2002). The score
gains h(½ − μ) in each row, for leverage h. Steps use the information, corrected by L-BFGS for the
penalty's own curvature, and are halved on the penalised deviance. A far row can give that a second
peak near the null model, so there are then several starts.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from fastreg.core.family import LinkedFamily
from fastreg.data.design import Columns
from fastreg.data.parts import Computed, Floats, Mask, take
from fastreg.data.rows import Rows
from fastreg.generalised.irls import Place, Search, maximise_likelihood
from fastreg.generalised.irls_passes import Point, ScoreSums, score_rows
from fastreg.generalised.irls_single_call import try_small_rows
from fastreg.generalised.outcome import glm_rows
from fastreg.generalised.problem import Ending, Estimate, NoStartError, Problem
from fastreg.kernels.glm.scoring import INFORMATION, SCORE
from fastreg.linalg.cholesky import factorise
from fastreg.linalg.lbfgs import Secants
from fastreg.linalg.least_squares import no_change
from fastreg.linalg.solution import Solution, express
from fastreg.passes.products import first_shift
from fastreg.passes.rowwise import evaluated
from fastreg.passes.screen import NotFiniteError

_ROWS_PER_COLUMN = 200  # from which the likelihood outweighs the penalty
_UNFINISHED = 1e-6  # by which a search that stopped short must beat one that converged
_FAR_SHARE = 0.1  # of a column's sum of squares, in one row


def penalty_of(solution: Solution) -> float:
    """Return −log det(XᵀWX)."""
    return 2 * float(np.log(solution.whitening[:, :-1][:, solution.kept].diagonal()).sum())


def _adjusted(family: LinkedFamily, point: Point, root: Solution, rows: Rows) -> Rows:
    """Return rows whose ordinary score is Firth's."""
    direction, quadratic = (
        express(point.coef[None], point.change),
        root.quadratic(rows, root.whitening[::-1]),
    )
    both = evaluated(rows, point.shift, direction, quadratic)

    def response(*span: int) -> Floats:
        eta, lengths = both.compute(*span).T
        mean = family.mean(eta if rows.offset is None else eta + take(rows.offset, *span))
        return take(rows.response, *span) + lengths * mean * (1 - mean) * (0.5 - mean)  # type: ignore[arg-type]

    columns = Columns(rows.n_rows, rows.parts, Computed(response), rows.offset, rows.keep)
    return glm_rows(columns, len(rows.slots) - 1, rows.weights, rows.threads)


class _Search(Search):
    """Its places hold the penalised deviance and score."""

    def __init__(
        self, problem: Problem, start: Floats | None, held: Mask | None, aliased: Mask | None
    ) -> None:
        super().__init__(problem, start, held)
        self._aliased = None if aliased is None else np.append(aliased, False)

    def _rounding(self, scoring: ScoreSums) -> float:
        return 1e-12 * (abs(scoring.deviance) + len(scoring.score))

    def _try(self, point: Point, ceiling: float) -> Place | None:
        if (place := super()._try(point, math.inf)) is None:
            return None
        point, scoring, curvature = place
        factor, aliased = curvature.factor, self._held if self._aliased is None else self._aliased
        if self._aliased is not None:  # columns that a profile holds still count in the penalty
            factor = factorise(scoring.products, np.zeros(len(aliased)), aliased)
        lengths = factor.lower.diagonal()[:-1][~aliased[:-1]]
        with np.errstate(divide="ignore"):
            deviance = scoring.deviance - 2 * float(np.log(lengths).sum())
        if not deviance <= min(ceiling, 1e300):
            return None
        whitening = factor.basis[:-1][~aliased[:-1]] / lengths[:, None]
        unused = lengths, lengths, lengths, lengths, 0.0
        root = Solution(point.shift, point.change, ~aliased[:-1], whitening, *unused)
        problem = self._problem
        adjusted = problem.rows.derived(partial(_adjusted, problem.family, point, root))
        score = score_rows(adjusted, problem.model, point, SCORE).score
        self.plain_deviance = scoring.deviance
        return Place(point, scoring._replace(score=score, deviance=deviance), curvature)

    def penalised(self) -> tuple[Estimate, float]:
        problem, secants = self._problem, Secants()
        here = None if self._start is None else self._try(self._shifted(self._start), math.inf)
        if here is None:
            null = self._shifted(
                np.zeros(len(self._held)) if self._start is None else self._start * self._held
            )
            null.coef[0] += 0.0 if self._held[0] else problem.family.predictor(problem.model.centre)
            if not np.isfinite(self._pass(null, INFORMATION).products).all():
                raise NotFiniteError
            if (here := self._try(null, math.inf)) is None:
                raise NoStartError
        while True:
            point, scoring, curvature = here
            deviance, plain = self.plain_deviance, curvature.step(scoring.score)
            step = secants.solve(curvature.step, scoring.score)
            if is_done := max(map(curvature.size, (step, plain))) <= self._tolerance:
                break
            there = None
            if self._n_iter < problem.max_iter:
                there = self._descend(here, step) or self._descend(here, plain)
            if there is None:
                break
            if there.point.change is point.change:
                secants.add(there.point.coef - point.coef, scoring.score - there.scoring.score)
            else:
                secants = Secants()
            here = there
        # The ordinary score is not zero here, so the last step is left out of the deviance.
        last = Place(point, scoring._replace(deviance=deviance, score=0 * step), curvature)
        ending = Ending.CONVERGED if is_done else Ending.UNFINISHED
        return self._finish(last, ending, step), scoring.deviance


def _has_far_row(problem: Problem) -> bool:
    shift = first_shift(problem.rows)
    shift[-1] = 0.0
    origin = Point(shift, no_change(len(shift)), np.zeros(len(shift)))
    sums = score_rows(problem.rows, problem.model, origin, INFORMATION)
    in_one_row = sums.reach**2 * sums.products[0, 0] / problem.outcomes.nobs
    return bool((in_one_row > _FAR_SHARE * sums.products.diagonal())[1:-1].any())


def maximise_penalised(
    problem: Problem,
    start: Floats | None = None,
    held: Mask | None = None,
    aliased: Mask | None = None,
) -> tuple[Estimate, float]:
    """Like `maximise_likelihood`, and also return the penalised deviance.

    With `held` coefficients, `aliased` says which of them are no part of the model.
    """
    is_small = problem.outcomes.nobs < _ROWS_PER_COLUMN * len(problem.rows.slots)
    is_doubtful = is_small and _has_far_row(problem)
    starts: list[Floats | None] = [start] * (start is not None)
    if is_doubtful or start is None:
        with suppress(NoStartError):
            brief = replace(problem, max_iter=min(problem.max_iter, 40))
            plain = start is None and try_small_rows(
                problem.rows, problem.family, problem.intercept
            )
            plain = plain or maximise_likelihood(brief, start, held)
            if plain.ending is Ending.CONVERGED or is_doubtful:
                starts.append(plain.solution.coef)
    if is_doubtful or not starts:
        starts.append(None if start is None or held is None else start * held)
    with np.errstate(over="ignore", invalid="ignore"):
        found = [_Search(problem, each, held, aliased).penalised() for each in starts]
    return min(found, key=lambda own: own[1] + _UNFINISHED * (own[0].ending is Ending.UNFINISHED))
