"""Every column of a matrix times a few vectors at once, in one reading of the matrix.

The vectors lie side by side, N_VECTORS to a row, and so do each column's results.
"""

from __future__ import annotations

from typing import Any

from fastreg.kernels.jit import IntVector, Matrix, ReadMatrix, ReadVector, kernel
from fastreg.kernels.simd import F64, LANES, Code, Register, Value, vectorised
from fastreg.kernels.vectors import ReadRowNumbers

N_VECTORS = 8
N_COLUMNS = max(LANES, 4)  # whose sums stay in registers
_ROW_MAJOR_ROWS = 16  # read together, each as a stream


@vectorised()
def _add_dense(
    code: Code, table: Any, vectors: Any, first_row: Value, stop_row: Value, ahead: Value, out: Any
) -> None:
    address, row_stride, column_stride, width = (table[i] for i in range(4))
    with code.loop(0, width, N_COLUMNS) as first:
        columns = [code.math("smin", first + k, width - 1) for k in range(N_COLUMNS)]
        sums = [Register(out.load((first + k, 0), N_VECTORS)) for k in range(N_COLUMNS)]
        with code.loop(first_row, stop_row) as row:
            vector, base = vectors.load((row, 0), N_VECTORS), address + row * row_stride
            code.prefetch(base + first * column_stride + ahead + row * table[4])
            for column, total in zip(columns, sums, strict=True):
                value = code.read(base + column * column_stride, F64)
                total.value = code.math("fmuladd", value, vector, total.value)
        for k, total in enumerate(sums):
            out.store((first + k, 0), total.value)


@kernel
def add_dense_products(table: IntVector, vectors: ReadMatrix, out: Matrix) -> None:
    """`table` holds a float64 matrix's address, strides and width, and room for one more number.

    `out` has a row for each column, and N_COLUMNS to spare.
    """
    n_rows, row_stride, column_stride = len(vectors), table[1], table[2]
    step, ahead, table[4] = n_rows, N_COLUMNS * column_stride, (N_COLUMNS - 1) * row_stride
    if abs(column_stride) < abs(row_stride):
        step, ahead, table[4] = _ROW_MAJOR_ROWS, _ROW_MAJOR_ROWS * row_stride, 0
    for first in range(0, n_rows, step):
        _add_dense(table, vectors, first, min(first + step, n_rows), ahead, out)


@vectorised()
def _set_sparse(code: Code, values: Any, starts: Any, rows: Any, vectors: Any, out: Any) -> None:
    with code.loop(0, starts.shape[0] - 1) as column:
        total = Register(code.splat(0.0, N_VECTORS))
        with code.loop(starts[column], starts[column + 1]) as at:
            vector = vectors.load((rows[at].cast("zext", at.ir.type), 0), N_VECTORS)
            total.value = code.math("fmuladd", values[at], vector, total.value)
        out.store((column, 0), total.value)


@kernel
def set_sparse_products(
    values: ReadVector, starts: IntVector, rows: ReadRowNumbers, vectors: ReadMatrix, out: Matrix
) -> None:
    """The matrix is compressed by column."""
    _set_sparse(values, starts, rows, vectors, out)
