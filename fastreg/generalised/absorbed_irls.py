"""IRLS with absorbed factors: each step is least squares on demeaned columns (Gaure 2013).

The predictor is η = (X − shift)β + Σ α[level] + offset. A pass finds the working weights and
residuals, the demeaner improves on its last table under those weights, and the remainders give the
step in β and so in α. Demeaning is loose while the steps are large, as in inexact Newton methods.
In a level of few rows the expected information is far from the observed, so under a link that is
not canonical the later steps use the observed.
"""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fastreg.absorbed.demeaning import (
    TOLERANCE,
    Demeaner,
    less_effects,
    level_sums,
    warn_of_unsolved,
)
from fastreg.core.within import Absorbed, AbsorbedFactors, with_effects
from fastreg.data.design import Columns
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.rows import Rows
from fastreg.generalised.irls_passes import Point, ScoreSums, add_scorings, score_rows
from fastreg.generalised.outcome import without_predictors
from fastreg.generalised.problem import FIRST_RADIUS, Ending, NoStartError, Problem, is_finite
from fastreg.kernels.glm.families import KernelFamily
from fastreg.kernels.glm.glm_single_call import LAST_STEP
from fastreg.kernels.glm.links import LOG
from fastreg.kernels.glm.scoring import INFORMATION, START
from fastreg.kernels.ols.orthogonalise import ALIAS_TOLERANCE
from fastreg.linalg.cholesky import reciprocal
from fastreg.linalg.least_squares import no_change, orthogonal_columns, solve
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import matmul
from fastreg.passes.driver import over_chunks
from fastreg.passes.products import first_shift, moments_about
from fastreg.passes.rowwise import evaluate
from fastreg.passes.screen import NotFiniteError

_MANY_ROWS, _LAST_STEP_ON_MANY_ROWS = 100_000, 1e-6
_LOOSEST = 1e-4
_LONGEST_OWN_STEP = 2.0  # of one level, which the deviance of all the others could hide
_MOST_CUTS = 25
_FISHER_STEPS, _GAP, _LEAST_OBSERVED = 4, 1e-7, 0.02
_RUNAWAY_STEP = 0.005
_VANISHED = "Some means ran to zero, so the fit cannot converge. Try another family or link."
_NEGLIGIBLE = 1e-4  # of a runaway step's largest move


class Parameters(NamedTuple):
    coef: Floats  # by position
    effects: Floats  # by row of a table


class WithinFit(NamedTuple):
    coef: Floats  # of the demeaned columns, by position in [1, predictors]
    absorbed: Absorbed  # whose last column completes the linear predictor
    deviance: float
    n_iter: int
    ending: Ending
    unsettled: Mask  # by position; the constant's stands for the effects
    first: Solution  # of the first step, which settled the rank


def _working_rows(
    model: KernelFamily,
    shift: Floats,
    n_solved: int,
    at: Parameters,
    wanted: int,
    gap: float,
    room: Any,
    rows: Rows,
) -> Rows:
    """Return the rows of one step's least squares, with that pass's `sums`.

    With a `gap`, the weights are the observed information, by a difference over that distance.
    """
    assert rows.codes is not None
    out = np.zeros((2, rows.n_rows)) if room is None else room
    columns = Columns(rows.n_rows, rows.parts, out[1], None, rows.keep, rows.codes)
    working: Any = Rows(columns, len(shift) - 1, out[0], rows.threads)
    if room is not None or rows.batch is not None:  # else a stream asks only for the layout
        moved, point = copy.copy(rows), Point(shift, no_change(len(shift)), at.coef)
        moved.offset = with_effects(rows.offset, rows.codes[:n_solved], at.effects, 0.0)
        working.sums = score_rows(moved, model, point, wanted, out=out)
        rows.checksum = moved.checksum
        if gap:
            lower = point._replace(coef=at.coef - gap * (np.arange(len(shift)) == 0))
            score_rows(moved, model, lower, wanted, out=(beside := np.zeros_like(out)))
            _observed(out, beside, gap)
    return working


def _observed(working: Floats, beside: Floats, gap: float) -> None:
    """Turn weights and residuals into Newton's, given those at a predictor lower by `gap`."""
    scores = working[0] * working[1]
    slopes = (beside[0] * beside[1] - scores) / gap
    working[0] = np.fmax(slopes, _LEAST_OBSERVED * working[0])
    working[1] = scores * reciprocal(working[0])


def _scale(sums: ScoreSums) -> float:
    """Return the residuals' sum of squares, which one tiny mean must not inflate."""
    return min(float(sums.products[-1, -1]), abs(sums.deviance))


class _Step(NamedTuple):
    change: Parameters
    size: float  # at least the most that it moves any row's predictor
    fall: float  # in the deviance, to second order


class _Search:
    def __init__(self, problem: Problem, factors: AbsorbedFactors, held: Mask) -> None:
        rows = problem.rows
        self._problem, self._family, self._factors = problem, problem.family, factors
        self._held = np.append(held, False)
        self._held[0] = True
        self._shift = first_shift(rows)
        self._shift[-1] = 0.0
        self._demeaner = Demeaner(rows, factors, reweighs=True)
        self._room = np.empty((2, rows.n_rows)) if rows.stream is None else None
        self._table: Floats | None = None
        self._is_solved, self._is_newton = True, False

    def _visit(self, at: Parameters, wanted: int, ceiling: float) -> tuple[Rows, ScoreSums] | None:
        """Return the working rows, unless a mean is invalid or the deviance is too high."""
        known = self._problem.model, self._shift, self._factors.n_solved
        gap = _GAP * self._problem.unit * self._is_newton
        make = partial(_working_rows, *known, at, wanted, gap, self._room)
        working = self._problem.rows.derived(make)
        sums = over_chunks(working, attrgetter("sums"), add_scorings, finds_gaps=True)
        is_valid = is_finite(sums.products, sums.deviance) and sums.deviance <= ceiling
        return (working, sums) if is_valid else None

    def _step(self, working: Rows, sums: ScoreSums, tolerance: float, *, is_start: bool) -> _Step:
        size, factors, first = len(self._shift), self._factors, self._factors.levels(0)
        if self._table is not None:
            self._table[:, size - 1] = 0.0
        largest = math.inf if is_start else _scale(sums)
        found = self._demeaner(working, self._shift, self._table, tolerance, largest)
        table, self.weights, self._is_solved = found.table, found.sums[:, 0], found.is_solved
        absorbed = Absorbed(factors, self._shift, table, self.weights, found.sum_sq)
        within = working.derived(partial(less_effects, absorbed))
        moments = moments_about(within, np.zeros(size))
        if self._table is None:
            offsets = ALIAS_TOLERANCE * abs(self._shift) * math.sqrt(moments.total_weight)
            moments = replace(moments, error=np.append((found.error[:size] + offsets)[:-1], 0.0))
        factored = orthogonal_columns(within, moments, False, "normal", self._held)
        solution = solve(within, moments, False, "normal", factored)
        if self._table is None:
            self.first, self._held[:-1] = solution, ~solution.kept
        self._table, coef = table, np.append(solution.coef, 0.0)
        of_residual = table[:, size - 1].copy()
        fall = float(matmul(found.sums[:, size - 1], of_residual) + (solution.effects**2).sum())
        effects = of_residual - matmul(table[:, : size - 1], solution.coef)
        if self._family.is_logarithmic and not is_start:
            own = found.sums[first, size - 1] * reciprocal(self.weights[first])
            effects[first] += self._tempered(own) - own
        moves = [abs(effects[factors.levels(f)]).max() for f in range(factors.n_solved)]
        reach = sum(moves) + float(matmul(abs(coef), sums.reach))
        return _Step(Parameters(coef, effects), reach / self._problem.unit, fall)

    def _tempered(self, steps: Floats) -> Floats:
        """Correct the steps that the first factor's levels would take if nothing else moved.

        Under a log link a step is a relative error in the mean, whose logarithm is the true way.
        """
        if self._family.link_code == LOG and not (self._family.is_signed or self._is_newton):
            return np.log1p(np.maximum(steps, 1e-8 - 1))
        return steps.clip(-_LONGEST_OWN_STEP, _LONGEST_OWN_STEP)

    def _descend(
        self, at: Parameters, step: _Step, share: float, ceiling: float
    ) -> tuple[Parameters, tuple[Rows, ScoreSums]] | None:
        """Take as much of the step as keeps the deviance below the ceiling."""
        for _ in range(_MOST_CUTS):
            there = Parameters(
                *(own + share * part for own, part in zip(at, step.change, strict=True))
            )
            if is_finite(*there) and (visit := self._visit(there, INFORMATION, ceiling)):
                return there, visit
            share /= 2
        return None

    def _begin(self, fixed: Floats, is_warm: bool) -> tuple[Parameters, tuple[Rows, ScoreSums]]:
        """Take a first step from means that suit each row's own response."""
        problem, effects = self._problem, np.zeros(self._factors.starts[-1])
        effects[self._factors.levels(0)] = matmul(fixed, self._shift)
        if is_warm and (visit := self._visit(Parameters(fixed, effects), INFORMATION, math.inf)):
            return Parameters(fixed, effects), visit
        effects[self._factors.levels(0)] = problem.family.predictor(problem.model.centre)
        null = Parameters(fixed * self._held, effects)
        if (visit := self._visit(null, START, math.inf)) is None:
            raise NotFiniteError
        step = self._step(*visit, TOLERANCE, is_start=True)
        if (found := self._descend(null, step, 1.0, math.inf)) is None:
            raise NoStartError
        return found

    def run(self, start: Floats | None) -> WithinFit:
        problem, family, nobs = self._problem, self._family, self._problem.outcomes.nobs
        fixed = np.zeros(len(self._shift)) if start is None else np.append(start, 0.0)
        at, (working, sums) = self._begin(fixed, start is not None)
        is_rough = nobs >= _MANY_ROWS and family.is_canonical and family.fixed_dispersion
        last_step = _LAST_STEP_ON_MANY_ROWS if is_rough else LAST_STEP
        tolerance, radius, ending = _LOOSEST, FIRST_RADIUS, Ending.UNFINISHED
        has_arrived = False
        for n_iter in range(2, max(problem.max_iter, 2) + 1):
            tolerance = TOLERANCE if self._table is None else tolerance
            try:
                step = self._step(working, sums, tolerance, is_start=False)
            except NotFiniteError:  # the rows themselves are finite, as the start showed
                raise ValueError(_VANISHED) from None
            pearson, unit_sq = _scale(sums), sums.products[0, 0] * problem.unit**2
            is_small = step.size <= last_step or (
                step.size < 1e-3 and step.fall <= 1e-26 * (pearson + unit_sq)
            )
            is_there = is_small and tolerance <= 100 * TOLERANCE
            if has_arrived or (is_there and not self._is_newton):
                at = Parameters(*map(np.add, at, step.change)) if is_there else at
                ending = Ending.CONVERGED
                break
            if self._separates(step, sums):
                ending = Ending.SEPARATED
                break
            # The errors need Fisher's weights, so the last iteration has them again.
            has_arrived, share = is_there, 1.0
            is_slow = _FISHER_STEPS < n_iter < problem.max_iter - 1 and not family.is_canonical
            self._is_newton = is_slow and not has_arrived
            if family.is_logarithmic and step.size > radius:
                share, radius = radius / step.size, 4 * radius
            ceiling = sums.deviance * (1 + 1e-12) + 1e-14 * unit_sq
            found = self._descend(at, step, share, math.inf if step.size < 1e-4 else ceiling)
            if n_iter >= problem.max_iter or found is None:
                break
            at, (working, sums) = found
            # Newton's next step will be about the square of this, relative to the residuals.
            tolerance = min(max(0.03 * step.fall / (pearson or 1.0), TOLERANCE), _LOOSEST)
        if ending is not Ending.CONVERGED and not family.is_canonical:
            self._is_newton = False
            if visit := self._visit(at, INFORMATION, math.inf):
                self._step(*visit, TOLERANCE, is_start=False)
        if not self._is_solved:
            warn_of_unsolved()
        parts = abs(step.change.coef) * sums.reach / problem.unit
        moving = (parts > _NEGLIGIBLE * step.size) & (ending is not Ending.CONVERGED)
        moving[0] = ending is not Ending.CONVERGED and not moving.any()
        n_iter = min(n_iter, problem.max_iter)
        return WithinFit(
            at.coef[:-1], self._absorbed(at), sums.deviance, n_iter, ending, moving, self.first
        )

    def _separates(self, step: _Step, sums: ScoreSums) -> bool:
        """Say whether a step that no longer lowers the deviance harms no row, and helps some."""
        problem, family = self._problem, self._family
        typical = sums.prior_weight if not family.deviance_has_units else sums.deviance
        is_spent = step.fall < 1e-7 * typical / problem.outcomes.nobs
        if not (family.is_logarithmic and step.size > _RUNAWAY_STEP and is_spent):
            return False
        highest = 1.0 if family.is_classifier and family.link_code != LOG else np.inf
        shift, n_solved, (coef, effects) = self._shift, self._factors.n_solved, step.change

        def extremes(rows: Rows) -> Floats:
            assert rows.codes is not None and rows.response is not None  # noqa: PT018
            moves = with_effects(
                evaluate(rows, shift, coef[None])[0], rows.codes[:n_solved], effects, 0.0
            )
            move, y = (take(own, 0, rows.n_rows)[rows.used()] for own in (moves, rows.response))
            harm = np.where(y >= highest, -move, np.where(y <= 0, move, abs(move)))
            return np.array([harm.max(initial=0.0), -harm.min(initial=0.0)])

        harm, gain = over_chunks(problem.rows, extremes, lambda a, b: np.maximum(a, b))
        return bool(gain > _RUNAWAY_STEP and harm <= _NEGLIGIBLE * gain)

    def _absorbed(self, at: Parameters) -> Absorbed:
        rows, size, table = self._problem.rows, len(self._shift), self._table
        assert table is not None
        table[:, size - 1] = at.effects + matmul(table[:, : size - 1], at.coef[:-1])
        sizes = level_sums(rows.derived(without_predictors), self._factors, np.zeros(2))[0][:, 0]
        return self._demeaner.finished(self._shift, table, sizes, self.weights, np.zeros(size))


def maximise_within(
    problem: Problem,
    factors: AbsorbedFactors,
    start: Floats | None = None,
    held: Mask | None = None,
) -> WithinFit:
    """Like `maximise_likelihood`, for rows with codes. With a `start`, effects start at zero."""
    held = np.zeros(len(problem.rows.slots) - 1, bool) if held is None else held
    with np.errstate(over="ignore", invalid="ignore"):
        return _Search(problem, factors, held).run(start)
