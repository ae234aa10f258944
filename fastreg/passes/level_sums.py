"""The pass that sums up rows by level: of absorbed factors, or of clusters."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from fastreg.data.parts import Array, Floats, Integers
from fastreg.data.rows import NO_FLOATS, Rows
from fastreg.kernels.absorbed.incidence import code_range
from fastreg.kernels.absorbed.level_sums import LevelSums, Within, add_level_sums
from fastreg.kernels.rows.chunk import BLOCK_ROWS, aligned_matrix, new_scratch, padded
from fastreg.kernels.simd import LANES
from fastreg.lazy import freeze
from fastreg.passes.driver import Recombination, step_rows
from fastreg.passes.threads import run_in_order

_MOST_TASKS, _FEWEST_ROWS = 16, 50_000
_ROWS_PER_LEVEL = (
    4  # in a task with sums of its own, so that clearing and adding those costs little
)
_LOOK_AHEAD = 4096  # rows, for the end of a level


def table_width(size: int) -> int:
    return -(-size // LANES) * LANES


def _read_only(array: Array) -> Array:
    """A kernel takes a tuple only if its members have exactly their types."""
    freeze(view := array.view())
    return view


def within_layout(rows: Rows, shift: Floats, codes: Array, table: Floats) -> Within:
    """Tell the kernels where each position is in a block of these rows."""
    slots = np.full(table.shape[1], padded(rows.n_dense))
    slots[rows.dense_positions] = np.arange(rows.n_dense)
    positions, whole = np.zeros(rows.n_slots, np.int64), np.zeros(table.shape[1])
    positions[rows.slots], whole[: len(shift)] = np.arange(len(rows.slots)), shift
    return Within(
        slots, positions, np.zeros(rows.n_slots), whole, _read_only(codes), _read_only(table)
    )


def dense_layout(n_dense: int, shift: Floats, codes: Array) -> Within:
    """Like `within_layout`, for the dense slots alone, in their own order and with no table."""
    width = table_width(n_dense)
    slots, whole = np.minimum(np.arange(width), padded(n_dense)), np.zeros(width)
    whole[:n_dense] = shift[:n_dense]
    return Within(
        slots,
        slots[:0],
        np.zeros(n_dense),
        whole,
        _read_only(codes),
        _read_only(np.zeros((0, width))),
    )


def task_count(n_rows: int, n_levels: int) -> int:
    """Count tasks that each have sums for so many levels. The threads must not matter."""
    most = min(n_rows // max(_FEWEST_ROWS, _ROWS_PER_LEVEL * n_levels), _MOST_TASKS)
    return 1 << max(most.bit_length() - 1, 0)


def _plan(codes: Array, n_first: int, n_rest: int) -> tuple[list[int], Integers, bool]:
    """Cut the rows into tasks. Also give each one's range of levels, and say if those are apart."""
    n_rows, count = len(codes), task_count(len(codes), n_rest)
    cuts = [task * n_rows // count for task in range(count + 1)]
    for task, cut in enumerate(cuts[1:-1], 1):
        cuts[task] += int((codes[cut : cut + _LOOK_AHEAD] != codes[cut - 1]).argmax())
    ranges = np.array([code_range(codes[start:stop], n_first) for start, stop in pairwise(cuts)])
    while not (are_apart := bool((ranges[1:, 0] >= np.maximum.accumulate(ranges[:-1, 1])).all())):
        if np.diff(ranges).clip(0).sum() <= n_first + n_rows / _ROWS_PER_LEVEL:
            break
        cuts, pairs = cuts[::2], ranges.reshape(-1, 2, 2)
        ranges = np.column_stack([pairs[..., 0].min(axis=1), pairs[..., 1].max(axis=1)])
    return cuts, ranges, are_apart


def sums_by_level(
    rows: Rows,
    layout: Within,
    n_first: int,
    size: int,
    weights: Floats = NO_FLOATS,
    recombined: Recombination | None = None,
) -> tuple[Floats, Floats]:
    """Return a table of Σ w z by level, and Σ w z², for z the rows as `layout` makes them.

    Args:
        n_first: The levels of the first factor. Any greater code of its own is passed over.
        size: The rows of the table.
        weights: Of any sign, in place of the rows' own.
        recombined: As in `reduce_rows`.
    """
    rows.check_readable()
    cuts, ranges, are_apart = _plan(layout.codes[0], n_first, size - n_first)
    width, checksums = len(layout.shift), []
    total, sum_sq = aligned_matrix(size, width), np.zeros(width)
    step = step_rows(rows, 5 + width, recombined.n_dense if recombined else 0)
    tasks = [
        [(start, min(start + step, stop), *own) for start in range(first, stop, step)]
        for own, (first, stop) in zip(ranges.tolist(), pairwise(cuts), strict=True)
    ]

    def work(steps: Iterator[tuple[int, int, int, int]]) -> LevelSums | None:
        sums, scratch = None, new_scratch(rows.n_dense)
        room = (
            new_scratch(recombined.n_dense) if recombined else scratch,
            aligned_matrix(BLOCK_ROWS, width),
        )
        for start, stop, low, high in steps:
            if sums is None:
                first = total[low:high] if are_apart else aligned_matrix(max(high - low, 0), width)
                sums = LevelSums(
                    first, low, aligned_matrix(size - n_first, width), n_first, np.zeros(width)
                )
            piece, seen = rows.piece(start, stop), None
            if recombined is not None:
                columns, seen = recombined.dense(piece, scratch)
                piece = piece.with_dense(columns)
            own = add_level_sums(piece.chunk, layout, weights, *room, sums)
            checksums.append(own if seen is None else seen)
        return sums

    def merge(sums: LevelSums | None) -> None:
        if sums is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                if not are_apart:
                    total[sums.lowest : sums.lowest + len(sums.first)] += sums.first
                total[n_first:] += sums.rest
                np.add(sum_sq, sums.sum_sq, out=sum_sq)

    run_in_order(tasks, work, merge, rows.threads)
    rows.verify(sum(checksums))
    return total, sum_sq
