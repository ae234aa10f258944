"""A report as paragraphs and tables, which prints in a terminal and renders in a notebook."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot break or forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def number(value: float, digits: int = 4) -> str:
    """Format to this many significant digits, keeping whole numbers of moderate size whole."""
    if math.isnan(value):
        return "NA"
    if 10 ** (digits - 1) <= abs(value) < 1e9:
        return f"{value:.0f}"
    return f"{value:#.{digits}g}" if value else "0"


def p_value(value: float) -> str:
    return "< 2e-16" if value < 2e-16 else number(value, 3)


@dataclass(frozen=True)
class Table:
    """Cells of text. Columns are aligned right, except those listed in `left`."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[int] = (0,)
    centred: bool = False  # in place of aligned right

    def text(self) -> str:
        lines = [[printable(cell) for cell in line] for line in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                f"{cell:{'<' if j in self.left else '>^'[self.centred]}{widths[j]}}"
                for j, cell in enumerate(line)
            ).rstrip()
            for line in lines
        )

    def html(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            other = "center" if self.centred else "right"
            sides = ("left" if j in self.left else other for j in range(len(cells)))
            return "".join(
                f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )

        body = "".join(f"<tr>{line(row, 'td')}</tr>" for row in self.rows)
        return (
            f"<table><thead><tr>{line(self.header, 'th')}</tr></thead><tbody>{body}</tbody></table>"
        )


@dataclass(frozen=True, repr=False)
class Document:
    """Sections, each made of lines of text and tables."""

    sections: Sequence[Sequence[str | Table]]

    def __repr__(self) -> str:
        return "\n\n".join(
            "\n".join(printable(part) if isinstance(part, str) else part.text() for part in section)
            for section in self.sections
            if section
        )

    def _repr_html_(self) -> str:
        parts = (
            f"<div>{escape(part)}</div>" if isinstance(part, str) else part.html()
            for section in self.sections
            if section
            for part in (*section, "\N{NO-BREAK SPACE}")
        )
        # The classes stop a notebook from reading dollar signs in names as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
