"""From a score to a step: Newton's, a damped one, or one that learns from earlier steps."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.factor import Factor
from fastreg.passes.blas import matmul
from fastreg.solvers.factor import factorise, reciprocal

FIRST_RADIUS = 10.0  # how far a coefficient may first move a predictor that has no units
_MOST_SECANTS = 12


class Curvature(NamedTuple):
    """An information matrix in factors, by position. Columns that are held get no step."""

    factor: Factor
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


class Secants:
    """Corrects a matrix that is not quite the curvature by how the score has changed (L-BFGS)."""

    def __init__(self) -> None:
        self._pairs: deque[tuple[Floats, Floats, float]] = deque(maxlen=_MOST_SECANTS)

    def add(self, step: Floats, fall_in_score: Floats) -> None:
        if (product := float(step @ fall_in_score)) > 0:
            self._pairs.append((step, fall_in_score, product))

    def step(self, curvature: Curvature, score: Floats) -> Floats:
        shares = []
        for step, fall, product in reversed(self._pairs):
            shares.append(step @ score / product)
            score = score - shares[-1] * fall
        result = curvature.step(score)
        for step, fall, product in self._pairs:
            result += (shares.pop() - fall @ result / product) * step
        return result
