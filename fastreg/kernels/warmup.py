"""Compiling every kernel ahead of its first use."""

import importlib
import pkgutil
import warnings

from fastreg import kernels
from fastreg.kernels.jit import STORED
from fastreg.progress import Progress


def _import_all(package: str, path: list[str]) -> None:
    for found in pkgutil.iter_modules(path, f"{package}."):
        if found.name != f"{kernels.__name__}.gpu":
            module = importlib.import_module(found.name)
            _import_all(found.name, getattr(module, "__path__", []))


def warmup() -> None:
    """Compile and cache every CPU kernel, so that later processes on this kind of CPU compile none.

    It takes a minute or two, or about a second if they are cached. Run it when building an image.
    """
    _import_all(kernels.__name__, list(kernels.__path__))
    n_lost = 0
    with Progress("Kernels", len(STORED)) as progress:
        for kernel in STORED:
            kernel.compile()
            n_lost += not kernel.is_stored
            progress.advance()
    if n_lost:
        warnings.warn(
            f"{n_lost} kernels were compiled but could not be cached, so the next process will "
            "compile them again. Set NUMBA_CACHE_DIR to a folder that can be written.",
            RuntimeWarning,
            stacklevel=2,
        )
