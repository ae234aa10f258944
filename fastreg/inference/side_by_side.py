"""Several fits' estimates side by side, and the table that a journal would print of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from fastreg.arguments import check_choice, check_level
from fastreg.core.document import Document, Table, number, printable
from fastreg.core.fit import Printed
from fastreg.core.records import Shown
from fastreg.exceptions import listed
from fastreg.inference.covariance import Covariance
from fastreg.inference.hypotheses import columns_named
from fastreg.inference.parameters import TTests
from fastreg.inference.summary import FOLDED_FROM

if TYPE_CHECKING:
    import pandas as pd

MOST_COLUMNS = 50
Names = str | Sequence[str] | None
_MEASURES = {"r2": "R²", "adj_r2": "Adjusted R²", "within_r2": "Within R²", "aic": "AIC"}


class Column(NamedTuple):
    """One set of estimates: a fit's, or that of one of its classes, responses or groups."""

    heading: Sequence[str]
    fit: Any
    place: int  # among those of its fit
    tidy: pd.DataFrame  # by label, with a column `term` and another `name`


def _headed(fits: Any) -> list[tuple[list[str], Any]]:
    if isinstance(fits, Mapping):
        return [([str(label)], fit) for label, fit in fits.items()]
    if isinstance(fits, list | tuple):
        return [([f"({j})"], fit) for j, fit in enumerate(fits, 1)]
    return [([], fits)]


def _columns_of(heading: list[str], fit: Any, level: float, exponentiate: bool) -> Iterator[Column]:
    if isinstance(fit, TTests):
        tidy = fit.tidy(level, exponentiate=exponentiate)  # type: ignore[attr-defined]
    elif hasattr(fit, "tidy") and hasattr(fit, "_design"):
        tidy = np.exp(fit.tidy()) if exponentiate else fit.tidy()
    else:
        raise TypeError(
            f"Pass fits that have tidy(), alone or in a list or dict, not {type(fit).__name__}."
        )
    keys = [*range(tidy.index.nlevels - 1)]
    parts = tidy.groupby(level=keys if len(keys) > 1 else 0, sort=False) if keys else [((), tidy)]
    labels, terms = (
        dict(zip(fit._design.names, own, strict=True)) for own in Shown.of(fit._design)[:2]
    )
    for place, (key, own) in enumerate(parts):
        names = own.index.get_level_values(-1)
        own = own.assign(name=names, term=[terms.get(name, name) for name in names])
        more = map(str, key if isinstance(key, tuple) else [key])
        yield Column([*heading, *more], fit, place, own.set_axis([labels.get(n, n) for n in names]))


def _marks(column: Column, name: str) -> Any:
    """A name is a coefficient's, a term's or a variable's."""
    design, tidy = column.fit._design, column.tidy
    found = columns_named(design, name)
    names = compress(design.names[design.intercept :], () if found is None else found)
    return tidy["name"].isin([name, *names]).to_numpy() | (tidy.index == name)


def side_by_side(
    fits: Any, terms: Names, drop: Names, level: float, exponentiate: bool
) -> tuple[list[Column], list[str]]:
    """Return the columns with only their chosen rows, and all those rows' labels in order."""
    check_level(level)
    columns: list[Column] = []
    for heading, fit in _headed(fits):
        for column in _columns_of(heading, fit, level, exponentiate):
            if len(columns) == MOST_COLUMNS:
                raise ValueError(f"Up to {MOST_COLUMNS} sets of estimates can stand side by side.")
            columns.append(column)
    if not columns:
        raise ValueError("There are no fits to show.")

    def labels(given: Names) -> list[str]:
        found = []
        for name in [given] if isinstance(given, str) else given or ():
            own = [label for each in columns for label in each.tidy.index[_marks(each, name)]]
            if not own:
                known = listed(dict.fromkeys(t for each in columns for t in each.tidy["term"]))
                raise ValueError(f"No fit has a term or coefficient {name!r}; they have {known}.")
            found += own
        return found

    chosen = (
        [label for own in columns for label in own.tidy.index] if terms is None else labels(terms)
    )
    left_out = {*labels(drop)}
    order = [label for label in dict.fromkeys(chosen) if label not in left_out]
    return [own._replace(tidy=own.tidy[own.tidy.index.isin(order)]) for own in columns], order


_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # which could be read as options of the last row
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "²": "$^2$",
    "θ": r"$\theta$",
    "τ": r"$\tau$",
    "λ": r"$\lambda$",
}


def _latex(text: str) -> str:
    return printable(text).translate(str.maketrans(_LATEX)).replace("--", "-{}-")


def _latex_number(text: str) -> str:
    signed = re.sub(r"(?<!e)-(?=\d)", "$-$", text)
    return re.sub(r"\*+$", r"$^{\g<0>}$", signed).replace("[", "{[}")


def _markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|$~]", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


@dataclass(frozen=True, repr=False, eq=False)
class FitTable(Printed):
    """Fits side by side, made by `table`. It prints, and renders in a notebook."""

    _header: Sequence[str]
    _estimates: Sequence[Sequence[str]]
    _facts: Sequence[Sequence[str]]
    _note: str

    def _brief(self) -> Document:
        gap = [""] * len(self._header)
        cells = Table(self._header, [*self._estimates, gap, *self._facts], centred=True)
        return Document([[cells], [self._note]])

    def to_frame(self) -> pd.DataFrame:
        """Return the cells as text. An error's row has an empty label."""
        import pandas as pd

        labels, *cells = zip(*self._estimates, *self._facts, strict=True)
        return pd.DataFrame(np.array(cells, object).T, [*labels], [*self._header[1:]])

    def to_latex(self) -> str:
        """Return a tabular, whose rules need the package booktabs."""

        def lines(rows: Sequence[Sequence[str]], cell: Any = _latex) -> list[str]:
            return [" & ".join([_latex(label), *map(cell, rest)]) + r" \\" for label, *rest in rows]

        width = len(self._header)
        return "\n".join(
            [
                rf"\begin{{tabular}}{{l{'c' * (width - 1)}}}",
                r"\toprule",
                *lines([self._header]),
                r"\midrule",
                *lines(self._estimates, _latex_number),
                r"\midrule",
                *lines(self._facts),
                r"\bottomrule",
                rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {_latex(self._note)}}}",
                r"\end{tabular}",
            ]
        )

    def to_markdown(self) -> str:
        """Return a pipe table, and its note."""
        rows = [[*map(_markdown, row)] for row in (self._header, *self._estimates, *self._facts)]
        rows.insert(1, [":--", *[":-:"] * (len(self._header) - 1)])
        return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_markdown(self._note)}"


def _facts(column: Column, digits: int) -> Iterator[tuple[int, str, str]]:
    """Yield the rank, label and text of each row below the estimates."""
    fit = column.fit
    if absorbed := getattr(fit, "_absorbed", None):
        yield from (
            (0, f"{absorbed.factors.names[j]} effects", "Yes") for j in absorbed.factors.as_written
        )
    if "stderr" in column.tidy:
        covariance = getattr(fit, "_covariance", Covariance(1.0, 1.0))
        by = f" by {covariance.cluster}" if isinstance(covariance.cluster, str) else ""
        yield 1, "Errors", covariance.description + by or "ordinary"
    measures = {"nobs": "Observations", **getattr(fit, "_measures", _MEASURES)}
    for rank, (member, label) in enumerate(measures.items(), 2):
        values = np.ravel(getattr(fit, member, np.nan))
        if member == "aic" and hasattr(fit, "r2"):
            continue
        if column.place < len(values) and np.isfinite(value := values[column.place]):
            decimals = {"nobs": 0, "aic": 1}.get(member, digits)
            yield rank, label, f"{value:,.{decimals}f}"


def table(
    fits: Any,
    terms: str | Sequence[str] | None = None,
    *,
    drop: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    below: Literal["stderr", "interval"] = "stderr",
    level: float = 0.95,
    exponentiate: bool = False,
    stars: Sequence[float] = (0.05, 0.01, 0.001),
    digits: int = 3,
) -> FitTable:
    """Set fits side by side: estimates over their errors, then absorbed effects, n and fit.

    Args:
        fits: A fit, a list, or a dict by heading. A fit with several classes, responses, groups
            or quantiles gets a column for each.
        terms: The terms, variables or coefficients to show, in order. By default all, with a term
            of 100 or more coefficients as one row.
        drop: Those to leave out.
        labels: New labels for rows, by their present ones.
        below: What stands under an estimate: its standard error, or its interval at `level`.
        exponentiate: Shows odds or rate ratios, with intervals under them.
        stars: The p-values below which an estimate gains a star.
        digits: Decimals. A smaller number gets enough for two significant digits.
    """
    check_choice("below", below, ("stderr", "interval"))
    if isinstance(digits, bool) or digits not in range(16):
        raise ValueError(f"digits must be a whole number from 0 to 15, not {digits!r}.")
    stars, has_intervals = sorted(stars or (), reverse=True), exponentiate or below == "interval"
    columns, order = side_by_side(fits, terms, drop, level, exponentiate)

    def text(value: float) -> str:
        is_plain = value == 0 or 10.0 ** min(1 - digits, -1) <= abs(value) < 1e9
        return f"{value:.{digits}f}" if is_plain else number(value, 2)

    def cells(row: Any) -> tuple[str, str]:
        if np.isnan(row.estimate) or not hasattr(row, "stderr"):
            return text(row.estimate), ""
        under = (
            f"[{text(row.lower)}, {text(row.upper)}]" if has_intervals else f"({text(row.stderr)})"
        )
        return text(row.estimate) + "*" * sum(row.pvalue < own for own in stars), under

    sizes = (own.tidy["term"].value_counts(sort=False) for own in columns if terms is None)
    long = dict.fromkeys(term for own in sizes for term in own.index[own >= FOLDED_FROM])
    found = [
        {row.Index: cells(row) for row in own.tidy[~own.tidy["term"].isin(long)].itertuples()}
        for own in columns
    ]
    facts = [
        {(0, term): "Yes" for term in long if (own.tidy["term"] == term).any()}
        | {(rank, label): text for rank, label, text in _facts(own, digits)}
        for own in columns
    ]
    rows: list[list[str]] = []
    for label in (label for label in order if any(label in own for own in found)):
        above, under = zip(*(own.get(label, ("", "")) for own in found), strict=True)
        rows += [[label, *above], ["", *under]][: 1 + any(under)]
    footer = [
        [label, *(own.get((rank, label), "" if rank else "No") for own in facts)]
        for rank, label in sorted({key: 0 for own in facts for key in own}, key=lambda key: key[0])
    ]
    responses = [str(own.fit._design.response) for own in columns]
    if len({*responses}) > 1:
        footer.insert(0, ["Response", *responses])
    for row in *rows, *footer:
        row[0] = str((labels or {}).get(row[0], row[0]))
    note = (
        f"{100 * level:g}% intervals in brackets."
        if has_intervals
        else "Standard errors in parentheses."
    )
    note += ",".join(f" {'*' * count} p < {own:g}" for count, own in enumerate(stars, 1))
    header = [
        "",
        *(": ".join(own.heading) or name for own, name in zip(columns, responses, strict=True)),
    ]
    return FitTable(header, rows, footer, note * any("stderr" in own.tidy for own in columns))
