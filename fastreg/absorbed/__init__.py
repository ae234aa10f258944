"""Fitting factors without columns: which rows and levels count, and their effects."""
