"""Validate, solve, and wrap the answer in a frozen result."""
