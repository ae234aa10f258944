"""The rows that a tree is grown on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from fastreg.data.limits import memory_size
from fastreg.data.parts import Floats, Integers, Values, take
from fastreg.data.rows import NO_FLOATS, Rows
from fastreg.exceptions import NO_WEIGHT
from fastreg.kernels.simd import LANES
from fastreg.kernels.trees.sorting import MOST_ROWS
from fastreg.passes.screen import NotFiniteError
from fastreg.trees.features import Features, read_features

_ROW_BYTES = 100  # of vectors and working space, apart from the lists


def check_memory(needed: float, what: str, advice: str) -> None:
    if needed > memory_size():
        raise ValueError(
            f"{what} needs {needed / 1e9:,.1f} GB, and this machine has "
            f"{memory_size() / 1e9:,.1f} GB. {advice}"
        )


def power_of_two(size: float) -> float:
    """Return a unit near `size` by which numbers can be divided exactly."""
    return math.ldexp(0.5, math.frexp(size)[1])


def _vector(values: Values, rows: Rows) -> Floats:
    result = np.array(take(values, 0, rows.n_rows), float).reshape(rows.n_rows)
    if rows.keep is not None:
        result[~rows.keep] = 0.0
    if not np.isfinite(result).all():
        raise NotFiniteError
    return result


@dataclass(frozen=True, eq=False)
class TreeSample:
    """The response and the weights of every input row, scaled so that no square can overflow."""

    rows: Rows
    features: Features
    response: Floats  # less any offset
    unit: float
    weights: Floats  # empty if there are none
    used: Integers  # the complete rows of positive weight; empty if that is all of them
    fills: Floats  # what replaces each feature's missing values; empty for nothing

    @classmethod
    def of(cls, rows: Rows, features: Features, imputes: bool) -> TreeSample:
        """Raises NotFiniteError if the rows have not been screened, and need to be."""
        assert rows.response is not None
        _check_size(rows, len(features))
        response, weights, is_used = _vector(rows.response, rows), NO_FLOATS, rows.keep
        if rows.offset is not None:
            response -= _vector(rows.offset, rows)
        if rows.weights is not None:
            weights = _vector(rows.weights, rows)
            if weights.min() < 0:
                raise NotFiniteError
            weights /= power_of_two(weights.max())
            is_used = weights > 0
            response[~is_used] = 0.0
        if is_used is not None and not is_used.any():
            raise ValueError(NO_WEIGHT)
        used = np.flatnonzero([] if is_used is None or is_used.all() else is_used)
        unit = power_of_two(max(response.max(), -response.min()))
        response /= unit
        sample = cls(rows, features, response, unit, weights, used, NO_FLOATS)
        return replace(sample, fills=sample._means()) if imputes else sample

    @property
    def size(self) -> int:
        return len(self.used) or self.rows.n_rows

    def of_used(self, vector: Floats) -> Floats:
        return vector[self.used] if len(self.used) and len(vector) else vector[: self.rows.n_rows]

    def new_vectors(self, count: int, dtype: type = float) -> Floats:
        """Return vectors with room for every row, and for a SIMD load that starts at the last."""
        return np.empty((count, self.rows.n_rows + LANES + 1), dtype)

    def read(self) -> Floats:
        """Return a new vector for each feature."""
        vectors = self.new_vectors(len(self.features))
        if not read_features(self.rows, self.features, self.fills, vectors):
            raise NotFiniteError
        return vectors

    def _means(self) -> Floats:
        vectors, means = self.new_vectors(len(self.features)), np.zeros(len(self.features))
        read_features(self.rows, self.features, NO_FLOATS, vectors)
        weights = self.of_used(self.weights) if len(self.weights) else np.ones(self.size)
        for feature, vector in enumerate(map(self.of_used, vectors)):
            if (known := ~np.isnan(vector)).any():
                values, shares = vector[known], weights[known] / weights[known].sum()
                means[feature] = values[0] + (shares * (values - values[0])).sum()
        return means


def _check_size(rows: Rows, width: int) -> None:
    if rows.n_rows > MOST_ROWS:
        raise ValueError(f"A tree takes at most {MOST_ROWS:,} rows, not {rows.n_rows:,}.")
    check_memory(
        rows.n_rows * (width * (16 if rows.weights is None else 24) + _ROW_BYTES),
        f"A tree keeps every predictor dense and sorted, which for {rows.n_rows:,} rows of "
        f"{width:,} predictors",
        "Use fewer rows or predictors.",
    )
