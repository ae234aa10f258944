"""What a penalised path knows, and how a file holds that."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal, get_args

import numpy as np

from fastreg.core.codecs import (
    FLAG,
    FLOAT,
    POSITIVE,
    Codec,
    Known,
    array,
    between,
    choice,
    derived,
    finite,
    marks,
    record,
    size,
    whole,
)
from fastreg.core.family import family_named
from fastreg.core.fields import Field
from fastreg.core.fit import State
from fastreg.core.saved_parts import EVERY_FIT, FOLDS, OUTCOMES, moments_of_rows
from fastreg.data.folds import Folds
from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Mask
from fastreg.penalised.gaussian_paths import ColumnModel, SummaryModel
from fastreg.penalised.glm_paths import GeneralisedModel
from fastreg.penalised.options import MOST_LAMBDAS, read_lambdas
from fastreg.penalised.path_model import PATH_FAMILIES, PathModel
from fastreg.penalised.penalty import CvCurve, Settings, Trace
from fastreg.penalised.refinement import Root

Rule = Literal["min", "1se", "aic", "bic"]


@dataclass(frozen=True, eq=False)
class PathState(State):
    settings: Settings
    model: PathModel
    trace: Trace
    curve: CvCurve | None
    folds: Folds | None
    df: Floats | None = None  # filled in when the rows that it needs are left behind
    rule: Rule | None = None  # that chose λ, if there is only one


_LAMBDAS = finite(-1).where(
    lambda own, _: np.array_equal(read_lambdas(own), own), "in falling order"
)
_SETTINGS = record(
    Settings,
    l1_ratio=between(0, 1),
    power=between(POSITIVE, 2),
    factors=array("width")
    .where(lambda factors, _: (factors >= 0).all(), "zero or more")
    .optional()
    .via(
        lambda factors: None if (factors == 1).all() else factors,
        lambda factors, k: np.ones(k["width"]) if factors is None else factors,
    ),
    standardize=FLAG,
    positive=FLAG,
    tol=between(POSITIVE, 1).optional(),
    lambdas=_LAMBDAS.optional(),
    n_lambdas=whole(1, MOST_LAMBDAS),
    min_ratio=between(POSITIVE, 1).optional().at("lambda_min_ratio"),
)

# A path keeps a summary of its rows, or else what it needs beside the rows themselves.
_EVERY_MODEL = {
    "settings": derived(lambda k: k["settings"]),
    "intercept": derived(lambda k: k["design"].intercept),
    "null_deviance": FLOAT,
}
_MODELS: dict[type, Codec] = {
    SummaryModel: record(
        SummaryModel,
        **_EVERY_MODEL,
        moments=moments_of_rows(1),
        nobs=derived(lambda k: k["moments"].nobs),
        log_weights=derived(lambda k: k["moments"].log_weights),
        root=record(
            Root, vectors=finite("width", "n_coefs").at("lines"), target=finite("n_coefs")
        ).optional(),
    ),
    ColumnModel: record(ColumnModel, **_EVERY_MODEL, nobs=whole(1), log_weights=FLOAT),
    GeneralisedModel: record(
        GeneralisedModel,
        **_EVERY_MODEL,
        named=derived(lambda k: family_named(k["family"])),
        outcomes=OUTCOMES,
        model=derived(lambda k: k["named"].for_kernels(k["outcomes"])),
    ),
}


def _read_model(field: Field, known: Known) -> PathModel:
    family = field["family"].choice(PATH_FAMILIES)
    gaussian = SummaryModel if field["moments"] else ColumnModel
    kind = gaussian if family == "gaussian" else GeneralisedModel
    return _MODELS[kind].read(field, {**known, "family": family})


def _used_columns(coefs: Floats) -> SimpleNamespace:
    return SimpleNamespace(used=(used := coefs.any(axis=0)), coefs=coefs[:, used])


def _all_columns(used: Mask, coefs: Floats) -> Floats:
    if 8 * len(coefs) * len(used) > memory_size():
        raise ValueError("fit.coefs must be few enough for this machine's memory.")
    result = np.zeros((len(coefs), len(used)))
    result[:, used] = coefs
    return result


_TRACE = record(
    Trace,
    lambdas=_LAMBDAS,
    coefs=record(
        _all_columns, used=marks("n_coefs"), coefs=array("lambdas", lambda k: int(k["used"].sum()))
    )
    .via(_used_columns, lambda coefs, _: coefs)
    .inline,
    deviance=array("lambdas"),
    violations=array("lambdas").at("misses"),
)
_PATH = EVERY_FIT | {
    "settings": _SETTINGS.at("penalty"),
    "trace": _TRACE.inline,
    "count": size(lambda k: len(k["trace"].lambdas)),
    "model": Codec(
        lambda own: {"family": own.family} | _MODELS[type(own)].write(own), _read_model
    ).inline,
    "curve": record(
        CvCurve, mean=array("count"), se=array("count"), violations=array("count").at("misses")
    )
    .optional()
    .at("cv"),
    "folds": FOLDS,
    "df": array("count").optional(),
}
PATH = record(PathState, **_PATH)
ONE_LAMBDA = record(PathState, **_PATH, rule=choice(get_args(Rule)).optional()).where(
    lambda state, _: len(state.trace.lambdas) == 1, "at one λ"
)
