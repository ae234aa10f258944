"""Kernels of M-estimates and of regression quantiles."""
