"""A formula as a tree reads it. Importing this loads formulaic and pandas."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastreg.data.design import Functions
from fastreg.data.factors import Factor
from fastreg.data.formula import Formula, FormulaDesign, FormulaSource, Term, Variable
from fastreg.data.formula.expressions import Call, Name
from fastreg.data.formula.parser import parse
from fastreg.data.frames import Frame
from fastreg.data.levels import Level
from fastreg.data.parts import Mask
from fastreg.models.opening import require_one_response
from fastreg.models.trees.labels import Classes, class_numbers, is_labels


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


def open_formula(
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


def reopen(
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
