"""Families and links as scalar mathematics.

Each function uses only operators and the primitives of `xp`: exp, expm1, log, sqrt, erfc, where,
minimum and maximum. None branches or calls another, so one source serves vector instructions,
NumPy arrays and a GPU's scalars. Kernels know a family or a link by its place in the tuples below.

A link's inverse returns the mean, one minus the mean, and the mean's derivative. The second is
computed by itself, since subtraction would leave no digits in the upper tail. Tails stop near
1e-200, where a weight can still be divided by.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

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


def binomial_error(xp: Any, y: Any, mean: Any, rest: Any) -> tuple[Any, Any]:
    return y * rest - (1.0 - y) * mean, mean * rest


def poisson_error(xp: Any, y: Any, mean: Any, rest: Any) -> tuple[Any, Any]:
    return y - mean, mean


def gamma_error(xp: Any, y: Any, mean: Any, rest: Any) -> tuple[Any, Any]:
    return y - mean, mean * abs(mean)


def gaussian_error(xp: Any, y: Any, mean: Any, rest: Any) -> tuple[Any, Any]:
    return y - mean, 1.0


def bernoulli_deviance(xp: Any, y: Any, mean: Any, rest: Any) -> Any:
    return -2.0 * xp.log(xp.where(y > 0.0, mean, rest))


def binomial_deviance(xp: Any, y: Any, mean: Any, rest: Any) -> Any:
    successes = y * xp.log(xp.where(y > 0.0, y / mean, 1.0))
    return 2.0 * (successes + (1.0 - y) * xp.log(xp.where(y < 1.0, (1.0 - y) / rest, 1.0)))


def poisson_deviance(xp: Any, y: Any, mean: Any, rest: Any) -> Any:
    return 2.0 * (y * xp.log(xp.where(y > 0.0, y / mean, 1.0)) - (y - mean))


def gamma_deviance(xp: Any, y: Any, mean: Any, rest: Any) -> Any:
    ratio = y / mean
    return 2.0 * ((ratio - 1.0) - xp.log(ratio))


def gaussian_deviance(xp: Any, y: Any, mean: Any, rest: Any) -> Any:
    return (y - mean) * (y - mean)


def halfway_start(xp: Any, y: Any, centre: Any) -> Any:
    return 0.5 * (y + centre)


def own_start(xp: Any, y: Any, centre: Any) -> Any:
    return xp.where(y > 0.0, y, centre)


class Distribution(NamedTuple):
    """`error` gives y less the mean, and the variance, which is positive if the mean is valid."""

    error: Callable[[Any, Any, Any, Any], tuple[Any, Any]]
    deviance: Callable[[Any, Any, Any, Any], Any]
    start: Callable[[Any, Any, Any], Any]  # a valid mean near y, given one that suits all rows


# Bernoulli is the binomial with only 0 and 1, which saves a logarithm.
BERNOULLI, BINOMIAL, POISSON, GAMMA, GAUSSIAN = range(5)
CANONICAL_LINKS = LOGIT, LOGIT, LOG, INVERSE, IDENTITY
DISTRIBUTIONS = (
    Distribution(binomial_error, bernoulli_deviance, halfway_start),
    Distribution(binomial_error, binomial_deviance, halfway_start),
    Distribution(poisson_error, poisson_deviance, halfway_start),
    Distribution(gamma_error, gamma_deviance, own_start),
    Distribution(gaussian_error, gaussian_deviance, own_start),
)


def row_values(
    inverse: Callable[..., Inverse], error: Callable[..., Any], deviance: Callable[..., Any]
) -> Callable[..., tuple[Any, ...]]:
    """Return a function that gives all that follows for a row from its predictor.

    That is the mean, variance and working weight, and the Pearson, deviance and working residuals.
    It also asks `xp` for sign.
    """

    def values(xp: Any, y: Any, weight: Any, eta: Any) -> tuple[Any, ...]:
        mean, rest, slope = inverse(xp, eta)
        residual, variance = error(xp, y, mean, rest)
        size = xp.sqrt(xp.maximum(weight * deviance(xp, y, mean, rest), 0.0))
        variance = variance + 0.0 * eta
        return (
            mean,
            variance,
            weight * slope / variance * slope,
            residual * xp.sqrt(weight / variance),
            xp.sign(residual) * size,
            residual / slope,
        )

    return values
