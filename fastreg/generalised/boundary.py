"""The best fit among those whose means all lie in the family's range: an interior-point method.

A count of zero, or a share of 0 or 1, costs little when its mean reaches the edge of the range, so
the optimum may lie there. IRLS then jams against the first such row. Here each of them has a slack
sᵢ, the distance from its η to the edge, and a multiplier λᵢ. Primal-dual Newton steps minimise
deviance − 2τ Σ hᵢ log sᵢ as the barrier τ fades (Nocedal and Wright 2006, chapter 19). The height
hᵢ is the row's weight times a typical row's log-likelihood.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastreg.core.family import ARRAYS
from fastreg.data.design import Columns
from fastreg.data.device import on_host
from fastreg.data.parts import Floats, Mask, Values, take
from fastreg.data.rows import Rows
from fastreg.generalised.irls_passes import AS_LEAST_SQUARES, Point, ScoreSums, score_rows
from fastreg.generalised.problem import Curvature, Problem
from fastreg.kernels.glm.families import DISTRIBUTIONS
from fastreg.kernels.glm.links import LINKS
from fastreg.kernels.glm.scoring import INFORMATION
from fastreg.linalg.least_squares import UnsettledRankError, no_change, settle_basis
from fastreg.linalg.solution import express
from fastreg.passes.products import Change
from fastreg.passes.rowwise import evaluate

_FIRST_BARRIER, _LAST_BARRIER = 1e-2, 1e-12  # relative to a typical row's log-likelihood
_FASTEST_FADE = 0.02
_MARGIN = 1e-12  # of a predictor, kept from the edge so that rounding cannot cross it
_FIRST_SLACK = 1e-2
_TOUCHING = 1e-5  # a row that only just rests on the edge ends at the root of the last barrier
_TOWARD_BARRIER, _TOWARD_POLE = 0.995, 0.8  # the most of its way that one step may go
_WIDEST_MULTIPLE = 1e6  # by which a multiplier may differ from τh/s
_LARGEST_GROWTH = 1e8
_MOST_CUTS = 30


class Constrained(NamedTuple):
    """Both vectors are by position, for the shifted columns."""

    coef: Floats
    last_step: Floats
    n_iter: int
    is_optimal: bool
    touches: bool  # some mean is at the edge of the range


def constrained_optimum(
    problem: Problem, shift: Floats, coef: Floats, held: Mask, reach: Floats, max_iter: int
) -> Constrained:
    """Go from valid coefficients of the shifted columns, whose largest sizes are `reach`."""
    if problem.rows.stream is not None:
        problem.rows.stream.refuse("A fit that reaches the edge of its family's range")
    with np.errstate(all="ignore"):
        return _Barriers(problem, shift, coef, held, reach).run(max_iter)


def _longest(slack: Floats, change: Floats) -> float:
    """Return the multiple of `change` that first uses up some positive slack."""
    fastest = -float((change / slack).min(initial=0.0))
    return 1 / fastest if fastest > 0 else np.inf


class _Barriers:
    """Vectors are of the rows with weight; slacks and multipliers, of those with a barrier."""

    def __init__(
        self, problem: Problem, shift: Floats, coef: Floats, held: Mask, reach: Floats
    ) -> None:
        rows, (low, high) = problem.rows, problem.family.valid_predictors
        assert rows.response is not None
        self._problem, self._held, self._coef = problem, held, coef
        self._derivatives = problem.family.edges[problem.family.link_code]
        self._origin = Point(shift, no_change(len(coef)), np.zeros(len(coef)))
        used = on_host(rows.used())
        self._used = slice(None) if used.all() else used
        self._y = y = self._vector(rows.response)
        self._weights = np.ones_like(y) if rows.weights is None else self._vector(rows.weights)
        self._eta = self._predictor(coef)
        if rows.offset is not None:
            self._eta += self._vector(rows.offset)

        is_signed, unit = problem.family.is_signed, problem.unit
        has_pole = LINKS[problem.family.link_code].has_pole  # whose infinite mean any row may have
        is_low = ((y <= 0) | is_signed | has_pole) & np.isfinite(low)
        self._barred = np.flatnonzero(is_low | ((y >= 1) & np.isfinite(high)))
        self._inward = np.where(is_low[self._barred], 1.0, -1.0)
        edges = np.where(self._inward > 0, low, high)
        slack = np.maximum(self._inward * (self._eta[self._barred] - edges), 1e-20 * unit)
        margin = _MARGIN * max(unit, float(abs(coef) @ reach) / 100)
        # The slack is kept apart from the predictor, whose rounding would swamp it.
        self._slack = np.maximum(slack - margin, slack / 2)
        power = 2 - problem.family.variance_power
        self._typical = unit**4 if is_signed else problem.model.centre**power
        self._heights = self._typical * self._weights[self._barred]
        self._multipliers = _FIRST_BARRIER * self._heights / np.maximum(slack, _FIRST_SLACK * unit)

    def _vector(self, values: Values) -> Floats:
        return np.asarray(on_host(take(values, 0, self._problem.rows.n_rows))[self._used], float)

    def _predictor(self, coef: Floats) -> Floats:
        return self._vector(evaluate(self._problem.rows, self._origin.shift, coef[None])[0])

    def run(self, max_iter: int) -> Constrained:
        barrier, step, n_iter, is_optimal = _FIRST_BARRIER, 0 * self._coef, 0, False
        settled = _LAST_BARRIER * self._typical * float(self._weights.mean()) / 100
        while n_iter < max_iter and not is_optimal:
            try:
                step, fall = self._newton(barrier)
            except UnsettledRankError:
                break
            n_iter += 1
            if not (length := self._advance(step, barrier)):
                break
            is_optimal = barrier == _LAST_BARRIER and fall < settled * max(len(self._y) / 100, 1)
            gap = (
                (self._multipliers * self._slack).sum() / self._heights.sum()
                if len(self._slack)
                else 0.0
            )
            barrier = max(min(barrier, gap * max(1 - length, _FASTEST_FADE)), _LAST_BARRIER)
        touches = bool((self._slack < _TOUCHING * self._problem.unit).any())
        return Constrained(self._coef, step, n_iter, is_optimal, touches)

    def _newton(self, barrier: float) -> tuple[Floats, float]:
        """Return the step, by weighted least squares, and the fall in deviance that it promises.

        A row's weight is its observed information plus λ/s, and its score gains τh/s inwards.
        """
        rows, barred = self._problem.rows, self._barred
        score, curvature = (self._weights * each for each in self._derivatives(self._y, self._eta))
        score[barred] += self._inward * barrier * self._heights / self._slack
        curvature[barred] += self._multipliers / self._slack
        response, weights = np.zeros((2, rows.n_rows))
        response[self._used], weights[self._used] = (
            np.where(curvature > 0, score / curvature, 0.0),
            curvature,
        )
        columns = Columns(rows.n_rows, rows.parts, response, None, rows.keep)
        working, seen = Rows(columns, len(self._coef) - 1, weights, rows.threads), list[ScoreSums]()

        def products_in(change: Change) -> Floats:
            point = self._origin._replace(change=change)
            seen.append(score_rows(working, AS_LEAST_SQUARES, point, INFORMATION))
            return seen[-1].products

        change, no_noise = self._origin.change, np.zeros(len(self._coef))
        factor, change = settle_basis(products_in, change, no_noise, self._held, _LARGEST_GROWTH)
        self._origin = self._origin._replace(change=change)
        step = Curvature(factor, seen[-1].reach).step(seen[-1].score)
        return express(step[None], change)[0], float(step @ seen[-1].score)

    def _merit(self, eta: Floats, slack: Floats, barrier: float) -> float:
        distribution, link, _, parameter = self._problem.model
        mean, rest, _ = LINKS[link].inverse(ARRAYS, eta)
        deviance = DISTRIBUTIONS[distribution].deviance(ARRAYS, self._y, mean, rest, parameter)
        relief = 2 * barrier * (self._heights * np.log(slack)).sum()
        return float((self._weights * deviance).sum() - relief)

    def _advance(self, step: Floats, barrier: float) -> float:
        """Take as much of the step as stays valid and helps, and return the share taken."""
        eta, slack, multipliers = self._eta, self._slack, self._multipliers
        low, high = self._problem.family.valid_predictors
        move = self._predictor(step)
        inward, free = self._inward * move[self._barred], move.copy()
        free[self._barred] = np.where(inward > 0, move[self._barred], 0.0)
        to_pole = min(_longest(eta - low, free), _longest(high - eta, -free))
        length = min(1.0, _TOWARD_BARRIER * _longest(slack, inward), _TOWARD_POLE * to_pole)
        ceiling = self._merit(eta, slack, barrier)
        ceiling += 1e-13 * (abs(ceiling) + self._typical * self._problem.outcomes.weight)
        for _ in range(_MOST_CUTS):
            if self._merit(eta + length * move, slack + length * inward, barrier) <= ceiling:
                break
            length /= 2
        else:
            return 0.0
        self._coef = self._coef + length * step
        self._eta, self._slack = eta + length * move, slack + length * inward
        change = (barrier * self._heights - multipliers * inward) / slack - multipliers
        multipliers = (
            multipliers + min(1.0, _TOWARD_BARRIER * _longest(multipliers, change)) * change
        )
        centred = barrier * self._heights / self._slack
        self._multipliers = np.clip(
            multipliers, centred / _WIDEST_MULTIPLE, centred * _WIDEST_MULTIPLE
        )
        return length
