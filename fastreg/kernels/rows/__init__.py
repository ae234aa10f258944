"""Kernels that read blocks of rows, whatever the model."""
