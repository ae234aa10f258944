"""What a fit with a covariance knows besides its solution, and how a file holds that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from fastreg.core.codecs import (
    FLOAT,
    STRING,
    Codec,
    Known,
    Size,
    array,
    between,
    choice,
    each,
    record,
    size,
    whole,
)
from fastreg.core.fields import Field, Json, floats
from fastreg.core.fit import State
from fastreg.core.within import Absorbed
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design
from fastreg.formula.subset import base_design
from fastreg.inference.covariance import Covariance
from fastreg.inference.scope import Repeatable, Selection, Step


@dataclass(frozen=True, eq=False)
class InferentialState(State):
    robust: Covariance | None = field(default=None, kw_only=True)
    absorbed: Absorbed | None = field(default=None, kw_only=True)
    selection: Selection | None = field(default=None, kw_only=True)


def robust_errors(rank: Callable[[Known], int], most_df: Size) -> Codec:
    return record(
        Covariance,
        rank=size(rank),
        description=STRING,
        scale=FLOAT,
        df=between(0, most_df).via(float, lambda df, _: int(df) if df.is_integer() else df),
        meat=array("rank", "rank").square,
        undefined=Codec(floats, lambda own, k: own.floats(-1, k["rank"]) if k["rank"] else None)
        .optional()
        .square,
        least=FLOAT,
        cluster=STRING.optional().via(lambda v: v if isinstance(v, str) else None, lambda v, _: v),
    ).optional()


# Each search that can choose a fit enters itself here, under its key in a file.
SEARCHES: dict[str, tuple[type, Codec]] = {}
STEP_CRITERIA = {"aic": "AIC", "bic": "BIC", "adj_r2": "adjusted R-squared", "pvalue": "p-value"}


def is_within(chosen: Design, largest: Design) -> bool:
    """A search of an X is repeated on the columns that the chosen fit reads."""
    base = base_design(largest)
    return not isinstance(base, ArrayDesign) or base == base_design(chosen)


def _write_search(search: Repeatable | None) -> Json:
    return {
        key: codec.write(search) if isinstance(search, kind) else None
        for key, (kind, codec) in SEARCHES.items()
    }


def _read_search(own: Field, known: Known) -> Repeatable | None:
    return next(
        (codec.read(own[key], {}) for key, (_, codec) in SEARCHES.items() if own[key]), None
    )


_STEP = record(
    Step,
    action=choice(("start", "add", "drop")),
    term=STRING,
    df=whole(),
    deviance=FLOAT,
    df_resid=whole(),
    value=FLOAT,
)
SELECTION = record(
    Selection,
    description=STRING,
    search=Codec(_write_search, _read_search).inline.where(
        lambda search, k: search is None or is_within(k["design"], search.design),
        "of the same X as the search",
    ),
    criterion=choice(("", *STEP_CRITERIA)),
    steps=each(_STEP),
).optional()
