"""The means, lengths and correlations of a design's columns, recovered from its solution."""

from __future__ import annotations

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.lazy import lazy
from fastreg.passes.blas import matmul, one_thread_for
from fastreg.solvers.solution import Solution


class Spread:
    """Weighted, and about the means if there is an intercept. Aliased columns are left out."""

    def __init__(self, solution: Solution) -> None:
        from scipy.linalg.lapack import dtrtri

        kept = np.flatnonzero(solution.kept)
        first = int(solution.kept[0])
        self.positions: Integers = kept[first:]
        whitening = solution.shifted(solution.whitening)[:, kept]
        root = whitening
        if len(kept):
            with one_thread_for(whitening):
                root = np.tril(dtrtri(whitening, lower=1)[0])
        # Both are triangular, so dropping the constant's line and column centres the others.
        self.whitening: Floats = whitening[first:, first:]
        self.root: Floats = root[first:, first:]  # times its transpose, the cross-products
        self.lengths: Floats = np.sqrt(np.einsum("ij,ij->i", self.root, self.root))
        self.means: Floats = root[1:, 0] / root[0, 0] if first else np.zeros(len(kept))  # shifted

    def part(self, columns: Integers) -> Spread:
        """Return the spread of the columns at these places in `positions`, without the others."""
        from scipy.linalg.lapack import dtrtri

        part = object.__new__(Spread)
        part.positions, part.lengths, part.means = (
            self.positions[columns],
            self.lengths[columns],
            self.means[columns],
        )
        with one_thread_for(self.root):
            part.root = np.transpose(np.linalg.qr(self.root[columns].T, mode="r"))
            part.whitening = np.tril(dtrtri(part.root, lower=1)[0])
        return part

    @lazy
    def unit_root(self) -> Floats:
        """Times its transpose, the correlation matrix."""
        return self.root / self.lengths[:, None]

    def correlations(self, columns: Integers) -> Floats:
        """Return the correlation matrix of the columns at these places in `positions`."""
        root = self.unit_root[columns]
        result = np.clip(matmul(root, root.T), -1.0, 1.0)
        np.fill_diagonal(result, 1.0)
        return result

    def kappa(self, columns: Integers) -> float:
        """Return the largest eigenvalue of that matrix over its smallest."""
        with one_thread_for(self.root):
            values = np.linalg.svd(self.unit_root[columns], compute_uv=False)
        return float(values[0] / values[-1]) ** 2
