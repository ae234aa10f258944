"""A fit's parameters as one vector, with what can be estimated and tested from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from fastreg.arguments import check_level
from fastreg.core.records import table
from fastreg.core.within import Absorbed
from fastreg.data.design import Design
from fastreg.data.parts import Floats, Integers, Mask
from fastreg.inference.covariance import Covariance
from fastreg.lazy import lazy
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import matmul, one_blas_thread

if TYPE_CHECKING:
    import pandas as pd

_IN_ALIAS = 1e-6  # the share of an aliased column that must lie along a direction to count
NOT_ESTIMABLE = "columns that are aliased with each other or with the absorbed effects"


class TTests:
    """Subclasses provide `coef`, `stderr`, and `_t_df`, which broadcasts against them.

    Attributes:
        coef: The estimates, aligned with `names`; NaN for an aliased column.
        stderr: The standard errors, aligned with `coef`.
    """

    @lazy
    def statistic(self: Any) -> Floats:
        """Each coefficient over its standard error."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coef / self.stderr

    @lazy
    def pvalue(self: Any) -> Floats:
        """The two-sided p-value of each coefficient."""
        from scipy.special import stdtr

        return 2 * stdtr(self._t_df, -abs(self.statistic))

    def _critical_value(self: Any, level: float) -> Any:
        from scipy.special import stdtrit

        check_level(level)
        dfs, places = np.unique(self._t_df, return_inverse=True)  # few differ, and each is slow
        return -stdtrit(dfs, (1 - level) / 2)[places.reshape(np.shape(self._t_df))]

    def conf_int(self: Any, level: float = 0.95) -> Floats:
        """Return the lower and upper limit for each coefficient, along a last axis."""
        margin = self._critical_value(level) * self.stderr
        return np.stack([self.coef - margin, self.coef + margin], axis=-1)

    def _tidy_columns(self: Any, level: float, exponentiate: bool = False) -> dict[str, Floats]:
        shown = np.array([self.coef, *np.moveaxis(self.conf_int(level), -1, 0)])
        with np.errstate(over="ignore"):
            estimate, lower, upper = np.exp(shown) if exponentiate else shown
        tests = {"stderr": self.stderr, "statistic": self.statistic, "pvalue": self.pvalue}
        return {"estimate": estimate, **tests, "lower": lower, "upper": upper}


class Estimates(TTests):
    """Any vector of estimates."""

    def __init__(self, coef: Floats, stderr: Floats, df: float) -> None:
        self.coef, self.stderr, self._t_df = coef, stderr, df

    def tidy(self, index: Any, level: float, exponentiate: bool) -> pd.DataFrame:
        return table(self._tidy_columns(level, exponentiate)).set_axis(index)


class Means(Protocol):
    """The K means that m linear predictors give. Rows are along the last axis."""

    def at(self, eta: Floats) -> tuple[Floats, Floats]:
        """Return the means, and their (K, m, n) Jacobian J."""

    def bend(self, eta: Floats, means: Floats, jacobian: Floats, step: Floats) -> Floats:
        """Return the (K, m, n) derivative of J along an (m, n) step."""


@dataclass(frozen=True, eq=False)
class Aliases:
    """Combinations of the parameters that change no row."""

    vectors: Floats  # a column for each, whose aliased parameter is one over its column's length
    lengths: Floats  # of each parameter's column

    @classmethod
    def of(cls, solution: Solution, gram: Floats, absorbed: Absorbed | None) -> Aliases:
        """The result is by position. `gram` has the cross-products of the shifted columns."""
        aliased, shift = np.flatnonzero(~solution.kept[1:]) + 1, solution.shift[:-1]
        loadings, lengths = solution.shifted(solution.whitening)[:, :-1], gram.diagonal()[:-1]
        vectors = -matmul(loadings.T, matmul(loadings, gram[:-1, aliased]))
        vectors[aliased, np.arange(len(aliased))] = 1.0
        vectors[0] -= matmul(shift, vectors)
        if absorbed is not None:
            lengths, shift = np.maximum(lengths, absorbed.sum_sq[:-1]), absorbed.shift[:-1]
        lengths = np.sqrt(lengths) + 1e-6 * abs(shift) * np.sqrt(gram[0, 0])
        lengths[lengths == 0] = 1.0
        return cls(vectors / lengths[aliased], lengths)


@dataclass(frozen=True, eq=False)
class Parameters:
    """Predictor a is Σⱼ signs[j] coef[places[a, j]] xⱼ over positions j, plus ± the offset."""

    design: Design
    names: Sequence[str]
    coef: Floats  # NaN if aliased
    loadings: Floats  # each parameter, as a column that combines the `effects`
    effects: Floats
    covariance: Covariance
    places: Integers  # -1 where a position has no parameter
    find_aliases: Callable[[], Aliases]  # by position
    means: Means | None = None  # if they are not the predictors themselves
    classes: Sequence[Any] = ()  # which label several means
    predictors: Sequence[Any] = ()  # the labels of several
    sign: float = 1.0  # of the slopes and the offset

    @lazy
    def signs(self) -> Floats:
        return np.append(1.0, np.full(self.places.shape[1], self.sign))

    @lazy
    def directions(self) -> Floats:
        """What makes each predictor from [1, predictors, offset]."""
        coef = np.append(np.nan_to_num(self.coef), 0.0)[self.places]
        return np.pad(coef, ((0, 0), (0, 1)), constant_values=1.0) * self.signs

    @lazy
    def blocks(self) -> Integers:
        """The places of the slopes: a row for each predictor, or one if they share them."""
        slopes = self.places[:, 1:]
        return slopes[:1] if (slopes == slopes[0]).all() else slopes

    def flat(self, gradients: Floats) -> Floats:
        """Turn (q, m, positions) derivatives in the directions into those in the parameters."""
        result, size = np.zeros((len(gradients), len(self.coef) + 1)), self.places.shape[1]
        for a, places in enumerate(self.places):
            result[:, places] += gradients[:, a, :size] * self.signs[:size]
        return result[:, :-1]

    def of_slopes(self, combinations: Floats) -> Floats:
        """Repeat rows that combine the design's columns after the constant, for each block."""
        result = np.zeros((len(self.blocks), len(combinations), len(self.coef)))
        for own, places in zip(result, self.blocks, strict=True):
            own[:, places] = combinations
        return result.reshape(-1, len(self.coef))

    @lazy
    def _aliases(self) -> Aliases | None:
        if not np.isnan(self.coef).any():
            return None
        own, count = self.find_aliases(), len(self.coef) + 1
        vectors, lengths = np.zeros((count, len(self.blocks), own.vectors.shape[1])), np.ones(count)
        for a, places in enumerate(self.places):
            vectors[places, a % len(self.blocks)] = own.vectors * self.signs[:-1, None]
            lengths[places] = own.lengths
        return Aliases(vectors.reshape(count, -1)[:-1], lengths[:-1])

    def combined(self, rows: Floats) -> Floats:
        """Return each combination of the parameters as a column that combines the effects."""
        used = rows.any(axis=0) & ~np.isnan(self.coef)
        return matmul(self.loadings[:, used], rows[:, used].T)

    def values(self, rows: Floats) -> Floats:
        return matmul(rows, np.nan_to_num(self.coef))

    def is_estimable(self, rows: Floats) -> Mask:
        """Mark the combinations that do not depend on which of the aliased columns were dropped."""
        if self._aliases is None:
            return np.ones(len(rows), bool)
        sizes = np.sqrt((self.combined(rows) ** 2).sum(axis=0))
        return abs(matmul(rows, self._aliases.vectors)).max(axis=1) <= _IN_ALIAS * sizes

    def _testable(self, rows: Floats) -> Floats:
        """Return orthonormal axes for what can be estimated of some independent combinations."""
        if self._aliases is not None:
            rows = rows / np.sqrt(((rows / self._aliases.lengths) ** 2).sum(axis=1))[:, None]
            rotation, shares, _ = np.linalg.svd(rows @ self._aliases.vectors)
            if n_lost := np.count_nonzero(shares > _IN_ALIAS):
                rows = rotation[:, n_lost:].T @ rows
        columns = self.combined(rows)
        return np.linalg.qr(columns / np.sqrt((columns**2).sum(axis=0)))[0]

    def axes(self, tested: Floats, given: Floats | None = None) -> tuple[Floats, int]:
        """Return axes among the effects for both sets of rows, and how many lead for `given`."""
        with one_blas_thread():
            if given is None or not len(given):
                return self._testable(tested), 0
            axes, leading = self._testable(np.vstack([given, tested])), self._testable(given)
            return axes @ np.linalg.qr(axes.T @ leading, mode="complete")[0], leading.shape[1]
