"""Coefficients in a working basis: moving them, changing the basis, and reporting them."""

from __future__ import annotations

import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats
from fastreg.kernels.factor import Factor
from fastreg.kernels.refine import shifted_dot
from fastreg.passes.blas import matmul
from fastreg.passes.glm import Point
from fastreg.passes.products import Change
from fastreg.solvers.least_squares import assemble
from fastreg.solvers.solution import Solution, express


def solution_at(point: Point, factor: Factor, moments: Moments, pearson: float) -> Solution:
    """Describe the coefficients as a weighted least-squares fit, to the working response."""
    factor.lower[-1, :-1] = matmul(point.coef[:-1], np.tril(factor.lower[:-1, :-1]))
    factor.basis[-1, :-1] = -point.coef[:-1]
    basis = express(factor.basis, point.change)
    coef = 0.0 - basis[-1]
    coef[0] = sum(shifted_dot(coef[0], coef, -point.shift))
    return assemble(moments, factor, point.change, basis, coef[:-1], pearson)


def moved(point: Point, step: Floats) -> Point:
    return point._replace(coef=point.coef + step)


def rebased(point: Point, change: Change) -> Point:
    """Return the same predictor in the working columns of another change."""
    coef = express(point.coef[None], point.change)[0].copy()
    for position, direction in zip(change.positions[::-1], change.directions[::-1], strict=True):
        coef[:position] -= coef[position] * direction[:position]
    return Point(point.shift, change, coef)
