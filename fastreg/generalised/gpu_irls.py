"""A GLM's passes on a GPU."""

from __future__ import annotations

from functools import reduce
from typing import Any

import cupy
import numpy as np

from fastreg.core.family import LinkedFamily, Outcomes, spans_of
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.generalised.irls_passes import (
    TALLIED,
    Point,
    ScoreSums,
    add_scorings,
    describe_range,
    merge_outcomes,
)
from fastreg.kernels.glm.families import KernelFamily
from fastreg.kernels.glm.scoring import START
from fastreg.kernels.gpu.gpu_gram import COUNT, PROBE, TOTAL
from fastreg.kernels.gpu.stage import DeviceChunk
from fastreg.passes.gpu.launch import (
    chunk_of,
    is_narrow,
    new_hashes,
    verify,
    whole,
)
from fastreg.passes.gpu.product_passes import IrlsStep, add_up, changed_vectors
from fastreg.passes.gpu.row_passes import project_all
from fastreg.passes.screen import NotFiniteError


def score_rows(
    rows: Rows, model: KernelFamily, point: Point, wanted: int, one_in: int = 1
) -> ScoreSums:
    """Always add up the information: it costs little more here than the score alone."""
    chunk, hashes = whole(rows), new_hashes()
    settings = cupy.asarray([float(wanted == START), model.centre, model.parameter])
    glm = IrlsStep((model.distribution, model.link), cupy.asarray(point.coef), settings)
    if is_narrow(chunk) and not len(point.change.positions):
        glm = glm._replace(one_in=one_in)
    elif one_in > 1:  # kernels with different tiles must agree on the sample
        sample = slice(None, None, one_in + 1)
        chunk = chunk_of(chunk.X[sample], chunk.columns, **_vectors(chunk, sample))
    if len(point.change.positions):
        parts = (
            _score(
                chunk_of(vectors[1:-1].T, **_vectors(chunk, span)),
                0 * point.shift,
                glm,
                new_hashes(),
            )
            for span, vectors in changed_vectors(chunk, point.shift, point.change, hashes)
        )
        result = reduce(add_scorings, parts)
    else:
        result = _score(chunk, point.shift, glm, hashes)
    if one_in == 1:
        verify(rows, hashes)
    return result


def _vectors(chunk: DeviceChunk, span: slice) -> dict[str, Any]:
    return {name: getattr(chunk, name)[span] for name in ("y", "weights", "offset", "keep")}


def _score(chunk: DeviceChunk, shift: Floats, glm: IrlsStep, hashes: Any) -> ScoreSums:
    if not is_narrow(chunk):
        [eta] = project_all(chunk, shift, np.append(glm.coef.get()[:-1], 0.0)[None], None, hashes)
        eta += chunk.offset if len(chunk.offset) else 0.0
        chunk, hashes = chunk._replace(offset=eta), new_hashes()
        glm = glm._replace(coef=cupy.zeros_like(glm.coef))
    products, tallies, reach = add_up(chunk, shift, hashes, glm)
    if tallies[PROBE]:
        raise NotFiniteError
    score = np.append(products[-1, :-1], 0.0)
    reach[0], reach[-1] = 1.0, 0.0
    return ScoreSums(score, products, reach, float(tallies[TOTAL]), float(tallies[COUNT]))


def describe_response(rows: Rows, family: LinkedFamily, trials: Any = None) -> Outcomes:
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
        parts.append(describe_range(family, columns, keep, _tally))
    return merge_outcomes(family, parts)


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
