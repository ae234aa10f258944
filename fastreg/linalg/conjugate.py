"""Preconditioned conjugate gradients (Hestenes and Stiefel 1952), for many right sides at once."""

from collections.abc import Callable

import numpy as np

from fastreg.data.parts import Floats

_DIVERGED = 1e8  # times the least residual: rounding has left the system without a solution
_FIRST_FORECAST = 4  # iterations


def conjugate_gradients(
    multiply: Callable[[Floats], Floats],
    precondition: Callable[[Floats], Floats],
    residual: Floats,
    goal: Floats,
    most_steps: int,
    *,
    forecasts: bool = False,
) -> tuple[Floats, Floats]:
    """Solve A X = B for a positive semi-definite A, where `residual` starts as B and is updated.

    Each column stops when its rᵀM⁻¹r reaches its `goal`. Returns X and each column's rᵀM⁻¹r. If it
    `forecasts`, it gives up once its rate so far would not finish within `most_steps`.
    """
    solution, direction = np.zeros_like(residual), precondition(residual)
    size = first = np.einsum("ij,ij->j", residual, direction)
    best, least, is_open = solution.copy(), size.copy(), size > goal
    with np.errstate(all="ignore"):
        for step in range(1, most_steps + 1):
            if not is_open.any():
                break
            product = multiply(direction)
            length = size / np.einsum("ij,ij->j", direction, product)
            is_open &= (length > 0) & (length < np.inf)
            length = np.where(is_open, length, 0.0)
            solution += length * direction
            residual -= np.multiply(product, length, out=product)
            turned, last = precondition(residual), size
            size = np.einsum("ij,ij->j", residual, turned)
            np.copyto(best, solution, where=size < least)
            least = np.fmin(least, size)
            is_open &= (size > goal) & (size < _DIVERGED * least)
            direction *= np.where(is_open, size / last, 0.0)
            direction += turned
            expected = first * (least / first) ** (most_steps / step)
            if forecasts and step >= _FIRST_FORECAST and (is_open & (expected > goal)).any():
                return solution, size
    return best, least
