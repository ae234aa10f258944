"""The diagnostic methods of a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fastreg.diagnostics.checks import run_checks
from fastreg.diagnostics.collinearity import inflation
from fastreg.diagnostics.spread import Spread
from fastreg.diagnostics.subject import Subject
from fastreg.lazy import lazy
from fastreg.models.diagnosis.influence import Influence
from fastreg.models.diagnosis.subjects import describe, total_weight
from fastreg.models.fit import Fit
from fastreg.report.check import CheckReport
from fastreg.report.figures.panels import four_panels
from fastreg.solvers.solution import Solution

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Diagnosable(Fit):
    """Influence, collinearity, checks and figures."""

    _solution: Solution

    def _subject_for(self, purpose: str, *, streams: bool = False) -> Subject:
        if (rows := self._rows_for(purpose).rows).stream is None or not streams:
            rows.require_host(purpose)
        return describe(self, purpose)

    @lazy
    def _influence(self) -> Influence:
        return Influence(describe(self, "influence()"))

    def influence(self) -> Influence:
        """Return each row's leverage, Cook's distance and other deletion measures."""
        return self._influence

    def vif(self) -> pd.DataFrame:
        """Return each term's variance inflation factor, generalised if it has several columns.

        `se_factor`, the VIF to the power 1/(2 df), is comparable among terms. No rows are needed.
        """
        solution = self._solution
        return inflation(self._design, solution, Spread(solution), total_weight(self)).table()

    def check(self, *, order_by: Any = None) -> CheckReport:
        """Judge every assumption, by the size of a departure as well as by its p-value.

        `order_by`, a vector or a column's name, is the order in which to test independence.
        """
        subject = self._subject_for("check()", streams=True)
        return CheckReport(self.formula, run_checks(subject, order_by))

    def plot(self) -> Figure:
        """Draw R's four diagnostic panels. Many rows are drawn as a density."""
        return four_panels(self._subject_for("plot()", streams=True))
