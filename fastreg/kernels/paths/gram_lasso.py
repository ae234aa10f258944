"""Penalised least squares from the Gram matrix, by an active-set Newton method.

Coordinate moves let columns in. Among the columns that are in, the objective is quadratic, so
Newton's step solves it however correlated they are. Where the kept factor is not exact, as when a
ridge penalty changes, the steps are those of preconditioned conjugate gradients.
"""

import math
from typing import NamedTuple

from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.paths.active_cholesky import (
    SIZE,
    WASTED,
    ActiveSet,
    match_support,
    solve_support,
)
from fastreg.kernels.paths.coordinate import Penalty, best_move, onward_ratio, within_bounds
from fastreg.kernels.vectors import GROUP, dot, subtract, subtract_vectors

N_WORK_VECTORS = 8
_CURVATURES, _DOWNHILL, _DIRECTION, _CHANGE, _DIAGONAL, _SPREAD, _LAST_SCORE, _FREE = range(8)
_EAGER_ROUNDS, _MOST_ROUNDS = 10, 2000
_NOISE = 1e-15  # of one cross-product
_MOST_DAMPED = 1e-9  # the score that damping may hide before it counts as a KKT violation
_CANCELLED = 1e-6  # the share of a squared length below which what is left is inexact
_CACHED_COLUMNS = 512  # beyond which the time goes to fetching the cross-products


class Iterate(NamedTuple):
    """A point, which every move keeps true to: score = X'y - gram @ coef."""

    coef: Vector
    score: Vector
    work: Matrix  # N_WORK_VECTORS, each as long as the support's


@inner
def _damping(point: Iterate, j: int) -> float:
    """Return a ridge as small as rounding, without which a singular matrix may have no minimum."""
    return _NOISE * math.sqrt(len(point.coef)) * point.work[_DIAGONAL, j]


@inner
def _is_free(penalty: Penalty, j: int, coef: float) -> bool:
    return coef != 0.0 and penalty.lower[j] < coef < penalty.upper[j]


@inner
def _rests(penalty: Penalty, j: int, lam: float, coef: float, score: float) -> bool:
    """Say whether a lasso plainly keeps this coefficient at zero."""
    is_pulled = coef != 0.0 or penalty.power != 1.0 or not abs(score) <= lam * penalty.l1[j]
    return not is_pulled and penalty.lower[j] <= 0.0 <= penalty.upper[j]


@inner
def _wall(penalty: Penalty, j: int, coef: float, speed: float) -> float:
    """Return where a moving coefficient must stop: at a bound, or at the penalty's corner."""
    if speed * coef < 0.0 and penalty.power <= 1.0 and penalty.l1[j] > 0.0:
        return within_bounds(penalty, j, 0.0)
    return penalty.upper[j] if speed > 0.0 else penalty.lower[j]


@inner
def _measure(penalty: Penalty, lam: float, point: Iterate) -> tuple[float, float]:
    """Return the worst KKT violation of the free coefficients, and of the others."""
    inside, outside = 0.0, 0.0
    for j in range(len(point.coef)):
        coef = point.coef[j]
        score = point.score[j] - _damping(point, j) * coef
        if not _rests(penalty, j, lam, coef, score):
            violation = best_move(penalty, j, lam, coef, score, point.work[_DIAGONAL, j])[1]
            if not math.isfinite(violation + score):
                return math.inf, math.inf
            if _is_free(penalty, j, coef):
                inside = max(inside, violation)
            else:
                outside = max(outside, violation)
    return inside, outside


@inner
def _sweep(
    gram: ReadMatrix, penalty: Penalty, lam: float, least_violation: float, point: Iterate
) -> None:
    """Move the coefficients whose KKT violation is larger; for a lasso, only those not free."""
    coef, score = point.coef, point.score
    for j in range(len(coef)):
        is_left = penalty.power == 1.0 and _is_free(penalty, j, coef[j])
        if not (is_left or _rests(penalty, j, lam, coef[j], score[j])):
            best, violation = best_move(
                penalty, j, lam, coef[j], score[j], point.work[_DIAGONAL, j]
            )
            if violation > least_violation:
                subtract(score, best - coef[j], gram[j])
                coef[j] = best


@inner
def _penalty_derivatives(penalty: Penalty, j: int, lam: float, coef: float) -> tuple[float, float]:
    """Return the penalty's slope, and the curvature of a parabola that stays above it."""
    pull, curvature = math.copysign(lam * penalty.l1[j], coef), lam * penalty.l2[j]
    if penalty.power != 1.0:
        pull *= abs(coef) ** (penalty.power - 1.0)
    return pull + curvature * coef, curvature + (pull / coef if penalty.power > 1.0 else 0.0)


@inner
def _find_change(gram: ReadMatrix, point: Iterate, support: ActiveSet) -> None:
    """Find how the scores change along the direction, reading half of `gram` if that is less."""
    size, width = support.counts[SIZE], len(point.coef)
    direction, change = point.work[_DIRECTION, :size], point.work[_CHANGE, :width]
    spread = point.work[_SPREAD, :width]
    for j in range(width):
        change[j] = spread[j] = 0.0
    if width <= _CACHED_COLUMNS or 3 * size < 2 * width:
        subtract_vectors(change, 0, direction, gram, support.members)
        return
    for i in range(size):
        spread[support.members[i]] += direction[i]
    for first in range(0, width, GROUP):
        stop = min(first + GROUP, width)
        subtract_vectors(change, stop, spread[first:stop], gram, support.numbers[first:stop])
        for j in range(first, stop):
            change[j] -= dot(spread[first:], gram[j, first:])


@inner
def _follow(gram: ReadMatrix, penalty: Penalty, point: Iterate, support: ActiveSet) -> float:
    """Go downhill along the direction, leaving each coefficient that reaches its wall there.

    Returns the length of the step that the first stretch asked for.
    """
    size, members, coef, work = support.counts[SIZE], support.members, point.coef, point.work
    direction, downhill, curvatures = work[_DIRECTION, :size], work[_DOWNHILL], work[_CURVATURES]
    change, first_length = work[_CHANGE, : len(coef)], 0.0
    found_at = math.inf
    for stretch in range(size):
        # Along dependent columns the direction is huge, and leaves its rounding in `change`.
        sum_sq = dot(direction, direction)
        if sum_sq < _CANCELLED * found_at:
            _find_change(gram, point, support)
            found_at = sum_sq
        slope, curvature, room = 0.0, 0.0, math.inf
        for i in range(size):
            j, speed = members[i], direction[i]
            slope += speed * downhill[i]
            curvature += speed * (curvatures[j] * speed - change[j])
            distance = abs(_wall(penalty, j, coef[j], speed) - coef[j])
            if distance < room * abs(speed):
                room = distance / abs(speed)
        length = slope / curvature if curvature > 0.0 else math.inf
        first_length = first_length if stretch else length
        step = min(length, room)
        if not (slope > 0.0 and step < math.inf):
            break
        subtract(point.score, -step, change)
        for i in range(size):
            j, move = members[i], step * direction[i]
            wall = _wall(penalty, j, coef[j], move)
            coef[j] = wall if abs(move) >= (1 - 1e-15) * abs(wall - coef[j]) else coef[j] + move
            downhill[i] += step * (change[j] - curvatures[j] * direction[i])
        if length < room:
            break
        for i in range(size):
            if direction[i] != 0.0 and not _is_free(penalty, members[i], coef[members[i]]):
                subtract(change, -direction[i], gram[members[i]])
                direction[i] = 0.0
    return first_length


@inner
def _minimise(
    gram: ReadMatrix, penalty: Penalty, lam: float, point: Iterate, support: ActiveSet
) -> float:
    coef, work, last_fall = point.coef, point.work, 0.0
    direction, downhill, newton = work[_DIRECTION], work[_DOWNHILL], support.vectors[0]
    for turn in range(_MOST_ROUNDS + 2 * len(coef)):
        inside, outside = _measure(penalty, lam, point)
        if not 1.0 < max(inside, outside) < math.inf:
            return max(inside, outside)
        # Letting columns in before the others have settled saves steps, but can zigzag.
        if penalty.power != 1.0 or inside <= (outside if turn < _EAGER_ROUNDS else 1.0):
            _sweep(gram, penalty, lam, 0.5 * (penalty.power <= 1.0), point)
            last_fall = 0.0
        for j in range(len(coef)):
            work[_FREE, j] = _is_free(penalty, j, coef[j])
            if work[_FREE, j]:
                pull, curvature = _penalty_derivatives(penalty, j, lam, coef[j])
                work[_CURVATURES, j] = curvature + _damping(point, j)
                work[_CHANGE, j] = point.score[j] - pull - _damping(point, j) * coef[j]
        if match_support(support, gram, work[_CURVATURES], work[_FREE, : len(coef)]):
            last_fall = 0.0
        size, fall = support.counts[SIZE], 0.0
        for i in range(size):
            is_hole = support.inverse[i] == 0.0
            downhill[i] = newton[i] = 0.0 if is_hole else work[_CHANGE, support.members[i]]
        solve_support(support)
        for i in range(size):
            fall += newton[i] * downhill[i]
        for i in range(size):
            direction[i] = newton[i] + (fall / last_fall * direction[i] if last_fall else 0.0)
        length = _follow(gram, penalty, point, support)
        if last_fall or abs(length - 1.0) > 1e-3:
            support.counts[WASTED] += 1
        last_fall = fall
    return max(_measure(penalty, lam, point))


@inner
def _carry_on(
    gram: ReadMatrix, penalty: Penalty, ratio: float, last_coef: ReadVector, point: Iterate
) -> None:
    """Continue the path's last stretch `ratio` times as far, stopping coefficients at zero."""
    coef, score, last_score = point.coef, point.score, point.work[_LAST_SCORE]
    for j in range(len(coef)):
        score[j], last_score[j] = score[j] + ratio * (score[j] - last_score[j]), score[j]
    for j in range(len(coef) if ratio else 0):
        guess = coef[j] + ratio * (coef[j] - last_coef[j])
        coef[j] = within_bounds(penalty, j, guess if guess * coef[j] > 0.0 else 0.0)
        if guess != coef[j]:
            subtract(score, coef[j] - guess, gram[j])


@kernel
def trace_gram(
    gram: ReadMatrix,
    penalty: Penalty,
    lambdas: ReadVector,
    point: Iterate,
    support: ActiveSet,
    coefs: Matrix,
    violations: Vector,
) -> None:
    """Minimise bᵀ gram b / 2 − bᵀXᵀy + penalty at each λ in turn, moving `point` there.

    `gram` is at least (p, p). `coefs` is (λ, p), and `violations` gets each solution's KKT
    violation over its tolerance. Each λ starts on the straight line through the last two solutions.
    """
    for j in range(len(point.coef)):
        point.work[_DIAGONAL, j] = gram[j, j]
    for k in range(len(lambdas)):
        _carry_on(gram, penalty, onward_ratio(penalty, lambdas, k), coefs[max(k - 2, 0)], point)
        violations[k] = _minimise(gram, penalty, lambdas[k], point, support)
        for j in range(len(point.coef)):
            coefs[k, j] = point.coef[j]
            violations[k] = max(
                violations[k], _damping(point, j) * abs(point.coef[j]) / _MOST_DAMPED
            )
