"""The summary of the rows from which a linear fit follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastreg.data.parts import Floats, Mask

_SAME = 1e-10
_TRIANGLE = np.tri(128, dtype=bool)
_DRIFT = 4  # how far a sum's shift may inflate a sum of squares


@dataclass(frozen=True)
class Moments:
    """Weighted cross-products of the columns [1, predictors, response], each less its shift."""

    products: Floats
    shift: Floats
    nobs: int  # rows of positive weight
    log_weights: float  # the sum of their logarithms
    error: Floats | None = None  # the length of any error in each column beyond its rounding

    @property
    def total_weight(self) -> float:
        return float(self.products[0, 0])

    @property
    def means(self) -> Floats:
        return self.shift + self.products[0] / self.total_weight

    @property
    def centred_sum_sq(self) -> Floats:
        sums = self.products[0]
        return np.maximum(self.products.diagonal() - sums * (sums / self.total_weight), 0.0)

    @property
    def norms(self) -> Floats:
        """The length of each weighted column, unshifted."""
        return np.hypot(np.sqrt(self.centred_sum_sq), self.means * np.sqrt(self.total_weight))

    def part(self, positions: Sequence[int]) -> Moments:
        """Return the moments of some columns, the constant first."""
        products = self.products[np.ix_(positions, positions)]
        error = None if self.error is None else self.error[list(positions)]
        return replace(self, products=products, shift=self.shift[list(positions)], error=error)

    def about(self, shift: Floats) -> Moments:
        """Return the same rows' moments about another shift."""
        if shift is self.shift:
            return self
        move, sums = self.shift - shift, self.products[0]
        cross = np.outer(move, sums + move * (self.total_weight / 2))
        return replace(self, products=self.products + cross + cross.T, shift=shift)

    def __add__(self, other: Moments) -> Moments:
        """Return the moments of both sets of rows, about a shift that stays near their mean."""
        heavy, light = (self, other) if self.total_weight >= other.total_weight else (other, self)
        is_shared = light.shift is heavy.shift or not light.nobs
        products = heavy.products + (light if is_shared else light.about(heavy.shift)).products
        nobs, log_weights = self.nobs + other.nobs, self.log_weights + other.log_weights
        total = Moments(products, heavy.shift, nobs, log_weights)
        if is_shared:
            return total
        far = (light.shift != heavy.shift) & (products.diagonal() > _DRIFT * total.centred_sum_sq)
        return total.about(np.where(far, total.means, total.shift)) if far.any() else total

    def matches(self, other: Moments) -> bool:
        """Say whether two summaries could be of the same rows, allowing for rounding."""
        if self.nobs != other.nobs or self.products.shape != other.products.shape:
            return False
        if abs(other.shift).sum() < abs(self.shift).sum():  # moving toward zero loses no digits
            return other.matches(self)
        lengths = np.sqrt(self.products.diagonal())
        difference = abs(other.about(self.shift).products - self.products)
        return bool((difference <= _SAME * np.outer(lengths, lengths)).all())


def symmetric(lower: Floats) -> Floats:
    """Complete a matrix of which only the lower triangle is meaningful."""
    return np.where(_triangle(len(lower)), lower, lower.T)


def _triangle(size: int) -> Mask:
    return _TRIANGLE[:size, :size] if size <= len(_TRIANGLE) else np.tri(size, dtype=bool)
