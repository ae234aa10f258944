"""Projecting columns on the dummies of several factors: solving DᵀWD A = DᵀWZ.

One pass gives the right side, the sums by level. The largest factor is eliminated exactly, and
conjugate gradients solve the Schur complement of the rest for all columns at once. The levels'
weights precondition it well if rows link the levels freely. If progress is slow, as when few
workers change firm, each factor's block is factored approximately instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastreg.absorbed.levels import KeyedSums, counted
from fastreg.core.training import Training
from fastreg.core.within import Absorbed, AbsorbedFactors
from fastreg.data.design import Columns
from fastreg.data.limits import check_summary_size, memory_size
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats, take
from fastreg.data.rows import Rows
from fastreg.exceptions import ConvergenceWarning, warn
from fastreg.kernels.absorbed.incidence import sort_by_first
from fastreg.kernels.absorbed.schur import (
    Elimination,
    Graph,
    Grouped,
    add_schur_product,
    eliminate,
    sample_graph,
    substitute,
)
from fastreg.kernels.ols.orthogonalise import ALIAS_TOLERANCE, EPSILON
from fastreg.kernels.rows.chunk import aligned_matrix
from fastreg.linalg.cholesky import reciprocal
from fastreg.linalg.conjugate import conjugate_gradients
from fastreg.passes.blas import matmul
from fastreg.passes.driver import add_each, over_chunks
from fastreg.passes.level_sums import sums_by_level, table_width, task_count, within_layout
from fastreg.passes.products import first_shift, moments_about
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.threads import run_in_order

# Errors are lengths, relative to that of the column before it is demeaned.
TOLERANCE = 1e-11
_NOISE = 1e-8  # a remainder below this may be only the solver's error
_MOSTLY = 1 - 1e-4  # of a sum of squares; if the effects explain more, the rest is demeaned again
_PLAIN_STEPS, _MOST_STEPS = 24, 5_000
_FEW_LEVELS = 32  # which cost at most as many steps, however they are linked


def level_sums(
    rows: Rows, factors: AbsorbedFactors, shift: Floats, table: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return a table of Σ w z by level, and Σ w z², for z the rows less the shift and `table`."""
    width, size = table_width(len(shift)), int(factors.starts[-1])
    known = np.zeros((0, width)) if table is None else table

    def of(
        chunk: Rows, codes: Array, own: Floats, n_first: int, count: int
    ) -> tuple[Floats, Floats]:
        layout = within_layout(chunk, shift, codes, own)
        sums, sum_sq = sums_by_level(chunk, layout, n_first, count)
        if not np.isfinite(sum_sq).all():
            raise NotFiniteError
        return sums, sum_sq

    if rows.stream is None:
        assert rows.codes is not None
        return of(rows, rows.codes[: factors.n_solved], known, factors.levels(0).stop, size)

    def of_chunk(chunk: Rows) -> list[Any]:
        assert chunk.codes is not None
        levels, codes = np.unique(chunk.codes[0], return_inverse=True)
        own, count = known[levels] if len(known) else known, len(levels)
        sums, sum_sq = of(chunk, codes.astype(np.int32)[None], own, count, count)
        return [KeyedSums([(levels,)], [sums]), sum_sq]

    found, sum_sq = over_chunks(rows, of_chunk, add_each, finds_gaps=True)
    found, total = found.condensed(), np.zeros((size, width))
    total[found.keys[0][0]] = found.sums[0]
    return total, sum_sq


class Demeaned(NamedTuple):
    """All by position, and for the rows less the table that the solver started from."""

    table: Floats
    sums: Floats  # by level, with the weights in the constant's column
    sum_sq: Floats
    error: Floats  # what may be left of a column that the effects explain
    is_solved: bool


class Demeaner:
    """Finds the effects on some rows, whose columns and weights may differ from call to call."""

    def __init__(self, rows: Rows, factors: AbsorbedFactors, *, reweighs: bool = False) -> None:
        size, width = int(factors.starts[-1]), table_width(len(rows.slots))
        if (needed := 4 * 8 * size * width) > memory_size():
            raise ValueError(
                f"The effects of {size:,} levels on {len(rows.slots) - 1:,} columns need "
                f"{needed / 1e9:,.1f} GB. If a factor gives many columns, absorb it too."
            )
        self.factors, self._threads, self._is_hard = factors, rows.threads, False
        self._first = slice(0, int(factors.starts[1]))
        self._rest = slice(self._first.stop, int(factors.starts[factors.n_solved]))
        if factors.n_solved > 1:
            assert rows.codes is not None
            codes, used = rows.codes[: factors.n_solved], rows.used()
            self._starts = np.append(0, np.cumsum(counted(codes[:1], used, self._first.stop)))
            n_used, is_weighted = int(self._starts[-1]), reweighs or rows.weights is not None
            self._others = np.empty((n_used, len(codes) - 1), np.int32)
            self._order = np.empty(n_used * is_weighted, np.int32)
            sort_by_first(
                codes, used, self._starts.copy(), self._first.stop, self._others, self._order
            )
            count = task_count(n_used, self._rest.stop - self._rest.start)
            self._cuts = self._starts.searchsorted(np.arange(count + 1) * n_used // count).tolist()

    def __call__(
        self,
        rows: Rows,
        shift: Floats,
        table: Floats | None = None,
        tolerance: float = TOLERANCE,
        largest: float = np.inf,
    ) -> Demeaned:
        """Improve on `table` in place. With none, start from zero and check what is left.

        The response's sum of squares counts as at most `largest`, since one row may dwarf the rest.
        """
        sums, sum_sq = level_sums(rows, self.factors, shift, table)
        sum_sq[len(shift) - 1] = min(sum_sq[len(shift) - 1], largest)
        goal = tolerance**2 * sum_sq
        if table is not None:  # below the table's own rounding there is nothing to find
            goal += EPSILON**2 * np.einsum("i,ij,ij->j", sums[:, 0], table, table)
        change, miss = self._solve(rows, sums, goal)
        error = ALIAS_TOLERANCE * np.sqrt(sum_sq)
        is_solved = bool((miss <= (_NOISE / TOLERANCE) ** 2 * goal).all())
        if table is not None:
            table += change
            return Demeaned(table, sums, sum_sq, _NOISE * np.sqrt(sum_sq), is_solved)
        if (np.einsum("ij,ij->j", sums, change) > _MOSTLY * sum_sq).any():
            again = self(rows, shift, change, largest=largest)
            return Demeaned(
                change, sums, sum_sq, error + again.error, is_solved and again.is_solved
            )
        return Demeaned(change, sums, sum_sq, error + _NOISE * np.sqrt(sum_sq), is_solved)

    def effects_of(self, rows: Rows, sums: Floats) -> Floats:
        """Return (DᵀWD)⁻S for some sums by level, given rows that have no columns."""
        count = sums.shape[1]
        table = np.zeros((len(sums), table_width(count + 1)))
        table[:, 0] = level_sums(rows, self.factors, np.zeros(1))[0][:, 0]
        table[:, 1 : count + 1] = sums
        goal = _NOISE**2 * matmul(reciprocal(table[:, 0]), table**2)
        return self._solve(rows, table, goal)[0][:, 1 : count + 1]

    def _solve(self, rows: Rows, sums: Floats, goal: Floats) -> tuple[Floats, Floats]:
        """Return the table, and each column's squared error as the preconditioner estimates it."""
        first, rest, inverses = self._first, self._rest, reciprocal(sums[:, 0])
        table = np.multiply(sums, inverses[:, None], out=aligned_matrix(*sums.shape, make=np.empty))
        table[:, 0] = table[first.stop :] = 0.0
        if self.factors.n_solved == 1:
            return table, 0.0 * goal
        weights = np.ones(1)
        if rows.weights is not None:
            weights = take(rows.weights, 0, rows.n_rows).take(self._order).astype(float, copy=False)
        grouped = Grouped(self._starts, self._others, weights, inverses[first])
        multiply = partial(self._product, grouped, table[:0])
        residual = sums[rest] - self._product(grouped, table[first], table[rest])
        residual[:, 0] = 0.0
        if not self._is_hard:
            plain, left = partial(np.multiply, inverses[rest, None]), residual.copy()
            table[rest], miss = conjugate_gradients(
                multiply, plain, left, goal, _PLAIN_STEPS, forecasts=True
            )
            if (miss > goal).any():
                self._is_hard = True
                residual -= multiply(table[rest])
        if self._is_hard:
            factored = self._factored(grouped, inverses[rest])
            more, miss = conjugate_gradients(multiply, factored, residual, goal, _MOST_STEPS)
            table[rest] += more
        self._product(grouped, table[first], table[rest])
        return table, miss

    def _product(self, grouped: Grouped, means: Floats, vectors: Floats) -> Floats:
        given, vectors = vectors, aligned_matrix(*vectors.shape, make=np.empty)
        vectors[:] = given

        def work(spans: Iterator[tuple[int, int]]) -> Floats:
            result = aligned_matrix(*vectors.shape)
            for span in spans:
                add_schur_product(grouped, *span, vectors, means, result)
            return result

        parts: list[Floats] = []

        def merge(part: Floats) -> None:
            parts[:] = [np.add(parts[0], part, out=part) if parts else part]

        run_in_order([[span] for span in pairwise(self._cuts)], work, merge, self._threads)
        return parts[0]

    def _factored(self, grouped: Grouped, inverses: Floats) -> Callable[[Floats], Floats]:
        """Return a preconditioner that has a block for each factor."""
        blocks = []
        for factor in range(1, self.factors.n_solved):
            own = self.factors.levels(factor)
            if own.stop - own.start > _FEW_LEVELS:
                span = slice(own.start - self._rest.start, own.stop - self._rest.start)
                blocks.append((span, _approximate_cholesky(grouped, factor - 1, span)))

        def precondition(residual: Floats) -> Floats:
            result = residual * inverses[:, None]
            for span, elimination in blocks:
                result[span] = residual[span]
                substitute(elimination, result[span])
            return result

        return precondition

    def finished(
        self, shift: Floats, table: Floats, sizes: Floats, weights: Floats, sum_sq: Floats
    ) -> Absorbed:
        """Give the first factor every constant, so that the others' effects average zero.

        Levels count by their `sizes` in averages, and by their `weights` in leverage. The second
        factor averages zero in each connected component.
        """
        factors, first = self.factors, self.factors.levels(0)
        for factor in range(1, factors.n_solved):
            own = factors.levels(factor)
            if factor == 1 and factors.components is not None:
                components = factors.components - own.start
                totals: Any = [np.bincount(components[own], sizes[own] * v) for v in table[own].T]
                counts: Any = np.bincount(components[own], sizes[own])
                means = np.transpose(totals) * reciprocal(counts)[:, None]
                table[own] -= means[components[own]]
                table[first] += means[components[first]]
            else:
                table[own] -= (mean := matmul(sizes[own], table[own]) / sizes[own].sum())
                table[first] += mean
        table[first.stop] = matmul(sizes[first], table[first]) / sizes[first].sum()
        return Absorbed(factors, shift, table, reciprocal(weights[self._first]), sum_sq)


def _approximate_cholesky(grouped: Grouped, factor: int, span: slice) -> Elimination:
    """Eliminate a factor's levels from those with the fewest links on, in a repeatable order."""
    size, most = span.stop - span.start, len(grouped.rest)
    room = np.zeros(size), np.empty(size + 1, np.int32), np.empty(size + 1)
    graph = Graph(np.empty((most, 2), np.int32), np.empty(most), *room)
    n_edges = sample_graph(grouped, factor, span.start, graph)
    degrees = np.bincount(graph.ends[:n_edges].ravel(), minlength=size)
    order = np.argsort(degrees * (1 + np.random.default_rng(0).random(size)))
    ranks, heads, links = np.argsort(order), np.full(size, -1), np.empty(n_edges, np.int64)
    starts, pivots = np.zeros(size + 1, np.int64), np.empty(size)
    nodes, shares, rank = np.zeros(0, np.int32), np.zeros(0), 0
    while rank < size:
        more = len(nodes) + n_edges + size
        nodes, shares = (
            np.append(nodes, np.empty(more, np.int32)),
            np.append(shares, np.empty(more)),
        )
        result = Elimination(order, starts, nodes, shares, pivots)
        rank = eliminate(graph, ranks, heads, links, rank, result)
    return result


def less_effects(absorbed: Absorbed, rows: Rows) -> Rows:
    """Return rows that have codes and no offset, less their effects."""
    columns = Columns(rows.n_rows, rows.parts, rows.response, None, rows.keep, rows.codes)
    return Rows(absorbed.within(columns), len(rows.slots) - 1, rows.weights, rows.threads)


def warn_of_unsolved() -> None:
    warn(
        "The absorbed effects did not converge, so the estimates may be wrong. That can happen "
        "when factors nearly repeat each other, or weights differ hugely. Absorb fewer factors.",
        ConvergenceWarning,
    )


def demeaned(training: Training) -> tuple[Training, Moments]:
    """Return least-squares rows less their effects, and their moments."""
    rows, preparation = training.rows, training.data.preparation
    assert preparation.factors is not None
    check_summary_size(training.design.terms, training.design.term_widths)
    demeaner = Demeaner(rows, preparation.factors)
    absorbed, error = effects_on(rows, demeaner)
    within = training.rebound(training.data.prepared(preparation._replace(absorbed=absorbed)))
    moments = moments_about(within.rows, np.zeros(len(error)))
    return within, replace(moments, error=error)


def effects_on(rows: Rows, demeaner: Demeaner) -> tuple[Absorbed, Floats]:
    """Return the effects on all the columns, and what may be left of one that they explain."""
    shift = first_shift(rows)
    table, sums, sum_sq, error, is_solved = demeaner(rows, shift)
    if not is_solved:
        warn_of_unsolved()
    size, totals = len(shift), np.einsum("ij->j", sums[demeaner.factors.levels(0)])
    about_mean = np.maximum(sum_sq - totals * (totals / totals[0]), 0.0)[:size]
    error = error[:size] + ALIAS_TOLERANCE * abs(shift) * np.sqrt(totals[0])
    error[[0, -1]] = 0.0
    return demeaner.finished(shift, table, sums[:, 0], sums[:, 0], about_mean), error
