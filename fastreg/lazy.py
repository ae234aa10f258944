"""Attributes computed on first use."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")


def freeze(value: object) -> None:
    """Make a NumPy array read-only. An array on a GPU cannot be."""
    if isinstance(value, np.ndarray):
        value.setflags(write=False)


class lazy(Generic[T]):  # noqa: N801
    """Like `functools.cached_property`, but an array comes back read-only.

    It takes no lock: Python 3.11's is shared by all instances, and can be left held by a fork.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self._compute(instance)
        freeze(value)
        instance.__dict__[self._compute.__name__] = value
        return value
