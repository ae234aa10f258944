"""Maximum likelihood for generalised linear models."""
