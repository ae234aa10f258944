"""What the solvers on columns are asked and what they answer, whatever the family."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.data.rows import Rows
from fastreg.exceptions import NO_WEIGHT
from fastreg.kernels.paths.coordinate import Penalty
from fastreg.lazy import lazy
from fastreg.passes.screen import NotFiniteError
from fastreg.penalised.column_store import ChosenColumns, column_store, complete
from fastreg.penalised.losses import PathLoss
from fastreg.penalised.path_model import Advance
from fastreg.penalised.penalty import Scaling, Settings
from fastreg.penalised.warm_starts import ColumnSolver


class Weighting(NamedTuple):
    """Weights that sum to 1, and the stored columns' moments under them."""

    weights: Floats
    means: Floats
    variances: Floats


class ColumnData:
    """The complete rows, by column."""

    def __init__(self, rows: Rows, intercept: bool) -> None:
        assert rows.response is not None
        self.rows, self.intercept = rows, intercept
        self.response = complete(rows, rows.response).astype(float)
        self.weights, self.offset = np.ones(len(self.response)), np.zeros(len(self.response))
        if rows.weights is not None:
            self.weights[:] = complete(rows, rows.weights)
        if rows.offset is not None:
            self.offset[:] = complete(rows, rows.offset)
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite((self.response - self.offset) ** 2 * np.sqrt(self.weights)).all():
                raise NotFiniteError
        if not self.weights.any():
            raise ValueError(NO_WEIGHT)
        self.nobs = int(np.count_nonzero(self.weights))
        self.store = column_store(rows, centre=intercept)

    def weightings(self, weights: Floats) -> list[Weighting]:
        """Take the moments under each row of `weights`, in one reading of the columns."""
        weights = weights / weights.sum(axis=1, keepdims=True)
        return list(map(Weighting, weights, *self.store.moments(weights)))

    @lazy
    def weighting(self) -> Weighting:
        return self.weightings(self.weights[None])[0]


class Solved(NamedTuple):
    """Standardised solutions at consecutive λ, on some columns, in which classes take turns."""

    columns: Integers
    coefs: Floats  # (λ, columns)
    intercepts: Floats  # (λ, classes)
    predictors: Floats  # (λ, classes × n), of rows that have no weight too
    violations: Floats

    def only(self, chosen: Mask | slice) -> Solved:
        return Solved(self.columns, *(by_lambda[chosen] for by_lambda in self[1:]))


class Grid(NamedTuple):
    """The λ on the way down, among which some were asked for."""

    stones: Floats
    given: Mask


class ColumnProblem(ABC):
    """Σ w d(target, offset + b₀ + Xb) / 2 + penalty, on standardised columns, for a deviance d."""

    loss: PathLoss
    target: Floats
    penalty: Penalty
    is_quadratic: bool  # if so, the target is centred, and a ridge has a closed form
    constant = 0.0  # that was taken from the response
    target_unit = 1.0  # of the target and the predictors

    def __init__(self, data: ColumnData, settings: Settings, weighting: Weighting) -> None:
        self.data, self.store, self.intercept = data, data.store, data.intercept
        self.settings, self.weights = settings, weighting.weights
        self.scaling = Scaling.of(weighting.means, weighting.variances, settings, data.intercept)

    @abstractmethod
    def under(self, weighting: Weighting) -> Self:
        """Return the same problem under other weights, such as a fold's."""

    @abstractmethod
    def residuals(self, predictors: Floats) -> Floats:
        """Return vectors, (λ × classes, n), whose products with the store are the scores."""

    @abstractmethod
    def deviances(self, predictors: Floats) -> Floats:
        """Return the weighted mean deviance at each λ, in the data's units."""

    @abstractmethod
    def ridge_in_row_space(self, grid: Grid, wants_coefs: bool, advance: Advance) -> Solved | None:
        """Solve a ridge at the given λ from the kernel, if that is affordable and accurate."""

    def at_few_lambdas(self) -> Solved | None:
        """Solve at the settings' λ without working sets, if there is a quicker way."""
        return None

    def grid_scores(self, scores: Floats) -> Floats:
        """Return the null fit's scores as a default grid uses them."""
        return scores

    def refine(self, lambdas: Floats, solved: Solved) -> None:  # noqa: B027
        """Settle in place any solutions that rounding may have moved."""

    def select(self, columns: Integers) -> ChosenColumns:
        return ChosenColumns(self.store, columns, self.scaling.centres, self.scaling.inverse)

    def grams(self, members: Integers) -> Floats:
        """Return the Gram matrices of some blocks of standardised columns."""

        def of_panel(own: Integers) -> Floats:
            solver = ColumnSolver(
                self.select(own.ravel()).compressed(self.weights), len(self.weights)
            )
            return solver.grams(np.arange(own.size).reshape(own.shape))

        return self.store.map_blocks(of_panel, members)

    def standardised(self, columns: Integers) -> Floats:
        """Return some standardised columns as a new array, (k, n)."""
        values = self.store.take(columns)
        values -= self.scaling.centres[columns, None]
        values *= self.scaling.inverse[columns, None]
        return values

    def write_original(self, solved: Solved, out: Floats) -> None:
        """Put the coefficients in zeros, (λ × classes, 1 + p), in the data's units."""
        scaling, count = self.scaling, self.loss.n_predictors
        for k in range(count):
            own = slice(None) if count == 1 else solved.columns % count == k
            columns = solved.columns[own] // count
            centres = scaling.centres[columns] + self.store.shift[columns]
            part = scaling._replace(centres=centres, inverse=scaling.inverse[columns])
            constants = self.constant + solved.intercepts[:, k] * scaling.unit
            out[k::count, np.append(0, columns + 1)] = part.original(
                solved.coefs[:, own], constants
            )
