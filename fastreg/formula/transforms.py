"""The functions of a formula that learn from the training rows, and reuse that to predict.

Each is one `Transform` in `TRANSFORMS`. Fitting, streams, small tables and files know only that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from fastreg.data.factors import Factor, make_factor, row_ranges
from fastreg.data.levels import Level, plain_level
from fastreg.data.parts import Floats, FloatType
from fastreg.exceptions import warn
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
from fastreg.formula.quantiles import Histogram, quantiles
from fastreg.formula.splines import Spline, b_spline, natural_spline
from fastreg.kernels.rows.polynomial import STEP_SIZE

MAX_DEGREE, MAX_SPLINE_DEGREE, MAX_KNOTS = 100, 10, 1000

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
    float_type: FloatType  # of `x`, if it is a column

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
    def summarise(self, blocks: Blocks, earlier: Sums | None) -> Sums:
        """Summarise one chunk of a stream, which may have no values, after any earlier pass."""

    @abstractmethod
    def learn_from_sums(self, sums: Sums) -> State | None:
        """Return what `learn` would from all the chunks' sum, or None for one more pass."""

    @abstractmethod
    def apply(self, state: State) -> Value:
        """Return a factor, or numbers that are computed a block at a time (see `combine`).

        The state may come from a file, so refuse one that contradicts the options.
        """

    def slope(self, state: State) -> Numeric:
        """Return the derivative of `apply` in `x`, if that gives numbers which vary."""
        raise NotImplementedError


class _OfSpread(Transform[PowerSums]):
    """Keeps only its own `keys` of the spread, since the extremes are two rows' values."""

    def learn(self, blocks: Blocks) -> State:
        return self._kept(learn_spread(blocks, self.label))

    def summarise(self, blocks: Blocks, earlier: PowerSums | None) -> PowerSums:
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
        centre, unit = self._centre_and_unit(state)
        return combine(lambda block: (block - centre) / unit, self.x)

    def slope(self, state: State) -> Numeric:
        return constant(1 / self._centre_and_unit(state)[1])

    def _centre_and_unit(self, state: State) -> tuple[float, float]:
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
        return centre, unit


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

    def summarise(self, blocks: Blocks, earlier: PowerSums | None) -> PowerSums:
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

    def slope(self, state: State) -> Numeric:
        if self.learns:
            return combine(Basis(**state).slopes, self.x)
        powers = np.arange(self._degree)
        return combine(lambda block: (powers + 1) * block[:, None] ** powers, self.x)


class _OfQuantiles(Transform[Histogram]):
    """Learns the quantiles at its `_shares`, of the values between its `_limits`."""

    keys: ClassVar = {"quantiles": Table(range(1, MAX_KNOTS + 3))}
    _shares: Floats
    _limits: Sequence[float] = ()

    def _numbers(self, name: str) -> list[float]:
        found = self.arguments.constants(name)
        if any(isinstance(each, str) for each in found) or len(found) > MAX_KNOTS:
            raise self.arguments.error(f"{name} must be up to {MAX_KNOTS:,} numbers.")
        return sorted(map(float, found))

    def _whole(self, name: str, default: int, least: int, most: int) -> int:
        value = self.arguments.number(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.arguments.error(f"{name} must be a whole number from {least} to {most:,}.")
        return value

    def _inside(self, blocks: Blocks) -> Blocks:
        if not self._limits:
            return blocks
        low, high = self._limits
        return lambda: (block[(block >= low) & (block <= high)] for block in blocks())

    def _state(self, find: Callable[[], Floats | None]) -> State | None:
        try:
            found = find()
        except ValueError as error:
            raise self.arguments.error(str(error)) from None
        return None if found is None else {"quantiles": found[:, None]}

    def learn(self, blocks: Blocks) -> State:
        inside, n_rows = self._inside(blocks), self.arguments.n_rows
        return self._state(lambda: quantiles(inside, n_rows, self._shares)) or {}

    def summarise(self, blocks: Blocks, earlier: Histogram | None) -> Histogram:
        return Histogram.of(self._inside(blocks), self._shares, earlier)

    def learn_from_sums(self, sums: Histogram) -> State | None:
        return self._state(sums.quantiles)

    def _learnt(self, state: State) -> list[float]:
        found = np.ravel(state.get("quantiles", ())).tolist()
        if not self.x.inputs:
            raise self.arguments.error("the first argument must be a column of the data.")
        if len(found) != len(self._shares):
            raise self.arguments.error("the quantiles are for other arguments.")
        return sorted(found)


class BSpline(_OfQuantiles):
    """Polynomials that join smoothly at knots. Beyond the boundary the outer ones go on."""

    options: ClassVar[tuple[str, ...]] = "df", "knots", "degree", "intercept", "Boundary.knots"
    _n_constraints = 0

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self._degree = self._whole("degree", 3, 1, MAX_SPLINE_DEGREE)
        self._intercept = bool(arguments.number("intercept", False))
        self._knots, self._limits = self._numbers("knots"), self._numbers("Boundary.knots")
        if len(self._limits) not in (0, 2):
            raise arguments.error("Boundary.knots must be two numbers.")
        fewest = self._degree + self._intercept - self._n_constraints
        count = 0 if self._knots else self._whole("df", fewest, fewest, MAX_KNOTS) - fewest
        self._shares = np.linspace(0, 1, count + 2)[slice(1, -1) if self._limits else slice(None)]
        self.learns = len(self._shares) > 0

    def _all_knots(self, state: State) -> tuple[float, ...]:
        learnt = self._learnt(state)
        low, high = self._limits or (learnt.pop(0), learnt.pop())
        if not 0 < high - low < np.inf:
            raise self.arguments.error("a spline needs a column that varies, in a finite range.")
        if not all(low <= knot <= high for knot in self._knots):
            raise self.arguments.error(f"the knots must be between {low:g} and {high:g}.")
        return low, *learnt, *self._knots, high

    def _spline(self, state: State) -> Spline:
        return b_spline(self._all_knots(state), self._degree, self._intercept)

    def apply(self, state: State) -> Numeric:
        spline, label, (low, *_, high) = self._spline(state), self.label, self._all_knots(state)

        def watched(block: Floats) -> Floats:
            if ((block < low) | (block > high)).any():
                warn(
                    f"{label} has values outside its boundary knots, {low:g} and {high:g}, where "
                    "its last polynomial goes on. ns() goes on in a line."
                )
            return spline(block)

        return replace(
            combine(spline if self._n_constraints else watched, self.x), width=spline.width
        )

    def slope(self, state: State) -> Numeric:
        return combine(self._spline(state).derivative(), self.x)


class NaturalSpline(BSpline):
    """A cubic spline that is straight beyond its boundary."""

    options = "df", "knots", "intercept", "Boundary.knots"
    _n_constraints = 2

    def _spline(self, state: State) -> Spline:
        return natural_spline(self._all_knots(state), self._intercept)


class Cut(_OfQuantiles):
    """The interval in which each value lies: between given breaks, or one of so many equal ones."""

    options = "breaks", "labels", "include.lowest", "right", "dig.lab"

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self._breaks = self._numbers("breaks")
        if not self._breaks or len(set(self._breaks)) < len(self._breaks):
            raise arguments.error("breaks must be a number of intervals, or distinct limits.")
        self.learns = len(self._breaks) == 1
        self._shares = np.arange(2.0 * self.learns)

    def _limits_of(self, state: State) -> Floats:
        extremes = self._learnt(state)
        if not self.learns:
            return np.array(self._breaks)
        if not (span := extremes[1] - extremes[0]):
            raise self.arguments.error("a column that does not vary cannot be cut.")
        breaks = np.linspace(extremes[0], extremes[1], self._whole("breaks", 0, 2, MAX_KNOTS) + 1)
        breaks[[0, -1]] += -span / 1000, span / 1000
        return breaks

    def _labels(self, breaks: Floats, right: bool, is_closed: bool) -> list[Level]:
        if labels := self.arguments.constants("labels"):
            if len(labels) != len(breaks) - 1:
                raise self.arguments.error(f"labels must be {len(breaks) - 1:,} names.")
            return labels
        for digits in range(self._whole("dig.lab", 3 if self.learns else 15, 1, 17), 18):
            ends = [f"{each + 0.0:.{digits}g}".replace("inf", "Inf") for each in breaks]
            if len(set(ends)) == len(ends):
                break
        marks = [["(", "]"] if right else ["[", ")"] for _ in ends[1:]]
        if is_closed:
            marks[0 if right else -1] = ["[", "]"]
        return [
            f"{a}{low},{high}{b}" for (a, b), low, high in zip(marks, ends, ends[1:], strict=False)
        ]

    def apply(self, state: State) -> Factor:
        arguments, breaks = self.arguments, self._limits_of(state)
        right, is_closed = (
            arguments.number("right", True),
            arguments.number("include.lowest", False),
        )
        labels = self._labels(breaks, bool(right), bool(is_closed))
        if arguments.float_type == np.float32 and not self.learns:  # as in a comparison
            with np.errstate(over="ignore"):
                short = breaks.astype(np.float32)
            breaks = np.where([*map(plain_level, short)] == breaks, short, breaks)
        if is_closed:
            end = 0 if right else -1
            breaks[end] = np.nextafter(breaks[end], -np.inf if right else np.inf)
        codes = np.empty(arguments.n_rows, np.int16)
        for span in row_ranges(arguments.n_rows):
            places = breaks.searchsorted(self.x.rows(*span), "left" if right else "right")
            codes[slice(*span)] = places % len(breaks) - 1
        return make_factor(codes, labels, declared=True)


TRANSFORMS: dict[str, type[Transform[Any]]] = {
    "scale": Scale,
    "poly": Poly,
    "ns": NaturalSpline,
    "bs": BSpline,
    "cut": Cut,
    "mean": Mean,
    "sd": StandardDeviation,
    "min": Minimum,
    "max": Maximum,
}
