"""What fits by group and by window share: results with a row for each fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from fastreg.core.document import Document, Table, number
from fastreg.core.fit import Fit
from fastreg.core.inputs import require_one_response
from fastreg.core.records import table
from fastreg.core.training import Data, Training, with_offset
from fastreg.data.design import Design
from fastreg.data.limits import check_summary_size, memory_size
from fastreg.data.parts import Array, Floats, Integers, take
from fastreg.data.rows import Rows
from fastreg.exceptions import OTHER_ROWS, RankWarning, listed, warn
from fastreg.inference.estimates import warn_of_inflation
from fastreg.inference.parameters import TTests
from fastreg.kernels.ols.ols_batched import NOBS, R2, RANK, SIGMA, Fits
from fastreg.lazy import freeze, lazy
from fastreg.linear.schema import ManyState
from fastreg.passes.tables import combine_rows

if TYPE_CHECKING:
    import pandas as pd

_AT_EACH_END, _MOST_SHOWN = 5, 8


def fits_table(
    names: Sequence[str], coef: Floats, labels: Callable[[Sequence[int]], list[str]]
) -> list[str | Table]:
    count = len(coef)
    places = sorted({*range(count)[:_AT_EACH_END], *range(count)[-_AT_EACH_END:]})
    rows = [
        [label, *(number(value, 5) for value in coef[place, :_MOST_SHOWN].tolist())]
        for label, place in zip(labels(places), places, strict=True)
    ]
    if count > len(places):
        rows.insert(_AT_EACH_END, ["..."] * len(rows[0]))
    n_more = len(names) - _MOST_SHOWN
    more = [f"... and {n_more:,} more columns"] * (n_more > 0)
    return [Table(["", *names[:_MOST_SHOWN]], rows), *more]


def spread_table(names: Sequence[str], columns: Sequence[Array]) -> Table:
    rows = []
    for name, column in zip(names, columns, strict=True):
        known = column[~np.isnan(column)]
        quartiles = np.quantile(known, [0, 0.25, 0.5, 0.75, 1]) if len(known) else [np.nan] * 5
        rows.append([name, *map(number, quartiles), f"{len(column) - len(known):,}"])
    return Table(["", "Min", "1Q", "Median", "3Q", "Max", "NA"], rows)


_MOST_COLUMNS = 2000
_SAME = 1e-9


def solve_all(
    data: Data, count: int, solve: Callable[[Rows, bool, bool], Fits]
) -> tuple[Training, Fits]:
    """Run `solve(rows, intercept, strict)`; after a NotFiniteError, on the complete rows."""
    require_one_response("Each of these fits", data.source)
    is_screened = False

    def run(design: Design, rows: Rows) -> Fits:
        nonlocal is_screened
        strict, is_screened = rows.keep is None and not is_screened, True
        _check_size(design, count)
        return solve(rows, design.intercept, strict)

    return data.first_pass(run)


def _check_size(design: Design, count: int) -> None:
    check_summary_size(design.terms, design.term_widths)
    width = len(design.names)
    if not width:
        raise ValueError("The model has no columns; give it a predictor or an intercept.")
    if width > _MOST_COLUMNS or 24 * count * width > memory_size():
        raise ValueError(
            f"{count:,} fits of {width:,} columns are too large: the limits are {_MOST_COLUMNS:,} "
            "columns, and results that fit in memory. Use fewer columns, or fewer fits."
        )


def differ(coef: Floats, stderr: Floats, other: Floats, share: float) -> bool:
    return bool((abs(coef - other) > share * (abs(coef) + np.nan_to_num(stderr)) + 1e-300).any())


S = TypeVar("S", bound=ManyState)


class ManyFits(TTests, Fit[S]):
    """Results have a row for each fit; those by coefficient have a column for each name."""

    _unit: str  # what one fit is of

    def __init__(self, state: S, training: Training | None = None) -> None:
        for array in state.fits:
            freeze(array)
        super().__init__(state, training)

    def _heading(self) -> str:
        raise NotImplementedError

    def _labels(self, places: Sequence[int]) -> list[str]:
        raise NotImplementedError

    def _index(self) -> pd.Index:
        raise NotImplementedError

    def _fit_of_row(self) -> Integers | None:
        """Return the fit of each training row, or None if each has its own."""
        raise NotImplementedError

    def _estimable(self, values: Floats) -> Floats:
        aliases = self._fits.aliases
        return np.where(aliases != 0, np.nan, values) if aliases.any() else values

    @lazy
    def coef(self) -> Floats:
        """NaN for an aliased column, a contrast with an absent level, or where there is no fit."""
        return self._estimable(self._fits.coef)

    @lazy
    def stderr(self) -> Floats:
        """The standard errors, aligned with `coef`."""
        return self._estimable(self._fits.stderr)

    @lazy
    def nobs(self) -> Integers:
        """The number of rows in each fit: complete, and of positive weight."""
        return self._fits.statistics[:, NOBS].astype(np.int64)

    @lazy
    def rank(self) -> Integers:
        """The number of coefficients that are not aliased."""
        return self._fits.statistics[:, RANK].clip(0).astype(np.int64)

    @lazy
    def df_resid(self) -> Array:
        """The residual degrees of freedom."""
        return self.nobs - self.rank

    @property
    def sigma(self) -> Floats:
        """The residual standard errors."""
        return self._fits.statistics[:, SIGMA]

    @property
    def r2(self) -> Floats:
        """The share of variation explained."""
        return self._fits.statistics[:, R2]

    @lazy
    def adj_r2(self) -> Floats:
        """R², adjusted for the degrees of freedom."""
        df_resid = np.where(self.df_resid > 0, self.df_resid, np.nan)
        return 1 - (1 - self.r2) * (df_resid + self.rank - self.intercept) / df_resid

    @property
    def _t_df(self) -> Array:
        return self.df_resid[:, None]

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return the coefficients with their errors, tests and intervals, by fit and name."""
        import pandas as pd

        columns = self._tidy_columns(level, exponentiate)
        fits, width = self._index(), len(self.names)
        fits = fits if isinstance(fits, pd.MultiIndex) else pd.MultiIndex.from_arrays([fits])
        codes = [*(np.repeat(each, width) for each in fits.codes), np.tile(range(width), len(fits))]
        index = pd.MultiIndex([*fits.levels, self.names], codes, names=[*fits.names, "name"])
        return table({name: values.ravel() for name, values in columns.items()}).set_axis(index)

    def to_frame(self) -> pd.DataFrame:
        """Return the coefficients as a table, with a row for each fit."""
        import pandas as pd

        return pd.DataFrame(self.coef, self._index(), list(self.names), copy=True)

    def _predictions(
        self, rows: Rows, fit_of_row: Integers | None, new: Data | None = None
    ) -> Floats:
        aliases = self._fits.aliases if new is not None and self._has_absent_levels else None
        return with_offset(combine_rows(rows, self._fits.coef, fit_of_row, aliases), rows, new)

    @lazy
    def _has_absent_levels(self) -> bool:
        return bool(self._fits.aliases.any())

    @lazy
    def fitted(self) -> Floats:
        """Each input row's value under its own fit; NaN if it was dropped, or has no fit."""
        return self._predictions(self._rows_for("fitted").rows, self._fit_of_row())

    @lazy
    def residuals(self) -> Floats:
        """Each input row's response less its fitted value."""
        rows = self._rows_for("residuals").rows
        assert rows.response is not None
        return take(rows.response, 0, rows.n_rows) - self._predictions(rows, self._fit_of_row())

    def _warn(self, is_short: Any) -> None:
        """Say why these fits lack some or all of their coefficients."""
        ranks, inflated = self._fits.statistics[:, RANK], self._fits.inflated[1:-1]
        if inflated.any():
            warn_of_inflation(
                f"{listed(self.names[self.intercept :], inflated)} in some {self._unit}s"
            )
        if not is_short.any():
            return

        def name(chosen: Any) -> str:
            places = np.flatnonzero(chosen)
            first = self._labels(places[:1].tolist())[0]
            return f"{len(places):,} of {len(ranks):,} {self._unit}s (the first is {first})"

        if (is_lost := is_short & (ranks < 0)).any():
            warn(
                f"There is no fit for {name(is_lost)}: their values are too large or too small to "
                "square. A column's spread must be between about 1e-140 and 1e140."
            )
        if (is_singular := is_short & ~is_lost).any():
            names = listed(self.names, np.isnan(self.coef[is_singular]).any(axis=0))
            warn(
                f"Some of {names} have no coefficient in {name(is_singular)}: there they are "
                "constant, empty, a combination of earlier columns or a contrast with an absent "
                "level, or the rows are too few.",
                RankWarning,
            )

    def _brief(self) -> Document:
        return Document([[self._heading()], fits_table(self.names, self.coef, self._labels)])

    def summary(self) -> Document:
        """Return how each coefficient and statistic is spread over the fits."""
        columns = [*self.coef.T, self.sigma, self.r2, self.nobs]
        table = spread_table([*self.names, "sigma", "R-squared", "rows"], columns)
        dropped = [f"{self.n_dropped:,} rows dropped for missing values"] * bool(self.n_dropped)
        return Document([[self._heading()], [table], dropped])

    @property
    def _fits(self) -> Fits:
        return self._state.fits

    def _fitted_again(self, given: Data) -> Self:
        raise NotImplementedError

    def _restored(self, given: Data) -> Self:
        other = self._fitted_again(given)
        is_same = self.coef.shape == other.coef.shape and (self.nobs == other.nobs).all()
        is_same = is_same and not differ(self.coef, self.stderr, other.coef, _SAME)
        if not is_same or self._state.sample != other._state.sample:
            raise ValueError(OTHER_ROWS)
        return type(self)(self._state, other._training)
