"""Covariances, tests and term searches, for any fit that has a solution."""
