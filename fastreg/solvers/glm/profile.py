"""Profile-likelihood intervals: where holding a coefficient raises the deviance by enough."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import NamedTuple

from fastreg.data.parts import Floats, Mask
from fastreg.solvers.glm.irls import maximise_likelihood
from fastreg.solvers.glm.problem import Ending, NoStartError, Problem

_CLOSE = 1e-5  # a miss from which one secant step leaves next to nothing
_NARROWEST = 1e-9  # of a bracket, relative to its place
_MOST_REFITS = 80
_FARTHEST = 1e4  # Wald margins, beyond which a limit counts as infinite


class _Trial(NamedTuple):
    multiple: float
    miss: float  # √(rise in deviance / wanted rise) − 1; infinite if there was no fit
    coef: Floats


def profile_limit(
    problem: Problem, coef: Floats, held: Mask, trend: Floats, deviance: float, rise: float
) -> float:
    """Return the multiple of `trend` at which the best deviance is higher by `rise`.

    All are by position. `trend` moves one `held` coefficient to its Wald limit, and the others
    as a quadratic deviance would. The limit is bracketed and found by safeguarded secant steps,
    and counts only if a converged refit shows that rise. The answer is infinite if the deviance
    never rises that far, and NaN if no refit shows where it does.
    """

    def refit(multiple: float, start: Floats) -> _Trial:
        with suppress(NoStartError):
            found = maximise_likelihood(problem, start, held)
            miss = math.sqrt(max(found.deviance - deviance, 0.0) / rise) - 1
            # Any fit that is good enough proves a point inside, converged or not.
            if found.ending is not Ending.UNFINISHED or miss < -_CLOSE:
                return _Trial(multiple, miss, found.solution.coef)
        return _Trial(multiple, math.inf, coef)

    inside = last = _Trial(0.0, -1.0, coef)
    outside, multiple, direction = _Trial(math.inf, math.inf, coef), 1.0, trend
    for _ in range(_MOST_REFITS):
        trial = refit(multiple, inside.coef + (multiple - inside.multiple) * direction)
        guess = math.nan
        if math.isfinite(trial.miss) and trial.miss != last.miss:
            guess = multiple - trial.miss * (multiple - last.multiple) / (trial.miss - last.miss)
            last = trial
        if abs(trial.miss) < _CLOSE:
            return guess if abs(guess - multiple) < 100 * _CLOSE * multiple else multiple
        if trial.miss > 0:
            outside = trial
        else:
            if multiple - inside.multiple > 1e-4 * multiple:  # follow the profile's own slope
                direction = (trial.coef - inside.coef) / (multiple - inside.multiple)
                direction[held] = trend[held]
            inside = trial
        if outside.multiple - inside.multiple < _NARROWEST * inside.multiple:
            # The deviance cannot jump, so the refit outside may have started badly.
            again = refit(
                outside.multiple, inside.coef + (outside.multiple - inside.multiple) * direction
            )
            if again.miss > 0:
                return math.nan
            inside, outside = again, _Trial(math.inf, math.inf, coef)
        farthest = min(outside.multiple, 4 * multiple)
        if not inside.multiple < guess < farthest:
            guess = min((inside.multiple + outside.multiple) / 2, 4 * multiple)
        if guess > _FARTHEST:
            return math.inf
        multiple = guess
    return math.nan
