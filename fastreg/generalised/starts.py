"""Starting coefficients, by position: where IRLS finds none itself, and from subsamples."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastreg.data.design import Columns
from fastreg.data.parts import Computed, Floats, Mask, take
from fastreg.data.rows import Rows
from fastreg.generalised.irls_passes import Point, pass_time, score_rows
from fastreg.generalised.problem import FIRST_RADIUS, Curvature, Problem, is_finite
from fastreg.kernels.glm.scoring import INFORMATION, START
from fastreg.passes.driver import on_first_chunk, over_chunks
from fastreg.passes.products import first_shift, summarise
from fastreg.passes.rowwise import evaluate
from fastreg.passes.tables import Tabulator

_MOST_ROUNDS, _ROWS_PER_ROUND = 100, 100
_PRICE_OF_SIZE = 1e-4  # of a scaled coefficient, against the margin


def feasible_start(problem: Problem, fixed: Floats, held: Mask) -> Floats | None:
    """Return coefficients that keep every predictor valid, or None if none do.

    This is the linear programme max t, low + t ≤ xᵢb + offsetᵢ ≤ high − t, with t capped. It is
    solved on a working set of rows, to which each round adds those that violate it most
    (Kelley's cutting planes). The `held` coefficients stay as in `fixed`.
    """
    rows, (low, high), coef = problem.rows, problem.family.valid_predictors, fixed * held
    if rows.device is not None or (low, high) == (-np.inf, np.inf):
        return None
    shift = np.zeros(len(held)) if held[0] else first_shift(rows)[:-1]
    working, widest = np.zeros((0, len(held) + 2)), min(problem.unit, (high - low) / 4)
    margin = widest
    for _ in range(_MOST_ROUNDS):
        worst = over_chunks(
            rows,
            lambda chunk: _least_room(chunk, coef, low, high),  # noqa: B023
            lambda *parts: _least(np.vstack(parts)),
        )
        if worst[0, 0] > margin / 2:
            return coef
        working = np.vstack([working, worst])
        design, known = (
            (working[:, 2:] - shift)[:, ~held],
            working[:, 1] + working[:, 2:] @ (fixed * held),
        )
        found = _widest_margin(design, (known - low) / widest, (high - known) / widest)
        if not (margin := found[-1] * widest) > 0:
            return None
        coef = fixed * held
        coef[~held] = found[:-1] * widest
        coef[0] -= coef[~held] @ shift[~held]
    return None


def _least(table: Floats) -> Floats:
    return table[np.argsort(table[:, 0], kind="stable")[:_ROWS_PER_ROUND]]


def _least_room(rows: Rows, coef: Floats, low: float, high: float) -> Floats:
    """Describe each of the rows nearest to invalid: its room, offset and [1, x]."""
    offset = np.zeros(rows.n_rows) if rows.offset is None else take(rows.offset, 0, rows.n_rows)
    eta = evaluate(rows, np.zeros(len(coef) + 1), np.append(coef, 0.0)[None])[0] + offset
    room = np.where(rows.used(), np.minimum(eta - low, high - eta), np.inf)
    places = np.argsort(room)[: min(_ROWS_PER_ROUND, np.count_nonzero(rows.used()))]
    tabulator, table = Tabulator(rows), np.ones((len(places), len(coef) + 2))
    for row, place in zip(table, places.tolist(), strict=True):
        row[:2], row[3:] = (
            (room[place], offset[place]),
            tabulator.table(place, place + 1)[0, 1:-1],
        )
    return table


def _widest_margin(design: Floats, below: Floats, above: Floats) -> Floats:
    """Return a small b, and then the greatest t ≤ 1 with t − below ≤ design @ b ≤ above − t."""
    from scipy.optimize import linprog

    scales = abs(design).max(axis=0)
    scales[scales == 0] = 1.0
    sides, limits = np.vstack([-design, design]) / scales, np.append(below, above)
    sides, limits, width = sides[np.isfinite(limits)], limits[np.isfinite(limits)], len(scales)
    prices = np.append(np.full(2 * width, _PRICE_OF_SIZE / max(width, 1)), -1.0)
    constraints = np.hstack([sides, -sides, np.ones((len(sides), 1))])
    result = linprog(prices, constraints, limits, bounds=[(0, None)] * (2 * width) + [(None, 1)])
    if not result.success:
        return np.zeros(width + 1)
    return np.append((result.x[:width] - result.x[width:-1]) / scales, result.x[-1])


def reciprocal_start(problem: Problem, fixed: Floats, held: Mask) -> Floats:
    """Regress 1/y with weights y⁴: IRLS's first step from μ = y, whichever sign y has."""
    typical = 1 / problem.unit

    def linearised(rows: Rows) -> Rows:
        def vector(values: object, default: float, *span: int) -> Floats:
            return default if values is None else take(values, *span) * 1.0  # type: ignore[arg-type,return-value]

        def response(*span: int) -> Floats:
            y = vector(rows.response, 0.0, *span)
            return 1 / np.where(y == 0, typical, y) - vector(rows.offset, 0.0, *span)

        def weights(*span: int) -> Floats:
            y = vector(rows.response, 0.0, *span)
            return (y / typical) ** 4 * vector(rows.weights, 1.0, *span)

        columns = Columns(rows.n_rows, rows.parts, Computed(response), None, rows.keep)
        return Rows(columns, len(held), Computed(weights), rows.threads)

    moments = summarise(problem.rows.derived(linearised), centre=not held[0])
    coef, products, zeros = np.append(fixed * held, -1.0), moments.products, np.zeros(len(held) + 1)
    coef[0] += coef @ moments.shift
    curvature = Curvature.ridged(products, zeros, np.append(held, False), zeros)
    coef += curvature.step(-products @ coef)
    coef[0] -= coef @ moments.shift
    return coef[:-1]


_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COEF = 4000, 100
_FEWEST_SKIPPED, _MOST_SKIPPED = 4, 32


def subsample_stride(n_rows: float, n_coefs: int) -> int | None:
    """Say that a penalised fit should start from one row in so many, unless the rows are few."""
    stride = int(n_rows / max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_COEF * n_coefs))
    return min(stride, _MOST_SKIPPED) if stride >= _FEWEST_SKIPPED else None


def subsample_ceiling(loss: float, unit: float) -> float:
    """Return the mean loss on all rows above which a subsample with this `loss` is unlike them.

    `unit` is the size of the loss's second derivative.
    """
    return 2 * loss + unit


_SAMPLES = 64, 8  # one row in so many, in turn
_SHORTEST_PASS = 2e5  # nanoseconds, below which Python takes longer than the rows
_MOST_STEPS = 8
_NOISIEST = 0.4  # error of a typical predictor, beyond which a sample says too little
_PRIOR_ROWS = 0.5  # pull each coefficient toward zero, lest a rare level separate the sample


class SubsampleStart(NamedTuple):
    point: Point
    curvature: Curvature  # scaled to all rows
    error: float  # of a typical predictor


def subsample_start(
    problem: Problem, cold: Point, wanted: int, held: Mask
) -> SubsampleStart | None:
    """Fit ever larger samples from `cold`, where the first pass adds up what is `wanted`."""
    rows, result = problem.rows, None
    if problem.family.is_canonical and not problem.family.variance_power:
        return None  # one step is exact from anywhere
    if rows.stream is not None:  # a sample of every chunk would cost a whole pass
        return on_first_chunk(
            rows, lambda chunk: _fit_sample(replace(problem, rows=chunk), cold, wanted, held, 1)
        )
    time = rows.n_rows * pass_time(rows, INFORMATION)
    for one_in in _SAMPLES:
        if time / one_in > _SHORTEST_PASS + len(held) ** 3 / 10:
            start = (cold, wanted) if result is None else (result.point, INFORMATION)
            result = _fit_sample(problem, *start, held, one_in)
    return result


@np.errstate(over="ignore", invalid="ignore")
def _fit_sample(
    problem: Problem, point: Point, wanted: int, held: Mask, one_in: int
) -> SubsampleStart | None:
    unit, outcomes = problem.unit, problem.outcomes
    for _ in range(_MOST_STEPS):
        sample = score_rows(problem.rows, problem.model, point, wanted, one_in)
        if not (is_finite(sample.products) and sample.products[0, 0] > 0):
            return None
        scale = outcomes.weight / sample.prior_weight
        products, reach = sample.products * scale, sample.reach / unit
        row_weight, pearson = products[0, 0] / outcomes.nobs, products[-1, -1]
        ridge: Floats = _PRIOR_ROWS * scale * row_weight * sample.reach**2
        ridge[0] = 0.0
        score = sample.score * scale - ridge * point.coef
        curvature = Curvature.ridged(products, ridge, held, reach)
        step = curvature.step(score)
        if wanted != START:
            information = products[0, 0] * unit**2
            noise = math.sqrt(len(held) * scale * pearson / outcomes.nobs / information)
            if not noise < _NOISIEST:
                return None
            # A step's square is about what it leaves undone.
            if step @ score / information < noise / 2 and curvature.size(step) < 2:
                return SubsampleStart(point._replace(coef=point.coef + step), curvature, noise)
            if curvature.size(step) > FIRST_RADIUS:
                step = curvature.damped(products, score, held, FIRST_RADIUS)
        point, wanted = point._replace(coef=point.coef + step), INFORMATION
    return None
