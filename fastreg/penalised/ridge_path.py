"""A ridge's path by `newton_cg`: which fits share the passes, and where each λ starts."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastreg.data.folds import Split
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.kernels.paths.row_products import MOST_VECTORS
from fastreg.lazy import lazy
from fastreg.passes.blas import matmul
from fastreg.penalised.column_store import stays_sparse
from fastreg.penalised.losses import SQUARED, PathLoss
from fastreg.penalised.newton_cg import RidgeData, Ridges
from fastreg.penalised.path_model import Advance
from fastreg.penalised.penalty import LARGEST_DECOMPOSED, Settings, Trace
from fastreg.penalised.tuning import FoldLoss, Judge, split_losses

_MOST_VALUES = 2**21  # of all the fits' coefficients; about twenty such arrays are alive
_KNOWN = 6  # solutions, through which a polynomial in log λ gives the next start
_LONGEST_STRIDE = 0.4  # in log λ, beyond which that is no better than the last solution
_SHORTEST_STRETCH = 12  # λ
_SMALLEST = 500  # rows, and dense columns; below that, a square matrix of them is cheap


def suits_products(rows: Rows, settings: Settings, fewest_columns: int) -> bool:
    """Say whether this is a ridge that is quicker without a square matrix.

    It must be sparse, with over `fewest_columns`, or else large and at only a few λ.
    """
    lambdas, width = settings.lambdas, len(settings.factors)
    if (
        not settings.is_ridge
        or rows.device is not None
        or (lambdas is not None and not lambdas.all())
    ):
        return False
    if rows.stream is not None or stays_sparse(rows, width):
        return width > fewest_columns and rows.n_rows >= _SMALLEST
    is_kernel_cheap = rows.n_rows < min(width, LARGEST_DECOMPOSED)
    return settings.has_few_lambdas and min(rows.n_rows, width) >= _SMALLEST and not is_kernel_cheap


def _onward(known: Sequence[tuple[Floats, Floats]], logs: Floats) -> Floats:
    """Extrapolate the latest solutions that are evenly enough spaced, by Lagrange's formula."""
    nodes = np.array([logs, *(each for each, _ in reversed(known))])
    strides = np.diff(nodes, axis=0)
    is_even = (strides > strides[0] / 1.5) & (strides[0] > 0) & (strides < _LONGEST_STRIDE)
    counts = np.cumprod(is_even, axis=0).sum(axis=0).clip(1)
    nodes, guess = nodes[1:], np.zeros_like(known[-1][1])
    for i in range(counts.max()):
        others = (np.arange(len(nodes))[:, None] < counts) & (np.arange(len(nodes)) != i)[:, None]
        ratios = (logs - nodes) / np.where(nodes[i] != nodes, nodes[i] - nodes, 1.0)
        guess += known[-1 - i][1] * (np.prod(ratios, axis=0, where=others) * (i < counts))
    return guess


class RidgePath:
    """The path of all rows is solved beside the first folds', or alone in several stretches."""

    def __init__(self, rows: Rows, loss: PathLoss, settings: Settings, intercept: bool) -> None:
        self.data, self._settings = RidgeData(rows, loss, intercept), settings
        self.alone = Ridges(self.data, settings, (None,))
        self.scaling, self._count = self.alone.scalings[0], loss.n_predictors
        self._room = max(min(MOST_VECTORS, _MOST_VALUES // rows.n_slots) // self._count, 1)
        self.folds_at_once = max(self._room - 1, 1)
        self._trace: Trace | None = None

    @lazy
    def lambdas(self) -> Floats:
        settings, scaling = self._settings, self.scaling
        if settings.lambdas is not None:
            return settings.lambdas.copy()
        scores = self.alone.null_scores()
        if self.data.loss is SQUARED:
            scores = settings.grid_scores(scaling, scores)
        penalty = settings.penalty(scaling, count=self._count)
        return settings.grid(penalty, scores, self.data.nobs < len(settings.factors))

    def trace(self, advance: Advance = lambda _: None) -> Trace:
        if self._trace is None:
            n_stretches = min(self._room, len(self.lambdas) // _SHORTEST_STRETCH)
            self._follow(
                [], None, max(n_stretches * (self.data.rows.stream is not None), 1), advance
            )
        assert self._trace is not None
        return self._trace

    def held_out(self, splits: Sequence[Split], judge: Judge, advance: Advance) -> list[FoldLoss]:
        if self._room == 1:
            self.trace(advance)
        return self._follow(splits, judge, int(self._trace is None), advance)

    def _follow(
        self, splits: Sequence[Split], judge: Judge | None, n_stretches: int, advance: Advance
    ) -> list[FoldLoss]:
        """Follow the folds' paths, and that of all rows in so many stretches."""
        data, lambdas, size = self.data, self.lambdas, len(self.data.rows.slots) - 1
        trains = (*[None] * n_stretches, *(split.train for split in splits))
        tests = (*[None] * n_stretches, *(split.test for split in splits))
        ridges = (
            self.alone if len(trains) == n_stretches == 1 else Ridges(data, self._settings, trains)
        )
        length, firsts = -(-len(lambdas) // max(n_stretches, 1)), np.zeros(len(trains), int)
        firsts[:n_stretches] = np.linspace(0, len(lambdas) - length, n_stretches).round()
        coefs = np.empty((len(lambdas) * bool(n_stretches), size, self._count))
        deviances, violations = np.empty((2, len(lambdas), len(trains)))
        slots, shift = data.rows.slots, data.stripes.shift[data.rows.slots]
        known: deque[tuple[Floats, Floats]] = deque(maxlen=_KNOWN)
        losses: list[Any] = []
        for step in range(length):
            places = firsts + step
            logs = np.log(lambdas[places].clip(1e-300))
            with np.errstate(all="ignore"):
                start = _onward(known, logs) if known else ridges.start
                coef, deviance, violation = ridges.solve(lambdas[places], start)
            known.append((logs, coef))
            columns = np.arange(len(trains)) * (np.arange(len(trains)) >= n_stretches)
            deviances[places, columns], violations[places, columns] = deviance, violation
            for k in range(n_stretches):
                own = coefs[places[k]] = coef[slots[:-1], :, k]
                coefs[places[k], 0] += shift[-1] - matmul(shift[:-1], own)
            if judge is not None:
                losses.append([*map(judge.losses, data.tallies(judge, tests, coef)[n_stretches:])])
            advance((bool(n_stretches) + len(splits)) / length)
        if n_stretches:
            whole = coefs[..., 0] if self._count == 1 else coefs
            self._trace = Trace(
                lambdas,
                whole,
                deviances[:, 0].copy(),
                violations[:, 0].copy(),
                self.scaling.spreads,
            )
        return [
            loss
            for k, by_lambda in enumerate(zip(*losses, strict=True), n_stretches)
            for loss in split_losses(
                np.vstack([own for own, _ in by_lambda]), by_lambda[0][1], violations[:, k]
            )
        ]
