"""From a formula's text to its terms. Column names are looked up, and never parsed."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from fastreg.exceptions import warn
from fastreg.formula.expressions import (
    COMPARISONS,
    Call,
    ExpressionParser,
    Literal,
    Name,
    Node,
    Tokens,
    check_depth,
    columns_in,
)
from fastreg.formula.terms import Formula, Term, Variable

MAX_TERMS = 50_000
MOST_ABSORBED = 64
_MAX_PRODUCTS = 2_000_000  # tried for one operator, most of which may be repeats

Product = frozenset[int]
Products = dict[Product, None]  # an ordered set

# A formula is given as symbols, variables' numbers, and these.
DOT, ZERO, ONE, NEGATION = "dot", "zero", "one", "negation"
Item = str | int

_PRECEDENCE = {"+": 1, "-": 1, "*": 3, "/": 3, "%in%": 4, ":": 5, "^": 6}
_NEGATION_PRECEDENCE = 2
OPERATORS = frozenset(_PRECEDENCE)


class _Operation(NamedTuple):
    """A node of the syntax tree. A negation has no left side."""

    symbol: str
    left: _Tree | None
    right: _Tree


_Tree = _Operation | Item


def _syntax_tree(items: list[Item], least: int = 0) -> _Tree:
    """Pop an expression whose operators bind above `least`, by precedence climbing."""
    tree: _Tree = items.pop()
    if tree == NEGATION:
        tree = _Operation(NEGATION, None, _syntax_tree(items, _NEGATION_PRECEDENCE))
    elif tree == "(":
        tree = _syntax_tree(items)
        items.pop()
    while items and (precedence := _PRECEDENCE.get(str(items[-1]), 0)) > least:
        tree = _Operation(str(items.pop()), tree, _syntax_tree(items, precedence))
    return tree


class Expansion:
    """The terms of a well-formed right side. The number after `^` is an exponent."""

    def __init__(self, items: Sequence[Item], dot: Iterable[Product]) -> None:
        self.intercept: bool | None = None  # the last thing that the formula says about it
        self._dot = list(dot)
        tree = _syntax_tree(list(reversed(items)))
        self.products = sorted(self._expand(tree, adding=True), key=len)

    def _expand(self, tree: _Tree, *, adding: bool) -> Products:
        # Long formulas lean left, so that side is walked without recursion.
        pending = []
        while isinstance(tree, _Operation) and tree.left is not None:
            pending.append(tree)
            tree = tree.left
        products = self._leaf(tree, adding)
        for symbol, left, right in reversed(pending):
            if symbol == "+":
                products.update(self._expand(right, adding=adding))
            elif symbol == "-":
                for product in self._expand(right, adding=not adding):
                    products.pop(product, None)
            elif left in (ZERO, ONE) or right in (ZERO, ONE):
                raise ValueError(
                    f"In a formula, 0 and 1 only remove or add the intercept, so {symbol!r} "
                    "cannot apply to them. Put arithmetic inside I(), as in I(1 / x)."
                )
            elif symbol == "^":
                assert isinstance(right, int)
                if isinstance(left, int) and right > 1:
                    warn(
                        "In a formula, ^ crosses terms, so on one variable it does nothing. "
                        "For a power, write I(x^2) or poly(x, 2)."
                    )
                products = _power(products, right)
            else:
                products = _combine(symbol, products, self._expand(right, adding=adding))
            _check_count(products)
        return products

    def _leaf(self, leaf: _Tree, adding: bool) -> Products:
        if isinstance(leaf, _Operation):
            self._expand(leaf.right, adding=not adding)
            return {}
        if leaf in (ZERO, ONE):
            self.intercept = (leaf == ONE) == adding
            return {}
        return dict.fromkeys(self._dot if leaf == DOT else [frozenset({int(leaf)})])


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


# Parentheses directly around one of these hold a variable, not a group of terms.
_ARITHMETIC_ONLY = frozenset((*COMPARISONS, "&", "|", "!", "%%", "%/%"))


@lru_cache(maxsize=64)
def parse(
    text: str, columns: tuple[str, ...], exclude: tuple[str, ...] = (), takes_parts: bool = False
) -> Formula:
    """Read a formula. A dot stands for the `columns` in neither the response nor `exclude`.

    It may have parts after a bar only if the model `takes_parts`.
    """
    tokens, known = Tokens(text), frozenset(columns)
    response = _response(tokens, known, None)
    taken = {*columns_in(response.node), *exclude, *_names_after_bar(tokens)}
    dot = [Term((Variable(Name(name), name),)) for name in columns if name not in taken]
    formula = _RightSide(tokens, known, dot).formula(response, intercept=True)
    if tokens.next.symbol == "|" and not takes_parts:
        raise tokens.error(
            "only lm and glm take absorbed effects or instruments, after '|', and not for a "
            "response of classes. Write a factor as a term, as in y ~ x + factor(g), and put a "
            "logical or in parentheses."
        )
    formula = _with_later_parts(tokens, known, formula, None)
    if Term((response,)) in (*formula.terms, *formula.absorbed):
        raise ValueError(f"The response {response.label} is also a predictor; remove that term.")
    return replace(formula, text=tokens.written_since(0))


def parse_change(text: str, old: Formula, columns: tuple[str, ...]) -> Formula:
    """Read a formula in which a dot stands for the same part of `old`. A part left out stays.

    The result's `subtracted` only reports what the change mentions and does not use.
    """
    tokens, known = Tokens(text), frozenset(columns)
    response = _response(tokens, known, old.response)
    dot = [*old.parts[0], *(Term((offset,)) for offset in old.offsets)]
    right = _RightSide(tokens, known, dot)
    had_constant = old.intercept or bool(old.absorbed)
    new = right.formula(response, intercept=had_constant or not right.has_dot)
    terms = (term for term in new.terms if term.variables != (response,))
    new = replace(new.with_terms(terms), subtracted=new.subtracted)
    return _with_later_parts(tokens, known, new, old)


def _dividers(tokens: Tokens) -> list[int]:
    """Return the places of the bars and tildes to come that no parentheses enclose."""
    depth, places = 0, []
    for place, token in enumerate(tokens.all[tokens.place :], tokens.place):
        depth += (token.symbol == "(") - (token.symbol == ")")
        if not depth and token.symbol in ("|", "~"):
            places.append(place)
    return places


def _names_after_bar(tokens: Tokens) -> list[str]:
    later = tokens.all[min(_dividers(tokens), default=len(tokens.all)) :]
    pairs = pairwise(later)
    return [a.content for a, b in pairs if a.kind in ("name", "quoted") and b.symbol != "("]


def _with_later_parts(
    tokens: Tokens, columns: Container[str], formula: Formula, old: Formula | None
) -> Formula:
    """Read `| absorbed` and `| instrumented ~ instruments`, either of which may be left out."""
    absorbed, (_, instruments, instrumented) = (old or formula).absorbed, (old or formula).parts
    unused = formula.subtracted

    def part(dot: tuple[Term, ...], *, crosses: bool = False) -> tuple[Term, ...]:
        nonlocal unused
        tokens.advance()
        right = _RightSide(tokens, columns, list(dot), crosses=crosses)
        read = right.formula(formula.response, intercept=True)
        if read.offsets or (right.has_dot and old is None):
            raise tokens.error("after '|' it takes only named terms, with no dot or offset().")
        unused += read.subtracted
        return read.terms

    layout = "".join(tokens.all[place].symbol for place in _dividers(tokens))
    if layout not in ("", "|", "|~", "||~"):
        raise tokens.error("its parts are y ~ x | absorbed factors | instrumented ~ instruments.")
    if layout in ("|", "||~"):
        absorbed = part(absorbed, crosses=True)
    if "~" in layout:
        instrumented, instruments = part(instrumented), part(instruments)
    if twice := [term for term in instrumented if term in (*formula.terms, *instruments)]:
        raise tokens.error(
            f"{twice[0]} is instrumented, so it belongs only between the '|' and the second '~'."
        )
    instruments = tuple(term for term in instruments if instrumented and term not in formula.terms)
    if len(absorbed) > MOST_ABSORBED:
        raise tokens.error(f"it absorbs {len(absorbed):,} factors; the limit is {MOST_ABSORBED}.")
    return replace(
        formula,
        terms=(*formula.terms, *instruments, *instrumented),
        intercept=formula.intercept and not absorbed,
        subtracted=unused,
        absorbed=absorbed,
        n_instruments=len(instruments),
        n_instrumented=len(instrumented),
    )


def _response(tokens: Tokens, columns: Container[str], old: Variable | None) -> Variable:
    symbols = [token.symbol for token in tokens.all]
    if symbols.count("~") not in (1, 1 + ("|" in symbols)):
        raise tokens.error("it needs one '~' between the response and the terms, as in y ~ x.")
    if tokens.accept("~"):
        if old is None:
            raise tokens.error("it needs a response before the '~', as in y ~ x.")
        return old
    bracketed = tokens.next.symbol == "("
    node = ExpressionParser(tokens, columns, old.node if old else None).expression()
    if old and node == old.node:
        response = old
    elif isinstance(node, Call) and node.function == "+" and not bracketed:
        raise tokens.error("a formula has one response. For a sum, write I(y + z).")
    else:
        response = _variable(tokens, node, tokens.written_since(0, str(old)))
    tokens.expect("~")
    return response


def bound_columns(response: Variable) -> list[tuple[str, Variable]]:
    """Return the name and the variable of each column in a response written as cbind(...)."""
    tokens, columns = Tokens(response.label), set(columns_in(response.node))
    result: list[tuple[str, Variable]] = []
    tokens.place = [token.text for token in tokens.all].index("cbind") + 2
    while not result or tokens.accept(","):
        name = ""
        if tokens.after_next.symbol == "=":
            name = tokens.advance().text
            tokens.advance()
        first = tokens.place
        node = ExpressionParser(tokens, columns).expression()
        variable = _variable(tokens, node, tokens.written_since(first))
        result.append((name or variable.label, variable))
    return result


def _variable(tokens: Tokens, node: Node, written: str) -> Variable:
    if isinstance(node, Literal):
        raise tokens.error(
            f"{written} is a constant, not a column. Put arithmetic inside I(), as in I(2 * x), "
            "and an unusual column's name in backticks."
        )
    return Variable(node, node.name if isinstance(node, Name) else written)


class _RightSide:
    """Checks the syntax of the terms, and numbers the variables as they first appear."""

    def __init__(
        self, tokens: Tokens, columns: Container[str], dot: list[Term], *, crosses: bool = False
    ) -> None:
        """If it `crosses`, a^b is a:b."""
        self._tokens, self._crosses = tokens, crosses
        self._expressions = ExpressionParser(tokens, columns)
        self._dot = dot
        self._numbers: dict[Variable, int] = {}
        self._items: list[Item] = []
        self.has_dot = False
        self._read_terms(0)
        if tokens.next.symbol in ("|", "~"):
            return
        if tokens.next.symbol in _ARITHMETIC_ONLY:
            raise tokens.error(
                f"{tokens.next.text!r} does not combine terms. Put a comparison in parentheses, "
                "as in (x > 0), and arithmetic inside I()."
            )
        if tokens.next.kind != "end":
            raise tokens.unexpected("an operator such as '+'")

    def formula(self, response: Variable, *, intercept: bool) -> Formula:
        """Expand the terms. `intercept` holds unless they say otherwise."""
        dot = self._dot if self.has_dot else []
        products = (frozenset(map(self._numbers.__getitem__, term.variables)) for term in dot)
        expansion = Expansion(self._items, products)
        variables = list(self._numbers)
        terms, offsets = [], []
        for product in expansion.products:
            members = tuple(variables[number] for number in sorted(product))
            if not any(variable.is_offset for variable in members):
                terms.append(Term(members))
            elif len(members) == 1:
                offsets.append(members[0])
            elif any(variable.is_offset and variable not in offsets for variable in members):
                raise ValueError("An offset cannot be part of an interaction; add it with '+'.")
        used = frozenset[int]().union(*expansion.products)
        return Formula(
            response,
            tuple(terms),
            intercept if expansion.intercept is None else expansion.intercept,
            tuple(offsets),
            tuple(variable for number, variable in enumerate(variables) if number not in used),
        )

    def _read_terms(self, depth: int) -> None:
        tokens = self._tokens
        check_depth(tokens, depth)
        self._read_operand(depth)
        while tokens.next.symbol in OPERATORS:
            symbol = tokens.advance().symbol
            symbol = ":" if symbol == "^" and self._crosses else symbol
            self._items.append(symbol)
            if symbol == "^":
                self._items.append(self._exponent())
            else:
                self._read_operand(depth)

    def _exponent(self) -> int:
        text = self._tokens.advance().text
        if not (text.isascii() and text.isdigit() and int(text) > 0):
            raise self._tokens.error(
                "between terms, '^' needs a positive whole number. For a power, write I(x^0.5)."
            )
        return int(text)

    def _read_operand(self, depth: int) -> None:
        tokens, negated = self._tokens, False
        while tokens.next.symbol in ("+", "-"):
            negated ^= tokens.advance().symbol == "-"
        if negated:
            if self._items and self._items[-1] not in ("+", "-", "("):
                raise tokens.error("only whole terms can be subtracted. For a sign, write I(-x).")
            self._items.append(NEGATION)
        first = tokens.place
        if tokens.accept("."):
            self._read_dot()
        elif tokens.next.text in ("0", "1"):
            self._items.append(ZERO if tokens.advance().text == "0" else ONE)
        elif tokens.next.symbol == "!":
            raise tokens.error("a negation needs parentheses, as in (!flag).")
        elif not tokens.accept("("):
            self._add(self._expressions.operand(depth), first)
        elif self._holds_variable():
            self._add(self._expressions.expression(0, depth + 1), first + 1)
            tokens.expect(")")
        else:
            self._items.append("(")
            self._read_terms(depth + 1)
            tokens.expect(")")
            self._items.append(")")

    def _read_dot(self) -> None:
        self._items.append(DOT)
        if not self.has_dot:
            self.has_dot = True
            for term in self._dot:
                for variable in term.variables:
                    self._number(variable)

    def _add(self, node: Node, first: int) -> None:
        written = self._tokens.written_since(first)
        self._items.append(self._number(_variable(self._tokens, node, written)))

    def _number(self, variable: Variable) -> int:
        return self._numbers.setdefault(variable, len(self._numbers))

    def _holds_variable(self) -> bool:
        """Look ahead to the parenthesis that closes the one just opened."""
        tokens, depth = self._tokens.all, 0
        for place in range(self._tokens.place, len(tokens) - 1):
            symbol = tokens[place].symbol
            depth += (symbol == "(") - (symbol == ")")
            if depth < 0:
                break
            is_membership = symbol == "%in%" and tokens[place + 1].text == "c"
            if depth == 0 and (
                symbol in _ARITHMETIC_ONLY or (is_membership and tokens[place + 2].symbol == "(")
            ):
                return True
        return False
