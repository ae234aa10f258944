"""The limited-memory BFGS correction of an inverse Hessian."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import numpy as np

from fastreg.data.parts import Floats, Mask


class Secants:
    """The latest steps s, each with the change y that it made in the gradient.

    Steps and gradients may have any one shape.
    """

    def __init__(self, memory: int = 12) -> None:
        self._pairs: deque[tuple[Floats, Floats, float]] = deque(maxlen=memory)

    def add(self, step: Floats, change: Floats) -> None:
        """Remember a pair, unless sᵀy ≤ 0, which would make the Hessian indefinite."""
        if (product := float(np.vdot(step, change))) > 0:
            self._pairs.append((step, change, product))

    def within(self, free: Mask) -> Secants:
        """Return the pairs on the `free` coordinates alone."""
        result = Secants(len(self._pairs))
        for step, change, _ in self._pairs:
            result.add(step * free, change * free)
        return result

    def solve(
        self, inverse: Callable[[Floats], Floats], gradient: Floats, *, rescale: bool = False
    ) -> Floats:
        """Return H · gradient by the two-loop recursion (Nocedal 1980).

        H is H₀, by which `inverse` multiplies, after a BFGS update for each pair. `rescale` first
        multiplies H₀ by sᵀy / yᵀH₀y of the latest.
        """
        shares = []
        for step, change, product in reversed(self._pairs):
            shares.append(np.vdot(step, gradient) / product)
            gradient = gradient - shares[-1] * change
        result = inverse(gradient)
        if rescale and self._pairs:
            _, change, product = self._pairs[-1]
            result *= product / np.vdot(change, inverse(change))
        for step, change, product in self._pairs:
            result += (shares.pop() - np.vdot(change, result) / product) * step
        return result
