"""What an expression is worth on some data: numbers made a range at a time, or a factor."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastreg.data.factors import Factor, make_factor, row_ranges
from fastreg.data.levels import Level, plain_level
from fastreg.data.parts import Array, Floats, Values, take


@dataclass(frozen=True)
class Numeric:
    """Numbers in float64, NaN where missing. With no inputs it is a constant, read as a scalar."""

    read: Callable[[int, int], Any]
    inputs: tuple[Values, ...] = ()  # the stored columns that it is made from
    logical: bool = False  # true and false, as 1 and 0
    width: int | None = None  # the number of columns, if it is a matrix

    def rows(self, start: int, stop: int) -> Floats:
        with np.errstate(all="ignore"):
            block = self.read(start, stop)
        return block if self.inputs else np.full(stop - start, block)


Value = Numeric | Factor


def constant(number: float, *, logical: bool = False) -> Numeric:
    return Numeric(lambda start, stop: np.float64(number), logical=logical)


def stored(values: Values, subject: str, *, logical: bool = False) -> Numeric:
    """Read a column as floats. Infinity is refused here, before a transform can hide it."""

    def read(start: int, stop: int) -> Floats:
        return refuse_infinity(np.asarray(take(values, start, stop), np.float64), start, subject)

    return Numeric(read, (values,), logical)


def refuse_infinity(block: Floats, start: int, subject: str) -> Floats:
    if (infinite := np.isinf(block)).any():
        raise ValueError(
            f"{subject} is infinite in row {start + int(infinite.argmax())}. "
            "Remove the row, or mark the value as missing with NaN."
        )
    return block


def combine(function: Callable[..., Any], *operands: Numeric, logical: bool = False) -> Numeric:
    """Apply a function that works row by row."""
    inputs = {id(values): values for operand in operands for values in operand.inputs}
    return Numeric(
        lambda start, stop: function(*[operand.read(start, stop) for operand in operands]),
        tuple(inputs.values()),
        logical,
    )


def present_rows(numeric: Numeric, n_rows: int, subject: str) -> Iterator[Floats]:
    """Yield the values that are not missing, a range at a time."""
    for start, stop in row_ranges(n_rows):
        block = numeric.rows(start, stop)
        finite = np.isfinite(block)
        block = block if finite.all() else refuse_infinity(block, start, subject)[finite]
        if block.size:
            yield block


def whole_column(numeric: Numeric, n_rows: int) -> Floats:
    column = np.empty(n_rows if numeric.width is None else (n_rows, numeric.width))
    for start, stop in row_ranges(n_rows):
        column[start:stop] = numeric.rows(start, stop)
    return column


def truth_codes(numeric: Numeric, n_rows: int) -> Array:
    """Return 1 where a value is true, 0 where it is false and -1 where it is missing."""
    codes = np.empty(n_rows, np.int8)
    for start, stop in row_ranges(n_rows):
        block = numeric.rows(start, stop)
        codes[start:stop] = block != 0
        codes[start:stop][np.isnan(block)] = -1
    return codes


def level_constant(level: Level, n_rows: int) -> Factor:
    return Factor(np.broadcast_to(np.int8(0), n_rows), (level,))


def as_label_near(numeric: Numeric, constant: float, float_type: Any) -> Numeric:
    """Replace by their label the values that could be on the wrong side of a constant."""
    if not 0 < abs(constant) < 1e15:
        return numeric
    if float_type in (np.float32, np.float16):
        with np.errstate(over="ignore"):
            centre, reach, label = (
                float(float_type(constant)),
                0.0,
                plain_level(float_type(constant)),
            )
    else:  # those that agree with it to 15 digits
        label = centre = float(plain_level(constant))  # type: ignore[arg-type]
        reach, label = 0.5 * 10.0 ** (math.floor(math.log10(abs(centre))) - 14), constant
    return combine(lambda x: np.where(abs(x - centre) <= reach, float(label), x), numeric)  # type: ignore[arg-type]


def choose(test: Array, if_true: Factor, if_false: Factor) -> Factor:
    """Take each row's level from one of two factors, by the `truth_codes` in `test`."""
    shifted = np.where(if_false.codes < 0, -1, if_false.codes + np.int32(len(if_true.levels)))
    codes = np.where(test < 0, -1, np.where(test > 0, if_true.codes, shifted))
    return make_factor(codes, if_true.levels + if_false.levels)
