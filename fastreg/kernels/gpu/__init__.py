"""CUDA kernels, written with numba-cuda. They also run in its simulator."""

import numpy as np
from numba import cuda

# numba-cuda's compiler needs np.row_stack. Its simulator does not.
if not cuda.config.ENABLE_CUDASIM and tuple(map(int, np.__version__.split(".")[:2])) >= (2, 5):
    raise ImportError(
        f"Data on a GPU needs NumPy before 2.5, as numba-cuda does, but this is {np.__version__}. "
        "Install fastreg with its extra 'gpu', or 'numpy<2.5'."
    )
