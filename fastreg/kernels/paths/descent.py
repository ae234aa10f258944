"""Penalised least squares from columns: coordinate descent on the residuals, with extrapolation."""

import math
from typing import NamedTuple

import numpy as np

from fastreg.kernels.jit import IntVector, Matrix, ReadIntMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.paths.coordinate import Penalty, allowed_violation, best_move, within_bounds
from fastreg.kernels.vectors import RowNumbers, dot, subtract

MEMORY = 5  # sweeps from which a limit is extrapolated
_MOST_STEPS = 50
_MULTIPLIER = 6364136223846793005  # of a congruential generator (Knuth)
_RELAX = 1.3  # longer steps than each coordinate's best reach the joint minimum sooner


class Compressed(NamedTuple):
    """Columns times the roots of weights that sum to 1. They are centred only as they are used."""

    values: Vector
    starts: IntVector
    rows: RowNumbers  # not read for a column that has every row
    centres: Vector  # each column times the roots; zero without an intercept
    sum_sq: Vector  # centred
    is_gram: bool = False  # the columns are a Gram matrix's, and so the residuals are the scores


class BlockBases(NamedTuple):
    """Blocks of columns, each with coordinates θ in which its penalty is l1 ‖θ‖.

    Its Gram matrix is diagonal in them. All are empty if the penalty is on single columns.
    """

    members: IntVector  # block after block
    sizes: IntVector  # by column, of its block
    corners: IntVector  # by column, where its block's square matrices begin
    to_coefs: Vector  # T, with b = Tθ
    from_coefs: Vector  # U, with θ = Ub
    curvatures: Vector  # d, by column: the diagonal of TᵀXᵀXT
    work: Matrix  # (3, the largest size)


class Descent(NamedTuple):
    """A point. The last of `residuals` is a multiple of the roots, to be added to the others."""

    coef: Vector
    residuals: Vector
    active: IntVector  # scratch from here on
    order: IntVector  # of a sweep, as places in `active`; the last counts the cycles
    past_coefs: Matrix  # MEMORY + 1 vectors
    past_residuals: Matrix
    system: Matrix  # (MEMORY, MEMORY + 1)


def new_descent(width: int, n_rows: int) -> Descent:
    active, order = np.zeros((2, width + 1), np.int64)
    pasts = np.empty((MEMORY + 1, width)), np.empty((MEMORY + 1, n_rows + 1))
    return Descent(
        np.zeros(width), np.zeros(n_rows + 1), active, order, *pasts, np.zeros((MEMORY, MEMORY + 1))
    )


@inner
def move_column(columns: Compressed, j: int, value: float, point: Descent) -> None:
    residuals, step = point.residuals, value - point.coef[j]
    start, stop = np.uint64(columns.starts[j]), np.uint64(columns.starts[j + 1])
    point.coef[j] = value
    residuals[len(residuals) - 1] += step * columns.centres[j]
    if columns.starts[j + 1] - columns.starts[j] == len(residuals) - 1:
        subtract(residuals[:-1], step, columns.values[start:stop])
    else:
        for at in range(start, stop):
            residuals[columns.rows[at]] -= step * columns.values[at]


@inner
def column_score(columns: Compressed, j: int, residuals: ReadVector) -> float:
    if columns.is_gram:
        return residuals[j]
    start, stop = np.uint64(columns.starts[j]), np.uint64(columns.starts[j + 1])
    score = residuals[len(residuals) - 1] * columns.centres[j]
    if columns.starts[j + 1] - columns.starts[j] == len(residuals) - 1:
        return score + dot(columns.values[start:stop], residuals)
    for at in range(start, stop):
        score += columns.values[at] * residuals[columns.rows[at]]
    return score


@inner
def _coordinate(blocks: BlockBases, members: IntVector, k: int, coef: ReadVector) -> float:
    total, row = 0.0, blocks.corners[members[0]] + k * len(members)
    for i in range(len(members)):
        total += blocks.from_coefs[row + i] * coef[members[i]]
    return total


@inner
def _block_norm(targets: ReadVector, curvatures: ReadVector, weight: float) -> float:
    """Return ‖θ‖ at the minimum of Σ (dθ² / 2 − zθ) + w‖θ‖, for the targets z.

    It is the root t of Σ z² / (dt + w)² = 1, to which Newton's method rises from zero.
    """
    norm = 0.0
    for _ in range(_MOST_STEPS):
        total, slope = 0.0, 0.0
        for k in range(len(targets)):
            inverse = 1.0 / (curvatures[k] * norm + weight)
            total += (targets[k] * inverse) ** 2
            slope += (targets[k] * inverse) ** 2 * inverse * curvatures[k]
        step = total * (math.sqrt(total) - 1.0) / slope
        if not step > 1e-15 * norm:
            break
        norm += step
    return norm


@inner
def _visit_block(
    columns: Compressed, penalty: Penalty, blocks: BlockBases, lam: float, point: Descent,
    members: IntVector, least: float, relax: float,
) -> float:  # fmt: skip
    """Return a block's KKT violation, and move it to its minimum if that is above `least`."""
    size, corner, weight = len(members), blocks.corners[members[0]], lam * penalty.l1[members[0]]
    olds, targets, curvatures = blocks.work[0, :size], blocks.work[1, :size], blocks.work[2, :size]
    for k in range(size):
        olds[k], curvatures[k] = (
            _coordinate(blocks, members, k, point.coef),
            blocks.curvatures[members[k]],
        )
        targets[k] = olds[k] * curvatures[k]
    for i in range(size):
        score = column_score(columns, members[i], point.residuals)
        for k in range(size):
            targets[k] += score * blocks.to_coefs[corner + i * size + k] if curvatures[k] else 0.0
    norm, worst = _block_norm(targets, curvatures, weight) if weight else 1.0, 0.0
    for k in range(size):
        best = targets[k] * norm / (curvatures[k] * norm + weight) if curvatures[k] else 0.0
        allowed = allowed_violation(penalty, members[0], lam, targets[k])
        worst = max(worst, abs(best - olds[k]) * curvatures[k] / allowed)
        targets[k] = best + (relax - 1.0) * (best - olds[k]) if norm else 0.0
    for i in range(size if worst > least else 0):
        move_column(columns, members[i], dot(targets, blocks.to_coefs[corner + i * size :]), point)
    return worst


@inner
def _sweep(
    columns: Compressed, penalty: Penalty, blocks: BlockBases, lam: float, point: Descent,
    count: int, least: float, relax: float, seed: int,
) -> float:  # fmt: skip
    """Visit the first `count` of the active list, and return their worst KKT violation.

    Those whose violation is above `least` are moved, by steps that are `relax` times their best.
    An odd `seed` shuffles them.
    """
    worst, n_visits, k, order = 0.0, 0, 0, point.order
    while k < count:
        seed *= _MULTIPLIER
        place = ((seed >> 32) & 0xFFFFFFFF) * (n_visits + 1) >> 32 if seed else n_visits
        order[n_visits] = order[place]
        order[place], n_visits = k, n_visits + 1
        k += blocks.sizes[point.active[k]] if len(blocks.members) else 1
    for k in order[:n_visits]:
        j = point.active[k]
        if len(blocks.members):
            members = point.active[k : k + blocks.sizes[j]]
            worst = max(
                worst, _visit_block(columns, penalty, blocks, lam, point, members, least, relax)
            )
            continue
        score, coef = column_score(columns, j, point.residuals), point.coef[j]
        best, violation = best_move(penalty, j, lam, coef, score, columns.sum_sq[j])
        worst = max(worst, violation)
        if violation > least:
            further = within_bounds(penalty, j, best + (relax - 1.0) * (best - coef))
            move_column(columns, j, further if further * best > 0.0 else best, point)
    return worst


@inner
def _list_active(point: Descent, blocks: BlockBases, at_zero: bool, others: bool) -> int:
    """List the columns that are at zero, the others, or both. Blocks are listed whole."""
    count, k = 0, 0
    while k < len(blocks.members):
        size, is_zero = blocks.sizes[blocks.members[k]], True
        for i in range(size):
            point.active[count + i] = blocks.members[k + i]
            is_zero &= point.coef[blocks.members[k + i]] == 0.0
        count, k = count + size * (at_zero if is_zero else others), k + size
    for j in range(k, len(point.coef)):
        point.active[count] = j
        count += at_zero if point.coef[j] == 0.0 else others
    return count


@inner
def _block_cost(penalty: Penalty, blocks: BlockBases, point: Descent, count: int) -> float:
    total, k = 0.0, 0
    while k < count and len(blocks.members):
        members, sum_sq = point.active[k : k + blocks.sizes[point.active[k]]], 0.0
        for i in range(len(members)):
            sum_sq += _coordinate(blocks, members, i, point.coef) ** 2
        total, k = total + penalty.l1[members[0]] * math.sqrt(sum_sq), k + len(members)
    return total


@inner
def _remember(point: Descent, count: int, sweep: int) -> None:
    for k in range(count):
        point.past_coefs[sweep, k] = point.coef[point.active[k]]
    for i in range(len(point.residuals)):
        point.past_residuals[sweep, i] = point.residuals[i]


@inner
def _mixture(point: Descent, count: int) -> None:
    """Turn the past into steps, and put the mixture of them that is shortest in `system`."""
    past, system = point.past_coefs, point.system
    for sweep in range(MEMORY):
        subtract(past[sweep, :count], 1.0, past[sweep + 1])
        subtract(point.past_residuals[sweep], 1.0, point.past_residuals[sweep + 1])
        for other in range(sweep + 1):
            system[sweep, other] = system[other, sweep] = dot(past[sweep, :count], past[other])
        system[sweep, sweep] *= 1.0 + 1e-12
        system[sweep, MEMORY] = 1.0
    for sweep in range(MEMORY):
        for other in range(MEMORY):
            if other != sweep:
                subtract(
                    system[other],
                    system[other, sweep] / system[sweep, sweep],
                    system[sweep],
                )
    total = 0.0
    for sweep in range(MEMORY):
        system[sweep, MEMORY] /= system[sweep, sweep]
        total += system[sweep, MEMORY]
    for sweep in range(MEMORY):
        system[sweep, MEMORY] /= total


@inner
def _extrapolate(
    columns: Compressed,
    penalty: Penalty,
    blocks: BlockBases,
    lam: float,
    point: Descent,
    count: int,
) -> None:
    """Jump toward the limit of the last sweeps (Anderson's method), if that is downhill."""
    _mixture(point, count)
    coef, residuals, past = point.coef, point.residuals, point.past_coefs
    share, rise = 0.0, -_block_cost(penalty, blocks, point, count)
    for sweep in range(1, MEMORY):
        share += point.system[sweep - 1, MEMORY]
        subtract(past[MEMORY, :count], -share, past[sweep])
        subtract(residuals, -share, point.past_residuals[sweep])
    for k in range(count):
        j = point.active[k]
        before, after = coef[j], past[MEMORY, k]
        past[MEMORY, k], coef[j] = before, after
        if len(blocks.members):
            continue
        has_crossed = before * after <= 0.0 and penalty.l1[j] > 0.0
        allowed = within_bounds(penalty, j, 0.0 if has_crossed else after)
        if allowed != after:
            move_column(columns, j, allowed, point)
        growth = abs(coef[j]) - abs(before)
        if penalty.power != 1.0:
            growth = (abs(coef[j]) ** penalty.power - abs(before) ** penalty.power) / penalty.power
        rise += penalty.l1[j] * growth + penalty.l2[j] * (coef[j] ** 2 - before**2) / 2
    old, n_rows = point.past_residuals[MEMORY], len(residuals) - 1
    rise, growth = rise + _block_cost(penalty, blocks, point, count), 0.0
    if columns.is_gram:
        for k in range(count):
            j = point.active[k]
            growth -= (coef[j] - past[MEMORY, k]) * (residuals[j] + old[j])
    else:
        growth = dot(residuals[:n_rows], residuals) - dot(old[:n_rows], old)
        growth -= residuals[n_rows] ** 2 - old[n_rows] ** 2
    if not 2 * lam * rise + growth < 0.0:
        for k in range(count):
            coef[point.active[k]] = past[MEMORY, k]
        for i in range(len(residuals)):
            residuals[i] = old[i]


@kernel
def minimise_columns(
    columns: Compressed, penalty: Penalty, blocks: BlockBases, lam: float, n_cycles: int,
    point: Descent,
) -> float:  # fmt: skip
    """Move `point` toward the minimum of ‖y − Xb‖² / 2 + penalty, and return its KKT violation.

    Each of at most `n_cycles` makes MEMORY sweeps of coordinate descent on the active set, and
    extrapolates them by Anderson's method (Bertrand and Massias 2021). With none, it only measures.
    """
    relax, worst = _RELAX if penalty.power == 1.0 else 1.0, math.inf
    if not n_cycles:
        count = _list_active(point, blocks, True, True)
        worst = _sweep(columns, penalty, blocks, lam, point, count, math.inf, 1.0, 0)
    for _ in range(n_cycles):
        count = _list_active(point, blocks, True, False)
        _sweep(columns, penalty, blocks, lam, point, count, 1.0 * (penalty.power <= 1.0), 1.0, 0)
        count = _list_active(point, blocks, False, True)
        # In a fixed order, columns that share a direction can take hundreds of times as long.
        point.order[-1] += 2
        seed = point.order[-1] + 1
        for sweep in range(MEMORY):
            _remember(point, count, sweep)
            worst = _sweep(columns, penalty, blocks, lam, point, count, 0.0, relax, seed)
            if worst <= 1.0:
                break
        if worst > 1.0:
            _remember(point, count, MEMORY)
            _extrapolate(columns, penalty, blocks, lam, point, count)
            continue
        count = _list_active(point, blocks, True, True)
        worst = _sweep(columns, penalty, blocks, lam, point, count, 1.0, 1.0, 0)
        if worst <= 1.0:  # nothing moved, so every KKT violation was measured at this point
            break
    return worst if math.isfinite(dot(point.residuals, point.residuals)) else math.inf


@kernel
def carry_on(
    columns: Compressed, penalty: Penalty, ratio: float, last_coef: ReadVector, stops: bool,
    point: Descent,
) -> None:  # fmt: skip
    """Continue the path's last stretch `ratio` times as far. If it `stops`, none crosses zero."""
    for j in range(len(point.coef) if ratio else 0):
        if point.coef[j] != 0.0:
            guess = point.coef[j] + ratio * (point.coef[j] - last_coef[j])
            guess = 0.0 if stops and guess * point.coef[j] <= 0.0 else guess
            move_column(columns, j, within_bounds(penalty, j, guess), point)


@kernel
def fill_block_grams(
    columns: Compressed, members: ReadIntMatrix, point: Descent, out: Matrix
) -> None:
    """Put the Gram matrix of each row of `members` in a row of `out`. `point` is scratch."""
    size = members.shape[1]
    point.residuals[:] = 0.0
    for block in range(len(members)):
        for i in range(size):
            j = members[block, i]
            point.coef[j] = 0.0
            move_column(columns, j, -1.0, point)
            for k in range(i + 1):
                product = column_score(columns, members[block, k], point.residuals)
                out[block, i * size + k] = out[block, k * size + i] = product
            move_column(columns, j, 0.0, point)
