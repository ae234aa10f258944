"""Running kernels in numba's CUDA simulator, with twins of the instructions that it lacks."""

import sys
import threading

import numpy as np
from numba import cuda
from numba.cuda.simulator.args import ArgHint
from numba.cuda.simulator.kernelapi import FakeCUDAShared

from fastreg.kernels.gpu.primitives import THREADS, WARP, WARPS, copiers
from reference import simulated_cupy

_thread = threading.local()


class _InPlace(ArgHint):
    def to_device(self, *_):
        return self.value


def _rubbish(dtype):
    return np.nan if np.dtype(dtype).kind == "f" else 1


class SharedMemory(FakeCUDAShared):
    """It starts as NaN, so that a value which nothing wrote shows in the results.

    The simulator's own can give two threads different arrays, or two declarations on a line one.
    """

    def __init__(self, size):
        super().__init__(size)
        self._dynshared[:] = -1

    def array(self, shape, dtype):
        if not shape:
            return super().array(shape, dtype)
        declaration = sys._getframe(1).f_lasti
        return self._allocations.setdefault(declaration, np.full(shape, _rubbish(dtype), dtype))


def queue(kernel, n_blocks, arguments):
    def plain(value):
        if isinstance(value, tuple):
            return type(value)(*map(plain, value))
        if isinstance(value, int):
            return value
        assert isinstance(value, simulated_cupy.ndarray), "kernels take device arrays and integers"
        return value.view(np.ndarray)

    configured = cuda.jit(kernel.function)[n_blocks, THREADS, 0, kernel.shared_bytes]
    configured(*(_InPlace(plain(argument)) for argument in arguments))


def tensor_core_step(capability):
    """PTX's mma of shape m16n8k4, whose operands are spread over a warp."""
    barriers = [threading.Barrier(WARP, timeout=60) for _ in range(WARPS)]
    lefts, rights = np.zeros((2, WARPS, 16, 4)), np.zeros((2, WARPS, 4, 8))

    def multiply(left, right, sums):
        warp, lane = divmod(threading.current_thread().threadIdx.x, WARP)
        group, place = divmod(lane, 4)
        turn = _thread.turn = 1 - getattr(_thread, "turn", 0)  # spares a second barrier
        lefts[turn, warp, group::8, place], rights[turn, warp, place, group] = left, right
        barriers[warp].wait()
        product = lefts[turn, warp, group::8] @ rights[turn, warp, :, 2 * place : 2 * place + 2]
        return tuple(product.ravel() + sums)

    return multiply


def late_copiers(in_background):
    """A copy in the background arrives as late as it may."""

    def copy(target, at, X, row, column):
        target[at] = _rubbish(target.dtype)
        vars(_thread).setdefault("copies", []).append((target, at, X[row, column]))

    def wait():
        for target, at, value in vars(_thread).pop("copies", ()):
            target[at] = value

    return (copy, wait) if in_background else copiers(False)
