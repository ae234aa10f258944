"""Every family of generalised linear model, each as one record in FAMILIES.

Nothing else in the package tests which family it has: it asks the record. Functions that take `xp`
are scalar mathematics under the rules of links.py, and are compiled. The others run in NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastreg.kernels.glm.links import (
    CLOGLOG,
    IDENTITY,
    INVERSE,
    LOG,
    LOGIT,
    PROBIT,
    SQRT,
    Inverse,
    Real,
    Scalars,
)

Floats = NDArray[np.float64]


class Distribution(NamedTuple):
    """What kernels compile. `rest` is 1 − μ, and `parameter` is the family's, given at run time."""

    # (xp, y, mean, rest, parameter) → y − μ and V(μ), which is positive just where μ is valid
    error: Callable[[Scalars, Real, Real, Real, Real], tuple[Real, Real]]
    # (xp, y, mean, rest, parameter) → the unit deviance
    deviance: Callable[[Scalars, Real, Real, Real, Real], Real]
    # (xp, y, centre) → a valid mean near y, given one that suits all rows
    start: Callable[[Scalars, Real, Real], Real]
    canonical_link: int | None  # under which Fisher scoring is Newton's method, if LINKS has it


class Support(NamedTuple):
    """The closed interval of valid responses, and how an error describes it."""

    lowest: float
    highest: float
    requirement: str


class Likelihood(NamedTuple):
    """The log-likelihood is `constant` summed over the rows, plus `of_deviance`."""

    # (y, weights, trials, parameter) → Σ of the terms that have neither mean nor dispersion. Equal
    # responses may have been merged, with their weights added; `trials` is then empty.
    constant: Callable[[Floats, Floats, Floats, float], float]
    # (deviance, nobs, total weight) → the rest, with any dispersion taken from the deviance as in R
    of_deviance: Callable[[float, int, float], float]
    has_precisions: bool  # weights divide variances rather than count rows, which adds Σ log(w) / 2


# (y, η) → a row's score and its observed information, made positive
Derivatives = Callable[[Floats, Floats], tuple[Floats, Floats]]
# (mean, weight, variance, distance) → the chances of a response that far below and above its mean
Tails = Callable[[Floats, Floats, Floats, Floats], tuple[Floats, Floats]]


@dataclass(frozen=True, eq=False)
class Family:
    """No member has a default, so a new family inherits no other's behaviour by accident."""

    name: str
    distribution: Distribution
    binary: Distribution  # the same, or a cheaper form for when every response is 0 or 1
    parameter: float  # such as a negative binomial's θ; zero if there is none
    support: Support
    links: tuple[int, ...]  # the default first
    concave_links: tuple[int, ...]  # under the others, IRLS is run from several starts
    edges: Mapping[int, Derivatives]  # by each link whose optimum can have a mean at its bound
    variance_power: float  # p, where V(μ) behaves as μᵖ near zero
    is_classifier: bool  # responses are shares of events, which labels or two counts may give
    fixed_dispersion: bool  # at 1, so that tests use z and χ²
    likelihood: Likelihood | None  # None for a quasi family
    tails: Tails | None  # by which check() judges single rows; None takes residuals as normal


def halfway_start(xp: Scalars, y: Real, centre: Real) -> Real:
    return 0.5 * (y + centre)


def own_start(xp: Scalars, y: Real, centre: Real) -> Real:
    return xp.where(y > 0.0, y, centre)


def at_unit_dispersion(deviance: float, nobs: int, weight: float) -> float:
    return -deviance / 2


def _poisson_peak(count: Floats) -> Floats:
    """Return the log-probability of a Poisson count whose mean is that count."""
    from scipy.special import gammaln, xlogy

    return xlogy(count, count) - count - gammaln(count + 1)


def gamma_tails(
    mean: Floats, weight: Floats, variance: Floats, distance: Floats
) -> tuple[Floats, Floats]:
    """Return the tails of the gamma distribution that has this mean and variance."""
    from scipy.special import gammainc, gammaincc

    shape, ratio = mean * mean / variance, distance / mean
    return gammainc(shape, shape * (1 - ratio)), gammaincc(shape, shape * (1 + ratio))


# Binomial: V(μ) = μ(1 − μ)


def binomial_error(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> tuple[Real, Real]:
    return y * rest - (1.0 - y) * mean, mean * rest


def binomial_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> Real:
    """2[y log(y/μ) + (1 − y) log((1 − y)/(1 − μ))]."""
    successes = y * xp.log(xp.where(y > 0.0, y / mean, 1.0))
    return 2.0 * (successes + (1.0 - y) * xp.log(xp.where(y < 1.0, (1.0 - y) / rest, 1.0)))


def bernoulli_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> Real:
    return -2.0 * xp.log(xp.where(y > 0.0, mean, rest))


def _binomial_constant(y: Floats, weights: Floats, trials: Floats, _: float) -> float:
    if len(y) <= 2 and not (y % 1).any():  # zeros and ones, which need no SciPy
        return 0.0
    n = trials if len(trials) else weights
    peaks = _poisson_peak(n * y) + _poisson_peak(n * (1 - y)) - _poisson_peak(n)
    return (weights / n * peaks).sum()


def _binomial_tails(
    mean: Floats, trials: Floats, variance: Floats, distance: Floats
) -> tuple[Floats, Floats]:
    from scipy.special import betainc

    low, high = np.floor(trials * (mean - distance)) + 1, np.ceil(trials * (mean + distance))
    return betainc(trials - low + 1, low, 1 - mean), betainc(high, trials - high + 1, mean)


def _log_binomial(y: Floats, eta: Floats) -> tuple[Floats, Floats]:
    odds = np.exp(eta) / -np.expm1(eta)
    return y - (1 - y) * odds, (1 - y) * odds * (1 + odds)


def _identity_binomial(y: Floats, eta: Floats) -> tuple[Floats, Floats]:
    up, down = y / eta, (1 - y) / (1 - eta)
    return up - down, up / eta + down / (1 - eta)


BINOMIAL = Family(
    name="binomial",
    distribution=Distribution(binomial_error, binomial_deviance, halfway_start, LOGIT),
    binary=Distribution(binomial_error, bernoulli_deviance, halfway_start, LOGIT),
    parameter=0.0,
    support=Support(
        0.0,
        1.0,
        "between 0 and 1. For counts, write cbind(successes, failures); for two codes, compare "
        "with the event, as in y == 2",
    ),
    links=(LOGIT, PROBIT, CLOGLOG, LOG, IDENTITY),
    concave_links=(LOGIT, PROBIT, CLOGLOG, LOG, IDENTITY),
    edges={LOG: _log_binomial, IDENTITY: _identity_binomial},
    variance_power=1.0,
    is_classifier=True,
    fixed_dispersion=True,
    likelihood=Likelihood(_binomial_constant, at_unit_dispersion, has_precisions=False),
    tails=_binomial_tails,
)


# Poisson: V(μ) = μ


def poisson_error(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> tuple[Real, Real]:
    return y - mean, mean


def poisson_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> Real:
    """2[y log(y/μ) − (y − μ)]."""
    return 2.0 * (y * xp.log(xp.where(y > 0.0, y / mean, 1.0)) - (y - mean))


def _poisson_constant(y: Floats, weights: Floats, trials: Floats, _: float) -> float:
    return (weights * _poisson_peak(y)).sum()


def _poisson_tails(
    mean: Floats, weight: Floats, variance: Floats, distance: Floats
) -> tuple[Floats, Floats]:
    from scipy.special import gammainc, pdtr

    low, high = np.floor(weight * (mean - distance)), np.ceil(weight * (mean + distance))
    return pdtr(low, weight * mean), gammainc(high, weight * mean)


def _identity_poisson(y: Floats, eta: Floats) -> tuple[Floats, Floats]:
    return y / eta - 1, y / eta**2


def _sqrt_poisson(y: Floats, eta: Floats) -> tuple[Floats, Floats]:
    return 2 * (y / eta - eta), 2 * (y / eta**2 + 1)


POISSON = Family(
    name="poisson",
    distribution=(_poisson := Distribution(poisson_error, poisson_deviance, halfway_start, LOG)),
    binary=_poisson,
    parameter=0.0,
    support=Support(0.0, math.inf, "zero or more"),
    links=(LOG, IDENTITY, SQRT, INVERSE),
    concave_links=(LOG, IDENTITY, SQRT),
    edges={IDENTITY: _identity_poisson, SQRT: _sqrt_poisson},
    variance_power=1.0,
    is_classifier=False,
    fixed_dispersion=True,
    likelihood=Likelihood(_poisson_constant, at_unit_dispersion, has_precisions=False),
    tails=_poisson_tails,
)


# Gamma: V(μ) = μ²


def gamma_error(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> tuple[Real, Real]:
    return y - mean, mean * abs(mean)


def gamma_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> Real:
    """2[(y − μ)/μ − log(y/μ)]."""
    ratio = y / mean
    return 2.0 * ((ratio - 1.0) - xp.log(ratio))


def _gamma_constant(y: Floats, weights: Floats, trials: Floats, _: float) -> float:
    return -(weights * np.log(y)).sum()


def _gamma_of_deviance(deviance: float, nobs: int, weight: float) -> float:
    if not deviance:
        return math.inf
    if (shape := weight / deviance) < 1e4:
        peak = shape * (math.log(shape) - 1) - math.lgamma(shape)
    else:  # Stirling's series, where that would cancel
        peak = math.log(shape / math.tau) / 2 - 1 / (12 * shape)
    return weight * (peak - 0.5)


GAMMA = Family(
    name="gamma",
    distribution=(_gamma := Distribution(gamma_error, gamma_deviance, own_start, INVERSE)),
    binary=_gamma,
    parameter=0.0,
    support=Support(math.ulp(0.0), math.inf, "above zero"),
    links=(INVERSE, LOG, IDENTITY, SQRT),
    concave_links=(INVERSE, LOG),
    edges={},
    variance_power=2.0,
    is_classifier=False,
    fixed_dispersion=False,
    likelihood=Likelihood(_gamma_constant, _gamma_of_deviance, has_precisions=False),
    tails=gamma_tails,
)


# Gaussian: V(μ) = 1


def gaussian_error(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> tuple[Real, Real]:
    return y - mean, 1.0


def gaussian_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> Real:
    return (y - mean) * (y - mean)


def _gaussian_of_deviance(deviance: float, nobs: int, weight: float) -> float:
    return -nobs / 2 * (math.log(math.tau * deviance / nobs) + 1) if deviance else math.inf


def _sqrt_gaussian(y: Floats, eta: Floats) -> tuple[Floats, Floats]:
    return 2 * eta * (y - eta**2), np.maximum(6 * eta**2 - 2 * y, eta**2 / 10)


GAUSSIAN = Family(
    name="gaussian",
    distribution=(_normal := Distribution(gaussian_error, gaussian_deviance, own_start, IDENTITY)),
    binary=_normal,
    parameter=0.0,
    support=Support(-math.inf, math.inf, "finite"),
    links=(IDENTITY, LOG, INVERSE, SQRT),
    concave_links=(IDENTITY,),
    edges={SQRT: _sqrt_gaussian},
    variance_power=0.0,
    is_classifier=False,
    fixed_dispersion=False,
    likelihood=Likelihood(lambda *_: 0.0, _gaussian_of_deviance, has_precisions=True),
    tails=None,
)


def _quasi(family: Family, tails: Tails | None) -> Family:
    name = f"quasi{family.name}"
    return replace(family, name=name, fixed_dispersion=False, likelihood=None, tails=tails)


FAMILIES = {
    family.name: family
    for family in (
        BINOMIAL,
        POISSON,
        GAMMA,
        GAUSSIAN,
        _quasi(BINOMIAL, None),
        _quasi(POISSON, gamma_tails),
    )
}
FamilyName = Literal["binomial", "poisson", "gamma", "gaussian", "quasibinomial", "quasipoisson"]
# Kernels know a distribution by its place here. No file holds that number.
DISTRIBUTIONS = tuple(
    dict.fromkeys(each for own in FAMILIES.values() for each in (own.binary, own.distribution))
)


class KernelFamily(NamedTuple):
    """A place in DISTRIBUTIONS, a place in LINKS, a mean that suits both, and any parameter."""

    distribution: int
    link: int
    centre: float
    parameter: float


class SignedScalars(Scalars, Protocol):
    def sign(self, x: Real, /) -> Real: ...


def row_values(
    inverse: Callable[..., Inverse], error: Callable[..., Real], deviance: Callable[..., Real]
) -> Callable[..., tuple[Real, ...]]:
    """Return a function that gives all that follows for a row from its predictor.

    That is the mean, variance and working weight, and the Pearson, deviance and working residuals.
    """

    def values(
        xp: SignedScalars, y: Real, weight: Real, eta: Real, parameter: Real
    ) -> tuple[Real, ...]:
        mean, rest, slope = inverse(xp, eta)
        residual, variance = error(xp, y, mean, rest, parameter)
        size = xp.sqrt(xp.maximum(weight * deviance(xp, y, mean, rest, parameter), 0.0))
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
