"""Regression quantiles: the pass that sets aside rows far from a fit, and the simplex method.

The loss is Σ wᵢ eᵢ ψ(eᵢ), where ψ is τ above zero and τ − 1 below.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fastreg.kernels.glm.scoring import add_dense_scores, add_sparse_score
from fastreg.kernels.jit import (
    IntMatrix,
    IntVector,
    Matrix,
    ReadMatrix,
    ReadVector,
    Vector,
    inner,
    kernel,
    reduction,
)
from fastreg.kernels.rows.chunk import BLOCK_ROWS, SPARE, WEIGHT, Chunk, Scratch
from fastreg.kernels.rows.pack import pack
from fastreg.kernels.rows.picking import copy_row
from fastreg.kernels.rows.project import combine, combine_sparse
from fastreg.kernels.vectors import dot, subtract

ABOVE, BELOW, GRADIENT = range(3)  # rows of the sums
RISE, RESIDUALS, LENGTHS, N_TOTALS = (
    0,
    1,
    3,
    5,
)  # two totals have a place for each side
FREE, STUCK = -1, -2  # in a basis, in place of a row
_NO_SPEED, _NO_GAIN = 1e-10, 1e-9  # for each unit of an edge's length


class Band(NamedTuple):
    """A row is in the band if its residual is within `limit` times its length."""

    tau: float
    limit: float
    lengths: Vector
    before: Vector  # all rows' residuals
    after: Vector


@reduction
def _sort_rows(band: Band, row: int, count: int, block: Matrix, totals: Vector) -> None:
    """Turn the changes in the first spare slot into the vectors that the sums need."""
    spare, tau, limit = len(block) - SPARE, band.tau, band.limit
    above, below, gradient = block[spare + ABOVE], block[spare + BELOW], block[spare + GRADIENT]
    weights, lengths = block[len(block) - WEIGHT], band.lengths[row:]
    before, after = band.before[row:], band.after[row:]
    rise = 0.0
    for i in range(count):
        old, new = before[i], before[i] - above[i]
        crossing = abs(new) if (old < 0.0) != (new < 0.0) else 0.0
        rise += weights[i] * (crossing - above[i] * (tau - 1.0 if old < 0.0 else tau))
        after[i] = new
    for i in range(count):
        above[i] = weights[i] if after[i] > limit * lengths[i] else 0.0
        below[i] = weights[i] if after[i] < -limit * lengths[i] else 0.0
    for i in range(count):
        gradient[i] = weights[i] * (tau - 1.0 if after[i] < 0.0 else tau)
    totals[RISE] += rise
    for side in range(2):
        totals[RESIDUALS + side] += dot(block[spare + side, :count], after)
        totals[LENGTHS + side] += dot(block[spare + side, :count], lengths)


@kernel
def split_rows(
    chunk: Chunk,
    shift: ReadVector,
    steps: ReadMatrix,
    band: Band,
    scratch: Scratch,
    sums: Matrix,
    totals: Vector,
    places: IntVector,
    picked: Matrix,
) -> tuple[int, int]:
    """Move the residuals by a step, add up the rows on each side of the band, and copy the rest.

    `steps` and `sums` are (TILE, slots), and only the first step is not zero. Rows of the band go
    to `places`, and to `picked` while it has room. Without places, only the residuals are found.
    Returns the chunk's hash and the number of rows in the band.
    """
    block, checksum, n_found = scratch.block, 0, 0
    spare, has_sparse = len(block) - SPARE, len(chunk.entry_starts) > 0
    weights, above, below = block[len(block) - WEIGHT], block[spare + ABOVE], block[spare + BELOW]
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, first = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, shift, False, scratch)
        combine(scratch, count, steps, 0, 0, chunk.n_dense - 1)
        if has_sparse:
            combine_sparse(chunk, first, count, steps, 0, block)
        _sort_rows(band, row, count, block, totals)
        if not len(places):
            continue
        add_dense_scores(block, count, chunk.n_dense, sums)
        for k in range(3 if has_sparse else 0):
            add_sparse_score(chunk, first, count, block[spare + k], sums[k])
        earlier = n_found
        for i in range(count):
            places[n_found] = row + i
            n_found += above[i] + below[i] < weights[i]
        for k in range(earlier, min(n_found, len(picked))):
            copy_row(block, places[k] - row, picked[k])
    return checksum, n_found


class Tableau(NamedTuple):
    """m rows of p columns, the dense ones first, and a vertex: a fit through p of the rows."""

    dense: Matrix  # (columns, m)
    starts: IntVector  # the other columns, in CSR form; empty if there are none
    columns: IntVector
    values: Vector
    weights: Vector
    residuals: Vector
    sides: Vector  # ψ, or zero for a row of the basis
    basis: IntVector  # its rows; while j is FREE, coefficient j is held in the place of one
    constraints: Matrix  # (p, p): those rows' values
    edges: Matrix  # its inverse, transposed: edge j moves only row j of the basis
    moved: Vector  # the change in the coefficients so far
    preference: Vector  # of several optima, the one that is least along this is taken
    vectors: Matrix  # (2, m) of space
    short: Matrix  # (2, p)
    lists: IntMatrix  # (3, m + 1)


@inner
def _add_row(table: Tableau, i: int, factor: float, out: Vector) -> None:
    for j in range(len(table.dense)):
        out[j] += factor * table.dense[j, i]
    if len(table.starts):
        for at in range(table.starts[i], table.starts[i + 1]):
            out[table.columns[at]] += factor * table.values[at]


@inner
def _set_side(table: Tableau, i: int, side: float) -> None:
    _add_row(table, i, table.weights[i] * (side - table.sides[i]), table.short[0])
    table.sides[i] = side


@inner
def _choose_edge(table: Tableau, tau: float, rounding: float) -> tuple[int, float, float]:
    """Return an edge, its sign, and how steeply the loss falls along it; -1 at the optimum.

    FREE edges come first, then the steepest, and last the flat ones that `preference` favours.
    """
    best, best_sign, best_fall, best_rank, best_rate = -1, 0.0, 0.0, 0, 0.0
    for j in range(len(table.basis)):
        edge, row = table.edges[j], table.basis[j]
        pull, weight = dot(edge, table.short[0]), table.weights[row] if row >= 0 else 0.0
        up, down, length = (
            pull - weight * (1.0 - tau),
            -pull - weight * tau,
            math.sqrt(dot(edge, edge)),
        )
        sign, fall, rank = 1.0 if up > down else -1.0, max(up, down), 0
        if row == FREE:
            rank = 3
        elif row != STUCK and fall > rounding * length:
            rank = 2
        elif row != STUCK and fall >= -rounding * length:
            rank = 1 if sign * dot(edge, table.preference) < -_NO_GAIN * length else 0
        if rank > best_rank or (rank and rank == best_rank and fall / length > best_rate):
            best, best_sign, best_rank, best_rate = j, sign, rank, fall / length
            best_fall = fall - rounding * length
    return best, best_sign, best_fall


@inner
def _find_crossings(table: Tableau, edge: ReadVector, sign: float) -> int:
    """Find how fast each residual falls, and list the rows that will cross zero, and when."""
    speeds, times, found, count = table.vectors[0], table.vectors[1], table.lists[0], 0
    for i in range(len(speeds)):
        speeds[i] = 0.0
    for j in range(len(table.dense)):
        subtract(speeds, -sign * edge[j], table.dense[j])
    for i in range(len(table.starts) - 1):
        for at in range(table.starts[i], table.starts[i + 1]):
            speeds[i] += sign * table.values[at] * edge[table.columns[at]]
    least, residuals, sides = _NO_SPEED * math.sqrt(dot(edge, edge)), table.residuals, table.sides
    for i in range(len(speeds)):
        speed = speeds[i] if abs(speeds[i]) > least else 0.0
        speeds[i], times[i] = speed, residuals[i] / speed
    for i in range(len(speeds)):
        found[count] = i
        count += sides[i] * speeds[i] > 0.0
    return count


@inner
def _go_downhill(table: Tableau, tau: float, count: int, fall: float) -> int:
    """Return the row at which the loss stops falling, and change the sides of those before it.

    That is a weighted median of the times (Barrodale and Roberts 1973), found by selection.
    """
    speeds, times, weights = table.vectors[0], table.vectors[1], table.weights
    rows, sooner, later = table.lists[0], table.lists[1], table.lists[2]
    n_samples = 8
    while True:
        chosen = rows[count // 2]
        for k in range(n_samples):  # few rows are crossed, so start from an early time
            if times[rows[k * count // n_samples]] < times[chosen]:
                chosen = rows[k * count // n_samples]
        time, n_sooner, n_later, mass = times[chosen], 0, 0, 0.0
        for k in range(count):
            sooner[n_sooner] = later[n_later] = i = rows[k]
            is_sooner = (times[i] < time) | ((times[i] == time) & (i < chosen))
            n_sooner += is_sooner
            n_later += (not is_sooner) & (i != chosen)
        for k in range(n_sooner):
            mass += weights[sooner[k]] * abs(speeds[sooner[k]])
        if n_sooner and mass >= fall:
            rows, sooner, count = sooner, rows, n_sooner
            continue
        for k in range(n_sooner):
            _set_side(table, sooner[k], tau - 1.0 if table.sides[sooner[k]] > 0.0 else tau)
        fall -= mass + weights[chosen] * abs(speeds[chosen])
        if fall <= 0.0 or not n_later:
            return chosen
        _set_side(table, chosen, tau - 1.0 if table.sides[chosen] > 0.0 else tau)
        rows, later, count, n_samples = later, rows, n_later, n_samples // 2


@inner
def _exchange(table: Tableau, j: int, entering: int) -> None:
    row, edge = table.constraints[j], table.edges[j]
    for k in range(len(row)):
        row[k] = 0.0
    _add_row(table, entering, 1.0, row)
    inverse = 1.0 / dot(edge, row)
    for k in range(len(row)):
        edge[k] *= inverse
    for k in range(len(row)):
        along = dot(table.edges[k], row)
        if k != j and along != 0.0:
            subtract(table.edges[k], along, edge)
    table.basis[j] = entering


@kernel
def pivot(table: Tableau, tau: float, rounding: float, most: int) -> int:
    """Go from vertex to vertex, and return how many steps that took, which is at most `most`.

    `rounding` is that of the gradient Σ wψz, which is found afresh and then kept up to date.
    """
    gradient, pulls = table.short[0], table.vectors[0]
    for i in range(len(pulls)):
        pulls[i] = table.weights[i] * table.sides[i]
    for j in range(len(gradient)):
        gradient[j] = dot(pulls, table.dense[j]) if j < len(table.dense) else 0.0
    for i in range(len(table.starts) - 1):
        for at in range(table.starts[i], table.starts[i + 1]):
            gradient[table.columns[at]] += pulls[i] * table.values[at]
    for n_steps in range(most):
        j, sign, fall = _choose_edge(table, tau, rounding)
        if j < 0:
            return n_steps
        count = _find_crossings(table, table.edges[j], sign)
        if not count:  # no row depends on this edge
            if table.basis[j] != FREE:
                return n_steps
            table.basis[j] = STUCK
            continue
        entering = _go_downhill(table, tau, count, fall)
        distance = max(table.vectors[1, entering], 0.0)
        subtract(table.residuals, distance, table.vectors[0])
        subtract(table.moved, -sign * distance, table.edges[j])
        if table.basis[j] >= 0:
            _set_side(table, table.basis[j], tau - 1.0 if sign > 0.0 else tau)
        _set_side(table, entering, 0.0)
        table.residuals[entering] = 0.0
        _exchange(table, j, entering)
    return most
