"""Least squares for many responses on one factorisation, each with the care that one would get."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from fastreg.data.moments import Moments
from fastreg.data.parts import Floats, Mask
from fastreg.data.responses import Panel, Responses
from fastreg.data.rows import Rows
from fastreg.kernels.responses import take_steps, unshift_directions
from fastreg.passes.blas import matmul
from fastreg.passes.responses import (
    Cross,
    cross_products,
    exact_gradients,
    for_panels,
    summarise_panel,
)
from fastreg.solvers.least_squares import MOST_STEPS, Accuracy, assemble, orthogonal_columns
from fastreg.solvers.solution import Solution, express


@dataclass(frozen=True)
class Solutions:
    """The members of a `Solution` that depend on the response, with a line for each."""

    effects: Floats
    coef: Floats
    residual_directions: Floats
    rss: Floats

    def of(self, index: int, shared: Solution, shift: Floats) -> Solution:
        return replace(
            shared,
            shift=shift,
            effects=self.effects[index],
            coef=self.coef[index],
            residual_direction=self.residual_directions[index],
            rss=float(self.rss[index]),
        )


def summarise_responses(panels: list[Panel], shared: Moments, centre: bool) -> Cross:
    """`shared` are the moments of the same rows with any response."""
    known = shared.shift[:-1], shared.total_weight, centre
    parts = for_panels(panels, lambda panel: summarise_panel(panel, *known))
    return Cross(*map(np.concatenate, zip(*parts, strict=True)))


def moments_of(index: int, shared: Moments, cross: Cross) -> Moments:
    """Return one response's moments."""
    products, shift = shared.products.copy(), np.append(shared.shift[:-1], cross.shift[index])
    products[-1] = products[:, -1] = cross.products[index]
    return replace(shared, products=products, shift=shift)


def solve_responses(
    responses: Responses,
    rows: Rows,
    panels: list[Panel],
    summary: tuple[Moments, Cross],
    intercept: bool,
    solver: str,
) -> tuple[Solution, Solutions]:
    """Return the solution for a response of zeros, which has all that is shared, and each one's."""
    moments, cross = summary
    factor, change = orthogonal_columns(rows, moments, intercept, solver)
    basis, size = express(factor.basis, change), len(moments.shift)
    basis[-1] = factor.lower[-1] = 0.0
    shared = assemble(moments, factor, change, basis, np.zeros(size - 1), 0.0)
    shared = replace(shared, shift=np.append(moments.shift[:-1], 0.0))
    shifts = np.tile(moments.shift, (len(cross.shift), 1))
    shifts[:, -1] = cross.shift

    def changed_products(panel: Panel) -> Floats:
        shift = np.append(moments.shift[:-1], cross.shift[panel.chosen])
        return cross_products(panel, shift, change)

    products = cross.products
    if len(change.positions):
        products = np.vstack(for_panels(panels, changed_products))
    effects, sum_sq = matmul(products, shared.whitening.T), cross.products[:, -1]
    shifted = shared.shifted(-matmul(effects, shared.whitening))
    shifted[:, -1] = 1.0
    directions = shifted.copy()
    unshift_directions(shifts, directions)

    accuracy = Accuracy(rows, moments, factor, basis, solver)
    spreads = np.sqrt(matmul(shifted[:, :-1] ** 2, moments.products.diagonal()[:-1]) + sum_sq)
    rss = (sum_sq - np.einsum("ij,ij->i", effects, effects)).clip(0.0)
    errors, rss_is_right = accuracy.of_products(spreads, rss)

    def refine(panel: Panel) -> None:
        chosen = panel.chosen
        own, own_shifted, falls = directions[chosen], shifted[chosen], np.empty(panel.width)
        parts, sums_sq = exact_gradients(panel, own)
        lines, space = parts.reshape(-1, size - 1), (falls, np.empty((2, size)))
        take_steps(lines, shifts[chosen], basis.copy(), factor.lower, own, own_shifted, *space)
        directions[chosen], shifted[chosen] = own, own_shifted
        rss[chosen] = (sums_sq - falls).clip(0.0)
        errors[chosen], rss_is_right[chosen] = accuracy.of_step(falls, rss[chosen])

    for _ in range(MOST_STEPS):
        unsettled: Mask = ~(rss_is_right & accuracy.suffices(errors, directions, rss))
        if not unsettled.any():
            break
        for_panels(panels if unsettled.all() else responses.panels(rows, unsettled), refine)
    return shared, Solutions(effects, 0.0 - directions[:, :-1], shifted, rss)
