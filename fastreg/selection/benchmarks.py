"""Pitting algorithms against each other on several data sets: scores, times and memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from numbers import Real
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from fastreg.annotations import FoldsLike, Metrics
from fastreg.arguments import check_whole, explains_keywords
from fastreg.core.inputs import Capabilities, require_one_response
from fastreg.core.refitting import check_refit_count, folds_for
from fastreg.core.training import Data, Training
from fastreg.data.events import EventFrame
from fastreg.data.folds import Folds
from fastreg.data.frames import Frame, as_table, is_frame, rows_of
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.storage import BOOLEAN, CATEGORY, TEXT, as_column
from fastreg.exceptions import NO_COMPLETE_ROWS, diverting_warnings
from fastreg.formula.source import FormulaSource
from fastreg.generalised.outcome import event_in
from fastreg.progress import Progress
from fastreg.selection.benchmark_result import Benchmark, Outcome
from fastreg.selection.estimators import (
    Estimator,
    aligned,
    is_algorithm,
    is_classifier,
    lent_columns,
)
from fastreg.selection.ground import Ground, response_ground
from fastreg.selection.held_out import Doubts
from fastreg.selection.scores import score
from fastreg.selection.splitting import count_rows
from fastreg.selection.standings import Metric, read_metrics, with_metrics
from fastreg.selection.timing import Runner, timed
from fastreg.selection.validation import describe

_SUPPORTS = Capabilities("A benchmark", streams=False, devices=False)


@explains_keywords
def benchmark(
    algorithms: Mapping[Any, Any],
    datasets: Mapping[Any, tuple[Any, Any]],
    cv: FoldsLike = 5,
    metrics: Metrics | None = None,
    sizes: Iterable[int] | None = None,
    timeout: float | None = None,
    *,
    seed: int = 0,
) -> Benchmark:
    """Cross-validate every algorithm on every data set, and measure its time and memory.

    An algorithm that fails gets an `error` in the table, and the others go on.

    Args:
        algorithms: By name, objects with `fit` and `predict`, or functions of (X, y) such as `lm`,
            whose result has `predict`.
        datasets: By name, pairs of (X, y) or (formula, data).
        cv: As for `cross_validate`. Every algorithm gets the same folds.
        metrics: More scores, as functions of the observed and the predicted values, in a list or
            by name.
        sizes: Numbers of rows. Each data set is then sampled at each size.
        timeout: The most seconds for one fit and its predictions. With it, the algorithms run in
            another process, so that one can be stopped, or can crash, without harm.
        seed: Fixes the folds and the samples.
    """
    _check_arguments(algorithms, datasets, timeout)
    measures = read_metrics(metrics)
    outcomes: dict[tuple[Any, Any, int | None], Outcome] = {}
    counts = [None] if sizes is None else sorted({check_whole("A size", n, 2) for n in sizes})
    if not counts:
        raise ValueError("sizes is empty; leave it out to use every row.")
    check_whole("seed", seed, 0)
    cv = list(cv) if isinstance(cv, Iterator) else cv
    # Reading all of them first finds a mistake in the last before hours are spent on the others.
    tasks = {
        (name, size): _open(name, pair, size, algorithms.values(), cv, seed)
        for name, pair in datasets.items()
        for size in counts
    }
    total = len(algorithms) * sum(len(task.folds) + 1 for task in tasks.values() if task)
    with closing(Runner(timeout)) as runner, Progress("Fits", total) as progress:
        for (dataset, size), task in tasks.items():
            if task is None:
                lack = Outcome(error=f"The data set has under {size:,} rows.")
                outcomes |= {(dataset, name, size): lack for name in algorithms}
                continue
            for name, X in zip(algorithms, task.predictors(algorithms.values()), strict=True):
                estimator = Estimator.of(algorithms[name], X, task.ground)
                outcomes[dataset, name, size] = _contest(
                    estimator, task, measures, runner, progress
                )
    folds = {describe(task.folds) for task in tasks.values() if task}
    return Benchmark.of(", ".join(["Benchmark", *sorted(folds)]), outcomes)


def _check_arguments(algorithms: Any, datasets: Any, timeout: Any) -> None:
    for name, value, example in (
        ("algorithms", algorithms, "{'ols': fr.lm, 'tree': DecisionTreeRegressor()}"),
        ("datasets", datasets, "{'mine': (X, y), 'cars': ('mpg ~ .', cars)}"),
    ):
        if not isinstance(value, Mapping) or not value:
            raise TypeError(f"{name} must be a dict by name, such as {example}.")
    for name, algorithm in algorithms.items():
        if not is_algorithm(algorithm):
            advice = f"write {algorithm.__name__}()" if isinstance(algorithm, type) else None
            raise TypeError(
                f"{name!r} must be an object with fit and predict, or a function of (X, y) such as "
                f"fr.lm; {advice or 'for fits that are already made, use compare()'}."
            )
    for name, pair in datasets.items():
        if not isinstance(pair, tuple | list) or len(pair) != 2 or isinstance(pair[1], str):
            raise TypeError(f"The data set {name!r} must be a pair: (X, y) or (formula, data).")
        _SUPPORTS.check(*pair)
    if timeout is not None and not (isinstance(timeout, Real) and 0 < float(timeout) < 1e9):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")


class _Task(NamedTuple):
    """One data set at one size."""

    ground: Ground
    folds: Folds
    X: Any  # or the training rows of a formula

    def predictors(self, algorithms: Iterable[Any]) -> list[Any]:
        if isinstance(self.X, Training):
            return lent_columns(self.X, algorithms)
        return [self.X for _ in algorithms]


def _open(
    name: Any, pair: Any, size: int | None, algorithms: Iterable[Any], cv: Any, seed: int
) -> _Task | None:
    """Return None if there are too few rows."""
    try:
        X, y = map(as_table, pair)
        is_formula = isinstance(X, str)
        n_rows = count_rows(y)
        if not is_formula:
            if count_rows(X) != n_rows:
                raise ValueError(f"X has {count_rows(X):,} rows but y has {n_rows:,}.")
            y = aligned(y, "y", Frame(X) if is_frame(X) else None)
        if size is not None:
            if size > n_rows:
                return None
            rows = np.sort(np.random.default_rng(seed).permutation(n_rows)[:size])
            X, y, n_rows = X if is_formula else rows_of(X, rows), rows_of(y, rows), size
        frame = Frame(X) if is_frame(X) else None
        if is_formula:
            X, y, frame = _read_formula(X, y)
        is_classes = all(map(is_classifier, algorithms)) or _is_classes(y)
        ground = response_ground(y, is_classes, "drop" if is_formula else "raise")
        ground.check_predictors(X)
        folds = folds_for(cv, n_rows, frame, lambda: ground.scoring.observed, seed, 1, None)
        check_refit_count(folds)
    except (KeyError, TypeError, ValueError) as error:
        error.add_note(f"This is in the data set {name!r}.")
        raise
    return _Task(ground, folds, X)


def _read_formula(formula: str, table: Any) -> tuple[Training, Floats, Frame]:
    """Return the model's rows, and its response with NaN where a row is incomplete."""
    source = FormulaSource(formula, EventFrame(table))
    require_one_response(_SUPPORTS.name, source)
    event_in(data := Data(source, None, None, "drop", None))
    design, rows = data.bind(data.screen())
    if not rows.used().any():
        raise ValueError(NO_COMPLETE_ROWS)
    y = np.where(rows.used(), take(rows.response, 0, rows.n_rows), np.nan)  # type: ignore[arg-type]
    return Training(data, design, rows), y, source.frame


def _is_classes(y: Any) -> bool:
    if is_frame(y) or np.ndim(y) > 1:
        return False
    if (column := as_column(y, "y")) is not None and column.kind in (BOOLEAN, CATEGORY, TEXT):
        return True
    values = np.asarray(y, float)
    zeros, ones = values == 0, values == 1
    return bool(zeros.any() and ones.any() and (zeros | ones | np.isnan(values)).all())


class _Trial(NamedTuple):
    predicted: Floats
    costs: tuple[float, float, float]  # seconds to fit and to predict, and MB
    warnings: list[Any]


def _first_call(estimator: Estimator, train: Mask, test: Mask) -> float:
    with diverting_warnings():
        fit, start = estimator.fitting(train), perf_counter()
        model, seconds = fit(), perf_counter() - start
        estimator.predicting(model, test)()
    return seconds


def _trial(estimator: Estimator, train: Mask, test: Mask) -> _Trial:
    with diverting_warnings() as caught:
        fit = timed(lambda: estimator.fitting(train), memory=True)
        predict = timed(lambda: estimator.predicting(fit.result, test))
    return _Trial(predict.result, (fit.seconds, predict.seconds, fit.peak_bytes / 1e6), caught)


def _contest(
    estimator: Estimator,
    task: _Task,
    metrics: Mapping[str, Metric],
    runner: Runner,
    progress: Progress,
) -> Outcome:
    """Run one algorithm on the folds of one data set."""
    first: list[float] = []
    costs, doubts, scoring = [], Doubts(None), task.ground.scoring

    def predict(train: Mask, test: Mask) -> Floats:
        if not first:
            first.append(runner.run(_first_call, train, test))
            progress.advance()
        trial = runner.run(_trial, train, test)
        doubts.add(trial.warnings)
        costs.append(trial.costs)
        progress.advance()
        return trial.predicted

    try:
        runner.take(estimator)
        rounds = list(task.ground.held_out(task.folds, predict))
    except Exception as error:
        progress.advance(len(task.folds) + 1 - len(first) - len(costs))
        return Outcome(error=_message(error))
    doubts.warn()
    try:
        scores, problem = with_metrics(rounds, scoring, 0.5, metrics), None
    except Exception as error:  # such as a Poisson deviance of negative predictions
        scores, problem = score(rounds, scoring, 0.5), f"A metric failed. {_message(error)}"
    labels = [task.folds.labels[number] for number in scores.numbers.tolist()]
    return Outcome(scores, labels, np.array(costs), first[0], task.ground.rounding, problem)


def _message(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
