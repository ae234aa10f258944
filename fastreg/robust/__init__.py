"""Fits that withstand outliers: M-estimates and regression quantiles."""
