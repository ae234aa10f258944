"""Penalised paths."""
