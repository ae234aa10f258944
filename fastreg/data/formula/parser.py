"""From a formula's text to its terms. Column names are looked up, and never parsed."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import lru_cache

from fastreg.data.formula import algebra
from fastreg.data.formula.expressions import (
    COMPARISONS,
    Call,
    ExpressionParser,
    Literal,
    Name,
    Node,
    check_depth,
    columns_in,
)
from fastreg.data.formula.terms import Formula, Term, Variable
from fastreg.data.formula.tokens import Tokens

# Parentheses directly around one of these hold a variable, not a group of terms.
_ARITHMETIC_ONLY = frozenset((*COMPARISONS, "&", "|", "!", "%%", "%/%"))


@lru_cache(maxsize=64)
def parse(text: str, columns: tuple[str, ...], exclude: tuple[str, ...] = ()) -> Formula:
    """Read a formula. A dot stands for the `columns` in neither the response nor `exclude`."""
    tokens, known = Tokens(text), frozenset(columns)
    response = _response(tokens, known, None)
    taken = {*columns_in(response.node), *exclude}
    dot = [Term((Variable(Name(name), name),)) for name in columns if name not in taken]
    formula = _RightSide(tokens, known, dot).formula(response, intercept=True)
    if Term((response,)) in formula.terms:
        raise ValueError(f"The response {response.label} is also a predictor; remove that term.")
    return replace(formula, text=tokens.written_since(0))


def parse_change(text: str, old: Formula, columns: tuple[str, ...]) -> Formula:
    """Read a formula in which a dot stands for the same side of `old`.

    The result's `subtracted` only reports what the change mentions and does not use.
    """
    tokens, known = Tokens(text), frozenset(columns)
    response = _response(tokens, known, old.response)
    dot = [*old.terms, *(Term((offset,)) for offset in old.offsets)]
    right = _RightSide(tokens, known, dot)
    new = right.formula(response, intercept=old.intercept or not right.has_dot)
    terms = (term for term in new.terms if term.variables != (response,))
    return replace(new.with_terms(terms), subtracted=new.subtracted)


def _response(tokens: Tokens, columns: Container[str], old: Variable | None) -> Variable:
    if sum(token.symbol == "~" for token in tokens.all) != 1:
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

    def __init__(self, tokens: Tokens, columns: Container[str], dot: list[Term]) -> None:
        self._tokens = tokens
        self._expressions = ExpressionParser(tokens, columns)
        self._dot = dot
        self._numbers: dict[Variable, int] = {}
        self._items: list[algebra.Item] = []
        self.has_dot = False
        self._read_terms(0)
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
        expansion = algebra.Expansion(self._items, products)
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
        while tokens.next.symbol in algebra.OPERATORS:
            symbol = tokens.advance().symbol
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
            self._items.append(algebra.NEGATION)
        first = tokens.place
        if tokens.accept("."):
            self._read_dot()
        elif tokens.next.text in ("0", "1"):
            self._items.append(algebra.ZERO if tokens.advance().text == "0" else algebra.ONE)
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
        self._items.append(algebra.DOT)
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
