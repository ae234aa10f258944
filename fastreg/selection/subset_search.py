"""The best columns for each size of model: greedily, or by branch and bound."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from fastreg.core.refitting import check_refit_count, inner_folds
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import NO_FLOATS
from fastreg.inference.scope import Scope
from fastreg.inference.stepping import coordinates_of, least_squares_within
from fastreg.kernels.ols import exhaustive
from fastreg.kernels.ols.qr_update import TIE, Search, Sizes, rebuild, record
from fastreg.linalg.updating import Coordinates, GroupSearch, new_search, new_sizes, walk
from fastreg.linear.result import LinearFit
from fastreg.passes.blas import one_thread_for
from fastreg.passes.fold_errors import Errors, held_out_errors, rounds
from fastreg.passes.fold_moments import fold_moments
from fastreg.passes.threads import run_in_order
from fastreg.progress import Progress
from fastreg.selection.held_out import fold_scopes

Method = Literal["exhaustive", "forward", "backward"]
SubsetRule = Literal["cv", "1se", "bic", "cp", "adj_r2"]
METHODS = get_args(Method)

# Times are the kernel's own rough nanoseconds, so that no result depends on a clock.
_STEP = 2e7
_BEFORE_FORECAST = 2e8
_FORECAST = 1e8
_MARGIN = 1.01  # on an eigenvalue, for the rounding in an inverse


class SubsetOptions(NamedTuple):
    """What to search for. Columns are by position in [1, predictors]."""

    method: str
    forced: Integers  # with the constant, if there is an intercept
    movable: Mask
    largest_rank: int
    max_seconds: float  # for one exhaustive search


def best_subsets(
    coordinates: Coordinates, plan: SubsetOptions, advance: Callable[[float], None] = lambda _: None
) -> Sizes:
    """Return a model for each rank that can be reached; the others have infinite `rss`.

    `advance` is told of each share of the work as it is done.
    """
    sizes = new_sizes(coordinates, min(plan.largest_rank, int(coordinates.kept.sum())))
    if plan.method == "exhaustive":
        _branch_and_bound(coordinates, plan, sizes, advance)
    else:
        (_forward if plan.method == "forward" else _backward)(coordinates, plan, sizes)
        advance(1.0)
    return sizes


def _forward(coordinates: Coordinates, plan: SubsetOptions, sizes: Sizes) -> Search:
    search = new_search(coordinates, plan.forced)
    walk(search, plan.movable, max(len(sizes.rss) - 1, search.rank[0]), sizes)
    return search


def _backward(coordinates: Coordinates, plan: SubsetOptions, sizes: Sizes) -> int:
    """Return how many columns left, which is all the movable ones that are not aliased."""
    search = new_search(coordinates, np.append(plan.forced, np.flatnonzero(plan.movable)))
    first_rank = int(search.rank[0])
    walk(search, plan.movable, 0, sizes)
    return first_rank - int(search.rank[0])


def _branch_and_bound(
    coordinates: Coordinates, plan: SubsetOptions, sizes: Sizes, advance: Callable[[float], None]
) -> None:
    # The greedy models are the first records, and the best of their columns are branched on first.
    search, backward = (
        _forward(coordinates, plan, sizes),
        new_sizes(coordinates, len(sizes.rss) - 1),
    )
    entered = search.active[: search.rank[0]]
    free = np.append(
        entered[plan.movable[entered]], np.flatnonzero(plan.movable & (search.place[:-1] < 0))
    )
    n_independent = _backward(coordinates, plan, backward)
    is_better = backward.rss < sizes.rss * (1 - TIE)
    sizes.rss[is_better], sizes.members[is_better] = (
        backward.rss[is_better],
        backward.members[is_better],
    )
    rebuild(search, plan.forced)
    if len(search.noise):  # a constant column would only spoil the bounds
        remainders = search.columns[free, search.rank[0] :]
        free = free[np.sqrt((remainders**2).sum(axis=1)) > search.noise[free]]
    if min(len(sizes.rss) - 1 - search.rank[0], len(free)) > 1:  # else forward has tried them all
        tree = _new_tree(search, free, len(sizes.rss), is_singular=len(free) > n_independent)
        _explore(tree, search, sizes, plan.max_seconds, advance)
    else:
        advance(1.0)
    for rank in np.flatnonzero(np.isfinite(sizes.rss)):
        rebuild(search, np.sort(sizes.members[rank, :rank]))
        record(search, sizes)


def _new_tree(
    search: Search, free: Integers, n_ranks: int, *, is_singular: bool
) -> exhaustive.BranchStack:
    n_forced, n_free = int(search.rank[0]), len(free)
    n_levels = n_ranks - n_forced
    if 16 * (n_levels + 1) * n_free**2 > memory_size() / 2:
        raise _too_long(n_free, "would not fit in memory")
    with one_thread_for(search.columns):
        root: Floats = np.linalg.qr(search.columns[np.append(free, -1), n_forced:].T, mode="r")  # type: ignore[assignment]
    triangles, names = (
        np.zeros((n_levels + 1, n_free, n_free + 1)),
        np.zeros((n_levels + 1, n_free), np.int64),
    )
    triangles[0, : len(root)], names[0] = root[:n_free], free
    source, first = np.zeros((2, n_levels), np.int64)
    bound = np.full(n_levels, (root[n_free:, -1] ** 2).sum())
    chosen, level = search.active.copy(), np.zeros(1, np.int64)
    work, order = np.zeros((n_free + 4, n_free + 1)), np.zeros(n_free, np.int64)
    prices = NO_FLOATS if is_singular else _prices(triangles[0, :, :-1], free)
    return exhaustive.BranchStack(
        triangles, names, source, first, bound, chosen, n_forced, level, work, order, prices
    )


def _prices(triangle: Floats, free: Integers) -> Floats:
    """Return, by position, the reciprocal roots of a diagonal that exceeds the covariance.

    Dropping coefficients b with covariance V raises the residual sum of squares by b'V⁻¹b, and V
    only shrinks as other columns go. So that diagonal bounds the rise everywhere in the tree.
    """
    lengths = np.sqrt((triangle**2).sum(axis=0))
    with one_thread_for(triangle):
        duals = np.linalg.inv(triangle / lengths)
        errors = np.sqrt((duals**2).sum(axis=1))
        duals /= errors[:, None]
        largest = np.linalg.eigvalsh(duals @ duals.T)[-1]
    prices = np.zeros(free.max() + 1)
    prices[free] = lengths / errors / np.sqrt(largest * _MARGIN)
    return prices


def _explore(
    tree: exhaustive.BranchStack,
    search: Search,
    sizes: Sizes,
    max_seconds: float,
    advance: Callable[[float], None],
) -> None:
    n_free, root_bound = len(tree.order), float(tree.bound[0])
    spent, expected, done = 0.0, math.inf, 0.0
    while tree.level[0] >= 0:
        if spent >= _BEFORE_FORECAST and expected == math.inf:
            probe = copy.deepcopy(tree)
            probe.bound[0] = root_bound
            expected = exhaustive.forecast(probe, search, sizes, _FORECAST)
            if expected > 1e9 * max_seconds:
                raise _too_long(n_free, f"would take about {_duration(expected / 1e9)}")
        if spent > max(1e9 * max_seconds, _BEFORE_FORECAST):
            raise _too_long(n_free, f"has not finished in about {_duration(max_seconds)}")
        spent += exhaustive.explore(tree, search, sizes, _STEP)
        share = spent / max(expected, 1.05 * spent)
        advance(share - done)
        done = share
    advance(1.0 - done)


def _duration(seconds: float) -> str:
    units = ("years", 3.2e7), ("days", 86400), ("hours", 3600), ("minutes", 60)
    unit, length = next((pair for pair in units if seconds >= 2 * pair[1]), ("seconds", 1))
    return f"{float(f'{seconds / length:.2g}'):,g} {unit}"


def _too_long(n_free: int, cause: str) -> ValueError:
    return ValueError(
        f"An exhaustive search of these {n_free:,} columns {cause}. Use method='forward' or "
        "'backward', a smaller max_size, force_in= or force_out=, or lasso(); or raise max_seconds."
    )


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


def search_sizes(scope: Scope, plan: SubsetOptions, folds: Folds | None) -> BySize:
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
    scope: Scope, coordinates: Coordinates, plan: SubsetOptions, ranks: Integers, rss: Floats
) -> dict[str, Floats]:
    n, intercept = scope.moments.nobs, scope.design.intercept
    response = coordinates.vectors[-1, int(intercept) :]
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
    scope: Scope,
    plan: SubsetOptions,
    folds: Folds,
    ranks: Integers,
    advance: Callable[[float], None],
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


@dataclass(frozen=True, eq=False)
class SubsetSearch:
    """A search's settings, by which it can be repeated on other rows."""

    design: Design
    plan: SubsetOptions
    rule: str | int
    folds: Folds | None

    def __reduce__(self) -> tuple[Any, ...]:
        folds = self.folds and self.folds.without_rows()
        return SubsetSearch, (self.design, self.plan, self.rule, folds)

    def needs_only_summary(self, scope: Scope) -> bool:
        return True

    def repeat(self, scope: Scope) -> LinearFit:
        folds = inner_folds(self.folds, scope.training) if self.rule in ("cv", "1se") else None
        found = search_sizes(scope, self.plan, folds)
        size = (
            found.best(self.rule) if isinstance(self.rule, str) else min(self.rule, found.sizes[-1])
        )
        return fit_of_size(scope, found, size)


def fit_of_size(scope: Scope, found: BySize, size: int) -> LinearFit:
    positions = np.flatnonzero(found.which[found.sizes.index(size)]) + 1
    return least_squares_within(scope, scope.with_columns(positions))
