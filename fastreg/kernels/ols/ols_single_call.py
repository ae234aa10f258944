"""Least squares on one run of dense rows, in one call and with nothing allocated.

Well-behaved rows take the normal equations and a step of refinement. Any others are read again,
for normal equations in double-double, which also tell the rank.
"""

import math
from typing import NamedTuple

from fastreg.kernels.jit import (
    Flags,
    IntMatrix,
    Matrix,
    StridedMatrix,
    StridedVector,
    Vector,
    anywhere,
    inner,
    kernel,
    shared,
)
from fastreg.kernels.ols import ols_batched
from fastreg.kernels.ols.exact_sums import clear, sum_run
from fastreg.kernels.ols.ols_batched import Problems, problems_at, problems_length, triangle
from fastreg.kernels.ols.orthogonalise import (
    ALIAS_TOLERANCE,
    ALIASED,
    LARGEST_GROWTH,
    SMALL_INPUT_GROWTH,
    Cholesky,
    orthogonalise,
)
from fastreg.kernels.ols.refine import add_gradient, shifted_dot, take_step
from fastreg.kernels.rows import chunk as layout
from fastreg.kernels.rows.chunk import BLOCK_LENGTH, BLOCK_ROWS, SPARE, Chunk, Scratch, padded
from fastreg.kernels.rows.gram import add_products
from fastreg.kernels.rows.pack import choose_shift
from fastreg.kernels.workspace import aligned, floats_at, integers_at, whole_lines

# `results` has a row for each of these, then three squares: the Gram matrix, `lower` and `basis`.
COEF, SHIFT, SCALARS, _DIRECTION, _ZEROS, _SUM_SQ, _TOLERANCE, GROWTH, _GRADIENT = range(9)
_WORK = _GRADIENT + 2
SQUARES = _WORK + 2
RSS, N_POSITIVE, LOG_WEIGHTS = range(3)  # in the SCALARS row
TABLE_ENTRIES = 3
# A run is refined if it needs that, or always. With NO_RESPONSE, the last column is a stand-in.
AS_NEEDED, ALWAYS, NO_RESPONSE = range(3)
_POOR_SHIFT = 1e6  # in the response: refinement mends the coefficients, but not the residuals
SMALLEST, LARGEST = 1e-140, 1e140  # between these, no ratio of two leaves float64's range


class Run(NamedTuple):
    """The space in which a run is solved. The answer is left in `problem`."""

    scratch: Scratch
    results: Matrix
    problem: Problems


@anywhere
def run_length(size: int) -> int:
    width = padded(size)
    lengths = (width + SPARE) * BLOCK_LENGTH + (SQUARES + 3 * width + 3) * width
    return whole_lines(lengths) + problems_length(size, 1)


@inner
def run_at(address: int, most_rows: int, rounding: Vector, intercept: bool) -> Run:
    """Lay out `run_length` floats, whatever they hold."""
    size = len(rounding)
    width, problem = padded(size), problems_at(address, 1, rounding, intercept)
    address += 8 * problems_length(size, 1)
    block = floats_at(address, width + SPARE, BLOCK_LENGTH)
    results = floats_at(address + block.nbytes, SQUARES + 3 * width, width)
    ahead = integers_at(address + block.nbytes + results.nbytes, size, 3)
    ahead[0, 2] = 0
    for slot in range(size, width):
        for i in range(whole_lines(min(most_rows, BLOCK_ROWS))):
            block[slot, i] = 0.0
    return Run(Scratch(block, ahead), results, problem)


@shared
def _solve_products(
    chunk: Chunk,
    intercept: bool,
    refine: int,
    scratch: Scratch,
    results: Matrix,
) -> tuple[int, bool]:
    """Solve (ZᵀWZ)β = ZᵀWy by Cholesky, with a step of refinement if rounding would show.

    `results` starts as zeros. Returns the hash, and False if a column is aliased, out of range or
    too ill-conditioned for that.
    """
    size, last, width = chunk.n_dense, chunk.n_dense - 1, results.shape[1]
    shift, direction, scalars = results[SHIFT][:size], results[_DIRECTION][:size], results[SCALARS]
    sum_sq, tolerance, growth = results[_SUM_SQ], results[_TOLERANCE], results[GROWTH]
    gram = results[SQUARES : SQUARES + width]
    lower = results[SQUARES + width : SQUARES + 2 * width]
    basis = results[SQUARES + 2 * width :]

    if intercept:
        choose_shift(chunk, scratch, shift)
    else:
        growth[0] = ALIASED
    checksum, scalars[N_POSITIVE], scalars[LOG_WEIGHTS] = add_products(chunk, shift, scratch, gram)
    for j in range(size):
        sum_sq[j] = gram[j, j]
        if not SMALLEST < sum_sq[j] < LARGEST:
            return checksum, False
        # An upper bound on the norm will do: a column that fails is looked at again.
        tolerance[j] = math.sqrt(sum_sq[j]) + abs(shift[j]) * math.sqrt(sum_sq[0])
        tolerance[j] *= ALIAS_TOLERANCE
        for k in range(j + 1):
            lower[j, k] = gram[j, k]
    orthogonalise(Cholesky(lower, basis, growth), sum_sq, tolerance, 0, size)
    worst = 1.0
    for j in range(1 - intercept, last):
        if not 0.0 < growth[j] <= SMALL_INPUT_GROWTH:
            return checksum, False
        worst = max(worst, growth[j])
    if refine == NO_RESPONSE:
        return checksum, True
    centred = sum_sq[last] - lower[last, 0] ** 2
    if growth[last] == ALIASED or sum_sq[last] > _POOR_SHIFT * centred:
        return checksum, False

    for j in range(size):
        direction[j] = basis[last, j]
    direction[0] = -shifted_dot(-direction[0], direction, shift)[0]
    scalars[RSS] = lower[last, last] ** 2
    # Rounding grows this much in the sum of squares, and in a coefficient over its standard error.
    growth = max(growth[last], math.sqrt(worst * growth[last] * (chunk.stop - chunk.start)))
    if refine == ALWAYS or growth > LARGEST_GROWTH:
        gradient, no_floats = results[_GRADIENT:_WORK], results[0][:0]
        rss = add_gradient(chunk, results[_ZEROS], direction, scratch, gradient, no_floats)[1]
        fall = take_step(gradient, shift, basis, lower, direction, results[_WORK:SQUARES])
        scalars[RSS] = max(rss - fall, 0.0)
    for j in range(last):
        results[COEF, j] = 0.0 - direction[j]
    return checksum, True


@inner
def _adopt(results: Matrix, problem: Problems) -> None:
    """Pass a Cholesky factorisation on to the problem."""
    size, width, columns = len(problem.rounding), results.shape[1], problem.columns
    lower, basis = results[SQUARES + width :], results[SQUARES + 2 * width :]
    for j in range(size):
        spread = 0.0
        for k in range(j + 1):
            problem.basis[triangle(j) + k, 0], problem.basis[triangle(j) + k, 1] = basis[j, k], 0.0
            spread += lower[j, k] ** 2 if k else 0.0
        columns[ols_batched.SHIFT * size + j, 0] = results[SHIFT, j]
        columns[ols_batched.NOISE * size + j, 0] = results[_TOLERANCE, j]
        columns[ols_batched.SPREAD * size + j, 0] = spread
        columns[ols_batched.INVERSE * size + j, 0] = 1.0 / lower[j, j] ** 2 if lower[j, j] else 0.0
    problem.sums[triangle(size) - 1, 0] = results[_SUM_SQ, size - 1]
    problem.totals[ols_batched.RSS, 0] = results[SCALARS, RSS]
    problem.totals[ols_batched.NOBS, 0] = results[SCALARS, N_POSITIVE]
    problem.totals[ols_batched.IN_RANGE, 0] = 1.0


@shared
def solve_run(chunk: Chunk, refine: int, run: Run) -> int:
    """Solve any dense rows, and return their hash."""
    problem, results, size = run.problem, run.results, chunk.n_dense
    clear(results)
    checksum, is_solved = _solve_products(chunk, problem.intercept, refine, run.scratch, results)
    if is_solved:
        _adopt(results, problem)
    else:
        sum_run(chunk, run.scratch, results[:3], problem)
        ols_batched.eliminate_one(problem)
    ols_batched.conclude_one(problem)
    if is_solved:
        # The intercept was refined as it stands.
        problem.columns[ols_batched.COEF * size, 0] = results[COEF, 0]
    return checksum


@kernel
def solve_dense(
    chunk: Chunk,
    intercept: bool,
    refine: int,
    scratch: Scratch,
    results: Matrix,
) -> tuple[int, bool]:
    """Do as `solve_small` does, for rows that have no sparse columns."""
    return _solve_products(chunk, intercept, refine, scratch, results)


@kernel
def solve_small(
    X: StridedMatrix,
    y: StridedVector,
    weights: StridedVector,
    intercept: bool,
    always_refine: bool,
    no_flags: Flags,
    tables: IntMatrix,
    block: Matrix,
    results: Matrix,
) -> int:
    """Fit least squares to an (n, p) X. Return the data's hash, or 0 if it needs more care.

    The answer is in `results`. `weights` is empty if there are none. The buffers start as zeros:
    `tables` is (TABLE_ENTRIES + p + 2, 5), `block` has a row to spare, and `results` is as wide as
    the padded slots.
    """
    size = X.shape[1] + 2
    for group in range(TABLE_ENTRIES):
        vector = y if group == 1 else weights
        tables[group, layout.ADDRESS] = vector.ctypes.data if group else X.ctypes.data
        tables[group, layout.ROW_STRIDE] = vector.strides[0] if group else X.strides[0]
        tables[group, layout.COLUMN_STRIDE] = X.strides[1]
        tables[group, layout.WIDTH] = 1 if group else X.shape[1]
    weighted, no_integers, no_floats = len(weights) > 0, tables[0][:0], results[0][:0]
    table = tables[: 2 + weighted]
    chunk = Chunk(table, 0, len(y), size, weighted, no_flags, no_integers, no_integers, no_floats)
    scratch = Scratch(aligned(block), tables[TABLE_ENTRIES:])
    refine = ALWAYS if always_refine else AS_NEEDED
    checksum, is_solved = _solve_products(chunk, intercept, refine, scratch, results)
    return checksum if is_solved else 0
