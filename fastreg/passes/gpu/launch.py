"""Handing rows to CUDA kernels, on the caller's device and stream."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from fastreg.data.parts import Floats, Integers
from fastreg.data.rows import Rows
from fastreg.kernels.gpu.assembly import flatten, machine_code
from fastreg.kernels.gpu.primitives import THREADS, Launchable
from fastreg.kernels.gpu.stage import WIDEST, DeviceChunk, TileLayout

_SCRATCH_SHARE = 16  # a piece's temporaries take this fraction of X's bytes, within two limits
_LEAST_SCRATCH, _MOST_SCRATCH = 2**20, 2**26  # values
_WORTH_PINNING = range(2**16, 2**23)  # values; more would lock up too much memory
NO_VALUES = cupy.empty(0)
_ABSENT = dict.fromkeys(("y", "weights", "offset"), NO_VALUES)
_ABSENT |= {"keep": cupy.empty(0, bool), "listed": cupy.empty(0, np.int64)}


@functools.cache
def _hardware(device_id: int) -> tuple[int, int]:
    """Return a device's major compute capability and its number of processors."""
    device = cupy.cuda.Device(device_id)
    return int(device.compute_capability[:-1]), device.attributes["MultiProcessorCount"]


def layout_of(chunk: DeviceChunk) -> TileLayout:
    X, capability = chunk.X, _hardware(chunk.X.device.id)[0]
    row_major = min(X.shape) > 1 and abs(X.strides[0]) > abs(X.strides[1])
    layout = TileLayout(
        len(chunk.columns), X.dtype, row_major, False, len(chunk.weights) > 0, capability
    )
    is_whole = not (len(chunk.keep) or len(chunk.listed))
    return layout._replace(plain=is_whole and chunk.n_rows >= layout.n_rows)


def resident_blocks(kernel: Launchable, n_tiles: int, n_waves: int = 1) -> int:
    """Return as many blocks as can run in so many waves, or as there is work for."""
    return min(n_tiles, n_waves * kernel.resident * _hardware(cupy.cuda.Device().id)[1])


@functools.cache
def _compiled(kernel: Launchable, keys: tuple[Any, ...], device_id: int) -> Any:
    module = cupy.cuda.function.Module()
    module.load(machine_code(kernel, keys, device_id))
    function = module.get_function(kernel.function.__name__)
    most_shared = cupy.cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    cupy.cuda.driver.funcSetAttribute(function.ptr, most_shared, kernel.shared_bytes)
    return function


def _queue(kernel: Launchable, n_blocks: int, arguments: tuple[Any, ...]) -> None:
    """Launch through CuPy, since numba's own launch takes a millisecond for this many arrays."""
    values: list[Any] = []
    keys = tuple(flatten(argument, values) for argument in arguments)
    function = _compiled(kernel, keys, cupy.cuda.Device().id)
    function((n_blocks,), (THREADS,), tuple(values), shared_mem=kernel.shared_bytes)


def launch(kernel: Launchable, n_blocks: int, *arguments: Any) -> None:
    """Queue a kernel on the current stream. Its scalar arguments are integers."""
    _queue(kernel, n_blocks, arguments)


def matrix_to_host(matrix: Any) -> Floats:
    """Copy a summary, by way of CuPy's pinned pool if it is large enough to gain."""
    if matrix.size not in _WORTH_PINNING:
        return matrix.get()
    import cupyx

    return cupy.ascontiguousarray(matrix).get(out=cupyx.empty_pinned(matrix.shape))


def new_hashes() -> Any:
    return cupy.zeros(THREADS, np.int64)


def verify(rows: Rows, hashes: Any) -> None:
    rows.verify(int(hashes.get().sum()))


@functools.lru_cache(maxsize=16)
def _all_columns(count: int, device_id: int) -> Any:
    columns = cupy.arange(count, dtype=np.uint32)
    cupy.cuda.get_current_stream().synchronize()  # other streams will read it
    return columns


def chunk_of(X: Any, columns: Any = None, **vectors: Any) -> DeviceChunk:
    """Describe all rows of X. A vector that is not given, or is None, is absent."""
    fields = _ABSENT | {name: vector for name, vector in vectors.items() if vector is not None}
    columns = (
        _all_columns(X.shape[1], X.device.id)
        if columns is None
        else cupy.asarray(columns, np.uint32)
    )
    return DeviceChunk(X, columns, **fields, start=0, n_rows=len(X), first_column=0)


def whole(rows: Rows) -> DeviceChunk:
    """Describe all the rows. Several parts are views of one matrix, which is read as one."""
    views: list[Any] = [part.values for part in rows.predictors]
    vectors = {"y": rows.response, "weights": rows.weights, "keep": rows.placed_keep}
    if rows.response is not None:
        vectors["offset"] = rows.offset
    if len(views) < 2:
        return chunk_of(views[0] if views else cupy.empty((rows.n_rows, 0)), **vectors)
    addresses = np.array([view.__cuda_array_interface__["data"][0] for view in views])
    first, step = views[0], next((view.strides[1] for view in views if view.shape[1] > 1), 0)
    step = int(np.gcd.reduce([step, *(addresses - addresses[0])])) * (
        -1 if addresses[1] < addresses[0] else 1
    )
    columns = np.concatenate(
        [
            (address - addresses[0] + np.arange(view.shape[1]) * view.strides[1]) // (step or 1)
            for address, view in zip(addresses, views, strict=True)
        ]
    )
    shape, strides = (rows.n_rows, int(columns.max()) + 1), (first.strides[0], step)
    return chunk_of(cupy.lib.stride_tricks.as_strided(first, shape, strides), columns, **vectors)


def listing(chunk: DeviceChunk, listed: Any) -> DeviceChunk:
    """Describe only the listed rows."""
    return chunk._replace(listed=listed, n_rows=len(listed))


def size_of(chunk: DeviceChunk) -> int:
    """Return the number of columns, with the constant and any response."""
    return 1 + len(chunk.columns) + bool(len(chunk.y))


def is_narrow(chunk: DeviceChunk) -> bool:
    """Say whether the fused kernels can take this many columns."""
    return len(chunk.columns) + 2 <= WIDEST


def panels(chunk: DeviceChunk) -> Iterator[tuple[Integers, DeviceChunk]]:
    """Cut the columns into narrow chunks, each with the constant and any response.

    With each come its columns' positions. Only the last may have fewer than the first.
    """
    n_columns = len(chunk.columns)
    step = -(-n_columns // -(-n_columns // (WIDEST - 2)))
    for first in range(0, n_columns, step):
        stop = min(first + step, n_columns)
        positions = np.array(
            [0, *range(first + 1, stop + 1), *range(n_columns + 1, size_of(chunk))]
        )
        yield positions, chunk._replace(columns=chunk.columns[first:stop], first_column=first)


def pieces(chunk: DeviceChunk, made_per_row: int) -> Iterator[tuple[slice, DeviceChunk]]:
    """Cut a chunk so that the temporary values made for each piece stay few."""
    share = chunk.n_rows * size_of(chunk) * chunk.X.itemsize // (8 * _SCRATCH_SHARE)
    room = min(max(share, _LEAST_SCRATCH), _MOST_SCRATCH)
    step = max(room // made_per_row // THREADS, 1) * THREADS
    for first in range(0, chunk.n_rows, step):
        span = slice(first, min(first + step, chunk.n_rows))
        listed = chunk.listed[span] if len(chunk.listed) else chunk.listed
        yield (
            span,
            chunk._replace(listed=listed, start=chunk.start + first, n_rows=span.stop - first),
        )
