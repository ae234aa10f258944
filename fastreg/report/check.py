"""The report of `check()`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastreg.diagnostics.checks.finding import Finding
from fastreg.report.document import Document, Table, printable

if TYPE_CHECKING:
    import pandas as pd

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
