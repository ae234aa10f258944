"""The passes of a GLM: over the response alone, once, and over all columns, each iteration.

Here the rows' last column is the response itself, and `rows.offset` is added to the predictor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastreg.core.family import LinkedFamily, Outcomes
from fastreg.data.factors import row_ranges
from fastreg.data.parts import Floats, Mask, Values
from fastreg.data.rows import NO_MATRIX, Piece, Rows, kernel_vector
from fastreg.kernels.glm.families import DISTRIBUTIONS, GAUSSIAN, KernelFamily
from fastreg.kernels.glm.links import IDENTITY
from fastreg.kernels.glm.scoring import PROBE, SCORE, Sums, add_scores, add_scoring, tally_counts
from fastreg.kernels.rows.chunk import Scratch, padded
from fastreg.passes.driver import (
    Cost,
    add_each,
    add_in_place,
    reduce_rows,
    row_pass,
)
from fastreg.passes.products import Change, by_position, working_layout
from fastreg.passes.rowwise import tiled
from fastreg.passes.screen import NotFiniteError
from fastreg.passes.threads import run_in_order

TALLIED = 512  # whole numbers below this are counted, so that each needs its logarithms once
_RANGES_PER_TASK = 4
AS_LEAST_SQUARES = KernelFamily(DISTRIBUTIONS.index(GAUSSIAN.distribution), IDENTITY, 0.0, 0.0)


class Point(NamedTuple):
    """Coefficients of the working columns: the shifted ones after `change`. All by position."""

    shift: Floats
    change: Change
    coef: Floats


class ScoreSums(NamedTuple):
    """The working columns' sums at a point. A pass for the score alone leaves the rest zero."""

    score: Floats  # not finite if some mean is outside the family's range
    products: Floats  # by working weight; the last column is the working residual
    reach: Floats  # each column's largest size in a row that has weight
    deviance: float
    prior_weight: float


def pass_time(rows: Rows, wanted: int) -> float:
    """Estimate the nanoseconds that a pass spends on each row."""
    n_dense, n_entries = rows.n_dense, rows.entries_per_row
    if rows.device is not None:
        return n_dense * (0.006 + n_dense / 40_000)
    reading = 1 + 0.6 * n_dense + 5 * n_entries
    if wanted == SCORE:
        return reading
    return reading + n_dense**2 / 135 + n_entries * (2 + n_entries / 2 + n_dense / 8)


def add_scorings(first: ScoreSums, second: ScoreSums) -> ScoreSums:
    with np.errstate(over="ignore", invalid="ignore"):
        total = ScoreSums(*add_each(first, second))
    return total._replace(reach=np.maximum(first.reach, second.reach))


@row_pass(add_scorings, twin="fastreg.generalised.gpu_irls")
def score_rows(
    rows: Rows,
    model: KernelFamily,
    point: Point,
    wanted: int,
    one_in: int = 1,
    out: Floats = NO_MATRIX,
) -> ScoreSums:
    """Add up what is `wanted` over all rows, or over evenly spaced runs of `one_in` so many.

    `out`, which is for rows in main memory, gets their working weights and residuals.
    """
    working, shift, slots, n_dense = working_layout(rows, point.shift, point.change)
    size = padded(n_dense) + len(rows.sparse_positions)
    coef = np.zeros(size)
    coef[slots] = point.coef
    shape = 1 if wanted == SCORE else size, size

    def add_piece(piece: Piece, scratch: Scratch, sums: Sums) -> int:
        offset = kernel_vector(rows.offset, piece.chunk.start, piece.chunk.stop)
        checksum = add_scoring(piece.chunk, shift, coef, offset, model, wanted, scratch, sums, out)
        if sums.totals[PROBE]:
            raise NotFiniteError
        return checksum

    def merge(total: Sums, part: Sums) -> None:
        add_in_place((total.gram, total.totals), (part.gram, part.totals))
        np.maximum(total.reach, part.reach, out=total.reach)

    n_made = 0 if working is None else n_dense
    gram, reach, totals = reduce_rows(
        rows,
        Cost(pass_time(rows, wanted) + n_made**2 / 50, shape[0] * size, n_made),
        lambda: Sums(np.zeros(shape), np.zeros(size), np.zeros(3)),
        add_piece,
        merge,
        recombined=working,
        one_in=one_in,
    )
    reach[0] = 1.0
    products = gram[:, slots] if wanted == SCORE else by_position(gram, slots)
    score = np.append(products[-1, :-1], 0.0)
    deviance, prior_weight, _ = totals.tolist()
    return ScoreSums(score, products, reach[slots], deviance, prior_weight)


@row_pass(add_each)
def score_vectors(
    rows: Rows, model: KernelFamily, shift: Floats, coefs: Floats, one_in: int = 1
) -> tuple[Floats, Floats]:
    """Return the score and the deviance at each vector of coefficients of the shifted columns.

    The rows are known to be finite. `one_in` chooses the same ones as in `score_rows`.
    """
    vectors, shift = tiled(rows.by_slot(coefs)), rows.shift_by_slot(shift)

    def add_piece(piece: Piece, scratch: Scratch, sums: tuple[Floats, Floats]) -> int:
        offset = kernel_vector(rows.offset, piece.chunk.start, piece.chunk.stop)
        return add_scores(piece.chunk, shift, vectors, offset, model, scratch, *sums)

    scores, deviances = reduce_rows(
        rows,
        Cost(pass_time(rows, SCORE) * (1 + len(vectors) / 8), vectors.size),
        lambda: (np.zeros_like(vectors), np.zeros(len(vectors))),
        add_piece,
        one_in=one_in,
    )
    return scores[: len(coefs), rows.slots], deviances[: len(coefs)]


_NO_OUTCOMES = Outcomes(0, 0.0, np.nan, 0.0, np.nan, np.nan, False, 0.0)


@row_pass(twin="fastreg.generalised.gpu_irls")
def describe_response(rows: Rows, family: LinkedFamily, trials: Values | None = None) -> Outcomes:
    """Summarise the response. A binomial row has `trials`, or else as many as its weight."""
    parts: list[Outcomes] = []

    def describe(start: int, stop: int) -> Outcomes:
        columns = [
            kernel_vector(values, start, stop) for values in (rows.response, rows.weights, trials)
        ]
        keep = None if rows.keep is None else rows.keep[start:stop]
        return describe_range(family, columns, keep, _tally)

    spans = list(row_ranges(rows.n_rows))
    tasks = [spans[i : i + _RANGES_PER_TASK] for i in range(0, len(spans), _RANGES_PER_TASK)]
    run_in_order(tasks, lambda task: [describe(*span) for span in task], parts.extend, rows.threads)
    return merge_outcomes(family, parts)


def _tally(y: Floats, weights: Floats) -> Floats | None:
    sums = np.zeros((4, TALLIED))
    return sums.sum(axis=0) if tally_counts(y, weights, sums) else None


def merge_outcomes(family: LinkedFamily, parts: list[Outcomes]) -> Outcomes:
    parts = [part for part in parts if part.nobs]
    if len(parts) < 2:
        return parts[0] if parts else _NO_OUTCOMES
    nobs, weights, means, deviances, lowest, highest, fractional, constants = np.array(parts).T
    mean, between = _spread(family, means, weights)
    return Outcomes(
        int(nobs.sum()), float(weights.sum()), mean, float(deviances.sum()) + between,
        float(lowest.min()), float(highest.max()), bool(fractional.any()), float(constants.sum()),
    )  # fmt: skip


def _spread(family: LinkedFamily, y: Floats, weights: Floats) -> tuple[float, float]:
    """Return the mean and the deviance about it. Deviances within and between groups add up."""
    with np.errstate(all="ignore"):
        mean = y[0] + (weights * (y - y[0])).sum() / weights.sum()
        return float(mean), float((weights * family.unit_deviance(y, mean)).sum())


def describe_range(
    family: LinkedFamily,
    columns: list[Floats],
    keep: Mask | None,
    tally: Callable[[Floats, Floats], Floats | None],
) -> Outcomes:
    """Summarise some rows' y, weights and trials. The last two may be empty.

    `tally(y, weights)` gives the weight of each whole number, or None if y has other values.
    """
    y, weights, trials = (c if keep is None or not len(c) else c[keep] for c in columns)
    if len(weights):
        if not (weights.min() >= 0 and weights.max() < np.inf and np.isfinite(y).all()):
            raise NotFiniteError
        if not weights.all():
            y, weights, trials = (c[weights > 0] if len(c) else c for c in (y, weights, trials))
    if not (nobs := len(y)):
        return _NO_OUTCOMES
    likelihood = family.likelihood
    constant = np.log(weights).sum() / 2 if likelihood and likelihood.has_precisions else 0.0
    whole = (counts := tally(y, weights)) is not None
    if counts is not None:
        y, weights = np.flatnonzero(counts).astype(float), counts[counts > 0]
        trials = y[:0]
    elif not len(weights):
        weights = np.ones_like(y)
    lowest, highest = float(y.min()), float(y.max())
    if not np.isfinite([lowest, highest]).all():
        raise NotFiniteError
    with np.errstate(all="ignore"):
        constant += likelihood.constant(y, weights, trials, family.parameter) if likelihood else 0

    mean, deviance = _spread(family, y, weights)
    total = float(weights.sum())
    return Outcomes(nobs, total, mean, deviance, lowest, highest, not whole, float(constant))
