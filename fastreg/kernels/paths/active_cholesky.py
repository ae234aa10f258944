"""The Cholesky factor of the columns whose coefficients are free to move, kept as they come and go.

A column that leaves only leaves a hole, so that nothing moves until there are many.
"""

import math
from typing import NamedTuple

import numpy as np

from fastreg.kernels.jit import IntVector, Matrix, ReadMatrix, ReadVector, Vector, inner
from fastreg.kernels.vectors import GROUP, dot, rotate, subtract_vectors

SIZE, HOLES, WASTED = range(3)  # places in use, those that are holes, steps lost to an old factor
BATCH = 16  # columns that enter in one trip through the factor

# A dependent column gets this pivot. A step then runs along the dependence until a column leaves.
_LEAST_PIVOT = 1e-15


class ActiveSet(NamedTuple):
    upper: Matrix  # above the diagonal
    inverse: Vector  # of the diagonal; zero in a hole
    members: IntVector  # the column in each place
    places: IntVector  # of each column, or -1
    counts: IntVector
    numbers: IntVector  # 0, 1, 2, ...
    vectors: Matrix  # scratch


def aligned_vectors(count: int, length: int) -> Matrix:
    """Return `count` zero vectors at least so long, on cache lines of different sets."""
    length = (-(-length // 8) | 1) * 8
    memory = np.zeros(count * length + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + count * length].reshape(count, length)


def new_active_set(n_columns: int) -> ActiveSet:
    room = n_columns + n_columns // 8
    vectors = aligned_vectors(room + BATCH + 1, room)
    members, places = np.zeros(room, np.int64), np.full(n_columns, -1, np.int64)
    counts, numbers = np.zeros(3, np.int64), np.arange(room, dtype=np.int64)
    return ActiveSet(
        vectors[:room], vectors[room], members, places, counts, numbers, vectors[room + 1 :]
    )


@inner
def _solve_forward(support: ActiveSet, vectors: Matrix) -> None:
    upper, size = support.upper, support.counts[SIZE]
    for first in range(0, size, GROUP):
        stop = min(first + GROUP, size)
        for k in range(len(vectors)):
            vector = vectors[k, :size]
            for i in range(first, stop):
                value = vector[i]
                for j in range(first, i):
                    value -= vector[j] * upper[j, i]
                vector[i] = value * support.inverse[i]
            subtract_vectors(vector, stop, vector[first:stop], upper, support.numbers[first:stop])


@inner
def solve_support(support: ActiveSet) -> None:
    """Multiply the first scratch vector by the inverse of the factored matrix."""
    _solve_forward(support, support.vectors[:1])
    vector, size = support.vectors[0], support.counts[SIZE]
    for i in range(size - 1, -1, -1):
        known = dot(support.upper[i, i + 1 : size], vector[i + 1 :])
        vector[i] = (vector[i] - known) * support.inverse[i]


@inner
def _remove(support: ActiveSet, place: int) -> None:
    """Rotate a row of the factor into those below it, by Givens rotations."""
    upper, inverse, size = support.upper, support.inverse, support.counts[SIZE]
    vector = upper[place]
    for i in range(place + 1, size):
        if inverse[i] != 0.0:
            tangent = vector[i] * inverse[i]
            cosine = 1.0 / math.sqrt(1.0 + tangent * tangent)
            inverse[i] *= cosine
            rotate(upper[i, i + 1 : size], vector[i + 1 :], cosine, tangent * cosine)
    inverse[place], support.places[support.members[place]] = 0.0, -1
    support.counts[HOLES] += 1


@inner
def _close_holes(support: ActiveSet) -> None:
    upper, old_places, size = support.upper, support.numbers, 0
    for i in range(support.counts[SIZE]):
        if support.inverse[i] != 0.0:
            old_places[size] = i
            size += 1
    for i in range(size):
        old = old_places[i]
        for j in range(i + 1, size):
            upper[i, j] = upper[old, old_places[j]]
        support.inverse[i], support.members[i] = support.inverse[old], support.members[old]
        support.places[support.members[i]], old_places[i] = i, i
    support.counts[SIZE], support.counts[HOLES] = size, 0


@inner
def _append(support: ActiveSet, gram: ReadMatrix, curvatures: ReadVector, count: int) -> None:
    """Factor the `count` members that follow those in use."""
    vectors, members, size = support.vectors, support.members, support.counts[SIZE]
    for k in range(count):
        products = gram[members[size + k]]
        for i in range(size + k + 1):
            vectors[k, i] = products[members[i]]
    _solve_forward(support, vectors[:count])
    for k in range(count):
        vector, place = vectors[k], size + k
        for i in range(size, place):
            vector[i] = (vector[i] - dot(vector[:i], vectors[i - size])) * support.inverse[i]
        remainder = vector[place] + curvatures[members[place]] - dot(vector[:place], vector)
        support.inverse[place] = 1.0 / math.sqrt(max(abs(remainder), _LEAST_PIVOT * vector[place]))
        support.places[members[place]] = place
    for i in range(size + count):
        for k in range(max(i + 1 - size, 0), count):
            support.upper[i, size + k] = vectors[k, i]
    support.counts[SIZE] += count


@inner
def match_support(
    support: ActiveSet, gram: ReadMatrix, curvatures: ReadVector, free: ReadVector
) -> bool:
    """Make the factor that of gram + diag(curvatures) on the `free` columns; say if it changed.

    Columns that stay keep the products that they entered with, so the factor may grow inexact.
    It is made afresh once the steps wasted on that have cost as much.
    """
    counts, changed = support.counts, False
    if counts[WASTED] > 1 + counts[SIZE] // 40:
        for i in range(counts[SIZE]):
            support.places[support.members[i]] = -1
        counts[SIZE] = counts[HOLES] = counts[WASTED] = 0
    for place in range(counts[SIZE] - 1, -1, -1):
        if support.inverse[place] != 0.0 and free[support.members[place]] == 0.0:
            _remove(support, place)
            changed = True
    while counts[SIZE] and support.inverse[counts[SIZE] - 1] == 0.0:
        counts[SIZE] -= 1
        counts[HOLES] -= 1
    if 8 * counts[HOLES] > counts[SIZE] - counts[HOLES]:
        _close_holes(support)
    count = 0
    for j in range(len(free)):
        if free[j] != 0.0 and support.places[j] < 0:
            support.members[counts[SIZE] + count] = j
            count, changed = count + 1, True
        if count == BATCH or (count and j == len(free) - 1):
            _append(support, gram, curvatures, count)
            count = 0
    return changed
