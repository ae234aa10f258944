"""Least squares and GLMs in a file."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fastreg.core import saved_parts as shared
from fastreg.core.family import family_named
from fastreg.core.fields import Field, Json, floats, marked, number, optional
from fastreg.data.arrays import ArrayDesign
from fastreg.data.parts import Floats
from fastreg.generalised import result as generalised
from fastreg.generalised.fitting import GeneralisedState
from fastreg.generalised.irls_passes import Point
from fastreg.generalised.problem import Ending, Estimate
from fastreg.inference.covariance import Covariance
from fastreg.linalg.solution import Solution
from fastreg.linear import result as linear
from fastreg.linear.mergeable import Moments
from fastreg.linear.multi_response import MultiResponseFit, MultiResponseState
from fastreg.linear.response_panels import Cross, Solutions
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.products import Change

_ENDINGS = {
    "converged": Ending.CONVERGED,
    "separated": Ending.SEPARATED,
    "at_boundary": Ending.AT_BOUNDARY,
    "unfinished": Ending.UNFINISHED,
}
_ENDING_NAMES = {ending: name for name, ending in _ENDINGS.items()}


def write_change(change: Change) -> Json:
    return {"positions": change.positions.tolist(), "directions": floats(change.directions)}


def read_change(field: Field, size: int) -> Change:
    positions = field["positions"].rising(0, size - 1)
    return Change(positions, field["directions"].floats(len(positions), size))


def write_solution(solution: Solution) -> Json:
    return {
        "coef": floats(solution.coef),
        "kept": marked(solution.kept),
        "rss": number(solution.rss),
        "shift": floats(solution.shift),
        "residual_direction": floats(solution.residual_direction),
        "alias_direction": floats(solution.alias_direction),
        "change": write_change(solution.change),
        "whitening": floats(solution.whitening),
        "effects": floats(solution.effects),
    }


def read_solution(field: Field, size: int) -> Solution:
    """`size` counts the constant, the predictors and the response."""
    coef, kept = field["coef"].floats(size - 1), field["kept"].mask(size - 1)
    rank = int(kept.sum())
    return Solution(
        shift=field["shift"].floats(size),
        change=read_change(field["change"], size),
        kept=kept,
        whitening=field["whitening"].floats(rank, size),
        effects=field["effects"].floats(rank),
        coef=coef,
        residual_direction=field["residual_direction"].floats(size),
        alias_direction=field["alias_direction"].floats(size),
        rss=field["rss"].number(),
    )


def _write_robust(covariance: Covariance) -> Json:
    return {
        "description": covariance.description,
        "scale": number(covariance.scale),
        "df": number(covariance.df),
        "meat": floats(covariance.meat),
        "undefined": optional(floats, covariance.undefined),
        "least": number(covariance.least),
        "cluster": covariance.cluster if isinstance(covariance.cluster, str) else None,
    }


def _read_robust(field: Field, solution: Solution) -> Covariance | None:
    if not field:
        return None
    rank, df, undefined = len(solution.effects), field["df"].between(0), field["undefined"]
    return Covariance(
        scale=field["scale"].number(),
        df=int(df) if df.is_integer() else df,
        meat=field["meat"].floats(rank, rank),
        undefined=undefined.floats(-1, rank) if undefined and rank else None,
        description=field["description"].text(),
        least=field["least"].number(),
        cluster=field["cluster"].text() if field["cluster"] else None,
    )


def write_linear(fit: linear.LinearFit) -> Json:
    state = fit._state
    return shared.write_setting(state.design, state.options, state.sample) | {
        "solver": state.solver,
        "solution": write_solution(state.solution),
        "moments": shared.write_moments(state.moments),
        "robust": optional(_write_robust, state.robust),
        "selection": optional(write_selection, state.selection),
    }


def read_linear(fit: Field) -> linear.LinearFit:
    design, options, sample = shared.read_setting(fit)
    size = shared.width_of(design) + 2
    solution = read_solution(fit["solution"], size)
    moments = shared.read_moments(fit["moments"], size)
    fit["moments"]["nobs"].whole(len(solution.effects))
    if fit["robust"]:
        fit["robust"]["df"].between(0, moments.nobs)
    state = linear.LinearState(
        design=design,
        options=options,
        sample=sample,
        solver=fit["solver"].choice(("auto", "normal", "qr")),
        moments=moments,
        solution=solution,
        robust=_read_robust(fit["robust"], solution),
        selection=read_selection(fit["selection"], design),
    )
    return linear.from_state(state)


def write_glm(fit: generalised.GeneralisedFit) -> Json:
    state = fit._state
    estimate, point = state.estimate, state.estimate.point
    solution = replace(estimate.solution, effects=_effects_of(estimate.solution))  # as it is read
    return shared.write_setting(state.design, state.options, state.sample) | {
        "family": state.family.name,
        "link": state.family.link,
        "event": state.event,
        "max_iter": int(state.max_iter),
        "n_iter": int(estimate.n_iter),
        "ending": _ENDING_NAMES[estimate.ending],
        "unsettled": marked(estimate.unsettled),
        "deviance": number(estimate.deviance),
        "null_deviance": number(state.null_deviance),
        "outcomes": shared.write_outcomes(state.outcomes),
        "solution": write_solution(solution),
        "point": {
            "shift": floats(point.shift),
            "change": write_change(point.change),
            "coef": floats(point.coef),
            "products": floats(estimate.products),
        },
        "robust": optional(_write_robust, state.robust),
        "selection": optional(write_selection, state.selection),
    }


def _effects_of(solution: Solution) -> Floats:
    """Derive a GLM's effects from its coefficients, since some files hold wrong ones."""
    from scipy.linalg import solve_triangular

    kept = np.flatnonzero(solution.kept)
    whitening = solution.shifted(solution.whitening)[:, kept]
    if not whitening.diagonal().all():
        raise ValueError("solution.whitening must be a triangle with no zero on its diagonal.")
    with one_blas_thread():
        coef = -solution.residual_direction[kept]
        return solve_triangular(whitening, coef, "T", lower=True, check_finite=False)


def read_glm(fit: Field) -> generalised.GeneralisedFit:
    design, options, sample = shared.read_setting(fit)
    size, point = shared.width_of(design) + 2, fit["point"]
    solution, change = read_solution(fit["solution"], size), read_change(point["change"], size)
    estimate = Estimate(
        solution=replace(solution, effects=_effects_of(solution)),
        deviance=fit["deviance"].number(),
        n_iter=fit["n_iter"].whole(),
        ending=_ENDINGS[fit["ending"].choice(_ENDINGS)],
        unsettled=fit["unsettled"].mask(size),
        point=Point(point["shift"].floats(size), change, point["coef"].floats(size)),
        products=point["products"].floats(size, size),
    )
    state = GeneralisedState(
        design=design,
        options=options,
        sample=sample,
        family=family_named(fit["family"].text(), fit["link"].text()),
        max_iter=fit["max_iter"].whole(1, math.inf),
        event=fit["event"].text(),
        outcomes=shared.read_outcomes(fit["outcomes"]),
        null_deviance=fit["null_deviance"].number(),
        estimate=estimate,
        robust=_read_robust(fit["robust"], solution),
        selection=read_selection(fit["selection"], design),
    )
    return generalised.from_state(state)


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


def write_moments(moments: Moments) -> Json:
    return {
        "design": shared.write_design(moments._design),
        "moments": shared.write_moments(moments._sums),
        "weighted": moments._is_weighted,
        "n_rows": int(moments._n_rows),
        "n_dropped": int(moments.n_dropped),
    }


def read_moments(field: Field) -> Moments:
    design, n_rows = shared.read_design(field["design"]), field["n_rows"].whole()
    field["design"].require(isinstance(design, ArrayDesign), "that of an X")
    assert isinstance(design, ArrayDesign)
    return Moments(
        shared.read_moments(field["moments"], len(design.terms) + 2, fewest_rows=0),
        design,
        field["weighted"].flag(),
        n_rows,
        field["n_dropped"].whole(0, n_rows),
    )


def read_selection(field: Field, design: Any) -> Any:
    from fastreg.selection import schema

    return schema.read_selection(field, design)


def write_selection(selection: Any) -> Json:
    from fastreg.selection import schema

    return schema.write_selection(selection)
