"""Penalised likelihood along a path, by the proximal Newton method.

Each step minimises the penalty plus a quadratic model of the loss. The model's slope is always
exact, so its optimality conditions certify the answer; its curvature is kept for as long as the
steps shrink fast. Coefficients are those of standardised columns, with the intercept first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from fastreg.data.parts import Floats
from fastreg.kernels.penalty import Penalty
from fastreg.kernels.support import aligned_lines
from fastreg.solvers.paths.working import GramSolver

DEFAULT_TOL = 1e-5
_MOST_ROUNDS = 200
_SLOW = 0.2  # the share of a step that the next may be before the curvature is taken again
_LEAST_CURVATURE = 1e-12


class Quadratic(Protocol):
    def trace(
        self, coef: Floats, slope: Floats, penalty: Penalty, lambdas: Floats
    ) -> tuple[Floats, Floats]:
        """Return the minimum and its miss at each λ, for the model that has `slope` at `coef`."""


class Loss(Protocol):
    """Half the mean deviance, in units in which its curvature starts near 1."""

    unit: float  # by which λ must be divided to match
    at_once: int  # coefficient vectors that `measure` takes at little more than the cost of one

    def measure(self, coefs: Floats) -> tuple[Floats, Floats]:
        """Return each line's slope, in the form that the quadratic takes, and its loss."""

    def quadratic(self, coef: Floats) -> Quadratic: ...


class GramQuadratic:
    """A model made of the cross-products of [1, columns]. Its slopes are scores."""

    def __init__(self, products: Floats, intercept: bool) -> None:
        width = len(products) - 1
        self._lead = 1 / products[0, 0] if intercept else 0.0
        self._means = products[0, 1:] * self._lead
        gram = aligned_lines(width, width)
        np.subtract(products[1:, 1:], np.outer(self._means, products[0, 1:]), out=gram[:, :width])
        diagonal = np.maximum(gram.diagonal(), _LEAST_CURVATURE) * (products.diagonal()[1:] > 0)
        gram[np.diag_indices(width)] = diagonal
        self._solver = GramSolver(gram, np.zeros(width))

    def trace(
        self, coef: Floats, slope: Floats, penalty: Penalty, lambdas: Floats
    ) -> tuple[Floats, Floats]:
        solver, coefs = self._solver, np.empty((len(lambdas), len(coef)))
        solver.coef[:], solver.score[:] = coef[1:], slope[1:] - self._means * slope[0]
        coefs[:, 1:], misses = solver.solve(penalty, lambdas)
        coefs[:, 0] = coef[0] + slope[0] * self._lead - (coefs[:, 1:] - coef[1:]) @ self._means
        return coefs, misses


class Solutions(NamedTuple):
    """A line for each λ."""

    coefs: Floats
    slopes: Floats
    losses: Floats
    misses: Floats


def _cost(penalty: Penalty, coefs: Floats) -> Floats:
    slopes = coefs[:, 1:]
    sizes = abs(slopes) if penalty.power == 1 else abs(slopes) ** penalty.power / penalty.power
    return sizes @ penalty.sharp + (slopes * slopes) @ penalty.smooth / 2


class Follower:
    """Follows a path from `coef`, and stays at its last solution."""

    def __init__(self, loss: Loss, coef: Floats) -> None:
        self._loss, self._quadratic = loss, loss.quadratic(coef)
        self._last = Solutions(coef[None], *loss.measure(coef[None]), np.zeros(1))
        self._is_stale = False

    def follow(
        self, penalty: Penalty, lambdas: Floats, advance: Callable[[float], None] | None = None
    ) -> Solutions:
        """Solve at each λ. `advance` is told what share of them each stretch settles."""
        parts, count = [], self._loss.at_once
        with np.errstate(over="ignore", invalid="ignore"):
            for first in range(0, len(lambdas), count):
                parts.append(self._solve(penalty, lambdas[first : first + count] / self._loss.unit))
                self._last = Solutions(*(lines[-1:] for lines in parts[-1]))
                if advance is not None:
                    advance(len(parts[-1].misses) / len(lambdas))
        return Solutions(*map(np.concatenate, zip(*parts, strict=True)))

    def _solve(self, penalty: Penalty, lambdas: Floats) -> Solutions:
        """Iterate at several λ together, each from the model's guess."""
        best = Solutions(*(lines.repeat(len(lambdas), 0) for lines in self._last))
        objectives = best.losses + lambdas * _cost(penalty, best.coefs[:1])
        trials, _ = self._quadratic.trace(best.coefs[0], best.slopes[0], penalty, lambdas)
        stiffness, moves = np.ones(len(lambdas)), np.full(len(lambdas), np.inf)
        allowed = np.minimum(lambdas * penalty.slack.min(initial=np.inf), penalty.most_slack)
        unsolved = np.arange(len(lambdas))
        for n_rounds in range(_MOST_ROUNDS):
            slopes, losses = self._loss.measure(trials[unsolved])
            found = losses + lambdas[unsolved] * _cost(penalty, trials[unsolved])
            is_better = found <= objectives[unsolved] * (1 + 1e-12) + 1e-14
            better, worse = unsolved[is_better], unsolved[~is_better]
            best.coefs[better], best.slopes[better] = trials[better], slopes[is_better]
            best.losses[better], objectives[better] = losses[is_better], found[is_better]
            stiffness[better] = np.maximum(stiffness[better] / 2, 1.0)
            stiffness[worse] *= 2
            if renews := self._is_stale or len(worse) > 0:
                middle = worse[0] if len(worse) else unsolved[len(unsolved) // 2]
                self._quadratic = self._loss.quadratic(best.coefs[middle])
            for k in unsolved:
                scaled = best.slopes[k] / stiffness[k], penalty, lambdas[k : k + 1] / stiffness[k]
                (trials[k],), (best.misses[k],) = self._quadratic.trace(best.coefs[k], *scaled)
            steps = abs(trials[unsolved] - best.coefs[unsolved])
            sizes, before = steps.max(axis=1), moves[unsolved]
            is_solved = ~steps[:, 1:].any(axis=1) & (sizes <= allowed[unsolved] + 1e-14)
            is_solved |= (sizes >= before) & (sizes < 1e-10)  # only rounding is left
            moves[unsolved], unsolved = sizes, unsolved[~is_solved]
            if not len(unsolved):
                self._is_stale = n_rounds >= 3
                return best
            self._is_stale = not renews and bool((sizes > _SLOW * before)[~is_solved].any())
        best.misses[unsolved] = np.fmax(moves / (allowed + 1e-14), 2.0)[unsolved]
        return best
