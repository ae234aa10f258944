"""Bringing fits of differently transformed responses back to the response itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fastreg.data.parts import Floats
from fastreg.formula.expressions import Call, Literal, Name, Node, columns_in
from fastreg.formula.subset import base_design

Inverse = Callable[[Floats], Floats]

# A prediction outside a transform's range goes back to the nearest edge of its domain.
_INVERSES: dict[str, Inverse] = {
    "I": np.positive,
    "as.numeric": np.positive,
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda values: 10.0**values,
    "log1p": np.expm1,
    "sqrt": lambda values: np.maximum(values, 0.0) ** 2,
    "exp": lambda values: np.log(np.maximum(values, 0.0)),
    "expm1": lambda values: np.log1p(np.maximum(values, -1.0)),
    "asinh": np.sinh,
    "asin": np.sin,
    "-": np.negative,
}


def untransformed(design: Any) -> tuple[str, Inverse] | None:
    """Return the column that a response is made from and the way back, if that is known."""
    formula = base_design(design).formula
    if formula is None:
        return design.response, np.positive
    node, steps = formula.response.node, []
    while isinstance(node, Call):
        undone = _undo(node)
        if undone is None:
            return None
        node = undone[0]
        steps.append(undone[1])

    def inverse(values: Floats) -> Floats:
        with np.errstate(all="ignore"):
            for step in steps:
                values = step(values)
        return values

    return (node.name, inverse) if isinstance(node, Name) else None


def _constant(node: Node) -> float | None:
    if isinstance(node, Literal):
        return None if isinstance(node.value, str) else float(node.value)
    if not isinstance(node, Call) or None in (values := [*map(_constant, node.arguments)]):
        return None
    if node.function == "-" and len(values) == 1:
        return -(values[0] or 0.0)
    if node.function == "/" and len(values) == 2 and values[1]:
        return (values[0] or 0.0) / values[1]
    return None


def _undo(call: Call) -> tuple[Node, Inverse] | None:
    """Return the argument that holds the column, and the way from the call's value back to it."""
    arguments = call.children
    if len(arguments) == 1:
        return (arguments[0], _INVERSES[call.function]) if call.function in _INVERSES else None
    is_first = bool(columns_in(arguments[0]))
    if len(arguments) != 2 or (other := _constant(arguments[is_first])) is None:
        return None
    inverses: dict[tuple[str, bool], Inverse] = {
        ("+", is_first): lambda values: values - other,
        ("*", is_first): lambda values: values / other,
        ("-", True): lambda values: values + other,
        ("-", False): lambda values: other - values,
        ("/", True): lambda values: values * other,
        ("/", False): lambda values: other / values,
        ("log", True): lambda values: other**values,
        ("^", True): lambda values: _root(values, other),
    }
    inverse = inverses.get((call.function, is_first))
    return None if inverse is None else (arguments[not is_first], inverse)


def _root(values: Floats, power: float) -> Floats:
    signed = values if power % 2 == 1 else np.maximum(values, 0.0)
    return np.copysign(abs(signed) ** np.reciprocal(power), signed)
