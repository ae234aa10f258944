"""Some columns of a store under working weights, whose means are not the columns' centres."""

from __future__ import annotations

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.kernels.descent import Compressed
from fastreg.passes.blas import matmul
from fastreg.passes.columns import ChosenColumns, ColumnStore


class Reweighted(ChosenColumns):
    def __init__(self, store: ColumnStore, columns: Integers, centres: Floats, scales: Floats):
        super().__init__(store, columns, centres, scales)
        self.width = len(columns)
        self._rooted: Floats | None = None  # kept, since fresh memory costs as much as filling it

    @property
    def n_values(self) -> int:
        return int(self._lines.size)

    def products(self, lines: Floats) -> Floats:
        """Return each line times the constant and then each column."""
        result = np.empty((len(lines), len(self._scales) + 1))
        result[:, 0] = lines.sum(axis=1)
        result[:, 1:] = (lines @ self._lines.T - result[:, :1] * self._centres) * self._scales
        return result

    def information(self, weights: Floats) -> Floats:
        """Return the weighted cross-products of the constant and the columns."""
        if isinstance(self._lines, np.ndarray):
            if self._rooted is None:
                self._rooted = np.empty((self.width + 1, len(weights)))
            rooted = self._rooted
            np.multiply(self._lines, np.sqrt(weights, out=rooted[0]), out=rooted[1:])
            rooted[1:] *= self._scales[:, None]
            return matmul(rooted, rooted.T)
        products = (self._lines.multiply(weights) @ self._lines.T).toarray()
        cross = np.outer(self._centres, self._lines @ weights - self._centres * weights.sum() / 2)
        products -= cross + cross.T
        result = np.empty((len(products) + 1, len(products) + 1))
        result[0] = result[:, 0] = self.products(weights[None])[0]
        np.multiply(products, np.outer(self._scales, self._scales), out=result[1:, 1:])
        return result

    def for_descent(self, weights: Floats, centre: bool) -> tuple[Compressed, Floats]:
        """Prepare for coordinate descent under weights that sum to 1, and return their means."""
        compressed, means = self.compressed(weights), self.products(weights[None])[0, 1:] * centre
        centres = compressed.centres + means
        running = np.append(compressed.values**2, 0.0)
        sum_sq = np.add.reduceat(running, compressed.starts[:-1]) * (np.diff(compressed.starts) > 0)
        sum_sq = np.maximum(sum_sq - centres**2, 1e-12 * sum_sq)
        return compressed._replace(centres=centres, sum_sq=sum_sq), means
