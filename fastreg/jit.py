"""Regression inside your own numba code. Each function can also be called from Python."""

from fastreg.solvers.direct import (
    Estimates,
    cooks_distance,
    kfold_mse,
    lasso,
    ols,
    ols_summary,
    vif,
    workspace,
)

__all__ = [
    "Estimates",
    "cooks_distance",
    "kfold_mse",
    "lasso",
    "ols",
    "ols_summary",
    "vif",
    "workspace",
]
