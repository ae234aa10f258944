"""Regression with R's answers at the speed of the hardware."""

import importlib
from types import ModuleType

from fastreg import diagnostics, metrics, plots
from fastreg.data.results import TestResult
from fastreg.diagnostics import vif
from fastreg.exceptions import ConvergenceWarning, FitWarning, RankWarning, SeparationWarning
from fastreg.hints import no_function
from fastreg.kernels.warmup import warmup
from fastreg.models.diagnosis.influence import Influence
from fastreg.models.generalised import GeneralisedFit, glm
from fastreg.models.linear import LinearFit
from fastreg.models.lm import lm
from fastreg.models.many import GroupedFit, RollingFit, lm_by, lm_rolling
from fastreg.models.moments import Moments
from fastreg.models.nested import anova
from fastreg.models.penalised import PenalisedFit, PenalisedPath, bridge, elastic_net, lasso, ridge
from fastreg.models.responses import MultiResponseFit
from fastreg.models.saving import load
from fastreg.models.selection import (
    Comparison,
    Subsets,
    Validation,
    compare,
    cross_validate,
    step,
    subsets,
    train_test_split,
)
from fastreg.models.trees import ModelTreeClassifier, ModelTreeFit, TreeFit, model_tree, tree
from fastreg.report.check import CheckReport

__version__ = "0.1.0"
__all__ = [
    "CheckReport",
    "Comparison",
    "ConvergenceWarning",
    "FitWarning",
    "GeneralisedFit",
    "GroupedFit",
    "Influence",
    "LinearFit",
    "ModelTreeClassifier",
    "ModelTreeFit",
    "Moments",
    "MultiResponseFit",
    "PenalisedFit",
    "PenalisedPath",
    "RankWarning",
    "RollingFit",
    "SeparationWarning",
    "Subsets",
    "TestResult",
    "TreeFit",
    "Validation",
    "anova",
    "bridge",
    "compare",
    "cross_validate",
    "diagnostics",
    "elastic_net",
    "glm",
    "lasso",
    "lm",
    "lm_by",
    "lm_rolling",
    "load",
    "metrics",
    "model_tree",
    "plots",
    "ridge",
    "step",
    "subsets",
    "train_test_split",
    "tree",
    "vif",
    "warmup",
]


def __getattr__(name: str) -> ModuleType:
    """Import `fastreg.jit` on first use."""
    if name != "jit":
        raise no_function(name)
    return importlib.import_module("fastreg.jit")
