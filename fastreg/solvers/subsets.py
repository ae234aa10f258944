"""The best columns for each size of model: greedily, or by branch and bound."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import NO_FLOATS
from fastreg.kernels import exhaustive
from fastreg.kernels.search import TIE, Search, Sizes, rebuild, record
from fastreg.passes.blas import one_thread_for
from fastreg.solvers.search import Coordinates, new_search, new_sizes, walk

METHODS = ("exhaustive", "forward", "backward")

# Times are the kernel's own rough nanoseconds, so that no result depends on a clock.
_STEP = 2e7
_BEFORE_FORECAST = 2e8
_FORECAST = 1e8
_MARGIN = 1.01  # on an eigenvalue, for the rounding in an inverse


class Plan(NamedTuple):
    """What to search for. Columns are by position in [1, predictors]."""

    method: str
    forced: Integers  # with the constant, if there is an intercept
    movable: Mask
    largest_rank: int
    max_seconds: float  # for one exhaustive search


def best_subsets(
    coordinates: Coordinates, plan: Plan, advance: Callable[[float], None] = lambda _: None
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


def _forward(coordinates: Coordinates, plan: Plan, sizes: Sizes) -> Search:
    search = new_search(coordinates, plan.forced)
    walk(search, plan.movable, max(len(sizes.rss) - 1, search.rank[0]), sizes)
    return search


def _backward(coordinates: Coordinates, plan: Plan, sizes: Sizes) -> int:
    """Return how many columns left, which is all the movable ones that are not aliased."""
    search = new_search(coordinates, np.append(plan.forced, np.flatnonzero(plan.movable)))
    first_rank = int(search.rank[0])
    walk(search, plan.movable, 0, sizes)
    return first_rank - int(search.rank[0])


def _branch_and_bound(
    coordinates: Coordinates, plan: Plan, sizes: Sizes, advance: Callable[[float], None]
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
) -> exhaustive.Tree:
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
    return exhaustive.Tree(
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
    tree: exhaustive.Tree,
    search: Search,
    sizes: Sizes,
    max_seconds: float,
    advance: Callable[[float], None],
) -> None:
    n_free, root_bound = len(tree.order), float(tree.bound[0])
    spent, expected, done = 0.0, math.inf, 0.0
    while tree.level[0] >= 0:
        if spent >= _BEFORE_FORECAST and expected == math.inf:
            probe = exhaustive.Tree(*(np.copy(part) if np.ndim(part) else part for part in tree))  # type: ignore[arg-type]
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
