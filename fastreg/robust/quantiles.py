"""Exact regression quantiles: minimise Σ wᵢ eᵢ (τ − [eᵢ < 0]).

Near the optimum only the rows near the fit can change sides. So the others are merged into one row
above and one below, the smaller problem is solved in the same way, and its answer is checked
against every row (Portnoy and Koenker 1997). A subsample and Newton's method give the start, and
the simplex method the end.

The residuals carry a jitter of a few hundred roundings, so that no two rows tie. It only chooses
among the vertices; the answer passes through their true responses.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.rows import NO_FLOATS, NO_MATRIX, Piece, Rows
from fastreg.kernels.robust import simplex
from fastreg.kernels.robust.simplex import GRADIENT, LENGTHS, N_TOTALS, RESIDUALS, RISE
from fastreg.kernels.rows.chunk import TILE, Scratch
from fastreg.lazy import lazy
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.driver import Cost, reduce_rows, row_time
from fastreg.passes.picked import Picked
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import tiled
from fastreg.passes.threads import on_threads, over_spans
from fastreg.robust.problem import Problem, draw

_JITTER, _ROUNDING = 1e-13, 4e-15
_SAFE_REACH = 0.6  # of the band's width, within which Newton's step lets the band be solved
_DAMPING, _WIDENING, _USUAL_TURNS = 0.01, 1.4, 3
_PROBED = 12_000  # rows, whose residuals set the band's width
_WORK_PER_CALL = 5e7  # Ctrl-C waits for a call
_NO_PLACES = np.zeros(0, np.int64)


class Vertex(NamedTuple):
    moved: Floats  # the step to it, with the jitter
    coef: Floats
    loss: float


class _Split(NamedTuple):
    """The rows in a band round a fit, and sums over the others."""

    picked: Picked
    limit: float
    sums: Floats
    totals: Floats


class _Context:
    """What all the quantiles and all their smaller problems share."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.rank = problem, problem.rank
        self.few = max(80 * self.rank, 1500)  # rows for the simplex method
        moments, size = problem.moments, len(problem.shift)
        # Of several optima, take the lowest. Uneven multiples of the slopes settle any further tie.
        spreads = np.sqrt(np.maximum(moments.centred_sum_sq, 0.0) / moments.total_weight)
        lowest = moments.products[0] / moments.total_weight + 1e-3 * spreads * np.cos(range(size))
        changed, directions = problem.basis.change
        lowest[changed] = directions @ lowest
        self.preference = lowest

    def band_size(self, n_rows: int) -> float:
        return max(3 * math.sqrt(n_rows * self.rank), 20 * self.rank, 500)


class _Level:
    """A problem: the whole one, a sample of its rows, or a band with its two merged rows."""

    def __init__(
        self,
        context: _Context,
        rows: Rows,
        shift: Floats,
        weights: Floats | None,
        lengths: Floats,
        residuals: Floats,
    ) -> None:
        self._context, self.rows, self._shift = context, rows, shift
        self._weights, self._lengths, self._residuals = weights, lengths, residuals
        self._n_used = rows.n_rows if weights is None else int(np.count_nonzero(weights))

    def _weights_of(self, places: Any) -> Floats:
        return np.ones(len(places)) if self._weights is None else self._weights[places]

    def _made_of(
        self, picked: Picked, weights: Floats, lengths: Floats, residuals: Floats
    ) -> _Level:
        rows = picked.as_rows(self.rows, weights)
        return _Level(self._context, rows, 0 * self._shift, weights, lengths, residuals)

    @lazy
    def sample(self) -> _Level | None:
        context = self._context
        if self._n_used <= 2 * context.few:
            return None
        size = 2 * context.band_size(self._n_used)
        importance = self._lengths if self._weights is None else self._lengths * self._weights
        size = 0.7 * context.few if size < 3 * context.few else size
        places, chances = draw(importance, int(size), self._n_used, self.rows.threads)
        picked, weights = (
            Picked.of(self.rows, self._shift, places),
            self._weights_of(places) / chances,
        )
        return self._made_of(picked, weights, self._lengths[places], self._residuals[places])

    def _pass(self, step: Floats, band: simplex.Band, share: float | None, one_in: int = 1) -> Any:
        """Return the sums, the totals and the band, of which `share` is expected; or else spans."""
        rows = self.rows
        shift, steps = rows.shift_by_slot(self._shift), tiled(rows.by_slot(step[None]))

        def add(piece: Piece, scratch: Scratch, sums: Any) -> int:
            chunk, places, dense = piece.chunk, _NO_PLACES, NO_MATRIX
            if share is not None:
                places = np.empty(chunk.stop - chunk.start + 1, np.int64)
                dense = np.empty((int(min(3 * share, 1) * len(places)), rows.n_dense))
            checksum, n_found = simplex.split_rows(
                chunk, shift, steps, band, scratch, sums[0], sums[1], places, dense
            )
            places = places[:n_found].copy()
            if share is None:
                sums[2].append(slice(chunk.start, chunk.stop))
            elif n_found > len(dense):
                sums[2].append(Picked.of_piece(rows, piece, self._shift, places))
            else:
                sums[2].append(Picked.with_entries(rows, piece, places, dense[:n_found]))
            return checksum

        def start() -> tuple[Floats, Floats, list[Any]]:
            return np.zeros((TILE, rows.n_slots)), np.zeros(N_TOTALS), []

        return reduce_rows(
            rows, Cost(row_time(rows, 3 * TILE), TILE * rows.n_slots), start, add, one_in=one_in
        )

    def _split(
        self, tau: float, step: Floats, size: float, before: Floats, after: Floats
    ) -> _Split:
        """Take a step, and find a band of about this many rows."""
        band, share = simplex.Band(tau, math.inf, self._lengths, before, after), size / self._n_used
        if share < 1:
            n_rows = self.rows.n_rows
            spans = self._pass(
                step, band, None, max(self._n_used // _PROBED, 1) if n_rows > 4 * _PROBED else 1
            )[2]
            places = np.concatenate([np.arange(own.start, own.stop) for own in spans])
            if self._weights is not None:
                places = places[self._weights[places] > 0]
            if len(places) * share < 20:
                self._pass(step, band, None)
                places = np.flatnonzero(self._weights_of(np.arange(n_rows)))
            with np.errstate(divide="ignore", invalid="ignore"):
                ratios = abs(after[places]) / self._lengths[places]
            ratios.partition(rank := int(share * len(ratios)))
            band = band._replace(limit=min(max(1e-300, float(ratios[rank])), 1e300))
        sums, totals, parts = self._pass(step, band, share)
        return _Split(Picked.joined(parts), band.limit, sums, totals)

    def _newton(self, split: _Split) -> tuple[Floats, float]:
        """Return a step, by the density of the band's rows, and how much of the band it crosses."""
        picked, whitening = split.picked, self._context.problem.basis.whitening
        lengths = np.maximum(self._lengths[picked.places], 1e-300)
        densities = self._weights_of(picked.places) * (lengths > 1e-300) / lengths
        gram = moments_about(picked.as_rows(self.rows, densities), 0 * self._shift).products
        hessian = whitening @ gram @ whitening.T
        hessian.flat[:: len(hessian) + 1] += _DAMPING * hessian.trace() / len(hessian) + 1e-300
        step = (
            2
            * np.linalg.solve(hessian, whitening @ split.sums[GRADIENT, self.rows.slots])
            @ whitening
        )
        return step * split.limit, (abs(picked.times(self.rows, step)) / lengths).max(initial=0.0)

    def _best_share(self, before: Floats, after: Floats, rise: float) -> float:
        """Return how much of a step to take: a weighted median of when rows change sides."""
        places = np.flatnonzero((before < 0) != (after < 0))
        old, new, weights = before[places], after[places], self._weights_of(places)
        order = np.argsort(times := old / (old - new))
        slopes = rise - weights @ abs(new) + np.cumsum((weights * abs(old - new))[order])
        return float(times[order[(slopes > 0).argmax()]]) if (slopes > 0).any() else 1.0

    def _solve_band(
        self, tau: float, split: _Split, residuals: Floats, coef: Floats, step: Floats
    ) -> Vertex:
        places, sides = split.picked.places, np.flatnonzero(split.sums[:2, 0])
        totals = split.sums[sides, 0]
        merged = Picked.by_slot(self.rows, split.sums[sides] / totals[:, None])
        picked, weights = (
            Picked.joined([split.picked, merged]),
            np.append(self._weights_of(places), totals),
        )
        residuals = np.append(residuals[places], split.totals[RESIDUALS + sides] / totals)
        if len(places) <= 1.2 * self._context.few or 2 * len(places) > self._n_used:
            return _by_simplex(self._context, self.rows, picked, weights, residuals, tau, coef)
        lengths = np.append(self._lengths[places], split.totals[LENGTHS + sides] / totals)
        return self._made_of(picked, weights, lengths, residuals).refine(tau, coef, step)

    def refine(self, tau: float, start: Floats, step: Floats) -> Vertex:
        """Go to the optimum from `start`, whose residuals these are, by way of a first step."""
        context, moved = self._context, np.zeros(len(step))
        size = math.inf if self._n_used <= context.few else context.band_size(self._n_used)
        before, after, is_best = self._residuals, np.empty(self.rows.n_rows), False
        for turn in count():
            size *= _WIDENING if turn >= _USUAL_TURNS else 1
            size = math.inf if 2 * size > self._n_used else size
            split = self._split(tau, step, size, before, after)
            if split.totals[RISE] > 0 and not is_best:
                step, is_best = step * self._best_share(before, after, split.totals[RISE]), True
                continue
            before, after = after, np.empty(len(after)) if before is self._residuals else before
            moved, is_best, is_whole = moved + step, False, size == math.inf
            step, reach = (0 * step, 0.0) if is_whole else self._newton(split)
            if reach > _SAFE_REACH:
                continue
            found = self._solve_band(tau, split, before, start + moved, step)
            answer, step = found._replace(moved=moved + found.moved), found.moved
            problem = context.problem
            if is_whole or np.linalg.norm(problem.root @ step[problem.kept]) <= split.limit:
                return answer  # no row outside the band can have moved as far as zero
            band = simplex.Band(tau, math.inf, self._lengths, before, after)
            rise = self._pass(step, band, None)[1][RISE]
            has_crossed = (before < 0) != (after < 0)
            has_crossed[split.picked.places] = False
            if not self._weights_of(np.flatnonzero(has_crossed)).any():
                return answer
            step, is_best = step * self._best_share(before, after, rise), True
        raise AssertionError

    def solve(self, tau: float) -> Vertex:
        zeros = np.zeros(len(self._shift))
        return self.refine(tau, zeros, self.sample.solve(tau).moved if self.sample else zeros)

    def on_one_thread(self) -> _Level:
        sample, level = self.sample, copy.copy(self)
        level.rows = copy.copy(self.rows)
        level.rows.threads, level.__dict__["sample"] = 1, sample and sample.on_one_thread()
        return level


def _by_simplex(
    context: _Context,
    rows: Rows,
    picked: Picked,
    weights: Floats,
    residuals: Floats,
    tau: float,
    start: Floats,
) -> Vertex:
    """Solve for some `picked` rows, whose `residuals` are those of `start`."""
    problem, n_rows, size = context.problem, len(weights), context.rank
    dense, sparse = (
        np.flatnonzero(problem.kept[own]) for own in (rows.dense_positions, rows.sparse_positions)
    )
    positions = np.append(rows.dense_positions[dense], rows.sparse_positions[sparse])
    sizes, entries = problem.sizes[positions], (_NO_PLACES, _NO_PLACES, NO_FLOATS)
    if len(sparse):
        own = picked.sparse[:, sparse]
        columns = own.indices.astype(np.int64) + len(dense)
        entries = own.indptr.astype(np.int64), columns, own.data / sizes[columns]
    table = simplex.Tableau(
        np.divide(picked.dense.T[dense], sizes[: len(dense), None], order="C"),
        *entries,
        weights,
        residuals,
        np.where(residuals < 0, tau - 1, tau),
        np.full(size, simplex.FREE),
        np.eye(size),
        np.eye(size),
        np.zeros(size),
        context.preference[positions] / sizes,
        np.empty((2, n_rows)),
        np.empty((2, size)),
        np.empty((3, n_rows + 1), np.int64),
    )
    most = int(min(_WORK_PER_CALL / (picked.dense.size + size**2 + 1), 10 * size)) + 10
    rounding, n_steps, n_stale = _ROUNDING * weights.sum(), 0, 0
    while n_taken := simplex.pivot(table, tau, rounding, most):
        n_steps, n_stale = n_steps + n_taken, n_stale + n_taken
        if n_taken < most or n_stale > size:
            table.edges[:], n_stale = np.linalg.inv(table.constraints).T, 0
        if n_steps > 100 * size + 1000:  # steps that only chase rounding
            rounding, n_steps = 10 * rounding, 0
    moved = np.zeros(len(start))
    moved[positions] = table.moved / sizes
    coef, response = start + moved, picked.dense[:, -1]
    gaps = (response - picked.times(rows, coef))[table.basis.clip(0)] * (table.basis >= 0)
    coef[positions] += matmul(gaps, table.edges) / sizes
    errors = response - picked.times(rows, coef)
    return Vertex(moved, coef, float(weights * errors @ (tau - (errors < 0))))


def solve_quantiles(problem: Problem, taus: Sequence[float]) -> list[Vertex]:
    """Return each τ's optimum. They share the leverages and the samples."""
    context, rows, residuals = _Context(problem), problem.rows, problem.response()
    unit = problem.unit

    def jitter(span: slice) -> None:
        shares = np.random.default_rng(span.start).random(span.stop - span.start) - 0.5
        residuals[span] += 2 * _JITTER * shares * (abs(residuals[span]) + unit)

    over_spans(jitter, rows.n_rows, rows.threads)
    is_small = problem.nobs <= context.few or not problem.rank
    context.few = problem.nobs if is_small else context.few
    lengths = np.ones(rows.n_rows) if is_small else np.array(problem.lengths)
    level = _Level(context, rows, problem.shift, problem.weights, lengths, residuals)
    with one_blas_thread():
        if len(taus) < rows.threads:
            return [*map(level.solve, taus)]
        return on_threads(level.on_one_thread().solve, taus, rows.threads)
