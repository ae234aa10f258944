"""The k-fold error for `fastreg.jit`.

One pass gives each fold's Gram matrix Gₖ of [1, X, y]. The others' sum gives β, and with
`d = [−β, 1]` the fold's squared errors are dᵀGₖd. It is refitted from the rows only where that
would lose digits.
"""

from __future__ import annotations

from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray

from fastreg.kernels.jit import CodeVector, Flags, Matrix, Vector, anywhere, inner, kernel
from fastreg.kernels.ols.exact_sums import clear
from fastreg.kernels.ols.groups import MOST_IN_LANES, add_group_products
from fastreg.kernels.ols.jit_ols import N_ROWS, RESIDUAL, Job, View, measure, open_job, solve_job
from fastreg.kernels.ols.ols_batched import (
    ORIGIN,
    RANK,
    Problems,
    problems_at,
    problems_length,
    solve_plain,
    triangle,
)
from fastreg.kernels.ols.orthogonalise import LARGEST_GROWTH
from fastreg.kernels.rows.chunk import BLOCK_ROWS, WEIGHT, WIDTH, Chunk
from fastreg.kernels.rows.fold_gram import fold_of
from fastreg.kernels.rows.pack import choose_shift
from fastreg.kernels.simd import LANES
from fastreg.kernels.workspace import codes_at, flags_at, floats_at, whole_lines

Labels = Annotated[NDArray[np.int64], types.Array(types.int64, 1, "A", readonly=True)]

_SHUFFLE = int(np.random.SeedSequence(0).generate_state(1)[0])  # that of `cv=` with seed=0
_MOST_AT_ONCE = 32  # folds whose products the workspace has room for
_MOST_FOLDS = 2**31 - 1


@anywhere
def _cell_length(size: int) -> int:
    return whole_lines(triangle(size) + 1)


@anywhere
def _products_length(size: int) -> int:
    size = min(size, MOST_IN_LANES)
    return problems_length(size, LANES) + _MOST_AT_ONCE * _cell_length(size)


@anywhere
def folds_length(n_rows: int, n_columns: int) -> int:
    """Return the room for the folds' products, and then a code and a flag for each row."""
    return _products_length(n_columns + 2) + n_rows // 2 + n_rows // 8 + 2


@inner
def _deal(labels: Labels, n_folds: int, codes: CodeVector) -> int:
    """Give each row its fold, and return the number of folds."""
    n_rows = len(codes)
    for label in labels:
        if not 0 <= label < n_rows or len(labels) != n_rows:
            raise ValueError(
                "cv must give each row of X a fold, from 0 to below the number of rows."
            )
        n_folds = max(n_folds, label + 1)
    if not 2 <= n_folds <= min(n_rows, _MOST_FOLDS):
        raise ValueError("cv must give from 2 folds to as many as X has rows.")
    for i in range(len(labels)):
        codes[i] = labels[i]
    for start in range(0, n_rows - len(labels), n_folds):
        fold = fold_of(start, n_folds, _SHUFFLE)
        for i in range(start, min(start + n_folds, n_rows)):
            codes[i], fold = fold, fold + 1 if fold + 1 < n_folds else 0
    return n_folds


@inner
def _refit(job: Job, codes: CodeVector, fold: int, keep: Flags) -> tuple[float, float]:
    """Return a fold's weighted squared errors and its weight, from the rows."""
    whole, block, count = job.chunk, job.run.scratch.block, 0
    for i in range(len(keep)):
        keep[i] = codes[i] != fold
        count += keep[i]
    if not count:
        raise ValueError("cv gives every row the same fold; there must be at least two.")
    if count == len(keep):
        return 0.0, 0.0
    others = Chunk(
        whole.table, 0, whole.stop, whole.n_dense, whole.weighted, keep,
        whole.entry_starts, whole.entry_slots, whole.entry_values,
    )  # fmt: skip
    solve_job(others, job.run, True)
    total, total_weight = 0.0, 0.0
    for row in range(0, len(keep), BLOCK_ROWS):
        for i in range(measure(whole, row, job.run, False)):
            weight = 0.0 if keep[row + i] else block[len(block) - WEIGHT, i]
            total += weight * block[len(block) - RESIDUAL, i] ** 2
            total_weight += weight
    return total, total_weight


@inner
def _sum_folds(job: Job, codes: CodeVector, problems: Problems, cells: Matrix) -> None:
    size = job.chunk.n_dense
    clear(cells)
    clear(problems.sums)
    clear(job.run.results[:1])
    shift = job.run.results[0, :size]
    if problems.intercept:
        choose_shift(job.chunk, job.run.scratch, shift)
    add_group_products(job.chunk, codes, shift, job.run.scratch, cells)
    for j in range(size):
        for lane in range(LANES):
            problems.columns[ORIGIN * size + j, lane] = shift[j]


@inner
def _solve_others(cells: Matrix, first: int, problems: Problems) -> int:
    """Fit all but one fold in each lane, and return a bit for each lane that needs the rows."""
    for entry in range(len(problems.sums)):
        sums = problems.sums[entry]
        for lane in range(LANES):
            sums[lane] = 0.0
        for fold in range(len(cells)):  # nothing is subtracted, lest an outlier leave a trace
            value = cells[fold, entry]
            for lane in range(LANES):
                sums[lane] += 0.0 if fold == first + lane else value
    return solve_plain(problems, False)


@inner
def _score(cell: Vector, problems: Problems, lane: int) -> tuple[float, bool]:
    """Return dᵀGₖd, a fold's weighted squared errors, and whether enough digits are left."""
    size, total, spread = len(problems.rounding), 0.0, 0.0
    direction = problems.basis[triangle(size - 1) :, lane]
    for j in range(size):
        square = direction[j] * cell[triangle(j) + j] * direction[j]
        total, spread = total + square, spread + square
        for k in range(j):
            total += 2 * direction[j] * cell[triangle(j) + k] * direction[k]
    return total, problems.totals[RANK, lane] > 0 and spread < LARGEST_GROWTH * total


@kernel
def kfold_mse(
    X: View, y: View, weights: View, intercept: bool, work: Vector, n_folds: int, labels: Labels
) -> float:
    """Return Σw(y − ŷ)² / Σw, where each ŷ is from least squares on the other folds.

    `labels` gives each row's fold, or is empty for `n_folds` shuffled ones.
    """
    n_rows, size = X[N_ROWS], X[WIDTH] + 2
    job = open_job(X, y, weights, intercept, work, folds_length(n_rows, X[WIDTH]))
    by_row = job.rest + 8 * _products_length(size)
    codes, keep = codes_at(by_row, 1, n_rows)[0], flags_at(by_row + 4 * n_rows, 1, n_rows)[0]
    n_folds = _deal(labels, n_folds, codes)
    at_once = n_folds <= _MOST_AT_ONCE and size <= MOST_IN_LANES
    problems = problems_at(job.rest, LANES, job.run.problem.rounding, intercept)
    cells = floats_at(job.rest + 8 * problems_length(size, LANES), n_folds, _cell_length(size))
    if at_once:
        _sum_folds(job, codes, problems, cells)
    total, total_weight, doubts = 0.0, 0.0, -1
    for fold in range(n_folds):
        lane, errors, weight, is_trusted = fold % LANES, 0.0, 0.0, False
        if at_once and not lane:
            doubts = _solve_others(cells, fold, problems)
        if not doubts >> lane & 1:
            (errors, is_trusted), weight = _score(cells[fold], problems, lane), cells[fold, 0]
        if not is_trusted:
            errors, weight = _refit(job, codes, fold, keep)
        total, total_weight = total + errors, total_weight + weight
    return total / total_weight
