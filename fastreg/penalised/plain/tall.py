"""Minimum-norm least squares and ridge regression, from the summary of the rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy.linalg import solve_triangular, svdvals

from fastreg.data.moments import Moments
from fastreg.data.parts import Array, Floats, Mask, take
from fastreg.data.rows import Piece, Rows
from fastreg.lazy import lazy
from fastreg.linalg.ridge import spectra_of_gram, whiten
from fastreg.linalg.solution import Solution
from fastreg.linear.response_panels import Cross, Solutions
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.passes.fold_moments import FoldMoments, held_out_sum_sq
from fastreg.passes.rowwise import evaluate_pieces
from fastreg.penalised.plain.algebra import (
    Decomposed,
    LeftOut,
    MinimumNorm,
    by_penalty,
    solve_if_accurate,
)

_LINES_AT_ONCE = 64  # of errors, which stay in cache


class Centred:
    """The products of predictors and responses about their means, or about zero."""

    def __init__(self, moments: Moments, cross: Cross, intercept: bool) -> None:
        self.moments, self.cross, self.intercept = moments, cross, intercept
        sums, share = moments.products[0, 1:-1], intercept / moments.total_weight
        self.leads, self.target_leads = sums * share, cross.products[:, 0] * share
        self.gram = moments.products[1:-1, 1:-1] - np.outer(sums, self.leads)
        self.scores = cross.products[:, 1:-1] - np.outer(self.target_leads, sums)

    @classmethod
    def of(cls, moments: Moments, intercept: bool) -> Centred:
        return cls(moments, Cross(moments.shift[-1:], moments.products[-1:]), intercept)

    def with_intercepts(self, slopes: Floats) -> Floats:
        means = self.moments.shift[1:-1] + self.leads
        constants = self.cross.shift + self.target_leads - matmul(slopes, means)
        return np.column_stack([constants, slopes])

    def inverses(self, alphas: Floats) -> Iterator[tuple[Array, Floats, Floats]]:
        """Give places among `alphas`, a basis, and for each the inverse's diagonal there."""
        order, ones = np.argsort(-alphas), np.ones(len(self.gram))
        for spectrum in spectra_of_gram(partial(whiten, self.gram), ones, ones, alphas[order]):
            places, order = np.split(order, [len(spectrum.lambdas)])
            diagonals = 1 / (spectrum.base + spectrum.lambdas[:, None] * spectrum.slope)
            yield places, spectrum.basis, diagonals


class Tall:
    """`solve` gives the least-squares solutions, and is called only if they are needed."""

    def __init__(
        self, rows: Rows, centred: Centred, solve: Callable[[], tuple[Solution, Solutions]]
    ) -> None:
        self._rows, self._centred, self._solve = rows, centred, solve

    @lazy
    def _solved(self) -> tuple[Solution, Solutions]:
        return self._solve()

    @lazy
    def _root(self) -> tuple[Floats, Floats]:
        """The triangle of the centred columns' QR factorisation, and the responses' effects."""
        (shared, solutions), first = self._solved, int(self._centred.intercept)
        whitening, kept = shared.shifted(shared.whitening)[:, :-1], shared.kept
        root = np.empty(whitening.shape)
        with one_blas_thread():
            identity = np.eye(len(root))
            root[:, kept] = solve_triangular(whitening[:, kept], identity, lower=True).T
            root[:, ~kept] = whitening @ self._centred.moments.products[:-1, :-1][:, ~kept]
        return root[first:, 1:], solutions.effects[:, first:]

    def minimum_norm(self, cutoff: float) -> MinimumNorm:
        root, effects = self._root
        rank, width = root.shape
        with one_blas_thread():
            singular = np.pad(svdvals(root, check_finite=False), (0, width - rank))
        if singular[-1] > cutoff * singular[0]:
            return MinimumNorm(self._solved[1].coef, singular, rank, 0)
        decomposed = Decomposed(root, effects)
        coefs, used = (
            self._centred.with_intercepts(decomposed.slopes(0.0, cutoff)),
            decomposed.rank(cutoff),
        )
        return MinimumNorm(coefs, singular, used, rank - used)

    def ridge(self, alphas: Floats) -> Floats:
        """Solve for each response with its own penalty."""
        centred = self._centred
        return centred.with_intercepts(by_penalty(alphas, len(centred.gram), self._ridge_slopes))

    def _ridge_slopes(self, alpha: float, chosen: Mask) -> Floats:
        gram, scores = self._centred.gram, self._centred.scores[chosen]
        if (slopes := solve_if_accurate(gram, alpha, scores)) is not None:
            return slopes
        (root, effects), width = self._root, len(gram)
        if not alpha:
            return Decomposed(root, effects[chosen]).slopes(0.0)
        with one_blas_thread():  # unlike an SVD, QR does not mind the columns' scales
            rotation, triangle = np.linalg.qr(np.vstack([root, alpha**0.5 * np.eye(width)]))
            return solve_triangular(triangle, (effects[chosen] @ rotation[: len(root)]).T).T

    def left_out(self, targets: Array, alphas: Floats, keeps_errors: bool) -> LeftOut:
        """`targets` has a column for each response."""
        sums_sq = np.zeros((len(alphas), targets.shape[1]))
        errors = np.empty((*sums_sq.shape, len(targets))) if keeps_errors else None
        with one_blas_thread():
            for band in self._centred.inverses(alphas):
                sums_sq[band[0]] = self._left_out_band(targets, *band, errors)
        return LeftOut(sums_sq, errors)

    def _left_out_band(
        self, targets: Array, places: Array, basis: Floats, diagonals: Floats, out: Floats | None
    ) -> Floats:
        rows, centred = self._rows, self._centred
        effects, step = centred.scores @ basis.T, max(_LINES_AT_ONCE // targets.shape[1], 1)
        own_share = centred.intercept / centred.moments.total_weight

        def use(piece: Piece, lines: Floats) -> Floats:
            span = piece.chunk.start, piece.chunk.stop
            weights = np.ones(lines.shape[1]) if rows.weights is None else take(rows.weights, *span)
            own = (take(targets, *span) - centred.cross.shift - centred.target_leads).T
            squares, sums_sq = lines * lines, np.empty((len(places), len(own)))
            for first in range(0, len(places), step):
                some = slice(first, first + step)
                coefs = np.concatenate(diagonals[some, None] * effects)
                errors = own - (coefs @ lines).reshape(-1, *own.shape)
                errors /= (1 - weights * (own_share + diagonals[some] @ squares))[:, None]
                sums_sq[some] = (errors * errors) @ weights
                if out is not None:
                    out[places[some], :, slice(*span)] = errors
            return sums_sq

        parts: list[Floats] = []
        directions = np.column_stack([-basis @ centred.leads, basis, np.zeros(len(basis))])
        evaluate_pieces(rows, centred.moments.shift, directions, None, use, parts.append)
        return np.sum(parts, axis=0)


def ridge_fold_errors(
    rows: Rows, folds: FoldMoments, alphas: Floats, intercept: bool
) -> tuple[Floats, Floats]:
    """Return each fold's held-out mean squared error by penalty, and its response's variance."""
    errors, variances = [], []
    for summary in folds:
        centred, weight = Centred.of(summary.train, intercept), summary.test.total_weight
        directions = np.ones((len(alphas), len(summary.train.shift)))
        for places, basis, diagonals in centred.inverses(alphas):
            directions[places, 1:-1] = -matmul(diagonals * matmul(centred.scores, basis.T), basis)
        directions[:, 0] = -centred.target_leads - matmul(directions[:, 1:-1], centred.leads)
        errors.append(held_out_sum_sq(rows, summary, directions) / weight)
        variances.append(summary.test.centred_sum_sq[-1] / weight)
    return np.array(errors), np.array(variances)
