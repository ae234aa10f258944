"""A learnt formula, interpreted once into a plan for small tables.

Arithmetic becomes the evaluator's own functions, chained. Whatever involves labels is asked of an
ordinary evaluator when those labels are first met, and remembered.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from fastreg.data.factors import Factor
from fastreg.data.frames import Frame
from fastreg.data.parts import Computed, Floats
from fastreg.data.small_tables import Lookup, TablePlan
from fastreg.data.storage import BOOLEAN, CATEGORY, DATE, NUMBER, TEXT
from fastreg.formula.arithmetic import Numeric, Value, combine
from fastreg.formula.evaluator import Evaluator
from fastreg.formula.expressions import COMPARISONS, Call, Name, Node, columns_in, walk
from fastreg.formula.layout import Axes, term_width
from fastreg.formula.source import FormulaDesign
from fastreg.formula.terms import Variable


def _look_up(design: FormulaDesign, variable: Variable, table: dict[str, Any]) -> Floats:
    """Return each row's number, or its place among the fit's levels; NaN if it has none."""
    frame = Frame(table)
    value = Evaluator(frame, {}, design.learnt, learning=False).evaluate(variable)
    if isinstance(value, Numeric):
        return value.rows(0, frame.n_rows)
    places = np.array([*map(design.finders[variable], value.levels), -1])
    return np.where(places < 0, np.nan, places)[value.codes]


class _Compiler(Evaluator):
    """Evaluates on a table of no rows, so that what is left is only how to read others."""

    def __init__(self, design: FormulaDesign) -> None:
        empty = {name: np.empty(0) for name in design.learnt.kinds}
        super().__init__(Frame(empty), {}, design.learnt, learning=False)
        self.sources: list[str | Lookup | None] = []
        self.steps: list[tuple[int | slice, Callable[[int, int], Any]]] = []
        self.current = threading.local()
        self._design, self._met_labels = design, False
        self._places: dict[Node, int] = {}

    def _vector_of(self, node: Node, source: str | Lookup, *, logical: bool = False) -> Numeric:
        place = self._places[node] = len(self.sources)
        self.sources.append(source)
        current = self.current
        vector = Computed(lambda start, stop: current.vectors[place])
        return Numeric(vector.compute, (vector,), logical)

    def _lookup(self, node: Node) -> Numeric:
        compute = partial(_look_up, self._design, Variable(node, self._label))
        return self._vector_of(node, Lookup(columns_in(node), compute), logical=True)

    def _column(self, column: Name) -> Value:
        kind = self._learnt.kinds[column.name]
        if kind == NUMBER:
            return self._vector_of(column, column.name)
        return self._lookup(column) if kind == BOOLEAN else self._frame.factor(column.name)

    def _by_level(self, factor: Factor, numbers: Sequence[float], if_missing: float) -> Numeric:
        self._met_labels = True
        return super()._by_level(factor, numbers, if_missing)

    def _call(self, call: Call) -> Value:
        outer, self._met_labels = self._met_labels, False
        value = super()._call(call)
        met_labels, self._met_labels = self._met_labels, outer
        return self._lookup(call) if met_labels else value

    def place_of(self, variable: Variable) -> int:
        """Return the place of a variable's first vector."""
        value = self.evaluate(variable)
        if variable.node in self._places:
            return self._places[variable.node]
        if isinstance(value, Numeric):
            return self.store(value)
        self._lookup(variable.node)
        return len(self.sources) - 1

    def store(self, value: Numeric) -> int:
        first, read = len(self.sources), value.read
        self.sources += [None] * (value.width or 1)
        if value.width is None:
            self.steps.append((first, read))
        else:
            self.steps.append((slice(first, len(self.sources)), lambda *rows: read(*rows).T))
        return first


def _products(axes: Axes, first: int, places: Mapping[Variable, int]) -> Iterator[list[int]]:
    """Yield the operands of each product of a term's numbers, in the order of its columns."""
    strides = [term_width(axes[:count]) for count in range(len(axes))]
    choices = [range(axis.width if axis.levels is None else 1) for axis in reversed(axes)]
    for choice in product(*choices):
        picks = choice[::-1]
        operands = [
            [places[axis.variable] + pick, axis.contrasts, len(axis.levels or ()), stride, 0]
            for axis, pick, stride in zip(axes, picks, strides, strict=True)
        ]
        operands[-1][-1] = first + int(np.dot(picks, strides))
        yield from operands


def compile_plan(design: FormulaDesign) -> TablePlan | None:
    """Return None if the formula calls the user's functions, or counts a date's days."""
    kinds, variables = design.learnt.kinds, (*design.formula.variables, *design.formula.offsets)
    calls = [call for own in variables for call in walk(own.node) if isinstance(call, Call)]
    numbers = (name for call in calls if call.function == "as.numeric" for name in columns_in(call))
    if design.learnt.row_wise or any(kinds[name] == DATE for name in numbers):
        return None
    compiler, formula = _Compiler(design), design.formula
    places = {variable: compiler.place_of(variable) for variable in formula.variables}
    offset = None
    if addends := [compiler.evaluate(variable) for variable in formula.offsets]:
        offset = compiler.store(combine(lambda *terms: sum(terms), *addends))  # type: ignore[arg-type]
    dense: list[list[int]] = []
    coded: list[list[int]] = []
    first = 1
    for axes in design.axes:
        has_factor = any(axis.levels is not None for axis in axes)
        (coded if has_factor else dense).extend(_products(axes, first, places))
        first += term_width(axes)
    operands = np.array(dense + coded, np.int64).reshape(-1, 5)
    labels = {name for name, kind in design.learnt.kinds.items() if kind in (TEXT, CATEGORY)}
    compared = {
        side.name
        for call in calls
        if call.function in COMPARISONS
        for side in call.arguments
        if isinstance(side, Name) and design.learnt.kinds[side.name] == NUMBER
    }
    return TablePlan(
        compiler.sources, compiler.steps, compiler.current, operands, offset, labels, compared
    )
