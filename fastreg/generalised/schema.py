"""A generalised linear model in a file."""

from __future__ import annotations

import math

from fastreg.absorbed.schema import absorbed_effects
from fastreg.core.codecs import (
    FLAG,
    FLOAT,
    LEFT_OUT,
    STRING,
    Known,
    array,
    choice,
    marks,
    record,
    whole,
)
from fastreg.core.family import family_named
from fastreg.core.saved_parts import CHANGE, EVERY_FIT, OUTCOMES, SOLUTION
from fastreg.generalised.fitting import GeneralisedState, Settings
from fastreg.generalised.irls_passes import Point
from fastreg.generalised.problem import Ending, Estimate
from fastreg.inference.schema import SELECTION, robust_errors
from fastreg.linalg.solution import Solution


def _with_effects(solution: Solution, *_: Known) -> Solution:
    """Derive a GLM's effects from its coefficients, since some files hold wrong ones."""
    return solution if solution.whitening is LEFT_OUT else solution.with_effects()


ENDING = choice([own.name.lower() for own in Ending]).via(
    lambda own: own.name.lower(), lambda name, _: Ending[name.upper()]
)
_ESTIMATE = record(
    Estimate,
    solution=SOLUTION.via(_with_effects, _with_effects),
    deviance=FLOAT,
    n_iter=whole(),
    ending=ENDING,
    unsettled=marks("size"),
    point=record(Point, shift=array("size"), change=CHANGE, coef=array("size")),
    products=array("size", "size").square.at("point.products"),
)
GENERALISED = record(
    GeneralisedState,
    **EVERY_FIT,
    family=record(
        family_named, name=STRING.at("family"), link=STRING, value=FLOAT.optional().at("parameter")
    ).inline.where(lambda family, _: not family.needs_value, "a family with its parameter"),
    settings=record(
        Settings, event=STRING, max_iter=whole(1, math.inf), firth=FLAG.optional(False)
    ).inline,
    estimates_theta=FLAG.optional(False),
    peaks=FLOAT.optional(0.0),
    outcomes=OUTCOMES,
    null_deviance=FLOAT,
    estimate=_ESTIMATE.inline,
    robust=robust_errors(lambda k: len(k["estimate"].solution.effects), math.inf),
    absorbed=absorbed_effects(),
    selection=SELECTION,
)
