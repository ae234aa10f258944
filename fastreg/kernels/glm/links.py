"""Link functions η = g(μ), as scalar mathematics.

Each function uses only operators and the `Scalars` in `xp`. None branches or calls another, so one
source serves vector instructions, NumPy arrays and a GPU's scalars. Kernels know a link by its
place in LINKS.

An inverse link returns μ, 1 − μ and dμ/dη. The second is computed by itself, since subtraction
would leave no digits in the upper tail. Tails stop near 1e-200, where a weight can still be divided
by.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

Real = Any  # a float, a NumPy array or a `simd.Value`, which share only their operators
Inverse = tuple[Real, Real, Real]

_FARTHEST = 460.0
_FARTHEST_NORMAL = 30.0
_LOG_OF_FARTHEST = math.log(_FARTHEST)
_ROOT_OF_HALF = math.sqrt(0.5)
_NORMAL_PEAK = 1 / math.sqrt(math.tau)
_LOGITS_PER_PROBIT = 1.9


class Scalars(Protocol):
    """The functions that families and links may call. Each works element by element."""

    def exp(self, x: Real, /) -> Real: ...
    def expm1(self, x: Real, /) -> Real: ...
    def log(self, x: Real, /) -> Real: ...
    def sqrt(self, x: Real, /) -> Real: ...
    def erfc(self, x: Real, /) -> Real: ...
    def minimum(self, x: Real, bound: Real, /) -> Real: ...
    def maximum(self, x: Real, bound: Real, /) -> Real: ...
    def where(self, condition: Real, if_true: Real, if_false: Real, /) -> Real: ...


def inverse_of_logit(xp: Scalars, eta: Real) -> Inverse:
    """μ = 1 / (1 + exp(−η))."""
    odds = xp.exp(-xp.minimum(abs(eta), _FARTHEST))
    larger = 1.0 / (1.0 + odds)
    smaller = odds * larger
    mean, rest = xp.where(eta < 0.0, smaller, larger), xp.where(eta < 0.0, larger, smaller)
    return mean, rest, smaller * larger


def inverse_of_probit(xp: Scalars, eta: Real) -> Inverse:
    """μ = Φ(η)."""
    distance = xp.minimum(abs(eta), _FARTHEST_NORMAL)
    smaller = 0.5 * xp.erfc(distance * _ROOT_OF_HALF)
    larger = 1.0 - smaller
    mean, rest = xp.where(eta < 0.0, smaller, larger), xp.where(eta < 0.0, larger, smaller)
    return mean, rest, _NORMAL_PEAK * xp.exp(-0.5 * distance * distance)


def inverse_of_cloglog(xp: Scalars, eta: Real) -> Inverse:
    """μ = 1 − exp(−exp(η))."""
    hazard = xp.exp(xp.minimum(xp.maximum(eta, -_FARTHEST), _LOG_OF_FARTHEST))
    rest = xp.exp(-hazard)
    return -xp.expm1(-hazard), rest, hazard * rest


def inverse_of_log(xp: Scalars, eta: Real) -> Inverse:
    mean = xp.exp(xp.maximum(eta, -_FARTHEST))
    return mean, 1.0 - mean, mean


def inverse_of_identity(xp: Scalars, eta: Real) -> Inverse:
    return eta, 1.0 - eta, 1.0


def inverse_of_reciprocal(xp: Scalars, eta: Real) -> Inverse:
    mean = 1.0 / eta
    return mean, 1.0 - mean, -mean * mean


def inverse_of_reciprocal_square(xp: Scalars, eta: Real) -> Inverse:
    """μ = 1 / √η, which is given η's sign so that a mean out of range can be told."""
    mean = xp.sqrt(abs(eta)) / eta
    return mean, 1.0 - mean, -0.5 * mean / eta


def inverse_of_sqrt(xp: Scalars, eta: Real) -> Inverse:
    return eta * eta, 1.0 - eta * eta, 2.0 * eta


def logit(xp: Scalars, mean: Real) -> Real:
    return xp.log(mean / (1.0 - mean))


def rough_probit(xp: Scalars, mean: Real) -> Real:
    return xp.log(mean / (1.0 - mean)) / _LOGITS_PER_PROBIT


def cloglog(xp: Scalars, mean: Real) -> Real:
    return xp.log(-xp.log(1.0 - mean))


def log(xp: Scalars, mean: Real) -> Real:
    return xp.log(mean)


def identity(xp: Scalars, mean: Real) -> Real:
    return mean


def reciprocal(xp: Scalars, mean: Real) -> Real:
    return 1.0 / mean


def reciprocal_square(xp: Scalars, mean: Real) -> Real:
    return 1.0 / (mean * mean)


def sqrt(xp: Scalars, mean: Real) -> Real:
    return xp.sqrt(mean)


class Link(NamedTuple):
    name: str
    inverse: Callable[[Scalars, Real], Inverse]
    forward: Callable[[Scalars, Real], Real]  # only for starting values, so it may be rough
    bend: Callable[[Real, Real], Real]  # the derivative of log |dμ/dη|, from η and μ
    above: float = -math.inf  # what a valid predictor exceeds
    has_pole: bool = False  # at zero, on each side of which the mean falls as the predictor rises


# Those up to LOG have no units.
LOGIT, PROBIT, CLOGLOG, LOG, IDENTITY, INVERSE, SQRT, INVERSE_SQUARED = range(8)


LINKS = (
    Link("logit", inverse_of_logit, logit, lambda eta, mean: 1 - 2 * mean),
    Link("probit", inverse_of_probit, rough_probit, lambda eta, mean: -eta),
    Link("cloglog", inverse_of_cloglog, cloglog, lambda eta, mean: 1 - math.e ** eta.clip(max=9)),
    Link("log", inverse_of_log, log, lambda eta, mean: 1.0),
    Link("identity", inverse_of_identity, identity, lambda eta, mean: 0.0),
    Link("inverse", inverse_of_reciprocal, reciprocal, lambda eta, mean: -2 * mean, has_pole=True),
    Link("sqrt", inverse_of_sqrt, sqrt, lambda eta, mean: 1 / eta, above=0.0),
    Link(
        "1/mu^2", inverse_of_reciprocal_square, reciprocal_square, lambda eta, mean: -1.5 / eta,
        has_pole=True,
    ),
)  # fmt: skip


LinkName = Literal["logit", "probit", "cloglog", "log", "identity", "inverse", "sqrt", "1/mu^2"]
