"""Tests and measures of a fit's assumptions, and of data before it is fitted."""

from fastreg.diagnostics.assumptions import (
    breusch_godfrey,
    breusch_pagan,
    durbin_watson,
    goldfeld_quandt,
    reset,
)
from fastreg.diagnostics.multivariate import cor, cor_pvalues, kappa, mahalanobis, mardia, vif
from fastreg.diagnostics.normality import jarque_bera, kolmogorov_smirnov, shapiro
from fastreg.diagnostics.vectors import cor_test, outliers

__all__ = [
    "breusch_godfrey",
    "breusch_pagan",
    "cor",
    "cor_pvalues",
    "cor_test",
    "durbin_watson",
    "goldfeld_quandt",
    "jarque_bera",
    "kappa",
    "kolmogorov_smirnov",
    "mahalanobis",
    "mardia",
    "outliers",
    "reset",
    "shapiro",
    "vif",
]
