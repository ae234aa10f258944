"""The functions of a formula that learn from the training rows, and reuse that to predict.

Each is one `Transform` in `TRANSFORMS`. Fitting, streams, small tables and files know only that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from fastreg.data.levels import Level
from fastreg.formula.arithmetic import Numeric, Value, combine, constant
from fastreg.formula.expressions import Call
from fastreg.formula.orthogonal import (
    Basis,
    Blocks,
    PowerSums,
    Spread,
    learn_polynomials,
    learn_spread,
)
from fastreg.kernels.rows.polynomial import STEP_SIZE

MAX_DEGREE = 100

State = Mapping[str, Any]  # what a call has learnt: a number or an array for each of its `keys`


class Table(NamedTuple):
    """The shapes that a learnt array may have. Its values are finite."""

    n_rows: range
    width: int = 1


class Arguments(Protocol):
    """One call in a formula, with its arguments matched to the transform's parameters."""

    call: Call
    label: str  # of the variable that it is part of, for messages
    learning: bool  # the formula is being fitted
    n_rows: int
    x: Numeric

    def number(self, name: str, default: float) -> float:
        """Read a constant. A whole number is an int, and a boolean stays one."""

    def constants(self, name: str) -> list[Level]:
        """Read a constant or c(...) of several. There are none if the argument is left out."""

    def error(self, problem: str) -> ValueError: ...


class Mergeable(Protocol):
    """A summary of some rows. It can be pickled, and two add up to that of all their rows."""

    def __add__(self, other: Self) -> Self: ...


Sums = TypeVar("Sums", bound=Mergeable)


class Transform(ABC, Generic[Sums]):
    """One call of a function of the column `x`. A subclass reads its options in `__init__`.

    It learns from every value of `x` that is present, whichever rows are dropped, as in R. A fit
    keeps only the `State`, and makes the transform anew for each table.
    """

    options: ClassVar[tuple[str, ...]]  # the parameters after `x`, in R's order; all are optional
    keys: ClassVar[Mapping[str, Table | None]]  # of its state and in a file; None marks a number
    learns = True  # unless its options leave nothing to learn, when its state is empty

    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.x, self.label = arguments, arguments.x, arguments.label

    @abstractmethod
    def learn(self, blocks: Blocks) -> State:
        """Learn from rows in memory, which may be read any number of times."""

    @abstractmethod
    def summarise(self, blocks: Blocks) -> Sums:
        """Summarise one chunk of a stream. It may have no values at all."""

    @abstractmethod
    def learn_from_sums(self, sums: Sums) -> State:
        """Return what `learn` would, to rounding, from the sum of every chunk's summary."""

    @abstractmethod
    def apply(self, state: State) -> Value:
        """Return a factor, or numbers that are computed a block at a time (see `combine`).

        The state may come from a file, so refuse one that contradicts the options.
        """


class _OfSpread(Transform[PowerSums]):
    """Keeps only its own `keys` of the spread, since the extremes are two rows' values."""

    def learn(self, blocks: Blocks) -> State:
        return self._kept(learn_spread(blocks, self.label))

    def summarise(self, blocks: Blocks) -> PowerSums:
        return PowerSums.of(blocks, 1, self.label)

    def learn_from_sums(self, sums: PowerSums) -> State:
        return self._kept(sums.spread(self.label))

    def _kept(self, spread: Spread) -> State:
        return {key: getattr(spread, key) for key in self.keys}


class _Statistic(_OfSpread):
    options = ("na.rm",)
    advice: ClassVar[str | None] = None  # if a second unnamed argument is surely a mistake

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        call = arguments.call
        if arguments.learning and len(call.arguments) > 1 and self.advice is not None:
            raise arguments.error(
                f"{call.function}() takes one column, and gives one number.{self.advice}"
            )

    def apply(self, state: State) -> Numeric:
        (statistic,) = state.values()
        return constant(statistic)


class Mean(_Statistic):
    keys: ClassVar = {"mean": None}
    advice = ""


class StandardDeviation(_Statistic):
    keys: ClassVar = {"sd": None}


class Minimum(_Statistic):
    keys: ClassVar = {"min": None}
    advice = " To compare row by row, write pmin()."


class Maximum(_Statistic):
    keys: ClassVar = {"max": None}
    advice = " To compare row by row, write pmax()."


class Scale(_OfSpread):
    """(x − center) / scale: by default the mean, and the root mean square about the centre."""

    options = "center", "scale"
    keys: ClassVar = {"n": None, "mean": None, "sd": None}

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self._centre, self._unit = (arguments.number(name, True) for name in self.options)
        self.learns = self._centre is True or self._unit is True

    def apply(self, state: State) -> Numeric:
        centre, unit = state["mean"] if self._centre is True else self._centre, self._unit
        if unit is True:
            n, gap = state["n"], state["mean"] - centre
            unit = float(np.hypot(state["sd"], gap * np.sqrt(n / max(n - 1, 1))))
        elif unit is False:
            unit = 1
        if unit == 0:
            raise self.arguments.error(
                "a column that does not vary cannot be scaled; remove the term."
            )
        return combine(lambda block: (block - centre) / unit, self.x)


class Poly(Transform[PowerSums]):
    """The polynomials of degree 1 and up that are orthonormal on the training values, or powers."""

    options = "degree", "raw"
    keys: ClassVar = {
        "centre": None,
        "scale": None,
        "recurrence": Table(range(2, MAX_DEGREE + 2), STEP_SIZE),
    }

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        degree = arguments.number("degree", 1)
        if not self.x.inputs:
            raise arguments.error("the first argument must be a column of the data.")
        if type(degree) is not int or not 1 <= degree <= MAX_DEGREE:
            raise arguments.error(f"the degree must be a whole number from 1 to {MAX_DEGREE}.")
        self._degree, self.learns = degree, not arguments.number("raw", False)

    def learn(self, blocks: Blocks) -> State:
        return learn_polynomials(blocks, self._degree, self.label)._asdict()

    def summarise(self, blocks: Blocks) -> PowerSums:
        return PowerSums.of(blocks, self._degree, self.label)

    def learn_from_sums(self, sums: PowerSums) -> State:
        return sums.polynomials(self.label)._asdict()

    def apply(self, state: State) -> Numeric:
        degrees = range(1, self._degree + 1)
        if not self.learns:
            columns = combine(lambda block: np.array([block**k for k in degrees]).T, self.x)
        elif len(state["recurrence"]) == self._degree + 1:
            columns = combine(Basis(**state).evaluate, self.x)
        else:
            raise self.arguments.error("the recurrence is for another degree.")
        return replace(columns, width=self._degree)


TRANSFORMS: dict[str, type[Transform[Any]]] = {
    "scale": Scale,
    "poly": Poly,
    "mean": Mean,
    "sd": StandardDeviation,
    "min": Minimum,
    "max": Maximum,
}
