"""Comparing fits of any kind on the same rows, folds and scale."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastreg.annotations import FoldsLike, TableLike, VectorLike
from fastreg.arguments import explains_keywords
from fastreg.core.document import Document
from fastreg.core.fit import Fit, Printed
from fastreg.core.records import table
from fastreg.core.refitting import Scoring, folds_for, within
from fastreg.core.training import Training
from fastreg.data.folds import Folds
from fastreg.data.frames import Frame, is_frame
from fastreg.data.parts import Floats, Mask
from fastreg.exceptions import diverting_warnings
from fastreg.generalised.api import glm
from fastreg.kernels.glm.families import GAUSSIAN
from fastreg.linear.api import lm
from fastreg.metrics import check_threshold
from fastreg.progress import Progress
from fastreg.selection.estimators import (
    Estimator,
    aligned,
    borrowed_columns,
    is_estimator,
    numbered_classes,
)
from fastreg.selection.held_out import Doubts, HeldOut, held_out, predict_all, repeat, scope_around
from fastreg.selection.report import comparison_figure, number_table
from fastreg.selection.scores import Scores, score
from fastreg.selection.splitting import count_rows
from fastreg.selection.validation import check_fit, describe, groups_for

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Inverse = Callable[[Floats], Floats]
_QUICK = 0.2  # seconds
# By priority.
_LOSSES = {
    "log_loss": "Log loss",
    "error_rate": "Error rate",
    "check_loss": "Mean check loss",
    "deviance": "Mean deviance",
    "rmse": "RMSE",
}
_SAME = 1e-6  # relative: a response may have been stored as float32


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
) -> Comparison:
    """Cross-validate several fits on the same folds of the rows that they all use.

    Fits of differently transformed responses are scored on the scale of the response itself.

    Args:
        fits: Fits of any kind, and scikit-learn estimators, by name.
        cv: As for `cross_validate`, like `seed`, `repeats`, `groups` and `threshold`.
        X: The estimators' predictors. By default, the columns of the fit that reads the most
            variables.
        y: The response, if there are only estimators.
    """
    check_threshold(threshold)
    if not isinstance(fits, Mapping) or not fits:
        raise TypeError("compare takes a dict of fits by name, such as {'small': a, 'large': b}.")
    ours: dict[Any, Any] = {name: fit for name, fit in fits.items() if not is_estimator(fit)}
    for name, own in ours.items():
        check_fit(own, f"{name!r} must be a scikit-learn estimator or a fit")
        own._rows_for("compare()").rows.require_host("compare()")
    if len(ours) == len(fits) and X is not None:
        raise ValueError("X= is for scikit-learn estimators; a fit already has its data.")
    if (ours and y is not None) or (not ours and (X is None or y is None)):
        raise ValueError(
            "Pass X= and y= if there are only estimators; otherwise y is the fits' own."
        )
    frame = _widest_frame(ours.values(), X)
    if ours:
        ground = _common_ground(ours)
    else:
        ground = _estimators_ground(fits.values(), aligned(y, "y", frame))
    whole, scoring, notes = ground.whole, ground.scoring, list(ground.notes)
    n_rows = whole.rows.n_rows
    if X is not None and count_rows(X) != n_rows:
        raise ValueError(f"X has {count_rows(X):,} rows but the response has {n_rows:,}.")
    X = aligned(X, "X", frame)
    if X is None and len(ours) < len(fits):
        lender, X = borrowed_columns({name: scope_around(fit).whole for name, fit in ours.items()})
        notes.append(f"The estimators get the columns that {lender!r} was offered.")
    estimators = {n: Estimator(f, X, scoring, whole) for n, f in fits.items() if n not in ours}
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
                run = _run_estimator(estimators[name], folds, ground.used)
            lines.append(_measure(run, ground, threshold))
            progress.advance()
    shared = [name for name in lines[0] if all(name in line for line in lines)]
    columns = {name: np.array([line[name] for line in lines]) for name in shared}
    title = f"Comparison, {describe(folds)}: errors in {ground.response}"
    return Comparison((title, *notes), tuple(fits), ground.response, columns)


class _Ground(NamedTuple):
    """What all the fits are judged on."""

    whole: Training
    used: Mask
    scoring: Scoring
    response: str
    inverses: dict[Any, Inverse]
    notes: list[str]


def _widest_frame(fits: Iterable[Any], X: Any) -> Frame | None:
    """Return the table in which to look up columns' names and rows' labels."""
    frames = [fit._rows_for("compare()").data.source.frame for fit in fits]
    frames = [frame for frame in frames if frame is not None]
    if frames:
        return max(frames, key=lambda frame: len(frame.names))
    return Frame(X) if is_frame(X) else None


def _estimators_ground(estimators: Iterable[Any], y: Any) -> _Ground:
    """Find the ground from a fit that knows only the response."""
    from sklearn.base import is_classifier

    nothing = np.empty((count_rows(y), 0))
    if not all(map(is_classifier, estimators)):
        return _common_ground({"y": lm(nothing, y)})
    if (numbers := numbered_classes(y)) is None:
        return _common_ground({"y": glm(nothing, y, family="binomial")})
    has_two = np.nanmax(numbers) == 1
    null = glm(nothing, numbers, family="binomial") if has_two else lm(nothing, numbers)
    ground, name = _common_ground({"y": null}), getattr(y, "name", None)
    scoring = ground.scoring if has_two else ground.scoring._replace(has_many_classes=True)
    return ground._replace(scoring=scoring, response=name if isinstance(name, str) else "y")


def _agree(vectors: Sequence[Floats], used: Mask) -> bool:
    first, *others = (vector[used] for vector in vectors)
    slack = _SAME * abs(first).mean()
    spread = np.ptp(first) or np.inf  # a large mean must not hide a difference
    return all(
        (abs(other - first) <= np.minimum(_SAME * abs(first) + slack, spread / 1000)).all()
        for other in others
    )


def _common_ground(fits: Mapping[Any, Any]) -> _Ground:
    trainings = {name: fit._rows_for("compare()") for name, fit in fits.items()}
    counts = {name: training.rows.n_rows for name, training in trainings.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(
            f"The fits must be of the same data, but their numbers of rows are {counts}."
        )
    positive = [training.rows.used() for training in trainings.values()]
    used, notes = np.logical_and.reduce(positive), []
    if not used.any():
        raise ValueError("The fits have no row in common, so they cannot be compared.")
    if any((own != used).any() for own in positive):
        notes.append(f"All are fitted and scored on the {used.sum():,} rows that they all use.")
    scorings = [fit._scoring(trainings[name].rows) for name, fit in fits.items()]
    if len({scoring.has_many_classes for scoring in scorings}) > 1:
        raise ValueError("Some fits predict classes and others numbers; compare them separately.")
    observed = [scoring.vectors(len(used))[0] for scoring in scorings]
    first = next(iter(trainings.values()))
    response = first.design.response
    inverses: dict[Any, Inverse] = dict.fromkeys(fits, np.asarray)
    if not _agree(observed, used):
        response, inverses, observed = _untransformed(trainings, observed, used)
        notes.append("Predictions of a transformed response are transformed back.")
    weights = [scoring.vectors(len(used))[1] for scoring in scorings]
    is_weighted = _agree([each / each[used].mean() for each in weights], used)
    if not is_weighted:
        notes.append("The fits have different weights, so the scores are unweighted.")
    # A deviance is shown if those fits that have one agree on it.
    others = [s for s in scorings if s.family and s.family.distribution != GAUSSIAN.distribution]
    kinds = {(s.family.distribution, s.family.parameter) for s in others if s.family}
    judge = others[0] if len(kinds) == 1 else scorings[0]._replace(family=None)
    if len(taus := {each.tau for each in scorings} - {None}) > 1:
        raise ValueError("The fits are of different quantiles, so no one loss can compare them.")
    scoring = judge._replace(
        observed=observed[0], weights=scorings[0].weights if is_weighted else None
    )
    if taus:
        scoring = scoring._replace(family=None, tau=taus.pop())
        notes.append(f"The check loss is that of the quantile {scoring.tau:g}.")
    return _Ground(within(first, used), used, scoring, response, inverses, notes)


def _untransformed(
    trainings: Mapping[Any, Training], observed: list[Floats], used: Mask
) -> tuple[str, dict[Any, Inverse], list[Floats]]:
    from fastreg.selection.back_transform import untransformed

    responses = ", ".join(f"{name!r} has {t.design.response}" for name, t in trainings.items())
    ways = {name: way for name, t in trainings.items() if (way := untransformed(t.design))}
    if len(ways) == len(trainings):
        observed = [inverse(own) for (_, inverse), own in zip(ways.values(), observed, strict=True)]
        if _agree(observed, used):
            return (
                next(iter(ways.values()))[0],
                {name: way[1] for name, way in ways.items()},
                observed,
            )
    raise ValueError(
        f"The fits' responses differ ({responses}) and cannot be brought to one scale, so their "
        "errors cannot be compared. Fit the same rows of one response, and write any transform in "
        "the formula, as in log(y) ~ x."
    )


class _Run(NamedTuple):
    fit_seconds: float
    fitted: Floats
    held_out: Callable[[], Iterator[HeldOut]]


def _run_fit(fit: Any, folds: Folds, used: Mask, inverse: Inverse) -> _Run:
    scope = scope_around(fit, used)
    with Doubts(fit).gathering():  # the folds will say the same
        seconds, refitted = _timed(lambda: repeat(scope))

    def predictions() -> Iterator[HeldOut]:
        for part in held_out(fit, folds, used):
            yield part._replace(predicted=inverse(part.predicted))

    return _Run(seconds, inverse(predict_all(scope, refitted)), predictions)


def _run_estimator(estimator: Estimator, folds: Folds, used: Mask) -> _Run:
    seconds, model = _timed(lambda: estimator.fitted_to(used))
    fitted = np.full(len(used), np.nan)
    fitted[used] = estimator.predict(model, used)
    return _Run(seconds, fitted, lambda: estimator.held_out(folds))


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Quick work is timed twice, since its first call may mostly be loading code."""
    start = perf_counter()
    result = work()
    seconds = perf_counter() - start
    if seconds < _QUICK:
        with diverting_warnings():
            start = perf_counter()
            work()
            seconds = min(seconds, perf_counter() - start)
    return seconds, result


def _measure(run: _Run, ground: _Ground, threshold: float) -> dict[str, float]:
    scoring, everything = (
        ground.scoring,
        HeldOut(0, 1, ground.used.astype(np.int64) - 1, run.fitted),
    )
    training = score([everything], scoring, threshold).pooled
    seconds, scores = _timed(lambda: score(run.held_out(), scoring, threshold))
    pooled = {name: value for name, value in scores.pooled.items() if name != "cor2"}
    times_tested = max(
        scores.weights.sum() / scoring.vectors(len(ground.used))[1][ground.used].sum(), 1.0
    )
    line: dict[str, float] = {}
    for loss in filter(pooled.__contains__, _LOSSES):
        power = 2 if loss == "rmse" else 1  # the folds' squared errors are what is averaged
        with np.errstate(all="ignore"):
            error = _standard_error(scores, scores.by_fold[loss] ** power, times_tested)
            error /= power * np.float64(pooled[loss]) ** (power - 1)
        line |= {f"train_{loss}": training[loss], loss: pooled[loss], f"{loss}_se": error}
    return line | pooled | {"fit_seconds": run.fit_seconds, "cv_seconds": seconds}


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

    @property
    def table(self) -> pd.DataFrame:
        """A row for each fit. Scores without `train_` pool all the held-out predictions."""
        return table(dict(self._columns), self._names)

    @property
    def best(self) -> Any:
        """The name of the fit of least held-out loss: the model's own, or the squared error."""
        losses = self._columns[self._loss]
        return self._names[int(np.where(np.isnan(losses), np.inf, losses).argmin())]

    @property
    def _loss(self) -> str:
        return next(loss for loss in _LOSSES if loss in self._columns)

    def summary(self) -> Document:
        """Return the scores as a printable table."""
        shown = {name: values for name, values in self._columns.items() if name != "sensitivity"}
        if "auc" in shown:  # there is no room for all
            shown = {
                name: values
                for name, values in shown.items()
                if not name.endswith(("rmse", "rmse_se", "mae", "r2"))
            }
        best = f"Least held-out {self._loss}: {self.best}"
        return Document([self._heading, number_table("", self._names, shown, 4), [best]])

    def plot(self) -> Figure:
        """Draw each fit's training and held-out error, with one standard error, and its time."""
        loss = self._loss
        label = f"{_LOSSES[loss]} of {self._response}"
        values = (
            self._columns[name] for name in (f"train_{loss}", loss, f"{loss}_se", "fit_seconds")
        )
        return comparison_figure(self._names, label, *values)

    def _brief(self) -> Document:
        return self.summary()
