"""The S-estimate of a sample of rows, which nearly half of them cannot lead astray."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats
from fastreg.kernels.robust.s_estimate import Search, improve_starts, make_efficient

_WORK_PER_CALL = 2e8  # Ctrl-C waits for a call
_ONE_FINALIST_IN = 50
ROUNDING = 1e-13  # of the response's spread: a smaller scale is an exact fit


def typical_size(values: Floats) -> float:
    """Return a middling size among those that are not zero, or 1."""
    sizes = abs(values[:: 1 + len(values) // 2000])
    sizes = np.sort(sizes[sizes > 0])
    return float(sizes[len(sizes) // 2]) if len(sizes) else 1.0


class SEstimate(NamedTuple):
    coef: Floats
    scale: float
    search: Search

    @classmethod
    def of(
        cls,
        matrix: Floats,
        counts: Floats,
        starts: Floats,
        n_drawn: int,
        seed: int,
        tolerance: float,
    ) -> SEstimate:
        """Search from some given `starts`, and from fits through `n_drawn` random sets of rows.

        `matrix` has the weighted columns, of like sizes, and then the response. Each row stands for
        `counts` rows. The most promising starts are followed until a step is below `tolerance`.
        """
        n_rows, size, unit = len(matrix), matrix.shape[1] - 1, typical_size(matrix[:, -1])
        search = Search(
            np.ascontiguousarray(matrix.T),
            counts,
            float(counts.sum() - size) / 2,
            ROUNDING * unit,
            np.arange(n_rows),
            np.empty((3, n_rows)),
            np.empty((size + 1, size)),
        )
        coefs = np.vstack([starts, np.empty((n_drawn, size))])
        scales, step = (
            np.full(len(coefs), unit),
            int(_WORK_PER_CALL / (matrix.size * (size + 9))) + 1,
        )
        for k in range(0, len(coefs), step):
            own = coefs[k : k + step], scales[k : k + step]
            seed = improve_starts(search, len(starts) - k, seed, 1 + (n_drawn > 100), 0.0, *own)
        best = np.argsort(scales, kind="stable")[: 1 + n_drawn // _ONE_FINALIST_IN]
        coefs, scales = coefs[best], scales[best]
        for k in range(len(best)):
            improve_starts(search, 1, 0, 100, tolerance, coefs[k : k + 1], scales[k : k + 1])
        return cls(coefs[scales.argmin()], float(scales.min()), search)

    def efficient(self, tolerance: float) -> tuple[Floats, Floats]:
        """Return the MM-estimate of the same rows, and its residuals."""
        make_efficient(self.search, self.scale, tolerance, coef := self.coef.copy())
        return coef, self.search.vectors[0].copy()
