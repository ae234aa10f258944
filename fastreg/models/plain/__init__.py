"""Fits that give coefficients alone, with scikit-learn's objectives. `fastreg.sklearn` wraps them.

Coefficients come as a line for each response or class, with the intercept, or zero, first.
"""
