"""The elastic net at given penalties, with each fold's errors and the duality gap."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastreg.data.folds import Folds
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, take
from fastreg.data.rows import Rows
from fastreg.passes.blas import matmul
from fastreg.passes.columns import ColumnStore
from fastreg.passes.folds import FoldMoments
from fastreg.progress import Progress
from fastreg.solvers.paths.from_columns import ColumnPaths
from fastreg.solvers.paths.from_summary import fold_losses
from fastreg.solvers.paths.penalty import Settings
from fastreg.solvers.paths.results import FoldLoss
from fastreg.solvers.paths.tall import SummaryProblem
from fastreg.solvers.plain.tall import Centred


class Slope(NamedTuple):
    """The weighted means of the residuals times each column, and of their squares."""

    scores: Floats
    mean_sq: float


class FromSummary:
    def __init__(
        self, rows: Rows, moments: Moments, folds: FoldMoments | None, intercept: bool
    ) -> None:
        self._rows, self._moments, self._folds, self._intercept = rows, moments, folds, intercept

    def _problem(self, settings: Settings) -> SummaryProblem:
        return SummaryProblem(self._moments, settings, self._intercept, lambda: self._rows)

    def solve(self, settings: Settings) -> tuple[Floats, Floats]:
        """Return the coefficients and the miss at each λ."""
        problem = self._problem(settings)
        coefs, misses = problem.solve(problem.grid(), lambda _: None)
        return problem.original(coefs), misses

    def validate(self, settings: Settings) -> list[FoldLoss]:
        problem, folds = self._problem(settings), self._folds
        assert folds is not None
        with Progress("Path", len(folds.folds)) as progress:
            return fold_losses(self._rows, problem, problem.grid(), folds, progress)

    def slope(self, slopes: Floats) -> Slope:
        centred, weight = Centred.of(self._moments, self._intercept), self._moments.total_weight
        scores = centred.scores[0] - matmul(centred.gram, slopes)
        total = self._moments.products[-1, -1] - weight * centred.target_leads[0] ** 2
        rss = total - matmul(slopes, centred.scores[0] + scores)
        return Slope(scores / weight, max(float(rss), 0.0) / weight)


class FromColumns:
    def __init__(
        self, rows: Rows, store: ColumnStore, folds: Folds | None, intercept: bool
    ) -> None:
        self._rows, self._store, self._folds, self._intercept = rows, store, folds, intercept

    def solve(self, settings: Settings) -> tuple[Floats, Floats]:
        trace = ColumnPaths(self._rows, settings, self._intercept).solve(None, False)[0]
        return trace.coefs, trace.misses

    def validate(self, settings: Settings) -> list[FoldLoss]:
        return ColumnPaths(self._rows, settings, self._intercept).solve(self._folds, False)[1]

    def slope(self, slopes: Floats) -> Slope:
        rows, used = self._rows, np.flatnonzero(slopes)
        assert rows.response is not None
        shares = (
            np.ones(rows.n_rows) if rows.weights is None else take(rows.weights, 0, rows.n_rows)
        )
        shares = shares / shares.sum()
        store, residuals = self._store, take(rows.response, 0, rows.n_rows).astype(float)
        residuals -= (
            store.matrix @ slopes if store.is_sparse else matmul(slopes[used], store.lines(used))
        )
        for _ in range(2 * self._intercept):  # the second removes what rounding left
            residuals -= matmul(shares, residuals)
        weighted = shares * residuals
        return Slope(store.products(weighted[None])[0], float(matmul(weighted, residuals)))


def duality_gap(slopes: Floats, at: Slope, sharp: float, smooth: float, positive: bool) -> float:
    """Bound how far the objective is above its least, by the residuals scaled to be feasible."""
    scores = at.scores - smooth * slopes
    if not sharp:
        left = np.where(positive & (slopes == 0), scores.clip(0.0), scores)
        return float(matmul(left, left) / (2 * smooth or 1.0))
    largest = float((scores if positive else abs(scores)).max())
    scale = sharp / max(largest, sharp)
    squares = at.mean_sq + smooth * matmul(slopes, slopes)
    gap = (
        squares * (1 - scale) ** 2 / 2 + sharp * abs(slopes).sum() - scale * matmul(slopes, scores)
    )
    return max(float(gap), 0.0)
