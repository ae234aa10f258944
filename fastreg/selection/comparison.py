"""Comparing fits of any kind on the same rows, folds and scale."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastreg.annotations import FoldsLike, Metrics, TableLike, VectorLike
from fastreg.arguments import explains_keywords
from fastreg.core.document import Document
from fastreg.core.fit import Fit, Printed
from fastreg.core.records import table
from fastreg.core.refitting import folds_for
from fastreg.data.folds import Folds
from fastreg.data.frames import Frame, is_frame
from fastreg.data.parts import Floats, Mask
from fastreg.metrics import check_threshold
from fastreg.progress import Progress
from fastreg.selection.estimators import (
    Estimator,
    aligned,
    is_algorithm,
    is_classifier,
    lender_among,
    lent_columns,
)
from fastreg.selection.ground import Ground, Inverse, common_ground, response_ground
from fastreg.selection.held_out import Doubts, HeldOut, held_out, predict_all, repeat, scope_around
from fastreg.selection.report import comparison_figure, number_table
from fastreg.selection.scores import LOSSES, Scores, score
from fastreg.selection.splitting import count_rows
from fastreg.selection.standings import Metric, ranks, read_metrics, with_metrics
from fastreg.selection.timing import timed
from fastreg.selection.validation import check_fit, describe, groups_for

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@explains_keywords
def compare(
    fits: Mapping[Any, Fit[Any] | object],
    cv: FoldsLike = 10,
    *,
    X: TableLike | None = None,
    y: TableLike | None = None,
    seed: int = 0,
    repeats: int = 1,
    groups: VectorLike | None = None,
    threshold: float = 0.5,
    metrics: Metrics | None = None,
) -> Comparison:
    """Cross-validate several fits on the same folds of the rows that they all use.

    Fits of differently transformed responses are scored on the scale of the response itself.

    Args:
        fits: By name, fits of any kind, and estimators: objects with `fit` and `predict`, or
            functions of (X, y) whose result has `predict`.
        cv: As for `cross_validate`, like `seed`, `repeats`, `groups` and `threshold`.
        X: The estimators' predictors. By default, the columns of the fit that reads the most
            variables.
        y: The response, if there are only estimators.
        metrics: More scores, as functions of the observed and the predicted values, in a list or
            by name.
    """
    measures = read_metrics(metrics)
    check_threshold(threshold)
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("compare takes a dict of fits by name, such as {'small': a, 'large': b}.")
    ours: dict[Any, Any] = {name: fit for name, fit in fits.items() if not is_algorithm(fit)}
    for name, own in ours.items():
        check_fit(own, f"{name!r} must be an object with fit and predict, or a fit")
        own._rows_for("compare()").rows.require_host("compare()")
    if len(ours) == len(fits) and X is not None:
        raise ValueError("X= is for estimators; a fit already has its data.")
    if (ours and y is not None) or (not ours and (X is None or y is None)):
        raise ValueError(
            "Pass X= and y= if there are only estimators; otherwise y is the fits' own."
        )
    if isinstance(y, str):
        raise TypeError(f"y must be the response's values, as in y=data[{y!r}], and X the rest.")
    frame = _widest_frame(ours.values(), X)
    if ours:
        ground = common_ground(ours)
    else:
        ground = response_ground(aligned(y, "y", frame), all(map(is_classifier, fits.values())))
    scoring, notes, n_rows = ground.scoring, list(ground.notes), len(ground.used)
    if X is not None and count_rows(X) != n_rows:
        raise ValueError(f"X has {count_rows(X):,} rows but the response has {n_rows:,}.")
    ground.check_predictors(X := aligned(X, "X", frame))
    theirs = {name: fit for name, fit in fits.items() if name not in ours}
    predictors = [X] * len(theirs)
    if X is None and theirs:
        trainings = {name: scope_around(fit).whole for name, fit in ours.items()}
        predictors = lent_columns(trainings[lender := lender_among(trainings)], theirs.values())
        notes.append(f"The estimators get the columns that {lender!r} was offered.")
    estimators = {
        name: Estimator.of(algorithm, own, ground)
        for (name, algorithm), own in zip(theirs.items(), predictors, strict=True)
    }
    for name, estimator in estimators.items():
        if estimator.ignores_weights:
            notes.append(f"{name!r} takes no weights, so it is fitted without them.")
    groups = groups_for(cv, groups, ours.values())
    folds = folds_for(cv, n_rows, frame, lambda: scoring.observed, seed, repeats, groups)
    lines = []
    with Progress("Fits", len(fits)) as progress:
        for name in fits:
            if name in ours:
                run = _run_fit(ours[name], folds, ground.used, ground.inverses[name])
            else:
                run = _run_estimator(estimators[name], folds, ground)
            lines.append(_measure(run, ground, threshold, measures))
            progress.advance()
    shared = [name for name in lines[0] if all(name in line for line in lines)]
    columns = {name: np.array([line[name] for line in lines]) for name in shared}
    title = f"Comparison, {describe(folds)}: errors in {ground.response}"
    return Comparison((title, *notes), tuple(fits), ground.response, columns, ground.rounding)


def _widest_frame(fits: Iterable[Any], X: Any) -> Frame | None:
    """Return the table in which to look up columns' names and rows' labels."""
    frames = [fit._rows_for("compare()").data.source.frame for fit in fits]
    frames = [frame for frame in frames if frame is not None]
    if frames:
        return max(frames, key=lambda frame: len(frame.names))
    return Frame(X) if is_frame(X) else None


class _Run(NamedTuple):
    fit: Callable[[], Any]
    fitted: Callable[[Any], Floats]  # from the result of `fit`
    held_out: Callable[[], Iterator[HeldOut]]


def _run_fit(fit: Any, folds: Folds, used: Mask, inverse: Inverse) -> _Run:
    scope = scope_around(fit, used)

    def again() -> Any:
        with Doubts(fit).gathering():  # the folds say the same
            return repeat(scope)

    def predictions() -> Iterator[HeldOut]:
        for part in held_out(fit, folds, used):
            yield part._replace(predicted=inverse(part.predicted))

    return _Run(again, lambda refitted: inverse(predict_all(scope, refitted)), predictions)


def _run_estimator(estimator: Estimator, folds: Folds, ground: Ground) -> _Run:
    def fitted(model: Any) -> Floats:
        values = np.full(len(ground.used), np.nan)
        values[ground.used] = estimator.predicting(model, ground.used)()
        return values

    def predict(train: Mask, test: Mask) -> Floats:
        return estimator.predicting(estimator.fitting(train)(), test)()

    return _Run(
        lambda: estimator.fitting(ground.used)(), fitted, lambda: ground.held_out(folds, predict)
    )


def _measure(
    run: _Run, ground: Ground, threshold: float, metrics: Mapping[str, Metric]
) -> dict[str, float]:
    scoring = ground.scoring
    validation = timed(lambda: lambda: with_metrics(run.held_out(), scoring, threshold, metrics))
    fitting = timed(lambda: run.fit)  # last, so that even a slow fit is timed warm
    scores, fitted = validation.result, run.fitted(fitting.result)
    everything = HeldOut(0, 1, ground.used.astype(np.int64) - 1, fitted)
    training = score([everything], scoring, threshold).pooled
    pooled = {
        name: value for name, value in scores.pooled.items() if name != "cor2" or name in metrics
    }
    times_tested = max(
        scores.weights.sum() / scoring.vectors(len(ground.used))[1][ground.used].sum(), 1.0
    )
    line: dict[str, float] = {}
    for loss in filter(pooled.__contains__, LOSSES):
        power = 2 if loss == "rmse" else 1  # the folds' squared errors are what is averaged
        with np.errstate(all="ignore"):
            error = _standard_error(scores, scores.by_fold[loss] ** power, times_tested)
            error /= power * np.float64(pooled[loss]) ** (power - 1)
        line |= {f"train_{loss}": training[loss], loss: pooled[loss], f"{loss}_se": error}
    return line | pooled | {"fit_seconds": fitting.seconds, "cv_seconds": validation.seconds}


def _standard_error(scores: Scores, losses: Floats, times_tested: float) -> float:
    """Of the folds' mean loss. Holding a row out again does not make it another row."""
    n_folds = len(losses) / times_tested
    if n_folds <= 1:
        return np.nan
    with np.errstate(all="ignore"):
        gaps = losses - np.average(losses, weights=scores.weights)
        return float(np.sqrt(np.average(gaps**2, weights=scores.weights) / (n_folds - 1)))


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Printed):
    """The result of `compare`."""

    _heading: Sequence[str]
    _names: Sequence[Any]
    _response: str
    _columns: Mapping[str, Floats]
    _rounding: float = 0.0

    @property
    def table(self) -> pd.DataFrame:
        """A row for each fit. Scores without `train_` pool all the held-out predictions."""
        return table(dict(self._columns), self._names)

    @property
    def leaders(self) -> tuple[Any, ...]:
        """The names of the fits of least held-out loss: the model's own, or the squared error.

        Losses that differ only by rounding are tied.
        """
        places = ranks(self._columns[self._loss], self._rounding)
        return tuple(self._names[i] for i in np.flatnonzero(places == places.min()).tolist())

    @property
    def best(self) -> Any:
        """The one name in `leaders`, or None if they are several."""
        return self.leaders[0] if len(self.leaders) == 1 else None

    @property
    def _loss(self) -> str:
        return next(loss for loss in LOSSES if loss in self._columns)

    def summary(self) -> Document:
        """Return the scores as a printable table."""
        shown = {name: values for name, values in self._columns.items() if name != "sensitivity"}
        if "auc" in shown:  # there is no room for all
            shown = {
                name: values
                for name, values in shown.items()
                if not name.endswith(("rmse", "rmse_se", "mae", "r2"))
            }
        best = f"Least held-out {self._loss}: {', '.join(map(str, self.leaders))}"
        best += " (tied)" * (len(self.leaders) > 1)
        return Document([self._heading, number_table("", self._names, shown, 4), [best]])

    def plot(self) -> Figure:
        """Draw each fit's training and held-out error, with one standard error, and its time."""
        loss = self._loss
        label = f"{LOSSES[loss]} of {self._response}"
        values = (
            self._columns[name] for name in (f"train_{loss}", loss, f"{loss}_se", "fit_seconds")
        )
        return comparison_figure(self._names, label, *values)

    def _brief(self) -> Document:
        return self.summary()
