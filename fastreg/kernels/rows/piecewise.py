"""Columns that are polynomials between knots, as splines are."""

from fastreg.kernels.jit import ReadMatrix, ReadVector, Vector, kernel
from fastreg.kernels.simd import INTEGERS, LANES, Buffer, Code, Register, Value, vectorised


@vectorised()
def _fill(code: Code, x: Buffer, pieces: Buffer, table: Buffer, width: Value, out: Buffer) -> None:
    order = table.shape[0] / pieces.shape[1]
    with code.loop(0, x.shape[0]) as i:
        value, passed = x[i], Register(code.splat(0))
        with code.loop(0, pieces.shape[1], LANES) as first:
            passed.value += (pieces.load((0, first)) <= value).cast("zext", INTEGERS)
        piece = passed.value.fold()
        place = (value - pieces[1, piece]) * pieces[2, piece]
        with code.loop(0, width, LANES) as column:
            total = Register(code.splat(0.0))
            with code.loop(piece * order, (piece + 1) * order) as power:
                total.value = code.math("fmuladd", total.value, place, table.load((power, column)))
            out.store(i * width + column, total.value)


@kernel
def evaluate(x: ReadVector, pieces: ReadMatrix, table: ReadMatrix, width: int, out: Vector) -> None:
    """Fill the (n, width) `out` by Horner's rule. It has LANES spare values at its end.

    `pieces` is (3, m): where each ends, which is NaN from the last on, its origin and its scale.
    `table` has each piece's coefficients in turn, the highest power first, in the variable
    (x − origin)·scale. Both arrays' widths are multiples of LANES.
    """
    _fill(x, pieces, table, width, out)
