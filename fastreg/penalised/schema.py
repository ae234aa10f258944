"""Penalised paths and fits in a file."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastreg.core import saved_parts as shared
from fastreg.core.family import family_named
from fastreg.core.fields import Field, Json, floats, marked, number, optional
from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats
from fastreg.penalised.gaussian_paths import ColumnModel, SummaryModel
from fastreg.penalised.glm_paths import GeneralisedModel
from fastreg.penalised.options import MOST_LAMBDAS, read_lambdas
from fastreg.penalised.path_model import PathModel
from fastreg.penalised.penalty import CvCurve, Settings, Trace
from fastreg.penalised.refinement import Root
from fastreg.penalised.result import PathState, PenalisedFit, PenalisedPath

_TINY = math.ulp(0.0)


def _write_settings(settings: Settings) -> Json:
    return {
        "l1_ratio": number(settings.l1_ratio),
        "power": number(settings.power),
        "factors": None if (settings.factors == 1).all() else floats(settings.factors),
        "standardize": settings.standardize,
        "positive": settings.positive,
        "tol": optional(number, settings.tol),
        "lambdas": optional(floats, settings.lambdas),
        "n_lambdas": settings.n_lambdas,
        "lambda_min_ratio": optional(number, settings.min_ratio),
    }


def _read_lambdas(field: Field) -> Floats:
    values = field.finite(-1)
    field.require(np.array_equal(read_lambdas(values), values), "in falling order")
    return values


def _read_settings(field: Field, width: int) -> Settings:
    factors = field["factors"].floats(width) if field["factors"] else np.ones(width)
    field["factors"].require((factors >= 0).all(), "zero or more")
    ratio = field["lambda_min_ratio"]
    return Settings(
        l1_ratio=field["l1_ratio"].between(0, 1),
        power=field["power"].between(_TINY, 2),
        factors=factors,
        standardize=field["standardize"].flag(),
        positive=field["positive"].flag(),
        tol=field["tol"].between(_TINY, 1) if field["tol"] else None,
        lambdas=_read_lambdas(field["lambdas"]) if field["lambdas"] else None,
        n_lambdas=field["n_lambdas"].whole(1, MOST_LAMBDAS),
        min_ratio=ratio.between(_TINY, 1) if ratio else None,
    )


def _write_model(model: Any) -> Json:
    written = {"family": model.family, "null_deviance": number(model.null_deviance)}
    if isinstance(model, SummaryModel):
        root = model.root and {
            "lines": floats(model.root.lines),
            "target": floats(model.root.target),
        }
        return written | {"moments": shared.write_moments(model.moments), "root": root}
    if isinstance(model, GeneralisedModel):
        return written | {"outcomes": shared.write_outcomes(model.outcomes)}
    return written | {"nobs": int(model.nobs), "log_weights": number(model.log_weights)}


def _read_model(fit: Field, settings: Settings, intercept: bool) -> PathModel:
    name, width = fit["family"].choice(("gaussian", "binomial", "poisson")), len(settings.factors)
    null_deviance = fit["null_deviance"].number()
    if name != "gaussian":
        family, outcomes = family_named(name), shared.read_outcomes(fit["outcomes"])
        model = family.for_kernels(outcomes)
        return GeneralisedModel(settings, intercept, family, model, outcomes, null_deviance)
    if not fit["moments"]:
        totals = fit["nobs"].whole(1), fit["log_weights"].number(), null_deviance
        return ColumnModel(settings, intercept, *totals)
    moments, root = shared.read_moments(fit["moments"], width + 2), None
    if field := fit["root"]:
        root = Root(field["lines"].finite(width, width + 1), field["target"].finite(width + 1))
    totals = moments.nobs, moments.log_weights, null_deviance
    return SummaryModel(settings, intercept, *totals, moments, root)


def _write_curve(curve: CvCurve) -> Json:
    return {"mean": floats(curve.mean), "se": floats(curve.se), "misses": floats(curve.violations)}


def write_path(path: PenalisedPath | PenalisedFit) -> Json:
    state = path._saved_state()
    trace, setting = state.trace, shared.write_setting(state.design, state.options, state.sample)
    used = np.asarray(trace.coefs.any(axis=0))
    return setting | {
        "penalty": _write_settings(state.settings),
        "lambdas": floats(trace.lambdas),
        "used": marked(used),
        "coefs": floats(trace.coefs[:, used]),
        "deviance": floats(trace.deviance),
        "misses": floats(trace.violations),
        "df": optional(floats, state.df),
        "cv": optional(_write_curve, state.curve),
        "folds": shared.write_folds(path._folds),
        **_write_model(state.model),
    }


def _read_state(fit: Field) -> PathState:
    design, options, sample = shared.read_setting(fit)
    width, lambdas = shared.width_of(design), _read_lambdas(fit["lambdas"])
    settings, count = _read_settings(fit["penalty"], width), len(lambdas)
    fit["coefs"].require(8 * count * width < memory_size(), "few enough for this machine's memory")
    used, coefs = fit["used"].mask(width + 1), np.zeros((count, width + 1))
    coefs[:, used] = fit["coefs"].floats(count, int(used.sum()))
    cv, curve = fit["cv"], None
    if cv:
        curve = CvCurve(
            cv["mean"].floats(count), cv["se"].floats(count), cv["misses"].floats(count)
        )
    return PathState(
        design=design,
        options=options,
        sample=sample,
        settings=settings,
        model=_read_model(fit, settings, design.intercept),
        trace=Trace(lambdas, coefs, fit["deviance"].floats(count), fit["misses"].floats(count)),
        curve=curve,
        df=fit["df"].floats(count) if fit["df"] else None,
    )


def read_path(fit: Field) -> PenalisedPath:
    return PenalisedPath(_read_state(fit), None, shared.read_folds(fit["folds"]))


def write_fit(fit: PenalisedFit) -> Json:
    return write_path(fit) | {"rule": fit.rule}


def read_fit(fit: Field) -> PenalisedFit:
    fit["lambdas"].floats(1)
    rule = fit["rule"].choice(("min", "1se", "aic", "bic")) if fit["rule"] else None
    return PenalisedFit(_read_state(fit), rule, None, shared.read_folds(fit["folds"]))
