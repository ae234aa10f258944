"""Kernels of penalised paths."""
