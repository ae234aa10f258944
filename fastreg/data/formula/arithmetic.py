"""The functions and operators that work on numbers row by row, with R's rules for NaN."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np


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
