"""Results for each row of a stream, which are computed a chunk at a time when they are used."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import Any, TypeVar

import numpy as np

from fastreg.data.arrays import ArrayDesign
from fastreg.data.device import on_callers_stream
from fastreg.data.frames import Frame, is_frame
from fastreg.data.rows import Rows
from fastreg.data.streams import Batch, Stream
from fastreg.data.subset import base_design
from fastreg.lazy import lazy
from fastreg.models.training import Training

T = TypeVar("T")


def without_rows(fit: Any) -> Any:
    make, arguments = fit.__reduce__()
    return make(*arguments)


def on_chunk(fit: Any, rows: Rows) -> Any:
    """Return the fit as though one chunk's rows were all of its own."""
    local = without_rows(fit)
    local.__dict__["_training"] = Training(rows.data, fit._design, rows)
    return local


def per_row(compute: Callable[[Any], T]) -> lazy[T]:
    """Like `lazy`, for a vector of the training rows."""

    @wraps(compute)
    def get(fit: Any) -> Any:
        if fit._training is None:
            return compute(fit)
        if (rows := fit._training.rows).stream is None:
            with on_callers_stream(rows.device):
                return compute(fit)
        rows.stream.require_rereading(name := compute.__name__)
        bare = without_rows(fit)
        return rows.lazily(lambda chunk: getattr(on_chunk(bare, chunk), name), np.zeros(0))

    return lazy(get)


def predict_chunks(
    fit: Any,
    method: str,
    stream: Stream,
    vectors: dict[str, Any],
    extra: Collection[str] = (),
    /,
    **options: Any,
) -> Any:
    """Apply a fit's method to each chunk of new data, with that chunk's share of the `vectors`.

    `extra` are columns that the method reads besides the design's.
    """
    if "offset" in vectors:
        vectors = {**vectors, "offset": fit._options.recall("offset", vectors["offset"])}
    if stream.summary is not None:
        stream.refuse(f"{method}()")
    keys = {label: stream.attach(label, value) for label, value in vectors.items()}
    task = partial(_predict, without_rows(fit), method, keys, options)
    design = base_design(fit._design)
    example = stream.sample if getattr(design, "functions", None) else stream.head
    like = example.attempt(task)[0][:0]
    named = (key for key in keys.values() if isinstance(key, str))
    return stream.lazily(task, {*_columns_read(design, example), *named, *extra}, like)


def _predict(
    fit: Any, method: str, keys: dict[str, Any], options: dict[str, Any], batch: Batch
) -> tuple[Any, None]:
    vectors = {label: batch.argument(label, key) for label, key in keys.items()}
    result = getattr(fit, method)(batch.table, **vectors, **options)
    if hasattr(result, "index") and not hasattr(batch.table, "index"):
        result.index += batch.first_row or 0
    return result, None


def _columns_read(design: Any, example: Batch) -> list[str]:
    if not isinstance(design, ArrayDesign):
        from fastreg.data.formula.expressions import columns_in  # loads formulaic and pandas

        variables = *design.formula.variables, *design.formula.offsets
        return [name for variable in variables for name in columns_in(variable.node)]
    if design.named or not is_frame(example.table):
        return list(design.terms)
    return list(Frame(example.table).names)
