"""Proving that no finite estimate exists: a direction along which no row's fit gets worse.

That is a d with xᵢ·d ≥ 0 where y is at the top of its range, xᵢ·d ≤ 0 where y is zero and xᵢ·d = 0
elsewhere, but not zero throughout: separation (Albert and Anderson 1984).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fastreg.data.design import Design
from fastreg.data.parts import Floats, Mask, take
from fastreg.data.rows import Rows
from fastreg.exceptions import listed
from fastreg.generalised.problem import Problem
from fastreg.kernels.glm.links import LOG
from fastreg.passes.driver import row_pass
from fastreg.passes.rowwise import QuadraticForm, evaluate_pieces

_NEGLIGIBLE = 1e-7  # of the largest part of a direction, or of the best row's gain
_CANCELLED = 1e-9  # of the terms of a row's sum, below which the row does not move
_FEW_COLUMNS = 1, 2, 3, 4, 6, 10, 20, 50


def separating_columns(
    problem: Problem, shift: Floats, reach: Floats, candidates: Sequence[Floats]
) -> Mask | None:
    """Return the columns of the first candidate that separates, by position, or None.

    Candidates combine the shifted columns, whose largest sizes are `reach`.
    """
    for candidate in candidates:
        parts = abs(candidate) * reach
        direction = np.where(parts > _NEGLIGIBLE * parts.max(), candidate, 0.0)
        harm, harm_past_rounding, gain = _extreme_moves(problem, shift, direction)
        if gain > 0 and harm_past_rounding <= 0 and harm <= _NEGLIGIBLE * gain:
            if harm < 0 and problem.family.is_classifier:
                direction = _simplest(problem, shift, direction, parts)
            return direction != 0
    return None


@row_pass(np.maximum)
def _largest(
    rows: Rows,
    shift: Floats,
    directions: Floats,
    quadratic: QuadraticForm | None,
    measure: Callable[[Floats, Floats], list[Floats]],
) -> Floats:
    """Return the maximum of each of `measure(y, values)` over the rows that have weight."""
    found: list[list[float]] = []

    def largest(start: int, values: Floats) -> list[float]:
        used = ~np.isnan(values[0])
        if rows.weights is not None:
            used &= take(rows.weights, start, start + len(used)) > 0
        return [
            float(np.where(used, each, -np.inf).max()) for each in measure(values[0], values[1:])
        ]

    wanted = rows, shift, np.vstack([np.eye(1, len(shift), len(shift) - 1), directions]), quadratic
    evaluate_pieces(*wanted, lambda piece, values: largest(piece.chunk.start, values), found.append)
    return np.array(found).max(axis=0)


def _extreme_moves(problem: Problem, shift: Floats, direction: Floats) -> Floats:
    """Return the worst move of any row, the same less its rounding, and the best move."""
    rows = problem.rows
    highest = 1.0 if problem.family.is_classifier and problem.family.link_code != LOG else np.inf
    dense = rows.dense_positions[direction[rows.dense_positions] != 0]
    terms = np.zeros((len(dense), len(direction)))
    terms[np.arange(len(dense)), dense] = direction[dense]
    sparse = direction[rows.sparse_positions]
    quadratic = QuadraticForm(terms, np.diag(sparse**2) if sparse.any() else None)

    def measure(y: Floats, values: Floats) -> list[Floats]:
        move, terms_sq = values
        harm = np.where(y >= highest, -move, np.where(y <= 0, move, abs(move)))
        return [harm, harm - _CANCELLED * np.sqrt(terms_sq), -harm]

    return _largest(problem.rows, shift, direction[None], quadratic, measure)


def _simplest(problem: Problem, shift: Floats, direction: Floats, parts: Floats) -> Floats:
    """Drop the columns that complete separation does not need, for it pulls all of them along."""
    order = np.argsort(-parts[1:]) + 1
    trials = np.zeros((len(_FEW_COLUMNS) + 1, len(direction)))
    for trial, count in zip(trials[1:], _FEW_COLUMNS, strict=True):
        trial[order[:count]] = direction[order[:count]]

    def measure(y: Floats, values: Floats) -> list[Floats]:
        return [*np.where(y <= 0, values, -np.inf), *np.where(y > 0, -values, -np.inf)]

    failures, successes = _largest(problem.rows, shift, trials, None, measure).reshape(2, -1)
    apart = failures + successes < 0 if problem.intercept else np.maximum(failures, successes) < 0
    trials[:, 0] = direction[0]
    return trials[apart.argmax()] if apart.any() else direction


def terms_at(design: Design, marked: Mask) -> dict[str, list[str]]:
    """Return the terms of some columns, marked by position, each with those of its columns."""
    found: dict[str, list[str]] = {}
    term_of = np.repeat(np.arange(len(design.terms)), design.term_widths)
    for j in np.flatnonzero(marked[1:-1]):
        found.setdefault(design.terms[term_of[j]], []).append(design.names[j + design.intercept])
    return found or ({"Intercept": ["Intercept"]} if marked[0] else {})


def terms_listed(terms: dict[str, list[str]]) -> str:
    return listed(
        [
            term if columns == [term] or len(columns) > 5 else f"{term} ({', '.join(columns)})"
            for term, columns in terms.items()
        ]
    )
