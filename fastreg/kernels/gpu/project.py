"""Linear combinations of up to WIDEST columns, and sums of their squares, in one read."""

import functools
import math
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.types import float64

from fastreg.kernels.gpu.primitives import (
    THREADS,
    WARP,
    WARPS,
    Launchable,
    afresh,
    index,
    launchable,
    matrix_steps,
    wrapped,
)
from fastreg.kernels.gpu.stage import (
    SQUARE,
    DeviceChunk,
    Layout,
    hash_of_vectors,
    read_vectors,
    stager,
)

GROUP = 8  # directions that a warp takes at once


@functools.cache
def project_kernel(layout: Layout) -> Launchable:
    """Return the kernel for this layout.

    `directions` is flat, with a GROUP's values for each column in turn, and then the next group.
    `extents` tells how many columns each group uses. The first `n_linear` directions fill lines
    of `out`; another line, if it has one, gets the squares of the rest.
    """
    width, n_rows, last, dtype = (
        layout.width,
        layout.n_rows,
        layout.n_columns + 1,
        layout.dtype.type,
    )
    row_step, column_step = layout.steps
    n_values, place_of, find, fetch, put, wait = stager(layout)
    left, right, step = matrix_steps(layout.capability)
    # A warp takes WARP rows, and shares their groups of directions with other warps.
    n_down = n_rows // WARP
    n_sharing, strip = WARPS // n_down, n_rows + 4

    squares_size = 4 * n_sharing * strip

    @launchable(shared_bytes=8 * layout.tile_size, variant=layout)
    def project(
        chunk: DeviceChunk,
        shift: Any,
        directions: Any,
        extents: Any,
        n_linear: int,
        out: Any,
        hashes: Any,
    ) -> None:
        tile, values = cuda.shared.array(0, float64), cuda.shared.array(n_values, dtype)
        squares = cuda.shared.array(squares_size, np.float64)
        sums, own = cuda.local.array(8, np.float64), cuda.local.array(4, np.float64)
        thread, stride = cuda.threadIdx.x, cuda.gridDim.x * n_rows
        own_row, checksum = thread % n_rows, 0
        for at in range(thread, len(tile), THREADS):
            tile[at] = 0.0
        cuda.syncthreads()

        first = cuda.blockIdx.x * n_rows
        fetch(chunk, first, thread, values)
        vectors = read_vectors(chunk, find(chunk, first, own_row)[0])
        while first < chunk.n_rows:
            checksum += put(chunk, first, afresh(thread), values, shift, tile)
            row, exists, kept = find(chunk, first, own_row)
            if thread < n_rows:
                checksum += hash_of_vectors(vectors, row) if exists else 0
                target = vectors[0] - vectors[2] - shift[last] if len(chunk.y) else 0.0
                tile[index(thread * row_step)] = 1.0 if kept else math.nan
                tile[index(thread * row_step + last * column_step)] = target
            cuda.syncthreads()
            fetch(chunk, first + stride, afresh(thread), values)
            vectors = read_vectors(chunk, find(chunk, first + stride, own_row)[0])
            warp, lane = afresh(thread) // WARP, afresh(thread) % WARP
            top, turn = warp % n_down * WARP, warp // n_down
            own[0] = own[1] = own[2] = own[3] = 0.0
            for lap in range(0, len(extents), n_sharing):
                # Laps run to and fro, which evens out the groups of a triangle.
                group = lap + (n_sharing - 1 - turn if lap // n_sharing % 2 else turn)
                if group >= len(extents):
                    break
                for i in range(8):
                    sums[i] = 0.0
                for column in range(0, extents[index(group)] if width > SQUARE else SQUARE, 8):
                    for ahead in range(0, 8, 4):
                        term = column + ahead
                        b = right(directions, (group * width + term) * GROUP, GROUP, 1, lane, None)
                        for half in range(2):
                            at = term * column_step + (top + half * SQUARE) * row_step
                            step(left(tile, at, column_step, row_step, lane), b, sums, 4 * half)
                own_lane = afresh(thread) % WARP
                for j in range(2):
                    line = group * GROUP + own_lane % 4 * 2 + j
                    if line >= n_linear:
                        for i in range(4):
                            own[i] += sums[2 * i + j] * sums[2 * i + j]
                    else:
                        for i in range(4):
                            place = place_of(chunk, first, top + 8 * i + own_lane // 4)
                            if first <= place < chunk.n_rows:
                                out[index(line), index(place)] = sums[2 * i + j]
            for i in range(4):
                squares[index((turn * 4 + lane % 4) * strip + top + 8 * i + lane // 4)] = own[i]
            cuda.syncthreads()
            if thread < n_rows and exists and len(out) > n_linear:
                total = 0.0
                for i in range(4 * n_sharing):
                    total += squares[index(i * strip + thread)]
                out[index(n_linear), index(place_of(chunk, first, thread))] = total
            first += stride
        wait()  # for the tile past the end
        cuda.atomic.add(hashes, thread, wrapped(checksum))

    return project
