"""Reading the terms that a search may add, keep or start from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastreg.data.formula import Formula, Term, Variable
from fastreg.data.formula.expressions import Name, columns_in
from fastreg.data.formula.parser import parse_change
from fastreg.data.formula.tokens import as_written
from fastreg.data.subset import base_design, column_names
from fastreg.models.training import Training


def _plain(names: Sequence[str]) -> tuple[Term, ...]:
    return tuple(Term((Variable(Name(name), name),)) for name in names)


def read_terms(
    name: str, terms: str | Sequence[str], design: Any, training: Training
) -> list[Term]:
    """Read a right side, or a list of terms, for a fit with this `design` to this data.

    A dot stands for the fit's terms. Alone, or if there are none, it stands for every column.
    """
    if hasattr(training.design, "formula"):
        columns = training.data.source.frame.names
    else:
        columns = column_names(base_design(design))
    formula = getattr(design, "formula", None)
    if formula is None:
        response = Variable(Name(design.response), design.response)
        formula = Formula(response, _plain(design.terms), design.intercept)
    if not isinstance(terms, str):
        terms = " + ".join(as_written(term) if term in columns else term for term in terms) or "1"
    text = terms.strip().removeprefix("~").strip()
    if text == "." or not formula.terms:
        options = training.data.options
        used = {options.weights, options.offset}
        used.update(*(columns_in(other.node) for other in (formula.response, *formula.offsets)))
        formula = replace(formula, terms=_plain([name for name in columns if name not in used]))
    read = parse_change(
        text if "~" in text and text not in columns else f"~ {text}", formula, columns
    )
    if read.response != formula.response or not set(read.offsets) <= set(formula.offsets):
        raise ValueError(
            f"{name} may list only terms; change the response or offset with update()."
        )
    for variable in (*read.variables, *read.subtracted):
        for column in columns_in(variable.node):
            if column not in columns and (frame := training.data.source.frame) is not None:
                frame.column(column)  # raises, with a suggestion
    return list(read.terms)
