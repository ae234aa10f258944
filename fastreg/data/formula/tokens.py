"""Split a formula into tokens, and step through them."""

from __future__ import annotations

import re
from typing import NamedTuple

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
