"""Least squares with several responses in a file."""

from __future__ import annotations

from fastreg.models.responses import MultiResponseFit, MultiResponseState
from fastreg.models.saving.inferential import read_linear, write_linear
from fastreg.models.saving.records import Field, Json, floats
from fastreg.passes.responses import Cross
from fastreg.solvers.responses import Solutions


def write_responses(fit: MultiResponseFit) -> Json:
    cross, solutions = fit._state.cross, fit._state.solutions
    return {
        "responses": list(fit.responses),
        "coef": floats(solutions.coef),
        "rss": floats(solutions.rss),
        "residual_directions": floats(solutions.residual_directions),
        "effects": floats(solutions.effects),
        "shift": floats(cross.shift),
        "products": floats(cross.products),
        "shared": write_linear(fit._shared),
    }


def read_responses(fit: Field) -> MultiResponseFit:
    shared, names = read_linear(fit["shared"])._state, fit["responses"].texts()
    count, size = len(names), len(shared.solution.shift)
    fit["responses"].require(2 <= len(set(names)) == count, "two or more distinct names")
    cross = Cross(fit["shift"].finite(count), fit["products"].finite(count, size))
    solutions = Solutions(
        effects=fit["effects"].floats(count, len(shared.solution.effects)),
        coef=fit["coef"].floats(count, size - 1),
        residual_directions=fit["residual_directions"].floats(count, size),
        rss=fit["rss"].floats(count),
    )
    return MultiResponseFit(MultiResponseState(shared, names, cross, solutions))
