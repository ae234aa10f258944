"""The Gram matrix ZᵀWZ of up to WIDEST columns, in one read of the rows."""

import functools
import math

import numpy as np
from numba import cuda
from numba.cuda.types import float64

from fastreg.kernels.gpu.gpu_families import responder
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
    WIDEST,
    DeviceChunk,
    TileLayout,
    checked_weight,
    hash_of_vectors,
    read_vectors,
    stager,
)

# Where the parts of a block's row of results start, in units of THREADS.
COUNT, TOTAL, PROBE, REACH, SQUARES = 0, 1, 2, 3, 5


def squares_of(width: int) -> tuple[int, int]:
    """Return how many strips of SQUARE columns there are, and how many each is multiplied by.

    A warp takes a strip times itself and those that follow it, going round. That covers the
    symmetric matrix with the same code for every warp, and each strip is read once for them all.
    """
    side = width // SQUARE
    return side, side // 2 + 1


@device
def _as_given(
    eta: float, y: float, weight: float, settings: DeviceArray
) -> tuple[float, float, float]:
    return weight, y, math.log(weight) if weight != 1.0 else 0.0


@functools.cache
def products_kernel(layout: TileLayout, family: tuple[int, int] | None = None) -> Launchable:
    """Return the kernel for this layout. It takes `one_in` so many tiles of rows.

    For least squares, COUNT is of the positive weights and TOTAL sums their logarithms.

    For a GLM, `family` is the distribution and the link, and the rows are weighted at the predictor
    that `coef` and the offset make. COUNT then sums the prior weights and TOTAL the deviance; PROBE
    is not zero if a predictor is not finite; and REACH has four values for each column, the largest
    of which is its largest size. `working`, unless empty, gets the working weights.
    """
    width, n_rows, last = layout.width, layout.n_rows, layout.n_columns + 1
    (row_step, column_step), dtype = layout.steps, layout.dtype.type
    side, n_squares = squares_of(width)
    n_slices = 2 ** (WARPS // side).bit_length() // 2  # of a tile's rows, for spare warps
    is_glm, respond = family is not None, responder(*family) if family else _as_given
    in_registers = layout.capability < 8 or (not is_glm and width < WIDEST)
    n_values, _, find, fetch, put, wait = stager(layout, in_registers)
    read, pair, step = matrix_steps(layout.capability)
    weighted, slice_rows, n_sums = layout.weighted or is_glm, n_rows // n_slices, 8 * n_squares
    n_shares = THREADS // n_rows
    row_major, n_terms = layout.row_major, -(-layout.n_columns // n_shares)

    @device
    def multiply(
        tile: DeviceArray, weights: DeviceArray, thread: int, sums: DeviceArray, reach: DeviceArray
    ) -> None:
        """Add a warp's squares for one tile."""
        lane, strip, part = thread % WARP, thread // WARP % side, thread // WARP // side
        if part >= n_slices:
            return
        for turn in range(slice_rows // 4):
            row = part * slice_rows + 4 * turn
            at = row * row_step + strip * SQUARE * column_step
            top = read(tile, at, row_step, column_step, lane)
            bottom = read(tile, at + 8 * column_step, row_step, column_step, lane)
            if is_glm:
                at += lane % 4 * row_step + lane // 4 * column_step
                for half in range(2):
                    size = abs(tile[index(at + 8 * half * column_step)])
                    is_further = (size > reach[half]) & (weights[index(row + lane % 4)] > 0.0)
                    reach[half] = size if is_further else reach[half]
            if weighted:
                own = pair(top, bottom, (weights, row), lane)
            else:
                own = pair(top, bottom, None, lane)
            step(own, top, sums, 0, lane)
            step(own, bottom, sums, 4, lane)
            for k in range(1, n_squares):
                if 2 * k < side or strip < k:  # strips that face each other meet only once
                    other = strip + k - (side if strip + k >= side else 0)
                    for half in range(2):
                        at = row * row_step + (other * SQUARE + 8 * half) * column_step
                        right = read(tile, at, row_step, column_step, lane)
                        step(own, right, sums, 8 * k + 4 * half, lane)

    @launchable(shared_bytes=8 * layout.tile_size, variant=(layout, family))
    def add_products(
        chunk: DeviceChunk,
        shift: DeviceArray,
        coef: DeviceArray,
        settings: DeviceArray,
        one_in: int,
        working: DeviceArray,
        hashes: DeviceArray,
        out: DeviceArray,
    ) -> None:
        tile = cuda.shared.array(0, float64)
        if in_registers:
            values = cuda.local.array(n_values, dtype)
        else:
            values = cuda.shared.array(n_values, dtype)
        weights = cuda.shared.array(n_rows, np.float64)
        shares = cuda.shared.array(THREADS, np.float64)
        sums, reach = cuda.local.array(n_sums, np.float64), cuda.local.array(2, np.float64)
        thread, block, stride = cuda.threadIdx.x, cuda.blockIdx.x, cuda.gridDim.x * n_rows * one_in
        own_row = thread % n_rows

        for k in range(n_sums):
            sums[k] = 0.0
        for at in range(thread, len(tile), THREADS):
            tile[at] = 0.0
        checksum, count, total, probe, reach[0], reach[1] = 0, 0.0, 0.0, 0.0, 0.0, 0.0

        first = block * n_rows * one_in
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
                if exists and not chunk.first_column:
                    checksum += hash_of_vectors(vectors, row)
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
                if is_glm and exists and len(working):
                    working[index(row)] = weight
                tile[index(thread * row_step)] = 1.0 if kept else 0.0
                tile[index(thread * row_step + last * column_step)] = target
            vectors = read_vectors(chunk, find(chunk, first + stride, own_row)[0])
            cuda.syncthreads()
            multiply(tile, weights, afresh(thread), sums, reach)
            first += stride

        wait()  # for the tile past the end
        cuda.atomic.add(hashes, thread, wrapped(checksum))
        out[block, COUNT * THREADS + thread], out[block, TOTAL * THREADS + thread] = count, total
        out[block, PROBE * THREADS + thread] = probe
        lane, strip, part = thread % WARP, thread // WARP % side, thread // WARP // side
        for turn in range(n_slices):  # one slice at a time, so that the order of sums is fixed
            if part == turn:
                for half in range(2):
                    cell = index(REACH * THREADS + (strip * 2 + half) * WARP + lane)
                    out[block, cell] = max(reach[half], out[block, cell])
                for k in range(n_sums):
                    square, i = strip * n_squares + k // 8, k % 8
                    down, across = lane // 4 + (i & 2) * 4, lane % 4 * 2 + (i & 1) + (i & 4) * 2
                    cell = index(SQUARES * THREADS + (square * SQUARE + down) * SQUARE + across)
                    out[block, cell] += sums[k]
            cuda.syncthreads()

    return add_products


def padded_panel(panel: int) -> int:
    """The warps lie 2 by 4, and each takes a number of squares by as many half squares."""
    return -(-panel // (2 * SQUARE)) * 2 * SQUARE


@functools.cache
def crossed_kernel(layout: TileLayout) -> Launchable:
    """Return the kernel for a layout whose columns are two panels of one width.

    `columns` and `shifts` are those of each pair of panels, end to end. Blocks take the pairs in
    turn, and each fills a padded square of `out` from its share of the rows.
    """
    n_rows, panel, dtype = layout.n_rows, layout.n_columns // 2, layout.dtype.type
    (row_step, column_step), weighted = layout.steps, layout.weighted
    count = padded_panel(panel) // (2 * SQUARE)
    n_values, _, find, fetch, put, _ = stager(layout, in_registers=True)
    read, pair, step = matrix_steps(layout.capability)
    # Padding may lie past the tile's columns. Its products are never used.
    weights_at = max(layout.tile_size, n_rows * row_step + 2 * (panel + SQUARE + 1) * column_step)
    size, n_sums = weights_at + n_rows, 4 * count * count

    @device
    def corner(thread: int) -> tuple[int, int]:
        """Return where a warp's part starts in each panel."""
        return thread // (4 * WARP) * count * SQUARE, thread // WARP % 4 * count * 8

    @device
    def multiply(tiles: DeviceArray, start: int, thread: int, sums: DeviceArray) -> None:
        lane, (left, right) = thread % WARP, corner(thread)
        for turn in range(n_rows // 4):
            row = start + 4 * turn * row_step
            for i in range(count):
                at = row + (1 + left + i * SQUARE) * column_step
                top = read(tiles, at, row_step, column_step, lane)
                bottom = read(tiles, at + 8 * column_step, row_step, column_step, lane)
                if weighted:
                    own = pair(top, bottom, (tiles, start + weights_at + 4 * turn), lane)
                else:
                    own = pair(top, bottom, None, lane)
                for j in range(count):
                    at = row + (1 + panel + right + 8 * j) * column_step
                    other = read(tiles, at, row_step, column_step, lane)
                    step(own, other, sums, 4 * (i * count + j), lane)

    @launchable(1, shared_bytes=16 * size, variant=layout)
    def add_crossed(
        whole: DeviceChunk, columns: DeviceArray, shifts: DeviceArray, out: DeviceArray
    ) -> None:
        tiles = cuda.shared.array(0, float64)  # two: one is filled while the other is multiplied
        values, sums = cuda.local.array(n_values, dtype), cuda.local.array(n_sums, np.float64)
        thread, block = cuda.threadIdx.x, cuda.blockIdx.x
        n_pairs = len(columns) // (2 * panel)
        own, stride = block % n_pairs, cuda.gridDim.x // n_pairs * n_rows
        chunk = DeviceChunk(whole.X, columns[own * 2 * panel :], *whole[2:])
        shift = shifts[own * (2 * panel + 1) :]
        for k in range(n_sums):
            sums[k] = 0.0

        first, filling, is_ready = block // n_pairs * n_rows, 0, False
        fetch(chunk, first, thread, values)
        weight = read_vectors(chunk, find(chunk, first, thread % n_rows)[0])[1]
        while first < chunk.n_rows + stride:
            # Of two warps that share a tensor core, one multiplies first and the other last.
            for turn in range(2):
                if turn == thread // (THREADS // 2):
                    put(chunk, first, afresh(thread), values, shift, tiles[filling:])
                    fetch(chunk, first + stride, afresh(thread), values)
                    if weighted and thread < n_rows:
                        kept = find(chunk, first, thread)[2]
                        tiles[index(filling + weights_at + thread)] = checked_weight(weight, kept)
                        weight = read_vectors(chunk, find(chunk, first + stride, thread)[0])[1]
                elif is_ready:
                    multiply(tiles, size - filling, afresh(thread), sums)
            cuda.syncthreads()
            first, filling, is_ready = first + stride, size - filling, True

        lane, (left, right) = thread % WARP, corner(thread)
        down, across = left + lane // 4, right + lane % 4 * 2
        for i in range(count):
            for j in range(count):
                for k in range(4):
                    row, column = down + i * SQUARE + k // 2 * 8, across + 8 * j + k % 2
                    out[block, index(row), index(column)] = sums[4 * (i * count + j) + k]

    return add_crossed
