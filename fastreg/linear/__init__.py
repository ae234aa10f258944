"""Least squares: one response or several, by group and by window."""
