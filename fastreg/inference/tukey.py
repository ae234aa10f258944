"""Tukey's tests and intervals for all the differences among some means."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastreg.arguments import check_level
from fastreg.data.parts import Floats
from fastreg.inference.parameters import Estimates
from fastreg.lazy import lazy

_STEP, _OUTER_STEP = 0.25, 0.1
_NODES, _OUTER_NODES = np.arange(-8, 8.1, _STEP), np.arange(-4.5, 3.6, _OUTER_STEP)


def _normal_range_tail(width: Floats, count: int) -> Floats:
    """Return k ∫ φ(z) [Φ(z)ᵏ⁻¹ − (Φ(z) − Φ(z − w))ᵏ⁻¹] dz, the chance that the range exceeds w."""
    from scipy.special import ndtr

    z = width[..., None] / 2 + _NODES
    below = ndtr(z)
    with np.errstate(divide="ignore"):
        outside = -np.expm1((count - 1) * np.log1p(-ndtr(z - width[..., None]) / below))
    terms = np.exp(-z * z / 2) * below ** (count - 1) * outside
    return terms.sum(axis=-1) * (count * _STEP / math.sqrt(math.tau))


def range_tail(q: float, count: int, df: float) -> float:
    """Return the upper tail of the studentised range, by trapezoids about the integrands' peaks.

    SciPy's takes a hundred times as long, and has no digits in the far tail.
    """
    if not (q < 1e100 and df > 0):
        return 0.0 if q > 0 and df > 0 else math.nan
    if df > 1e7:
        return min(float(_normal_range_tail(np.array(q), count)), 1.0)
    spread = 1 / math.sqrt(2 * df)
    logs = np.sinh(_OUTER_NODES) * spread - math.log1p(q * q / (2 * df)) / 2
    constant = math.log(2) + df / 2 * math.log(df / 2) - math.lgamma(df / 2)
    density = np.exp(constant + df * (logs - np.exp(2 * logs) / 2)) * np.cosh(_OUTER_NODES)
    total = (density * _normal_range_tail(q * np.exp(logs), count)).sum()
    return min(float(total) * spread * _OUTER_STEP, 1.0)


class Pairs(Estimates):
    """Differences, whose p-values and intervals hold for all those of `count` means at once."""

    def __init__(self, plain: Estimates, count: int) -> None:
        super().__init__(plain.coef, plain.stderr, plain._t_df)
        self._count = count

    def _tail(self, t: float) -> float:
        return range_tail(abs(t) * math.sqrt(2), self._count, self._t_df)

    @lazy
    def pvalue(self) -> Floats:
        return np.array([*map(self._tail, self.statistic)])

    def _critical_value(self, level: float) -> Any:
        from scipy.optimize import brentq

        check_level(level)
        if not self._t_df > 0:
            return math.nan
        return brentq(lambda t: self._tail(t) - (1 - level), 0.0, 1e20, maxiter=500)
