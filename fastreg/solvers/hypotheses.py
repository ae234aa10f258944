"""The hypothesis that a term adds nothing, as directions among a solution's effects."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastreg.data.parts import Floats, Mask
from fastreg.passes.blas import one_blas_thread
from fastreg.solvers.solution import Solution

_IN_ALIAS = 1e-6  # the share of an aliased column that must lie along a direction to count


class Hypotheses:
    """Columns are by position in [1, predictors]. `get_gram` gives their shifted cross-products."""

    def __init__(self, solution: Solution, get_gram: Callable[[], Floats]) -> None:
        self._kept, self._loadings = solution.kept, solution.shifted(solution.whitening)[:, :-1]
        self._aliased = np.flatnonzero(~solution.kept[1:]) + 1
        self._aliases = np.zeros((len(solution.effects), 0))  # as unit vectors among the effects
        if len(self._aliased):
            with one_blas_thread():
                coordinates = self._loadings @ get_gram()[:-1, self._aliased]
            lengths = np.sqrt((coordinates**2).sum(axis=0))
            self._aliases = coordinates / np.where(lengths > 0, lengths, 1.0)

    def _beyond_others(self, columns: Mask) -> Floats:
        """Return orthonormal axes for what these columns add to all the rest, aliased or not."""
        loadings = self._loadings[:, columns & self._kept]
        axes = np.linalg.qr(loadings / np.sqrt((loadings**2).sum(axis=0)))[0]
        overlaps = axes.T @ self._aliases[:, ~columns[self._aliased]]
        if not overlaps.size:
            return axes
        rotation, shares, _ = np.linalg.svd(overlaps)
        return axes @ rotation[:, np.count_nonzero(shares > _IN_ALIAS) :]

    def type_two(self, term: Mask, containing: Mask) -> tuple[Floats, int]:
        """Return axes for a term and those that contain it, and how many come first for those."""
        with one_blas_thread():
            axes = self._beyond_others(term | containing)
            if not containing.any():
                return axes, 0
            given = self._beyond_others(containing)
            rotation = np.linalg.qr(axes.T @ given, mode="complete")[0]
            return axes @ rotation, given.shape[1]
