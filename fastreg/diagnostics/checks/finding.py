"""The outcome of one check, and the wording that all of them share."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fastreg.core.document import Document, Table, printable

if TYPE_CHECKING:
    import pandas as pd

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


_VERDICTS = {True: "ok", False: "FAIL", None: "n/a"}
_WIDTH, _INDENT = 100, " " * 22


@dataclass(frozen=True, repr=False)
class CheckReport:
    """A verdict on each of a fit's assumptions, with its evidence and a remedy.

    Attributes:
        formula: The fit's formula.
    """

    formula: str
    _findings: Mapping[str, Finding]

    @property
    def failed(self) -> tuple[str, ...]:
        """The names of the checks that failed."""
        return tuple(name for name, finding in self._findings.items() if finding.ok is False)

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return not self.failed

    @property
    def table(self) -> pd.DataFrame:
        """By check: `ok` (missing where it does not apply), pvalue, effect, evidence, remedy."""
        import pandas as pd

        findings = list(self._findings.values())
        columns = {
            "ok": pd.array([finding.ok for finding in findings], "boolean"),
            "pvalue": [finding.pvalue for finding in findings],
            "effect": [finding.effect for finding in findings],
            "evidence": [" ".join(finding.evidence) for finding in findings],
            "remedy": [finding.remedy for finding in findings],
        }
        return pd.DataFrame(columns, list(self._findings))

    def _heading(self) -> list[str]:
        outcome = f"Failed: {', '.join(self.failed)}." if self.failed else "No check failed."
        return [f"Checks of {self.formula}", outcome]

    def __repr__(self) -> str:
        sections = [self._heading()]
        for name, finding in self._findings.items():
            sentences = [*finding.evidence, *[f"Remedy: {finding.remedy}"] * bool(finding.remedy)]
            lines = [
                line
                for sentence in sentences
                for line in textwrap.wrap(printable(sentence), _WIDTH - len(_INDENT))
            ]
            first = f"{_VERDICTS[finding.ok]:<6}{name}".ljust(len(_INDENT)) + lines[0]
            sections.append([first, *(_INDENT + line for line in lines[1:])])
        return repr(Document(sections))

    def _repr_html_(self) -> str:
        rows = [
            (_VERDICTS[finding.ok], name, " ".join(finding.evidence), finding.remedy)
            for name, finding in self._findings.items()
        ]
        table = Table(("", "Check", "Evidence", "Remedy"), rows, left=range(4))
        return Document([self._heading(), [table]])._repr_html_()
