"""Large matrix operations on one BLAS thread.

BLAS threads spin after a call and slow our own, can hang a fork, and make results depend on their
number. The limit is process-wide, so it is counted, and lifted when the last user leaves.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from fastreg.data.parts import Floats

_THREADED_FROM = 4096  # elements; BLAS itself uses one thread on less


class _Limit:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._controller: Any = None
        self._limiter: Any = None
        self._n_users = 0

    def enter(self) -> None:
        with self.lock:
            if self._controller is None:
                import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
                from threadpoolctl import ThreadpoolController

                self._controller = ThreadpoolController().select(user_api="blas")
            if not self._n_users:
                self._limiter = self._controller.limit(limits=1)
            self._n_users += 1

    def leave(self) -> None:
        with self.lock:
            self._n_users -= 1
            if not self._n_users:
                self._limiter.restore_original_limits()

    def forget_other_threads(self) -> None:
        if self._n_users:
            self._limiter.restore_original_limits()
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
    _limit.enter()
    try:
        yield
    finally:
        _limit.leave()


def matmul(left: Floats, right: Floats) -> Floats:
    if max(left.size, right.size) < _THREADED_FROM:
        return left @ right
    with one_blas_thread():
        return left @ right
