"""The result of least squares."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.arguments import check_choice
from fastreg.core.document import Document
from fastreg.core.fit import per_row, predict_chunks
from fastreg.core.inputs import require_one_response
from fastreg.core.records import TestResult
from fastreg.core.training import Data, Options, Sample, Training, checked_moments
from fastreg.data.design import Design, Functions
from fastreg.data.device import on_callers_stream
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.data.streams import as_stream
from fastreg.exceptions import OTHER_ROWS, warn
from fastreg.inference.covariance import Covariance
from fastreg.inference.estimates import (
    InferentialFit,
    by_name,
    f_tail,
    from_state_field,
    table,
    warn_of_dependence,
)
from fastreg.inference.stepping import Selection
from fastreg.inference.summary import brief, linear_summary, quartile_section
from fastreg.kernels.ols.ols_single_call import COEF
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import solve
from fastreg.linalg.solution import Solution
from fastreg.linear.single_call import try_small_rows, unpack_small
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import evaluate

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class LinearState:
    """All that a least-squares fit knows, apart from its rows."""

    design: Design
    options: Options
    sample: Sample
    solver: str
    moments: Moments
    solution: Solution
    robust: Covariance | None = None
    selection: Selection | None = None


def fit_linear(data: Data, solver: str) -> LinearFit:
    require_one_response("lm", data.source)
    if solver == "qr" and data.stream is not None:
        data.stream.require_rereading('solver="qr"')

    def run(design: Design, rows: Rows) -> Floats | Moments:
        results = try_small_rows(rows, design.intercept) if solver == "auto" else None
        return checked_moments(design, rows) if results is None else results

    training, found = data.first_pass(run)
    if not isinstance(found, Moments):
        return _small_fit(training, found)
    fit = from_state(solved(training, found, solver), training)
    fit._warn()
    return fit


def _small_fit(training: Training, results: Floats) -> LinearFit:
    """Wrap the small kernel's results, in which no column is aliased."""
    design, rows, width = training.design, training.rows, len(training.rows.slots) - 2

    def get_state() -> LinearState:
        known = design, training.data.options, Sample.of(rows), "auto"
        return LinearState(*known, *unpack_small(results, width))

    return LinearFit(results[COEF, 1 - design.intercept : width + 1], get_state, lambda: training)


def solved(training: Training, moments: Moments, solver: str) -> LinearState:
    design, rows = training.design, training.rows
    solution = solve(rows, moments, design.intercept, solver)
    return LinearState(design, training.data.options, Sample.of(rows), solver, moments, solution)


def from_state(state: LinearState, training: Training | None = None) -> LinearFit:
    return from_state_lazily(state, lambda: training)


def from_state_lazily(state: LinearState, get_training: Callable[[], Training | None]) -> LinearFit:
    coef = by_name(state.design, state.solution, state.solution.coef)
    return LinearFit(coef, lambda: state, get_training)


def log_likelihood(rss: Any, moments: Moments) -> Any:
    """Return the greatest log-likelihood of these rows, given the residual sum of squares."""
    with np.errstate(divide="ignore"):
        log_variance = np.log(rss) - math.log(moments.nobs)
    return (moments.log_weights - moments.nobs * (log_variance + math.log(math.tau) + 1)) / 2


class LinearFit(InferentialFit):
    """A least-squares fit, made by `lm`. All but the coefficients is computed on first use."""

    _state: LinearState
    _solution, _moments = from_state_field("solution"), from_state_field("moments")
    _estimates_dispersion = True

    @lazy
    def _covariance(self) -> Covariance:
        return self._state.robust or Covariance(self.sigma**2, self.df_resid)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_state, (self._state,)

    @property
    def nobs(self) -> int:
        """The number of rows used: complete, and of positive weight."""
        return self._moments.nobs

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom."""
        return self.nobs - self.rank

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

    @property
    def aic(self) -> float:
        """Akaike's criterion."""
        return 2 * (self.rank + 1) - 2 * self.loglik

    @property
    def bic(self) -> float:
        """Schwarz's Bayesian criterion."""
        return math.log(self.nobs) * (self.rank + 1) - 2 * self.loglik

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
    def fitted(self) -> Floats:
        """The fitted value of each input row, NaN where the row was dropped."""
        return self._linear_predictor(self._rows_for("fitted").rows)

    @per_row
    def residuals(self) -> Floats:
        """The unweighted residual of each input row, NaN where the row was dropped."""
        solution, rows = self._solution, self._rows_for("residuals").rows
        return evaluate(rows, solution.shift, solution.residual_direction[None])[0]

    def predict(self, new: Any, *, offset: Any = None) -> Floats:
        """Predict each row of `new`, on the scale of the formula's left side.

        A row with a missing value gets NaN. `offset` is needed if the fit's was a vector.
        """
        if (result := self._few.predict(new, offset)) is not None:
            return result
        if (stream := as_stream(new)) is not None:
            return predict_chunks(self, "predict", stream, {"offset": offset})
        return self._predict_new(new, offset)

    def predict_interval(
        self,
        new: Any,
        kind: str = "prediction",
        level: float = 0.95,
        *,
        offset: Any = None,
        weights: Any = None,
    ) -> pd.DataFrame:
        """Return predictions with limits for a new observation, or for its mean ("confidence").

        `weights` are the new observations' precisions, 1 unless given.
        """
        check_choice("kind", kind, ("prediction", "confidence"))
        if (stream := as_stream(new)) is not None:
            vectors = {"offset": offset, "weights": weights}
            return predict_chunks(self, "predict_interval", stream, vectors, kind=kind, level=level)
        critical, data = self._critical_value(level), self._new_data(new, offset, weights)
        rows = data.bind()[1]
        with on_callers_stream(rows.device):
            centre = self._linear_predictor(rows, data)
            variance = self._covariance.row_variances(self._solution, rows)
            if kind == "prediction" and rows.weights is None:
                if self._options.weights:
                    warn(
                        "The fit is weighted, and these intervals give each new row a weight of 1. "
                        "Pass their weights as weights=."
                    )
                variance += self.sigma**2
            elif kind == "prediction" and rows.weights is not None:
                data.screen()
                with np.errstate(divide="ignore", invalid="ignore"):
                    variance += np.divide(
                        self.sigma**2, take(rows.weights, 0, rows.n_rows), dtype=float
                    )
            margin = np.sqrt(variance, out=variance)
            margin *= critical
            return self._interval_table(data, centre, centre - margin, centre + margin)

    def _working_residuals(self) -> Floats:
        return self.residuals

    def robust(self, kind: str = "HC3", cluster: Any = None) -> LinearFit:
        """Return the same fit with errors that allow unequal variances, or clusters of rows."""
        covariance = self._robust_covariance(kind, cluster)
        return from_state(replace(self._state, robust=covariance), self._training)

    def update(
        self, change: str, data: Any = None, *, functions: Functions | None = None
    ) -> LinearFit:
        """Fit a changed formula, such as ". ~ . + I(x^2)", with the same options.

        The data is the same unless other data is given. The errors are the ordinary ones.
        """
        fit = fit_linear(self._updated_data(change, data, functions), self._state.solver)
        return self._passing_on_selection(fit, change, data)

    def _refit(self, training: Training, moments: Moments | None = None) -> LinearFit:
        moments = moments or checked_moments(training.design, training.rows)
        return from_state(solved(training, moments, self._state.solver), training)

    def _predict_rows(self, rows: Rows) -> Floats:
        return self._linear_predictor(rows)

    def _selected(self, selection: Selection) -> LinearFit:
        return from_state_lazily(replace(self._state, selection=selection), self._get_training)

    def _warn(self) -> None:
        warn_of_dependence(self._design, self._solution, self.nobs)

    def with_data(
        self, data: Any, y: Any = None, *, weights: Any = None, offset: Any = None
    ) -> LinearFit:
        """Return the fit with its training rows restored, after checking that they are the same.

        Pass the data, or X and y, and any weights or offset that were given as vectors.
        """
        known = self._moments
        training, found = self._training_data(data, y, weights, offset).first_pass(
            lambda _, rows: moments_about(rows, known.shift)
        )
        if not known.matches(found):
            raise ValueError(OTHER_ROWS)
        state = replace(self._state, sample=Sample.of(training.rows))
        return from_state(state, training)

    def summary(self) -> Document:
        """Return R's summary table, to print or to show in a notebook."""
        quartiles, notes = [], []
        if self._has_rows_in_memory and self.df_resid:
            title = "Residuals" if self._options.weights is False else "Weighted residuals"
            with on_callers_stream(self._rows_for("summary()").rows.device):
                if self._options.weights is False and not self.n_dropped:
                    residuals = self.residuals.copy()
                else:
                    weights = self._weights()
                    residuals = (np.sqrt(weights) * self.residuals)[weights > 0]
                quartiles = quartile_section(title, residuals)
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
