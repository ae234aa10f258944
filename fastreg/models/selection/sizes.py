"""Running a subset search on all rows and in each fold, and judging each size of model."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fastreg.data.folds import Folds
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.models.selection.candidates import coordinates_of
from fastreg.models.selection.held_out import check_refit_count, fold_scopes
from fastreg.models.selection.scope import Scope
from fastreg.passes.folds import fold_moments
from fastreg.passes.held_out import Errors, held_out_errors, rounds
from fastreg.passes.threads import run_in_order
from fastreg.progress import Progress
from fastreg.solvers.search import Coordinates, GroupSearch
from fastreg.solvers.subsets import Plan, best_subsets


@dataclass(frozen=True, eq=False)
class BySize:
    sizes: list[int]
    which: Mask
    criteria: dict[str, Floats]
    held_out: dict[str, Floats]  # empty without folds
    n_folds: float  # that are independent of each other
    rounding: float  # a held-out error that cannot be told from zero

    @property
    def rmse_error(self) -> Floats:
        return self.held_out["rmse_sd"] / math.sqrt(self.n_folds)

    def _losses(self, rule: str) -> Floats:
        if rule in ("cv", "1se"):
            unknown = np.full(len(self.sizes), np.nan)
            return np.maximum(self.held_out.get("rmse", unknown), self.rounding)
        return -self.criteria[rule] if rule == "adj_r2" else self.criteria[rule]

    def answers(self, rule: str) -> bool:
        has_error = rule != "1se" or self.n_folds > 1
        return has_error and not np.isnan(self._losses(rule)).all()

    def best(self, rule: str) -> int:
        """Return the smallest of the sizes that a rule likes best."""
        if not self.answers(rule):
            cause = "more rows than columns, and a response that varies"
            if rule in ("cv", "1se"):
                cause = "several folds: pass cv=10 to subsets()"
            raise ValueError(f"Selecting by {rule!r} needs {cause}.")
        losses = self._losses(rule)
        best = np.nanargmin(losses)
        slack = self.rmse_error[best] if rule == "1se" else 0.0
        return self.sizes[np.argmax(losses <= losses[best] + slack)]


def search_sizes(scope: Scope, plan: Plan, folds: Folds | None) -> BySize:
    intercept, n_searches = scope.design.intercept, 1 + len(folds or ())
    plan = plan._replace(max_seconds=plan.max_seconds / n_searches)
    if folds is not None:
        check_refit_count(folds)
    with Progress("Subsets", n_searches) as progress:
        coordinates = coordinates_of(scope)
        found = best_subsets(coordinates, plan, progress.advance)
        ranks = np.flatnonzero(np.isfinite(found.rss[1 + intercept :])) + 1 + intercept
        if not len(ranks):
            raise ValueError("Every predictor is constant or empty, so there is nothing to choose.")
        held_out, n_folds = {}, 0.0
        if folds is not None:
            errors = _held_out(scope, plan, folds, ranks, progress.advance)
            held_out = _fold_means(errors, folds.is_loo)
            n_folds = len(errors.weight) / max(
                errors.weight[:, 0].sum() / scope.moments.total_weight, 1
            )
    which = np.zeros((len(ranks), len(plan.movable)), bool)
    for line, rank in zip(which, ranks, strict=True):
        line[found.members[rank, :rank]] = True
    criteria = _criteria(scope, coordinates, plan, ranks, found.rss[ranks])
    rounding = math.sqrt(coordinates.rounding / scope.moments.total_weight)
    return BySize((ranks - intercept).tolist(), which[:, 1:], criteria, held_out, n_folds, rounding)


def _criteria(
    scope: Scope, coordinates: Coordinates, plan: Plan, ranks: Integers, rss: Floats
) -> dict[str, Floats]:
    n, intercept = scope.moments.nobs, scope.design.intercept
    response = coordinates.lines[-1, int(intercept) :]
    total = float((response**2).sum())
    if total <= coordinates.rounding:
        total = math.nan
    allowed = plan.movable.copy()
    allowed[plan.forced] = True
    full = GroupSearch(coordinates, intercept, np.ones(len(allowed) - 1, np.int64), allowed[1:])
    variance = max(full.rss, coordinates.rounding) / (n - full.rank) if n > full.rank else math.nan
    df_resid = np.where(n > ranks, n - ranks, np.nan)
    # Among perfect fits rounding must not pass for a difference, and one with no freedom is no fit.
    floored = np.maximum(rss, coordinates.rounding) + 0 * df_resid
    return {
        "rss": rss,
        "r2": 1 - rss / total,
        "adj_r2": 1 - floored / df_resid / (total / (n - intercept)),
        "cp": floored / variance - n + 2 * ranks,
        "bic": n * np.log(floored / total) + ranks * math.log(n),
    }


def _held_out(
    scope: Scope, plan: Plan, folds: Folds, ranks: Integers, advance: Callable[[float], None]
) -> Errors:
    """Search each fold's training rows, and score every size on its other rows."""
    rows, shift = scope.training.rows, scope.moments.shift
    coef = np.zeros((len(folds), len(ranks), len(shift)))

    parts = fold_scopes(scope, fold_moments(rows, folds, shift))
    trainings = [(number, coordinates_of(part)) for number, part in parts]

    def search(steps: Iterator[int]) -> None:
        """The first step says which fold to search. The steps run out at an error or Ctrl-C."""

        def report(share: float) -> None:
            next(steps)
            advance(share)

        with suppress(StopIteration):
            number, coordinates = trainings[next(steps)]
            found = best_subsets(coordinates, plan, report)
            # A fold with fewer independent columns uses its largest model for the sizes beyond.
            reached = np.flatnonzero(np.isfinite(found.rss))
            nearest = reached[np.maximum(np.searchsorted(reached, ranks, "right") - 1, 0)]
            coef[number, :, :-1] = found.coef[nearest]

    tasks = [range(first, sys.maxsize) for first in range(len(trainings))]
    run_in_order(tasks, search, lambda _: None, rows.threads if plan.method == "exhaustive" else 1)
    coef[:, :, 0] += shift[-1]
    errors = Errors.joined(
        [
            held_out_errors(rows, each, shift, coef[each.first : each.first + each.n_folds])
            for each in rounds(folds)
        ]
    )
    if not errors.weight.any():
        raise ValueError("cv holds out no row that is complete and of positive weight.")
    return errors.part(errors.weight[:, 0] > 0)


def _fold_means(errors: Errors, is_loo: bool) -> dict[str, Floats]:
    """Average the folds' scores as caret does, which pools them if each fold is one row."""
    by_fold = {"rmse": errors.rmse, "cor2": errors.cor2, "mae": errors.mae}
    means, spreads = {}, {}
    for name, values in by_fold.items():
        means[name], spreads[f"{name}_sd"] = _mean_and_sd(values)
    if is_loo:
        pooled = errors.pooled()
        means = {"rmse": pooled.rmse, "cor2": pooled.cor2, "mae": pooled.mae}
        with np.errstate(invalid="ignore"):
            spreads["rmse_sd"] = np.nan_to_num(_mean_and_sd(errors.rmse**2)[1] / (2 * pooled.rmse))
    return means | spreads


def _mean_and_sd(values: Floats) -> tuple[Floats, Floats]:
    """Of each column, passing over NaN."""
    count = np.count_nonzero(~np.isnan(values), axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.nansum(values, axis=0) / count
        return mean, np.sqrt(
            np.nansum((values - mean) ** 2, axis=0) / np.where(count > 1, count - 1, np.nan)
        )
