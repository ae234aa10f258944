"""The passes for rows on a GPU. Each has the name and meaning of its twin on the host."""

import fastreg.kernels.gpu  # noqa: F401  # must be the first to load numba-cuda
