"""Residuals and their gradient in double-double, for any number of columns."""

from typing import Any

import numpy as np
from numba import cuda

from fastreg.kernels.double_double import emit_two_sum
from fastreg.kernels.gpu.primitives import (
    THREADS,
    DeviceArray,
    device,
    index,
    launchable,
    two_product,
    wrapped,
)
from fastreg.kernels.gpu.stage import DeviceChunk, hash_of, hash_of_vectors, locate, read_vectors

_two_sum: Any = device(emit_two_sum)  # nothing but operators, so it serves floats too


@device
def _add_product(high: float, low: float, a: float, b: float) -> tuple[float, float]:
    product, product_error = two_product(a, b)
    total, sum_error = _two_sum(None, high, product)
    return total, low + (sum_error + product_error)


@launchable(4)
def add_gradient(
    chunk: DeviceChunk,
    direction: DeviceArray,
    gradient: DeviceArray,
    sums_sq: DeviceArray,
    residuals: DeviceArray,
    hashes: DeviceArray,
) -> None:
    """Add AᵀWr and rᵀWr for r = A @ direction, as the kernel of this name in ols/refine.py does.

    `gradient` starts as zeros, with axes for the block, the slice of its rows, high and low, and
    the column. The number of slices divides THREADS.
    """
    highs = cuda.shared.array(THREADS, np.float64)
    lows = cuda.shared.array(THREADS, np.float64)
    targets = cuda.shared.array(THREADS, np.float64)
    rows = cuda.shared.array(THREADS, np.int64)
    thread, block, n_columns = cuda.threadIdx.x, cuda.blockIdx.x, len(chunk.columns)
    n_slices = gradient.shape[1]
    slice_rows = n_across = THREADS // n_slices
    part, checksum, sum_sq = thread // n_across, 0, 0.0
    for first in range(block * THREADS, chunk.n_rows, cuda.gridDim.x * THREADS):
        row, exists, kept = locate(chunk, first + thread)
        vectors = y, weight, offset = read_vectors(chunk, row)
        high, low = _add_product(direction[0], 0.0, y - offset, direction[n_columns + 1])
        row_hash = hash_of_vectors(vectors, row)
        for column in range(n_columns):
            value: Any = np.float64(chunk.X[index(row), chunk.columns[index(column)]])
            row_hash += hash_of(value, row, column)
            high, low = _add_product(high, low, value, direction[index(column + 1)])
        residual, error = _two_sum(None, high, low)
        high, low = two_product(residual, weight)
        checksum += row_hash if exists else 0
        sum_sq += high * residual if kept else 0.0
        if exists and len(residuals):
            residuals[first + thread] = residual
        cuda.syncthreads()
        highs[thread], lows[thread] = high, low + error * weight
        targets[thread], rows[thread] = y - offset, row if kept else -1
        cuda.syncthreads()
        for slot in range(thread % n_across, n_columns + 2, n_across):
            high, low = gradient[block, part, 0, slot], gradient[block, part, 1, slot]
            for i in range(part * slice_rows, (part + 1) * slice_rows):
                if rows[i] >= 0:
                    value = targets[i] if slot else 1.0
                    if 0 < slot <= n_columns:
                        value = np.float64(chunk.X[index(rows[i]), chunk.columns[index(slot - 1)]])
                    high, low = _add_product(high, low + value * lows[i], value, highs[i])
            gradient[block, part, 0, slot], gradient[block, part, 1, slot] = high, low
    sums_sq[block, thread] = sum_sq
    cuda.atomic.add(hashes, thread, wrapped(checksum))
