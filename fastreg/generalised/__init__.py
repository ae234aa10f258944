"""Generalised linear models, by iteratively reweighted least squares (IRLS)."""
