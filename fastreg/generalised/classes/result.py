"""The result of fitting a model of classes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, pairwise
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from fastreg.annotations import Functions, TableLike, Unseen, VectorLike
from fastreg.arguments import check_choice
from fastreg.core.document import Document, number
from fastreg.core.fit import Criteria, per_row, saved_as
from fastreg.core.inputs import Capabilities, Inputs
from fastreg.core.records import Shown, table
from fastreg.core.refitting import Scoring
from fastreg.core.training import Data, Training, checked_moments, with_offset
from fastreg.data.factors import row_ranges
from fastreg.data.levels import Level
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.rows import Rows
from fastreg.exceptions import ConvergenceWarning, SeparationWarning, warn
from fastreg.formula.subset import moved_parts
from fastreg.generalised.classes.fitting import (
    CLASSES,
    ClassSettings,
    ClassState,
    fit_class_rows,
    maximise_classes,
)
from fastreg.generalised.classes.likelihoods import LATENTS
from fastreg.generalised.classes.passes import class_sums, count_labels, score_columns
from fastreg.generalised.classes.response import (
    Labelled,
    by_label,
    class_index,
    open_classes,
    reopen_classes,
    with_classes,
)
from fastreg.generalised.problem import Ending
from fastreg.generalised.separation import terms_at, terms_listed
from fastreg.inference.covariance import Covariance
from fastreg.inference.estimates import ESTIMATORS, warn_of_dependence, warn_of_strays
from fastreg.inference.parameters import Aliases, Estimates, Parameters, TTests
from fastreg.inference.sandwich import Dependence, RowScores
from fastreg.inference.stepping import SteppableFit
from fastreg.inference.summary import brief, coefficient_section
from fastreg.inference.term_tests import Refit, Restriction
from fastreg.inference.testable import TestableFit
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import no_change
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.products import moments_about, summarise
from fastreg.passes.rowwise import evaluate

if TYPE_CHECKING:
    import pandas as pd

_KINDS = "HC0", "HC1", "HAC"


def fit_classes(
    inputs: Inputs, family: str, link: str | None, max_iter: int, **options: Any
) -> ClassFit:
    """`options` are the weights, offset and threads."""
    link = "logit" if link is None else link
    check_choice("link", link, LATENTS if family == "ordinal" else ("logit",))
    ClassFit._supports.check(inputs.table, inputs.y, *options.values())
    labelled, missing = open_classes(inputs)
    if family == "ordinal":
        labelled.check_order()
    data = Data(labelled.source, missing=missing, **options)
    return _fitted(data, ClassSettings(family, link, labelled.labels, max_iter))


def _fitted(data: Data, settings: ClassSettings) -> ClassFit:
    with data.progress():
        training, moments = data.first_pass(checked_moments)
        fit = ClassFit(fit_class_rows(training, moments, settings), training)
    fit._warn()
    return fit


class _Flat(Estimates):
    """Every parameter in one vector."""

    def __init__(self, shown: Shown, coef: Floats, stderr: Floats, df: float) -> None:
        super().__init__(coef, stderr, df)
        self._shown = shown


def _find_aliases(basis: Solution, training: Training | None) -> Aliases:
    if training is None:
        raise ValueError("With aliased columns this needs the rows. Restore them with with_data().")
    return Aliases.of(basis, moments_about(training.rows, basis.shift).products, None)


def _only(kept: Mask, rows: Rows) -> Rows:
    moved = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)
    return rows.with_parts(moved_parts(rows.parts, moved), int(kept.sum()))


@saved_as("classes", CLASSES)
class ClassFit(TTests, Criteria[float], TestableFit[ClassState], SteppableFit[ClassState]):
    """A multinomial or ordinal model, made by `glm`. It predicts a probability for each class."""

    _supports = Capabilities("A model of classes", streams=True, devices=False)
    _fixed_dispersion = True

    @property
    def family(self) -> str:
        """The family's name."""
        return self._state.settings.family

    @property
    def link(self) -> str:
        """The link's name."""
        return self._state.settings.link

    @property
    def classes(self) -> tuple[Level, ...]:
        """The labels that occur in the rows used, in the order of the probabilities' columns."""
        return tuple(compress(self._state.settings.labels, self._occurs))

    @property
    def _occurs(self) -> Mask:
        return self._state.counts > 0

    @property
    def _is_ordinal(self) -> bool:
        return self.family == "ordinal"

    @property
    def names(self) -> tuple[str, ...]:
        """Column names. An ordinal model has thresholds in place of an intercept."""
        return self._design.names[self._is_ordinal :]

    @property
    def nobs(self) -> int:
        """The number of rows used: complete, and of positive weight."""
        return self._state.nobs

    @property
    def _n_parameters(self) -> int:
        return len(self._state.estimate.parameters)

    @property
    def df_resid(self) -> int:
        """The number of rows less that of the parameters."""
        return self.nobs - self._n_parameters

    @property
    def deviance(self) -> float:
        """−2 times the log-likelihood."""
        return self._state.estimate.deviance

    @property
    def null_deviance(self) -> float:
        """The deviance of the model with no predictors."""
        return self._state.null_deviance

    @property
    def loglik(self) -> float:
        """The log-likelihood, in which a weight counts rows."""
        return -self.deviance / 2

    def _criterion(self, price: float) -> float:
        return self.deviance + price * self._n_parameters

    @property
    def n_iter(self) -> int:
        """The number of steps taken."""
        return self._state.estimate.n_iter

    @property
    def converged(self) -> bool:
        """Whether the search reached a finite best fit."""
        return self._state.estimate.ending is Ending.CONVERGED

    @property
    def separated(self) -> tuple[str, ...]:
        """The terms that rule a class out in some rows, and so have no finite estimate."""
        estimate = self._state.estimate
        is_separated = estimate.ending is Ending.SEPARATED
        return tuple(terms_at(self._design, estimate.unsettled)) if is_separated else ()

    # Estimates

    def _reported(self, parameters: Floats) -> Floats:
        """Turn each row of the solver's parameters into the coefficients and any thresholds."""
        model, count = self._state.model, len(parameters)
        n_vectors, width = model.likelihood.n_predictors, len(self.names)
        working = np.zeros((count * n_vectors, len(model.basis.shift)))
        slopes = parameters[:, : model.n_slopes]
        working[:, model.positions] = slopes.reshape(len(working), len(model.positions))
        coef = model.basis.unshifted(working)
        thresholds = parameters[:, model.n_slopes :] - coef[:count, :1]
        named = coef[:, coef.shape[1] - width :].reshape(count, n_vectors * width)
        return np.hstack([named, thresholds])

    @lazy
    def _is_aliased(self) -> Mask:
        kept, likelihood = self._state.basis.kept, self._state.model.likelihood
        slopes = np.tile(~kept[len(kept) - len(self.names) :], likelihood.n_predictors)
        return np.append(slopes, np.zeros(likelihood.n_thresholds, bool))

    @lazy
    def _loadings(self) -> Floats:
        return self._reported(self._state.estimate.whitening)

    @lazy
    def _covariance(self) -> Covariance:
        return self._state.robust or Covariance(1.0, math.inf)

    @property
    def _t_df(self) -> float:
        return self._covariance.df

    @lazy
    def _values(self) -> Floats:
        values = self._reported(self._state.estimate.parameters[None])[0]
        return np.where(self._is_aliased, np.nan, values)

    @lazy
    def _flat(self) -> _Flat:
        errors = np.sqrt(self._covariance.variances(self._loadings))
        errors[self._is_aliased] = np.nan
        return _Flat(self._shown, self._values, errors, self._t_df)

    @property
    def _predictors(self) -> Sequence[Any]:
        if self._is_ordinal:
            return [f"{low}|{high}" for low, high in pairwise(self.classes)]
        return self.classes[1:]

    def _flat_names(self, names: Sequence[str]) -> list[str]:
        if self._is_ordinal:
            return [*names[1:], *self._predictors]
        return [f"{label}: {name}" for label in self._predictors for name in names]

    @property
    def _shown(self) -> Shown:
        return Shown(*map(self._flat_names, super()._shown))

    @lazy
    def _parameters(self) -> Parameters:
        state, count, width = self._state, len(self.classes) - 1, len(self.names)
        if self._is_ordinal:
            places = np.column_stack(
                [width + np.arange(count), np.tile(np.arange(width), (count, 1))]
            )
        else:
            places = np.arange(count * width).reshape(count, width)
            places = np.pad(places, ((0, 0), (int(not self.intercept), 0)), constant_values=-1)
        with one_blas_thread():
            effects: Any = np.linalg.solve(state.estimate.whitening.T, state.estimate.parameters)
        return Parameters(
            self._design,
            self._flat_names(self._design.names),
            self._values,
            self._loadings,
            effects,
            self._covariance,
            places,
            partial(_find_aliases, state.basis, self._training),
            state.model.likelihood,
            self.classes,
            self._predictors,
            -1.0 if self._is_ordinal else 1.0,
        )

    def _by_column(self, flat: Floats) -> Floats:
        if self._is_ordinal:
            return flat[: len(self.names)].copy()
        return flat.reshape(len(self.classes) - 1, len(self.names)).T.copy()

    @lazy
    def coef(self) -> Floats:
        """The slopes of an ordinal model; else (columns, classes − 1), against the first class."""
        return self._by_column(self._values)

    @lazy
    def stderr(self) -> Floats:
        """The standard errors, aligned with `coef`."""
        return self._by_column(self._flat.stderr)

    @lazy
    def thresholds(self) -> Floats:
        """An ordinal model's θ, in P(y ≤ class) = F(θ − xβ), for each class but the last."""
        if not self._is_ordinal:
            raise AttributeError("Only an ordinal model has thresholds.")
        return self._values[len(self.names) :].copy()

    @lazy
    def cov(self) -> Floats:
        """The covariance matrix of all the parameters, in the order of `tidy()`."""
        result = self._covariance.matrix(self._loadings)
        result[self._is_aliased] = result[:, self._is_aliased] = np.nan
        return result

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return all parameters with their tests: by class and name, or slopes and thresholds."""
        index = (
            self._flat_names(self._design.names)
            if self._is_ordinal
            else class_index(self.classes[1:], self.names)
        )
        return self._flat.tidy(index, level, exponentiate)

    def robust(
        self,
        kind: Literal["HC0", "HC1", "HAC"] = "HC1",
        cluster: TableLike | None = None,
        *,
        time: VectorLike | None = None,
        unit: VectorLike | None = None,
        lags: int | None = None,
    ) -> Self:
        """Return the same fit with sandwich errors. The arguments are as for other fits."""
        check_choice("kind", kind, _KINDS)
        if not self.converged:
            raise ValueError(f"Robust errors need a fit that converged. {self._trouble}")
        training, state, size = self._rows_for("robust()"), self._state, self._n_parameters + 2
        check_unchanged(training.rows)
        rows = training.rows.derived(partial(score_columns, state.model, state.estimate.parameters))
        solution = replace(
            state.basis,
            shift=np.zeros(size),
            change=no_change(size),
            whitening=np.pad(state.estimate.whitening, ((0, 0), (1, 1))),
            effects=state.estimate.parameters,
        )
        scores = RowScores(rows, solution, _weights_and_ones, training.data.source.frame, None)
        covariance = ESTIMATORS[kind](scores, Dependence(cluster, time, unit, lags))
        if cluster is None and covariance.df == self.df_resid:
            covariance = replace(covariance, df=math.inf)
        return type(self)(replace(state, robust=covariance), training)

    def _restricted_refit(self) -> Refit:
        state, rows = self._state, self._rows_for("anova()").rows
        check_unchanged(rows)

        def deviance(restriction: Restriction, guess: Floats) -> float:
            if not restriction.dropped.any():
                return self.deviance
            own = rows.derived(restriction.recoded).derived(
                partial(_only, np.append(True, ~restriction.dropped))
            )
            moments = summarise(own, self.intercept)
            found = maximise_classes(own, moments, state.settings, state.counts, self.intercept)[1]
            if found.ending is Ending.UNFINISHED:
                warn("The fit without some of the terms did not converge.", ConvergenceWarning)
            return found.deviance

        return deviance

    def _sequential_table(self) -> pd.DataFrame:
        from scipy.special import chdtrc

        state, rows = self._state, self._rows_for("anova()").rows
        ends = np.cumsum([1, *self._design.term_widths])
        ranks = np.cumsum(state.basis.kept)[ends - 1] * state.model.likelihood.n_predictors
        places = np.flatnonzero(np.diff(ranks))
        before = [state.with_first(rows, ends[place]) for place in places[1:]]
        if any(each.ending is Ending.UNFINISHED for each in before):
            warn("The fit of some of the earlier terms did not converge.", ConvergenceWarning)
        deviance = np.array([self.null_deviance, *(own.deviance for own in before), self.deviance])
        deviance, df = deviance[: len(places) + 1], np.diff(ranks)[places]
        fall = np.maximum(-np.diff(deviance), 0.0)
        columns = {
            "df": df,
            "deviance": fall,
            "df_resid": self.df_resid + ranks[-1] - ranks[places + 1],
        }
        columns |= {"resid_deviance": deviance[1:], "statistic": fall, "pvalue": chdtrc(df, fall)}
        return table(columns, [self.terms[place] for place in places])

    # Predictions

    @property
    def _shift(self) -> Floats:
        return self._state.basis.shift

    @property
    def _no_rows(self) -> Floats:
        return np.zeros((0, len(self.classes)))

    def _probabilities(self, rows: Rows, new: Data | None = None) -> Floats:
        basis, model = self._state.basis, self._state.model
        directions, thresholds = model.split(self._state.estimate.parameters)
        aliases = [basis.alias_direction] * (new is not None and bool(self._aliased))
        vectors = evaluate(rows, basis.shift, np.vstack([basis.shifted(directions), *aliases]))
        eta, result = vectors[: len(directions)], np.empty((rows.n_rows, len(self.classes)))
        with_offset(eta[0], rows, new)
        if aliases:
            warn_of_strays(vectors[-1], self._aliased)
        with np.errstate(all="ignore"):
            for start, stop in row_ranges(rows.n_rows):
                result[start:stop] = model.likelihood.probabilities(
                    eta[:, start:stop], thresholds
                ).T
        return result

    def predict(
        self, new: TableLike, *, offset: VectorLike | None = None, unseen: Unseen = "raise"
    ) -> Floats:
        """Return each row's probability of each of the `classes`.

        A row with a missing value gets NaN. So does one with a level that the fit has not seen, if
        `unseen` is "nan". `offset` is needed if the fit's was a vector.
        """
        return self._on_new("predict", new, {"offset": offset}, self._probabilities, unseen=unseen)

    @per_row
    def fitted(self) -> Floats:
        """Each input row's probability of each class, NaN where the row was dropped."""
        return self._probabilities(self._rows_for("fitted").rows)

    @per_row
    def residuals(self) -> Floats:
        """For each input row and class, 1 if the row is of that class, less the probability."""
        rows = self._rows_for("residuals").rows
        assert rows.response is not None
        observed = take(rows.response, 0, rows.n_rows)[:, None] == np.flatnonzero(self._occurs)
        return observed - self._probabilities(rows)

    def _predict_rows(self, rows: Rows, new: Data | None = None) -> Floats:
        return by_label(self._probabilities(rows, new), self._occurs)

    def _scoring(self, rows: Rows) -> Scoring:
        return super()._scoring(rows)._replace(has_many_classes=True, classes=self._occurs)

    # Other fits

    def update(
        self, change: str, data: TableLike | None = None, *, functions: Functions | None = None
    ) -> ClassFit:
        """Fit changed terms, such as ". ~ . + I(x^2)", to the same data or to other data."""
        updated = self._updated_data(
            change, None if data is None else with_classes(data), functions
        )
        settings, formula = self._state.settings, updated.formula
        if formula is None or formula.response.label != self._design.response:
            raise ValueError("update() keeps the response of a model of classes; call glm again.")
        if data is not None:
            labelled = Labelled.of(updated.source)
            settings = settings._replace(labels=labelled.labels)
            if self._is_ordinal:
                labelled.check_order()
        return self._passing_on_selection(_fitted(updated, settings), change, data)

    def _refit(self, training: Training) -> Self:
        moments = checked_moments(training.design, training.rows)
        return type(self)(fit_class_rows(training, moments, self._state.settings), training)

    def _training_data(self, data: TableLike, y: Any, weights: Any, offset: Any) -> Data:
        options, source = (
            self._options,
            reopen_classes(self._design, data, y, self._state.settings.labels),
        )
        given = Data(source, weights, offset, options.missing, options.threads)
        return given.about(self._shift)

    def _matches(self, training: Training) -> bool:
        state, rows = self._state, training.rows
        if checked_moments(training.design, rows).nobs != self.nobs:
            return False
        if not np.allclose(count_labels(rows, len(state.counts)), state.counts, 1e-9, 0):
            return False
        deviance = class_sums(rows, state.model, state.estimate.parameters, False).deviance
        return math.isclose(deviance, self.deviance, rel_tol=1e-9, abs_tol=1e-12)

    # Text

    @property
    def _aliased(self) -> list[str]:
        return list(compress(self.names, self._is_aliased))

    @property
    def _trouble(self) -> str:
        named = terms_listed(terms_at(self._design, self._state.estimate.unsettled))
        if self.separated:
            return (
                f"The classes are separated by {named}: some class is ruled out in some rows, so "
                "no finite estimate exists, and those coefficients and their tests mean nothing. "
                "Drop the term, or merge its rare levels or the rare classes."
            )
        if self.converged:
            return ""
        return f"The fit did not converge in {self.n_iter} iterations: {named} still moved."

    def _warn(self) -> None:
        warn_of_dependence(self._design, self._state.basis, self.nobs)
        self._warn_of_trouble()

    def _warn_of_trouble(self) -> None:
        if not self.converged:
            warn(self._trouble, SeparationWarning if self.separated else ConvergenceWarning)

    def _heading(self) -> str:
        detail = f"{self.link} link" if self._is_ordinal else f"against {self.classes[0]!r}"
        return f"GLM ({self.family}, {detail}): {self.formula}"

    def _brief(self) -> Document:
        return brief(self._heading(), self._shown, self._values)

    def summary(self) -> Document:
        """Return the table of all the parameters, to print or to show in a notebook."""
        letter = "z" if math.isinf(self._t_df) else "t"
        footer = [
            f"    Null deviance: {number(self.null_deviance, 5)}",
            f"Residual deviance: {number(self.deviance, 5)} with {self._n_parameters:,} parameters "
            f"and {self.nobs:,} rows",
            *[f"  ({self.n_dropped:,} dropped for missing values)"] * bool(self.n_dropped),
            f"AIC: {number(self.aic, 5)}",
            f"Iterations: {self.n_iter}",
        ]
        notes = [self._trouble] * (not self.converged) + self._selection_notes()
        section = coefficient_section(self._flat, letter, self._covariance.description)
        return Document([[self._heading()], section, footer, notes])


def _weights_and_ones(rows: Rows) -> tuple[Floats, Floats]:
    used = rows.used()
    weights = 1.0 if rows.weights is None else take(rows.weights, 0, rows.n_rows)
    return np.where(used, weights, 0.0), used.astype(float)
