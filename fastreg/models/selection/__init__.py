"""Choosing and validating models."""
