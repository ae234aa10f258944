"""Lasso, ridge, elastic-net and bridge paths."""
