"""The pass behind margins: average predictions or slopes, with their gradients in the parameters.

A change adds D to each row x. With η = Bx, s = BD and means μ(η) whose Jacobian is J, a prediction
μ(η + s) has the gradient J ⊗ (x + D), and a slope Js has (∂J along s) ⊗ x + J ⊗ D. The columns of D
that vary join the rows, so one projection gives η and every s, and one product all the gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers, take
from fastreg.data.rows import NO_FLOATS, NO_MATRIX, Piece, Rows
from fastreg.formula.changes import Change
from fastreg.inference.parameters import Means
from fastreg.kernels.glm.weighted import add_weighted
from fastreg.kernels.rows.chunk import Scratch, padded
from fastreg.kernels.rows.project import project
from fastreg.passes.driver import Cost, reduce_rows, row_time
from fastreg.passes.rowwise import tiled

_MOST_VECTORS = 48  # in one pass, unless a single change needs more
_NO_PAIRS = np.zeros((0, 2), np.int64)


class Averages(NamedTuple):
    """Weighted sums for q changes and K means. They add up."""

    weight: float
    values: Floats  # (q, K)
    gradients: Floats  # (q, K, m, positions)
    by_level: Floats  # (q, absorbed levels): the gradients in their effects

    def __add__(self, other: Any) -> Any:
        return Averages(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    @np.errstate(all="ignore")
    def in_logs(self) -> Averages:
        _, values, gradients, by_level = self
        return Averages(
            1.0, np.log(values), gradients / values[..., None, None], by_level / values[:, :1]
        )


class _Extended:
    """Rows with the varying columns of some changes after their own."""

    def __init__(self, rows: Rows, directions: Floats, changes: Sequence[Change]) -> None:
        self.size, self._changes = directions.shape[1] - 1, changes
        parts, end = [*rows.parts], self.size
        self._links: dict[int, tuple[slice, Integers]] = {}  # where a part is, and what it changes
        for part in (part for change in changes for part in (*change.added, *change.removed)):
            if id(part) not in self._links:
                is_used = part.positions >= 0
                self._links[id(part)] = slice(end, end + is_used.sum()), part.positions[is_used]
                parts.append(
                    part._replace(positions=np.where(is_used, end + np.cumsum(is_used) - 1, -1))
                )
                end += int(is_used.sum())
        self.rows = rows.with_parts(parts, end)
        self.eta = np.pad(directions[:, :-1], ((0, 0), (0, end - self.size)))
        self.steps = np.zeros((len(changes), len(directions), end))
        for step, change in zip(self.steps, changes, strict=True):
            step[:, 0] = directions @ change.constant
            for sign, span, positions in self._linked(change):
                step[:, span] += sign * directions[:, positions]

    def _linked(self, change: Change) -> list[tuple[float, slice, Integers]]:
        signed = (1.0, change.added), (-1.0, change.removed)
        return [(sign, *self._links[id(part)]) for sign, parts in signed for part in parts]

    def of_change(self, place: int, sums: Floats) -> Floats:
        """Turn sums against these columns, along the last axis, into sums against D."""
        change = self._changes[place]
        result = sums[..., :1] * change.constant
        for sign, span, positions in self._linked(change):
            result[..., positions] += sign * sums[..., span]
        return result[..., :-1]


def _add_up(
    rows: Rows, directions: Floats, offset: Floats, compute: Any, n_vectors: int, n_levels: int
) -> Any:
    """Return Σ w v z for some vectors v and the rows z, and Σ w v by absorbed level.

    `compute(projections, out)` fills in all the vectors but the last, which is 1. The first
    projections gain `offset` times the rows' own.
    """
    by_slot, shift = tiled(rows.by_slot(directions)), np.zeros(rows.n_slots)

    def add(piece: Piece, scratch: Scratch, sums: Any) -> int:
        chunk, span = piece.chunk, (piece.chunk.start, piece.chunk.stop)
        projections, vectors = (
            np.empty((size, span[1] - span[0])) for size in (len(directions), n_vectors)
        )
        checksum = project(chunk, shift, by_slot, scratch, projections, 0, NO_FLOATS)
        with np.errstate(all="ignore"):
            if rows.offset is not None:
                projections[: len(offset)] += offset[:, None] * take(rows.offset, *span)
            compute(projections, vectors[:-1])
            vectors[-1] = 1.0
            if rows.weights is not None:
                vectors *= take(rows.weights, *span)
        if len(chunk.keep):
            vectors[:, ~chunk.keep] = 0.0
        add_weighted(
            chunk, shift, vectors, NO_MATRIX, _NO_PAIRS, scratch, scratch, sums[0], NO_MATRIX
        )
        for codes in () if rows.codes is None else rows.codes[:, slice(*span)]:
            for total, vector in zip(sums[1], vectors, strict=True):
                np.add.at(total, codes, vector)
        return checksum

    cost = Cost(
        10 + n_vectors * 2 + row_time(rows, len(by_slot) + n_vectors),
        n_vectors * (rows.n_slots + n_levels),
        len(directions) + n_vectors,
    )
    shapes = (padded(n_vectors), rows.n_slots), (n_vectors, n_levels)
    sums, by_level = reduce_rows(rows, cost, lambda: (*map(np.zeros, shapes),), add)
    return sums[:n_vectors, rows.slots[: directions.shape[1]]], by_level


def _of_predictors(own: _Extended, sign: float, slopes: bool, n_levels: int) -> Averages:
    """Where the means are the predictors, all follows from the columns' sums."""

    def copy(projections: Floats, out: Floats) -> None:
        out[:] = projections

    count, size = len(own.eta), own.size
    sums, by_level = _add_up(own.rows, own.eta, np.full(count, sign), copy, count + 1, n_levels)
    values = own.steps @ sums[-1] + (0.0 if slopes else sums[:-1, 0])
    moved = np.array([own.of_change(place, sums[-1]) for place in range(len(values))])
    moved += 0.0 if slopes else sums[-1, :size]
    gradients = np.eye(count)[:, :, None] * moved[:, None, None]
    return Averages(
        sums[-1, 0],
        values,
        gradients,
        np.broadcast_to(by_level[-1] * (not slopes), (len(values), n_levels)),
    )


def _predictions(
    own: _Extended, means: Means, shape: tuple[int, int], sign: float, n_levels: int
) -> Averages:
    (n_means, count), q = shape, len(own.steps)

    def compute(eta: Floats, out: Floats) -> None:
        for own_eta, into in zip(
            eta.reshape(q, count, -1), out.reshape(q, n_means, count + 1, -1), strict=True
        ):
            into[:, count], into[:, :count] = means.at(own_eta)

    directions, n_vectors = (
        (own.eta + own.steps).reshape(q * count, -1),
        q * n_means * (count + 1) + 1,
    )
    sums, by_level = _add_up(
        own.rows, directions, np.full(q * count, sign), compute, n_vectors, n_levels
    )
    found = sums[:-1].reshape(q, n_means, count + 1, -1)
    gradients = [
        each[..., : own.size] + own.of_change(j, each) for j, each in enumerate(found[:, :, :count])
    ]
    return Averages(
        sums[-1, 0],
        found[:, :, count, 0],
        np.array(gradients),
        by_level[:-1].reshape(q, n_means * (count + 1), n_levels)[:, 0],
    )


def _slopes(
    own: _Extended, means: Means, shape: tuple[int, int], sign: float, n_levels: int
) -> Averages:
    """Changes that are the same in every row share one step for each predictor."""
    (n_means, count), varies = shape, np.asarray(own.steps[:, :, 1:].any(axis=(1, 2)))
    mixing = np.hstack([own.steps[:, :, 0] * ~varies[:, None], np.eye(len(varies))[:, varies]])
    units, n_steps = np.eye(count)[:, :, None], mixing.shape[1]

    def compute(projections: Floats, out: Floats) -> None:
        eta, *steps = projections.reshape(-1, count, projections.shape[1])
        values, jacobian = means.at(eta)
        *bends, last = out.reshape(n_steps + 1, n_means, count, -1)
        last[:] = jacobian
        for into, step in zip(bends, [*units, *steps], strict=True):
            into[:] = means.bend(eta, values, jacobian, step)

    directions, n_vectors = (
        np.vstack([own.eta, *own.steps[varies]]),
        (n_steps + 1) * n_means * count + 1,
    )
    sums, by_level = _add_up(
        own.rows, directions, np.full(count, sign), compute, n_vectors, n_levels
    )
    found = sums[:-1].reshape(n_steps + 1, n_means, count, -1)
    gradients = np.einsum("qs,skaj->qkaj", mixing, found[:-1, ..., : own.size])
    gradients += [own.of_change(place, found[-1]) for place in range(len(varies))]
    values = np.einsum("qaj,kaj->qk", own.steps, found[-1])
    return Averages(sums[-1, 0], values, gradients, mixing @ by_level[:n_steps])


@np.errstate(invalid="ignore")
def averages(
    rows: Rows,
    directions: Floats,
    means: Means | None,
    changes: Sequence[Change],
    slopes: bool,
    n_levels: int,
) -> Averages:
    """Sum the means after each change, or their slopes along it, over rows that are in memory.

    `directions` make the predictors from [1, predictors, offset]. The rows' codes number
    `n_levels` absorbed levels.
    """
    count, sign = len(directions), directions[0, -1]
    shape = (count, count) if means is None else means.at(np.zeros((count, 0)))[1].shape[:2]

    def of(batch: Sequence[Change]) -> list[Averages]:
        own = _Extended(rows, directions, batch)
        if means is None:
            found = _of_predictors(own, sign, slopes, n_levels)
        else:
            found = (_slopes if slopes else _predictions)(own, means, shape, sign, n_levels)
        if len(batch) == 1 or np.isfinite(found.gradients).all():
            return [found]
        return [each for change in batch for each in of([change])]  # an infinite column spoils all

    batches, load = [list[Change]()], 0
    for change in changes:
        is_free = not change.added and (slopes or means is None)
        if load >= _MOST_VECTORS:
            batches, load = [*batches, []], 0
        batches[-1].append(change)
        load += 0 if is_free else shape[0] * (count + 1)
    weights, *rest = zip(*(each for batch in batches for each in of(batch)), strict=True)
    values, gradients, by_level = map(np.concatenate, rest)
    return Averages(weights[0], values, gradients, by_level)
