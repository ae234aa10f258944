"""Large matrix operations on one BLAS thread.

BLAS threads spin after a call and slow our own, can hang a fork, and make results depend on their
number. Most libraries' limit is process-wide, so it is counted, and lifted when the last user
leaves.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from fastreg.data.parts import Floats

_THREADED_FROM = 4096  # elements; BLAS itself uses one thread on less

Settings = list[tuple[Any, int]]  # libraries, each with its number of threads


def _set_threads(library: Any, count: int) -> None:
    """Set a limit from any thread, and leave the user free to.

    threadpoolctl lets the first thread that sets OpenBLAS own it, and ignores the others. Only a
    private method goes round that; the public way has to unseat the owner.
    """
    if hasattr(library, "_real_set_num_threads"):
        library._real_set_num_threads(count)
    elif hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread(force=True)
        library.set_num_threads(count)
        library.clear_controlling_thread()
    else:
        library.set_num_threads(count)


def _lower(libraries: list[Any]) -> Settings:
    counts = [(library, library.get_num_threads() or 1) for library in libraries]
    lowered = [(library, count) for library, count in counts if count > 1]
    for library, _ in lowered:
        _set_threads(library, 1)
    return lowered


def _restore(settings: Settings) -> None:
    for library, count in settings:
        if library.get_num_threads() == 1:  # or else the user has set it meanwhile
            _set_threads(library, count)


def _is_per_thread(library: Any) -> bool:
    is_openmp = getattr(library, "threading_layer", "") == "openmp"
    return library.internal_api == "mkl" or (library.internal_api == "openblas" and is_openmp)


class _Limit:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._libraries: tuple[list[Any], list[Any]] | None = None  # process-wide, and per thread
        self._lowered: Settings = []
        self._n_users = 0

    def enter(self) -> Settings:
        """Return what was lowered for this thread alone."""
        with self.lock:
            if self._libraries is None:
                import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
                from threadpoolctl import ThreadpoolController

                found = ThreadpoolController().select(user_api="blas").lib_controllers
                own = list(filter(_is_per_thread, found))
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
