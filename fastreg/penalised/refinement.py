"""Settling the solutions where a tiny penalty leaves nearly dependent columns undamped.

A Gram matrix squares the condition number, so it loses such directions. A root of it does not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastreg.data.parts import Floats, Integers, Mask
from fastreg.kernels.ols.orthogonalise import EPSILON
from fastreg.kernels.paths.coordinate import WEAK, Penalty
from fastreg.linalg.cholesky import factorise
from fastreg.linalg.ridge import whiten
from fastreg.passes.blas import matmul, one_blas_thread
from fastreg.penalised.penalty import blocks_of

# Growth is how many times the rounding of the Gram matrix is magnified in a solution.
_LARGEST_GROWTH = 1e6  # that is left as it is
_VIOLATING_GROWTH = 1e10  # that counts as a KKT violation, if there is no root to settle it
_USABLE_GROWTH = 1e12  # from which the Gram matrix no longer points the way
_HOLDING, _RUN_OFF = 1e-9, 1e3  # a penalty on a unit column, and a coefficient of one
_NOISE = 1e-13  # in a score
_LEAST_SIZE = 1e-12  # a singular value; below it, columns count as dependent
_SETTLED, _ALLOWED = 1e-11, 1e-6  # changes to the fitted values of a unit response
_MOST_TURNS = 200


class Root(NamedTuple):
    """L, (p, k), with LLᵀ the standardised Gram matrix, and a target t with Lt the scores."""

    vectors: Floats
    target: Floats

    def whiten(self, columns: Integers, curvatures: Floats) -> tuple[Floats, Mask]:
        """Like `whiten`, but keep the directions that are lost in rounding, and mark them."""
        chosen = self.vectors[columns]
        gram = matmul(chosen, chosen.T)
        factor = factorise(gram + np.diag(curvatures), np.zeros(len(gram)), gram.diagonal() <= 0)
        sizes, directions = factor.lower.diagonal().copy(), factor.basis
        is_lost = sizes == 0
        lost = directions[is_lost]
        sizes[is_lost] = _LEAST_SIZE * np.sqrt((lost**2).sum(axis=1))
        left_sq = (matmul(lost, chosen) ** 2).sum(axis=1) + matmul(lost**2, curvatures)
        whitening = directions / sizes[:, None]
        # Plain aliases need no singular values.
        if _growth(whitening[~is_lost]) < _USABLE_GROWTH and (left_sq < sizes[is_lost] ** 2).all():
            return whitening, is_lost
        lengths = np.sqrt(1 + curvatures)
        stacked = np.vstack([chosen.T, np.diag(np.sqrt(curvatures))]) / lengths
        with one_blas_thread():
            _, sizes, vectors = np.linalg.svd(np.linalg.qr(stacked, "r"))
        return vectors / lengths / sizes.clip(_LEAST_SIZE)[:, None], sizes < _LEAST_SIZE


def _growth_with_aliases(whitening: Floats) -> float:
    return 1 / EPSILON if len(whitening) < whitening.shape[1] else _growth(whitening)


def _growth(whitening: Floats) -> float:
    return float((whitening**2).sum(axis=0).max(initial=0.0))


def doubts(
    gram_of: Callable[[Integers], Floats],
    penalty: Penalty,
    used: Mask,
    lambdas: Floats,
    coefs: Floats,
    most_columns: float = np.inf,
) -> dict[int, float]:
    """Return, by position, the solutions that rounding may have moved, and their violations.

    More than `most_columns` columns with a weak penalty have no one solution, and are left.
    """
    strengths, found = np.where(used, penalty.l1 + penalty.l2, np.nan), {}
    least = strengths.min(where=used, initial=1e100)
    is_weak = lambdas * least < WEAK if blocks_of(penalty) is None else lambdas == 0
    for k in np.flatnonzero(is_weak)[::-1].tolist():
        is_free = (coefs[k] != 0) | (lambdas[k] * penalty.l1 < _NOISE)
        weak = np.flatnonzero(is_free & (lambdas[k] * strengths < WEAK))
        if len(weak) > most_columns:
            continue
        whitening = whiten(gram_of(weak), lambdas[k] * penalty.l2[weak])
        # A lasso's corners hold columns that are as good as dependent, unless they have run off.
        is_held = (lambdas[k] * penalty.l1[weak] > _HOLDING).all() and (
            abs(coefs[k]) < _RUN_OFF
        ).all()
        growth = _growth(whitening) if is_held else _growth_with_aliases(whitening)
        if growth < _LARGEST_GROWTH:
            break  # and larger λ are safer still
        found[k] = growth / _VIOLATING_GROWTH
    return found


def settle(root: Root, penalty: Penalty, lam: float, coef: Floats) -> float:
    """Move `coef` to the minimum by active-set Newton steps, and return its KKT violation."""
    l1, l2, power = lam * penalty.l1, lam * penalty.l2, penalty.power
    lower, upper, has_corner = penalty.lower, penalty.upper, (l1 > 0) & (power <= 1)
    may_enter, is_inside = (l1 == 0) | (power == 1), (lower < coef) & (coef < upper)
    signs, length, whitening = np.sign(coef) * is_inside, np.inf, None
    signs[is_inside & (signs == 0) & may_enter & ~has_corner & root.vectors.any(axis=1)] = 1.0
    # Residuals are carried along: made afresh, large coefficients would drown them in rounding.
    residuals = root.target - matmul(coef, root.vectors)
    for _ in range(_MOST_TURNS):
        scores = matmul(root.vectors, residuals)
        if length < _SETTLED:
            pushes = scores - l2 * coef
            up = np.where(coef < upper, pushes - np.where(coef < 0, -l1, l1), 0.0)
            down = np.where(coef > lower, np.where(coef > 0, l1, -l1) - pushes, 0.0)
            excess = np.maximum(up, down) * may_enter * (signs == 0)
            if excess[best := excess.argmax()] <= _NOISE / 10:
                return float(EPSILON * abs(coef).sum() / _ALLOWED)
            signs[best], whitening = np.sign(coef[best] or scores[best]), None
        columns = np.flatnonzero(signs)
        old, curvatures, pulls = coef[columns], l2[columns], (l1 * signs)[columns]
        if power != 1:
            magnitudes = abs(old) + (old == 0)
            pulls = np.sign(old) * l1[columns] * magnitudes ** (power - 1)
        downhill = scores[columns] - curvatures * old - pulls
        if power > 1:  # the parabola that stays above the penalty
            curvatures = curvatures + abs(pulls) / magnitudes
        if whitening is None or (power > 1 and lam):
            whitening, is_lost = root.whiten(columns, curvatures)
        effects = matmul(whitening, downhill)
        effects[is_lost & (abs(effects) < _NOISE / _LEAST_SIZE)] = 0.0
        step, length = matmul(effects, whitening), float(np.sqrt(effects @ effects))
        if length < _SETTLED + _rounding(whitening[~is_lost], residuals, pulls):
            length = 0.0
        side = np.where(has_corner, signs, 0.0)[columns]
        floors = np.maximum(lower[columns], np.where(side > 0, 0.0, -np.inf))
        walls = (old + step).clip(
            floors, np.minimum(upper[columns], np.where(side < 0, 0.0, np.inf))
        )
        if len(crossing := np.flatnonzero(walls != old + step)):
            first = crossing[(shares := (walls - old)[crossing] / step[crossing]).argmin()]
            step *= shares.min()
            signs[columns[first]], length, whitening = 0.0, np.inf, None
            may_enter[columns[first]] &= old[first] != walls[first]  # it came in on rounding alone
        coef[columns] += step
        if len(crossing):
            coef[columns[first]] = walls[first]
        residuals -= matmul(step, root.vectors[columns])
    return (length if 0 < length < 1 else 1.0) / _ALLOWED


def _rounding(whitening: Floats, residuals: Floats, pulls: Floats) -> float:
    """Return the length of a step that the rounding of the scores could ask for."""
    noise = EPSILON * (np.sqrt((residuals**2).sum()) + abs(pulls).max(initial=0.0))
    return float(noise * np.sqrt((whitening**2).sum()))
