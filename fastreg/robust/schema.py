"""What robust fits know, and how a file holds that."""

from __future__ import annotations

from dataclasses import dataclass
from operator import itemgetter

from fastreg.core.codecs import (
    FLAG,
    FLOAT,
    POSITIVE,
    array,
    between,
    choice,
    derived,
    each,
    record,
    whole,
)
from fastreg.core.fit import State
from fastreg.core.saved_parts import EVERY_FIT, SOLUTION, moments_of_rows
from fastreg.data.moments import Moments
from fastreg.data.parts import Floats
from fastreg.inference.covariance import Covariance
from fastreg.inference.schema import InferentialState, robust_errors
from fastreg.linalg.solution import Solution
from fastreg.robust.m_estimates import METHODS, Settings


@dataclass(frozen=True, eq=False)
class ResistantState(InferentialState):
    moments: Moments
    solution: Solution  # the basis of least squares, with this fit's coefficients


@dataclass(frozen=True, eq=False)
class MState(ResistantState):
    settings: Settings
    scale: float
    is_exact: bool
    n_iter: int
    converged: bool
    dispersion: float  # the variance of an effect
    undefined: Floats | None  # directions among the effects whose rows have all been rejected
    reweighted: Moments | None  # if the solution's basis is that of the robustness weights


@dataclass(frozen=True, eq=False)
class QuantileState(ResistantState):
    tau: float
    loss: float
    errors: Covariance | None = None  # once they are known


@dataclass(frozen=True, eq=False)
class QuantilesState(State):
    moments: Moments
    fits: tuple[QuantileState, ...]


_SHARED = {**EVERY_FIT, "moments": moments_of_rows(1)}
_ERRORS = robust_errors(lambda k: len(k["solution"].effects), lambda k: k["moments"].nobs)
_ESTIMATES = {
    "solution": SOLUTION.where(
        lambda own, k: len(own.effects) <= k["moments"].nobs, "of no more columns than rows"
    ),
    "robust": _ERRORS,
}
_AT_TAU = {**_ESTIMATES, "tau": between(POSITIVE, 1 - 2**-53), "loss": FLOAT, "errors": _ERRORS}

M_ESTIMATE = record(
    MState,
    **_SHARED,
    **_ESTIMATES,
    settings=record(Settings, method=choice(METHODS), seed=whole(), max_iter=whole(1)).inline,
    scale=between(POSITIVE),
    is_exact=FLAG,
    n_iter=whole(),
    converged=FLAG,
    dispersion=FLOAT,
    undefined=array(-1, lambda k: max(len(k["solution"].effects), 1)).optional(),
    reweighted=moments_of_rows(1).optional(),
)
QUANTILE = record(QuantileState, **_SHARED, **_AT_TAU)
_INHERITED = {
    name: derived(itemgetter(name)) for name in ("design", "options", "sample", "moments")
}
QUANTILES = record(
    QuantilesState,
    **_SHARED,
    fits=each(record(QuantileState, **_INHERITED, **_AT_TAU)).where(
        lambda fits, _: fits, "one or more"
    ),
)
