"""Linear combinations of up to WIDEST columns, and sums of their squares, in one read."""

import functools
import math

import numpy as np
from numba import cuda
from numba.cuda.types import float64

from fastreg.kernels.gpu.primitives import (
    THREADS,
    WARP,
    WARPS,
    DeviceArray,
    Launchable,
    afresh,
    device,
    index,
    launchable,
    matrix_steps,
    wrapped,
)
from fastreg.kernels.gpu.stage import (
    SQUARE,
    DeviceChunk,
    TileLayout,
    hash_of_vectors,
    read_vectors,
    stager,
)

GROUP = 16  # directions that a warp takes at once


@functools.cache
def project_kernel(layout: TileLayout) -> Launchable:
    """Return the kernel for this layout.

    `directions` is flat: by group, run of four columns, half of the group, column and direction.
    `extents` tells how many columns each group uses. The first `n_linear` directions fill rows
    of `out`; another row, if it has one, gets the squares of the rest.
    """
    width, n_rows, last = layout.width, layout.n_rows, layout.n_columns + 1
    (row_step, column_step), dtype = layout.steps, layout.dtype.type
    in_registers = layout.capability < 8
    n_values, place_of, find, fetch, put, wait = stager(layout, in_registers)
    read, pair, step = matrix_steps(layout.capability)
    # A warp takes WARP rows, and shares their groups of directions with other warps.
    n_down = n_rows // WARP
    n_sharing, strip = WARPS // n_down, n_rows + 4
    squares_size, middle = 4 * n_sharing * strip, n_sharing // 2

    @device
    def multiply(
        tile: DeviceArray,
        top: int,
        directions: DeviceArray,
        group: int,
        extent: int,
        lane: int,
        sums: DeviceArray,
    ) -> None:
        """Fill `sums` with WARP rows from `top` on, times a group of directions."""
        for i in range(16):
            sums[i] = 0.0
        column = 0
        while column < extent:
            for ahead in range(2):
                term = column + 4 * ahead
                at = (group * width + term) * GROUP
                early = read(directions, at, 8, 1, lane)
                late = read(directions, at + 32, 8, 1, lane)
                for half in range(2):
                    at = term * column_step + (top + half * SQUARE) * row_step
                    upper = read(tile, at, column_step, row_step, lane)
                    lower = read(tile, at + 8 * row_step, column_step, row_step, lane)
                    step(pair(upper, lower, None, lane), early, sums, 4 * half, lane)
                    step(pair(upper, lower, None, lane), late, sums, 8 + 4 * half, lane)
            column += 8

    @launchable(shared_bytes=8 * layout.tile_size, variant=layout)
    def project(
        chunk: DeviceChunk,
        shift: DeviceArray,
        directions: DeviceArray,
        extents: DeviceArray,
        n_linear: int,
        out: DeviceArray,
        hashes: DeviceArray,
    ) -> None:
        tile = cuda.shared.array(0, float64)
        if in_registers:
            values = cuda.local.array(n_values, dtype)
        else:
            values = cuda.shared.array(n_values, dtype)
        squares = cuda.shared.array(squares_size, np.float64)
        sums, own = cuda.local.array(16, np.float64), cuda.local.array(4, np.float64)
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
                if exists and not chunk.first_column:
                    checksum += hash_of_vectors(vectors, row)
                target = vectors[0] - vectors[2] - shift[last] if len(chunk.y) else 0.0
                tile[index(thread * row_step)] = 1.0 if kept else math.nan
                tile[index(thread * row_step + last * column_step)] = target
            cuda.syncthreads()
            fetch(chunk, first + stride, afresh(thread), values)
            vectors = read_vectors(chunk, find(chunk, first + stride, own_row)[0])
            warp, lane = afresh(thread) // WARP, afresh(thread) % WARP
            top, turn = warp % n_down * WARP, warp // n_down
            own[0] = own[1] = own[2] = own[3] = 0.0
            # Warps that share a tensor core take a long group and a short one, of a triangle.
            group = turn if turn < middle else n_sharing + middle - 1 - turn
            while group < len(extents):
                extent = extents[index(group)] if width > SQUARE else SQUARE
                multiply(tile, top, directions, group, extent, lane, sums)
                for k in range(4):
                    result, at = (
                        group * GROUP + k // 2 * 8 + lane % 4 * 2 + k % 2,
                        k // 2 * 8 + k % 2,
                    )
                    if result >= n_linear:
                        for i in range(4):
                            own[i] += sums[at + 2 * i] * sums[at + 2 * i]
                    else:
                        place = place_of(chunk, first, top + afresh(thread) % WARP // 4)
                        for i in range(4):
                            if first <= place + 8 * i < chunk.n_rows:
                                out[index(result), index(place + 8 * i)] = sums[at + 2 * i]
                group += n_sharing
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
