"""Joining a caller's compiled code to our kernels, and to this release of them.

numba checks only a cached caller's own source file. So that code carries a stamp, which another
release refuses to unpickle. numba takes the OSError for a file that has gone, and compiles afresh.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from fastreg.kernels import internals
from fastreg.kernels.cache import VERSION
from fastreg.kernels.jit import define

_PACKAGE = Path(__file__).parents[1]
_COMPILED_IN = "jit/__init__.py", "jit/linking.py", "jit/views.py"  # besides the kernels
_SOURCES = b"".join(path.read_bytes() for name in _COMPILED_IN for path in _PACKAGE.glob(name))
_RELEASE = VERSION + hashlib.sha256(_SOURCES).hexdigest()


class Stamp:
    """Making one, or unpickling it, defines its kernels' symbols.

    Users' caches name this class, so it must never move.
    """

    def __init__(self, release: str, *symbols: str) -> None:
        if release != _RELEASE:
            raise FileNotFoundError("This code was compiled with another release of fastreg.")
        self._arguments = release, *symbols
        for symbol in symbols:
            define(symbol)

    def __reduce__(self) -> tuple[object, ...]:
        return Stamp, self._arguments

    def __call__(self) -> None:
        """Serve as a hook for `call_on_reload`. Being unpickled has done the work."""


def _add_stamp(context: internals.Context, *symbols: str) -> None:
    # The first is unpickled before any module of ours is imported by a name that may have gone.
    # Only the second is passed on by a function that itself came from a cache.
    internals.call_on_reload(context, Stamp(_RELEASE))
    internals.keep_with_code(context, Stamp(_RELEASE, *symbols))


def _either(in_python: Callable[..., Any], compiled: Any) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        return in_python(*arguments)

    overload(call, strict=False)(lambda *arguments: lambda *arguments: compiled(arguments))
    return call


def linked(kernel: Any) -> Callable[..., Any]:
    """Return a kernel as a function for Python and for the caller's compiled code."""
    symbol = kernel.symbol

    def infer(_: object, arguments: Any) -> Any:
        signature = internals.signature_of(define(symbol))

        def generate(
            context: internals.Context, builder: ir.IRBuilder, _: object, values: Sequence[ir.Value]
        ) -> ir.Value:
            _add_stamp(context, symbol)
            given = internals.unpack_tuple(builder, values[0])
            return internals.call_symbol(context, builder, symbol, signature, given)

        return signature.returns(types.Tuple(signature.takes)), generate

    return _either(kernel, intrinsic(infer))


def _infer_stamp(_: object, arguments: Any) -> Any:
    def generate(context: internals.Context, *_: object) -> ir.Value:
        _add_stamp(context)
        return internals.no_value(context)

    return types.none(arguments), generate


stamp = _either(lambda: None, intrinsic(_infer_stamp))  # for code that calls no kernel
