"""A formula with its data, and the design that it learns from them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np

from fastreg.annotations import Functions, Unseen
from fastreg.arguments import check_missing
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Columns, Design, Source
from fastreg.data.factors import Factor, occurring
from fastreg.data.frames import Frame, as_table, is_frame
from fastreg.data.levels import Level, LevelFinder, places_among
from fastreg.data.parts import Mask, Values
from fastreg.data.storage import CATEGORY, TEXT
from fastreg.data.streams import refuse_streams
from fastreg.data.text import has_plain_numbers
from fastreg.formula import layout
from fastreg.formula.evaluator import Evaluator, Learnt
from fastreg.formula.expressions import Call, Name, Node
from fastreg.formula.parser import bound_columns, parse, parse_change
from fastreg.formula.terms import Formula, Variable
from fastreg.formula.variables import Variables, missing_rows
from fastreg.lazy import lazy

Levels = Mapping[Variable, tuple[Level, ...]]


@dataclass(frozen=True, eq=False)
class FormulaDesign:
    """A formula with the levels and bases that it has learnt. It holds no rows."""

    formula: Formula
    learnt: Learnt
    levels: Levels
    dropped_levels: Levels  # these occurred only in rows that were left out
    axes: tuple[layout.Axes, ...]  # by term
    functions: Functions  # only those that the formula calls
    missing: str
    array_design: ArrayDesign | None  # of the (X, y) that the formula was applied to, if it was
    ordered: tuple[Variable, ...] = ()  # the factors whose levels have an order of size

    @property
    def intercept(self) -> bool:
        return self.formula.intercept

    @property
    def names(self) -> tuple[str, ...]:
        return self._names_and_terms[0]

    @property
    def terms(self) -> tuple[str, ...]:
        return self._names_and_terms[1]

    @lazy
    def term_widths(self) -> tuple[int, ...]:
        return tuple(map(layout.term_width, self.axes))

    @property
    def response(self) -> str:
        return self.formula.response.label

    @lazy
    def _names_and_terms(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return layout.name_columns(self.axes, intercept=self.intercept)

    @lazy
    def labels(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names and terms as a report shows them."""
        return layout.name_columns(layout.shortened(self.axes), intercept=self.intercept)

    @lazy
    def finders(self) -> dict[Variable, LevelFinder]:
        """For each factor, what gives a label's place among its levels."""
        return {variable: LevelFinder(levels) for variable, levels in self.levels.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "finders"}

    def __str__(self) -> str:
        return str(self.formula)

    def for_response(self, index: int) -> FormulaDesign:
        """Return the design for one column of a response that is written as cbind(...)."""
        return replace(self, formula=replace(self.formula, response=self._bound[index], text=""))

    @lazy
    def _bound(self) -> list[Variable]:
        return [variable for _, variable in bound_columns(self.formula.response)]

    def read(self, data: Any, y: Any = None, *, training: bool = False) -> FormulaSource:
        data = as_table(data)
        if self.array_design is not None and (y is not None or not is_frame(data)):
            refuse_streams("A formula that was applied to (X, y)", data)
            data = self.array_design.read(data, y, training=training).as_table()
        elif y is not None:
            raise TypeError(f"This fit reads {self.response} from the data; pass only the data.")
        for name, row_wise in self.learnt.row_wise.items():
            if not (row_wise or training):
                raise ValueError(
                    f"Cannot predict: {name}() gives a row a value that depends on the other rows, "
                    "so new data would be transformed differently. Compute it as a column of the "
                    "data, or use scale(), poly(), mean() or sd(), which remember the fit's rows."
                )
        return FormulaSource(
            self.formula,
            data,
            functions=self.functions,
            missing=self.missing if training else "drop",
            design=self,
            training=training,
        )


def report_labels(design: Design) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return design.labels if isinstance(design, FormulaDesign) else (design.names, design.terms)


class Reformulable:
    """A formula and a table, from which other formulas on that table can be made."""

    def __init__(
        self,
        formula: str | Formula,
        frame: Frame,
        functions: Functions | None,
        missing: str,
        exclude: Iterable[str] = (),
        takes_parts: bool = False,
    ) -> None:
        check_missing(missing)
        if isinstance(formula, str):
            formula = parse(formula, frame.names, tuple(exclude), takes_parts)
        self.formula, self.frame = formula, frame
        self._functions, self._missing = checked_functions(functions), missing

    def update(self, change: str, functions: Functions | None = None) -> Self:
        """Return the source for a changed formula, in which a dot stands for what is there now."""
        if not isinstance(change, str):
            raise TypeError(f"The change must be text such as '. ~ . + x', not {change!r}.")
        frame = self.frame
        formula = parse_change(change, self.formula, frame.names)
        known = {*self.formula.variables, *self.formula.offsets, *self.formula.id_variables}
        for variable in set(formula.subtracted) - known:
            for name in variable.columns:
                frame.column(name)  # a misspelt name must not pass for a removal
        return self.with_formula(replace(formula, subtracted=()), functions)

    def with_formula(self, formula: Formula, functions: Functions | None = None) -> Self:
        """Return the source for another formula on the same table, with any more functions."""
        functions = {**self._functions, **checked_functions(functions)}
        return type(self)(formula, self.frame, functions=functions, missing=self._missing)


class FormulaSource(Reformulable):
    """A formula and a frame. It learns a design, unless `FormulaDesign.read` gives it one."""

    unseen: Unseen = "raise"  # what becomes of a new row with a level that the design lacks

    def __init__(
        self,
        formula: str | Formula,
        data: Any,
        *,
        functions: Functions | None = None,
        missing: str = "drop",
        exclude: Iterable[str] = (),
        design: FormulaDesign | None = None,
        training: bool = True,
        takes_parts: bool = False,
    ) -> None:
        frame = data if isinstance(data, Frame) else Frame(data)
        super().__init__(formula, frame, functions, missing, exclude, takes_parts)
        self.n_rows, formula = frame.n_rows, self.formula
        self._design, self._training = design, training
        self.learnt = design.learnt if design else Learnt()
        learning = design is None
        if learning and not frame.n_rows:
            raise ValueError("data has no rows, so there is nothing to fit.")

        evaluator = Evaluator(frame, self._functions, self.learnt, learning=learning)
        self._variables = variables = Variables(frame, evaluator, checking=learning)
        self._response: Values | None = None
        self.response_width = 1
        if training:
            self._response, width = variables.read_numbers(formula.response)
            self.response_width = width or 1
        for variable in formula.variables:
            variables.add_predictor(variable)
        self._offset = variables.read_offset(formula.offsets)
        self.id_values: dict[Variable, str | Factor] = {}  # a column's name, or else its labels
        for variable in formula.id_variables:
            name = _column_labelled(variable.node)
            self.id_values[variable] = evaluator.labels(variable) if name is None else name
        for name, kind in self.learnt.kinds.items() if learning else ():
            if kind == TEXT and has_plain_numbers(frame.factor(name).levels):
                self.learnt.kinds[name] = CATEGORY
        if design and design.functions:
            _check_same_shape(design, variables)

    @property
    def numbers(self) -> Mapping[str, Values]:
        return self._variables.labelled_numbers

    def bind(self, keep: Mask | None) -> tuple[FormulaDesign, Columns]:
        variables = self._variables
        if self._complete is not None:
            keep = self._complete if keep is None else keep & self._complete
        design = self._design or self._learn_design(keep)
        recoded = {}
        for variable, factor in variables.factors.items():
            if design.levels[variable] is factor.levels:
                places = np.arange(len(factor.levels))
            else:
                places = np.array(design.finders[variable].places(factor.levels) or [-1], np.int64)
            is_midway = self.unseen == "zero" and self.formula.all_levels
            recoded[variable] = layout.Recoded(factor.codes, places, is_midway)
            if self._design and places.min() < 0 and self.unseen != "zero":
                keep = self._without_unseen(variable, recoded[variable], design, keep)
        if self._design is None and self._missing == "drop":
            variables.warn_of_undefined()
        parts = layout.make_parts(
            design.axes,
            design.term_widths,
            variables.numbers,
            recoded,
        )
        return design, Columns(self.n_rows, parts, self._response, self._offset, keep)

    def split_response(self) -> list[tuple[str, Values]]:
        """Read a response that is written as cbind(...) a column at a time, with their names."""
        response, variables = self.formula.response, self._variables
        if not isinstance(response.node, Call) or response.node.function != "cbind":
            raise ValueError(
                f"{response.label} has several columns. Write each response apart, as in "
                "cbind(log(y), log(z)) ~ x."
            )
        del variables.labelled_numbers[response.label]
        return [(name, variables.read_numbers(each)[0]) for name, each in bound_columns(response)]

    @property
    def undefined(self) -> Mapping[str, int]:
        """The first row in which each transform has so far made a NaN of a number."""
        return self._variables.undefined

    def levels_in(self, keep: Mask | None) -> dict[Variable, tuple[Level, ...]]:
        """Return the levels that each factor has in these rows."""
        variables, found = self._variables, {}
        for variable, factor in variables.factors.items():
            found[variable] = factor.levels
            if variable in variables.booleans:  # as in R, it is aliased if only one level occurs
                found[variable] = False, True
            elif keep is not None:
                seen = occurring(factor.codes, len(factor.levels), keep)
                found[variable] = tuple(compress(factor.levels, seen))
        return found

    @lazy
    def _complete(self) -> Mask | None:
        """The rows with no gap of a kind that the pass would not meet, or None for all rows."""
        gaps = [
            (variable.label, factor.codes < 0)
            for variable, factor in self._variables.factors.items()
            if factor.codes.min(initial=0) < 0
        ]
        for variable in self.formula.subtracted if self._training else ():
            for name in variable.columns:
                missing = self.frame.column(name).missing()
                if self._missing == "drop" and missing.any():
                    gaps.append((name, missing))
        if gaps and self._missing == "raise":
            label, missing = gaps[0]
            raise ValueError(
                f"{label!r} is missing in row {missing.argmax()}. "
                "Fill it in, or pass missing='drop' to leave out incomplete rows."
            )
        return ~np.logical_or.reduce([missing for _, missing in gaps]) if gaps else None

    def _learn_design(self, keep: Mask | None) -> FormulaDesign:
        variables = self._variables
        if keep is not None and not keep.any():
            raise self._no_complete_rows()
        levels = self.levels_in(keep)
        for variable, found in levels.items():
            check_two_levels(variable, found)
        axes = layout.lay_out(self.formula, levels, variables.widths)
        used = {name: self._functions[name] for name in self.learnt.row_wise}
        dropped = {
            variable: ()
            if levels[variable] is factor.levels
            else tuple(sorted(set(factor.levels).difference(levels[variable])))
            for variable, factor in variables.factors.items()
        }
        return FormulaDesign(
            self.formula,
            self.learnt,
            levels,
            dropped,
            axes,
            used,
            self._missing,
            self.frame.array_design,
            tuple(variable for variable, factor in variables.factors.items() if factor.ordered),
        )

    def _no_complete_rows(self) -> ValueError:
        names = [*self.learnt.kinds]
        names += (name for other in self.formula.subtracted for name in other.columns)
        counts = {name: int(self.frame.column(name).missing().sum()) for name in names}
        for variable, factor in self._variables.factors.items():
            counts[variable.label] = int((factor.codes < 0).sum())  # blanks count here
        worst = max(counts, key=counts.__getitem__)
        cause = f": {worst!r} is missing in {counts[worst]:,} of {self.n_rows:,} rows"
        return ValueError(
            f"No row is complete{cause if counts[worst] else ''}. "
            "Drop the columns that have too many gaps, or fill them in."
        )

    def _without_unseen(
        self, variable: Variable, factor: layout.Recoded, design: FormulaDesign, keep: Mask | None
    ) -> Mask | None:
        """Leave out the incomplete rows that have an unseen level, and refuse any complete one."""
        unseen = np.append(factor.places < 0, False)[factor.codes]
        offending = unseen if keep is None else unseen & keep
        levels = self._variables.factors[variable].levels
        if self._training:  # the gap that dropped these rows may be in the weights
            is_new = np.array([*places_among(design.dropped_levels[variable], levels), 0]) < 0
            offending = offending & is_new[factor.codes]
        if self.unseen == "raise":
            known = design.levels[variable]
            listed = ", ".join(map(repr, known[:10])) + (", ..." if len(known) > 10 else "")
            refuse_unseen(
                self,
                offending,
                variable.label,
                lambda row: levels[factor.codes[row]],
                f"it knows {listed}",
            )
        return ~unseen if keep is None else keep & ~unseen


def _column_labelled(node: Node) -> str | None:
    """Return the column whose values are an expression's labels, if there is one."""
    if isinstance(node, Call) and node.function in ("factor", "as.factor", "C"):
        node = node.arguments[0] if len(node.children) == len(node.arguments) == 1 else node
    return node.name if isinstance(node, Name) else None


def refuse_unseen(
    source: Source, offending: Mask, label: str, level_in: Callable[[int], object], known: str
) -> None:
    """Raise if a row that has an unseen level is otherwise complete."""
    for values in source.numbers.values() if offending.any() else ():
        offending = offending & ~missing_rows(values, source.n_rows)
    if offending.any():
        row = int(offending.argmax())
        raise ValueError(
            f"{label!r} has the level {level_in(row)!r} in row {row}, which the fit has not seen; "
            f'{known}. Recode or drop such rows, fit again with them, or predict with unseen="nan".'
        )


def checked_functions(functions: Functions | None) -> Functions:
    if functions is None:
        return {}
    if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
        raise TypeError("functions must map names to functions, as in {'half': lambda x: x / 2}.")
    return dict(functions)


def check_two_levels(variable: Variable, levels: tuple[Level, ...]) -> None:
    if not levels:
        raise ValueError(f"No row is complete: {variable.label!r} is missing in all of them.")
    if len(levels) < 2:
        raise ValueError(
            f"{variable.label!r} has only the level {levels[0]!r} in the complete rows, and a "
            "factor needs two. Remove it from the formula."
        )


def _check_same_shape(design: FormulaDesign, variables: Variables) -> None:
    """Refuse a supplied function that returns another kind of thing than it did in training."""
    for axis in (axis for axes in design.axes for axis in axes):
        was = axis.levels is not None, axis.matrix_width
        if was != (axis.variable in variables.factors, variables.widths.get(axis.variable)):
            raise TypeError(
                f"{axis.variable.label} has another type or width than when the model was fitted. "
                "Make the function return the same columns for any data."
            )
