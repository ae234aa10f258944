"""Products of sparse rows with a few vectors at once: Xb, Xᵀu, and XᵀWXb in one reading.

The vectors lie side by side, so an entry costs one vector instruction for all of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from fastreg.kernels.jit import Matrix, ReadIntVector, ReadMatrix, ReadVector, kernel
from fastreg.kernels.simd import F64, I64, Buffer, Code, Register, Value, vectorised
from fastreg.kernels.vectors import ReadRowNumbers

MOST_VECTORS = 12  # in one trip through the rows
_FETCHED_FROM, _AHEAD = 4, 24  # vectors whose tables outgrow the near caches, and entries

Singles = Annotated[NDArray[np.float32], types.Array(types.float32, 2, "C")]


class Entries(NamedTuple):
    """Rows in CSR form, after a constant that is column 0."""

    starts: ReadIntVector
    columns: ReadRowNumbers  # each less `first`
    values: ReadVector  # a single one stands for all
    first: int


def _emit_rows(
    code: Code, entries: Any, buffers: list[Buffer], squared: Value, lane: Value, lanes: int
) -> None:
    coefs, weights, given, out, sums = buffers
    has_coefs, has_weights, has_given, has_out, has_sums = (each.shape[0] > 0 for each in buffers)
    stride, plain = (
        (entries.values.shape[0] > 1).cast("zext", I64),
        code.select(has_coefs, 0.0, 1.0),
    )
    # LLVM would move a vector of any other width than a power of two through the stack.
    parts = [(lane + (lanes & -2 * width), width) for width in (8, 4, 2, 1) if lanes & width]
    total, other, constant = (
        [Register(code.splat(0.0, width)) for _, width in parts] for _ in range(3)
    )

    def entry(at: Value, table: Buffer) -> tuple[Value, Value]:
        if lanes >= _FETCHED_FROM:
            ahead = entries.columns[code.math("smin", at + _AHEAD, entries.columns.shape[0] - 1)]
            for k in {0, lanes - 1}:
                code.prefetch(table.address((ahead.cast("zext", I64) + entries.first, lane + k)))
        return entries.columns[at].cast("zext", I64) + entries.first, entries.values[at * stride]

    def each(registers: list[Register]) -> Iterator[tuple[Register, Value, int]]:
        return ((own, *part) for own, part in zip(registers, parts, strict=True))

    def add_product(registers: list[Register], at: Value) -> None:
        column, value = entry(at, coefs)
        for own, k, width in each(registers):
            own.value = code.math("fmuladd", value, coefs.load((column, k), width), own.value)

    with code.loop(0, entries.starts.shape[0] - 1) as row:
        start, stop = entries.starts[row], entries.starts[row + 1]
        for own, _, width in each(total):
            own.value = code.splat(plain, width)
        with code.when(has_given):
            for own, k, width in each(total):
                own.value = given.load((row, k), width)
        with code.when(has_coefs):
            for own, k, width in each(other):
                own.value = coefs.load(k, width)
            with code.loop(start, stop - 1, 2) as at:  # two sums need not wait for each other
                add_product(total, at)
                add_product(other, at + 1)
            with code.when(((stop - start) & 1) > 0):
                add_product(total, stop - 1)
            for own, more in zip(total, other, strict=True):
                own.value += more.value
        with code.when(has_weights):
            for own, k, width in each(total):
                own.value *= weights.load((row, k), width).cast("fpext", ir.VectorType(F64, width))
        with code.when(has_out):
            for own, k, _ in each(total):
                out.store((row, k), own.value)
        with code.when(has_sums):
            for own, more in zip(constant, total, strict=True):
                own.value += more.value
            with code.loop(start, stop) as at:
                column, value = entry(at, sums)
                factor = code.select(squared, value * value, value)
                for own, k, width in each(total):
                    before = sums.load((column, k), width)
                    sums.store((column, k), code.math("fmuladd", factor, own.value, before))
    with code.when(has_sums):
        for own, k, width in each(constant):
            sums.store(k, sums.load(k, width) + own.value)


@vectorised()
def _multiply(
    code: Code, entries: Any, coefs: Buffer, weights: Buffer, given: Buffer, out: Buffer,
    sums: Buffer, squared: Value,
) -> None:  # fmt: skip
    count = code.math("smax", coefs.shape[1], sums.shape[1])
    with code.loop(0, count, MOST_VECTORS) as lane:
        for case in code.cases(code.math("smin", count - lane, MOST_VECTORS) - 1, MOST_VECTORS):
            _emit_rows(code, entries, [coefs, weights, given, out, sums], squared, lane, case + 1)


@kernel
def multiply_rows(
    starts: ReadIntVector, columns: ReadRowNumbers, values: ReadVector, first: int,
    coefs: ReadMatrix, weights: Singles, given: ReadMatrix, out: Matrix, sums: Matrix,
    squared: bool,
) -> None:  # fmt: skip
    """Find U = weights ∘ (given + X coefs), put it in `out`, and add XᵀU to `sums`.

    `coefs` and `sums` are (columns, vectors), and the others (rows, vectors). Any may be empty,
    which leaves its step out; with nothing to weigh, U is the weights. If `squared`,
    Xᵀ has the squares of its entries.
    """
    _multiply(Entries(starts, columns, values, first), coefs, weights, given, out, sums, squared)


Marks = Annotated[NDArray[np.bool_], types.Array(types.boolean, 2, "C", readonly=True)]


@kernel
def spread_rows(
    y: ReadVector, weights: ReadVector, marks: Marks, scales: ReadVector, out: Matrix
) -> None:
    """Repeat each row's y and weight for every fit, in `out[0]` and `out[1]`.

    The weight is times that fit's scale, or zero where `marks`, (rows, fits), leaves the row out.
    """
    count, ys, ws = len(scales), out[0], out[1]
    for i in range(len(y)):
        for k in range(count):
            at = np.uint64(i * count + k)
            ys[at], ws[at] = y[i], weights[i] * scales[k] * marks[i, k]
