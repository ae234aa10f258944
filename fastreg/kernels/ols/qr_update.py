"""Updating a QR factorisation as columns enter and leave, by Householder reflections.

Each column is a vector of coordinates on orthonormal axes. Reflections keep the first `rank` axes
spanning the model, so the other coordinates of any column are its remainder (its residual on the
model). Nothing is squared, and the rows are not read again.

With R the active columns' first `rank` coordinates, a *dual* is a row of R⁻¹. Its product with the
response is a coefficient βⱼ, and dropping that column raises the RSS by βⱼ²/‖dual‖².
"""

import math
from typing import NamedTuple

from fastreg.kernels.jit import (
    Flags,
    IntMatrix,
    IntVector,
    Matrix,
    ReadIntVector,
    ReadVector,
    Vector,
    inlined,
    inner,
    kernel,
    reduction,
)

TIE = 1e-12  # a relative difference that is only rounding, so the earlier column wins
_MOST_SHRINKING = 1e4  # of a dual's squared length, whose errors do not shrink with it


class Search(NamedTuple):
    """Columns are known by position in [1, predictors, response]."""

    original: Matrix  # (s, axes)
    noise: Vector  # each column's own rounding; empty if none depends on the others
    columns: Matrix  # the same, reflected
    duals: Matrix  # for each active column, the vector that gives its coefficient
    peaks: Vector  # the greatest squared length that each dual has had
    active: IntVector  # the model's columns, in the order of their duals
    place: IntVector  # of each column in that order, or -1
    rank: IntVector  # one number
    mirror: Vector  # room for a Householder vector


class Sizes(NamedTuple):
    """A model for each rank."""

    members: IntMatrix
    coef: Matrix  # of the shifted columns
    rss: Vector


@reduction
def dot(left: ReadVector, right: ReadVector) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@reduction
def _take_away(vector: Vector, direction: ReadVector, scale: float) -> float:
    """vector −= scale · (vector · direction) · direction. Return that dot product."""
    overlap = 0.0
    for i in range(len(direction)):
        overlap += vector[i] * direction[i]
    multiple = scale * overlap
    for i in range(len(direction)):
        vector[i] -= multiple * direction[i]
    return overlap


@inner
def _copy(source: ReadVector, out: Vector) -> None:
    for i in range(len(source)):
        out[i] = source[i]


@inner
def _aim(mirror: Vector, axis: int) -> float:
    """Turn a vector into the Householder v that reflects it onto `axis`, and return 2/vᵀv."""
    length = math.copysign(math.sqrt(dot(mirror, mirror)), mirror[axis])
    mirror[axis] += length
    return 1.0 / (length * mirror[axis])


@inner
def _is_aliased(search: Search, column: int, remainder_sq: float) -> bool:
    """Apply the rank rule of least squares to a column that might enter."""
    if not len(search.noise):
        return remainder_sq == 0.0
    rank, noise = search.rank[0], search.noise[column]
    for i in range(rank):
        multiple = dot(search.duals[i, :rank], search.columns[column])
        noise += abs(multiple) * search.noise[search.active[i]]
    return math.sqrt(remainder_sq) <= noise


@inlined
def residual_sum_sq(search: Search) -> float:
    residual = search.columns[len(search.columns) - 1, search.rank[0] :]
    return dot(residual, residual)


@kernel
def enter(search: Search, column: int) -> bool:
    """Add a column by reflecting its remainder onto the next axis, unless it is aliased."""
    columns, duals, rank = search.columns, search.duals, search.rank[0]
    vector = columns[column]
    if _is_aliased(search, column, dot(vector[rank:], vector[rank:])):
        return False
    stop = len(vector)
    while vector[stop - 1] == 0.0:
        stop -= 1
    if stop > rank + 1:
        mirror = search.mirror[rank:stop]
        _copy(vector[rank:stop], mirror)
        scale = _aim(mirror, 0)
        for other in range(len(columns)):
            if search.place[other] < 0:
                _take_away(columns[other, rank:], mirror, scale)
        for axis in range(rank + 1, stop):
            vector[axis] = 0.0
    for i in range(rank):
        duals[i, rank] = -dot(duals[i, :rank], vector) / vector[rank]
        duals[rank, i] = 0.0
    duals[rank, rank], search.peaks[rank] = 1.0 / vector[rank], 0.0
    search.active[rank], search.place[column], search.rank[0] = column, rank, rank + 1
    return True


@kernel
def rebuild(search: Search, members: ReadIntVector) -> None:
    """Start again, and let these columns enter in turn. They may be a slice of `active`."""
    for column in range(len(search.columns)):
        _copy(search.original[column], search.columns[column])
        search.place[column] = -1
    search.rank[0] = 0
    for column in members:
        enter(search, column)


@kernel
def leave(search: Search, column: int) -> None:
    """Remove an active column, by reflecting its dual onto the model's last axis."""
    columns, duals, last = search.columns, search.duals, search.rank[0] - 1
    place, mirror = search.place[column], search.mirror[: last + 1]
    _copy(duals[place, : last + 1], mirror)
    scale = _aim(mirror, last)
    _copy(duals[last, : last + 1], duals[place])
    search.active[place], search.peaks[place] = search.active[last], search.peaks[last]
    search.place[search.active[last]] = place
    search.place[column], search.rank[0] = -1, last
    for other in range(len(columns)):
        _take_away(columns[other], mirror, scale)
        if search.place[other] >= 0:
            columns[other, last] = 0.0
    is_stale = False
    for i in range(last):
        _take_away(duals[i], mirror, scale)
        length_sq = dot(duals[i, :last], duals[i])
        search.peaks[i] = max(search.peaks[i], length_sq + duals[i, last] ** 2)
        is_stale |= search.peaks[i] > _MOST_SHRINKING * length_sq
    if is_stale:
        rebuild(search, search.active[:last])


@kernel
def try_groups(
    search: Search, firsts: ReadIntVector, widths: ReadIntVector, work: Matrix, out: Matrix
) -> None:
    """Write the rank, RSS and size of its change, were each group to enter or leave.

    The change is the response's squared projection on the group's remainders, or on its duals, by
    modified Gram-Schmidt. A group is consecutive columns, all active or all not. Only a single
    column is tested for being aliased. `work` is (widest group + 1, axes), and `out` is
    (3, groups).
    """
    rank, rss, columns = search.rank[0], residual_sum_sq(search), search.columns
    for group in range(len(firsts)):
        first, width = firsts[group], widths[group]
        leaves = search.place[first] >= 0
        start, stop = (0, rank) if leaves else (rank, columns.shape[1])
        for i in range(width):
            vector = search.duals[search.place[first + i]] if leaves else columns[first + i]
            _copy(vector[start:stop], work[i])
        response = work[width, : stop - start]
        _copy(columns[len(columns) - 1, start:stop], response)
        change, count = 0.0, 0
        for i in range(width):
            vector = work[i, : stop - start]
            length_sq = dot(vector, vector)
            if leaves or not _is_aliased(search, first + i, length_sq):
                for later in range(i + 1, width):
                    _take_away(work[later], vector, 1.0 / length_sq)
                change += (
                    _take_away(response, vector, 1.0 / length_sq) / math.sqrt(length_sq)
                ) ** 2
                count += 1
        out[0, group] = rank - count if leaves else rank + count
        out[1, group] = rss + change if leaves else dot(response, response)
        out[2, group] = change


@kernel
def record(search: Search, sizes: Sizes) -> None:
    """Note the present model, if `sizes` reaches its rank."""
    rank, response = search.rank[0], search.columns[len(search.columns) - 1]
    if rank >= len(sizes.rss):
        return
    sizes.rss[rank] = residual_sum_sq(search)
    for column in range(sizes.coef.shape[1]):
        sizes.coef[rank, column] = 0.0
    for i in range(rank):
        sizes.members[rank, i] = search.active[i]
        sizes.coef[rank, search.active[i]] = dot(search.duals[i, :rank], response)


@inner
def _best_to_enter(search: Search, movable: Flags) -> int:
    rank, best, least = search.rank[0], -1, math.inf
    residual = search.columns[len(search.columns) - 1, rank:]
    left = search.mirror[rank:]
    for column in range(len(movable)):
        if movable[column] and search.place[column] < 0:
            vector = search.columns[column, rank:]
            length_sq = dot(vector, vector)
            _copy(residual, left)
            _take_away(left, vector, 1.0 / length_sq)
            rss = dot(left, left)
            if rss < least * (1 - TIE) and not _is_aliased(search, column, length_sq):
                best, least = column, rss
    return best


@inner
def _best_to_leave(search: Search, movable: Flags) -> int:
    rank, best, least = search.rank[0], -1, math.inf
    response = search.columns[len(search.columns) - 1]
    for column in range(len(movable) - 1, -1, -1):
        if movable[column] and search.place[column] >= 0:
            dual = search.duals[search.place[column], :rank]
            cost = abs(dot(dual, response)) / math.sqrt(dot(dual, dual))
            if cost < least * (1 - TIE):
                best, least = column, cost
    return best


@kernel
def walk(search: Search, movable: Flags, target: int, sizes: Sizes) -> bool:
    """Select forwards or backwards by RSS until the rank is `target`. Say whether it is.

    Each model on the way is recorded in `sizes`.
    """
    while search.rank[0] != target:
        grows = search.rank[0] < target
        column = _best_to_enter(search, movable) if grows else _best_to_leave(search, movable)
        if column < 0:
            return False
        if grows:
            enter(search, column)
        else:
            leave(search, column)
        record(search, sizes)
    return True
