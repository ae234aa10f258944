"""Making a fork wait until no other thread holds a lock that the child would need."""

import os
import sys
import threading
import time
from pathlib import Path
from types import FrameType

from fastreg.kernels.internals import acquire_locks, release_locks

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_LONGEST_WAIT = 30.0  # seconds, in case an import is itself waiting for the thread that forks


def _imports_for_us(frame: FrameType | None) -> bool:
    is_importing = False
    while frame is not None:
        is_importing |= frame.f_code.co_filename.startswith("<frozen importlib")
        if is_importing and frame.f_code.co_filename.startswith(_PACKAGE):
            return True
        frame = frame.f_back
    return False


def _others_are_importing() -> bool:
    """A first call imports pandas or SciPy, and a half-imported module stays locked in a child."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_imports_for_us, frames.values()))


def _before() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while True:
        acquire_locks()
        if not _others_are_importing() or time.monotonic() > deadline:
            return
        release_locks()  # the import may need them
        time.sleep(0.01)


def guard_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_before, after_in_parent=release_locks, after_in_child=release_locks
        )
