"""Kernels of least squares."""
