"""A penalised likelihood, and models of its curvature that propose steps.

The cheapest takes the columns as uncorrelated, the next has their cross-products, and the last is
exact where it was taken. Each then learns from the steps, by the BFGS formula.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastreg.data.parts import Floats, Mask
from fastreg.kernels.paths.active_cholesky import aligned_vectors
from fastreg.kernels.paths.coordinate import Penalty
from fastreg.linalg.ridge import spectra_of_gram, whiten
from fastreg.penalised.plain.likelihood import Likelihood, Measured
from fastreg.penalised.warm_starts import GramSolver

_MEMORY = 10
_LEAST_VARIANCE = 1e-12
_DAMPING = 1e-10  # of the diagonal, so that dependent columns have a factor
_SLACK = 1e-11

Inverse = Callable[[Floats, Floats], Floats]  # takes a slope, and each class's mean variance


class Objective(NamedTuple):
    """The loss, plus `l1` times the slopes' sizes and `l2` times half their squares."""

    loss: Likelihood
    l1: float
    l2: float
    intercept: bool

    def measure(self, coefs: Floats) -> Measured:
        """Return the whole value, and the slope of its smooth part."""
        (value, slope, variances), slopes = self.loss.measure(coefs), coefs[:, 1:]
        slope[:, 1:] += self.l2 * slopes
        if not self.intercept:
            slope[:, 0] = 0.0
        if self.l1:
            value += self.l1 * abs(slopes).sum()
        return Measured(value + self.l2 * float(np.vdot(slopes, slopes)) / 2, slope, variances)

    def curvature(self, coefs: Floats) -> Floats:
        """Return the second derivatives, made positive along the moves that change nothing."""
        (n_lines, size), products = coefs.shape, self.loss.curvature(coefs)
        if n_lines > 1:  # only an L1 penalty gains by adding the same slope to every class
            shared = 1 if self.l1 else size
            blocks = products.reshape(n_lines, size, n_lines, size)[:, :shared, :, :shared]
            blocks += np.einsum("kikj->ij", blocks)[:, None] / n_lines**2
        if not self.intercept:
            products[::size] = products[:, ::size] = 0.0
        diagonal = products.diagonal() * (1 + _DAMPING)
        diagonal.reshape(coefs.shape)[:, 1:] += self.l2
        products.flat[:: coefs.size + 1] = np.where(diagonal > 0, diagonal, 1.0)
        return products


def _by_class(l2: float, base: Floats, slope: Floats | float, basis: Floats | None) -> Inverse:
    def inverse(line: Floats, variances: Floats) -> Floats:
        variances = np.maximum(variances, _LEAST_VARIANCE)[:, None]
        scores = line[:, 1:] if basis is None else line[:, 1:] @ basis.T
        scores = scores / (variances * base + l2 * slope)
        return np.hstack([line[:, :1] / variances, scores if basis is None else scores @ basis])

    return inverse


def uncorrelated(objective: Objective) -> Inverse:
    squares = objective.loss.squares
    return _by_class(objective.l2, np.where(squares > 0, squares, np.inf), 1.0, None)


def correlated(objective: Objective, gram: Floats) -> Inverse:
    ones, l2 = np.ones(len(gram)), objective.l2
    spectrum = next(spectra_of_gram(partial(whiten, gram), ones, ones, np.array([l2])))
    return _by_class(l2, spectrum.base, spectrum.slope, spectrum.basis)


class Limited:
    """L-BFGS. Under an L1 penalty, it moves only the slopes that are or should not be zero."""

    def __init__(self, objective: Objective, inverse: Inverse) -> None:
        self._sharp, self._inverse = objective.l1, inverse
        self._history: deque[tuple[Floats, Floats]] = deque(maxlen=_MEMORY)
        self._signs: Floats | None = None

    def learn(self, step: Floats, change: Floats) -> None:
        self._history.append((step, change))

    def _solve(self, slope: Floats, variances: Floats) -> Floats:
        step = self._inverse(slope, variances)
        if len(step) > 1:
            shared = slice(1 if self._sharp else None)
            step[:, shared] -= step[:, shared].mean(axis=0)
        return step

    def _direction(self, slope: Floats, variances: Floats, free: Mask | None) -> Floats:
        slope, used = slope.copy(), []
        for step, change in reversed(self._history):
            if free is not None:
                step, change = step * free, change * free
            if (product := np.vdot(step, change)) > 0:
                share = np.vdot(step, slope) / product
                slope -= share * change
                used.append((step, change, product, share))
        result = self._solve(slope, variances)
        if used:
            _, change, product, _ = used[0]
            result *= product / np.vdot(change, self._solve(change, variances))
        for step, change, product, share in reversed(used):
            result += (share - np.vdot(change, result) / product) * step
        return -result

    def propose(self, coefs: Floats, at: Measured) -> tuple[Floats, float]:
        """Return a step, and how fast the objective falls along it."""
        if not self._sharp:
            step = self._direction(at.slope, at.variances, None)
            return step, -float(np.vdot(step, at.slope))
        pull = np.where(coefs, np.sign(coefs), (at.slope / -self._sharp).clip(-1.0, 1.0))
        pull[:, 0] = 0.0
        self._signs, free = np.trunc(pull), abs(pull) == 1
        free[:, 0] = True
        slope = (at.slope + self._sharp * pull) * free
        step = self._direction(slope, at.variances, free)
        step[(coefs == 0) & (step * self._signs < 0)] = 0.0
        return step, -float(np.vdot(step, slope))

    def moved(self, coefs: Floats, step: Floats) -> Floats:
        """A slope that would cross zero under an L1 penalty stops there."""
        result = coefs + step
        if self._signs is not None:
            result[result * self._signs < 0] = 0.0
        return result


class Proximal:
    """Minimises a whole quadratic model with the L1 penalty, exactly."""

    def __init__(self, objective: Objective, products: Floats, unit: float) -> None:
        """`unit` is the size of the loss."""
        size, self._sharp, self._unit = len(products), objective.l1, unit
        self._scales = np.sqrt(unit / products.diagonal())
        lines = aligned_vectors(size, size)
        self._gram = lines[:, :size]
        np.multiply(products, np.outer(self._scales, self._scales / unit), out=self._gram)
        self._solver = GramSolver(lines, np.zeros(size))
        l1 = self._sharp * self._scales / unit * (np.arange(size) % (objective.loss.width + 1) > 0)
        self._penalty = Penalty(l1, np.zeros(size), np.full(size, _SLACK), _SLACK, 1.0, False)

    def learn(self, step: Floats, change: Floats) -> None:
        step, change = step.ravel() / self._scales, change.ravel() * self._scales / self._unit
        expected = self._gram @ step
        if (product := step @ change) > 1e-3 * (length := step @ expected) > 0:
            lines = np.array([change, expected])
            self._gram += (lines.T / [product, -length]) @ lines

    def propose(self, coefs: Floats, at: Measured) -> tuple[Floats, float]:
        solver, scales = self._solver, self._scales
        solver.coef[:], solver.score[:] = (
            coefs.ravel() / scales,
            at.slope.ravel() * scales / -self._unit,
        )
        target = (solver.solve(self._penalty, np.ones(1))[0] * scales).reshape(coefs.shape)
        step, rise = target - coefs, (abs(target) - abs(coefs))[:, 1:].sum()
        return step, -float(np.vdot(step, at.slope) + self._sharp * rise)

    def moved(self, coefs: Floats, step: Floats) -> Floats:
        return coefs + step


def exact(objective: Objective, coefs: Floats, unit: float) -> Limited | Proximal | None:
    """Return a model that starts from the second derivatives here, unless they have no factor."""
    products = objective.curvature(coefs)
    if objective.l1:
        return Proximal(objective, products, unit)
    factor, failed = lapack.dpotrf(products.T, overwrite_a=True, clean=False)

    def inverse(line: Floats, _: Floats) -> Floats:
        return lapack.dpotrs(factor, line.ravel())[0].reshape(line.shape)

    return None if failed else Limited(objective, inverse)
