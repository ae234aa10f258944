"""A fit to several responses, in brief and as a table of how well each is fitted."""

from __future__ import annotations

from collections.abc import Sequence

from fastreg.data.parts import Floats
from fastreg.report.document import Document, Table, number, p_value
from fastreg.report.summary import dropped_lines

_MOST_COLUMNS, _MOST_ROWS = 6, 40


def _more(count: int, most: int, what: str) -> list[str]:
    return [f"... and {count - most:,} more {what}"] * (count > most)


def responses_brief(
    heading: str, names: Sequence[str], responses: Sequence[str], coef: Floats
) -> Document:
    """Return the first coefficients of the first responses."""
    shown = zip(names, coef[:_MOST_ROWS, :_MOST_COLUMNS].tolist(), strict=False)
    rows = [(name, *(number(value, 5) for value in line)) for name, line in shown]
    more = _more(len(names), _MOST_ROWS, "rows") + _more(len(responses), _MOST_COLUMNS, "responses")
    return Document([[heading], [Table(("", *responses[:_MOST_COLUMNS]), rows), *more]])


def responses_summary(
    brief: Document,
    responses: Sequence[str],
    measures: Sequence[Floats],
    df: tuple[int, int],
    n_dropped: int,
) -> Document:
    """`measures` are sigma, R², adjusted R², F and its p-value."""
    columns = (values[:_MOST_ROWS].tolist() for values in measures)
    rows = [
        (name, *map(number, values), p_value(p))
        for name, *values, p in zip(responses, *columns, strict=False)
    ]
    header = ("", "Residual SE", "R-squared", "Adjusted", "F value", "Pr(>F)")
    footer = [
        f"Degrees of freedom: {df[0]} and {df[1]}",
        *dropped_lines(n_dropped),
        f"One response's whole table: fit[{responses[0]!r}].summary()",
    ]
    measured: list[str | Table] = [
        Table(header, rows),
        *_more(len(responses), _MOST_ROWS, "responses"),
    ]
    return Document([*brief.sections, measured, footer])
