"""A fit as diagnostics know it, and its rows served a block at a time.

A generalised fit is weighted least squares at its final weights, so one record describes both.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np

from fastreg.core.family import LinkedFamily
from fastreg.core.fit import Fit
from fastreg.core.within import Absorbed
from fastreg.data.design import Design, Source
from fastreg.data.frames import read_factor, read_numbers
from fastreg.data.parts import Floats, Integers, Mask, take
from fastreg.data.rows import Piece, Rows
from fastreg.data.storage import DATE, as_column
from fastreg.diagnostics.collinearity import Correlations
from fastreg.exceptions import listed
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.lazy import lazy
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import matmul
from fastreg.passes.driver import over_chunks
from fastreg.passes.rowwise import QuadraticForm, evaluate_pieces

T = TypeVar("T")


class Observed(NamedTuple):
    """What a family makes of some rows, given their linear predictor."""

    response: Floats
    prior: Floats  # the given weight, times any trials
    mean: Floats
    variance: Floats  # of a response of unit weight and dispersion
    weight: Floats  # the working weight
    pearson: Floats
    deviance: Floats  # the deviance residual


@dataclass(frozen=True)
class Generalised:
    """How a generalised linear fit differs from least squares."""

    family: LinkedFamily
    converged: bool
    separated: tuple[str, ...]  # terms
    observe: Callable[[Rows, Floats, int, int], Observed]  # from the predictor of some rows
    is_binary: bool = False  # each response is one 0 or 1, so that a weight counts rows
    total_prior: float = 0.0
    remedy: str = ""  # for separation


class Block(NamedTuple):
    """Successive rows. On those that the fit did not use, weights and residuals are zero."""

    view: FitView  # whose rows are in memory
    piece: Piece
    used: Mask | None  # None if all are
    weight: Floats
    pearson: Floats  # weighted, in units of the root of the dispersion
    deviance: Floats  # likewise; for least squares it is the same array
    residual: Floats  # unweighted; Pearson's for a generalised fit
    trend: Floats  # the predictor without its offset, less its mean
    leverage: Floats  # empty unless asked for
    extra: Floats  # a vector for each direction asked for
    observed: Observed | None

    @property
    def span(self) -> slice:
        return slice(self.piece.chunk.start, self.piece.chunk.stop)

    def part(self, places: Integers) -> Block:
        """Return some rows' residuals and leverage, which is all that deletion measures need."""
        names = "pearson", "deviance", "leverage"
        return self._replace(**{name: getattr(self, name)[places] for name in names})

    def for_one_of_each(self) -> Block:
        """Return the residuals and leverage of one of the rows that each weight counts."""
        if not self.view.counts_rows or self.observed is None:
            return self
        counts = np.fmax(self.observed.prior, 1.0)
        pearson, deviance = self.pearson / np.sqrt(counts), self.deviance / np.sqrt(counts)
        return self._replace(pearson=pearson, deviance=deviance, leverage=self.leverage / counts)

    @property
    def first_row(self) -> int:
        """Among all rows, of which the subject's may be one chunk."""
        return self.view.rows.first_row + self.piece.chunk.start

    @property
    def predictor(self) -> Floats:
        """The linear predictor, with its offset."""
        return self.view.predictor(self.trend, self.span)


@dataclass(frozen=True, eq=False)
class FitView:
    design: Design
    source: Source
    rows: Rows
    solution: Solution
    nobs: int
    total_weight: float  # of the working weights
    deviance: float
    dispersion: float
    degenerate: str = ""  # why the residuals mean nothing, if so
    robust: str = ""  # describes robust standard errors
    generalised: Generalised | None = None
    cluster: Any = None  # the column's name or the codes, if the errors are clustered
    counts_rows: bool = False  # a row of weight w is to be judged as w rows
    absorbed: Absorbed | None = None
    is_instrumented: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A task that is sent to a worker finds its source there."""
        return {**self.__dict__, "source": None, "cluster": None}

    def on(self, rows: Rows) -> FitView:
        """Return the same fit, with the rows of one chunk of its stream."""
        if rows is self.rows:
            return self
        view = copy.copy(self)
        view.__dict__.update(rows=rows, source=rows.data.source)
        return view

    @lazy
    def _uses_every_row(self) -> bool:
        return self.rows.n_rows == self.nobs

    def prepare(self, *, leverage: bool = True) -> None:
        """Compute once what every chunk needs."""
        for name in ("_trend", "_uses_every_row", "_quadratic")[: 2 + leverage]:
            getattr(self, name)

    @property
    def rank(self) -> int:
        """The number of parameters, with any absorbed ones."""
        return self.n_columns + (self.absorbed.factors.df if self.absorbed else 0)

    @property
    def n_columns(self) -> int:
        """The number of columns that have a coefficient."""
        return len(self.solution.effects)

    @property
    def leverage_note(self) -> str:
        """Say what the leverages leave out, if anything."""
        if self.absorbed is None or (factors := self.absorbed.factors).n_solved == 1:
            return ""
        return (
            f"Leverage counts the columns and {factors.names[0]}, but not the levels of "
            f"{listed(factors.names[1 : factors.n_solved])}. So it, and the measures made from it, "
            "are too small, most of all in levels with few rows."
        )

    @property
    def n_judged(self) -> int:
        """The number of rows, counted as `counts_rows` says."""
        counted = self.generalised.total_prior if self.counts_rows and self.generalised else 0
        return max(round(counted), self.nobs)

    @property
    def df_resid(self) -> int:
        return self.n_judged - self.rank

    @lazy
    def spread(self) -> Correlations:
        return Correlations(self.solution)

    @lazy
    def explained(self) -> float:
        """The weighted sum of squares of the trend."""
        spread = self.spread
        return float((matmul(self.solution.coef[spread.positions], spread.root) ** 2).sum())

    @lazy
    def _trend(self) -> tuple[Floats, float]:
        """Its direction, and the mean that it leaves out."""
        solution, positions = self.solution, self.spread.positions
        direction = np.append(solution.coef, 0.0)
        direction[0] = -(solution.coef[positions] * self.spread.means).sum()
        return direction, solution.coef[0] + (
            solution.coef * solution.shift[:-1]
        ).sum() - direction[0]

    @lazy
    def _quadratic(self) -> QuadraticForm:
        # Longest vectors first, to share a tile with the directions, which read every column.
        return self.solution.quadratic(self.rows, self.solution.whitening[::-1])

    def predictor(self, trend: Floats, span: slice) -> Floats:
        """Return the linear predictor of some rows, with its offset."""
        result = trend + self._trend[1]
        if self.rows.offset is not None:
            result += take(self.rows.offset, span.start, span.stop)
        return result

    def label(self, row: int) -> Any:
        """Return a row's label in the caller's frame, or else its position."""
        index = getattr(self.source.frame, "index", None)
        if index is None or self.rows.batch is not None:
            return self.rows.first_row + int(row)
        return index[[int(row)]].tolist()[0]

    def ordered(self, order_by: Any) -> Integers:
        """Return the used rows, sorted by a vector or a column's name. Ties keep their order."""
        places = np.flatnonzero(self.rows.used())
        if order_by is None:
            return places
        keys = _sort_keys(order_by, self.source)[places]
        if (missing := np.isnan(keys)).any():
            raise ValueError(
                f"order_by is missing in row {places[missing.argmax()]}, which the fit used. "
                "Fill it in, or fit without such rows."
            )
        return places[np.argsort(keys, kind="stable")]

    def scan(
        self,
        use: Callable[[Block], T],
        merge: Callable[[T], None],
        *,
        leverage: bool = True,
        directions: Floats | None = None,
    ) -> None:
        """Call `use` on each block, in any thread, and `merge` on its results in row order."""
        solution = self.solution
        stacked = [self._trend[0][None]]
        if self.generalised is None:
            stacked.append(solution.residual_direction[None])
        n_own = len(stacked)
        all_directions = np.vstack(stacked if directions is None else [*stacked, directions])
        quadratic = self._quadratic if leverage else None

        def use_vectors(piece: Piece, vectors: Floats) -> T:
            with np.errstate(all="ignore"):
                return use(self._block(piece, vectors, n_own, len(all_directions)))

        evaluate_pieces(self.rows, solution.shift, all_directions, quadratic, use_vectors, merge)

    def gather(
        self,
        use: Callable[[Block], T],
        merge: Callable[[T, T], T],
        *,
        leverage: bool = True,
        directions: Floats | None = None,
    ) -> T:
        """Merge the results of `use` on each block, in row order. This works on streams too."""

        def in_memory(rows: Rows) -> T:
            total: list[T] = []

            def add(result: T) -> None:
                total[:] = [merge(total[0], result) if total else result]

            self.on(rows).scan(use, add, leverage=leverage, directions=directions)
            return total[0]

        self.prepare(leverage=leverage)
        return over_chunks(self.rows, in_memory, merge)

    def _block(self, piece: Piece, vectors: Floats, n_own: int, n_linear: int) -> Block:
        rows, start, stop = self.rows, piece.chunk.start, piece.chunk.stop
        trend, observed = vectors[0], None
        unit = 1.0 if self.degenerate else 1 / math.sqrt(self.dispersion)
        used = None if self._uses_every_row else self.rows.used(start, stop)
        if self.generalised is not None:
            predictor = self.predictor(trend, slice(start, stop))
            observed = self.generalised.observe(rows, predictor, start, stop)
            weight, deviance = observed.weight, observed.deviance * unit
            residual, pearson = observed.pearson, observed.pearson * unit
        elif rows.weights is None:
            weight, residual = np.broadcast_to(np.ones_like(trend[:1]), trend.shape), vectors[1]
            deviance = pearson = residual * unit
        else:
            weight, residual = take(rows.weights, start, stop).astype(float), vectors[1]
            deviance = pearson = np.sqrt(weight) * residual * unit
        leverage = vectors[-1] if len(vectors) > n_linear else trend[:0]
        if len(leverage) and self.absorbed is not None:
            leverage += self.absorbed.leverage(rows, slice(start, stop))
        if len(leverage) and (observed is not None or rows.weights is not None):
            leverage *= weight
        if used is not None:
            weight = np.where(used, weight, 0.0)
            for vector in pearson, deviance, residual, trend, leverage:
                vector[~used[: len(vector)]] = 0.0
        extra = vectors[n_own:n_linear]
        return Block(
            self, piece, used, weight, pearson, deviance, residual, trend, leverage, extra, observed
        )

    def per_row(
        self,
        formulas: Callable[[Block], list[Floats]],
        n_vectors: int,
        *,
        leverage: bool = True,
        directions: Floats | None = None,
    ) -> Floats:
        """Return the vectors that `formulas` makes, NaN on unused rows."""
        result = self.rows.zeros((n_vectors, self.rows.n_rows))

        def store(block: Block) -> None:
            for vector, values in zip(result[:, block.span], formulas(block), strict=True):
                vector[:] = values if block.used is None else np.where(block.used, values, np.nan)

        self.scan(store, lambda _: None, leverage=leverage, directions=directions)
        return result

    def residuals(self) -> Floats:
        """Return each row's weighted residual, in units of sigma."""
        return self.per_row(lambda block: [block.deviance], 1, leverage=False)[0]


def _sort_keys(order_by: Any, source: Source) -> Any:
    frame, column = source.frame, None
    if not isinstance(order_by, str):
        column = as_column(order_by, "order_by")
    elif frame is not None and order_by in frame:
        column = frame.column(order_by)
    if column is not None and column.kind == DATE:
        codes = read_factor(order_by, "order_by", source.n_rows, frame).codes
        return np.where(codes < 0, np.nan, codes)
    return take(read_numbers(order_by, "order_by", source.n_rows, frame), 0, source.n_rows)


def is_fit(value: object) -> TypeGuard[Fit[Any]]:
    return isinstance(value, Fit)


def fit_view(
    fit: Any,
    purpose: str,
    *,
    generalised: bool = False,
    streams: bool = False,
    absorbed: bool = True,
) -> FitView:
    """Return a fit's record, unless it is of a kind that the options do not allow."""
    if not hasattr(fit, "_view"):
        makers = "lm or glm" if generalised else "lm"
        raise TypeError(f"{purpose} needs a fit made by {makers}, not {type(fit).__name__}.")
    view: FitView = fit._view(purpose, streams=streams)
    if view.generalised is not None and not generalised:
        raise TypeError(
            f"{purpose} tests an assumption of least squares, which a generalised linear model "
            "does not make. Use fit.check()."
        )
    if view.absorbed is not None and not absorbed:
        raise TypeError(f"{purpose} does not hold with absorbed effects. Use fit.check().")
    return view


PERFECT = "The fit is perfect but for rounding"


ROUNDING = 8 * EPSILON
