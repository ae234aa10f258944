"""The result of fitting a generalised linear model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.arguments import check_choice
from fastreg.core.document import Document
from fastreg.core.family import LinkedFamily, spans_of
from fastreg.core.fit import per_row, predict_chunks
from fastreg.core.refitting import Scoring
from fastreg.core.training import Sample, Training
from fastreg.data.design import Design, Functions
from fastreg.data.device import on_callers_stream
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.data.streams import as_stream
from fastreg.exceptions import OTHER_ROWS
from fastreg.generalised.fitting import GeneralisedState, fit_rows
from fastreg.generalised.irls_passes import score_rows
from fastreg.generalised.outcome import OutcomeData, event_in, reopen_outcome, with_labels
from fastreg.generalised.problem import Ending, NoStartError
from fastreg.generalised.refits import profile_interval, sequential_table, start_without
from fastreg.inference.covariance import Covariance
from fastreg.inference.estimates import InferentialFit, by_name, from_state_field
from fastreg.inference.summary import brief, generalised_summary, quartile_section
from fastreg.kernels.glm.scoring import INFORMATION
from fastreg.lazy import lazy
from fastreg.linalg.solution import express
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.threads import run_in_order

if TYPE_CHECKING:
    import pandas as pd

_SCALES = "response", "link"
_VANISHED = 1e-5  # of a row's weight; IRLS stops when separated rows hold a hundredth of this


def _by_position(design: Design, start: Any) -> Floats | None:
    if start is None:
        return None
    try:
        coef = np.array(start, float)
    except (TypeError, ValueError):
        raise TypeError(f"start must be a vector of numbers, not {start!r}.") from None
    if coef.shape != (len(design.names),) or np.isinf(coef).any():
        raise ValueError(
            f"start needs a finite number for each of the {len(design.names):,} columns, the "
            f"intercept first, but its shape is {coef.shape}."
        )
    return np.concatenate([np.zeros(int(not design.intercept)), np.nan_to_num(coef)])


def fit_generalised(
    data: OutcomeData, max_iter: int, event: str, start: Any = None
) -> GeneralisedFit:
    training, state = data.first_pass(
        lambda design, rows: fit_rows(
            data, design, rows, max_iter, event, _by_position(design, start)
        )
    )
    state.warn()
    return from_state(state, training)


def from_state(state: GeneralisedState, training: Training | None = None) -> GeneralisedFit:
    solution = state.estimate.solution
    coef = by_name(state.design, solution, solution.coef)
    return GeneralisedFit(coef, lambda: state, lambda: training)


class GeneralisedFit(InferentialFit):
    """A generalised linear model, made by `glm`. Per-row results are computed on first use.

    Attributes:
        family, link: Their names.
        nobs: The number of rows used: complete, and of positive weight.
        deviance, null_deviance: Of the fit, and of the model with only any intercept and offset.
        n_iter: The number of steps taken.
    """

    _state: GeneralisedState
    _family: LinkedFamily = from_state_field("family")
    _solution = from_state_field("estimate.solution")

    family: str = from_state_field("family.name")
    link: str = from_state_field("family.link")
    nobs: int = from_state_field("outcomes.nobs")
    deviance: float = from_state_field("estimate.deviance")
    null_deviance: float = from_state_field("null_deviance")
    n_iter: int = from_state_field("estimate.n_iter")

    @property
    def _estimates_dispersion(self) -> bool:
        return not self._family.fixed_dispersion

    @lazy
    def _covariance(self) -> Covariance:
        if (robust := self._state.robust) is None:
            return Covariance(self.dispersion, self._df_of_tests)
        return replace(robust, least=max(robust.least, self._vanished))

    @property
    def _vanished(self) -> float:
        """A robust variance that only the vanishing residuals of separated rows could give."""
        outcomes = self._state.outcomes
        typical = outcomes.deviance if self._family.deviance_has_units else outcomes.weight
        return _VANISHED * typical / self.nobs * bool(self.separated)

    def _gram(self) -> Floats:
        from scipy.linalg import solve_triangular

        estimate = self._state.estimate
        products, change = estimate.products, estimate.point.change
        for _ in range(2 * bool(len(change.positions))):  # undo the change on each side
            mixing = express(np.eye(len(products)), change)
            with one_blas_thread():
                products = solve_triangular(mixing, products, lower=True).T
        return products

    def __reduce__(self) -> tuple[Any, ...]:
        return from_state, (self._state,)

    @property
    def converged(self) -> bool:
        """Whether the search reached a finite best fit inside the family's range."""
        return self._state.estimate.ending is Ending.CONVERGED

    @property
    def on_boundary(self) -> bool:
        """Whether the optimum has means at the edge of their range, which voids standard errors."""
        return self._state.estimate.ending is Ending.AT_BOUNDARY

    @property
    def separated(self) -> tuple[str, ...]:
        """The terms that predict some rows perfectly, and so have no finite estimate."""
        state = self._state
        return tuple(state.unsettled) if state.estimate.ending is Ending.SEPARATED else ()

    @property
    def df_resid(self) -> int:
        """The residual degrees of freedom."""
        return self.nobs - self.rank

    @property
    def df_null(self) -> int:
        """The degrees of freedom of the null model."""
        return self.nobs - self.intercept

    @property
    def _df_of_tests(self) -> float:
        return self.df_resid if self._estimates_dispersion else math.inf

    @property
    def dispersion(self) -> float:
        """1 for the binomial and Poisson families; else Pearson's χ² over `df_resid`."""
        if self._family.fixed_dispersion:
            return 1.0
        return self._solution.rss / self.df_resid if self.df_resid else math.nan

    @property
    def loglik(self) -> float:
        """The log-likelihood, which a quasi family does not have."""
        return self._family.loglik(self.deviance, self._state.outcomes)

    @property
    def aic(self) -> float:
        """Akaike's criterion."""
        return 2 * (self.rank + self._estimates_dispersion) - 2 * self.loglik

    @property
    def bic(self) -> float:
        """Schwarz's Bayesian criterion."""
        n_parameters = self.rank + self._estimates_dispersion
        return math.log(self.nobs) * n_parameters - 2 * self.loglik

    @property
    def _total_working_weight(self) -> float:
        return float(self._state.estimate.products[0, 0])

    def conf_int(self, level: float = 0.95, method: str = "wald") -> Floats:
        """Return each coefficient's limits: Wald's, or with "profile" those of the likelihood."""
        check_choice("method", method, ("wald", "profile"))
        return super().conf_int(level) if method == "wald" else profile_interval(self, level)

    def anova(self) -> pd.DataFrame:
        """Return the deviance that each term removes from the model of those before it.

        On a robust fit the tests are Wald's, of each term given all that do not contain it.
        """
        return sequential_table(self)

    @per_row
    def linear_predictor(self) -> Floats:
        """The predictor of each input row, offset included; NaN where the row was dropped."""
        return self._linear_predictor(self._rows_for("a result for each row").rows)

    def _by_row(self, member: str) -> Floats:
        """Return a member of `LinkedFamily.rows` for every row."""
        eta, rows = self.linear_predictor, self._rows_for("a result for each row").rows
        response = rows.response
        assert response is not None
        check_unchanged(rows)
        result = np.zeros_like(eta)

        def fill(spans: Iterator[tuple[int, int]]) -> None:
            for span in spans:
                weights = 1.0 if rows.weights is None else take(rows.weights, *span)
                values = self._family.rows(take(response, *span), weights, take(eta, *span))
                result[slice(*span)] = getattr(values, member)

        threads = rows.threads if rows.device is None else 1
        run_in_order([[span] for span in spans_of(eta)], fill, lambda _: None, threads)
        return result

    @per_row
    def response(self) -> Floats:
        """The response as it was fitted: for the binomial family, the share of successes."""
        eta, rows = self.linear_predictor, self._rows_for("response").rows
        assert rows.response is not None
        check_unchanged(rows)
        return take(rows.response, 0, rows.n_rows) + 0 * eta

    @per_row
    def fitted(self) -> Floats:
        """The fitted mean of each input row."""
        check_unchanged(self._rows_for("a result for each row").rows)
        return self._family.mean(self.linear_predictor)

    @per_row
    def residuals(self) -> Floats:
        """Deviance residuals, whose squares add up to the deviance."""
        return self._by_row("deviance_residual")

    @per_row
    def pearson_residuals(self) -> Floats:
        """The response less its mean, over its standard deviation at a dispersion of 1."""
        return self._by_row("pearson")

    @per_row
    def working_residuals(self) -> Floats:
        """Each row's residual on the scale of the link."""
        return self._by_row("working_residual")

    @per_row
    def working_weights(self) -> Floats:
        """The weights of the last iteration, prior weights included; zero in a dropped row."""
        weights = self._by_row("working_weight")
        return np.where(weights > 0, weights, 0.0)

    def _weights(self) -> Floats:
        return self.working_weights

    def _working_residuals(self) -> Floats:
        return self.working_residuals

    def predict(self, new: Any, scale: str = "response", *, offset: Any = None) -> Floats:
        """Predict the mean of each row of `new`, or with scale="link" its linear predictor.

        A row with a missing value gets NaN, as does a mean outside the family's range. `offset` is
        needed if the fit's was a vector.
        """
        if scale != "response":
            check_choice("scale", scale, _SCALES)
        if (eta := self._few.predict(new, offset)) is None:
            if (stream := as_stream(new)) is not None:
                return predict_chunks(self, "predict", stream, {"offset": offset}, scale=scale)
            eta = self._predict_new(new, offset)
        return eta if scale == "link" else self._family.predictions(eta)

    def predict_interval(
        self,
        new: Any,
        kind: str = "confidence",
        level: float = 0.95,
        *,
        scale: str = "response",
        offset: Any = None,
    ) -> pd.DataFrame:
        """Return predictions with limits for the mean, found for the predictor and carried over."""
        if kind == "prediction":
            raise ValueError(
                'A GLM gives limits for the mean, not for a new observation; use kind="confidence".'
            )
        check_choice("kind", kind, ("confidence",))
        check_choice("scale", scale, _SCALES)
        if (stream := as_stream(new)) is not None:
            options = {"level": level, "scale": scale}
            return predict_chunks(self, "predict_interval", stream, {"offset": offset}, **options)
        critical, data = self._critical_value(level), self._new_data(new, offset)
        rows = data.bind()[1]
        with on_callers_stream(rows.device):
            centre = self._linear_predictor(rows, data)
            margin = critical * np.sqrt(self._covariance.row_variances(self._solution, rows))
            lines = centre, centre - margin, centre + margin
            return self._interval_table(
                data, *(self._family.interval(*lines) if scale == "response" else lines)
            )

    def robust(self, kind: str = "HC3", cluster: Any = None) -> GeneralisedFit:
        """Return the same fit with errors that allow any variance, or clusters of rows."""
        covariance = self._robust_covariance(kind, cluster)
        if self.separated:  # a leverage near 1 must not hide that those residuals have vanished
            plain = self._robust_covariance("HC0", None)
            covariance = covariance.without(plain.axes_below(self._vanished))
        if cluster is None:
            covariance = replace(covariance, df=self._df_of_tests)
        return from_state(replace(self._state, robust=covariance), self._training)

    def update(
        self, change: str, data: Any = None, *, functions: Functions | None = None
    ) -> GeneralisedFit:
        """Fit a changed formula, such as ". ~ . + I(x^2)", with the same family and options.

        The data is the same unless other data is given. The errors are the ordinary ones.
        """
        updated = self._updated_data(
            change,
            None if data is None else with_labels(self._family, self._design, data),
            functions,
        )
        source: Any = updated.source
        response, failures, event = source.formula.response.label, None, ""
        if data is None and response == self._design.response:
            own = self._rows_for("update()").data
            assert isinstance(own, OutcomeData)
            failures, event = own.failures, self._state.event
        outcome = OutcomeData(updated, self._family, failures)
        fit = fit_generalised(outcome, self._state.max_iter, event_in(outcome) or event)
        return self._passing_on_selection(fit, change, data)

    def with_data(
        self, data: Any, y: Any = None, *, weights: Any = None, offset: Any = None
    ) -> GeneralisedFit:
        """Return the fit with its training rows restored, after checking that they are the same.

        Pass the data, or X and y, and any weights or offset that were given as vectors.
        """
        state, outcome = self._state, reopen_outcome(self, self._family, data, y, weights, offset)
        point = state.estimate.point

        def summarise(design: Design, rows: Rows) -> Moments:
            nobs = outcome.describe(design, rows).nobs
            products = score_rows(rows, state.problem(rows).model, point, INFORMATION).products
            return Moments(products, point.shift, nobs, 0.0)

        training, found = outcome.first_pass(summarise)
        if not Moments(state.estimate.products, point.shift, self.nobs, 0.0).matches(found):
            raise ValueError(OTHER_ROWS)
        return from_state(replace(state, sample=Sample.of(training.rows)), training)

    def summary(self) -> Document:
        """Return R's summary table, to print or to show in a notebook."""
        quartiles, state = [], self._state
        if self._has_rows_in_memory and self.df_resid:
            rows = self._rows_for("summary()").rows
            with on_callers_stream(rows.device):
                quartiles = quartile_section("Deviance residuals", self.residuals[rows.used()])
        notes = [state.trouble] if state.trouble else []
        if math.isnan(self.dispersion):
            notes.append("There are no more rows than coefficients, so errors cannot be estimated.")
        notes += self._selection_notes()
        letter = "z" if math.isinf(self._covariance.df) else "t"
        errors = self._covariance.description
        return generalised_summary(self, self._heading(), quartiles, letter, errors, notes)

    def _heading(self) -> str:
        event = f", event {self._state.event!r}" if self._state.event else ""
        return f"GLM ({self.family}, {self.link} link{event}): {self.formula}"

    def _brief(self) -> Document:
        return brief(self._heading(), self.names, self.coef)

    # What selection and validation ask of a fit

    def _refit(self, training: Training) -> GeneralisedFit:
        """Fit to other terms or fewer rows, from these coefficients and without warnings."""
        state, design, start, known = self._state, training.design, None, None
        if self.converged:
            staying = np.isin(self.names, design.names)
            mine = dict(zip(self.names, start_without(self, ~staying).tolist(), strict=True))
            start = _by_position(design, [mine.get(name, 0.0) for name in design.names])
        has_same_rows = Sample.of(training.rows) == self._sample
        if design.intercept == self.intercept and has_same_rows:
            known = state.outcomes, state.null_deviance
        assert isinstance(training.data, OutcomeData)
        arguments = training.data, design, training.rows, state.max_iter, state.event
        fitted = fit_rows(*arguments, start, known)
        if start is not None and not has_same_rows and fitted.trouble:
            # With no optimum to reach, it would remember a start that knew the held-out rows.
            with suppress(NoStartError):
                fitted = fit_rows(*arguments)
        return from_state(fitted, training)

    def _warn(self) -> None:
        self._state.warn()

    def _predict_rows(self, rows: Rows) -> Floats:
        return self._family.predictions(self._linear_predictor(rows))

    def _scoring(self) -> Scoring:
        rows = self._rows_for("scoring").rows
        assert rows.response is not None
        return Scoring(rows.response, rows.weights, self._family)

    def _selected(self, selection: Any) -> GeneralisedFit:
        return from_state(replace(self._state, selection=selection), self._training)
