"""Exponentials and logarithms on vectors, to within a few roundings. NaN stays NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fastreg.kernels.simd import FLOATS, INTEGERS, Code, Operand, Value

MANTISSA = 2**52 - 1
EXPONENT_OF_ONE = 1023

_LOG_TWO_HIGH = float.fromhex("0x1.62e42fefa3800p-1")  # its multiples are exact
_LOG_TWO_LOW = float.fromhex("0x1.ef35793c76730p-45")
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4338000000000000
_ROOT_OF_HALF_BITS = 0x3FE6A09E667F3BCD
_SMALLEST_NORMAL = 2.0**-1022

# Polynomials, lowest power first: (exp(r) - 1) / r in r, and (atanh(s) / s - 1) / s² in s².
_EXP_SERIES = [1 / math.factorial(k) for k in range(1, 14)]
_ATANH_SERIES = [1 / (2 * k + 1) for k in range(1, 11)]

# Chebyshev interpolant of (1 + 2x) exp(x²) erfc(x) in (x - 4) / (x + 4), for x from 0 to 28.
_ERFC_SERIES = [
    1.2329951186255526, -0.13962111684056255, 0.015379652102606133, 0.06809705425470212,
    -0.10103906603558063, 0.09373283499798463, -0.06633036582729279, 0.03716751554242076,
    -0.016197733895959854, 0.005031969952329153, -0.0007577743061693371,
    -0.00019925669640425623, 0.00015062567141369432, -2.4398609353512906e-05,
    -1.1232086023404734e-05, 5.706827475068264e-06, 3.0994402010831546e-07,
    -8.187662562915786e-07, 5.883230632914435e-08, 1.0181247475149971e-07,
    -9.456271524915692e-09, -8.906208663934622e-09,
]  # fmt: skip


class Primitives:
    """The `Scalars` through which families and links write vector instructions."""

    def __init__(self, code: Code) -> None:
        self._code = code

    def where(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        return self._code.select(condition, if_true, if_false)

    def minimum(self, x: Value, bound: Operand) -> Value:
        return self.where(x > bound, bound, x)

    def maximum(self, x: Value, bound: Operand) -> Value:
        return self.where(x < bound, bound, x)

    def sqrt(self, x: Value) -> Value:
        return self._code.math("sqrt", x)

    def _add_product(self, a: Operand, b: Operand, c: Operand) -> Value:
        return self._code.math("fmuladd", a, b, c)

    def _polynomial(self, x: Value, terms: Sequence[Any]) -> Value:
        """Evaluate by pairs (Estrin's scheme), whose steps need not wait for each other."""
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            odd_one = terms[-1:] if len(terms) % 2 else []
            terms, x = [*(self._add_product(high, x, low) for low, high in pairs), *odd_one], x * x
        return terms[0]

    def _split_exponential(self, x: Value) -> tuple[Value, Value]:
        """Return 2ᵏ and s, where exp(x) = 2ᵏ(1 + s).

        k is the integer nearest x / log 2. The remainder is exact, as in Cody and Waite (1980), and
        its Taylor series gives s.
        """
        x = self.minimum(self.maximum(x, -708.0), 710.0)
        rounded = self._add_product(x, 1 / math.log(2), _ROUNDER)
        twos = rounded - _ROUNDER
        rest = self._add_product(twos, -_LOG_TWO_LOW, self._add_product(twos, -_LOG_TWO_HIGH, x))
        power = (rounded.cast("bitcast", INTEGERS) + EXPONENT_OF_ONE) << 52
        return power.cast("bitcast", FLOATS), rest * self._polynomial(rest, _EXP_SERIES)

    def exp(self, x: Value) -> Value:
        """It does not underflow, and overflows from 709.4."""
        power, share = self._split_exponential(x)
        return power * (1.0 + share)

    def expm1(self, x: Value) -> Value:
        power, share = self._split_exponential(x)
        return self._add_product(power, share, power - 1.0)

    def log(self, x: Value) -> Value:
        """Return k log 2 + 2 atanh((m − 1) / (m + 1)), where x = 2ᵏm and √½ ≤ m < √2.

        It is NaN for all but positive, finite and normal numbers.
        """
        bits = x.cast("bitcast", INTEGERS) + ((EXPONENT_OF_ONE << 52) - _ROOT_OF_HALF_BITS)
        twos = ((bits >> 52) + _ROUNDER_BITS).cast("bitcast", FLOATS) - (_ROUNDER + EXPONENT_OF_ONE)
        near_one = ((bits & MANTISSA) + _ROOT_OF_HALF_BITS).cast("bitcast", FLOATS)
        ratio = (near_one - 1.0) / (near_one + 1.0)
        square, double = ratio * ratio, ratio + ratio
        rest = self._add_product(double * square, self._polynomial(square, _ATANH_SERIES), double)
        result = self._add_product(twos, math.log(2), rest)
        return self.where((x >= _SMALLEST_NORMAL) & (x < math.inf), result, math.nan)

    def erfc(self, x: Value) -> Value:
        """For x from 0 to 26."""
        scaled = self._polynomial((x - 4.0) / (x + 4.0), _ERFC_SERIES)
        return scaled * self.exp(-x * x) / (1.0 + 2.0 * x)
