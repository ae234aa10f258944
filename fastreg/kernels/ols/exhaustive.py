"""The best subset of every size, by branch and bound on triangular factors.

The bound is that of Furnival and Wilson (1974), on the tree of Gatu and Kontoghiorghes (2006).

A node has some chosen columns, and a triangle of those that are still free. It tries each free
column as the last to join. Then its first free column is taken, which gives a node one level down,
and afterwards is left out, by Givens rotations. No subset under a node fits better than all of its
columns together, and leaving some out costs at least the sum of their squared, priced coefficients.
These two bounds end most branches.
"""

import math
from typing import NamedTuple

from fastreg.kernels.jit import IntMatrix, IntVector, Matrix, Vector, inner, kernel, reduction
from fastreg.kernels.ols.qr_update import TIE, Search, Sizes, dot, rebuild, residual_sum_sq
from fastreg.kernels.rows.fold_gram import Matrices, fold_of

_CANCELLATION = 1e-12  # of a sum of squares, that a subtraction from it may have lost
_CHANCES = 2**20
_HOPELESS = 1e20  # nodes that one of a random descent stands for
_MOST_SORTED = 128  # columns; more would hold up a forecast, and Ctrl-C
_SORT_FROM = 11  # sizes still open under a node, from which sorting its columns pays


class BranchStack(NamedTuple):
    """A search that can pause. Level k has chosen k columns after the forced ones."""

    triangles: Matrices  # the response is the last column; 0 is the root, and level k owns k + 1
    names: IntMatrix  # the position of each column of each triangle
    source: IntVector  # by level: the triangle that it reads
    first: IntVector  # by level: its first free column
    bound: Vector  # by level: the residual sum of squares with every free column
    chosen: IntVector  # the forced columns, then one for each level
    n_forced: int
    level: IntVector  # one number; negative when the search is over
    work: Matrix  # like a triangle, with four more rows
    order: IntVector
    prices: Vector  # by position; empty if the root is singular


@reduction
def _absorb(source: Matrix, carry: Vector, first: int, out: Matrix) -> None:
    """Givens-rotate `carry` into a triangle, from row `first` on. `out` may be `source`."""
    for row in range(first, len(source)):
        old, new, rest = source[row, row:], out[row, row:], carry[row:]
        length = math.sqrt(old[0] * old[0] + rest[0] * rest[0])
        cosine, sine = (old[0] / length, rest[0] / length) if length > 0.0 else (1.0, 0.0)
        for i in range(len(old)):
            value, carried = old[i], rest[i]
            new[i], rest[i] = cosine * value + sine * carried, cosine * carried - sine * value


@inner
def _leave_out_first(tree: BranchStack, level: int) -> None:
    source, first, n_free = tree.source[level], tree.first[level], tree.names.shape[1]
    triangle, carry = tree.triangles[source], tree.work[n_free]
    for column in range(first + 1, n_free + 1):
        carry[column] = triangle[first, column]
    for column in range(first + 1, n_free):
        tree.names[level + 1, column] = tree.names[source, column]
    _absorb(triangle, carry, first + 1, tree.triangles[level + 1])
    tree.bound[level] += carry[n_free] ** 2
    tree.source[level], tree.first[level] = level + 1, first + 1


@inner
def _sort(tree: BranchStack, level: int) -> None:
    """Put first the free columns that would be missed most, which makes the bounds tight."""
    source, first, n_free = tree.source[level], tree.first[level], tree.names.shape[1]
    triangle, out, work, order = (
        tree.triangles[source],
        tree.triangles[level + 1],
        tree.work,
        tree.order,
    )
    costs = work[n_free]
    for column in range(first, n_free):
        dual, length_sq = work[column], 0.0  # a row of the inverse, then minus the coefficient
        for i in range(column, n_free + 1):
            dual[i] = 1.0 if i == column else 0.0
        for row in range(column, n_free):
            multiple = dual[row] / triangle[row, row]
            length_sq += multiple * multiple
            entries, rest = triangle[row, row + 1 :], dual[row + 1 :]
            for i in range(len(entries)):
                rest[i] -= multiple * entries[i]
        cost, place = dual[n_free] ** 2 / length_sq, column
        while place > first and costs[place - 1] < cost:
            costs[place], order[place] = costs[place - 1], order[place - 1]
            place -= 1
        costs[place], order[place] = cost, column
    for row in range(first, n_free):
        for column in range(first, n_free):
            work[row, column] = triangle[row, order[column]] if order[column] >= row else 0.0
        work[row, n_free] = triangle[row, n_free]
    for row in range(first, n_free):
        order[row] = tree.names[source, order[row]]
        for column in range(row, n_free + 1):
            out[row, column] = 0.0
    for row in range(first, n_free):
        tree.names[level + 1, row] = order[row]
        _absorb(out, work[row], first, out)
        tree.bound[level] += work[row, n_free] ** 2
    tree.source[level] = level + 1


@inner
def _offer(tree: BranchStack, search: Search, rank: int, rss: float, sizes: Sizes) -> None:
    """Keep the first `rank` chosen columns if they are the best so far, and independent."""
    if len(search.noise) and rss < sizes.rss[rank] * (1 - TIE):
        rebuild(search, tree.chosen[:rank])
        rss = residual_sum_sq(search) if search.rank[0] == rank else math.inf
    if rss < sizes.rss[rank] * (1 - TIE):
        sizes.rss[rank] = rss
        for i in range(rank):
            sizes.members[rank, i] = tree.chosen[i]


@inner
def _try_each_last(tree: BranchStack, search: Search, level: int, sizes: Sizes) -> None:
    """Offer each model with one more free column x, whose RSS is less by (x · y)² / (x · x)."""
    source, first, n_free = tree.source[level], tree.first[level], tree.names.shape[1]
    triangle, rank = tree.triangles[source], tree.n_forced + level + 1
    overlaps, lengths_sq, response = (
        tree.work[n_free + 1],
        tree.work[n_free + 2],
        tree.work[n_free + 3],
    )
    for row in range(first, n_free):
        overlaps[row], lengths_sq[row], response[row] = 0.0, 0.0, triangle[row, n_free]
    for row in range(first, n_free):
        entries, effect = triangle[row, row:n_free], response[row]
        with_response, with_itself = overlaps[row:], lengths_sq[row:]
        for i in range(len(entries)):
            with_response[i] += entries[i] * effect
            with_itself[i] += entries[i] * entries[i]
    unexplained = dot(response[first:n_free], response[first:])
    needed = tree.bound[level] + unexplained * (1 - _CANCELLATION)
    for column in range(first, n_free):
        slope = overlaps[column] / lengths_sq[column]
        if slope * overlaps[column] > needed - sizes.rss[rank]:
            rss = tree.bound[level]
            for row in range(first, n_free):
                fitted = slope * triangle[row, column] if row <= column else 0.0
                rss += (response[row] - fitted) ** 2
            tree.chosen[rank - 1] = tree.names[source, column]
            _offer(tree, search, rank, rss, sizes)


@inner
def _least_costs(tree: BranchStack, level: int) -> None:
    """Write, in falling order, the least that leaving out each free column could cost."""
    source, first, n_free = tree.source[level], tree.first[level], tree.names.shape[1]
    triangle, coef, costs = tree.triangles[source], tree.work[n_free + 1], tree.work[n_free + 2]
    for row in range(n_free - 1, first - 1, -1):
        later = dot(triangle[row, row + 1 : n_free], coef[row + 1 :])
        coef[row] = (triangle[row, n_free] - later) * (1.0 / triangle[row, row])
        cost, place = (coef[row] * tree.prices[tree.names[source, row]]) ** 2, row
        while place + 1 < n_free and costs[place + 1] > cost:
            costs[place] = costs[place + 1]
            place += 1
        costs[place] = cost


@inner
def _open_sizes(tree: BranchStack, level: int, sizes: Sizes) -> int:
    """Return the most columns that could join this node and still set a record."""
    rank, first, n_free = tree.n_forced + level, tree.first[level], tree.names.shape[1]
    count, bound = min(n_free - first, len(sizes.rss) - 1 - rank), tree.bound[level]
    while count > 0 and sizes.rss[rank + count] * (1 - TIE) <= bound:
        count -= 1
    if count < 2 or not len(tree.prices):
        return count
    _least_costs(tree, level)
    costs = tree.work[n_free + 2, first:n_free]
    for left_out in range(count, len(costs)):
        bound += costs[left_out]
    while count > 0 and sizes.rss[rank + count] * (1 - TIE) <= bound:
        count -= 1
        bound += costs[count]
    return count


@inner
def _node_time(tree: BranchStack, level: int) -> float:
    """Rough nanoseconds for a visit."""
    n_free = tree.names.shape[1] - tree.first[level]
    return 30 + n_free * (25 + n_free / 4)


@inner
def _arrange(tree: BranchStack, level: int, n_open: int) -> float:
    """Sort the node's columns if that pays, and return the time taken."""
    n_free = tree.names.shape[1] - tree.first[level]
    if n_open < _SORT_FROM or n_free > _MOST_SORTED or not len(tree.prices):
        return 0.0
    _sort(tree, level)
    return _node_time(tree, level) * n_free


@inner
def _take_first(tree: BranchStack, search: Search, level: int, sizes: Sizes) -> bool:
    """Make the node one level down, unless the first free column adds nothing."""
    source, first = tree.source[level], tree.first[level]
    column = tree.names[source, first]
    noise = search.noise[column] if len(search.noise) else 0.0
    if abs(tree.triangles[source, first, first]) <= noise:
        return False
    tree.chosen[tree.n_forced + level] = column
    tree.source[level + 1], tree.first[level + 1] = source, first + 1
    tree.bound[level + 1] = tree.bound[level]
    _try_each_last(tree, search, level + 1, sizes)
    return True


@kernel
def explore(tree: BranchStack, search: Search, sizes: Sizes, budget: float) -> float:
    """Search depth first for about `budget` more nanoseconds, and return those spent.

    `sizes` keeps the least RSS so far for each rank, and its columns.
    """
    level, spent = tree.level[0], 0.0
    while level >= 0 and spent < budget:
        spent += _node_time(tree, level)
        n_open = _open_sizes(tree, level, sizes)
        if n_open > 1:
            spent += _arrange(tree, level, n_open)
            if _take_first(tree, search, level, sizes):
                level += 1
                continue
        else:
            level -= 1
        if level >= 0:
            _leave_out_first(tree, level)
    tree.level[0] = level
    return spent


@kernel
def forecast(tree: BranchStack, search: Search, sizes: Sizes, budget: float) -> float:
    """Estimate the nanoseconds of the whole search from random descents (Knuth 1975)."""
    root_bound, total, spent, n_descents, n_draws = tree.bound[0], 0.0, 0.0, 0, 0
    while spent < budget:
        level, weight, n_descents = 0, 1.0, n_descents + 1
        tree.source[0], tree.first[0], tree.bound[0] = 0, 0, root_bound
        while True:
            n_open = _open_sizes(tree, level, sizes)
            time = _node_time(tree, level) + _arrange(tree, level, n_open)
            total, spent, n_draws = total + weight * time, spent + time, n_draws + 1
            if n_open <= 1 or weight > _HOPELESS:
                break
            chance = min((n_open - 1) / (tree.names.shape[1] - tree.first[level]), 0.5)
            if fold_of(n_draws * _CHANCES, _CHANCES, 0) >= chance * _CHANCES:
                _leave_out_first(tree, level)
                weight /= 1 - chance
            elif _take_first(tree, search, level, sizes):
                level, weight = level + 1, weight / chance
            else:
                break
    return total / n_descents
