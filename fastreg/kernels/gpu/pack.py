"""Copy rows too wide for shared memory into scratch space, from which cuBLAS takes them."""

import math
from typing import Any

import numpy as np
from numba import cuda

from fastreg.kernels.gpu.primitives import WARP, WARPS, index, launchable, wrapped
from fastreg.kernels.gpu.stage import (
    DeviceChunk,
    checked_weight,
    hash_of,
    hash_of_vectors,
    locate,
    read_vectors,
)

_RUN = 16  # rows of a row-major X that are written together
_AT_ONCE = 8  # loads that wait for memory together


@launchable()
def pack(chunk: DeviceChunk, shift: Any, weigh: int, lines: Any, weights: Any, hashes: Any) -> None:
    """Fill a line for each shifted column; a block takes WARP rows.

    If `weigh`, rows are multiplied by the root of their weight and those left out are zero.
    Otherwise those left out have NaN for the constant.
    """
    thread, n_columns = cuda.threadIdx.x, len(chunk.columns)
    down, across = thread % WARP, thread // WARP
    if abs(chunk.X.strides[0]) > abs(chunk.X.strides[1]):
        down, across = thread % _RUN + thread // (_RUN * WARPS) * _RUN, thread // _RUN % WARPS
    place = cuda.blockIdx.x * WARP + down
    row, exists, kept = locate(chunk, place)
    if not exists:
        return
    vectors = y, weight, offset = read_vectors(chunk, row)
    weight, checksum = checked_weight(weight, kept), 0
    scale = math.sqrt(weight) if weigh else 1.0
    values = cuda.local.array(_AT_ONCE, np.float64)
    for first in range(across, n_columns, _AT_ONCE * WARPS):
        for k in range(_AT_ONCE):
            column = chunk.columns[index(min(first + k * WARPS, n_columns - 1))]
            values[k] = chunk.X[index(row), column]
        for k in range(_AT_ONCE):
            column = first + k * WARPS
            if column < n_columns:
                checksum += hash_of(values[k], row, column)
                value = (values[k] - shift[index(column + 1)]) * scale
                lines[index(column + 1), index(place)] = value if kept else 0.0
    if across == 0:
        checksum += hash_of_vectors(vectors, row)
        weights[place] = weight
        lines[0, place] = scale if weigh or kept else math.nan
        if len(chunk.y):
            lines[n_columns + 1, place] = (
                (y - offset - shift[n_columns + 1]) * scale if kept else 0.0
            )
    cuda.atomic.add(hashes, thread, wrapped(checksum))
