"""The result of least squares."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np

from fastreg.absorbed.demeaning import TOLERANCE, demeaned
from fastreg.absorbed.levels import with_levels, with_own_levels
from fastreg.annotations import Functions, Solver, TableLike, Unseen, VectorLike
from fastreg.arguments import check_choice
from fastreg.core.document import Document, Table, number, p_value
from fastreg.core.fit import saved_as
from fastreg.core.inputs import Capabilities, reopen_source, require_one_response
from fastreg.core.records import TestResult, table
from fastreg.core.training import (
    Data,
    Preparation,
    Sample,
    Training,
    check_moments,
    checked_moments,
)
from fastreg.core.within import Absorbed, rounding_left
from fastreg.data.design import Design
from fastreg.data.device import on_host
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.diagnostics.fit_view import PERFECT, ROUNDING
from fastreg.exceptions import diverting_warnings, warn
from fastreg.formula.source import FormulaDesign
from fastreg.inference.covariance import f_tail, judge_falls
from fastreg.inference.diagnosed import InferentialFit
from fastreg.inference.sandwich import Dependence
from fastreg.inference.stepping import SteppableFit
from fastreg.inference.summary import brief, linear_summary
from fastreg.inference.term_tests import by_wald, judge_terms
from fastreg.kernels.ols.ols_single_call import COEF
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import log_likelihood, solve
from fastreg.linalg.solution import Solution
from fastreg.linear.instruments import (
    INSTRUMENTED,
    InstrumentedState,
    SecondStage,
    Stages,
    check_instruments,
    two_stages,
)
from fastreg.linear.schema import LINEAR, LinearState
from fastreg.linear.single_call import try_small_rows, unpack_small
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.driver import on_first_chunk
from fastreg.passes.products import moments_about

if TYPE_CHECKING:
    import pandas as pd


def fit_linear(data: Data, solver: Solver) -> LinearFit:
    with data.progress():
        return _fit(data, solver)


def _fit(data: Data, solver: Solver) -> LinearFit:
    require_one_response("lm", data.source)
    if solver == "qr":
        data.require_rereading('solver="qr"')
    if data.formula is not None and data.formula.n_instrumented:
        (fit := _fit_instrumented(data, solver))._warn()
        return fit
    if data.absorbs:
        (fit := with_levels(data, (), partial(_fit_within, solver=solver)))._warn()
        return fit

    def run(design: Design, rows: Rows) -> Floats | Moments:
        results = try_small_rows(rows, design.intercept) if solver == "auto" else None
        return checked_moments(design, rows) if results is None else results

    training, found = data.first_pass(run)
    if not isinstance(found, Moments):
        return _small_fit(training, found)
    fit = LinearFit(solved(training, found, solver), training)
    fit._warn()
    return fit


def _fit_within(coded: Training, solver: Solver) -> LinearFit:
    training, moments = demeaned(coded)
    return LinearFit(solved(training, check_moments(training.design, moments), solver), training)


def _fit_instrumented(data: Data, solver: Solver) -> LinearFit:
    assert data.formula is not None
    check_instruments(data.formula)
    data.require_rereading("Two-stage least squares")
    if data.absorbs:
        return with_levels(data, (), partial(_in_two_stages, solver=solver))
    return data.first_pass(lambda *bound: _in_two_stages(Training(data, *bound), solver))[1]


def _in_two_stages(whole: Training, solver: Solver) -> LinearFit:
    if whole.data.absorbs:
        whole, moments = demeaned(whole)
        check_moments(whole.design, moments)
    else:
        moments = checked_moments(whole.design, whole.rows)
    return InstrumentedFit(*two_stages(whole, moments, solver))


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
    known = design, training.data.options, Sample.of(rows)
    return LinearState(
        *known, solver, moments, solution, absorbed=training.data.preparation.absorbed
    )


@saved_as("linear", LINEAR)
class LinearFit(InferentialFit[LinearState], SteppableFit[LinearState]):
    """A least-squares fit, made by `lm`. All but the coefficients is computed on first use."""

    _supports = Capabilities("lm", streams=True, devices=True)

    @property
    def _solution(self) -> Solution:
        return self._state.solution

    @property
    def _moments(self) -> Moments:
        return self._state.moments

    @property
    def _summary(self) -> Moments | None:
        return None if self._refits_from_source else self._moments

    @property
    def _has_leverage(self) -> bool:
        """Whether leaving out a row divides its residual by one less its known leverage."""
        return self._absorbed is None or self._absorbed.factors.n_solved == 1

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
        is_constant = math.sqrt(total) <= EPSILON * self._moments.norms[-1] / 2 + self._noise_left
        return (math.nan, math.nan) if is_constant else (explained, total)

    @property
    def _noise_left(self) -> float:
        """The length of the rounding that absorbing effects leaves in the response."""
        if (absorbed := self._absorbed) is None:
            return 0.0
        return float(rounding_left(absorbed.shift[-1], absorbed.sum_sq[-1], self._total_weight))

    @property
    def _total_sum_sq(self) -> float:
        """That of the response, before it lost any effects."""
        if self._absorbed is None:
            return self._sums_of_squares[1]
        total = float(self._absorbed.sum_sq[-1])
        return total if math.sqrt(total) > self._noise_left else math.nan

    @property
    def r2(self) -> float:
        """The share of variation explained: about the mean, or about zero with no constant."""
        if self._refits_from_source:
            return 1 - self.deviance / self._total_sum_sq
        explained, total = self._sums_of_squares
        return explained / total

    @property
    def within_r2(self) -> float:
        """The share explained of the variation that the absorbed effects leave."""
        self._require_absorbed("within_r2")
        explained, total = self._sums_of_squares
        return explained / total

    @property
    def adj_r2(self) -> float:
        """R², adjusted for the degrees of freedom."""
        return 1 - self.sigma**2 * (self.nobs - self._has_constant) / self._total_sum_sq

    @property
    def _is_constant(self) -> bool:
        """Whether the response varies by no more than rounding, beyond any absorbed effects."""
        return math.isnan(self._sums_of_squares[1])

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
        if df[0] and not self._is_constant:
            if self._state.robust is None:
                statistic = float(
                    judge_falls(
                        self._covariance, np.array(self._sums_of_squares[0]), np.array(df[0])
                    )[0]
                )
            else:
                axes = np.eye(self.rank)[:, self.intercept :]
                statistic = self._covariance.wald(self._solution.effects, axes)
        return TestResult(statistic, float(f_tail(statistic, *df)), df)

    def _sequential_table(self) -> pd.DataFrame:
        spans, effects = self._term_spans(), self._solution.effects
        df = np.array([span.stop - span.start for _, span in spans], np.int64)
        sum_sq = np.array([(effects[span] ** 2).sum() for _, span in spans])
        tests = judge_falls(self._covariance, sum_sq, df)
        return self._variance_table([term for term, _ in spans], df, sum_sq, tests)

    def _table_of_terms(self, kind: int) -> pd.DataFrame:
        found = judge_terms(self._parameters, kind, range(len(self.terms)))
        tests = by_wald(self._parameters, found).values()
        return self._variance_table(self.terms, found.df, found.fall, tests)

    def _variance_table(
        self, terms: Sequence[str], df: Any, sum_sq: Any, tests: Any
    ) -> pd.DataFrame:
        df, sum_sq = np.append(df, self.df_resid), np.append(sum_sq, self.deviance)
        undefined = 0 * self._sums_of_squares[1]  # NaN if the response is constant
        statistic, pvalue = (np.append(own + undefined, np.nan) for own in tests)
        columns = {"df": df, "sum_sq": sum_sq, "mean_sq": sum_sq / np.where(df, df, np.nan)}
        return table(columns | {"statistic": statistic, "pvalue": pvalue}, [*terms, "Residuals"])

    def predict(
        self,
        new: TableLike,
        *,
        offset: VectorLike | None = None,
        absorb: TableLike | None = None,
        unseen: Unseen = "raise",
    ) -> Floats:
        """Predict each row of `new`, on the scale of the formula's left side.

        A row with a missing value gets NaN. A level that the fit has not seen raises, or gets NaN
        with unseen="nan"; with "zero", an absorbed one gets its factor's average effect. `offset`
        and `absorb` are needed if the fit's were vectors.
        """
        if absorb is None and (result := self._predict_few(new, offset, unseen)) is not None:
            return result
        vectors = {"offset": offset, "absorb": absorb}
        return self._on_new("predict", new, vectors, self._predict_rows, unseen=unseen)

    def predict_interval(
        self,
        new: TableLike,
        kind: Literal["prediction", "confidence"] = "prediction",
        level: float = 0.95,
        *,
        offset: VectorLike | None = None,
        weights: VectorLike | None = None,
        absorb: TableLike | None = None,
        unseen: Unseen = "raise",
    ) -> pd.DataFrame:
        """Return predictions with limits for a new observation, or for its mean ("confidence").

        `weights` are the new observations' precisions, 1 unless given.
        """
        check_choice("kind", kind, ("prediction", "confidence"))
        vectors = {"offset": offset, "weights": weights, "absorb": absorb}
        return self._interval(new, vectors, kind, level, unseen)

    def _noise(self, rows: Rows, data: Data) -> Floats | float:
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

    def _scores(self) -> tuple[Floats, Floats]:
        rows = self._rows_for("robust()").rows
        if rows.weights is rows.keep is rows.device is None:
            return np.broadcast_to(1.0, rows.n_rows), self.residuals
        weights = self._weights()
        return weights, np.where(weights > 0, self.residuals, 0.0)

    def update(
        self, change: str, data: TableLike | None = None, *, functions: Functions | None = None
    ) -> LinearFit:
        """Fit a changed formula, such as ". ~ . + I(x^2)", with the same options.

        The data is the same unless other data is given. The errors are the ordinary ones.
        """
        fit = fit_linear(self._updated_data(change, data, functions), self._state.solver)
        return self._passing_on_selection(fit, change, data)

    def _refit(self, training: Training) -> Self:
        if self._absorbs:
            return cast(Self, _fit_within(with_own_levels(training, ()), self._solver))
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
        elif math.sqrt(self.deviance) <= 4 * EPSILON * self._moments.norms[-1] + self._noise_left:
            notes.append("The fit is perfect but for rounding, so the tests mean nothing.")
        notes += self._selection_notes()
        lines = self._dropped_lines() + self._effect_lines()
        within_r2 = self.within_r2 if self._absorbs else None
        errors = self._covariance.description
        return linear_summary(self, self._heading(), quartiles, errors, lines, notes, within_r2)

    def _heading(self) -> str:
        return f"Least squares: {self.formula}"

    def _brief(self) -> Document:
        return brief(self._heading(), self._shown, self.coef)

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
        noise += EPSILON * (slopes * norms[1:-1]).sum() + self._noise_left
        if self._absorbed is not None and self._absorbed.factors.n_solved > 1:
            noise += 10 * TOLERANCE * math.sqrt(moments.products[-1, -1])
        return PERFECT if math.sqrt(self.deviance) <= noise else ""


@saved_as("instrumented", INSTRUMENTED)
class InstrumentedFit(LinearFit):
    """A two-stage least-squares fit, made by `lm` from a formula with instruments.

    Residuals and predictions use the instrumented columns themselves. Leverage and the checks are
    those of the second stage.
    """

    _state: InstrumentedState
    _refits_from_source = _tests_by_wald = True
    _has_leverage = False

    @lazy
    def _stages(self) -> Stages:
        return Stages(cast(FormulaDesign, self._state.design))

    @property
    def _design(self) -> Design:
        return self._stages.second

    @lazy
    def _absorbed(self) -> Absorbed | None:
        whole = self._state.absorbed
        return whole and whole.part(self._stages.second_positions)

    @property
    def _own_preparation(self) -> Preparation:
        whole, firsts = self._state.absorbed, self._state.first_stages
        second = SecondStage.of(self._stages, firsts, self._state.offset_coef)
        return Preparation(whole.factors if whole else None, None, whole, second)

    @property
    def _total_sum_sq(self) -> float:
        return self._state.tests.total_sum_sq or math.nan

    @property
    def within_r2(self) -> float:
        """The share explained of the variation that the absorbed effects leave."""
        self._require_absorbed("within_r2")
        return 1 - self.deviance / (self._state.tests.within_sum_sq or math.nan)

    @property
    def loglik(self) -> float:
        """NaN, since two-stage least squares has no likelihood; so are `aic` and `bic`."""
        return math.nan

    def _as_given(self, rows: Rows, data: Data) -> Rows:
        new = self._new_data(data.source.frame, data.arguments["offset"], data.arguments["weights"])
        return self._meet(new, "nan", None).bind(rows.keep)[1]

    def _check_likelihood(self, purpose: str) -> None:
        raise TypeError(
            f"{purpose} compares residual sums of squares, which two-stage least squares does not "
            "minimise. Use the tests of fit.wald() or fit.anova()."
        )

    @property
    def first_stage(self) -> dict[str, LinearFit]:
        """Each instrumented column's fit to the instruments and other terms, with such errors."""
        return dict(self._first_fits)

    @lazy
    def _first_fits(self) -> dict[str, LinearFit]:
        state, stages, fits = self._state, self._stages, {}
        options = replace(state.options, offset=False)
        for design, position, (solver, solution, moments, robust) in zip(
            stages.firsts, stages.instrumented, state.first_stages, strict=True
        ):
            absorbed = state.absorbed and state.absorbed.part(stages.first_positions(position))
            own = LinearState(
                design,
                options,
                state.sample,
                solver,
                moments,
                solution,
                robust=robust,
                absorbed=absorbed,
            )
            fits[design.response] = LinearFit._lazily(
                partial(lambda known: known, own), partial(_first_training, self._training, own)
            )
        return fits

    def iv_tests(self) -> pd.DataFrame:
        """Test that the instruments are strong, that they are needed, and that they agree.

        `weak: NAME` is the F test of the instruments in that first stage, with this fit's kind of
        errors; below 10 is weak. With several instrumented columns `cragg_donald` judges them
        together. `wu_hausman` tests whether least squares differs, and `sargan` whether spare
        instruments contradict each other. These three assume equal variances.
        """
        from scipy.special import chdtrc

        tests, found = self._state.tests, {}
        count, spare = tests.n_instruments, tests.n_instruments - tests.n_instrumented
        for name, fit in self._first_fits.items():
            covariance, axes = fit._covariance, np.eye(fit.rank)[:, fit.rank - count :]
            statistic = covariance.wald(fit._solution.effects, axes)
            found[f"weak: {name}"] = statistic, count, f_tail(statistic, count, covariance.df)
        if len(found) > 1:
            found["cragg_donald"] = tests.cragg_donald, count, math.nan
        df = tests.n_endogenous, self.df_resid - tests.n_endogenous
        found["wu_hausman"] = tests.wu_hausman, df[0], f_tail(tests.wu_hausman, *df)
        sargan = tests.sargan if spare else math.nan
        found["sargan"] = sargan, spare, chdtrc(spare, sargan)
        columns = zip(("statistic", "df", "pvalue"), zip(*found.values(), strict=True), strict=True)
        return table({name: np.array(values) for name, values in columns}, list(found))

    def _robust_state(self, kind: str | None, dependence: Dependence) -> InstrumentedState:
        kind = "HC1" if kind is None else kind
        own = self._robust_covariance(kind, dependence)
        with diverting_warnings():
            firsts = tuple(
                stage._replace(robust=fit._robust_covariance(kind, dependence))
                for stage, fit in zip(
                    self._state.first_stages, self._first_fits.values(), strict=True
                )
            )
        return replace(self._state, robust=own, first_stages=firsts)

    def _refit(self, training: Training) -> Self:
        whole = training.rebound(training.data.prepared(Preparation()))
        return cast(
            Self,
            _in_two_stages(with_own_levels(whole, ()) if self._absorbs else whole, self._solver),
        )

    def _heading(self) -> str:
        return f"Two-stage least squares: {self.formula}"

    def summary(self) -> Document:
        """Return the summary table, and the tests of the instruments."""
        cells: Any = [
            (name, number(statistic), str(df), p_value(pvalue))
            for name, statistic, df, pvalue in self.iv_tests().itertuples()
        ]
        tests = Table(("", "Statistic", "df", "p-value"), cells)
        return Document([*super().summary().sections, ["Tests of the instruments:", tests]])


def _first_training(second: Training | None, first: LinearState) -> Training | None:
    """Open the data again for a first stage, on the rows of the second."""
    if second is None:
        return None
    check_unchanged(second.rows)
    data, design = second.data, replace(cast(FormulaDesign, first.design), array_design=None)
    source, options = reopen_source(design, data.source.frame), data.options
    own = Data(
        source, data.arguments["weights"], None, options.missing, options.threads, data.absorb
    )
    return second.rebound(
        own.prepared(data.preparation._replace(absorbed=first.absorbed, substitution=None))
    )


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
