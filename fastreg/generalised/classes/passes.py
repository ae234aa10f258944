"""Passes over the rows for a model of classes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.factors import row_ranges
from fastreg.data.parts import Computed, Dense, Floats, Integers, take
from fastreg.data.rows import NO_FLOATS, Piece, Rows, kernel_vector
from fastreg.generalised.classes.likelihoods import Likelihood
from fastreg.kernels.glm.weighted import add_weighted
from fastreg.kernels.rows.chunk import Scratch, new_scratch, padded
from fastreg.kernels.rows.project import project
from fastreg.lazy import lazy
from fastreg.linalg.solution import Solution
from fastreg.passes.driver import Cost, add_each, reduce_rows, row_pass, row_time
from fastreg.passes.products import by_position, working_layout
from fastreg.passes.rowwise import evaluated, tiled


@dataclass(frozen=True, eq=False)
class ClassModel:
    """A likelihood on some of the working columns of `basis`."""

    likelihood: Likelihood
    basis: Solution  # only its columns matter: their shift, change and aliases
    positions: Integers  # of the columns that have coefficients
    counts: Floats  # the weight of each label; those that have some are the classes

    @property
    def n_slopes(self) -> int:
        return self.likelihood.n_predictors * len(self.positions)

    @lazy
    def _places(self) -> Integers:
        return np.maximum(np.cumsum(self.counts > 0) - 1, 0)

    def split(self, parameters: Floats) -> tuple[Floats, Floats]:
        """Return what makes each predictor from the working columns, and the thresholds."""
        directions = np.zeros((self.likelihood.n_predictors, len(self.basis.shift)))
        directions[:, self.positions] = parameters[: self.n_slopes].reshape(
            len(directions), len(self.positions)
        )
        return directions, parameters[self.n_slopes :]

    def observed(self, rows: Rows, eta: Floats, *span: int) -> tuple[Integers, Floats]:
        """Return some rows' classes and weights. `eta` gains the offset, and is 0 if unused."""
        labels, weights = take(rows.response, *span), np.ones(eta.shape[1])  # type: ignore[arg-type]
        if rows.offset is not None:
            eta += take(rows.offset, *span)
        if rows.keep is not None or rows.weights is not None:
            used = rows.used(*span)
            weights = np.where(
                used, 1.0 if rows.weights is None else take(rows.weights, *span), 0.0
            )
            labels, eta[:, ~used] = np.where(used, labels, 0.0), 0.0
        return self._places.take(labels.astype(np.int64)), weights


@row_pass(np.add)
def count_labels(rows: Rows, n_labels: int) -> Floats:
    """Return the weight of each label."""
    counts = np.zeros(n_labels)
    for span in row_ranges(rows.n_rows):
        used, weights = rows.used(*span), kernel_vector(rows.weights, *span)
        labels = kernel_vector(rows.response, *span)[used].astype(np.int64)
        counts += np.bincount(labels, weights[used] if len(weights) else None, n_labels)
    return counts


class ClassSums(NamedTuple):
    deviance: float
    score: Floats
    information: Floats  # empty unless it was asked for
    weight: float


def pass_cost(rows: Rows, model: ClassModel, full: bool) -> Cost:
    count, n_grams = model.likelihood.n_classes, full * len(model.likelihood.pairs)
    time = 10 + 5 * count + row_time(rows, 2 * count) + n_grams * row_time(rows, rows.n_dense / 2)
    return Cost(time, n_grams * rows.n_slots**2, 12 + count)


@row_pass(add_each)
def _add_up(rows: Rows, model: ClassModel, parameters: Floats, full: bool, one_in: int) -> Any:
    likelihood, basis = model.likelihood, model.basis
    working, shift, slots, n_dense = working_layout(rows, basis.shift, basis.change)
    size, pairs = (
        padded(n_dense) + len(rows.sparse_positions),
        likelihood.pairs[: None if full else 0],
    )
    by_column, thresholds = model.split(parameters)
    directions = tiled(np.zeros((len(by_column), size)))
    directions[: len(by_column), slots] = by_column
    n_vectors = len(by_column) + full * len(thresholds)

    def start() -> tuple[Floats, ...]:
        sums = np.zeros((padded(n_vectors), size)), np.zeros((len(pairs) * size, size))
        return *sums, np.zeros((5, likelihood.n_classes)), np.zeros(2)

    def add_piece(piece: Piece, scratch: Scratch, totals: tuple[Floats, ...]) -> int:
        chunk, (sums, grams, own, scalars) = piece.chunk, totals
        eta = np.empty((len(by_column), chunk.stop - chunk.start))
        checksum = project(chunk, shift, directions, scratch, eta, 0, NO_FLOATS)
        y, weights = model.observed(rows, eta, chunk.start, chunk.stop)
        with np.errstate(all="ignore"):
            terms = likelihood.terms(eta, thresholds, y, weights, full)
            own[: len(terms.own)] += terms.own.reshape(-1, own.shape[1])
            scalars += -2 * terms.loglik, weights.sum()
        if np.isfinite(terms.loglik):
            scaled = new_scratch(n_dense) if full else scratch
            add_weighted(chunk, shift, *terms[1:3], pairs, scratch, scaled, sums, grams)
        return checksum

    cost = pass_cost(rows, model, full)
    sums, grams, *rest = reduce_rows(
        rows, cost, start, add_piece, recombined=working, one_in=one_in
    )
    places = slots[model.positions]
    whole = [by_position(gram, places) for gram in grams.reshape(-1, size, size)]
    return sums[:n_vectors, places], np.array(whole), *rest


def class_sums(
    rows: Rows, model: ClassModel, parameters: Floats, full: bool, one_in: int = 1
) -> ClassSums:
    """Add up the deviance and score, and if `full` the observed information."""
    sums, grams, own, (deviance, weight) = _add_up(rows, model, parameters, full, one_in)
    information = model.likelihood.information(sums, grams, own) if full else NO_FLOATS
    return ClassSums(float(deviance), model.likelihood.score(sums, own), information, weight)


def _predictors(rows: Rows, model: ClassModel, directions: Floats) -> Callable[..., Floats]:
    compute = evaluated(rows, model.basis.shift, model.basis.shifted(directions)).compute
    return lambda *span: compute(*span).T


@row_pass(np.maximum)
def harm_and_gain(rows: Rows, model: ClassModel, step: Floats) -> Floats:
    """Return the most that a step goes against any row's class, and the most for one."""
    directions, thresholds = model.split(step)
    predictors, result = _predictors(rows, model, directions), np.zeros(2)
    for span in row_ranges(rows.n_rows):
        y, weights = model.observed(rows, (eta := predictors(*span)).copy(), *span)
        gains = model.likelihood.gains(eta, thresholds, y)[:, weights > 0]
        result = np.maximum(result, [-gains.min(initial=0.0), gains.max(initial=0.0)])
    return result


def score_columns(model: ClassModel, parameters: Floats, rows: Rows) -> Rows:
    """Return rows whose columns, after the constant, are each row's unweighted score."""
    directions, thresholds = model.split(parameters)
    columns = np.eye(len(model.basis.shift))[model.positions]
    made = _predictors(rows, model, np.vstack([directions, columns]))

    def compute(start: int, stop: int) -> Floats:
        eta, own = np.split(made(start, stop := min(stop, rows.n_rows)), [len(directions)])
        y, _ = model.observed(rows, eta, start, stop)
        slopes, others = model.likelihood.row_scores(eta, thresholds, y)
        return np.vstack([(slopes[:, None] * own).reshape(model.n_slopes, len(y)), others]).T

    part = Dense(Computed(compute), np.arange(len(parameters)) + 1)
    whole = Columns(rows.n_rows, [part], rows.response, None, rows.keep)
    return Rows(whole, len(parameters) + 1, rows.weights, rows.threads)
