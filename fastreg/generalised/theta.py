"""The maximum-likelihood estimate of the negative binomial's θ.

θ and the coefficients are orthogonal in the information (Lawless 1987), so fitting each in turn
gains several digits in every round. The likelihood can have several peaks in θ, as when one large
count is fitted exactly, so on few rows or at θ = ∞ a grid looks for others.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from fastreg.core.family import LinkedFamily
from fastreg.data.device import on_host
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Piece, Rows
from fastreg.generalised.problem import Ending, Estimate
from fastreg.kernels.glm.scoring import tally_counts
from fastreg.passes.driver import row_pass
from fastreg.passes.rowwise import evaluate_pieces

_SETTLED, _LAST_STEP, _LONGEST_STEP = 2e-8, 1e-4, 2.0  # in log θ
_MOST_STEPS = 60
_MOST_TALLIED = 2**14
_GRID, _MANY_ROWS = 4.0 ** np.arange(-4, 7), 5_000
_POISSON_FROM = 1e7  # times the mean, beyond which θ's score is rounding


class Fitted(Protocol):
    @property
    def estimate(self) -> Estimate: ...
    @property
    def rows(self) -> Rows: ...


F = TypeVar("F", bound=Fitted)
Terms = Callable[[Floats, Floats, Floats], list[float]]  # of y, its mean and its weight


@row_pass(np.add)
def _add_up(rows: Rows, family: LinkedFamily, estimate: Estimate, terms: Terms) -> Floats:
    solution, parts = estimate.solution, list[list[float]]()
    direction = np.append(-solution.residual_direction[:-1], 0.0)

    def use(piece: Piece, vectors: Floats) -> list[float]:
        span, eta = (piece.chunk.start, piece.chunk.stop), on_host(vectors[0])
        y, weights, offset = (
            None if own is None else on_host(take(own, *span))
            for own in (rows.response, rows.weights, rows.offset)
        )
        weights = np.ones(len(eta)) if weights is None else weights
        used = slice(None) if rows.keep is rows.weights is None else on_host(rows.used(*span))
        mean = family.mean((eta if offset is None else eta + offset)[used])
        return terms(np.asarray(y[used], float), mean, np.asarray(weights[used], float))  # type: ignore[index]

    evaluate_pieces(rows, solution.shift, direction[None], None, use, parts.append)
    return np.sum(parts, axis=0)


def _excess(y: Floats, mean: Floats, weights: Floats) -> list[float]:
    """Return twice the score of 1/θ at zero, twice its information, and the totals."""
    excess, weighted = (y - mean) ** 2 - y, weights * mean
    return [
        np.einsum("i,i", weights, excess),
        np.einsum("i,i", weighted, mean),
        weighted.sum(),
        weights.sum(),
        len(y),
    ]


def _derivatives(theta: float, y: Floats, mean: Floats, weights: Floats) -> list[float]:
    """Return the first two derivatives of the log-likelihood in θ."""
    from scipy.special import digamma, zeta

    values, totals = y, weights
    if len(y) > 100 and (high := y.max()) < _MOST_TALLIED:
        tally = np.zeros((4, int(high) + 1))
        if tally_counts(y, weights, tally):
            totals = tally.sum(axis=0)
            values, totals = np.flatnonzero(totals).astype(float), totals[totals > 0]
    first = np.einsum("i,i", totals, digamma(values + theta) - digamma(theta))
    second = np.einsum("i,i", totals, zeta(2, values + theta) - zeta(2, theta))
    inverse = 1 / (mean + theta)
    share = (mean - y) * inverse
    first += np.einsum("i,i", weights, share - np.log1p(mean / theta))
    return [first, second + np.einsum("i,i,i", weights, mean / theta - share, inverse)]


def _scores_on_grid(y: Floats, mean: Floats, weights: Floats) -> list[float]:
    from scipy.special import digamma

    theta = _GRID[:, None]
    counted = digamma(y + theta) - digamma(theta) + (mean - y) / (mean + theta)
    return np.einsum("ki,i", counted - np.log1p(mean / theta), weights).tolist()


def _peaks(family: LinkedFamily, y: Floats, mean: Floats, weights: Floats) -> list[float]:
    assert family.likelihood is not None
    return [family.likelihood.constant(y, weights, y[:0], family.parameter)]


def _best_theta(add_up: Callable[[Terms], Floats], theta: float, most: float) -> float:
    """Take Newton's steps in log θ, inside the bracket that the scores so far have made."""
    at, low, high = math.log(theta), -math.inf, math.inf
    for _ in range(_MOST_STEPS):
        first, second = add_up(partial(_derivatives, theta))
        low, high = (at, high) if first > 0 else (low, at)
        bend = -(first + theta * second)
        step = (
            first / bend
            if abs(first) < _LONGEST_STEP * bend
            else math.copysign(_LONGEST_STEP, first)
        )
        step = step if low <= at + step <= high else (low + high) / 2 - at
        theta = math.exp(at := at + step)
        if theta > most or abs(step) < _LAST_STEP:
            break
    return min(theta, most)


def with_best_theta(
    family: LinkedFamily, fit: Callable[[LinkedFamily, F | None], F], max_iter: int
) -> tuple[LinkedFamily, F, bool]:
    """Return the family at the best θ, its fit, and whether θ settled.

    `fit` may start from an earlier result. θ is infinite if counts vary no more than Poisson's.
    """
    first = fit(poisson := family.at(math.inf), None)
    add_up = partial(_add_up, first.rows, poisson, first.estimate)
    excess, information, total, weight, nobs = add_up(_excess)
    most = _POISSON_FROM * max(total / weight, 1.0)

    def climb(theta: float) -> tuple[LinkedFamily, F, bool]:
        own, found = poisson, first
        for turn in range(max_iter):
            better = _best_theta(partial(_add_up, found.rows, own, found.estimate), theta, most)
            slack = _SETTLED * (1 / theta + weight / total / 100)
            if turn and abs(1 / better - 1 / theta) < slack:
                return own, found, True
            found = fit(own := family.at(theta := better), found)
            if turn > 1 and found.estimate.ending is Ending.UNFINISHED:
                break
        return own, found, False

    def loglik(result: tuple[LinkedFamily, F, bool]) -> float:
        own, found, _ = result
        return add_up(partial(_peaks, own))[0] - found.estimate.deviance / 2

    is_wider = excess * most > information
    results = [climb(float(information / excess)) if is_wider else (poisson, first, True)]
    if nobs < _MANY_ROWS or not is_wider:
        rises = add_up(_scores_on_grid) > 0
        starts = 2 * _GRID[:-1][rises[:-1] & ~rises[1:]]
        known = results[0][0].value or math.inf
        results += [climb(each) for each in starts.tolist() if not known / 4 < each < known * 4]
    return max(results, key=loglik) if len(results) > 1 else results[0]
