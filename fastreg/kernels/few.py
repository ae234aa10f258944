"""Predictions for a few rows, with no packing.

The operations and their order are those of kernels/project.py, so the results are the same to the
last bit. A kernel returns False at anything that deserves an error, a warning or a NaN.
"""

from __future__ import annotations

import math
from typing import Any

from numba import types

from fastreg.kernels.elementary import Primitives
from fastreg.kernels.families import LINKS
from fastreg.kernels.jit import IntMatrix, Matrix, StridedMatrix, StridedVector, Vector, kernel
from fastreg.kernels.simd import LANES, Code, Value, vectorised

# The lines of a model, by position. Only a fit with aliased columns has the last.
SHIFT, DIRECTION, ALIAS = range(3)

# A line of operands: where its values are; for a factor, the first level that has a column, the
# number of levels and the distance between their columns; and a position, if it ends a product.
LINE, FIRST_LEVEL, N_LEVELS, STRIDE, POSITION = range(5)


@vectorised(types.float64)
def _add_product(code: Code, total: Value, a: Value, b: Value) -> Value:
    return code.math("fmuladd", a, b, total)


@kernel
def predict_matrix(X: StridedMatrix, model: Matrix, offset: StridedVector, out: Vector) -> bool:
    """Predict each row of X. The offset may be empty."""
    for i in range(len(out)):
        for line in range(len(model) - 1, SHIFT, -1):
            total = 0.0 + model[line, 0]
            for j in range(X.shape[1]):
                total = _add_product(total, model[line, j + 1], X[i, j] - model[SHIFT, j + 1])
            if line == ALIAS and abs(total) > 1.0:
                return False
            out[i] = total + offset[i] if len(offset) else total
        if not math.isfinite(out[i]):
            return False
    return True


@kernel
def predict_products(
    lines: Matrix, operands: IntMatrix, model: Matrix, offset: StridedVector, out: Vector
) -> bool:
    """Predict from products of `lines`, which hold numbers and levels. Those of numbers lead."""
    for i in range(len(out)):
        for line in range(len(lines)):
            if not math.isfinite(lines[line, i]):
                return False
        for line in range(len(model) - 1, SHIFT, -1):
            total, value, step, is_coded, is_absent = 0.0 + model[line, 0], 1.0, 0, False, False
            for at in range(len(operands)):
                found = lines[operands[at, LINE], i]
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
                        total = _add_product(total, model[line, place], value - model[SHIFT, place])
                    elif not is_absent:
                        total += model[line, place] * value
                    value, step, is_coded, is_absent = 1.0, 0, False, False
            if line == ALIAS and abs(total) > 1.0:
                return False
            out[i] = total + offset[i] if len(offset) else total
        if not math.isfinite(out[i]):
            return False
    return True


@vectorised()
def _invert(code: Code, values: Any, link: Value) -> None:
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
    """Replace each predictor by its mean. `link` is a place in LINKS."""
    _invert(values, link)
