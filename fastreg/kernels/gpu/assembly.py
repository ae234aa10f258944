"""Compiling a CUDA kernel to PTX, and keeping that on disk."""

from typing import Any

import numba_cuda
import numpy as np
from numba import cuda

from fastreg.kernels.cache import load_code, store_code
from fastreg.kernels.gpu.primitives import THREADS, Launchable
from fastreg.kernels.gpu.stage import DeviceChunk


def flatten(argument: Any, values: list[Any]) -> Any:
    """Append an argument's values as numba's kernels take them, and return a key for its type."""
    if isinstance(argument, DeviceChunk):
        return tuple(flatten(field, values) for field in argument)
    if isinstance(argument, int | np.integer):
        values.append(argument)
        return int
    values += 0, 0, argument.size, argument.itemsize, argument.data.ptr
    values += argument.shape + argument.strides
    is_packed = argument.ndim == 1 and argument.strides[0] == argument.itemsize
    return argument.dtype, argument.ndim, "C" if is_packed or not argument.size else "A"


def _numba_type(key: Any) -> Any:
    if key is int:
        return cuda.types.int64
    if len(key) == len(DeviceChunk._fields):
        return cuda.types.NamedTuple(tuple(map(_numba_type, key)), DeviceChunk)
    return cuda.types.Array(getattr(cuda.types, key[0].name.replace("bool", "uint8")), *key[1:])


def assembly(kernel: Launchable, keys: tuple[Any, ...], device_id: int) -> bytes:
    """Return the kernel's PTX for arguments that have these keys."""
    name, gpu = f"gpu.{kernel.function.__name__}", cuda.gpus[device_id]
    tools = numba_cuda.__version__, cuda.runtime.get_version()
    target = kernel.variant, keys, (capability := tuple(gpu.compute_capability)), tools
    if (code := load_code(name, target)) is None:
        signature, bounds = tuple(map(_numba_type, keys)), (THREADS, kernel.resident)
        with gpu:  # numba compiles device functions for the current one
            made = cuda.compile_ptx(kernel.function, signature, cc=capability, launch_bounds=bounds)
        store_code(name, target, code := made[0].encode())
    return code
