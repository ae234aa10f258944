"""A GLM's passes on a GPU."""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np

from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.kernels.gpu.primitives import THREADS
from fastreg.kernels.gpu.products import COUNT, PROBE, TOTAL
from fastreg.kernels.gpu.scoring import respond_kernel, row_values_kernel
from fastreg.kernels.gpu.stage import DeviceChunk
from fastreg.kernels.scoring import START, Model
from fastreg.passes.glm import (
    TALLIED,
    Outcomes,
    Point,
    ScoreSums,
    describe_range,
    merge_outcomes,
    spans_of,
)
from fastreg.passes.gpu.launch import is_narrow, launch, listing, new_hashes, verify, whole
from fastreg.passes.gpu.products import add_fused, add_packed, changed_lines
from fastreg.passes.screen import NotFiniteError


def score_rows(rows: Rows, model: Model, point: Point, wanted: int, one_in: int = 1) -> ScoreSums:
    """Always add up the information: it costs little more here than the score alone."""
    chunk, hashes = whole(rows), new_hashes()
    settings = cupy.asarray([float(wanted == START), model.centre])
    glm = (model.distribution, model.link), cupy.asarray(point.coef), settings
    if is_narrow(chunk) and not len(point.change.positions):
        [(products, tallies, reach)] = add_fused(chunk, point.shift, hashes, 1, glm, one_in)
    else:
        if one_in > 1:
            run = cupy.arange(max(rows.n_rows // one_in // THREADS, 1)) * (one_in * THREADS)
            chunk = listing(chunk, (run[:, None] + cupy.arange(min(THREADS, rows.n_rows))).ravel())
        products, tallies, reach = _add_in_steps(chunk, point, hashes, *glm)
    if tallies[PROBE]:
        raise NotFiniteError
    if one_in == 1:
        verify(rows, hashes)
    score = np.append(products[-1, :-1], 0.0)
    reach[0], reach[-1] = 1.0, 0.0
    return ScoreSums(score, products, reach, float(tallies[TOTAL]), float(tallies[COUNT]))


def values_of_rows(family: tuple[int, int], y: Any, weights: Any, eta: Any) -> Any:
    out, weights = cupy.empty((6, len(eta))), cupy.broadcast_to(cupy.asarray(weights), eta.shape)
    if len(eta):
        launch(row_values_kernel(family), -(-len(eta) // THREADS), y, weights, eta, out)
    return out


def describe_response(rows: Rows, distribution: int, trials: Any = None) -> Outcomes:
    vectors: list[Any] = [
        rows.response,
        rows.weights,
        None if trials is None else rows.place(trials),
    ]
    parts = []
    for start, stop in spans_of(vectors[0]):
        span = slice(start, stop)
        columns = [
            cupy.empty(0) if v is None else v[span].astype(float, copy=False) for v in vectors
        ]
        keep = None if (mask := rows.placed_keep) is None else mask[span]
        parts.append(describe_range(distribution, columns, keep, _tally))
    return merge_outcomes(distribution, parts)


def _tally(y: Any, weights: Any) -> Floats | None:
    is_one, is_zero = y == 1, y == 0
    if (is_one | is_zero).all():  # two bins would make every thread wait for the others
        if len(weights):
            return cupy.stack([(weights * is_zero).sum(), weights @ y]).get()
        ones = float(y.sum())
        return np.array([len(y) - ones, ones])
    if not (y.max() < TALLIED and y.min() >= 0 and (y == cupy.floor(y)).all()):
        return None
    return cupy.bincount(y.astype(np.int32), weights if len(weights) else None).get() * 1.0


def _add_in_steps(
    chunk: DeviceChunk, point: Point, hashes: Any, family: Any, coef: Any, settings: Any
) -> tuple[Floats, Floats, Floats]:
    """Do the fused kernel's work on working columns that are made a piece at a time."""
    size, kernel = len(point.shift), respond_kernel(family)
    tallies, reaches = [], []

    def weighted(span: slice, lines: Any) -> Any:
        rows = chunk.listed[span] if len(chunk.listed) else span
        kept = chunk.keep[rows] if len(chunk.keep) else cupy.ones(lines.shape[1], bool)
        y = chunk.y[rows].astype(float)
        weights = cupy.where(kept, chunk.weights[rows] if len(chunk.weights) else 1.0, 0.0)
        eta = coef[:-1] @ lines[:-1] + (chunk.offset[rows] if len(chunk.offset) else 0.0)
        out = cupy.zeros((3, len(y)))
        launch(kernel, -(-len(y) // THREADS), eta, y, weights.astype(float), settings, out)
        is_wrong = kept & ~(cupy.isfinite(eta + y + weights) & (weights >= 0))
        tallies.append(
            cupy.stack([weights, out[2], is_wrong]).sum(axis=1)
        )  # as in the fused kernel
        lines[-1] = out[1]
        lines = cupy.where(out[0] == 0, 0.0, lines)
        reaches.append(abs(lines).max(axis=1))
        lines *= cupy.sqrt(out[0])
        return lines

    made = changed_lines(chunk, point.shift, point.change, hashes)
    products = add_packed(size, (weighted(span, lines) for span, lines in made))
    return products, cupy.stack(tallies).get().sum(axis=0), cupy.stack(reaches).get().max(axis=0)
