"""A penalised path, and the fit at one λ of it. Neither depends on the family."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fastreg.arguments import check_choice
from fastreg.core.document import Document, number
from fastreg.core.family import LinkedFamily, family_named
from fastreg.core.fit import Fit, per_row, predict_chunks
from fastreg.core.refitting import Scoring, inner_folds
from fastreg.core.training import Data, Options, Sample, Training, with_offset
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.data.streams import as_stream, refuse_streams
from fastreg.exceptions import OTHER_ROWS, ConvergenceWarning, listed, warn
from fastreg.generalised.outcome import OutcomeData, reopen_outcome
from fastreg.inference.estimates import table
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
from fastreg.penalised.path_model import PathModel, Traced, TracePath
from fastreg.penalised.penalty import CvCurve, Settings, Trace
from fastreg.penalised.report import fit_report, path_figure, path_report

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_SAME_DEVIANCE = 1e-7  # as a share of the null deviance
_QUICK_DF = 1e10  # multiplications that pickling may spend on degrees of freedom


@dataclass(frozen=True)
class PathState:
    """All that a path knows, apart from its rows and folds."""

    design: Design
    options: Options
    sample: Sample
    settings: Settings
    model: PathModel
    trace: Trace
    curve: CvCurve | None
    df: Floats | None = None  # filled in when the rows that it needs are left behind


class PenalisedResult(Fit):
    """Solutions at one or more λ."""

    _state: PathState
    _folds: Folds | None

    def __init__(
        self, state: PathState, training: Training | None = None, folds: Folds | None = None
    ) -> None:
        for array in state.trace:
            array.setflags(write=False)
        self.__dict__.update(_state=state, _training=training, _folds=folds)
        self.__dict__.update(_design=state.design, _options=state.options, _sample=state.sample)

    def _saved_folds(self) -> Folds | None:
        return self._folds and self._folds.without_rows()

    def _saved_state(self) -> PathState:
        """Take along the degrees of freedom, if they are at hand or the rows soon give them."""
        state = self._state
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

    def _criterion(self, price: float) -> Floats:
        state = self._state
        return state.model.criterion(state.trace.deviance, self._df + self.intercept, price)

    def _predict(
        self, rows: Rows, scale: str, new: Data | None = None, lines: slice = slice(None)
    ) -> Floats:
        """Return a line of predictions for each λ."""
        check_choice("scale", scale, ("response", "link"))
        coefs = self._state.trace.coefs[lines]
        if new is None or (result := combine_few(rows, coefs)) is None:
            directions = np.pad(coefs, ((0, 0), (0, 1)))  # none of the response
            result = evaluate(rows, np.zeros(directions.shape[1]), directions)
        result = with_offset(result, rows, new)
        with np.errstate(invalid="ignore", over="ignore"):
            return result if scale == "link" else self._state.model.mean(result)

    def _arranged(self, lines: Floats) -> Floats:
        """Put a line of predictions for each λ in the shape that `predict` returns."""
        raise NotImplementedError

    def _predict_new(self, new: Any, offset: Any, scale: str) -> Floats:
        if (stream := as_stream(new)) is not None:
            return predict_chunks(self, "predict", stream, {"offset": offset}, scale=scale)
        data = self._new_data(new, offset)
        return self._arranged(self._predict(data.bind()[1], scale, data))

    def with_data(
        self, data: Any, y: Any = None, *, weights: Any = None, offset: Any = None
    ) -> Self:
        """Return the same result with its training rows restored, after checking them.

        Pass the data, or X and y, and any weights or offset that were given as vectors.
        """
        if self.family == "gaussian":
            given = self._training_data(data, y, weights, offset)
        else:
            refuse_streams(f"A {self.family} path", data)
            given = reopen_outcome(self, family_named(self.family), data, y, weights, offset)
        state, model = self._state, self._state.model
        if isinstance(model, SummaryModel):
            known, given = model.moments, given.about(model.moments.shift)
            training, is_same = given.first_pass(
                lambda _, rows: known.matches(moments_about(rows, known.shift))
            )
        else:
            training, is_same = given.first_pass(lambda _, rows: self._has_same_deviance(rows))
        if not is_same:
            raise ValueError(OTHER_ROWS)
        if model.needs_rows:
            state = replace(state, sample=state.sample.restored(training.rows))
        restored = object.__new__(type(self))
        restored.__dict__.update(
            self.__dict__, _state=state, _sample=state.sample, _training=training
        )
        for name in "fitted", "residuals":  # the rows may be in another order
            restored.__dict__.pop(name, None)
        return restored

    def _has_same_deviance(self, rows: Rows) -> bool:
        """Score the last solution, which has the most columns, on these rows."""
        trace, scoring = self._state.trace, self._state.model.scoring(rows)
        y, weights = scoring.vectors(rows.n_rows)
        mean = self._predict(rows, "response", lines=slice(-1, None))[0]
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
    return PenalisedPath(PathState(*known, *traced), training, folds)


def _warn_of_violations(lambdas: Floats, violations: Floats, subject: str) -> None:
    if not (reached := violations <= 1).all():
        warn(
            f"{subject} missed its tolerance at λ = "
            f"{listed([number(lam) for lam in lambdas[~reached]])}, by up to "
            f"{number(violations.max(), 2)} times. Use larger lambdas or a larger tol, or remove "
            "columns that are nearly dependent.",
            ConvergenceWarning,
        )


class PenalisedPath(PenalisedResult):
    """The solutions at each λ, made by `lasso`, `ridge`, `elastic_net` or `bridge`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PenalisedPath, (self._saved_state(), None, self._saved_folds())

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

    @lazy
    def aic(self) -> Floats:
        """Akaike's criterion."""
        return self._criterion(2.0)

    @lazy
    def bic(self) -> Floats:
        """Schwarz's Bayesian criterion."""
        return self._criterion(math.log(self.nobs))

    @property
    def cv(self) -> pd.DataFrame | None:
        """The held-out squared error or deviance by λ, and its standard error, given cv=."""
        if (curve := self._state.curve) is None:
            return None
        result = table({"mean": curve.mean, "se": curve.se})
        return result.set_axis(self.lambdas).rename_axis("lambda")

    def _best(self, rule: str) -> int:
        check_choice("rule", rule, ("min", "1se", "aic", "bic"))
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

    def select(self, rule: str = "min") -> PenalisedFit:
        """Return the fit at the λ with the least held-out error ("min"), "aic" or "bic".

        "1se" takes the largest λ whose held-out error is within one standard error of the least.
        """
        return self._fit_at(self._best(rule), rule)

    def _fit_at(self, index: int, rule: str | None) -> PenalisedFit:
        state, line = self._state, slice(index, index + 1)
        trace = Trace(*(array[line].copy() for array in state.trace))
        known = self.__dict__.get("_df", state.df)
        df = None if known is None else known[line]
        state = replace(state, trace=trace, curve=None, df=df)
        return PenalisedFit(state, rule, self._training, self._folds)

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
        path = PenalisedPath(replace(state, trace=trace, df=None), self._training, self._folds)
        return path._fit_at(len(lambdas) - 1, None)

    def predict(self, new: Any, *, offset: Any = None, scale: str = "response") -> Floats:
        """Return a row for each row of `new`, and a column for each λ."""
        return self._predict_new(new, offset, scale)

    def _arranged(self, lines: Floats) -> Floats:
        return lines.T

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

    def _refit(self, training: Training) -> None:
        raise TypeError("A path is many fits; validate one, such as path.select('min').")

    def _predict_rows(self, rows: Rows) -> None:
        self._refit(self._rows_for("validation"))


class PenalisedFit(PenalisedResult):
    """The solution at one λ, made by a path's `select` or `at`.

    Attributes:
        rule: The rule that chose λ, or None.
    """

    rule: str | None

    def __init__(
        self,
        state: PathState,
        rule: str | None,
        training: Training | None = None,
        folds: Folds | None = None,
    ) -> None:
        super().__init__(state, training, folds)
        self.__dict__.update(rule=rule)

    def __reduce__(self) -> tuple[Any, ...]:
        return PenalisedFit, (self._saved_state(), self.rule, None, self._saved_folds())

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

    @property
    def aic(self) -> float:
        """Akaike's criterion."""
        return float(self._criterion(2.0)[0])

    @property
    def bic(self) -> float:
        """Schwarz's Bayesian criterion."""
        return float(self._criterion(math.log(self.nobs))[0])

    def tidy(self) -> pd.DataFrame:
        """Return the estimates by name. A penalised fit has no standard errors."""
        return table({"estimate": self.coef}, self.names)

    @per_row
    def fitted(self) -> Floats:
        """The fitted mean of each input row, NaN where the row was dropped."""
        return self._predict_rows(self._rows_for("fitted").rows)

    @per_row
    def residuals(self) -> Floats:
        """The response less the fitted mean, for each input row."""
        training = self._rows_for("residuals")
        check_unchanged(training.rows)  # `fitted` may be from before a change
        return take(self._scoring().observed, 0, training.rows.n_rows) - self.fitted

    def predict(self, new: Any, *, offset: Any = None, scale: str = "response") -> Floats:
        """Predict each row of `new`; one with a missing value gets NaN."""
        result = self._few.predict(new, offset)
        if result is None or scale not in ("response", "link"):
            return self._predict_new(new, offset, scale)
        family = self._family
        return result if family is None or scale == "link" else family.means_in_place(result)

    def _arranged(self, lines: Floats) -> Floats:
        return lines[0]

    @lazy
    def _few(self) -> FewRows:
        coef = self._state.trace.coefs[0]
        return FewRows(self._design, self._options.offset, np.array([np.zeros_like(coef), coef]))

    @lazy
    def _family(self) -> LinkedFamily | None:
        return None if self.family == "gaussian" else family_named(self.family)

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
        return self._folds and self._folds.groups

    def _scoring(self) -> Scoring:
        return self._state.model.scoring(self._rows_for("validation").rows)

    def _predict_rows(self, rows: Rows) -> Floats:
        return self._predict(rows, "response")[0]

    def _refit(self, training: Training) -> PenalisedFit:
        settings, folds, rows = self._state.settings, None, training.rows
        if self.rule is None:
            settings = settings.at(self._state.trace.lambdas)
        elif self.rule in ("min", "1se"):
            folds = inner_folds(self._folds, training)
        traced = tracer_of(training.data)(training.design, rows, settings, folds)
        path = make_path(training, settings, folds, traced)
        return path._fit_at(0, None) if self.rule is None else path.select(self.rule)


def tracer_of(data: Data) -> TracePath:
    return partial(trace_generalised, data) if isinstance(data, OutcomeData) else trace_gaussian
