"""Tying a caller's cached code to the release of fastreg that was compiled into it.

numba checks only the caller's own source file. So that code carries a stamp, which another release
refuses to unpickle. numba takes the OSError for a cache file that has gone, and compiles afresh.
"""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from numba.extending import intrinsic, overload
from numba.types import none

from fastreg.kernels.cache import VERSION

_PACKAGE = Path(__file__).parents[1]
_COMPILED_IN = "data/views.py", "solvers/direct.py"  # besides the kernels
_SOURCES = b"".join(path.read_bytes() for name in _COMPILED_IN for path in _PACKAGE.glob(name))
_RELEASE = VERSION + hashlib.sha256(_SOURCES).hexdigest()


class Stamp:
    """Users' caches name this class, so it must never move."""

    def __init__(self, release: str) -> None:
        if release != _RELEASE:
            raise FileNotFoundError("This code was compiled with another release of fastreg.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Stamp, (_RELEASE,)

    def __call__(self) -> None:
        """numba calls whatever is in `reload_init`."""


def stamp() -> None:
    """Stamp all the compiled code that this call becomes part of."""


@intrinsic  # type: ignore[untyped-decorator]
def _leave_stamp(_: Any) -> Any:
    def generate(context: Any, *_: Any) -> Any:
        # The first is unpickled before any module of ours is imported by a name that may have gone.
        # Only the second is passed on by a function that itself came from a cache.
        context.active_code_library._reload_init.add(Stamp(_RELEASE))
        context.environment.consts.append(Stamp(_RELEASE))
        return context.get_dummy_value()

    return none(), generate


@overload(stamp)  # type: ignore[untyped-decorator]
def _stamp() -> Any:
    return lambda: _leave_stamp()
