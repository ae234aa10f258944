"""Every family of generalised linear model, each as one record in FAMILIES.

Nothing else in the package tests which family it has: it asks the record. Functions that take `xp`
are scalar mathematics under the rules of links.py, and are compiled. The others run in NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from fastreg.kernels.glm.links import (
    CLOGLOG,
    IDENTITY,
    INVERSE,
    INVERSE_SQUARED,
    LOG,
    LOGIT,
    PROBIT,
    SQRT,
    Inverse,
    Real,
    Scalars,
)
from fastreg.kernels.glm.probabilities import (
    Floats,
    binomial_tails,
    compound_tails,
    count_tails,
    gamma_tails,
    inverse_gaussian_tails,
    negative_binomial_peak,
    poisson_peak,
    tweedie_peaks,
)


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
    # (y, weights, dispersion, parameter) → Σ of any terms that need both y and the dispersion
    of_dispersion: Callable[[Floats, Floats, float, float], float] | None = None


class Option(NamedTuple):
    """The keyword that gives a family its parameter."""

    name: str
    requirement: str
    is_valid: Callable[[float], bool]
    is_estimated: bool  # unless it is given
    members: Callable[[float], dict[str, Any]]  # of the record, at one value


# (y, η) → a row's score and its observed information, made positive
Derivatives = Callable[[Floats, Floats], tuple[Floats, Floats]]
# (mean, weight, variance, low, high) → the chances of a response of at most `low`, at least `high`
Tails = Callable[[Floats, Floats, Floats, Floats, Floats], tuple[Floats, Floats]]


@dataclass(frozen=True, eq=False)
class Family:
    """No member has a default, so a new family inherits no other's behaviour by accident."""

    name: str
    distribution: Distribution
    binary: Distribution  # the same, or a cheaper form for when every response is 0 or 1
    parameter: float  # as kernels get it, such as a negative binomial's 1/θ; zero if there is none
    option: Option | None
    support: Support
    links: tuple[int, ...]  # the default first
    concave_links: tuple[int, ...]  # under the others, IRLS is run from several starts
    edges: Mapping[int, Derivatives]  # by each link whose optimum can have a mean at its bound
    variance_power: float  # p, where V(μ) behaves as μᵖ near zero
    is_classifier: bool  # responses are shares of events, which labels or two counts may give
    fixed_dispersion: bool  # at 1, so that tests use z and χ²
    likelihood: Likelihood | None  # None for a quasi family
    tails: Tails | None  # by which check() judges single rows; None takes residuals as normal
    has_own_tails: bool  # rather than some with the same two moments, so they give quantiles too
    wider: tuple[str, ...]  # the families to advise if responses vary more than this allows


def halfway_start(xp: Scalars, y: Real, centre: Real) -> Real:
    return 0.5 * (y + centre)


def own_start(xp: Scalars, y: Real, centre: Real) -> Real:
    return xp.where(y > 0.0, y, centre)


def at_unit_dispersion(deviance: float, nobs: int, weight: float) -> float:
    return -deviance / 2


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
    peaks = poisson_peak(n * y) + poisson_peak(n * (1 - y)) - poisson_peak(n)
    return (weights / n * peaks).sum()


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
    option=None,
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
    tails=binomial_tails,
    has_own_tails=True,
    wider=("quasibinomial",),
)


# Poisson: V(μ) = μ


def poisson_error(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> tuple[Real, Real]:
    return y - mean, mean


def poisson_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> Real:
    """2[y log(y/μ) − (y − μ)]."""
    return 2.0 * (y * xp.log(xp.where(y > 0.0, y / mean, 1.0)) - (y - mean))


def _poisson_constant(y: Floats, weights: Floats, trials: Floats, _: float) -> float:
    return (weights * poisson_peak(y)).sum()


def _identity_poisson(y: Floats, eta: Floats) -> tuple[Floats, Floats]:
    return y / eta - 1, y / eta**2


def _sqrt_poisson(y: Floats, eta: Floats) -> tuple[Floats, Floats]:
    return 2 * (y / eta - eta), 2 * (y / eta**2 + 1)


POISSON = Family(
    name="poisson",
    distribution=(_poisson := Distribution(poisson_error, poisson_deviance, halfway_start, LOG)),
    binary=_poisson,
    parameter=0.0,
    option=None,
    support=Support(0.0, math.inf, "zero or more"),
    links=(LOG, IDENTITY, SQRT, INVERSE),
    concave_links=(LOG, IDENTITY, SQRT),
    edges={IDENTITY: _identity_poisson, SQRT: _sqrt_poisson},
    variance_power=1.0,
    is_classifier=False,
    fixed_dispersion=True,
    likelihood=Likelihood(_poisson_constant, at_unit_dispersion, has_precisions=False),
    tails=count_tails,
    has_own_tails=True,
    wider=("negative_binomial", "quasipoisson"),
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
    option=None,
    support=Support(math.ulp(0.0), math.inf, "above zero"),
    links=(INVERSE, LOG, IDENTITY, SQRT),
    concave_links=(INVERSE, LOG),
    edges={},
    variance_power=2.0,
    is_classifier=False,
    fixed_dispersion=False,
    likelihood=Likelihood(_gamma_constant, _gamma_of_deviance, has_precisions=False),
    tails=gamma_tails,
    has_own_tails=True,
    wider=(),
)


# Gaussian: V(μ) = 1


def gaussian_error(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> tuple[Real, Real]:
    return y - mean, 1.0


def gaussian_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> Real:
    return (y - mean) * (y - mean)


def _gaussian_of_deviance(deviance: float, nobs: float, weight: float) -> float:
    return -nobs / 2 * (math.log(math.tau * deviance / nobs) + 1) if deviance else math.inf


def _sqrt_gaussian(y: Floats, eta: Floats) -> tuple[Floats, Floats]:
    return 2 * eta * (y - eta**2), np.maximum(6 * eta**2 - 2 * y, eta**2 / 10)


GAUSSIAN = Family(
    name="gaussian",
    distribution=(_normal := Distribution(gaussian_error, gaussian_deviance, own_start, IDENTITY)),
    binary=_normal,
    parameter=0.0,
    option=None,
    support=Support(-math.inf, math.inf, "finite"),
    links=(IDENTITY, LOG, INVERSE, SQRT),
    concave_links=(IDENTITY,),
    edges={SQRT: _sqrt_gaussian},
    variance_power=0.0,
    is_classifier=False,
    fixed_dispersion=False,
    likelihood=Likelihood(lambda *_: 0.0, _gaussian_of_deviance, has_precisions=True),
    tails=None,
    has_own_tails=False,
    wider=(),
)


# Inverse Gaussian: V(μ) = μ³


def inverse_gaussian_error(
    xp: Scalars, y: Real, mean: Real, rest: Real, _: Real
) -> tuple[Real, Real]:
    return y - mean, mean * mean * mean


def inverse_gaussian_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, _: Real) -> Real:
    """(y − μ)² / (yμ²)."""
    share = (y - mean) / mean
    return share * share / y


_cubic = Distribution(inverse_gaussian_error, inverse_gaussian_deviance, own_start, INVERSE_SQUARED)
INVERSE_GAUSSIAN = Family(
    name="inverse_gaussian",
    distribution=_cubic,
    binary=_cubic,
    parameter=0.0,
    option=None,
    support=GAMMA.support,
    links=(INVERSE_SQUARED, INVERSE, IDENTITY, LOG),
    concave_links=(INVERSE_SQUARED, INVERSE),
    edges={INVERSE: lambda y, eta: (1 - y * eta, y)},
    variance_power=3.0,
    is_classifier=False,
    fixed_dispersion=False,
    likelihood=Likelihood(
        lambda *given: 1.5 * _gamma_constant(*given),
        lambda deviance, _, weight: _gaussian_of_deviance(deviance, weight, weight),
        has_precisions=False,
    ),
    tails=inverse_gaussian_tails,
    has_own_tails=True,
    wider=(),
)


# Negative binomial: V(μ) = μ + αμ², where α is 1/θ


def negative_binomial_error(
    xp: Scalars, y: Real, mean: Real, rest: Real, alpha: Real
) -> tuple[Real, Real]:
    return y - mean, mean * (1.0 + alpha * abs(mean))


def negative_binomial_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, alpha: Real) -> Real:
    """2[y log(y/μ) − (y + θ) log((y + θ)/(μ + θ))], in a form that keeps its digits at any θ."""
    ratio = (1.0 + alpha * y) / (1.0 + alpha * mean)
    slope = xp.where(abs(ratio - 1.0) > 0.0, xp.log(ratio) / (ratio - 1.0), 1.0)
    return 2.0 * (y * xp.log(xp.where(y > 0.0, y / mean, 1.0)) - (y - mean) * ratio * slope)


def _edges(variance: Callable[[Floats], Floats]) -> dict[int, Derivatives]:
    """Where a mean can reach zero, find the observed information by differences of the score."""

    def derivatives(degree: int, y: Floats, eta: Floats) -> tuple[Floats, Floats]:
        near = eta * np.array([[1.0], [1 - 1e-5], [1 + 1e-5]])
        score, below, above = (
            (y - near**degree) * degree * near ** (degree - 1) / variance(near**degree)
        )
        return score, np.maximum((below - above) / (2e-5 * eta), 0.0)

    return {IDENTITY: partial(derivatives, 1), SQRT: partial(derivatives, 2)}


def _of_theta(theta: float) -> dict[str, Any]:
    if theta == math.inf:
        names = "distribution", "binary", "parameter", "concave_links", "edges", "likelihood"
        return {name: getattr(POISSON, name) for name in names}
    return {"parameter": 1 / theta, "edges": _edges(lambda mean: mean + mean * mean / theta)}


_mixed = Distribution(negative_binomial_error, negative_binomial_deviance, halfway_start, None)
NEGATIVE_BINOMIAL = Family(
    name="negative_binomial",
    distribution=_mixed,
    binary=_mixed,
    parameter=math.nan,
    option=Option("theta", "above zero", lambda theta: theta > 0, True, _of_theta),
    support=POISSON.support,
    links=(LOG, IDENTITY, SQRT),
    concave_links=(LOG,),
    edges={},
    variance_power=1.0,
    is_classifier=False,
    fixed_dispersion=True,
    likelihood=Likelihood(
        lambda y, weights, _, alpha: (weights * negative_binomial_peak(y, 1 / alpha)).sum(),
        at_unit_dispersion,
        has_precisions=False,
    ),
    tails=count_tails,
    has_own_tails=True,
    wider=(),
)


# Tweedie: V(μ) = μᵖ


def tweedie_error(xp: Scalars, y: Real, mean: Real, rest: Real, power: Real) -> tuple[Real, Real]:
    return y - mean, xp.exp(power * xp.log(mean))


def tweedie_deviance(xp: Scalars, y: Real, mean: Real, rest: Real, power: Real) -> Real:
    """2[y(y¹⁻ᵖ − μ¹⁻ᵖ)/(1 − p) − (y²⁻ᵖ − μ²⁻ᵖ)/(2 − p)], which stays exact near p = 1 and 2."""
    ratio = y / mean
    log_ratio = xp.log(xp.where(y > 0.0, ratio, 1.0))
    first = xp.expm1((1.0 - power) * log_ratio) / (1.0 - power)
    second = xp.where(y > 0.0, xp.expm1((2.0 - power) * log_ratio), -1.0) / (2.0 - power)
    return 2.0 * (mean / xp.exp(power * xp.log(mean)) * mean) * (ratio * first - second)


def _of_power(power: float) -> dict[str, Any]:
    """At a whole power, it is a family that has a closed form."""
    if like := {1: _quasi(POISSON, gamma_tails), 2: GAMMA, 3: INVERSE_GAUSSIAN}.get(power):  # type: ignore[call-overload]
        return {
            name: own for name, own in vars(like).items() if name not in ("name", "option", "links")
        }
    if power > 2:
        own = {"support": GAMMA.support, "concave_links": (), "has_own_tails": False}
    else:
        own = {"edges": _edges(lambda mean: mean**power), "tails": partial(compound_tails, power)}
    return {"parameter": power, "variance_power": power, **own}


_power = Distribution(tweedie_error, tweedie_deviance, halfway_start, None)
TWEEDIE = Family(
    name="tweedie",
    distribution=_power,
    binary=_power,
    parameter=math.nan,
    option=Option("power", "from 1 to 10", lambda power: 1 <= power <= 10, False, _of_power),
    support=POISSON.support,
    links=(LOG, IDENTITY, SQRT),
    concave_links=(LOG,),
    edges={},
    variance_power=math.nan,
    is_classifier=False,
    fixed_dispersion=False,
    likelihood=Likelihood(
        lambda *_: 0.0,
        lambda deviance, _, weight: -weight / 2 if deviance else math.inf,
        has_precisions=False,
        of_dispersion=tweedie_peaks,
    ),
    tails=gamma_tails,
    has_own_tails=True,
    wider=(),
)


def _quasi(family: Family, tails: Tails | None) -> Family:
    name = f"quasi{family.name}"
    return replace(
        family, name=name, fixed_dispersion=False, likelihood=None, tails=tails, has_own_tails=False
    )


FAMILIES = {
    family.name: family
    for family in (
        BINOMIAL,
        POISSON,
        GAMMA,
        GAUSSIAN,
        INVERSE_GAUSSIAN,
        NEGATIVE_BINOMIAL,
        TWEEDIE,
        _quasi(BINOMIAL, None),
        _quasi(POISSON, gamma_tails),
    )
}
FamilyName = Literal[
    "binomial",
    "poisson",
    "gamma",
    "gaussian",
    "inverse_gaussian",
    "negative_binomial",
    "tweedie",
    "quasibinomial",
    "quasipoisson",
]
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
