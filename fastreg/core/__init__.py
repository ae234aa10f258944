"""What every model shares: inputs, fits, families, saved files and printed documents."""
