"""Arrays laid out in one workspace, so that compiled callers need allocate nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import types

from fastreg.kernels import internals
from fastreg.kernels.jit import Vector, anywhere
from fastreg.kernels.simd import Buffer, Code, Value, vectorised

CACHE_LINE = 8  # floats in a cache line; a workspace has one to spare, for alignment


@anywhere
def whole_lines(length: int) -> int:
    """Round a number of floats up to whole cache lines."""
    return (length + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


@anywhere
def aligned_start(work: Vector) -> int:
    """Return the address of the workspace's first whole cache line."""
    return 8 * whole_lines((types.int64(work.ctypes.data) + 7) // 8)


def _matrix(code: Code, element: types.Type, address: Value, n_rows: Value, length: Value) -> Value:
    item = code.value(element.bitwidth // 8 if element != types.boolean else 1)
    shape, strides = [n_rows.ir, length.ir], [(length * item).ir, item.ir]
    kind = types.Array(element, 2, "C")
    array = internals.array_at(code.context, code.builder, kind, address.ir, shape, strides)
    return Value(code, array)


def _matrix_maker(element: types.Type) -> Callable[..., Any]:
    def matrix_at(code: Code, address: Value, n_rows: Value, length: Value) -> Value:
        return _matrix(code, element, address, n_rows, length)

    return vectorised(types.Array(element, 2, "C"))(matrix_at)


floats_at, integers_at, flags_at = map(_matrix_maker, (types.float64, types.int64, types.boolean))
codes_at = _matrix_maker(types.int32)


@vectorised(types.Array(types.float64, 2, "C"))
def aligned(code: Code, spacious: Buffer) -> Value:
    """Return a matrix of one row less, in the same memory, that starts on a cache line."""
    (n_rows, length), size = spacious.shape, 8 * CACHE_LINE
    return _matrix(
        code, types.float64, (spacious.address(0) + (size - 1)) & -size, n_rows - 1, length
    )
