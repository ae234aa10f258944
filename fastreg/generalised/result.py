"""The result of fitting a generalised linear model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from fastreg.absorbed.levels import with_levels, with_own_levels
from fastreg.annotations import Functions, Scale, TableLike, Unseen, VectorLike
from fastreg.arguments import check_choice
from fastreg.core.document import Document
from fastreg.core.family import InverseLink, LinkedFamily, family_named, spans_of
from fastreg.core.fit import per_row, saved_as
from fastreg.core.inputs import Capabilities
from fastreg.core.refitting import Scoring
from fastreg.core.training import Data, Sample, Training
from fastreg.data.design import Design
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.diagnostics.fit_view import PERFECT, ROUNDING, Generalised, Observed
from fastreg.exceptions import ConvergenceWarning, SeparationWarning, warn
from fastreg.generalised.fitting import GeneralisedState, Settings, edges_of, fit_rows
from fastreg.generalised.irls_passes import Point, score_rows
from fastreg.generalised.outcome import OutcomeData, event_in, reopen_outcome, with_labels
from fastreg.generalised.problem import Ending, NoStartError
from fastreg.generalised.refits import (
    profile_interval,
    restricted_deviance,
    sequential_table,
    start_without,
)
from fastreg.generalised.schema import GENERALISED
from fastreg.inference.covariance import Covariance
from fastreg.inference.diagnosed import InferentialFit
from fastreg.inference.parameters import Means
from fastreg.inference.sandwich import Dependence
from fastreg.inference.stepping import SteppableFit
from fastreg.inference.summary import brief, generalised_summary
from fastreg.inference.term_tests import Refit
from fastreg.kernels.glm.scoring import INFORMATION
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import no_change
from fastreg.linalg.solution import Solution, express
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


def fit_generalised(data: OutcomeData, settings: Settings, start: Any = None) -> GeneralisedFit:
    if data.formula is not None and data.formula.n_instrumented:
        raise ValueError("Instruments are for lm: two-stage least squares has no GLM form.")
    if data.absorbs and (start is not None or settings.firth):
        raise ValueError("Absorbed effects take neither start= nor firth=True.")

    def run(design: Design, rows: Rows) -> tuple[GeneralisedState, Training]:
        return fit_rows(Training(data, design, rows), settings, _by_position(design, start))

    with data.progress():
        if data.absorbs:
            found = with_levels(data, edges_of(data.family), partial(fit_rows, settings=settings))
        else:
            found = data.first_pass(run)[1]
    (fit := GeneralisedFit(*found))._warn()
    return fit


@saved_as("glm", GENERALISED)
class GeneralisedFit(InferentialFit[GeneralisedState], SteppableFit[GeneralisedState]):
    """A generalised linear model, made by `glm`. Per-row results are computed on first use."""

    _supports = Capabilities("A GLM", streams=True, devices=True)

    @lazy
    def _family(self) -> LinkedFamily:
        return self._state.family

    @property
    def _solution(self) -> Solution:
        return self._state.estimate.solution

    @property
    def _fixed_dispersion(self) -> bool:
        return self._family.fixed_dispersion

    @property
    def _total_weight(self) -> float:
        return float(self._state.estimate.products[0, 0])

    @property
    def family(self) -> str:
        """The family's name."""
        return self._family.name

    @property
    def link(self) -> str:
        """The link's name."""
        return self._family.link

    @property
    def theta(self) -> float:
        """The negative binomial's θ. It is infinite if the counts vary no more than Poisson's."""
        return self._option("theta")

    @property
    def power(self) -> float:
        """The Tweedie family's power."""
        return self._option("power")

    def _option(self, name: str) -> float:
        option, value = self._family.option, self._family.value
        if option is None or value is None or option.name != name:
            raise AttributeError(f"The {self.family} family has no {name}.")
        return value

    @property
    def _kind_ending(self) -> str:
        return "_firth" if self._state.settings.firth else super()._kind_ending

    def _criterion(self, price: float) -> float:
        return super()._criterion(price) + price * self._state.estimates_theta

    @property
    def _misfit(self) -> float:
        """Deviances at different θ cannot be compared."""
        return -2 * self.loglik if self._state.estimates_theta else self.deviance

    @property
    def nobs(self) -> int:
        return self._state.outcomes.nobs

    @property
    def deviance(self) -> float:
        """The sum of the rows' weighted deviances."""
        return self._state.estimate.deviance

    @property
    def null_deviance(self) -> float:
        """The deviance of the model with only any intercept and offset."""
        return self._state.null_deviance

    @property
    def n_iter(self) -> int:
        """The number of steps taken."""
        return self._state.estimate.n_iter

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

    @property
    def converged(self) -> bool:
        """Whether the search reached a finite best fit inside the family's range."""
        return self._state.converged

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
    def df_null(self) -> int:
        """The degrees of freedom of the null model."""
        return self.nobs - self._has_constant

    @property
    def dispersion(self) -> float:
        """1 for the binomial and Poisson families; else Pearson's χ² over `df_resid`."""
        return self._dispersion

    @property
    def loglik(self) -> float:
        """The log-likelihood, which a quasi family does not have."""
        return self._family.loglik(self.deviance, self._state.outcomes) + self._state.peaks

    def conf_int(self, level: float = 0.95, method: Literal["wald", "profile"] = "wald") -> Floats:
        """Return each coefficient's limits: Wald's, or with "profile" those of the likelihood."""
        check_choice("method", method, ("wald", "profile"))
        wald = super().conf_int(level)
        return wald if method == "wald" else profile_interval(self, level, wald)

    def _sequential_table(self) -> pd.DataFrame:
        return sequential_table(self)

    def _restricted_refit(self) -> Refit:
        return partial(restricted_deviance, self)

    @property
    def _means(self) -> Means | None:
        return None if self.link == "identity" else InverseLink(self._family.link_code)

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

    def _scores(self) -> tuple[Floats, Floats]:
        rows, solution = self._rows_for("robust()").rows, self._solution
        if rows.device is not None:
            return self.working_weights, np.where(
                self.working_weights > 0, self.working_residuals, 0.0
            )
        point = Point(solution.shift, no_change(len(solution.shift)), self._directions[0])
        out = np.empty((2, rows.n_rows))
        score_rows(rows, self._state.problem(rows).model, point, INFORMATION, out=out)
        return out[0], out[1]

    def predict(
        self,
        new: TableLike,
        scale: Scale = "response",
        *,
        offset: VectorLike | None = None,
        absorb: TableLike | None = None,
        unseen: Unseen = "raise",
    ) -> Floats:
        """Predict the mean of each row of `new`, or with scale="link" its linear predictor.

        A row with a missing value gets NaN, as does a mean outside the family's range. A level that
        the fit has not seen raises, or gets NaN with unseen="nan"; with "zero", an absorbed one
        gets its factor's average effect. `offset` and `absorb` are needed if the fit's were
        vectors.
        """
        if scale != "response":
            check_choice("scale", scale, _SCALES)
        if absorb is None and (eta := self._predict_few(new, offset, unseen)) is not None:
            return eta if scale == "link" else self._family.predictions(eta)
        compute = self._linear_predictor if scale == "link" else self._predict_rows
        return self._on_new(
            "predict",
            new,
            {"offset": offset, "absorb": absorb},
            compute,
            scale=scale,
            unseen=unseen,
        )

    def predict_interval(
        self,
        new: TableLike,
        kind: Literal["confidence"] = "confidence",
        level: float = 0.95,
        *,
        scale: Scale = "response",
        offset: VectorLike | None = None,
        absorb: TableLike | None = None,
        unseen: Unseen = "raise",
    ) -> pd.DataFrame:
        """Return predictions with limits for the mean, found for the predictor and carried over."""
        if str(kind) == "prediction":
            raise ValueError(
                'A GLM gives limits for the mean, not for a new observation; use kind="confidence".'
            )
        check_choice("kind", kind, ("confidence",))
        check_choice("scale", scale, _SCALES)
        self._check_interval(unseen)

        def compute(rows: Rows, data: Data) -> pd.DataFrame:
            critical = self._critical_value(level)
            centre = self._linear_predictor(rows, data)
            margin = critical * np.sqrt(self._mean_variances(rows))
            limits = centre, centre - margin, centre + margin
            limits = self._family.interval(*limits) if scale == "response" else limits
            return self._interval_table(data, *limits)

        vectors = {"offset": offset, "absorb": absorb}
        return self._on_new(
            "predict_interval", new, vectors, compute, level=level, scale=scale, unseen=unseen
        )

    def _robust_covariance(self, kind: str | None, dependence: Dependence) -> Covariance:
        covariance = super()._robust_covariance(kind, dependence)
        if self.separated:  # a leverage near 1 must not hide that those residuals have vanished
            plain = super()._robust_covariance("HC0", Dependence())
            covariance = covariance.without(plain.axes_below(self._vanished))
        by_row = dependence.cluster is None and covariance.df == self.df_resid
        return replace(covariance, df=self._df_of_tests) if by_row else covariance

    def update(
        self, change: str, data: TableLike | None = None, *, functions: Functions | None = None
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
            failures, event = own.failures, self._state.settings.event
        outcome = OutcomeData(updated, self._state.given_family, failures)
        fit = fit_generalised(
            outcome, self._state.settings._replace(event=event_in(outcome) or event)
        )
        return self._passing_on_selection(fit, change, data)

    def summary(self) -> Document:
        """Return R's summary table, to print or to show in a notebook."""
        state, title = self._state, "Deviance residuals"
        quartiles = self._quartile_section(title, lambda rows: self.residuals[rows.used()])
        notes = [state.trouble] if state.trouble else []
        if math.isnan(self.dispersion):
            notes.append("There are no more rows than coefficients, so errors cannot be estimated.")
        notes += self._selection_notes()
        letter = "z" if math.isinf(self._covariance.df) else "t"
        errors = self._covariance.description
        return generalised_summary(
            self,
            self._heading(),
            quartiles,
            letter,
            errors,
            self._dropped_lines() + self._effect_lines(),
            notes,
        )

    def _heading(self) -> str:
        (_, event, firth), option = self._state.settings, self._family.option
        details = [self.family, f"{self.link} link", *[f"event {event!r}"] * bool(event)]
        details += ["Firth's penalty"] * firth
        if option is not None:
            how = " (estimated)" * self._state.estimates_theta
            details.insert(1, f"{option.name} {self._family.value:.5g}{how}")
        return f"GLM ({', '.join(details)}): {self.formula}"

    def _brief(self) -> Document:
        return brief(self._heading(), self._shown, self.coef)

    def _refit(self, training: Training) -> Self:
        """Fit to other terms or fewer rows, from these coefficients and without warnings."""
        state, design, start, known = self._state, training.design, None, None
        if self._absorbs:
            coded = with_own_levels(training, edges_of(self._family))
            return type(self)(*fit_rows(coded, state.settings))
        if self.converged:
            staying = np.isin(self.names, design.names)
            mine = dict(zip(self.names, start_without(self, ~staying).tolist(), strict=True))
            start = _by_position(design, [mine.get(name, 0.0) for name in design.names])
        has_same_rows = Sample.of(training.rows) == state.sample
        if design.intercept == self.intercept and has_same_rows and not state.estimates_theta:
            known = state.outcomes, state.null_deviance
        fitted, _ = fit_rows(training, state.settings, start, known)
        if start is not None and not has_same_rows and fitted.trouble:
            # With no optimum to reach, it would remember a start that knew the held-out rows.
            with suppress(NoStartError):
                fitted, _ = fit_rows(training, state.settings)
        return type(self)(fitted, training)

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        return self._family.predictions(self._linear_predictor(rows, new))

    def _scoring(self, rows: Rows) -> Scoring:
        # At its own θ every model has a mean deviance near 1, so all share Poisson's.
        family = family_named("poisson") if self._state.estimates_theta else self._family
        return super()._scoring(rows)._replace(family=family)

    def _warn_of_trouble(self) -> None:
        if not self.converged:
            is_separated = self._state.estimate.ending is Ending.SEPARATED
            warn(self._state.trouble, SeparationWarning if is_separated else ConvergenceWarning)

    def _training_data(self, data: TableLike, y: Any, weights: Any, offset: Any) -> Data:
        open_plain = partial(super()._training_data, weights=weights, offset=offset)
        return reopen_outcome(self._design, self._state.given_family, data, y, open_plain)

    def _matches(self, training: Training) -> bool:
        state, rows, point = self._state, training.rows, self._state.estimate.point
        assert isinstance(training.data, OutcomeData)
        nobs = training.data.describe(training.design, rows, state.family).nobs
        products = score_rows(rows, state.problem(rows).model, point, INFORMATION).products
        known = Moments(state.estimate.products, point.shift, self.nobs, 0.0)
        return known.matches(Moments(products, point.shift, nobs, 0.0))

    def _generalised(self, training: Training) -> Generalised:
        family, outcomes = self._family, self._state.outcomes
        assert isinstance(training.data, OutcomeData)
        is_binary = family.is_classifier and family.fixed_dispersion
        is_binary &= not (outcomes.fractional or training.data.has_counts)
        observe = partial(_observe, family)
        return Generalised(
            family,
            self.converged,
            self.separated,
            observe,
            is_binary,
            outcomes.weight,
            self._state.remedy,
        )

    def _degeneracy(self, rows: Rows) -> str:
        if self.on_boundary:
            return "The fit is on the boundary"
        if self.separated:  # unless it is complete, the other rows can still be judged
            is_complete = self.deviance < self._vanished or not self._total_weight > self._vanished
            return "Some estimates are not finite" * is_complete
        if not self.converged:
            return "The fit did not converge"
        if self._family.fixed_dispersion:
            return "" if self.deviance > ROUNDING * self._total_weight else PERFECT
        # Residuals this small beside the predictor are within the solver's tolerance.
        solution = self._solution
        size = abs(solution.effects).sum() + abs(solution.coef[0]) * math.sqrt(self._total_weight)
        return "" if math.sqrt(solution.rss) > 1e-13 * size else PERFECT


def _observe(
    family: LinkedFamily, rows: Rows, predictor: Floats, start: int, stop: int
) -> Observed:
    assert rows.response is not None
    response, prior = take(rows.response, start, stop).astype(float), np.ones_like(predictor)
    if rows.weights is not None:
        prior *= take(rows.weights, start, stop)
    found = family.rows(response, prior, predictor)
    return Observed(
        response,
        prior,
        found.mean,
        found.variance,
        found.working_weight,
        found.pearson,
        found.deviance_residual,
    )
