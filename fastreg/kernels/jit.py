"""The one JIT policy.

A kernel has one signature, read from its annotations, and is compiled on first use. It releases
the GIL, allocates nothing, and keeps IEEE arithmetic unless it is declared a `reduction`.
"""

import typing
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable
from numpy.typing import NDArray

from fastreg.kernels.cache import KernelCache
from fastreg.kernels.forking import guard_forks

_Floats = NDArray[np.float64]
_Integers = NDArray[np.int64]

# A read-only type also accepts writable arrays. All but the `Strided` ones are C-contiguous.
Vector = Annotated[_Floats, types.Array(types.float64, 1, "C")]
Matrix = Annotated[_Floats, types.Array(types.float64, 2, "C")]
IntVector = Annotated[_Integers, types.Array(types.int64, 1, "C")]
IntMatrix = Annotated[_Integers, types.Array(types.int64, 2, "C")]
ReadVector = Annotated[_Floats, types.Array(types.float64, 1, "C", readonly=True)]
ReadMatrix = Annotated[_Floats, types.Array(types.float64, 2, "C", readonly=True)]
ReadIntVector = Annotated[_Integers, types.Array(types.int64, 1, "C", readonly=True)]
StridedVector = Annotated[_Floats, types.Array(types.float64, 1, "A", readonly=True)]
StridedMatrix = Annotated[_Floats, types.Array(types.float64, 2, "A", readonly=True)]
Flags = Annotated[NDArray[np.bool_], types.Array(types.boolean, 1, "C")]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}

Function = TypeVar("Function", bound=Callable[..., Any])

CALLED_FROM_PYTHON: list["_Kernel"] = []

if numba.config.DISABLE_JIT:
    raise ImportError(
        "fastreg cannot run with NUMBA_DISABLE_JIT set, since its kernels write vector "
        "instructions that have no form in Python. Unset that variable for this process."
    )
guard_forks()


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if typing.get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    return types.BaseTuple.from_types(_field_types(annotation), annotation)  # a NamedTuple


def _field_types(owner: Any) -> tuple[Any, ...]:
    hints = typing.get_type_hints(owner, include_extras=True)
    return tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")


class _Kernel:
    """A function that compiles when Python first calls it or another kernel first names it."""

    def __init__(self, function: Any, *, for_python: bool, fastmath: Any = False) -> None:
        self.__wrapped__ = function
        self.__doc__ = function.__doc__
        self._for_python = for_python
        self._fastmath = fastmath
        self._dispatcher: Any = None
        if for_python:
            CALLED_FROM_PYTHON.append(self)

    def compile(self) -> Any:
        function = self.__wrapped__
        with global_compiler_lock:
            if self._dispatcher is None:
                dispatcher = numba.njit(
                    nogil=True,
                    fastmath=self._fastmath,
                    error_model="numpy",
                    no_cpython_wrapper=not self._for_python,
                    no_cfunc_wrapper=True,
                    _nrt=False,
                )(function)
                if self._for_python:
                    dispatcher._cache = KernelCache(f"{function.__module__}.{function.__name__}")
                dispatcher.compile(_field_types(function))
                dispatcher.disable_compile()
                self._dispatcher = dispatcher
        return self._dispatcher

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self.compile())

    def __call__(self, *arguments: Any) -> Any:
        if not self._for_python:
            raise TypeError(f"{self.__wrapped__.__name__} can be called only from a kernel.")
        return (self._dispatcher or self.compile())(*arguments)


def kernel(function: Function) -> Function:
    """Compile a function that Python, or another kernel, calls."""
    return cast(Function, _Kernel(function, for_python=True))


def reduction(function: Function) -> Function:
    """Like `kernel`, but sums may be reordered so that they vectorise. NaN still propagates."""
    return cast(Function, _Kernel(function, for_python=True, fastmath={"reassoc", "contract"}))


def inner(function: Function) -> Function:
    """Compile a function that only kernels call. It is cached as part of them."""
    return cast(Function, _Kernel(function, for_python=False))


def anywhere(function: Function) -> Function:
    """Leave a function as Python, and compile it into any compiled code that calls it."""
    return cast(Function, register_jitable(function))
