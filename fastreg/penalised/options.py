"""Checking the arguments that define a path."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from fastreg.arguments import is_whole
from fastreg.data.design import Design
from fastreg.data.folds import read_labels
from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Integers
from fastreg.data.storage import is_instance
from fastreg.penalised.blocks import LARGEST_BLOCK
from fastreg.penalised.penalty import Settings

MOST_LAMBDAS = 10_000


_LARGEST_LAMBDA = 1e200

Named = dict[Any, Any]  # the columns of each term or block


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


def check_path_size(settings: Settings, n_classes: int) -> None:
    count = settings.n_lambdas if settings.lambdas is None else len(settings.lambdas)
    if (needed := 2 * 8 * count * n_classes * len(settings.factors)) > memory_size():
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


def _by_column(
    name: str, value: Any, design: Design, default: float, blocks: Named | None = None
) -> Floats:
    """Read a value for each predictor: in order, or as a dict by column, term or block."""
    width = sum(design.term_widths)
    if is_instance(value, "pandas", "Series") and value.index.dtype.kind != "i":
        value = value.to_dict()
    if not isinstance(value, Mapping):
        values = _vector(name, value)
        if blocks is not None and len(values) == len(blocks) != width:
            value = dict(zip(blocks, values, strict=True))
        elif len(values) == width:
            return values
        else:
            raise ValueError(
                f"{name} has {len(values):,} values but the model has {width:,} columns besides "
                "the intercept; pass one for each, or a dict by column or term."
            )
    places = _term_columns(design) | (blocks or {})
    if not value.keys() <= places.keys():
        places = {own: [j] for j, own in enumerate(design.names[design.intercept :])} | places
    if unknown := [own for own in value if own not in places]:
        raise ValueError(
            f"{name} names {unknown[0]!r}, which is not a penalised column or a term. "
            f"The terms begin with {', '.join(map(repr, design.terms[:5]))}."
        )
    result, pairs = (
        np.full(width, default),
        zip(value, _vector(name, list(value.values())), strict=True),
    )
    for own, number in sorted(pairs, key=lambda pair: -len(places[pair[0]])):
        result[places[own]] = number  # a column overrides its term
    return result


def _term_columns(design: Design) -> Named:
    ends = np.cumsum(design.term_widths, dtype=int).tolist()
    return dict(zip(design.terms, map(range, [0, *ends], ends), strict=False))


def read_blocks(labels: Any, design: Design) -> Named:
    """Return the columns of each block, by default of each term."""
    blocks, width = _term_columns(design), sum(design.term_widths)
    if labels is not None:
        if is_instance(labels, "pandas", "Series") and labels.index.dtype.kind != "i":
            labels = labels.to_dict()
        if isinstance(labels, Mapping):
            names = design.names[design.intercept :]
            if absent := [name for name in names if name not in labels]:
                raise ValueError(f"blocks has no label for the column {absent[0]!r}.")
            labels = [labels[name] for name in names]
        if isinstance(labels, str) or np.shape(labels) != (width,):
            raise ValueError(
                f"blocks must have a label for each of the {width:,} columns besides the intercept."
            )
        codes, keys = read_labels(np.asarray(labels), "blocks", width, None)
        columns = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
        blocks = dict(zip(keys, columns, strict=True))
    for name, own in blocks.items():
        if len(own) > LARGEST_BLOCK:
            raise ValueError(
                f"The block {name!r} has {len(own):,} columns, and the limit is {LARGEST_BLOCK:,}. "
                "Merge levels, or use ridge or elastic_net."
            )
    return blocks


def block_numbers(blocks: Named, factors: Floats) -> Integers:
    """Return each column's block, after checking that a block has one penalty factor."""
    sizes, numbers = [*map(len, blocks.values())], np.empty(len(factors), np.int64)
    numbers[np.concatenate([numbers[:0], *blocks.values()])] = np.repeat(
        np.arange(len(sizes)), sizes
    )
    if (differs := factors != factors[np.unique(numbers, return_index=True)[1]][numbers]).any():
        name = list(blocks)[numbers[differs.argmax()]]
        raise ValueError(
            f"penalty_factor must be the same for all the columns of the block {name!r}."
        )
    return numbers


def read_factors(penalty_factor: Any, design: Design, blocks: Named | None) -> Floats:
    """Return a factor for each predictor, scaled to average 1 with infinity counted as 1."""
    if penalty_factor is None:
        return np.ones(sum(design.term_widths))
    if not len(factors := _by_column("penalty_factor", penalty_factor, design, 1.0, blocks)):
        return factors
    if not (factors >= 0).all():
        raise ValueError("penalty_factor must not be negative or missing; 0 leaves a column free.")
    if not factors.any():
        raise ValueError("penalty_factor is zero for every column; use lm for no penalty.")
    return factors / np.where(factors < np.inf, factors, 1.0).mean()


def read_bounds(lower: Any, upper: Any, positive: bool, design: Design) -> Floats | None:
    """Return the lower and upper bounds of the slopes, or None if there are none."""
    if lower is None and upper is None:
        return None
    bounds = np.empty((2, sum(design.term_widths)))
    for own, name, value, default in zip(
        bounds, ("lower", "upper"), (lower, upper), (-np.inf, np.inf), strict=True
    ):
        if value is None or (not isinstance(value, Mapping) and np.ndim(value) == 0):
            own[:] = default if value is None else _vector(name, value)
        else:
            own[:] = _by_column(name, value, design, default)
    least = np.maximum(bounds[0], 0.0) if positive else bounds[0]
    if not (allowed := (least <= bounds[1]) & (least < np.inf) & (bounds[1] > -np.inf)).all():
        j = int(allowed.argmin())
        raise ValueError(
            f"No slope of {design.names[j + design.intercept]!r} is from {least[j]:g} to "
            f"{bounds[1, j]:g}. lower must not be above upper, and no bound is infinity, not NaN."
        )
    return bounds if np.isfinite(bounds).any() else None
