"""The lasso at one λ for `fastreg.jit`: the paths' own solver, on the caller's workspace."""

from __future__ import annotations

import math

from fastreg.kernels.double_double import add_product, two_sum
from fastreg.kernels.jit import Matrix, ReadVector, Vector, anywhere, inner, kernel
from fastreg.kernels.ols.exact_sums import clear, sum_run
from fastreg.kernels.ols.jit_ols import Job, Output, View, check_coef, check_sums, fail, open_job
from fastreg.kernels.ols.ols_batched import INVERSE, Problems, eliminate_one, triangle
from fastreg.kernels.ols.ols_single_call import SQUARES
from fastreg.kernels.ols.orthogonalise import (
    LARGEST_SUM_SQ,
    SHIFT_GROWTH,
    SHIFT_TRIES,
    SMALLEST_SUM_SQ,
    variance_of,
)
from fastreg.kernels.paths.active_cholesky import BATCH, ActiveSet
from fastreg.kernels.paths.coordinate import EXACT_TOL, LEAST_STONE, WEAK, Penalty
from fastreg.kernels.paths.gram_lasso import N_WORK_VECTORS, Iterate, trace_gram
from fastreg.kernels.rows.chunk import WIDTH
from fastreg.kernels.rows.gram import add_products
from fastreg.kernels.rows.pack import choose_shift
from fastreg.kernels.workspace import floats_at, integers_at, whole_lines

# Vectors of the workspace, by predictor and then the response. Two squares and more scratch follow.
_MEAN, _LEAD, _SCALE, _SPREAD, _L1, _L2, _SLACK, _COEF, _SCORE, _SIGN, _PULL = range(11)
_LOWER, _UPPER, _SCALARS, _INVERSE, _FOUND, _OTHERS = range(_PULL + 1, _PULL + 7)
_INTEGER_VECTORS = 4

_STRIDE = 0.5  # from one λ to the next on the way down
_EXCLUDED = 1e3  # as a column's rounding, this makes it aliased


@anywhere
def _room(n_columns: int) -> int:
    return whole_lines(n_columns + n_columns // 8 + 2)


@anywhere
def lasso_length(n_columns: int) -> int:
    room = _room(n_columns)
    return (_INTEGER_VECTORS + _OTHERS + N_WORK_VECTORS + BATCH + 2 * room) * room


@inner
def _summarise(job: Job, vectors: Matrix) -> None:
    """Take the products about a point near the mean, and fill in the columns' moments."""
    chunk, results, size = job.chunk, job.run.results, job.chunk.n_dense
    shift, products = results[0, :size], results[SQUARES:]
    clear(results)
    if job.run.problem.intercept:
        choose_shift(chunk, job.run.scratch, shift)
    for _ in range(SHIFT_TRIES):
        clear(products)
        nobs, is_poor = add_products(chunk, shift, job.run.scratch, products)[1], False
        for j in range(1, size):
            sum_sq = products[j, j]
            is_tiny = sum_sq <= SMALLEST_SUM_SQ and (sum_sq > 0.0 or products[j, 0] != 0.0)
            check_sums(sum_sq < LARGEST_SUM_SQ and not is_tiny, nobs)
            lead, square = products[j, 0] / products[0, 0], sum_sq / products[0, 0]
            variance = variance_of(square, lead)
            vectors[_MEAN, j - 1], vectors[_SPREAD, j - 1] = shift[j] + lead, math.sqrt(variance)
            if job.run.problem.intercept:
                if square > SHIFT_GROWTH * variance:
                    shift[j], is_poor = shift[j] + lead, True
                vectors[_LEAD, j - 1], square = lead, variance
            vectors[_SCALE, j - 1] = 1.0 / math.sqrt(square) if square else 0.0
        if not is_poor:
            break


@inner
def _standardise(products: Matrix, j: int, vectors: Matrix, out: Vector) -> None:
    leads, scales = vectors[_LEAD], vectors[_SCALE]
    for k in range(len(out)):
        mean = products[max(j, k) + 1, min(j, k) + 1] / products[0, 0]
        out[k] = (mean - leads[j] * leads[k]) * scales[j] * scales[k]


@inner
def _descend(job: Job, products: Matrix, lam: float, vectors: Matrix) -> float:
    """Find the standardised coefficients by way of larger λ, and return the KKT violation."""
    width, room = job.chunk.n_dense - 2, vectors.shape[1]
    work, others = vectors[_OTHERS:][:N_WORK_VECTORS], vectors[_OTHERS + N_WORK_VECTORS :]
    gram, integers = others[:room], integers_at(job.rest + vectors.nbytes, _INTEGER_VECTORS, room)
    for j in range(room):
        integers[0, j], integers[1, j], integers[2, j], integers[3, j] = 0, -1, 0, j
    support = ActiveSet(
        others[room : 2 * room], vectors[_INVERSE], integers[0], integers[1], integers[2],
        integers[3], others[2 * room :],
    )  # fmt: skip
    point, l1 = Iterate(vectors[_COEF, :width], vectors[_SCORE, :width], work), vectors[_L1, :width]
    _standardise(products, width, vectors, point.score)
    largest, weakest = 0.0, math.inf
    for j in range(width):
        _standardise(products, j, vectors, gram[j, :width])
        if l1[j]:
            largest, weakest = max(largest, abs(point.score[j]) / l1[j]), min(weakest, l1[j])
    for j in range(width):
        vectors[_SLACK, j] = EXACT_TOL * (l1[j] or min(weakest, 1e100))
        vectors[_LOWER, j], vectors[_UPPER, j] = -math.inf, math.inf
    penalty = Penalty(
        l1, vectors[_L2], vectors[_SLACK], vectors[_LOWER], vectors[_UPPER], EXACT_TOL, 1.0
    )
    stone, violation, found = (
        vectors[_SCALARS, :1],
        vectors[_SCALARS, 1:2],
        vectors[_FOUND : _FOUND + 1],
    )
    stone[0] = largest
    while True:
        stone[0] = max(stone[0] * _STRIDE if stone[0] > largest * LEAST_STONE else lam, lam)
        trace_gram(gram, penalty, stone, point, support, found, violation)
        if stone[0] == lam:
            return violation[0]


@inner
def _add_pulls(problem: Problems, signs: ReadVector, pulls: ReadVector, direction: float) -> None:
    sums = problem.sums[triangle(len(signs) + 1) + 1 :]
    for j in range(len(signs)):
        sums[j, 0], error = two_sum(sums[j, 0], direction * signs[j] * pulls[j])
        sums[j, 1] += error


@inner
def _score(problem: Problems, j: int) -> float:
    """Return the product of a column with the residuals."""
    size, high, low = len(problem.rounding), 0.0, 0.0
    for k in range(size):
        a, b = problem.sums[triangle(max(j, k)) + min(j, k)], problem.basis[triangle(size - 1) + k]
        high, low = add_product(high, low + a[0] * b[1] + a[1] * b[0], a[0], b[0])
    return high + low


@inner
def _settle(job: Job, pulls: ReadVector, signs: Vector, coef: Vector) -> bool:
    """Move `coef` to the minimum by active-set steps in double-double, and say if it got there.

    `pulls` are the scores that the penalty holds back. It stops at columns that are dependent.
    """
    problem, width, size = job.run.problem, len(coef), len(coef) + 2
    sum_run(job.chunk, job.run.scratch, job.run.results[:3], problem)
    rounding, inverses = problem.rounding[1], problem.columns[INVERSE * size + 1 :, 0]
    negated = problem.basis[triangle(size - 1) + 1 :, 0]
    for j in range(width):
        signs[j] = math.copysign(1.0, coef[j]) if coef[j] or not pulls[j] else 0.0
    for _ in range(20 + 10 * width):
        for j in range(width):
            problem.rounding[j + 1] = rounding if signs[j] else _EXCLUDED
        _add_pulls(problem, signs, pulls, -1.0)
        eliminate_one(problem)
        _add_pulls(problem, signs, pulls, 1.0)
        share, blocker = 1.0, -1
        for j in range(width):
            if signs[j] and pulls[j] and not inverses[j]:
                return False
            if (
                pulls[j]
                and signs[j] * negated[j] > 0.0
                and coef[j] / (coef[j] + negated[j]) <= share
            ):
                share, blocker = coef[j] / (coef[j] + negated[j]), j
        for j in range(width):
            coef[j] = (1.0 - share) * coef[j] - share * negated[j]
        if blocker >= 0:
            coef[blocker] = signs[blocker] = 0.0
            continue
        worst, entering = 1.0 + EXACT_TOL, -1
        for j in range(width):
            if not signs[j] and abs(_score(problem, j + 1)) > worst * pulls[j]:
                worst, entering = abs(_score(problem, j + 1)) / pulls[j], j
        if entering < 0:
            return True
        signs[entering] = math.copysign(1.0, _score(problem, entering + 1))
    return False


@kernel
def lasso(
    X: View,
    y: View,
    weights: View,
    intercept: bool,
    work: Vector,
    lam: float,
    standardize: bool,
    out: Output,
) -> None:
    fail(out)
    check_coef(X, intercept, out)
    if not 0.0 <= lam < math.inf:
        raise ValueError("lam must be a finite number, zero or more.")
    width, room = X[WIDTH], _room(X[WIDTH])
    job = open_job(X, y, weights, intercept, work, lasso_length(width))
    vectors = floats_at(job.rest, lasso_length(width) // room - _INTEGER_VECTORS, room)
    clear(vectors)
    _summarise(job, vectors)
    products = job.run.results[SQUARES:]
    scales, coef, pulls = vectors[_SCALE], vectors[_COEF, :width], vectors[_PULL, :width]
    is_weak, response_scale = False, scales[width] or 1.0
    for j in range(width):
        strength = vectors[_SPREAD, j] if standardize and scales[j] else 1.0
        vectors[_L1, j] = strength * (scales[j] or 1.0) * response_scale
        pulls[j] = lam * strength * products[0, 0]
        is_weak |= scales[j] > 0.0 and lam * vectors[_L1, j] < WEAK
    is_solved = _descend(job, products, lam, vectors) <= 1.0
    for j in range(width):
        coef[j] *= scales[j] / response_scale
    if scales[width] and (is_weak or not is_solved):
        is_solved |= _settle(job, pulls, vectors[_SIGN, :width], coef)
    if not is_solved:
        raise ValueError("The lasso did not converge, as the columns are dependent; raise lam.")
    if intercept:
        out[0] = vectors[_MEAN, width]
    for j in range(width):
        out[j + intercept] = coef[j] + 0.0
        if intercept:
            out[0] -= coef[j] * vectors[_MEAN, j]
