"""From a tree's arguments to its rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from fastreg.annotations import Functions, Missing
from fastreg.arguments import check_choice
from fastreg.core.inputs import (
    Capabilities,
    Inputs,
    open_numbered,
    open_source,
    require_one_response,
    response_column,
    response_factor,
)
from fastreg.core.training import Data, Training
from fastreg.data.arrays import ArrayDesign
from fastreg.data.design import Design, Source
from fastreg.data.events import event_numbers
from fastreg.data.factors import Factor
from fastreg.data.frames import Frame
from fastreg.data.levels import Level
from fastreg.data.parts import Floats, Mask
from fastreg.data.rows import Rows
from fastreg.data.storage import BOOLEAN, CATEGORY, TEXT, Column
from fastreg.data.text import check_column_text, examples
from fastreg.formula.expressions import Call, Name
from fastreg.formula.parser import parse
from fastreg.formula.source import FormulaDesign, FormulaSource
from fastreg.formula.terms import Formula, Term, Variable
from fastreg.passes.screen import complete_rows

Classes = tuple[Level, ...]  # empty for a response of numbers
MOST_CLASSES = 200
TREES = Capabilities("A tree", streams=False, devices=False)


def is_labels(column: Column, classify: bool | None, name: str) -> bool:
    """`classify` is True to insist on classes, None to allow them, and False for numbers."""
    if classify is None and column.kind == TEXT:
        check_column_text(column.factor(), name, name)
    if classify is False and column.kind in (TEXT, CATEGORY):
        raise TypeError(
            f"{name!r} holds {column.kind}, such as {examples(column.factor().levels)}, but "
            "tree() needs a response of numbers. Convert it, or classify it with model_tree()."
        )
    return column.kind in (TEXT, CATEGORY, BOOLEAN) if classify is None else classify


def class_numbers(factor: Factor, classes: Classes | None, name: str) -> tuple[Classes, Floats]:
    """Return the classes, learnt unless given, and each row's number among them or NaN."""
    classes = classes or factor.levels
    if not 2 <= len(classes) <= MOST_CLASSES:
        raise ValueError(
            f"A response of labels must have from 2 to {MOST_CLASSES} classes, each of which gets "
            f"a tree, but {name!r} has {len(classes):,}. If it is a quantity, make it numeric."
        )
    return classes, event_numbers(factor, classes, np.nan)


class _ClassFrame(Frame):
    """A table whose response, asked for as numbers, gives the number of each row's class."""

    def classify(self, name: str, classes: Classes | None) -> Classes:
        classes, self._numbers[name] = class_numbers(self.factor(name), classes, name)
        return classes


class FilledSource(FormulaSource):
    """A source in which a factor's missing values take its most common level."""

    def fill(
        self, modes: Mapping[Variable, Level] | None, keep: Mask | None = None
    ) -> Mapping[Variable, Level]:
        """Fill with these levels, or else learn them from the rows to `keep`. Return them."""
        factors, found = self._variables.factors, {}
        for variable, factor in factors.items():
            if modes is None and not factor.levels:
                raise ValueError(f"{variable.label!r} is missing in every row; leave it out.")
            known = factor.codes >= 0
            counts = np.bincount(factor.codes[known if keep is None else known & keep], minlength=1)
            mode = found[variable] = modes[variable] if modes else factor.levels[counts.argmax()]
            if not known.all():
                levels = tuple(dict.fromkeys([*factor.levels, mode]))
                codes = np.where(factor.codes < 0, np.int32(levels.index(mode)), factor.codes)
                factors[variable] = Factor(codes, levels, ordered=factor.ordered)
        return found


def _for_trees(formula: Formula) -> Formula:
    """Replace each interaction by its variables, since a tree finds interactions itself."""
    if not formula.intercept:
        raise ValueError("Every leaf of a tree has a constant; remove '- 1' or '0 +'.")
    if all(len(term.variables) == 1 for term in formula.terms):
        return formula
    plain = formula.with_terms(Term((variable,)) for variable in formula.variables)
    return replace(plain, subtracted=formula.subtracted)


def _open_formula(
    text: str, table: Any, functions: Functions | None, missing: str, classify: bool | None
) -> tuple[FilledSource, Classes]:
    """`classify` is True to insist on classes, None to allow them, and False for numbers."""
    frame, classes = _ClassFrame(table), Classes()
    formula = _for_trees(parse(text, frame.names))
    node = formula.response.node
    is_call = isinstance(node, Call) and node.function in ("factor", "as.factor", "C")
    if isinstance(node, Call) and is_call and classify is not False and not node.keywords:
        node, classify = node.arguments[0] if len(node.arguments) == 1 else node, True
    if isinstance(node, Name) and is_labels(frame.column(node.name), classify, node.name):
        classes = frame.classify(node.name, None)
        formula = replace(formula, response=Variable(node, node.name))
    elif classify:
        raise ValueError(f"Classes must be a column of the data, not {formula.response.label}.")
    source = FilledSource(formula, frame, functions=functions, missing=missing)
    require_one_response("A tree", source)
    return source, classes


def _reopen(
    design: FormulaDesign, table: Any, classes: Classes, modes: Mapping[Any, Level], training: bool
) -> FormulaSource:
    """Meet other data, numbering its classes and filling its factors as in the fit."""
    frame = _ClassFrame(table)
    if training and classes:
        frame.classify(design.response, classes)
    source = design.read(frame, training=training)
    if modes:
        options: Any = {"functions": design.functions, "design": design, "training": training}
        source = FilledSource(design.formula, frame, **options)
        source.fill(modes)
    return source


T = TypeVar("T")


@dataclass(frozen=True)
class Reading:
    """What a tree needs besides its design, to read data as it did when it was fitted."""

    classes: Classes = ()
    imputes: bool = False
    modes: Mapping[Any, Level] = field(default_factory=dict)  # what fills each factor's gaps

    def source(self, design: Design, data: Any, y: Any = None, *, training: bool) -> Source:
        if isinstance(design, ArrayDesign):
            if self.classes and y is not None:
                y = _read_classes(data, y, True, self.classes)[1]
            return design.read(data, y, training=training)
        if y is not None:
            raise TypeError(f"This fit reads {design.response} from the data; pass only the data.")

        return _reopen(design, data, self.classes, self.modes, training)  # type: ignore[arg-type]

    def data(
        self, source: Source, weights: Any, offset: Any, missing: str, threads: int | None
    ) -> Data:
        TREES.check(weights, offset)
        return (_ImputedData if self.imputes else Data)(source, weights, offset, missing, threads)

    def learnt_from(self, training: Training) -> tuple[Reading, Training]:
        """Fill the factors' gaps again, in all rows, from only those that `training` keeps."""
        if not self.modes:
            return self, training

        design: Any = training.design
        old, keep = training.data, training.rows.keep
        source = FilledSource(
            design.formula, old.source.frame, functions=design.functions, design=design
        )
        reading = replace(self, modes=source.fill(None, keep))
        options = old.options
        data = self.data(source, **old.arguments, missing=options.missing, threads=options.threads)
        return reading, Training(data, *data.bind(keep))


class _ImputedData(Data):
    """Data whose rows are complete if they have a response, a weight and an offset."""

    def screen(self) -> Mask | None:
        super().screen()  # infinity still raises
        rows = self.bind()[1]
        vectors = {"y": rows.response, "weights": rows.weights, "offset": rows.offset}
        given = {name: values for name, values in vectors.items() if values is not None}
        return complete_rows(given, rows.n_rows, "drop", rows.threads)

    def first_pass(self, run: Callable[[Design, Rows], T]) -> tuple[Training, T]:
        self.screen()  # or infinity would reach the means
        return super().first_pass(run)


def _read_classes(
    X: Any, y: Any, classify: bool | None, known: Classes | None = None
) -> tuple[Classes, Any]:
    """Return the classes and each row's number among them, or no classes and y as it is."""
    column, name = response_column(X, y), y if isinstance(y, str) else "y"
    if column is None or not is_labels(column, classify, name):
        return (), y
    return class_numbers(response_factor(X, y, column), known, name)


def open_for_tree(inputs: Inputs, classify: bool | None) -> tuple[Source, Missing, Reading]:
    """Like `open_source`. `classify` insists on classes if True, and allows them if None."""
    X, y, data, intercept, missing, functions, *_ = inputs
    TREES.check(X, y, data)
    if missing is not None:
        check_choice("missing", missing, ("drop", "raise", "impute"))
    if intercept is not True:
        raise ValueError("intercept must be True: every leaf of a tree has a constant.")
    if imputes := str(missing) == "impute":
        inputs = inputs._replace(missing="drop")
    if isinstance(X, str) and (y is None or data is None):
        missing = inputs.missing or "drop"
        filled, classes = _open_formula(X, inputs.table, functions, missing, classify)
        return filled, missing, Reading(classes, imputes, filled.fill(None) if imputes else {})
    classes, numbers = _read_classes(X, y, classify) if y is not None and data is None else ((), y)
    source, missing = open_numbered(inputs, numbers) if classes else open_source(inputs)
    return source, missing, Reading(classes, imputes)
