"""Copy shifted rows into scratch space, for cuBLAS or to be given other weights."""

import math

import numpy as np
from numba import cuda

from fastreg.kernels.gpu.primitives import (
    WARP,
    WARPS,
    DeviceArray,
    device,
    index,
    launchable,
    value_at,
    wrapped,
)
from fastreg.kernels.gpu.stage import (
    DeviceChunk,
    hash_of,
    hash_of_vectors,
    locate,
    read_vectors,
)
from fastreg.kernels.rows.fold_gram import fold_of

_AT_ONCE = 8  # loads that wait for memory together
_STEP = _AT_ONCE * WARPS  # columns
_SQUARE_SIZE = _STEP * (WARP + 1)  # the gap spreads a warp over all banks


@launchable(4)
def pack(chunk: DeviceChunk, shift: DeviceArray, out: DeviceArray, hashes: DeviceArray) -> None:
    """Fill row j of `out` with shifted column j; a block takes WARP rows at a time.

    Rows that are left out are zero, with NaN for the constant.
    """
    turned = cuda.shared.array(_SQUARE_SIZE, np.float64)
    rows = cuda.shared.array(WARP, np.int64)
    values = cuda.local.array(_AT_ONCE, np.float64)
    thread, n_columns, checksum = cuda.threadIdx.x, len(chunk.columns), 0
    warp, lane = thread // WARP, thread % WARP
    row_major = abs(chunk.X.strides[0]) > abs(chunk.X.strides[1])
    for top in range(cuda.blockIdx.x * WARP, chunk.n_rows, cuda.gridDim.x * WARP):
        place = top + lane
        row, exists, kept = locate(chunk, place)
        vectors = y, _, offset = read_vectors(chunk, row)
        if warp == 0:
            rows[lane] = row
        cuda.syncthreads()
        for first in range(0, n_columns, _STEP):
            if row_major:  # read along the rows, and turn the values in shared memory
                along, down = thread % _STEP, thread // _STEP * _AT_ONCE
                source = chunk.columns[index(min(first + along, n_columns - 1))]
                for k in range(_AT_ONCE):
                    values[k] = value_at(chunk.X, rows[index(down + k)], source)
                cuda.syncthreads()
                for k in range(_AT_ONCE):
                    turned[index(along * (WARP + 1) + down + k)] = values[k]
                cuda.syncthreads()
                for k in range(_AT_ONCE):
                    values[k] = turned[index((warp + k * WARPS) * (WARP + 1) + lane)]
            else:
                for k in range(_AT_ONCE):
                    source = chunk.columns[index(min(first + warp + k * WARPS, n_columns - 1))]
                    values[k] = value_at(chunk.X, row, source)
            for k in range(_AT_ONCE):
                column = first + warp + k * WARPS
                if exists and column < n_columns:
                    checksum += hash_of(values[k], row, column)
                    value = values[k] - shift[index(column + 1)]
                    out[index(column + 1), index(place)] = value if kept else 0.0
        if exists and warp == 0:
            checksum += hash_of_vectors(vectors, row)
            out[0, place] = 1.0 if kept else math.nan
            if len(chunk.y):
                target = y - offset - shift[n_columns + 1]
                out[n_columns + 1, place] = target if kept else 0.0
    cuda.atomic.add(hashes, thread, wrapped(checksum))


_fold_of = device(fold_of)


@launchable()
def deal_rows(seed: int, rows: DeviceArray) -> None:
    """Fill a table by tile, fold and place in the tile. The last rows may lie past the end."""
    (n_tiles, n_folds, tile_rows), hand = rows.shape, cuda.grid(1)
    if hand < n_tiles * tile_rows:
        tile, place = hand // tile_rows, hand % tile_rows
        fold = _fold_of(hand * n_folds, n_folds, seed)
        for row in range(hand * n_folds, (hand + 1) * n_folds):
            rows[tile, fold, place] = row
            fold = fold + 1 if fold + 1 < n_folds else 0
