"""Regression with R's answers at the speed of the hardware."""

from fastreg.data.results import TestResult
from fastreg.exceptions import ConvergenceWarning, FitWarning, RankWarning, SeparationWarning
from fastreg.models.diagnosis import *  # noqa: F403
from fastreg.models.generalised import *  # noqa: F403
from fastreg.models.linear import LinearFit
from fastreg.models.lm import lm
from fastreg.models.nested import anova
from fastreg.models.penalised import *  # noqa: F403
from fastreg.models.selection import *  # noqa: F403

__version__ = "0.1.0"
__all__ = [
    "ConvergenceWarning",
    "FitWarning",
    "LinearFit",
    "RankWarning",
    "SeparationWarning",
    "TestResult",
    "anova",
    "lm",
]
