"""The columns of each term: which factors get contrasts, the columns' names, and their parts."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from fastreg.data.levels import Level
from fastreg.data.limits import check_width
from fastreg.data.parts import Array, Coded, Computed, Dense, Floats, Integers, Part, Values, take
from fastreg.formula.expressions import Call, Name, backticked
from fastreg.formula.terms import Formula, Term, Variable

_INTERCEPT = "Intercept"


class Axis(NamedTuple):
    """One variable's share of a term, whose columns are all the products of its axes' columns."""

    variable: Variable
    levels: tuple[Level, ...] | None  # of a factor
    matrix_width: int | None  # of a matrix, such as a polynomial
    contrasts: bool  # the first level has no column

    @property
    def width(self) -> int:
        return (
            (self.matrix_width or 1) if self.levels is None else len(self.levels) - self.contrasts
        )

    @property
    def suffixes(self) -> list[str]:
        if self.levels is not None:
            mark = "T." * self.contrasts
            return [f"[{mark}{level}]" for level in self.levels[self.contrasts :]]
        return [f"[{k + 1}]" for k in range(self.width)] if self.matrix_width else [""]


Axes = tuple[Axis, ...]


class Recoded(NamedTuple):
    """A factor's codes, and the place of each among the model's levels (-1 if it has none)."""

    codes: Array
    places: Integers
    is_midway: bool = False  # a level that has no place lies between the two of a contrast


def lay_out(
    formula: Formula, levels: Mapping[Variable, tuple[Level, ...]], widths: Mapping[Variable, int]
) -> tuple[Axes, ...]:
    """Return each term's axes, by R's rule for contrasts.

    A factor gets contrasts if an earlier term contains the rest of its term. Without an
    intercept, the first factor keeps all its levels. With `all_levels`, only a main effect of two
    levels gets contrasts, since its one column is the same whichever level comes first.
    """
    if formula.n_instrumented:  # each stage is coded as the model that it is
        exogenous, instruments, instrumented = formula.parts
        first, second = (
            lay_out(formula.stage((*exogenous, *own)), levels, widths)
            for own in (instruments, instrumented)
        )
        return first + second[len(exogenous) :]
    terms_with: defaultdict[Variable, list[Term]] = defaultdict(list)
    needs_constant = not (formula.intercept or formula.absorbed)
    layout = []
    for term in formula.terms:
        axes = []
        for variable in term.variables:
            own = levels.get(variable)
            contrasts = own is not None and _is_covered(term.members - {variable}, terms_with)
            if needs_constant and own is not None:
                contrasts = needs_constant = False
            if formula.all_levels and own is not None:
                contrasts = formula.intercept and len(own) == 2 and len(term.variables) == 1
            axes.append(Axis(variable, own, widths.get(variable), contrasts))
        for variable in term.variables if levels else ():
            terms_with[variable].append(term)
        layout.append(tuple(axes))
    if layout:
        sizes = list(map(term_width, layout))
        widest = max(sizes)
        detail = f"{formula.terms[sizes.index(widest)].label} has {widest:,}"
        check_width(sum(sizes) + formula.intercept, detail if widest > 1 else "one for each term")
    return tuple(layout)


def _is_covered(rest: frozenset[Variable], terms_with: Mapping[Variable, list[Term]]) -> bool:
    if not rest:
        return True
    candidates = min((terms_with[variable] for variable in rest), key=len)
    return any(rest <= term.members for term in candidates)


def term_width(axes: Axes) -> int:
    return axes[0].width if len(axes) == 1 else math.prod(axis.width for axis in axes)


def name_columns(
    layout: Sequence[Axes], *, intercept: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the columns' names and the terms' labels. A name that would clash gets backticks."""
    names = [_names(axes, quote=False) for axes in layout]
    labels = [_label(axes, quote=False) for axes in layout]
    name_clashes = _repeated([_INTERCEPT, *chain.from_iterable(names)])
    label_clashes = _repeated([_INTERCEPT, "Residuals", *labels])  # the last row of an ANOVA table
    for place, axes in enumerate(layout if name_clashes or label_clashes else ()):
        if labels[place] in label_clashes or not name_clashes.isdisjoint(names[place]):
            names[place], labels[place] = _names(axes, quote=True), _label(axes, quote=True)
    return (*[_INTERCEPT] * intercept, *chain.from_iterable(names)), tuple(labels)


def shortened(layout: Sequence[Axes]) -> list[Axes]:
    """Label each variable as a report would, without what only codes it, unless two would clash."""
    labels = {axis.variable: _short_label(axis.variable) for axes in layout for axis in axes}
    clashes = _repeated([*labels.values(), _INTERCEPT])
    short = {
        own: replace(own, label=label) for own, label in labels.items() if label not in clashes
    }
    return [
        tuple(axis._replace(variable=short.get(axis.variable, axis.variable)) for axis in axes)
        for axes in layout
    ]


def _short_label(variable: Variable) -> str:
    node = variable.node
    if isinstance(node, Call) and node.arguments and isinstance(first := node.arguments[0], Name):
        if node.function == "cut":
            return first.name
        if node.function in ("ns", "bs") and any(isinstance(own, Call) for own in node.children):
            return f"{node.function}({first.name})"
    return variable.labelled_column or variable.label


def _repeated(names: Sequence[str]) -> set[str]:
    if len(set(names)) == len(names):
        return set()
    return {name for name, count in Counter(names).items() if count > 1}


def _stem(variable: Variable, quote: bool) -> str:
    if not (quote and isinstance(variable.node, Name)):
        return variable.label
    return (
        backticked(variable.label) if variable.label in (_INTERCEPT, "Residuals") else str(variable)
    )


def _label(axes: Axes, *, quote: bool) -> str:
    if len(axes) == 1:
        return _stem(axes[0].variable, quote)
    return ":".join(_stem(axis.variable, quote) for axis in axes)


def _names(axes: Axes, *, quote: bool) -> list[str]:
    if len(axes) == 1:
        stem = _stem(axes[0].variable, quote)
        return [stem + end for end in axes[0].suffixes]
    pieces = [[_stem(axis.variable, quote) + end for end in axis.suffixes] for axis in axes]
    # The first variable varies fastest.
    return [":".join(reversed(choice)) for choice in product(*reversed(pieces))]


def make_parts(
    layout: Sequence[Axes],
    widths: Sequence[int],
    numbers: Mapping[Variable, Values],
    factors: Mapping[Variable, Recoded],
    first: int = 1,
) -> list[Part]:
    """Return the parts of consecutive terms, whose columns start at the position `first`."""
    parts: list[Part] = []
    positions = np.arange(sum(widths) + first)
    for axes, width in zip(layout, widths, strict=True):
        if len(axes) == 1 and axes[0].levels is None:
            values = numbers[axes[0].variable]
        elif any(axis.levels is not None for axis in axes):
            values = None
            parts += _coded_parts(axes, first, numbers, factors)
        else:
            values = _product([numbers[axis.variable] for axis in axes])
        if values is not None:
            parts.append(Dense(values, positions[first : first + width]))
        first += width
    return parts


def _coded_parts(
    axes: Axes, first: int, numbers: Mapping[Variable, Values], factors: Mapping[Variable, Recoded]
) -> Iterator[Part]:
    # A column's position is the sum of one offset for its numbers and one for its levels.
    number_offsets, strides = [first], []
    operands, coded, stride = [], [], 1
    for axis in axes:
        if axis.levels is None:
            operands.append(numbers[axis.variable])
            steps = range(0, stride * axis.width, stride)
            number_offsets = [offset + step for step in steps for offset in number_offsets]
        else:
            coded.append((axis, factors[axis.variable]))
            strides.append(stride)
        stride *= axis.width
    values = _product(operands) if operands else None
    codes, cells = _cells(coded)
    if (only := coded[0][1]).is_midway and coded[0][0].contrasts:
        cells, shares = np.where(only.places < 0, 0, cells), np.where(only.places < 0, 0.5, 1.0)
        values = Computed(lambda start, stop: shares[only.codes[start:stop]])
    offsets, rest = np.zeros_like(cells), cells
    for (axis, _), stride in zip(coded, strides, strict=True):
        rest, level = np.divmod(rest, max(axis.width, 1))
        offsets += level * stride
    is_matrix = any(axis.matrix_width for axis in axes)
    for k, offset in enumerate(number_offsets):
        column = _column_of(values, k) if values is not None and is_matrix else values
        yield Coded(codes, np.where(cells < 0, -1, offset + offsets), column)


def _cells(coded: Sequence[tuple[Axis, Recoded]]) -> tuple[Values, Integers]:
    """Return a code for each row, and each code's place among the term's dummies, or -1."""
    tables = [np.maximum(factor.places - axis.contrasts, -1) for axis, factor in coded]
    if len(coded) == 1:
        return coded[0][1].codes, tables[0]
    # Any baseline sends a row to one spare code, so there are no more codes than columns.
    spare, stride = math.prod(axis.width for axis, _ in coded), 1
    lookups = []
    for (axis, factor), table in zip(coded, tables, strict=True):
        steps = np.append(np.where(table < 0, spare, table * stride), spare).astype(np.int32)
        lookups.append((steps, factor.codes))
        stride *= axis.width

    def compute(start: int, stop: int) -> Array:
        total = sum(steps.take(codes[start:stop]) for steps, codes in lookups)
        return np.asarray(np.minimum(total, spare))

    return Computed(compute), np.append(np.arange(spare), -1)


def _product(operands: Sequence[Values]) -> Values:
    if len(operands) == 1:
        return operands[0]
    return Computed(partial(_multiply, operands))


def _multiply(operands: Sequence[Values], start: int, stop: int) -> Floats:
    total, *others = (np.asarray(take(operand, start, stop), np.float64).T for operand in operands)
    with np.errstate(all="ignore"):
        for block in others:
            if block.ndim == total.ndim == 2:
                total = (block[:, None] * total).reshape(len(block) * len(total), -1)
            else:
                total = block * total
    return total.T


def _column_of(matrix: Values, k: int) -> Computed:
    return Computed(lambda start, stop: take(matrix, start, stop)[:, k])
