"""Checking the arguments that define a path."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from fastreg.arguments import is_whole
from fastreg.data.design import Design
from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats
from fastreg.data.storage import is_instance
from fastreg.penalised.penalty import Settings

MOST_LAMBDAS = 10_000


_LARGEST_LAMBDA = 1e200


def check_number(name: str, value: Any, low: float, high: float, *, closed: bool = False) -> float:
    """Return a number in (low, high], or in [low, high] if `closed`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not (low < number <= high or (closed and number == low)):
        least = f"from {low:g}" if closed else f"above {low:g} and"
        raise ValueError(f"{name} must be {least} up to {high:g}, not {value!r}.")
    return number


def check_n_lambdas(n_lambdas: Any) -> int:
    if not is_whole(n_lambdas) or not 1 <= n_lambdas <= MOST_LAMBDAS:
        raise ValueError(
            f"n_lambdas must be a whole number from 1 to {MOST_LAMBDAS:,}, not {n_lambdas!r}."
        )
    return int(n_lambdas)


def check_path_size(settings: Settings) -> None:
    count = settings.n_lambdas if settings.lambdas is None else len(settings.lambdas)
    if (needed := 2 * 8 * count * len(settings.factors)) > memory_size():
        raise ValueError(
            f"A path of {count:,} lambdas and {len(settings.factors):,} columns needs "
            f"{needed / 1e9:,.1f} GB, which is more than this machine has. Use fewer lambdas."
        )


def _vector(name: str, value: Any) -> Floats:
    try:
        vector = np.array(value, ndmin=1)
        if vector.dtype.kind in "biufO" and vector.ndim == 1:
            return vector.astype(float)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} must be a number or a flat list of numbers.")


def read_lambdas(lambdas: Any, name: str = "lambdas") -> Floats:
    """Return the values in descending order."""
    values = _vector(name, lambdas)
    if not 1 <= len(values) <= MOST_LAMBDAS:
        raise ValueError(f"{name} must have 1 to {MOST_LAMBDAS:,} values, not {len(values):,}.")
    if not (allowed := (values >= 0) & (values <= _LARGEST_LAMBDA)).all():
        raise ValueError(
            f"{name} must be from 0 to {_LARGEST_LAMBDA:g}, not {values[allowed.argmin()]}."
        )
    return -np.sort(-values)


def read_factors(penalty_factor: Any, design: Design) -> Floats:
    """Return a factor for each predictor, scaled to average 1 with infinity counted as 1."""
    width = sum(design.term_widths)
    if penalty_factor is None:
        return np.ones(width)
    if is_instance(penalty_factor, "pandas", "Series") and penalty_factor.index.dtype.kind != "i":
        penalty_factor = penalty_factor.to_dict()
    if isinstance(penalty_factor, Mapping):
        factors = _named_factors(penalty_factor, design)
    elif len(factors := _vector("penalty_factor", penalty_factor)) != width:
        raise ValueError(
            f"penalty_factor has {len(factors):,} values but the model has {width:,} columns "
            "besides the intercept; pass one for each, or a dict by column or term."
        )
    if not (factors >= 0).all():
        raise ValueError("penalty_factor must not be negative or missing; 0 leaves a column free.")
    if width and not factors.any():
        raise ValueError("penalty_factor is zero for every column; use lm for no penalty.")
    return factors / np.where(factors < np.inf, factors, 1.0).mean() if width else factors


def _named_factors(named: Mapping[Any, Any], design: Design) -> Floats:
    columns = design.names[design.intercept :]
    ends = np.cumsum(design.term_widths, dtype=int).tolist()
    spans = zip(design.terms, [0, *ends], ends, strict=False)
    places = {term: slice(start, stop) for term, start, stop in spans}
    places |= {name: slice(j, j + 1) for j, name in enumerate(columns)}
    if unknown := [name for name in named if name not in places]:
        raise ValueError(
            f"penalty_factor names {unknown[0]!r}, which is not a penalised column or a term. "
            f"The terms begin with {', '.join(map(repr, design.terms[:5]))}."
        )
    factors = np.ones(len(columns))
    pairs = zip(named, _vector("penalty_factor", list(named.values())), strict=True)
    for name, value in sorted(pairs, key=lambda pair: places[pair[0]].start - places[pair[0]].stop):
        factors[places[name]] = value  # a column overrides its term
    return factors
