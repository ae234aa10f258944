"""The pieces of a design matrix. Each refers to the caller's memory or is made on demand."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
FloatType = type[np.floating[Any]] | None  # of a column, which is None if it holds no floats


@dataclass(frozen=True)
class Computed:
    """Columns made a range of rows at a time: a transform, or storage that needs converting.

    `compute(start, stop)` is called from several threads at once. Missing values are NaN.
    """

    compute: Callable[[int, int], Array]
    inputs: Sequence[Values] = ()  # the caller's arrays that it reads, unless a frame lists them


Values = Array | Computed  # one column (1-D) or several (rows by columns), of any real dtype


def take(values: Values, start: int, stop: int) -> Array:
    """Return rows `start` to `stop`."""
    return values.compute(start, stop) if isinstance(values, Computed) else values[start:stop]


def joined(pieces: Sequence[Values], lengths: Sequence[int]) -> Values:
    """Present consecutive chunks as one column; a range inside one chunk is not copied."""
    if len(pieces) < 2:
        return pieces[0] if pieces else np.empty(0)
    starts = [0, *accumulate(lengths)]

    def compute(start: int, stop: int) -> Array:
        blocks = []
        index, stop = bisect_right(starts, start) - 1, min(stop, starts[-1])
        while starts[index] < stop:
            first = starts[index]
            end = min(stop - first, lengths[index])
            blocks.append(take(pieces[index], max(start - first, 0), end))
            index += 1
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks or [np.empty(0)])

    return Computed(compute, pieces)


class Dense(NamedTuple):
    """Numeric columns, and the position of each among the design's columns."""

    values: Values
    positions: Integers


class Coded(NamedTuple):
    """Dummies kept as codes: row i has `values[i]`, or 1, in column `positions[codes[i]]`.

    A position of -1 (a baseline) has no column. Codes are -1 only in rows that are left out.
    """

    codes: Values
    positions: Integers
    values: Values | None = None


class Sparse(NamedTuple):
    """A SciPy matrix in canonical CSR or CSC form, and the position of each of its columns."""

    matrix: Any
    positions: Integers


def by_row(matrix: Any) -> Callable[[], Any]:
    """Return a function that gives the CSR form, made once and only if some pass reads rows."""
    convert, lock = cache(matrix.tocsr), Lock()

    def converted() -> Any:
        with lock:
            return convert()

    return converted


def densified(part: Sparse) -> Dense:
    """Present a sparse matrix as dense columns, which are made a range of rows at a time."""
    rows, arrays = by_row(part.matrix), (part.matrix.data, part.matrix.indices, part.matrix.indptr)
    return Dense(Computed(lambda start, stop: rows()[start:stop].toarray(), arrays), part.positions)


# Position 0 is always the constant, whether or not the model has an intercept.
Part = Dense | Coded | Sparse


def as_matrix(parts: Sequence[Part], n_rows: int, n_columns: int) -> Floats:
    """Write out the columns, by position. The constant is left as zeros."""
    result = np.zeros((n_rows, n_columns + 1), order="F")  # the last takes the baselines
    for part in parts:
        if isinstance(part, Coded):
            values = 1.0 if part.values is None else take(part.values, 0, n_rows)
            result[np.arange(n_rows), part.positions[take(part.codes, 0, n_rows)]] = values
        else:
            own = take((densified(part) if isinstance(part, Sparse) else part).values, 0, n_rows)
            result[:, part.positions] = own.reshape(n_rows, len(part.positions))
    return result[:, :-1]
