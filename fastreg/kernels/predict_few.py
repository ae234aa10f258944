"""Predictions for a few rows, with no packing.

The operations and their order are those of project.py and trees/routing.py, so the results are the
same to the last bit. A kernel returns False at anything that deserves an error, a warning or a NaN.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numba import types

from fastreg.kernels.elementary import Primitives
from fastreg.kernels.glm.links import LINKS
from fastreg.kernels.jit import (
    IntMatrix,
    IntVector,
    Matrix,
    StridedMatrix,
    StridedVector,
    Vector,
    inner,
    kernel,
)
from fastreg.kernels.simd import FLOATS, LANES, Buffer, Code, Register, Value, transpose, vectorised
from fastreg.kernels.trees import routing

# The rows of a model, by position. Only a fit with aliased columns has the last.
SHIFT, DIRECTION, ALIAS = range(3)

# An operand: its row of `variables`; for a factor, the first level that has a column, the
# number of levels and the distance between their columns; and a position, if it ends a product.
VARIABLE, FIRST_LEVEL, N_LEVELS, STRIDE, POSITION = range(5)


class _Layout(NamedTuple):
    """Where a matrix's values are, in bytes."""

    address: int
    down: int
    across: int
    width: int


@vectorised(types.float64)
def _add_product(code: Code, total: Value, a: Value, b: Value) -> Value:
    return code.math("fmuladd", a, b, total)


@inner
def _accept(total: float, part: int, row: int, offset: StridedVector, out: Vector) -> bool:
    """Say whether a row's total for a part of the model is unremarkable, and keep a prediction."""
    if part == ALIAS:
        return abs(total) <= 1.0
    out[row] = total + offset[row] if len(offset) else total
    return abs(out[row]) < math.inf


@vectorised(types.int64)
def _total_in_lanes(
    code: Code, X: tuple[Value, ...], model: Buffer, part: Value, out: Buffer
) -> Value:
    """Total a matrix's rows a vector at a time, as far as its strides allow, and count them."""
    (address, down, across, width), n_rows = X, out.shape[0]
    by_columns, by_rows = down.equals(8), across.equals(8) & (down > 8)
    # A square may read past its row's end, so it must not reach the last rows.
    safe = code.select(by_rows, code.math("smax", n_rows - LANES // 2, 0), 0)
    stop, total = code.select(by_columns, n_rows, safe) & -LANES, Register(code.splat(0.0))

    def add(j: Value, values: Value) -> None:
        shifted = values - model[SHIFT, j + 1]
        total.value = code.math("fmuladd", model[part, j + 1], shifted, total.value)

    with code.either(by_columns) as branches:
        for branch, step in zip(branches, (1, LANES), strict=True):
            with branch, code.loop(0, stop, LANES) as row:
                total.value = code.splat(0.0 + model[part, 0])
                with code.loop(0, width, step) as j:
                    corner = address + row * down + j * across
                    read = [code.read(corner + i * down, FLOATS) for i in range(step)]
                    for k, values in enumerate(transpose(read) if step > 1 else read):
                        with code.when(j + k < width):
                            add(j + k, values)
                out.store(row, total.value)
    return stop


@kernel
def predict_matrix(X: StridedMatrix, model: Matrix, offset: StridedVector, out: Vector) -> bool:
    """out[i] = d[0] + d[1:] · (X[i] − shift[1:]) + offset[i], where d is `model[DIRECTION]`.

    X is (n, p), and a row of `model` starts with the constant's place. The offset may be empty.
    """
    layout = _Layout(types.int64(X.ctypes.data), X.strides[0], X.strides[1], X.shape[1])
    is_fine = True
    for part in range(len(model) - 1, SHIFT, -1):
        done = _total_in_lanes(layout, model, part, out)
        for i in range(done, len(out)):
            total = 0.0 + model[part, 0]
            for j in range(X.shape[1]):
                total = _add_product(total, model[part, j + 1], X[i, j] - model[SHIFT, j + 1])
            out[i] = total
        for i in range(len(out)):
            is_fine &= _accept(out[i], part, i, offset, out)
    return is_fine


@inner
def _is_finite(variables: StridedMatrix, row: int) -> bool:
    result = True
    for variable in range(len(variables)):
        result &= math.isfinite(variables[variable, row])
    return result


@kernel
def predict_products(
    variables: Matrix, operands: IntMatrix, model: Matrix, offset: StridedVector, out: Vector
) -> bool:
    """Like `predict_matrix`, for columns that are products of `operands`.

    `variables` is (k, n): numbers, and factors as places among their levels. Products of numbers
    alone come first.
    """
    for i in range(len(out)):
        if not _is_finite(variables, i):
            return False
        for part in range(len(model) - 1, SHIFT, -1):
            total, value, step, is_coded, is_absent = 0.0 + model[part, 0], 1.0, 0, False, False
            for at in range(len(operands)):
                found = variables[operands[at, VARIABLE], i]
                if not operands[at, N_LEVELS]:
                    value *= found
                elif 0.0 <= found < operands[at, N_LEVELS]:
                    level = int(found) - operands[at, FIRST_LEVEL]
                    step += level * operands[at, STRIDE]
                    is_coded, is_absent = True, is_absent or level < 0
                else:
                    return False
                if operands[at, POSITION]:
                    place = operands[at, POSITION] + step
                    if not is_coded:
                        total = _add_product(total, model[part, place], value - model[SHIFT, place])
                    elif not is_absent:
                        total += model[part, place] * value
                    value, step, is_coded, is_absent = 1.0, 0, False, False
            if not _accept(total, part, i, offset, out):
                return False
    return True


@kernel
def predict_leaves(
    variables: StridedMatrix,
    places: IntVector,
    splits: IntMatrix,
    thresholds: Vector,
    levels: IntVector,
    features: IntVector,
    centres: Vector,
    starts: IntVector,
    indicators: Vector,
    equations: Matrix,
    offset: StridedVector,
    out: Vector,
) -> bool:
    """Predict by a tree. `places` finds its features in `variables`; `Routes` and `Terms` follow.

    They come apart because numba takes microseconds to recognise a tuple.
    """
    for i in range(len(out)):
        if not _is_finite(variables, i):
            return False
        node = 0 if len(splits) else ~0
        while node >= 0:
            split = splits[node]
            value = variables[places[split[routing.SLOT]], i]
            goes_right = value >= thresholds[node]
            if math.isnan(thresholds[node]):
                for at in range(split[routing.FIRST_LEVEL], split[routing.LAST_LEVEL] + 1):
                    goes_right |= levels[at] == value
            node = split[routing.LEFT + goes_right]
        equation = equations[~node]
        total = equation[2]
        for j in range(len(features)):
            value = variables[places[features[j]], i]
            total += equation[3 + j] * routing.term_value(value, centres[j], starts[j], indicators)
        total = min(max(total, equation[0]), equation[1])
        if not _accept(total, DIRECTION, i, offset, out):
            return False
    return True


@vectorised()
def _invert(code: Code, values: Buffer, link: Value) -> None:
    last = values.shape[0] - 1
    for case in code.cases(link, len(LINKS)):
        with code.loop(0, values.shape[0], LANES) as row:
            places = [code.math("smin", row + lane, last) for lane in range(LANES)]
            eta = code.vector([values[place] for place in places])
            mean = LINKS[case].inverse(Primitives(code), eta)[0]
            for lane, place in enumerate(places):
                values[place] = mean.lane(lane)


@kernel
def invert_link(values: Vector, link: int) -> None:
    """Replace each η by μ = g⁻¹(η). `link` is a place in LINKS."""
    _invert(values, link)
