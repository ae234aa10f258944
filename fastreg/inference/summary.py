"""A fit's coefficients and its summary table, laid out as R users know them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Protocol

import numpy as np

from fastreg.core.document import Document, Table, number, p_value
from fastreg.core.records import Coefficients, LinearCoefficients, Shown
from fastreg.data.device import is_on_device, on_host
from fastreg.data.parts import Floats

_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))
_MOST_BRIEF_ROWS, FOLDED_FROM = 40, 100
_MANY_VALUES = 100


def folded(shown: Shown, line: Callable[[int], Sequence[str]]) -> list[tuple[str, ...]]:
    """Return a row of cells for each coefficient, but one for a term that has very many."""
    rows: list[tuple[str, ...]] = []
    for term, members in groupby(range(len(shown.names)), shown.terms.__getitem__):
        if len(places := list(members)) < FOLDED_FROM:
            rows += [(shown.names[j], *line(j)) for j in places]
        else:
            rows.append((f"{term} ({len(places):,} coefficients)", *[""] * len(line(places[0]))))
    return rows


def brief(heading: str, shown: Shown, coef: Floats) -> Document:
    """Return the coefficients alone."""
    rows = folded(shown, lambda j: [number(coef[j], 5)])
    more = [f"... and {len(rows) - _MOST_BRIEF_ROWS:,} more"] * (len(rows) > _MOST_BRIEF_ROWS)
    return Document([[heading], [Table(("", "Estimate"), rows[:_MOST_BRIEF_ROWS]), *more]])


def _quartiles(values: Floats) -> Floats:
    """Return the extremes and quartiles, reordering the values."""
    shares = np.linspace(0, 1, 5)
    if is_on_device(values) or len(values) < _MANY_VALUES:
        return on_host(np.quantile(values, shares.tolist()))
    # NumPy vectorises a partition only at one place at a time.
    places = shares[1:4] * (len(values) - 1)
    first, middle, last = places.astype(int) + 1
    values.partition(middle)
    values[:middle].partition(first)
    values[middle:].partition(last - middle)
    parts = np.split(values, [first, middle, last])
    least, most = np.array([(part.min(), part.max()) for part in parts]).T
    return np.array([least[0], *(most[:3] + places % 1 * (least[1:] - most[:3])), most[3]])


def quartile_section(title: str, residuals: Floats) -> list[str | Table]:
    """`residuals` may be reordered."""
    quartiles = _quartiles(residuals)
    header = ("Min", "1Q", "Median", "3Q", "Max")
    return [f"{title}:", Table(header, [[number(value) for value in quartiles]], left=())]


def coefficient_section(fit: Coefficients, letter: str, errors: str) -> list[str | Table]:
    """`letter` names the statistic, and `errors` describes robust standard errors."""

    def line(j: int) -> tuple[str, ...]:
        estimate, p = (number(own[j], 5) for own in (fit.coef, fit.stderr)), fit.pvalue[j]
        return *estimate, _statistic(fit.statistic[j]), p_value(p), _stars(p)

    shown = fit._shown
    rows = folded(shown._replace(names=shown.in_summary), line)
    title = "Coefficients:"
    if errors:
        title += f" (robust standard errors: {errors})"
    if n_aliased := int(np.isnan(fit.coef).sum()):
        title += f" ({n_aliased:,} not defined because of singularities)"
    header = ("", "Estimate", "Std. Error", f"{letter} value", f"Pr(>|{letter}|)", "")
    codes = " ".join(f"'{stars}' {level}" for level, stars in _STARS)
    return [title, Table(header, rows, left=(0, 5)), "---", f"Signif. codes:  0 {codes} ' ' 1"]


def _statistic(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 1e6 else number(value)


def _stars(p: float) -> str:
    return next((stars for level, stars in _STARS if p < level), "")


def linear_summary(
    fit: LinearCoefficients,
    heading: str,
    quartiles: Sequence[str | Table],
    errors: str,
    rows: Sequence[str],
    notes: Sequence[str],
    within_r2: float | None,
) -> Document:
    """`rows` describes any absorbed factors, and the rows that were dropped."""
    footer = [
        f"Residual standard error: {number(fit.sigma)} on {fit.df_resid} degrees of freedom",
        *rows,
    ]
    test = fit.f_test
    assert isinstance(test.df, tuple)
    if test.df[0] or within_r2 is not None:
        kind = "Multiple" if fit.intercept or within_r2 is not None else "Uncentred"
        within = "" if within_r2 is None else f",  Within R-squared: {number(within_r2)}"
        footer.append(
            f"{kind} R-squared: {number(fit.r2)},  Adjusted R-squared: {number(fit.adj_r2)}{within}"
        )
    if test.df[0]:
        footer.append(
            f"{'Wald ' if errors else ''}F-statistic: {number(test.statistic)} on {test.df[0]} "
            f"and {test.df[1]} DF,  p-value: {p_value(test.pvalue)}"
        )
    coefficients = coefficient_section(fit, "t", errors)
    return Document([[heading], quartiles, coefficients, footer, notes])


class GeneralisedEstimates(Coefficients, Protocol):
    """A generalised linear model."""

    @property
    def family(self) -> str: ...
    @property
    def deviance(self) -> float: ...
    @property
    def null_deviance(self) -> float: ...
    @property
    def n_iter(self) -> int: ...

    @property
    def df_null(self) -> int: ...
    @property
    def df_resid(self) -> int: ...
    @property
    def dispersion(self) -> float: ...
    @property
    def aic(self) -> float: ...


def generalised_summary(
    fit: GeneralisedEstimates,
    heading: str,
    quartiles: Sequence[str | Table],
    letter: str,
    errors: str,
    rows: Sequence[str],
    notes: Sequence[str],
) -> Document:
    dispersion = "1" if fit.dispersion == 1 else number(fit.dispersion, 6)
    footer = [
        f"Dispersion of the {fit.family} family taken to be {dispersion}",
        f"    Null deviance: {number(fit.null_deviance, 5)} on {fit.df_null} degrees of freedom",
        f"Residual deviance: {number(fit.deviance, 5)} on {fit.df_resid} degrees of freedom",
        *rows,
        f"AIC: {number(fit.aic, 5)}",
        f"Iterations: {fit.n_iter}",
    ]
    return Document([[heading], quartiles, coefficient_section(fit, letter, errors), footer, notes])
