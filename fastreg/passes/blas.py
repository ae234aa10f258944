"""Large matrix operations on one BLAS thread.

BLAS threads spin after a call and slow our own, can hang a fork, and make results depend on their
number. Most libraries' limit is process-wide, so it is counted, and lifted when the last user
leaves.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from fastreg.data.parts import Floats

if TYPE_CHECKING:
    from threadpoolctl import LibController

_THREADED_FROM = 4096  # elements; BLAS itself uses one thread on less


class _Library(NamedTuple):
    get_threads: Callable[[], int | None]
    set_threads: Callable[[int], object]  # works from any thread
    is_per_thread: bool


Settings = list[tuple[_Library, int]]  # libraries, each with its number of threads


def _library(controller: LibController) -> _Library:
    """Call a process-wide OpenBLAS through its controller's `dynlib`, not `set_num_threads`.

    That method obeys only the first thread to call it. We would be ignored while a user's thread
    holds a limit, and would otherwise take ownership and have the user ignored.
    """
    api, set_threads = controller.internal_api, controller.set_num_threads
    is_per_thread = (
        "MKL_Set_Num_Threads_Local" in controller.check_symbols
    )  # from threadpoolctl 3.8
    is_per_thread |= api == "openblas" and controller.threading_layer == "openmp"
    if api == "openblas" and not is_per_thread:
        names = (name.replace("_get_", "_set_") for name in controller.check_symbols)
        found = (getattr(controller.dynlib, name, None) for name in names)
        set_threads = next(filter(None, found), set_threads)
    return _Library(controller.get_num_threads, set_threads, is_per_thread)


def _lower(libraries: list[_Library]) -> Settings:
    counts = [(library, library.get_threads() or 1) for library in libraries]
    lowered = [(library, count) for library, count in counts if count > 1]
    for library, _ in lowered:
        library.set_threads(1)
    return lowered


def _restore(settings: Settings) -> None:
    for library, count in settings:
        if library.get_threads() == 1:  # or else the user has set it meanwhile
            library.set_threads(count)


class _Limit:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._libraries: tuple[list[_Library], list[_Library]] | None = None  # shared, per thread
        self._lowered: Settings = []
        self._n_users = 0

    def enter(self) -> Settings:
        """Return what was lowered for this thread alone."""
        with self.lock:
            if self._libraries is None:
                import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
                from threadpoolctl import ThreadpoolController

                controllers = ThreadpoolController().select(user_api="blas").lib_controllers
                found = list(map(_library, controllers))
                own = [library for library in found if library.is_per_thread]
                self._libraries = [library for library in found if library not in own], own
            if not self._n_users:
                self._lowered = _lower(self._libraries[0])
            self._n_users += 1
            return _lower(self._libraries[1])

    def leave(self, own: Settings) -> None:
        with self.lock:
            _restore(own)
            self._n_users -= 1
            if not self._n_users:
                _restore(self._lowered)

    def forget_other_threads(self) -> None:
        if self._n_users:
            _restore(self._lowered)
        self._n_users = 0
        self.lock.release()


_limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_limit.lock.acquire,
        after_in_parent=_limit.lock.release,
        after_in_child=_limit.forget_other_threads,
    )


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    own = _limit.enter()
    try:
        yield
    finally:
        _limit.leave(own)


def one_thread_for(matrix: Floats) -> contextlib.AbstractContextManager[None]:
    """Guard a factorisation, unless it is too small for threads and the guard would be its cost."""
    return contextlib.nullcontext() if matrix.size < _THREADED_FROM // 4 else one_blas_thread()


def matmul(left: Floats, right: Floats) -> Floats:
    if max(left.size, right.size) < _THREADED_FROM:
        return left @ right
    with one_blas_thread():
        return left @ right
