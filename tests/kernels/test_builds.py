"""The kernels as built for narrower vectors, and with bounds checks."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from fastreg.kernels.simd import LANES

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
BUILDS = {
    "AVX2": (4, {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}),
    "two lanes": (2, {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}),
    "bounds checks": (LANES, {"NUMBA_BOUNDSCHECK": "1"}),
}
FILES = (
    "kernels/test_passes.py",
    "linalg/test_least_squares.py",
    "generalised/test_against_r.py",
    "penalised/test_optimality.py",
    "selection/test_subsets.py::test_searches_match_refits",
    "test_single_call.py::test_path",
    "trees/test_growing.py",
    "linear/test_grouped.py::test_each_group_is_its_own_lm",
    "linear/test_rolling.py::test_each_window_is_its_own_lm",
    "test_jit.py::test_folds_that_products_cannot_score_are_refitted",
)
RUN = """
import sys, pytest
from fastreg.kernels.simd import LANES
assert LANES == int(sys.argv[1]), LANES
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("build", BUILDS)
def test_build(build):
    lanes, variables = BUILDS[build]
    if build == "AVX2" and not (IS_X86 and LANES > 4):
        pytest.skip("this CPU has no AVX2, or that is its own build")
    tests = Path(__file__).parents[1]
    files = [tests / name for name in FILES]
    command = [sys.executable, "-c", RUN, str(lanes), *files]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
