"""Living with other versions of the libraries around us."""

import sys
from types import SimpleNamespace

from fastreg.data.device import on_callers_stream


def test_a_stream_of_pytorch_before_2_10_is_taken_over(cupy, monkeypatch):
    theirs = cupy.cuda.Stream(non_blocking=True)
    old = SimpleNamespace(cuda_stream=theirs.ptr)  # has no __cuda_stream__
    torch = SimpleNamespace(is_initialized=lambda: True, current_stream=lambda _: old)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", SimpleNamespace(cuda=torch))
        with on_callers_stream(cupy.cuda.Device()):
            assert cupy.cuda.get_current_stream().ptr == theirs.ptr != 0
    assert cupy.cuda.get_current_stream().ptr == 0


def test_a_numpy_too_new_for_the_compiler_is_named(run_python):
    program = """
        import os
        os.environ["NUMBA_ENABLE_CUDASIM"] = "0"
        import fastreg, numba.cuda, numpy
        numpy.__version__ = "2.5.0"
        try:
            import fastreg.kernels.gpu
        except ImportError as error:
            print(error)
    """
    assert "needs NumPy before 2.5, as numba-cuda does, but this is 2.5.0" in run_python(program)
