"""A least-squares fit for each column of X, beside shared covariates."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.annotations import TableLike, VectorLike
from fastreg.arguments import explains_keywords
from fastreg.core.document import Document, Table, number, p_value
from fastreg.core.files import KINDS, Saveable
from fastreg.core.fit import Printed
from fastreg.core.inputs import Capabilities
from fastreg.core.records import table
from fastreg.data.arrays import ArraySource
from fastreg.data.design import Columns
from fastreg.data.frames import Frame, as_table, is_frame, read_numbers
from fastreg.data.keys import labels_of, names_in
from fastreg.data.parts import Computed, Dense, Floats, Integers, Sparse, Values, densified, take
from fastreg.data.rows import Piece, Rows
from fastreg.data.storage import is_instance
from fastreg.exceptions import RankWarning, listed, warn
from fastreg.inference.parameters import TTests
from fastreg.kernels.ols.ols_batched import NOBS, RANK
from fastreg.kernels.ols.scanning import add_scan_products, first_values, solve_scan
from fastreg.kernels.rows.chunk import Scratch, new_scratch, padded
from fastreg.lazy import freeze, lazy
from fastreg.linear.api import lm
from fastreg.linear.batched import new_fits, solve_alone
from fastreg.linear.result import LinearFit
from fastreg.linear.schema import SCAN, ScanState
from fastreg.passes.driver import Cost, reduce_rows, row_time
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import evaluate
from fastreg.passes.threads import on_threads
from fastreg.progress import Steps

if TYPE_CHECKING:
    import pandas as pd

_PANEL, _MOST_LOST = 256, 2**18  # columns read together, and the sums for their gaps
_MOST_SHOWN = 10
_SUPPORTS = Capabilities("scan", streams=False, devices=False)


@explains_keywords
def scan(
    X: TableLike,
    y: VectorLike,
    covariates: TableLike | None = None,
    *,
    weights: VectorLike | None = None,
    offset: VectorLike | None = None,
    intercept: bool = True,
    threads: int | None = None,
) -> Scan:
    """Regress y on each column of X in turn, beside the same covariates.

    Args:
        X: The columns to test, which are read where they lie. NaN drops a row for its own column.
        y: The response, as a vector or the name of a column of X.
        covariates: An array or a frame, in which text is a factor; or names of columns of X. A row
            with a gap here, or in y, is dropped for every column.
        weights, offset, intercept, threads: As for `lm`.
    """
    X, covariates = as_table(X), as_table(covariates)
    _SUPPORTS.check(X, y, covariates, weights, offset)
    if y is None:
        raise TypeError("y is missing; pass a response for each row of X.")
    names = names_in(covariates, Frame(X)) if is_frame(X) else ()
    others = [*names, *(value for value in (weights, offset) if isinstance(value, str))]
    source = ArraySource(X, y, intercept, exclude=others)
    if not source.design.terms:
        raise ValueError("X has no columns to scan.")
    if names:
        covariates = {k: X[k] for k in labels_of(X) if str(k) in names}
    vectors = {
        name: take(read_numbers(value, name, source.n_rows, source.frame), 0, source.n_rows)
        for name, value in {"weights": weights, "offset": offset}.items()
        if value is not None
    }
    base = _fit_covariates(source, covariates, intercept, {**vectors, "threads": threads})
    with Steps("Scanning, steps done", None):
        found = _Scanner(source, base).run()
    result = Scan(ScanState(source.design.response, source.design.terms, base.terms, *found))
    if (is_lost := np.isnan(result.coef)).any():
        warn(
            f"No coefficient for {listed(result.names, is_lost)}: each is constant, empty or a "
            "combination of the covariates.",
            RankWarning,
        )
    return result


def _fit_covariates(
    source: ArraySource, covariates: Any, intercept: bool, options: Any
) -> LinearFit:
    assert source.response is not None
    y: Any = take(source.response, 0, source.n_rows)
    if covariates is None:
        covariates = np.empty((source.n_rows, 0))
    elif is_instance(covariates, "pandas", "Series"):
        covariates = {covariates.name or "x0": covariates}
    if (
        n_rows := Frame(covariates).n_rows if is_frame(covariates) else np.shape(covariates)[0]
    ) != len(y):
        raise ValueError(f"covariates has {n_rows:,} rows but X has {len(y):,}.")
    if not is_frame(covariates):
        return lm(covariates, y, intercept=intercept, missing="drop", **options)
    if (index := getattr(source.frame, "index", None)) is not None:
        import pandas as pd

        y = pd.Series(y, index)  # to which the covariates are aligned
    columns = {str(label): covariates[label] for label in labels_of(covariates)}
    name = "y" + "_" * max(map(len, columns), default=0) * ("y" in columns)
    return lm(f"{name} ~ {intercept:d} + .", {name: y, **columns}, **options)


class _Scanner:
    """Takes X a panel of columns at a time, and gives their slopes, errors, rows and df."""

    def __init__(self, source: ArraySource, base: LinearFit) -> None:
        if base._is_constant or not base.deviance:
            raise ValueError(
                "y is constant, or the covariates fit it exactly, so no column can add to them."
            )
        self._source, self._base = source, base
        self._rows = rows = base._rows_for("scan()").rows
        solution, self._length = base._solution, math.sqrt(base.deviance)
        axes = solution.shifted(solution.whitening)[base.intercept :]
        directions = np.vstack([axes, solution.residual_direction / self._length])
        self._axes = Dense(
            evaluate(rows, solution.shift, directions).T, np.arange(1, len(directions) + 1)
        )
        self._size = len(directions) + 1
        self._gram = moments_about(self._beside([], rows.threads), np.zeros(self._size)).products
        self._first_row = int(rows.used().argmax())
        self._parts: Any = source.bind(None)[1].parts
        if isinstance(self._parts[0], Sparse):
            self._parts = [self._parts[0]._replace(matrix=self._parts[0].matrix.tocsc())]

    def _columns(self, start: int, stop: int) -> list[Values]:
        part = self._parts[0]
        if len(self._parts) > 1 or len(part.positions) == 1:
            return [
                (densified(own) if isinstance(own, Sparse) else own).values
                for own in self._parts[start:stop]
            ]
        if isinstance(part, Sparse):
            return [densified(part._replace(matrix=part.matrix[:, start:stop])).values]
        if not isinstance(part.values, Computed):
            return [part.values[:, start:stop]]
        own = ArraySource(self._source.X[:, start:stop], None, False)
        return [own.numbers["X"]]

    def _beside(self, columns: list[Values], threads: int, width: int = 0) -> Rows:
        rows, positions = self._rows, np.arange(self._size, self._size + width)
        parts = [
            self._axes,
            *map(Dense, columns, positions.reshape(len(columns), -1) if width else ()),
        ]
        return Rows(
            Columns(rows.n_rows, parts, keep=rows.keep), self._size + width, rows.weights, threads
        )

    def run(self) -> Floats:
        count, threads = len(self._source.design.terms), self._rows.threads
        step = min(max(_MOST_LOST // self._size**2 // 8 * 8, 8), _PANEL)
        spans = [(start, min(start + step, count)) for start in range(0, count, step)]
        outer, inner = (threads, 1) if len(spans) >= 2 * threads else (1, threads)
        found = np.hstack(on_threads(lambda span: self._panel(*span, inner), spans, outer))
        found[1, found[3] <= 0] = np.nan
        return found

    def _panel(self, start: int, stop: int, threads: int) -> Floats:
        size, width, base, columns = (
            self._size,
            stop - start,
            self._base,
            self._columns(start, stop),
        )
        rows, first = self._beside(columns, threads, width), self._first_row
        shift = np.zeros(rows.n_slots)
        if base.intercept:
            piece = rows.piece(first, min(first + 32, rows.n_rows))
            first_values(piece.chunk, size, 0 * shift, new_scratch(rows.n_dense), shift)
        has_gaps = any(isinstance(own, Computed) or own.dtype.kind == "f" for own in columns)

        def new_sums() -> tuple[Floats, Floats]:
            return np.zeros((padded(size) + 1, rows.n_slots)), np.zeros(
                (width * has_gaps, size**2 + 1)
            )

        def add(piece: Piece, scratch: Scratch, sums: tuple[Floats, Floats]) -> int:
            return add_scan_products(piece.chunk, shift, np.empty(size), scratch, *sums)

        cost = Cost(row_time(rows, size), width * (size**2 + 512))
        sums = reduce_rows(rows, cost, new_sums, add)
        out, doubtful = np.empty((width, 3)), np.empty(width, bool)
        solve_scan(self._gram, *sums, base.intercept, np.empty((size + 1, size + 1)), out, doubtful)
        (slopes, variances, n_gaps), length = out.T, self._length
        df = base.df_resid - n_gaps - ~np.isnan(slopes)
        with np.errstate(divide="ignore", invalid="ignore"):
            found = np.array(
                [length * slopes, length * np.sqrt(variances / df), base.nobs - n_gaps, df]
            )
        for k in np.flatnonzero(doubtful).tolist():
            found[:, k] = self._alone(start + k, threads)
        found[3] = found[3].clip(0)
        return found

    def _alone(self, column: int, threads: int) -> list[float]:
        """Fit as `lm` would, for a column that is nearly aliased or that fits nearly perfectly."""
        shared, name = self._rows, self._source.design.terms[column]
        x, size = (
            take(self._columns(column, column + 1)[0], 0, shared.n_rows).ravel(),
            len(shared.slots),
        )
        if np.isinf(x).any():
            raise ValueError(
                f"Column {name!r} is infinite in row {np.isinf(x).argmax()}. Make it NaN."
            )
        rows = shared.with_parts([*shared.parts, Dense(x, np.array([size - 1]))], size).within(
            x == x
        )
        rows.threads, fit = threads, new_fits(1, rows, self._base.intercept)
        solve_alone(rows, self._base.intercept, False, fit)
        nobs, rank = fit.statistics[0, [NOBS, RANK]]
        if rank < 0:
            raise ValueError(
                f"The values of {name!r} are too large or too small to square. Rescale them."
            )
        return [fit.coef[0, -1], fit.stderr[0, -1], nobs, nobs - rank]


class Scan(TTests, Printed, Saveable):
    """The fits of `scan`. Results have a value for each column of X."""

    def __init__(self, state: ScanState) -> None:
        self._state = state
        freeze(state.coef)
        freeze(state.stderr)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._state,)

    @property
    def names(self) -> tuple[str, ...]:
        """The columns' names."""
        return self._state.names

    @property
    def coef(self) -> Floats:
        """Each column's slope; NaN if it is constant, or a combination of the covariates."""
        return self._state.coef

    @property
    def stderr(self) -> Floats:
        """The slopes' standard errors."""
        return self._state.stderr

    @lazy
    def nobs(self) -> Integers:
        """The number of rows in each fit."""
        return self._state.nobs.astype(np.int64)

    @lazy
    def df_resid(self) -> Integers:
        """The residual degrees of freedom."""
        return self._state.df_resid.astype(np.int64)

    @property
    def _t_df(self) -> Integers:
        return self.df_resid

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return each column's slope, error, test, interval and number of rows."""
        return table(self._tidy_columns(level, exponentiate) | {"nobs": self.nobs}, self.names)

    def summary(self) -> Document:
        """Return the columns that have the strongest evidence."""
        state, n_tests = self._state, np.count_nonzero(~np.isnan(self.pvalue))
        best = np.lexsort((-abs(self.statistic), self.pvalue))[:_MOST_SHOWN].tolist()
        rows = [
            [
                self.names[j],
                number(self.coef[j], 5),
                number(self.stderr[j], 5),
                p_value(self.pvalue[j]),
            ]
            for j in best
        ]
        beside = f", beside {listed(state.covariates)}" * bool(state.covariates)
        count = np.count_nonzero(self.pvalue * n_tests < 0.05)
        return Document(
            [
                [f"Scan of {len(self.names):,} columns for {state.response}{beside}"],
                [Table(("", "Estimate", "Std. Error", "Pr(>|t|)"), rows)],
                [f"Below Bonferroni's limit of 0.05 / {n_tests:,}: {count:,}"],
            ]
        )

    def _brief(self) -> Document:
        return self.summary()


KINDS["scan"] = Scan, SCAN.via(lambda own: own._state, lambda state, _: Scan(state))
