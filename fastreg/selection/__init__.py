"""Choosing, validating and comparing fits of any kind."""
