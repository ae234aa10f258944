"""A penalised GLM's whole path on few rows, in one call: Python would be the whole cost.

It is the proximal Newton method of penalised/proximal_newton.py, with the same KKT certificate. A
pass is so cheap here that each one takes the Hessian anew.
"""

import math
from typing import NamedTuple

from fastreg.kernels.glm.families import KernelFamily
from fastreg.kernels.glm.scoring import DEVIANCE, INFORMATION, Sums, add_scoring
from fastreg.kernels.jit import IntVector, Matrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.paths.active_cholesky import ActiveSet
from fastreg.kernels.paths.coordinate import Penalty
from fastreg.kernels.paths.gram_lasso import Iterate, trace_gram
from fastreg.kernels.rows.chunk import Chunk, Scratch

LEAST_CURVATURE = 1e-12
_MOST_ROUNDS = 12


class CompiledLoss(NamedTuple):
    """Half the deviance over `divisor`. A column is shifted, less its lead, times `inverse`."""

    model: KernelFamily
    shift: Vector  # by slot
    offset: Vector
    slots: IntVector  # of the predictors
    leads: Vector
    inverse: Vector
    divisor: float
    intercept: bool


class Room(NamedTuple):
    """Working space."""

    scratch: Scratch
    sums: Sums
    by_slot: Vector
    gram: Matrix  # of the standardised columns, centred under the working weights
    point: Iterate
    support: ActiveSet


class Answers(NamedTuple):
    """A row for each λ, the intercept first."""

    coefs: Matrix
    scores: Matrix
    losses: Vector
    violations: Vector


@inner
def _product(products: Matrix, first: int, second: int) -> float:
    return products[max(first, second), min(first, second)]


@inner
def _measure(chunk: Chunk, loss: CompiledLoss, coef: Vector, room: Room, score: Vector) -> int:
    """Fill in the score and the Hessian at `coef`, and return the rows' hash."""
    products, by_slot, inverse, slots = room.sums.gram, room.by_slot, loss.inverse, loss.slots
    by_slot[0], room.sums.totals[DEVIANCE] = coef[0], 0.0
    for j in range(len(slots)):
        by_slot[slots[j]] = coef[j + 1] * inverse[j]
        by_slot[0] -= by_slot[slots[j]] * loss.leads[j]
    for j in range(len(products)):
        for k in range(len(products)):
            products[j, k] = 0.0
    checksum = add_scoring(
        chunk,
        loss.shift,
        by_slot,
        loss.offset,
        loss.model,
        INFORMATION,
        room.scratch,
        room.sums,
        room.sums.gram[:0],
    )
    last = chunk.n_dense - 1
    score[0] = products[last, 0] / loss.divisor
    for j in range(len(slots)):
        scale = inverse[j] / loss.divisor
        mean = products[slots[j], 0] / products[0, 0] if loss.intercept else 0.0
        score[j + 1] = (
            _product(products, last, slots[j]) - products[last, 0] * loss.leads[j]
        ) * scale
        for k in range(j + 1):
            centred = _product(products, slots[j], slots[k]) - mean * products[slots[k], 0]
            room.gram[j, k] = room.gram[k, j] = centred * scale * inverse[k]
        if scale > 0.0:
            room.gram[j, j] = max(room.gram[j, j], LEAST_CURVATURE)
    return checksum


@inner
def _step(
    loss: CompiledLoss, penalty: Penalty, lam: ReadVector, coef: Vector, score: Vector, room: Room,
    trial: Matrix, violation: Vector,
) -> float:  # fmt: skip
    """Put the model's minimum in `trial[0]`, and return the longest move but the first."""
    products, point = room.sums.gram, room.point
    lead = loss.divisor / products[0, 0] if loss.intercept else 0.0
    for j in range(len(loss.slots)):
        mean = (products[loss.slots[j], 0] / products[0, 0] - loss.leads[j]) * loss.inverse[j]
        room.by_slot[loss.slots[j]] = mean if loss.intercept else 0.0
        point.coef[j] = coef[j + 1]
        point.score[j] = score[j + 1] - room.by_slot[loss.slots[j]] * score[0]
    trace_gram(room.gram, penalty, lam, point, room.support, trial, violation)
    constant, longest = coef[0] + score[0] * lead, 0.0
    for j in range(len(loss.slots)):
        trial[0, j + 1] = point.coef[j]
        constant -= (point.coef[j] - coef[j + 1]) * room.by_slot[loss.slots[j]]
        longest = max(longest, abs(point.coef[j] - coef[j + 1]))
    trial[0, 0] = constant
    return longest


@inner
def _cost(penalty: Penalty, coef: Vector) -> float:
    total = 0.0
    for j in range(len(penalty.l1)):
        total += penalty.l1[j] * abs(coef[j + 1]) + penalty.l2[j] * coef[j + 1] ** 2 / 2
    return total


@kernel
def follow_path(
    chunk: Chunk, loss: CompiledLoss, penalty: Penalty, lambdas: ReadVector, least_slack: float,
    start: Matrix, room: Room, answers: Answers,
) -> tuple[int, int]:  # fmt: skip
    """Go from the point in `start`, which is overwritten, to each λ in turn, for a power of 1.

    Return how many were solved before a step went uphill or too slowly, and the rows' hash.
    """
    trial, value, checksum = start[0], math.inf, 0
    for k in range(len(lambdas)):
        coef, score, violation = answers.coefs[k], answers.scores[k], answers.violations[k : k + 1]
        lam, objective, before = lambdas[k : k + 1], math.inf, math.inf
        allowed = min(lam[0] * least_slack, penalty.most_slack) + 1e-14
        for n_rounds in range(_MOST_ROUNDS + 1):
            is_known = k > 0 and n_rounds == 0
            for j in range(len(coef)):
                coef[j] = answers.coefs[k - 1, j] if is_known else trial[j]
                score[j] = answers.scores[k - 1, j] if is_known else 0.0
            if not is_known:
                checksum = _measure(chunk, loss, coef, room, score)
                value = room.sums.totals[DEVIANCE] / (2 * loss.divisor)
            found = value + lam[0] * _cost(penalty, coef)
            if n_rounds == _MOST_ROUNDS or not found <= objective * (1 + 1e-12) + 1e-14:
                return k, checksum
            longest = _step(loss, penalty, lam, coef, score, room, start, violation)
            size = max(longest, abs(trial[0] - coef[0]))
            if not (violation[0] <= 1.0 and math.isfinite(trial[0])):
                return k, checksum
            if (longest == 0.0 and size <= allowed) or before <= size < 1e-10:
                break
            objective, before = found, size
        answers.losses[k] = value
    return len(lambdas), checksum
