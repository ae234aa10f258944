"""What M-estimates and quantile fits share, and the result of `rlm`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar

import numpy as np

from fastreg.annotations import Functions, TableLike, Unseen, VectorLike
from fastreg.arguments import check_choice
from fastreg.core.document import Document, number
from fastreg.core.fit import per_row, saved_as
from fastreg.core.inputs import Capabilities
from fastreg.core.training import Data, Sample, Training
from fastreg.data.parts import Floats
from fastreg.exceptions import ConvergenceWarning, listed, warn
from fastreg.inference.covariance import Covariance
from fastreg.inference.estimates import EstimatedFit
from fastreg.inference.sandwich import Dependence, with_bread
from fastreg.inference.summary import brief, coefficient_section
from fastreg.lazy import lazy
from fastreg.linalg.solution import Solution
from fastreg.passes.products import moments_about
from fastreg.robust.m_estimates import METHODS, Settings, Solver, m_estimate
from fastreg.robust.problem import Problem, information, rebased
from fastreg.robust.schema import M_ESTIMATE, MState, ResistantState

if TYPE_CHECKING:
    import pandas as pd

S = TypeVar("S", bound=ResistantState)
_REJECTED = 0.01  # a robustness weight
_EXACT = "Over half the rows fit exactly, so the scale is zero and the errors are undefined."


def on_complete_rows(data: Data) -> Problem:
    return data.first_pass(lambda *bound: Problem(Training(data, *bound)))[1]


class ResistantFit(EstimatedFit[S]):
    """A line that solves Σ ψᵢxᵢ = 0. A model provides `_scores` and the next four members."""

    _tests_by_wald = True

    @property
    def _information(self) -> Floats:
        """The derivative of the score, in the effects."""
        raise NotImplementedError

    @property
    def _heading(self) -> str:
        raise NotImplementedError

    def _footer(self) -> tuple[Sequence[str], Sequence[str]]:
        """Return a summary's measures of fit, and its notes."""
        raise NotImplementedError

    def _solved(self, problem: Problem) -> Self:
        """Fit the same model to another problem."""
        raise NotImplementedError

    @property
    def _solution(self) -> Solution:
        return self._state.solution

    @property
    def nobs(self) -> int:
        return self._state.moments.nobs

    def _gram(self) -> Floats:
        return self._state.moments.products

    def _matches(self, training: Training) -> bool:
        moments = self._state.moments
        return moments.matches(moments_about(training.rows, moments.shift))

    def _without_errors(self, covariance: Covariance) -> str:
        is_lost = np.isnan(covariance.variances(self._loadings())) & self._solution.kept
        return listed(self.names, is_lost[not self.intercept :])

    def _refit(self, training: Training) -> Self:
        return self._solved(Problem(training))

    def _robust_state(self, kind: str | None, dependence: Dependence) -> S:
        check_choice("kind", kind := kind or "HC1", ("HC0", "HC1", "HAC"))
        return super()._robust_state(kind, dependence)

    def _with_bread(self, covariance: Covariance) -> Covariance:
        return with_bread(covariance, self._information)

    def predict_interval(
        self,
        new: TableLike,
        kind: Literal["confidence"] = "confidence",
        level: float = 0.95,
        *,
        offset: VectorLike | None = None,
        unseen: Unseen = "raise",
    ) -> pd.DataFrame:
        """Return predictions with limits for the line itself.

        For the range of a new observation, predict from two quantiles of `rq`.
        """
        check_choice("kind", kind, ("confidence",))
        return self._interval(new, {"offset": offset}, kind, level, unseen)

    def update(
        self, change: str, data: TableLike | None = None, *, functions: Functions | None = None
    ) -> Self:
        """Fit a changed formula, such as ". ~ . + z", with the same options and ordinary errors."""
        fit = self._solved(on_complete_rows(self._updated_data(change, data, functions)))
        fit._warn()
        return fit

    def summary(self) -> Document:
        """Return the summary table, to print or to show in a notebook."""
        quartiles = self._quartile_section(
            "Residuals", lambda _: self.residuals[self._weights() > 0]
        )
        coefficients = coefficient_section(self, "t", self._covariance.description)
        measures, notes = self._footer()
        footer = [*measures, *self._dropped_lines()]
        return Document([[self._heading], quartiles, coefficients, footer, notes])

    def _brief(self) -> Document:
        return brief(self._heading, self._shown, self.coef)


def fit_m_estimate(problem: Problem, settings: Settings) -> RobustFit:
    training, solver = problem.training, Solver(problem, settings.max_iter)
    coef, scale, is_exact, *ending = m_estimate(solver, problem, settings.method, settings.seed)
    psi, solution, undefined, reweighted = (
        METHODS[settings.method],
        problem.solution(coef),
        None,
        None,
    )
    dispersion = math.nan if is_exact else solver.dispersion(psi, scale)
    if psi.redescends and np.isfinite(dispersion) and problem.rank:
        weights, prior = (
            psi.at(solver.scaled, scale)[0],
            1.0 if problem.weights is None else problem.weights,
        )
        # A rejected row of high leverage would otherwise count as much information.
        if settings.method == "mm" and (
            found := rebased(solution, training, prior * weights / weights[solver.used].mean())
        ):
            solution, reweighted = found
        if weights.min() < _REJECTED:
            left = information(training, solution, prior * (weights >= _REJECTED))
            undefined = with_bread(Covariance(1.0, 1.0, left), left).undefined
    known: Any = training.design, training.data.options, Sample.of(training.rows), problem.moments
    more: Any = solution, settings, scale, is_exact, *ending, dispersion, undefined, reweighted
    return RobustFit(MState(*known, *more), training)


@saved_as("m_estimate", M_ESTIMATE)
class RobustFit(ResistantFit[MState]):
    """An M-estimate, made by `rlm`."""

    _supports = Capabilities("rlm", streams=False, devices=False)
    _measures: ClassVar = {"sigma": "Scale"}

    @property
    def method(self) -> str:
        """The kind of estimate: "huber", "bisquare" or "mm"."""
        return self._state.settings.method

    @property
    def sigma(self) -> float:
        """The robust scale of the weighted residuals; zero if over half the rows fit exactly."""
        return 0.0 if self._state.is_exact else self._state.scale

    @property
    def converged(self) -> bool:
        """Whether the steps reached their tolerance."""
        return self._state.converged

    @property
    def n_iter(self) -> int:
        """The number of steps; for MM, those after the S-estimate."""
        return self._state.n_iter

    @lazy
    def _covariance(self) -> Covariance:
        state = self._state
        meat = None if state.undefined is None else np.eye(self.rank)
        return state.robust or Covariance(state.dispersion, self.df_resid, meat, state.undefined)

    def _gram(self) -> Floats:
        return (self._state.reweighted or self._state.moments).products

    @property
    def _notes(self) -> list[str]:
        if self._state.is_exact:
            return [_EXACT] * bool(self.df_resid)
        lost = self._state.undefined is not None and self._without_errors(self._covariance)
        return [
            f"Every row that determines {lost} was rejected, so its error is undefined."
        ] * bool(lost)

    def _psi(self) -> tuple[Floats, Floats, Floats]:
        """Return each row's prior weight, residual, and robustness weight over ψ′."""
        prior = self._weights()
        residuals = np.where(prior > 0, self.residuals, 0.0)
        return (
            prior,
            residuals,
            METHODS[self.method].at(np.sqrt(prior) * residuals, self._state.scale),
        )

    @per_row
    def robust_weights(self) -> Floats:
        """How much each row counts, from 0 to 1, beside its given weight; NaN if it was unused."""
        prior, _, (weights, _) = self._psi()
        return np.where(prior > 0, weights.round() if self._state.is_exact else weights, np.nan)

    def _scores(self) -> tuple[Floats, Floats]:
        prior, residuals, (weights, _) = self._psi()
        return prior, residuals * weights

    @property
    def _information(self) -> Floats:
        prior, _, (_, slopes) = self._psi()
        return information(self._rows_for("robust()"), self._solution, prior * slopes)

    def _with_bread(self, covariance: Covariance) -> Covariance:
        if self._state.is_exact:
            return replace(covariance, scale=math.nan)
        return super()._with_bread(covariance)

    def _solved(self, problem: Problem) -> Any:
        return fit_m_estimate(problem, self._state.settings)

    def _warn_of_trouble(self) -> None:
        for note in self._notes:
            warn(note)
        if not self.converged:
            warn(self._unfinished, ConvergenceWarning)

    @property
    def _unfinished(self) -> str:
        return (
            f"rlm had not converged after {self._state.settings.max_iter:,} steps; raise max_iter."
        )

    @property
    def _heading(self) -> str:
        name = {"huber": "Huber's M", "bisquare": "Bisquare M", "mm": "MM"}[self.method]
        return f"{name}-estimate: {self.formula}"

    def _footer(self) -> tuple[Sequence[str], Sequence[str]]:
        lines = [f"Robust scale: {number(self.sigma)} on {self.df_resid} degrees of freedom"]
        if self._has_rows_in_memory:
            count = np.count_nonzero(self.robust_weights < 0.1)
            lines.append(f"Rows with a robustness weight below 0.1: {count:,} of {self.nobs:,}")
        return lines, self._notes + [self._unfinished] * (not self.converged)
