"""A GLM's working weight and residual for one row, from the families' own functions."""

import functools
import math
from typing import Any

import numpy as np
from numba import cuda

from fastreg.kernels.glm.families import DISTRIBUTIONS, row_values
from fastreg.kernels.glm.links import LINKS
from fastreg.kernels.gpu import scalars
from fastreg.kernels.gpu.primitives import DeviceArray, Launchable, device, launchable

STARTING, CENTRE, PARAMETER = range(3)  # in `settings`


@functools.cache
def responder(distribution: int, link: int) -> Any:
    """Return `respond(eta, y, weight, settings)` for a row of positive weight.

    It gives the working weight wμ'²/V(μ), which is NaN at an invalid mean, the working residual
    (y − μ)/μ' and the deviance, as in glm/scoring.py.
    """
    own = DISTRIBUTIONS[distribution]
    error, deviance, start = device(own.error), device(own.deviance), device(own.start)
    inverse, forward = device(LINKS[link].inverse), device(LINKS[link].forward)
    above = LINKS[link].above

    @device
    def respond(
        eta: float, y: float, weight: float, settings: DeviceArray
    ) -> tuple[float, float, float]:
        used, y = eta, np.float64(y)
        if settings[STARTING]:
            used = forward(scalars, start(scalars, y, settings[CENTRE]))
        mean, rest, slope = inverse(scalars, used)
        residual, variance = error(scalars, y, mean, rest, settings[PARAMETER])
        working_weight = weight * (slope / variance) * slope
        if not (variance > 0.0 and used > above):
            working_weight = math.nan
        working = residual / slope + (used - eta) if working_weight > 0.0 else 0.0
        return (
            working_weight,
            working,
            weight * deviance(scalars, y, mean, rest, settings[PARAMETER]),
        )

    return respond


@functools.cache
def row_values_kernel(family: tuple[int, int]) -> Launchable:
    own, link = DISTRIBUTIONS[family[0]], LINKS[family[1]]
    values = device(row_values(device(link.inverse), device(own.error), device(own.deviance)))

    @launchable(4, variant=family)
    def fill_row_values(
        y: DeviceArray,
        weights: DeviceArray,
        eta: DeviceArray,
        parameter: DeviceArray,
        out: DeviceArray,
    ) -> None:
        """Fill a row of `out` for each of `row_values`."""
        i = cuda.grid(1)
        if i < len(eta):
            found = values(scalars, np.float64(y[i]), np.float64(weights[i]), eta[i], parameter[0])
            for k in range(len(found)):
                out[k, i] = found[k]

    return fill_row_values
