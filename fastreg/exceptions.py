"""Warnings about a fit, and the refusals that every kind of fit words alike."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import compress

NO_ROWS = "The data has no rows, so there is nothing to fit."
NO_COMPLETE_ROWS = "Every row has a missing value, so there is nothing to fit."
NO_WEIGHT = "All weights are zero, so there is nothing to fit."
OTHER_ROWS = "These are not the rows that the model was fitted to."
CHANGED = (
    "The data has changed since it was fitted. A fit refers to your data rather than copying it: "
    "fit again, or fit a copy if you mean to change the original."
)

_MOST_NAMED = 12


class FitWarning(UserWarning):
    """The fit was made, but something about it needs attention."""


class RankWarning(FitWarning):
    """Some columns are combinations of earlier ones, and have no coefficient."""


class ConvergenceWarning(FitWarning):
    """An iterative solver stopped before it reached its tolerance."""


class SeparationWarning(FitWarning):
    """Some terms predict the response perfectly, so their estimates are not finite."""


def listed(names: Iterable[str], chosen: Iterable[object] | None = None) -> str:
    """Join names for a message, or only those that are `chosen`, and count any past a dozen."""
    names = list(names if chosen is None else compress(names, chosen))
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


_diverted: ContextVar[list[FitWarning] | None] = ContextVar("diverted", default=None)


@contextmanager
def diverting_warnings() -> Iterator[list[FitWarning]]:
    """Collect this thread's warnings. `catch_warnings` would take, and lose, other threads' too."""
    caught: list[FitWarning] = []
    token = _diverted.set(caught)
    try:
        yield caught
    finally:
        _diverted.reset(token)


def warn(message: str, category: type[FitWarning] = FitWarning) -> None:
    """Warn from the first line of the user's code on the stack."""
    if (caught := _diverted.get()) is not None:
        caught.append(category(message))
        return
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    own = package, contextlib.__file__
    while frame.f_back is not None and frame.f_code.co_filename.startswith(own):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
