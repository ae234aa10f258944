"""A progress bar that appears only on long work, and only in a terminal or a notebook."""

from __future__ import annotations

import functools
import math
import sys
import threading
import time
import warnings
from typing import Any

_DELAY = 2.0  # seconds of work before a bar is worth showing
_shown = threading.Lock()  # work inside other work gets no bar of its own


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return True
    try:
        return bool(sys.stderr.isatty())
    except (AttributeError, ValueError):  # there is no stream, or it is closed
        return False


@functools.cache
def say_compiling() -> None:
    """Explain the wait, once in a process."""
    if _is_watched():
        print("fastreg is compiling for this machine; later runs load the result.", file=sys.stderr)


class Progress:
    """Use as `with Progress("Folds", 10) as progress`, and call `advance` from any thread."""

    def __init__(self, label: str, total: float | None) -> None:
        """Without a `total`, only the amount done is shown."""
        self._label, self._total, self._done = label, total, 0.0
        self._lock = threading.Lock()
        self._bar: Any = None

    def __enter__(self) -> Progress:
        self._start = time.monotonic()
        self.may_show = _is_watched() and _shown.acquire(blocking=False)
        return self

    def advance(self, amount: float = 1) -> None:
        if not self.may_show:
            return
        with self._lock:
            self._done = min(self._done + amount, self._total or math.inf)
            if self._bar is not None:
                self._bar.update(self._done - self._bar.n)
            elif time.monotonic() - self._start >= _DELAY:
                self._bar = self._open()

    def _open(self) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a notebook without widgets gets a bar of text
            from tqdm.auto import tqdm

        layout = "{l_bar}{bar}| {remaining} left" if self._total else "{desc}: {n:,.0f}"
        return tqdm(
            desc=self._label, total=self._total, initial=self._done, leave=False, bar_format=layout
        )

    def __exit__(self, *_: object) -> None:
        if self.may_show:
            _shown.release()
        if self._bar is not None:
            self._bar.close()


class Steps(Progress):
    """Counts the tasks that its thread hands out, for work whose length is not known."""

    current = threading.local()

    def __enter__(self) -> Progress:
        if super().__enter__().may_show:
            self.current.bar = self
        return self

    def __exit__(self, *_: object) -> None:
        if self.may_show:
            del self.current.bar
        super().__exit__()
