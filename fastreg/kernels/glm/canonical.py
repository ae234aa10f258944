"""Each row's residual, variance and deviance under a canonical link, for the penalised solvers."""

from __future__ import annotations

from fastreg.kernels.elementary import Primitives
from fastreg.kernels.glm.families import DISTRIBUTIONS
from fastreg.kernels.glm.links import LINKS, LOG
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, kernel
from fastreg.kernels.simd import LANES, Buffer, Code, Value, vectorised

_FARTHEST = 450.0  # a predictor, just short of where the links' tails stop


@vectorised()
def _fill(
    code: Code, distribution: Value, parameter: Value, eta: Buffer, y: Buffer, out: Buffer
) -> None:
    xp, (count, n_rows) = Primitives(code), eta.shape
    for case in code.cases(distribution, len(DISTRIBUTIONS)):
        if (link := (own := DISTRIBUTIONS[case]).canonical_link) is None:
            continue
        with code.loop(0, count) as k, code.loop(0, n_rows, LANES) as first:
            row = code.math("smin", first, n_rows - LANES)  # the last vector overlaps
            near = predictor = eta.load((k, row))
            if link <= LOG:
                near = xp.minimum(xp.maximum(predictor, -_FARTHEST), _FARTHEST)
            at = y.load(row), *LINKS[link].inverse(xp, near)[:2]
            residual, variance = own.error(xp, *at, parameter)
            deviance = own.deviance(xp, *at, parameter) - 2.0 * residual * (predictor - near)
            for part, values in enumerate(code.alike(residual, variance, deviance)):
                out.store((part * count + k, row), values)


@kernel
def canonical_terms(
    distribution: int, parameter: float, eta: ReadMatrix, y: ReadVector, out: Matrix
) -> None:
    """Put y − μ, V(μ) and the unit deviance of a (K, n) η in the thirds of a (3K, n) `out`.

    n is at least LANES. Far out, the deviance goes on along its tangent, to stay finite and convex.
    """
    _fill(distribution, parameter, eta, y, out)
