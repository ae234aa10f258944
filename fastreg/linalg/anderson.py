"""Extrapolating a fixed-point iteration to its limit (Anderson 1965)."""

from __future__ import annotations

import numpy as np

from fastreg.data.parts import Floats

_MOST_MIXED = 5


class Mixer:
    """Finds the mixture of the last few steps that is shortest, and mixes their ends likewise."""

    def __init__(self) -> None:
        self._ends: list[Floats] = []
        self._steps: list[Floats] = []

    def forget(self) -> None:
        self._ends, self._steps = [], []

    def improve(self, start: Floats, end: Floats) -> Floats:
        self._ends = [*self._ends[1 - _MOST_MIXED :], end]
        self._steps = [*self._steps[1 - _MOST_MIXED :], end - start]
        if len(self._ends) < 2:
            return end
        changes = self._steps[-1] - self._steps[:-1]
        products = changes @ changes.T
        products += np.diag(1e-10 * products.diagonal() + 1e-300)
        return end - np.linalg.solve(products, changes @ self._steps[-1]) @ (end - self._ends[:-1])
