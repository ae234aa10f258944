"""The loss of one row, given its K linear predictors: a family's, or the multinomial.

Predictors η are (K, n). Under a canonical link, half the deviance has the gradient μ − y in η, and
the Hessian V(μ).
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple, Protocol

import numpy as np

from fastreg.core.family import ARRAYS, LinkedFamily
from fastreg.data.parts import Array, Floats, Mask
from fastreg.kernels.glm.families import Distribution
from fastreg.kernels.glm.links import LINKS

_FARTHEST = 450.0  # a predictor, just short of where the links' tails stop
_LEAST_SHARE = 1e-20  # at which a class that has no weight starts
_LEAST_PROBABILITY = 1e-5  # as in cv.glmnet, so that one sure mistake does not decide
_UNPREDICTABLE = 2000  # rows, from which np.where's mispredicted branches cost more than calls


def _where(condition: Mask, first: Floats, second: Floats | float) -> Floats:
    """Do as np.where does on float64, by masking the bits: three times as fast on random rows."""
    if condition.size < _UNPREDICTABLE:
        return np.where(condition, first, second)
    other = np.asarray(second).view(np.int64)
    bits = first.view(np.int64) ^ other
    bits *= condition
    bits ^= other
    return bits.view(float)


_XP = SimpleNamespace(**vars(ARRAYS) | {"where": _where})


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
        self._distribution = distribution or family.distribution
        self._link, self._has_tails = LINKS[family.link_code], family.is_logarithmic

    def terms(self, eta: Floats, y: Array) -> RowTerms:
        """Call this with floating-point warnings off."""
        may_be_far = self._has_tails and np.vdot(eta, eta) > _FARTHEST**2  # the cheaper test
        if may_be_far and abs(eta).max() > _FARTHEST:
            # The deviance goes on along its tangent, so that it stays finite and convex.
            near = eta.clip(-_FARTHEST, _FARTHEST)
            residuals, variances, deviances = self.terms(near, y)
            return RowTerms(residuals, variances, deviances - 2 * residuals * (eta - near))
        mean, rest, _ = self._link.inverse(_XP, eta)
        at = _XP, y, mean, rest, self._family.parameter
        residuals, variances = self._distribution.error(*at)
        if isinstance(variances, float):
            variances = np.full(eta.shape, variances)
        return RowTerms(residuals, variances, self._distribution.deviance(*at))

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
        # Under the canonical link, dμ/dη is V(μ). It is a number if it does not vary.
        return np.sqrt(self._link.inverse(_XP, np.minimum(eta, _FARTHEST, out=eta))[2], out=eta)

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
