"""Regression with R's answers at the speed of the hardware."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from fastreg import diagnostics, metrics, plots
from fastreg.arguments import no_function
from fastreg.core.files import load
from fastreg.core.records import TestResult
from fastreg.diagnostics import vif
from fastreg.diagnostics.checks.finding import CheckReport
from fastreg.diagnostics.measures import Influence
from fastreg.exceptions import ConvergenceWarning, FitWarning, RankWarning, SeparationWarning
from fastreg.generalised.api import glm
from fastreg.generalised.classes.result import ClassFit
from fastreg.generalised.result import GeneralisedFit
from fastreg.inference.side_by_side import FitTable, table
from fastreg.kernels.warmup import warmup
from fastreg.linear.api import lm
from fastreg.linear.grouped import GroupedFit, lm_by
from fastreg.linear.mergeable import Moments
from fastreg.linear.multi_response import MultiResponseFit
from fastreg.linear.result import InstrumentedFit, LinearFit
from fastreg.linear.rolling import RollingFit, lm_rolling
from fastreg.linear.scans import Scan, scan
from fastreg.penalised.api import bridge, elastic_net, group_lasso, lasso, ridge
from fastreg.penalised.result import PenalisedFit, PenalisedPath
from fastreg.robust.api import rlm, rq
from fastreg.robust.quantile_result import QuantileFit, QuantileFits
from fastreg.robust.result import RobustFit
from fastreg.selection.benchmark_result import Benchmark
from fastreg.selection.benchmarks import benchmark
from fastreg.selection.comparison import Comparison, compare
from fastreg.selection.nested import anova
from fastreg.selection.splitting import train_test_split
from fastreg.selection.stepwise import step
from fastreg.selection.subsets import Subsets, subsets
from fastreg.selection.synthetic import make_regression
from fastreg.selection.validation import Validation, cross_validate
from fastreg.trees.api import model_tree, tree
from fastreg.trees.classes import ModelTreeClassifier
from fastreg.trees.regression import TreeFit
from fastreg.trees.result import ModelTreeFit

__version__ = "0.2.0"
__all__ = [
    "Benchmark",
    "CheckReport",
    "ClassFit",
    "Comparison",
    "ConvergenceWarning",
    "FitTable",
    "FitWarning",
    "GeneralisedFit",
    "GroupedFit",
    "Influence",
    "InstrumentedFit",
    "LinearFit",
    "ModelTreeClassifier",
    "ModelTreeFit",
    "Moments",
    "MultiResponseFit",
    "PenalisedFit",
    "PenalisedPath",
    "QuantileFit",
    "QuantileFits",
    "RankWarning",
    "RobustFit",
    "RollingFit",
    "Scan",
    "SeparationWarning",
    "Subsets",
    "TestResult",
    "TreeFit",
    "Validation",
    "anova",
    "benchmark",
    "bridge",
    "compare",
    "cross_validate",
    "diagnostics",
    "elastic_net",
    "glm",
    "group_lasso",
    "lasso",
    "lm",
    "lm_by",
    "lm_rolling",
    "load",
    "make_regression",
    "metrics",
    "model_tree",
    "plots",
    "ridge",
    "rlm",
    "rq",
    "scan",
    "step",
    "subsets",
    "table",
    "train_test_split",
    "tree",
    "vif",
    "warmup",
]


if TYPE_CHECKING:
    from fastreg import jit as jit
else:  # hidden from type checkers, to which it would make every name exist

    def __getattr__(name):
        """Import `fastreg.jit` on first use."""
        if name != "jit":
            raise no_function(name)
        return importlib.import_module("fastreg.jit")


def _refuse_old_cache(*_: object) -> NoReturn:
    raise FileNotFoundError("This code was compiled with another release of fastreg.")


# Users' numba caches from earlier releases name this class. At an OSError, numba compiles afresh.
sys.modules["fastreg.solvers.linking"] = ModuleType("fastreg.solvers.linking")
vars(sys.modules["fastreg.solvers.linking"])["Stamp"] = _refuse_old_cache
