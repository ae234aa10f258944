"""The arithmetic inside a formula's calls, parsed with R's precedence into a tree of records."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fastreg.data.levels import EXACT_UP_TO

_NAME = r"(?:[^\W\d]|\.(?=[^\W\d]|\.))[\w.]*"
_TOKEN = re.compile(
    rf"""(?P<space>\s*)(?:
        (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?)
      | (?P<name>{_NAME})
      | (?P<quoted>`(?:[^`\\]|\\.)*`)
      | (?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
      | (?P<symbol>%in%|%/%|%%|\*\*|[<>=!]=|[-+*/^:~()<>!&|,=.])
      | (?P<end>\Z)
      | (?P<stray>.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_EXCERPT = 30

NAME_ADVICE = "A column's name needs backticks if it has spaces or symbols: `unit price`."


class Token(NamedTuple):
    kind: str  # the name of a group in `_TOKEN`
    text: str
    start: int
    spaced: bool  # white space comes before it

    @property
    def symbol(self) -> str:
        """The operator or punctuation that this is, if any."""
        return "^" if self.text == "**" else self.text if self.kind == "symbol" else ""

    @property
    def content(self) -> str:
        """A name or string without its quotes."""
        if self.kind == "name":
            return self.text
        return re.sub(r"""\\([\\`"'])""", r"\1", self.text[1:-1])


def backticked(name: str) -> str:
    """Quote a column's name."""
    return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def as_written(name: str) -> str:
    """Return a column's name as a formula must spell it."""
    return name if re.fullmatch(_NAME, name) else backticked(name)


class Tokens:
    """The tokens of a formula, with a place among them."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.place = 0
        self.all: list[Token] = []
        for match in _TOKEN.finditer(text.rstrip()):
            kind = str(match.lastgroup)
            token = Token(kind, match[kind], match.start(kind), bool(match["space"]))
            if kind == "stray":
                if token.text in "`'\"":
                    raise self.error(f"the quote {token.text} is never closed.", token)
                raise self.error(f"{token.text!r} has no meaning. {NAME_ADVICE}", token)
            self.all.append(token)

    @property
    def next(self) -> Token:
        return self.all[self.place]

    @property
    def after_next(self) -> Token:
        return self.all[min(self.place + 1, len(self.all) - 1)]

    def advance(self) -> Token:
        token = self.next
        self.place = min(self.place + 1, len(self.all) - 1)
        return token

    def accept(self, symbol: str) -> bool:
        """Step past `symbol` if it comes next."""
        found = self.next.symbol == symbol
        self.place += found
        return found

    def expect(self, symbol: str) -> None:
        if not self.accept(symbol):
            raise self.unexpected(repr(symbol))

    def written_since(self, first: int, dot: str = ".") -> str:
        """Return the text from token `first` up to here, with `dot` in place of any dot."""
        return "".join(
            " " * token.spaced + (dot if token.symbol == "." else token.text)
            for token in self.all[first : self.place]
        ).lstrip()

    def unexpected(self, wanted: str) -> ValueError:
        token = self.next
        if token.kind == "end":
            return self.error(f"it ends where {wanted} should follow.")
        advice = f" {NAME_ADVICE}" if token.kind in ("name", "number", "string") else ""
        return self.error(f"{token.text!r} stands where {wanted} should.{advice}")

    def error(self, problem: str, token: Token | None = None) -> ValueError:
        at = (token or self.next).start
        excerpt = self.text[max(at - _EXCERPT, 0) : at + _EXCERPT]
        place = "" if excerpt == self.text else "near "
        return ValueError(f"Cannot read the formula {place}{excerpt!r}: {problem}")


MAX_DEPTH = 50


@dataclass(frozen=True)
class Name:
    """A column."""

    name: str


@dataclass(frozen=True, eq=False)
class Literal:
    """A constant. As parts of a formula NA equals NA, and TRUE is not 1."""

    value: float | str | bool

    def _key(self) -> tuple[object, ...]:
        return isinstance(self.value, bool), self.value if self.value == self.value else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())


@dataclass(frozen=True)
class Call:
    """A function or operator, and its arguments."""

    function: str
    arguments: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...] = ()

    @property
    def children(self) -> tuple[Node, ...]:
        """All the arguments, named or not."""
        return *self.arguments, *(value for _, value in self.keywords)


Node = Name | Literal | Call

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_NOT, _COMPARISON, _SIGN = 3, 4, 8
BINDING = (
    {"|": 1, "&": 2, "+": 5, "-": 5, "*": 6, "/": 6, "%%": 7, "%/%": 7, "%in%": 7, "^": 9}
) | dict.fromkeys(COMPARISONS, _COMPARISON)
_PREFIX_BINDING = {"!": _NOT, "-": _SIGN, "+": _SIGN}

# A column of the same name takes the place of any of these.
_CONSTANTS: dict[str, float | bool] = (
    dict.fromkeys(("TRUE", "True", "T"), True)
    | dict.fromkeys(("FALSE", "False", "F"), False)
    | {"pi": math.pi, "Inf": math.inf, "NA": math.nan}
)


def walk(node: Node) -> Iterator[Node]:
    """Yield a node and everything in it."""
    yield node
    if isinstance(node, Call):
        for child in node.children:
            yield from walk(child)


def columns_in(node: Node) -> list[str]:
    """Name the columns that an expression reads."""
    return list(dict.fromkeys(part.name for part in walk(node) if isinstance(part, Name)))


class ExpressionParser:
    """Reads expressions from `tokens`. A dot stands for the expression `dot`, if there is one."""

    def __init__(self, tokens: Tokens, columns: Container[str], dot: Node | None = None) -> None:
        self._tokens = tokens
        self._columns = columns
        self._dot = dot

    def expression(self, binding: int = 0, depth: int = 0) -> Node:
        """Read up to the first operator that binds no more tightly than `binding`."""
        tokens = self._tokens
        left = self.operand(depth)
        while BINDING.get(symbol := tokens.next.symbol, 0) > binding:
            operands = [left]
            # A chain such as a + b + c is one flat call, so its length costs no recursion.
            while tokens.accept(symbol):
                to_the_right = symbol == "^"
                operands.append(self.expression(BINDING[symbol] - to_the_right, depth + 1))
                if symbol in COMPARISONS and tokens.next.symbol in COMPARISONS:
                    raise tokens.error("comparisons cannot be chained; write (a < x) & (x < b).")
            left, depth = Call(symbol, tuple(operands)), depth + 1
        return left

    def operand(self, depth: int = 0) -> Node:
        """Read a name, a number, a string, a call, or an expression in parentheses."""
        tokens = self._tokens
        check_depth(tokens, depth)
        token = tokens.next
        if tokens.accept("("):
            inside = self.expression(0, depth + 1)
            tokens.expect(")")
            return inside
        if token.symbol in _PREFIX_BINDING:
            tokens.advance()
            return Call(token.symbol, (self.expression(_PREFIX_BINDING[token.symbol], depth + 1),))
        if self._dot is not None and tokens.accept("."):
            return self._dot
        if token.kind in ("symbol", "end"):
            raise tokens.unexpected("a name or a number")
        tokens.advance()
        if token.kind == "number":
            number = float(digits := token.text.removesuffix("L"))
            is_id = EXACT_UP_TO <= number < 1e308 and digits.isdecimal()
            return Literal(int(digits) if is_id else number)
        if token.kind == "string":
            return Literal(token.content)
        if token.kind == "name" and tokens.accept("("):
            return self._call(token.text, depth + 1)
        if token.text in _CONSTANTS and token.text not in self._columns:
            return Literal(_CONSTANTS[token.text])
        return Name(token.content)

    def _call(self, function: str, depth: int) -> Call:
        tokens = self._tokens
        arguments: list[Node] = []
        keywords: dict[str, Node] = {}
        while not tokens.accept(")"):
            if (arguments or keywords) and not tokens.accept(","):
                raise tokens.unexpected("',' or ')'")
            if tokens.next.kind == "name" and tokens.after_next.symbol == "=":
                keyword = tokens.advance().text
                if keyword in keywords:
                    raise tokens.error(f"{function}() is given {keyword}= twice.")
                tokens.advance()
                keywords[keyword] = self.expression(0, depth)
            else:
                arguments.append(self.expression(0, depth))
        return Call(function, tuple(arguments), tuple(keywords.items()))


def check_depth(tokens: Tokens, depth: int) -> None:
    """Refuse nesting that would exhaust Python's stack."""
    if depth > MAX_DEPTH:
        raise tokens.error(
            f"it is nested more than {MAX_DEPTH} deep. Compute that part as a column of the data."
        )
