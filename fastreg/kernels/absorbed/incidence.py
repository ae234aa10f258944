"""Which levels meet in which rows: counts, singletons, nesting and connected components.

Codes are not negative in the rows that are `used`.
"""

from __future__ import annotations

import numpy as np

from fastreg.kernels.jit import (
    CodeMatrix,
    CodeVector,
    Flags,
    IntVector,
    ReadCodes,
    inner,
    kernel,
)


@kernel
def count_levels(codes: ReadCodes, used: Flags, counts: IntVector) -> None:
    for i in range(len(codes) if len(counts) else 0):
        counts[np.uint32(codes[i]) * used[i]] += used[i]


@kernel
def code_range(codes: ReadCodes, limit: int) -> tuple[int, int]:
    """Return the least code and one more than the greatest, among those from 0 to below `limit`."""
    low, high, bound = np.uint32(limit), np.uint32(0), np.uint32(limit)
    for i in range(len(codes)):
        code = np.uint32(codes[i])
        low, high = min(low, code), max(high, code if code < bound else np.uint32(0))
    return np.int64(low), np.int64(high) + 1  # type: ignore[return-value]


@kernel
def drop_singletons(
    codes: CodeMatrix, used: Flags, counts: IntVector, rows: IntVector, waiting: IntVector
) -> None:
    """Drop the rows that are alone in a level, then those that this leaves alone, and so on.

    `counts` is kept up to date. `rows` starts as zeros, and gets the exclusive or of each level's
    row numbers, which for a singleton is its row. So the time is linear however long the chain.
    """
    for factor in range(len(codes)):
        for i in range(len(used)):
            if used[i]:
                rows[np.uint32(codes[factor, i])] ^= i
    n_waiting = 0
    for level in range(len(counts)):
        if counts[level] == 1:
            waiting[n_waiting], n_waiting = level, n_waiting + 1
    while n_waiting:
        n_waiting -= 1
        if counts[waiting[n_waiting]] == 1:
            row = rows[waiting[n_waiting]]
            used[row] = False
            for factor in range(len(codes)):
                level = codes[factor, row]
                counts[level] -= 1
                rows[level] ^= row
                if counts[level] == 1:
                    waiting[n_waiting], n_waiting = level, n_waiting + 1


@kernel
def is_nested(inner_codes: ReadCodes, outer: ReadCodes, used: Flags, seen: CodeVector) -> bool:
    """Say whether each inner level meets only one outer level. `seen` starts as -1."""
    for i in range(len(used)):
        if used[i]:
            level = np.uint32(inner_codes[i])
            if seen[level] != outer[i]:
                if seen[level] >= 0:
                    return False
                seen[level] = outer[i]
    return True


@inner
def _root(parents: CodeVector, level: int) -> int:
    while parents[level] != level:
        parents[level] = parents[parents[level]]
        level = int(parents[level])
    return level


@kernel
def connect(
    first: ReadCodes, second: ReadCodes, used: Flags, count: int, parents: CodeVector
) -> int:
    """Join the levels that share a row (union-find), and return the number of components.

    `count` is the number of the second factor's levels. `parents` starts as each level's own
    number. If there are several components, it ends as one level of the second factor in each.
    """
    for i in range(len(used)):
        if used[i]:
            known = parents[np.uint32(first[i])]
            if known == first[i]:
                parents[np.uint32(first[i])] = second[i]
            elif known != second[i]:
                a, b = _root(parents, int(known)), _root(parents, int(second[i]))
                if a != b:
                    parents[max(a, b)], count = min(a, b), count - 1
                    if count == 1:
                        return 1
    for level in range(len(parents)):
        parents[level] = _root(parents, level)
    return count


@kernel
def sort_by_first(
    codes: CodeMatrix,
    used: Flags,
    ends: IntVector,
    rest_from: int,
    rest: CodeMatrix,
    order: CodeVector,
) -> None:
    """List the used rows by the first factor's level: a counting sort.

    `ends` starts as each level's first place. `rest`, (used rows, factors − 1), gets the other
    factors' codes counted from `rest_from`, and `order` the rows' numbers unless it is empty.
    """
    for i in range(len(used)):
        if used[i]:
            level = np.uint32(codes[0, i])
            place = np.uint64(ends[level])
            ends[level] += 1
            for factor in range(1, len(codes)):
                rest[place, factor - 1] = codes[factor, i] - rest_from
            if len(order):
                order[place] = i
