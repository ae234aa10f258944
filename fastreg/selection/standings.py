"""Users' own metrics, and ranking by any score."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fastreg import metrics as built_in
from fastreg.annotations import Metrics
from fastreg.arguments import check_choice
from fastreg.core.refitting import Scoring
from fastreg.data.parts import Floats
from fastreg.selection.estimators import weights_keyword
from fastreg.selection.held_out import HeldOut
from fastreg.selection.scores import Scores, score

Metric = Callable[..., Any]
_TIED = 1e-8  # relative
_TAKEN = ("fit_seconds", "cv_seconds", "predict_seconds", "first_seconds", "peak_mb", "error")


def read_metrics(metrics: Metrics | None) -> dict[str, Metric]:
    """Name each function. Text names one of `fastreg.metrics`."""
    named: dict[str, Metric] = {}
    given: Any = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ()
    for each in given:
        function = given[each] if isinstance(given, Mapping) else each
        if isinstance(function, str):
            check_choice("A metric's name", function, built_in.__all__)
            function = getattr(built_in, function)
        if not callable(function):
            raise TypeError(f"A metric is a function of (observed, predicted), not {function!r}.")
        name = each if isinstance(given, Mapping) else getattr(function, "__name__", "metric")
        if name in named or name in _TAKEN:
            raise ValueError(f"Two columns would be called {name!r}; pass metrics as a dict.")
        named[name] = function
    return named


def with_metrics(
    parts: Iterable[HeldOut], scoring: Scoring, threshold: float, metrics: Mapping[str, Metric]
) -> Scores:
    """Score held-out predictions, and apply the metrics to each fold and to all together."""
    if not metrics:
        return score(parts, scoring, threshold)
    rounds = list(parts)
    scores = score(rounds, scoring, threshold)
    observed, weights = scoring.vectors(len(rounds[0].folds))
    pieces = []
    for first, _, folds, predicted, _ in rounds:
        rows = np.flatnonzero((folds >= 0) & (weights > 0))
        values = predicted[rows] if predicted.ndim == 1 else predicted[rows].argmax(axis=1)
        pieces.append((rows, first + folds[rows], values))
    rows, folds, predicted = map(np.concatenate, zip(*pieces, strict=True))
    by_fold, pooled = dict(scores.by_fold), dict(scores.pooled)
    for name, metric in metrics.items():
        keyword = scoring.weights is not None and weights_keyword(metric)
        if keyword is None:
            raise TypeError(f"The fits have weights, so {name} must take weights=.")

        def apply(chosen: Any, metric: Metric = metric, keyword: Any = keyword) -> float:
            options = {keyword: weights[rows[chosen]]} if keyword else {}
            return float(metric(observed[rows[chosen]], predicted[chosen].copy(), **options))

        pooled[name] = apply(slice(None))
        if not rounds[0].is_by_row:
            by_fold[name] = np.array([apply(folds == number) for number in scores.numbers])
    return scores._replace(by_fold=by_fold, pooled=pooled)


def ranks(losses: Floats, rounding: float) -> Floats:
    """Rank from 1 for the least, with NaN last. Those that differ only by rounding share a rank."""
    losses = np.where(np.isnan(losses), np.inf, losses)
    tied = np.isclose(losses[:, None], losses, rtol=_TIED, atol=rounding)
    return ((losses < losses[:, None]) & ~tied).sum(axis=1) + (tied.sum(axis=1) + 1) / 2
