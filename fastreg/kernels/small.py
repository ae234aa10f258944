"""Least squares on a small, well-behaved array in one call: Python would be the whole cost."""

import math

from fastreg.kernels import chunk as layout
from fastreg.kernels.chunk import Chunk, Scratch
from fastreg.kernels.factor import ALIAS_TOLERANCE, ALIASED, SMALL_INPUT_LOSS, Factor, orthogonalise
from fastreg.kernels.jit import Flags, IntMatrix, Matrix, StridedMatrix, StridedVector, kernel
from fastreg.kernels.pack import choose_shift
from fastreg.kernels.products import add_products
from fastreg.kernels.refine import add_gradient, shifted_dot, take_step

# `results` has a line for each of these, then three squares: cross-products, `lower` and `basis`.
COEF, SHIFT, SCALARS, _DIRECTION, _ZEROS, _SUM_SQ, _TOLERANCE, LOSS, _GRADIENT = range(9)
_WORK = _GRADIENT + 2
SQUARES = _WORK + 2
RSS, N_POSITIVE, LOG_WEIGHTS = range(3)  # in the SCALARS line
TABLE_LINES = 3
_LARGEST_GROWTH = 5e4  # leaves 11 digits
SMALLEST_SUM_SQ, LARGEST_SUM_SQ = 1e-280, 1e280  # beyond these, a variance has no float64
_SMALLEST, _LARGEST = 1e-140, 1e140  # between these, no ratio of two is beyond them either


@kernel
def solve_small(
    X: StridedMatrix,
    y: StridedVector,
    weights: StridedVector,
    intercept: bool,
    always_refine: bool,
    x_tolerance: float,
    no_flags: Flags,
    tables: IntMatrix,
    block: Matrix,
    results: Matrix,
) -> int:
    """Fill `results` and return the data's hash, or return 0 if the problem needs more care.

    `weights` is empty if there are none. The buffers start as zeros: `tables` has TABLE_LINES
    and a line for each slot, and `results` is as wide as the padded slots.
    """
    size, last, width = X.shape[1] + 2, X.shape[1] + 1, results.shape[1]
    for line in range(TABLE_LINES):
        vector = y if line == 1 else weights
        tables[line, layout.ADDRESS] = vector.ctypes.data if line else X.ctypes.data
        tables[line, layout.ROW_STRIDE] = vector.strides[0] if line else X.strides[0]
        tables[line, layout.COLUMN_STRIDE] = X.strides[1]
        tables[line, layout.WIDTH] = 1 if line else X.shape[1]
    weighted, no_integers, no_floats = len(weights) > 0, tables[0][:0], results[0][:0]
    table = tables[: 2 + weighted]
    chunk = Chunk(table, 0, len(y), size, weighted, no_flags, no_integers, no_integers, no_floats)
    scratch = Scratch(block, tables[TABLE_LINES:])
    shift, direction, scalars = results[SHIFT][:size], results[_DIRECTION][:size], results[SCALARS]
    sum_sq, tolerance, loss = results[_SUM_SQ], results[_TOLERANCE], results[LOSS]
    gram = results[SQUARES : SQUARES + width]
    lower = results[SQUARES + width : SQUARES + 2 * width]
    basis = results[SQUARES + 2 * width :]

    if intercept:
        choose_shift(chunk, scratch, shift)
    else:
        loss[0] = ALIASED
    checksum, scalars[N_POSITIVE], scalars[LOG_WEIGHTS] = add_products(chunk, shift, scratch, gram)
    for j in range(size):
        sum_sq[j] = gram[j, j]
        if not _SMALLEST < sum_sq[j] < _LARGEST:
            return 0
        # An upper bound on the norm will do: a column that fails is looked at again.
        tolerance[j] = math.sqrt(sum_sq[j]) + abs(shift[j]) * math.sqrt(sum_sq[0])
        tolerance[j] *= x_tolerance if j else ALIAS_TOLERANCE
        for k in range(j + 1):
            lower[j, k] = gram[j, k]
    orthogonalise(Factor(lower, basis, loss), sum_sq, tolerance, 0, size)
    worst = 1.0
    for j in range(1 - intercept, last):
        if not 0.0 < loss[j] <= SMALL_INPUT_LOSS:
            return 0
        worst = max(worst, loss[j])
    if loss[last] == ALIASED:
        return 0

    for j in range(size):
        direction[j] = basis[last, j]
    direction[0] = -shifted_dot(-direction[0], direction, shift)[0]
    scalars[RSS] = lower[last, last] ** 2
    # Rounding grows this much in the sum of squares, and in a coefficient over its standard error.
    if always_refine or max(loss[last], math.sqrt(worst * loss[last] * len(y))) > _LARGEST_GROWTH:
        gradient = results[_GRADIENT:_WORK]
        rss = add_gradient(chunk, results[_ZEROS], direction, scratch, gradient, no_floats)[1]
        fall = take_step(gradient, shift, basis, lower, direction, results[_WORK:SQUARES])
        scalars[RSS] = max(rss - fall, 0.0)
    for j in range(last):
        results[COEF, j] = 0.0 - direction[j]
    return checksum
