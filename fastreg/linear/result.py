"""The result of least squares."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from fastreg.annotations import Functions, Solver, TableLike, VectorLike
from fastreg.arguments import check_choice
from fastreg.core.document import Document
from fastreg.core.fit import per_row, saved_as
from fastreg.core.inputs import Capabilities, require_one_response
from fastreg.core.records import TestResult, table
from fastreg.core.training import Data, Sample, Training, checked_moments
from fastreg.data.design import Design
from fastreg.data.device import on_host
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.diagnostics.fit_view import PERFECT, ROUNDING
from fastreg.exceptions import warn
from fastreg.inference.estimates import (
    f_tail,
)
from fastreg.inference.stepping import SteppableFit
from fastreg.inference.summary import brief, linear_summary
from fastreg.kernels.ols.ols_single_call import COEF
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import log_likelihood, solve
from fastreg.linalg.solution import Solution
from fastreg.linear.schema import LINEAR, LinearState
from fastreg.linear.single_call import try_small_rows, unpack_small
from fastreg.passes.driver import on_first_chunk
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import evaluate

if TYPE_CHECKING:
    import pandas as pd


def fit_linear(data: Data, solver: Solver) -> LinearFit:
    require_one_response("lm", data.source)
    if solver == "qr":
        data.require_rereading('solver="qr"')

    def run(design: Design, rows: Rows) -> Floats | Moments:
        results = try_small_rows(rows, design.intercept) if solver == "auto" else None
        return checked_moments(design, rows) if results is None else results

    training, found = data.first_pass(run)
    if not isinstance(found, Moments):
        return _small_fit(training, found)
    fit = LinearFit(solved(training, found, solver), training)
    fit._warn()
    return fit


def _small_fit(training: Training, results: Floats) -> LinearFit:
    """Wrap the small kernel's results, in which no column is aliased."""
    design, rows, width = training.design, training.rows, len(training.rows.slots) - 2

    def get_state() -> LinearState:
        known = design, training.data.options, Sample.of(rows)
        return LinearState(*known, "auto", *unpack_small(results, width))

    coef = results[COEF, 1 - design.intercept : width + 1]
    return LinearFit._lazily(get_state, lambda: training, coef=coef)


def solved(training: Training, moments: Moments, solver: Solver) -> LinearState:
    design, rows = training.design, training.rows
    solution = solve(rows, moments, design.intercept, solver)
    return LinearState(design, training.data.options, Sample.of(rows), solver, moments, solution)


@saved_as("linear", LINEAR)
class LinearFit(SteppableFit[LinearState]):
    """A least-squares fit, made by `lm`. All but the coefficients is computed on first use."""

    _supports = Capabilities("lm", streams=True, devices=True)

    @property
    def _solution(self) -> Solution:
        return self._state.solution

    @property
    def _moments(self) -> Moments:  # type: ignore[override]
        return self._state.moments

    @property
    def _solver(self) -> Solver:
        return self._state.solver

    @property
    def _total_weight(self) -> float:
        return self._moments.total_weight

    @property
    def nobs(self) -> int:
        return self._moments.nobs

    @property
    def deviance(self) -> float:
        """The weighted residual sum of squares."""
        return self._solution.rss if self.df_resid else 0.0

    @property
    def sigma(self) -> float:
        """The residual standard error."""
        return math.sqrt(self.deviance / self.df_resid) if self.df_resid else math.nan

    @lazy
    def _sums_of_squares(self) -> tuple[float, float]:
        """The explained and the total one; NaN if the response varies by no more than rounding."""
        explained = float((self._solution.effects[self.intercept :] ** 2).sum())
        total = explained + self.deviance
        is_constant = math.sqrt(total) <= EPSILON * self._moments.norms[-1] / 2
        return (math.nan, math.nan) if is_constant else (explained, total)

    @property
    def r2(self) -> float:
        """The share of variation explained: about the mean, or about zero with no intercept."""
        explained, total = self._sums_of_squares
        return explained / total

    @property
    def adj_r2(self) -> float:
        """R², adjusted for the degrees of freedom."""
        return 1 - self.sigma**2 * (self.nobs - self.intercept) / self._sums_of_squares[1]

    @property
    def loglik(self) -> float:
        """The greatest log-likelihood."""
        return float(log_likelihood(self.deviance, self._moments))

    def _gram(self) -> Floats:
        return self._moments.products

    @lazy
    def f_test(self) -> TestResult:
        """The test of all coefficients but the intercept; Wald's, if the errors are robust."""
        df, statistic = (self.rank - self.intercept, int(self._covariance.df)), math.nan
        if df[0] and not math.isnan(self.r2):
            if self._state.robust is None:
                statistic = float(
                    self._test_of_fall(np.array(self._sums_of_squares[0]), np.array(df[0]))[0]
                )
            else:
                axes = np.eye(self.rank)[:, self.intercept :]
                statistic = self._covariance.wald(self._solution.effects, axes)
        return TestResult(statistic, float(f_tail(statistic, *df)), df)

    def anova(self) -> pd.DataFrame:
        """Return the sum of squares that each term adds to those before it.

        On a robust fit the tests are Wald's, of each term given all that do not contain it.
        """
        spans, effects = self._term_spans(), self._solution.effects
        terms = [term for term, _ in spans]
        df = np.array([span.stop - span.start for _, span in spans] + [self.df_resid])
        sum_sq = np.array([(effects[span] ** 2).sum() for _, span in spans] + [self.deviance])
        mean_sq, tests = sum_sq / np.where(df, df, np.nan), np.full((2, len(df)), np.nan)
        if self._state.robust is not None:
            df[:-1], *tests[:, :-1] = self._wald_by_term(terms)
        else:
            tests[:, :-1] = self._test_of_fall(sum_sq[:-1], df[:-1])
        statistic, pvalue = tests + 0 * self.r2  # NaN if the response is constant
        columns = {"df": df, "sum_sq": sum_sq, "mean_sq": mean_sq}
        return table(columns | {"statistic": statistic, "pvalue": pvalue}, [*terms, "Residuals"])

    @per_row
    def residuals(self) -> Floats:
        """The unweighted residual of each input row, NaN where the row was dropped."""
        solution, rows = self._solution, self._rows_for("residuals").rows
        return evaluate(rows, solution.shift, solution.residual_direction[None])[0]

    def predict_interval(
        self,
        new: TableLike,
        kind: Literal["prediction", "confidence"] = "prediction",
        level: float = 0.95,
        *,
        offset: VectorLike | None = None,
        weights: VectorLike | None = None,
    ) -> pd.DataFrame:
        """Return predictions with limits for a new observation, or for its mean ("confidence").

        `weights` are the new observations' precisions, 1 unless given.
        """
        check_choice("kind", kind, ("prediction", "confidence"))

        def compute(rows: Rows, data: Data) -> pd.DataFrame:
            critical = self._critical_value(level)
            centre = self._linear_predictor(rows, data)
            variance = self._covariance.row_variances(self._solution, rows)
            if kind == "prediction":
                variance += self._noise(rows, data)
            margin = np.sqrt(variance, out=variance)
            margin *= critical
            return self._interval_table(data, centre, centre - margin, centre + margin)

        vectors = {"offset": offset, "weights": weights}
        return self._on_new("predict_interval", new, vectors, compute, kind=kind, level=level)

    def _noise(self, rows: Rows, data: Data) -> Floats | float:
        """Return the variance of each new observation about its mean."""
        if rows.weights is not None:
            data.screen()
            with np.errstate(divide="ignore", invalid="ignore"):
                return np.divide(self.sigma**2, take(rows.weights, 0, rows.n_rows), dtype=float)
        if self._options.weights:
            warn(
                "The fit is weighted, and these intervals give each new row a weight of 1. "
                "Pass their weights as weights=."
            )
        return self.sigma**2

    def _working_residuals(self) -> Floats:
        return self.residuals

    def update(
        self, change: str, data: TableLike | None = None, *, functions: Functions | None = None
    ) -> LinearFit:
        """Fit a changed formula, such as ". ~ . + I(x^2)", with the same options.

        The data is the same unless other data is given. The errors are the ordinary ones.
        """
        fit = fit_linear(self._updated_data(change, data, functions), self._state.solver)
        return self._passing_on_selection(fit, change, data)

    def _refit(self, training: Training) -> Self:
        moments = checked_moments(training.design, training.rows)
        return self._from_summary(training, moments, lambda: training)

    def summary(self) -> Document:
        """Return R's summary table, to print or to show in a notebook."""
        is_plain, notes = self._options.weights is False, []

        def used(rows: Rows) -> Floats:
            if is_plain and not self.n_dropped:
                return self.residuals.copy()
            weights = self._weights()
            return (np.sqrt(weights) * self.residuals)[weights > 0]

        quartiles = self._quartile_section("Residuals" if is_plain else "Weighted residuals", used)
        if not self.df_resid:
            notes.append("There are no more rows than coefficients, so errors cannot be estimated.")
        elif math.isnan(self.r2):
            notes.append("The response is constant, so R-squared and the tests are undefined.")
        elif math.sqrt(self.deviance) <= 4 * EPSILON * self._moments.norms[-1]:
            notes.append("The fit is perfect but for rounding, so the tests mean nothing.")
        notes += self._selection_notes()
        return linear_summary(self, quartiles, self._covariance.description, notes)

    def _brief(self) -> Document:
        return brief(f"Least squares: {self.formula}", self.names, self.coef)

    def _from_summary(
        self, training: Training, moments: Moments, get_training: Callable[[], Training]
    ) -> Self:
        state = solved(training, moments, self._solver)
        return self._lazily(lambda: state, get_training)

    def _matches(self, training: Training) -> bool:
        return self._moments.matches(moments_about(training.rows, self._moments.shift))

    def _degeneracy(self, rows: Rows) -> str:
        if math.isnan(self.r2):
            return "The response is constant"
        moments, slopes = self._state.moments, abs(self._solution.coef[1:])
        norms = moments.norms
        response = norms[-1] + _typical_offset(rows) * math.sqrt(moments.total_weight)
        # Rounding comes from our own arithmetic, and from that which made the response.
        noise = ROUNDING * (response + (slopes * np.sqrt(moments.products.diagonal()[1:-1])).sum())
        noise += EPSILON * (slopes * norms[1:-1]).sum()
        return PERFECT if math.sqrt(self.deviance) <= noise else ""


_OFFSET_ROWS = 1000


def _typical_offset(rows: Rows) -> float:
    """Only the order of magnitude matters, so the first rows will do."""
    if rows.offset is None:
        return 0.0
    if rows.stream is not None:
        return on_first_chunk(rows, _typical_offset)
    sizes = abs(on_host(take(rows.offset, 0, min(rows.n_rows, _OFFSET_ROWS))).astype(float))
    sizes = sizes[np.isfinite(sizes)]
    return float(np.median(sizes)) if len(sizes) else 0.0
