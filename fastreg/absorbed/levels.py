"""The rows and levels that absorbed factors keep, and the degrees of freedom that they use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from fastreg.core.refitting import within
from fastreg.core.training import Data, Preparation, Training
from fastreg.core.within import AbsorbedFactors
from fastreg.data.design import Design
from fastreg.data.factors import row_ranges
from fastreg.data.keys import crossed, key_labels, read_keys, variables_in
from fastreg.data.parts import Array, Floats, Integers, Mask, take
from fastreg.data.rows import Rows
from fastreg.exceptions import NO_WEIGHT
from fastreg.kernels.absorbed.incidence import connect, count_levels, drop_singletons, is_nested
from fastreg.passes.driver import add_each, on_first_chunk, over_chunks
from fastreg.passes.screen import NotFiniteError

T = TypeVar("T")
Edges = Sequence[float]  # responses that a mean can only approach, such as a count of zero


def with_levels(data: Data, edges: Edges, fit: Callable[[Training], T]) -> T:
    """Drop the rows that an effect would fit exactly, and `fit` the rest, which have codes.

    Like a first pass, `fit` must raise NotFiniteError at a missing value.
    """
    if data.stream is not None:
        if data.formula is None or len(data.formula.absorbed) > 1:
            data.stream.refuse("Absorbing several factors")
        data.require_rereading("Absorbing a factor")

    def attempt(design: Design, rows: Rows) -> T:
        if rows.stream is None:
            rows.require("Absorbing effects")
            return fit(_in_memory(Training(data, design, rows), edges, is_refit=False))
        coded = data.prepared(Preparation(_in_stream(rows, edges)))
        return coded.first_pass(lambda *bound: fit(Training(coded, *bound)))[1]

    return data.first_pass(attempt)[1]


def with_own_levels(training: Training, edges: Edges) -> Training:
    """Code some rows anew, with the same columns. A singleton stays, since it tells its effect."""
    raw = training.rebound(training.data.prepared(Preparation()))
    if raw.rows.stream is None:
        return _in_memory(raw, edges, is_refit=True)
    return raw.rebound(raw.data.prepared(Preparation(_in_stream(raw.rows, edges))))


def counted(codes: Array, used: Mask, size: int) -> Integers:
    """Count the used rows in each level."""
    counts = np.zeros(size, np.int64)
    for own in codes:
        count_levels(own, used, counts)
    return counts


def _away_from(rows: Rows, edge: float) -> Mask:
    assert rows.response is not None
    result = np.empty(rows.n_rows, bool)
    for start, stop in row_ranges(rows.n_rows):
        np.not_equal(take(rows.response, start, stop), edge, out=result[start:stop])
    return result


def _drop_exact(
    codes: Array, used: Mask, counts: Integers, inside: Sequence[Mask], drops_singletons: bool
) -> int:
    """Update `used` and `counts` until no level fits exactly. Return the rows lost at an edge."""
    n_at_edge = 0
    while True:
        if drops_singletons and (counts == 1).any():
            drop_singletons(codes, used, counts, np.zeros_like(counts), np.empty_like(counts))
        is_flat = np.zeros(len(counts), bool)
        for away in inside:
            is_flat |= (counted(codes, used & away, len(counts)) == 0) & (counts > 0)
        if not is_flat.any():
            return n_at_edge
        leaving = used & reduce(np.logical_or, map(is_flat.take, codes))
        n_at_edge += int(np.count_nonzero(leaving))
        used ^= leaving
        counts -= counted(codes, leaving, len(counts))


def _nothing_left(n_used: int, n_at_edge: int) -> ValueError:
    if not n_used:
        return ValueError(NO_WEIGHT)
    cause = "alone in its level" + ", or in one whose responses never vary" * bool(n_at_edge)
    return ValueError(
        f"The absorbed effects fit all {n_used:,} rows exactly: each is {cause}, at once or after "
        "the others are dropped. Absorb fewer or coarser factors."
    )


def _in_memory(training: Training, edges: Edges, *, is_refit: bool) -> Training:
    data, rows = training.data, training.rows
    ids, used, must_screen = data.ids, rows.used(), not (data.is_screened or is_refit)
    n_used = int(np.count_nonzero(used))
    if must_screen and (n_used < rows.n_rows or any(each.groups.has_gaps for each in ids)):
        raise NotFiniteError
    by_size = sorted(range(len(ids)), key=lambda place: -len(ids[place].groups))
    starts = np.cumsum([0, *(len(ids[place].groups) + 1 for place in by_size)])
    codes = np.empty((len(ids), rows.n_rows), np.int32)
    for own, place, start, end in zip(codes, by_size, starts, starts[1:], strict=False):
        ids[place].groups.write_codes(own, int(start), int(end) - 1)
    counts = counted(codes, used, starts[-1])
    inside = [_away_from(rows, edge) for edge in edges]
    n_at_edge = _drop_exact(codes, used, counts, inside, not is_refit)
    if (
        (n_left := int(np.count_nonzero(used))) < n_used
        and must_screen
        and data.screen() is not None
    ):
        raise NotFiniteError  # a gap would change which rows are alone
    if not n_left:
        raise _nothing_left(n_used, n_at_edge)

    occurs = np.split(counts > 0, starts[1:-1])
    sizes = [int(np.count_nonzero(own)) for own in occurs]
    order, n_solved = _solving_order(codes, used, sizes, starts[-1])
    keep = rows.keep
    if order != list(range(len(ids))) or sum(sizes) + len(ids) < starts[-1]:
        codes, ends = _renumbered(codes, occurs, starts, order)
        if n_left < rows.n_rows:
            known = reduce(np.logical_and, map(np.not_equal, codes, ends - 1))
            keep = known if keep is None else keep & known
    sizes = [sizes[factor] for factor in order]
    df, components = _freedom(codes[:n_solved], used, sizes[:n_solved], sum(sizes) + len(sizes))
    places = tuple(by_size[factor] for factor in order)
    n_lost = rows.n_rows - rows.gaps()[0] - (rows.n_rows if keep is None else int(keep.sum()))
    factors = AbsorbedFactors(
        labels=tuple(ids[place].labels for place in places),
        keys=tuple(
            tuple(keys[occurs[factor][:-1]] for keys in ids[place].groups.keys)
            for factor, place in zip(order, places, strict=True)
        ),
        places=places,
        n_solved=n_solved,
        df=df,
        components=components,
        n_alone=n_lost - n_at_edge,
        n_at_edge=n_at_edge,
        argument=_argument(data),
    )
    coded = data.prepared(Preparation(factors, (codes, None)))
    if not is_refit:
        return Training(coded, *coded.bind(keep if n_lost else rows.keep))
    return (within(training, keep) if n_lost and keep is not None else training).rebound(coded)


def _argument(data: Data) -> tuple[str, ...] | bool:
    if data.absorb is None:
        return False
    given = variables_in(data.absorb, data.source.n_rows, data.source.frame)
    return tuple(given) if all(isinstance(each, str) for each in given) else True


def nests(inner: Array, outer: Array, used: Mask, size: int) -> bool:
    """Say whether each level of `inner`, whose codes are below `size`, has one of `outer`."""
    return is_nested(inner, outer, used, np.full(size, -1, np.int32))


def _solving_order(
    codes: Sequence[Array] | Array, used: Mask, sizes: Sequence[int], size: int
) -> tuple[list[int], int]:
    """Order the factors by size, but last those that follow from another, and count the rest."""
    solved: list[int] = []
    nested: list[int] = []
    for factor in sorted(range(len(sizes)), key=lambda own: -sizes[own]):
        follows = any(nests(codes[finer], codes[factor], used, size) for finer in solved)
        (nested if follows else solved).append(factor)
    return solved + nested, len(solved)


def _renumbered(
    codes: Array, occurs: Sequence[Mask], starts: Integers, order: Sequence[int]
) -> tuple[Array, Integers]:
    """Leave out the levels with no rows, whose codes become those of their factor's average."""
    ends = np.cumsum([np.count_nonzero(occurs[factor]) + 1 for factor in order])
    table, result = np.empty(starts[-1], np.int32), np.empty_like(codes)
    for factor, own, start, end in zip(order, result, np.append(0, ends), ends, strict=False):
        places = np.where(occurs[factor], start + np.cumsum(occurs[factor]) - 1, end - 1)
        table[starts[factor] : starts[factor + 1]] = places
        for span in row_ranges(len(own)):
            table.take(codes[factor, slice(*span)], out=own[slice(*span)], mode="clip")
    return result, ends


def _freedom(
    codes: Sequence[Array] | Array, used: Mask, sizes: Sequence[int], size: int
) -> tuple[int, Integers | None]:
    """Return the degrees of freedom of factors in solving order, and any components by level.

    Two factors use their levels less their connected components (Abowd, Creecy and Kramarz 2002).
    Each further one is taken to use its levels less one.
    """
    if len(sizes) < 2:
        return max(sum(sizes), 1), None
    parents = np.arange(size, dtype=np.int32)
    count = connect(codes[0], codes[1], used, sizes[1], parents)
    df = sum(sizes) - count - (len(sizes) - 2)
    if count == 1:
        return df, None
    components = parents[: sizes[0] + sizes[1] + 2].astype(np.int64)
    components[[sizes[0], -1]] = -1
    return df, components


def freedom_in_clusters(
    factors: AbsorbedFactors, rows: Rows, used: Mask, ways: Sequence[Array]
) -> int:
    """Count the effects, but not those of a factor that is nested in a way of clustering."""
    codes, size = rows.codes, int(factors.starts[-1])
    assert codes is not None
    free = [
        f for f, own in enumerate(codes) if not any(nests(own, way, used, size) for way in ways)
    ]
    if len(free) == len(codes):
        return factors.df
    sizes = [len(factors.keys[factor][0]) for factor in free]
    order, count = _solving_order([codes[factor] for factor in free], used, sizes, size)
    solved = order[:count]
    return _freedom([codes[free[j]] for j in solved], used, [sizes[j] for j in solved], size)[0]


@dataclass(frozen=True)
class KeyedSums:
    """Sums by key over some chunks of a stream, in parts that may have keys in common."""

    keys: list[tuple[Array, ...]]
    sums: list[Floats]

    def __add__(self, other: KeyedSums) -> KeyedSums:
        """Condense only when the parts have doubled, so that time stays linear in the chunks."""
        total = KeyedSums(self.keys + other.keys, self.sums + other.sums)
        return total.condensed() if sum(map(len, total.sums)) > 2 * len(total.sums[0]) else total

    def condensed(self) -> KeyedSums:
        """Return one part, in order of key."""
        sums, filled = np.concatenate(self.sums), [own for own in self.keys if len(own[0])]
        if not filled:
            return KeyedSums(self.keys[:1], [sums])
        columns = map(_joined, zip(*filled, strict=True))
        groups = reduce(crossed, (read_keys(own, "absorb", len(sums), None) for own in columns))
        totals = [np.bincount(groups.codes, column, len(groups)) for column in sums.T]
        return KeyedSums([groups.keys], [np.column_stack(totals)])


def _joined(parts: Sequence[Array]) -> Array:
    """A gap makes one chunk's whole numbers floats, which must not round the others'."""
    if len({part.dtype for part in parts}) > 1:
        return np.array([label for part in parts for label in key_labels(part)], object)
    return np.concatenate(parts)


def _in_stream(rows: Rows, edges: Edges) -> AbsorbedFactors:
    """With one factor, dropping a level changes no other, so one pass settles them all."""

    def tally(chunk: Rows) -> list[Any]:
        groups, used = chunk.data.ids[0].groups, chunk.used()
        complete = np.ones_like(used) if chunk.keep is None else chunk.keep
        marks = complete, used, *(used & _away_from(chunk, edge) for edge in edges)
        counts = [counted(groups.codes[None], own, len(groups)) for own in marks]
        return [KeyedSums([groups.keys], [np.column_stack(counts).astype(float)])]

    found = over_chunks(rows, tally, add_each)[0].condensed()
    n_complete, n_used, *inside = found.sums[0].T.astype(np.int64)
    is_flat = reduce(np.logical_or, (own == 0 for own in inside), n_used < 0) & (n_used > 1)
    kept, n_at_edge = (n_used > 1) & ~is_flat, int(n_used[is_flat].sum())
    if not kept.any():
        raise _nothing_left(int(n_used.sum()), n_at_edge)
    labels = on_first_chunk(rows, lambda chunk: chunk.data.ids[0].labels)
    keys, n_lost = tuple(own[kept] for own in found.keys[0]), int(n_complete[~kept].sum())
    return AbsorbedFactors(
        (labels,), (keys,), (0,), 1, len(keys[0]), None, n_lost - n_at_edge, n_at_edge, False
    )
