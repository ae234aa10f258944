"""CUDA kernels, written with numba-cuda. They also run in its simulator."""
