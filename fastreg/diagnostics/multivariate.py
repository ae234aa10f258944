"""Diagnostics of a table of numbers, read where it lies like the X of a fit."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fastreg.annotations import Missing, TableLike
from fastreg.arguments import check_missing
from fastreg.core.records import TestResult, index_of
from fastreg.data.arrays import ArrayDesign, ArraySource
from fastreg.data.limits import check_summary_size
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Piece, Rows
from fastreg.data.stream_sources import StreamArraySource
from fastreg.data.streams import Batch, Stream, as_stream, refuse_streams
from fastreg.diagnostics.collinearity import Correlations, inflation
from fastreg.diagnostics.fit_view import is_fit
from fastreg.exceptions import listed, warn
from fastreg.kernels.ols.orthogonalise import SMALLEST_SUM_SQ
from fastreg.lazy import lazy
from fastreg.linalg.least_squares import assemble, column_noise, orthogonal_columns
from fastreg.linalg.solution import Solution, express
from fastreg.passes.blas import one_blas_thread
from fastreg.passes.products import summarise
from fastreg.passes.rowwise import evaluate, evaluate_pieces
from fastreg.passes.screen import NotFiniteError, complete_rows
from fastreg.passes.stream_rows import Complete, StreamRows
from fastreg.passes.threads import count_threads

if TYPE_CHECKING:
    import pandas as pd

_MOST_MARDIA_COLUMNS = 200
_MOST_MARDIA_PRODUCTS = 2e13  # rows times cubed columns; some minutes of work


class _Predictors:
    """Columns of numbers. They are given a response of zeros, which costs nothing."""

    def __init__(self, source: ArraySource, missing: str, threads: int) -> None:
        self.source, self._missing, self._threads = source, missing, threads

    def bind(self, keep: Mask | None) -> tuple[ArrayDesign, Rows]:
        design, columns = self.source.bind(keep)
        columns = columns._replace(response=np.zeros(columns.n_rows, np.int8))
        return design, Rows(columns, len(design.terms) + 1, None, self._threads)

    def screen(self) -> Mask | None:
        return complete_rows(self.source.numbers, self.source.n_rows, self._missing, self._threads)


def _stream_rows(stream: Stream, missing: str, threads: int) -> tuple[ArrayDesign, Rows]:
    source = StreamArraySource(stream, None, True, has_response=False)
    design, stream.threads = source.design, threads

    def open_chunk(batch: Batch) -> _Predictors:
        return _Predictors(
            ArraySource(batch.table, None, True, design), missing, batch.threads or threads
        )

    summary = stream.summary
    if summary is not None:  # its response must not count
        shape = np.append(np.ones(len(summary.shift) - 1), 0.0)
        summary = replace(
            summary, products=summary.products * np.outer(shape, shape), shift=summary.shift * shape
        )
    return design, StreamRows(source, design, Complete(open_chunk, source.columns, None), summary)


class _Table:
    """The columns' summary."""

    def __init__(self, X: Any, missing: str, threads: int | None) -> None:
        check_missing(missing)
        threads, stream = count_threads(threads), as_stream(X)
        if stream is None:
            predictors = _Predictors(ArraySource(X, None, True), missing, threads)
            self.design, rows = predictors.bind(None)
        else:
            self.design, rows = _stream_rows(stream, missing, threads)
        if not self.design.terms:
            raise ValueError("X has no columns.")
        check_summary_size(self.design.terms, self.design.term_widths)
        try:
            self.rows, self.moments = self._summarise(rows)
        except NotFiniteError:  # a stream's chunks are screened as they come
            self.rows, self.moments = self._summarise(predictors.bind(predictors.screen())[1])

    def _summarise(self, rows: Rows) -> tuple[Rows, Moments]:
        names = self.design.terms
        moments = summarise(rows, centre=True) if rows.stream is not None or rows.n_rows else None
        if moments is None or moments.nobs < 2:
            raise ValueError("X needs at least two complete rows.")
        sums, squares = moments.products[0, 1:-1], moments.products.diagonal()[1:-1]
        if (tiny := ((sums != 0) | (squares != 0)) & (squares < SMALLEST_SUM_SQ)).any():
            raise ValueError(f"{listed(names, tiny)} is too small to square. Rescale it.")
        return rows, moments

    @lazy
    def solution(self) -> Solution:
        factor, change = orthogonal_columns(self.rows, self.moments, True)
        coef = np.zeros(len(self.moments.shift) - 1)
        basis = express(factor.basis, change)
        return assemble(self.moments, factor, change, basis, coef, 0.0)

    def whitening(self) -> Floats:
        """Return combinations of the working columns that are centred and orthonormal."""
        if (aliased := ~self.solution.kept[1:]).any():
            names = listed(self.design.terms, aliased)
            warn(f"Left out {names}: each is constant or a combination of earlier columns.")
        return self.solution.whitening[1:]

    def correlations(self) -> Floats:
        moments, names = self.moments, self.design.terms
        sums = moments.products[0, 1:-1]
        centred = moments.products[1:-1, 1:-1] - np.outer(sums, sums / moments.total_weight)
        lengths = np.sqrt(moments.centred_sum_sq[1:-1])
        if (constant := lengths <= column_noise(moments)[1:-1]).any():
            warn(f"No correlations for {listed(names, constant)}: each is constant.")
        lengths[constant] = np.nan
        result = np.clip(centred / lengths / lengths[:, None], -1.0, 1.0)
        np.fill_diagonal(result, np.where(constant, np.nan, 1.0))
        return (result + result.T) / 2

    def square(self, values: Floats) -> pd.DataFrame:
        import pandas as pd

        names = self.design.terms
        return pd.DataFrame(values, index_of(names), index_of(names), copy=False)


def vif(X: TableLike, *, missing: Missing = "raise", threads: int | None = None) -> pd.DataFrame:
    """Return each column's variance inflation factor. X needs no constant column.

    Given a fit, this is `fit.vif()`.
    """
    if is_fit(X) and hasattr(X, "vif"):
        return X.vif()
    table = _Table(X, missing, threads)
    solution = table.solution
    return inflation(
        table.design, solution, Correlations(solution), table.moments.total_weight
    ).table()


def cor(X: TableLike, *, missing: Missing = "raise", threads: int | None = None) -> pd.DataFrame:
    """Return Pearson's correlations. `missing="drop"` uses the complete rows."""
    table = _Table(X, missing, threads)
    return table.square(table.correlations())


def cor_pvalues(
    X: TableLike, *, missing: Missing = "raise", threads: int | None = None
) -> pd.DataFrame:
    """Return the p-value of `cor_test` for every pair of columns, unadjusted for their number."""
    from scipy.special import stdtr

    table = _Table(X, missing, threads)
    r, df = table.correlations(), table.moments.nobs - 2
    np.fill_diagonal(r, np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        return table.square(2 * stdtr(df, -abs(r) * np.sqrt(df / ((1 - r) * (1 + r)))))


def kappa(X: TableLike, *, missing: Missing = "raise", threads: int | None = None) -> float:
    """Return the correlation matrix's largest eigenvalue over its smallest; inf if singular."""
    table = _Table(X, missing, threads)
    if (aliased := ~table.solution.kept[1:]).any():
        names = listed(table.design.terms, aliased)
        warn(f"kappa is infinite: {names} is constant or a combination of earlier columns.")
        return math.inf
    return Correlations(table.solution).kappa(np.arange(len(aliased)))


@dataclass(frozen=True, eq=False)
class Distances:
    """Each row's squared Mahalanobis distance from the mean, NaN where the row was dropped."""

    distance_sq: Floats
    df: int

    @lazy
    def pvalue(self) -> Floats:
        """From the chi-squared distribution on `df` degrees of freedom."""
        from scipy.special import chdtrc

        return chdtrc(self.df or math.nan, self.distance_sq)


def mahalanobis(
    X: TableLike, *, missing: Missing = "raise", threads: int | None = None
) -> Distances:
    """Return how far each row is from the mean, by the columns' covariance."""
    refuse_streams("mahalanobis()", X)
    table = _Table(X, missing, threads)
    table.rows.require_host("mahalanobis()")
    rows, solution = table.rows, table.solution
    root = table.whitening() * math.sqrt(table.moments.nobs - 1)
    none = solution.whitening[:0]
    if len(root):
        squares = evaluate(rows, solution.shift, none, solution.quadratic(rows, root))[0]
    else:
        squares = np.full(rows.n_rows, np.nan)
    squares.setflags(write=False)
    return Distances(squares, len(root))


@dataclass(frozen=True, repr=False)
class MardiaTest(TestResult):
    """The skewness statistic plus the square of the kurtosis one, and each test by itself."""

    skewness: TestResult = field(kw_only=True)
    kurtosis: TestResult = field(kw_only=True)


def mardia(X: TableLike, *, missing: Missing = "raise", threads: int | None = None) -> MardiaTest:
    """Test multivariate normality by skewness and kurtosis, with no matrix of rows by rows."""
    from scipy.special import chdtrc

    refuse_streams("mardia()", X)
    table = _Table(X, missing, threads)
    table.rows.require_host("mardia()")
    n, p = table.moments.nobs, len(table.design.terms)
    if p > _MOST_MARDIA_COLUMNS or n * p**3 > _MOST_MARDIA_PRODUCTS:
        raise ValueError(
            f"X is too large for Mardia's test: the limits are {_MOST_MARDIA_COLUMNS} columns and "
            f"{_MOST_MARDIA_PRODUCTS:.0e} for rows times cubed columns. Pass fewer of either."
        )
    directions = table.solution.shifted(table.whitening()) * math.sqrt(n)
    if not 0 < (p := len(directions)) < n - 1:
        none = TestResult.undefined("The test needs columns that vary, and more rows than those.")
        return MardiaTest(math.nan, math.nan, note=none.note, skewness=none, kurtosis=none)
    third, fourth = _higher_moments(table, directions)
    df = p * (p + 1) * (p + 2) // 6
    skewness, z = third / (6 * n), (fourth / n - p * (p + 2)) / math.sqrt(8 * p * (p + 2) / n)
    return MardiaTest(
        skewness + z * z,
        float(chdtrc(df + 1, skewness + z * z)),
        df + 1,
        skewness=TestResult(skewness, float(chdtrc(df, skewness)), df),
        kurtosis=TestResult(z, math.erfc(abs(z) / math.sqrt(2))),
    )


def _higher_moments(table: _Table, directions: Floats) -> tuple[float, float]:
    """Return the sum of squares of all third-order sums, and the sum of rows' lengths to the 4."""
    p = len(directions)
    thirds, fourths = [np.zeros((p - j, p - j)) for j in range(p)], []

    def use(_: Piece, vectors: Floats) -> tuple[list[Floats], float]:
        vectors = np.nan_to_num(vectors, copy=False)
        fourth = (np.einsum("ij,ij->j", vectors, vectors) ** 2).sum()
        return [(vectors[j:] * vectors[j]) @ vectors[j:].T for j in range(p)], fourth

    def merge(sums: tuple[list[Floats], float]) -> None:
        for total, part in zip(thirds, sums[0], strict=True):
            total += part
        fourths.append(sums[1])

    with one_blas_thread():
        evaluate_pieces(table.rows, table.solution.shift, directions, None, use, merge)
    # Each triple is held under its first index, so count the orders that it stands for.
    third = sum(t[0, 0] ** 2 + 3 * (t[1:] ** 2).sum() for t in thirds)
    return float(third), float(sum(fourths))
