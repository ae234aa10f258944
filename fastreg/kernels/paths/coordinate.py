"""What a penalty asks of one coefficient. Every path solver moves and stops by these rules."""

import math
from typing import NamedTuple

from fastreg.kernels.jit import (
    Matrix,
    ReadMatrix,
    ReadVector,
    Vector,
    inlined,
    inner,
    kernel,
    reduction,
)

EXACT_TOL = 1e-7  # the default for Newton's method
LEAST_STONE = 1e-6  # of the largest λ; below it, no stepping stones are laid
WEAK = 1e-5  # a penalty on a unit column that may leave nearly dependent ones undamped
_ROUNDING = 2e-15
_NEGLIGIBLE = -230.0  # the logarithm of a coefficient whose powers could overflow
_MOST_STEPS = 100


class Penalty(NamedTuple):
    """λ Σⱼ (l1ⱼ |bⱼ|^power / power + l2ⱼ bⱼ² / 2) within bounds, and how closely to solve for it.

    Scores are those of columns and a response of about unit length.
    """

    l1: Vector
    l2: Vector
    slack: Vector  # times lam, how far a score may be from its optimum
    lower: Vector
    upper: Vector
    most_slack: float
    power: float


@inner
def within_bounds(penalty: Penalty, j: int, coef: float) -> float:
    return min(max(coef, penalty.lower[j]), penalty.upper[j])


@inner
def allowed_violation(penalty: Penalty, j: int, lam: float, target: float) -> float:
    return min(lam * penalty.slack[j], penalty.most_slack) + _ROUNDING * (1.0 + abs(target))


@inlined
def entry_score(weight: float, power: float) -> float:
    """Return the score beyond which a unit column leaves zero, for a power below 1."""
    jump = (2 * weight * (1 - power) / power) ** (1 / (2 - power))
    return jump * (2 - power) / (2 * (1 - power))


@inner
def _bridge_minimum(target: float, weight: float, power: float) -> float:
    """Minimise (b - target)^2 / 2 + weight * b^power / power, for a positive target."""
    log_size = math.log(target)
    if power > 1.0:
        log_size = min(log_size, math.log(target / weight) / (power - 1.0))
    elif target <= entry_score(weight, power) * (1.0 + 1e-12):
        return 0.0
    # The derivative is convex in log(b), so Newton's method descends to its largest root.
    for _ in range(_MOST_STEPS):
        if log_size < _NEGLIGIBLE:
            return 0.0
        size, pull = math.exp(log_size), weight * math.exp((power - 1.0) * log_size)
        step = (size + pull - target) / (size + (power - 1.0) * pull)
        if not step > 1e-9:
            return size * (1.0 - step)
        log_size -= step
    return math.exp(log_size)


@inner
def best_move(
    penalty: Penalty, j: int, lam: float, coef: float, score: float, sum_sq: float
) -> tuple[float, float]:
    """Return the best value of coefficient j, and its KKT violation over the tolerance.

    `score` is xⱼᵀr and `sum_sq` is xⱼᵀxⱼ. For a power of 1 the best value is the soft threshold
    S(score + sum_sq · coef, λ l1ⱼ) / (sum_sq + λ l2ⱼ) (Friedman, Hastie and Tibshirani 2010).
    """
    target, weight = score + sum_sq * coef, lam * penalty.l1[j]
    curvature = sum_sq + lam * penalty.l2[j]
    size = abs(target)
    if penalty.power == 1.0 or weight == 0.0:
        size = max(size - weight, 0.0) / curvature
    elif size > 0.0:
        size = _bridge_minimum(size / curvature, weight / curvature, penalty.power)
    free = math.copysign(size, target) if size > 0.0 and sum_sq > 0.0 else 0.0
    best = within_bounds(penalty, j, free)
    if penalty.power < 1.0 and best != free:  # a bound may stop it short of the second minimum
        rise = weight * abs(best) ** penalty.power / penalty.power
        if rise > best * (target - curvature * best / 2):
            best = within_bounds(penalty, j, 0.0)
    return best, abs(best - coef) * curvature / allowed_violation(penalty, j, lam, target)


@kernel
def onward_ratio(penalty: Penalty, lambdas: ReadVector, k: int) -> float:
    """Return how far to continue the last stretch of the path, as a guess at solution k.

    A lasso path is straight until a column comes or goes. Zero means that there is no good guess.
    """
    if k < 2 or penalty.power < 1.0:
        return 0.0
    ratio = (lambdas[k] - lambdas[k - 1]) / (lambdas[k - 1] - lambdas[k - 2])
    return ratio if 0.0 < ratio <= 1.01 else 0.0


@reduction
def count_violations(
    scores: ReadMatrix, reach: ReadMatrix, levels: ReadVector, counts: Vector
) -> None:
    """Set counts[k] to the number of j with scores[k, j] · reach[0 or 1, j] > levels[k]."""
    for k in range(len(scores)):
        count, level = 0.0, levels[k]
        for j in range(reach.shape[1]):
            count += 1.0 if scores[k, j] * reach[0, j] > level else 0.0
            count += 1.0 if scores[k, j] * reach[1, j] > level else 0.0
        counts[k] = count


@reduction
def ridge_sums(
    vectors: ReadMatrix, shares: ReadVector, spectrum: ReadMatrix, lambdas: ReadVector, out: Matrix
) -> None:
    """For row i of `vectors`, t, and each λ: Σⱼ tⱼ effectⱼ / dⱼ, and Σⱼ tⱼ² / dⱼ.

    `spectrum` is (3, k): the effects, and the base and slope of d = base + λ · sharesᵢ · slope.
    `vectors` is (n, k). `out` is (2n, λ), with the first sums above the second.
    """
    for i in range(len(vectors)):
        for k in range(len(lambdas)):
            linear, square, lam = 0.0, 0.0, lambdas[k] * shares[i]
            for j in range(vectors.shape[1]):
                ratio = vectors[i, j] / (spectrum[1, j] + lam * spectrum[2, j])
                linear += ratio * spectrum[0, j]
                square += ratio * vectors[i, j]
            out[i, k], out[len(vectors) + i, k] = linear, square
