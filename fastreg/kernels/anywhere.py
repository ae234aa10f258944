"""Small functions that both Python and compiled code call."""

from typing import cast

from numba.extending import register_jitable

from fastreg.kernels.jit import Function


def anywhere(function: Function) -> Function:
    """Leave a function as Python, and compile it into any compiled code that calls it."""
    return cast(Function, register_jitable(function))
