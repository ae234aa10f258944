"""Iterative refinement: residuals and their gradient in double length, and the step they give."""

from __future__ import annotations

from typing import Any

from numba import types

from fastreg.kernels.double_double import (
    add_product,
    emit_add_product,
    emit_lane_total,
    emit_two_product,
    emit_two_sum,
    two_sum,
)
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.rows.chunk import (
    BLOCK_ROWS,
    SPARE,
    WEIGHT,
    Chunk,
    Scratch,
    entry_at,
    entry_span,
)
from fastreg.kernels.rows.pack import emit_prefetch_share, pack
from fastreg.kernels.simd import LANES, Code, Register, Value, vectorised

# The block's spare lines, counted back from its end.
_HIGH, _LOW, _RESIDUAL = SPARE, SPARE - 1, SPARE - 2


@vectorised(types.float64)
def _weigh_residuals(
    code: Code, scratch: Any, count: Value, direction: Any, n_dense: Value
) -> Value:
    """Add the dense slots to the residuals, multiply by the weights, and sum the squares."""
    block, n_lines = scratch.block, scratch.block.shape[0]
    squares = Register(code.splat(0.0))
    with code.loop(0, count, LANES) as row:
        emit_prefetch_share(code, scratch.ahead, row / LANES, code.value(BLOCK_ROWS // LANES))
        high, low = (Register(block.load((n_lines - line, row))) for line in (_HIGH, _LOW))
        with code.loop(0, n_dense) as slot:
            factors = block.load((slot, row)), direction[slot]
            high.value, low.value = emit_add_product(code, high.value, low.value, *factors)
        residual, error = emit_two_sum(code, high.value, low.value)
        weight = block.load((n_lines - WEIGHT, row))
        weighted, weighted_error = emit_two_product(code, residual, weight)
        block.store((n_lines - _RESIDUAL, row), residual)
        block.store((n_lines - _HIGH, row), weighted)
        block.store((n_lines - _LOW, row), weighted_error + error * weight)
        squares.value += weighted * residual
    return squares.value.fold()


@vectorised()
def _add_dense_gradient(
    code: Code, block: Any, count: Value, n_dense: Value, gradient: Any
) -> None:
    n_lines = block.shape[0]
    with code.loop(0, n_dense) as slot:
        high, low = Register(code.splat(0.0)), Register(code.splat(0.0))
        with code.loop(0, count, LANES) as row:
            x, residual = block.load((slot, row)), block.load((n_lines - _HIGH, row))
            error = code.math("fmuladd", x, block.load((n_lines - _LOW, row)), low.value)
            high.value, low.value = emit_add_product(code, high.value, error, x, residual)
        total, error = emit_lane_total(code, high.value, low.value)
        gradient[0, slot], rounding = emit_two_sum(code, gradient[0, slot], total)
        gradient[1, slot] += rounding + error


@inner
def _start_residuals(
    chunk: Chunk, offset: int, count: int, direction: ReadVector, block: Matrix
) -> None:
    highs, lows = block[len(block) - _HIGH], block[len(block) - _LOW]
    for i in range(BLOCK_ROWS):
        highs[i], lows[i] = 0.0, 0.0
    for i in range(count if len(chunk.entry_starts) else 0):
        if block[0, i] != 0.0:
            high, low = 0.0, 0.0
            for at in range(*entry_span(chunk, offset + i)):
                slot, value = entry_at(chunk, at)
                high, low = add_product(high, low, value, direction[slot])
            highs[i], lows[i] = high, low


@inner
def _add_sparse_gradient(
    chunk: Chunk, offset: int, count: int, block: Matrix, gradient: Matrix
) -> None:
    highs, lows = block[len(block) - _HIGH], block[len(block) - _LOW]
    for i in range(count):
        if block[0, i] != 0.0:
            for at in range(*entry_span(chunk, offset + i)):
                slot, value = entry_at(chunk, at)
                low = gradient[1, slot] + value * lows[i]
                high, low = add_product(gradient[0, slot], low, value, highs[i])
                gradient[0, slot], gradient[1, slot] = high, low


@kernel
def add_gradient(
    chunk: Chunk,
    zeros: ReadVector,
    direction: ReadVector,
    scratch: Scratch,
    gradient: Matrix,
    residuals: Vector,
) -> tuple[int, float]:
    """Combine each row's unshifted slots by `direction`, rounding only the result.

    Adds the weighted product of these residuals with each slot to the two lines, high and low,
    of `gradient`, and stores them in `residuals` unless that is empty. Returns the chunk's hash
    and the weighted sum of squares.
    """
    block, checksum, sum_sq = scratch.block, 0, 0.0
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, offset = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, zeros, False, scratch)
        _start_residuals(chunk, offset, count, direction, block)
        sum_sq += _weigh_residuals(scratch, count, direction, chunk.n_dense)
        _add_dense_gradient(block, count, chunk.n_dense, gradient)
        if len(chunk.entry_starts):
            _add_sparse_gradient(chunk, offset, count, block, gradient)
        for i in range(count if len(residuals) else 0):
            residuals[offset + i] = block[len(block) - _RESIDUAL, i]
    return checksum, sum_sq


@kernel
def add_gradients(
    chunk: Chunk,
    zeros: ReadVector,
    n_leading: int,
    directions: ReadMatrix,
    scratch: Scratch,
    gradients: Matrix,
    sums_sq: Vector,
) -> int:
    """Like `add_gradient`, for each dense slot from `n_leading` on as the response.

    Each has a line of `directions`, two of `gradients`, and a place in `sums_sq`.
    """
    block, checksum = scratch.block, 0
    highs, lows = block[len(block) - _HIGH], block[len(block) - _LOW]
    unfetched = Scratch(block, scratch.ahead[:0])  # the arithmetic far outlasts the reading
    for row in range(chunk.start, chunk.stop, BLOCK_ROWS):
        count, offset = min(chunk.stop - row, BLOCK_ROWS), row - chunk.start
        checksum += pack(chunk, row, zeros, False, scratch)
        for j in range(len(directions)):
            direction, gradient = directions[j], gradients[2 * j : 2 * j + 2]
            _start_residuals(chunk, offset, count, direction, block)
            response = block[n_leading + j]
            for i in range(count):
                highs[i], rounding = two_sum(highs[i], response[i])
                lows[i] += rounding
            sums_sq[j] += _weigh_residuals(unfetched, count, direction, n_leading)
            _add_dense_gradient(block, count, n_leading, gradient)
            if len(chunk.entry_starts):
                _add_sparse_gradient(chunk, offset, count, block, gradient)
    return checksum


@kernel
def shifted_dot(first: float, direction: ReadVector, shift: ReadVector) -> tuple[float, float]:
    """Return first + direction[1:] @ shift[1:] as a high and a low part."""
    high, low = first, 0.0
    for j in range(1, len(direction)):
        high, low = add_product(high, low, direction[j], shift[j])
    return two_sum(high, low)


@kernel
def take_step(
    parts: ReadMatrix,
    shift: ReadVector,
    basis: Matrix,
    lower: ReadMatrix,
    direction: Vector,
    work: Matrix,
) -> float:
    """Correct `direction` by its gradient, and return the fall in the sum of squares.

    The lines of `parts` add up to the gradient. `direction` makes residuals from the unshifted
    columns; the last line of `basis` is set to make the same ones from the shifted columns.
    `work` has two lines.
    """
    last = len(direction) - 1
    gradient, step = work[0], work[1][: last + 1]
    total, total_error = 0.0, 0.0
    for j in range(last):
        high, low = add_product(0.0, -shift[j] * total_error, -shift[j], total)
        for part in range(len(parts)):
            high, rounding = two_sum(high, parts[part, j])
            low += rounding
        if j == 0:
            total, total_error = two_sum(high, low)
        gradient[j], step[j] = high + low, 0.0
    step[last], fall = 0.0, 0.0
    for j in range(last):
        if lower[j, j] > 0.0:
            effect = 0.0
            for k in range(j + 1):
                effect += basis[j, k] * gradient[k]
            effect /= lower[j, j]
            fall += effect * effect
            for k in range(j + 1):
                step[k] += effect / lower[j, j] * basis[j, k]
    high, low = shifted_dot(direction[0], direction, shift)
    basis[last, 0] = (high - step[0]) + low
    high, low = shifted_dot(-step[0], step, shift)
    direction[0] = (direction[0] + high) + low
    for j in range(1, last):
        direction[j] -= step[j]
        basis[last, j] = direction[j]
    return fall
