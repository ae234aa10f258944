"""Profile-likelihood intervals: where holding a coefficient raises the deviance by enough."""

from __future__ import annotations

import math

from fastreg.data.parts import Floats, Mask
from fastreg.solvers.glm.irls import maximise_likelihood
from fastreg.solvers.glm.problem import Ending, NoStartError, Problem

_CLOSE = 1e-7  # in standard errors
_MOST_REFITS = 60
_FARTHEST = 1e4  # Wald margins, beyond which a limit counts as infinite


def profile_limit(
    problem: Problem, coef: Floats, held: Mask, trend: Floats, deviance: float, rise: float
) -> float:
    """Return the multiple of `trend` at which the best deviance is higher by `rise`.

    All are by position. `trend` moves one `held` coefficient to its Wald limit, and the others
    as a quadratic deviance would. The answer is infinite if the deviance never rises that far, and
    NaN if the refits do not converge.
    """
    inside, outside = (0.0, -1.0), (math.inf, math.inf)  # multiples, with their misses
    last, multiple, anchor = inside, 1.0, (0.0, coef)
    for _ in range(_MOST_REFITS):
        start = anchor[1] + (multiple - anchor[0]) * trend
        try:
            estimate = maximise_likelihood(problem, start, held)
        except NoStartError:
            estimate = None
        miss = math.inf
        if estimate is not None and estimate.ending is not Ending.UNFINISHED:
            # The root of the rise is nearly linear in the coefficient.
            miss = math.sqrt(max(estimate.deviance - deviance, 0.0) / rise) - 1
            anchor = multiple, estimate.solution.coef
        if miss < 0:
            inside = multiple, miss
        else:
            outside = multiple, miss
        guess = math.nan
        if math.isfinite(miss) and miss != last[1]:
            guess = multiple - miss * (multiple - last[0]) / (miss - last[1])
            last = multiple, miss
        if abs(miss) < 100 * _CLOSE or outside[0] - inside[0] < _CLOSE:
            return guess if math.isfinite(guess) else math.nan
        if not inside[0] < guess < min(outside[0], 4 * multiple):
            guess = min((inside[0] + outside[0]) / 2, 4 * multiple)
        if guess > _FARTHEST:
            return math.inf
        multiple = guess
    return math.nan
