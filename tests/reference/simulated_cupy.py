"""As much of CuPy as fastreg uses, on NumPy, for running its kernels in the CUDA simulator."""

import contextlib
from types import SimpleNamespace

import numpy as np


class Stream(contextlib.nullcontext):
    ptr = 0

    def __init__(self, non_blocking=False):
        super().__init__()

    def synchronize(self, *_):
        """Simulated work is finished as soon as it is queued."""

    record = wait_event = synchronize


class Device(contextlib.nullcontext):
    id, compute_capability = 0, "70"  # before tensor cores for float64

    def __init__(self, _=0):
        super().__init__()
        self.attributes = {"MultiProcessorCount": 1}


class ndarray(np.ndarray):  # noqa: N801
    device = Device()

    def get(self):
        return np.array(self)

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__

    def __array_function__(self, function, types, arguments, options):
        return _on_device(super().__array_function__(function, types, arguments, options))


def _on_device(result):
    return result.view(ndarray) if isinstance(result, np.ndarray) else result


def _wrapped(function):
    return lambda *arguments, **options: _on_device(function(*arguments, **options))


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _wrapped(getattr(np, name))


cuda = SimpleNamespace(Device=Device, Stream=Stream, get_current_stream=Stream)
_as_strided = _wrapped(np.lib.stride_tricks.as_strided)
lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))


def simulate(kernel, n_blocks, arguments):
    from numba import cuda as numba_cuda
    from numba.cuda.simulator.args import ArgHint

    from fastreg.kernels.gpu.primitives import THREADS

    class InPlace(ArgHint):
        def to_device(self, *_):
            return self.value

    def plain(value):
        if isinstance(value, tuple):
            return type(value)(*map(plain, value))
        assert isinstance(value, ndarray | int), "kernels take device arrays and integers"
        return np.asarray(value) if isinstance(value, ndarray) else value

    configured = numba_cuda.jit(kernel.function)[n_blocks, THREADS, 0, kernel.shared_bytes]
    configured(*(InPlace(plain(argument)) for argument in arguments))
