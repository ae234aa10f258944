"""Each row's score, information and deviance in its predictors, for the penalised solvers."""

from __future__ import annotations

import math
from typing import Protocol

from fastreg.kernels.elementary import Primitives
from fastreg.kernels.glm.families import DISTRIBUTIONS, KernelFamily
from fastreg.kernels.glm.links import LINKS, LOG
from fastreg.kernels.jit import Matrix, ReadMatrix, ReadVector, inlined, kernel
from fastreg.kernels.simd import LANES, Buffer, Code, Register, Value, vectorised

_FARTHEST = 450.0  # a predictor, just short of where the links' tails stop


class FamilyValues(Protocol):
    """A `KernelFamily` as a code generator receives it."""

    distribution: Value
    link: Value
    centre: Value
    parameter: Value


def emit_terms(code: Code, model: FamilyValues, eta: Value, y: Value, weight: Value) -> list[Value]:
    """Return w(y − μ)μ'/V(μ), wμ'²/V(μ) and the weighted deviance, which are NaN at an invalid μ.

    Far out, the deviance goes on along its tangent, to stay finite and convex.
    """
    xp = Primitives(code)
    mean, rest, slope, residual, variance, deviance = registers = [Register(eta) for _ in range(6)]
    near = xp.where(model.link > LOG, eta, xp.minimum(xp.maximum(eta, -_FARTHEST), _FARTHEST))
    for case in code.cases(model.link, len(LINKS)):
        mean.value, rest.value, slope.value = code.alike(*LINKS[case].inverse(xp, near))
        if LINKS[case].above > -math.inf:
            slope.value = xp.where(near > LINKS[case].above, slope.value, math.nan)
    for case in code.cases(model.distribution, len(DISTRIBUTIONS)):
        at, own = (y, mean.value, rest.value, model.parameter), DISTRIBUTIONS[case]
        found = code.alike(*own.error(xp, *at), own.deviance(xp, *at))
        for register, value in zip(registers[3:], found, strict=True):
            register.value = value
    ratio = xp.where(variance.value > 0.0, slope.value / variance.value, math.nan)
    score = ratio * residual.value
    terms = score, ratio * slope.value, deviance.value - 2.0 * score * (eta - near)
    return [xp.where(weight > 0.0, weight * term, 0.0) for term in terms]


def _weights_at(code: Code, weights: Buffer, row: Value) -> Value:
    weight = Register(code.splat(1.0))
    with code.when(weights.shape[0] > 0):
        weight.value = weights.load(row)
    return weight.value


@vectorised()
def _fill(
    code: Code, model: FamilyValues, eta: Buffer, y: Buffer, weights: Buffer, out: Buffer
) -> None:
    count, n_rows = eta.shape
    with code.loop(0, count) as k, code.loop(0, n_rows, LANES) as first:
        row = code.math("smin", first, n_rows - LANES)  # the last vector overlaps
        given = eta.load((k, row)), y.load(row), _weights_at(code, weights, row)
        for part, values in enumerate(emit_terms(code, model, *given)):
            out.store((part * count + k, row), values)


@inlined
def family_terms(
    model: KernelFamily, eta: ReadMatrix, y: ReadVector, weights: ReadVector, out: Matrix
) -> None:
    """Put the results of `emit_terms` for an (m, n) η in the thirds of a (3m, n) `out`.

    n is at least LANES. `weights` may be empty.
    """
    _fill(model, eta, y, weights, out)


@vectorised()
def _fill_softmax(
    code: Code, labels: Buffer, eta: Buffer, y: Buffer, weights: Buffer, out: Buffer
) -> None:
    xp, (count, n_rows), size = Primitives(code), eta.shape, labels.shape[0]
    with code.loop(0, count, size) as top, code.loop(0, n_rows, LANES) as first:
        row = code.math("smin", first, n_rows - LANES)
        weight, observed = _weights_at(code, weights, row), y.load(row)
        largest = Register(eta.load((top, row)))
        total, own = Register(code.splat(0.0)), Register(code.splat(0.0))
        with code.loop(top + 1, top + size) as k:
            largest.value = xp.maximum(largest.value, eta.load((k, row)))
        with code.loop(top, top + size) as k:
            lowered = eta.load((k, row)) - largest.value
            own.value = xp.where(observed.equals(labels[k - top]), lowered, own.value)
            out.store((k, row), power := xp.exp(lowered))
            total.value += power
        inverse = 1.0 / total.value
        with code.loop(top, top + size) as k:
            mean = out.load((k, row)) * inverse
            residual = xp.where(observed.equals(labels[k - top]), 1.0 - mean, -mean)
            out.store((k, row), xp.where(weight > 0.0, weight * residual, 0.0))
            out.store((count + k, row), xp.where(weight > 0.0, weight * mean * (1.0 - mean), 0.0))
        deviance = 2.0 * weight * (xp.log(total.value) - own.value)
        out.store((2 * count + top / size, row), xp.where(weight > 0.0, deviance, 0.0))


@kernel
def softmax_terms(
    labels: ReadVector, eta: ReadMatrix, y: ReadVector, weights: ReadVector, out: Matrix
) -> None:
    """Like `family_terms`, for the K classes that y calls by these `labels`.

    η is (mK, n), and `out` is (2mK + m, n), since each fit has one deviance.
    """
    _fill_softmax(labels, eta, y, weights, out)
