"""Penalised least squares from columns: coordinate descent on the residuals, with extrapolation."""

import math
from typing import NamedTuple

import numpy as np

from fastreg.kernels.jit import IntVector, Matrix, ReadVector, Vector, inner, kernel
from fastreg.kernels.paths.coordinate import Penalty, best_move
from fastreg.kernels.vectors import RowNumbers, dot, subtract

MEMORY = 5  # sweeps from which a limit is extrapolated
_RELAX = 1.3  # longer steps than each coordinate's best reach the joint minimum sooner


class Compressed(NamedTuple):
    """Columns times the roots of weights that sum to 1. They are centred only as they are used."""

    values: Vector
    starts: IntVector
    rows: RowNumbers  # not read for a column that has every row
    centres: Vector  # each column times the roots; zero without an intercept
    sum_sq: Vector  # centred


class Descent(NamedTuple):
    """A point. The last of `residuals` is a multiple of the roots, to be added to the others."""

    coef: Vector
    residuals: Vector
    active: IntVector  # scratch from here on
    past_coefs: Matrix  # MEMORY + 1 vectors
    past_residuals: Matrix
    system: Matrix  # (MEMORY, MEMORY + 1)


@inner
def _move(columns: Compressed, j: int, value: float, point: Descent) -> None:
    residuals, step = point.residuals, value - point.coef[j]
    start, stop = np.uint64(columns.starts[j]), np.uint64(columns.starts[j + 1])
    point.coef[j] = value
    residuals[len(residuals) - 1] += step * columns.centres[j]
    if columns.starts[j + 1] - columns.starts[j] == len(residuals) - 1:
        subtract(residuals[:-1], step, columns.values[start:stop])
    else:
        for at in range(start, stop):
            residuals[columns.rows[at]] -= step * columns.values[at]


@inner
def _sweep(
    columns: Compressed, penalty: Penalty, lam: float, point: Descent, count: int, relax: float
) -> float:
    """Move the first `count` of the active list, and return their worst KKT violation.

    Steps are lengthened `relax` times. If it is zero, only the KKT violators are moved.
    """
    values, rows, residuals = columns.values, columns.rows, point.residuals
    n_rows, worst = len(residuals) - 1, 0.0
    for k in range(count):
        j = point.active[k]
        start, stop = np.uint64(columns.starts[j]), np.uint64(columns.starts[j + 1])
        score, coef = residuals[n_rows] * columns.centres[j], point.coef[j]
        if columns.starts[j + 1] - columns.starts[j] == n_rows:
            score += dot(values[start:stop], residuals)
        else:
            for at in range(start, stop):
                score += values[at] * residuals[rows[at]]
        best, violation = best_move(penalty, j, lam, coef, score, columns.sum_sq[j])
        worst = max(worst, violation)
        if violation > (0.0 if relax else 1.0):
            further = coef + relax * (best - coef)
            _move(columns, j, further if relax and further * best > 0.0 else best, point)
    return worst


@inner
def _list_active(point: Descent, at_zero: bool) -> int:
    count = 0
    for j in range(len(point.coef)):
        point.active[count] = j
        count += (point.coef[j] == 0.0) == at_zero
    return count


@inner
def _remember(point: Descent, count: int, sweep: int) -> None:
    for k in range(count):
        point.past_coefs[sweep, k] = point.coef[point.active[k]]
    for i in range(len(point.residuals)):
        point.past_residuals[sweep, i] = point.residuals[i]


@inner
def _mixture(point: Descent, count: int) -> None:
    """Turn the past into steps, and put the mixture of them that is shortest in `system`."""
    past, system = point.past_coefs, point.system
    for sweep in range(MEMORY):
        subtract(past[sweep, :count], 1.0, past[sweep + 1])
        subtract(point.past_residuals[sweep], 1.0, point.past_residuals[sweep + 1])
        for other in range(sweep + 1):
            system[sweep, other] = system[other, sweep] = dot(past[sweep, :count], past[other])
        system[sweep, sweep] *= 1.0 + 1e-12
        system[sweep, MEMORY] = 1.0
    for sweep in range(MEMORY):
        for other in range(MEMORY):
            if other != sweep:
                subtract(
                    system[other],
                    system[other, sweep] / system[sweep, sweep],
                    system[sweep],
                )
    total = 0.0
    for sweep in range(MEMORY):
        system[sweep, MEMORY] /= system[sweep, sweep]
        total += system[sweep, MEMORY]
    for sweep in range(MEMORY):
        system[sweep, MEMORY] /= total


@inner
def _extrapolate(
    columns: Compressed, penalty: Penalty, lam: float, point: Descent, count: int
) -> None:
    """Jump toward the limit of the last sweeps (Anderson's method), if that is downhill."""
    _mixture(point, count)
    coef, residuals, past = point.coef, point.residuals, point.past_coefs
    share, rise = 0.0, 0.0
    for sweep in range(1, MEMORY):
        share += point.system[sweep - 1, MEMORY]
        subtract(past[MEMORY, :count], -share, past[sweep])
        subtract(residuals, -share, point.past_residuals[sweep])
    for k in range(count):
        j = point.active[k]
        before, after = coef[j], past[MEMORY, k]
        past[MEMORY, k], coef[j] = before, after
        if before * after <= 0.0 and (penalty.positive or penalty.l1[j] > 0.0):
            _move(columns, j, 0.0, point)
        growth = abs(coef[j]) - abs(before)
        if penalty.power != 1.0:
            growth = (abs(coef[j]) ** penalty.power - abs(before) ** penalty.power) / penalty.power
        rise += penalty.l1[j] * growth + penalty.l2[j] * (coef[j] ** 2 - before**2) / 2
    old, n_rows = point.past_residuals[MEMORY], len(residuals) - 1
    growth = dot(residuals[:n_rows], residuals) - dot(old[:n_rows], old)
    if not 2 * lam * rise + growth - (residuals[n_rows] ** 2 - old[n_rows] ** 2) < 0.0:
        for k in range(count):
            coef[point.active[k]] = past[MEMORY, k]
        for i in range(len(residuals)):
            residuals[i] = old[i]


@kernel
def minimise_columns(
    columns: Compressed, penalty: Penalty, lam: float, n_cycles: int, point: Descent
) -> float:
    """Move `point` toward the minimum of ‖y − Xb‖² / 2 + penalty, and return its KKT violation.

    Each of at most `n_cycles` makes MEMORY sweeps of coordinate descent on the active set, and
    extrapolates them by Anderson's method (Bertrand and Massias 2021).
    """
    relax, worst = _RELAX if penalty.power == 1.0 else 1.0, math.inf
    for _ in range(n_cycles):
        _sweep(columns, penalty, lam, point, _list_active(point, True), 1.0 * (penalty.power > 1.0))
        count = _list_active(point, False)
        for sweep in range(MEMORY):
            _remember(point, count, sweep)
            worst = _sweep(columns, penalty, lam, point, count, relax)
            if worst <= 1.0:
                break
        if worst > 1.0:
            _remember(point, count, MEMORY)
            _extrapolate(columns, penalty, lam, point, count)
            continue
        for j in range(len(point.coef)):
            point.active[j] = j
        worst = _sweep(columns, penalty, lam, point, len(point.coef), 0.0)
        if worst <= 1.0:  # nothing moved, so every KKT violation was measured at this point
            break
    return worst if math.isfinite(dot(point.residuals, point.residuals)) else math.inf


@kernel
def carry_on(columns: Compressed, ratio: float, last_coef: ReadVector, point: Descent) -> None:
    """Continue the path's last stretch `ratio` times as far, stopping coefficients at zero."""
    for j in range(len(point.coef) if ratio else 0):
        if point.coef[j] != 0.0:
            guess = point.coef[j] + ratio * (point.coef[j] - last_coef[j])
            _move(columns, j, guess if guess * point.coef[j] > 0.0 else 0.0, point)
