"""The loss of one row, given its K linear predictors: a family's, or the multinomial.

Predictors η are (K, n). Under a canonical link, half the deviance has the gradient μ − y in η, and
the Hessian V(μ).
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from fastreg.core.family import ARRAYS, LinkedFamily
from fastreg.data.parts import Array, Floats
from fastreg.kernels.glm.canonical import canonical_terms
from fastreg.kernels.glm.families import DISTRIBUTIONS, Distribution
from fastreg.kernels.glm.links import LINKS
from fastreg.kernels.simd import LANES

_LEAST_SHARE = 1e-20  # at which a class that has no weight starts
_LEAST_PROBABILITY = 1e-5  # as in cv.glmnet, so that one sure mistake does not decide


class RowTerms(NamedTuple):
    residuals: Floats  # y − μ, (K, n)
    variances: Floats  # V(μ), (K, n)
    deviances: Floats  # (1, n), or (K, n) if each of the K is a fit of its own


class RowLoss(Protocol):
    n_predictors: int
    is_classifier: bool

    def terms(self, eta: Floats, y: Array) -> RowTerms:
        """Evaluate some rows. `eta` may be overwritten."""

    def null_intercepts(self, y: Array, shares: Floats) -> Floats:
        """Return the K intercepts that fit best alone, under weights that sum to 1."""

    def rarest_count(self, y: Array) -> int:
        """Count the rows of the rarest outcome that keeps the intercepts finite."""

    def gains(self, move: Floats, y: Array) -> Floats:
        """Say how much better each row would end up for going on along this change in η."""

    def hessian_factors(self, eta: Floats) -> Floats:
        """Return f, (K, n), such that `hessian` can be made from Σᵢ (fᵢ ⊗ xᵢ)(fᵢ ⊗ xᵢ)ᵀ."""

    def hessian(self, products: Floats) -> Floats:
        """Turn that sum, which may be overwritten, into the Hessian."""


class CanonicalLoss:
    """A family under its canonical link. `distribution` is its own, or its binary form."""

    n_predictors = 1

    def __init__(self, family: LinkedFamily, distribution: Distribution | None = None) -> None:
        self._family, self.is_classifier = family, family.is_classifier
        self._code = DISTRIBUTIONS.index(distribution or family.distribution)
        self._link = LINKS[family.link_code]

    def terms(self, eta: Floats, y: Array) -> RowTerms:
        if (n_rows := len(y)) < LANES:
            repeated = np.arange(LANES) % n_rows
            longer = self.terms(eta[..., repeated], y[repeated])
            return RowTerms(*(part[..., :n_rows] for part in longer))
        out, by_row = np.empty((3, *eta.shape)), np.ascontiguousarray(eta).reshape(-1, n_rows)
        given = self._code, self._family.parameter, by_row, np.ascontiguousarray(y, float)
        canonical_terms(*given, out.reshape(-1, n_rows))
        return RowTerms(out[0], out[1], out[2])

    def held_out_deviances(self, eta: Floats, y: Floats) -> Floats:
        mean = self._family.mean(eta)
        if self.is_classifier:
            mean = mean.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return self._family.unit_deviance(y, mean)

    def null_intercepts(self, y: Array, shares: Floats) -> Floats:
        support = self._family.support
        mean = min(float(shares @ y), support.highest)
        if mean <= support.lowest and not self.is_classifier:
            raise ValueError(
                "y is zero in every row that has weight, so its mean has no logarithm."
            )
        eta = self._link.forward(ARRAYS, np.array([mean]))
        return eta if np.isfinite(eta[0]) else np.sign(eta) * -np.log(_LEAST_SHARE)

    def rarest_count(self, y: Array) -> int:
        lowest, highest, _ = self._family.support
        return int(min(np.count_nonzero(y > lowest), np.count_nonzero(y < highest)))

    def gains(self, move: Floats, y: Array) -> Floats:
        lowest, highest, _ = self._family.support
        return np.where(y <= lowest, -move, np.where(y >= highest, move, -abs(move)))

    def hessian_factors(self, eta: Floats) -> Floats:
        valid = np.full(eta.shape[-1], 1.0)  # any response will do, since V(μ) does not use it
        return np.sqrt(self.terms(eta, valid).variances, out=eta)

    def hessian(self, products: Floats) -> Floats:
        return products


class MultinomialLoss:
    """The softmax model, with a predictor for each class: the loss is log Σₖ exp(ηₖ) − η_y.

    `y` numbers the classes from zero. A row's Hessian is diag(μ) − μμᵀ.
    """

    is_classifier = True

    def __init__(self, n_classes: int) -> None:
        self.n_predictors = n_classes

    def terms(self, eta: Floats, y: Array) -> RowTerms:
        eta -= eta.max(axis=0)
        observed = y * len(y) + np.arange(len(y))
        residuals = np.exp(eta)
        total = residuals.sum(axis=0)
        residuals /= -total
        variances = (-1.0 - residuals) * residuals
        residuals.reshape(-1)[observed] += 1.0
        return RowTerms(residuals, variances, 2 * (np.log(total) - eta.reshape(-1)[observed])[None])

    def null_intercepts(self, y: Array, shares: Floats) -> Floats:
        logs = np.log(np.maximum(np.bincount(y, shares, self.n_predictors), _LEAST_SHARE))
        return logs - logs.mean()

    def rarest_count(self, y: Array) -> int:
        return int(np.bincount(y, minlength=self.n_predictors).min())

    def gains(self, move: Floats, y: Array) -> Floats:
        return move[y, np.arange(len(y))] - move

    def hessian_factors(self, eta: Floats) -> Floats:
        means = np.exp(eta - eta.max(axis=0))
        return means / means.sum(axis=0)

    def hessian(self, products: Floats) -> Floats:
        # Means sum to 1, so a class's own block is the sum of its blocks with the others.
        count, own = self.n_predictors, np.arange(self.n_predictors)
        blocks = products.reshape(count, len(products) // count, count, -1)
        blocks[own, :, own] = 0.0
        blocks[own, :, own] = -blocks.sum(axis=2)
        return -products
