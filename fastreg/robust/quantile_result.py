"""The results of `rq`, and their errors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from fastreg.annotations import Functions, TableLike, Unseen, VectorLike
from fastreg.arguments import is_whole
from fastreg.core.document import Document, Table, number
from fastreg.core.fit import Fit, saved_as
from fastreg.core.inputs import Capabilities
from fastreg.core.records import table
from fastreg.core.refitting import Scoring
from fastreg.core.training import Data, Sample, Training
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.exceptions import diverting_warnings, listed, warn
from fastreg.inference.covariance import Covariance
from fastreg.inference.estimates import RobustKind
from fastreg.inference.findings import quantiles_figure
from fastreg.inference.parameters import TTests
from fastreg.inference.sandwich import with_bread
from fastreg.inference.side_by_side import Names
from fastreg.inference.summary import folded
from fastreg.lazy import lazy
from fastreg.passes.rowwise import evaluate
from fastreg.robust.problem import Problem, information
from fastreg.robust.quantiles import solve_quantiles
from fastreg.robust.result import ResistantFit, on_complete_rows
from fastreg.robust.schema import QUANTILE, QUANTILES, QuantilesState, QuantileState

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_TIED = 1e-11  # of the size of a residual's terms
_NO_DENSITY = (
    "At tau={:g} the errors of {} are undefined: the quantiles just above and below coincide or "
    "cross, as they do when the response has many ties or a level has few rows."
)


def quantile_states(problem: Problem, taus: Sequence[float]) -> tuple[QuantileState, ...]:
    training = problem.training
    known = training.design, training.data.options, Sample.of(training.rows), problem.moments
    return tuple(
        QuantileState(*known, problem.solution(found.coef), tau, found.loss)
        for tau, found in zip(taus, solve_quantiles(problem, taus), strict=True)
    )


def _bandwidth(tau: float, nobs: int) -> float:
    """Hall and Sheather's (1988) at α = 0.05, halved until τ ± h is a quantile."""
    from scipy.special import ndtri

    z = float(ndtri(tau))
    shape = 1.5 * math.exp(-z * z) / (2 * math.pi) / (2 * z * z + 1)
    width = (ndtri(0.975) ** 2 * shape / nobs) ** (1 / 3)
    while width >= min(tau, 1 - tau):
        width /= 2
    return float(width)


def _informations(training: Training, taus: Sequence[float]) -> Iterator[tuple[Floats, float]]:
    """Yield H = Σ w f xxᵀ for each τ, and the size of a residual that is only rounding.

    A row's density f is 2h over the gap between its quantiles τ ± h (Hendricks and Koenker 1992).
    """
    problem, weights = Problem(training), training.weights()
    widths = [_bandwidth(tau, problem.nobs) for tau in taus]
    beside = [tau + sign * h for tau, h in zip(taus, widths, strict=True) for sign in (-1, 1)]
    found = solve_quantiles(problem, beside)
    for width, below, above in zip(widths, found[::2], found[1::2], strict=True):
        gaps = evaluate(problem.rows, problem.shift, (above.coef - below.coef)[None])[0]
        tied = _TIED * problem.size_of_terms(abs(above.coef) + abs(below.coef))
        densities = np.divide(2 * width * weights, gaps, out=np.zeros(len(gaps)), where=gaps > tied)
        yield information(training, problem.basis, densities), tied


@saved_as("quantile", QUANTILE)
class QuantileFit(ResistantFit[QuantileState]):
    """A regression quantile, made by `rq`. Its errors take two more fits, on first use."""

    _supports = Capabilities("rq", streams=False, devices=False)
    _measures: ClassVar = {"tau": "τ", "loss": "Check loss"}

    @property
    def tau(self) -> float:
        """The quantile."""
        return self._state.tau

    @property
    def loss(self) -> float:
        """The weighted sum of check losses, which the fit minimises."""
        return self._state.loss

    @lazy
    def _density(self) -> tuple[Floats, float]:
        return next(_informations(self._rows_for("a quantile's standard error"), [self.tau]))

    @property
    def _information(self) -> Floats:
        return self._density[0]

    @lazy
    def _covariance(self) -> Covariance:
        if (known := self._state.robust or self._state.errors) is not None:
            return known
        bread, training = self._information, self._rows_for("stderr")
        meat, unit = np.eye(self.rank), 1.0
        if training.rows.weights is not None:
            unit = float((weights := self._weights()).max())
            meat = information(training, self._solution, weights * (weights / unit))
        scale = self.tau * (1 - self.tau) * unit if self.df_resid else math.nan
        result = with_bread(Covariance(scale, self.df_resid, meat), bread)
        for note in self._undefined(result):
            warn(note)
        return result

    def _undefined(self, covariance: Covariance) -> list[str]:
        lost = covariance.undefined is not None and self._without_errors(covariance)
        return [_NO_DENSITY.format(self.tau, lost)] * bool(lost)

    def _portable_state(self) -> QuantileState:
        """If the rows have changed, the errors must wait for `with_data`."""
        if self._state.robust is None:
            with suppress(ValueError), diverting_warnings():
                return replace(self._state, errors=self._covariance)
        return self._state

    def _scores(self) -> tuple[Floats, Floats]:
        weights, residuals = self._weights(), self.residuals
        is_off = (abs(residuals) > self._density[1]) & (weights > 0)
        return weights, is_off * (self.tau - (residuals < 0))

    def _solved(self, problem: Problem) -> Any:
        return QuantileFit(quantile_states(problem, [self.tau])[0], problem.training)

    def _scoring(self, rows: Rows) -> Scoring:
        return super()._scoring(rows)._replace(tau=self.tau)

    @property
    def _heading(self) -> str:
        return f"Quantile {self.tau:g}: {self.formula}"

    def _footer(self) -> tuple[Sequence[str], Sequence[str]]:
        line = f"Check loss: {number(self.loss, 5)} on {self.df_resid} degrees of freedom"
        return [line], self._undefined(self._covariance)


def fit_quantiles(problem: Problem, taus: Sequence[float]) -> QuantileFits:
    first, *_ = states = quantile_states(problem, taus)
    shared = first.design, first.options, first.sample, first.moments
    return QuantileFits(QuantilesState(*shared, states), problem.training)


@saved_as("quantiles", QUANTILES)
class QuantileFits(TTests, Fit[QuantilesState]):
    """Several regression quantiles, made by `rq`.

    Results have a last axis for them. `fit[tau]` or `fit[index]` is one's `QuantileFit`.
    """

    _supports, _measures = QuantileFit._supports, QuantileFit._measures

    @lazy
    def _fits(self) -> list[QuantileFit]:
        return [QuantileFit(state, self._training) for state in self._state.fits]

    @lazy
    def _with_errors(self) -> list[QuantileFit]:
        """The fits, once their densities have been found together."""
        fits = [fit for fit in self._fits if not (fit._state.errors or fit._state.robust)]
        if fits:
            found = _informations(
                self._rows_for("a quantile's standard error"), [f.tau for f in fits]
            )
            for fit, density in zip(fits, found, strict=True):
                vars(fit)["_density"] = density
        return self._fits

    def __len__(self) -> int:
        return len(self._fits)

    def __iter__(self) -> Iterator[QuantileFit]:
        return iter(self._fits)

    def __contains__(self, tau: object) -> bool:
        return isinstance(tau, Real) and bool(abs(self.tau - float(tau)).min() <= 1e-7 * float(tau))

    def __getitem__(self, tau: float) -> QuantileFit:
        if is_whole(tau):
            return self._fits[int(tau)]
        if tau not in self:
            known = listed(f"{own:g}" for own in self.tau)
            raise KeyError(f"There is no quantile {tau!r}; tau is {known}.")
        return self._fits[int(abs(self.tau - tau).argmin())]

    def _stacked(self, member: str) -> Floats:
        return np.stack([getattr(fit, member) for fit in self._fits], axis=-1)

    @lazy
    def tau(self) -> Floats:
        """The quantiles, in the order given."""
        return self._stacked("tau")

    @lazy
    def loss(self) -> Floats:
        """Each one's weighted sum of check losses."""
        return self._stacked("loss")

    @lazy
    def coef(self) -> Floats:
        """A row for each of `names`, and a column for each quantile."""
        return self._stacked("coef")

    @lazy
    def stderr(self) -> Floats:
        """The standard errors, aligned with `coef`."""
        return np.stack([fit.stderr for fit in self._with_errors], axis=-1)

    @property
    def nobs(self) -> int:
        """The number of rows used: complete, and of positive weight."""
        return self._state.moments.nobs

    @property
    def _covariance(self) -> Covariance:
        return self._with_errors[0]._covariance

    @property
    def _t_df(self) -> float:
        return self._covariance.df

    @property
    def _shift(self) -> Floats:
        return self._fits[0]._shift

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return the coefficients with their errors, tests and intervals, by quantile and name."""
        import pandas as pd

        columns = self._tidy_columns(level, exponentiate)
        index = pd.MultiIndex.from_product([self.tau, self.names], names=["tau", "name"])
        return table({name: values.T.ravel() for name, values in columns.items()}).set_axis(index)

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        first, *others = self._fits
        found = [first._predict_rows(rows, new), *(fit._predict_rows(rows) for fit in others)]
        return np.stack(found, axis=-1)

    def predict(
        self, new: TableLike, *, offset: VectorLike | None = None, unseen: Unseen = "raise"
    ) -> Floats:
        """Predict each quantile of each row of `new`. Far from the data, quantiles may cross."""
        return self._on_new("predict", new, {"offset": offset}, self._predict_rows, unseen=unseen)

    @lazy
    def fitted(self) -> Floats:
        """Each input row's fitted quantiles, NaN where the row was dropped."""
        return self._predict_rows(self._rows_for("fitted").rows)

    @lazy
    def residuals(self) -> Floats:
        """Each input row's response less its fitted quantiles."""
        directions = np.array([state.solution.residual_direction for state in self._state.fits])
        return evaluate(self._rows_for("residuals").rows, self._shift, directions).T

    def robust(
        self,
        kind: RobustKind | None = None,
        cluster: TableLike | None = None,
        *,
        time: VectorLike | None = None,
        unit: VectorLike | None = None,
        lags: int | None = None,
    ) -> Self:
        """Return the same fits with the errors of `QuantileFit.robust`."""
        fits = (f.robust(kind, cluster, time=time, unit=unit, lags=lags) for f in self._with_errors)
        return type(self)(replace(self._state, fits=tuple(f._state for f in fits)), self._training)

    def update(
        self, change: str, data: TableLike | None = None, *, functions: Functions | None = None
    ) -> QuantileFits:
        """Fit a changed formula, such as ". ~ . + z", with the same options and ordinary errors."""
        problem = on_complete_rows(self._updated_data(change, data, functions))
        (fits := fit_quantiles(problem, self.tau.tolist()))[0]._warn()
        return fits

    def _matches(self, training: Training) -> bool:
        return self._fits[0]._matches(training)

    def _portable_state(self) -> QuantilesState:
        with suppress(ValueError):
            return replace(self._state, fits=tuple(f._portable_state() for f in self._with_errors))
        return self._state

    def plot(self, terms: Names = None, *, drop: Names = None, level: float = 0.95) -> Figure:
        """Draw each coefficient against τ, with its band. `terms` and `drop` are as in `table`."""
        return quantiles_figure(self, self.tau, terms, drop, level)

    def summary(self) -> Document:
        """Return each quantile's summary table."""
        return Document([part for fit in self._with_errors for part in fit.summary().sections])

    def _brief(self) -> Document:
        shown = np.unique(np.linspace(0, len(self) - 1, min(len(self), 9)).round().astype(int))
        rows = folded(self._shown, lambda j: [number(value, 5) for value in self.coef[j, shown]])
        cells = Table(("", *(f"{tau:g}" for tau in self.tau[shown])), rows)
        return Document([[f"{len(self):,} quantiles: {self.formula}"], [cells]])
