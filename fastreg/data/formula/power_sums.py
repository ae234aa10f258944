"""What scale() and poly() learn, in a form that adds up over the chunks of a stream.

Sums of powers add, but recovering a basis from them cancels many digits. So each chunk finds its
own recurrence, which is stable, and only that is turned into sums, in very long decimals.
"""

from __future__ import annotations

import decimal
import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from fastreg.data.formula import bases
from fastreg.data.formula.bases import Blocks, Spread
from fastreg.kernels.polynomial import STEP_SIZE

_FEW_VALUES = 8  # for each degree; so few distinct values are summed one by one


def _digits(degree: int) -> Any:
    """Each power can cancel the 16 digits of an offset, and as many of an outlier."""
    return decimal.localcontext(
        prec=64 * (degree + 1), Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN
    )


@dataclass(frozen=True)
class PowerSums:
    degree: int
    sums: Sequence[Decimal]  # of the powers 0 to 2 * degree + 1
    low: float
    high: float
    distinct: frozenset[float]  # all the values, or else more than `degree` of them

    @classmethod
    def of(cls, blocks: Blocks, degree: int, subject: str) -> PowerSums:
        distinct, low, high = np.empty(0), math.inf, -math.inf
        few = _FEW_VALUES * (degree + 1)
        for block in blocks():
            low, high = min(low, float(block.min())), max(high, float(block.max()))
            for values in block[: 2 * few], block:
                distinct = np.union1d(distinct, values) if len(distinct) <= few else distinct
        with _digits(degree):
            if len(distinct) > few:
                sums = _sums_of_basis(bases.learn_polynomials(blocks, degree, subject))
            else:
                counts = np.zeros(len(distinct), np.int64)
                for block in blocks():
                    counts += np.bincount(distinct.searchsorted(block), minlength=len(distinct))
                sums = _sums_of_values(distinct.tolist(), counts.tolist(), degree)
        return cls(degree, sums, low, high, frozenset(distinct[: degree + 1].tolist()))

    def __add__(self, other: PowerSums) -> PowerSums:
        with _digits(self.degree):
            sums = [mine + theirs for mine, theirs in zip(self.sums, other.sums, strict=True)]
        distinct = frozenset(sorted(self.distinct | other.distinct)[: self.degree + 1])
        low, high = min(self.low, other.low), max(self.high, other.high)
        return PowerSums(self.degree, sums, low, high, distinct)

    def spread(self, subject: str) -> Spread:
        if len(self.distinct) < 2:
            values = [np.array([*self.distinct])] * len(self.distinct)
            return bases.learn_spread(lambda: values, subject)._replace(n=round(self.sums[0]))
        with _digits(self.degree):
            n, total, squares = self.sums[:3]
            sd = ((squares - total * total / n) / (n - 1)).sqrt()
            return Spread(round(n), float(total / n), float(sd), self.low, self.high)

    def polynomials(self, subject: str) -> tuple[float, ...]:
        """Return what `learn_polynomials` would, by Chebyshev's algorithm."""
        bases.check_distinct(lambda: [np.array([*self.distinct])], self.degree, subject)
        centre, scale = bases.centre_and_scale(self.spread(subject))
        steps: list[float] = []
        with _digits(self.degree):
            # Each line has the sums of one polynomial in x times the powers of x.
            line, last, last_ratio = list(self.sums), [Decimal(0)] * len(self.sums), Decimal(0)
            last_norm = Fraction(1)
            for k in range(self.degree + 1):
                if not 1e-250 < (norm := line[k] * Decimal(scale) ** (2 * k)) < 1e300:
                    raise bases.unstable(subject)
                ratio = line[k + 1] / line[k]
                a, b = ratio - last_ratio, line[k] / last[k - 1] if k else Decimal(0)
                middle = Fraction((a - Decimal(centre)) * Decimal(scale))
                steps += bases.step_of(middle, Fraction(norm), last_norm)
                following = [line[j + 1] - a * line[j] - b * last[j] for j in range(len(line) - 1)]
                line, last, last_ratio, last_norm = following, line, ratio, Fraction(norm)
        return centre, scale, *steps


def _sums_of_values(values: Sequence[float], counts: Sequence[int], degree: int) -> list[Decimal]:
    terms, sums = list(map(Decimal, counts)), []
    for _ in range(2 * degree + 2):
        sums.append(sum(terms, Decimal(0)))
        terms = [term * Decimal(value) for term, value in zip(terms, values, strict=True)]
    return sums


def _sums_of_basis(basis: Sequence[float]) -> list[Decimal]:
    """Multiply by x again and again in that basis. Only the constant's share adds up."""
    centre, scale, *steps = map(Decimal, basis)
    lines = [steps[i : i + STEP_SIZE] for i in range(0, len(steps), STEP_SIZE)]
    a = [centre + (line[0] + line[1]) / scale for line in lines]
    b = [*((line[2] + line[3]) / scale**2 for line in lines), Decimal(0)]
    shares, sums = [lines[0][2] + lines[0][3], *[Decimal(0)] * len(lines)], []
    for _ in range(2 * len(lines)):
        sums.append(shares[0])
        shares[:-1] = [
            shares[k - 1] + a[k] * shares[k] + b[k + 1] * shares[k + 1] for k in range(len(lines))
        ]
    return sums
