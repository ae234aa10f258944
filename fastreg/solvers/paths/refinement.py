"""Returning to the rows where a tiny penalty leaves nearly dependent columns undamped."""

from __future__ import annotations

import math

import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.passes.blas import matmul
from fastreg.passes.rowwise import exact_gradient
from fastreg.solvers.paths.ridge import whiten
from fastreg.solvers.paths.tall import SummaryProblem

_LARGEST_LOSS = 1e5  # how many times the rounding of the cross-products may grow
_MOST_STEPS = 8


def refine(rows: Rows, problem: SummaryProblem, lambdas: Floats, coefs: Floats) -> None:
    """Correct doubtful solutions in place, by Newton's steps on exact residuals."""
    penalty = problem.penalty
    if penalty.power != 1:
        return
    strengths = penalty.sharp + penalty.smooth
    for k in np.flatnonzero(lambdas * strengths.min(initial=np.inf) < 1 / _LARGEST_LOSS)[::-1]:
        coef, columns = coefs[k], np.flatnonzero(coefs[k])
        bends, pulls = lambdas[k] * penalty.smooth[columns], lambdas[k] * penalty.sharp[columns]
        whitening = whiten(problem.gram[np.ix_(columns, columns)], bends)
        if (whitening**2).sum(axis=0).max(initial=0.0) < _LARGEST_LOSS:
            return  # and larger λ are safer still
        if len(whitening) < len(columns):  # only damping settles these, and the miss tells of it
            continue
        for _ in range(_MOST_STEPS):
            old = coef[columns]
            downhill = _exact_scores(rows, problem, coef)[columns] - bends * old
            step = matmul(matmul(whitening, downhill - pulls * np.sign(old)), whitening)
            if ((old * (old + step) < 0) & (penalty.positive | (pulls > 0))).any():
                break
            coef[columns] += step
            if abs(step).max() <= 1e-11 * abs(old).max():
                break


def _exact_scores(rows: Rows, problem: SummaryProblem, coef: Floats) -> Floats:
    scaling = problem.scaling
    parts, _ = exact_gradient(rows, np.append(-problem.original(coef[None])[0], 1.0))
    sums = np.array([math.fsum(column) for column in parts.T])
    centred = sums[1:-1] - scaling.centres * sums[0]
    return centred * scaling.inverse / (problem.moments.total_weight * scaling.unit)
