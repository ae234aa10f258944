"""The squared loss on the columns of wide or sparse data."""

from __future__ import annotations

from functools import partial

import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.linalg.ridge import KernelRidge, effective_df
from fastreg.passes.blas import matmul
from fastreg.penalised.column_problem import (
    ColumnData,
    ColumnProblem,
    Grid,
    Solved,
    Weighting,
)
from fastreg.penalised.column_store import mean_and_variance
from fastreg.penalised.freedom import degrees_of_freedom, ranks, twin_numbers
from fastreg.penalised.losses import SQUARED
from fastreg.penalised.path_model import Advance
from fastreg.penalised.penalty import LARGEST_DECOMPOSED, Settings, Trace, part_of
from fastreg.penalised.refinement import Root, doubts, settle
from fastreg.penalised.tuning import FoldLoss, split_losses

LARGEST_SPARSE_KERNEL = 1500  # rows, beyond which iterating is much the faster


class GaussianProblem(ColumnProblem):
    """The target is the response less any offset, standardised."""

    loss, is_quadratic = SQUARED, True
    _kept_ridge: KernelRidge | None = None  # once leaving rows out has paid for it

    def __init__(
        self, data: ColumnData, settings: Settings, weighting: Weighting | None = None
    ) -> None:
        super().__init__(data, settings, weighting or data.weighting)
        response = data.response - data.offset
        (mean,), (variance,) = mean_and_variance(response[None], self.weights)
        self.constant = float(mean) * self.intercept
        self.null_mean_sq = float(variance + (0.0 if self.intercept else mean**2))
        self.target_unit = unit = self.null_mean_sq**0.5 or 1.0
        self.scaling = self.scaling._replace(unit=unit, response=unit)
        self.target = (response - self.constant) / unit
        self.penalty = settings.penalty(self.scaling, self.grams)

    def under(self, weighting: Weighting) -> GaussianProblem:
        return GaussianProblem(self.data, self.settings, weighting)

    def residuals(self, predictors: Floats) -> Floats:
        return (self.target - predictors) * self.weights

    def deviances(self, predictors: Floats) -> Floats:
        return matmul((self.target - predictors) ** 2, self.weights) * self.scaling.unit**2

    def grid_scores(self, scores: Floats) -> Floats:
        return self.settings.grid_scores(self.scaling, scores)

    def residual_scores(self, slopes: Floats) -> tuple[Floats, float]:
        """As for `SummaryProblem`."""
        store, used = self.store, np.flatnonzero(slopes)
        fitted = (
            store.matrix @ slopes if store.is_sparse else matmul(slopes[used], store.take(used))
        )
        residuals = self.target * self.scaling.unit - fitted
        for _ in range(2 * self.intercept):  # the second removes what rounding left
            residuals -= matmul(self.weights, residuals)
        weighted = self.weights * residuals
        return store.products(weighted[None])[0], float(matmul(weighted, residuals))

    def refine(self, lambdas: Floats, solved: Solved) -> None:
        columns, coefs, _, predictors, violations = solved
        penalty, used = part_of(self.penalty, columns), self.scaling.inverse[columns] > 0

        def gram_of(places: Integers) -> Floats:
            return self.select(columns[places]).gram(self.weights)

        most_columns = min(int(np.count_nonzero(self.weights)) - self.intercept, LARGEST_DECOMPOSED)
        if not (found := doubts(gram_of, penalty, used, lambdas, coefs, most_columns)):
            return
        if len(columns) * max(len(columns), self.store.n_rows) > LARGEST_DECOMPOSED**2:
            violations[list(found)] = np.maximum(violations[list(found)], list(found.values()))
            return
        values, roots = self.standardised(columns), np.sqrt(self.weights)
        root = Root(values * roots, self.target * roots)
        for k in found:
            violations[k] = settle(root, penalty, lambdas[k], coefs[k])
            predictors[k] = matmul(coefs[k], values)

    def _kernel_ridge(self, columns: Integers, curvatures: Floats) -> KernelRidge:
        """Pose a ridge on some columns, of which those with no curvature are unpenalised."""
        store, scaling = self.store, self.scaling
        free, penalised = columns[curvatures[columns] == 0], columns[curvatures[columns] > 0]
        scales = np.zeros(store.width)
        scales[penalised] = scaling.inverse[penalised] / np.sqrt(curvatures[penalised])
        fixed = np.vstack([self.standardised(free), np.ones((int(self.intercept), store.n_rows))])
        kernel = store.kernel(scaling.centres, scales)
        return KernelRidge(kernel, fixed, self.target[None], self.weights)

    def _whole_ridge(self) -> KernelRidge:
        return self._kernel_ridge(np.flatnonzero(self.scaling.inverse), self.penalty.l2)

    def ridge_in_row_space(self, grid: Grid, wants_coefs: bool, advance: Advance) -> Solved | None:
        store, l2, inverse = self.store, self.penalty.l2, self.scaling.inverse
        largest = min(LARGEST_SPARSE_KERNEL if store.is_sparse else np.inf, LARGEST_DECOMPOSED)
        if self._kept_ridge is None and store.n_rows > largest:
            return None
        if not (found := (self._kept_ridge or self._whole_ridge()).path(grid.stones[grid.given])):
            return None
        duals, fixed_coefs, predictors = found
        coefs, free = np.zeros((len(duals), 0)), np.flatnonzero((inverse > 0) & (l2 == 0))
        if wants_coefs:
            coefs = store.products(duals)
            coefs *= inverse / np.where(l2 > 0, l2, np.inf)
            coefs[:, free] = fixed_coefs[:, : len(free)]
        advance(1.0)
        intercepts, violations = np.zeros((2, len(duals)))
        return Solved(np.arange(store.width), coefs, intercepts[:, None], predictors, violations)

    def left_out_losses(self, lambdas: Floats) -> list[FoldLoss]:
        """Use a ridge's closed form. Give none if it is too large, inaccurate or undefined."""
        if not self.settings.is_ridge or self.store.n_rows > LARGEST_DECOMPOSED:
            return []
        self._kept_ridge = ridge = self._whole_ridge()
        errors, is_exact = ridge.left_out_errors(lambdas, 1 - self.weights[ridge.used])
        if not (is_exact and ridge.is_accurate(lambdas[-1])):
            return []
        losses = abs(errors[:, 0] * self.scaling.unit) ** self.settings.error_power
        return split_losses(losses, self.data.weights[ridge.used], 0 * lambdas)

    def df(self, trace: Trace) -> Floats:
        """Return the effective degrees of freedom, or NaN where that needs too large a matrix."""
        store, settings, nobs = self.store, self.settings, self.data.nobs

        def by_kernel(columns: Integers, curvatures: Floats, lambdas: Floats) -> Floats:
            ridge = self._kernel_ridge(columns, curvatures)
            return ridge.spectrum(lambdas).df() + ridge.n_fixed - self.intercept

        def trace_of(columns: Integers, curvatures: Floats) -> float:
            if min(len(columns), store.n_rows) > LARGEST_DECOMPOSED:
                return np.nan
            if len(columns) <= min(3 * store.n_rows, LARGEST_DECOMPOSED) or curvatures.ndim > 1:
                return effective_df(self.select(columns).gram(self.weights), curvatures)
            spread = np.zeros(store.width)
            spread[columns] = curvatures
            return float(by_kernel(columns, spread, np.ones(1))[0])

        if settings.counts_df:
            twins = partial(twin_numbers, store, self.weights, self.intercept)
            return ranks(
                settings.is_free(trace.coefs[:, 1:]), trace_of, nobs - self.intercept, twins
            )
        if settings.is_ridge and min(store.n_rows, store.width) > LARGEST_DECOMPOSED:
            return np.full(len(trace.lambdas), np.nan)
        if settings.is_ridge and store.n_rows <= LARGEST_DECOMPOSED:
            columns = np.flatnonzero(self.scaling.inverse)
            return by_kernel(columns, self.penalty.l2, np.maximum(trace.lambdas, 1e-300))
        coefs, free = self.scaling.standardised(trace.coefs), settings.is_free(trace.coefs[:, 1:])
        return degrees_of_freedom(self.penalty, trace.lambdas, coefs, free, trace_of)
