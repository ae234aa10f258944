"""A fit to a sample of the rows, from which the fit to all of them starts.

It only saves time. Whatever it returns is checked against all rows, so it may give up freely.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.families import GAUSSIAN, IDENTITY
from fastreg.kernels.scoring import INFORMATION, START
from fastreg.passes.chunks import on_first_chunk
from fastreg.passes.glm import Point, pass_time, score_rows
from fastreg.solvers.glm.problem import Problem, is_finite
from fastreg.solvers.glm.steps import FIRST_RADIUS, Curvature

_SAMPLES = 64, 8  # one row in so many, in turn
_SHORTEST_PASS = 2e5  # nanoseconds, below which Python takes longer than the rows
_MOST_STEPS = 8
_NOISIEST = 0.4  # error of a typical predictor, beyond which a sample says too little
_PRIOR_ROWS = 0.5  # pull each coefficient toward zero, lest a rare level separate the sample


class Rehearsal(NamedTuple):
    point: Point
    curvature: Curvature  # scaled to all rows
    error: float  # of a typical predictor


def rehearse(problem: Problem, cold: Point, wanted: int, held: Mask) -> Rehearsal | None:
    """Fit ever larger samples from `cold`, where the first pass adds up what is `wanted`."""
    rows, result = problem.rows, None
    if problem.model[:2] == (GAUSSIAN, IDENTITY):  # one step is exact from anywhere
        return None
    if rows.stream is not None:  # a sample of every chunk would cost a whole pass
        return on_first_chunk(
            rows, lambda chunk: _fit_sample(replace(problem, rows=chunk), cold, wanted, held, 1)
        )
    time = rows.n_rows * pass_time(rows, INFORMATION)
    for one_in in _SAMPLES:
        if time / one_in > _SHORTEST_PASS + len(held) ** 3 / 10:
            start = (cold, wanted) if result is None else (result.point, INFORMATION)
            result = _fit_sample(problem, *start, held, one_in)
    return result


@np.errstate(over="ignore", invalid="ignore")
def _fit_sample(
    problem: Problem, point: Point, wanted: int, held: Mask, one_in: int
) -> Rehearsal | None:
    unit, outcomes = problem.unit, problem.outcomes
    for _ in range(_MOST_STEPS):
        sample = score_rows(problem.rows, problem.model, point, wanted, one_in)
        if not (is_finite(sample.products) and sample.products[0, 0] > 0):
            return None
        scale = outcomes.weight / sample.prior_weight
        products, reach = sample.products * scale, sample.reach / unit
        row_weight, pearson = products[0, 0] / outcomes.nobs, products[-1, -1]
        ridge: Floats = _PRIOR_ROWS * scale * row_weight * sample.reach**2
        ridge[0] = 0.0
        score = sample.score * scale - ridge * point.coef
        curvature = Curvature.ridged(products, ridge, held, reach)
        step = curvature.step(score)
        if wanted != START:
            information = products[0, 0] * unit**2
            noise = math.sqrt(len(held) * scale * pearson / outcomes.nobs / information)
            if not noise < _NOISIEST:
                return None
            # A step's square is about what it leaves undone.
            if step @ score / information < noise / 2 and curvature.size(step) < 2:
                return Rehearsal(point._replace(coef=point.coef + step), curvature, noise)
            if curvature.size(step) > FIRST_RADIUS:
                step = curvature.damped(products, score, held, FIRST_RADIUS)
        point, wanted = point._replace(coef=point.coef + step), INFORMATION
    return None
