"""What a formula learns from a numeric column: its moments, and its orthogonal polynomials."""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.parts import Floats
from fastreg.kernels.rows import polynomial
from fastreg.kernels.rows.polynomial import STEP_SIZE

MAX_DEGREE = 100
_ORTHOGONALITY = 1e-10  # the largest error allowed in the basis's cross-products

Blocks = Callable[[], Iterable[Floats]]  # each call goes through a column's present values


class Spread(NamedTuple):
    n: float
    mean: float
    sd: float
    min: float
    max: float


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


def learn_polynomials(blocks: Blocks, degree: int, subject: str) -> tuple[float, ...]:
    """Return a centre, a scale, and for each degree a row of the recurrence (see the kernel).

    This is Stieltjes' procedure: each polynomial's sums give the step to the next.
    """
    check_distinct(blocks, degree, subject)
    centre, scale = centre_and_scale(learn_spread(blocks, subject))
    recurrence = np.zeros((degree + 1, polynomial.STEP_SIZE))
    work, last_norm = polynomial.workspace(), Fraction(1)
    for k in range(degree + 1):
        sums = np.zeros((4, polynomial.LANES))
        for block in blocks():
            x = np.ascontiguousarray(block)
            polynomial.add_sums(x, centre, scale, recurrence[:k], work, sums)
        if not (np.abs(sums).max() < 1e300 and sums[0].max() > 1e-250):
            raise unstable(subject)
        norm, moment = _exact_sum(sums[:2]), _exact_sum(sums[2:])
        recurrence[k] = step_of(moment / norm, norm, last_norm)
        last_norm = norm
    basis = (centre, scale, *recurrence.ravel().tolist())
    _check_orthogonal(blocks, basis, degree, subject)
    return basis


def centre_and_scale(spread: Spread) -> tuple[float, float]:
    return spread.mean, math.ldexp(1.0, -math.frexp(spread.sd)[1])


def step_of(middle: Fraction, norm: Fraction, last_norm: Fraction) -> tuple[float, ...]:
    """Return a row of the recurrence, from a polynomial's weighted mean and sum of squares."""
    return *_split(middle), *_split(norm / last_norm), float(norm) ** -0.5


def polynomials(basis: Sequence[float]) -> Callable[[Floats], Floats]:
    """Return the function that gives a learnt basis at any values, a column for each degree."""
    centre, scale, *steps = basis
    recurrence = np.reshape(steps, (-1, polynomial.STEP_SIZE))

    def evaluate(x: Floats) -> Floats:
        columns = np.empty((len(recurrence) - 1, len(x)))
        x = np.ascontiguousarray(x)
        polynomial.evaluate(x, centre, scale, recurrence, polynomial.workspace(), columns)
        return columns.T

    return evaluate


def _exact_sum(parts: Floats) -> Fraction:
    addends = parts.ravel().tolist()
    high = math.fsum(addends)
    return Fraction(high) + Fraction(math.fsum([*addends, -high]))


def _split(number: Fraction) -> tuple[float, float]:
    high = float(number)
    return high, float(number - Fraction(high))


def check_distinct(blocks: Blocks, degree: int, subject: str) -> None:
    distinct = np.empty(0)
    for block in blocks():
        distinct = np.union1d(distinct, block)
        if distinct.size > degree:
            return
    raise ValueError(
        f"{subject} needs more distinct values than its degree, {degree}, but has "
        f"{distinct.size}. Lower the degree."
    )


def _check_orthogonal(blocks: Blocks, basis: Sequence[float], degree: int, subject: str) -> None:
    error = -np.eye(degree)
    for columns in map(polynomials(basis), blocks()):
        error += np.einsum("ij,ik->jk", columns, columns)  # no BLAS, whose threads would linger
    if not np.abs(error).max() < _ORTHOGONALITY:
        raise unstable(subject)


def unstable(subject: str) -> ValueError:
    return ValueError(
        f"{subject} cannot be computed accurately: the values are too unevenly spread for that "
        "degree. Lower it, or even them out first, as in poly(log(x), 5)."
    )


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

    def polynomials(self, subject: str) -> tuple[float, ...]:
        """Return what `learn_polynomials` would, by Chebyshev's algorithm."""
        check_distinct(lambda: [np.array([*self.distinct])], self.degree, subject)
        centre, scale = centre_and_scale(self.spread(subject))
        steps: list[float] = []
        with _digits(self.degree):
            # Each line has the sums of one polynomial in x times the powers of x.
            line, last, last_ratio = list(self.sums), [Decimal(0)] * len(self.sums), Decimal(0)
            last_norm = Fraction(1)
            for k in range(self.degree + 1):
                if not 1e-250 < (norm := line[k] * Decimal(scale) ** (2 * k)) < 1e300:
                    raise unstable(subject)
                ratio = line[k + 1] / line[k]
                a, b = ratio - last_ratio, line[k] / last[k - 1] if k else Decimal(0)
                middle = Fraction((a - Decimal(centre)) * Decimal(scale))
                steps += step_of(middle, Fraction(norm), last_norm)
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
