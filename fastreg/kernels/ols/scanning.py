"""A least-squares fit for each of many columns x, beside the same covariates.

The first k slots are orthonormal: the covariates' axes, and then the response's residual. So each
fit follows from x's products with those and itself. Where x has gaps, the Gram matrix of the axes
loses those rows.
"""

from __future__ import annotations

import math

from numba import types

from fastreg.kernels.jit import Flags, Matrix, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.ols.orthogonalise import LARGEST_SUM_SQ, SMALLEST_SUM_SQ
from fastreg.kernels.rows.chunk import BLOCK_ROWS, WEIGHT, Chunk, Scratch
from fastreg.kernels.rows.gram import add_dense_cross
from fastreg.kernels.rows.pack import pack, up_to
from fastreg.kernels.rows.picking import copy_row
from fastreg.kernels.simd import LANES, Buffer, Code, Register, Value, bits, vectorised
from fastreg.kernels.vectors import subtract

SLOPE, VARIANCE, N_GAPS = range(3)  # of a column's result, in units of the residual's length
_MOST_GROWTH = 1e4  # of rounding, beyond which a column is left to the general solver


@kernel
def first_values(
    chunk: Chunk, n_leading: int, zeros: ReadVector, scratch: Scratch, shift: Vector
) -> None:
    """Give each later slot of `shift` its first value in a row that counts, if one is early."""
    count = min(chunk.stop - chunk.start, 32)
    pack(up_to(chunk, chunk.start + count), chunk.start, zeros, False, scratch)
    weights = scratch.block[len(scratch.block) - WEIGHT]
    for slot in range(n_leading, chunk.n_dense):
        for i in range(count - 1, -1, -1):
            if weights[i] > 0.0 and math.isfinite(scratch.block[slot, i]):
                shift[slot] = scratch.block[slot, i]


@vectorised(types.int64)
def _next_gap(code: Code, values: Buffer, start: Value, count: Value) -> Value:
    """Return the first NaN's place from the vector that holds `start` on, or else `count`."""
    found, stop = Register(count), Register(count)
    row = Register(start & -LANES)
    with code.loop_while(lambda: row.value < stop.value):
        own = values.load(row.value)
        with code.when(bits(~own.equals(own)) > 0):
            found.value = code.select(own.equals(own), count, code.lane_numbers() + row.value).fold(
                lambda a, b: code.math("smin", a, b)
            )
            stop.value = code.value(0)
        row.value += LANES
    return found.value


@inner
def _close_gaps(block: Matrix, slot: int, count: int, axes: Vector, lost: Vector) -> None:
    """Make a column's gaps zero, and add their rows' products to `lost`, and then their count."""
    size, i = len(axes), _next_gap(block[slot], 0, count)
    while i < count:
        block[slot, i] = 0.0
        copy_row(block, i, axes)
        for j in range(size):
            subtract(lost[j * size : (j + 1) * size], -axes[j], axes)
        lost[size * size] += block[0, i] > 0.0
        i = _next_gap(block[slot], i, count)


@kernel
def add_scan_products(
    chunk: Chunk, shift: ReadVector, axes: Vector, scratch: Scratch, cross: Matrix, lost: Matrix
) -> int:
    """Add each later slot's products with the leading ones to `cross`, and with itself last.

    `axes` is space for the k leading slots of a row. `lost` has a row of k² + 1 for each later
    slot, or none if they can have no gaps.
    """
    block, checksum, n_leading = scratch.block, 0, len(axes)
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count = min(chunk.stop - row, BLOCK_ROWS)
        checksum += pack(chunk, row, shift, True, scratch)
        for k in range(len(lost)):
            _close_gaps(block, n_leading + k, count, axes, lost[k])
        add_dense_cross(scratch, count, n_leading, cross, cross[len(cross) - 1])
    return checksum


@kernel
def solve_scan(
    gram: ReadMatrix,
    cross: ReadMatrix,
    lost: ReadMatrix,
    intercept: bool,
    work: Matrix,
    out: Matrix,
    doubtful: Flags,
) -> None:
    """Find each column's slope, and its variance times the residual degrees of freedom.

    `gram` is that of the k leading slots, and `work` is (k + 1, k + 1). A constant gets NaN.
    """
    size = len(gram)
    for column in range(len(out)):
        n_gaps = lost[column, size * size] if len(lost) else 0.0
        for j in range(size):
            work[size, j] = cross[j, size + column]
            for k in range(j + 1 if n_gaps or j == size - 1 else 0):
                work[j, k] = gram[j, k] - (lost[column, j * size + k] if n_gaps else 0.0)
        sum_sq, is_sound = cross[len(cross) - 1, size + column], True
        work[size, size] = sum_sq
        for m in range(1 - intercept, size - 1):
            pivot = work[m, m] if n_gaps else gram[m, m]
            is_sound &= pivot * _MOST_GROWTH > gram[m, m]
            for j in range(m + 1 if n_gaps else size, size + 1):
                for k in range(m + 1 if n_gaps else size, j + 1):
                    work[j, k] -= work[j, m] / pivot * work[k, m]
        left, slope = work[size, size], work[size, size - 1] / work[size, size]
        rss = work[size - 1, size - 1] - slope * work[size, size - 1]
        is_sound &= left * _MOST_GROWTH > sum_sq > SMALLEST_SUM_SQ and rss * _MOST_GROWTH > 1.0
        out[column, SLOPE], out[column, VARIANCE], out[column, N_GAPS] = slope, rss / left, n_gaps
        doubtful[column] = sum_sq != 0.0 and not (is_sound and sum_sq < LARGEST_SUM_SQ)
