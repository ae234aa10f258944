"""A penalised GLM on tall data, from passes over the rows. Several λ share each pass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Integers, Mask, take
from fastreg.data.rows import Rows
from fastreg.kernels.scoring import INFORMATION, Model
from fastreg.lazy import lazy
from fastreg.passes.glm import Point, score_lines, score_rows
from fastreg.passes.screen import NotFiniteError
from fastreg.solvers.glm.problem import null_point
from fastreg.solvers.glm.proximal import DEFAULT_TOL, Follower, GramQuadratic
from fastreg.solvers.least_squares import no_change
from fastreg.solvers.paths.penalty import (
    HUGE,
    Scaling,
    Settings,
    unpenalised_only,
    with_stepping_stones,
)
from fastreg.solvers.paths.results import Trace
from fastreg.solvers.paths.ridge import effective_df


def _mean_offset(rows: Rows) -> float:
    assert rows.offset is not None
    kept = True if rows.keep is None else rows.keep
    if not np.isfinite(mean := take(rows.offset, 0, rows.n_rows).mean(where=kept)):
        raise NotFiniteError
    return float(mean)


class RowPath:
    """The loss on these rows, and its path. `moments` are the rows' by prior weight."""

    at_once, is_iterative = 12, False

    def __init__(
        self, rows: Rows, model: Model, moments: Moments, settings: Settings, intercept: bool
    ) -> None:
        self._rows, self._model, self._intercept = rows, model, intercept
        self._settings = replace(settings, tol=settings.tol or DEFAULT_TOL)
        self._shift, self._weight = np.append(moments.shift[:-1], 0.0), moments.total_weight
        variances = moments.centred_sum_sq / self._weight
        self.scaling = Scaling.of(moments.means[1:-1], variances[1:-1], settings, intercept)
        self.penalty = self._settings.penalty(self.scaling)
        self.renewal = 1 + rows.n_dense / 100
        self._leads = moments.products[0, 1:-1] / self._weight * intercept
        offset = 0.0 if rows.offset is None else _mean_offset(rows)
        self._constant, self.unit = null_point(model, moments.means[-1], offset, intercept)
        self._with_response = moments.products[-1, 1:-1] - moments.products[-1, 0] * self._leads

    def covariances(self) -> Floats:
        """Return each standardised column's mean product with the response."""
        return self._with_response * self.scaling.inverse / self._weight

    def only(self, columns: Mask) -> tuple[Rows, Mask]:
        """Return rows that have these columns, and mark by position any others that they have."""
        return self._rows, np.append(False, ~columns)

    def _shifted(self, coefs: Floats) -> Floats:
        """Return coefficients of the shifted columns, by position."""
        result = np.zeros((len(coefs), len(self._shift)))
        result[:, :-1] = self.scaling._replace(centres=self._leads).original(
            coefs[:, 1:], coefs[:, 0]
        )
        return result

    def _standardised(self, sums: Floats) -> Floats:
        """Turn lines of products with the shifted columns into those with the standardised."""
        result = sums[:, : len(self._leads) + 1].copy()
        result[:, 1:] = (result[:, 1:] - result[:, :1] * self._leads) * self.scaling.inverse
        return result

    def measure(self, coefs: Floats) -> tuple[Floats, Floats]:
        scores, deviances = score_lines(self._rows, self._model, self._shift, self._shifted(coefs))
        divisor = self._weight * self.unit
        return self._standardised(scores) / divisor, deviances / (2 * divisor)

    def _information(self, coef: Floats) -> Floats:
        point = Point(self._shift, no_change(len(self._shift)), self._shifted(coef[None])[0])
        products = score_rows(self._rows, self._model, point, INFORMATION).products[:-1]
        return self._standardised(self._standardised(products).T) / self._weight

    def quadratic(self, coef: Floats) -> GramQuadratic:
        return GramQuadratic(self._information(coef) / self.unit, self._intercept)

    def trace(self, advance: Callable[[float], None] | None = None) -> Trace:
        settings, penalty = self._settings, self.penalty
        follower = Follower(self, np.append(self._constant, np.zeros(len(self._leads))))
        scores = (
            follower.follow(unpenalised_only(penalty), np.array([HUGE])).slopes[0, 1:] * self.unit
        )
        lambdas = settings.grid(penalty, scores, self._rows.n_rows < len(scores))
        stones, given = with_stepping_stones(lambdas, settings.largest_lambda(penalty, scores))
        coefs, _, losses, misses = (
            lines[given] for lines in follower.follow(penalty, stones, advance)
        )
        deviances = losses * (2 * self._weight * self.unit)
        return Trace(lambdas, self.scaling.original(coefs[:, 1:], coefs[:, 0]), deviances, misses)

    def freedom(self, coef: Floats, columns: Integers, bends: Floats) -> float:
        """Return the effective number of these columns at a solution in the data's units."""
        constant = coef[0] + coef[1:] @ self.scaling.centres
        products = self._information(np.append(constant, self.scaling.standardised(coef)))
        return self._freedom(products, columns, bends)

    def null_freedom(self, columns: Integers, bends: Floats) -> float:
        """Return the effective number of these columns under the null model's weights."""
        return self._freedom(self._null_information, columns, bends)

    @lazy
    def _null_information(self) -> Floats:
        return self._information(np.append(self._constant, np.zeros(len(self._leads))))

    def _freedom(self, products: Floats, columns: Integers, bends: Floats) -> float:
        sums = products[0, columns + 1] * self._intercept
        gram = products[np.ix_(columns + 1, columns + 1)] - np.outer(sums, sums / products[0, 0])
        return effective_df(gram, bends)
