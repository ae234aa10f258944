"""What connects a fit to its diagnostics."""
