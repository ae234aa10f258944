"""A penalised path, and the fit at one λ of it. Neither depends on the family."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, NoReturn, get_args

import numpy as np

from fastreg.annotations import Scale, TableLike, Unseen, VectorLike
from fastreg.arguments import check_choice
from fastreg.core.document import Document, number
from fastreg.core.family import LinkedFamily, family_named
from fastreg.core.fit import Criteria, Fit, SingleFit, per_row, saved_as
from fastreg.core.inputs import Capabilities
from fastreg.core.records import table
from fastreg.core.refitting import Scoring, inner_folds
from fastreg.core.training import Data, Sample, Training, with_offset
from fastreg.data.folds import Folds
from fastreg.data.levels import Level
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.exceptions import ConvergenceWarning, listed, warn
from fastreg.generalised.classes.response import by_label, class_index, reopen_classes
from fastreg.generalised.outcome import OutcomeData, reopen_outcome
from fastreg.lazy import lazy
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.driver import row_pass
from fastreg.passes.predict_small import FewRows
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import evaluate
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.column_store import combine_few
from fastreg.penalised.gaussian_paths import SummaryModel, trace_gaussian
from fastreg.penalised.glm_paths import ClassesModel, trace_classes, trace_generalised
from fastreg.penalised.losses import SQUARED, MultinomialLoss, PathLoss
from fastreg.penalised.options import read_lambdas
from fastreg.penalised.path_model import Traced, TracePath
from fastreg.penalised.penalty import Settings, Trace, by_class
from fastreg.penalised.report import fit_report, path_figure, path_report
from fastreg.penalised.schema import ONE_LAMBDA, PATH, PathState, Rule
from fastreg.penalised.ties import settle_ties
from fastreg.penalised.tuning import CvCurve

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
        for array in state.trace[:4]:
            assert array is not None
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
    def link(self) -> str:
        """The link's name."""
        return "logit" if isinstance(loss := self._loss, MultinomialLoss) else loss.family.link

    @lazy
    def _loss(self) -> PathLoss:
        return self._state.model.loss

    @property
    def classes(self) -> tuple[Level, ...]:
        """A multinomial's labels, in the order of its coefficients and its probabilities."""
        if not isinstance(model := self._state.model, ClassesModel):
            raise AttributeError("Only a multinomial path has classes.")
        return tuple(compress(model.labels, model.counts))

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
        if settings.blocks is not None:
            name = "Group lasso"
        name = name or f"Elastic net (l1_ratio {settings.l1_ratio:g})"
        if self._loss is SQUARED:
            return name
        is_usual = self.family == "multinomial" or self.link == family_named(self.family).link
        return f"{name}, {self.family}" + f" ({self.link} link)" * (not is_usual)

    @property
    def _flat_names(self) -> Sequence[str]:
        if not self._labels:
            return self._shown.names
        return [f"{label}: {name}" for name in self._shown.names for label in self.classes]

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
        """Return a vector of predictions for each λ and class."""
        check_choice("scale", scale, ("response", "link"))
        coefs = by_class(self._state.trace.coefs[chosen], self._loss.n_predictors)
        if new is None or (result := combine_few(rows, coefs)) is None:
            directions = np.pad(coefs, ((0, 0), (0, 1)))  # none of the response
            result = evaluate(rows, np.zeros(directions.shape[1]), directions)
        result = with_offset(result, rows, new)
        if scale == "link" or self._loss is SQUARED:
            return result
        with np.errstate(invalid="ignore", over="ignore"):
            if new is None or self._family is None:
                return self._loss.mean(result)
            return self._family.predictions(result.reshape(-1)).reshape(result.shape)

    def _training_data(self, data: TableLike, y: Any, weights: Any, offset: Any) -> Data:
        open_plain = partial(super()._training_data, weights=weights, offset=offset)
        if (family := self._family) is not None:
            return reopen_outcome(self._design, family, data, y, open_plain)
        if labels := self._labels:
            source = reopen_classes(self._design, data, y, labels)
            return Data(source, weights, offset, self._options.missing, self._options.threads)
        model = self._state.model
        return open_plain(data, y).about(
            model.moments.shift if isinstance(model, SummaryModel) else None
        )

    def _sample_of(self, rows: Rows) -> Sample:
        is_sealed = self._state.model.needs_rows and rows.stream is None
        return self._state.sample.restored(rows) if is_sealed else Sample.of(rows)

    def _scoring(self, rows: Rows) -> Scoring:
        return self._state.model.scoring(rows)

    @lazy
    def _family(self) -> LinkedFamily | None:
        return getattr(self._state.model, "named", None)

    @property
    def _labels(self) -> tuple[Level, ...]:
        return getattr(self._state.model, "labels", ())

    def _matches(self, training: Training) -> bool:
        """Compare summaries, or else score the last solution, which has the most columns."""
        rows, model, trace = training.rows, self._state.model, self._state.trace
        if isinstance(model, SummaryModel):
            return model.moments.matches(moments_about(rows, model.moments.shift))
        nobs, deviance = _deviance(
            rows, self._loss, by_class(trace.coefs[-1:], self._loss.n_predictors)
        )
        size = np.fmax(self.null_deviance, deviance)
        return nobs == self.nobs and bool(
            abs(deviance - trace.deviance[-1]) <= _SAME_DEVIANCE * size
        )


@row_pass(np.add, finds_gaps=True)
def _deviance(rows: Rows, loss: PathLoss, coefs: Floats) -> Floats:
    """Return the number of rows that have weight, and their deviance."""
    assert rows.response is not None
    eta = with_offset(evaluate(rows, np.zeros(len(rows.slots)), coefs), rows)
    y, weights = Scoring(rows.response, rows.weights).vectors(rows.n_rows)
    if not np.isfinite(
        (eta[0] + y + weights)[slice(None) if rows.keep is None else rows.keep]
    ).all():
        raise NotFiniteError
    used = rows.used()
    return np.array([used.sum(), loss.terms(eta[:, used], y[used], weights[used]).deviances.sum()])


def make_path(
    training: Training, settings: Settings, folds: Folds | None, traced: Traced
) -> PenalisedPath:
    settle_ties(training.design, settings, traced.trace)
    _warn_of_violations(traced.trace.lambdas, traced.trace.violations, "The path")
    if traced.curve is not None:
        _warn_of_violations(
            traced.trace.lambdas, traced.curve.violations, "A fold of the cross-validation"
        )
    is_sealed = traced.model.needs_rows and training.rows.stream is None
    sample = (Sample.sealed if is_sealed else Sample.of)(training.rows)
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
    """The solutions at each λ, made by `lasso`, `ridge`, `elastic_net` and their like."""

    @property
    def lambdas(self) -> Floats:
        """In descending order."""
        return self._state.trace.lambdas

    @property
    def coefs(self) -> Floats:
        """A row for each λ, aligned with `names`, in the data's units. Classes are a last axis."""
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
        """The held-out `score` by λ, and its standard error, given cv=."""
        if (curve := self._shown_curve) is None:
            return None
        result = table({"mean": curve.mean, "se": curve.se})
        return result.set_axis(self.lambdas).rename_axis("lambda")

    @property
    def _shown_curve(self) -> CvCurve | None:
        curve, is_negated = self._state.curve, self._state.settings.score == "auc"
        return curve._replace(mean=-curve.mean) if curve and is_negated else curve

    def _best(self, rule: str) -> int:
        check_choice("rule", rule, get_args(Rule))
        if rule in ("aic", "bic"):
            if np.isnan(values := getattr(self, rule)).any():
                cause = f"A {self.family} path has no likelihood"
                if np.isnan(self._df).any():
                    cause = "Too many columns enter this path for the degrees of freedom"
                raise ValueError(
                    f"{cause} that {rule!r} needs. Fit with cv= and select 'min' or '1se'."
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
        if np.isnan(curve.mean).all():
            raise ValueError("At every λ some held-out row has no valid mean. Use another link.")
        best = int(np.nanargmin(curve.mean))
        if rule == "min":
            return best
        if np.isnan(curve.se[best]):
            raise ValueError("select('1se') needs a standard error, so cv needs several folds.")
        return int((curve.mean <= curve.mean[best] + curve.se[best]).argmax())

    def select(self, rule: Rule = "min") -> PenalisedFit:
        """Return the fit at the λ with the best held-out score ("min"), or least "aic" or "bic".

        "1se" takes the largest λ whose held-out score is within one standard error of the best.
        """
        return self._fit_at(self._best(rule), rule)

    def _fit_at(self, index: int, rule: Rule | None) -> PenalisedFit:
        state, chosen = self._state, slice(index, index + 1)
        trace = state.trace.only(chosen)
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
        settle_ties(self._design, state.settings, trace := state.model.solve(rows, lambdas))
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
        """Return a row for each row of `new`, and a column for each λ. Classes are a last axis."""

        def compute(rows: Rows, data: Data) -> Floats:
            result = self._predict(rows, scale, data).T
            return result.reshape(len(result), *self.coefs.shape[::2]) if self._labels else result

        return self._on_new("predict", new, {"offset": offset}, compute, scale=scale, unseen=unseen)

    def _criterion(self, price: float) -> Floats:
        return self._criteria(price)

    def _choices(self) -> dict[str, int]:
        curve = self._state.curve
        rules = (
            ()
            if curve is None or np.isnan(curve.mean).all()
            else ("min",)
            if np.isnan(curve.se).all()
            else ("min", "1se")
        )
        return {rule: self._best(rule) for rule in rules}

    def plot(self) -> Figure:
        """Draw the standardised coefficients against λ and, with cv=, the held-out score."""
        return path_figure(
            self._title,
            self._flat_names[self.intercept * self._loss.n_predictors :],
            *self._reported,
        )

    @property
    def _reported(self) -> tuple[Trace, CvCurve | None, str, dict[str, int]]:
        name = {"deviance": "error", "mae": "MAE", "auc": "AUC"}[self._state.settings.score]
        return self._state.trace, self._shown_curve, name, self._choices()

    def _brief(self) -> Document:
        return path_report(
            f"{self._title} path: {self.formula}", self.null_deviance, *self._reported
        )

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
        """Aligned with `names`, in the data's units. A multinomial has a column by class."""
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
        if self._labels:
            return table({"estimate": self.coef.T.ravel()}).set_axis(
                class_index(self.classes, self.names)
            )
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
        unseen="zero". A multinomial fit gives a column for each class.
        """
        result = self._predict_few(new, offset, unseen)
        if result is None or scale not in ("response", "link"):
            compute = partial(self._by_row, scale=scale)
            return self._on_new(
                "predict", new, {"offset": offset}, compute, scale=scale, unseen=unseen
            )
        family = self._family
        return result if family is None or scale == "link" else family.predictions(result)

    @lazy
    def _few(self) -> FewRows | None:
        if (coef := self._state.trace.coefs[0]).ndim > 1:
            return None
        return FewRows(self._design, self._options.offset, np.array([np.zeros_like(coef), coef]))

    def summary(self) -> Document:
        """Return λ, the share of deviance explained, and every coefficient that is not zero."""
        return self._report(None)

    def _brief(self) -> Document:
        return self._report(20)

    def _report(self, most_rows: int | None) -> Document:
        heading = f"{self._title}: {self.formula}"
        return fit_report(heading, self, self._flat_names, most_rows)

    @property
    def _tuning_groups(self) -> Any:
        return self._state.folds.groups if self._state.folds else None

    def _by_row(self, rows: Rows, new: Data | None = None, scale: str = "response") -> Floats:
        result = self._predict(rows, scale, new)
        return result.T if self._labels else result[0]

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        result, model = self._by_row(rows, new), self._state.model
        return by_label(result, model.counts > 0) if isinstance(model, ClassesModel) else result

    @property
    def _no_rows(self) -> Floats:
        return np.zeros((0, *self.coef.shape[1:]))

    @per_row
    def fitted(self) -> Floats:
        """The fitted mean of each input row, NaN where the row was dropped."""
        return self._by_row(self._rows_for("fitted").rows)

    @per_row
    def residuals(self) -> Floats:
        """Each input row's response less its fitted mean. A class counts as 1, and the others 0."""
        rows = self._rows_for("residuals").rows
        assert rows.response is not None
        if rows.read_again is not None:  # the response is a copy, which no pass would check
            check_unchanged(rows)
        y = take(rows.response, 0, rows.n_rows)
        return (self._loss.outcomes(y).T if self._labels else y) - self._by_row(rows)

    def _refit(self, training: Training) -> PenalisedFit:
        settings, folds, rows = self._state.settings, None, training.rows
        if self.rule is None:
            settings = settings.at(self._state.trace.lambdas)
        elif self.rule in ("min", "1se"):
            folds = inner_folds(self._state.folds, training)
        traced = tracer_of(training.data, self._labels)(training.design, rows, settings, folds)
        path = make_path(training, settings, folds, traced)
        return path._fit_at(0, None) if self.rule is None else path.select(self.rule)

    def _criterion(self, price: float) -> float:
        return float(self._criteria(price)[0])


def tracer_of(data: Data, labels: tuple[Level, ...]) -> TracePath:
    """`labels` are those of a multinomial response."""
    if labels:
        return partial(trace_classes, labels)
    return partial(trace_generalised, data) if isinstance(data, OutcomeData) else trace_gaussian
