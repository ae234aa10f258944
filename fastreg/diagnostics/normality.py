"""Tests of normality, for a vector or for a fit's residuals."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from operator import add
from typing import Any

import numpy as np

from fastreg.annotations import VectorLike
from fastreg.core.fit import Fit
from fastreg.core.records import TestResult
from fastreg.data.parts import Floats, Integers
from fastreg.diagnostics.fit_view import Block, FitView, fit_view, is_fit
from fastreg.diagnostics.vectors import present, standardised, values_of

ROYSTON_UP_TO = 5000  # values; his p-value drifts toward 1 beyond
_N_SIMULATED, _N_IN_TAIL = 10_000, 10
_RANK_GROWTH = 1.15

# Stephens's modified statistic with its upper tail, from 100,000 simulated samples of 100.
_LILLIEFORS = {
    0.307: 1.0, 0.364: 0.99, 0.418: 0.95, 0.451: 0.9, 0.497: 0.8, 0.534: 0.7, 0.570: 0.6,
    0.605: 0.5, 0.643: 0.4, 0.687: 0.3, 0.742: 0.2, 0.778: 0.15, 0.825: 0.1,
}  # fmt: skip
# Royston's polynomials in 1 / sqrt(n) for the outer two coefficients, without negligible terms.
_OUTER_TERMS = (0.221157, -0.147981, -2.07119), (0.042981, -0.293762, -1.752461)


def _test(x: Any, name: str, fewest: int, run: Callable[[Floats], TestResult]) -> TestResult:
    values, degenerate = values_of(x, name)
    values = present(values)
    if degenerate:
        return TestResult.undefined(f"{degenerate}.")
    if len(values) < fewest:
        return TestResult.undefined(f"The test needs {fewest} values, but has {len(values)}.")
    scores = standardised(values)
    return TestResult.undefined("All values are the same.") if scores is None else run(scores)


def shapiro(x: Fit[Any] | VectorLike) -> TestResult:
    """Return the Shapiro-Wilk test, which uses every value however many there are.

    Above 5,000 values the p-value is simulated, with a fixed seed; `note` says so.
    """
    return _test(x, "shapiro", 3, shapiro_wilk)


def shapiro_wilk(values: Floats) -> TestResult:
    from scipy.special import ndtri

    n = len(values)
    if n <= ROYSTON_UP_TO:
        from scipy import stats

        statistic, pvalue = map(float, stats.shapiro(values))
        return TestResult(statistic, pvalue, note="Royston's approximation")
    ordered, scores = np.sort(values), ndtri((np.arange(n) + 0.625) / (n + 0.25))
    norm = math.sqrt(np.einsum("i,i", scores, scores) / n)
    for place, terms in enumerate(_OUTER_TERMS):
        change = norm * np.polynomial.polynomial.polyval(n**-0.5, terms)
        scores[-1 - place] += change
        scores[place] -= change
    ordered -= ordered.mean()
    squares = np.einsum("i,i", scores, scores) * np.einsum("i,i", ordered, ordered)
    statistic = float(np.einsum("i,i", scores, ordered) ** 2 / squares)
    misfit, null = _misfit(ordered[_ranks(n)], n), _simulated_misfits(n)
    pvalue = (1 + np.count_nonzero(null >= misfit)) / (1 + _N_SIMULATED)
    if misfit > null[-_N_IN_TAIL]:  # no tail falls more slowly than one squared normal's
        pvalue = _N_IN_TAIL / _N_SIMULATED * math.exp((null[-_N_IN_TAIL] - misfit) / 2)
    note = f"simulated from the order statistics of {_N_SIMULATED:,} normal samples of this size"
    return TestResult(statistic, float(pvalue), note=note)


def _ranks(n: int) -> Integers:
    """Return ranks from 0: each one in the far tails, and ever fewer toward the middle."""
    count = math.ceil(math.log(n / 2, _RANK_GROWTH))
    lower = np.unique(np.geomspace(1, n // 2, count).astype(np.int64)) - 1
    return np.union1d(lower, n - 1 - lower)


def _misfit(ordered: Floats, n: int) -> Any:
    """Return n(1/W - 1), with the sums over all order statistics taken on those at `_ranks`."""
    from scipy.special import ndtri

    ranks = _ranks(n)
    weights, scores = np.gradient(ranks), ndtri((ranks + 0.625) / (n + 0.25))
    centred = ordered - np.einsum("...i,i", ordered, weights / weights.sum())[..., None]
    slope = np.einsum("...i,i", centred, weights * scores / (weights * scores**2).sum())
    return np.einsum("...i,i", (centred / slope[..., None] - scores) ** 2, weights)


@functools.lru_cache(maxsize=8)
def _simulated_misfits(n: int) -> Floats:
    """Uniform order statistics are ratios of gamma sums, so the cost does not grow with n."""
    from scipy.special import ndtri

    gaps = np.diff(_ranks(n), prepend=-1, append=n)
    sums = np.random.default_rng(0).standard_gamma(gaps, (_N_SIMULATED, len(gaps))).cumsum(axis=1)
    return np.sort(_misfit(ndtri(sums[:, :-1] / sums[:, -1:]), n))


def kolmogorov_smirnov(x: Fit[Any] | VectorLike) -> TestResult:
    """Return the distance from the normal with the same mean and variance, with Lilliefors' p."""
    return _test(x, "kolmogorov_smirnov", 5, _lilliefors)


def _lilliefors(scores: Floats) -> TestResult:
    from scipy.special import ndtr

    n = len(scores)
    gaps = ndtr(np.sort(scores)) - np.arange(n) / n
    statistic = float(max(gaps.max(), 1 / n - gaps.min()))
    # Dallal and Wilkinson scale by n to the 0.49, which far beyond their range must become 0.5.
    size, knee = min(n, 100), min(n, ROYSTON_UP_TO)
    scaled, m = statistic * (knee / size) ** 0.49 * math.sqrt(n / knee), size + 2.78019
    exponent = -7.01256 * scaled**2 * m + 2.99587 * scaled * math.sqrt(m) - 0.122119
    pvalue = math.exp(exponent + 0.974598 / math.sqrt(size) + 1.67997 / size)
    if pvalue <= 0.1:
        return TestResult(statistic, pvalue, note="Dallal and Wilkinson's approximation")
    modified = statistic * (math.sqrt(n) - 0.01 + 0.85 / math.sqrt(n))
    pvalue = float(np.interp(modified, list(_LILLIEFORS), list(_LILLIEFORS.values())))
    return TestResult(statistic, pvalue, note="interpolated in a simulated table")


def jarque_bera(x: Fit[Any] | VectorLike) -> TestResult:
    """Test the skewness and kurtosis against a normal's."""

    def run(scores: Floats) -> TestResult:
        squares = scores * scores
        higher = np.einsum("i,i", squares, scores), np.einsum("i,i", squares, squares)
        return moment_test(np.array([len(scores), scores.sum(), squares.sum(), *higher]))[0]

    if is_fit(x) and x._rows_for("jarque_bera").rows.stream is not None:
        return _jarque_bera_in_stream(fit_view(x, "jarque_bera", generalised=True, streams=True))
    return _test(x, "jarque_bera", 3, run)


def _jarque_bera_in_stream(view: FitView) -> TestResult:
    def use(block: Block) -> Floats:
        residuals = block.deviance if block.used is None else block.deviance[block.used]
        return np.vander(residuals, 5, increasing=True).sum(axis=0)

    if view.degenerate:
        return TestResult.undefined(f"{view.degenerate}.")
    powers = view.gather(use, add, leverage=False)
    if not has_shape(powers):
        return TestResult.undefined("There are too few distinct residuals to judge.")
    return moment_test(powers)[0]


def has_shape(powers: Floats) -> bool:
    """Say whether values with these sums of powers are enough, and vary by more than rounding."""
    return bool(powers[0] >= 3 and powers[2] * powers[0] > (1 + 1e-9) * powers[1] ** 2)


def moment_test(powers: Floats) -> tuple[TestResult, float, float]:
    """Return Jarque-Bera, the skewness and the excess kurtosis, from sums of powers 0 to 4."""
    mean, second, third, fourth = powers[1:] / powers[0]
    variance = second - mean**2
    skewness = float((third - 3 * mean * second + 2 * mean**3) / variance**1.5)
    central = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
    kurtosis = float(central / variance**2 - 3)
    statistic = float(powers[0]) * (skewness**2 / 6 + kurtosis**2 / 24)
    return TestResult(statistic, math.exp(-statistic / 2), 2), skewness, kurtosis
