"""How a design's columns change when one variable is set to a value, or moves a little."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastreg.data.design import Design, Source
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame
from fastreg.data.levels import Level
from fastreg.data.parts import (
    Coded,
    Computed,
    Floats,
    Part,
    Sparse,
    Values,
    as_matrix,
    densified,
    take,
)
from fastreg.data.storage import BOOLEAN, NUMBER
from fastreg.formula.arithmetic import level_constant
from fastreg.formula.expressions import Name, Node, walk
from fastreg.formula.layout import Axes, Axis, Recoded, make_parts, shortened, term_width
from fastreg.formula.slopes import Differentiator, only_steps
from fastreg.formula.source import FormulaDesign
from fastreg.formula.subset import base_design, moved_parts
from fastreg.formula.terms import Variable
from fastreg.formula.variables import Variables
from fastreg.lazy import lazy


class Focus(NamedTuple):
    """What can be varied: a column of the data, or a factor that is made from some."""

    node: Node
    label: str
    levels: tuple[Level, ...] | None = None  # of a factor, the baseline first
    other_names: tuple[str, ...] = ()
    jumps: tuple[str, ...] = ()  # the variables that a slope in this column would pass over
    has_slope: bool = True


class Change(NamedTuple):
    """A change in each row of [1, predictors, offset]."""

    constant: Floats
    added: Sequence[Part] = ()
    removed: Sequence[Part] = ()


def foci_of(design: Design) -> list[Focus]:
    """List the variables. A column that only makes one factor, as in cut(age), is that factor."""
    base = base_design(design)
    if not isinstance(base, FormulaDesign):
        return [Focus(Name(term), term) for term in design.terms]
    labels = {axis.variable: axis.variable.label for own in shortened(base.axes) for axis in own}
    variables, found = base.formula.variables, dict[Node, Focus]()
    for name in dict.fromkeys(name for variable in variables for name in variable.columns):
        node, kind = Name(name), base.learnt.kinds[name]
        readers = [variable for variable in variables if name in variable.columns]
        factors = [variable for variable in readers if variable in base.levels]
        if own := [variable for variable in factors if variable.labelled_column == name]:
            found[node] = Focus(node, name, base.levels[own[0]], (own[0].label,))
        elif kind == BOOLEAN:
            found[node] = Focus(node, name, (False, True))
        elif readers == factors and all(
            variable == readers[0] or {*variable.columns}.isdisjoint(readers[0].columns)
            for variable in variables
        ):
            (each,) = factors
            names = each.label, *each.columns
            found[each.node] = Focus(each.node, labels[each], base.levels[each], names)
        else:
            steps = [
                own
                for own in readers
                if own in factors or kind != NUMBER or only_steps(own.node, node)
            ]
            jumps = tuple(own.label for own in steps)
            found[node] = Focus(node, name, None, (), jumps, len(steps) < len(readers))
    return list(found.values())


class _Term(NamedTuple):
    axes: Axes
    first: int

    def reads(self, focus: Focus) -> bool:
        return any(focus.node in walk(axis.variable.node) for axis in self.axes)

    def reads_only(self, focus: Focus) -> bool:
        own = (getattr(focus.node, "name", None),)
        return all(
            axis.variable.node == focus.node or axis.variable.columns == own for axis in self.axes
        )


class _Table:
    """A formula's terms on a frame, in which some columns or factors have been replaced."""

    def __init__(self, design: FormulaDesign, frame: Frame, given: Mapping[Node, Factor]) -> None:
        for node, factor in given.items():
            frame = frame.with_column(node.name, factor) if isinstance(node, Name) else frame
        self._design, self.n_rows = design, frame.n_rows
        self._evaluator = Differentiator(frame, design.functions, design.learnt, learning=False)
        self._evaluator.assume({k: own for k, own in given.items() if not isinstance(k, Name)})
        self._variables = Variables(frame, self._evaluator, checking=False)

    def parts(self, term: _Term, replaced: Mapping[Any, Values] | None = None) -> list[Part]:
        variables, factors = self._variables, {}
        for variable, levels, *_ in term.axes:
            if variable not in variables.numbers and variable not in variables.factors:
                variables.add_predictor(variable)
            if levels is not None:
                factor = variables.factors[variable]
                places = self._design.finders[variable].places(factor.levels) or [-1]
                factors[variable] = Recoded(factor.codes, np.array(places))
        numbers = {**variables.numbers, **(replaced or {})}
        return make_parts([term.axes], [term_width(term.axes)], numbers, factors, term.first)

    def slopes(self, term: _Term, column: str) -> Iterable[Part]:
        """By the product rule, each of the term's variables adds its own parts."""
        for axis in term.axes:
            if (slope := self._evaluator.slope(axis.variable.node, column)) is not None:
                yield from self.parts(term, {axis.variable: Computed(slope.rows)})

    def means(self, term: _Term, size: int) -> Floats:
        sums = np.zeros(size + 1)  # the last takes the baselines
        for part in self.parts(term):
            assert not isinstance(part, Sparse)
            values = 1.0 if part.values is None else take(part.values, 0, self.n_rows)
            if isinstance(part, Coded):
                np.add.at(sums, part.positions[take(part.codes, 0, self.n_rows)], values)
            else:
                sums[part.positions] = np.sum(values, axis=0)
        return sums[:-1] / self.n_rows


class FormulaChanges:
    """The changes in one table's rows. A design's offsets count as terms at one last position."""

    def __init__(self, design: Design, source: Source, offset: str | None) -> None:
        base: FormulaDesign = base_design(design)
        named = [Variable(Name(offset), offset)] if offset and offset in base.learnt.kinds else []
        *firsts, size = np.cumsum([1, *base.term_widths]).tolist()
        self._design, self._frame, self._size = base, source.frame, size + 1
        self._terms = [*map(_Term, base.axes, firsts)]
        self._terms += [
            _Term((Axis(own, None, None, False),), size) for own in (*base.formula.offsets, *named)
        ]
        self._own = [0, *getattr(design, "positions", range(1, size)), size]
        self._as_it_is, self._removed = _Table(base, self._frame, {}), dict[Any, list[Part]]()
        self._means: dict[Any, Floats] = {}

    @lazy
    def _moved(self) -> Any:
        moved = np.full(self._size + 1, -1)
        moved[self._own] = np.arange(len(self._own))
        return moved

    def _chosen(self, parts: Iterable[Part]) -> list[Part]:
        return moved_parts([*parts], self._moved)

    def _present(self, terms: Sequence[_Term]) -> list[Part]:
        """The same parts each time, so that several changes can share them."""
        if (key := tuple(map(id, terms))) not in self._removed:
            self._removed[key] = self._chosen(p for own in terms for p in self._as_it_is.parts(own))
        return self._removed[key]

    def _on_grid(self, term: _Term, grid: Mapping[Focus, Sequence[Level]]) -> Floats:
        """Average a term over every combination of these values."""
        grid = {focus: values for focus, values in grid.items() if term.reads(focus)}
        if (
            key := (
                term.first,
                term.axes[0].variable,
                *((own.node, *values) for own, values in grid.items()),
            )
        ) not in self._means:
            shape = [*map(len, grid.values())]
            codes = np.indices(shape).reshape(len(shape), count := math.prod(shape))
            given = {
                focus.node: Factor(own, tuple(values))
                for (focus, values), own in zip(grid.items(), codes, strict=True)
            }
            table = _Table(self._design, Frame({"": np.zeros(count)}), given)
            self._means[key] = table.means(term, self._size)[self._own]
        return self._means[key]

    def values(self, focus: Focus) -> Floats:
        return np.asarray(take(self._frame.numbers(focus.label), 0, self._frame.n_rows), float)

    def slope(self, focus: Focus) -> Change:
        assert isinstance(focus.node, Name)
        constant, parts = np.zeros(self._size), list[Part]()
        for term in self._terms:
            if len(term.axes) == 1 and term.axes[0].variable.node == focus.node:
                constant[term.first] += 1.0
            elif term.reads(focus):
                parts += self._as_it_is.slopes(term, focus.node.name)
        return Change(constant[self._own], self._chosen(parts))

    def setting(self, focus: Focus, value: Level) -> Change:
        terms = [term for term in self._terms if term.reads(focus)]
        constant, parts = np.zeros(len(self._own)), list[Part]()
        table = _Table(
            self._design, self._frame, {focus.node: level_constant(value, self._frame.n_rows)}
        )
        for term in terms:
            if term.reads_only(focus):
                constant += self._on_grid(term, {focus: [value]})
            else:
                parts += table.parts(term)
        return Change(constant, self._chosen(parts), self._present(terms))

    def on_grid(self, grid: Mapping[Focus, Sequence[Level]], focus: Focus) -> Change:
        """Replace every row by the average of a grid, on which `focus` has one value.

        An offset that does not read `focus` stays, and so is averaged over the rows.
        """
        terms = [own for own in self._terms if own.first < self._size - 1 or own.reads(focus)]
        averages = (self._on_grid(term, grid) for term in terms)
        return Change(sum(averages, np.zeros(len(self._own))), (), self._present(terms))


class ArrayChanges:
    """The same for the columns of an X."""

    def __init__(self, design: Design, source: Source, offset: str | None) -> None:
        self._source, self._size, self._offset = source, len(design.terms) + 2, offset
        self._positions = {term: j for j, term in enumerate(design.terms, 1)}
        self._removed: dict[Focus, list[Part]] = {}

    def values(self, focus: Focus) -> Floats:
        return as_matrix(self._column(focus, 0), self._source.n_rows, 1)[:, 0]

    def _column(self, focus: Focus, position: int) -> list[Part]:
        moved = np.where(np.arange(self._size) == self._positions[focus.label], position, -1)
        parts = moved_parts(self._source.bind(None)[1].parts, moved)
        return [densified(own) if type(own) is Sparse else own for own in parts]

    def slope(self, focus: Focus) -> Change:
        unit = np.eye(1, self._size, self._positions[focus.label])[0]
        unit[-1] = focus.label == self._offset
        return Change(unit)

    def setting(self, focus: Focus, value: Any) -> Change:
        unit = self.slope(focus).constant
        if focus not in self._removed:
            self._removed[focus] = [
                part for j in np.flatnonzero(unit).tolist() for part in self._column(focus, j)
            ]
        return Change(value * unit, (), self._removed[focus])

    def on_grid(self, grid: Mapping[Focus, Sequence[Level]], focus: Focus) -> Change:
        """The rows' average leaves the other columns at their means."""
        return self.setting(focus, grid[focus][0])


def changes_in(
    design: Design, source: Source, offset: str | None = None
) -> FormulaChanges | ArrayChanges:
    """`offset` is the column that the argument of that name reads."""
    is_formula = isinstance(base_design(design), FormulaDesign)
    return (FormulaChanges if is_formula else ArrayChanges)(design, source, offset)
