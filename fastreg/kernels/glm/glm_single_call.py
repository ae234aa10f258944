"""A GLM on a small, well-behaved array in one call: Python would be the whole cost."""

import math

from fastreg.kernels.glm.families import KernelFamily
from fastreg.kernels.glm.scoring import DEVIANCE, INFORMATION, START, Sums, add_scoring
from fastreg.kernels.jit import (
    Flags,
    IntMatrix,
    Matrix,
    ReadVector,
    StridedMatrix,
    inner,
    kernel,
)
from fastreg.kernels.ols.ols_single_call import TABLE_ENTRIES
from fastreg.kernels.ols.orthogonalise import (
    ALIAS_TOLERANCE,
    ALIASED,
    LARGEST_SUM_SQ,
    SMALLEST_SUM_SQ,
    Cholesky,
    orthogonalise,
)
from fastreg.kernels.rows import chunk as layout
from fastreg.kernels.rows.chunk import Chunk, Scratch
from fastreg.kernels.rows.pack import choose_shift
from fastreg.kernels.workspace import aligned

# `results` has a row for each of these, then three squares: information, `lower` and `basis`.
# STDERR is for a dispersion of 1, and POINT is one STEP short of the answer.
COEF, STDERR, SHIFT, POINT, STEP, GROWTH, SCALARS, _REACH, _SUM_SQ, _TOLERANCE, SQUARES = range(11)
N_ITER = 3  # in the SCALARS row, after a pass's totals

# Places in `rules`, which describes the family.
DISTRIBUTION, BINARY, LINK, PARAMETER, LOWEST, HIGHEST = range(6)

LAST_STEP = 1e-9
_LONGEST_STEP = 10.0
_LARGEST_GROWTH = 1e5
_MOST_STEPS = 24


@inner
def _read_response(y: ReadVector, weights: ReadVector, rules: ReadVector) -> KernelFamily:
    """Return the family, whose centre is NaN if the response is not an ordinary one."""
    total, weight, is_valid, is_binary = 0.0, 0.0, True, True
    for i in range(len(y)):
        share = weights[i] if len(weights) else 1.0
        total, weight = total + share * y[i], weight + share
        is_valid &= (share > 0.0) & (y[i] >= rules[LOWEST]) & (y[i] <= rules[HIGHEST])
        is_binary &= (y[i] == 0.0) | (y[i] == 1.0)
    codes = int(rules[BINARY if is_binary else DISTRIBUTION]), int(rules[LINK])
    centre = total / weight if is_valid else math.nan
    return KernelFamily(codes[0], codes[1], centre, rules[PARAMETER])


@inner
def _find_step(gram: Matrix, factor: Cholesky, size: int, results: Matrix) -> float:
    """Solve (ZᵀWZ) step = ZᵀWe by Cholesky, and return its size, or NaN if it needs care.

    The size is the most that any one coefficient's step moves a row's η.
    """
    sum_sq, noise, step, shift = (
        results[_SUM_SQ],
        results[_TOLERANCE],
        results[STEP],
        results[SHIFT],
    )
    for j in range(size):
        sum_sq[j] = gram[j, j]
        noise[j] = ALIAS_TOLERANCE * (math.sqrt(sum_sq[j]) + abs(shift[j]) * math.sqrt(sum_sq[0]))
        for k in range(j + 1):
            factor.lower[j, k], factor.basis[j, k] = gram[j, k], 0.0
    orthogonalise(factor, sum_sq, noise, 0, size)
    longest = 0.0
    for j in range(size - 1):
        step[j] = -factor.basis[size - 1, j]
        is_sound = 0.0 < factor.growth[j] <= _LARGEST_GROWTH or (
            j == 0 and factor.growth[0] == ALIASED
        )
        if not (is_sound and SMALLEST_SUM_SQ < sum_sq[j] < LARGEST_SUM_SQ and step[j] == step[j]):
            return math.nan
        longest = max(longest, abs(step[j]) * (results[_REACH, j] if j else 1.0))
    return longest


@inner
def _report(factor: Cholesky, size: int, results: Matrix) -> None:
    """Fill in the unshifted coefficients, and the roots of the inverse information's diagonal."""
    coef, stderr, shift = results[COEF], results[STDERR], results[SHIFT]
    for j in range(size - 1):
        coef[j] = results[POINT, j] + results[STEP, j]
        coef[0] -= coef[j] * shift[j]
        if factor.lower[j, j] > 0.0:
            constant = factor.basis[j, 0]
            for k in range(1, j + 1):
                constant -= factor.basis[j, k] * shift[k]
                stderr[k] += (factor.basis[j, k] / factor.lower[j, j]) ** 2
            stderr[0] += (constant / factor.lower[j, j]) ** 2
    for j in range(size - 1):
        stderr[j] = math.sqrt(stderr[j])


@kernel
def solve_small_glm(
    X: StridedMatrix,
    y: ReadVector,
    weights: ReadVector,
    offset: ReadVector,
    rules: ReadVector,
    intercept: bool,
    no_flags: Flags,
    tables: IntMatrix,
    block: Matrix,
    results: Matrix,
) -> int:
    """Run IRLS on an (n, p) X. Return the data's hash, or 0 if the problem needs more care.

    It stops at a step of LAST_STEP, and gives up at a long step or a rise in the deviance. Steps
    are measured in η, so the link must have no units. The answer is in `results`, and the buffers
    start as zeros, as for `solve_small`.
    """
    size, width, weighted = X.shape[1] + 2, results.shape[1], len(weights) > 0
    tables[0, layout.ADDRESS], tables[0, layout.WIDTH] = X.ctypes.data, X.shape[1]
    tables[0, layout.ROW_STRIDE], tables[0, layout.COLUMN_STRIDE] = X.strides
    for group, vector in ((1, y), (2, weights)):
        tables[group, layout.ADDRESS], tables[group, layout.WIDTH] = vector.ctypes.data, 1
        tables[group, layout.ROW_STRIDE] = tables[group, layout.COLUMN_STRIDE] = y.itemsize
    none, table = tables[0][:0], tables[: 2 + weighted]
    chunk = Chunk(table, 0, len(y), size, weighted, no_flags, none, none, results[0][:0])
    scratch, model = (
        Scratch(aligned(block), tables[TABLE_ENTRIES:]),
        _read_response(y, weights, rules),
    )
    squares = results[SQUARES:]
    gram, factor = (
        squares[:width],
        Cholesky(squares[width : 2 * width], squares[2 * width :], results[GROWTH]),
    )
    shift, point, totals = results[SHIFT], results[POINT], results[SCALARS]
    if intercept:
        choose_shift(chunk, scratch, shift)
    shift[size - 1], last_deviance = 0.0, math.inf

    for n_iter in range(_MOST_STEPS):
        for j in range(size):
            factor.growth[j] = 0.0 if j or intercept else ALIASED
            for k in range(width):
                gram[j, k] = 0.0
        totals[DEVIANCE], wanted = 0.0, INFORMATION if n_iter else START
        sums = Sums(gram, results[_REACH], totals)
        checksum = add_scoring(
            chunk, shift, point, offset, model, wanted, scratch, sums, sums.gram[:0]
        )
        longest = _find_step(gram, factor, size, results)
        if n_iter:
            if not (longest < _LONGEST_STEP and totals[DEVIANCE] <= last_deviance * (1 + 1e-12)):
                return 0
            if longest <= LAST_STEP:
                totals[N_ITER] = n_iter
                _report(factor, size, results)
                return checksum
            last_deviance = totals[DEVIANCE]
        for j in range(size - 1):
            point[j] += results[STEP, j] if longest == longest else math.nan
    return 0
