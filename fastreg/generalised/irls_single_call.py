"""The shortest way through a GLM, for small inputs that need no special care."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastreg.core.family import LinkedFamily
from fastreg.data.moments import Moments, symmetric
from fastreg.data.parts import Array, Floats, take
from fastreg.data.rows import NO_FLAGS, NO_FLOATS, Rows
from fastreg.generalised.irls_passes import Point
from fastreg.generalised.problem import Ending, Estimate, solution_at
from fastreg.kernels.glm.families import DISTRIBUTIONS
from fastreg.kernels.glm.glm_single_call import (
    GROWTH,
    N_ITER,
    POINT,
    SCALARS,
    SHIFT,
    SQUARES,
    STEP,
    solve_small_glm,
)
from fastreg.kernels.glm.scoring import DEVIANCE
from fastreg.kernels.ols.ols_single_call import TABLE_ENTRIES
from fastreg.kernels.ols.orthogonalise import Cholesky
from fastreg.kernels.rows.chunk import BLOCK_LENGTH, SPARE, padded
from fastreg.linalg.least_squares import no_change
from fastreg.passes.products import moments_about

_MOST_ROWS, _MOST_PRODUCTS = 20_000, 4e6


class SmallFit(NamedTuple):
    """The kernel's results, the data's hash, and copies of y, the weights and the offset."""

    results: Floats
    checksum: int
    vectors: list[Floats]

    def estimate(self, n_predictors: int) -> Estimate:
        results, size, width = self.results.copy(), n_predictors + 2, self.results.shape[1]
        gram, lower, basis = results[SQUARES:].reshape(3, width, width)[:, :size, :size]
        vectors, totals = results[:, :size], results[SCALARS].tolist()
        point = Point(vectors[SHIFT], no_change(size), vectors[POINT])
        answer = point._replace(coef=point.coef + vectors[STEP])
        moments = Moments(symmetric(gram), point.shift, len(self.vectors[0]), 0.0)
        fall = float(lower[-1, :-1] @ lower[-1, :-1])
        deviance, pearson = (max(total - fall, 0.0) for total in (totals[DEVIANCE], gram[-1, -1]))
        factor = Cholesky(lower, basis, vectors[GROWTH])
        solution = solution_at(answer, factor, moments, float(pearson))
        n_iter, settled = round(totals[N_ITER]), np.zeros(size, bool)
        return Estimate(
            solution, deviance, n_iter, Ending.CONVERGED, settled, point, moments.products
        )


@lru_cache(maxsize=64)
def _rules(family: LinkedFamily) -> Floats:
    """Describe a family to the kernel, which starts from the logarithms of positive means."""
    codes = map(DISTRIBUTIONS.index, (family.distribution, family.binary))
    lowest = math.ulp(0.0) if family.is_signed else family.support.lowest
    return np.array([*codes, family.link_code, family.parameter, lowest, family.support.highest])


def _is_small(n_rows: int, size: int) -> bool:
    return 2 < size <= n_rows <= _MOST_ROWS and n_rows * size * size <= _MOST_PRODUCTS


def try_small_rows(rows: Rows, family: LinkedFamily, intercept: bool) -> Estimate | None:
    """Do as `try_small` does, on a copy of any dense columns."""
    if not (rows.is_dense_in_memory and _is_small(rows.n_rows, len(rows.slots))):
        return None
    n_rows, size = rows.n_rows, len(rows.slots)
    X = np.empty((n_rows, size - 2), order="F")
    for part in rows.predictors:
        first = part.positions[0] - 1
        X[:, first : first + len(part.positions)] = take(part.values, 0, n_rows).reshape(n_rows, -1)
    kept = slice(None) if rows.keep is None else rows.keep
    y, weights, offset = (
        None if values is None else take(values, 0, n_rows)[kept]
        for values in (rows.response, rows.weights, rows.offset)
    )
    if (small := try_small(X[kept], y, weights, offset, family, intercept)) is None:
        return None
    if rows.keep is None:
        rows.verify(small.checksum)
    else:  # the hash knows each row's place, so the copy's will not do
        moments_about(rows, np.zeros(size))
    return small.estimate(size - 2)


def try_small(
    X: Array, y: Any, weights: Any, offset: Any, family: LinkedFamily, intercept: bool
) -> SmallFit | None:
    """Fit with a link that has no units, or return None if the general way is needed."""
    if X.ndim == 1:
        X = X[:, None]
    if X.ndim != 2 or y is None or X.dtype.kind not in "biuf":
        return None
    n_rows, size = X.shape[0], X.shape[1] + 2
    if not _is_small(n_rows, size):
        return None
    vectors = [NO_FLOATS] * 3
    for place, given in enumerate((y, weights, offset)):
        if given is not None:
            if type(given) is not np.ndarray or given.shape != (n_rows,):
                return None
            if given.dtype.kind not in "biuf":
                return None
            vectors[place] = given.astype(np.float64)
    width = padded(size)
    results = np.zeros((SQUARES + 3 * width, width))
    checksum = solve_small_glm(
        X.astype(np.float64, copy=False),
        vectors[0],
        vectors[1],
        vectors[2],
        _rules(family),
        intercept,
        NO_FLAGS,
        np.zeros((TABLE_ENTRIES + size, 5), np.int64),
        np.zeros((width + SPARE + 1, BLOCK_LENGTH)),
        results,
    )
    return SmallFit(results, checksum, vectors) if checksum else None
