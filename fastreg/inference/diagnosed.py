"""A fit that is, in the end, weighted least squares, and so has a likelihood and diagnostics."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np

from fastreg.absorbed.demeaning import Demeaner
from fastreg.annotations import VectorLike
from fastreg.core.fit import Criteria
from fastreg.core.training import Training
from fastreg.data.design import Columns
from fastreg.data.parts import Dense, Floats
from fastreg.data.rows import Rows
from fastreg.diagnostics.checks import run_checks
from fastreg.diagnostics.checks.finding import CheckReport
from fastreg.diagnostics.collinearity import Correlations, inflation
from fastreg.diagnostics.figures.panels import four_panels
from fastreg.diagnostics.fit_view import FitView, Generalised
from fastreg.diagnostics.measures import Influence
from fastreg.exceptions import diverting_warnings, warn
from fastreg.inference.covariance import Covariance
from fastreg.inference.estimates import EstimatedFit
from fastreg.inference.sandwich import RowScores
from fastreg.inference.schema import InferentialState
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import no_change
from fastreg.passes.blas import matmul
from fastreg.passes.rowwise import evaluate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_NO_DF = "There are no more rows than coefficients"
S = TypeVar("S", bound=InferentialState)


class InferentialFit(Criteria[float], EstimatedFit[S]):
    """A model provides the members here that are not implemented."""

    @lazy
    def effects(self) -> dict[str, pd.Series]:
        """Each absorbed factor's effects, by level. With Xβ they add up to the linear predictor.

        The factor with the most levels holds the constant, and the others average zero.
        """
        absorbed = self._require_absorbed("effects")
        of_response = absorbed.table[:, len(absorbed.shift) - 1]
        return self._effects_of(of_response, absorbed.shift[-1], self._solution.coef)

    @property
    def deviance(self) -> float:
        raise NotImplementedError

    @property
    def loglik(self) -> float:
        raise NotImplementedError

    @property
    def _fixed_dispersion(self) -> bool:
        """Whether the dispersion is known to be 1."""
        return False

    @property
    def _dispersion(self) -> float:
        """Pearson's χ² over `df_resid`, unless it is fixed."""
        if self._fixed_dispersion:
            return 1.0
        return self._solution.rss / self.df_resid if self.df_resid else math.nan

    @property
    def _df_of_tests(self) -> float:
        return math.inf if self._fixed_dispersion else self.df_resid

    @lazy
    def _covariance(self) -> Covariance:
        return self._state.robust or Covariance(self._dispersion, self._df_of_tests)

    def _criterion(self, price: float) -> float:
        return price * (self._n_parameters + (not self._fixed_dispersion)) - 2 * self.loglik

    def _term_spans(self) -> list[tuple[str, slice]]:
        """Return each term that has a coefficient, with its place among the effects."""
        ends = np.cumsum(self._solution.kept)[np.cumsum([0, *self._design.term_widths])].tolist()
        return [
            (term, slice(start, stop))
            for term, start, stop in zip(self.terms, ends, ends[1:], strict=False)
            if stop > start
        ]

    def _solved_levels(self, sums: Floats) -> Floats:
        """Return (DᵀWD)⁻S, for the absorbed dummies D and some sums S by level."""
        absorbed = self._require_absorbed("effects")
        if absorbed.factors.n_solved == 1:
            return sums[: len(absorbed.inverse_weights)] * absorbed.inverse_weights[:, None]
        rows = self._rows_for("A margin with absorbed effects").rows
        weighted = Rows(
            Columns(rows.n_rows, [], codes=rows.codes), 1, self._weights(), rows.threads
        )
        return Demeaner(weighted, absorbed.factors).effects_of(weighted, sums)

    def _effect_variances(self, sums: Floats) -> Floats:
        effects = self._solved_levels(sums)
        return self._dispersion * matmul(sums[: len(effects)].T, effects)

    def _robust_effect_variances(self, sums: Floats, combinations: Floats) -> Floats:
        """Take the sandwich of a column for each function: its part of Xβ, plus D(DᵀWD)⁻S."""
        covariance, solution, count = self._covariance, self._solution, sums.shape[1]
        if covariance.again is None or not self._has_rows_in_memory:
            warn(
                "These errors are NaN. The absorbed effects' part needs the rows in memory, "
                "and the kind HC0, HC1 or HAC: call robust() again on a fit that has its rows."
            )
            return np.full((count, count), np.nan)
        training, effects = self._rows_for("A margin"), self._solved_levels(sums)
        rows, factors = training.rows, self._require_absorbed("effects").factors
        directions = solution.shifted(matmul(combinations.T, solution.whitening))
        columns = evaluate(rows, solution.shift, directions).T
        for codes in cast(Any, rows.codes)[: factors.n_solved]:
            columns += effects.take(codes, axis=0, mode="clip")
        size = count + 2
        plain = {"shift": np.zeros(size), "change": no_change(size), "effects": np.zeros(count)}
        scores = RowScores(
            rows.with_parts([Dense(columns, np.arange(1, count + 1))], count + 1),
            replace(solution, whitening=np.eye(size)[1:-1], **cast(Any, plain)),
            lambda _: self._scores(),
            training.data.source.frame,
            None,
        )
        with diverting_warnings():  # robust() has given them
            meat = covariance.again(scores).meat
        return covariance.scale * cast(Floats, meat) - covariance.matrix(combinations)

    @property
    def _total_weight(self) -> float:
        """The sum of the weights in the solution."""
        raise NotImplementedError

    def _degeneracy(self, rows: Rows) -> str:
        """Say why the residuals mean nothing, if that is so."""
        raise NotImplementedError

    def _generalised(self, training: Training) -> Generalised | None:
        """Tell the diagnostics how this fit differs from least squares."""
        return None

    def _view(self, purpose: str, *, streams: bool = True, devices: bool = False) -> FitView:
        """The result does not refer to the fit, so that neither keeps the other alive."""
        training = self._rows_for(purpose)
        training.rows.require(purpose, streams=streams, devices=devices)
        return FitView(
            design=self._design,
            source=training.data.source,
            rows=training.rows,
            solution=self._solution,
            nobs=self.nobs,
            total_weight=self._total_weight,
            deviance=self.deviance,
            dispersion=self._dispersion,
            degenerate=self._degeneracy(training.rows) if self.df_resid else _NO_DF,
            robust=self._covariance.description,
            generalised=self._generalised(training),
            cluster=self._covariance.cluster,
            absorbed=self._absorbed,
            is_instrumented=training.data.preparation.substitution is not None,
        )

    @lazy
    def _influence(self) -> Influence:
        return Influence(self._view("influence()", devices=True))

    def influence(self) -> Influence:
        """Return each row's leverage, Cook's distance and other deletion measures."""
        return self._influence

    def vif(self) -> pd.DataFrame:
        """Return each term's variance inflation factor, generalised if it has several columns.

        `se_factor`, the VIF to the power 1/(2 df), is comparable among terms. No rows are needed.
        """
        solution = self._solution
        return inflation(self._design, solution, Correlations(solution), self._total_weight).table()

    def check(self, *, order_by: VectorLike | None = None) -> CheckReport:
        """Judge every assumption, by the size of a departure as well as by its p-value.

        `order_by`, a vector or a column's name, is the order in which to test independence.
        """
        view = self._view("check()")
        return CheckReport(self.formula, run_checks(view, order_by))

    def plot(self) -> Figure:
        """Draw R's four diagnostic panels. Many rows are drawn as a density."""
        return four_panels(self._view("plot()"))
