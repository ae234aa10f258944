"""What a penalised path knows, and how a file holds that."""

from __future__ import annotations

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, get_args

import numpy as np

from fastreg.core.codecs import (
    CLASS_LABELS,
    FLAG,
    FLOAT,
    POSITIVE,
    STRING,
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
from fastreg.data.parts import Floats
from fastreg.generalised.classes.fitting import class_counts
from fastreg.kernels.glm.families import FAMILIES
from fastreg.penalised.gaussian_paths import ColumnModel, SummaryModel
from fastreg.penalised.glm_paths import ClassesModel, GeneralisedModel
from fastreg.penalised.options import MOST_LAMBDAS, read_lambdas
from fastreg.penalised.path_model import PathModel
from fastreg.penalised.penalty import Score, Settings, Trace
from fastreg.penalised.refinement import Root
from fastreg.penalised.tuning import CvCurve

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
    bounds=array(2, "width").where(lambda own, _: (own[0] <= own[1]).all(), "in order").optional(),
    blocks=Codec(np.ndarray.tolist, lambda field, k: field.wholes(0, k["width"]))
    .where(lambda own, k: len(own) == k["width"], "one for each column")
    .optional(),
    score=choice(get_args(Score)).optional("deviance"),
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
            Root, vectors=finite("width", "n_coefs").square.at("lines"), target=finite("n_coefs")
        ).optional(),
    ),
    ColumnModel: record(ColumnModel, **_EVERY_MODEL, nobs=whole(1), log_weights=FLOAT),
    GeneralisedModel: record(
        GeneralisedModel,
        **_EVERY_MODEL,
        named=record(
            family_named,
            name=STRING.at("family"),
            link=STRING.optional(),
            value=FLOAT.optional().at("parameter"),
        ).inline.where(lambda family, _: not family.needs_value, "a family with its parameter"),
        outcomes=OUTCOMES,
    ),
    ClassesModel: record(
        ClassesModel,
        **_EVERY_MODEL,
        labels=CLASS_LABELS,
        counts=class_counts("labels"),
        nobs=whole(2),
    ),
}


def _read_model(field: Field, known: Known) -> PathModel:
    family = field["family"].choice([*FAMILIES, "multinomial"])
    kind: type = ClassesModel if family == "multinomial" else GeneralisedModel
    if family == "gaussian" and not field["outcomes"]:
        kind = SummaryModel if field["moments"] else ColumnModel
    return _MODELS[kind].read(field, known)


def _to_file(trace: Trace) -> SimpleNamespace:
    """Keep only the columns that some solution uses."""
    used: Any = trace.coefs.reshape(*trace.coefs.shape[:2], -1).any(axis=(0, 2))
    spreads = None if trace.spreads is None else trace.spreads[used[1:]]
    own = {"used": used, "coefs": trace.coefs[:, used], "spreads": spreads}
    return SimpleNamespace(**trace._asdict() | own)


def _from_file(own: SimpleNamespace, known: Known) -> Trace:
    shape = len(own.lambdas), len(own.used), known["n_classes"]
    if 8 * math.prod(shape) > memory_size():
        raise ValueError("fit.coefs must be few enough for this machine's memory.")
    coefs, spreads = np.zeros(shape), None if own.spreads is None else np.zeros(shape[1] - 1)
    coefs[:, own.used] = own.coefs
    if spreads is not None:
        spreads[own.used[1:]] = own.spreads
    return Trace(
        own.lambdas,
        coefs[..., 0] if shape[2] == 1 else coefs,
        own.deviance,
        own.violations,
        spreads,
    )


_TRACE = record(
    SimpleNamespace,
    lambdas=_LAMBDAS,
    used=marks("n_coefs"),
    coefs=array("lambdas", lambda k: int(k["used"].sum()), "n_classes"),
    deviance=array("lambdas"),
    violations=array("lambdas").at("misses"),
    spreads=finite(lambda k: int(k["used"][1:].sum())).optional(),
).via(_to_file, _from_file)
_PATH = EVERY_FIT | {
    "settings": _SETTINGS.at("penalty"),
    "model": Codec(
        lambda own: {"family": own.family} | _MODELS[type(own)].write(own), _read_model
    ).inline,
    "n_classes": size(lambda k: k["model"].loss.n_predictors),
    "trace": _TRACE.inline,
    "count": size(lambda k: len(k["trace"].lambdas)),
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
