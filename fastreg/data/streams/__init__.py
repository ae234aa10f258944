"""Data that comes a chunk at a time: from files, from a function, or from a Dask cluster."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastreg.data.frames import is_frame
from fastreg.data.storage import is_dask, not_for_streams, stream_kind
from fastreg.data.streams.sequential import Chunks, FunctionStream, IteratorStream, LazyFrameStream
from fastreg.data.streams.stream import Batch, Stream, StreamFrame

__all__ = [
    "Batch",
    "Stream",
    "StreamFrame",
    "as_stream",
    "computed",
    "refuse_streams",
]


_READERS: dict[str, Callable[[Any], Stream]] = {
    "query": LazyFrameStream,
    "iterator": IteratorStream,
    "function": FunctionStream,
}


def as_stream(data: Any) -> Stream | None:
    """Wrap data that is not in memory as a whole, without reading any. Other data gives None."""
    if type(data) is np.ndarray or data is None:
        return None
    if is_frame(data):
        if isinstance(data, dict) and "dask" in sys.modules and any(map(is_dask, data.values())):
            raise not_for_streams("A dict of columns")
        return None
    if isinstance(data, Stream):
        return data
    kind = stream_kind(data)
    if kind == "dask":
        from fastreg.data.streams.cluster import dask_stream  # loads Dask

        return dask_stream(data)
    if kind == "dataset":
        from fastreg.data.streams.dataset import DatasetStream  # loads Arrow

        return DatasetStream(data)
    if kind is not None:
        return _READERS[kind](data)
    return data._as_stream() if hasattr(type(data), "_as_stream") else None


def computed(vector: Any) -> Any:
    """Bring a lazy vector into memory: a Dask one, or a stream's results for each row."""
    is_lazy = isinstance(vector, Chunks) or (is_dask(vector) and vector.ndim == 1)
    return vector.compute() if is_lazy else vector


def refuse_streams(what: str, *values: object) -> None:
    """Raise, before anything is read, if one of these is a stream."""
    for value in values:
        if (stream := as_stream(value)) is not None:
            stream.refuse(what)
