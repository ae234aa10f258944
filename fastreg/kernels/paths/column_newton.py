"""A wide GLM's elastic net at one λ, compiled, since working sets would be mostly Python.

It is the proximal Newton method of penalised/proximal_newton.py, with the same KKT certificate.
Each step scores every column, and reweights for coordinate descent only those that are in or would
come in (Yuan, Ho and Lin 2012). λ falls toward its goal with each of the first steps.
"""

import math
from typing import NamedTuple

from fastreg.kernels.glm.families import KernelFamily
from fastreg.kernels.glm.terms import family_terms
from fastreg.kernels.jit import IntVector, Matrix, Vector, inner, kernel
from fastreg.kernels.paths.coordinate import Penalty, best_move
from fastreg.kernels.paths.descent import (
    BlockBases,
    Compressed,
    Descent,
    column_score,
    minimise_columns,
    move_column,
)
from fastreg.kernels.vectors import dot

_STRIDE = 0.5  # of λ in one step
_FORCING, _MOST_CYCLES, _MOST_HALVINGS = 0.05, 200, 30
_LEAST_WEIGHT = 1e-6  # of the mean one
LEVEL, INTERCEPT, VIOLATION = range(3)  # places in a state: the λ reached, and at the point there


class ColumnLoss(NamedTuple):
    """Half the deviance, under weights that make the null model's information 1."""

    model: KernelFamily
    y: Vector
    weights: Vector
    offset: Vector
    intercept: bool


class Step(NamedTuple):
    """Working space, with room for all the columns."""

    chosen: IntVector
    columns: Compressed
    by_column: Matrix  # (6, p): the chosen columns' penalty, and where they start from
    by_row: Matrix  # (5, n): the terms, the predictor and the roots of the working weights
    point: Descent
    no_blocks: BlockBases


@inner
def _objective(
    penalty: Penalty, loss: ColumnLoss, lam: float, state: Vector, at: Descent, step: Step
) -> float:
    """Evaluate the rows at the point, whose residuals hold minus the slopes' part of η."""
    n_rows, terms, eta = len(loss.y), step.by_row[:3], step.by_row[3:4]
    for i in range(n_rows):
        eta[0, i] = state[INTERCEPT] + loss.offset[i] - at.residuals[i] - at.residuals[n_rows]
    family_terms(loss.model, eta, loss.y, loss.weights, terms)
    total = terms[2].sum() / 2
    for j in range(len(at.coef)):
        total += lam * (penalty.l1[j] * abs(at.coef[j]) + penalty.l2[j] * at.coef[j] ** 2 / 2)
    return total


@inner
def _reweigh(columns: Compressed, j: int, k: int, step: Step, intercept: bool) -> None:
    """Make column j, times the roots of the working weights, column k of the step's."""
    own, roots, first = step.columns, step.by_row[4], step.columns.starts[k]
    start, count = columns.starts[j], columns.starts[j + 1] - columns.starts[j]
    values, out, centre = (
        columns.values[start : start + count],
        own.values[first : first + count],
        0.0,
    )
    if count == len(roots):
        for i in range(count):
            out[i] = values[i] * roots[i]
        centre = dot(out, roots)
    else:
        for i in range(count):
            row = own.rows[first + i] = columns.rows[start + i]
            out[i] = values[i] * roots[row]
            centre += out[i] * roots[row]
    own.starts[k + 1], own.centres[k], sum_sq = first + count, centre * intercept, dot(out, out)
    own.sum_sq[k] = max(sum_sq - own.centres[k] ** 2, 1e-12 * sum_sq)


@inner
def _choose(
    columns: Compressed, penalty: Penalty, loss: ColumnLoss, lam: float, coef: Vector, step: Step
) -> int:
    """Gather the columns that are not zero or would move, given the rows' centred scores."""
    count, own = 0, step.by_column
    for j in range(len(coef)):
        if coef[j] == 0.0:
            score = column_score(columns, j, step.point.past_residuals[0])
            if best_move(penalty, j, lam, 0.0, score, columns.sum_sq[j])[0] == 0.0:
                continue
        _reweigh(columns, j, count, step, loss.intercept)
        own[0, count], own[1, count], own[2, count] = penalty.l1[j], penalty.l2[j], penalty.slack[j]
        own[3, count], own[4, count], own[5, count] = penalty.lower[j], penalty.upper[j], coef[j]
        step.chosen[count], step.point.coef[count] = j, coef[j]
        count += 1
    return count


@inner
def _descend(penalty: Penalty, lam: float, count: int, step: Step) -> float:
    """Return the model's violation, and solve it: roughly, while the step is long."""
    own, columns, point = step.by_column, step.columns, step.point
    part = Descent(
        point.coef[:count], point.residuals, point.active, point.order, point.past_coefs,
        point.past_residuals, point.system,
    )  # fmt: skip
    exact = Penalty(own[0], own[1], own[2], own[3], own[4], penalty.most_slack, 1.0)
    violation = minimise_columns(columns, exact, step.no_blocks, lam, 0, part)
    if violation > 1.0:
        factor = max(violation * _FORCING, 0.5)
        for k in range(count):
            own[2, k] *= factor
        rough = Penalty(own[0], own[1], own[2], own[3], own[4], penalty.most_slack * factor, 1.0)
        minimise_columns(columns, rough, step.no_blocks, lam, _MOST_CYCLES, part)
    return violation


@kernel
def newton_step(
    columns: Compressed, penalty: Penalty, loss: ColumnLoss, goal: float, state: Vector,
    at: Descent, step: Step,
) -> bool:  # fmt: skip
    """Step from `at` toward the minimum at the `goal`, and say whether any step went downhill.

    `columns` are standardised, with no weights. `state` gets the KKT violation before the step.
    """
    lam = state[LEVEL] = max(goal, state[LEVEL] * _STRIDE)
    before = _objective(penalty, loss, lam, state, at, step)
    scores, weights, roots, n_rows = step.by_row[0], step.by_row[1], step.by_row[4], len(loss.y)
    least, centred, residuals = (
        _LEAST_WEIGHT * weights.sum(),
        step.point.past_residuals[0],
        step.point.residuals,
    )
    for i in range(n_rows):
        weights[i] = max(weights[i], least * loss.weights[i])
    total = weights.sum()
    lead = scores.sum() / total * loss.intercept
    for i in range(n_rows):
        roots[i], centred[i] = math.sqrt(weights[i] / total), scores[i] - lead * weights[i]
        residuals[i] = centred[i] / total / roots[i] if roots[i] else 0.0
    centred[n_rows] = residuals[n_rows] = 0.0
    count = _choose(columns, penalty, loss, lam, at.coef, step)
    violation = _descend(penalty, lam / total, count, step)
    state[VIOLATION] = (
        max(violation, abs(lead) / (penalty.most_slack / 100 + 1e-14)) if lam == goal else math.inf
    )
    starts, ends, intercept = step.by_column[5], step.point.coef, state[INTERCEPT]
    for k in range(count):
        lead -= (ends[k] - starts[k]) * (step.columns.centres[k] - columns.centres[step.chosen[k]])
    for halvings in range(_MOST_HALVINGS):
        length = 0.5**halvings
        state[INTERCEPT] = intercept + length * lead
        for k in range(count):
            move_column(columns, step.chosen[k], ends[k] - (1 - length) * (ends[k] - starts[k]), at)
        if _objective(penalty, loss, lam, state, at, step) <= before * (1 + 1e-12):
            return True
    return False
