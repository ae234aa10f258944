"""The outcome of one check, and the wording that all of them share."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

ALPHA = 0.01  # for each check, so that sound data passes all of them about 19 times in 20


@dataclass(frozen=True)
class Finding:
    """`ok` is None if the check does not apply. Only a failed one has a remedy."""

    ok: bool | None
    evidence: tuple[str, ...]
    remedy: str = ""
    pvalue: float = math.nan
    effect: float = math.nan


def verdict(
    fails: bool | np.bool_,
    evidence: list[str],
    remedy: str,
    pvalue: float,
    effect: float,
    limit: float = math.inf,
) -> Finding:
    """Explain a pass whose p-value, or whose effect beside its `limit`, looks like a failure."""
    if not fails and abs(effect) > limit:
        evidence = [*evidence, "That is no more than chance could give."]
    elif not fails and pvalue < ALPHA:
        evidence = [*evidence, "The departure is detectable, but too small to matter."]
    remedy = remedy if fails else ""
    return Finding(not fails, tuple(evidence), remedy, float(pvalue), float(effect))


def p_is(pvalue: float) -> str:
    return "p < 2e-16" if pvalue < 2e-16 else f"p = {pvalue:.2g}"


def figure(value: float) -> str:
    """Three significant digits, with no exponent at everyday sizes."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def counted(count: int, noun: str = "row") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def by_chance(expected: float) -> str:
    return f"{expected:,.{1 if expected < 10 else 0}f} expected by chance"
