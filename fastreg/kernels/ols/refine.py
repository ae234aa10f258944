"""Iterative refinement of least squares, with residuals and gradient in double-double.

A step is β += (XᵀWX)⁻¹XᵀW(y − Xβ), by the Cholesky factor already at hand (Björck 1996). A
*direction* is [−β, 1], whose product with a row of [X, y] is its residual.
"""

from __future__ import annotations

from numba import types

from fastreg.kernels.double_double import (
    add_product,
    emit_add_product,
    emit_lane_total,
    emit_two_product,
    emit_two_sum,
    two_sum,
)
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, Vector, inlined, inner, kernel
from fastreg.kernels.rows.chunk import (
    BLOCK_ROWS,
    SPARE,
    WEIGHT,
    Chunk,
    Scratch,
    ScratchBuffers,
    entry_at,
    entry_span,
)
from fastreg.kernels.rows.pack import emit_prefetch_share, pack
from fastreg.kernels.simd import LANES, Buffer, Code, Register, Value, vectorised

# The block's spare slots, counted back from its end.
_HIGH, _LOW, _RESIDUAL = SPARE, SPARE - 1, SPARE - 2


@vectorised(types.float64)
def _weigh_residuals(
    code: Code, scratch: ScratchBuffers, count: Value, direction: Buffer, n_dense: Value
) -> Value:
    """Add the dense slots to the residuals, multiply by the weights, and sum the squares."""
    block, height = scratch.block, scratch.block.shape[0]
    squares = Register(code.splat(0.0))
    with code.loop(0, count, LANES) as row:
        emit_prefetch_share(code, scratch.ahead, row / LANES, code.value(BLOCK_ROWS // LANES))
        high, low = (Register(block.load((height - part, row))) for part in (_HIGH, _LOW))
        with code.loop(0, n_dense) as slot:
            factors = block.load((slot, row)), direction[slot]
            high.value, low.value = emit_add_product(code, high.value, low.value, *factors)
        residual, error = emit_two_sum(code, high.value, low.value)
        weight = block.load((height - WEIGHT, row))
        weighted, weighted_error = emit_two_product(code, residual, weight)
        block.store((height - _RESIDUAL, row), residual)
        block.store((height - _HIGH, row), weighted)
        block.store((height - _LOW, row), weighted_error + error * weight)
        squares.value += weighted * residual
    return squares.value.fold()


@vectorised()
def _add_dense_gradient(
    code: Code, block: Buffer, count: Value, n_dense: Value, gradient: Buffer
) -> None:
    height = block.shape[0]
    with code.loop(0, n_dense) as slot:
        high, low = Register(code.splat(0.0)), Register(code.splat(0.0))
        with code.loop(0, count, LANES) as row:
            x, residual = block.load((slot, row)), block.load((height - _HIGH, row))
            error = code.math("fmuladd", x, block.load((height - _LOW, row)), low.value)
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
    """Add AᵀWr to `gradient`, where A is the unshifted slots and r = A @ direction.

    `gradient` is (2, slots): high parts and low parts. `residuals`, unless it is empty, gets r,
    rounded only once. Returns the chunk's hash and rᵀWr.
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

    Each has a row of `directions`, two of `gradients`, and a place in `sums_sq`.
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


@inlined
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
    """Subtract G⁻¹g from `direction`, and return gᵀG⁻¹g, the fall in RSS.

    The rows of `parts` add up to the gradient of the unshifted columns, and g is that of the
    shifted ones. G⁻¹ is Bᵀ diag(L)⁻² B over the kept predictors, from their `Cholesky`. The last
    row of `basis` is set to make the new residuals from the shifted columns. `work` is (2, s).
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


@kernel
def unshift_directions(shifts: ReadMatrix, directions: Matrix) -> None:
    """d[0] −= d[1:] · shift[1:] for each row d, so that it combines the unshifted columns."""
    for j in range(len(directions)):
        high, low = shifted_dot(-directions[j, 0], directions[j], shifts[j])
        directions[j, 0] = -(high + low)


@kernel
def take_steps(
    parts: ReadMatrix,
    shifts: ReadMatrix,
    basis: Matrix,
    lower: ReadMatrix,
    directions: Matrix,
    shifted: Matrix,
    falls: Vector,
    work: Matrix,
) -> None:
    """Apply `take_step` to each row of the (m, s) `directions`, with an equal share of `parts`.

    `shifted` gets the rows that make the same residuals from the shifted columns, and `falls` each
    response's fall in RSS.
    """
    n_parts, last = len(parts) // len(directions), len(basis) - 1
    for j in range(len(directions)):
        own = parts[j * n_parts : (j + 1) * n_parts]
        falls[j] = take_step(own, shifts[j], basis, lower, directions[j], work)
        for k in range(last):
            shifted[j, k] = basis[last, k]
