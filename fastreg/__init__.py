"""Regression with R's answers at the speed of the hardware."""

from fastreg.data.results import TestResult
from fastreg.exceptions import FitWarning, RankWarning
from fastreg.models.linear import LinearFit
from fastreg.models.lm import lm
from fastreg.models.nested import anova

__version__ = "0.1.0"
__all__ = ["FitWarning", "LinearFit", "RankWarning", "TestResult", "anova", "lm"]
