"""The models one term away from the present one: by updating least squares, or by refitting."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from fastreg.core.refitting import within
from fastreg.core.training import Training
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.inference.estimates import table
from fastreg.inference.scope import Scope, Terms, scope_of
from fastreg.linalg.updating import Coordinates, GroupSearch
from fastreg.linear.result import LinearFit, from_state_lazily, log_likelihood, solved
from fastreg.passes.checksum import check_unchanged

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
            return self.change + 0 * df, chdtrc(df, self.change)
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
    return isinstance(scope.fit, LinearFit) and scope.keeps_coding(present)


def candidates(scope: Scope, present: Mask) -> Candidates:
    return (_Updated if updates(scope, present) else _Refitted)(scope, present.copy())


def coordinates_of(scope: Scope) -> Coordinates:
    rows, solver = scope.training.rows, scope.fit._state.solver
    return Coordinates.of(rows, scope.moments, scope.design.intercept, solver)


def least_squares_within(scope: Scope, whole: Training) -> LinearFit:
    """Fit some of the scope's columns from its summary. Their rows are read only if need be."""
    training = whole if scope.fold is None else within(whole, scope.fold)
    rows, scope_rows = training.rows, scope.whole.rows
    positions = scope.positions_of(training.design)
    state = solved(training, scope.moments.part(positions), scope.fit._state.solver)
    if rows.checksum is not None and scope.fold is None:
        check_unchanged(scope_rows)

    def get_training() -> Training:
        if rows.checksum is None:  # these columns have yet to be read on their own
            check_unchanged(scope_rows)
            check_unchanged(rows)
        return training

    return from_state_lazily(state, get_training)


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

    def fit(self) -> LinearFit:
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
                self._known[model.tobytes()] = fit.rank, fit.deviance, fit.aic
        rank, deviance, aic = np.array([self._known[model.tobytes()] for model in models]).T
        change = np.maximum((deviance - deviance[0]) * np.sign(rank[0] - rank), 0.0)
        return Trials(rank, deviance, change, aic, self._fit.nobs)

    def move(self, term: int) -> None:
        self.present = self._toggled(term)
        self._fit = self._refit(self._fit, self.present)

    def fit(self) -> Any:
        return self._fit


def drop1(fit: Any) -> pd.DataFrame:
    scope, present = scope_of(fit, "drop1()", None)
    return _table(scope, present, present)


def add1(fit: Any, terms: Terms) -> pd.DataFrame:
    scope, present = scope_of(fit, "add1()", terms)
    if present.all():
        raise ValueError(f"The fit already has every term in {terms!r}; name others to add.")
    return _table(scope, present, ~present)


def _table(scope: Scope, present: Mask, offered: Mask) -> pd.DataFrame:
    terms = np.flatnonzero(offered & scope.movable(present))
    trials = candidates(scope, present).trials(terms)
    statistic, pvalue = trials.tests(scope.fit._estimates_dispersion)
    columns = {
        "df": trials.df.astype(np.int64),
        "deviance": trials.deviance,
        "aic": trials.aic,
        "statistic": statistic,
        "pvalue": pvalue,
    }
    return table(columns, ["<none>", *(scope.design.terms[term] for term in terms)])
