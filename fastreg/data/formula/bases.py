"""What a formula learns from a numeric column: its moments, and its orthogonal polynomials."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats
from fastreg.kernels import polynomial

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
