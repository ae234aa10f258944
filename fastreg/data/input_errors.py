"""Name the cause when arguments are out of order, or a file was read with the wrong options."""

from __future__ import annotations

import re
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any

_SEPARATORS = ";\t|,"
_UNNAMED = re.compile(r"Unnamed: \d+|_duplicated_\d+|")  # what pandas and polars call a blank
_SKIP = "Skip that line when reading the file"
_FIRST_LINES = {
    r"sep=.?$": f"by which Excel is told the separator. {_SKIP}, and pass that separator.",
    r"```|~~~": f"which opens a Markdown code fence. {_SKIP}, and the one that closes it.",
}


def explain_absence(name: str, names: Sequence[str]) -> str:
    """Say why a table with these columns may lack `name`."""
    first = names[0].strip(" \"'\ufeff") if names else ""
    for pattern, cause in _FIRST_LINES.items():
        if re.match(pattern, first, re.IGNORECASE):
            return f"Its header was read from the line {first[:40]!r}, {cause}"
    for separator in _SEPARATORS if len(names) == 1 else "":
        parts = [part.strip(" \"'") for part in names[0].split(separator)]
        if len(parts) > 1 and name in parts:
            return (
                f"Its only column is {names[0][:60]!r}; "
                f"read the file with {separator!r} as the separator."
            )
    if 2 * sum(map(bool, map(_UNNAMED.fullmatch, names))) > len(names):
        return (
            "Most of its columns have no name. If the file has title rows above its header, "
            "skip them when reading it."
        )
    by_spelling = {known.strip().casefold(): known for known in names}
    if close := get_close_matches(name.casefold(), by_spelling, 1, 0.7):
        known = by_spelling[close[0]]
        padding = " Its name has spaces around it; strip them." if known != known.strip() else ""
        return f"Did you mean {known!r}?{padding}"
    more = ", ..." if len(names) > 10 else ""
    listing = f"Its columns are: {', '.join(map(repr, names[:10])) or 'none'}{more}."
    if len(names) == 1 and " " in first:
        listing += " If that is a title or a comment above the file's header, skip it."
    return listing


def looks_swapped(X: Any, y: object) -> bool:
    """Say whether X is a vector and y a table, as when they are in statsmodels' order."""
    shape: Any = getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1 and len(getattr(X, "shape", ())) == 1


def swapped(y: Any) -> str:
    return f"X is one vector and y has {y.shape[1]} columns. The predictors come first, as (X, y)."
