"""Diagnostics as methods of a fit."""
