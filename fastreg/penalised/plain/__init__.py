"""Coefficients alone, for penalties on the slopes as they are: scikit-learn's objectives.

Coefficients come as a line for each response or class, with the intercept, or zero, first.
"""
