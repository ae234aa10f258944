"""Sending a pass to the GPU when its rows lie there."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, cast

from fastreg.data.device import on_callers_stream

Pass = TypeVar("Pass", bound=Callable[..., Any])


def also_on_device(host_pass: Pass) -> Pass:
    """Give a pass a twin: the function of the same name and module in `passes.gpu`.

    The twin is imported on first use, since it needs the extra `gpu`.
    """
    module = host_pass.__module__.replace(".passes.", ".passes.gpu.")

    @functools.wraps(host_pass)
    def run(rows: Any, *arguments: Any, **options: Any) -> Any:
        if rows.device is None:
            return host_pass(rows, *arguments, **options)
        with on_callers_stream(rows.device):
            return getattr(import_module(module), host_pass.__name__)(rows, *arguments, **options)

    return cast(Pass, run)
