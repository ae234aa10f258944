"""The uncertainty of a solution's effects, from which that of everything else follows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastreg.core.within import Absorbed
from fastreg.data.design import Columns
from fastreg.data.keys import Clusters
from fastreg.data.parts import Array, Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.formula.subset import moved_parts
from fastreg.kernels.rows.chunk import padded
from fastreg.linalg.least_squares import no_change
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.rowwise import evaluate

NEGLIGIBLE = 1e-12  # a squared share of a direction that is only rounding


@dataclass(frozen=True)
class Covariance:
    """The effects have covariance `scale` times `meat`, or times the identity if that is None."""

    scale: float
    df: float  # of t and F statistics
    meat: Floats | None = None
    undefined: Floats | None = None  # unit directions along which `meat` says nothing
    description: str = ""
    least: float = 0.0  # a variance below this, for each unit of length, is only rounding
    cluster: Clusters | None = None  # for check()
    again: Callable[[Any], Covariance] | None = None  # the same sandwich of other `RowScores`

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds nothing for each row."""
        cluster = self.cluster if isinstance(self.cluster, str) else None
        return {**self.__dict__, "cluster": cluster, "again": None}

    def _involves_undefined(self, combinations: Floats) -> Mask:
        if self.undefined is None:
            return np.zeros(combinations.shape[1], bool)
        along = (matmul(self.undefined, combinations) ** 2).sum(axis=0)
        return along > NEGLIGIBLE * (combinations**2).sum(axis=0)

    def _weighted(self, combinations: Floats) -> Floats:
        return combinations if self.meat is None else matmul(self.meat, combinations)

    def _without_variance(self, combinations: Floats, variances: Floats) -> Mask:
        """Mark the variances that are undefined, zero by construction, or lost to cancellation."""
        if self.meat is None:
            return np.zeros(len(variances), bool)
        sizes = abs(combinations)
        rounding = NEGLIGIBLE * np.einsum("ij,ij->j", sizes, matmul(abs(self.meat), sizes))
        is_lost = variances < self.scale * (rounding + self.least * (sizes**2).sum(axis=0))
        return is_lost | self._involves_undefined(combinations)

    def variances(self, combinations: Floats) -> Floats:
        """Return the variance of each column's combination of the effects."""
        result = self.scale * np.einsum("ij,ij->j", combinations, self._weighted(combinations))
        return np.where(self._without_variance(combinations, result), np.nan, result)

    def matrix(self, combinations: Floats) -> Floats:
        result = self.scale * matmul(combinations.T, self._weighted(combinations))
        undefined = self._without_variance(combinations, result.diagonal())
        result[undefined] = result[:, undefined] = np.nan
        return (result + result.T) / 2

    def axes_below(self, variance: float) -> Floats:
        """Return the unit directions, as columns, in which the effects vary less than this."""
        with one_blas_thread():
            variances, axes = np.linalg.eigh(self.meat)  # type: ignore[arg-type]
        return axes[:, variances < variance]

    def without(self, axes: Floats) -> Covariance:
        """Return the covariance with no variance along these orthonormal columns."""
        rest = np.eye(len(axes)) - matmul(axes, axes.T)
        return replace(self, meat=matmul(matmul(rest, self._weighted(rest)), rest))

    def wald(self, effects: Floats, axes: Floats, n_given: int = 0) -> float:
        """Return Wald's F for the effects being zero along some orthonormal columns, `axes`.

        That is zᵀV⁻¹z over its length, for z = axesᵀ effects. The statistic of the first
        `n_given` axes alone is taken from it, which leaves the test of the rest.
        """
        count = axes.shape[1] - n_given
        if not count or not np.isfinite(self.scale):
            return np.nan
        chosen = matmul(effects, axes)
        if self.meat is not None:
            if self._involves_undefined(axes).any():
                return np.nan
            with one_blas_thread():
                variances = np.linalg.eigvalsh(block := axes.T @ self.meat @ axes)
                if variances[0] <= max(NEGLIGIBLE * variances[-1], self.least):
                    return np.nan  # as with fewer clusters than effects
                chosen = np.linalg.solve(np.linalg.cholesky(block), chosen)
        with np.errstate(divide="ignore", invalid="ignore"):
            return float((chosen[n_given:] ** 2).sum() / count / self.scale)

    def row_variances(self, solution: Solution, rows: Rows) -> Floats:
        """Return the variance of each row's prediction."""
        if len(touched := _touched(rows)) < len(solution.effects) / 2:
            return self._of_few_columns(solution, rows, touched)
        plain = squared_lengths(solution, rows)
        if self.meat is None:
            return self.scale * plain
        if not np.isfinite(self.scale):
            return np.full(rows.n_rows, np.nan)
        with one_blas_thread():
            variances, axes = np.linalg.eigh(self.meat)
        result = squared_lengths(solution, rows, (axes * np.sqrt(np.maximum(variances, 0.0))).T)
        result[result < max(self.least, 1e-14 * variances.max(initial=0.0)) * plain] = np.nan
        if self.undefined is not None:
            result[squared_lengths(solution, rows, self.undefined) > NEGLIGIBLE * plain] = np.nan
        return self.scale * result

    def _of_few_columns(self, solution: Solution, rows: Rows, touched: Integers) -> Floats:
        """Work on axes that span only these columns, since most dummies are zero in all rows."""
        (changed, directions), whitening = solution.change, solution.whitening
        root = whitening[:, touched] * ~np.isin(touched, changed)
        with one_blas_thread():
            axes, triangle = np.linalg.qr(root + whitening[:, changed] @ directions[:, touched])
            meat = None if self.meat is None else axes.T @ (self.meat @ axes)
            own = replace(
                self, meat=meat, undefined=None if self.undefined is None else self.undefined @ axes
            )
        moved, size = np.full(len(solution.shift) + 1, -1), len(touched)
        moved[touched] = np.arange(size)
        columns = Columns(rows.n_rows, moved_parts(rows.parts, moved), keep=rows.keep)
        narrow = replace(
            solution,
            shift=np.append(solution.shift[touched], 0.0),
            change=no_change(size + 1),
            whitening=np.pad(triangle, ((0, 0), (0, 1))),
            effects=np.zeros(size),
        )
        return own.row_variances(narrow, Rows(columns, size, None, rows.threads))


def _touched(rows: Rows) -> Integers:
    """Return the positions in [1, predictors] that may be other than zero in these rows."""
    size = len(rows.slots) - (rows.response is not None)
    if not len(rows.sparse_positions) or rows.n_rows > size:
        return np.arange(size)
    slots = rows.piece(0, rows.n_rows).chunk.entry_slots
    sparse = rows.sparse_positions[slots[slots >= 0] - padded(rows.n_dense)]
    return np.union1d(sparse, rows.dense_positions[rows.dense_positions < size])


def squared_lengths(solution: Solution, rows: Rows, axes: Floats | None = None) -> Floats:
    """Return each whitened row's squared length, which is its leverage for a unit weight.

    With `axes`, the rows are first multiplied by them.
    """
    root = solution.whitening if axes is None else matmul(axes, solution.whitening)
    no_directions = np.zeros((0, len(solution.shift)))
    return evaluate(rows, solution.shift, no_directions, solution.quadratic(rows, root))[0]


def leverages(solution: Solution, absorbed: Absorbed | None, rows: Rows) -> Floats:
    """Return each row's leverage for a unit weight, with that of the first absorbed factor."""
    result = squared_lengths(solution, rows)
    return result if absorbed is None else np.add(result, absorbed.leverage(rows), out=result)


def f_tail(statistic: Any, df: Any, df_resid: Any) -> Any:
    """Return the upper tail of F. With infinite `df_resid`, F is χ² over its `df`."""
    from scipy.special import chdtrc, fdtrc

    return chdtrc(df, df * statistic) if df_resid == np.inf else fdtrc(df, df_resid, statistic)


def judge_falls(covariance: Covariance, fall: Floats, df: Array) -> tuple[Floats, Floats]:
    """Test falls in deviance against a fit's dispersion: by F, or χ² if that is known."""
    scale, df_resid = covariance.scale, covariance.df
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.maximum(fall / np.where(df, df, np.nan), 0.0) / scale
    return ratio * abs(df) if df_resid == np.inf else ratio, f_tail(ratio, abs(df), df_resid)
