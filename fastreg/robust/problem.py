"""What robust fits take from least squares: the rank, well conditioned columns, and leverage."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fastreg.core.training import Training, checked_moments
from fastreg.data.design import Columns
from fastreg.data.moments import Moments
from fastreg.data.parts import Dense, Floats, Integers
from fastreg.data.rows import Rows, kernel_vector
from fastreg.formula.subset import moved_parts
from fastreg.inference.covariance import squared_lengths
from fastreg.inference.sandwich import whiten
from fastreg.lazy import lazy
from fastreg.linalg.high_breakdown import typical_size
from fastreg.linalg.least_squares import solve
from fastreg.linalg.solution import Solution
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.products import changed_products, summarise
from fastreg.passes.rowwise import evaluated
from fastreg.passes.threads import over_spans


class Problem:
    """`rows` less `shift` are the working columns, which a `coef` multiplies by position."""

    def __init__(self, training: Training) -> None:
        self.training, rows = training, training.rows
        self.moments = moments = checked_moments(training.design, rows)
        self.basis = basis = solve(rows, moments, training.design.intercept, "auto")
        self.nobs, self.rank, self.kept = (
            moments.nobs,
            len(basis.effects),
            np.append(basis.kept, False),
        )
        self.rows, self.shift = rows, basis.shift.copy()
        self.sizes = np.sqrt(moments.products.diagonal() / moments.total_weight)
        changed, directions = basis.change
        if len(changed):
            moved = np.append(np.arange(len(basis.kept)), -1)
            moved[changed], self.shift[changed] = -1, 0.0
            made = Dense(evaluated(rows, basis.shift, directions), changed)
            self.rows = rows.with_parts([*moved_parts(rows.parts, moved), made], len(basis.kept))
            self.sizes[self.kept] = np.sqrt((self.root**2).sum(axis=0) / moments.total_weight)

    @lazy
    def root(self) -> Floats:
        """Turns the kept columns' coefficients into effects."""
        with one_blas_thread():
            return np.asarray(np.linalg.inv(self.basis.whitening[:, self.kept]).T, float)

    @lazy
    def weights(self) -> Floats | None:
        """Zero for a row that is left out; None if all are 1."""
        return None if self.rows.weights is self.rows.keep is None else self.training.weights()

    @lazy
    def lengths(self) -> Floats:
        """The most that a row's fitted value changes for a unit change in the effects."""
        result = squared_lengths(self.basis, self.training.rows)
        if self.rows.keep is not None:
            result[~self.rows.keep] = 0.0
        return np.sqrt(np.maximum(result, 0.0, out=result), out=result)

    def response(self) -> Floats:
        """Return it less its offset and shift, with zeros in the rows that are left out."""
        result = kernel_vector(self.rows.target, 0, self.rows.n_rows) - self.shift[-1]
        if self.weights is not None:
            result[self.weights == 0] = 0.0
        return result

    @lazy
    def unit(self) -> float:
        """A size for the response that outliers do not change."""
        return typical_size(self.response())

    def size_of_terms(self, coef: Floats) -> float:
        """Return the size of what a residual is the sum of, and so the unit of its rounding."""
        return float(abs(coef) @ self.sizes + self.unit)

    def solution(self, coef: Floats) -> Solution:
        """Return least squares' basis with other coefficients."""
        direction = self.basis.shifted(np.append(-coef[:-1], 1.0)[None])[0]
        plain = 0.0 - direction[:-1]
        plain[0] += direction @ self.basis.shift
        effects = matmul(self.root, coef[self.kept])
        return replace(self.basis, coef=plain, residual_direction=direction, effects=effects)


def rebased(
    solution: Solution, training: Training, weights: Floats
) -> tuple[Solution, Moments] | None:
    """Return the same fit on the basis that other weights give, unless they lose a column."""
    rows = training.rows
    own = Rows(
        Columns(rows.n_rows, rows.parts, rows.target, None, rows.keep),
        len(rows.slots) - 1,
        weights,
        rows.threads,
    )
    moments = summarise(own, centre=training.design.intercept)
    basis = solve(own, moments, training.design.intercept, "auto")
    if not np.array_equal(basis.kept, solution.kept):
        return None
    direction = solution.residual_direction.copy()
    direction[0] += direction @ (basis.shift - solution.shift)
    moved = replace(basis, coef=solution.coef, residual_direction=direction, inflated=())
    return moved.with_effects(), moments


def information(training: Training, basis: Solution, weights: Floats) -> Floats:
    """Return the Gram matrix of the whitened columns under other weights, which may be negative."""
    total = np.zeros((len(basis.shift),) * 2)
    for sign in 1, -1:
        if (own := np.maximum(sign * weights, 0.0)).any():
            total += sign * changed_products(training.rows, basis.shift, basis.change, own)
    return whiten(basis, total)


def draw(lengths: Floats, size: int, seed: int, threads: int) -> tuple[Integers, Floats]:
    """Return about `size` rows and their chances, half equally and half by their squared length.

    So a rare level is not missed. A row of no length is never drawn.
    """

    def totals(span: slice) -> tuple[float, float]:
        return np.einsum("i,i", own := lengths[span], own), float(np.count_nonzero(own > 0))

    by_square, equal = size / 2 / np.sum(over_spans(totals, len(lengths), threads), axis=0)

    def choose(span: slice) -> tuple[Integers, Floats]:
        chances = lengths[span] ** 2 * by_square + (lengths[span] > 0) * equal
        draws = np.random.default_rng([seed, span.start]).random(len(chances), np.float32)
        places = np.flatnonzero(draws < chances)
        return places + span.start, np.minimum(chances[places], 1.0)

    places, chances = zip(*over_spans(choose, len(lengths), threads), strict=True)
    return np.concatenate(places), np.concatenate(chances)
