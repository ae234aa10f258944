"""Penalised likelihood along a path, by the proximal Newton method.

From b, a step minimises −sᵀd + dᵀHd / 2 + penalty(b + d) over d (Lee, Sun and Saunders 2014). The
score s = XᵀW(y − μ) is always exact, so the model's KKT conditions certify the answer. The Hessian
H is taken again only when the steps lost to the old one have cost as much. Coefficients are those
of standardised columns, after the intercept of each class, if there are several, which take turns.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from fastreg.data.parts import Floats
from fastreg.kernels.paths.active_cholesky import aligned_vectors
from fastreg.kernels.paths.coordinate import Penalty, onward_ratio
from fastreg.kernels.paths.path_single_call import LEAST_CURVATURE
from fastreg.linalg.anderson import Mixer
from fastreg.penalised.freedom import intercepts_inverse
from fastreg.penalised.penalty import HUGE, blocks_of, cost
from fastreg.penalised.warm_starts import GramSolver

_MOST_ROUNDS = 200
_USUAL_ROUNDS = 3  # that a fresh curvature needs
_FISHER_ROUNDS = 12  # after which the expected information is not to be trusted
_STIFF, _LEAST_STEP = 1e3, 1e-5
NO_START = (
    "With every slope at zero, some mean is outside the family's range, so the path has no start. "
    "Use the log or logit link, or an intercept and no offset."
)


class Quadratic(Protocol):
    def trace(
        self, coef: Floats, score: Floats, penalty: Penalty, lambdas: Floats
    ) -> tuple[Floats, Floats]:
        """Return the minimum and KKT violation at each λ, given the `score` at `coef`."""


class Loss(Protocol):
    """Half the mean deviance, in units in which its curvature starts near 1."""

    unit: float  # by which λ must be divided to match
    at_once: int  # coefficient vectors that `measure` takes at little more than the cost of one
    renewal: float  # the cost of `quadratic`, in rounds of measuring and solving
    is_iterative: bool  # whether its quadratics are solved only roughly, and at some cost

    def measure(self, coefs: Floats) -> tuple[Floats, Floats]:
        """Return each row's score, in the form that the quadratic takes, and its loss."""

    def quadratic(self, coef: Floats, observed: bool = False) -> Quadratic:
        """Unless the observed information is asked for, the expected may stand for it."""


class GramQuadratic:
    """A model made of the information matrix [1 X]ᵀW[1 X]."""

    def __init__(self, products: Floats, intercept: bool, count: int = 1) -> None:
        width, self._count, cross = len(products) - count, count, products[:count, count:]
        self._lead = intercepts_inverse(products[:count, :count]) * intercept
        self._means = self._lead @ cross
        gram = aligned_vectors(width, width)
        square = np.einsum("ki,kj->ij", self._means, cross, out=gram[:, :width])
        np.subtract(products[count:, count:], square, out=square)
        diagonal = np.maximum(gram.diagonal(), LEAST_CURVATURE) * (products.diagonal()[count:] > 0)
        gram[np.diag_indices(width)] = diagonal
        self._solver = GramSolver(gram, np.zeros(width))

    def trace(
        self, coef: Floats, score: Floats, penalty: Penalty, lambdas: Floats
    ) -> tuple[Floats, Floats]:
        solver, coefs = self._solver, np.empty((len(lambdas), len(coef)))
        count = self._count
        solver.coef[:], solver.score[:] = coef[count:], score[count:] - score[:count] @ self._means
        coefs[:, count:], violations = solver.solve(penalty, lambdas)
        moves = (coefs[:, count:] - coef[count:]) @ self._means.T
        coefs[:, :count] = coef[:count] + self._lead @ score[:count] - moves
        return coefs, violations


class Iterates(NamedTuple):
    """A row for each λ."""

    coefs: Floats
    scores: Floats
    losses: Floats
    violations: Floats


def _slopes(penalty: Penalty, coefs: Floats) -> Floats:
    return coefs[..., coefs.shape[-1] - len(penalty.l1) :]


def _cost(penalty: Penalty, coefs: Floats) -> Floats:
    return cost(penalty, _slopes(penalty, coefs))


def _signs(penalty: Penalty, coef: Floats) -> Floats:
    """Say on which smooth piece of the penalty each slope is."""
    slopes = _slopes(penalty, coef)
    signs = np.sign(slopes) if blocks_of(penalty) is None else slopes != 0
    return np.where((slopes > penalty.lower) & (slopes < penalty.upper), signs, slopes * 1e-100)


def _extrapolated(mixer: Mixer, penalty: Penalty, start: Floats, end: Floats) -> Floats:
    """Carry one λ's steps to their limit, while no sign changes."""
    signs = _signs(penalty, end)
    if not np.array_equal(_signs(penalty, start), signs):
        mixer.forget()
        return end
    mixed = mixer.improve(start, end)
    return mixed if np.array_equal(_signs(penalty, mixed), signs) else end


class Follower:
    """Follows a path from `coef`, and stays at its last solution."""

    def __init__(self, loss: Loss, coef: Floats, past: tuple[Floats, Floats] | None = None) -> None:
        """`past` has the two λ that were last solved for, and the solution at the first of them."""
        self._past = (np.full(2, HUGE), coef) if past is None else past
        self._last = Iterates(coef[None], *loss.measure(coef[None]), np.zeros(1))
        if not np.isfinite(self._last.losses[0]):
            raise ValueError(NO_START)
        self._loss, self._quadratic = loss, loss.quadratic(coef)
        self._wasted = 0.0

    def follow(
        self, penalty: Penalty, lambdas: Floats, advance: Callable[[float], None] | None = None
    ) -> Iterates:
        """Solve at each λ. `advance` is told what share of them each stretch settles."""
        parts, count = [], self._loss.at_once
        with np.errstate(over="ignore", invalid="ignore"):
            for first in range(0, len(lambdas), count):
                some = lambdas[first : first + count]
                guesses = self._guess(penalty, some)
                parts.append(self._solve(penalty, some / self._loss.unit, guesses))
                self._past = np.array([self._past[0][1], some[-1]]), self._last.coefs[0]
                self._last = Iterates(*(each[-1:] for each in parts[-1]))
                if advance is not None:
                    advance(len(parts[-1].violations) / len(lambdas))
        return Iterates(*map(np.concatenate, zip(*parts, strict=True)))

    def _guess(self, penalty: Penalty, lambdas: Floats) -> Floats:
        """Follow the model to each λ; or, where that is dear, carry the path straight on to one."""
        coef, score = self._last.coefs[0], self._last.scores[0]
        if not self._loss.is_iterative:
            return self._quadratic.trace(coef, score, penalty, lambdas / self._loss.unit)[0]
        known, before = self._past
        ratio = onward_ratio(Penalty(*penalty), np.append(known, lambdas), 2)
        slopes = _slopes(penalty, guess := coef + ratio * (coef - before))
        own = _slopes(penalty, coef)
        slopes *= own * (slopes if blocks_of(penalty) is None else own) > 0
        np.clip(slopes, penalty.lower, penalty.upper, out=slopes)
        return guess[None]

    def _solve(self, penalty: Penalty, lambdas: Floats, trials: Floats) -> Iterates:
        """Iterate at several λ together."""
        best = Iterates(*(each.repeat(len(lambdas), 0) for each in self._last))
        objectives = best.losses + lambdas * _cost(penalty, best.coefs[:1])
        stiffness, moves = np.ones(len(lambdas)), np.full(len(lambdas), np.inf)
        allowed = np.minimum(lambdas * penalty.slack.min(initial=np.inf), penalty.most_slack)
        unsolved, mixers = np.arange(len(lambdas)), [Mixer() for _ in lambdas]
        for n_rounds in range(_MOST_ROUNDS):
            scores, losses = self._loss.measure(trials[unsolved])
            found = losses + lambdas[unsolved] * _cost(penalty, trials[unsolved])
            is_better = found <= objectives[unsolved] * (1 + 1e-12) + 1e-14
            better, worse = unsolved[is_better], unsolved[~is_better]
            best.coefs[better], best.scores[better] = trials[better], scores[is_better]
            best.losses[better], objectives[better] = losses[is_better], found[is_better]
            stiffness[better] = np.maximum(stiffness[better] / 2, 1.0)
            stiffness[worse] *= 2 if n_rounds else 1
            self._wasted += n_rounds >= _USUAL_ROUNDS
            is_due = n_rounds == (0 if self._loss.is_iterative else _FISHER_ROUNDS)
            if len(worse) or is_due or self._wasted >= self._loss.renewal:
                middle = worse[0] if len(worse) else unsolved[len(unsolved) // 2]
                self._quadratic, self._wasted = (
                    self._loss.quadratic(best.coefs[middle], n_rounds >= _FISHER_ROUNDS),
                    0.0,
                )
                mixers = [Mixer() for _ in lambdas]
            for k in unsolved:
                scaled = best.scores[k] / stiffness[k], penalty, lambdas[k : k + 1] / stiffness[k]
                (trials[k],), (best.violations[k],) = self._quadratic.trace(best.coefs[k], *scaled)
            steps = abs(trials[unsolved] - best.coefs[unsolved])
            sizes, before = steps.max(axis=1), moves[unsolved]
            is_solved = ~_slopes(penalty, steps).any(axis=1) & (sizes <= allowed[unsolved] + 1e-14)
            is_solved |= (sizes >= before) & (sizes < 1e-10)  # only rounding is left
            moves[unsolved], unsolved = sizes, unsolved[~is_solved]
            if not len(unsolved):
                break
            for k in () if self._loss.is_iterative else unsolved[stiffness[unsolved] == 1]:
                trials[k] = _extrapolated(mixers[k], penalty, best.coefs[k], trials[k].copy())
        best.violations[unsolved] = np.fmax(moves / (allowed + 1e-14), 2.0)[unsolved]
        for k in np.flatnonzero(stiffness > _STIFF):  # steps also vanish at the edge of the range
            (free,), _ = self._quadratic.trace(
                best.coefs[k], best.scores[k], penalty, lambdas[k : k + 1]
            )
            best.violations[k] = np.fmax(
                best.violations[k], abs(free - best.coefs[k]).max() / _LEAST_STEP
            )
        return best
