"""Kernels for factors that are fitted without columns."""
