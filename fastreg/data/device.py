"""Arrays that lie on a GPU. Inside the package they are CuPy views, whoever made them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from fastreg.data.parts import Array


def is_tensor(value: Any) -> bool:
    """Say whether this is a PyTorch tensor on a GPU."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor) and value.is_cuda


def is_on_device(value: Any) -> bool:
    if type(value) is np.ndarray:
        return False
    cupy = sys.modules.get("cupy")
    return (cupy is not None and isinstance(value, cupy.ndarray)) or is_tensor(value)


def import_cupy() -> Any:
    try:
        import cupy
        import numba_cuda  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"Data on a GPU needs CuPy and numba-cuda, but {error.name} is missing. "
            "Install fastreg with its extra 'gpu'."
        ) from error
    return cupy


def device_view(value: Any, label: str) -> Any:
    """Return a CuPy view of a CuPy array or a PyTorch tensor."""
    cupy = import_cupy()
    if (
        str(value.dtype)
        .removeprefix("torch.")
        .startswith(("float16", "bfloat", "float8", "complex"))
    ):
        raise TypeError(
            f"{label} is {value.dtype}, which is not supported on a GPU; use float32 or float64."
        )
    if not is_tensor(value):
        return value
    with cupy.cuda.Device(value.device.index):
        return cupy.asarray(value.detach())


def on_host(array: Any) -> Array:
    """Return a NumPy array, copying from the device if need be."""
    return array.get() if is_on_device(array) else np.asarray(array)


def to_device(array: Any, device: Any) -> Any:
    with device:
        return import_cupy().asarray(array)


def unsupported(what: str) -> TypeError:
    return TypeError(
        f"{what} is not supported for data on a GPU. Copy the data to the host first, "
        "with X.get() or X.cpu().numpy()."
    )
