"""The primitives that families and links ask of their namespace, for a GPU's scalars."""

import math
from typing import Any

import numpy as np

from fastreg.kernels.gpu.primitives import SIMULATED, device

_library: Any = np if SIMULATED else math  # Python's own raise where IEEE arithmetic gives NaN
exp, expm1, log, sqrt, erfc = _library.exp, _library.expm1, _library.log, _library.sqrt, math.erfc


@device
def where(condition: bool, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


@device
def minimum(a: float, b: float) -> float:
    return b if b < a else a


@device
def maximum(a: float, b: float) -> float:
    return b if b > a else a


@device
def sign(a: float) -> float:
    return 1.0 if a > 0.0 else -1.0 if a < 0.0 else a
