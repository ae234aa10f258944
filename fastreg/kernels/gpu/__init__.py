"""CUDA kernels, written with numba-cuda. They also run in its simulator."""

import warnings
from importlib import import_module
from unittest.mock import patch

import numpy as np

# As it loads, numba-cuda names things that NumPy 2.5 has deprecated or dropped.
with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    if not import_module("numba.cuda").config.ENABLE_CUDASIM and not hasattr(np, "row_stack"):
        with patch.object(np, "row_stack", lambda arrays: np.vstack(arrays), create=True):
            import_module("numba.cuda.np.arrayobj")
