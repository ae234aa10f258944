"""Name the cause when arguments are out of order."""

from typing import Any


def looks_swapped(X: Any, y: Any) -> bool:
    """Say whether X is a vector and y a table, as when they are in statsmodels' order."""
    shape: Any = getattr(y, "shape", ())
    return len(shape) == 2 and shape[1] > 1 and len(getattr(X, "shape", ())) == 1


def swapped(y: Any) -> str:
    return f"X is one vector and y has {y.shape[1]} columns. The predictors come first, as (X, y)."
