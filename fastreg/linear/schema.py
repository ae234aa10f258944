"""What least-squares fits know, and how a file holds that."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import get_args

import numpy as np

from fastreg.absorbed.schema import absorbed_effects
from fastreg.annotations import Solver
from fastreg.core.codecs import (
    FLAG,
    POSITIVE,
    STRING,
    STRINGS,
    Codec,
    Known,
    array,
    between,
    choice,
    derived,
    each,
    finite,
    record,
    size,
    text_or,
    whole,
)
from fastreg.core.fit import State
from fastreg.core.saved_keys import KEYS
from fastreg.core.saved_parts import EVERY_FIT, SOLUTION, moments_of_rows
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats, Integers
from fastreg.inference.schema import SELECTION, InferentialState, robust_errors
from fastreg.kernels.ols.ols_batched import NOBS, R2, RANK, SIGMA, Fits
from fastreg.linalg.solution import Solution
from fastreg.linear.response_panels import Cross, ResponseEffects, Solutions
from fastreg.linear.sliding import Span


@dataclass(frozen=True, eq=False)
class LinearState(InferentialState):
    solver: Solver
    moments: Moments
    solution: Solution


LEAST_SQUARES = {
    "solver": choice(get_args(Solver)),
    "solution": SOLUTION,
    "moments": moments_of_rows(lambda k: max(len(k["solution"].effects), 1)),
    "robust": robust_errors(lambda k: len(k["solution"].effects), lambda k: k["moments"].nobs),
}
LINEAR = record(
    LinearState, **EVERY_FIT, **LEAST_SQUARES, absorbed=absorbed_effects(), selection=SELECTION
)


@dataclass(frozen=True, eq=False)
class MultiResponseState(LinearState):
    """The members of `LinearState` are those of a fit to a response of zeros."""

    responses: tuple[str, ...]
    cross: Cross
    solutions: Solutions
    response_effects: ResponseEffects | None

    @classmethod
    def of(
        cls,
        shared: LinearState,
        responses: tuple[str, ...],
        cross: Cross,
        solutions: Solutions,
        response_effects: ResponseEffects | None,
    ) -> MultiResponseState:
        return cls(
            **vars(shared),
            responses=responses,
            cross=cross,
            solutions=solutions,
            response_effects=response_effects,
        )

    @property
    def shared(self) -> LinearState:
        return LinearState(**{each.name: getattr(self, each.name) for each in fields(LinearState)})


MULTI_RESPONSE = record(
    MultiResponseState.of,
    shared=LINEAR,
    size=size(lambda k: len(k["shared"].solution.shift)),
    responses=STRINGS.where(
        lambda names, _: 2 <= len(set(names)) == len(names), "two or more distinct names"
    ),
    cross=record(Cross, shift=finite("responses"), products=finite("responses", "size")).inline,
    solutions=record(
        Solutions,
        effects=array("responses", lambda k: len(k["shared"].solution.effects)),
        coef=array("responses", lambda k: k["size"] - 1),
        residual_directions=array("responses", "size"),
        rss=array("responses"),
    ).inline,
    response_effects=record(
        ResponseEffects,
        shift=finite("responses"),
        table=finite(lambda k: len(getattr(k["shared"].absorbed, "table", ())), "responses"),
        sum_sq=array("responses"),
    )
    .optional()
    .where(lambda own, k: (own is None) == (k["shared"].absorbed is None), "with the factors"),
)


_STATISTICS = [SIGMA, R2, NOBS, RANK]


@dataclass(frozen=True, eq=False)
class ManyState(State):
    fits: Fits


@dataclass(frozen=True, eq=False)
class GroupedState(ManyState):
    by: tuple[str, ...]  # the columns of keys; none if the keys were given as values
    keys: tuple[Array, ...]  # for each variable, its value in each group


@dataclass(frozen=True, eq=False)
class RollingState(GroupedState):
    window: Span | None
    min_periods: int | None
    halflife: Span | None
    time: str | bool  # a column's name, or whether a vector was given
    lasts: Integers  # each group's latest row, or -1
    effective: Floats | None  # each window's number of rows, where weights fade


def _are_counts(statistics: Floats, known: Known) -> bool:
    nobs, rank, width = statistics[:, NOBS], statistics[:, RANK], len(known["design"].names)
    is_count = (nobs >= 0) & (nobs <= known["sample"].n_rows) & (rank >= -1) & (rank <= width)
    return bool(width and len(nobs) and is_count.all())


_BY_FIT = "statistics", lambda known: len(known["design"].names)
_FITS = record(
    Fits,
    statistics=array(-1, len(_STATISTICS))
    .via(lambda own: own[:, _STATISTICS], lambda kept, _: kept.take(np.argsort(_STATISTICS), 1))
    .where(_are_counts, "those of one or more fits"),
    coef=array(*_BY_FIT),
    stderr=array(*_BY_FIT),
    aliases=finite(*_BY_FIT)
    .optional()
    .via(
        lambda aliases: aliases if aliases.any() else None,
        lambda aliases, k: np.zeros((len(k["coef"]), 0)) if aliases is None else aliases,
    ),
    dummies=derived(lambda _: np.zeros(0, np.int64)),
    inflated=derived(lambda _: np.zeros(0, bool)),
).inline
GROUPED = record(
    GroupedState,
    **EVERY_FIT,
    fits=_FITS,
    by=STRINGS,
    keys=each(
        KEYS.where(lambda keys, k: len(keys) == len(k["fits"].coef), "one for each fit")
    ).where(lambda keys, k: keys and len(k["by"]) in (0, len(keys)), "a list for each variable"),
)
_SPAN = record(Span, length=between(POSITIVE, 1e300), unit=choice(("rows", "seconds", "")))
ROLLING = record(
    RollingState,
    **EVERY_FIT,
    fits=_FITS,
    window=Codec(
        lambda span: int(span.length) if span.unit == "rows" else _SPAN.write(span),
        lambda own, k: _SPAN.read(own, k) if own.is_object else Span(own.whole(1), "rows"),
    ).optional(),
    min_periods=whole(1).optional(),
    halflife=_SPAN.optional(),
    time=text_or(FLAG).optional(False),
    by=STRINGS.optional(()),
    lasts=Codec(np.ndarray.tolist, lambda own, k: own.wholes(-1, len(k["fits"].coef) - 1))
    .optional()
    .via(
        lambda own: own, lambda own, k: np.array([len(k["fits"].coef) - 1]) if own is None else own
    ),
    keys=each(KEYS.where(lambda keys, k: len(keys) == len(k["lasts"]), "one for each group"))
    .optional(())
    .where(
        lambda keys, k: len(k["by"]) in (0, len(keys)) and len(k["lasts"]),
        "a list for each variable",
    ),
    effective=array(lambda k: len(k["fits"].coef)).optional(),
)


@dataclass(frozen=True, eq=False)
class ScanState:
    response: str
    names: tuple[str, ...]
    covariates: tuple[str, ...]
    coef: Floats
    stderr: Floats
    nobs: Floats
    df_resid: Floats


SCAN = record(
    ScanState,
    response=STRING,
    names=STRINGS,
    covariates=STRINGS,
    coef=array("names"),
    stderr=array("names"),
    nobs=finite("names"),
    df_resid=finite("names"),
)
