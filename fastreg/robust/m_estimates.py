"""M-estimates: solve Σ √wᵢ ψ(√wᵢ eᵢ / s) xᵢ = 0, where the scale s may follow the residuals.

Each step is one of IRLS. Once the steps are small, the weighted Gram matrix is kept, so that a step
needs only the score, and Anderson's method extrapolates them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.parts import Floats
from fastreg.data.rows import Piece, Rows
from fastreg.kernels.robust.psi import BISQUARE, HIGH_BREAKDOWN, HUBER, add_psi_scores, fill_psi
from fastreg.kernels.robust.s_estimate import s_scale
from fastreg.kernels.rows.chunk import TILE, Scratch
from fastreg.lazy import lazy
from fastreg.linalg.anderson import Mixer
from fastreg.linalg.high_breakdown import ROUNDING, SEstimate, typical_size
from fastreg.linalg.least_squares import orthogonal_columns, solve
from fastreg.passes.blas import matmul
from fastreg.passes.driver import Cost, reduce_rows, row_time
from fastreg.passes.picked import Picked
from fastreg.passes.products import moments_about
from fastreg.passes.rowwise import tiled
from fastreg.passes.threads import over_spans
from fastreg.robust.problem import Problem, draw
from fastreg.robust.quantiles import solve_quantiles

_MAD_OF_NORMAL = 0.6745
_TOLERANCE, _S_TOLERANCE = 1e-8, 1e-5  # of a residual's move, in cutoffs
_SMALL_MOVE, _LONGEST_LEAP = 0.1, 20.0
_MANY_ROWS = 2**17
_PATIENCE = 50  # steps
_MOST_STARTS, _SEARCH_WORK = 500, 2e9


class Psi(NamedTuple):
    cutoff: float  # in units of the scale
    redescends: bool

    def at(self, scaled: Floats, scale: float) -> Floats:
        """Return the robustness weights and ψ′ of some weighted residuals."""
        fill_psi(scaled, self.cutoff * scale, self.redescends, out := np.empty((2, len(scaled))))
        return out


METHODS = {"huber": Psi(HUBER, False), "bisquare": Psi(BISQUARE, True), "mm": Psi(BISQUARE, True)}


class Settings(NamedTuple):
    method: str
    seed: int
    max_iter: int


class MEstimate(NamedTuple):
    coef: Floats
    scale: float
    is_exact: bool  # most rows fit exactly, and the scale is only their rounding
    n_iter: int
    converged: bool


class Solver:
    """`scaled` has √w e at the last coefficients, and zeros in the rows that are left out."""

    def __init__(self, problem: Problem, max_iter: int) -> None:
        self._problem, self._max_iter, weights = problem, max_iter, problem.weights
        self.scaled = np.zeros(problem.rows.n_rows)
        self.used = (
            slice(None) if problem.nobs == len(self.scaled) or weights is None else weights > 0
        )
        self._root = 1.0 if weights is None else math.sqrt(typical_size(weights))
        self._column_sizes = problem.sizes

    @lazy
    def _ones(self) -> Floats:
        return np.ones(self._problem.nobs)

    def _pass(self, coef: Floats, cutoff: float, redescends: bool) -> tuple[Floats, float]:
        """Return the score and its derivative in log scale, and how far residuals moved."""
        rows = self._problem.rows
        shift = rows.shift_by_slot(self._problem.shift)
        directions = tiled(rows.by_slot(np.append(-coef[:-1], 1.0)[None]))

        def add(piece: Piece, scratch: Scratch, sums: Any) -> int:
            return add_psi_scores(
                piece.chunk, shift, directions, cutoff, redescends, scratch, self.scaled, *sums
            )

        cost = Cost(row_time(rows, 3 * TILE), directions.size)
        sums, moves = reduce_rows(rows, cost, lambda: (np.zeros_like(directions), np.zeros(1)), add)
        return sums[:2, rows.slots], float(moves[0]) ** 0.25

    def _reweighted(self, weights: Floats) -> tuple[Floats, Floats]:
        """Regress the residuals: return the effects, and what turns those into coefficients.

        A column whose rows have all lost their weight keeps its coefficient.
        """
        problem, rows, prior = self._problem, self._problem.rows, self._problem.weights
        residuals = self.scaled
        if prior is not None:
            weights, residuals = (
                weights * prior,
                residuals / np.sqrt(np.where(prior > 0, prior, 1.0)),
            )
        columns = Columns(rows.n_rows, rows.parts, residuals, None, rows.keep)
        own = Rows(columns, len(rows.slots) - 1, weights, rows.threads)
        moments = moments_about(own, np.append(problem.shift[:-1], 0.0))
        if not moments.nobs:
            return np.zeros(0), np.zeros((0, len(rows.slots)))
        held = np.append(~problem.basis.kept, False)
        found = solve(
            own, moments, True, "normal", orthogonal_columns(own, moments, True, "normal", held)
        )
        return found.effects, found.shifted(found.whitening)

    def _through_half(self, coef: Floats, least: float) -> MEstimate | None:
        """Return the fit to the nearer half of the rows if it is exact: a scale may creep to 0."""
        limit = self._middle()[1]
        step, axes = self._reweighted((abs(self.scaled) <= limit).astype(float))
        other = coef + matmul(step, axes)
        self._pass(other, math.inf, False)
        if self.median_scale(0.0, 0.0) <= least:
            return MEstimate(other, 10 * least, True, 0, True)
        self._pass(coef, math.inf, False)
        return None

    def _middle(self) -> tuple[float, float]:
        """Return the middle two sizes of the residuals. Long vectors first lose their far ones."""
        scaled, n = self.scaled[self.used], self._problem.nobs
        n_below, sizes = 0, None
        if n > _MANY_ROWS:
            sample = abs(scaled[:: n // 2**13 | 1])
            low, high = np.quantile(sample, [0.475, 0.525])

            def split(span: slice) -> tuple[int, Floats]:
                is_low = (own := abs(scaled[span])) < low
                return int(np.count_nonzero(is_low)), own.compress((own <= high) ^ is_low)

            counts, near = zip(*over_spans(split, n, self._problem.rows.threads), strict=True)
            n_below, sizes = sum(counts), np.concatenate(near)
        if sizes is None or not n_below <= (n - 1) // 2 <= n // 2 < n_below + len(sizes):
            n_below, sizes = 0, abs(scaled)
        sizes.partition(middle := n // 2 - n_below)
        return float(sizes[middle] if n % 2 else sizes[:middle].max()), float(sizes[middle])

    def median_scale(self, scale: float, least: float) -> float:
        return sum(self._middle()) / (2 * _MAD_OF_NORMAL)

    def s_scale(self, scale: float, least: float) -> float:
        target = (self._problem.nobs - self._problem.rank) / 2
        return s_scale(self.scaled[self.used], self._ones, target, least, scale)

    def iterate(
        self,
        psi: Psi,
        coef: Floats,
        scale: float,
        rescale: Callable[[float, float], float],
        tolerance: float,
    ) -> MEstimate:
        """`rescale` gives the next scale, from the last and the least that means anything."""
        mixer, last_move, axes, origin, point = Mixer(), math.inf, None, coef, coef
        for n_iter in range(self._max_iter + 1):
            (score, slope), move = self._pass(coef, psi.cutoff * scale, psi.redescends)
            least = (
                ROUNDING * float(abs(coef) @ self._column_sizes + self._problem.unit) * self._root
            )
            before, scale = scale, rescale(scale, least)
            if scale <= least:
                return MEstimate(coef, 10 * least, True, n_iter, True)
            move = max(move, abs(scale / before - 1)) if n_iter else math.inf
            noise = least / scale * self._problem.nobs**0.25
            is_done = move <= max(tolerance, 0.02 * noise) or last_move <= move <= max(
                noise, 10 * tolerance
            )
            if is_done or n_iter == self._max_iter:
                return MEstimate(coef, scale, False, n_iter, is_done)
            if n_iter % _PATIENCE == _PATIENCE - 1 and (exact := self._through_half(coef, least)):
                return exact._replace(n_iter=n_iter)
            if axes is None or not move < min(_SMALL_MOVE * self._problem.nobs**0.125, last_move):
                step, axes = self._reweighted(psi.at(self.scaled, scale)[0])
                origin, point, last_move = coef, 0 * step, math.inf
                mixer.forget()
            else:
                step, last_move = matmul(axes, score + slope * (scale / before - 1)), 2 * move
            unit = abs(step).max(initial=0.0)
            leap = mixer.improve(point, point + step) - point
            leap *= min(_LONGEST_LEAP * unit / (abs(leap).max(initial=0.0) or 1), 1.0)
            point = point + (leap if (leap / (unit or 1)) @ step > 0 else step)
            coef = origin + matmul(point, axes)
        raise AssertionError

    def dispersion(self, psi: Psi, scale: float) -> float:
        """Return the variance of an effect, with Huber's (1981) correction K for few rows."""
        scaled, n, p = self.scaled[self.used], self._problem.nobs, self._problem.rank

        def sums(span: slice) -> tuple[float, ...]:
            scores, slopes = psi.at(scaled[span], scale)
            scores *= scaled[span]
            return slopes.sum(), np.einsum("i,i", slopes, slopes), np.einsum("i,i", scores, scores)

        total, slopes_sq, scores_sq = np.sum(over_spans(sums, n, self._problem.rows.threads), 0)
        if n == p or not (mean := total / n) > 0:
            return math.nan
        correction = 1 + p * (slopes_sq - n * mean**2) / (n - 1) / (n * mean**2)
        return float(scores_sq / (n - p) * (correction / mean) ** 2)

    def high_breakdown_start(self, seed: int) -> tuple[Floats, float]:
        """Search a sample for the S-estimate. The two fixed starts serve factors well."""
        problem, rng = self._problem, np.random.default_rng(seed)
        size, weights = max(2000, 20 * problem.rank), problem.weights
        places, chances = np.arange(len(self.scaled))[self.used], np.ones(problem.nobs)
        if problem.nobs > 1.5 * size:
            lengths = problem.lengths if weights is None else problem.lengths * np.sqrt(weights)
            places, chances = draw(lengths, size, seed, problem.rows.threads)
        columns = np.append(problem.basis.kept, True)
        matrix = Picked.of(problem.rows, problem.shift, places).matrix(problem.rows)[:, columns]
        matrix *= 1.0 if weights is None else np.sqrt(weights[places])[:, None]
        sizes = np.array([*map(typical_size, matrix.T[:-1]), 1.0])
        self._column_sizes = np.zeros(len(columns))  # which outliers must not inflate
        self._column_sizes[problem.kept] = sizes[:-1] / self._root
        starts = np.array([least_squares(problem), solve_quantiles(problem, [0.5])[0].coef])
        n_drawn = int(min(_SEARCH_WORK / (matrix.size * len(sizes)), _MOST_STARTS)) + 1
        found = SEstimate.of(
            matrix / sizes,
            1 / chances,
            starts[:, problem.kept] * sizes[:-1],
            n_drawn,
            int(rng.integers(2**62)),
            1e-3,
        )
        coef = np.zeros(len(columns))
        coef[problem.kept] = found.coef / sizes[:-1]
        return coef, found.scale


def least_squares(problem: Problem) -> Floats:
    return matmul(problem.basis.effects, problem.basis.whitening)


def m_estimate(solver: Solver, problem: Problem, method: str, seed: int) -> MEstimate:
    """MM keeps an S-estimate's scale (Yohai 1987); the others take a median at each step."""
    psi = METHODS[method]
    if method != "mm" or problem.rank in (0, problem.nobs):
        return solver.iterate(
            psi, least_squares(problem), math.inf, solver.median_scale, _TOLERANCE
        )
    start = solver.high_breakdown_start(seed)
    first = solver.iterate(Psi(HIGH_BREAKDOWN, True), *start, solver.s_scale, _S_TOLERANCE)
    if first.is_exact:
        return first
    found = solver.iterate(psi, first.coef, first.scale, lambda scale, _: scale, _TOLERANCE)
    return found._replace(converged=found.converged and first.converged)
