"""The loss of one row, given its K linear predictors: a family's, or the multinomial.

Predictors η are (K, n), or (mK, n) for m fits. A row's score is minus the gradient of half its
deviance in η, and its information is the expected second derivative.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastreg.core.family import ARRAYS, LinkedFamily, family_named
from fastreg.data.parts import Array, Floats
from fastreg.data.rows import NO_FLOATS, NO_MATRIX, Piece, Rows, kernel_vector
from fastreg.generalised.classes.likelihoods import Multinomial
from fastreg.generalised.classes.passes import ClassModel, class_sums
from fastreg.generalised.irls_passes import Point, score_rows, score_vectors
from fastreg.kernels.glm.families import DISTRIBUTIONS, KernelFamily
from fastreg.kernels.glm.links import LINKS
from fastreg.kernels.glm.scoring import INFORMATION
from fastreg.kernels.glm.terms import family_terms, softmax_terms
from fastreg.kernels.glm.weighted import add_weighted
from fastreg.kernels.rows.chunk import Scratch
from fastreg.kernels.rows.project import project
from fastreg.kernels.simd import LANES
from fastreg.linalg.least_squares import no_change
from fastreg.passes.driver import Cost, add_each, reduce_rows, row_pass, row_time
from fastreg.passes.products import changed_products
from fastreg.passes.rowwise import evaluate, tiled

_LEAST_SHARE = 1e-20  # at which a class that has no weight starts
_LEAST_PROBABILITY = 1e-5  # as in cv.glmnet, so that one sure mistake does not decide


_NUDGE, _LEAST_OBSERVED = 1e-6, 0.01  # of a predictor's unit, and of the expected information


class RowTerms(NamedTuple):
    """Each is weighted."""

    scores: Floats  # (mK, n)
    information: Floats  # (mK, n), of each predictor alone
    deviances: Floats  # (m, n)


def _terms(
    fill: Callable[..., None], count: int, eta: Floats, y: Array, weights: Floats
) -> RowTerms:
    if 0 < (n_rows := len(y)) < LANES:
        repeated = np.arange(LANES) % n_rows
        longer = _terms(
            fill, count, eta[:, repeated], y[repeated], weights[repeated[: LANES * len(weights)]]
        )
        return RowTerms(*(np.ascontiguousarray(part[:, :n_rows]) for part in longer))
    out = np.empty((2 * (size := len(eta)) + size // count, n_rows))
    fill(np.ascontiguousarray(eta), np.ascontiguousarray(y, float), weights, out)
    return RowTerms(out[:size], out[size : 2 * size], out[2 * size :])


def _no_estimate(cause: str) -> ValueError:
    return ValueError(
        f"{cause} in the rows of the path or of one of its training folds, so the intercept has no "
        "finite estimate. Use more rows or other folds."
    )


class RowLoss(Protocol):
    n_predictors: int
    is_classifier: bool

    def terms(self, eta: Floats, y: Array, weights: Floats = ...) -> RowTerms:
        """Evaluate some rows. One that has no weight gives zeros, whatever its predictor."""

    def null_intercepts(self, y: Array, shares: Floats) -> Floats:
        """Return the K intercepts that fit best alone, under weights that sum to 1."""

    def rarest_count(self, y: Array) -> int:
        """Count the rows of the rarest outcome that keeps the intercepts finite."""

    def gains(self, move: Floats, y: Array) -> Floats:
        """Say how much better each row would end up for going on along this change in η."""

    def hessian_factors(self, eta: Floats) -> Floats:
        """Return f, (K, n), such that `hessian` can be made from Σᵢ (fᵢ ⊗ xᵢ)(fᵢ ⊗ xᵢ)ᵀ."""

    def hessian(self, products: Floats) -> Floats:
        """Turn that sum, which may be overwritten, into the Hessian."""


class FamilyLoss:
    """A family under its link. `unit` is the size of a predictor, and `model` the kernels' form."""

    n_predictors = 1

    def __init__(
        self, family: LinkedFamily, model: KernelFamily | None = None, unit: float = 1.0
    ) -> None:
        code = DISTRIBUTIONS.index(family.binary)
        self.model = model or KernelFamily(code, family.link_code, 1.0, family.parameter)
        self.family, self.is_classifier, self.unit = family, family.is_classifier, unit
        self._link = LINKS[family.link_code]

    def terms(self, eta: Floats, y: Array, weights: Floats = NO_FLOATS) -> RowTerms:
        return _terms(partial(family_terms, self.model), 1, eta, y, weights)

    def curvatures(self, eta: Floats, y: Floats, weights: Floats, terms: RowTerms) -> Floats:
        """Return the observed information, kept positive, for Newton's method."""
        if self.family.is_canonical:
            return terms.information
        nudge = _NUDGE * self.unit
        observed = (terms.scores - self.terms(eta + nudge, y, weights).scores) / nudge
        return np.fmax(observed, _LEAST_OBSERVED * terms.information)

    def mean(self, eta: Floats) -> Floats:
        return self.family.mean(eta)

    def held_out(self, score: str, eta: Floats, y: Floats) -> Floats:
        """Return each row's deviance or absolute error, (m, n)."""
        mean = self.mean(eta)
        if score == "mae":
            return abs(y - mean)
        if self.is_classifier:
            mean = mean.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return self.family.unit_deviance(y, mean)

    def outcomes(self, y: Floats) -> Floats:
        """Return what `null` needs the means of, (K, n)."""
        return y[None]

    def null(self, means: Floats, offset: float, intercept: bool) -> tuple[Floats, float]:
        """Return an intercept near the null model's, and the information of a row there."""
        mean, (lowest, highest, _) = means[0], self.family.support
        if not (lowest < mean < highest - 1e-14):
            if intercept:
                raise _no_estimate(f"The response is constant, {mean:.0f},")
            return np.zeros(1), 1.0
        if not math.isfinite(eta := self.family.predictor(mean)) or eta <= self._link.above:
            eta = self.family.predictor(mean := self.model.centre)
        information = self.family.rows(np.array([mean]), 1.0, np.array([eta])).working_weight
        return np.array([(eta - offset) * intercept]), float(information[0])

    def score_rows(
        self, rows: Rows, shift: Floats, coefs: Floats, one_in: int
    ) -> tuple[Floats, Floats]:
        """Return the score and deviance at each row of coefficients of the shifted columns."""
        return score_vectors(rows, self.model, shift, coefs, one_in)

    def information(
        self, rows: Rows, shift: Floats, coefs: Floats, one_in: int
    ) -> tuple[Floats, float]:
        """Return the information in one fit's coefficients, and the weight of the rows read."""
        point = Point(shift, no_change(len(shift)), coefs[0])
        sums = score_rows(rows, self.model, point, INFORMATION, one_in)
        return sums.products[:-1, :-1], sums.prior_weight

    def null_intercepts(self, y: Array, shares: Floats) -> Floats:
        support = self.family.support
        mean = min(float(shares @ y), support.highest)
        if mean <= support.lowest and not self.is_classifier:
            raise ValueError(
                "y is zero in every row that has weight, so its mean has no logarithm."
            )
        eta = self._link.forward(ARRAYS, np.array([mean]))
        return eta if np.isfinite(eta[0]) else np.sign(eta) * -np.log(_LEAST_SHARE)

    def rarest_count(self, y: Array) -> int:
        lowest, highest, _ = self.family.support
        return int(min(np.count_nonzero(y > lowest), np.count_nonzero(y < highest)))

    def gains(self, move: Floats, y: Array) -> Floats:
        lowest, highest, _ = self.family.support
        return np.where(y <= lowest, -move, np.where(y >= highest, move, -abs(move)))

    def hessian_factors(self, eta: Floats) -> Floats:
        valid = np.full(eta.shape[-1], 1.0)  # any response will do, since this does not use it
        return np.sqrt(self.terms(eta, valid).information, out=eta)

    def hessian(self, products: Floats) -> Floats:
        return products


class MultinomialLoss:
    """The softmax model, with a predictor for each class: the loss is log Σₖ exp(ηₖ) − η_y.

    `y` calls the classes by the numbers in `labels`. A row's Hessian is diag(μ) − μμᵀ.
    """

    is_classifier, unit = True, 1.0

    def __init__(self, labels: Array) -> None:
        self._labels, self.n_predictors = labels.astype(float), len(labels)

    def terms(self, eta: Floats, y: Array, weights: Floats = NO_FLOATS) -> RowTerms:
        return _terms(partial(softmax_terms, self._labels), self.n_predictors, eta, y, weights)

    def curvatures(self, eta: Floats, y: Floats, weights: Floats, terms: RowTerms) -> Floats:
        return terms.information

    def mean(self, eta: Floats) -> Floats:
        by_fit = eta.reshape(len(eta) // self.n_predictors, self.n_predictors, eta.shape[1])
        powers = np.exp(by_fit - by_fit.max(axis=1, keepdims=True))
        return np.divide(powers, powers.sum(axis=1, keepdims=True), out=powers).reshape(eta.shape)

    def held_out(self, score: str, eta: Floats, y: Floats) -> Floats:
        means = self.mean(eta).reshape(len(eta) // self.n_predictors, self.n_predictors, len(y))
        own = means[:, self._labels.searchsorted(y), np.arange(len(y))]
        if score == "mae":
            return 1 - own
        return -2 * np.log(own.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY))

    def outcomes(self, y: Floats) -> Floats:
        return (y == self._labels[:, None]).astype(float)

    def null(self, means: Floats, offset: float, intercept: bool) -> tuple[Floats, float]:
        if not intercept:
            return 0 * means, (1 - 1 / len(means)) / len(means)
        if not means.all():
            raise _no_estimate("A class does not occur")
        return np.log(means) - np.log(means).mean(), float(means @ (1 - means)) / len(means)

    def score_rows(
        self, rows: Rows, shift: Floats, coefs: Floats, one_in: int
    ) -> tuple[Floats, Floats]:
        return _class_scores(rows, self, shift, coefs, one_in)

    def information(
        self, rows: Rows, shift: Floats, coefs: Floats, one_in: int
    ) -> tuple[Floats, float]:
        count, size, counts = (
            self.n_predictors,
            len(shift) - 1,
            np.bincount(self._labels.astype(int)),
        )
        basis: Any = Point(shift, no_change(size + 1), shift)
        model = ClassModel(Multinomial(count), basis, np.arange(size), counts.astype(float))
        sums = class_sums(rows, model, (coefs[1:] - coefs[0])[:, :-1].ravel(), True, one_in)
        blocks = sums.information.reshape(count - 1, size, count - 1, size)
        for axis in 0, 2:  # those are against the first class
            blocks = np.concatenate([-blocks.sum(axis=axis, keepdims=True), blocks], axis)
        return blocks.transpose(1, 0, 3, 2).reshape(size * count, -1), sums.weight

    def null_intercepts(self, y: Array, shares: Floats) -> Floats:
        logs = np.log(np.maximum(np.bincount(y, shares, self.n_predictors), _LEAST_SHARE))
        return logs - logs.mean()

    def rarest_count(self, y: Array) -> int:
        return int(np.bincount(y, minlength=self.n_predictors).min())

    def gains(self, move: Floats, y: Array) -> Floats:
        return move[y, np.arange(len(y))] - move

    def hessian_factors(self, eta: Floats) -> Floats:
        return self.mean(eta)

    def hessian(self, products: Floats) -> Floats:
        # Means sum to 1, so a class's own block is the sum of its blocks with the others.
        count, own = self.n_predictors, np.arange(self.n_predictors)
        blocks = products.reshape(count, len(products) // count, count, -1)
        blocks[own, :, own] = 0.0
        blocks[own, :, own] = -blocks.sum(axis=2)
        return -products


PathLoss = FamilyLoss | MultinomialLoss
SQUARED = FamilyLoss(family_named("gaussian"))


@row_pass(np.add)
def observed_information(rows: Rows, loss: FamilyLoss, shift: Floats, coefs: Floats) -> Floats:
    """Like `loss.information`, but slower, and with memory for each row."""
    y, offset = (kernel_vector(own, 0, rows.n_rows) for own in (rows.response, rows.offset))
    eta = evaluate(rows, shift, coefs) + (offset if len(offset) else 0.0)
    prior = 1.0 if rows.weights is None else kernel_vector(rows.weights, 0, rows.n_rows)
    weights = np.where(rows.used(), prior, 0.0)
    (curvatures,) = loss.curvatures(eta, y, weights, loss.terms(eta, y, weights))
    return changed_products(rows, shift, no_change(len(shift)), curvatures)[:-1, :-1]


@row_pass(add_each)
def _class_scores(
    rows: Rows, loss: MultinomialLoss, shift: Floats, coefs: Floats, one_in: int
) -> tuple[Floats, Floats]:
    vectors, shift = tiled(rows.by_slot(coefs)), rows.shift_by_slot(shift)
    no_pairs, n_fits = np.zeros((0, 2), np.int64), len(coefs) // loss.n_predictors

    def add_piece(piece: Piece, scratch: Scratch, sums: tuple[Floats, Floats]) -> int:
        chunk, span = piece.chunk, (piece.chunk.start, piece.chunk.stop)
        eta, weights = np.empty((len(coefs), span[1] - span[0])), kernel_vector(rows.weights, *span)
        checksum = project(chunk, shift, vectors, scratch, eta, 0, NO_FLOATS)
        if len(chunk.keep):
            weights = np.where(chunk.keep, weights if len(weights) else 1.0, 0.0)
        scores, _, deviances = loss.terms(eta, kernel_vector(rows.response, *span), weights)
        add_weighted(
            chunk, shift, scores, NO_MATRIX, no_pairs, scratch, scratch, sums[0], NO_MATRIX
        )
        sums[1][:] += deviances.sum(axis=1)
        return checksum

    cost = Cost(row_time(rows, 4 * len(vectors)) + 2 * len(vectors), vectors.size, 4 * len(coefs))
    scores, deviances = reduce_rows(
        rows, cost, lambda: (np.zeros_like(vectors), np.zeros(n_fits)), add_piece, one_in=one_in
    )
    return scores[: len(coefs), rows.slots], deviances
