"""Least squares, Cholesky factors and ridges from a summary of the rows."""
