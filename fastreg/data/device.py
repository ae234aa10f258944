"""Arrays that lie on a GPU. Inside the package they are CuPy views, whoever made them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastreg.data.parts import Array

if TYPE_CHECKING:
    import cupy


_ON_HOST = nullcontext()


def is_tensor(value: object) -> bool:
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


def device_view(value: Any, label: str) -> cupy.ndarray:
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


def device_of(array: Any) -> Any:
    """Return the GPU of a CuPy array, and None for anything on the host."""
    return array.device if is_on_device(array) else None


def on_callers_stream(device: cupy.cuda.Device | None) -> AbstractContextManager[None]:
    """Enclose all work on a GPU's arrays. For the device None, this does nothing.

    It makes current that GPU, and the stream that the caller chose in CuPy, or else PyTorch's.
    Work already queued on either comes first, and ours is finished on leaving.
    """
    return _ON_HOST if device is None else _on_stream(device)


class _TorchStream(NamedTuple):
    """CuPy adopts a stream by this protocol, which PyTorch's own have only from 2.10."""

    stream: Any

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream.cuda_stream


@contextmanager
def _on_stream(device: cupy.cuda.Device) -> Iterator[None]:
    cuda, torch = import_cupy().cuda, sys.modules.get("torch")
    with device:
        stream = cuda.get_current_stream()
        if torch is not None and torch.cuda.is_initialized():
            theirs = torch.cuda.current_stream(device.id)
            if theirs.cuda_stream != stream.ptr:
                other = cuda.Stream.from_external(_TorchStream(theirs))
                stream, other = (stream, other) if stream.ptr else (other, stream)
                stream.wait_event(other.record())
        with stream:
            try:
                yield
            finally:
                stream.synchronize()


def on_host(array: Any) -> Array:
    """Return a NumPy array, copying from the device if need be."""
    if not is_on_device(array):
        return np.asarray(array)
    with on_callers_stream(array.device):
        return array.get()


def to_device(array: Any, device: Any) -> Any:
    if is_on_device(array) and array.device == device:
        return array
    with on_callers_stream(device):
        return import_cupy().asarray(array)


def unsupported(what: str) -> TypeError:
    return TypeError(
        f"{what} is not supported for data on a GPU. Copy the data to the host first, "
        "with X.get() or X.cpu().numpy()."
    )
