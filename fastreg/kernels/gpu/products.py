"""Cross-products of up to WIDEST columns in one read of the rows."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numba.cuda.types import float64

from fastreg.kernels.gpu.primitives import (
    THREADS,
    WARP,
    WARPS,
    Launchable,
    afresh,
    device,
    index,
    launchable,
    matrix_steps,
    wrapped,
)
from fastreg.kernels.gpu.scoring import responder
from fastreg.kernels.gpu.stage import (
    SQUARE,
    DeviceChunk,
    Layout,
    checked_weight,
    hash_of_vectors,
    read_vectors,
    stager,
)

# A block's line of results starts with these, each for every thread; its squares follow.
COUNT, TOTAL, PROBE, REACH = range(4)
N_TALLIES = 4
_MOST_SQUARES = 4  # whose sums a warp should hold in registers


class Plan(NamedTuple):
    """How a block's warps share the squares of the lower triangle, and a tile's rows."""

    n_squares: int
    n_groups: int  # of warps that take the same squares
    n_slices: int  # of the tile's rows
    per_warp: int


def plan(width: int) -> Plan:
    side = width // SQUARE
    n_squares, n_groups = side * (side + 1) // 2, 1
    while n_groups < WARPS and n_squares > n_groups * _MOST_SQUARES:
        n_groups *= 2
    return Plan(n_squares, n_groups, WARPS // n_groups, -(-n_squares // n_groups))


@device
def _as_given(eta: float, y: float, weight: float, settings: Any) -> tuple[float, float, float]:
    return weight, y, math.log(weight) if weight != 1.0 else 0.0


@functools.cache
def products_kernel(layout: Layout, family: tuple[int, int] | None = None) -> Launchable:
    """Return the kernel for this layout. Its squares go row by row through the lower triangle.

    For least squares, COUNT is of the positive weights and TOTAL sums their logarithms.

    For a GLM, `family` is the distribution and the link, and the rows are weighted at the predictor
    that `coef` and the offset make. COUNT then sums the prior weights and TOTAL the deviance; PROBE
    is not zero if a predictor is not finite; and REACH has the largest size in column
    `thread % width`.
    """
    width, n_rows, last, dtype = (
        layout.width,
        layout.n_rows,
        layout.n_columns + 1,
        layout.dtype.type,
    )
    row_step, column_step = layout.steps
    n_squares, n_groups, n_slices, per_warp = plan(width)
    n_values, _, find, fetch, put, wait = stager(layout, in_registers=family is None)
    left, right, step = matrix_steps(layout.capability)
    is_glm, respond = family is not None, responder(*family) if family else _as_given
    weighted, slice_rows, n_sums = layout.weighted or is_glm, n_rows // n_slices, 8 * per_warp
    n_shares, n_watching = THREADS // n_rows, THREADS // width
    row_major, n_terms = layout.row_major, -(-layout.n_columns // n_shares)

    @device
    def multiply(
        tile: Any, scales: Any, top: int, side: int, lane: int, sums: Any, at: int
    ) -> None:
        a = left(tile, top, row_step, column_step, lane)
        for half in range(2):
            b = right(tile, side + 8 * half * column_step, row_step, column_step, lane, scales)
            step(a, b, sums, at + 4 * half)

    @launchable(shared_bytes=8 * layout.tile_size, variant=(layout, family))
    def add_products(
        chunk: DeviceChunk, shift: Any, coef: Any, settings: Any, hashes: Any, out: Any
    ) -> None:
        tile = cuda.shared.array(0, float64)
        values = cuda.shared.array(n_values, dtype) if is_glm else cuda.local.array(n_values, dtype)
        weights = cuda.shared.array(n_rows, np.float64)
        shares = cuda.shared.array(THREADS, np.float64)
        sums = cuda.local.array(n_sums, np.float64)
        tops, sides = cuda.local.array(per_warp, np.uint16), cuda.local.array(per_warp, np.uint16)
        thread, block, stride = cuda.threadIdx.x, cuda.blockIdx.x, cuda.gridDim.x * n_rows
        lane, group, part = thread % WARP, thread // WARP % n_groups, thread // WARP // n_groups
        own_row = thread % n_rows

        for k in range(per_warp):
            square = min(k * n_groups + group, n_squares - 1)
            top = int((math.sqrt(8.0 * square + 1.5) - 1.0) / 2.0)
            start = part * slice_rows * row_step
            tops[k] = start + top * SQUARE * column_step
            sides[k] = start + (square - top * (top + 1) // 2) * SQUARE * column_step
        for k in range(n_sums):
            sums[k] = 0.0
        for at in range(thread, len(tile), THREADS):
            tile[at] = 0.0
        checksum, count, total, probe, reach = 0, 0.0, 0.0, 0.0, 0.0

        first = block * n_rows
        fetch(chunk, first, thread, values)
        vectors = read_vectors(chunk, find(chunk, first, own_row)[0])
        while first < chunk.n_rows:
            cuda.syncthreads()
            checksum += put(chunk, first, afresh(thread), values, shift, tile)
            fetch(chunk, first + stride, afresh(thread), values)
            y, weight, offset = vectors
            eta, own = 0.0, afresh(thread)
            if is_glm:
                i, share = (
                    (own // n_shares, own % n_shares)
                    if row_major
                    else (own % n_rows, own // n_rows)
                )
                cuda.syncthreads()
                for k in range(n_terms):
                    column = 1 + share + k * n_shares
                    if column < last:
                        eta += (
                            tile[index(i * row_step + column * column_step)] * coef[index(column)]
                        )
                if n_shares > 1:
                    shares[index(share * n_rows + i)] = eta
                    cuda.syncthreads()
                    eta = shares[index(own % n_rows)]
            if thread < n_rows:
                row, exists, kept = find(chunk, first, thread)
                checksum += hash_of_vectors(vectors, row) if exists else 0
                weight, target = checked_weight(weight, kept), 0.0
                if is_glm:
                    for share in range(1, n_shares):
                        eta += shares[index(share * n_rows + thread)]
                    eta += coef[0] + offset
                    probe += 0.0 * (eta + y + weight) if kept else 0.0
                elif kept and len(chunk.y):
                    y = target = y - offset - shift[last]
                if weight > 0.0:
                    count += weight if is_glm else 1.0
                    weight, target, tallied = respond(eta, y, weight, settings)
                    total += tallied
                weights[thread] = weight
                tile[index(thread * row_step)] = 1.0 if kept else 0.0
                tile[index(thread * row_step + last * column_step)] = target
            vectors = read_vectors(chunk, find(chunk, first + stride, own_row)[0])
            cuda.syncthreads()
            own = afresh(thread)
            if is_glm and own < n_watching * width:
                for k in range(-(-n_rows // n_watching)):
                    i = min(own // width + k * n_watching, n_rows - 1)
                    size = abs(tile[index(i * row_step + own % width * column_step)])
                    reach = size if (size > reach) & (weights[index(i)] > 0.0) else reach
            lane = afresh(thread) % WARP
            for term in range(0, slice_rows, 4):
                for k in range(per_warp):
                    top, side = int(tops[k]) + term * row_step, int(sides[k]) + term * row_step
                    if weighted:
                        multiply(
                            tile, (weights, part * slice_rows + term), top, side, lane, sums, 8 * k
                        )
                    else:
                        multiply(tile, None, top, side, lane, sums, 8 * k)
            first += stride

        wait()  # for the tile past the end
        cuda.atomic.add(hashes, thread, wrapped(checksum))
        out[block, COUNT * THREADS + thread], out[block, TOTAL * THREADS + thread] = count, total
        out[block, PROBE * THREADS + thread], out[block, REACH * THREADS + thread] = probe, reach
        for turn in range(n_slices):  # one slice at a time, so that the order of sums is fixed
            for k in range(n_sums):
                square, i = k // 8 * n_groups + group, k % 8
                down, across = lane // 4 + (i & 2) * 4, lane % 4 * 2 + (i & 1) + (i & 4) * 2
                cell = index(N_TALLIES * THREADS + (square * SQUARE + down) * SQUARE + across)
                if part == turn and square < n_squares:
                    out[block, cell] = sums[k] + (out[block, cell] if turn else 0.0)
            cuda.syncthreads()

    return add_products
