"""Predicting each row by a fit that has not seen it, in the quickest way that is exact."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fastreg.core.fit import Fit
from fastreg.core.refitting import check_refit_count
from fastreg.core.training import Training
from fastreg.data.folds import Folds
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.exceptions import FitWarning, RankWarning, diverting_warnings, listed, warn
from fastreg.inference.covariance import leverages
from fastreg.inference.scope import Scope, Selection
from fastreg.inference.stepping import SteppableFit
from fastreg.linear.result import LinearFit
from fastreg.passes.checksum import check_unchanged
from fastreg.passes.fold_errors import Round, held_out_predictions, rounds
from fastreg.passes.fold_moments import (
    FoldMoments,
    fold_moments,
    in_cells,
    summarise_folds,
)
from fastreg.progress import Progress

_LEAST_FREEDOM = 1e-4  # one less the leverage, below which dividing by it would lose digits


class HeldOut(NamedTuple):
    """The predictions of consecutive folds that share no held-out row."""

    first: int  # the first fold's number
    n_folds: int
    folds: Integers  # by row, counted from `first`; negative where not held out
    predicted: Floats  # for classes, it may have a column for each
    is_by_row: bool = False  # every row is a fold, and there may be millions


def selection_of(fit: Fit[Any]) -> Selection | None:
    return fit._selection if isinstance(fit, SteppableFit) else None


def scope_around(fit: Fit[Any], used: Mask | None = None) -> Scope:
    """Return the largest model that the fit could have become, on its rows that are `used`."""
    training, selection = fit._rows_for("validation"), selection_of(fit)
    if selection is not None and selection.search is None:
        raise ValueError(
            "This fit came from updating or searching the result of a search. That cannot be "
            "repeated in each fold, and leaving it out would flatter it. Make one search, with "
            "step(scope=, start=, keep=)."
        )
    if used is not None and np.count_nonzero(used) == training.rows.n_rows - fit.n_dropped:
        used = None
    if selection is not None or used is not None:
        check_unchanged(training.rows)
    search = selection.search if selection else None
    scope = Scope(fit, training) if search is None else Scope.restored(fit, search.design)
    return scope if used is None else scope.in_fold(used)


def repeat(scope: Scope) -> Any:
    """Make the scope's fit again on its training rows, repeating whatever chose it."""
    fit, selection = scope.fit, selection_of(scope.fit)
    if selection is not None and selection.search is not None:
        return selection.search.repeat(scope)
    if scope.known_moments is not None:
        return fit._from_summary(scope.training, scope.known_moments, lambda: scope.training)
    return fit._refit(scope.training)


def predict_all(scope: Scope, refitted: Any) -> Floats:
    """Predict every row of the scope by a fit to some of them."""
    rows, data = scope.whole.rows, refitted._training.data
    if data is not scope.whole.data:  # it has other columns, or filled their gaps itself
        rows = data.bind(rows.keep)[1]
    return refitted._predict_rows(rows)


def held_out(fit: Fit[Any], folds: Folds, used: Mask | None = None) -> Iterator[HeldOut]:
    """Cross-validate a fit, on only the rows that are `used` if that is given."""
    scope, selection = scope_around(fit, used), selection_of(fit)
    if isinstance(fit, LinearFit) and selection is None and folds.is_loo and fit._has_leverage:
        return _leave_one_out(scope, fit if scope.fold is None else repeat(scope), folds)
    check_refit_count(folds)
    if (coefs := fold_coefs(scope, folds)) is not None:
        return (coefs.predict(scope.training.rows, round_) for round_ in rounds(folds))

    def predict(train: Mask, test: Mask, doubts: Doubts) -> Floats:
        with doubts.gathering():
            refitted = repeat(scope.in_fold(train))
            doubts.inspect(refitted)
        return predict_all(scope, refitted)[test]

    return by_refitting(fit, scope.training, folds, predict)


def by_refitting(
    fit: Any, whole: Training, folds: Folds, predict: Callable[[Mask, Mask, Doubts], Floats]
) -> Iterator[HeldOut]:
    """Ask `predict` for the test rows' predictions, given each fold's training and test rows."""
    rows, doubts, masks, counts = whole.rows, Doubts(fit), folds.masks(), whole.rows.used()
    with Progress("Folds", len(folds)) as progress:
        for round_ in rounds(folds):
            labels, predicted = round_.folds(rows, 0, rows.n_rows), np.full(rows.n_rows, np.nan)
            for number in range(round_.n_folds):
                train, test = next(masks)[0], labels == number
                if test.any():
                    folds.check_training(round_.first + number, int((train & counts).sum()))
                    predicted = filled(predicted, test, predict(train, test, doubts))
                progress.advance()
            yield HeldOut(round_.first, round_.n_folds, labels, predicted)
    doubts.warn()


def filled(predicted: Floats, test: Mask, values: Floats) -> Floats:
    """Put some rows' predictions in place. The first may show that each has several columns."""
    if predicted.ndim < np.ndim(values):
        predicted = np.full((len(test), values.shape[1]), np.nan)
    predicted[test] = values
    return predicted


class Doubts:
    """What the folds' fits had to say, so that each kind of thing is said once."""

    def __init__(self, fit: Fit[Any] | None) -> None:
        self._known = set(() if fit is None else fit._aliased)
        self._aliased: dict[str, None] = {}
        self._first: dict[type[FitWarning], str] = {}
        self._counts: Counter[type[FitWarning]] = Counter()

    @contextmanager
    def gathering(self) -> Iterator[None]:
        with diverting_warnings() as caught:
            yield
        self.add(caught)

    def add(self, caught: Iterable[FitWarning]) -> None:
        for each in caught:
            if not isinstance(each, RankWarning):
                self._first.setdefault(type(each), str(each))
                self._counts[type(each)] += 1

    def inspect(self, refitted: Fit[Any]) -> None:
        self._aliased.update(dict.fromkeys(set(refitted._aliased) - self._known))
        refitted._warn_of_trouble()

    def warn(self) -> None:
        for category, message in self._first.items():
            warn(f"In {self._counts[category]:,} of the folds: {message}", category)
        if self._aliased:
            warn(
                f"In some folds the training rows do not determine {listed(sorted(self._aliased))}"
                ", as when a level occurs in one fold only. Those folds' predictions take such "
                "coefficients as zero.",
                RankWarning,
            )


def fold_scopes(scope: Scope, summaries: FoldMoments) -> Iterator[tuple[int, Scope]]:
    """Give each fold's number, and the scope on its training rows with their summary."""
    partition, cells = None, np.zeros(0, np.int64)
    for summary in summaries:
        if (rows := scope.whole.rows).stream is not None:
            train = in_cells(rows, summary.partition, summary.partition.roles(summary.fold)[0])
            yield summary.number, scope.in_fold(train, summary.train)
            continue
        if summary.partition is not partition:
            partition = summary.partition
            cells = partition.cells(0, summaries.folds.n_rows)
            cells = cells.astype(np.min_scalar_type(partition.n_cells))
        fold = summary.fold
        if fold.train is None and len(fold.test) == 1:
            train = cells != int(fold.test[0])
        else:
            train = summary.partition.roles(fold)[0][cells]
        yield summary.number, scope.in_fold(train, summary.train)


class FoldCoefs(NamedTuple):
    """Each fold's least-squares fit, as coefficients of the shifted columns."""

    shift: Floats
    coef: Floats

    def predict(self, rows: Rows, round_: Round) -> HeldOut:
        own = self.coef[round_.first : round_.first + round_.n_folds]
        labels = round_.on(rows).folds(rows, 0, rows.n_rows)
        predicted = held_out_predictions(rows, round_, self.shift, own)
        return HeldOut(round_.first, round_.n_folds, labels, predicted)


def fold_coefs(scope: Scope, folds: Folds) -> FoldCoefs | None:
    """Fit every fold from its summary, if the fit and whatever chose it need no more."""
    fit, rows = scope.fit, scope.training.rows
    if not isinstance(fit, LinearFit) or fit._summary is None:
        return None
    if (selection := fit._selection) is None:
        summaries = fold_moments(rows, folds, fit._moments.shift)
    elif selection.search is not None and selection.search.needs_only_summary(scope):
        summaries = summarise_folds(rows, folds, fit.intercept)
    else:
        return None
    shift, doubts = summaries.total.shift, Doubts(fit)
    coef = np.zeros((len(folds), len(shift)))
    with Progress("Folds", len(folds)) as progress:
        for number, part in fold_scopes(scope, summaries):
            refitted = repeat(part)
            doubts.inspect(refitted)
            places = (
                slice(None)
                if refitted._design is scope.design
                else scope.positions_of(refitted._design)
            )
            coef[number, places] = -refitted._solution.residual_direction
            progress.advance()
    coef[:, 0], coef[:, -1] = coef[:, 0] + shift[-1], 0.0
    doubts.warn()
    return FoldCoefs(shift, coef)


def _leave_one_out(scope: Scope, fit: LinearFit, folds: Folds) -> Iterator[HeldOut]:
    """Divide each residual by one less its leverage, or refit where that is nearly zero."""
    rows, doubts = scope.training.rows, Doubts(fit)
    folds.check_training(0, fit.nobs - 1)
    leverage = scope.training.weights() * leverages(
        fit._solution, fit._absorbed, fit._rows_for("validation").rows
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        predicted = fit.fitted - fit.residuals * leverage / (1 - leverage)
    lonely = np.flatnonzero(1 - leverage < _LEAST_FREEDOM)
    with Progress("Rows of high leverage", len(lonely)) as progress:
        for row in lonely:
            refitted = repeat(scope.in_fold(np.arange(rows.n_rows) != row))
            doubts.inspect(refitted)
            predicted[row] = predict_all(scope, refitted)[row]
            progress.advance()
    doubts.warn()
    labels = next(rounds(folds)).folds(rows, 0, rows.n_rows)
    yield HeldOut(0, rows.n_rows, labels, predicted, is_by_row=True)
