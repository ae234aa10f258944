"""Regression with R's answers at the speed of the hardware."""

from fastreg import diagnostics, plots
from fastreg.data.results import TestResult
from fastreg.diagnostics import vif
from fastreg.exceptions import ConvergenceWarning, FitWarning, RankWarning, SeparationWarning
from fastreg.models.diagnosis.influence import Influence
from fastreg.models.generalised import *  # noqa: F403
from fastreg.models.linear import LinearFit
from fastreg.models.lm import lm
from fastreg.models.nested import anova
from fastreg.models.penalised import *  # noqa: F403
from fastreg.models.selection import *  # noqa: F403
from fastreg.models.trees import *  # noqa: F403
from fastreg.report.check import CheckReport

__version__ = "0.1.0"
__all__ = [
    "CheckReport",
    "ConvergenceWarning",
    "FitWarning",
    "Influence",
    "LinearFit",
    "RankWarning",
    "SeparationWarning",
    "TestResult",
    "anova",
    "diagnostics",
    "lm",
    "plots",
    "vif",
]
