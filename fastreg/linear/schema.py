"""What least-squares fits know, and how a file holds that."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime, timedelta
from typing import Any, get_args

import numpy as np

from fastreg.annotations import Solver
from fastreg.core.codecs import (
    STRINGS,
    Codec,
    Known,
    array,
    choice,
    derived,
    each,
    finite,
    record,
    size,
    whole,
)
from fastreg.core.fields import Field, Json, label
from fastreg.core.fit import State
from fastreg.core.saved_parts import EVERY_FIT, SOLUTION, moments_of_rows
from fastreg.data.keys import own_keys
from fastreg.data.levels import plain_level
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats
from fastreg.inference.schema import SELECTION, InferentialState, robust_errors
from fastreg.kernels.ols.ols_batched import NOBS, R2, RANK, SIGMA, Fits
from fastreg.linalg.solution import Solution
from fastreg.linear.response_panels import Cross, Solutions


@dataclass(frozen=True, eq=False)
class LinearState(InferentialState):
    solver: Solver
    moments: Moments
    solution: Solution


LINEAR = record(
    LinearState,
    **EVERY_FIT,
    solver=choice(get_args(Solver)),
    solution=SOLUTION,
    moments=moments_of_rows(lambda k: max(len(k["solution"].effects), 1)),
    robust=robust_errors(lambda k: len(k["solution"].effects), lambda k: k["moments"].nobs),
    selection=SELECTION,
)


@dataclass(frozen=True, eq=False)
class MultiResponseState(LinearState):
    """The members of `LinearState` are those of a fit to a response of zeros."""

    responses: tuple[str, ...]
    cross: Cross
    solutions: Solutions

    @classmethod
    def of(
        cls, shared: LinearState, responses: tuple[str, ...], cross: Cross, solutions: Solutions
    ) -> MultiResponseState:
        return cls(**vars(shared), responses=responses, cross=cross, solutions=solutions)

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
)


_STATISTICS = [SIGMA, R2, NOBS, RANK]
_KEY_TYPES = frozenset(
    {"object", "bool", "float16", "float32", "float64"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)
_NUMPY_TIME = re.compile(r"(datetime|timedelta)64\[\d{0,9}[a-zA-Z]{1,2}\]")
# A zone is only ever a name or an offset: pandas would open a path after "dateutil/".
_SPELT = re.compile(
    r"date|(datetime|timedelta)64\[[mun]?s(, [A-Z][\w/+:-]*)?\]|period\[[\w-]+\]", re.ASCII
)


def _spellings(keys: Array) -> list[Any]:
    """Return keys as numbers, or as text from which pandas makes them again."""

    def spelling(key: Any) -> Any:
        if isinstance(key, timedelta):
            import pandas as pd

            return str(pd.Timedelta(key))
        is_zoned = isinstance(key, datetime) and key.tzinfo is not None
        level = plain_level(key.astimezone(UTC) if is_zoned else key)
        return str(level) if isinstance(level, str) else level

    return list(map(spelling, own_keys(keys)))


def _write_keys(keys: Array) -> Json:
    if keys.dtype.type is np.longdouble:
        keys = keys.astype(float)
    if keys.dtype == object:
        labels = _spellings(keys)
        return {"type": _type_of(keys, labels), "labels": list(map(label, labels))}
    values = keys.astype(np.int64) if keys.dtype.kind in "Mm" else keys
    return {"type": keys.dtype.name, "labels": list(map(label, values.tolist()))}


def _type_of(keys: Array, labels: list[Any]) -> str | None:
    """Name any type by which objects other than text come back from their labels."""
    if not isinstance(labels[0], str) or isinstance(keys[0], str):
        return None
    import pandas as pd

    name = "date" if type(keys[0]) is date else str(pd.Index(keys.tolist()).dtype)
    with suppress(ValueError, TypeError):
        if _SPELT.fullmatch(name):
            return name if _spellings(_objects(labels, name)) == labels else None
    return None


def _objects(labels: list[Any], name: str) -> Array:
    if name == "date":
        return np.array(list(map(date.fromisoformat, labels)), object)
    import pandas as pd

    return np.asarray(pd.Index(labels, dtype=name), object)


def _read_keys(field: Field, known: Known) -> Array:
    labels = [item.label() for item in field["labels"].items(len(known["fits"].coef))]
    name = field["type"].text() if field["type"] else "object"
    is_time = _NUMPY_TIME.fullmatch(name)
    field["type"].require(name in _KEY_TYPES or is_time or _SPELT.fullmatch(name), "a type of key")
    with suppress(ArithmeticError, ValueError, TypeError, KeyError), np.errstate(over="raise"):
        if name in _KEY_TYPES:
            found = (keys := np.array(labels, name)).tolist()
        elif is_time and isinstance(labels[0], int):
            keys = np.array(labels, np.int64).view(name)
            found = keys[~np.isnat(keys)].astype(np.int64).tolist()
        else:
            found = _spellings(keys := _objects(labels, name))
        if found == labels:
            return keys
    raise field["labels"].error(f"of the type {name}")


@dataclass(frozen=True, eq=False)
class ManyState(State):
    fits: Fits


@dataclass(frozen=True, eq=False)
class GroupedState(ManyState):
    by: tuple[str, ...]  # the columns of keys; none if the keys were given as values
    keys: tuple[Array, ...]  # for each variable, its value in each group


@dataclass(frozen=True, eq=False)
class RollingState(ManyState):
    window: int | None
    min_periods: int | None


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
    keys=each(Codec(_write_keys, _read_keys)).where(
        lambda keys, k: keys and len(k["by"]) in (0, len(keys)), "a list for each variable"
    ),
)
ROLLING = record(
    RollingState,
    **EVERY_FIT,
    fits=_FITS,
    window=whole(1).optional(),
    min_periods=whole(1).optional(),
)
