"""X and its weights, in each form that a solver may want. Nothing is read until one does."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from fastreg.core.training import checked_moments
from fastreg.data.arrays import ArraySource
from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats, Values
from fastreg.data.rows import Rows
from fastreg.lazy import lazy
from fastreg.linalg.solution import Solution
from fastreg.linear.single_call import try_small, unpack_small
from fastreg.passes.rowwise import evaluate
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.threads import count_threads
from fastreg.penalised.column_store import ColumnStore, column_store, dense_matrix


class Predictors:
    """A missing value raises NotFiniteError from whichever pass first meets it."""

    def __init__(
        self, X: Any, weights: Floats | None, intercept: bool, threads: int | None = None
    ) -> None:
        self.X, self.weights, self.intercept = X, weights, bool(intercept)
        self.source, self.threads = ArraySource(X, None, self.intercept), count_threads(threads)
        self.design, self._columns = self.source.bind(None)
        self.n_rows, self.width = self.source.n_rows, len(self.design.terms)
        self.is_sparse = self.source.frame is None and not isinstance(X, np.ndarray)

    def rows(self, response: Values | None = None) -> Rows:
        columns = self._columns._replace(response=response)
        return Rows(columns, self.width + 1, self.weights, self.threads)

    def summarise(self, rows: Rows) -> tuple[Moments, Solution | None]:
        """Return the moments of `rows`, with their solution if one small kernel gives both."""
        X, y = self.X, cast(Array, rows.response)
        if type(X) is np.ndarray and (small := try_small(X, y, self.weights, self.intercept)):
            return unpack_small(small[0], self.width)
        return checked_moments(self.design, rows), None

    @property
    def options(self) -> dict[str, Any]:
        """Those of a native fitting function."""
        return {"weights": self.weights, "intercept": self.intercept, "threads": self.threads}

    @property
    def total_weight(self) -> float:
        return self.n_rows if self.weights is None else float(self.weights.sum())

    @property
    def all_weights(self) -> Floats:
        return np.ones(self.n_rows) if self.weights is None else self.weights

    def gram(self) -> Floats:
        """Return the columns' weighted mean products, centred if there is an intercept."""
        moments = checked_moments(self.design, self.rows(np.broadcast_to(0.0, self.n_rows)))
        products = moments.products[:-1, :-1] / moments.total_weight
        leads = products[0, 1:] * self.intercept
        return products[1:, 1:] - np.outer(leads, leads)

    @lazy
    def store(self) -> ColumnStore:
        return column_store(self.rows(), self.intercept)

    def matrix(self) -> Any:
        """Return an array, or a sparse matrix in CSR form. Only a frame may need copying."""
        if self.is_sparse:
            return self.X.tocsr().astype(float, copy=False)
        return self.X if type(self.X) is np.ndarray else dense_matrix(self.rows(), self.width)

    def combine(self, coefs: Array) -> Floats:
        """Return a row for each row, and a column for each row of `coefs`."""
        result = evaluate(self.rows(), np.zeros(self.width + 1), coefs)
        with np.errstate(over="ignore", invalid="ignore"):
            if not np.isfinite(result[0].sum()):
                raise NotFiniteError
        return result.T
