"""The distributions behind the families, in NumPy: their likelihoods and their tails.

A *peak* is the log-density of a response at a mean equal to it. The log-likelihood is the sum of
the peaks, less the deviance over twice the dispersion.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastreg.kernels.jit import ReadVector, Vector, kernel

Floats = NDArray[np.float64]

_TERMS = np.arange(-30.0, 31.0)[:, None]  # of a series, about its largest
_PIECE = 4096  # rows
_DEGREE, _NEGLIGIBLE = 96, 1e-11


def poisson_peak(count: Floats) -> Floats:
    from scipy.special import gammaln, xlogy

    large = np.maximum(count, 1e3)  # where Stirling's series does not cancel
    stirling = -np.log(math.tau * large) / 2 - (1 - 1 / (30 * large * large)) / (12 * large)
    return np.where(count < 1e3, xlogy(count, count) - count - gammaln(count + 1), stirling)


def negative_binomial_peak(count: Floats, theta: float) -> Floats:
    both = count + theta
    peaks = poisson_peak(count) + poisson_peak(np.array(theta)) - poisson_peak(both)
    return peaks - np.log1p(count / theta)


def _events(rate: Floats, shape: float) -> tuple[Floats, Floats]:
    """Return the counts of events that matter in a compound Poisson sum, and their spacing.

    The terms follow a smooth bell, so over many events a few evenly spaced ones sum it exactly.
    """
    stride = np.maximum(np.floor(np.sqrt(rate / (1 + shape)) / 1.5), 1.0)
    return np.maximum(np.round(rate), 1.0) + stride * _TERMS, stride


def _poisson_deviance(count: Floats, mean: Floats) -> Floats:
    excess = (count - mean) / mean
    return mean * ((1 + excess) * np.log1p(excess) - excess)


def _compound_peak(log_rate: Floats, power: float) -> Floats:
    """Sum over the number of gamma losses, in logarithms (Dunn and Smyth 2005)."""
    from scipy.special import logsumexp

    rate, shape = np.exp(log_rate) / (2 - power), (2 - power) / (power - 1)
    counts, stride = _events(rate, shape)
    own = np.maximum(counts, 1.0)
    terms = poisson_peak(own) + poisson_peak(own * shape) + np.log(own * shape)
    terms -= (1 + shape) * _poisson_deviance(own, rate)
    return logsumexp(np.where(counts > 0, terms, -np.inf), axis=0) + np.log(stride)


def _stable_peak(log_rate: Floats, power: float) -> Floats:
    """Integrate Zolotarev's form of a positive stable density, by the tanh-sinh rule."""
    from scipy.special import logsumexp

    steps, index = np.linspace(-3.2, 3.2, 801)[:, None], (power - 2) / (power - 1)
    share, rest = (1 / (1 + np.exp(sign * math.pi * np.sinh(steps))) for sign in (-1, 1))
    whole = np.log(np.sin(math.pi * np.minimum(share, rest)) / (math.pi * share))
    parts = index * np.log(np.sinc(index * share)) + (1 - index) * np.log(
        np.sinc((1 - index) * share)
    )
    log_height, log_size = (
        (parts - whole) / (1 - index),
        log_rate - math.log((power - 1) * (power - 2)),
    )
    terms = log_height - np.exp(log_size) * np.expm1(log_height.clip(0, 700))
    widths = math.pi * np.cosh(steps) * share * rest * (steps[1] - steps[0])
    return logsumexp(terms + np.log(widths), axis=0) + log_size + math.log(power - 2)


@kernel
def chebyshev_values(coefficients: ReadVector, x: ReadVector, later: Vector, out: Vector) -> None:
    """Sum a Chebyshev series by Clenshaw's recurrence. `later` and `out` start as zeros."""
    for k in range(len(coefficients) - 1, -1, -1):
        twice, own = 2.0 if k else 1.0, coefficients[k]
        for i in range(len(x)):
            out[i], later[i] = own + twice * x[i] * out[i] - later[i], out[i]


def _smooth_sum(function: Callable[[Floats], Floats], x: Floats, weights: Floats) -> float:
    """Return Σ w f(x). For many x, a polynomial stands in for f if it has all its digits."""
    if len(x) > 4 * _DEGREE and (low := x.min()) < (high := x.max()):
        series: Any = np.polynomial.Chebyshev.interpolate(function, _DEGREE, (low, high))
        if abs(series.coef[-_DEGREE // 4 :]).max() < _NEGLIGIBLE:
            coefficients, x = series.trim(_NEGLIGIBLE).coef, (2 * x - (low + high)) / (high - low)

            def function(own: Floats) -> Floats:
                later, out = np.zeros((2, len(own)))
                chebyshev_values(coefficients, own, later, out)
                return out

    spans = (slice(start, start + _PIECE) for start in range(0, len(x), _PIECE))
    return math.fsum(np.einsum("i,i", function(x[span]), weights[span]) for span in spans)


def tweedie_peaks(y: Floats, weights: Floats, dispersion: float, power: float) -> float:
    """Sum the weighted peaks. That of a zero is zero, since the deviance gives its whole mass."""
    places = np.flatnonzero(y > 0)
    logs, weights = np.log(y[places]), weights[places]
    peak = _compound_peak if power < 2 else _stable_peak
    with np.errstate(over="ignore", divide="ignore"):
        log_rates = (2 - power) * logs - math.log(dispersion)
        total = _smooth_sum(lambda own: peak(own, power), log_rates, weights)
    return total - float(np.einsum("i,i", logs, weights))


# Each of these gives P(Y ≤ low) and P(Y ≥ high), for a response of this mean, weight and variance.


def binomial_tails(
    mean: Floats, trials: Floats, variance: Floats, low: Floats, high: Floats
) -> tuple[Floats, Floats]:
    from scipy.special import betainc

    low, high = _counts(trials, low, high)
    below, above = betainc(trials - low, low + 1, 1 - mean), betainc(high, trials - high + 1, mean)
    return _in_range(below, low < 0, low >= trials), _in_range(above, high > trials, high <= 0)


def _counts(weight: Floats, low: Floats, high: Floats) -> tuple[Floats, Floats]:
    return np.floor(weight * low + 1e-9), np.ceil(weight * high - 1e-9)


def _in_range(chance: Floats, is_never: NDArray[np.bool_], is_sure: NDArray[np.bool_]) -> Floats:
    return np.where(is_never, 0.0, np.where(is_sure, 1.0, chance))


def count_tails(
    mean: Floats, weight: Floats, variance: Floats, low: Floats, high: Floats
) -> tuple[Floats, Floats]:
    """They are Poisson's, or the negative binomial's if the variance is greater."""
    from scipy.special import betainc, betaincc, gammainc, gammaincc

    (low, high), count = _counts(weight, low, high), weight * mean
    below, above = gammaincc(low + 1, count), gammainc(high, count)
    if (is_wider := (excess := weight * variance / mean - 1) > 1e-9).any():
        excess = excess.clip(1e-9)
        theta, share = count / excess, excess / (1 + excess)
        below = np.where(is_wider, betaincc(low + 1, theta, share), below)
        above = np.where(is_wider, betainc(high, theta, share), above)
    return np.where(low < 0, 0.0, below), np.where(high <= 0, 1.0, above)


def gamma_tails(
    mean: Floats, weight: Floats, variance: Floats, low: Floats, high: Floats
) -> tuple[Floats, Floats]:
    from scipy.special import gammainc, gammaincc

    shape, rate = mean * mean / variance, mean / variance
    return gammainc(shape, rate * low.clip(0)), gammaincc(shape, rate * high.clip(0))


def inverse_gaussian_tails(
    mean: Floats, weight: Floats, variance: Floats, low: Floats, high: Floats
) -> tuple[Floats, Floats]:
    from scipy.special import log_ndtr, ndtr

    shape, ratios = mean * mean / variance, np.array([low, high]).clip(1e-300) / mean
    scale = np.sqrt(shape / ratios)
    near, far = scale * (ratios - 1), np.exp(2 * shape + log_ndtr(-scale * (ratios + 1)))
    return ndtr(near[0]) + far[0], (ndtr(-near[1]) - far[1]).clip(0)


def compound_tails(
    power: float, mean: Floats, weight: Floats, variance: Floats, low: Floats, high: Floats
) -> tuple[Floats, Floats]:
    """Those of a Poisson number of gamma losses, which is Tweedie's for powers between 1 and 2."""
    from scipy.special import gammainc, gammaincc

    rate, shape = mean * mean / variance / (2 - power), (2 - power) / (power - 1)
    counts, stride = _events(rate, 0.0)
    own, scale = np.maximum(counts, 1.0), rate * shape / mean
    chances = np.exp(poisson_peak(own) - _poisson_deviance(own, rate)) * stride * (counts > 0)
    below = np.exp(-rate) + (chances * gammainc(own * shape, scale * low.clip(0))).sum(axis=0)
    above = (chances * gammaincc(own * shape, scale * high.clip(0))).sum(axis=0)
    return np.where(low < 0, 0.0, below), np.where(high <= 0, 1.0, above)
