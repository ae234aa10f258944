"""The likelihoods of classes, as functions of a few linear predictors.

Parameters are one flat vector. Arrays over rows have the rows along their last axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.lazy import lazy

_FAR = 1e150  # stands for the thresholds at infinity


class Terms(NamedTuple):
    """What some rows add to the log-likelihood and its derivatives."""

    loglik: float
    vectors: Floats  # to be summed against the columns; the first are the predictors' scores
    roots: Floats  # the product of two is the root of a Gram matrix's weights
    own: Floats  # sums that need no columns


@dataclass(frozen=True)
class Multinomial:
    """P(y = k) ∝ exp(xβₖ), with β₀ = 0. The parameters are each later class's β in turn."""

    n_classes: int
    link = "logit"
    n_thresholds = 0

    @property
    def n_predictors(self) -> int:
        return self.n_classes - 1

    @lazy
    def pairs(self) -> Integers:
        return np.ascontiguousarray(np.transpose(np.triu_indices(self.n_classes, 1)))

    def null(self, counts: Floats) -> tuple[Floats, Floats]:
        """Return the constants of the predictors and the thresholds that give these shares."""
        return np.log(counts[1:] / counts[0]), np.zeros(0)

    def _softmax(self, eta: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the predictors less the largest, their exponentials, and the sums of those."""
        lowered = np.empty((self.n_classes, eta.shape[1]))
        np.negative(eta.max(axis=0, initial=0.0), out=lowered[0])
        np.add(eta, lowered[0], out=lowered[1:])
        powers = np.exp(lowered)
        return lowered, powers, powers.sum(axis=0)

    def probabilities(self, eta: Floats, thresholds: Floats) -> Floats:
        _, powers, totals = self._softmax(eta)
        return powers / totals

    def at(self, eta: Floats) -> tuple[Floats, Floats]:
        """Return the probabilities, and their derivatives in the predictors."""
        chances = self.probabilities(eta, eta[:0])
        return chances, chances[:, None] * (np.eye(self.n_classes)[:, 1:, None] - chances[1:])

    def bend(self, eta: Floats, means: Floats, jacobian: Floats, step: Floats) -> Floats:
        centred = np.pad(step, ((1, 0), (0, 0))) - (means[1:] * step).sum(axis=0)
        return jacobian * centred[:, None] - means[:, None] * (means * centred)[1:]

    def terms(self, eta: Floats, thresholds: Floats, y: Integers, w: Floats, full: bool) -> Terms:
        lowered, powers, totals = self._softmax(eta)
        places = y * len(y) + np.arange(len(y))
        loglik = np.einsum("i,i", w, lowered.take(places) - np.log(totals))
        roots = np.sqrt(powers * (np.sqrt(w) / totals)) if full else powers
        scores = np.multiply(powers, -w / totals, out=lowered)
        scores.ravel()[places] += w
        return Terms(loglik, scores[1:], roots, np.zeros(0))

    def score(self, sums: Floats, own: Floats) -> Floats:
        return sums.ravel()

    def information(self, sums: Floats, grams: Floats, own: Floats) -> Floats:
        """Return Σ (eₖ − eₗ)(eₖ − eₗ)ᵀ ⊗ Xᵀ diag(w pₖ pₗ) X over pairs; nothing cancels."""
        count, width = self.n_classes, sums.shape[1]
        blocks, (first, second) = np.zeros((count, count, width, width)), self.pairs.T
        blocks[first, second] = blocks[second, first] = -grams
        blocks[range(count), range(count)] = -blocks.sum(axis=1)
        return blocks[1:, 1:].transpose(0, 2, 1, 3).reshape(2 * [(count - 1) * width])

    def row_scores(self, eta: Floats, thresholds: Floats, y: Integers) -> tuple[Floats, Floats]:
        """Return each row's derivatives in the predictors and the thresholds."""
        return self.terms(eta, thresholds, y, np.ones(len(y)), False).vectors, eta[:0]

    def gains(self, eta: Floats, thresholds: Floats, y: Integers) -> Floats:
        """Return how far a step, which moves these so, favours each row's class over the others."""
        whole = np.vstack([np.zeros(len(y)), eta])
        return whole[y, np.arange(len(y))] - whole


class Latent(NamedTuple):
    """The distribution F of an ordinal model, in logarithms so that no tail is lost."""

    # (t, sign) → log F(t) where the sign is 1 and log(1 − F(t)) where it is −1; log f(t); f'/f
    tails: Callable[[Floats, Floats], tuple[Floats, Floats, Floats]]
    quantile: Callable[[Floats], Floats]


def _logistic_tails(t: Floats, sign: Floats) -> tuple[Floats, Floats, Floats]:
    size = np.minimum(abs(t), 700.0)
    spread = np.log1p(np.exp(-size))
    return np.minimum(sign * t, 0.0) - spread, -abs(t) - 2 * spread, np.tanh(-0.5 * t)


def _normal_tails(t: Floats, sign: Floats) -> tuple[Floats, Floats, Floats]:
    from scipy.special import log_ndtr

    return log_ndtr(sign * t), -0.5 * (t * t + math.log(math.tau)), -t


def _normal_quantile(shares: Floats) -> Floats:
    from scipy.special import ndtri

    return ndtri(shares)


def _gumbel_tails(t: Floats, sign: Floats) -> tuple[Floats, Floats, Floats]:
    hazard = np.exp(t.clip(-700.0, 300.0))
    lower = np.log(-np.expm1(-hazard)) + np.minimum(t + 700.0, 0.0)
    return np.where(sign > 0, lower, -hazard), np.minimum(t, 300.0) - hazard, 1 - hazard


LATENTS = {
    "logit": Latent(_logistic_tails, lambda p: np.log(p / (1 - p))),
    "probit": Latent(_normal_tails, _normal_quantile),
    "cloglog": Latent(_gumbel_tails, lambda p: np.log(-np.log1p(-p))),
}


@dataclass(frozen=True)
class Ordinal:
    """P(y ≤ k) = F(θₖ − xβ) (McCullagh 1980). The parameters are β and then θ.

    A row's chance is F(a) − F(b), for a = θ[y] − xβ and b = θ[y − 1] − xβ.
    """

    n_classes: int
    link: str
    n_predictors = 1
    pairs = np.array([[0, 1]])

    @property
    def n_thresholds(self) -> int:
        return self.n_classes - 1

    def null(self, counts: Floats) -> tuple[Floats, Floats]:
        return np.zeros(1), LATENTS[self.link].quantile(np.cumsum(counts)[:-1] / counts.sum())

    def _log_chance(self, eta: Floats, thresholds: Floats, y: Any) -> tuple[Floats, Floats, Floats]:
        """Also return log f and f'/f, at a and b."""
        edges = np.concatenate([[-_FAR], thresholds, [_FAR]])
        ends = np.array([edges.take(y + 1), edges.take(y)]) - eta[0]
        sign = np.copysign(1.0, -ends[0] - ends[1])  # take the difference of the smaller tails
        tails, densities, bends = LATENTS[self.link].tails(ends, sign)
        gap = np.maximum((tails[1] - tails[0]) * sign, -700.0)
        return np.maximum(*tails) + np.log(-np.expm1(gap)), densities, bends

    def probabilities(self, eta: Floats, thresholds: Floats) -> Floats:
        classes = np.arange(self.n_classes)[:, None]
        return np.exp(self._log_chance(eta, thresholds, classes)[0])

    def at(self, eta: Floats) -> tuple[Floats, Floats]:
        """Return the probabilities and their derivatives, given θ − xβ for each threshold."""
        below, densities, _ = LATENTS[self.link].tails(eta, np.ones(1))
        signs = -np.diff(np.eye(self.n_classes))
        return np.diff(np.exp(below), 1, 0, 0.0, 1.0), signs[:, :, None] * np.exp(densities)

    def bend(self, eta: Floats, means: Floats, jacobian: Floats, step: Floats) -> Floats:
        return jacobian * (LATENTS[self.link].tails(eta, np.ones(1))[2] * step)

    def _slopes(
        self, eta: Floats, thresholds: Floats, y: Integers
    ) -> tuple[Floats, Floats, Floats]:
        """Return the log of the chance, f over the chance at a and b, and f'/f."""
        logs, densities, bends = self._log_chance(eta, thresholds, y)
        densities -= logs
        return logs, np.exp(np.maximum(densities, -500.0)) * (densities > -500.0), bends

    def _spread(self, upper: Floats, lower: Floats, y: Integers) -> Floats:
        """Return a vector for each threshold, with these at each row's upper and lower one."""
        result, places = np.zeros((self.n_classes + 1, len(y))), y * len(y) + np.arange(len(y))
        result.ravel()[places], result.ravel()[places + len(y)] = lower, upper
        return result[1:-1]

    def terms(self, eta: Floats, thresholds: Floats, y: Integers, w: Floats, full: bool) -> Terms:
        logs, ratios, bends = self._slopes(eta, thresholds, y)
        upper, lower = ratios * w
        vectors, roots, by_class = (lower - upper)[None], eta, [upper, lower]
        if full:  # minus the second derivatives in a, in b, and in both
            in_a, in_b = upper * (ratios[0] - bends[0]), lower * (ratios[1] + bends[1])
            both = -upper * ratios[1]
            by_class += [in_a, in_b, both]
            with_a, with_b = -in_a - both, -in_b - both
            vectors = np.vstack([vectors, self._spread(with_a, with_b, y)])
            roots = np.array([np.sqrt(np.maximum(-with_a - with_b, 0.0)), np.ones(len(y))])
        own = np.array([np.bincount(y, each, self.n_classes) for each in by_class], float)
        return Terms(np.einsum("i,i", w, logs), vectors, roots, own)

    def score(self, sums: Floats, own: Floats) -> Floats:
        return np.append(sums[0], own[0, :-1] - own[1, 1:])

    def information(self, sums: Floats, grams: Floats, own: Floats) -> Floats:
        beside = np.diag(own[4, 1:-1], 1)
        thresholds = np.diag(own[2, :-1] + own[3, 1:]) + beside + beside.T
        return np.block([[grams[0], sums[1:].T], [sums[1:], thresholds]])

    def row_scores(self, eta: Floats, thresholds: Floats, y: Integers) -> tuple[Floats, Floats]:
        upper, lower = self._slopes(eta, thresholds, y)[1]
        return (lower - upper)[None], self._spread(upper, -lower, y)

    def gains(self, eta: Floats, thresholds: Floats, y: Integers) -> Floats:
        edges = np.concatenate([[np.nan], thresholds, [np.nan]])
        return np.nan_to_num([edges[y + 1] - eta[0], eta[0] - edges[y]])


Likelihood = Multinomial | Ordinal


def likelihood_of(family: str, link: str, n_classes: int) -> Likelihood:
    return Multinomial(n_classes) if family == "multinomial" else Ordinal(n_classes, link)
