"""The derivatives of a formula's expressions in one column, by the chain rule."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastreg.data.factors import Factor
from fastreg.formula.arithmetic import (
    ROW_FUNCTIONS,
    Numeric,
    combine,
    constant,
    if_else,
    stored,
    whole_column,
)
from fastreg.formula.evaluator import CallArguments, Evaluator
from fastreg.formula.expressions import Call, Name, Node, columns_in
from fastreg.formula.transforms import TRANSFORMS

_STEP = 1e-5  # of a value or its column's spread, for a supplied function

# A row function that is in neither table only has steps.
_OF_ONE: dict[str, Callable[[Any], Any]] = {
    "abs": np.sign,
    "sqrt": lambda x: 0.5 / np.sqrt(x),
    "log": lambda x: 1 / x,
    "log1p": lambda x: 1 / (1 + x),
    "log2": lambda x: 1 / (x * np.log(2)),
    "log10": lambda x: 1 / (x * np.log(10)),
    "sin": np.cos,
    "cos": lambda x: -np.sin(x),
    "tan": lambda x: np.cos(x) ** -2,
    "sinh": np.cosh,
    "cosh": np.sinh,
    "tanh": lambda x: np.cosh(x) ** -2,
    "asin": lambda x: (1 - x * x) ** -0.5,
    "acos": lambda x: -((1 - x * x) ** -0.5),
    "atan": lambda x: 1 / (1 + x * x),
    "asinh": lambda x: (1 + x * x) ** -0.5,
    "-": lambda x: -1.0,
    **dict.fromkeys(("exp", "expm1"), np.exp),
    **dict.fromkeys(("+", "as.numeric", "offset", "pmin", "pmax"), lambda x: 1.0),
}
_OF_TWO: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "+": lambda a, b: (1.0, 1.0),
    "-": lambda a, b: (1.0, -1.0),
    "*": lambda a, b: (b, a),
    "/": lambda a, b: (1 / b, -a / b / b),
    "^": lambda a, b: (b * a ** (b - 1), a**b * np.log(a)),
    "%%": lambda a, b: (1.0, -np.floor(a / b)),
    "log": lambda a, b: (1 / (a * np.log(b)), -np.log(a) / (b * np.log(b) ** 2)),
    "pmin": lambda a, b: (a <= b, a > b),
    "pmax": lambda a, b: (a >= b, a < b),
}


def only_steps(node: Node, column: Node) -> bool:
    """Say whether an expression reads a column only through functions such as floor."""
    if not isinstance(node, Call):
        return node != column
    name = node.function
    has_steps = name in ROW_FUNCTIONS and name not in (*_OF_ONE, *_OF_TWO, "ifelse", "cbind", "I")
    return has_steps or all(only_steps(each, column) for each in node.children)


def _chained(outer: Any, inner: Any) -> Any:
    """Where the argument does not move, the function's slope may be anything."""
    return np.where(inner == 0, 0.0, np.transpose(outer) * inner).T


def _of_row_function(name: str, *values_and_slopes: Any) -> Any:
    count = len(values_and_slopes) // 2
    (value, slope), *others = zip(values_and_slopes[:count], values_and_slopes[count:], strict=True)
    for other, its_slope in others:
        by_first, by_second = _OF_TWO[name](value, other)
        slope = _chained(by_first, slope) + _chained(by_second, its_slope)
        value = ROW_FUNCTIONS[name].apply(value, other)
    return (slope if others else _chained(_OF_ONE[name](value), slope)) + 0 * value


class Differentiator(Evaluator):
    def slope(self, node: Node, column: str) -> Numeric | None:
        """Return None if the expression does not depend on the column, or only in steps."""
        if column not in columns_in(node):
            return None
        if not isinstance(node, Call):
            return constant(1.0)
        name, value = node.function, self._value(node)
        if isinstance(value, Factor) or value.logical or not value.inputs:
            return None
        if name in self._functions:
            return self._by_differences(node, column)
        if name in TRANSFORMS:
            arguments = CallArguments(self, node, TRANSFORMS[name].options)
            inner = self.slope(arguments.nodes["x"], column)
            outer = TRANSFORMS[name](arguments).slope(self._learnt.numbers.get(node, {}))
            return inner and combine(_chained, outer, inner)
        nodes = node.children
        if name == "ifelse":
            nodes = tuple(self._bind(node, ["test", "yes", "no"]).values())
        elif name == "log":
            nodes = tuple(self._bind(node, ["x", "base"], 1).values())
        found = [self.slope(each, column) for each in nodes]
        slopes = [each or constant(0.0) for each in found]
        if name == "I" or not any(found):
            return found[0]
        if name == "ifelse":
            return combine(if_else, self._vector(nodes[0]), *slopes[1:])
        if name == "cbind":
            return combine(
                lambda own, *each: np.transpose(np.broadcast_arrays(own[:, 0], *each)[1:]),
                value,
                *slopes,
            )
        if name not in _OF_ONE and name not in _OF_TWO:
            return None
        return combine(partial(_of_row_function, name), *map(self._vector, nodes), *slopes)

    def _by_differences(self, call: Call, column: str) -> Numeric:
        x = whole_column(self._vector(Name(column)), self._n_rows)
        present = x[np.isfinite(x)]
        spread = (present.std() or abs(present).max() or 1.0) if len(present) else 1.0
        steps, sides = _STEP * np.where(x == 0, spread, np.minimum(abs(x), spread)), []
        for moved in x - steps, x + steps:
            other = Evaluator(self._frame, self._functions, self._learnt, learning=False)
            other._values[Name(column)] = stored(moved, column)
            value: Any = other._value(call)
            sides.append(whole_column(value, self._n_rows))
        return stored(((sides[1] - sides[0]).T / ((x + steps) - (x - steps))).T, call.function)
