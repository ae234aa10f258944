"""Level-1 BLAS operations on vectors of any length, for kernels to call."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from numba import types
from numpy.typing import NDArray

from fastreg.kernels.simd import LANES, Buffer, Code, Register, Value, vectorised

RowNumbers = Annotated[NDArray[np.uint32], types.Array(types.uint32, 1, "C")]
ReadRowNumbers = Annotated[NDArray[np.uint32], types.Array(types.uint32, 1, "C", readonly=True)]

GROUP = 8  # rows that are combined in one trip through the result
_CHAINS = 4  # independent sums, which hide the latency of an addition


def _steps(code: Code, start: Value, stop: Value) -> Iterator[tuple[Value, int]]:
    """Write the loop's body for whole vectors, and again for the values left over."""
    whole = start + ((stop - start) & -LANES)
    with code.loop(start, whole, LANES) as i:
        yield i, LANES
    with code.loop(whole, stop) as i:
        yield i, 1


@vectorised(types.float64)
def dot(code: Code, left: Buffer, right: Buffer) -> Value:
    """Return left · right[:len(left)]."""
    chains = [Register(code.splat(0.0)) for _ in range(_CHAINS)]
    whole = left.shape[0] & -(_CHAINS * LANES)
    with code.loop(0, whole, _CHAINS * LANES) as i:
        for chain, total in enumerate(chains):
            at = i + chain * LANES
            total.value = code.math("fmuladd", left.load(at), right.load(at), total.value)
    rest = {LANES: chains[0], 1: Register(code.splat(0.0, 1))}
    for i, lanes in _steps(code, whole, left.shape[0]):
        operands = left.load(i, lanes), right.load(i, lanes), rest[lanes].value
        rest[lanes].value = code.math("fmuladd", *operands)
    first, second, third, fourth = (total.value for total in chains)
    return ((first + second) + (third + fourth)).fold() + rest[1].value.lane(0)


@vectorised()
def subtract(code: Code, out: Buffer, factor: Value, vector: Buffer) -> None:
    """out −= factor · vector."""
    for i, lanes in _steps(code, code.value(0), out.shape[0]):
        out.store(i, code.math("fmuladd", -factor, vector.load(i, lanes), out.load(i, lanes)))


@vectorised()
def subtract_vectors(
    code: Code, out: Buffer, start: Value, factors: Buffer, matrix: Buffer, rows: Buffer
) -> None:
    """Subtract factors @ matrix[rows] from `out`, from position `start` on."""
    whole = factors.shape[0] & -GROUP
    for begin, end, size in (0, whole, GROUP), (whole, factors.shape[0], 1):
        with code.loop(begin, end, size) as first:
            group = [(-factors[first + k], rows[first + k]) for k in range(size)]
            for i, lanes in _steps(code, start, out.shape[0]):
                total = out.load(i, lanes)
                for factor, row in group:
                    total = code.math("fmuladd", factor, matrix.load((row, i), lanes), total)
                out.store(i, total)


@vectorised()
def rotate(code: Code, first: Buffer, second: Buffer, cosine: Value, sine: Value) -> None:
    """Apply a Givens rotation: (a, b) becomes (ca + sb, cb − sa)."""
    for i, lanes in _steps(code, code.value(0), first.shape[0]):
        a, b = first.load(i, lanes), second.load(i, lanes)
        first.store(i, code.math("fmuladd", cosine, a, sine * b))
        second.store(i, code.math("fmuladd", cosine, b, -sine * a))
