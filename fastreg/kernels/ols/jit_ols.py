"""Kernels that check the caller's arrays and read them in place, mainly for `fastreg.jit`."""

from __future__ import annotations

import math
from typing import Annotated, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from fastreg.kernels.jit import Vector, anywhere, inner, kernel, shared
from fastreg.kernels.ols import ols_batched
from fastreg.kernels.ols.ols_batched import Arithmetic, ProblemBuffers, triangle
from fastreg.kernels.ols.ols_single_call import (
    ALWAYS,
    AS_NEEDED,
    NO_RESPONSE,
    TABLE_ENTRIES,
    Run,
    run_at,
    run_length,
    solve_run,
)
from fastreg.kernels.ols.orthogonalise import ALIAS_TOLERANCE, EPSILON, FULL_LEVERAGE, SMALL_INPUT
from fastreg.kernels.rows import chunk as layout
from fastreg.kernels.rows.chunk import BLOCK_ROWS, SPARE, WEIGHT, Chunk
from fastreg.kernels.rows.pack import pack
from fastreg.kernels.simd import LANES, Buffer, Code, Register, Value, vectorised
from fastreg.kernels.workspace import (
    CACHE_LINE,
    aligned_start,
    flags_at,
    floats_at,
    integers_at,
    whole_lines,
)

# An array as a group of a chunk's table, and then its number of rows, which is -1 for no array.
View = Annotated[tuple[int, ...], types.UniTuple(types.int64, 6)]
Output = Annotated[NDArray[np.float64], types.Array(types.float64, 1, "A")]
N_ROWS = 5
NO_VIEW = (0, 0, 0, 0, 0, -1)

RESIDUAL, _LEVERAGE = SPARE, SPARE - 1  # slots of the block, counted back from its end
_ROUNDING = 8 * EPSILON  # of a response that was computed from the columns
_IN_ALIAS = 10.0  # how far beyond rounding a column's part in an alias must be


class Job(NamedTuple):
    chunk: Chunk
    run: Run
    rest: int  # the address of the workspace's remaining floats


@anywhere
def job_length(n_columns: int) -> int:
    size = n_columns + 2
    return CACHE_LINE + whole_lines(size + 5 * TABLE_ENTRIES) + run_length(size)


@inner
def fail(out: Output) -> None:
    """Start the result as NaN, which is the answer where an error cannot be delivered."""
    for i in range(len(out)):
        out[i] = math.nan


@shared
def open_job(X: View, y: View, weights: View, intercept: bool, work: Vector, extra: int) -> Job:
    """Check the arguments, and lay out the workspace, of which `extra` floats must remain."""
    size, weighted = X[layout.WIDTH] + 2, weights[N_ROWS] >= 0
    if y[N_ROWS] != X[N_ROWS] or y[layout.WIDTH] != 1:
        raise ValueError("y must be a vector with one value for each row of X.")
    if weighted and (weights[N_ROWS] != X[N_ROWS] or weights[layout.WIDTH] != 1):
        raise ValueError("weights must be a vector with one value for each row of X.")
    if not X[N_ROWS]:
        raise ValueError("X has no rows, so there is nothing to fit.")
    if len(work) < job_length(size - 2) + extra:
        raise ValueError("work is too small; make it with workspace(n_rows, n_columns).")
    address = aligned_start(work)
    table, rounding = (
        integers_at(address, TABLE_ENTRIES, 5),
        floats_at(address + 40 * TABLE_ENTRIES, 1, size)[0],
    )
    for field in range(5):
        table[0, field], table[1, field], table[2, field] = X[field], y[field], weights[field]
    for j in range(size):
        rounding[j] = ALIAS_TOLERANCE
    chunk = Chunk(
        table[: 2 + weighted], 0, X[N_ROWS], size, weighted, flags_at(address, 1, 0)[0],
        table[0][:0], table[0][:0], rounding[:0],
    )  # fmt: skip
    address += 8 * whole_lines(size + 5 * TABLE_ENTRIES)
    run = run_at(address, X[N_ROWS], rounding, intercept)
    return Job(chunk, run, address + 8 * run_length(size))


@inner
def check_sums(in_range: bool, nobs: float) -> None:
    if not in_range:
        raise ValueError(
            "X, y or weights has NaN, infinity, a negative weight, or a spread that is not between "
            "about 1e-140 and 1e140. Leave such rows out, or rescale the column."
        )
    if not nobs:
        raise ValueError("All weights are zero, so there is nothing to fit.")


@inner
def solve_job(chunk: Chunk, run: Run, has_response: bool) -> None:
    refine = ALWAYS if chunk.stop * chunk.n_dense**2 <= SMALL_INPUT else AS_NEEDED
    solve_run(chunk, refine if has_response else NO_RESPONSE, run)
    check_sums(
        run.problem.totals[ols_batched.RANK, 0] >= 0, run.problem.totals[ols_batched.NOBS, 0]
    )


@inner
def check_coef(X: View, intercept: bool, out: Output) -> None:
    if len(out) != X[layout.WIDTH] + intercept:
        raise ValueError("out must have a place for each column of X, and one for any intercept.")


@kernel
def ols(
    X: View, y: View, weights: View, intercept: bool, work: Vector, coef: Output, stderr: Output
) -> tuple[float, float, int, int]:
    """Fill `coef`, and `stderr` unless it is empty. Return sigma, R², nobs and the rank."""
    fail(coef)
    fail(stderr)
    check_coef(X, intercept, coef)
    chunk, run, _ = open_job(X, y, weights, intercept, work, 0)
    solve_job(chunk, run, True)
    columns, totals = run.problem.columns[1 - intercept :, 0], run.problem.totals[:, 0]
    for j in range(len(coef)):
        coef[j] = columns[ols_batched.COEF * chunk.n_dense + j]
    for j in range(len(stderr)):
        stderr[j] = columns[ols_batched.STDERR * chunk.n_dense + j]
    return (
        totals[ols_batched.SIGMA],
        totals[ols_batched.R2],
        int(totals[ols_batched.NOBS]),
        int(totals[ols_batched.RANK]),
    )


@vectorised()
def _measure_block(
    code: Code, problem: ProblemBuffers, block: Buffer, count: Value, first: Value
) -> None:
    """Find each row's remainders on the columns from `first` on: its leverage, and its residual."""
    on, height = Arithmetic(code, problem, LANES, double_double=True), block.shape[0]
    with code.loop(0, count, LANES) as row:
        leverage = Register(on.zero)
        with code.loop(first, on.size) as j:
            high, low = Register(on.zero), Register(on.zero)
            with code.loop(0, j + 1) as k:
                entry = tuple(problem.basis[triangle(j) + k, part] for part in range(2))
                high.value, low.value = on.plus(
                    (high.value, low.value), entry, (block.load((k, row)),)
                )
            remainder = high.value + low.value
            block.store((height - RESIDUAL, row), remainder)
            block.store((height - _LEVERAGE, row), leverage.value)
            leverage.value += (
                remainder * problem.columns[on.size * ols_batched.INVERSE + j, 0] * remainder
            )


@inner
def measure(chunk: Chunk, row: int, run: Run, with_leverage: bool) -> int:
    """Give a block of rows their RESIDUAL and zᵀ(ZᵀWZ)⁻¹z, from `row` on, and count them.

    The second is the leverage for a weight of one, and is found only `with_leverage`.
    """
    size, count, shift = chunk.n_dense, min(chunk.stop - row, BLOCK_ROWS), run.results[0]
    for j in range(size):
        shift[j] = run.problem.columns[ols_batched.SHIFT * size + j, 0]
    pack(chunk, row, shift, False, run.scratch)
    _measure_block(run.problem, run.scratch.block, count, 0 if with_leverage else size - 1)
    return count


@kernel
def cooks_distance(
    X: View, y: View, weights: View, intercept: bool, work: Vector, out: Output
) -> None:
    """out[i] = wᵢrᵢ²hᵢ / ((1 − hᵢ)² · rank · σ²), for residual r and leverage h (Cook 1977)."""
    fail(out)
    if len(out) != X[N_ROWS]:
        raise ValueError("out must have a place for each row of X.")
    chunk, run, _ = open_job(X, y, weights, intercept, work, 0)
    solve_job(chunk, run, True)
    block, problem, size = run.scratch.block, run.problem, chunk.n_dense
    noise, direction = 0.0, problem.basis[triangle(size - 1) :, 0]
    for j in range(1, size):
        noise += abs(direction[j]) * problem.columns[ols_batched.NOISE * size + j, 0]
    if math.sqrt(problem.totals[ols_batched.RSS, 0]) <= noise * _ROUNDING / ALIAS_TOLERANCE:
        return  # a perfect fit
    scale = problem.totals[ols_batched.RANK, 0] * problem.totals[ols_batched.SIGMA, 0] ** 2
    for row in range(0, len(out), BLOCK_ROWS):
        for i in range(measure(chunk, row, run, True)):
            weight, residual = block[len(block) - WEIGHT, i], block[len(block) - RESIDUAL, i]
            leverage = weight * block[len(block) - _LEVERAGE, i]
            if weight > 0.0 and leverage <= FULL_LEVERAGE:
                out[row + i] = weight * (residual / (1 - leverage)) ** 2 * leverage / scale


@kernel
def vif(X: View, weights: View, work: Vector, out: Output) -> None:
    """out[j] = 1 / (1 − Rⱼ²) = [(ZᵀWZ)⁻¹]ⱼⱼ Σw(xⱼ − x̄ⱼ)². It is NaN in an exact dependence."""
    fail(out)
    if len(out) != X[layout.WIDTH] or not len(out):
        raise ValueError("X must have columns, and out a place for each of them.")
    first_column = X[0], X[1], X[2], 1, X[4], X[5]
    chunk, run, _ = open_job(X, first_column, weights, True, work, 0)
    solve_job(chunk, run, False)
    size, columns = chunk.n_dense, run.problem.columns[:, 0]
    variances, noises = columns[ols_batched.VARIANCE * size :], columns[ols_batched.NOISE * size :]
    for j in range(1, size - 1):
        out[j - 1] = max(variances[j] * columns[ols_batched.SPREAD * size + j], 1.0)
        if not columns[ols_batched.INVERSE * size + j]:
            alias, noise = run.problem.basis[triangle(j) :, 0], 0.0
            for k in range(j + 1):
                noise += abs(alias[k]) * noises[k]
            for k in range(1, j + 1):
                if k == j or abs(alias[k]) > _IN_ALIAS * noise * math.sqrt(variances[k]):
                    out[k - 1] = math.nan
