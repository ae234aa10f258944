"""Double-double arithmetic (Dekker 1971): about 32 digits, where 16 would cancel.

The `emit_` functions serve vectorised code; kernels call the others, on scalars.
"""

from numba import types

from fastreg.kernels.simd import LANES, Code, Value, vectorised

Pair = tuple[Value, Value]  # a number as the sum of a high and a low part


def emit_two_sum(code: Code, a: Value, b: Value) -> Pair:
    """Return s = fl(a + b) and the exact a + b − s (Knuth's TwoSum)."""
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)


def emit_two_product(code: Code, a: Value, b: Value) -> Pair:
    """Return p = fl(ab) and the exact ab − p, by a fused multiply-add."""
    product = a * b
    return product, code.math("fma", a, b, -product)


def emit_add_product(code: Code, high: Value, low: Value, a: Value, b: Value) -> Pair:
    """Return high + low + ab, not normalised: a step of Dot2 (Ogita, Rump and Oishi 2005)."""
    product, product_error = emit_two_product(code, a, b)
    total, sum_error = emit_two_sum(code, high, product)
    return total, low + (sum_error + product_error)


def emit_lane_total(code: Code, high: Value, low: Value) -> Pair:
    """Return the sum of all lanes."""
    half = LANES // 2
    while half:  # until every lane holds the sum of all
        partners = [lane ^ half for lane in range(LANES)]
        high, rounding = emit_two_sum(code, high, high.shuffle(high, partners))
        low = low + low.shuffle(low, partners) + rounding
        half //= 2
    return high.lane(0), low.lane(0)


_on_scalars = vectorised(types.UniTuple(types.float64, 2))
two_sum = _on_scalars(emit_two_sum)
two_product = _on_scalars(emit_two_product)
add_product = _on_scalars(emit_add_product)
