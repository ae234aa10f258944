"""Compiled code, on buffers that the caller owns."""
