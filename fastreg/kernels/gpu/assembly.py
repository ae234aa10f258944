"""Compiling a CUDA kernel to machine code, and keeping that on disk."""

import re
from typing import Any

import numba_cuda
import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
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


def assembly(kernel: Launchable, keys: tuple[Any, ...], device_id: int) -> str:
    """Return the PTX for arguments that have these keys. Its entry has the function's name."""
    signature, bounds = tuple(map(_numba_type, keys)), (THREADS, kernel.resident)
    with (gpu := cuda.gpus[device_id]):  # numba compiles device functions for the current one
        capability = tuple(gpu.compute_capability)
        text = cuda.compile_ptx(kernel.function, signature, cc=capability, launch_bounds=bounds)[0]
    return text.replace(re.findall(r"\.entry (\w+)", text)[0], kernel.function.__name__)


def machine_code(kernel: Launchable, keys: tuple[Any, ...], device_id: int) -> bytes:
    """Return that as a cubin, since a driver refuses the PTX of any compiler newer than itself."""
    name, (major, minor) = kernel.function.__name__, cuda.gpus[device_id].compute_capability
    tools = numba_cuda.__version__, cuda.runtime.get_version()
    target = kernel.variant, keys, (architecture := f"sm_{major}{minor}"), tools
    if (code := load_code(f"gpu.{name}", target)) is None:
        source = ObjectCode.from_ptx(assembly(kernel, keys, device_id).encode(), name=name)
        linked = Linker(source, options=LinkerOptions(arch=architecture)).link("cubin")
        store_code(f"gpu.{name}", target, code := bytes(linked.code))
    return code
