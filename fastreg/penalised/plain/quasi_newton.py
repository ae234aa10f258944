"""Minimising a penalised likelihood, with a model of its curvature that improves as it pays to.

A dearer model is bought once the passes since the last purchase have cost as much. Many rows are
first fitted on a sample, which gives a start and a curvature.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.plain import likelihood
from fastreg.penalised.plain.curvature import (
    Limited,
    Objective,
    Proximal,
    correlated,
    exact,
    uncorrelated,
)
from fastreg.penalised.plain.likelihood import Likelihood

_MOST_STEPS, _MOST_HALVINGS = 10_000, 60
_LARGEST_SQUARE = 4000  # the side of a matrix
_QUICK, _QUICK_TOL = 3e6, 1e-9  # where an exact step takes less time, every digit is worth having
_SETTLED = 100  # times the tolerance
_LEAST_UNIT = 1e-4
_LEAST_SHARE = 1e-20  # at which a class that has no weight starts
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COEF, _FEWEST_SKIPPED = 5000, 100, 4
_SAMPLE_TOL, _FEWEST_OF_A_CLASS = 1e-2, 20


class Minimum(NamedTuple):
    coefs: Floats
    n_steps: int
    converged: bool
    drift: Floats | None = None  # how the coefficients moved once the loss had all but settled


class _Times(NamedTuple):
    """Rough nanoseconds for a pass, the columns' products, and the exact curvature."""

    measure: float
    gram: float
    exact: float

    @classmethod
    def of(cls, loss: Likelihood) -> _Times:
        n, width, size = loss.n_rows, loss.width, loss.n_lines * (loss.width + 1)
        measure = 6e4 + loss.n_values * (0.3 + loss.n_lines / 20) + 5 * n * loss.n_lines
        gram = 3e5 + loss.n_values**2 / n / (1 if loss.is_sparse else 100) + width**3 / 3
        exact = 8e4 + n * size * (2 + size / 80) + size**3 / 80 + 5 * size**2
        fits = width <= _LARGEST_SQUARE, size <= _LARGEST_SQUARE
        return cls(measure, gram if fits[0] else math.inf, exact if fits[1] else math.inf)


def _null_model(objective: Objective) -> Floats:
    loss, family = objective.loss, objective.loss.family
    coefs = np.zeros((loss.n_lines, loss.width + 1))
    if objective.intercept and family is likelihood.poisson:
        if not (mean := loss.shares @ loss.y) > 0:
            raise ValueError(
                "y is zero in every row that has weight, so its mean has no logarithm."
            )
        coefs[0, 0] = math.log(mean)
    elif objective.intercept and family is not likelihood.gaussian:
        logs = np.log(np.maximum(np.bincount(loss.y, loss.shares), _LEAST_SHARE))
        coefs[:, 0] = logs[1] - logs[0] if loss.n_lines == 1 else logs - logs.mean()
    return coefs


def _descend(
    objective: Objective,
    coefs: Floats,
    tol: float,
    get_gram: Callable[[], Floats] | None = None,
    model: Limited | Proximal | None = None,
    ceiling: float = math.inf,
) -> tuple[Minimum, float]:
    """Also return the size of the loss. It takes no step from a value above `ceiling`."""
    times, at = _Times.of(objective.loss), objective.measure(coefs)
    # Counts have a scale of their own. Probabilities are rounded beside 1, however rare a class is.
    whole = float(objective.loss.family is not likelihood.poisson)
    unit = max(float(at.variances.mean()), _LEAST_UNIT * whole)
    spent = 4 * times.measure * (model is None)
    if not np.isfinite(at.loss + at.slope.sum()) or at.loss > ceiling:
        return Minimum(coefs, 0, False), unit
    model, settled, is_settled = model or Limited(objective, uncorrelated(objective)), coefs, False
    for n_steps in range(1, _MOST_STEPS + 1):
        spent += times.measure
        if spent >= times.exact:
            model, spent, get_gram = exact(objective, coefs, unit) or model, 0.0, None
        elif spent >= times.gram and get_gram and not objective.l1:
            model, get_gram = Limited(objective, correlated(objective, get_gram())), None
        step, fall = model.propose(coefs, at)
        if not is_settled:
            settled, is_settled = coefs, fall <= (_SETTLED * tol) ** 2 * unit
        if fall <= tol**2 * unit:
            coefs = model.moved(coefs, step)
            return Minimum(coefs, n_steps, True, coefs - settled), unit
        rounding = 1e-14 * (abs(at.loss) + unit) + 1e-15 * whole
        for _ in range(_MOST_HALVINGS):
            trial = model.moved(coefs, step)
            if (new := objective.measure(trial)).loss <= at.loss - 1e-4 * fall + rounding:
                break
            step, fall, spent = step / 2, fall / 2, spent + times.measure
        else:
            break
        model.learn(trial - coefs, new.slope - at.slope)
        coefs, at = trial, new
    return Minimum(coefs, n_steps, False, coefs - settled), unit


def _from_sample(objective: Objective, tol: float) -> Minimum | None:
    """Start from a fit to some rows, unless they are too few or prove to be unlike the rest."""
    loss, size = objective.loss, objective.loss.n_lines * (objective.loss.width + 1)
    count = int(loss.n_rows / max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COEF * size, loss.n_rows / 32))
    if count < _FEWEST_SKIPPED or loss.is_sparse or size > _LARGEST_SQUARE:
        return None
    sample = loss.one_row_in(count)
    used = sample.y[sample.shares > 0]
    classes = used > 0 if loss.family is likelihood.poisson else used
    counts = np.bincount(classes, minlength=max(loss.n_lines, 2))
    if counts[int(loss.family is likelihood.poisson) :].min() < _FEWEST_OF_A_CLASS:
        return None
    sample.centre(objective.intercept)
    if not sample.squares.all():
        return None
    loss.centre_like(sample)
    few = objective._replace(loss=sample)
    start, unit = _descend(few, _null_model(few), _SAMPLE_TOL)
    model = exact(few, start.coefs, unit)
    ceiling = few.measure(_null_model(few)).loss + unit
    found, _ = _descend(objective, start.coefs, tol, None, model, ceiling)
    return found if found.converged else None


def minimise(objective: Objective, tol: float, get_gram: Callable[[], Floats]) -> Minimum:
    """Stop when a step would move the linear predictors by about `tol`.

    `get_gram` gives the mean products of the centred columns.
    """
    loss = objective.loss
    if _Times.of(loss).exact < _QUICK:  # with no penalty, separated classes never get there
        tol = min(tol, _QUICK_TOL if objective.l1 or objective.l2 else 1000 * _QUICK_TOL)
    with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
        if (found := _from_sample(objective, tol)) is None:
            loss.centre(objective.intercept)
            found, _ = _descend(objective, _null_model(objective), tol, get_gram)
        if not found.n_steps:
            raise NotFiniteError
        coefs = found.coefs
        coefs[:, 0] -= coefs[:, 1:] @ loss.centres
    if loss.n_lines > 1:
        coefs[:, 0] -= coefs[:, 0].mean()
    return found
