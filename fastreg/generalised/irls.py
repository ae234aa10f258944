"""Fisher scoring, which is iteratively reweighted least squares (IRLS; Green 1984).

A step d solves (XᵀWX) d = XᵀWr, for working weights W = w (dμ/dη)² / V(μ) and working residuals
r = (y − μ) dη/dμ. Each iteration takes the information XᵀWX from one pass. On many rows the first
ones use a subsample, and later ones take only the score while an earlier information, corrected by
L-BFGS, still serves. The last always takes the information, which gives the standard errors.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Mask
from fastreg.generalised.boundary import constrained_optimum
from fastreg.generalised.irls_passes import Point, ScoreSums, pass_time, score_rows
from fastreg.generalised.problem import (
    FIRST_RADIUS,
    Curvature,
    Ending,
    Estimate,
    NoStartError,
    Problem,
    is_finite,
    moved,
    rebased,
    solution_at,
)
from fastreg.generalised.separation import separating_columns
from fastreg.generalised.starts import feasible_start, reciprocal_start, subsample_start
from fastreg.kernels.glm.glm_single_call import LAST_STEP
from fastreg.kernels.glm.links import INVERSE
from fastreg.kernels.glm.scoring import INFORMATION, SCORE, START
from fastreg.kernels.ols.orthogonalise import ALIASED
from fastreg.kernels.ols.refine import shifted_dot
from fastreg.linalg.lbfgs import Secants
from fastreg.linalg.least_squares import UnsettledRankError, column_noise, no_change, settle_basis
from fastreg.linalg.solution import express
from fastreg.passes.blas import matmul
from fastreg.passes.products import Change, first_shift
from fastreg.passes.screen import NotFiniteError

# Sizes of steps, as `Curvature.size` measures them. The last step is taken but not followed by a
# pass, so the standard errors are good to about its size, and Newton's coefficients to its square.
_LAST_STEP_ON_MANY_ROWS = 5e-7
_SMALL_STEP = 1e-4  # changes the deviance by little more than rounding
_RUNAWAY_STEP = 0.005
_NEAR_BOUNDARY = 1e-6, 1e-3  # for a search that has converged, and one that still creeps

_MANY_ROWS = 1e6  # nanoseconds in a pass
_OVERHEAD = 1e5  # nanoseconds of Python in an iteration
_LEFT_BY_NEWTON = 0.25  # times a step's squared size
_LARGEST_GROWTH = 1e5
_MOST_CUTS = 25
_PLAIN_STEPS = 12  # after which the information has proved unlike the curvature
_SLOWEST_GLIDE = 0.3
_STILL_STEEP = 0.7


class Place(NamedTuple):
    point: Point
    scoring: ScoreSums
    curvature: Curvature


class _Stop(NamedTuple):
    place: Place
    ending: Ending
    step: Floats  # that would have come next
    separating: Mask | None = None


def maximise_likelihood(
    problem: Problem, start: Floats | None = None, held: Mask | None = None
) -> Estimate:
    """Fit from `start`, if it is any good, leaving the `held` coefficients as they are there.

    Both are by position in [1, predictors]. If IRLS finds no valid start of its own, or may have
    climbed the wrong peak, it is run from other starts too, and the best fit is returned.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        search, best, family = Search(problem, start, held), None, problem.family
        with suppress(NoStartError):
            best = search.run()
        if best is not None and family.link_code in family.concave_links:
            return best
        size = len(problem.rows.slots) - 1
        held = (np.arange(size) < (not problem.intercept)) | (False if held is None else held)
        fixed = np.zeros(size) if start is None else start

        def improve(other: Floats | None) -> None:
            nonlocal best
            with suppress(NoStartError):
                if other is not None:
                    found = Search(problem, other, held).run(insists=True)
                    if best is None or found.deviance < best.deviance * (1 - 1e-9):
                        best = found

        improve(None if search.took_start else start)
        if family.is_signed and family.link_code == INVERSE and not problem.outcomes.lowest > 0:
            improve(reciprocal_start(problem, fixed, held))
        if best is None:
            improve(feasible_start(problem, fixed, held))
        if best is None:
            raise NoStartError
        if best.deviance > problem.ceiling * (1 + 1e-9):
            null = maximise_likelihood(
                replace(problem, ceiling=math.inf), None, np.arange(size) > 0
            )
            improve(null.solution.coef)
        return best


def estimate_at(problem: Problem, coef: Floats, held: Mask) -> Estimate:
    """Describe coefficients that another solver found, as a search that ended there would."""
    with np.errstate(over="ignore", invalid="ignore"):
        search = Search(problem, coef, held)
        if (place := search._try(search._shifted(np.append(coef, 0.0)), math.inf)) is None:
            raise NoStartError
        return search._finish(place, Ending.CONVERGED, np.zeros(len(coef) + 1))


class Search:
    took_start = False

    def __init__(self, problem: Problem, start: Floats | None, held: Mask | None) -> None:
        rows, size = problem.rows, len(problem.rows.slots)
        self._problem, self._family, self._unit = problem, problem.family, problem.unit
        self._held = np.zeros(size, bool) if held is None else np.append(held, False)
        self._held[0] |= not problem.intercept
        self._shift = np.zeros(size) if self._held[0] else first_shift(rows)
        self._shift[-1] = 0.0
        self._start = None if start is None else np.append(start, 0.0)
        time = rows.n_rows * pass_time(rows, INFORMATION)
        self._score_cost = (rows.n_rows * pass_time(rows, SCORE) + _OVERHEAD) / (
            time + _OVERHEAD + size**3 / 10
        )
        if rows.stream is not None:  # reading is the whole cost
            self._score_cost = 1.0
        # An estimated dispersion comes from the last weights, so they must be right.
        is_rough = time > _MANY_ROWS and self._family.is_canonical and self._family.fixed_dispersion
        self._tolerance = _LAST_STEP_ON_MANY_ROWS if is_rough else LAST_STEP
        self._n_iter, self._radius, self._growth = 0, FIRST_RADIUS, 4.0
        self._first: tuple[Moments, Floats] | None = None  # with the reach, of the shifted columns

    def run(self, *, insists: bool = False) -> Estimate:
        """If it `insists`, the search begins at the given start however poor, or not at all."""
        first, is_bounded = None, self._family.link_code in self._family.edges
        ceiling = math.inf if insists else self._problem.ceiling * (1 + 1e-9)
        if self._start is not None:
            first = self._try(self._shifted(self._start), ceiling)
        if first is None and insists:
            raise NoStartError
        self.took_start, first = first is not None, first or self._begin(ceiling)
        stop = self._climb(first, is_bounded)
        if is_bounded and self._is_near_boundary(stop.place.point, stop.ending):
            stop = self._along_boundary(first.point, stop)
        return self._finish(*stop)

    def _climb(self, here: Place, may_jam: bool) -> _Stop:
        secants, turn = Secants(), 0
        while True:
            point, scoring, curvature = here
            step = curvature.step(scoring.score)
            size, fall = curvature.size(step), float(step @ scoring.score)
            if self._family.variance_power >= 2:  # small means have small predictors
                size = max(size, math.sqrt(abs(fall) / scoring.prior_weight))
            is_rounding = fall <= 1e-28 * self._magnitude(scoring) and size < 1e-3
            if size <= self._tolerance or is_rounding:
                return _Stop(here, Ending.CONVERGED, step)
            runs_away = (
                self._family.is_logarithmic
                and size > _RUNAWAY_STEP
                and fall < 1e-3 * self._row_weight(scoring)
            )
            if runs_away and (columns := self._separating(here, step, fall)) is not None:
                return _Stop(here, Ending.SEPARATED, step, columns)
            there, is_slow = None, turn > _PLAIN_STEPS // 2 and not self._family.is_canonical
            is_jammed = may_jam and turn > 1 and self._is_near_boundary(point, Ending.UNFINISHED)
            if self._n_iter < self._problem.max_iter and not is_jammed:
                rate = size * _LEFT_BY_NEWTON if self._family.is_canonical else 0.5
                may_glide = size < 1 and not runs_away and not is_slow
                if may_glide and self._scores_pay(size * rate, 2 * rate):
                    target = self._glide(point, scoring.score, curvature, rate)
                    if target is not point:
                        there = self._try(target, scoring.deviance + self._rounding(scoring))
                corrected = step if runs_away else secants.solve(curvature.step, scoring.score)
                there = there or self._descend(here, corrected)
                if there is None and not np.array_equal(corrected, step):
                    there, secants = self._descend(here, step), Secants()
            if there is None:
                return _Stop(here, Ending.UNFINISHED, step)
            if is_slow and not runs_away:
                there = self._extend(here, there)
            if there.point.change is not point.change:
                secants = Secants()
            elif self._n_iter > _PLAIN_STEPS and not self._family.is_canonical:
                secants.add(there.point.coef - point.coef, scoring.score - there.scoring.score)
            here, turn = there, turn + 1

    def _pass(self, point: Point, wanted: int) -> ScoreSums:
        return score_rows(self._problem.rows, self._problem.model, point, wanted)

    def _magnitude(self, scoring: ScoreSums) -> float:
        return float(scoring.products[-1, -1] + scoring.products[0, 0] * self._unit**2)

    def _row_weight(self, scoring: ScoreSums) -> float:
        """Return a typical row's part in the deviance, which does not vanish as means do."""
        problem = self._problem
        if self._family.deviance_has_units:
            return (scoring.deviance + 1e-9 * problem.outcomes.deviance) / problem.outcomes.nobs
        return scoring.prior_weight / problem.outcomes.nobs

    def _rounding(self, scoring: ScoreSums) -> float:
        """Return the rise in deviance that may be only rounding."""
        return 1e-12 * scoring.deviance + 1e-14 * float(scoring.products[0, 0]) * self._unit**2

    def _shifted(self, unshifted: Floats) -> Point:
        coef = unshifted.copy()
        coef[0] = sum(shifted_dot(coef[0], coef, self._shift))
        return Point(self._shift, no_change(len(coef)), coef)

    def _begin(self, ceiling: float) -> Place:
        problem, start = self._problem, self._start
        null = self._shifted(np.zeros(len(self._held)) if start is None else start * self._held)
        is_plain = not null.coef.any() and problem.rows.offset is None and not self._held[0]
        if not self._held[0]:
            null.coef[0] = problem.family.predictor(problem.model.centre)
        # A response of 0 and 1 says less about a row's mean than the overall share does.
        wanted = INFORMATION if is_plain and problem.family.is_classifier else START
        if sampled := subsample_start(problem, null, wanted, self._held):
            point, curvature, error = sampled
            if self._scores_pay(error, error / 2):
                point = self._glide(point, self._pass(point, SCORE).score, curvature, error / 2)
            if place := self._try(point, ceiling):
                return place
        scoring = self._pass(null, wanted)
        if not is_finite(scoring.products):
            raise NotFiniteError
        first = self._settle_rank(null, scoring, wanted)
        if wanted == INFORMATION:
            return first
        step = first.curvature.step(first.scoring.score)
        # From means that are far too high, such a search would come down a unit at a time.
        creeps = problem.family.is_logarithmic and not problem.family.is_canonical
        for share in 1.0, 0.5, 0.25, 0.0:  # toward the null model, until all means are valid
            highest = ceiling if share and creeps else math.inf
            if place := self._try(moved(first.point, share * step), highest):
                return place
        if self._held[0]:  # the other columns may make a constant, as a factor's dummies do
            constant = first.scoring.products[0] * problem.family.predictor(problem.model.centre)
            if place := self._try(moved(first.point, first.curvature.step(constant)), math.inf):
                return place
        raise NoStartError

    def _try(self, point: Point, ceiling: float) -> Place | None:
        """Move to the point, unless a mean is invalid there or the deviance is too high."""
        if not is_finite(point.coef):
            return None
        scoring = self._pass(point, INFORMATION)
        if not (scoring.deviance <= ceiling and is_finite(scoring.products, scoring.deviance)):
            return None
        if self._first is None:
            place = self._settle_rank(point, scoring, INFORMATION)
        else:
            try:
                place = self._factored(point, scoring, INFORMATION, np.zeros(len(self._held)))
            except (UnsettledRankError, NotFiniteError):  # the rows are finite: it is near a pole
                return None
            if self._newly_aliased(place).any():  # the weights have vanished
                return None
            if not is_finite(place.scoring.products):  # a new basis rounded a mean out of range
                return None
        self._n_iter += 1
        return place

    def _factored(self, point: Point, scoring: ScoreSums, wanted: int, noise: Floats) -> Place:
        """Factor the information, in another basis if need be."""
        seen = [(point, scoring)]

        def products_in(change: Change) -> Floats:
            if change is not point.change:
                same = rebased(point, change)
                seen.append((same, self._pass(same, wanted)))
            return seen[-1][1].products

        factor, _ = settle_basis(
            products_in, point.change, noise, self._held, _LARGEST_GROWTH, None, self._problem.rows
        )
        return Place(*seen[-1], Curvature(factor, seen[-1][1].reach / self._unit))

    def _newly_aliased(self, place: Place) -> Mask:
        return np.append(place.curvature.factor.growth[:-1] == ALIASED, False) & ~self._held

    def _settle_rank(self, point: Point, scoring: ScoreSums, wanted: int) -> Place:
        """Factor the first information, and hold the aliased columns at zero from now on."""
        moments = Moments(scoring.products, self._shift, self._problem.outcomes.nobs, 0.0)
        place = self._factored(point, scoring, wanted, column_noise(moments))
        self._first, aliased = (moments, scoring.reach), self._newly_aliased(place)
        self._held |= aliased
        # The columns that they repeat take over their coefficients.
        handed = matmul(place.point.coef[aliased], place.curvature.factor.basis[aliased])
        return place._replace(point=moved(place.point, -handed))

    def _scores_pay(self, error: float, rate: float) -> bool:
        """Say whether, this far from the answer, to take the score alone rather than all.

        Each step on the information in hand leaves `rate` of the error.
        """
        if not self._family.is_canonical:
            return 2 * error > self._tolerance
        return self._score_cost + self._newton_passes(error * rate, rate) < self._newton_passes(
            error
        )

    def _newton_passes(self, error: float, rate: float = 1.0) -> float:
        """Return the least cost of finishing, in passes for the information."""
        if 2 * error <= self._tolerance:
            return 1.0
        if not error < 2:
            return math.inf
        cost = 1 + self._newton_passes(_LEFT_BY_NEWTON * error**2)
        if rate < _SLOWEST_GLIDE:
            cost = min(cost, self._score_cost + self._newton_passes(error * rate, rate))
        return cost

    def _glide(self, point: Point, score: Floats, curvature: Curvature, rate: float) -> Point:
        """Step on scores alone while they fall fast, and return where to take the information.

        `rate` guesses the share of the error that a step leaves.
        """
        # Away from the canonical link, another information would do no better than this one.
        patience, slowest = (0, _SLOWEST_GLIDE) if self._family.is_canonical else (3, 0.7)
        secants, best = Secants(), point
        length = least = math.sqrt(abs(curvature.step(score) @ score))
        limit, longest = length / slowest**patience, 2.0
        while self._n_iter + 1 < self._problem.max_iter:
            step = secants.solve(curvature.step, score)
            size, target = curvature.size(step), moved(point, step)
            if not size < longest:  # scores fall as fast when estimates run away
                break
            longest = min(longest, size / slowest**patience) * (slowest + 1) / 2
            if not self._scores_pay(size * rate, rate):
                return target
            point, last_score, last_length = target, score, length
            score, self._n_iter = self._pass(point, SCORE).score, self._n_iter + 1
            secants.add(step, last_score - score)
            length = math.sqrt(abs(curvature.step(score) @ score))
            if length < least:
                best, least = point, length
            limit *= slowest
            if not length < limit:
                break
            rate = length / last_length
        return best

    def _descend(self, here: Place, step: Floats) -> Place | None:
        """Take as much of the step as lowers the deviance."""
        point, scoring, curvature = here
        size = curvature.size(step)
        if self._family.is_logarithmic and size > self._radius:
            step = curvature.damped(scoring.products, scoring.score, self._held, self._radius)
            self._radius, self._growth = self._radius * self._growth, self._growth * 2
        ceiling = math.inf if size < _SMALL_STEP else scoring.deviance + self._rounding(scoring)
        for cut in range(_MOST_CUTS):
            if there := self._try(moved(point, step), ceiling):
                return there
            step = step / (2 if cut < 3 else 4)
            self._radius, self._growth = max(curvature.size(step), 1.0), 2.0
            if curvature.size(step) < self._tolerance:
                break
        return None

    def _extend(self, here: Place, there: Place) -> Place:
        """Go on along a step while the deviance falls almost as steeply as it began."""
        step = there.point.coef - here.point.coef
        while (
            there.point.change is here.point.change
            and self._n_iter < self._problem.max_iter
            and step @ there.scoring.score > _STILL_STEEP * (step @ here.scoring.score) > 0
        ):
            step = 3 * step
            ceiling = there.scoring.deviance + self._rounding(there.scoring)
            if (further := self._try(moved(here.point, step), ceiling)) is None:
                break
            there = further
        return there

    def _separating(self, here: Place, step: Floats, fall: float) -> Mask | None:
        """Test a step that does not shrink, once it hardly lowers the deviance."""
        problem, (point, scoring, _) = self._problem, here
        if fall > 1e-7 * self._row_weight(scoring) or self._first is None:
            return None
        candidates = express(np.array([step, point.coef * ~self._held]), point.change)
        return separating_columns(problem, self._shift, self._first[1], list(candidates))

    def _is_near_boundary(self, point: Point, ending: Ending) -> bool:
        nudge = (
            np.eye(1, len(point.coef))[0] * _NEAR_BOUNDARY[ending is Ending.UNFINISHED] * self._unit
        )
        return not all(is_finite(self._pass(moved(point, s * nudge), SCORE).score) for s in (1, -1))

    def _along_boundary(self, first: Point, stop: _Stop) -> _Stop:
        """Find the constrained optimum, starting a little way back toward the first point."""
        assert self._first is not None
        problem, shift, reach = self._problem, self._shift, self._first[1]
        early, late = (express(p.coef[None], p.change)[0] for p in (first, stop.place.point))
        start, n_left = late + (early - late) / 10, problem.max_iter - self._n_iter - 1
        found = constrained_optimum(problem, shift, start, self._held, reach, n_left)
        self._n_iter += found.n_iter
        ceiling = math.inf if found.is_optimal else stop.place.scoring.deviance
        there = self._try(Point(shift, no_change(len(shift)), found.coef), ceiling)
        if there is None or not found.is_optimal:
            return _Stop(there or stop.place, Ending.UNFINISHED, stop.step)
        if not found.touches:
            return self._climb(there, False)
        step, separating = found.last_step, None
        if problem.family.is_logarithmic and (abs(step) * reach).max() > _RUNAWAY_STEP:
            separating = separating_columns(problem, shift, reach, [step])
        ending = Ending.AT_BOUNDARY if separating is None else Ending.SEPARATED
        return _Stop(there, ending, 0 * step, separating)

    def _finish(
        self, here: Place, ending: Ending, step: Floats, unsettled: Mask | None = None
    ) -> Estimate:
        point, scoring, curvature = here
        assert self._first is not None
        moments, reach = self._first
        if unsettled is None:
            parts = abs(express(step[None], point.change)[0]) * reach
            unsettled = (parts > parts.max() / 10) & (ending is not Ending.CONVERGED)
        if ending is not Ending.CONVERGED:
            step = np.zeros_like(step)
        fall = float(step @ scoring.score)
        pearson = max(float(scoring.products[-1, -1]) - fall, 0.0)
        solution = solution_at(moved(point, step), curvature.factor, moments, pearson)
        if ending is not Ending.CONVERGED:  # weights that vanish or explode inflate variances too
            solution = replace(solution, inflated=())
        deviance, n_iter = max(scoring.deviance - fall, 0.0), max(self._n_iter, 1)
        return Estimate(solution, deviance, n_iter, ending, unsettled, point, scoring.products)
