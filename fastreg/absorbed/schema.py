"""Absorbed effects in a file."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fastreg.core.codecs import (
    FLAG,
    STRINGS,
    Codec,
    Known,
    Size,
    array,
    each,
    finite,
    record,
    size,
    whole,
)
from fastreg.core.fields import Field
from fastreg.core.saved_keys import KEYS
from fastreg.core.within import Absorbed, AbsorbedFactors
from fastreg.formula.subset import base_design
from fastreg.kernels.rows.chunk import aligned_matrix
from fastreg.passes.level_sums import table_width


def _is_whole(keys: Any, known: Known) -> bool:
    """Every variable of every factor has a key for each of its levels."""
    shapes = [(len(own), len(set(map(len, own)))) for own in keys]
    return bool(keys) and shapes == [(len(labels), 1) for labels in known["labels"]]


def _read_components(field: Field, known: Known) -> Any:
    count = sum(len(own[0]) + 1 for own in known["keys"][:2])
    components = field.wholes(-1, count - 1)
    field.require(known["n_solved"] > 1 and len(components) == count, "one for each level")
    return components


def _read_argument(field: Field, known: Known) -> Any:
    formula = base_design(known["design"]).formula
    argument = STRINGS.read(field, known) if field.is_list else FLAG.read(field, known)
    n_written = len(formula.absorbed) if formula else 0
    field.require(n_written == (0 if argument else len(known["keys"])), "true to the formula")
    return argument


_FACTORS = record(
    AbsorbedFactors,
    labels=each(STRINGS),
    keys=each(each(KEYS)).where(_is_whole, "a key for each variable and level of each factor"),
    places=each(whole(), "keys").where(lambda v, _: sorted(v) == [*range(len(v))], "an order"),
    n_solved=whole(1, "keys"),
    df=whole(1, lambda k: sum(len(own[0]) for own in k["keys"])),
    components=Codec(np.ndarray.tolist, _read_components).optional(),
    n_alone=whole(),
    n_at_edge=whole(),
    argument=Codec(lambda own: own if type(own) is bool else list(own), _read_argument),
)


def _trimmed(absorbed: Absorbed) -> Absorbed:
    return replace(absorbed, table=absorbed.table[:, 1 : len(absorbed.shift)])


def _padded(absorbed: Absorbed, _: Known) -> Absorbed:
    table = aligned_matrix(len(absorbed.table), table_width(len(absorbed.shift)))
    table[:, 1 : len(absorbed.shift)] = absorbed.table
    return replace(absorbed, table=table)


def absorbed_effects(n_columns: Size = "size") -> Codec:
    """`n_columns` counts [1, predictors, response]."""
    effects = record(
        Absorbed,
        factors=_FACTORS.inline,
        shift=finite(n_columns),
        n_rows=size(lambda k: int(k["factors"].starts[-1])),
        table=finite("n_rows", lambda k: len(k["shift"]) - 1),
        inverse_weights=array(lambda k: int(k["factors"].starts[1])),
        sum_sq=array("shift"),
    )
    return effects.via(_trimmed, _padded).optional()
