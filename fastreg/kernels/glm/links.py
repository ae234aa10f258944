"""Link functions, as scalar mathematics.

Each function uses only operators and the primitives of `xp`: exp, expm1, log, sqrt, erfc, where,
minimum and maximum. None branches or calls another, so one source serves vector instructions,
NumPy arrays and a GPU's scalars. Kernels know a link by its place in LINKS.

An inverse link returns μ, 1 − μ and dμ/dη. The second is computed by itself, since subtraction
would leave no digits in the upper tail. Tails stop near 1e-200, where a weight can still be
divided by.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Inverse = tuple[Any, Any, Any]


_FARTHEST = 460.0


_FARTHEST_NORMAL = 30.0


_LOG_OF_FARTHEST = math.log(_FARTHEST)


_ROOT_OF_HALF = math.sqrt(0.5)


_NORMAL_PEAK = 1 / math.sqrt(math.tau)


_LOGITS_PER_PROBIT = 1.9


def inverse_of_logit(xp: Any, eta: Any) -> Inverse:
    odds = xp.exp(-xp.minimum(abs(eta), _FARTHEST))
    larger = 1.0 / (1.0 + odds)
    smaller = odds * larger
    mean, rest = xp.where(eta < 0.0, smaller, larger), xp.where(eta < 0.0, larger, smaller)
    return mean, rest, smaller * larger


def inverse_of_probit(xp: Any, eta: Any) -> Inverse:
    distance = xp.minimum(abs(eta), _FARTHEST_NORMAL)
    smaller = 0.5 * xp.erfc(distance * _ROOT_OF_HALF)
    larger = 1.0 - smaller
    mean, rest = xp.where(eta < 0.0, smaller, larger), xp.where(eta < 0.0, larger, smaller)
    return mean, rest, _NORMAL_PEAK * xp.exp(-0.5 * distance * distance)


def inverse_of_cloglog(xp: Any, eta: Any) -> Inverse:
    hazard = xp.exp(xp.minimum(xp.maximum(eta, -_FARTHEST), _LOG_OF_FARTHEST))
    rest = xp.exp(-hazard)
    return -xp.expm1(-hazard), rest, hazard * rest


def inverse_of_log(xp: Any, eta: Any) -> Inverse:
    mean = xp.exp(xp.maximum(eta, -_FARTHEST))
    return mean, 1.0 - mean, mean


def inverse_of_identity(xp: Any, eta: Any) -> Inverse:
    return eta, 1.0 - eta, 1.0


def inverse_of_reciprocal(xp: Any, eta: Any) -> Inverse:
    mean = 1.0 / eta
    return mean, 1.0 - mean, -mean * mean


def inverse_of_sqrt(xp: Any, eta: Any) -> Inverse:
    return eta * eta, 1.0 - eta * eta, 2.0 * eta


def logit(xp: Any, mean: Any) -> Any:
    return xp.log(mean / (1.0 - mean))


def rough_probit(xp: Any, mean: Any) -> Any:
    return xp.log(mean / (1.0 - mean)) / _LOGITS_PER_PROBIT


def cloglog(xp: Any, mean: Any) -> Any:
    return xp.log(-xp.log(1.0 - mean))


def log(xp: Any, mean: Any) -> Any:
    return xp.log(mean)


def identity(xp: Any, mean: Any) -> Any:
    return mean


def reciprocal(xp: Any, mean: Any) -> Any:
    return 1.0 / mean


def sqrt(xp: Any, mean: Any) -> Any:
    return xp.sqrt(mean)


class Link(NamedTuple):
    name: str
    inverse: Callable[[Any, Any], Inverse]
    forward: Callable[[Any, Any], Any]  # only for starting values, so it may be rough
    above: float = -math.inf  # what a valid predictor exceeds


LOGIT, PROBIT, CLOGLOG, LOG, IDENTITY, INVERSE, SQRT = range(7)  # those up to LOG have no units


LINKS = (
    Link("logit", inverse_of_logit, logit),
    Link("probit", inverse_of_probit, rough_probit),
    Link("cloglog", inverse_of_cloglog, cloglog),
    Link("log", inverse_of_log, log),
    Link("identity", inverse_of_identity, identity),
    Link("inverse", inverse_of_reciprocal, reciprocal),
    Link("sqrt", inverse_of_sqrt, sqrt, above=0.0),
)


LinkName = Literal["logit", "probit", "cloglog", "log", "identity", "inverse", "sqrt"]
