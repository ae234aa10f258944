"""Products between two panels of columns, for data too wide for `products_kernel`."""

import functools
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.types import float64

from fastreg.kernels.gpu.primitives import (
    THREADS,
    WARP,
    Launchable,
    afresh,
    device,
    index,
    launchable,
    matrix_steps,
)
from fastreg.kernels.gpu.stage import (
    SQUARE,
    DeviceChunk,
    Layout,
    checked_weight,
    read_vectors,
    stager,
)


def padded_panel(panel: int) -> int:
    """The warps lie 2 by 4, and each takes a number of squares by as many half squares."""
    return -(-panel // (2 * SQUARE)) * 2 * SQUARE


@functools.cache
def crossed_kernel(layout: Layout) -> Launchable:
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
    def multiply(tiles: Any, start: int, thread: int, sums: Any) -> None:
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
    def add_crossed(whole: DeviceChunk, columns: Any, shifts: Any, out: Any) -> None:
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
