"""Paths from the summary of the rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats
from fastreg.kernels.support import aligned_lines
from fastreg.passes.blas import matmul
from fastreg.solvers.paths.penalty import (
    HUGE,
    Scaling,
    Settings,
    unpenalised_only,
    with_stepping_stones,
)
from fastreg.solvers.paths.ridge import ridge_coefs
from fastreg.solvers.paths.working import GramSolver

_CONSTANT = 1e-14  # of a column's products, the share that rounding alone could leave as variance
_WORK_PER_CALL = 1e8  # cells of the cross-products times λ; Ctrl-C waits for a call


class SummaryProblem:
    """The standardised cross-products of some rows."""

    def __init__(self, moments: Moments, settings: Settings, intercept: bool) -> None:
        self.moments, self.settings, self.intercept = moments, settings, intercept
        products, weight = moments.products, moments.total_weight
        self._leads = leads = products[0, 1:] / weight  # of the means over the shift
        squares = products.diagonal()[1:] / weight
        variances = squares - leads**2
        variances[variances <= _CONSTANT * squares] = 0.0
        means = moments.shift[1:] + leads
        scaling = Scaling.of(means[:-1], variances[:-1], settings, intercept)
        self.null_mean_sq = float(variances[-1] if intercept else squares[-1])
        self.scaling = scaling._replace(unit=self.null_mean_sq**0.5 or 1.0)
        self.constant = float(means[-1]) * intercept
        self.penalty = settings.penalty(self.scaling)

        width, scales = len(means) - 1, scaling.inverse / weight**0.5
        centres = leads[:-1] * scaling.inverse * intercept
        self._lines = aligned_lines(width, width)
        self.gram = self._lines[:, :width]
        for first in range(0, width, 64):  # temporaries stay in cache
            part = slice(first, first + 64)
            np.multiply(products[1:-1, 1:-1][part], scales[part, None] * scales, self.gram[part])
            self.gram[part] -= centres[part, None] * centres
        self.scores = products[-1, 1:-1] * scaling.inverse / weight - centres * leads[-1]
        self.scores *= bool(self.null_mean_sq) / self.scaling.unit

    def _null_fit(self) -> GramSolver:
        solver = GramSolver(self._lines, self.scores)
        if not (self.penalty.sharp + self.penalty.smooth).all():
            solver.solve(unpenalised_only(self.penalty), np.array([HUGE]))
        return solver

    def grid(self) -> Floats:
        if self.settings.lambdas is not None:
            return self.settings.lambdas
        is_wide = self.moments.nobs < len(self.scores)
        return self.settings.grid(self.penalty, self._null_fit().score, is_wide)

    def solve(self, lambdas: Floats, advance: Callable[[float], None]) -> tuple[Floats, Floats]:
        """Return standardised coefficients and misses by λ. `advance` is told the share done."""
        if not self.settings.is_ridge:
            return self._descend(lambdas, advance)
        coefs, doubtful = ridge_coefs(self.gram, self.scores, self.penalty.smooth, lambdas)
        misses = np.zeros(len(lambdas))
        if doubtful.any():
            coefs[doubtful], misses[doubtful] = self._descend(lambdas[doubtful], lambda _: None)
        advance(1.0)
        return coefs, misses

    def _descend(self, lambdas: Floats, advance: Callable[[float], None]) -> tuple[Floats, Floats]:
        solver = self._null_fit()
        largest = self.settings.largest_lambda(self.penalty, solver.score)
        lambdas, given = with_stepping_stones(lambdas, largest)
        step, results = int(_WORK_PER_CALL / (self.gram.size + 1)) + 1, []
        for first in range(0, len(lambdas), step):
            results.append(solver.solve(self.penalty, lambdas[first : first + step]))
            advance(len(results[-1][1]) / len(lambdas))
        coefs, misses = map(np.concatenate, zip(*results, strict=True))
        return coefs[given], misses[given]

    def original(self, coefs: Floats) -> Floats:
        return self.scaling.original(coefs, self.constant)

    def residual_directions(self, coefs: Floats) -> Floats:
        """Return the lines that, times the shifted columns, give each fit's residuals."""
        result = np.ones((len(coefs), len(self.scores) + 2))
        result[:, 1:-1] = coefs * (self.scaling.inverse * -self.scaling.unit)
        result[:, 0] = -matmul(result[:, 1:], self._leads) if self.intercept else 0.0
        return result
