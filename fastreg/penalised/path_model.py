"""What a path needs of a family and of a solver, and the loop over folds that are masks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from fastreg.core.refitting import Scoring
from fastreg.data.design import Design
from fastreg.data.folds import Folds, Split
from fastreg.data.parts import Floats
from fastreg.data.rows import Rows
from fastreg.penalised.losses import PathLoss
from fastreg.penalised.penalty import Settings, Trace
from fastreg.penalised.tuning import CvCurve, FoldLoss, Judge, check_fold_count, splits_of
from fastreg.progress import Progress

Advance = Callable[[float], None]  # is told what share of a path has just been solved


class PathModel(Protocol):
    """What a path keeps of its family and its data. It holds no rows, and can be pickled."""

    @property
    def family(self) -> str: ...

    @property
    def loss(self) -> PathLoss: ...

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

    def scoring(self, rows: Rows) -> Scoring:
        """Say how predictions of these rows are judged."""


class Traced(NamedTuple):
    model: PathModel
    trace: Trace
    curve: CvCurve | None


# Runs as a first pass: it raises NotFiniteError at a missing value, and is then called again.
TracePath = Callable[[Design, Rows, Settings, Folds | None], Traced]


class MaskedPath(Protocol):
    """A solver that takes each fold as masks of the rows. `advance` is told of the paths done."""

    @property
    def folds_at_once(self) -> int: ...

    def trace(self, advance: Advance = ...) -> Trace:
        """Return the path of all the rows, which is solved only once."""

    def held_out(self, splits: Sequence[Split], judge: Judge, advance: Advance) -> list[FoldLoss]:
        """Follow its λ on each split's training rows, and score the test rows."""


def trace_with_folds(
    path: MaskedPath, rows: Rows, folds: Folds | None, judge: Judge
) -> tuple[Trace, list[FoldLoss]]:
    """Return the path, and the held-out losses of each fold or of each of its rows."""
    check_fold_count(n_folds := len(folds or ()))
    splits, losses = iter(()) if folds is None else splits_of(rows, folds), []
    with Progress("Path", 1 + n_folds) as progress:
        while some := list(islice(splits, path.folds_at_once)):
            losses += path.held_out(some, judge, progress.advance)
        return path.trace(progress.advance), losses
