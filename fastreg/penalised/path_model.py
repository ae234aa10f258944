"""What a path needs of a family, and the one place that chooses among them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fastreg.core.refitting import Scoring
from fastreg.data.design import Design
from fastreg.data.folds import Folds
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.penalised.penalty import CvCurve, Settings, Trace


class PathModel(Protocol):
    """What a path keeps of its family and its data. It holds no rows, and can be pickled."""

    @property
    def family(self) -> str: ...

    @property
    def nobs(self) -> int: ...

    @property
    def null_deviance(self) -> float: ...

    @property
    def needs_rows(self) -> bool:
        """Whether `solve` and `df` do. If so, `df` is computed before a path is pickled."""

    def solve(self, rows: Any, lambdas: Floats) -> Trace:
        """Solve at other λ."""

    def df(self, rows: Any, trace: Trace) -> Floats:
        """Return the effective number of slopes at each λ."""

    def criterion(self, deviance: Floats, n_coefs: Floats, price: float) -> Floats:
        """Return -2 log-likelihood plus `price` for each parameter."""

    def mean(self, predictor: Floats) -> Floats:
        """Apply the inverse link."""

    def scoring(self, rows: Rows) -> Scoring:
        """Say how predictions of these rows are judged."""


class Traced(NamedTuple):
    model: PathModel
    trace: Trace
    curve: CvCurve | None


# Runs as a first pass: it raises NotFiniteError at a missing value, and is then called again.
TracePath = Callable[[Design, Rows, Settings, Folds | None], Traced]


PATH_FAMILIES = "gaussian", "binomial", "poisson"
