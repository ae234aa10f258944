"""What least-squares fits know, and how a file holds that."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import get_args

from fastreg.annotations import Solver
from fastreg.core.codecs import STRINGS, array, choice, finite, record, size
from fastreg.core.saved_parts import EVERY_FIT, SOLUTION, moments_of_rows
from fastreg.data.moments import Moments
from fastreg.inference.schema import SELECTION, InferentialState, robust_errors
from fastreg.linalg.solution import Solution
from fastreg.linear.response_panels import Cross, Solutions


@dataclass(frozen=True, eq=False)
class LinearState(InferentialState):
    solver: Solver
    moments: Moments
    solution: Solution


LINEAR = record(
    LinearState,
    **EVERY_FIT,
    solver=choice(get_args(Solver)),
    solution=SOLUTION,
    moments=moments_of_rows(lambda k: max(len(k["solution"].effects), 1)),
    robust=robust_errors(lambda k: len(k["solution"].effects), lambda k: k["moments"].nobs),
    selection=SELECTION,
)


@dataclass(frozen=True, eq=False)
class MultiResponseState(LinearState):
    """The members of `LinearState` are those of a fit to a response of zeros."""

    responses: tuple[str, ...]
    cross: Cross
    solutions: Solutions

    @classmethod
    def of(
        cls, shared: LinearState, responses: tuple[str, ...], cross: Cross, solutions: Solutions
    ) -> MultiResponseState:
        return cls(**vars(shared), responses=responses, cross=cross, solutions=solutions)

    @property
    def shared(self) -> LinearState:
        return LinearState(**{each.name: getattr(self, each.name) for each in fields(LinearState)})


MULTI_RESPONSE = record(
    MultiResponseState.of,
    shared=LINEAR,
    size=size(lambda k: len(k["shared"].solution.shift)),
    responses=STRINGS.where(
        lambda names, _: 2 <= len(set(names)) == len(names), "two or more distinct names"
    ),
    cross=record(Cross, shift=finite("responses"), products=finite("responses", "size")).inline,
    solutions=record(
        Solutions,
        effects=array("responses", lambda k: len(k["shared"].solution.effects)),
        coef=array("responses", lambda k: k["size"] - 1),
        residual_directions=array("responses", "size"),
        rss=array("responses"),
    ).inline,
)
