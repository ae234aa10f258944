"""The models one term away from a fit: found by updating least squares, or by refitting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from fastreg.annotations import Solver
from fastreg.core.fit import Fit
from fastreg.core.records import table
from fastreg.core.refitting import within
from fastreg.core.training import Training, checked_moments
from fastreg.data.arrays import ArraySource
from fastreg.data.design import Source
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats, Integers, Mask
from fastreg.exceptions import warn
from fastreg.formula.expressions import Tokens
from fastreg.formula.subset import (
    SubsetDesign,
    SubsetSource,
    base_design,
    base_source,
    column_names,
)
from fastreg.inference.schema import InferentialState
from fastreg.inference.scope import Scope, Selection, Step, Terms, among, wanted_terms
from fastreg.inference.term_tests import by_wald, judge_terms
from fastreg.linalg.least_squares import log_likelihood
from fastreg.linalg.updating import Coordinates, GroupSearch
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.screen import NotFiniteError

if TYPE_CHECKING:
    import pandas as pd


class Trials(NamedTuple):
    """The present model, then each candidate."""

    rank: Floats
    deviance: Floats
    change: Floats  # the size of the difference from the present deviance
    aic: Floats
    nobs: int

    @property
    def df(self) -> Floats:
        return abs(self.rank - self.rank[0])

    @property
    def df_resid(self) -> Floats:
        return self.nobs - self.rank

    @property
    def bic(self) -> Floats:
        """Up to a constant."""
        return self.aic + (math.log(self.nobs) - 2) * self.rank

    def tests(self, estimates_dispersion: bool) -> tuple[Floats, Floats]:
        """Return F statistics on the larger model's deviance, or else chi-squared, and p-values."""
        from scipy.special import chdtrc, fdtrc

        df = np.where(self.df > 0, self.df, np.nan)
        if not estimates_dispersion:
            return self.change + 0 * df, chdtrc(df, self.change + 0 * df)
        larger = np.where(self.rank > self.rank[0], np.arange(len(df)), 0)
        df_resid = np.where(self.df_resid > 0, self.df_resid, np.nan)[larger]
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = self.change / df / (self.deviance[larger] / df_resid)
        return statistic, fdtrc(df, df_resid, statistic)


class Candidates(Protocol):
    present: Mask

    def trials(self, terms: Integers) -> Trials:
        """Try adding each of these terms, or dropping it if it is present."""

    def move(self, term: int) -> None: ...

    def fit(self) -> Any:
        """Return the present model."""


def updates(scope: Scope, present: Mask) -> bool:
    """Say whether a search needs only the scope's summary."""
    return scope.fit._summary is not None and scope.keeps_coding(present)


def candidates(scope: Scope, present: Mask) -> Candidates:
    return (_Updated if updates(scope, present) else _Refitted)(scope, present.copy())


def coordinates_of(scope: Scope) -> Coordinates:
    rows, solver = scope.training.rows, scope.fit._solver
    return Coordinates.of(rows, scope.moments, scope.design.intercept, solver)


def least_squares_within(scope: Scope, whole: Training) -> Any:
    """Fit some of the scope's columns from its summary. Their rows are read only if need be."""
    training = whole if scope.fold is None else within(whole, scope.fold)
    rows, scope_rows = training.rows, scope.whole.rows
    positions = scope.positions_of(training.design)

    def get_training() -> Training:
        if rows.checksum is None:  # these columns have yet to be read on their own
            check_unchanged(scope_rows)
            check_unchanged(rows)
        return training

    fit = scope.fit._from_summary(training, scope.moments.part(positions), get_training)
    if rows.checksum is not None and scope.fold is None:
        check_unchanged(scope_rows)
    return fit


class _Updated:
    def __init__(self, scope: Scope, present: Mask) -> None:
        self._scope, self.present, design = scope, present, scope.design
        coordinates, widths = coordinates_of(scope), np.array(design.term_widths, np.int64)
        self._search = GroupSearch(coordinates, design.intercept, widths, present)
        self._rounding = coordinates.rounding

    def trials(self, terms: Integers) -> Trials:
        search, moments = self._search, self._scope.moments
        rank, rss, change = np.column_stack([(search.rank, search.rss, 0.0), search.trials(terms)])
        # Among perfect fits, rounding must not pass for a difference.
        loglik = log_likelihood(np.maximum(rss, self._rounding), moments)
        change[change <= self._rounding] = 0.0
        return Trials(rank, rss, change, 2 * (rank + 1) - 2 * loglik, moments.nobs)

    def move(self, term: int) -> None:
        self._search.move(term)
        self.present[term] ^= True

    def fit(self) -> Any:
        return least_squares_within(self._scope, self._scope.with_terms(self.present))


class _Refitted:
    def __init__(self, scope: Scope, present: Mask) -> None:
        check_unchanged(scope.whole.rows)
        self._scope, self.present = scope, present
        self._fit = self._refit(scope.fit, present)
        self._known: dict[bytes, tuple[float, ...]] = {}

    def _refit(self, start: Any, terms: Mask) -> Any:
        training, fold = self._scope.with_terms(terms), self._scope.fold
        return start._refit(training if fold is None else within(training, fold))

    def _toggled(self, term: int) -> Mask:
        return self.present ^ (np.arange(len(self.present)) == term)

    def trials(self, terms: Integers) -> Trials:
        models = [self.present, *map(self._toggled, terms)]
        for model in models:
            if model.tobytes() not in self._known:
                fit = self._fit if model is self.present else self._refit(self._fit, model)
                self._known[model.tobytes()] = fit._n_parameters, fit.deviance, fit.aic, fit._misfit
        rank, deviance, aic, misfit = np.array([self._known[model.tobytes()] for model in models]).T
        change = np.maximum((misfit - misfit[0]) * np.sign(rank[0] - rank), 0.0)
        return Trials(rank, deviance, change, aic, self._fit.nobs)

    def move(self, term: int) -> None:
        self.present = self._toggled(term)
        self._fit = self._refit(self._fit, self.present)

    def fit(self) -> Any:
        return self._fit


def _table(scope: Scope, present: Mask, offered: Mask) -> pd.DataFrame:
    terms = np.flatnonzero(offered & scope.movable(present))
    trials = candidates(scope, present).trials(terms)
    statistic, pvalue = trials.tests(not scope.fit._fixed_dispersion)
    columns = {
        "df": trials.df.astype(np.int64),
        "deviance": trials.deviance,
        "aic": trials.aic,
        "statistic": statistic,
        "pvalue": pvalue,
    }
    return table(columns, ["<none>", *(scope.design.terms[term] for term in terms)])


def scope_of(fit: object, purpose: str, terms: Terms | None) -> tuple[Scope, Mask]:
    """Return the scope of a fit's terms and any others, and mark those that the fit has."""
    if not isinstance(fit, SteppableFit):
        raise TypeError(f"{purpose} takes a fit made by lm or glm, not {type(fit).__name__}.")
    if fit._state.robust is not None:
        raise ValueError(
            f"{purpose} compares deviances, which ignores robust errors. Use the ordinary fit, "
            "and call robust() on the model that you choose."
        )
    fit._check_likelihood(purpose)
    training = fit._rows_for(purpose)
    scope = Scope(fit, training, fit._summary)
    present = np.ones(len(fit.terms), bool)
    if terms is None:
        return scope, present
    wanted = wanted_terms("scope", terms, fit, training)
    source: Any
    source, design = training.data.source, training.design
    if design.formula is None:
        base = base_design(design)
        names, labels = column_names(base), [getattr(term, "label", term) for term in wanted]
        if set(labels) <= set(names):
            positions = np.flatnonzero(among(names, [*labels, *design.terms])) + 1
            if len(positions) == len(present):
                return scope, present
            subset = SubsetDesign(base, tuple(positions.tolist()), training.rows.keep is not None)
            widened = _widened(scope, SubsetSource(base_source(source), subset))
            return widened, among(subset.terms, design.terms)
        if training.rows.stream is not None and not isinstance(wanted[0], str):
            training.rows.stream.refuse("Adding a term to a fit of (X, y)")
        if isinstance(wanted[0], str) or not isinstance(base_source(source), ArraySource):
            unknown = next(label for label in labels if label not in names)
            raise ValueError(f"scope has {unknown!r}, which is not one of the fit's columns.")
        source = fit._updated_data(". ~ .", None, None).source  # a formula can make new columns
    formula = source.formula
    if set(wanted) <= set(formula.terms):
        return scope, present
    largest = source.with_formula(formula.with_terms([*formula.terms, *wanted]))
    return _widened(scope, largest), among(largest.formula.terms, formula.terms)


def _widened(scope: Scope, source: Source) -> Scope:
    """Return the scope of a larger model, on those of the fit's rows that are complete for it."""
    fit, rows = scope.fit, scope.whole.rows
    check_unchanged(rows)
    whole = scope.whole.with_source(source, rows.keep)
    try:
        moments = checked_moments(whole.design, whole.rows)
    except NotFiniteError:
        complete = whole.data.screen()
        if complete is not None:
            whole = whole.with_source(
                source, complete if rows.keep is None else complete & rows.keep
            )
        moments = checked_moments(whole.design, whole.rows)
    if moments.nobs < fit.nobs:
        warn(
            f"Some terms in scope have missing values, so every model is fitted to the "
            f"{moments.nobs:,} of the fit's {fit.nobs:,} rows that are complete for all of them."
        )
    return Scope(fit, whole, moments)


S = TypeVar("S", bound=InferentialState)


class SteppableFit(Fit[S]):
    """A fit that can try its terms one at a time, and remembers having been chosen.

    It also has `nobs`, `deviance`, `aic`, `_n_parameters`, `_fixed_dispersion` and `_warn`.
    """

    @property
    def _summary(self) -> Moments | None:
        """The moments of the rows, if fits to any of their columns follow from those alone."""
        return None

    @property
    def _misfit(self: Any) -> float:
        """Between nested fits, it falls by the likelihood-ratio statistic times any dispersion."""
        return self.deviance

    @property
    def _selection(self) -> Selection | None:
        return self._state.selection

    def _selected(self, selection: Selection) -> Self:
        state = replace(self._state, selection=selection)
        return self._lazily(lambda: state, lambda: self._training)

    def _from_summary(
        self, training: Training, moments: Moments, get_training: Callable[[], Training]
    ) -> Self:
        """Like `_refit`, for a fit that has a `_summary`. It reads the rows only if need be."""
        raise NotImplementedError

    def _check_likelihood(self, purpose: str) -> None:
        """Refuse what compares deviances, if this fit does not minimise its own."""

    @property
    def _solver(self) -> Solver:
        return "auto"

    @property
    def _tuning_groups(self) -> Array | str | None:
        folds = self._selection and getattr(self._selection.search, "folds", None)
        return folds.groups if folds else None

    def drop1(self) -> pd.DataFrame:
        """Return the fit as it is, then without each term that no interaction contains.

        The test is F if the dispersion is estimated, as in least squares, and else chi-squared.
        A robust or instrumented fit has Wald's tests, and no deviances.
        """
        fit: Any = self
        if fit._tests_by_wald:
            members = [term.members for term in getattr(self._design.formula, "terms", ())]
            outer = [own for own in members if len(own) > 1]
            free = [j for j in range(len(self.terms)) if not any(members[j] < own for own in outer)]
            tests = judge_terms(fit._parameters, 2, free)
            found = {
                key: np.append(np.nan, own) for key, own in by_wald(fit._parameters, tests).items()
            }
            return table(
                {"df": np.append(0, tests.df), **found}, ["<none>", *(self.terms[j] for j in free)]
            )
        scope, present = scope_of(self, "drop1()", None)
        return _table(scope, present, present)

    def add1(self, scope: str | Sequence[str] = ".") -> pd.DataFrame:
        """Return the fit as it is, then with each further term of `scope`, such as "a + b".

        By default every other column of the data is tried. An interaction waits for its margins.
        """
        largest, present = scope_of(self, "add1()", scope)
        if present.all():
            raise ValueError(f"The fit already has every term in {scope!r}; name others to add.")
        return _table(largest, present, ~present)

    @property
    def steps(self) -> pd.DataFrame:
        """The first model of `step`, then each move and the model that it led to."""
        import pandas as pd

        if self._selection is None or not self._selection.steps:
            raise AttributeError("Only the result of step() has steps.")
        columns = [*Step._fields[:-1], self._selection.criterion]
        return pd.DataFrame(self._selection.steps, columns=columns).rename_axis("step")

    def _selection_notes(self) -> list[str]:
        if self._selection is None:
            return []
        advice = " cross_validate() repeats the search in each fold."
        return [
            f"These terms follow {self._selection.description} on the same rows, so the p-values "
            "are too small",
            f"and the intervals too narrow.{advice if self._selection.search else ''}",
        ]

    def _passing_on_selection(self, updated: Self, change: str, data: object) -> Self:
        """Mark an update as chosen too, if it takes over chosen terms on the same data."""
        if self._selection is None or data is not None:
            return updated
        symbols = [token.symbol for token in Tokens(change).all]
        if "." not in symbols[symbols.index("~") if "~" in symbols else 0 :]:
            return updated
        return updated._selected(Selection(self._selection.description, None))
