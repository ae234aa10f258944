"""Kernels of generalised linear models."""
