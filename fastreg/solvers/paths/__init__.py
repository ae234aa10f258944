"""Penalised least squares along a path of λ."""
