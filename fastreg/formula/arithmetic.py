"""The functions and operators that work on numbers row by row, with R's rules for NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.factors import Factor, make_factor, row_ranges
from fastreg.data.levels import Level, plain_level
from fastreg.data.parts import Array, Floats, FloatType, Values, take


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


def as_label_near(numeric: Numeric, constant: float, float_type: FloatType) -> Numeric:
    """Replace by their label the values that could be on the wrong side of a constant."""
    if not 0 < abs(constant) < 1e15:
        return numeric
    if float_type is not None and float_type in (np.float32, np.float16):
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


class RowFunction(NamedTuple):
    apply: Callable[..., Any]
    parameters: tuple[str, ...] | None = ("x",)  # None takes any number of operands
    n_optional: int = 0
    logical: bool = False


def _chain(binary: Callable[[Any, Any], Any], *, logical: bool = False) -> RowFunction:
    return RowFunction(lambda *operands: reduce(binary, operands), None, logical=logical)


def _comparison(test: Callable[[Any, Any], Any]) -> RowFunction:
    return _chain(
        lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, test(a, b)), logical=True
    )


def _minus(first: Any, *others: Any) -> Any:
    return reduce(np.subtract, others, first) if others else -first


def _log(x: Any, base: Any = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _round(x: Any, digits: Any = 0) -> Any:
    """Take the nearer of the decimals on either side, as floats, and the even one in a tie."""
    digits = np.floor(digits + 0.5)
    scale = 10.0**digits
    below, above = np.floor(x * scale), np.ceil(x * scale)
    down, up = x - below / scale, above / scale - x
    nearer = np.where((down < up) | ((down == up) & (below % 2 == 0)), below, above) / scale
    return np.where((digits > 0) & (abs(x * scale) >= 1e15), x, nearer)


def if_else(test: Any, yes: Any, no: Any) -> Any:
    return np.where(np.isnan(test), np.nan, np.where(test != 0, yes, no))


_AS_IN_NUMPY = "abs sqrt exp expm1 log1p log2 log10 sin cos tan sinh cosh tanh floor trunc sign"

ROW_FUNCTIONS = {name: RowFunction(getattr(np, name)) for name in _AS_IN_NUMPY.split()} | {
    "asin": RowFunction(np.arcsin),
    "acos": RowFunction(np.arccos),
    "atan": RowFunction(np.arctan),
    "asinh": RowFunction(np.arcsinh),
    "ceiling": RowFunction(np.ceil),
    "as.numeric": RowFunction(np.positive),
    "offset": RowFunction(np.positive),
    "log": RowFunction(_log, ("x", "base"), 1),
    "round": RowFunction(_round, ("x", "digits"), 1),
    "pmin": _chain(np.minimum),
    "pmax": _chain(np.maximum),
    "+": _chain(np.add),
    "-": RowFunction(_minus, None),
    "*": _chain(np.multiply),
    "/": _chain(np.divide),
    "^": _chain(np.power),
    "%%": _chain(np.mod),
    "%/%": _chain(np.floor_divide),
    "<": _comparison(np.less),
    "<=": _comparison(np.less_equal),
    ">": _comparison(np.greater),
    ">=": _comparison(np.greater_equal),
    "==": _comparison(np.equal),
    "!=": _comparison(np.not_equal),
    # One side can settle the answer although the other is missing.
    "&": _chain(lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b), logical=True),
    "|": _chain(lambda a, b: np.where((a == 1) | (b == 1), 1.0, a + b), logical=True),
    "!": RowFunction(lambda x: 1 - np.abs(np.sign(x)), logical=True),
}
