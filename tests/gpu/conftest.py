"""These tests use a real GPU if there is one, and numba's CUDA simulator otherwise."""

import importlib
import os
import sys
import warnings

import numpy as np
import pytest

from reference import simulated_cupy


@pytest.fixture(scope="package")
def cupy():
    pytest.importorskip("numba_cuda")
    if os.environ.get("NUMBA_ENABLE_CUDASIM") != "1":
        yield pytest.importorskip("cupy")
        return
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        importlib.import_module("numba.cuda")  # uses what NumPy 2.5 has deprecated
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # the simulator's threads wait for each other by polling
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", simulated_cupy)
        with simulated_cupy.Stream():
            importlib.import_module("fastreg.passes.gpu.launch")
        gpu = importlib.import_module("reference.simulated_gpu")
        patch.setattr("numba.cuda.simulator.kernelapi.FakeCUDAShared", gpu.SharedMemory)
        patch.setattr("fastreg.passes.gpu.launch._queue", gpu.queue)
        patch.setattr("fastreg.kernels.gpu.primitives._tensor_core_step", gpu.tensor_core_step)
        patch.setattr("fastreg.kernels.gpu.stage.copiers", gpu.late_copiers)
        yield simulated_cupy
    sys.setswitchinterval(interval)


@pytest.fixture(autouse=True)
def no_hidden_copies(cupy, monkeypatch):
    if cupy is simulated_cupy:
        for name in "asarray", "ascontiguousarray":
            monkeypatch.setattr(np, name, cupy.refusing_device_arrays(getattr(np, name)))


@pytest.fixture
def real_cupy(cupy):
    if cupy is simulated_cupy:
        pytest.skip("needs a GPU")
    return cupy


@pytest.fixture
def tensor_cores(cupy, monkeypatch):
    """Simulate an H100, which is slower to do than an older GPU."""
    if cupy is simulated_cupy:
        monkeypatch.setattr("fastreg.passes.gpu.launch._hardware", lambda _: (9, 1))
