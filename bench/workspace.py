"""Named data and fits on which calls are timed. Each is made, and imported, only when needed."""

import builtins
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from types import CodeType
from typing import Any

import numpy as np


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


class Workspace:
    """Evaluates expressions, whose names are `values`, `modules` or other expressions."""

    def __init__(self, modules: Mapping[str, str], recipes: Mapping[str, str], **values: Any):
        self._modules, self._recipes = modules, recipes
        self._values = {"__builtins__": builtins, "np": np, **values}

    def function(self, expression: str) -> Callable[[], Any]:
        """Make all that the expression names, and return a function that evaluates it."""
        function = eval(f"lambda: ({expression})", self._values)
        for name in _names_in(function.__code__):
            if name in self._values:
                continue
            if name in self._modules:
                self._values[name] = import_module(self._modules[name])
            elif name in self._recipes:
                self._values[name] = self.function(self._recipes[name])()
        return function
