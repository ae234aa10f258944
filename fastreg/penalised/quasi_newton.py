"""A penalised likelihood at one λ, by a quasi-Newton method with a backtracking line search.

The first model of the Hessian takes the columns as uncorrelated, the next has their Gram matrix,
and the last is exact where it was taken. Each learns from the steps by the BFGS formula, and a
dearer one is bought once the passes since the last purchase have cost as much. Coefficients are
(K, 1 + p), as in `Likelihood`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats
from fastreg.generalised.starts import subsample_ceiling, subsample_stride
from fastreg.kernels.paths.active_cholesky import aligned_vectors
from fastreg.linalg.lbfgs import Secants
from fastreg.linalg.ridge import spectra_of_gram, whiten
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.likelihood import Evaluation, Likelihood
from fastreg.penalised.penalty import unbounded
from fastreg.penalised.warm_starts import GramSolver

_MEMORY = 10
_LEAST_VARIANCE = 1e-12
_DAMPING = 1e-10  # of the diagonal, so that dependent columns have a factor
_SLACK = 1e-11
_MOST_STEPS, _MOST_HALVINGS = 10_000, 60
_LARGEST_SQUARE = 4000  # the side of a matrix
_QUICK, _QUICK_TOL = 3e6, 1e-9  # where an exact step takes less time, every digit is worth having
_SETTLED = 100  # times the tolerance
_LEAST_UNIT = 1e-4
_SAMPLE_TOL, _FEWEST_OF_A_CLASS = 1e-2, 20

# Multiplies a gradient by an inverse Hessian, given each predictor's mean variance.
InverseHessian = Callable[[Floats, Floats], Floats]


class Objective(NamedTuple):
    """Half the mean deviance, plus l1 Σ|b| + Σ l2 b² / 2 over the slopes."""

    likelihood: Likelihood
    l1: float
    l2: float | Floats  # for all the columns, or for each
    intercept: bool
    get_gram: Callable[[], Floats] | None = None  # the mean products of the centred columns

    def evaluate(self, coefs: Floats) -> Evaluation:
        """Return the whole value, and the gradient of all but the l1 term."""
        (value, gradient, variances), slopes = self.likelihood.evaluate(coefs), coefs[:, 1:]
        gradient[:, 1:] += (pulls := self.l2 * slopes)
        if not self.intercept:
            gradient[:, 0] = 0.0
        if self.l1:
            value += self.l1 * abs(slopes).sum()
        return Evaluation(value + float(np.vdot(pulls, slopes)) / 2, gradient, variances)

    def hessian(self, coefs: Floats) -> Floats:
        """Return the Hessian, made positive along the moves that change nothing."""
        (count, size), hessian = coefs.shape, self.likelihood.hessian(coefs)
        if count > 1:  # only an l1 penalty gains by adding the same slope to every class
            shared = 1 if self.l1 else size
            blocks = hessian.reshape(count, size, count, size)[:, :shared, :, :shared]
            blocks += np.einsum("kikj->ij", blocks)[:, None] / count**2
        if not self.intercept:
            hessian[::size] = hessian[:, ::size] = 0.0
        diagonal = hessian.diagonal() * (1 + _DAMPING)
        diagonal.reshape(coefs.shape)[:, 1:] += self.l2
        hessian.flat[:: coefs.size + 1] = np.where(diagonal > 0, diagonal, 1.0)
        return hessian

    def null_coefs(self) -> Floats:
        likelihood, coefs = self.likelihood, np.zeros(self.likelihood.shape)
        if self.intercept:
            coefs[:, 0] = likelihood.loss.null_intercepts(likelihood.y, likelihood.shares)
        return coefs


class _Lbfgs:
    """L-BFGS. Under an l1 penalty it keeps to an orthant, much as OWL-QN (Andrew and Gao 2007)."""

    def __init__(self, l1: float, inverse: InverseHessian) -> None:
        self._l1, self._inverse, self._secants = l1, inverse, Secants(_MEMORY)
        self._signs: Floats | None = None

    def learn(self, step: Floats, change: Floats) -> None:
        self._secants.add(step, change)

    def propose(self, coefs: Floats, at: Evaluation) -> tuple[Floats, float]:
        """Return a step, and how fast the objective falls along it."""

        def inverse(gradient: Floats) -> Floats:
            step = self._inverse(gradient, at.variances)
            if len(step) > 1:
                shared = slice(1 if self._l1 else None)
                step[:, shared] -= step[:, shared].mean(axis=0)
            return step

        if not self._l1:
            step = -self._secants.solve(inverse, at.gradient, rescale=True)
            return step, -float(np.vdot(step, at.gradient))
        subgradient = np.where(coefs, np.sign(coefs), (at.gradient / -self._l1).clip(-1.0, 1.0))
        subgradient[:, 0] = 0.0
        self._signs, free = np.trunc(subgradient), abs(subgradient) == 1
        free[:, 0] = True
        gradient = (at.gradient + self._l1 * subgradient) * free
        step = -self._secants.within(free).solve(inverse, gradient, rescale=True)
        step[(coefs == 0) & (step * self._signs < 0)] = 0.0
        return step, -float(np.vdot(step, gradient))

    def moved(self, coefs: Floats, step: Floats) -> Floats:
        """A slope that would cross zero under an l1 penalty stops there."""
        result = coefs + step
        if self._signs is not None:
            result[result * self._signs < 0] = 0.0
        return result


class _ProximalBfgs:
    """Dense BFGS, whose quadratic model is minimised exactly with the l1 penalty."""

    def __init__(self, objective: Objective, hessian: Floats, unit: float) -> None:
        size, self._l1, self._unit = len(hessian), objective.l1, unit
        self._scales = np.sqrt(unit / hessian.diagonal())
        padded = aligned_vectors(size, size)
        self._gram = padded[:, :size]
        np.multiply(hessian, np.outer(self._scales, self._scales / unit), out=self._gram)
        self._solver = GramSolver(padded, np.zeros(size))
        is_slope = np.arange(size) % objective.likelihood.shape[1] > 0
        l1 = self._l1 * self._scales / unit * is_slope
        self._penalty = unbounded(l1, np.zeros(size), _SLACK)

    def learn(self, step: Floats, change: Floats) -> None:
        step, change = step.ravel() / self._scales, change.ravel() * self._scales / self._unit
        expected = self._gram @ step
        if (product := step @ change) > 1e-3 * (length := step @ expected) > 0:
            vectors = np.array([change, expected])
            self._gram += (vectors.T / [product, -length]) @ vectors

    def propose(self, coefs: Floats, at: Evaluation) -> tuple[Floats, float]:
        solver, scales = self._solver, self._scales
        solver.coef[:] = coefs.ravel() / scales
        solver.score[:] = at.gradient.ravel() * scales / -self._unit
        target = (solver.solve(self._penalty, np.ones(1))[0] * scales).reshape(coefs.shape)
        step, rise = target - coefs, (abs(target) - abs(coefs))[:, 1:].sum()
        return step, -float(np.vdot(step, at.gradient) + self._l1 * rise)

    def moved(self, coefs: Floats, step: Floats) -> Floats:
        return coefs + step


_Model = _Lbfgs | _ProximalBfgs


def _diagonalised(l1: float, gram: Floats, l2: float | Floats, basis: Floats | None) -> _Model:
    """Start from the Hessian v · gram + l2, where both are diagonal in the basis."""

    def inverse(gradient: Floats, variances: Floats) -> Floats:
        variances = np.maximum(variances, _LEAST_VARIANCE)[:, None]
        slopes = gradient[:, 1:] if basis is None else gradient[:, 1:] @ basis.T
        slopes = slopes / (variances * gram + l2)
        slopes = slopes if basis is None else slopes @ basis
        return np.concatenate([gradient[:, :1] / variances, slopes], axis=1)

    return _Lbfgs(l1, inverse)


def _uncorrelated(objective: Objective) -> _Model:
    squares = objective.likelihood.squares
    return _diagonalised(objective.l1, np.where(squares > 0, squares, np.inf), objective.l2, None)


def _correlated(objective: Objective, gram: Floats) -> _Model:
    l2 = np.full(len(gram), objective.l2)
    spectrum = next(spectra_of_gram(partial(whiten, gram), l2[None], l2, np.ones(1)))
    return _diagonalised(objective.l1, spectrum.base, spectrum.slope, spectrum.basis)


def _exact(objective: Objective, coefs: Floats, unit: float) -> _Model | None:
    """Start from the Hessian here, unless it has no Cholesky factor."""
    from scipy.linalg import lapack

    hessian = objective.hessian(coefs)
    if objective.l1:
        return _ProximalBfgs(objective, hessian, unit)
    factor, failed = lapack.dpotrf(hessian.T, overwrite_a=True, clean=False)

    def inverse(gradient: Floats, _: Floats) -> Floats:
        return lapack.dpotrs(factor, gradient.ravel())[0].reshape(gradient.shape)

    return None if failed else _Lbfgs(0.0, inverse)


class _Times(NamedTuple):
    """Rough nanoseconds for a pass, the Gram matrix and the Hessian."""

    evaluate: float
    gram: float
    hessian: float

    @classmethod
    def of(cls, data: Likelihood) -> _Times:
        n, width, count, size = data.n_rows, data.width, data.shape[0], math.prod(data.shape)
        evaluate = 6e4 + data.n_values * (0.3 + count / 20) + 5 * n * count
        gram = 3e5 + data.n_values**2 / n / (1 if data.is_sparse else 100) + width**3 / 3
        hessian = 8e4 + n * size * (2 + size / 80) + size**3 / 80 + 5 * size**2
        fits = width <= _LARGEST_SQUARE, size <= _LARGEST_SQUARE
        return cls(evaluate, gram if fits[0] else math.inf, hessian if fits[1] else math.inf)


class Minimum(NamedTuple):
    coefs: Floats
    n_steps: int
    converged: bool
    is_separated: bool = False


class _Search:
    """A point on the way down. BLAS must be on one thread, and floating-point warnings off."""

    def __init__(self, objective: Objective, coefs: Floats, model: _Model | None = None) -> None:
        self._objective, self._times = objective, _Times.of(objective.likelihood)
        self._get_gram = None if objective.l1 or model else objective.get_gram
        self._spent = 0.0 if model else 4 * self._times.evaluate
        self._model = model or _uncorrelated(objective)
        self.coefs, self.at, self.n_steps = coefs, objective.evaluate(coefs), 0
        self.settled = coefs  # the point where the loss had all but settled
        # Counts have a scale of their own. Probabilities are rounded beside 1, however rare.
        self._floor = float(objective.likelihood.loss.is_classifier)
        self.unit = max(float(self.at.variances.sum()) / len(coefs), _LEAST_UNIT * self._floor)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.at.value + self.at.gradient.sum())

    def run(self, tol: float) -> bool:
        """Step until the predictors would move by about `tol`, and say whether that happened.

        The last step is not evaluated.
        """
        is_settled = False
        while True:
            if self.n_steps == _MOST_STEPS:
                return False
            self.n_steps += 1
            self._improve_model()
            step, fall = self._model.propose(self.coefs, self.at)
            if not is_settled:
                self.settled, is_settled = self.coefs, fall <= (_SETTLED * tol) ** 2 * self.unit
            if fall <= tol**2 * self.unit:
                self.coefs = self._model.moved(self.coefs, step)
                return True
            if not self._line_search(step, fall):
                return False

    def _improve_model(self) -> None:
        objective, times = self._objective, self._times
        self._spent += times.evaluate
        if self._spent >= times.hessian:
            self._model = _exact(objective, self.coefs, self.unit) or self._model
            self._spent, self._get_gram = 0.0, None
        elif self._spent >= times.gram and self._get_gram:
            self._model, self._get_gram = _correlated(objective, self._get_gram()), None

    def _line_search(self, step: Floats, fall: float) -> bool:
        """Halve the step until it meets Armijo's condition, and take it."""
        at = self.at
        rounding = 1e-14 * (abs(at.value) + self.unit) + 1e-15 * self._floor
        for _ in range(_MOST_HALVINGS):
            trial = self._model.moved(self.coefs, step)
            if (new := self._objective.evaluate(trial)).value <= at.value - 1e-4 * fall + rounding:
                self._model.learn(trial - self.coefs, new.gradient - at.gradient)
                self.coefs, self.at = trial, new
                return True
            step, fall, self._spent = step / 2, fall / 2, self._spent + self._times.evaluate
        return False


def _subsample_start(objective: Objective) -> _Search | None:
    """Take a start and a Hessian from some rows, unless they are too few or unlike the rest."""
    whole, size = objective.likelihood, math.prod(objective.likelihood.shape)
    stride = subsample_stride(whole.n_rows, size)
    if stride is None or whole.is_sparse or size > _LARGEST_SQUARE:
        return None
    sample = whole.subsample(stride)
    if whole.loss.rarest_count(sample.y[sample.shares > 0]) < _FEWEST_OF_A_CLASS:
        return None
    sample.centre(objective.intercept)
    if not sample.squares.all():
        return None
    whole.centre_at(sample.centres, sample.squares)
    few = objective._replace(likelihood=sample, get_gram=None)
    if not (start := _Search(few, few.null_coefs())).is_finite:
        return None
    start.run(_SAMPLE_TOL)
    search = _Search(objective, start.coefs, _exact(few, start.coefs, start.unit))
    is_alike = search.at.value <= subsample_ceiling(start.at.value, start.unit)
    return search if is_alike and search.is_finite else None


@np.errstate(all="ignore")
def minimise(objective: Objective, tol: float) -> Minimum:
    """Centre the columns, and stop when a step would move the linear predictors by about `tol`.

    The intercepts that come back are for the columns as they were given.
    """
    likelihood, is_penalised = (
        objective.likelihood,
        bool(objective.l1 or np.count_nonzero(objective.l2)),
    )
    if _Times.of(likelihood).hessian < _QUICK:  # with no penalty, separated classes never get there
        tol = min(tol, _QUICK_TOL if is_penalised else 1000 * _QUICK_TOL)
    with one_blas_thread():
        search = _subsample_start(objective)
        converged = search is not None and search.run(tol)
        if search is None or not converged:
            likelihood.centre(objective.intercept)
            if not (search := _Search(objective, objective.null_coefs())).is_finite:
                raise NotFiniteError
            converged = search.run(tol)
        coefs = search.coefs
        is_separated = not is_penalised and likelihood.is_separated_along(coefs - search.settled)
        coefs[:, 0] -= coefs[:, 1:] @ (likelihood.centres + likelihood.shift)
    if len(coefs) > 1:
        coefs[:, 0] -= coefs[:, 0].mean()
    return Minimum(coefs, search.n_steps, converged, is_separated)
