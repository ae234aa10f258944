"""A numeric column's spread and orthogonal polynomials, from its values or its sums of powers."""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats
from fastreg.kernels.rows import polynomial

_ORTHOGONALITY = 1e-10  # the largest error allowed in the basis's cross-products

Blocks = Callable[[], Iterable[Floats]]  # each call goes through a column's present values


class Spread(NamedTuple):
    n: float
    mean: float
    sd: float
    min: float
    max: float


class Basis(NamedTuple):
    """Polynomials in t = (x − centre)·scale, where pₖ₊₁ = (t − aₖ)pₖ − bₖpₖ₋₁ and p₀ = 1."""

    centre: float
    scale: float  # a power of two
    recurrence: Floats  # (degree + 1, STEP_SIZE): aₖ and bₖ in double-double, and 1/‖pₖ‖

    def evaluate(self, x: Floats) -> Floats:
        """Return the (n, degree) values of pₖ/‖pₖ‖, for k from 1."""
        columns = np.empty((len(self.recurrence) - 1, len(x)))
        polynomial.evaluate(np.ascontiguousarray(x), *self, polynomial.workspace(), columns)
        return columns.T

    def slopes(self, x: Floats) -> Floats:
        """Return the derivatives of `evaluate`, by differentiating the recurrence."""
        a, _, b, _, inverse_norms = self.recurrence.T
        t, values = (x - self.centre) * self.scale, self.evaluate(x).T / inverse_norms[1:, None]
        slopes = [0.0 * t, 0.0 * t + self.scale]
        for k, own in enumerate(values[:-1], 1):
            slopes.append(self.scale * own + (t - a[k]) * slopes[k] - b[k] * slopes[k - 1])
        return np.transpose(slopes[1:]) * inverse_norms[1:]


def learn_spread(blocks: Blocks, subject: str) -> Spread:
    n, total, low, high = 0, 0.0, math.inf, -math.inf
    for block in blocks():
        n, total = n + block.size, total + float(block.sum())
        low, high = min(low, float(block.min())), max(high, float(block.max()))
    if not n:
        raise ValueError(f"{subject} has no values that are not missing; remove it.")
    if low == high:
        return Spread(n, low, 0.0, low, high)
    mean, unit = total / n, high - low  # in this unit, squares neither overflow nor vanish
    squares = sum(float(np.square((block - mean) / unit).sum()) for block in blocks())
    return Spread(n, mean, unit * math.sqrt(squares / (n - 1)), low, high)


def learn_polynomials(blocks: Blocks, degree: int, subject: str) -> Basis:
    """Return the polynomials that are orthogonal on the values, by Stieltjes' procedure.

    A pass for each degree gives aₖ = Σtpₖ²/Σpₖ² and bₖ = Σpₖ²/Σpₖ₋₁², and so the next polynomial.
    """
    _check_distinct(blocks, degree, subject)
    centre, scale = _centre_and_scale(learn_spread(blocks, subject))
    recurrence = np.zeros((degree + 1, polynomial.STEP_SIZE))
    work, last_norm = polynomial.workspace(), Fraction(1)
    for k in range(degree + 1):
        sums = np.zeros((4, polynomial.LANES))
        for block in blocks():
            x = np.ascontiguousarray(block)
            polynomial.add_sums(x, centre, scale, recurrence[:k], work, sums)
        if not (np.abs(sums).max() < 1e300 and sums[0].max() > 1e-250):
            raise _unstable(subject)
        norm, moment = _exact_sum(sums[:2]), _exact_sum(sums[2:])
        recurrence[k] = _step_of(moment / norm, norm, last_norm)
        last_norm = norm
    basis = Basis(centre, scale, recurrence)
    _check_orthogonal(blocks, basis, degree, subject)
    return basis


def _centre_and_scale(spread: Spread) -> tuple[float, float]:
    return spread.mean, math.ldexp(1.0, -math.frexp(spread.sd)[1])


def _step_of(middle: Fraction, norm: Fraction, last_norm: Fraction) -> tuple[float, ...]:
    """Return a row of the recurrence, from a polynomial's weighted mean and sum of squares."""
    return *_split(middle), *_split(norm / last_norm), float(norm) ** -0.5


def _exact_sum(parts: Floats) -> Fraction:
    addends = parts.ravel().tolist()
    high = math.fsum(addends)
    return Fraction(high) + Fraction(math.fsum([*addends, -high]))


def _split(number: Fraction) -> tuple[float, float]:
    high = float(number)
    return high, float(number - Fraction(high))


def _check_distinct(blocks: Blocks, degree: int, subject: str) -> None:
    distinct = np.empty(0)
    for block in blocks():
        distinct = np.union1d(distinct, block)
        if distinct.size > degree:
            return
    raise ValueError(
        f"{subject} needs more distinct values than its degree, {degree}, but has "
        f"{distinct.size}. Lower the degree."
    )


def _check_orthogonal(blocks: Blocks, basis: Basis, degree: int, subject: str) -> None:
    error = -np.eye(degree)
    for columns in map(basis.evaluate, blocks()):
        error += np.einsum("ij,ik->jk", columns, columns)  # no BLAS, whose threads would linger
    if not np.abs(error).max() < _ORTHOGONALITY:
        raise _unstable(subject)


def _unstable(subject: str) -> ValueError:
    return ValueError(
        f"{subject} cannot be computed accurately: the values are too unevenly spread for that "
        "degree. Lower it, or even them out first, as in poly(log(x), 5)."
    )


_FEW_VALUES = 8  # for each degree; so few distinct values are summed one by one


def _digits(degree: int) -> AbstractContextManager[decimal.Context]:
    """Each power can cancel the 16 digits of an offset, and as many of an outlier."""
    return decimal.localcontext(
        prec=64 * (degree + 1), Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN
    )


@dataclass(frozen=True)
class PowerSums:
    """Σxʲ in enough digits to survive cancellation. Unlike a basis, these add up over chunks."""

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
                sums = _sums_of_basis(learn_polynomials(blocks, degree, subject))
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
            return learn_spread(lambda: values, subject)._replace(n=round(self.sums[0]))
        with _digits(self.degree):
            n, total, squares = self.sums[:3]
            sd = ((squares - total * total / n) / (n - 1)).sqrt()
            return Spread(round(n), float(total / n), float(sd), self.low, self.high)

    def polynomials(self, subject: str) -> Basis:
        """Return what `learn_polynomials` would, by Chebyshev's algorithm."""
        _check_distinct(lambda: [np.array([*self.distinct])], self.degree, subject)
        centre, scale = _centre_and_scale(self.spread(subject))
        steps = []
        with _digits(self.degree):
            # The mixed moments Σ pₖ(x) xʲ, by j, for this polynomial and the one before.
            row, last, last_ratio = list(self.sums), [Decimal(0)] * len(self.sums), Decimal(0)
            last_norm = Fraction(1)
            for k in range(self.degree + 1):
                if not 1e-250 < (norm := row[k] * Decimal(scale) ** (2 * k)) < 1e300:
                    raise _unstable(subject)
                ratio = row[k + 1] / row[k]
                a, b = ratio - last_ratio, row[k] / last[k - 1] if k else Decimal(0)
                middle = Fraction((a - Decimal(centre)) * Decimal(scale))
                steps.append(_step_of(middle, Fraction(norm), last_norm))
                following = [row[j + 1] - a * row[j] - b * last[j] for j in range(len(row) - 1)]
                row, last, last_ratio, last_norm = following, row, ratio, Fraction(norm)
        return Basis(centre, scale, np.array(steps))


def _sums_of_values(values: Sequence[float], counts: Sequence[int], degree: int) -> list[Decimal]:
    terms, sums = list(map(Decimal, counts)), []
    for _ in range(2 * degree + 2):
        sums.append(sum(terms, Decimal(0)))
        terms = [term * Decimal(value) for term, value in zip(terms, values, strict=True)]
    return sums


def _sums_of_basis(basis: Basis) -> list[Decimal]:
    """Return the sums of powers of the values that gave this basis.

    Each xʲ is expanded in the basis. By orthogonality only its constant term adds up over the
    values.
    """
    centre, scale = Decimal(basis.centre), Decimal(basis.scale)
    steps = [list(map(Decimal, step)) for step in basis.recurrence.tolist()]
    a = [centre + (step[0] + step[1]) / scale for step in steps]
    b = [*((step[2] + step[3]) / scale**2 for step in steps), Decimal(0)]
    shares, sums = [steps[0][2] + steps[0][3], *[Decimal(0)] * len(steps)], []
    for _ in range(2 * len(steps)):
        sums.append(shares[0])
        shares[:-1] = [
            shares[k - 1] + a[k] * shares[k] + b[k + 1] * shares[k + 1] for k in range(len(steps))
        ]
    return sums
