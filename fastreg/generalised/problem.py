"""What the GLM solver is asked, and what it answers."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastreg.core.family import LinkedFamily, Outcomes
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.generalised.irls_passes import Point
from fastreg.kernels.glm.families import (
    KernelFamily,
)
from fastreg.kernels.ols.orthogonalise import Cholesky
from fastreg.kernels.ols.refine import shifted_dot
from fastreg.lazy import lazy
from fastreg.linalg.cholesky import factorise, reciprocal
from fastreg.linalg.least_squares import assemble
from fastreg.linalg.solution import Solution, express
from fastreg.passes.blas import matmul
from fastreg.passes.products import Change

MOST_ITERATIONS = 200


@dataclass(frozen=True)
class Problem:
    """Rows whose last column is the response itself, and the model to fit to them."""

    rows: Rows
    family: LinkedFamily
    outcomes: Outcomes
    intercept: bool
    ceiling: float = math.inf  # a deviance that the fit is known to match or beat
    max_iter: int = MOST_ITERATIONS

    @lazy
    def model(self) -> KernelFamily:
        return self.family.for_kernels(self.outcomes)

    @property
    def unit(self) -> float:
        """The size of a predictor, against which steps are judged."""
        return predictor_unit(self.family, self.outcomes, self.model)


def predictor_unit(family: LinkedFamily, outcomes: Outcomes, model: KernelFamily) -> float:
    if family.is_logarithmic:
        return 1.0
    typical = model.centre
    if family.is_signed:
        typical = math.hypot(outcomes.mean, math.sqrt(outcomes.deviance / outcomes.weight))
    return family.predictor(typical or 1.0)


class NoStartError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "No starting coefficients were found that keep every mean inside the family's range. "
            "Pass start=, or use the family's default link."
        )


class Ending(enum.Enum):
    CONVERGED = "converged"
    SEPARATED = "separated"
    AT_BOUNDARY = "at boundary"
    UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Estimate:
    """`solution` is for the working weights at `point`, a negligible step from the answer."""

    solution: Solution
    deviance: float
    n_iter: int
    ending: Ending
    unsettled: Mask  # by position: the columns that separate, or that were still moving
    point: Point
    products: Floats  # of the working columns at `point`


def is_finite(*values: Any) -> bool:
    return all(np.isfinite(value).all() for value in values)


def solution_at(point: Point, factor: Cholesky, moments: Moments, pearson: float) -> Solution:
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


FIRST_RADIUS = 10.0  # how far a coefficient may first move a predictor that has no units


class Curvature(NamedTuple):
    """An information matrix in factors, by position. Columns that are held get no step."""

    factor: Cholesky
    reach: Floats  # how far a unit of each coefficient moves a predictor, in the predictor's units

    @classmethod
    def ridged(cls, products: Floats, ridge: Floats, held: Mask, reach: Floats) -> Curvature:
        return cls(factorise(products + np.diag(ridge), np.zeros(len(ridge)), held), reach)

    def step(self, score: Floats) -> Floats:
        lower, basis, _ = self.factor
        inverse_lengths = reciprocal(lower.diagonal())
        inverse_lengths[-1] = 0.0
        return matmul(matmul(basis, score) * inverse_lengths * inverse_lengths, basis)

    def size(self, step: Floats) -> float:
        """Return the most that any one coefficient's step moves any row's predictor.

        Unlike a change in deviance, this ignores units, and sees three rows among millions.
        """
        return float((abs(step) * self.reach).max())

    def damped(self, products: Floats, score: Floats, held: Mask, radius: float) -> Floats:
        """Return a step of about this size, which slows only the columns that would go further.

        A small group can ask for a huge step, which the rest of the rows would hide.
        """
        ridge = abs(score) * self.reach / radius
        return Curvature.ridged(products, ridge, held, self.reach).step(score)
