"""A penalised path, and the fit at one λ of it. Neither depends on the family."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, get_args

import numpy as np

from fastreg.annotations import Scale, TableLike, Unseen, VectorLike
from fastreg.arguments import check_choice
from fastreg.core.document import Document, number
from fastreg.core.family import LinkedFamily, family_named
from fastreg.core.fit import Criteria, Fit, SingleFit, saved_as
from fastreg.core.inputs import Capabilities
from fastreg.core.records import table
from fastreg.core.refitting import Scoring, inner_folds
from fastreg.core.training import Data, Sample, Training, with_offset
from fastreg.data.folds import Folds
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.data.streams import refuse_streams
from fastreg.exceptions import ConvergenceWarning, listed, warn
from fastreg.generalised.outcome import OutcomeData, reopen_outcome
from fastreg.lazy import lazy
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.predict_small import FewRows
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import evaluate
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.column_store import combine_few
from fastreg.penalised.gaussian_paths import SummaryModel, trace_gaussian
from fastreg.penalised.glm_paths import trace_generalised
from fastreg.penalised.options import read_lambdas
from fastreg.penalised.path_model import Traced, TracePath
from fastreg.penalised.penalty import Settings, Trace
from fastreg.penalised.report import fit_report, path_figure, path_report
from fastreg.penalised.schema import ONE_LAMBDA, PATH, PathState, Rule

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SAME_DEVIANCE = 1e-7  # as a share of the null deviance
_QUICK_DF = 1e10  # multiplications that pickling may spend on degrees of freedom


class PenalisedResult(Fit[PathState]):
    """Solutions at one or more λ."""

    _supports = Capabilities("A path", streams=True, devices=True)

    @property
    def _unseen_choices(self) -> tuple[Unseen, ...]:
        return "raise", "nan", "zero"

    def __init__(self, state: PathState, training: Training | None = None) -> None:
        for array in state.trace:
            array.setflags(write=False)
        super().__init__(state, training)

    def _portable_state(self) -> PathState:
        """Take along the degrees of freedom, if they are at hand or the rows soon give them."""
        state = replace(self._state, folds=self._state.folds and self._state.folds.without_rows())
        if state.df is not None or not state.model.needs_rows:
            return state
        sizes = state.trace.n_slopes[-1:] if state.settings.is_ridge else state.trace.n_slopes
        is_quick = (np.minimum(sizes, self.nobs) ** 2 * sizes).sum() <= _QUICK_DF
        if "_df" in self.__dict__ or state.settings.counts_df or is_quick:
            with suppress(ValueError):  # the rows are gone or changed; with_data() makes up for it
                return replace(state, df=self._df)
        return state

    @property
    def family(self) -> str:
        """The family's name."""
        return self._state.model.family

    @property
    def nobs(self) -> int:
        """The number of rows used: complete, and of positive weight."""
        return self._state.model.nobs

    @property
    def null_deviance(self) -> float:
        """The deviance with no predictors."""
        return self._state.model.null_deviance

    @property
    def _title(self) -> str:
        settings = self._state.settings
        name = {0.0: "Ridge", 1.0: "Lasso"}.get(settings.l1_ratio)
        if settings.power != 1:
            name = f"Bridge (power {settings.power:g})"
        name = name or f"Elastic net (l1_ratio {settings.l1_ratio:g})"
        return name if self.family == "gaussian" else f"{name}, {self.family}"

    @lazy
    def _df(self) -> Floats:
        state = self._state
        if state.df is not None:
            return state.df
        return state.model.df(self._rows_to_solve("counting the degrees of freedom"), state.trace)

    def _rows_to_solve(self, purpose: str) -> Rows | None:
        """Return any rows. Solvers that take them by column do not check them, so that is done."""
        if not self._state.model.needs_rows:
            return None if self._training is None else self._training.rows
        check_unchanged(rows := self._rows_for(purpose).rows)
        return rows

    def _criteria(self, price: float) -> Floats:
        state = self._state
        return state.model.criterion(state.trace.deviance, self._df + self.intercept, price)

    def _predict(
        self, rows: Rows, scale: str, new: Data | None = None, chosen: slice = slice(None)
    ) -> Floats:
        """Return a vector of predictions for each λ."""
        check_choice("scale", scale, ("response", "link"))
        coefs = self._state.trace.coefs[chosen]
        if new is None or (result := combine_few(rows, coefs)) is None:
            directions = np.pad(coefs, ((0, 0), (0, 1)))  # none of the response
            result = evaluate(rows, np.zeros(directions.shape[1]), directions)
        result = with_offset(result, rows, new)
        with np.errstate(invalid="ignore", over="ignore"):
            return result if scale == "link" else self._state.model.mean(result)

    def _training_data(self, data: TableLike, y: Any, weights: Any, offset: Any) -> Data:
        open_plain = partial(super()._training_data, weights=weights, offset=offset)
        if (family := self._family) is not None:
            refuse_streams(f"A {family.name} path", data)
            return reopen_outcome(self._design, family, data, y, open_plain)
        model = self._state.model
        return open_plain(data, y).about(
            model.moments.shift if isinstance(model, SummaryModel) else None
        )

    def _sample_of(self, rows: Rows) -> Sample:
        return (
            self._state.sample.restored(rows) if self._state.model.needs_rows else Sample.of(rows)
        )

    def _scoring(self, rows: Rows) -> Scoring:
        return self._state.model.scoring(rows)

    @lazy
    def _family(self) -> LinkedFamily | None:
        return None if self.family == "gaussian" else family_named(self.family)

    def _matches(self, training: Training) -> bool:
        """Compare summaries, or else score the last solution, which has the most columns."""
        rows, model = training.rows, self._state.model
        if isinstance(model, SummaryModel):
            return model.moments.matches(moments_about(rows, model.moments.shift))
        trace, scoring = self._state.trace, self._state.model.scoring(rows)
        y, weights = scoring.vectors(rows.n_rows)
        mean = self._predict(rows, "response", chosen=slice(-1, None))[0]
        kept = slice(None) if rows.keep is None else rows.keep
        if not np.isfinite(mean[kept] + y[kept] + weights[kept]).all():
            raise NotFiniteError
        y, weights, mean = (vector[rows.used()] for vector in (y, weights, mean))
        deviances = scoring.family.unit_deviance(y, mean) if scoring.family else (y - mean) ** 2
        violation = abs((weights * deviances).sum() - trace.deviance[-1])
        return len(y) == self.nobs and bool(violation <= _SAME_DEVIANCE * self.null_deviance)


def make_path(
    training: Training, settings: Settings, folds: Folds | None, traced: Traced
) -> PenalisedPath:
    _warn_of_violations(traced.trace.lambdas, traced.trace.violations, "The path")
    if traced.curve is not None:
        _warn_of_violations(
            traced.trace.lambdas, traced.curve.violations, "A fold of the cross-validation"
        )
    sample = (Sample.sealed if traced.model.needs_rows else Sample.of)(training.rows)
    known = training.design, training.data.options, sample, settings
    return PenalisedPath(PathState(*known, *traced, folds), training)


def _warn_of_violations(lambdas: Floats, violations: Floats, subject: str) -> None:
    if not (reached := violations <= 1).all():
        warn(
            f"{subject} missed its tolerance at λ = "
            f"{listed([number(lam) for lam in lambdas[~reached]])}, by up to "
            f"{number(violations.max(), 2)} times. Use larger lambdas or a larger tol, or remove "
            "columns that are nearly dependent.",
            ConvergenceWarning,
        )


@saved_as("penalised_path", PATH)
class PenalisedPath(PenalisedResult, Criteria[Floats]):
    """The solutions at each λ, made by `lasso`, `ridge`, `elastic_net` or `bridge`."""

    @property
    def lambdas(self) -> Floats:
        """In descending order."""
        return self._state.trace.lambdas

    @property
    def coefs(self) -> Floats:
        """A row for each λ, aligned with `names`, in the data's units."""
        return self._state.trace.coefs[:, 1 - self.intercept :]

    @property
    def deviance(self) -> Floats:
        """At each λ; for the Gaussian family, the weighted residual sum of squares."""
        return self._state.trace.deviance

    @property
    def df(self) -> Floats:
        """The effective number of slopes at each λ: for a lasso, those that are not zero."""
        return self._df

    @property
    def cv(self) -> pd.DataFrame | None:
        """The held-out squared error or deviance by λ, and its standard error, given cv=."""
        if (curve := self._state.curve) is None:
            return None
        result = table({"mean": curve.mean, "se": curve.se})
        return result.set_axis(self.lambdas).rename_axis("lambda")

    def _best(self, rule: str) -> int:
        check_choice("rule", rule, get_args(Rule))
        if rule in ("aic", "bic"):
            if np.isnan(values := getattr(self, rule)).any():
                raise ValueError(
                    f"Too many columns enter this path for the degrees of freedom that {rule!r} "
                    "needs. Fit with cv= and select 'min' or '1se'."
                )
            best = int(values.argmin())
            can_interpolate = self.family == "gaussian" and len(self.names) > 0.9 * self.nobs
            if can_interpolate and (2 * self.df[best] > self.nobs or 0 < best == len(values) - 1):
                raise ValueError(
                    f"With {len(self.names):,} columns for {self.nobs:,} rows, {rule!r} falls "
                    "without end as the fit nears interpolation, so its least value chooses "
                    "nothing. Fit with cv= and select 'min' or '1se'."
                )
            return best
        if (curve := self._state.curve) is None:
            raise ValueError(
                f"select({rule!r}) needs cross-validation: fit with cv=, such as cv=10, "
                "or select 'aic' or 'bic'."
            )
        best = int(np.nanargmin(curve.mean))
        if rule == "min":
            return best
        if np.isnan(curve.se[best]):
            raise ValueError("select('1se') needs a standard error, so cv needs several folds.")
        return int((curve.mean <= curve.mean[best] + curve.se[best]).argmax())

    def select(self, rule: Rule = "min") -> PenalisedFit:
        """Return the fit at the λ with the least held-out error ("min"), "aic" or "bic".

        "1se" takes the largest λ whose held-out error is within one standard error of the least.
        """
        return self._fit_at(self._best(rule), rule)

    def _fit_at(self, index: int, rule: Rule | None) -> PenalisedFit:
        state, chosen = self._state, slice(index, index + 1)
        trace = Trace(*(array[chosen].copy() for array in state.trace))
        known = self.__dict__.get("_df", state.df)
        df = None if known is None else known[chosen]
        return PenalisedFit(
            replace(state, trace=trace, curve=None, df=df, rule=rule), self._training
        )

    def at(self, lam: float) -> PenalisedFit:
        """Return the fit at any λ. It is solved there, not interpolated."""
        lambdas, state = read_lambdas(lam, "lam"), self._state
        if len(lambdas) > 1:
            raise TypeError("lam must be one number; for several, fit a path with lambdas=.")
        if (is_there := self.lambdas == lambdas[0]).any():
            return self._fit_at(int(is_there.argmax()), None)
        rows = self._rows_to_solve("a λ between those of the path")
        if state.settings.power < 1:  # a local minimum depends on the way to it
            lambdas = np.append(self.lambdas[self.lambdas > lambdas[0]], lambdas)
        trace = state.model.solve(rows, lambdas)
        _warn_of_violations(trace.lambdas[-1:], trace.violations[-1:], "The fit")
        path = PenalisedPath(replace(state, trace=trace, df=None), self._training)
        return path._fit_at(len(lambdas) - 1, None)

    def predict(
        self,
        new: TableLike,
        *,
        offset: VectorLike | None = None,
        scale: Scale = "response",
        unseen: Unseen = "raise",
    ) -> Floats:
        """Return a row for each row of `new`, and a column for each λ."""

        def compute(rows: Rows, data: Data) -> Floats:
            return self._predict(rows, scale, data).T

        return self._on_new("predict", new, {"offset": offset}, compute, scale=scale, unseen=unseen)

    def _criterion(self, price: float) -> Floats:
        return self._criteria(price)

    def _choices(self) -> dict[str, int]:
        curve = self._state.curve
        rules = () if curve is None else ("min",) if np.isnan(curve.se).all() else ("min", "1se")
        return {rule: self._best(rule) for rule in rules}

    def plot(self) -> Figure:
        """Draw the coefficients against λ and, with cv=, the held-out error."""
        names, state = self.names[self.intercept :], self._state
        return path_figure(self._title, names, state.trace, state.curve, self._choices())

    def _brief(self) -> Document:
        state, heading = self._state, f"{self._title} path: {self.formula}"
        return path_report(heading, state.trace, self.null_deviance, state.curve, self._choices())

    def _refit(self, training: Training) -> NoReturn:
        raise TypeError("A path is many fits; validate one, such as path.select('min').")


@saved_as("penalised_fit", ONE_LAMBDA)
class PenalisedFit(PenalisedResult, Criteria[float], SingleFit[PathState]):
    """The solution at one λ, made by a path's `select` or `at`."""

    @property
    def rule(self) -> Rule | None:
        """The rule that chose λ, or None."""
        return self._state.rule

    @property
    def lam(self) -> float:
        """The penalty, λ."""
        return float(self._state.trace.lambdas[0])

    @property
    def coef(self) -> Floats:
        """Aligned with `names`, in the data's units."""
        return self._state.trace.coefs[0, 1 - self.intercept :]

    @property
    def deviance(self) -> float:
        """The weighted residual sum of squares, or the family's deviance."""
        return float(self._state.trace.deviance[0])

    @property
    def df(self) -> float:
        """The effective number of slopes."""
        return float(self._df[0])

    def tidy(self) -> pd.DataFrame:
        """Return the estimates by name. A penalised fit has no standard errors."""
        return table({"estimate": self.coef}, self.names)

    def predict(
        self,
        new: TableLike,
        *,
        offset: VectorLike | None = None,
        scale: Scale = "response",
        unseen: Unseen = "raise",
    ) -> Floats:
        """Predict each row of `new`; one with a missing value gets NaN.

        A level that the fit has not seen raises, gets NaN with unseen="nan", or has no effect with
        unseen="zero".
        """
        result = self._predict_few(new, offset, unseen)
        if result is None or scale not in ("response", "link"):
            compute = partial(self._predict_rows, scale=scale)
            return self._on_new(
                "predict", new, {"offset": offset}, compute, scale=scale, unseen=unseen
            )
        family = self._family
        return result if family is None or scale == "link" else family.means_in_place(result)

    @lazy
    def _few(self) -> FewRows:
        coef = self._state.trace.coefs[0]
        return FewRows(self._design, self._options.offset, np.array([np.zeros_like(coef), coef]))

    def summary(self) -> Document:
        """Return λ, the share of deviance explained, and every coefficient that is not zero."""
        return self._report(None)

    def _brief(self) -> Document:
        return self._report(20)

    def _report(self, most_rows: int | None) -> Document:
        heading = f"{self._title}: {self.formula}"
        return fit_report(heading, self, most_rows)

    @property
    def _tuning_groups(self) -> Any:
        return self._state.folds.groups if self._state.folds else None

    def _predict_rows(self, rows: Rows, new: Data | None = None, scale: str = "response") -> Floats:
        return self._predict(rows, scale, new)[0]

    def _refit(self, training: Training) -> PenalisedFit:
        settings, folds, rows = self._state.settings, None, training.rows
        if self.rule is None:
            settings = settings.at(self._state.trace.lambdas)
        elif self.rule in ("min", "1se"):
            folds = inner_folds(self._state.folds, training)
        traced = tracer_of(training.data)(training.design, rows, settings, folds)
        path = make_path(training, settings, folds, traced)
        return path._fit_at(0, None) if self.rule is None else path.select(self.rule)

    def _criterion(self, price: float) -> float:
        return float(self._criteria(price)[0])


def tracer_of(data: Data) -> TracePath:
    return partial(trace_generalised, data) if isinstance(data, OutcomeData) else trace_gaussian
