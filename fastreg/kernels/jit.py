"""The one JIT policy.

A kernel has one signature, read from its annotations, and is compiled on first use. It releases
the GIL, allocates nothing, and keeps IEEE arithmetic unless it is declared a `reduction`.
"""

import gc
import inspect
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from llvmlite import binding
from numba import types
from numba.extending import intrinsic, register_jitable
from numpy.typing import NDArray

from fastreg.kernels import internals
from fastreg.kernels.cache import KernelCache
from fastreg.kernels.forking import guard_forks
from fastreg.lazy import lazy

_Floats = NDArray[np.float64]
_Integers = NDArray[np.int64]
_Codes = NDArray[np.int32]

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
CodeVector = Annotated[_Codes, types.Array(types.int32, 1, "C")]
CodeMatrix = Annotated[_Codes, types.Array(types.int32, 2, "C")]
ReadIntMatrix = Annotated[_Integers, types.Array(types.int64, 2, "C", readonly=True)]
ReadCodeMatrix = Annotated[_Codes, types.Array(types.int32, 2, "C", readonly=True)]
ReadCodes = Annotated[_Codes, types.Array(types.int32, 1, "C", readonly=True)]
Bytes = Annotated[NDArray[np.int8], types.Array(types.int8, 1, "C")]
ReadBytes = Annotated[NDArray[np.uint8], types.Array(types.uint8, 1, "C", readonly=True)]
Flags = Annotated[NDArray[np.bool_], types.Array(types.boolean, 1, "C")]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}

Function = TypeVar("Function", bound=Callable[..., Any])

STORED: list["_Kernel"] = []

if internals.is_jit_disabled():
    raise ImportError(
        "fastreg cannot run with NUMBA_DISABLE_JIT set, since its kernels write vector "
        "instructions that have no form in Python. Unset that variable for this process."
    )
guard_forks()


def _numba_type(annotation: Any) -> types.Type:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if typing.get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    return types.BaseTuple.from_types(_field_types(annotation), annotation)  # a NamedTuple


def _field_types(owner: object) -> tuple[types.Type, ...]:
    hints = typing.get_type_hints(owner, include_extras=True)
    return tuple(_numba_type(hint) for name, hint in hints.items() if name != "return")


def define(symbol: str) -> internals.Dispatcher:
    """Compile the kernel that a symbol names, so that compiled code can call it by that."""
    module, name = symbol.rsplit(".", 1)
    return getattr(import_module(module), name).compile()


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Compiling makes millions of objects that stay, and looking for garbage would take a tenth."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Kernel(internals.CompiledOnDemand):
    """A function that compiles when Python first calls it or another kernel first names it."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        for_python: bool,
        is_inlined: bool,
        fastmath: bool | set[str] = False,
    ) -> None:
        self.__wrapped__ = function
        self.__doc__ = function.__doc__
        self.symbol = f"{function.__module__}.{function.__name__}"
        self._for_python, self._is_inlined, self._fastmath = for_python, is_inlined, fastmath
        self._dispatcher: internals.Dispatcher = None
        self._cache: KernelCache | None = None  # an inner one is stored as part of its callers
        if for_python or not is_inlined:
            self._cache = KernelCache(self.symbol)
            STORED.append(self)

    def compile(self) -> internals.Dispatcher:
        with internals.compiler_lock:
            if self._dispatcher is None:
                with _without_collecting():
                    dispatcher = internals.compile_once(
                        self.__wrapped__,
                        _field_types(self.__wrapped__),
                        self._cache,
                        define,
                        for_python=self._for_python,
                        nogil=True,
                        fastmath=self._fastmath,
                        error_model="numpy",
                    )
                if not self._is_inlined:
                    binding.add_symbol(self.symbol, internals.address_of(dispatcher))
                self._dispatcher = dispatcher
        return self._dispatcher

    def callee(self) -> Any:
        return self.compile() if self._is_inlined else self._by_symbol

    @lazy
    def _by_symbol(self) -> Any:
        """numba would optimise and assemble a copy of the code again for every caller."""
        signature = internals.signature_of(self.compile())

        def generate(context: internals.Context, builder: Any, _: object, values: Any) -> Any:
            return internals.call_symbol(context, builder, self.symbol, signature, values)

        def infer(_: object, *kinds: types.Type) -> Any:
            return signature.returns(*signature.takes), generate

        own = inspect.signature(self.__wrapped__)
        first = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        infer.__signature__ = own.replace(parameters=[first, *own.parameters.values()])  # type: ignore[attr-defined]
        infer.__name__ = self.__wrapped__.__name__
        return intrinsic(infer)

    @property
    def is_stored(self) -> bool:
        return self._cache is not None and self._cache.is_stored

    def __call__(self, *arguments: Any) -> Any:
        if not self._for_python:
            raise TypeError(f"{self.__wrapped__.__name__} can be called only from a kernel.")
        return (self._dispatcher or self.compile())(*arguments)


def kernel(function: Function) -> Function:
    """Compile a function that Python, or another kernel, calls."""
    return cast(Function, _Kernel(function, for_python=True, is_inlined=False))


def inlined(function: Function) -> Function:
    """Like `kernel`, for one so short that other kernels should have a copy."""
    return cast(Function, _Kernel(function, for_python=True, is_inlined=True))


def shared(function: Function) -> Function:
    """Compile, once for all of them, a long function that only kernels call."""
    return cast(Function, _Kernel(function, for_python=False, is_inlined=False))


def reduction(function: Function) -> Function:
    """Like `inlined`, but sums may be reordered so that they vectorise. NaN still propagates."""
    fastmath = {"reassoc", "contract"}
    return cast(Function, _Kernel(function, for_python=True, is_inlined=True, fastmath=fastmath))


def inner(function: Function) -> Function:
    """Compile a function that only kernels call. It is cached as part of them."""
    return cast(Function, _Kernel(function, for_python=False, is_inlined=True))


def anywhere(function: Function) -> Function:
    """Leave a function as Python, and compile it into any compiled code that calls it."""
    return cast(Function, register_jitable(function))
