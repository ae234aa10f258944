"""R's algebra of terms, on variables that are only numbers. formulaic builds the syntax tree."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from formulaic.parser.algos import tokens_to_ast
from formulaic.parser.types import ASTNode, Operator, OperatorResolver, Token

from fastreg.exceptions import warn

MAX_TERMS = 50_000
_MAX_PRODUCTS = 2_000_000  # tried for one operator, most of which may be repeats

Product = frozenset[int]
Products = dict[Product, None]  # an ordered set

# A formula is given as symbols, variables' numbers, and these.
DOT, ZERO, ONE, NEGATION = "dot", "zero", "one", "negation"
Item = str | int

_PRECEDENCE = {"+": 1, "-": 1, "*": 3, "/": 3, "%in%": 4, ":": 5, "^": 6}
OPERATORS = frozenset(_PRECEDENCE)


class _Resolver(OperatorResolver):
    @property
    def operators(self) -> list[Operator]:
        return [
            Operator(NEGATION, arity=1, precedence=2, fixity="prefix"),
            *(
                Operator(symbol, arity=2, precedence=precedence, associativity="left")
                for symbol, precedence in _PRECEDENCE.items()
            ),
        ]


def _placeholder(item: Item) -> Token:
    if item in ("(", ")"):
        return Token(str(item), kind="context")
    return Token(str(item), kind="operator" if item in OPERATORS or item == NEGATION else "name")


class Expansion:
    """The terms of a well-formed right side. The number after `^` is an exponent."""

    def __init__(self, items: Sequence[Item], dot: Iterable[Product]) -> None:
        self.intercept: bool | None = None  # the last thing that the formula says about it
        self._dot = list(dot)
        tree = tokens_to_ast(map(_placeholder, items), _Resolver())
        self.products = sorted(self._expand(tree, adding=True), key=len)

    def _expand(self, tree: Any, *, adding: bool) -> Products:
        # Long formulas lean left, so that side is walked without recursion.
        pending = []
        while isinstance(tree, ASTNode) and tree.operator.arity == 2:
            left, right = tree.args
            pending.append((tree.operator.symbol, left, right))
            tree = left
        products = self._leaf(tree, adding)
        for symbol, left, right in reversed(pending):
            if symbol == "+":
                products.update(self._expand(right, adding=adding))
            elif symbol == "-":
                for product in self._expand(right, adding=not adding):
                    products.pop(product, None)
            elif any(isinstance(side, Token) and side in (ZERO, ONE) for side in (left, right)):
                raise ValueError(
                    f"In a formula, 0 and 1 only remove or add the intercept, so {symbol!r} "
                    "cannot apply to them. Put arithmetic inside I(), as in I(1 / x)."
                )
            elif symbol == "^":
                if isinstance(left, Token) and left.token != DOT and int(right.token) > 1:
                    warn(
                        "In a formula, ^ crosses terms, so on one variable it does nothing. "
                        "For a power, write I(x^2) or poly(x, 2)."
                    )
                products = _power(products, int(right.token))
            else:
                products = _combine(symbol, products, self._expand(right, adding=adding))
            _check_count(products)
        return products

    def _leaf(self, leaf: Any, adding: bool) -> Products:
        if isinstance(leaf, ASTNode):
            self._expand(next(iter(leaf.args)), adding=not adding)
            return {}
        if leaf.token in (ZERO, ONE):
            self.intercept = (leaf.token == ONE) == adding
            return {}
        return dict.fromkeys(self._dot if leaf.token == DOT else [frozenset({int(leaf.token)})])


def _combine(symbol: str, left: Products, right: Products) -> Products:
    if symbol == ":":
        return _interact(left, right)
    if symbol == "*":
        return left | right | _interact(left, right)
    if symbol == "/":
        return left | _interact(_merged(left), right)
    return _interact(left, _merged(right))  # %in%


def _merged(products: Products) -> Products:
    return {frozenset[int]().union(*products): None}


def _interact(left: Products, right: Products) -> Products:
    if len(left) * len(right) > _MAX_PRODUCTS:
        raise _too_many()
    products: Products = {}
    for first in left:
        products.update(dict.fromkeys(first | second for second in right))
        _check_count(products)
    return products


def _power(base: Products, exponent: int) -> Products:
    products = base
    for _ in range(min(exponent, len(base)) - 1):
        products = _interact(base, products)
    return products


def _check_count(products: Products) -> None:
    if len(products) > MAX_TERMS:
        raise _too_many()


def _too_many() -> ValueError:
    return ValueError(
        f"The formula expands to too many terms (the limit is {MAX_TERMS:,}). "
        "Use fewer variables, or interactions of a lower order."
    )
