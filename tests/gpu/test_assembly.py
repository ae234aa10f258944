"""The kernels compile for real GPUs, which the simulator cannot show. This needs no GPU."""

import numpy as np
import pytest

pytest.importorskip("numba_cuda")

COMPILE = """
import contextlib, functools, os, re
os.environ.update(NUMBA_ENABLE_CUDASIM="0", NUMBA_CACHE_DIR={cache!r})

import numpy as np
from fastreg.kernels.gpu import assembly, copying, gpu_families, gpu_gram, gpu_project, gpu_refine
from fastreg.kernels.gpu.stage import TileLayout
from numba import cuda


class Device(contextlib.nullcontext):
    compute_capability = {capability}


cuda.gpus, cuda.dispatcher.get_current_device = [Device()], Device


def array(dtype="f8", ndim=1):
    return np.dtype(dtype), ndim, "C" if ndim == 1 else "A"


def layout(n_columns):
    return TileLayout(n_columns, np.dtype("f8"), {row_major}, {row_major}, True, {capability}[0])


vector, matrix, whole = array(), array(ndim=2), array("i8")
chunk = matrix, array("u4"), vector, vector, vector, array("?"), whole, int, int, int
sums = chunk, vector, vector, vector, int, vector, whole, matrix
kernels = [
    (gpu_gram.products_kernel(layout(10)), sums),
    (gpu_gram.products_kernel(layout(126), (0, 1)), sums),
    (gpu_gram.crossed_kernel(layout(252)), (chunk, array("u4"), vector, array(ndim=3))),
    (gpu_project.project_kernel(layout(14)), (chunk, vector, vector, whole, int, matrix, whole)),
    (copying.pack, (chunk, vector, matrix, whole)),
    (gpu_refine.add_gradient, (chunk, vector, array(ndim=4), matrix, vector, whole)),
    (gpu_families.row_values_kernel((1, 2)), (array("?"), vector, vector, vector, matrix)),
    (copying.deal_rows, (int, array("i8", 3))),
]
assembly.assembly = functools.cache(assembly.assembly)
codes = [assembly.machine_code(*each, 0) for each in kernels]
for (kernel, keys), code in zip(kernels, codes):
    assert code.startswith(b"\\x7fELF"), "not machine code"
    assert b"\\0" + kernel.function.__name__.encode() + b"\\0" in code, "no entry of that name"
    text = assembly.assembly(kernel, keys, 0)
    fixed = sum(map(int, re.findall(r"\\.shared .*\\[(\\d+)\\];", text)))
    print(kernel.shared_bytes + fixed, "mma.sync" in text)
assembly.assembly = assembly.Linker = None
assert codes == [assembly.machine_code(*each, 0) for each in kernels], "not from the cache"
"""


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) >= "2.5.0", reason="needs NumPy before 2.5")
@pytest.mark.parametrize(
    ("capability", "row_major", "shared_kb"),
    [((7, 5), False, 64), ((8, 6), False, 99), ((9, 0), True, 227)],
)
def test_kernels_compile_fit_and_are_cached(run_python, tmp_path, capability, row_major, shared_kb):
    program = COMPILE.format(cache=str(tmp_path), capability=capability, row_major=row_major)
    sizes, on_tensor_cores = zip(*map(str.split, run_python(program).splitlines()), strict=True)
    assert max(map(int, sizes)) <= 1024 * shared_kb
    assert on_tensor_cores[:4] == (str(capability >= (8, 0)),) * 4
