"""Choosing and validating models."""

from fastreg.models.selection.best_subsets import Subsets, subsets
from fastreg.models.selection.comparison import Comparison, compare
from fastreg.models.selection.splitting import train_test_split
from fastreg.models.selection.stepwise import step
from fastreg.models.selection.validation import Validation, cross_validate

__all__ = [
    "Comparison",
    "Subsets",
    "Validation",
    "compare",
    "cross_validate",
    "step",
    "subsets",
    "train_test_split",
]
